"""Every term of a model, centred."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pmgp.data.times import wall_clock
from pmgp.diagnostics.report import percent
from pmgp.plots import _axes
from pmgp.posterior import Posterior, access
from pmgp.posterior.execution import Execution
from pmgp.posterior.results import check_count
from pmgp.posterior.terms.effects import Effect, effects

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType

# With more groups than this, curves are drawn without their bands and their names.
_MOST_NAMED = 6
_RESIDUALS = "data less the other terms"


def plot_effects(
    post: Posterior,
    terms: str | Sequence[str] | None = None,
    ax: _axes.AxesLike = None,
    *,
    prob: float = 0.95,
    residuals: bool = True,
    transform: Callable[[np.ndarray], np.ndarray] | None = None,
    replicate: int | None = None,
    columns: int | None = None,
    progressbar: bool = True,
    executor: Executor | None = None,
) -> Any:
    """Draw each term, less its mean over the data, in a panel of its own. Return the array of axes.

    A term is a curve, a curve for each group, an interval for each group, or a map, as its columns
    have it. A cycle is drawn once, or for its last 3 turns if it changes and has over 12. A curve
    times a `Linear` is drawn as that column's coefficient. Only the first 40 groups are drawn.
    Constants, offsets and white noise have no panel.

    Parameters
    ----------
    post
        The posterior.
    terms
        The names to draw. By default they are all of `post.terms`.
    ax, columns
        Axes to draw in, one for each term; or the number of columns of a new figure.
    prob
        The probability inside each pointwise band.
    residuals
        Show partial residuals, for up to 2,000 rows: each observation less the other terms. They
        scatter evenly about a term that has the right shape. They need Gaussian noise.
    transform
        To draw on the response's scale: a monotone function of f, such as `np.exp`. It is applied
        to each effect plus the posterior mean of f's average, so the other terms are at theirs.
    replicate
        Which one, if `y` has several.

    Examples
    --------
    >>> [ax.get_ylabel() for ax in pmgp.plot_effects(hierarchy)]
    ['effect of Matern32(time)', 'effect of ByGroup×Matern32(time,subject)']
    """
    access.check_posterior(post)
    columns = columns if columns is None else check_count("columns", columns)
    found = effects(
        post, terms, prob, residuals, replicate, Execution(progressbar, executor), transform
    )
    columns = min(columns or (3 if len(found) in (3, 5, 6) or len(found) > 8 else 2), len(found))
    axes = _axes.panels(ax, len(found), columns, height=2.6)
    if ax is None and columns > 2:
        axes[0].figure.set_figwidth(max(axes[0].figure.get_figwidth(), 3.0 * columns))
    for panel, (name, effect) in zip(axes, found.items(), strict=True):
        label, level = f"effect of {_axes.plain(name)}", effect.band.attrs.get("level", 0.0)
        if effect.multiplies is not None:
            label = f"coefficient of {_axes.plain(effect.multiplies)}"
        elif transform is not None:
            label = f"response by {_axes.plain(name)}"
        if effect.on_a_grid and len(effect.along) == 2:
            _surface(panel, effect, label)
        else:
            (_curves if effect.on_a_grid and effect.along else _intervals)(panel, effect)
            panel.axhline(level, color=_axes.ink(), lw=0.6, alpha=0.5, zorder=1)
            panel.set_ylabel(label)
        notes, dots = [effect.note] * bool(effect.note), effect.residuals
        if dots is not None and dots.size < dots.attrs["of"]:
            notes.append(f"dots for {dots.size:,} of {dots.attrs['of']:,} rows")
        panel.set_title("\n".join(notes), fontsize="small")
    _shared_legend(axes, own_figure=ax is None)
    return axes


def _labels(result: xr.Dataset | xr.DataArray, groups: list[str]) -> np.ndarray:
    """Return each point's group as text."""
    values = zip(*(wall_clock(result[name]) for name in groups), strict=True)
    return np.array(
        [_axes.plain(", ".join(map(str, each))) for each in values] or [""] * result.sizes["point"]
    )


def _names(band: xr.Dataset) -> tuple[str, str]:
    prior = "prior " * band.attrs["prior"]
    return (
        f"{prior}mean" if prior else "estimate",
        f"{percent(band.attrs['prob'])} {prior or 'credible '}interval",
    )


def _scatter(
    panel: Axes, residuals: xr.DataArray, at: np.ndarray, color: ColorType | list[str]
) -> None:
    size = float(np.clip(2000 / max(residuals.size, 1), 2.5, 10))
    panel.scatter(
        at, residuals, size, color=color, alpha=0.45, linewidths=0, label=_RESIDUALS, zorder=2
    )


