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
from unittest import mock

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special

import pmgp
from benchmarks.answers import scaled_nuts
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


def _to_the_effects(formula: str, frame: pd.DataFrame, family: str) -> tuple[pmgp.Posterior, float]:
    """Return the posterior, and the CPU seconds to its effects with an ESS of 400."""
    start = time.process_time()
    post, ess = fitted(formula, frame, family, 375)
    effects(post, None, 0.95, True, None, Execution(progressbar=False))
    return post, (time.process_time() - start) * max(400 / ess, 1)


def _beside_mgcv(
    work: str, ours: float, frame: pd.DataFrame, r: str, target: float
) -> Iterator[Row]:
    for call, least in (("gam({}, method='REML')", target), ("bam({}, discrete=TRUE)", None)):
        [theirs] = in_r(frame, f"cat(sum(system.time({call.format(r)})[1:2]))")
        yield speed_up(work, ours, f"mgcv's `{call[:3]}`", theirs, least)


def _edf(post: pmgp.Posterior, term: str) -> float:
    return post.summary(draws=100, progressbar=False).loc[term, ("edf", "mean")]


def gam_against_bambi() -> Iterator[Row]:
    frame, columns = simulated(400, "normal", np.random.default_rng(0)), [*TRUTHS][:3]
    ours = _to_the_effects("y ~ " + " + ".join(f"s({x})" for x in columns), frame, "normal")[1]
    import bambi

    start, hsgp = time.process_time(), pm.gp.HSGP
    # Bambi 0.21 passes a keyword that PyMC 6.5 has dropped.
    with mock.patch.object(pm.gp, "HSGP", lambda drop_first=False, **given: hsgp(**given)):
        terms = {f"hsgp({x}, m=20, c=1.5)": f"curve_{x}" for x in columns}
        model = bambi.Model(f"y ~ {' + '.join(terms)}", frame)
        # nutpie would split these names at their commas.
        model.set_alias(terms)
        model.build()
    theirs = time.process_time() - start + scaled_nuts(model.backend.model, 60)[0]
    yield speed_up("400 rows, three smooths", ours, "Bambi, without its effects", theirs, 30)


def gam_many_rows() -> Iterator[Row]:
    frame = simulated(100_000, "normal", np.random.default_rng(0))
    ours, cubic = _to_the_effects(FORMULA, frame, "normal")[1], FORMULA.replace(")", ", bs='cr')")
    yield from _beside_mgcv("100,000 rows, four smooths", ours, frame, f"{cubic}, data=d", 3)


def gam_chicago() -> Iterator[Row]:
    if path := os.environ.get("PMGP_CHICAGO"):
        formula = "death ~ s(time, k=200) + s(pm10median) + s(o3median) + s(tmpd)"
        frame = pd.read_csv(path).dropna(subset=["pm10median", "o3median", "tmpd"])
        post, ours = _to_the_effects(formula, frame, "negative_binomial")
        yield from _beside_mgcv("Chicago", ours, frame, f"{formula}, data=d, family=nb()", 1)
        edf = _edf(post, "s(time)")
        yield Row(
            "Its s(time)", f"edf {edf:.1f}", "off mgcv's 105 by", abs(edf / 105 - 1), at_most=0.1
        )


def gam_on_noise() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    frames = (pd.DataFrame({"x": rng.random(400), "y": rng.normal(size=400)}) for _ in range(100))
    edf = np.mean([_edf(fitted("y ~ s(x)", each, "normal", 100)[0], "s(x)") for each in frames])
    yield Row("A smooth of 400 rows of noise", "mean edf in 100 simulations", "", edf, at_most=2)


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
