"""CPU seconds from a built model to a trace whose worst hyperparameter has a bulk ESS of 400.

Each side runs in a new process, after another has filled the disk cache. A slow `pm.sample` is cut
short and scaled up. `PMGP_GALLERY` names a file whose `MODELS` restate PyMC's example gallery:
each has `cls`, the class that the original uses, and `build(how)`, which takes "pm" or "word".
`PMGP_MODELS` may list the names to run.
"""

from __future__ import annotations

import json
import logging
import os
import runpy
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from unittest import mock

import numpy as np
import pymc as pm
from scipy import stats

import pmgp
from benchmarks.harness import Row, speed_up
from pmgp.posterior.arviz import array_stats

# The longest that NUTS runs, and its draws in that run.
_BUDGET_SECONDS, _TUNE, _DRAWS = 15, 400, 600
# A run that seems to need less than this in all gets half of it, so that its ESS is measured.
_AFFORDABLE_SECONDS = 200
# Larger variables are latent values, and not hyperparameters.
_LARGEST_HYPERPARAMETER = 12
_PORTED = "Marginal", "Latent", "MarginalKron", "LatentKron"


def groups(likelihood: str, how: str) -> None:
    rng = np.random.default_rng(0)
    x, group = rng.uniform(0, 10, 2000), rng.integers(20, size=2000)
    truth = 1.5 + 0.6 * np.sin(2 * x) + 0.3 * np.cos(5 * x) + rng.normal(0, 0.4, 20)[group]
    kernel = pm.HalfNormal("eta") ** 2 * pm.gp.cov.Matern52(1, pm.LogNormal("ell", 0, 0.7))
    f = pm.gp.HSGP(m=[100], c=1.5, cov_func=kernel).prior("f", x[:, None])
    effects = pm.HalfNormal("tau") * pm.Normal("z", shape=20)
    eta = pm.Normal("level", 0, 3) + f + effects[group]
    if likelihood == "normal":
        pm.Normal("y", eta, pm.HalfNormal("sigma"), observed=rng.normal(truth, 0.5))
    else:
        pm.Poisson("y", pm.math.exp(eta), observed=rng.poisson(np.exp(truth)))


def gallery() -> dict[str, object]:
    path = os.environ.get("PMGP_GALLERY")
    return runpy.run_path(path)["MODELS"] if path else {}


def chosen() -> list[str]:
    return os.environ.get("PMGP_MODELS", "").split() or list(gallery())


def builder(name: str, side: str) -> Callable[[], object]:
    if name in ("normal", "counts"):
        return partial(groups, name, side)
    entry = gallery()[name]
    ports = entry.cls.lstrip("0123456789 ").replace(",", " ").split()[0] in _PORTED
    return partial(entry.build, "word" if side == "pmgp" and ports else "pm")


def _least_ess(posterior: object, model: pm.Model) -> float:
    held = (posterior[each.name].to_numpy() for each in model.free_RVs)
    small = [each for each in held if each[0, 0].size <= _LARGEST_HYPERPARAMETER]
    # pmgp's own NUTS has one vector of coordinates, and all of them count.
    small = small or [posterior[model.free_RVs[0].name].to_numpy()]
    return min(float(np.min(array_stats().ess(each, 0, 1))) for each in small)


