"""A term of fixed features: the normals are their weights, with a set for each group."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from pmgp.algebra.features import Loadings, basis_of, width
from pmgp.algebra.form import KernelTerm, Terms
from pmgp.algebra.points import Gradient, Points
from pmgp.jit.arrays import dot, sums_by
from pmgp.jit.threads import one_blas_thread
from pmgp.solvers.root import Jitter, Root, RootPlan, equal_rows, has_weights
from pmgp.solvers.seam import PlanRequest

Array = np.ndarray

_SECONDS_AN_ENTRY = 2e-9


@dataclass(frozen=True)
class WeightsRootPlan(RootPlan):
    count: int = 0  # of features

    takes_jitter = False

    @classmethod
    def claim(cls, terms: Terms, request: PlanRequest, jitter: Jitter) -> Iterator[Self]:
        for term in filter(has_weights, terms):
            if request.points.scale(term) < 0:
                raise ValueError(
                    "cov_func has a term of features with a negative scale. Square it."
                )
            leaves = tuple(leaf for leaf in term.leaves if not leaf.splits_groups)
            yield cls((term,), jitter, count=width(leaves, request.points, {}))

    @property
    def share(self) -> float:
        return 0.0

    def size(self, X: Array) -> int:
        return self.count * len(equal_rows(X, self.groups)[1])

    def fixed_features(self, points: Points) -> tuple[Array, Array] | None:
        leaves = [leaf for leaf in self.terms[0].leaves if not leaf.splits_groups]
        if not all(leaf.is_dot_product for leaf in leaves):
            return None
        group_of = equal_rows(points.values[0], self.groups)[0]
        return basis_of(leaves, points, {}), group_of

    def of_distinct_rows(self, request: PlanRequest) -> Root:
        group_of = equal_rows(request.points.values[0], self.groups)[0]
        return WeightsRoot(self.terms[0], self.count, group_of)


class WeightsRoot(Root):
    def __init__(self, term: KernelTerm, count: int, group_of: Array) -> None:
        self.term, self.count, self.group_of = term, count, group_of
        self.leaves = tuple(leaf for leaf in term.leaves if not leaf.splits_groups)
        self.groups, self.seconds = group_of.max() + 1, _SECONDS_AN_ENTRY * count * len(group_of)
        each = f" for each of {self.groups:,} groups" if self.groups > 1 else ""
        self.detail = f"{count:,} weight{'s' * (count > 1)}{each}"

    def _by_row(self, z: Array) -> Array:
        weights = z.reshape(self.groups, self.count)
        return weights if self.groups == 1 else weights.take(self.group_of, axis=0)

    def _unscaled(self, features: Array, z: Array) -> Array:
        with one_blas_thread:
            if self.groups == 1:
                return features @ z
            return np.einsum("ij,ij->i", features, self._by_row(z))

    def colour(self, points: Points, jitter: Array, z: Array) -> Array:
        features = Loadings(self.leaves, points, points, {}).values
        return np.sqrt(points.scale(self.term)) * self._unscaled(features, z)

    def pullback(
        self, points: Points, jitter: Array, z: Array, f: Array, by_f: Array, gradient: Gradient
    ) -> tuple[Array, Array]:
        loadings, scale = Loadings(self.leaves, points, points, {}), points.scale(self.term)
        gradient.add(self.term.scale, dot(f, by_f) / (2 * scale + 1e-300))
        by_f = np.sqrt(scale) * by_f
        if any(map(gradient.wants, self.leaves)):
            loadings.pull(self.leaves, by_f[:, None] * self._by_row(z), gradient)
        with one_blas_thread:
            if self.groups == 1:
                return by_f @ loadings.values, np.zeros(1)
        by_z = sums_by(self.group_of, by_f[:, None] * loadings.values, self.groups)
        return by_z.ravel(), np.zeros(1)
