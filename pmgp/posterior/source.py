"""Finds a value for every variable of a regression, in a trace or a point."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pmgp.posterior.fitted_data import fitted_data
from pmgp.posterior.regression import Regression
from pmgp.structure.graphs import Evaluator, is_random, sources, unknowns

Array = np.ndarray


@dataclass(frozen=True)
class Draws:
    """Copies of the values: `fixed` ones, and `drawn` ones with chains laid end to end."""

    fixed: Mapping[Variable, Array]
    drawn: Mapping[Variable, Array] = field(default_factory=dict)
    chains: Array = field(default_factory=lambda: np.arange(1))
    draws: Array = field(default_factory=lambda: np.arange(1))
    sampled: bool = False

    @property
    def count(self) -> int:
        return len(self.chains) * len(self.draws)

    def spread(self, per_chain: int) -> list[int]:
        """Return how many curves each draw makes, to spread `per_chain` evenly over a chain."""
        length = len(self.draws)
        counts = np.bincount(np.arange(per_chain) * length // per_chain, minlength=length)
        return np.tile(counts, len(self.chains)).tolist()


def is_trace(source: Any) -> bool:
    if isinstance(source, xr.Dataset):
        return not {"chain", "draw", "sample"}.isdisjoint(source.dims)
    return isinstance(source, xr.DataTree)


def read_source(regression: Regression, source: Any, also: Sequence[Variable] = ()) -> Draws:
    """Return the values that the regression, and the graphs in `also`, need from `source`."""
    graphs = [*regression.graphs, *also]
    if is_trace(source):
        return _read_trace(regression, source, graphs)
    if not isinstance(source, Mapping | None):
        raise TypeError(
            f"source is a {type(source).__name__}. Pass the DataTree that pm.sample returns, or a "
            "dict of values such as pm.find_MAP returns."
        )
    point = _untransformed(
        regression.model, {str(name): value for name, value in (source or {}).items()}
    )
    named = _named(graphs, point, "source" if source is not None else "")
    fixed = {each: _shaped(each, np.array(point[each.name]), 0) for each in named}
    return Draws(fixed | {each: each.get_value() for each in sources(graphs, fixed)})


def _untransformed(model: Any, point: dict[str, Any]) -> dict[str, Any]:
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


def _named(graphs: list[Variable], available: Any, argument: str) -> list[Variable]:
    """Return the variables to look up: random ones, or deterministics of any that are absent."""
    absent = [each for each in unknowns(graphs) if each.name not in available]
    stand_ins = {
        each
        for each in (ancestors(graphs) if absent else ())
        if each.name in available and not is_random(each) and set(absent) & set(unknowns([each]))
    }
    needed = unknowns(graphs, stand_ins)
    if missing := sorted(str(each.name or each) for each in needed if each.name not in available):
        raise ValueError(
            f"The GP depends on {', '.join(missing)}, but "
            + (f"{argument} has no value for that. " if argument else "no values were given. ")
            + "Pass gp.posterior the result of pm.sample or pm.find_MAP for this model."
        )
    reached = set(ancestors(graphs, blockers=[*stand_ins, *needed]))
    return [*needed, *(each for each in stand_ins if each in reached)]


def _shaped(variable: Variable, values: Array, leading: int) -> Array:
    """Return `values` in the variable's dtype, or raise if they cannot be its values."""
    shape, expected = values.shape[leading:], variable.type.shape
    if np.prod(shape) == 1 and all(size in (1, None) for size in expected):
        shape = (1,) * variable.ndim
    if len(shape) != variable.ndim or any(
        e not in (None, s) for e, s in zip(expected, shape, strict=True)
    ):
        raise ValueError(
            f"source holds {variable.name} with shape {shape}, but the model's has shape "
            f"{expected}. Pass one value of it, or the whole result of pm.sample."
        )
    if not np.isfinite(values).all():
        raise ValueError(f"source holds NaN or infinity for {variable.name}. Remove those draws.")
    return values.reshape(values.shape[:leading] + shape).astype(variable.dtype)


def _posterior_group(source: xr.DataTree | xr.Dataset) -> tuple[xr.Dataset, xr.DataTree]:
    """Return the draws along (chain, draw), and the tree that they came from."""
    if isinstance(source, xr.Dataset):
        tree, draws = xr.DataTree(), source
    elif source.data_vars:
        tree, draws = source.root, source.to_dataset()
    elif "posterior" in source.children:
        tree, draws = source, source.children["posterior"].to_dataset()
    else:
        raise ValueError(
            f"source has no posterior group, only {list(source.children)}. Pass the result of "
            "pm.sample, or one group of draws such as idata.prior."
        )
    if "sample" in draws.dims and "draw" not in draws.dims:
        draws = draws.drop_vars(["sample", "chain", "draw"], errors="ignore").rename(sample="draw")
    draws = draws.expand_dims([name for name in ("chain", "draw") if name not in draws.dims])
    if not draws.sizes["chain"] * draws.sizes["draw"]:
        raise ValueError("source holds no draws. Pass the result of pm.sample.")
    return draws, tree


def _read_trace(regression: Regression, source: Any, graphs: list[Variable]) -> Draws:
    posterior, tree = _posterior_group(source)
    # pm.do and pm.observe turn a variable into data, which the trace then keeps elsewhere.
    groups = [tree.children[g] for g in ("constant_data", "observed_data") if g in tree.children]
    constants = {name: values for group in groups for name, values in group.data_vars.items()}
    fixed, drawn = {}, {}
    for variable in _named(graphs, {*posterior.data_vars, *constants}, "source"):
        if variable.name in posterior.data_vars:
            values = posterior[variable.name].transpose("chain", "draw", ...).to_numpy()
            drawn[variable] = _shaped(variable, values.reshape(-1, *values.shape[2:]), 1)
        else:
            fixed[variable] = _shaped(variable, constants[variable.name].to_numpy(), 0)
    shared = [each for each in sources(graphs, fixed | drawn) if isinstance(each, SharedVariable)]
    fixed |= fitted_data(regression, shared, tree, posterior)
    chains, draws = (posterior[name].to_numpy().copy() for name in ("chain", "draw"))
    return Draws(fixed, drawn, chains, draws, sampled=True)
