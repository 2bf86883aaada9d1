"""Integrals of a quantity over intervals of one column: moments, bands and joint draws."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pmgp.algebra.integrals import Integrals, Spans
from pmgp.algebra.validity import CLEARLY_NEGATIVE
from pmgp.conditioning.centring import average_of
from pmgp.conditioning.conditioned import Conditioned
from pmgp.data.aliases import Seed
from pmgp.data.labels import common_rows, row_labels
from pmgp.data.tables import read_table
from pmgp.errors import InvalidKernelError, warn
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit, PerDraw
from pmgp.posterior.integrals.breaks import SCAN_POINTS
from pmgp.posterior.integrals.source import AtDraw, Graphs
from pmgp.posterior.predict import new_inputs
from pmgp.posterior.predict.at_inputs import AtInputs
from pmgp.posterior.predict.new_points import Moments, NewPoints, average_mean, means_at_data
from pmgp.posterior.predict.omitted import (
    approximate_parts,
    kernel_versions,
    nearest_in_box,
    omitted,
)
from pmgp.posterior.predict.summaries import Query, generator
from pmgp.posterior.quantity import Quantity
from pmgp.posterior.terms import group_labels
from pmgp.posterior.terms.parts import columns_of, only_column
from pmgp.solvers.memory import require_memory

Array = np.ndarray

# A contrast or an increment takes the whole covariance of its block.
_SMALL_BLOCK = 64


class Intervals:
    """One block of intervals. X holds the lower limits in `column`."""

    def __init__(
        self, graphs: Graphs, quantity: Quantity, X: Array, upper: Array, column: int, breaks: Array
    ) -> None:
        self.graphs, self.quantity, self.size = graphs, quantity, len(X)
        self.signs, self.spans = np.sign(upper - X[:, column]), _spans(quantity, X, upper, column)
        self.spans, fit = replace(self.spans, breaks=breaks), graphs.fit
        self.at_data = means_at_data(fit, [quantity]) if quantity.is_centred else None
        self.approximate = [
            [
                (
                    own := Graphs(fit, part, each),
                    AtInputs(fit, each, [own.quantity], self.spans.X[:1], False),
                )
                for each in kernel_versions(fit.regression)
            ]
            for part in approximate_parts(fit, [quantity])
        ]
        # The same intervals, cut to the box around the data.
        self.nearest = None
        if self.approximate and fit.has_data:
            ends = np.where(np.arange(X.shape[1]) == column, upper[:, None], X)
            low, high = (nearest_in_box(fit, each.astype(float)) for each in (X, ends))
            assert low is not None and high is not None
            self.nearest = replace(_spans(quantity, low, high[:, column], column), breaks=breaks)

    def _integrals(self, source: AtDraw, full: bool, spans: Spans) -> Integrals:
        """Return the integrals, with the pairs of stacked rows that the result needs."""
        count, pairs = len(spans.X), None
        if full or count > self.size:
            rows = np.arange(count)
            pairs = np.nonzero(np.triu(full | (rows[:, None] % self.size == rows % self.size)))
        spans = replace(spans, breaks=np.unique(source.graphs.breaks(source.draw, spans)))
        return Integrals(source.graphs.terms, spans, source, pairs)

    def _priors(
        self, draw: int, kernels: list[tuple[Graphs, AtInputs]], spans: Spans
    ) -> list[Array]:
        """Return the integrals' prior variances under each of the `kernel_versions`."""
        sources = (AtDraw(graphs, draw, like(draw)[0]) for graphs, like in kernels)
        priors = (self._integrals(x, False, spans).prior(x.graphs.terms, x.like) for x in sources)
        return [self._combined(each[None], False) for each in priors]

    def _combined(self, spread: Array, full: bool) -> Array:
        """Return the variances or covariances of the contrast, from those of its stacked copies."""
        if spread.ndim == 2:
            return spread
        spread = self.quantity.combine(self.quantity.combine(spread), axis=-2)
        return spread * np.outer(self.signs, self.signs) if full else np.einsum("kii->ki", spread)

    def moments(self, conditioned: Conditioned, draw: int, full: bool = False) -> Moments:
        data, combine = conditioned.observations.points, self.quantity.combine
        source = AtDraw(self.graphs, draw, data)
        integrals = self._integrals(source, full, self.spans)
        average = self.at_data and average_of(
            conditioned, self.quantity.selection(self.graphs.structure)
        )
        mean, stacked, *predicted = conditioned.integrate(
            integrals, average.column if average else None
        )
        if self.quantity.means:
            mean = mean + integrals.spans.integrate(source.mean, "mean_func").T
        if self.at_data and average:
            centre = average.mean[:, None] + average_mean(conditioned, *self.at_data(draw))
            mean = mean - centre * self.spans.length
            stacked = average.centred(stacked, integrals, *predicted)
        spread = self._combined(stacked, full)
        variances = np.einsum("kii->ki", spread) if full else spread
        valid = np.isfinite(mean).all() and np.isfinite(variances).all()
        if valid and variances.min() < 0:
            own = replace(integrals, pairs=None).prior(self.graphs.terms, data)
            size = np.abs(own).reshape(-1, self.size).sum(axis=0)
            valid = np.all(variances >= CLEARLY_NEGATIVE * size)
        if not valid:
            raise InvalidKernelError(
                f"An integral's variance is {variances.min():.3g}, so cov_func is not a valid "
                "covariance between lower and upper. pmgp.cov.check(cov_func, X) shows where."
            )
        np.maximum(variances, 0.0, out=variances)
        for kernels in self.approximate:
            nearest = self._priors(draw, kernels, self.nearest) if self.nearest is not None else []
            variances += omitted(self._priors(draw, kernels, self.spans), nearest)
        factor, df = conditioned.scale
        return Moments(combine(mean) * self.signs, (spread.T * factor).T, df)


