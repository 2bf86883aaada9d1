"""A term of fixed features: the normals are their weights, with a set for each group."""

from __future__ import annotations

import numpy as np

from pmgp.algebra.features import Loadings
from pmgp.algebra.form import Term
from pmgp.algebra.points import Gradient, Points
from pmgp.jit.arrays import dot, sums_by
from pmgp.jit.threads import one_blas_thread
from pmgp.solvers.roots.root import Root

Array = np.ndarray

_SECONDS_AN_ENTRY = 2e-9


class Weights(Root):
    """It is exact, and takes no jitter."""

    def __init__(self, term: Term, count: int, group_of: Array) -> None:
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
