"""Each term's centred band over its own columns, and its partial residuals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pmgp.algebra.points import distinct
from pmgp.conditioning.conditioned import Conditioned
from pmgp.conditioning.jobs import ArrayJob
from pmgp.cov.columns import reads_any_column
from pmgp.cov.offset import Offset
from pmgp.data.times import as_coordinates
from pmgp.posterior import results
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit
from pmgp.posterior.posterior import Posterior
from pmgp.posterior.predict import mixture
from pmgp.posterior.predict.new_points import NewPoints
from pmgp.posterior.predict.transform import Transform
from pmgp.posterior.quantity import Quantity, check_predicts
from pmgp.posterior.terms import slopes, summands
from pmgp.posterior.terms.parts import columns_of, parts_within
from pmgp.posterior.terms.term_summary import lengths
from pmgp.solvers.memory import require_memory

Array = np.ndarray

_FEWEST_POINTS, _MOST_POINTS, _SURFACE_SIDE = 100, 1000, 25
_MOST_GROUPS, _MOST_RESIDUALS, _MOST_ON_A_MAP = 40, 2000, 250
# Residuals need only posterior means. This many draws leave an error far below their scatter.
_RESIDUAL_DRAWS = 100
# A periodic term with more than _MOST_CYCLES is shown over its last _SHOWN_CYCLES.
_MOST_CYCLES, _SHOWN_CYCLES = 12, 3


class Effect(NamedTuple):
    band: xr.Dataset
    along: list[str]  # its numeric inputs
    groups: list[str]  # its inputs that hold labels
    on_a_grid: bool  # or else at rows of the data
    residuals: xr.DataArray | None
    note: str  # what was left out
    multiplies: str | None = None  # the column that it is the coefficient of, if it is one


class _Layout(NamedTuple):
    X: Array
    coordinates: dict[str, Any]
    along: list[int]
    groups: list[int]
    on_a_grid: bool
    rows: Array  # those of the data to show
    note: str
    period: float = 0.0  # if one cycle is shown, into which the data are folded
    factor: int | None = None  # the column that it is the coefficient of


def _sample(rows: Array, most: int) -> Array:
    """Return a fixed random subset. Every kth row could alias with a cycle or a grid."""
    return np.sort(np.random.default_rng(0).choice(rows, min(len(rows), most), replace=False))


def _shown(fit: Fit, X: Array, column: int, rows: Array) -> Any:
    """Return a column's values in the user's own type, such as dates."""
    own = fit.regression.encoding.columns[column]
    if own.kind == "numbers":
        return X[:, column]
    first = results.data_coordinates(fit)[own.coordinate][rows[0]]
    return first + pd.TimedeltaIndex((X[:, column] - fit.inputs[rows[0], column]) * own.unit)


def _axis(fit: Fit, part: Quantity, column: int, rows: Array) -> tuple[Array, str, float]:
    """Return enough points along a column to show the part's shortest feature, and any period."""
    low, high, note = fit.inputs[rows, column].min(), fit.inputs[rows, column].max(), ""
    found = [(k, np.median(v)) for k, (place, v) in lengths(fit, part).items() if place == column]
    periods = [length for kind, length in found if kind.startswith("period")]
    terms, period = part.terms(fit.structure), 0.0
    along = [[leaf for leaf in term.leaves if column in leaf.columns] for term in terms]
    leaves = list(dict.fromkeys(leaf for own in along for leaf in own))
    repeats = len(periods) == len(found) == len(leaves) == 1 and leaves[0].is_finite
    if repeats and not part.means and high - low > periods[0]:
        high, note, period = low + periods[0], "one cycle", periods[0]
    elif periods and high - low > _MOST_CYCLES * max(periods):
        low, note = high - _SHOWN_CYCLES * max(periods), f"the last {_SHOWN_CYCLES} cycles"
    steps = [length / (40 if kind.startswith("period") else 5) for kind, length in found]
    # A basis needs a few points for each of its functions.
    sizes = [3 * x.feature_count(fit.first.points, {}) for x in leaves if x.is_dot_product]
    count = max([(high - low) / min(steps, default=np.inf), _FEWEST_POINTS, *sizes])
    return np.linspace(low, high, int(min(count, _MOST_POINTS))), note, period


