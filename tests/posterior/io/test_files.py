"""A write is whole or absent, and a file that cannot be read says why."""

import os
import pickle
import stat
import threading
import zlib

import pymc as pm
import pytest
from xarray.testing import assert_identical

import pmgp
from tests.posterior.io.cases import NEW, T, Y, built, fixed, rough


@pytest.fixture
def saved(tmp_path):
    built("fixed").post.save(tmp_path / "post.pkl")
    return tmp_path / "post.pkl"


class Sealed:
    """Pickles as a posterior does, with any contents."""

    def __init__(self, *contents):
        self.contents = contents

    def __reduce__(self):
        return pmgp.unpickle, self.contents


def written_by(name, **versions):
    version, header, payload = built(name).post.__reduce__()[1]
    return version, header | {"written_by": header["written_by"] | versions}, payload


def test_saving_replaces_a_file_and_keeps_its_permissions(saved):
    saved.chmod(0o600)
    before, post = stat.S_IMODE(saved.stat().st_mode), built("sampled").post
    post.save(str(saved))
    assert_identical(pmgp.load(str(saved)).predict(NEW), post.predict(NEW))
    assert stat.S_IMODE(saved.stat().st_mode) == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(saved, monkeypatch, failure):
    def fail(_):
        raise failure

    before, post = saved.read_bytes(), built("sampled").post
    monkeypatch.setattr(os, "fsync", fail)
    for path in (saved, saved.with_name("new.pkl")):
        with pytest.raises(type(failure)):
            post.save(path)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_what_cannot_be_pickled_leaves_the_old_file(saved):
    lock, before = threading.Lock(), saved.read_bytes()
    with pytest.raises(TypeError, match="lock"):
        fixed(rough(), mean=lambda X: X[:, 0] * lock.locked()).save(saved)
    assert saved.read_bytes() == before


def test_what_would_not_load_is_not_saved(tmp_path):
    with pm.Model():
        first = pmgp.ConjugateGP(cov_func=rough())
        first.marginal_likelihood("y", T, Y, 0.2)
    post = fixed(rough(), mean=lambda X: first.predict(X, diag=True)[0])
    with pytest.raises(pickle.PicklingError, match=r"would not load again.*has no data"):
        post.save(tmp_path / "post.pkl")
    assert not list(tmp_path.iterdir())


def test_a_function_that_has_changed_is_not_saved(tmp_path):
    class Settings:
        slope = 1.0

    post = fixed(rough(), mean=lambda X: Settings.slope * X[:, 0])
    Settings.slope = 2.0
    with pytest.raises(ValueError, match="mean_func gives other values"):
        post.save(tmp_path / "post.pkl")


def test_missing_places_are_named(tmp_path):
    post = built("fixed").post
    with pytest.raises(FileNotFoundError, match=r"fits does not exist\. Create it"):
        post.save(tmp_path / "fits" / "post.pkl")
    with pytest.raises(IsADirectoryError, match="Add a file's name"):
        post.save(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no folder .*fits"):
        pmgp.load(tmp_path / "fits" / "post.pkl")
    with pytest.raises(FileNotFoundError, match="no such file"):
        pmgp.load(tmp_path / "post.pkl")


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "it is empty"),
        (b"cost,day\n1,2\n", "it is not a pickle"),
        (b"\x89HDF\r\n\x1a\n", "it is not a pickle.*from_netcdf"),
        (pickle.dumps({"a": 1}), "it holds a dict"),
    ],
)
def test_another_kind_of_file_is_refused(saved, contents, cause):
    saved.write_bytes(contents)
    with pytest.raises(ValueError, match=f"post.pkl is not a saved posterior: {cause}"):
        pmgp.load(saved)


def test_a_file_cut_anywhere_is_called_truncated(saved):
    whole = saved.read_bytes()
    for length in [*range(1, len(whole), 37), len(whole) - 1]:
        saved.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"truncated.*Copy it again"):
            pmgp.load(saved)


def test_a_changed_number_is_noticed(saved):
    saved.write_bytes(saved.read_bytes().replace(Y[:1].tobytes(), Y[1:2].tobytes()))
    with pytest.raises(ValueError, match="checksum"):
        pmgp.load(saved)


def test_a_newer_format_asks_for_a_newer_pmgp(saved):
    saved.write_bytes(pickle.dumps(Sealed(3, "anything")))
    for read in (pmgp.load, lambda path: pickle.loads(path.read_bytes())):
        with pytest.raises(ValueError, match=r"format version 3.*up to version 2\. Upgrade pmgp"):
            read(saved)


def test_another_python_is_refused_only_if_there_is_bytecode(saved):
    saved.write_bytes(pickle.dumps(Sealed(*written_by("functions", python="3.9.1"))))
    with pytest.raises(ValueError, match=r"compiled by Python 3\.9.*NetCDF"):
        pmgp.load(saved)
    saved.write_bytes(pickle.dumps(Sealed(*written_by("sampled", python="3.9.1"))))
    assert_identical(pmgp.load(saved).predict(NEW), built("sampled").post.predict(NEW))


def test_a_name_that_pymc_lacks_points_to_the_version_that_had_it(saved):
    version, header, payload = written_by("fixed", pymc="5.0.0")
    payload = payload.replace(b"Matern32", b"Matern99")
    saved.write_bytes(pickle.dumps(Sealed(version, header | {"crc": zlib.crc32(payload)}, payload)))
    with pytest.raises(ValueError, match=r"Matern99.*Load it with pymc 5\.0\.0.*NetCDF"):
        pmgp.load(saved)
