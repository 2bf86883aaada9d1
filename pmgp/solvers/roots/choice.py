"""Splits a kernel into parts with a square root each.

The split is made once, when the model is built. Unlike a solver, another root would give the same
normals another f.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from pmgp.algebra.features import width
from pmgp.algebra.form import GROUPS, Term, leaves_of
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import distinct
from pmgp.errors import Declined
from pmgp.solvers.kronecker.axes import grids
from pmgp.solvers.kronecker.solver import axis_terms, separate
from pmgp.solvers.memory import require_memory
from pmgp.solvers.roots.cholesky import Cholesky
from pmgp.solvers.roots.features import Weights
from pmgp.solvers.roots.grid import Grid
from pmgp.solvers.roots.nearest import Nearest
from pmgp.solvers.roots.recursion import Recursion
from pmgp.solvers.roots.root import Pooled, Root
from pmgp.solvers.seam import PlanRequest
from pmgp.solvers.state_space.solver import check_applies
from pmgp.solvers.vecchia import metric
from pmgp.solvers.vecchia.option import Vecchia

Array = np.ndarray
type Terms = tuple[Term, ...]

WAY_OUT = (
    "For large data, integrate f out with pmgp.LaplaceGP, approximate the kernel with "
    "pmgp.cov.HilbertSpace or solver=pmgp.Vecchia(), or use a Matérn kernel on one input."
)


def has_weights(term: Term) -> bool:
    """Whether a term is a fixed number of features, perhaps for each group."""
    return all(x.splits_groups or (x.is_finite and not x.has_series) for x in term.leaves)


def columns_of(leaves: Iterable[Leaf]) -> tuple[int, ...]:
    return tuple(sorted({column for leaf in leaves for column in leaf.columns}))


def can_pool(terms: Terms, varying: frozenset[int]) -> bool:
    """Whether X alone says which rows these terms cannot tell apart."""
    return 0 not in varying and not any(leaf.slot for leaf in leaves_of(terms))


def rows_alike(X: Array, leaves: Iterable[Leaf]) -> tuple[Array, Array]:
    return distinct(X[:, list(columns_of(leaves))].T, len(X))


@dataclass(frozen=True)
class Part:
    """Some terms, and the kind of root that they take for any X."""

    kind: Literal["weights", "recursion", "grid", "cholesky", "nearest"]
    terms: Terms
    pooled: bool = False
    options: Any = None  # the number of features, a grid's axes, or a `Vecchia`

    @property
    def groups(self) -> tuple[Leaf, ...]:
        return tuple(
            x for x in self.terms[0].having(GROUPS) if all(x in t.leaves for t in self.terms)
        )

    def size(self, X: Array) -> int:
        """Return the number of normals."""
        if self.kind == "weights":
            return self.options * len(rows_alike(X, self.groups)[1])
        if self.kind == "grid":
            return math.prod(len(rows_alike(X, axis)[1]) for axis in self.options)
        return len(rows_alike(X, leaves_of(self.terms))[1]) if self.pooled else len(X)

    def root(self, request: PlanRequest) -> Root:
        X = request.points.values[0]
        if self.kind == "weights":
            return Weights(self.terms[0], self.options, rows_alike(X, self.groups)[0])
        if self.kind == "grid":
            require_memory(128.0 * self.size(X), "The grid that the rows of X span", WAY_OUT)
            axes = [rows_alike(X, axis) for axis in self.options]
            return Grid(axis_terms(self.terms[0], list(self.options)), axes)
        if self.kind == "nearest":
            return Nearest(self.terms, request, self.options)
        if not self.pooled or self.size(X) == len(X):
            return self._of_rows(request)
        codes, first = rows_alike(X, leaves_of(self.terms))
        fewer = replace(request, points=request.points.take(first))
        return Pooled(self._of_rows(fewer), codes, first)

    def _of_rows(self, request: PlanRequest) -> Root:
        if self.kind == "recursion":
            return Recursion(self.terms, request)
        X = request.points.values[0]
        root = Cholesky(self.terms, len(X), rows_alike(X, self.groups)[0] if self.groups else None)
        require_memory(root.memory, f"The Cholesky factor of {len(X):,} rows", WAY_OUT)
        return root


def _gathered(terms: Iterable[Term], key: Any) -> list[Terms]:
    found: dict[Any, list[Term]] = {}
    for term in terms:
        found.setdefault(key(term), []).append(term)
    return list(map(tuple, found.values()))


def _groups_and_inputs(term: Term) -> Any:
    inputs = {(x.slot, x.columns) for x in term.leaves if x.width and not x.splits_groups}
    return frozenset(term.having(GROUPS)), frozenset(inputs)


def _takes_recursion(term: Term, request: PlanRequest) -> bool:
    # Random inputs would change their order, and f would jump where they do.
    with suppress(Declined):
        check_applies((term,))
        return 0 not in request.varying
    return False


def _grid(term: Term, request: PlanRequest) -> Part | None:
    axes, X = separate(term), request.points.values[0]
    if len(axes) < 2 or term.having(GROUPS) or not can_pool((term,), request.varying):
        return None
    rows = len(rows_alike(X, term.leaves)[1])
    for leaves, _ in grids(axes, request):
        sizes = [len(rows_alike(X, axis)[1]) for axis in leaves]
        if sum(size > 1 for size in sizes) > 1 and math.prod(sizes) <= 2 * rows:
            return Part("grid", (term,), options=tuple(leaves))
    return None


def _parts(terms: Terms, request: PlanRequest, solver: Any) -> Iterator[Part]:
    def part(kind: Any, some: Terms) -> Part:
        return Part(kind, some, can_pool(some, request.varying))

    points, left = request.points, [term for term in terms if not has_weights(term)]
    for term in filter(has_weights, terms):
        leaves = tuple(leaf for leaf in term.leaves if not leaf.splits_groups)
        yield Part("weights", (term,), options=width(leaves, points, {}))
    if isinstance(solver, Vecchia):
        metric.check_applies(tuple(left), request.varying)
        scales = solver.scales or metric.pilot_scales(tuple(left), points, solver.neighbors)
        yield Part("nearest", tuple(left), True, replace(solver, scales=scales))
        return
    # A negative term is valid only together with others.
    if left and (solver == "dense" or any(points.scale(term) < 0 for term in left)):
        yield part("cholesky", tuple(left))
        return
    timed = [term for term in left if _takes_recursion(term, request)]
    yield from (part("recursion", some) for some in _gathered(timed, _groups_and_inputs))
    on_grids = {term: _grid(term, request) for term in left if term not in timed}
    yield from filter(None, on_grids.values())
    rest = [term for term, grid in on_grids.items() if grid is None]
    for some in _gathered(rest, lambda term: (term.having(GROUPS), columns_of(term.leaves))):
        if part("cholesky", some).size(points.values[0]) <= len(points) / 2:
            yield part("cholesky", some)
            rest = [term for term in rest if term not in some]
    yield from (part("cholesky", x) for x in _gathered(rest, lambda term: term.having(GROUPS)))


def split(terms: Terms, request: PlanRequest, solver: Any) -> tuple[Part, ...]:
    """Return independent parts whose covariances add up to that of the terms."""
    if any(request.points.scale(term) < 0 for term in terms if has_weights(term)):
        raise ValueError("cov_func has a term of features with a negative scale. Square it.")
    return tuple(_parts(terms, request, solver))
