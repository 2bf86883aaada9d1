"""Integrals of f along one column: their prior covariance, and that with the data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Literal, Protocol

import numpy as np

from pmgp.algebra.covariance import matrix, on_pairs
from pmgp.algebra.features import MOST_HARMONICS, Loadings, width
from pmgp.algebra.form import DOT_PRODUCTS, OPAQUE, KernelTerm
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.lines import (
    Exponentials,
    ExpPolynomial,
    LagQuadrature,
    LineKernel,
    double_integral,
    single_integral,
)
from pmgp.algebra.pairs import PairList
from pmgp.algebra.points import Points
from pmgp.algebra.quadrature import average, rounding_of_start

Array = np.ndarray

# A function starts with this many panels in each interval, and at most that many in all.
_FIRST_PANELS, _ALL_FIRST_PANELS = 64, 2**14
# An opaque kernel gives whole matrices, of which each panel needs one row.
_OPAQUE_PANELS = 16


class Source(Protocol):
    """The kernel's slots at any inputs, for one draw of the hyperparameters."""

    def points(self, X: Array, derivative: bool) -> Points:
        """Return the points for f, or for the derivative of f that is being integrated."""

    def opaque(self, slot: int, X: Array, Xs: Array) -> Array:
        """Return an opaque kernel's matrix."""


