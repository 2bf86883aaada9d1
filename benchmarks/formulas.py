"""`pmgp.gam` beside mgcv, on Gu and Wahba's four test functions (mgcv's `gamSim(1)`).

It needs `Rscript` with mgcv. `PMGP_CHICAGO` may name a CSV file of gamair's `chicago` data, and
`PMGP_REPEATS` sets the number of simulations.
"""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special

import pmgp
from benchmarks.harness import Row, speed_up
from pmgp.posterior.arviz import array_stats
from pmgp.posterior.execution import Execution
from pmgp.posterior.terms.effects import effects

TRUTHS = {
    "x0": lambda x: 2 * np.sin(np.pi * x),
    "x1": lambda x: np.exp(2 * x),
    "x2": lambda x: 0.2 * x**11 * (10 * (1 - x)) ** 6 + 10 * (10 * x) ** 3 * (1 - x) ** 10,
    "x3": np.zeros_like,
}
FORMULA = "y ~ " + " + ".join(f"s({name})" for name in TRUTHS)
# mgcv's name for each, and the shift and the factor that give f.
FAMILIES = {
    "normal": ("gaussian", 0, 1),
    "poisson": ("poisson", 0, 0.2),
    "bernoulli": ("binomial", 5, 0.33),
}


def simulated(n: int, family: str, rng: np.random.Generator) -> pd.DataFrame:
    frame, (_, shift, factor) = (
        pd.DataFrame(rng.uniform(size=(n, 4)), columns=[*TRUTHS]),
        FAMILIES[family],
    )
    f = factor * (sum(truth(frame[name]) for name, truth in TRUTHS.items()) - shift)
    if family == "normal":
        return frame.assign(y=rng.normal(f, 2))
    return frame.assign(
        y=rng.poisson(np.exp(f)) if family == "poisson" else rng.binomial(1, special.expit(f))
    )


def in_r(frame: pd.DataFrame, code: str) -> np.ndarray:
    """Return the numbers that the code prints. It sees the frame as `d`."""
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(Path(folder) / "d.csv")
        script = f"suppressMessages(library(mgcv)); d <- read.csv('d.csv'); {code}"
        printed = subprocess.check_output(["Rscript", "-e", script], cwd=folder, text=True)
    return np.array(printed.split(), float)


def fitted(
    formula: str, frame: pd.DataFrame, family: str, draws: int
) -> tuple[pmgp.Posterior, float]:
    """Return the posterior, and its hyperparameters' least ESS."""
    with pm.Model() as model:
        gp = pmgp.gam(formula, frame, family)
        trace = pmgp.sample(draws, chains=2, random_seed=1, progressbar=False)
    scalars = (trace.posterior[x.name].to_numpy() for x in model.free_RVs if not x.ndim)
    return gp.posterior(trace, progressbar=False), min(array_stats().ess(x, 0, 1) for x in scalars)


def _timed(
    work: str, formula: str, frame: pd.DataFrame, family: str, r: str, target: float | None
) -> Iterator[Row]:
    start = time.process_time()
    post, ess = fitted(formula, frame, family, 350)
    effects(post, None, 0.95, True, None, Execution())
    ours = (time.process_time() - start) * max(400 / ess, 1)
    for call, least in (("gam({}, method='REML')", target), ("bam({}, discrete=TRUE)", None)):
        [theirs] = in_r(frame, f"cat(sum(system.time({call.format(r)})[1:2]))")
        yield speed_up(work, ours, f"mgcv's `{call[:3]}`", theirs, least)


def gam_speed() -> Iterator[Row]:
    rng, cubic = np.random.default_rng(0), FORMULA.replace(")", ", bs='cr')") + ", data=d"
    for n, target in ((400, None), (100_000, 3)):
        frame = simulated(n, "normal", rng)
        yield from _timed(f"{n:,} rows, four smooths", FORMULA, frame, "normal", cubic, target)
    if path := os.environ.get("PMGP_CHICAGO"):
        formula = "death ~ s(time, k=200) + s(pm10median) + s(o3median) + s(tmpd)"
        frame = pd.read_csv(path).dropna(subset=["pm10median", "o3median", "tmpd"])
        r = f"{formula}, data=d, family=nb()"
        yield from _timed("Chicago", formula, frame, "negative_binomial", r, 1)


def gam_coverage() -> Iterator[Row]:
    repeats = int(os.environ.get("PMGP_REPEATS", 200))
    for family, (name, _, factor) in FAMILIES.items():
        rng, covered, errors, truths = np.random.default_rng(0), [], [], []
        frames = [simulated(400, family, rng).assign(repeats=i) for i in range(repeats)]
        for frame in frames:
            post = fitted(FORMULA, frame, family, 100)[0]
            for column, truth in TRUTHS.items():
                truths.append(factor * (truth(frame[column]) - truth(frame[column]).mean())[:100])
                part = post.component(f"s({column})", center=True)
                band = part.band(frame[:100], progressbar=False)
                covered.append(
                    (band["lower"].values < truths[-1]) & (truths[-1] < band["upper"].values)
                )
                errors.append(band["mean"].values - truths[-1])
        call = f"gam({FORMULA}, data=e, family={name}, method='REML')"
        code = f"for (e in split(d, d$repeats)) cat(predict({call}, type='terms')[1:100,], '')"
        theirs = in_r(pd.concat(frames), code) - np.ravel(truths)
        ratio = np.sqrt(np.mean(np.square(errors)) / np.mean(theirs**2))
        shown = f"cover {np.mean(covered):.1%} in {repeats} simulations"
        yield Row(f"Centred terms, {family}", shown, "RMSE over mgcv's", ratio, at_most=1.05)