def scaled_nuts(model: pm.Model, budget: float, tune: int = _TUNE) -> tuple[float, str]:
    """Time one chain of `pm.sample`'s default sampler, and scale it to two that reach the ESS."""
    start = time.process_time()
    import nutpie

    compiled = nutpie.compile_pymc_model(model)
    compiling, start = time.process_time() - start, time.process_time()
    options = {"tune": tune, "draws": _DRAWS, "chains": 1, "seed": 1, "progress_bar": False}
    sampler = nutpie.sample(compiled, blocking=False, **options)
    trace = None
    while trace is None and time.process_time() - start < budget:
        with suppress(TimeoutError):
            trace = sampler.wait(timeout=0.2)
    trace = sampler.abort() if trace is None else trace
    seconds = time.process_time() - start
    groups = (trace[each] for each in ("warmup_sample_stats", "sample_stats"))
    steps = np.concatenate([each["n_steps"].to_numpy().ravel() for each in groups]) + 1.0
    by_step, usual = seconds / steps.sum(), steps[len(steps) // 2 :].mean()
    tuning = steps[:tune].sum() + usual * max(tune - len(steps), 0)
    # With too few draws to tell, the peer is granted an effective draw for every two.
    has_ess = (count := len(steps) - tune) >= 150
    draws = 400 * count / _least_ess(trace.posterior, model) if has_ess else 800
    how = "" if has_ess else f"scaled from {len(steps)} iterations"
    return compiling + by_step * (2 * tuning + usual * draws), how


def measure(name: str, side: str, budget: float) -> tuple[float, str]:
    with pm.Model() as model:
        builder(name, side)()
    if side == "pm":
        return scaled_nuts(model, budget)

    # Any run of NUTS inside pmgp.sample is cut short and scaled up, just as the peer's is.
    def in_the_place_of_nuts(*_: object, model: pm.Model | None = None, **options: object) -> None:
        before, own = time.process_time() - start, pm.modelcontext(model)
        seconds, how = scaled_nuts(own, budget, options.get("tune") or _TUNE)
        raise _Measured(before + seconds, f"NUTS {how}".strip())

    start = time.process_time()
    try:
        with mock.patch.object(pm, "sample", in_the_place_of_nuts):
            trace = pmgp.sample(750, model=model, chains=2, random_seed=1, progressbar=False)
    except _Measured as measured:
        return measured.args
    return (time.process_time() - start) * max(400 / _least_ess(trace.posterior, model), 1), ""


class _Measured(Exception):
    pass


def _apart(name: str, side: str, budget: float, **environment: str) -> tuple[float, str]:
    command = [sys.executable, "-m", "benchmarks.answers", name, side, str(budget)]
    output = subprocess.check_output(command, env=os.environ | environment, text=True)
    return json.loads(output.splitlines()[-1])


def _row(name: str, work: str, target: float | None) -> Row:
    found = []
    for side in ("pmgp", "pm"):
        _apart(name, side, 0.3)
        seconds, how = _apart(name, side, _BUDGET_SECONDS)
        if "scaled" in how and seconds < _AFFORDABLE_SECONDS:
            seconds, how = _apart(name, side, _AFFORDABLE_SECONDS / 2)
        found.append((seconds, how))
    (ours, how), (theirs, peers) = found
    return speed_up(f"{work} {how}".strip(), ours, f"`pm.sample` {peers}".strip(), theirs, target)


def hsgp_with_groups() -> Iterator[Row]:
    yield _row("normal", "`HSGP` and 20 groups, 2,000 normal rows", 25)
    yield _row("counts", "The same, counts", 10)


def whole_gallery() -> Iterator[Row]:
    rows = []
    for name in chosen():
        rows.append(_row(name, name, 0.9))
        yield rows[-1]
    if rows:
        ratios = sorted(row.ratio for row in rows)
        yield Row("The gallery's geometric mean", "", "", float(stats.gmean(ratios)), 12)
        yield Row("Its third best", "", "", ratios[-3], 100)


def empty_cache() -> Iterator[Row]:
    for name in list(gallery())[:1]:
        found = []
        for side in ("pmgp", "pm"):
            with tempfile.TemporaryDirectory() as folder:
                caches = {"NUMBA_CACHE_DIR": folder, "PYTENSOR_FLAGS": f"base_compiledir={folder}"}
                found.append(_apart(name, side, _BUDGET_SECONDS, **caches)[0])
        yield speed_up(f"{name}, with an empty cache", found[0], "`pm.sample`", found[1], 1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(json.dumps(measure(sys.argv[1], sys.argv[2], float(sys.argv[3]))))
