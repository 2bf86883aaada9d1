"""The solver for one product of kernels on a grid.

Each axis's matrix is diagonalised, so K⁻¹ = (⊗Q) diag(1/(1 + λ)) (⊗Q)ᵀ, with the noise folded
into one axis's Q. The gradient is taken in the matrices, never through their eigenvectors, so it
holds when eigenvalues repeat.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property, partial, reduce

import numpy as np

from pmgp.algebra.covariance import Matrix, matrix, prior_spread
from pmgp.algebra.form import KernelTerm
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Gradient, Points, Target
from pmgp.errors import Declined
from pmgp.jit.arrays import as_doubles, log_sum
from pmgp.solvers import costs
from pmgp.solvers.eigen import EIGEN_LOSS, MOST_EXTENDED_ROWS, check_noise_survives, eigen
from pmgp.solvers.holes.complete import FullLattice, FullLatticePlan, with_holes_last
from pmgp.solvers.holes.fallback import FallbackPlan
from pmgp.solvers.holes.solver import HolesPlan
from pmgp.solvers.kronecker.axes import Axes, grids
from pmgp.solvers.repeats import DistinctInputs
from pmgp.solvers.seam import (
    Plan,
    PlanRequest,
    Score,
    Spread,
    explained,
    extendable,
    quickest,
)

Array = np.ndarray


def separate(term: KernelTerm) -> list[tuple[Leaf, ...]]:
    """Return the term's leaves in sets that share no column. An ExpQuad splits by column."""
    axes: list[tuple[Leaf, ...]] = []
    for whole in term.leaves:
        for leaf in whole.by_axis():
            touching = [a for a in axes if any(set(leaf.columns) & set(b.columns) for b in a)]
            axes = [axis for axis in axes if axis not in touching] + [(*sum(touching, ()), leaf)]
    return axes


def axis_terms(term: KernelTerm, axes: list[tuple[Leaf, ...]]) -> list[tuple[KernelTerm]]:
    """Return a term for each axis. The first keeps the scale."""
    return [
        (replace(term, leaves=leaves, scale=-1 if a else term.scale),)
        for a, leaves in enumerate(axes)
    ]


def on_axis(points: Points, terms: tuple[KernelTerm]) -> Points:
    """Return `points` for one axis: only the axis that holds the column is differentiated."""
    moves = any(points.column in leaf.columns for leaf in terms[0].leaves)
    return points if moves or points.orders is None else replace(points, orders=None)


def along(matrices: list[Array], grid: Array) -> Array:
    """Return (M₁ ⊗ M₂ ⊗ …) · grid: multiply each leading axis of `grid` by its matrix."""
    for axis, each in enumerate(matrices):
        shape = (*grid.shape[:axis], len(each), *grid.shape[axis + 1 :])
        stacked = grid.reshape(math.prod(shape[:axis]), grid.shape[axis], -1)
        # A stack of single columns is one product, from the other side.
        grid = (stacked[..., 0] @ each.T if stacked.shape[2] == 1 else each @ stacked).reshape(
            shape
        )
    return grid


def kronecker_plan(terms: tuple[KernelTerm, ...], request: PlanRequest) -> Plan:
    """Return the cheapest plan among the grids that the rows lie on."""
    if len(terms) != 1:
        raise Declined("It takes one product of kernels, and this is a sum.")
    if len(axes := separate(terms[0])) < 2:
        raise Declined(f"{terms[0].name} is not a product of kernels on separate columns.")

    def on(own: Axes, values: list[DistinctInputs]) -> Plan:
        plan = KroneckerPlan(terms, own, values, request)
        return FallbackPlan(HolesPlan(plan), len(request.points)) if plan.holes else plan

    # The grid with the fewest axes comes first, as its reason for declining says the most.
    return quickest(partial(on, *grid) for grid in reversed([*grids(axes, request)]))


