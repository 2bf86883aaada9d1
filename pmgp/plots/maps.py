"""The posterior over two inputs."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmgp.diagnostics.report import input_names, percent
from pmgp.plots import _axes

Array = np.ndarray

_LONGITUDES, _LATITUDES = ("lon", "long", "lng", "longitude"), ("lat", "latitude")
# Two inputs whose ranges differ by more than this factor are taken to have different units.
_SAME_UNITS = 4.0
# A grid with fewer of its cells filled than this is taken for scattered points.
_LEAST_FILLED = 0.02
# Areas in square points: a prediction's dot, and the largest and the least mark of an observation.
_DOT, _MARKER, _SPECK = 20.0, 8.0, 0.6
# The share of a panel that the marks may cover.
_MARKED = 0.04


def plot_map(
    prediction: xr.Dataset,
    ax: _axes.AxesLike = None,
    *,
    data: xr.DataArray | None = None,
    x: str | None = None,
    y: str | None = None,
    aspect: float | str | None = None,
) -> Any:
    """Draw the mean, and the sd or a band's width, over two inputs, and return the two axes.

    A grid, in any order, is drawn as cells. Those that are absent or NaN stay blank. Other inputs
    are drawn as dots.

    Parameters
    ----------
    prediction
        The result of `post.predict` or `post.band`, with or without a `transform`.
    ax
        Two axes to draw in.
    data
        `post.data`, to mark where the observations are. The more there are, the finer the marks,
        and where they would still crowd the map, one stands for several.
    x, y
        The inputs for the two axes. By default they are the two that vary.
    aspect
        "equal", "auto" to fill the panel, or the length of a unit of y over that of x. By default
        inputs named as longitude and latitude are drawn to scale, and other numbers get equal axes
        if their ranges are within a factor of 4.

    Examples
    --------
    >>> plane = pmgp.ConjugateGP(cov_func=pm.gp.cov.ExpQuad(2, ls=1.0))
    >>> surface = plane.condition([[0, 0], [1, 2]], [1, -1], sigma=0.1)
    >>> grid = pm.math.cartesian(np.linspace(0, 1, 5), np.linspace(0, 2, 5))
    >>> mean_ax, sd_ax = pmgp.plot_map(surface.predict(grid), data=surface.data)
    """
    if not (0 < aspect < np.inf if isinstance(aspect, Real) else aspect in (None, "equal", "auto")):
        raise ValueError(f'aspect is {aspect!r}. Pass "equal", "auto" or a positive number.')
    if not isinstance(prediction, xr.Dataset) or not any(
        {"mean", *spread} <= set(prediction) for spread in (["sd"], ["lower", "upper"])
    ):
        raise TypeError("prediction must be the result of post.predict(Xnew) or post.band(Xnew).")
    prediction = _axes.one_curve("prediction", prediction)
    if prediction["mean"].ndim != 1:
        raise ValueError("prediction has a value for each draw. Predict without per_draw.")
    others = [name for name in _axes.varying_inputs(prediction) if name not in (x, y)]
    names = [name or (others.pop(0) if others else "") for name in (x, y)]
    if others or names[0] == names[1] or not set(names) <= set(input_names(prediction)):
        raise ValueError(
            f"A map needs two inputs that vary, and these do: {_axes.varying_inputs(prediction)}. "
            "Predict with the others held at one value, and name the two as x= and y=."
        )
    if x is None and y is None and _are_degrees(*names[::-1]):
        names.reverse()
    if data is not None:
        data = _axes.along("data", data, names, "post.data")
        data = data.isel(point=data.notnull().to_numpy())
    places = [_axes.positions(prediction, name) for name in names]
    aspect, grid = aspect or _aspect(prediction, names), _grid(places)
    shape = 1.0 if aspect == "auto" else _shape(places, 1.0 if aspect == "equal" else aspect)
    # Wide maps go one above the other.
    columns, height = (1, max(4.8 * shape, 1.0)) if shape < 0.6 else (2, min(2.2 * shape, 5.0))
    axes = _axes.panels(ax, 2, columns, height, sharex=True, sharey=True)
    for panel, (label, field), colours in zip(
        axes, _fields(prediction), (None, "magma"), strict=True
    ):
        values, area = field.to_numpy(), _area(panel, shape)
        # A vector file would otherwise hold a shape for each cell.
        style = {"cmap": colours, "rasterized": True}
        if grid:
            (column, across), (row, up) = grid
            image = np.full((len(up), len(across)), np.nan)
            image[row, column] = values
            drawn = panel.pcolormesh(across, up, image, shading="nearest", **style)
        else:
            size = min(_DOT, 2 * area / len(values))
            drawn = panel.scatter(*places, c=values, s=size, linewidths=0, **style)
        if data is not None:
            _mark(panel, [_axes.positions(data, each) for each in names], area)
        panel.set_aspect(aspect)
        # Unlike a bar that takes its own room, this one is as tall as the map.
        bar = panel.inset_axes((1.03, 0, 0.04, 1))
        panel.figure.colorbar(drawn, cax=bar, label=label)
        _axes.label_axis(panel.xaxis, prediction, names[0])
        _axes.label_axis(panel.yaxis, prediction, names[1])
    for panel in axes if ax is None else ():
        panel.label_outer()
    return axes


def _fields(prediction: xr.Dataset) -> list[tuple[str, xr.DataArray]]:
    """Return each panel's label and values."""
    mean = "posterior mean", prediction["mean"]
    if "sd" in prediction:
        return [mean, ("posterior sd", prediction["sd"])]
    band = f"{percent(prediction.attrs['prob'])} band" if "prob" in prediction.attrs else "band"
    return [mean, (f"width of the {band}", prediction["upper"] - prediction["lower"])]