def _spans(quantity: Quantity, X: Array, upper: Array, column: int) -> Spans:
    low, high = np.tile(np.sort([X[:, column], upper], axis=0), len(quantity.settings))
    return Spans(quantity.stack(X), upper, column).between(low, high)


class Increments:
    """Integrals of a derivative along its own column: ∫f′ = f(upper) − f(lower)."""

    def __init__(self, fit: Fit, quantity: Quantity, X: Array, upper: Array) -> None:
        ends = np.vstack([X, X])
        ends[len(X) :, quantity.column], self.size = upper, len(X)
        self.ends = NewPoints(fit, [replace(quantity, order=quantity.order - 1)], ends, True)

    def moments(self, conditioned: Conditioned, draw: int, full: bool = False) -> Moments:
        (mean, spread, df), m = self.ends.moments(conditioned, self.ends(draw), True), self.size
        spread = spread[:, m:] - spread[:, :m]
        spread = spread[..., m:] - spread[..., :m]
        variances = np.einsum("kii->ki", spread)
        np.maximum(variances, 0.0, out=variances)
        return Moments(mean[:, m:] - mean[:, :m], spread if full else variances.copy(), df)


@dataclass(frozen=True)
class _Sampler:
    intervals: Intervals | Increments

    def __call__(self, conditioned: Conditioned, draw: int, count: int, seed: Seed) -> list[Array]:
        mean, spread, df = self.intervals.moments(conditioned, draw, True)
        rng = np.random.default_rng(seed)
        # Intervals that add up to another make the covariance singular, and sizes vary widely.
        sd = np.sqrt(np.einsum("kii->ki", spread))
        unit = np.where(sd > 0, sd, np.inf)
        values, vectors = np.linalg.eigh(spread / unit[:, None] / unit[..., None])
        normals = rng.standard_normal((count, *mean.shape)) * np.sqrt(np.maximum(values, 0.0))
        errors = sd * np.einsum("kij,ckj->cki", vectors, normals, optimize=True)
        if np.isfinite(df).all():
            errors *= np.sqrt(df / rng.chisquare(df, (count, len(df))))[..., None]
        return [mean + errors]


@dataclass(frozen=True)
class IntegralQuery(Query):
    """A `Query` whose points are intervals along `column`, from X to `upper`."""

    upper: Array = field(kw_only=True)
    column: int = field(kw_only=True)
    breaks: Array = field(kw_only=True)

    def _block(self, graphs: Graphs, rows: slice) -> Any:
        quantity, X, upper = self.quantities[0], self.X[rows], self.upper[rows]
        if _increments(quantity, self.column):
            return Increments(self.fit, quantity, X, upper)
        return Intervals(graphs, quantity, X, upper, self.column, self.breaks)

    def _job(self, points: Any, full: bool = False) -> PerDraw[Sequence[Array]]:
        return partial(points.moments, full=full)

    def blocks(self, most: float = np.inf) -> Iterator[tuple[slice, Any]]:
        fit, quantity = self.fit, self.quantities[0]
        graphs = Graphs(fit, quantity, fit.structure)
        small = quantity.is_contrast or _increments(quantity, self.column)
        size = _SMALL_BLOCK if small else fit.choice.plan.block_size(fit.n) // (8 * fit.k)
        size = max(int(min(size, most)), 1)
        for start in range(0, len(self.X), size):
            rows = slice(start, min(start + size, len(self.X)))
            yield rows, self._block(graphs, rows)

    def draws(self, per_chain: int, seed: Seed) -> Iterator[Sequence[Array]]:
        fit, size = self.fit, len(self.X) * len(self.quantities[0].settings)
        require_memory(
            200.0 * size * (fit.n + fit.k * size),
            f"Drawing {len(self.X):,} integrals jointly",
            "Pass fewer intervals.",
        )
        counts, root = fit.draws.spread(per_chain), int(generator(seed).integers(2**63))
        tasks = [(draw, count, (root, draw)) for draw, count in enumerate(counts) if count]
        sampler = _Sampler(self._block(Graphs(fit, self.quantities[0], fit.structure), slice(None)))
        return fit.map(sampler, tasks, self.execution, size * (fit.n + fit.k * max(counts)))


def _increments(quantity: Quantity, column: int) -> bool:
    return bool(quantity.order) and quantity.column == column


