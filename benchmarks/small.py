"""Small models, where any time in Python would show: one gradient, and chains side by side."""

from collections.abc import Iterator
from typing import Any

import nutpie
import pymc as pm

import pmgp
from benchmarks.dense import single
from benchmarks.gallery import cloud
from benchmarks.harness import (
    Row,
    best_times,
    compare,
    cost,
    gradient_call,
    matern32,
    once,
    positive,
    regression,
    series,
    speed_up,
)
from benchmarks.structured import panel, random_hierarchy

C = pm.gp.cov


def with_a_line() -> Any:
    return matern32() + positive("slope", 0.1) * C.Linear(1, 0.0)


def few_rows() -> Iterator[Row]:
    for n, target in ((30, 1), (100, 2)):
        kinds = pmgp.ConjugateGP, pm.gp.Marginal
        ours, theirs = compare(*(regression(kind, single(C.Matern52), *cloud(n)) for kind in kinds))
        yield speed_up(
            f"Gradient, dense, 3 inputs, n = {n}", ours, "`pm.gp.Marginal`", theirs, target
        )
    models = (regression(pmgp.ConjugateGP, each, *series(200)) for each in (with_a_line, matern32))
    both, alone = best_times(*map(gradient_call, models))
    yield cost("Gradient, Matérn-3/2 + `Linear`, n = 200", both, "Matérn-3/2 alone", alone, 5)


def two_chains() -> Iterator[Row]:
    cases = {
        "state_space": (matern32, series(200), 20_000),
        "low_rank": (with_a_line, series(200), 8000),
        "grouped": (random_hierarchy, panel(10, 20), 600),
        "dense": (single(C.Matern52), cloud(200), 600),
    }
    for solver, (kernel, data, draws) in cases.items():
        model = regression(lambda s=solver, **k: pmgp.ConjugateGP(solver=s, **k), kernel, *data)
        compiled, rates = nutpie.compile_pymc_model(model), {1: [], 2: []}
        for seed, chains in enumerate((1, 2) * 4):
            options = {"chains": chains, "cores": chains, "seed": seed, "progress_bar": False}
            seconds, _ = once(lambda: nutpie.sample(compiled, draws=draws, tune=300, **options))  # noqa: B023
            rates[chains].append(chains * (draws + 300) / seconds)
        one, two = map(max, rates.values())
        work = f"Draws a second, two nutpie chains, `{solver}`, n = 200"
        yield Row(work, f"{two:,.0f}", f"one chain: {one:,.0f}", two / one, 1.7)