def _are_degrees(across: str, up: str) -> bool:
    return across.lower() in _LONGITUDES and up.lower() in _LATITUDES


def _aspect(prediction: xr.Dataset, names: list[str]) -> float | str:
    across, up = (prediction[name].to_numpy() for name in names)
    if not {across.dtype.kind, up.dtype.kind} <= set("fiu"):
        return "auto"
    if _are_degrees(*names) and np.abs(up).max() <= 90:
        # A degree of longitude shrinks with the cosine of the latitude.
        return float(1 / np.cos(np.radians(min(abs(up.max() + up.min()) / 2, 85))))
    return "equal" if 1 / _SAME_UNITS <= _shape([across, up], 1.0) <= _SAME_UNITS else "auto"


def _shape(places: list[Array], aspect: Any) -> float:
    """Return the map's height over its width."""
    if any(each.dtype.kind not in "fiu" for each in places):
        return 1.0
    width, height = (float(np.ptp(each)) for each in places)
    return aspect * height / width if width and height else 1.0


def _area(panel: Any, shape: float) -> float:
    """Return about how many square points the map will cover."""
    width, height = panel.bbox.size * 72 / panel.figure.dpi
    return min(width, height / shape) ** 2 * shape


def _grid(places: list[Array]) -> list[tuple[Array, Array]] | None:
    """If the points are on a grid, return for each axis their cells, and the cells' centres."""
    found = [pd.factorize(each, sort=True) for each in places]
    (column, across), (row, up) = found
    filled, cells = len(np.unique(row * len(across) + column)), len(across) * len(up)
    if filled == cells:
        return found
    if filled < max(2 * len(across), 2 * len(up), _LEAST_FILLED * cells):
        return None
    return [_with_gaps(*each) for each in found]


def _with_gaps(codes: Array, centres: Array) -> tuple[Array, Array]:
    """Put back whole rows that a mask took from an even grid, lest their neighbours stretch."""
    if centres.dtype.kind not in "fiu" or len(centres) < 3:
        return codes, centres
    gaps = np.diff(centres)
    steps = gaps / gaps.min()
    if np.abs(steps - np.rint(steps)).max() > 0.05 or len(centres) < _LEAST_FILLED * steps.sum():
        return codes, centres
    cells = np.r_[0, np.cumsum(np.rint(steps))].astype(np.intp)
    return cells[codes], np.linspace(centres[0], centres[-1], cells[-1] + 1)


def _mark(panel: Any, seen: list[Array], area: float) -> None:
    """Mark the observations, and leave the limits to the map."""
    limits, room = panel.axis(), _MARKED * area
    if len(seen[0]) * _MARKER <= room:
        panel.scatter(*seen, s=_MARKER, color="white", edgecolors="black", linewidths=0.4)
    else:
        if len(seen[0]) * _SPECK > room:
            # One mark in each small cell still shows every gap, and every lone point.
            numbers = panel.convert_xunits(seen[0]), panel.convert_yunits(seen[1])
            shares = panel.transLimits.transform(np.column_stack(numbers))
            cells = np.floor(shares * np.sqrt(room / _SPECK))
            kept = np.unique(cells, axis=0, return_index=True)[1]
            seen = [each[kept] for each in seen]
        size = max(room / len(seen[0]), _SPECK)
        panel.scatter(*seen, s=min(size, _MARKER), color="white", linewidths=0, rasterized=True)
    panel.axis(limits)
