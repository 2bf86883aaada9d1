"""The posterior over two inputs."""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pmgp.diagnostics.report import input_names, percent
from pmgp.plots import _axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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
_MOST_PANELS = 36


def plot_map(
    prediction: xr.Dataset,
    ax: _axes.AxesLike = None,
    *,
    data: xr.DataArray | None = None,
    x: str | None = None,
    y: str | None = None,
    by: str | None = None,
    aspect: float | str | None = None,
) -> Any:
    """Draw the mean, and the sd or a band's width, over two inputs, and return the axes.

    A grid, in any order, is drawn as cells. Those that are absent or NaN stay blank. Other inputs
    are drawn as dots. If a third input varies, such as the year, each of its values has a pair of
    panels, on common colour scales: all the means come first, then all the sds.

    Parameters
    ----------
    prediction
        The result of `post.predict` or `post.band`, with or without a `transform`.
    ax
        The axes to draw in: two, or two for each value of `by`.
    data
        `post.data`, to mark where the observations are. The more there are, the finer the marks,
        and where they would still crowd the map, one stands for several.
    x, y
        The inputs for the two axes. By default they are the two that vary.
    by
        The input that has panels for each of its values. By default it is the one with the fewest
        values, if three vary.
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
    names, by = _inputs(prediction, *(_axes.coordinate(prediction, each) for each in (x, y, by)))
    if x is None and y is None and _are_degrees(*names[::-1]):
        names.reverse()
    if data is not None:
        data = _axes.along("data", data, names, "post.data")
        data = data.isel(point=data.notnull().to_numpy())
    places = [_axes.positions(prediction, name) for name in names]
    aspect = aspect or _aspect(prediction, names)
    shape = 1.0 if aspect == "auto" else _shape(places, 1.0 if aspect == "equal" else aspect)
    codes, levels = pd.factorize(prediction[by].to_numpy(), sort=True) if by else (None, [None])
    axes = _layout(ax, len(levels), shape)
    for panels, (label, field), colours in zip(
        axes.reshape(2, -1), _fields(prediction), (None, "magma"), strict=True
    ):
        limits = {"vmin": field.min().item(), "vmax": field.max().item()}
        # A vector file would otherwise hold a shape for each cell.
        style = {"cmap": colours, "rasterized": True, **limits}
        for code, (panel, level) in enumerate(zip(panels, levels, strict=True)):
            own, area = codes == code if by else slice(None), _area(panel, shape)
            drawn = _draw(panel, [x[own] for x in places], field.to_numpy()[own], area, style)
            if data is not None:
                seen = data.isel(point=data[by].to_numpy() == level) if by in data.coords else data
                _mark(panel, [_axes.positions(seen, each) for each in names], area)
            panel.set_aspect(aspect)
            if by:
                panel.set_title(_title(by, level), fontsize="medium")
            _axes.label_axis(panel.xaxis, prediction, names[0])
            _axes.label_axis(panel.yaxis, prediction, names[1])
        # Unlike a bar that takes its own room, an inset is as tall as the map.
        room = {"ax": panels} if by else {"cax": panel.inset_axes((1.03, 0, 0.04, 1))}
        panel.figure.colorbar(drawn, label=label, **room)
    for panel in axes if ax is None else ():
        panel.label_outer()
    return axes


def _inputs(
    prediction: xr.Dataset, x: str | None, y: str | None, by: str | None
) -> tuple[list[str], str | None]:
    """Return the inputs for the two axes, and the one for the panels, if any."""
    varying, known = _axes.varying_inputs(prediction), input_names(prediction)
    if by is not None and by not in known:
        raise ValueError(f"by is {by!r}, but the inputs are {known}. Pass one of them.")
    others = [name for name in varying if name not in (x, y, by)]
    counts = {name: len(pd.unique(prediction[name].to_numpy())) for name in known}
    if by is None and len(others) > (x is None) + (y is None) and _repeats(prediction, [x, y]):
        others.remove(by := min(reversed(others), key=counts.__getitem__))
    names = [name or (others.pop(0) if others else "") for name in (x, y)]
    if x and y and not _repeats(prediction, [x, y, by]):
        # A covariate, such as depth, has one value in each cell.
        others = []
    if others or len({*names, by}) < 3 or not set(names) <= set(known):
        raise ValueError(
            f"A map needs two inputs that vary, and these do: {varying}. Name the two as x= and "
            "y=, and one that has a panel for each value as by=. Hold any others at one value."
        )
    if by and counts[by] > _MOST_PANELS:
        raise ValueError(
            f"{by} has {counts[by]} values, which is too many for a panel each. Predict at "
            f"{_MOST_PANELS} or fewer, or name the map's two inputs as x= and y=."
        )
    return names, by


def _repeats(prediction: xr.Dataset, names: list[str | None]) -> bool:
    """Whether two points may share a place, as they do in these inputs or if an axis is unnamed."""
    cells = {name: prediction[name].to_numpy() for name in names if name in prediction.coords}
    return len(cells) < 2 or bool(pd.DataFrame(cells).duplicated().any())


def _layout(ax: _axes.AxesLike, count: int, shape: float) -> Array:
    """Return `count` axes for the means, then as many for the sds."""
    if count == 1 or ax is not None:
        # Wide maps go one above the other.
        columns, height = (1, max(4.8 * shape, 1.0)) if shape < 0.6 else (2, min(2.2 * shape, 5.0))
        return _axes.panels(ax, 2 * count, columns, height, sharex=True, sharey=True)
    columns = min(count, 3 if count in (5, 6, 9) else 4)
    rows, height = -(-count // columns), 0.3 + min(5.0 / columns * shape, 4.0)
    axes = _axes.panels(None, 2 * rows * columns, columns, height, sharex=True, sharey=True)
    for spare in axes.reshape(2, -1)[:, count:].ravel():
        spare.remove()
    return axes.reshape(2, -1)[:, :count].ravel()


def _title(name: str, level: object) -> str:
    if isinstance(level, np.datetime64):
        level = np.datetime_as_string(level, unit="auto")
    return _axes.plain(f"{name} {level:g}" if isinstance(level, float) else f"{name} {level}")


def _draw(panel: Axes, places: list[Array], values: Array, area: float, style: dict) -> Any:
    if not (grid := _grid(places)):
        size = min(_DOT, 2 * area / len(values))
        return panel.scatter(places[0], places[1], c=values, s=size, linewidths=0, **style)
    (column, across), (row, up) = grid
    image = np.full((len(up), len(across)), np.nan)
    image[row, column] = values
    return panel.pcolormesh(across, up, image, shading="nearest", **style)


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


def _area(panel: Axes, shape: float) -> float:
    """Return about how many square points the map will cover."""
    width, height = np.array(panel.bbox.size) * 72 / panel.figure.dpi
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


def _mark(panel: Axes, seen: list[Array], area: float) -> None:
    """Mark the observations, and leave the limits to the map."""
    limits, room = panel.axis(), _MARKED * area
    if len(seen[0]) * _MARKER <= room:
        panel.scatter(
            seen[0], seen[1], s=_MARKER, color="white", edgecolors="black", linewidths=0.4
        )
    else:
        if len(seen[0]) * _SPECK > room:
            # One mark in each small cell still shows every gap, and every lone point.
            numbers = panel.convert_xunits(seen[0]), panel.convert_yunits(seen[1])
            shares = panel.transLimits.transform(np.column_stack(numbers))
            cells = np.floor(shares * np.sqrt(room / _SPECK))
            kept = np.unique(cells, axis=0, return_index=True)[1]
            seen = [each[kept] for each in seen]
        size = max(room / len(seen[0]), _SPECK)
        panel.scatter(
            seen[0], seen[1], s=min(size, _MARKER), color="white", linewidths=0, rasterized=True
        )
    panel.axis(limits)
