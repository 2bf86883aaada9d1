"""Shared terms on top of groups that are all seen at the same few inputs, or some of them.

Each group's block B is then a piece of one small matrix, and groups that are seen at the same
inputs share a block. With Z, P and T as in `shared`, the evidence needs only

    D = ZᵀB⁻¹Z = TᵀT,   I + T P Tᵀ = L Lᵀ,   E = L⁻¹T,   (P + D⁻¹)⁻¹ = EᵀE

so nothing of size n × m is formed. D is a sum of inverses, which loses more digits than `Shared`
does. That solver takes over where the loss would show, and makes the predictions.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from pmgp.algebra.covariance import Matrix
from pmgp.algebra.form import GROUPS, KernelTerm, leaves_of
from pmgp.algebra.points import Gradient, Points, distinct, keys_of
from pmgp.errors import Declined
from pmgp.jit import lapack
from pmgp.jit.arrays import DOUBLE, contiguous, log_sum, sums_by
from pmgp.jit.compiled import Compiled
from pmgp.jit.lapack import Blocks
from pmgp.solvers import costs
from pmgp.solvers.grouped.shared import Shared, SharedPlan
from pmgp.solvers.repeats import DistinctInputs
from pmgp.solvers.seam import Plan, PlanRequest, Score, Shortcut, Solver, like_noise

Array = np.ndarray

# The most that a variance may exceed its squared pivot, and the signal its noise.
_MOST_LOSS = 1e5
_MOST_SIGNAL = 1e6


@Compiled
def take_blocks(sizes: Array, codes: Array, table: Array, buffer: Array) -> None:
    """Fill each square block of `buffer` from `table`, at the next `size` of the `codes`."""
    at = start = 0
    for size in sizes:
        own = codes[start : start + size]
        for i in range(size):
            row, part = table[own[i]], buffer[at : at + size]
            for j in range(size):
                part[j] = row[np.uintp(own[j])]
            at += size
        start += size


@Compiled
def add_blocks(sizes: Array, codes: Array, buffer: Array, table: Array) -> None:
    """Add each block's upper triangle and half its diagonal to `table`, as `take_blocks` reads."""
    at = start = 0
    for size in sizes:
        for i in range(size):
            own, part = codes[start + i : start + size], buffer[at + i : at + size]
            row = table[own[0]]
            row[own[0]] += 0.5 * part[0]
            for j in range(1, own.size):
                row[np.uintp(own[j])] += part[j]
            at += size
        start += size


def _follows(codes: Array, other: Array) -> bool:
    """Whether rows with equal `codes` have equal `other`."""
    seen = np.empty(codes.max() + 1, other.dtype)
    seen[codes] = other
    return np.array_equal(seen[codes], other)


class PanelPlan(SharedPlan):
    def __init__(
        self,
        own: tuple[KernelTerm, ...],
        repeats: DistinctInputs,
        inner: Plan,
        request: PlanRequest,
    ) -> None:
        super().__init__(own, repeats, inner)
        group_of, codes, n = inner.block_of, repeats.codes, len(request.points)
        groups = distinct(keys_of(request.points, leaves_of(inner.terms, GROUPS)), n)[0]
        if group_of is None or not _follows(group_of, groups):
            raise Declined("The groups hold smaller ones.")
        self.within = tuple(
            replace(term, leaves=tuple(x for x in term.leaves if not x.splits_groups))
            for term in inner.terms
        )
        self.alike = DistinctInputs(leaves_of(self.within), request)
        moving = not request.varying.isdisjoint(leaf.slot for leaf in leaves_of(self.within))
        if moving or not _follows(codes, self.alike.codes):
            raise Declined("The groups' own kernel is not a function of the shared inputs.")

        rows, sizes = np.lexsort((codes, group_of)), np.bincount(group_of)
        starts, self.one_noise = np.cumsum(sizes) - sizes, len(request.noise) == 1
        visits = np.fromiter(map(np.ndarray.tobytes, np.split(codes[rows], starts[1:])), object)
        block, first = distinct([visits if self.one_noise else starts], len(sizes))
        self.blocks, self.latent = (
            Blocks(sizes[first], np.bincount(block)),
            Blocks(np.array([self.count])),
        )
        visit, group = np.arange(n) - starts[group_of[rows]], group_of[rows]
        self.order = rows[np.lexsort((group, visit, block[group]))]
        self.codes = codes[self.order]
        self.block_codes = codes[rows][first[block[group]] == group]
        groups_detail = f"{len(sizes):,} groups that share {len(first):,} block(s)"
        self.detail = self.detail.removesuffix(inner.detail) + groups_detail
        self.seconds = costs.panel(n, self.count, sizes[first], sizes)

    def fits(self, points: Points, noise: Array) -> bool:
        same_noise = self.one_noise == (len(noise) == 1)
        return same_noise and self.alike.still_hold(points) and super().fits(points, noise)

    def solver(self, points: Points, noise: Array) -> Solver:
        return (Shared if points.is_extended else Panel)(self, points, noise)

    def pieces(self, table: Array) -> Array:
        """Return each block's entries of a matrix on the shared inputs."""
        buffer = DOUBLE.empty(self.blocks.length)
        take_blocks(self.blocks.sizes, self.block_codes, contiguous(table), buffer)
        return buffer

    def total(self, buffer: Array) -> Array:
        """Return the sum of symmetric blocks, each added where `pieces` takes it."""
        half = DOUBLE.zeros((self.count, self.count))
        add_blocks(self.blocks.sizes, self.block_codes, buffer, half)
        return half + half.T