class KroneckerPlan(FullLatticePlan):
    name = "kronecker"

    def __init__(
        self,
        terms: tuple[KernelTerm, ...],
        leaves: Axes,
        axes: list[DistinctInputs],
        request: PlanRequest,
    ) -> None:
        self.terms, self.axes, n = terms, axes, len(request.points)
        self.shape = tuple(len(axis.first) for axis in axes)
        self.detail = "a grid of " + " × ".join(f"{size:,}" for size in self.shape)
        if sum(size > 1 for size in self.shape) < 2:
            raise Declined("The rows differ along one axis at most.")
        if (cells := math.prod(self.shape)) > 2 * n:
            raise Declined(
                f"The observed rows fill under half of {self.detail}. If they are meant to be on "
                "a smaller one, round X so that equal coordinates are exactly equal."
            )
        observed = np.ravel_multi_index([axis.codes for axis in axes], self.shape)
        if len(np.unique(observed)) != n:
            raise Declined("Some rows are at the same point of the grid.")
        self.cell, self.holes = with_holes_last(observed, cells), cells - n
        self.row_of_cell = np.argsort(self.cell)
        self.axis_terms = axis_terms(terms[0], leaves)
        if not request.noise.min() > 0 or self.noise_axis(request.noise) is None:
            raise Declined("The noise must be positive, and vary along one axis at most.")
        self.can_extend, self.ample_jitter = (
            extendable(terms) and max(self.shape) <= MOST_EXTENDED_ROWS,
            cells / EIGEN_LOSS,
        )
        self.seconds, self.column_seconds = costs.kronecker(cells, self.shape)
        self.probe_seconds = costs.kronecker_probes(cells, self.shape, self.holes)
        self.memory = 8.0 * (8 * cells + 6 * sum(size**2 for size in self.shape))

    def noise_axis(self, noise: Array) -> int | None:
        for place, axis in enumerate(self.axes):
            if len(noise) == 1 or np.all(noise[axis.first][axis.codes] == noise):
                return place
        return None

    def fits(self, points: Points, noise: Array) -> bool:
        return self.noise_axis(noise) is not None and all(
            axis.still_hold(points) for axis in self.axes
        )

    def block_size(self, n: int) -> int:
        return super().block_size(n // self.shape[0] + sum(self.shape))

    def solver(self, points: Points, noise: Array) -> Kronecker:
        return Kronecker(self, points if self.can_extend else points.in_doubles(), noise)


class Kronecker(FullLattice):
    def __init__(self, plan: KroneckerPlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.plan, noisy = plan, plan.noise_axis(noise)
        self.distinct = [points.take(axis.first) for axis in plan.axes]
        self.matrices = list(map(Matrix, plan.axis_terms, self.distinct))
        self.values, self.exact_Q, log_noise = [], [], 0.0
        for place, (axis, kernel) in enumerate(zip(plan.axes, self.matrices, strict=True)):
            variances = noise[axis.first % len(noise)] if place == noisy else np.ones(1)
            scale = 1 / np.sqrt(variances[:, None])
            values, vectors = eigen(scale * kernel.values * scale.T, may_mirror=True)
            log_noise = log_noise + np.log(variances).mean()
            self.values.append(values)
            self.exact_Q.append(scale * vectors)
        check_noise_survives(signal := outer(self.values), EIGEN_LOSS * self.points.slack)
        # Only what meets the kernel again needs the digits of double-doubles.
        self.exact_precision, signal = 1 / (1 + signal), as_doubles(signal)
        self.Q, self.precision = (
            list(map(as_doubles, self.exact_Q)),
            as_doubles(self.exact_precision),
        )
        self.log_determinant = log_sum(1 + signal) + log_noise * signal.size

    @cached_property
    def _root(self) -> Array:
        return np.sqrt(self.precision)

    def _rotate(self, R: Array) -> Array:
        grid = R.take(self.plan.row_of_cell, axis=0)
        return along([Q.T for Q in self.Q], grid.reshape(*self.plan.shape, R.shape[1]))

    def _rows(self, grid: Array) -> Array:
        return grid.reshape(len(self.plan.cell), -1).take(self.plan.cell, axis=0)

    def whiten(self, R: Array) -> tuple[Array, float]:
        white = self._rotate(R) * self._root[..., None]
        return white.reshape(R.shape), self.log_determinant

    def solve(self, R: Array) -> Array:
        return self._rows(along(self.Q, self._rotate(R) * self.precision[..., None]))

    def precision_diagonal(self) -> Array:
        return self._rows(along([Q**2 for Q in self.Q], self.precision))[:, 0]

    def probe(self, rows: Array) -> tuple[Array, Array]:
        places, root = np.unravel_index(self.plan.cell[rows], self.plan.shape), self._root.ravel()
        white = np.ones((len(rows), 1))
        for Q, place in zip(self.Q, places, strict=True):
            white = np.einsum("ki,kj->kij", white, Q[place]).reshape(len(rows), -1)
        white *= root
        block = explained(white, "full")
        white *= root
        return block, white

    def score(
        self, R: Array, replicates: float, gradient: Gradient, probed: Array | None = None
    ) -> Score:
        rotated = self._rotate(R)
        own = rotated * self.precision[..., None]
        parts = [np.moveaxis(own, -1, 0)]
        if probed is not None:
            parts.append(probed.reshape(-1, *self.plan.shape))
        for axis in range(len(self.Q)):
            with gradient.in_precision_of(self.points) as total:
                self.matrices[axis].pull(self._by_matrix(axis, parts, replicates), total)
        by_row = len(self.noise) > 1
        solved = self._rows(along(self.Q, own)) if by_row or gradient.in_values != "none" else 0 * R
        if by_row:
            others = (self._rows(along(self.Q, np.moveaxis(each, 0, -1))) for each in parts[1:])
            squares = sum(explained(each, "diagonal") for each in (solved, *others))
            by_noise = 0.5 * (squares - replicates * self.precision_diagonal())
        else:
            # With one noise level the rotation is orthogonal but for that factor.
            squares = sum(np.vdot(each, each) for each in parts)
            by_noise = 0.5 * (squares - replicates * self.precision.sum()) / self.noise
        quadratic = np.einsum("ij,ij->j", rotated.reshape(R.shape), own.reshape(R.shape))
        return Score(quadratic, self.log_determinant, -solved, by_noise)

    def _by_matrix(self, axis: int, parts: list[Array], replicates: float) -> Array:
        """Return the gradient in one axis's matrix, given stacks of rotated columns of K⁻¹R."""
        Q = self.Q[axis]
        others = outer(
            [np.ones(1) if i == axis else as_doubles(v) for i, v in enumerate(self.values)]
        )
        trace = (others * self.precision).swapaxes(axis, 0).reshape(len(Q), -1).sum(axis=1)
        inner, root = (
            np.eye(len(Q)) * (-replicates * trace),
            np.sqrt(others)[None].swapaxes(axis + 1, 0),
        )
        for each in parts:
            spread = (each.swapaxes(axis + 1, 0) * root).reshape(len(Q), -1)
            inner = inner + spread @ spread.T
        # Rounding `inner` keeps each direction's own digits, and rounding its rotation would not.
        exact = self.points.number(Q)
        return 0.5 * (exact @ self.points.number(inner) @ exact.T)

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
        means = np.column_stack([contract(rounded, grid) for grid in np.moveaxis(weights, -1, 0)])
        removed = 0.0 * prior
        if spread == "diagonal":
            removed = contract([cross * cross for cross in crosses], self.exact_precision)
        for index in np.ndindex(self.plan.shape[:-1]) if spread == "full" else ():
            before = math.prod(cross[:, [i]] for cross, i in zip(crosses, index, strict=False))
            removed += explained(
                before * crosses[-1] * np.sqrt(self.exact_precision[index]), spread
            )
        return means, self.unexplained(prior, removed, self.plan.can_extend)


def outer(vectors: list[Array]) -> Array:
    """Return the outer product of the vectors, with one axis for each."""
    return reduce(lambda grid, vector: grid[..., None] * vector, vectors)


def contract(factors: list[Array], grid: Array) -> Array:
    """Return Σ grid[i, j, …] · factors[0][:, i] · factors[1][:, j] · …."""
    total = factors[0] @ grid.reshape(len(grid), -1)
    for factor in factors[1:]:
        total = (factor[:, None, :] @ total.reshape(*factor.shape, -1))[:, 0]
    return total[:, 0]
