"""Square roots of the prior covariance: f = L z for standard normal z, with L Lᵀ = K + jitter · I.

A kernel's terms are split among the solvers' roots once, when the model is built. Unlike another
solver, another root would give the same z another f.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from pmgp.algebra.form import KernelTerm, Terms, leaves_of, shared_groups
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Gradient, Points, distinct
from pmgp.jit.arrays import sums_by
from pmgp.solvers.seam import PlanRequest

Array = np.ndarray

# The share of its variance with which any covariance matrix of moderate size factors in doubles.
ROUNDING_JITTER = 1e-12
TOO_LARGE = (
    "Approximate the kernel with pmgp.cov.HilbertSpace or pmgp.cov.InducingPoints, or pass "
    "solver=pmgp.Vecchia()."
)


@dataclass(frozen=True)
class Jitter:
    """The white noise in f: a `variance`, a `share` of the kernel's, or else the least possible."""

    variance: float | None = None
    share: float | None = None
    at_new_inputs: bool = True  # whether predictions have it too, unless it is the least

    @property
    def is_least(self) -> bool:
        return self.variance is None and self.share is None


class Root(ABC):
    """L for one data set. `jitter` holds one variance, and `by_x` is a gradient in x."""

    detail: str
    seconds: float  # for one gradient

    @abstractmethod
    def colour(self, points: Points, jitter: Array, z: Array) -> Array:
        """Return f = L z."""

    @abstractmethod
    def pullback(
        self, points: Points, jitter: Array, z: Array, f: Array, by_f: Array, gradient: Gradient
    ) -> tuple[Array, Array]:
        """Add to `gradient`, and return the gradients in z and in the jitter."""


@dataclass(frozen=True)
class RootPlan(ABC):
    """Some terms, and the root that they take for any X."""

    terms: Terms
    jitter: Jitter
    pools_ties: bool = False  # whether rows with equal inputs share one normal

    is_dense: ClassVar[bool] = False  # whether it factors the covariance of each group
    is_exact: ClassVar[bool] = True
    takes_jitter: ClassVar[bool] = True  # if not, its normals are weights and do not go by row

    @classmethod
    @abstractmethod
    def claim(cls, terms: Terms, request: PlanRequest, jitter: Jitter) -> Iterator[Self]:
        """Yield plans for those of the terms that this root should take."""

    @abstractmethod
    def of_distinct_rows(self, request: PlanRequest) -> Root: ...

    def fixed_features(self, points: Points) -> tuple[Array, Array] | None:
        """If the normals are weights, return the leaves' basis (n, count) and each row's group."""
        return None

    def solver_for(self, terms: Terms, solver: Any) -> Any:
        """Return a `solver=` for another kernel, which has these in the place of its own terms.

        `solver` is that for the rest of that kernel.
        """
        return solver

    @property
    def least_share(self) -> float:
        """The least jitter that it needs, as a share of its terms' variance."""
        return ROUNDING_JITTER

    @property
    def share(self) -> float:
        return self.least_share if self.jitter.share is None else self.jitter.share

    @property
    def groups(self) -> tuple[Leaf, ...]:
        return shared_groups(self.terms)

    def size(self, X: Array) -> int:
        """Return the number of normals."""
        return len(equal_rows(X, leaves_of(self.terms))[1]) if self.pools_ties else len(X)

    def root(self, request: PlanRequest) -> Root:
        if self.pools_ties:
            codes, first = equal_rows(request.points.values[0], leaves_of(self.terms))
            if len(first) < len(codes):
                fewer = replace(request, points=request.points.take(first))
                return _PooledRoot(self.of_distinct_rows(fewer), codes, first)
        return self.of_distinct_rows(request)


class _PooledRoot(Root):
    """A root at the `first` row of each distinct input. `codes` says which each row has."""

    def __init__(self, inner: Root, codes: Array, first: Array) -> None:
        self.inner, self.codes, self.first, self.seconds = inner, codes, first, inner.seconds
        self.detail = f"{inner.detail}, at {len(first):,} distinct inputs"

    def colour(self, points: Points, jitter: Array, z: Array) -> Array:
        return self.inner.colour(points.take(self.first), jitter, z).take(self.codes)

    def pullback(
        self, points: Points, jitter: Array, z: Array, f: Array, by_f: Array, gradient: Gradient
    ) -> tuple[Array, Array]:
        own = f.take(self.first), sums_by(self.codes, by_f, len(self.first))
        return self.inner.pullback(points.take(self.first), jitter, z, *own, gradient)


def has_weights(term: KernelTerm) -> bool:
    """Whether a term is a fixed number of features, perhaps for each group."""
    return all(x.splits_groups or (x.is_finite and not x.has_series) for x in term.leaves)


def columns_of(leaves: Iterable[Leaf]) -> tuple[int, ...]:
    return tuple(sorted({column for leaf in leaves for column in leaf.columns}))


def can_pool(terms: Terms, varying: frozenset[int]) -> bool:
    """Whether X alone says which rows these terms cannot tell apart."""
    return 0 not in varying and not any(leaf.slot for leaf in leaves_of(terms))


def equal_rows(X: Array, leaves: Iterable[Leaf]) -> tuple[Array, Array]:
    """Return `distinct` for the columns that these leaves read."""
    return distinct(X[:, list(columns_of(leaves))].T, len(X))


def gathered(terms: Iterable[KernelTerm], key: Callable[[KernelTerm], Hashable]) -> list[Terms]:
    """Return the terms in sets with the same key."""
    found: dict[Hashable, list[KernelTerm]] = {}
    for term in terms:
        found.setdefault(key(term), []).append(term)
    return list(map(tuple, found.values()))
