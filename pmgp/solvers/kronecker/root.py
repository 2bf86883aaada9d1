"""The symmetric square root of a product of kernels on a grid, from each axis's eigenvectors.

A Cholesky factor for each axis would need jitter on each, which adds more than noise to f.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from pmgp.algebra.covariance import Matrix
from pmgp.algebra.form import GROUPS, KernelTerm, Terms
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Gradient, Points
from pmgp.jit.arrays import DOUBLE, contiguous, sums_by
from pmgp.jit.compiled import compiled_sums
from pmgp.jit.threads import one_blas_thread
from pmgp.solvers import costs
from pmgp.solvers.eigen import eigen
from pmgp.solvers.kronecker.axes import grids
from pmgp.solvers.kronecker.solver import along, axis_terms, outer, separate
from pmgp.solvers.memory import require_memory
from pmgp.solvers.root import TOO_LARGE, Jitter, Root, RootPlan, can_pool, equal_rows
from pmgp.solvers.seam import PlanRequest

Array = np.ndarray


@compiled_sums
def _divided_products(u: Array, v: Array, sd: Array, out: Array) -> None:
    """out[i, j] = Σ u[i] v[j] / (sd[i] + sd[j]). Equal eigenvalues need no care."""
    for i in range(out.shape[0]):
        for j in range(i + 1):
            total = 0.0
            for k in range(u.shape[1]):
                total += (u[i, k] * v[j, k] + u[j, k] * v[i, k]) / (sd[i, k] + sd[j, k])
            out[i, j] = out[j, i] = 0.5 * total


@dataclass(frozen=True)
class GridRootPlan(RootPlan):
    axes: tuple[tuple[Leaf, ...], ...] = ()

    @classmethod
    def claim(cls, terms: Terms, request: PlanRequest, jitter: Jitter) -> Iterator[Self]:
        X = request.points.values[0]
        for term in terms:
            axes = separate(term)
            if len(axes) < 2 or term.having(GROUPS) or not can_pool((term,), request.varying):
                continue
            rows = len(equal_rows(X, term.leaves)[1])
            for leaves, _ in grids(axes, request):
                sizes = [len(equal_rows(X, axis)[1]) for axis in leaves]
                if sum(size > 1 for size in sizes) > 1 and math.prod(sizes) <= 2 * rows:
                    yield cls((term,), jitter, axes=tuple(leaves))
                    break

    def size(self, X: Array) -> int:
        return math.prod(len(equal_rows(X, axis)[1]) for axis in self.axes)

    def of_distinct_rows(self, request: PlanRequest) -> Root:
        X = request.points.values[0]
        require_memory(128.0 * self.size(X), "The grid that the rows of X span", TOO_LARGE)
        rows = [equal_rows(X, axis) for axis in self.axes]
        return GridRoot(axis_terms(self.terms[0], list(self.axes)), rows)


class GridRoot(Root):
    """f = (S₁ ⊗ S₂ ⊗ …) z, with a normal for every cell, so that holes and ties need no care."""

    def __init__(self, terms: list[tuple[KernelTerm]], axes: list[tuple[Array, Array]]) -> None:
        self.terms, self.firsts = terms, [first for _, first in axes]
        self.shape = tuple(map(len, self.firsts))
        self.cells = np.ravel_multi_index([codes for codes, _ in axes], self.shape)
        self.detail = "the axes of a grid of " + " × ".join(f"{size:,}" for size in self.shape)
        self.seconds = 2 * costs.kronecker(math.prod(self.shape), self.shape)[0]

    def _axes(self, points: Points) -> tuple[list[Matrix], list[Array], list[Array]]:
        matrices = list(map(Matrix, self.terms, map(points.take, self.firsts)))
        values, vectors = zip(*(eigen(x.values, may_mirror=True) for x in matrices), strict=True)
        return matrices, list(values), list(vectors)

    def colour(self, points: Points, jitter: Array, z: Array) -> Array:
        with one_blas_thread:
            _, values, Q = self._axes(points)
            rotated = along([each.T for each in Q], z.reshape(self.shape))
            return along(Q, np.sqrt(outer(values) + jitter) * rotated).ravel().take(self.cells)

    def pullback(
        self, points: Points, jitter: Array, z: Array, f: Array, by_f: Array, gradient: Gradient
    ) -> tuple[Array, Array]:
        with one_blas_thread:
            matrices, values, Q = self._axes(points)
            sd, by_cell = np.sqrt(outer(values) + jitter), sums_by(self.cells, by_f, len(z))
            u, v = (along([x.T for x in Q], each.reshape(self.shape)) for each in (by_cell, z))
            for axis, size in enumerate(self.shape):
                others = outer([np.ones(1) if i == axis else x for i, x in enumerate(values)])
                rows = (x.swapaxes(axis, 0).reshape(size, -1) for x in (others * u, v, sd))
                inner = DOUBLE.empty((size, size))
                _divided_products(*map(contiguous, rows), inner)
                matrices[axis].pull(Q[axis] @ inner @ Q[axis].T, gradient)
            return along(Q, sd * u).ravel(), (0.5 * u * v / sd).ravel().sum(keepdims=True)