def _layout(fit: Fit, part: Quantity, rows: Array) -> _Layout:
    """Choose the inputs at which to draw a part: a grid, or else rows of the data."""
    data, columns, notes = fit.inputs, columns_of(fit.regression, part), []
    groups = [column for column in columns if column in fit.structure.index_columns()]
    along, period = [column for column in columns if column not in groups], 0.0
    lines = slopes.linear_columns(fit, part)
    factor = lines[0] if len(lines) == 1 < len(along) and lines[0] in along else None
    along = [column for column in along if column != factor]
    codes, firsts = distinct(data[rows][:, groups].T, len(rows))
    if len(firsts) > _MOST_GROUPS:
        notes.append(f"the first {_MOST_GROUPS} of {len(firsts):,} groups")
        rows, firsts = rows[codes < _MOST_GROUPS], rows[firsts[:_MOST_GROUPS]]
    else:
        firsts = rows[firsts]
    if groups:
        firsts = firsts[np.lexsort(data[firsts][:, groups[::-1]].T)]
    # A mean function may look values up by a column of whole numbers.
    looks_up = reads_any_column(part.means) and data.dtype.kind != "f"
    on_a_grid = len(along) + bool(groups and along[1:]) <= 2 and not looks_up
    if on_a_grid:
        found = [_axis(fit, part, column, rows) for column in along]
        most = _SURFACE_SIDE if along[1:] else max(_MOST_POINTS // len(firsts), _FEWEST_POINTS // 2)
        axes = [np.linspace(x[0], x[-1], min(len(x), most)) for x, *_ in found]
        notes += [note for _, note, _ in found if note]
        period = found[0][2] if len(found) == 1 else 0.0
        for column, axis in zip(along, axes, strict=True):
            is_shown = (data[rows, column] >= axis[0]) & (data[rows, column] <= axis[-1])
            rows = rows if period else rows[is_shown]
        source, *mesh = (each.ravel() for each in np.meshgrid(firsts, *axes, indexing="ij"))
        X = data[source].astype(float if along else data.dtype)
        X[:, along] = np.transpose(mesh) if along else 0
    else:
        source = _sample(rows, _MOST_ON_A_MAP)
        X, notes = data[source], [*notes, f"at {len(source)} of the data's rows"]
    encoding, shown = fit.regression.encoding, results.data_coordinates(fit)
    coordinates = {encoding.columns[c].coordinate: _shown(fit, X, c, source) for c in along}
    coordinates |= {(name := encoding.columns[c].coordinate): shown[name][source] for c in groups}
    return _Layout(X, coordinates, along, groups, on_a_grid, rows, ", ".join(notes), period, factor)


def _at(fit: Fit, part: Quantity, X: Array) -> NewPoints:
    """Return the part at these inputs. Plain features are centred once, and not in each draw."""
    terms = [term for term in part.terms(fit.structure) if term.leaves]
    is_plain = all(len(term.leaves) == 1 and term.leaves[0].is_dot_product for term in terms)
    if part.is_centred and is_plain and terms and not part.means and fit.k == 1 and fit.has_data:
        slots, seen = {term.leaves[0].slot for term in terms}, ~np.isnan(fit.observed[0])
        others = {x.summand for x in fit.structure.whites}
        others |= {x.summand for x in part.terms(fit.structure) if not x.leaves}
        if fit.varying.isdisjoint(slots) and others.isdisjoint(part.summands):
            features, at_data = fit.structure.slots(X, fit.regression.X), fit.first.points.values
            rows = {slot: features[slot] - seen @ at_data[slot] / seen.sum() for slot in slots}
            part = replace(part, centred=False, rows=rows)
    return NewPoints(fit, [part], X, False)


def _folded(fit: Fit, layout: _Layout, rows: Array) -> dict[str, Any]:
    """Return the rows' coordinates, moved into the cycle that is shown."""
    shown = results.data_coordinates(fit)
    coordinates = {name: shown[name][rows] for name in layout.coordinates}
    if layout.period:
        [column], X = layout.along, fit.inputs[rows].astype(float)
        X[:, column] = layout.X[0, column] + (X[:, column] - layout.X[0, column]) % layout.period
        coordinates[fit.regression.encoding.columns[column].coordinate] = _shown(
            fit, X, column, rows
        )
    return coordinates


def _mean_of(fit: Fit, points: list[NewPoints], replicate: int, run: Execution) -> list[Array]:
    tasks = [(int(draw),) for draw in _sample(np.arange(fit.draws.count), _RESIDUAL_DRAWS)]
    size = fit.k * sum(each.size for each in points)
    found = fit.map(ArrayJob(partial(_means, points), points), tasks, run, size)
    return [np.mean(each, axis=0)[replicate] for each in zip(*found, strict=True)]


def _level(fit: Fit, replicate: int, run: Execution) -> float:
    """Return the posterior mean of f's average over the rows."""
    whole = summands.whole(fit.regression)
    points = [_at(fit, each, fit.inputs[:1]) for each in (whole, summands.centred(fit, whole))]
    return float(np.subtract(*_mean_of(fit, points, replicate, run))[0])


def _moments(
    points: list[NewPoints], conditioned: Conditioned, *values: list[Array]
) -> list[Array]:
    """Return the means and the variances of all the points end to end, and Student's df."""
    means, variances, df = zip(
        *(x.moments(conditioned, own) for x, own in zip(points, values, strict=True)), strict=True
    )
    return [np.hstack(means), np.hstack(variances), df[0]]


def _means(points: list[NewPoints], conditioned: Conditioned, *values: list[Array]) -> list[Array]:
    return [each.mean(conditioned, own) for each, own in zip(points, values, strict=True)]


def _bands(
    fit: Fit,
    parts: list[Quantity],
    layouts: list[_Layout],
    replicate: int,
    prob: float,
    run: Execution,
) -> list[xr.Dataset]:
    """Return every part's band from one pass over the draws, which factors each only once."""
    size = fit.k * sum(len(each.X) for each in layouts)
    require_memory(48.0 * size * fit.draws.count, "Drawing the effects", "Thin the draws.")
    points = [_at(fit, part, own.X) for part, own in zip(parts, layouts, strict=True)]
    found = fit.each_draw(ArrayJob(partial(_moments, points), points), run, size)
    means, variances, df = (np.array(each)[:, replicate] for each in zip(*found, strict=True))
    edges = mixture.interval(prob, means, np.sqrt(variances), df)
    ends = np.cumsum([len(each.X) for each in layouts])
    attrs = {"prob": prob, "prior": int(not fit.has_data)}
    return [
        xr.Dataset(
            {name: ("point", x) for name, x in zip(("mean", "lower", "upper"), own, strict=True)},
            as_coordinates(layout.coordinates),
            attrs,
        )
        for layout, own in zip(
            layouts, np.hsplit(np.array([means.mean(axis=0), *edges]), ends[:-1]), strict=True
        )
    ]


def _residuals(
    fit: Fit, parts: list[Quantity], layouts: list[_Layout], replicate: int, run: Execution
) -> list[xr.DataArray]:
    """Return each part's posterior mean at its rows, plus what the whole model leaves of y."""
    chosen = [_sample(x.rows, _MOST_ON_A_MAP if x.along[1:] else _MOST_RESIDUALS) for x in layouts]
    rows = np.unique(np.concatenate(chosen))
    points = [NewPoints(fit, [summands.whole(fit.regression)], fit.inputs[rows], False)]
    points += [_at(fit, part, fit.inputs[own]) for part, own in zip(parts, chosen, strict=True)]
    fitted, *means = _mean_of(fit, points, replicate, run)
    left = fit.first.y[replicate, rows] - fitted
    return [
        xr.DataArray(
            mean + left[np.searchsorted(rows, own)],
            as_coordinates(_folded(fit, layout, own)),
            "point",
            attrs={"of": len(layout.rows)},
        )
        for mean, own, layout in zip(means, chosen, layouts, strict=True)
    ]


def effects(
    post: Posterior,
    terms: str | Sequence[str] | None,
    prob: float,
    residuals: bool,
    replicate: int | None,
    execution: Execution,
    transform: Callable[[Array], Array] | None = None,
) -> dict[str, Effect]:
    """Return the `Effect` of each part that varies with X, by its name."""
    fit, view = post._fit, post._quantity
    results.check_prob(prob)
    link = None if transform is None else Transform(transform)
    replicate = results.check_replicate(fit, replicate)
    if view.order or view.settings[0][1]:
        raise ValueError("post is a derivative or one group's curve. Pass the whole posterior.")
    if terms is None:
        named = parts_within(fit.regression, view)
        named = {k: x for k, x in named.items() if x.summands or type(x.means[0]) is not Offset}
    else:
        names = [terms] if isinstance(terms, str) else list(terms)
        named = {name: summands.component(fit.regression, view, name) for name in names}
    # Centring leaves nothing of a constant, and white noise has no curve.
    named = {
        name: summands.centred(fit, replace(part, new_groups=None))
        for name, part in named.items()
        if part.means or any(term.leaves for term in part.terms(fit.structure))
    }
    if not named:
        raise ValueError("No term varies with X, so there is no effect to draw. Pass other terms.")
    rows = np.flatnonzero(~np.isnan(fit.observed[replicate]) | (not fit.has_data))
    parts = list(named.values())
    layouts = [_layout(fit, part, rows) for part in parts]
    for part, layout in zip(parts, layouts, strict=True):
        check_predicts(fit.regression, [part], layout.X)
    with execution.showing() as shown:
        drawn = [
            part if x.factor is None else slopes.coefficient(fit, part, [x.factor], len(x.X))
            for part, x in zip(parts, layouts, strict=True)
        ]
        bands = _bands(fit, drawn, layouts, replicate, prob, shown.part(0.9))
        if link is not None:
            level = _level(fit, replicate, shown.part(0.1))
            for band in (x for x, own in zip(bands, layouts, strict=True) if own.factor is None):
                mean, *edges = (level + band[x].to_numpy() for x in ("mean", "lower", "upper"))
                band["mean"][:], band["lower"][:], band["upper"][:] = (
                    link(mean),
                    *link.edges(*edges),
                )
                band.attrs["level"] = float(link(np.array(level)))
        partial_residuals: list[Any] = [None] * len(parts)
        if (
            residuals
            and link is None
            and fit.has_data
            and not fit.y_varies
            and fit.regression.observation.noise_is_additive
        ):
            partial_residuals = _residuals(fit, parts, layouts, replicate, shown.part(0.1))
    names = [column.coordinate for column in fit.regression.encoding.columns]
    return {
        name: Effect(
            band,
            [names[c] for c in x.along],
            [names[c] for c in x.groups],
            x.on_a_grid,
            own if x.factor is None else None,
            x.note,
            None if x.factor is None else names[x.factor],
        )
        for name, band, x, own in zip(named, bands, layouts, partial_residuals, strict=True)
    }
