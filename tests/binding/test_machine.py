"""Containers, builds of SciPy and compile caches."""

import runpy

import numpy as np
import pymc as pm
import pytest
import scipy

import pmgp
from pmgp.errors import TooLargeError
from pmgp.jit import cache, fortran
from pmgp.jit.compiled import Compiled
from pmgp.solvers import memory

GP = pmgp.ConjugateGP(cov_func=pm.gp.cov.ExpQuad(1, ls=1))
MB = 10**6


def second_version(limit):
    return {
        "memory.max": limit,
        "memory.current": 90 * MB,
        "memory.stat": f"inactive_file {10 * MB}",
    }


FIRST_VERSION = {
    "memory.limit_in_bytes": 100 * MB,
    "memory.usage_in_bytes": 90 * MB,
    "memory.stat": f"cache 0\ntotal_inactive_file {10 * MB}",
}


@pytest.mark.parametrize(
    ("own", "folders", "limited"),
    [
        ("0::/", {"": second_version(100 * MB)}, True),
        (
            "0::/job/step",
            {"job": second_version(100 * MB), "job/step": second_version("max")},
            True,
        ),
        ("4:memory:/job\n3:cpu:/", {"memory/job": FIRST_VERSION}, True),
        ("4:memory:/docker/abc", {"memory": FIRST_VERSION}, True),
        ("0::/job", {"job": second_version("max"), "other": second_version(100 * MB)}, False),
        (None, {}, False),
    ],
)
def test_memory_checks_see_a_containers_limit(own, folders, limited, tmp_path, monkeypatch):
    for folder, files in folders.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(f"{text}\n")
    if own:
        (tmp_path / "own").write_text(f"{own}\n")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    post, grid = GP.condition([0, 1], [0, 1], 0.1), np.arange(1700.0)
    if limited:
        with pytest.raises(TooLargeError, match="but 20 MB is free"):
            post.covariance(grid)
    else:
        assert post.covariance(grid)[-1, -1] == 1


def test_a_scipy_with_long_blas_integers_is_refused(monkeypatch):
    built = {"Build Dependencies": {"blas": {"cython blas ilp64": True}}}
    monkeypatch.setattr(scipy, "show_config", lambda mode: built)
    fortran._routine.cache_clear()
    with pytest.raises(RuntimeError, match="64-bit BLAS integers"):
        pmgp.ConjugateGP(cov_func=GP.cov_func, solver="dense").condition([0, 1, 3], [0, 1, 0], 0.1)


@pytest.fixture
def first_call(tmp_path, monkeypatch):
    """Calls a compiled function as a new process would. Returns whether the cache served it."""
    (source := tmp_path / "job.py").write_text("def total(x):\n    return x[0] + x[1]\n")
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    saves, save = [], cache._Cache.save_overload
    monkeypatch.setattr(cache._Cache, "save_overload", lambda *args: saves.append(save(*args)))

    def call():
        saves.clear()
        assert (
            Compiled(runpy.run_path(str(source), run_name=__name__)["total"])(np.array([1.0, 2.0]))
            == 3
        )
        return not saves

    return call


@pytest.mark.parametrize(
    "damage",
    [
        lambda old: old[: len(old) // 2],
        lambda old: b"",
        lambda old: old[:-900] + bytes(8) + old[-892:],
    ],
    ids=["cut", "empty", "overwritten"],
)
def test_a_damaged_cache_costs_one_compilation(damage, first_call, tmp_path):
    assert [first_call(), first_call()] == [False, True]
    [file] = (each for each in (tmp_path / "cache").rglob("*") if each.is_file())
    file.write_bytes(damage(file.read_bytes()))
    assert [first_call(), first_call()] == [False, True]


def test_a_cache_that_cannot_be_written_only_costs_time(first_call, tmp_path, monkeypatch):
    first_call()
    [file] = (each for each in (tmp_path / "cache").rglob("*") if each.is_file())
    # Permissions do not stop root, but a folder in a file's place does, and the other way round.
    file.unlink()
    file.mkdir()
    assert [first_call(), first_call()] == [False, False]
    (tmp_path / "__pycache__").touch()
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "job.py" / "cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "job.py" / "home"))
    first_call()
