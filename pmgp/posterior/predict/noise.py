"""The noise at new points, where the user gives it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr
from pymc.gp.cov import BaseCovariance
from pytensor.tensor import TensorVariable

from pmgp.algebra.form import NOISE
from pmgp.binding.binding import check_sd, noise_sd
from pmgp.binding.regression import Regression
from pmgp.data.aliases import Numeric
from pmgp.data.labels import common_rows, row_labels
from pmgp.data.tables import numbers
from pmgp.data.traces import SAMPLE_DIMS
from pmgp.graphs.evaluator import Evaluator
from pmgp.graphs.tensors import as_tensor

if TYPE_CHECKING:
    from pmgp.binding.source import Draws

Array = np.ndarray


def check_request(
    regression: Regression, noise: bool, sigma_new: Numeric, flag: str = "noise"
) -> None:
    """Refuse a request for noise that lacks its sd, or has one to no purpose."""
    structure = regression.structure
    known = not regression.functions.positional.isdisjoint(structure.noise_slots)
    if sigma_new is None and noise and (known or structure.goes_by_row([NOISE])):
        raise ValueError(
            f"{flag}=True needs the noise at the new points, but sigma has values for the rows of "
            "X, or a prior was given none. Pass sigma_new=, as one sd or one for each new point."
        )
    if sigma_new is not None and not noise:
        raise ValueError(f"sigma_new has no effect without {flag}=True. Pass both, or neither.")
    if isinstance(sigma_new, BaseCovariance):
        raise TypeError(
            "sigma_new is a covariance function. Pass one sd, or one for each new point."
        )


def sd_graph(sigma_new: Numeric, labels: pd.Index | None) -> TensorVariable:
    """Return `sigma_new` as a vector. Its row labels must be the new inputs' `labels`."""
    common_rows({"Xnew": labels, "sigma_new": row_labels(sigma_new)})
    return pt.atleast_1d(as_tensor("sigma_new", noise_sd("sigma_new", sigma_new))).ravel()


def check_length(size: int, count: int) -> None:
    if size not in (1, count):
        raise ValueError(
            f"Xnew has {count} rows but sigma_new has {size} values. Pass one for each."
        )


class NewNoise:
    """`sigma_new` at each draw, from numbers, a tensor of the model, or an array by draw."""

    def __init__(
        self, draws: Draws, sigma_new: Numeric, labels: pd.Index | None, count: int
    ) -> None:
        self.count = count
        self.values: Array | Evaluator
        if _goes_by_draw(sigma_new, draws, count):
            self.values = per_draw("sigma_new", sigma_new, draws)
            check_sd("sigma_new", self.values)
            if isinstance(sigma_new, xr.DataArray):
                one = sigma_new.isel(dict.fromkeys(SAMPLE_DIMS, 0), missing_dims="ignore")
                common_rows({"Xnew": labels, "sigma_new": row_labels(one)})
        else:
            self.values = draws.evaluator("sigma_new", sd_graph(sigma_new, labels))
        check_length(self._sd(0).size, count)

    def _sd(self, draw: int) -> Array:
        return self.values[draw] if isinstance(self.values, np.ndarray) else self.values(draw)[0]

    def variance(self, draw: int, rows: slice) -> Array:
        return np.broadcast_to(self._sd(draw), self.count)[rows] ** 2


def _goes_by_draw(values: Any, draws: Draws, count: int) -> bool:
    if isinstance(values, xr.DataArray):
        return not {*SAMPLE_DIMS, "sample"}.isdisjoint(values.dims)
    if not isinstance(values, np.ndarray):
        return False
    return values.ndim == 3 or (values.shape == draws.shape and values.size not in (1, count))


def per_draw(name: str, values: Any, draws: Draws) -> Array:
    """Return values over (chain, draw, …) with the chains end to end, matched by their labels."""
    if draws.origin is not None:
        raise ValueError(
            f"{name} has values for each draw, but update has resampled the draws. Pass numbers, "
            "or for sigma_new a tensor of the model's variables."
        )
    if isinstance(values, xr.DataArray):
        if "sample" in values.dims:
            stacked = isinstance(values.indexes.get("sample"), pd.MultiIndex)
            whole = stacked and draws.shape != (1, values.sizes["sample"])
            values = (
                values.unstack("sample")
                if whole
                else values.drop_vars(["sample", *SAMPLE_DIMS], errors="ignore").rename(
                    sample="draw"
                )
            )
        for dim, labels in zip(SAMPLE_DIMS, (draws.chains, draws.draws), strict=True):
            if dim not in values.dims:
                values = values.expand_dims(dim)
            elif dim in values.indexes and not np.array_equal(values[dim], labels):
                if not np.isin(labels, values[dim]).all():
                    raise ValueError(
                        f"{name} has other values of {dim} than the posterior. Take it from the "
                        "same draws."
                    )
                values = values.sel({dim: labels})
        values = values.transpose(*SAMPLE_DIMS, ...)
    array = numbers(name, values)
    if array.shape[:2] != draws.shape:
        raise ValueError(
            f"{name} has shape {array.shape}. Values for each draw start with (chain, draw): "
            f"{draws.shape}."
        )
    return array.reshape(draws.count, -1)