def _curves(panel: Axes, effect: Effect) -> None:
    band, residuals, [x] = effect.band, effect.residuals, effect.along
    (middle, edges), labels = _names(band), _labels(band, effect.groups)
    groups, lines = pd.unique(labels).tolist(), []
    for number, group in enumerate(groups):
        own, color = band.isel(point=labels == group), f"C{number}"
        at = _axes.positions(own, x)
        if len(groups) > _MOST_NAMED:
            panel.plot(at, own["mean"], color="C0", lw=0.8, alpha=0.7, label=middle, zorder=3)
            continue
        lines += panel.plot(at, own["mean"], color=color, label=middle, zorder=3)
        panel.fill_between(
            at, own["lower"], own["upper"], color=color, alpha=0.25, lw=0, label=edges
        )
    if residuals is not None:
        colors: ColorType | list[str] = _axes.ink()
        if effect.groups and lines:
            colors = [f"C{groups.index(each)}" for each in _labels(residuals, effect.groups)]
        _scatter(panel, residuals, _axes.positions(residuals, x), colors)
    if effect.groups and lines:
        title = _axes.plain(", ".join(effect.groups))
        panel.add_artist(
            panel.legend(lines, groups, title=title, fontsize="x-small", title_fontsize="x-small")
        )
    _axes.label_axis(panel.xaxis, band, x)


def _intervals(panel: Axes, effect: Effect) -> None:
    band, residuals, (middle, edges) = effect.band, effect.residuals, _names(effect.band)
    groups = pd.Index(_labels(band, effect.groups))

    def places(result: xr.Dataset | xr.DataArray, beside: float = 0.0) -> np.ndarray:
        if effect.along:
            return _axes.positions(result, effect.along[0])
        return groups.get_indexer(_labels(result, effect.groups)) + beside

    panel.plot(places(band), band["mean"], "o", color="C0", ms=4, label=middle, zorder=3)
    panel.vlines(places(band), band["lower"], band["upper"], "C0", lw=3, alpha=0.4, label=edges)
    if residuals is not None:
        _scatter(panel, residuals, places(residuals, beside=0.15), _axes.ink())
    if effect.along:
        _axes.label_axis(panel.xaxis, band, effect.along[0])
        return
    crowded: Any = {"rotation": 90, "size": "x-small"} if sum(groups.str.len() + 1) > 30 else {}
    panel.set_xticks(range(len(groups)), groups, **crowded)
    panel.set(xlim=(-0.6, len(groups) - 0.4), xlabel=_axes.plain(", ".join(effect.groups)))


def _surface(panel: Axes, effect: Effect, label: str) -> None:
    band, (x, y) = effect.band, effect.along
    across, up = (pd.unique(_axes.positions(band, name)) for name in (x, y))
    mean, lower, upper = (
        band[name].to_numpy().reshape(len(across), len(up)).T for name in ("mean", "lower", "upper")
    )
    level = band.attrs.get("level", 0.0)
    reach = np.abs(mean - level).max() or 1.0
    colours: dict[str, Any] = {"cmap": "RdBu_r", "vmin": level - reach, "vmax": level + reach}
    drawn = panel.pcolormesh(across, up, mean, shading="gouraud", **colours)
    panel.figure.colorbar(drawn, ax=panel, label=label)
    row, column = np.nonzero((lower < level) & (upper > level))
    unsure = f"{percent(band.attrs['prob'])} interval includes {level:.3g}"
    panel.plot(across[column], up[row], "x", ms=2, mew=0.4, color="0.4", label=unsure)
    if effect.residuals is not None:
        dots, colours = effect.residuals, colours | {"edgecolors": "0.2", "linewidths": 0.3}
        left, right = _axes.positions(dots, x), _axes.positions(dots, y)
        panel.scatter(left, right, 12, dots.to_numpy(), label=_RESIDUALS, **colours)
    _axes.label_axis(panel.xaxis, band, x)
    _axes.label_axis(panel.yaxis, band, y)


def _shared_legend(axes: Any, own_figure: bool) -> None:
    entries: dict[str, Any] = {}
    for panel in axes:
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True):
            entries.setdefault(label, handle)
    handles, labels = [*entries.values()], [*entries]
    if own_figure:
        options = {"loc": "outside upper center", "ncols": 3, "frameon": False, "fontsize": "small"}
        axes[0].figure.legend(handles, labels, **options)
    else:
        axes[0].legend(handles, labels, fontsize="x-small")
