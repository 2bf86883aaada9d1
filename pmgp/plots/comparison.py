"""The analytic band beside a sampled or a fixed one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pmgp.diagnostics import BandComparison, FixedComparison
from pmgp.diagnostics.report import percent
from pmgp.plots import _axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_comparison(
    report: BandComparison | FixedComparison, ax: _axes.AxesLike = None, *, x: str | None = None
) -> Any:
    """Draw both bands, and below them how they differ. Return the two axes.

    Parameters
    ----------
    report
        The result of `compare_bands`: the lower panel then has each edge's difference in standard
        errors, and the range that chance allows. Or that of `compare_fixed`: it then has the
        posterior mass in the fixed band.
    ax
        Two axes to draw in.
    x
        The input for the horizontal axis. If several vary, it is the point's number by default.

    Examples
    --------
    >>> Xnew = np.linspace(0, 3, 10)
    >>> report = pmgp.compare_bands(post, post.draw(Xnew, 1000, random_seed=1), Xnew)
    >>> top, bottom = pmgp.plot_comparison(report)
    """
    if not isinstance(report, BandComparison | FixedComparison):
        raise TypeError(
            f"report is a {type(report).__name__}. Pass a result of compare_bands or compare_fixed."
        )
    table = report.table
    if x is None and len(_axes.varying_inputs(table)) > 1:
        table, x = table.assign_coords(point=np.arange(table.sizes["point"])), "point"
    x = _axes.horizontal(table, x)
    table = _axes.in_order(table, x)
    at = _axes.positions(table, x)
    axes = top, bottom = _axes.panels(ax, 2, sharex=True, height_ratios=[3, 2])
    if isinstance(report, BandComparison):
        _both_bands(top, at, table, "sampled")
        _differences(bottom, at, table, report.threshold)
        top.set_title(f"Sampled and analytic bands: {report.verdict}")
    else:
        _both_bands(top, at, table, "fixed")
        bottom.axhline(table.attrs["prob"], color=_axes.ink(), lw=0.8)
        bottom.plot(at, table["mass"], ".-", color="C1", lw=1, ms=3)
        bottom.set_ylabel("posterior mass\nin the fixed band")
    _axes.label_axis(bottom.xaxis, table, x)
    return axes


def _both_bands(ax: Axes, at: np.ndarray, table: xr.Dataset, other: str) -> None:
    prob, marker = percent(table.attrs["prob"]), "_" if len(at) == 1 else ""
    edges = table["analytic_lower"], table["analytic_upper"]
    ax.fill_between(at, *edges, color="C0", alpha=0.3, label=f"analytic {prob} band")
    ax.plot(at, table["analytic_mean"], color="C0", marker=marker)
    for edge, label in (("lower", f"{other} {prob} band"), ("upper", None), ("mean", None)):
        style = ":" if edge == "mean" else "--"
        values = table[f"{other}_{edge}"]
        ax.plot(at, values, color="C1", linestyle=style, lw=1.2, marker=marker, label=label)
    ax.set_ylabel("f")
    _axes.legend(ax)


def _differences(ax: Axes, at: np.ndarray, table: xr.Dataset, threshold: float) -> None:
    ax.axhspan(-threshold, threshold, color=_axes.ink(), alpha=0.1, lw=0, label="chance (1% level)")
    for edge, color in (("lower", "C2"), ("upper", "C3")):
        ax.plot(at, table[f"{edge}_z"], ".-", color=color, lw=1, ms=3, label=f"{edge} edge")
    if (differs := table["differs"].to_numpy()).any():
        options: dict[str, Any] = {"color": "C1", "transform": ax.get_xaxis_transform()}
        ax.plot(at[differs], np.full(differs.sum(), 0.03), "|", label="differ", **options)
    # Room for the legend.
    ax.margins(y=0.25)
    ax.set_ylabel("sampled − analytic\n(standard errors)")
    ax.legend(fontsize="small", ncols=4, loc="upper center")
