"""Draws the time of a gradient against n. Run `python -m benchmarks scaling`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from tinygp.kernels import quasisep

import pmgp
from benchmarks.harness import Row, agree, best_times, matern32, positive, series
from benchmarks.state_space import celerite_passes, tinygp_call


def resizable(kind: type, **options: str) -> tuple[pm.Model, object]:
    """Return a model whose data can be set, and its gradient, so that it compiles once."""
    t, y = series(10)
    with pm.Model() as model:
        gp = kind(cov_func=matern32(), **options)
        gp.marginal_likelihood(
            "y", pm.Data("t", t[:, None]), pm.Data("values", y), positive("sigma", 0.3), jitter=0
        )
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    return model, function


def scaling() -> Iterator[Row]:
    ours = resizable(pmgp.ConjugateGP)
    dense = {
        "pmgp, forced dense": resizable(pmgp.ConjugateGP, solver="dense"),
        "pm.gp.Marginal": resizable(pm.gp.Marginal),
    }
    point, lines = np.log([1.0, 1.0, 0.3]), {}
    for n in (30, 100, 300, 1000, 2000, 10_000, 100_000, 1_000_000):
        t, y = series(n)
        calls = {}
        for name, (model, function) in ({"pmgp": ours} | (dense if n <= 2000 else {})).items():
            pm.set_data({"t": t[:, None], "values": y}, model)
            calls[name] = lambda function=function: function(point)
        if n in (100, 1000, 10_000, 100_000, 1_000_000):
            calls["tinygp"] = tinygp_call(
                lambda v: quasisep.Matern32(v[1], v[0]), [1.0, 1.0, 0.3], t, y
            )
        for call in calls.values():
            agree(calls["pmgp"](), call(), 1e-6)
        calls["celerite2, bare C++"] = celerite_passes(t, y)
        for name, seconds in zip(calls, best_times(*calls.values(), rounds=2), strict=True):
            lines.setdefault(name, []).append((n, seconds))
    _, ax = plt.subplots(figsize=(6.5, 4), layout="constrained")
    for name, points in lines.items():
        ax.loglog(*zip(*points, strict=True), marker="o", markersize=3, label=name)
    ax.set(xlabel="observations", ylabel="seconds", title="Log density and gradient, Matérn-3/2")
    ax.legend()
    Path("figures").mkdir(exist_ok=True)
    ax.figure.savefig("figures/scaling.png", dpi=100)
    yield Row("Time against n", "saved as `figures/scaling.png`")
