"""The solver for one product of kernels on a full grid.

Each axis's matrix is diagonalised, so K⁻¹ = (⊗Q) diag(1/(1 + λ)) (⊗Q)ᵀ, with the noise folded
into one axis's Q. The gradient is taken in the matrices, never through their eigenvectors, so it
holds when eigenvalues repeat.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import reduce

import numpy as np

from pmgp.algebra.covariance import Matrix, matrix, prior_spread
from pmgp.algebra.form import Term
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Gradient, Points, Target, distinct
from pmgp.errors import Declined
from pmgp.jit.arrays import as_doubles
from pmgp.jit.recording import stop_recording
from pmgp.solvers import costs
from pmgp.solvers.eigen import EIGEN_LOSS, MOST_EXTENDED_ROWS, check_noise_survives, eigen
from pmgp.solvers.repeats import Repeats
from pmgp.solvers.seam import (
    Plan,
    PlanRequest,
    Score,
    Solver,
    Spread,
    explained,
    extendable,
    unexplained,
)

Array = np.ndarray


def separate(term: Term) -> list[tuple[Leaf, ...]]:
    """Return the term's leaves in sets that share no column. An ExpQuad splits by column."""
    axes: list[tuple[Leaf, ...]] = []
    for whole in term.leaves:
        for leaf in whole.by_axis():
            touching = [a for a in axes if any(set(leaf.columns) & set(b.columns) for b in a)]
            axes = [axis for axis in axes if axis not in touching] + [(*sum(touching, ()), leaf)]
    return axes


def axis_terms(term: Term, axes: list[tuple[Leaf, ...]]) -> list[tuple[Term]]:
    """Return a term for each axis. The first keeps the scale."""
    return [
        (replace(term, leaves=leaves, scale=-1 if a else term.scale),)
        for a, leaves in enumerate(axes)
    ]


def on_axis(points: Points, terms: tuple[Term]) -> Points:
    """Return `points` for one axis: only the axis that holds the column is differentiated."""
    moves = any(points.column in leaf.columns for leaf in terms[0].leaves)
    return points if moves or points.orders is None else replace(points, orders=None)


def along(matrices: list[Array], grid: Array) -> Array:
    """Multiply each leading axis of `grid` by its matrix."""
    for axis, each in enumerate(matrices):
        shape = (*grid.shape[:axis], len(each), *grid.shape[axis + 1 :])
        stacked = grid.reshape(math.prod(shape[:axis]), grid.shape[axis], -1)
        # A stack of single columns is one product, from the other side.
        grid = (stacked[..., 0] @ each.T if stacked.shape[2] == 1 else each @ stacked).reshape(
            shape
        )
    return grid


