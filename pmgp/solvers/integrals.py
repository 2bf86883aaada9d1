"""The posterior of integrals of f along one column, on any solver.

With c the covariance of the integrals with the data and C their own, the mean is cᵀK⁻¹r and the
covariance is C − cᵀK⁻¹c.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from pmgp.solvers.conditioned import Conditioned
from pmgp.solvers.covariance import matrix, on_pairs
from pmgp.solvers.features import Loadings
from pmgp.solvers.integrals_lines import (
    Line,
    double_integral,
    is_stationary,
    line_of,
    single_integral,
)
from pmgp.solvers.integrals_quadrature import average, grain_of
from pmgp.solvers.leaves import PairList
from pmgp.solvers.points import Points
from pmgp.solvers.seam import Solver
from pmgp.structure import Kind, Leaf, Term

Array = np.ndarray

# A function with no known kinks starts with this many panels, so that narrow bumps are seen.
_FIRST_PANELS = 64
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

    @property
    def lower(self) -> Array:
        return self.X[:, self.column]

    @cached_property
    def length(self) -> Array:
        return self.upper - self.lower

    def take(self, rows: Array) -> Spans:
        return Spans(self.X[rows], self.upper[rows], self.column)

    def between(self, lower: Array, upper: Array) -> Spans:
        return Spans(_with_column(self.X, self.column, lower), upper, self.column)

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
        """Integrate `f(rows, inputs)`, and its magnitude. `least` is as in `average`."""
        used = np.flatnonzero(self.length > 0)
        if not len(used):
            return np.zeros((len(self.X), 1)), np.zeros(len(self.X))
        mean, size = average(
            lambda i, shares: f(used[i], self.nodes(used[i], shares)),
            grain_of(self.lower, self.length)[used],
            name,
            panels,
            0.0 if least is None else least[used],
        )
        totals, sizes = np.zeros((len(self.X), mean.shape[1])), np.zeros(len(self.X))
        totals[used], sizes[used] = mean, size
        return totals * self.length[:, None], sizes * self.length

    def integrate(self, f: Callable[[Array], Array], name: str) -> Array:
        """Return the integrals (intervals, p) of a function from inputs to (rows, p)."""
        return self.quadrature(lambda _, X: f(X), name, _FIRST_PANELS)[0]


def _with_column(X: Array, column: int, values: Array | float) -> Array:
    X = X.astype(float)
    X[:, column] = values
    return X


def _listed(term: Term, left: Points, right: Points, i: Array, j: Array) -> Array:
    return on_pairs((term,), left, right, PairList(i, j, j + 1))


def _without(term: Term, leaves: list[Leaf]) -> Term:
    return replace(term, leaves=tuple(leaf for leaf in term.leaves if leaf not in leaves))


def _on_line(
    term: Term, line: Line, spans: Spans, new: Points, data: Points, i: Array, j: Array
) -> tuple[Array, Array]:
    """Integrate a term that is a kernel along the column times one in the other columns."""
    column, x = spans.column, data.values[0][:, spans.column]
    rest = _without(term, [leaf for leaf in term.leaves if leaf.columns == (column,)])
    new, data = (
        replace(each, values=[_with_column(each.values[0], column, 0.0), *each.values[1:]])
        for each in (new, data)
    )
    cross, prior = matrix((rest,), new, data), _listed(rest, new, new, i, j)
    rows, others = np.nonzero(cross)
    cross[rows, others] *= single_integral(line, spans.lower[rows], spans.upper[rows], x[others])
    ends = [(spans.lower[each], spans.upper[each]) for each in (i, j)]
    return cross, prior * double_integral(line, *ends)


def _of_features(
    term: Term, spans: Spans, source: Source, new: Points, data: Points, i: Array, j: Array
) -> tuple[Array, Array]:
    """Integrate a term that varies along the column only through its features."""
    leaves = term.of_kind(Kind.FEATURES)

    def features(points: Points) -> Array:
        return Loadings(leaves, points, data, {}).values

    rest, at_data = _without(term, list(leaves)), features(data)
    totals = spans.integrate(lambda X: features(source.points(X, True)), term.name)
    totals = np.broadcast_to(totals, (len(totals), at_data.shape[1]))
    # Any derivative falls on the features alone.
    new = replace(new, orders=None)
    prior = _listed(rest, new, new, i, j) * (totals @ totals.T)[i, j]
    return matrix((rest,), new, data) * (totals @ at_data.T), prior


class _Numerical:
    """Integrates any term by quadrature, split where the two inputs meet."""

    def __init__(self, term: Term, source: Source) -> None:
        self.term, self.source, self.opaque = term, source, term.of_kind(Kind.OPAQUE)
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


def _of_term(
    term: Term, spans: Spans, source: Source, new: Points, data: Points, i: Array, j: Array
) -> tuple[Array, Array]:
    column, X = spans.column, data.values[0]
    along = [leaf for leaf in term.leaves if column in leaf.columns]
    if not term.of_kind(Kind.OPAQUE):
        if line := line_of(along, data, column):
            return _on_line(term, line, spans, new, data, i, j)
        moved = {column} if new.orders is None else {column, new.column}
        if all(leaf.kind is Kind.FEATURES for leaf in term.leaves if moved & set(leaf.columns)):
            return _of_features(term, spans, source, new, data, i, j)
        if all(map(is_stationary, along)):
            # Nodes near zero keep their digits.
            origin = spans.lower[0]
            X = _with_column(X, column, X[:, column] - origin)
            spans = spans.between(spans.lower - origin, spans.upper - origin)
    numerical, shape = _Numerical(term, source), (len(spans.X), len(X))
    rows, others = np.indices(shape).reshape(2, -1)
    cross = numerical.single(spans.take(rows), X[others], False)[0].reshape(shape)
    return cross, numerical.double(spans.take(i), spans.take(j))


def prior_covariances(
    terms: tuple[Term, ...], spans: Spans, source: Source, data: Points, i: Array, j: Array
) -> tuple[Array, Array]:
    """Return the integrals' covariance with the data (m, n), and between each pair (i, j)."""
    cross, prior = np.zeros((len(spans.X), len(data))), np.zeros(len(i))
    new = source.points(spans.X, True)
    for term in terms:
        own = _of_term(term, spans, source, new, data, i, j)
        cross += own[0]
        prior += own[1]
    return cross, prior


def condition(conditioned: Conditioned, cross: Array, full: bool) -> tuple[Array, Array]:
    """Return cᵀK⁻¹r (k, m), and cᵀK⁻¹c (k, m, m) or its diagonal (k, m)."""
    m = len(cross)
    means, explained = np.empty((conditioned.k, m)), np.empty((conditioned.k, *[m] * (1 + full)))
    for part in conditioned.parts:
        columns = np.ascontiguousarray(np.hstack([cross.T[part.rows()], part.batch.residuals]))
        white = part.run(partial(_whiten, columns))
        own, replicates = white[:, :m], part.batch.replicates
        means[replicates] = white[:, m:].T @ own
        explained[replicates] = own.T @ own if full else np.einsum("ij,ij->j", own, own)
    return means, explained


def _whiten(columns: Array, solver: Solver) -> Array:
    return solver.whiten(columns)[0]