def _factors_safely(blocks: Blocks, buffer: Array) -> bool:
    variances = buffer[blocks.diagonal]
    factored = blocks.factor(buffer)
    return factored and bool(np.all(buffer[blocks.diagonal] ** 2 * _MOST_LOSS > variances))


class Panel(Shortcut):
    def __init__(self, plan: PanelPlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.plan, self.blocks, self.latent = plan, plan.blocks, plan.latent

    @cached_property
    def general(self) -> Shared:
        return Shared(self.plan, self.points, self.noise)

    @cached_property
    def factored(self) -> bool:
        """Factor everything, and say whether the factors can be trusted."""
        plan, blocks, m = self.plan, self.blocks, self.plan.count
        inputs = self.points.take(plan.repeats.first)
        self.P, self.Q = Matrix(plan.own, inputs), Matrix(plan.within, inputs)
        self.B = plan.pieces(self.Q.values)
        self.B[blocks.diagonal] += self.noise if plan.one_noise else self.noise[plan.order]
        if not _factors_safely(blocks, self.B):
            return False
        self.inverse = self.B.copy()
        blocks.invert(self.inverse)
        self.D = plan.total(self._for_all_copies(self.inverse))
        self.T = self.D.copy().reshape(-1)
        if not _factors_safely(self.latent, self.T):
            return False
        T = lapack.upper_triangle(self.T.reshape(m, m))
        half = self.latent.multiply(self.T, self.P.values, transposed=True)
        self.L = self.latent.multiply(self.T, half.T, transposed=True).reshape(-1)
        self.L[:: m + 1] += 1.0
        if not (self.L[:: m + 1].max() < _MOST_SIGNAL and _factors_safely(self.latent, self.L)):
            return False
        self.E = self.latent.solve(self.L, T)
        by_row = blocks.copies[blocks.block_of] @ np.log(self.B[blocks.diagonal])
        self.log_determinant = 2 * (by_row + log_sum(self.L[:: m + 1]))
        return True

    def _for_all_copies(self, buffer: Array) -> Array:
        copies = self.blocks.copies
        return buffer if copies.max() == 1 else buffer * np.repeat(copies, self.blocks.sizes**2)

    def _reduce(self, R: Array) -> tuple[Array, Array]:
        """Return R in the blocks' order, and T⁻ᵀZᵀB⁻¹R."""
        R = R.take(self.plan.order, axis=0)
        solved = self.blocks.multiply_symmetric(self.inverse, R)
        return R, self.latent.solve(self.T, sums_by(self.plan.codes, solved, self.plan.count))

    def whiten(self, R: Array) -> tuple[Array, float]:
        if not self.factored:
            return self.general.whiten(R)
        R, reduced = self._reduce(R)
        fitted = self.latent.solve(self.T, reduced, transposed=True)
        within = self.blocks.solve(self.B, R - fitted.take(self.plan.codes, axis=0))
        return np.vstack([within, self.latent.solve(self.L, reduced)]), self.log_determinant

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        if not self.factored:
            return self.general.score(R, replicates, gradient)
        plan, blocks, P, E = self.plan, self.blocks, self.P.values, self.E
        R, reduced = self._reduce(R)
        weights = E.T @ self.latent.solve(self.L, reduced)
        mean = P @ weights
        left = R - mean.take(plan.codes, axis=0)
        white, solved = blocks.solve(self.B, left), blocks.multiply_symmetric(self.inverse, left)
        self.P.pull(0.5 * (weights @ weights.T - replicates * (E.T @ E)), gradient)

        # A block of K⁻¹ is B⁻¹ − B⁻¹ Σ B⁻¹, with Σ the shared terms' posterior covariance.
        explained = E @ P
        twice = plan.pieces(explained.T @ explained - P)
        blocks.sandwich(self.inverse, twice)
        twice = self._for_all_copies(twice)
        blocks.add_outer(twice, -replicates, solved)
        self.Q.pull(0.5 * (plan.total(twice) - replicates * self.D), gradient)

        own = self.inverse[blocks.diagonal] * blocks.copies[blocks.block_of]
        by_values, by_noise = (
            DOUBLE.empty(R.shape),
            0.5 * (twice[blocks.diagonal] - replicates * own),
        )
        by_values[plan.order] = -solved
        if not plan.one_noise:
            by_noise[plan.order] = by_noise.copy()
        quadratic = np.einsum("ij,ij->j", white, white) + np.einsum("ij,ij->j", weights, mean)
        return Score(quadratic, self.log_determinant, by_values, like_noise(by_noise, self.noise))