def _scanned(fit: Fit, quantity: Quantity, spans: Spans, told: bool) -> list[Array]:
    """Return break points for the functions that can only be scanned."""
    graphs = Graphs(fit, replace(quantity, order=0), fit.structure)
    closed = graphs.numpy_keys() if graphs.has_users_functions else []
    if closed and not told:
        warn(
            f"{'mean_func' if 'mean' in closed else 'phi'} is not written in PyTensor, so a bump "
            f"in it that is under 1/{SCAN_POINTS:,} of the range wide may be missed. Pass its "
            "place as breaks=, or breaks=[] if there is none."
        )
    return [graphs.scanned_breaks(key, spans) for key in closed]


def _column(fit: Fit, quantity: Quantity, dim: int | str | None) -> int:
    if dim is None and (only := only_column(fit.regression, quantity)) is not None:
        return only
    columns = fit.regression.encoding.columns
    labelled = fit.structure.index_columns()
    free = [place for place in range(len(columns)) if place not in labelled]
    if dim is None and len(free) != 1:
        raise ValueError(
            f"X has the columns {[each.name for each in columns]}. Pass dim= for the one to "
            "integrate along, and at= for the values of the others."
        )
    place = free[0] if dim is None else group_labels.position(fit, "dim", dim)
    if place in labelled:
        raise ValueError(f"dim={dim!r} holds labels, so there is no integral along it.")
    return place


def _series(name: str, values: Any) -> pd.Series:
    columns = read_table(name, values).columns
    if len(columns) > 1:
        raise ValueError(f"{name} has {len(columns)} columns. Pass one value, or a list of them.")
    return columns[0].reset_index(drop=True)


def _others(fit: Fit, column: int, at: Any) -> dict[int, pd.Series]:
    if isinstance(at, pd.DataFrame):
        at = dict(at.items())
    if not isinstance(at, Mapping | None):
        raise TypeError(
            f"at is a {type(at).__name__}. Pass a dict from each other column's name or place to "
            "its value, such as {1: 0.5}."
        )
    found = {
        group_labels.position(fit, "A key of at", k): _series("at", v)
        for k, v in (at or {}).items()
    }
    if column in found:
        raise ValueError("at has a value for the column that is integrated along. Leave it out.")
    return found


def query(
    fit: Fit,
    quantity: Quantity,
    lower: ArrayLike,
    upper: ArrayLike,
    dim: int | str | None,
    at: Any,
    breaks: ArrayLike | None,
    execution: Execution,
) -> tuple[IntegralQuery, dict[str, Array]]:
    """Check and encode the intervals. Return them with the result's coordinates."""
    column, encoding = _column(fit, quantity, dim), fit.regression.encoding
    common_rows({"lower": row_labels(lower), "upper": row_labels(upper), "at": row_labels(at)})
    lower, upper, others = (
        _series("lower", lower),
        _series("upper", upper),
        _others(fit, column, at),
    )
    sizes = [np.size(each) for each in (lower, upper, *others.values())]
    if set(sizes) - {1, count := max(sizes)}:
        raise ValueError(
            f"lower, upper{' and at' * bool(others)} have the lengths {sizes}. Give each one "
            "value, or one for each interval."
        )

    def filled(values: pd.Series) -> pd.Series:
        return values.repeat(count // len(values)).reset_index(drop=True)

    own = encoding.columns[column]
    ends = [own.encode(name, filled(v)) for name, v in (("lower", lower), ("upper", upper))]
    given = others | {column: lower}
    optional = {*group_labels.group_columns(fit), *quantity.settings[0][1]}
    names = [each.name for each in encoding.columns]
    optional |= set(range(len(names))) - set(columns_of(fit.regression, quantity))
    if missing := [n for i, n in enumerate(names) if i not in given and i not in optional]:
        raise ValueError(f"at lacks the column(s) {missing}. Pass at={{{missing[0]!r}: value}}.")
    frame = pd.DataFrame({names[place]: filled(given[place]) for place in sorted(given)})
    try:
        inputs = new_inputs.encode(fit, [quantity], frame)
    except (ValueError, TypeError) as error:
        if len(given) < len(names) and str(error).startswith("Xnew"):
            raise ValueError(
                f"at lacks a group, of the columns {names}. Pass it there, or start from "
                "post.group(label) or post.population()."
            ) from None
        raise type(error)(str(error).replace("Xnew", "at")) from None
    coordinates = {
        k: v for k, v in inputs.coordinates.items() if k != encoding.columns[column].coordinate
    }
    coordinates |= {"lower_limit": ends[0][1], "upper_limit": ends[1][1]}
    X, limits = inputs.values.astype(float), ends[1][0].astype(float)
    X[:, column] = ends[0][0]  # A part that does not read this column has ignored it.
    cuts = [np.zeros(0)]
    if breaks is not None and np.size(breaks):
        cuts.append(own.encode("breaks", _series("breaks", breaks))[0])
    if not _increments(quantity, column):
        cuts += _scanned(fit, quantity, _spans(quantity, X, limits, column), breaks is not None)
    return IntegralQuery(
        fit,
        [quantity],
        X,
        None,
        execution,
        upper=limits,
        column=column,
        breaks=np.concatenate(cuts),
    ), coordinates
