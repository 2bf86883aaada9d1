"""Finds a value for every variable of a regression, in a trace or a point."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, walk

from pmgp.binding.fitted_data import fitted_data
from pmgp.binding.log_density import RecordedDensity
from pmgp.binding.recorded import Recorded, reads_data, shaped
from pmgp.binding.regression import Regression
from pmgp.data.aliases import Source
from pmgp.data.traces import Trace, is_trace
from pmgp.errors import failure_in_sampling
from pmgp.graphs.evaluator import Evaluator, is_random, shared_values, unknowns
from pmgp.likelihoods.latent_values import marker_of

Array = np.ndarray

# A posterior copies this much, at most, of the variables that only `sigma_new` may come to need.
_OTHERS_BYTES = 2**28


@dataclass(frozen=True)
class Origin:
    """A sampler's own draws, with the log evidence of the data that it had."""

    draws: Draws
    log_evidence: Array
    effective: float  # how many of them the present weights are worth


@dataclass(frozen=True)
class Draws:
    """Copies of the values: `fixed` ones, and `drawn` ones with chains laid end to end."""

    fixed: Mapping[Variable, Array]
    drawn: Mapping[Variable, Array] = field(default_factory=dict)
    chains: Array = field(default_factory=lambda: np.arange(1))
    draws: Array = field(default_factory=lambda: np.arange(1))
    sampled: bool = False
    # The source's other variables by name, with one row for each draw or for all.
    others: Mapping[str, Array] = field(default_factory=dict)
    origin: Origin | None = None  # if these were resampled for rows that came later
    has_earlier_jitter: bool | None = None  # if the trace's record tells; see `earlier_traces`

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.chains), len(self.draws)

    @property
    def count(self) -> int:
        return len(self.chains) * len(self.draws)

    def evenly_spaced(self, count: int) -> list[int]:
        """Return the numbers of `count` draws, each in the middle of an equal share of them all."""
        return [(2 * i + 1) * self.count // (2 * count) for i in range(count)]

    def spread(self, per_chain: int) -> list[int]:
        """Return how many curves each draw makes, to spread `per_chain` evenly over a chain."""
        length = len(self.draws)
        counts = np.bincount(np.arange(per_chain) * length // per_chain, minlength=length)
        return np.tile(counts, len(self.chains)).tolist()

    def evaluator(self, argument: str, graph: Variable) -> Evaluator:
        """Evaluate a later argument. Unlike the GP's own data, any pm.Data is read as it is now."""
        own = {each.name: v[None] for each, v in self.fixed.items() if each.owner is not None}
        own |= {each.name: values for each, values in self.drawn.items()}
        own.pop(None, None)
        held, drawn = {**self.others, **own}, {}
        for variable in looked_up([graph], held, own):
            if variable.name not in held:
                raise ValueError(
                    f"{argument} depends on {variable.name or variable}, of which the posterior "
                    "has no draws. Pass gp.posterior a trace that holds them, or pass numbers."
                )
            values = shaped(variable, held[variable.name], 1)
            drawn[variable] = np.broadcast_to(values, (self.count, *values.shape[1:]))
        if self.count == 1:
            return Evaluator([graph], {each: values[0] for each, values in drawn.items()})
        return Evaluator([graph], drawn=drawn)


def read_source(
    regression: Regression,
    source: Source,
    also: Sequence[Variable] = (),
    data: Literal["fitted", "current"] = "fitted",
) -> Draws:
    """Return the values that the regression, and the graphs in `also`, need from `source`."""
    graphs = [*regression.all_graphs, *also]
    # Draws of f belong to their data, whatever is asked for.
    fitted = data == "fitted" or regression.observation.f is not None
    if is_trace(source):
        draws = _read_trace(regression, Trace.of(source), graphs, fitted)
    elif isinstance(source, Mapping | pd.Series | None):
        draws = _read_point(regression, source, graphs)
    else:
        raise TypeError(
            f"source is a {type(source).__name__}. Pass the DataTree that pm.sample returns, or a "
            "dict of values such as pm.find_MAP returns."
        )
    if data == "current" and regression.observation.f is not None:
        _require_unchanged(regression, draws)
    constants = {each: each.data.copy() for each in regression.copies.constants()}
    return replace(draws, fixed=constants | dict(draws.fixed))


def _require_unchanged(regression: Regression, draws: Draws) -> None:
    for shared, now in shared_values(regression.all_graphs, draws.drawn).items():
        if not np.array_equal(now, draws.fixed.get(shared, now), equal_nan=True):
            raise ValueError(
                f'data="current" cannot move draws of f to other data, and {shared} has been set '
                'since they were made. Sample again, or leave out data="current". LaplaceGP can '
                "keep the hyperparameters and condition on new data."
            )


def _read_point(regression: Regression, source: Source, graphs: list[Variable]) -> Draws:
    given = {} if source is None else {str(name): value for name, value in source.items()}
    held = Recorded(regression, {}, _untransformed(regression.model, given))
    wanted = _variables(graphs, held, "source" if source is not None else "", ())
    fixed = {each: held.fixed(each) for each in wanted}
    likelihood = regression.likelihood
    if likelihood and not likelihood.observed and likelihood.name in held.constants:
        fixed[regression.y] = held.fixed(regression.y, likelihood.name)
    others = held.others({each.name for each in wanted}, _OTHERS_BYTES)
    return Draws(fixed | shared_values(graphs, fixed), others=others)


def _untransformed(model: pm.Model, point: dict[str, Any]) -> dict[str, Any]:
    """Add the variables that the point holds only as PyMC's samplers see them."""
    if model is None:
        return point
    values = {each: point[each.name] for each in model.value_vars if each.name in point}
    hidden = [
        rv for rv in model.free_RVs if rv.name not in point and model.rvs_to_values[rv] in values
    ]
    for variable, graph in zip(
        hidden, model.replace_rvs_by_values(hidden) if hidden else (), strict=True
    ):
        if not unknowns([graph], values):
            point[variable.name] = Evaluator([graph], values)()[0]
    return point


def looked_up(
    graphs: list[Variable], held: Container[Hashable], set_to: Container[Hashable]
) -> list[Variable]:
    """Return the variables to look up.

    They are the random ones, the deterministics in `set_to`, and those that stand in for a random
    variable that is not held.
    """

    def is_looked_up(variable: Variable) -> bool:
        if is_random(variable) or variable.owner is None:
            return bool(unknowns([variable]))
        if variable.name in held and marker_of(variable):
            return True
        return variable.name in set_to or (
            variable.name in held and any(each.name not in held for each in unknowns([variable]))
        )

    def parents(variable: Variable) -> list[Variable]:
        return [] if variable.owner is None or is_looked_up(variable) else variable.owner.inputs

    return [each for each in walk(graphs, parents) if is_looked_up(each)]


def _variables(
    graphs: list[Variable], held: Recorded, argument: str, set_to: Container[Hashable]
) -> list[Variable]:
    """Return the variables to look up, with any deterministic that the source has otherwise."""
    names = {*held.draws, *held.constants}
    wanted = looked_up(graphs, names, set_to)
    if missing := sorted(str(each.name or each) for each in wanted if each.name not in names):
        raise ValueError(
            f"The GP depends on {', '.join(missing)}, but "
            + (f"{argument} has no value for that. " if argument else "no values were given. ")
            + "Pass gp.posterior the result of pm.sample or pm.find_MAP for this model."
        )
    # pm.do may give a deterministic another formula, and a point may give it any value.
    between = [
        each
        for each in ancestors(graphs, blockers=wanted)
        if each.name in names and each.owner and each not in wanted and not reads_data(each)
    ]
    if not between:
        return wanted
    picks = held.picks()
    computed = Evaluator(between, drawn={each: held.at(each, picks) for each in wanted})
    changed = set()
    for place, variable in enumerate(between):
        with suppress(ValueError):
            ours = [computed(draw)[place] for draw in range(len(picks))]
            theirs = held.at(variable, picks)
            if not np.allclose(ours, theirs, held.tolerance([variable]), atol=0):
                changed.add(variable.name)
    return looked_up(graphs, names, changed | {x.name for x in wanted}) if changed else wanted


def _read_trace(
    regression: Regression, trace: Trace, graphs: list[Variable], fitted: bool
) -> Draws:
    if count := trace.exceptions():
        raise ValueError(
            f"The log density raised an exception in {count:,} of the draws in source, and nutpie "
            f"took each for a divergence, so the draws avoid those values. {failure_in_sampling()}"
        )
    held = Recorded(regression, trace.draws.data_vars, trace.constants)
    wanted = _variables(graphs, held, "source", trace.constants)
    used = set(ancestors(graphs, blockers=wanted))
    likelihood = regression.likelihood
    density = RecordedDensity(regression, trace, held) if likelihood else None
    alone = density.alone.fs if density else []
    # How many normals these have depends on the version that drew them.
    waiting = [x for x in wanted if any(x.name == f"{f.name}_rotated_" for f in alone if f in used)]
    drawn = {x: held.drawn(x) for x in wanted if x.name in held.draws and x not in waiting}
    fixed = {each: held.fixed(each) for each in wanted if each.name not in held.draws}
    if fitted and likelihood and not likelihood.observed and likelihood.name in held.draws:
        drawn[regression.y] = held.drawn(regression.y, likelihood.name)
    if fitted and density:
        fixed |= fitted_data(regression, trace, held, density, fixed, drawn)
    is_earlier = density.has_earlier_jitter if density else None
    if waiting and density and density.has_earlier_normals(fixed):
        every = list(range(trace.shape[0] * trace.shape[1]))
        drawn |= {f: x for f, x in density.alone.earlier(fixed, every).items() if f in used}
        is_earlier = True
    else:
        drawn |= {each: held.drawn(each) for each in waiting}
    beside = (trace.beside(group) for group in ("posterior_predictive", "predictions"))
    later = {k: v for group in beside if group for k, v in group.data_vars.items()}
    everything = Recorded(regression, {**later, **held.draws}, {})
    skipped = {*(each.name for each in wanted), *trace.held("observed_data")}
    chains, draws = (trace.draws[name].to_numpy().copy() for name in ("chain", "draw"))
    return Draws(
        fixed | shared_values(graphs, fixed | drawn),
        drawn,
        chains,
        draws,
        sampled=True,
        others=everything.others(skipped, _OTHERS_BYTES),
        has_earlier_jitter=is_earlier,
    )


def as_point(point: Any) -> Any:
    """Return one draw of a trace as a point, and anything but a trace as it is."""
    if not is_trace(point):
        return point
    trace = Trace.of(point)
    if trace.shape != (1, 1):
        raise TypeError(
            "point is a whole trace, and predict takes one set of values. Use "
            "gp.posterior(idata).predict(Xnew) to predict over all the draws."
        )
    draw: xr.Dataset = trace.draws.isel(chain=0, draw=0, drop=True)
    return {**trace.held("constant_data"), **draw.data_vars}
