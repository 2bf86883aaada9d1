"""Bands of one curve, of components, and of groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pmgp.diagnostics.report import input_names, percent
from pmgp.plots import _axes
from pmgp.posterior.results import check_count, check_named

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType

type Bands = xr.Dataset | Sequence[xr.Dataset]

_MOST_PATHS, _MOST_PANELS = 20, 48


def _listed(band: Any) -> list[xr.Dataset]:
    bands = list(band) if isinstance(band, list | tuple) else [band]
    if not bands or not all(
        isinstance(each, xr.Dataset) and {"mean", "lower", "upper"} <= set(each) for each in bands
    ):
        raise TypeError("band must be the result of post.band(Xnew), or a list of those.")
    return [_axes.one_curve("band", each) for each in bands]


def _name(band: xr.Dataset, beside: list[xr.Dataset]) -> str:
    attrs = band.attrs
    words = [percent(attrs["prob"])] if "prob" in attrs else []
    words += ["prior"] * attrs.get("prior", 0)
    if attrs.get("noise"):
        words.append("band for all new data" if attrs.get("simultaneous") else "band for new data")
    elif attrs.get("simultaneous"):
        words.append("band for the whole curve")
    else:
        words.append("band" if attrs.get("prior") else "credible band")
    if attrs.get("kind") == "fixed" and any(x.attrs.get("kind") != "fixed" for x in beside):
        words.append("(hyperparameters fixed)")
    return " ".join(words)


def plot_band(
    band: Bands,
    ax: Axes | None = None,
    *,
    data: xr.DataArray | None = None,
    paths: xr.DataArray | None = None,
    x: str | None = None,
    color: ColorType = "C0",
    label: str | None = None,
    legend: bool = True,
) -> Axes:
    """Draw a band and its mean, and return the axes.

    Parameters
    ----------
    band
        The result of `post.band`, or a list of them to nest.
    ax
        The axes to draw in. By default it is a new figure's.
    data
        Observations to show: `post.data`.
    paths
        Curves from `post.draw`. At most 20 of them are shown, evenly spaced.
    x
        The input for the horizontal axis, if more than one varies.
    color, label, legend
        The colour, a name for the curve in the legend, and whether to show a legend.

    Examples
    --------
    >>> Xnew = np.linspace(0, 3, 50)
    >>> ax = pmgp.plot_band([post.band(Xnew, 0.5), post.band(Xnew, 0.95)], data=post.data)
    >>> ax.get_xlabel()
    'x'
    """
    bands = _listed(band)
    x = _axes.horizontal(bands[0], x)
    bands = [_axes.in_order(each, _axes.horizontal(each, x)) for each in bands]
    if data is not None:
        data = _axes.along("data", data, [x], "post.data")
    if paths is not None:
        paths = _axes.in_order(_axes.along("paths", paths, [x], "post.draw(Xnew)"), x)
    [axes] = _axes.panels(ax, 1)
    prefix = "" if label is None else f"{_axes.plain(label)}: "
    at = _axes.positions(bands[0], x)
    # Labels, or one place, have nothing between them to join up.
    apart = _axes.is_labelled(at) or len(np.unique(at)) == 1
    style = "o" if apart else "-"
    axes.plot(at, bands[0]["mean"], style, color=color, label=f"{prefix}mean", zorder=3)
    bands.sort(key=lambda each: -float((each["upper"] - each["lower"]).mean()))
    for depth, each in enumerate(bands):
        edges = _axes.positions(each, x), each["lower"].to_numpy(), each["upper"].to_numpy()
        options = {"color": color, "label": prefix + _name(each, bands)}
        if apart:
            axes.vlines(*edges, linewidth=2 + 3 * depth, alpha=0.5, **options)
        else:
            axes.fill_between(*edges, linewidth=0, alpha=min(0.2 + 0.1 * depth, 0.6), **options)
    if paths is not None:
        curves = paths.transpose(..., "point").to_numpy().reshape(-1, paths.sizes["point"])
        shown = curves[np.linspace(0, len(curves) - 1, min(len(curves), _MOST_PATHS)).astype(int)]
        lines = axes.plot(_axes.positions(paths, x), shown.T, color=color, lw=0.6, alpha=0.6)
        lines[0].set_label(f"{prefix}draws")
    if data is not None:
        size = float(np.clip(3000 / max(data.size, 1), 1.5, 12))
        marks: dict[str, Any] = {
            "color": _axes.ink(),
            "alpha": 0.6,
            "linewidths": 0,
            "label": "data",
        }
        axes.scatter(_axes.positions(data, x), data, size, zorder=2, **marks)
    _axes.label_axis(axes.xaxis, bands[0], x)
    curve = "transformed f" if bands[0].attrs.get("transformed") else "f"
    axes.set_ylabel("y" if data is not None or bands[0].attrs.get("noise") else curve)
    if legend:
        _axes.legend(axes)
    return axes


def plot_components(
    bands: Mapping[str, Bands], ax: _axes.AxesLike = None, *, x: str | None = None
) -> Any:
    """Draw each named band in a panel of its own, and return the array of axes.

    Examples
    --------
    >>> parts = {"smooth": smooth, "rough": rough}
    >>> bands = {name: total.component(part).band([0, 1, 2]) for name, part in parts.items()}
    >>> [ax.get_ylabel() for ax in pmgp.plot_components(bands)]
    ['smooth', 'rough']
    """
    check_named("bands", bands)
    firsts = [_listed(band)[0] for band in bands.values()]
    ranges = [each[_axes.horizontal(each, x)] for each in firsts]
    # A seasonal term is often drawn over a shorter range than a trend.
    shared = all(each.variable.equals(ranges[0].variable) for each in ranges)
    axes = _axes.panels(ax, len(bands), height=1.8, sharex=shared)
    for number, (panel, (name, band)) in enumerate(zip(axes, bands.items(), strict=True)):
        plot_band(band, panel, x=x, color=f"C{number}", legend=number == 0)
        panel.set_ylabel(_axes.plain(name))
        if shared and number < len(axes) - 1:
            panel.set_xlabel("")
    return axes


def plot_groups(
    band: Bands,
    by: str,
    ax: _axes.AxesLike = None,
    *,
    data: xr.DataArray | None = None,
    x: str | None = None,
    columns: int = 3,
) -> Any:
    """Draw one panel for each value of the input `by`, and return the array of axes.

    `band` is `post.band` at inputs that cover the groups, or a list of such bands to nest.

    Examples
    --------
    >>> import pandas as pd
    >>> Xnew = pd.DataFrame({"time": [0, 1, 2] * 2, "subject": list("aaabbb")})
    >>> axes = pmgp.plot_groups(hierarchy.band(Xnew), "subject", data=hierarchy.data)
    >>> [ax.get_title() or ax.get_title("left") for ax in axes]
    ['subject = a', 'subject = b']
    """
    bands = _listed(band)
    if (by := _axes.coordinate(bands[0], by)) not in input_names(bands[0]):
        raise ValueError(f"by is {by!r}, but the inputs are {input_names(bands[0])}. Pass one.")
    x, groups = _axes.horizontal(bands[0], x, without=by), pd.unique(bands[0][by].to_numpy())
    if len(groups) > _MOST_PANELS and ax is None:
        raise ValueError(
            f"{by!r} has {len(groups):,} values, and a figure holds {_MOST_PANELS} panels. Pass a "
            "band for fewer groups, or your own axes as ax=."
        )
    if data is not None:
        data = _axes.along("data", data, [x, by], "post.data")
    columns = min(check_count("columns", columns), len(groups))
    axes = _axes.panels(ax, len(groups), columns, height=2, sharex=True, sharey=True)
    for number, (panel, group) in enumerate(zip(axes, groups, strict=True)):
        own = [each.isel(point=each[by].to_numpy() == group) for each in bands]
        seen = None if data is None else data.isel(point=data[by].to_numpy() == group)
        plot_band(own, panel, data=seen, x=x, legend=False)
        panel.set_title(_axes.plain(f"{by} = {group}"), fontsize="medium")
        if ax is None and number % columns:
            panel.set_ylabel("")
        if ax is None and number < len(groups) - columns:
            panel.set_xlabel("")
    if ax is None:
        handles, labels = axes[0].get_legend_handles_labels()
        axes[0].figure.legend(handles, labels, loc="outside upper center", ncols=4, frameon=False)
    return axes