@dataclass(frozen=True)
class Spans:
    """Intervals along `column`, from the rows of X up to `upper`."""

    X: Array
    upper: Array
    column: int
    breaks: Array = field(default_factory=lambda: np.zeros(0))  # sorted; quadrature splits there

    @property
    def lower(self) -> Array:
        return self.X[:, self.column]

    @cached_property
    def length(self) -> Array:
        return self.upper - self.lower

    def take(self, rows: Array) -> Spans:
        return replace(self, X=self.X[rows], upper=self.upper[rows])

    def between(self, lower: Array, upper: Array) -> Spans:
        return replace(self, X=_with_column(self.X, self.column, lower), upper=upper)

    def split(self, cuts: Array) -> tuple[Spans, Array]:
        """Return the pieces between these sorted positions, and the interval that each is of."""
        first = np.searchsorted(cuts, self.lower, side="right")
        counts = np.maximum(np.searchsorted(cuts, self.upper) - first, 0) + 1
        owners = np.repeat(np.arange(len(counts)), counts)
        turn = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        edges, places = np.r_[0.0, cuts, 0.0], first[owners] + turn
        lower = np.where(turn > 0, edges[places], self.lower[owners])
        upper = np.where(turn < counts[owners] - 1, edges[places + 1], self.upper[owners])
        return self.take(owners).between(lower, upper), owners

    def nodes(self, rows: Array, shares: Array) -> Array:
        """Return the inputs at these shares (rows, nodes) of the way along each row's interval."""
        along = self.lower[rows, None] + shares * self.length[rows, None]
        along = np.minimum(along, self.upper[rows, None])
        return _with_column(self.X[rows.repeat(shares.shape[1])], self.column, along.ravel())

    def quadrature(
        self,
        f: Callable[[Array, Array], Array],
        name: str,
        panels: int = 1,
        least: Array | None = None,
    ) -> tuple[Array, Array]:
        """Integrate `f(rows, inputs)` and its absolute value. `least` is as in `average`."""
        pieces, owners = self.split(self.breaks)
        used = np.flatnonzero(pieces.length > 0)
        if not len(used):
            return np.zeros((len(self.X), 1)), np.zeros(len(self.X))
        owners, lengths = owners[used], pieces.length[used]
        mean, size = average(
            lambda i, shares: f(owners[i], pieces.nodes(used[i], shares)),
            rounding_of_start(pieces.lower[used], lengths),
            name,
            min(panels, max(_ALL_FIRST_PANELS // len(used), 1)),
            0.0 if least is None else least[owners],
        )
        totals = np.zeros((len(self.X), mean.shape[1]))
        np.add.at(totals, owners, mean * lengths[:, None])
        return totals, np.bincount(owners, size * lengths, len(self.X))

    def integrate(self, f: Callable[[Array], Array], name: str) -> Array:
        """Return the integrals (intervals, p) of a function from inputs to (rows, p)."""
        return self.quadrature(lambda _, X: f(X), name, _FIRST_PANELS)[0]


def _with_column(X: Array, column: int, values: Array | float) -> Array:
    X = X.astype(float)
    X[:, column] = values
    return X


def _listed(term: KernelTerm, left: Points, right: Points, i: Array, j: Array) -> Array:
    return on_pairs((term,), left, right, PairList(i, j, j + 1))


def _without(term: KernelTerm, leaves: list[Leaf]) -> KernelTerm:
    return replace(term, leaves=tuple(leaf for leaf in term.leaves if leaf not in leaves))


def _product(left: list[ExpPolynomial], right: list[ExpPolynomial]) -> list[ExpPolynomial]:
    return [(a + b, np.convolve(p, q)) for a, p in left for b, q in right]


def _line_kernel(leaves: list[Leaf], points: Points, column: int) -> LineKernel | None:
    """Return the product of the leaves along `column`, if the other columns only scale it."""
    if any(leaf.slot or not leaf.is_product_of_columns for leaf in leaves):
        return None
    if leaves and (line := leaves[0].line(points, column, leaves[1:])):
        return line
    if not all(leaf.is_stationary for leaf in leaves):
        return None
    known = [modes for leaf in leaves if (modes := leaf.modes(points, column))]
    if len(known) == len(leaves) and math.prod(map(len, known)) <= 2 * MOST_HARMONICS + 1:
        return Exponentials(reduce(_product, known, [(0.0, np.ones(1))]))
    return LagQuadrature(
        lambda lags: np.prod([leaf.at_lags(points, column, lags) for leaf in leaves], axis=0),
        " × ".join(leaf.name for leaf in leaves),
    )


class _OnLine:
    """Integrates a term that is a kernel along the column times one in the other columns."""

    def __init__(self, term: KernelTerm, line: LineKernel, spans: Spans, new: Points) -> None:
        self.line, self.spans = line, spans
        self.rest = _without(term, [x for x in term.leaves if x.columns == (spans.column,)])
        self.new = self._flattened(new)

    def _flattened(self, points: Points) -> Points:
        X = _with_column(points.values[0], self.spans.column, 0.0)
        return replace(points, values=[X, *points.values[1:]])

    def cross(self, data: Points) -> Array:
        spans, cross = self.spans, matrix((self.rest,), self.new, self._flattened(data))
        rows, others = np.nonzero(cross)
        x = data.values[0][others, spans.column]
        cross[rows, others] *= single_integral(self.line, spans.lower[rows], spans.upper[rows], x)
        return cross

    def prior(self, i: Array, j: Array) -> Array:
        ends = [(self.spans.lower[each], self.spans.upper[each]) for each in (i, j)]
        return _listed(self.rest, self.new, self.new, i, j) * double_integral(self.line, *ends)


class _OfFeatures:
    """Integrates a term that varies along the column only through its features."""

    def __init__(self, term: KernelTerm, totals: Array, new: Points) -> None:
        self.leaves, self.totals = term.having(DOT_PRODUCTS), totals
        # Any derivative falls on the features alone.
        self.rest, self.new = _without(term, list(self.leaves)), replace(new, orders=None)

    def cross(self, data: Points) -> Array:
        at_data = Loadings(self.leaves, data, data, {}).values
        return matrix((self.rest,), self.new, data) * (self.totals @ at_data.T)

    def prior(self, i: Array, j: Array) -> Array:
        products = np.einsum("ij,ij->i", self.totals[i], self.totals[j])
        return _listed(self.rest, self.new, self.new, i, j) * products


class _Numerical:
    """Integrates any term by quadrature, split where the two inputs meet."""

    def __init__(self, term: KernelTerm, source: Source, spans: Spans, origin: float) -> None:
        self.origin = origin
        self.spans = spans.between(spans.lower - origin, spans.upper - origin)
        self.spans = replace(self.spans, breaks=spans.breaks - origin)
        self.term, self.source, self.opaque = term, source, term.having(OPAQUE)
        self.known = _without(term, list(self.opaque))

    def _kernel(self, others: Array, derivative: bool, rows: Array, nodes: Array) -> Array:
        """Return the kernel between each panel's own row of `others` and its nodes."""
        count, each, others = len(rows), len(nodes) // len(rows), others[rows]
        left, right = self.source.points(others, derivative), self.source.points(nodes, True)
        places = np.arange(count)
        pairs = PairList(places, places * each, (places + 1) * each)
        values = on_pairs((self.known,), left, right, pairs).reshape(count, each)
        for leaf in self.opaque:
            for start in range(0, count, _OPAQUE_PANELS):
                stop = min(start + _OPAQUE_PANELS, count)
                table = self.source.opaque(
                    leaf.slot, others[start:stop], nodes[start * each : stop * each]
                )
                values[start:stop] *= np.einsum("iij->ij", table.reshape(stop - start, -1, each))
        return values

    def single(self, spans: Spans, others: Array, derivative: bool) -> tuple[Array, Array]:
        """Return the integral against one row of `others` each, and that of its magnitude."""
        cut = np.clip(others[:, spans.column], spans.lower, spans.upper)
        kernel = partial(self._kernel, others, derivative)
        left, right = (
            spans.between(*ends).quadrature(kernel, self.term.name)
            for ends in ((spans.lower, cut), (cut, spans.upper))
        )
        return (left[0] + right[0])[:, 0], left[1] + right[1]

    def double(self, inner: Spans, outer: Spans) -> Array:
        def integrand(rows: Array, nodes: Array) -> Array:
            return self.single(inner.take(rows.repeat(len(nodes) // len(rows))), nodes, True)[0]

        # Where the inner integral cancels, it is only known relative to its magnitude.
        least = self.single(inner, outer.X, True)[1]
        first, second = np.clip([inner.lower, inner.upper], outer.lower, outer.upper)
        pieces = (outer.lower, first), (first, second), (second, outer.upper)
        found = [outer.between(*e).quadrature(integrand, self.term.name, 1, least) for e in pieces]
        return np.sum([total[:, 0] for total, _ in found], axis=0)

    def cross(self, data: Points) -> Array:
        column, X = self.spans.column, data.values[0]
        X = _with_column(X, column, X[:, column] - self.origin)
        rows, others = np.indices(shape := (len(self.spans.X), len(X))).reshape(2, -1)
        return self.single(self.spans.take(rows), X[others], False)[0].reshape(shape)

    def prior(self, i: Array, j: Array) -> Array:
        return self.double(self.spans.take(i), self.spans.take(j))


@dataclass(frozen=True)
class Integrals:
    """What to predict: the integrals of the sum of `terms` over some intervals.

    Without `pairs`, their prior spread is their variances. With them it is a matrix, of which only
    the listed entries are filled. Each method takes the data, or any points that hold the
    parameters.
    """

    terms: tuple[KernelTerm, ...]
    spans: Spans
    source: Source
    pairs: tuple[Array, ...] | None

    def __len__(self) -> int:
        return len(self.spans.X)

    @property
    def spread(self) -> Literal["diagonal", "full"]:
        return "diagonal" if self.pairs is None else "full"

    def among(self, terms: Iterable[KernelTerm]) -> tuple[KernelTerm, ...]:
        return tuple(term for term in terms if term in self.terms)

    def take(self, rows: Array) -> Integrals:
        return self if len(rows) == len(self) else replace(self, spans=self.spans.take(rows))

    def features(
        self, leaves: tuple[Leaf, ...], name: str, data: Points, harmonics: Mapping[Leaf, int]
    ) -> Array:
        """Return the integrals of the features of a product of leaves."""
        totals = self.spans.integrate(
            lambda X: Loadings(leaves, self.source.points(X, True), data, harmonics).values, name
        )
        return np.broadcast_to(totals, (len(self), width(leaves, data, harmonics)))

    @cached_property
    def _methods(self) -> dict[KernelTerm, _OnLine | _OfFeatures | _Numerical]:
        return {}

    def _method(self, term: KernelTerm, data: Points) -> _OnLine | _OfFeatures | _Numerical:
        if term not in self._methods:
            self._methods[term] = self._choose(term, data)
        return self._methods[term]

    def _choose(self, term: KernelTerm, data: Points) -> _OnLine | _OfFeatures | _Numerical:
        spans, column, origin = self.spans, self.spans.column, 0.0
        along = [leaf for leaf in term.leaves if column in leaf.columns]
        if not term.having(OPAQUE):
            new = self.source.points(spans.X, True)
            if line := _line_kernel(along, data, column):
                return _OnLine(term, line, spans, new)
            moved = {column} if new.orders is None else {column, new.column}
            if all(leaf.is_dot_product for leaf in term.leaves if moved & set(leaf.columns)):
                totals = self.features(term.having(DOT_PRODUCTS), term.name, data, {})
                return _OfFeatures(term, totals, new)
            # Nodes near zero keep their digits.
            origin = spans.lower[0] if all(x.is_stationary and not x.slot for x in along) else 0.0
        return _Numerical(term, self.source, spans, origin)

    def cross(self, terms: tuple[KernelTerm, ...], data: Points) -> Array:
        """Return these terms' covariance between the integrals and the data: (m, n)."""
        total = np.zeros((len(self), len(data)))
        for term in terms:
            total += self._method(term, data).cross(data)
        return total

    def prior(self, terms: tuple[KernelTerm, ...], data: Points) -> Array:
        i, j = (np.arange(len(self)),) * 2 if self.pairs is None else map(np.array, self.pairs)
        listed = sum((self._method(term, data).prior(i, j) for term in terms), np.zeros(len(i)))
        if self.pairs is None:
            return listed
        spread = np.zeros((len(self), len(self)))
        spread[i, j] = spread[j, i] = listed
        return spread
