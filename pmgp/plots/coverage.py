"""A band's coverage against its nominal level."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from pmgp.diagnostics.report import percent
from pmgp.plots import _axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType


def plot_coverage(
    result: xr.Dataset,
    ax: Axes | None = None,
    *,
    x: str | None = None,
    color: ColorType = "C0",
    label: str | None = None,
    legend: bool = True,
) -> Axes:
    """Draw the coverage at each point beside the nominal level, and return the axes.

    A simultaneous band's coverage is a dashed line. Shading is a simulation's 95% interval.

    Parameters
    ----------
    result
        The result of `band_coverage` or `coverage_study`.
    ax
        The axes to draw in. By default it is a new figure's.
    x
        The input for the horizontal axis, if more than one varies.
    color, label, legend
        The colour, a name for the curve in the legend, and whether to show a legend.

    Examples
    --------
    >>> fixed = pmgp.ConjugateGP(cov_func=rough)
    >>> result = pmgp.band_coverage(fixed, np.arange(9), np.sin, 0.2, np.linspace(0, 8, 50))
    >>> pmgp.plot_coverage(result).get_ylabel()
    'coverage'
    """
    if not (isinstance(result, xr.Dataset) and "coverage" in result and "prob" in result.attrs):
        raise TypeError("result must be the result of pmgp.band_coverage or pmgp.coverage_study.")
    x = _axes.horizontal(result, x)
    result, [axes] = _axes.in_order(result, x), _axes.panels(ax, 1)
    at, coverage = _axes.positions(result, x), result["coverage"]
    prefix = "" if label is None else f"{_axes.plain(label)}: "
    apart = _axes.is_labelled(at) or len(np.unique(at)) == 1
    pointwise = result.get("pointwise_coverage", coverage)
    axes.plot(at, pointwise, "o" if apart else "-", color=color, label=f"{prefix}pointwise")
    edges = [result[name] for name in ("coverage_lower", "coverage_upper") if name in result]
    if "coverage_se" in result:
        edges = [(coverage + sign * 1.96 * result["coverage_se"]).clip(0, 1) for sign in (-1, 1)]
    shading = {"color": color, "alpha": 0.2, "linewidth": 0}
    if not coverage.ndim:
        axes.axhline(coverage.item(), color=color, linestyle="--", label=f"{prefix}simultaneous")
        axes.axhspan(*(each.item() for each in edges), **shading)
    elif edges and apart:
        axes.vlines(at, *edges, color=color)
    elif edges:
        axes.fill_between(at, *edges, **shading)
    nominal = f"nominal {percent(result.attrs['prob'])}"
    if nominal not in axes.get_legend_handles_labels()[1]:
        axes.axhline(result.attrs["prob"], color=_axes.ink(), linestyle=":", label=nominal)
    _axes.label_axis(axes.xaxis, result, x)
    axes.set_ylabel("coverage")
    if legend:
        _axes.legend(axes)
    return axes
