"""Whether `pmgp.sample` gives each gallery model the posterior that `pm.sample` does.

The models are chosen as in `answers.py`. Use a copy with fewer rows where `pm.sample` is too slow.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import pymc as pm
import xarray as xr

import pmgp
from benchmarks.answers import builder, chosen
from benchmarks.harness import Row
from pmgp.graphs.interpreter import interpret
from pmgp.posterior.arviz import array_stats

# Of each variable, this many evenly spaced entries are compared.
_ENTRIES = 6
_STATISTICS = [
    (np.mean, {"method": "mean"}),
    (np.std, {"method": "sd"}),
    *((partial(np.quantile, q=p), {"method": "quantile", "prob": p}) for p in (0.05, 0.95)),
]


def z_scores(ours: xr.DataTree, theirs: xr.DataTree) -> Iterator[tuple[float, str]]:
    """Yield each gap in a mean, an sd or a 5% or 95% point, in Monte Carlo standard errors."""
    # The normals behind a latent GP go with its square root, which differs.
    for name in (x for x in theirs.data_vars if x in ours and not x.endswith("_rotated_")):
        both = [x[name].to_numpy().reshape(*x[name].shape[:2], -1) for x in (ours, theirs)]
        for entry in np.unique(np.linspace(0, both[0].shape[2] - 1, _ENTRIES).astype(int)):
            a, b = (each[..., entry] for each in both)
            for statistic, how in _STATISTICS if b.std() else ():
                error = np.hypot(*(array_stats().mcse(x, 0, 1, **how) for x in (a, b)))
                yield abs(statistic(a) - statistic(b)) / error, f"{how['method']} of {name}"


def _density_gap(ours: pm.Model, theirs: pm.Model) -> float:
    """Return the largest relative gap between two log densities, near the initial point."""
    rng, start = np.random.default_rng(0), ours.initial_point()
    points = [{k: x + rng.normal(0, 0.01, x.shape) for k, x in start.items()} for _ in range(5)]

    def densities(model: pm.Model) -> np.ndarray:
        function = interpret(model.value_vars, model.logp())
        return np.array([function(*(each[x.name] for x in model.value_vars)) for each in points])

    a, b = densities(ours), densities(theirs)
    return float(np.max(np.abs(a / b - 1)))


def gallery_agreement() -> Iterator[Row]:
    for name in chosen():
        ours, theirs = pm.Model(), pm.Model()
        for side, model in (("pmgp", ours), ("pm", theirs)):
            with model:
                builder(name, side)()
        account = pmgp.explain(ours)
        if "Integrated out" not in account and "independence" not in account:
            # Then pm.sample itself runs, so equal densities give equal posteriors.
            gap = _density_gap(ours, theirs)
            yield Row(name, "pm.sample runs", f"log densities differ by {gap:.0e} of theirs")
            continue
        options = {"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}
        found = pmgp.sample(model=ours, **options).posterior
        reference = pm.sample(model=theirs, target_accept=0.9, **options)
        scores = list(z_scores(found, reference.posterior))
        (worst, where), rms = max(scores), np.sqrt(np.mean([z**2 for z, _ in scores]))
        diverged = int(reference.sample_stats["diverging"].sum())
        note = f"{len(scores)} statistics, the worst {worst:.1f} for the {where}"
        yield Row(name, note, f"rms z, with {diverged} divergences in pm.sample", rms, at_most=2)
