"""Reads draws of a curve, whoever made them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from pmgp.data.times import as_coordinates
from pmgp.posterior.access import Mixtures

Array = np.ndarray

_GROUPS = ("posterior", "posterior_predictive", "predictions")


def read_sampled(sampled: Any, var_name: str | None, curve: Mixtures) -> Array:
    """Return the draws over (chain, draw, point), without a copy where possible."""
    if isinstance(sampled, xr.DataTree | xr.Dataset):
        sampled = _variable(sampled, var_name)
    elif var_name is not None:
        raise ValueError("var_name is given, but sampled is one array already. Leave it out.")
    if isinstance(sampled, xr.DataArray):
        _check_inputs(sampled, curve.coordinates)
        sampled = _chain_and_draw_first(sampled)
    try:
        values = np.asarray(np.ma.filled(sampled, np.nan) if np.ma.isMA(sampled) else sampled)
    except ValueError:
        raise ValueError("sampled is ragged. Cut its chains to one length.") from None
    if values.dtype.kind not in "fiu":
        raise TypeError(f"sampled holds {values.dtype} values. Pass an array of numbers.")
    shape, count = values.shape, len(curve.X)
    if values.ndim == 4 and shape[2] == curve.replicates:
        values = values[:, :, curve.replicate]
    if values.ndim not in (2, 3) or shape[-1] != count or not values.size:
        raise ValueError(
            f"sampled has shape {shape}, but Xnew has {count} rows. Pass draws of shape "
            f"(chain, draw, {count}), or (draw, {count}) for one chain."
        )
    values = values[None] if values.ndim == 2 else values
    # The extremes show any NaN or infinity, with no second array of this size.
    finite = np.isfinite(values.min(axis=(0, 1))) & np.isfinite(values.max(axis=(0, 1)))
    if not finite.all():
        point = finite.argmin()
        chain, draw = np.argwhere(~np.isfinite(values[..., point]))[0]
        raise ValueError(
            f"sampled holds NaN or infinity, first at chain {chain}, draw {draw}, point {point}. "
            "Find out why the sampler gave it, or leave that point out of sampled and Xnew."
        )
    return values


def _variable(source: xr.DataTree | xr.Dataset, name: str | None) -> xr.DataArray:
    groups: dict[str, Any] = {"": source}
    if isinstance(source, xr.DataTree) and not source.data_vars:
        groups = {group: source.children[group] for group in _GROUPS if group in source.children}
    names = sorted({str(each) for group in groups.values() for each in group.data_vars})
    if name is None and len(names) == 1:
        name = names[0]
    holders = [group for group, held in groups.items() if name in held.data_vars]
    if not holders:
        raise ValueError(f"var_name is {name!r}, but sampled holds {names}. Pass one of those.")
    if len(holders) > 1:
        raise ValueError(
            f"sampled holds {name!r} in each of {holders}. Pass one group, such as "
            f"idata.{holders[-1]}."
        )
    return groups[holders[0]][name]


def _chain_and_draw_first(array: xr.DataArray) -> xr.DataArray:
    if "sample" in array.dims and {"chain", "draw"} <= set(array["sample"].coords):
        whole = array.unstack("sample")
        # A subset of the draws would unstack with gaps.
        array = whole if whole.size == array.size else array
    if "sample" in array.dims:
        return array.transpose("sample", ...)
    if "draw" not in array.dims:
        if "chain" in array.dims or "point" in array.dims[:-1]:
            raise ValueError(
                f"sampled has the dimensions {array.dims}. Name them chain, draw and point."
            )
        return array
    if "chain" not in array.dims:
        array = array.expand_dims("chain")
    if array.ndim == 2:
        array = array.expand_dims("point")
    return array.transpose("chain", "draw", "replicate", ..., missing_dims="ignore")


def _check_inputs(array: xr.DataArray, coordinates: Mapping[str, Array]) -> None:
    for name, values in as_coordinates(coordinates).items():
        if name not in array.coords or array[name].dims != ("point",):
            continue
        own = array[name].to_numpy()
        if own.shape == values.shape and not np.array_equal(own, values):
            raise ValueError(
                f"sampled was drawn at other values of {name!r} than Xnew holds. Pass the same "
                "inputs, in the same order."
            )