class KroneckerPlan(Plan):
    name = "kronecker"

    def __init__(self, terms: tuple[Term, ...], request: PlanRequest) -> None:
        if len(terms) != 1:
            raise Declined("It takes one product of kernels, and this is a sum.")
        self.terms, n, axes = terms, len(request.points), separate(terms[0])
        if len(axes) < 2:
            raise Declined(f"{terms[0].name} is not a product of kernels on separate columns.")
        axes, self.axes = self._merge_scattered(axes, request)
        self.shape = tuple(len(axis.first) for axis in self.axes)
        if sum(size > 1 for size in self.shape) < 2 or math.prod(self.shape) != n:
            raise Declined("The observed rows are not a full grid, with each point once.")
        self.cell = np.ravel_multi_index([axis.codes for axis in self.axes], self.shape)
        if len(np.unique(self.cell)) != n:
            raise Declined("The observed rows are not a full grid, with each point once.")
        self.row_of_cell = np.argsort(self.cell)
        self.axis_terms = axis_terms(terms[0], axes)
        if not request.noise.min() > 0 or self.noise_axis(request.noise) is None:
            raise Declined("The noise must be positive, and vary along one axis at most.")
        self.can_extend, self.ample_jitter = (
            extendable(terms) and max(self.shape) <= MOST_EXTENDED_ROWS,
            n / EIGEN_LOSS,
        )
        self.detail = "a grid of " + " × ".join(f"{size:,}" for size in self.shape)
        self.seconds, self.column_seconds = costs.kronecker(n, self.shape)
        self.memory = 8.0 * (8 * n + 6 * sum(size**2 for size in self.shape))

    @staticmethod
    def _merge_scattered(
        axes: list[tuple[Leaf, ...]], request: PlanRequest
    ) -> tuple[list[tuple[Leaf, ...]], list[Repeats]]:
        """Join axes that form no grid with each other, such as the coordinates of stations."""
        found = [Repeats(axis, request) for axis in axes]
        for (i, a), (j, b) in itertools.combinations(enumerate(found), 2):
            both = distinct([a.codes, b.codes], len(a.codes))[1]
            if len(both) < len(a.first) * len(b.first):
                rest = [axis for place, axis in enumerate(axes) if place not in (i, j)]
                return KroneckerPlan._merge_scattered([axes[i] + axes[j], *rest], request)
        return axes, found

    def noise_axis(self, noise: Array) -> int | None:
        for place, axis in enumerate(self.axes):
            if len(noise) == 1 or np.array_equal(noise[axis.first][axis.codes], noise):
                return place
        return None

    def fits(self, points: Points, noise: Array) -> bool:
        return self.noise_axis(noise) is not None and all(axis.hold(points) for axis in self.axes)

    def block_size(self, n: int) -> int:
        return super().block_size(n // self.shape[0] + sum(self.shape))

    def solver(self, points: Points, noise: Array) -> Kronecker:
        stop_recording("Its time goes in a few large LAPACK calls, so it stays in NumPy.")
        return Kronecker(self, points if self.can_extend else points.in_doubles(), noise)


class Kronecker(Solver):
    def __init__(self, plan: KroneckerPlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.plan, noisy = plan, plan.noise_axis(noise)
        self.distinct = [points.take(axis.first) for axis in plan.axes]
        self.matrices = list(map(Matrix, plan.axis_terms, self.distinct))
        self.values, self.exact_Q = [], []
        for place, (axis, kernel) in enumerate(zip(plan.axes, self.matrices, strict=True)):
            variances = noise[axis.first % len(noise)] if place == noisy else np.ones(1)
            scale = 1 / np.sqrt(variances[:, None])
            values, vectors = eigen(scale * kernel.values * scale.T, may_mirror=True)
            self.values.append(values)
            self.exact_Q.append(scale * vectors)
        check_noise_survives(signal := _outer(self.values))
        # Only what meets the kernel again needs the digits of double-doubles.
        self.exact_precision, signal = 1 / (1 + signal), as_doubles(signal)
        self.Q, self.precision = (
            list(map(as_doubles, self.exact_Q)),
            as_doubles(self.exact_precision),
        )
        self.log_determinant = float(np.log1p(signal).sum() + np.log(noise).mean() * len(points))

    def _rotate(self, R: Array) -> Array:
        grid = R.take(self.plan.row_of_cell, axis=0)
        return along([Q.T for Q in self.Q], grid.reshape(*self.plan.shape, R.shape[1]))

    def _rows(self, grid: Array) -> Array:
        return grid.reshape(len(self.points), -1).take(self.plan.cell, axis=0)

    def whiten(self, R: Array) -> tuple[Array, float]:
        white = self._rotate(R) * np.sqrt(self.precision)[..., None]
        return white.reshape(R.shape), self.log_determinant

    def solve(self, R: Array) -> Array:
        return self._rows(along(self.Q, self._rotate(R) * self.precision[..., None]))

    def precision_diagonal(self) -> Array:
        return self._rows(along([Q**2 for Q in self.Q], self.precision))[:, 0]

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        rotated = self._rotate(R)
        weights = rotated * self.precision[..., None]
        for axis, Q in enumerate(self.Q):
            others = _outer(
                [np.ones(1) if i == axis else as_doubles(v) for i, v in enumerate(self.values)]
            )
            spread = (weights * np.sqrt(others)[..., None]).swapaxes(axis, 0).reshape(len(Q), -1)
            trace = (others * self.precision).swapaxes(axis, 0).reshape(len(Q), -1).sum(axis=1)
            # Written as two symmetric products, each of which takes half the work of a full one.
            fitted, charged = map(self.points.number, (Q @ spread, Q * np.sqrt(replicates * trace)))
            with gradient.in_precision_of(self.points) as own:
                self.matrices[axis].pull(0.5 * (fitted @ fitted.T - charged @ charged.T), own)
        by_row = len(self.noise) > 1
        solved = (
            self._rows(along(self.Q, weights)) if by_row or gradient.in_values != "none" else 0 * R
        )
        if by_row:
            by_noise = 0.5 * (
                explained(solved, "diagonal") - replicates * self.precision_diagonal()
            )
        else:
            # With one noise level the rotation is orthogonal but for that factor.
            total = np.vdot(weights, weights) - replicates * self.precision.sum()
            by_noise = 0.5 * total / self.noise
        quadratic = np.einsum("ij,ij->j", rotated.reshape(R.shape), weights.reshape(R.shape))
        return Score(quadratic, self.log_determinant, -solved, by_noise)

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        m, terms = len(target.points), target.among(self.terms)
        prior = prior_spread(terms, target.points.like(self.points), spread)
        moved = any(target.points.column in leaf.columns for leaf in self.terms[0].leaves)
        if not terms or (target.points.order and not moved):
            return np.zeros((m, R.shape[1])), as_doubles(prior)
        axes = zip(self.plan.axis_terms, self.distinct, self.exact_Q, strict=True)
        crosses = [matrix(own, on_axis(target.points, own), rows) @ Q for own, rows, Q in axes]
        weights = self._rotate(R) * self.precision[..., None]
        rounded = list(map(as_doubles, crosses))
        means = np.column_stack([_contract(rounded, grid) for grid in np.moveaxis(weights, -1, 0)])
        removed = 0.0 * prior
        if spread == "diagonal":
            removed = _contract([cross * cross for cross in crosses], self.exact_precision)
        for index in np.ndindex(self.plan.shape[:-1]) if spread == "full" else ():
            outer = math.prod(cross[:, [i]] for cross, i in zip(crosses, index, strict=False))
            removed += explained(outer * crosses[-1] * np.sqrt(self.exact_precision[index]), spread)
        return means, unexplained(prior, removed, self.plan.can_extend)


def _outer(vectors: list[Array]) -> Array:
    return reduce(lambda grid, vector: grid[..., None] * vector, vectors)


def _contract(factors: list[Array], grid: Array) -> Array:
    """Return Σ grid[i, j, …] · factors[0][:, i] · factors[1][:, j] · …."""
    total = factors[0] @ grid.reshape(len(grid), -1)
    for factor in factors[1:]:
        total = (factor[:, None, :] @ total.reshape(*factor.shape, -1))[:, 0]
    return total[:, 0]
