"""Reads a trace as any sampler wrote it, and puts its values in the model's order."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
import xarray as xr

from pmgp.data.labels import covers, places_of, same_labels, some_of
from pmgp.data.tables import is_counted, kind_of

Array = np.ndarray

SAMPLE_DIMS = ("chain", "draw")
# Statistics that only a step method other than NUTS records.
_OTHER_STEPS = frozenset({"accept", "accepted", "scaling", "nstep_in", "p_jump"})
# How nutpie reports a log density that raised.
_RAISED = re.compile(r"(?i)(error ?code\W*)1\b")
# How ArviZ and xarray name a dimension that has no name. Its numbers are positions.
_MADE_UP = re.compile(r"(^|_)dim_\d+$")


def is_trace(source: object) -> TypeGuard[xr.DataTree | xr.Dataset]:
    if isinstance(source, xr.Dataset):
        return not {*SAMPLE_DIMS, "sample"}.isdisjoint(source.dims)
    return isinstance(source, xr.DataTree)


@dataclass(frozen=True)
class Trace:
    """The draws of a sampler's result, with any data and statistics that it recorded."""

    draws: xr.Dataset  # over (chain, draw)
    tree: xr.DataTree
    group: str | None  # the one that the draws are, if they are a whole group of the tree

    @classmethod
    def of(cls, source: xr.DataTree | xr.Dataset) -> Trace:
        if isinstance(source, xr.Dataset):
            tree, draws, group = xr.DataTree(), source, None
        elif source.data_vars:
            tree, draws, group = source.root, source.to_dataset(), source.name
        elif "posterior" in source.children:
            tree, draws, group = source, source.children["posterior"].to_dataset(), "posterior"
        else:
            raise ValueError(
                f"source has no posterior group, only {list(source.children)}. Pass the result of "
                "pm.sample, or one group of draws such as idata.prior."
            )
        draws = by_chain_and_draw(draws)
        if not draws.sizes["chain"] * draws.sizes["draw"]:
            raise ValueError("source holds no draws. Pass the result of pm.sample.")
        return cls(draws, tree, group)

    @property
    def shape(self) -> tuple[int, int]:
        return self.draws.sizes["chain"], self.draws.sizes["draw"]

    def held(self, group: str) -> Mapping[Hashable, xr.DataArray]:
        return self.tree.children[group].data_vars if group in self.tree.children else {}

    @cached_property
    def constants(self) -> dict[Hashable, xr.DataArray]:
        """What was data during sampling, which includes all that pm.do and pm.observe set."""
        return {**self.held("constant_data"), **self.held("observed_data")}

    @property
    def may_be_rewritten(self) -> bool:
        """Predictive sampling that extends a trace overwrites its record of the data."""
        return bool({"posterior_predictive", "prior", "prior_predictive"} & set(self.tree.children))

    def beside(self, group: str) -> xr.Dataset | None:
        """Return another group at these draws, if it has them all."""
        if not self.held(group) or self.group != "posterior":
            return None
        other = by_chain_and_draw(self.tree.children[group].to_dataset())
        places = {dim: self.draws[dim].to_numpy() for dim in SAMPLE_DIMS}
        if all(np.array_equal(other[dim], places[dim]) for dim in SAMPLE_DIMS):
            return other
        held = all(covers(other.get_index(dim), pd.Index(places[dim])) for dim in SAMPLE_DIMS)
        return other.sel(places) if held else None

    def log_density(self) -> Array | None:
        """Return each draw's log density, if one sampler moved every variable and recorded it."""
        stats = self.beside("sample_stats")
        if stats is None:
            return None
        is_nuts = not {"depth", "tree_depth"}.isdisjoint(stats) and _OTHER_STEPS.isdisjoint(stats)
        if not (is_nuts or self.draws.attrs.get("sampler") == "independence"):
            return None
        recorded = stats.get("lp", stats.get("logp"))
        if recorded is None or set(recorded.dims) != set(SAMPLE_DIMS):
            return None
        return recorded.transpose(*SAMPLE_DIMS).to_numpy().ravel()

    def exceptions(self) -> int:
        """Return how many draws ended early since the log density raised. Only nutpie goes on."""
        stats = self.beside("sample_stats")
        if stats is None or "divergence_message" not in stats:
            return 0
        messages = stats["divergence_message"].to_numpy().ravel()
        return sum(isinstance(each, str) and bool(_RAISED.search(each)) for each in messages)


def by_chain_and_draw[T: (xr.Dataset, xr.DataArray)](draws: T) -> T:
    if "sample" in draws.dims and "draw" not in draws.dims:
        draws = draws.drop_vars(["sample", *SAMPLE_DIMS], errors="ignore").rename(sample="draw")
    return draws.expand_dims([name for name in SAMPLE_DIMS if name not in draws.dims])


def in_model_order(
    name: str,
    values: Any,
    dims: Sequence[str | None],
    coords: Mapping[Any, pd.Index],
    strict: bool = True,
) -> Array:
    """Return a copy of a variable's values, with its axes and their labels in the model's order.

    Any draws come first, chain after chain, on one axis. If `strict`, other labels are refused.
    """
    if isinstance(values, Mapping):
        values = pd.Series(values)
    if isinstance(values, pd.Series | pd.DataFrame):
        values = xr.DataArray(values.to_numpy(), {f"_{i}": x for i, x in enumerate(values.axes)})
    if not isinstance(values, xr.DataArray):
        return np.array(values)
    front = [dim for dim in SAMPLE_DIMS if dim in values.dims]
    own = [dim for dim in values.dims if dim not in front]
    for spelling in (dims, [f"{name}_dim_{axis}" for axis in range(len(own))]):
        own = list(spelling) if set(own) == set(spelling) and len(own) == len(spelling) else own
    values = values.transpose(*front, *own)
    for dim, model_dim in zip(own, dims if len(dims) == len(own) else [None] * len(own)):  # noqa: B905
        if (labels := values.indexes.get(dim)) is not None:
            made_up = dim != model_dim and bool(_MADE_UP.search(str(dim)))
            places = _places(name, labels, coords.get(model_dim), made_up, strict)
            values = values if places is None else values.isel({dim: places})
    array = np.array(values)
    return array.reshape(-1, *array.shape[len(front) :]) if front else array


def _places(
    name: str, labels: pd.Index, wanted: pd.Index | None, made_up: bool, strict: bool
) -> Array | None:
    """Return where the model's entries lie along one axis, or None if they are in order."""
    if wanted is not None and same_labels(labels, wanted):
        return None
    counted = labels.dtype.kind in "iu" and is_counted(labels.sort_values())
    if wanted is not None and not (made_up and counted):
        if wanted.is_unique and (strict or len(labels) == len(wanted)) and covers(labels, wanted):
            return places_of(wanted, labels)
        comparable = kind_of(labels) == kind_of(wanted) or covers(labels, wanted[:1])
        if strict and comparable and not counted:
            raise ValueError(
                f"source holds {name} for {some_of(labels)}, but the model has it for "
                f"{some_of(wanted)}. Pass draws of this model, with its labels."
            )
    return np.argsort(labels) if counted and not is_counted(labels) else None
