"""`Areas` beside `pm.ICAR`, and on Scotland's lip cancer, from the folder that PMGP_DATA names."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from scipy import spatial, stats

import pmgp
from benchmarks.harness import Row
from pmgp.cov import Areas, Term

C, QUIET = pm.gp.cov, {"progressbar": False, "random_seed": 1}
# Morris's case study for Stan: posterior means and sds.
PUBLISHED = {
    "b0": (-0.217, 0.129),
    "b1": (0.365, 0.134),
    "sd": (0.514, 0.089),
    "share": (0.878, 0.144),
}


def bym2(kind: type, data: pd.DataFrame, edges: np.ndarray) -> pm.Model:
    """The level and the slope are terms of the kernel, and so are integrated out too."""
    with pm.Model() as model:
        field = pm.HalfNormal("sd", 5) ** 2 * Areas(edges, "area", pm.Beta("share", 0.5, 0.5))
        model.line = Term(pmgp.cov.Features(1, None, weight_cov=25.0, intercept=True), "x")
        model.gp = kind(cov_func=field + model.line)
        model.gp.observe(
            "y",
            data,
            data["cases"],
            lambda f, expected: pm.Poisson.dist(expected * pm.math.exp(f)),
            {"expected": data["expected"]},
        )
    return model


def with_icar(data: pd.DataFrame, edges: np.ndarray) -> pm.Model:
    W = np.zeros((len(data),) * 2, int)
    W[tuple(edges.T)] = W[tuple(edges.T[::-1])] = 1
    inverse = np.linalg.inv(np.diag(W.sum(axis=0)) - W + 1 / len(W)) - 1 / len(W)
    with pm.Model() as model:
        sd, share, b = (
            pm.HalfNormal("sd", 5, initval=0.5),
            pm.Beta("share", 0.5, 0.5),
            pm.Normal("b", 0, 5, shape=2),
        )
        u, v = pm.ICAR("u", W=W), pm.Normal("v", shape=len(W))
        field = (
            pm.math.sqrt(share / stats.gmean(np.diag(inverse))) * u + pm.math.sqrt(1 - share) * v
        )
        f = b[0] + b[1] * data["x"].values + sd * field
        pm.Poisson("y", data["expected"].values * pm.math.exp(f), observed=data["cases"])
    return model


def scotland() -> Iterator[Row]:
    if not (folder := os.environ.get("PMGP_DATA")):
        return
    data = pd.read_csv(Path(folder, "scotland.csv"))
    data = data.assign(area=data["county"], x=data["aff"] / 10)
    edges = pd.read_csv(Path(folder, "scotland_edges.csv")).to_numpy()
    for kind in (pmgp.LatentGP, pmgp.LaplaceGP):
        with bym2(kind, data, edges) as model:
            idata = pmgp.sample(2000, chains=2, **QUIET)
        line = model.gp.posterior(idata, progressbar=False).coefficients(
            model.line, progressbar=False
        )
        found = dict(
            zip(("b0", "b1"), zip(line["mean"].values, line["sd"].values, strict=True), strict=True)
        )
        found |= {x: (idata.posterior[x].mean(), idata.posterior[x].std()) for x in ("sd", "share")}
        for name, (mean, sd) in PUBLISHED.items():
            ours = "{:.3f} ({:.3f})".format(*map(float, found[name]))
            gap = abs(float(found[name][0]) - mean) / sd
            yield Row(
                f"Scotland, `{kind.__name__}`: {name}",
                ours,
                f"Stan: {mean} ({sd})",
                gap,
                at_most=0.15,
            )


def simulated(n: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Areas around random points, with counts near 10, an sd of 0.5 and a share of 0.8."""
    rng = np.random.default_rng(0)
    corners = spatial.Delaunay(rng.random((n, 2))).simplices
    edges = np.vstack([corners[:, pair] for pair in ([0, 1], [1, 2], [0, 2])])
    data = pd.DataFrame(
        {"area": np.arange(n), "x": rng.normal(size=n), "expected": rng.gamma(2, 5, n)}
    )
    prior = pmgp.ConjugateGP(cov_func=0.25 * Areas(edges, "area", 0.8)).prior_process(X=data)
    f = prior.draw(data, 1, **QUIET).values.ravel() + 0.2 * data["x"]
    return data.assign(cases=rng.poisson(data["expected"] * np.exp(f))), edges


def _rate(build: Callable[[], pm.Model], sample: Callable[..., object]) -> tuple[float, str]:
    """Return the least ESS of the sd and the share for each second of CPU, from data to draws."""
    start = time.process_time()
    with build():
        idata = sample(1000, chains=2, cores=1, var_names=["sd", "share"], **QUIET)
    seconds, ess = time.process_time() - start, float(az.ess(idata).dataset.to_dataarray().min())
    means = ", ".join(f"{float(idata.posterior[x].mean()):.3f}" for x in ("sd", "share"))
    return ess / seconds, f"{ess:,.0f} in {seconds:.0f} s, with means {means}"


def areas_against_icar() -> Iterator[Row]:
    data, edges = simulated(2000)
    theirs, peer = _rate(partial(with_icar, data, edges), pm.sample)
    for kind, target in ((pmgp.LaplaceGP, 10), (pmgp.LatentGP, 2)):
        ours, words = _rate(partial(bym2, kind, data, edges), pmgp.sample)
        work = f"ESS a second, BYM2 on 2,000 areas, `{kind.__name__}`"
        yield Row(work, words, f"`pm.ICAR`: {peer}", ours / theirs, at_least=target)
