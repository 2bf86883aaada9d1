"""Features that are a fixed basis Φ times sds s, with one noise value v, at no cost for each row.

The data enter only through G = ΦᵀΦ, ΦᵀR and the squares of R, which are found once. With
A = I + s G s/v and z = A⁻¹ s ΦᵀR/v,

    RᵀK⁻¹R = RᵀR/v − zᵀA z,   log det K = n log v + log det A

Both subtract. Where that would cost digits, the quadratic form comes from the residuals R − Φ s z,
and the gradient from `LowRank`.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from pmgp.algebra.features import basis_of, sds_of
from pmgp.algebra.form import KernelTerm, leaves_of
from pmgp.algebra.points import Gradient, Points, Target
from pmgp.errors import Declined, InvalidKernelError
from pmgp.jit import lapack
from pmgp.jit.arrays import DOUBLE, all_finite, is_varying, log_sum, read_only
from pmgp.jit.recording import cannot_change, recording_by
from pmgp.solvers import costs
from pmgp.solvers.low_rank.solver import LowRank, LowRankPlan, sd_of
from pmgp.solvers.seam import Plan, PlanRequest, Score, Shortcut, Solver, Spread, explained

Array = np.ndarray

# The most that a variance may exceed its squared pivot, and the squares what is left of them.
_MOST_LOSS = 1e6


class _Sums(NamedTuple):
    """Sufficient statistics of R: with C its centred columns, their means, ΦᵀC and diag(CᵀC)."""

    centre: Array  # (k,)
    projected: Array  # (m, k)
    squares: Array  # (k,)


class ReducedPlan(LowRankPlan):
    def __init__(self, own: tuple[KernelTerm, ...], inner: Plan, request: PlanRequest) -> None:
        super().__init__(own, inner, request)
        self.slots = sorted({slot for leaf in leaves_of(own) for slot in leaf.basis_slots()})
        if inner.terms or len(request.noise) > 1 or not request.varying.isdisjoint(self.slots):
            raise Declined("The basis, or the noise's pattern, changes with the parameters.")
        self.detail = f"{self.count:,} fixed feature(s), with the rows reduced once"
        self.seconds = costs.reduced(self.count)
        self.memory = 8.0 * self.count * (2 * len(request.points) + 4 * self.count)
        points, kept = request.points, self.slots if request.data_may_change else []
        held = {slot: points.values[slot] for slot in kept}
        self._seen = points.index, {k: x if cannot_change(x) else x.copy() for k, x in held.items()}
        self._basis: Array | None = None
        self._gram: tuple[Array, Array] | None = None
        self._last: tuple[Array, _Sums] | None = None

    def fits(self, points: Points, noise: Array) -> bool:
        index, values = self._seen
        same_rows = index is points.index or np.array_equal(index, points.index)  # type: ignore[arg-type]
        pairs = ((points.values[slot], x) for slot, x in values.items())
        same_basis = all(now is x or np.array_equal(now, x) for now, x in pairs)
        return len(noise) == 1 and same_rows and same_basis

    def basis(self, points: Points) -> Array:
        if self._basis is None:
            # `fits` has checked whatever the basis reads, so a recording may take it as constant.
            with recording_by(None):
                parts = [
                    basis_of(term.leaves, points.peeked(), self.harmonics) for term in self.own
                ]
            self._basis = read_only(np.hstack(parts))
        return self._basis

    def gram(self, points: Points) -> tuple[Array, Array]:
        """Return ΦᵀΦ, and the sum of Φ's rows."""
        if self._gram is None:
            basis = self.basis(points)
            self._gram = basis.T @ basis, basis.sum(axis=0)
        return self._gram

    def sums(self, points: Points, R: Array) -> _Sums:
        last = None if is_varying(R) else self._last
        if last is not None and np.array_equal(last[0], R):
            return last[1]
        centre = R.sum(axis=0) / len(R)
        left = R - centre
        sums = _Sums(centre, self.basis(points).T @ left, np.einsum("ij,ij->j", left, left))
        if not is_varying(R):
            self._last = R.copy(), sums
        return sums

    def solver(self, points: Points, noise: Array) -> Solver:
        return (LowRank if points.is_extended else Reduced)(self, points, noise)


class _Fitted(NamedTuple):
    quadratic: Array
    least: Array  # below which the quadratic form has lost too many digits
    z: Array
    projected: Array  # ΦᵀR
    total: Array  # the sum of R's rows

    @property
    def is_accurate(self) -> bool:
        return bool(np.all(self.least <= self.quadratic))


class Reduced(Shortcut):
    def __init__(self, plan: ReducedPlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.plan, self.blocks, self.v = plan, lapack.one_block(plan.count), noise.item()
        self.G, self.totals = plan.gram(points)
        self.products = [sds_of(term.leaves, points, plan.harmonics) for term in plan.own]
        self.sds = [sd_of(term, points) for term in plan.own]
        self.s = np.concatenate(
            [x.series[0, 0] * sd for x, sd in zip(self.products, self.sds, strict=True)]
        )

    @cached_property
    def general(self) -> LowRank:
        return LowRank(self.plan, self.points, self.noise)

    @cached_property
    def factor(self) -> Array | None:
        """Return A's Cholesky factor, if it keeps enough digits."""
        A, diagonal = (
            (self.G * self.s * (self.s / self.v)[:, None]).reshape(-1),
            self.blocks.diagonal,
        )
        A = A if is_varying(A) else self.points.number.copy(A)
        A[diagonal] = self.variances = A[diagonal] + 1.0
        if not all_finite(self.variances):
            raise InvalidKernelError("The covariance holds NaN or infinity.")
        sound = self.blocks.factor(A) and np.all(A[diagonal] ** 2 * _MOST_LOSS > self.variances)
        return A if sound else None

    def _fit(self, R: Array, level: Array | float = 0.0) -> _Fitted | None:
        if self.factor is None:
            return None
        sums, n = self.plan.sums(self.points, R), len(R)
        centre = (sums.centre - level).reshape(-1)
        projected, squares = (
            sums.projected + self.totals[:, None] * centre,
            sums.squares + n * centre**2,
        )
        white = self.blocks.solve(self.factor, projected * (self.s / self.v)[:, None])
        quadratic = squares / self.v - np.einsum("ij,ij->j", white, white)
        z = self.blocks.solve(self.factor, white, transposed=True)
        return _Fitted(quadratic, squares / self.v / _MOST_LOSS - n, z, projected, n * centre)

    def _log_determinant(self) -> float:
        assert self.factor is not None
        return len(self.points) * np.log(self.v) + 2 * log_sum(self.factor[self.blocks.diagonal])

    def evidence(self, R: Array) -> tuple[Array, float]:
        if (fitted := self._fit(R)) is None or not fitted.is_accurate:
            return super().evidence(R)
        return fitted.quadratic, self._log_determinant()

    def _residuals(self, R: Array, fitted: _Fitted) -> Array:
        return R - self.plan.basis(self.points) @ (fitted.z * self.s[:, None])

    def whiten(self, R: Array) -> tuple[Array, float]:
        if (fitted := self._fit(R)) is None:
            return self.general.whiten(R)
        white = np.vstack([self._residuals(R, fitted) / np.sqrt(self.v), fitted.z])
        return white, self._log_determinant()

    def solve(self, R: Array) -> Array:
        if (fitted := self._fit(R)) is None:
            return self.general.solve(R)
        return self._residuals(R, fitted) / self.v

    def precision_diagonal(self) -> Array:
        if self.factor is None:
            return self.general.precision_diagonal()
        # K⁻¹ = I/v − U Uᵀ, for U = Φ s L⁻ᵀ/v. A product with L⁻ᵀ is quicker than a solve.
        triangle = self.blocks.solve(self.factor, np.eye(self.plan.count), transposed=True)
        U = DOUBLE.copy(self.plan.basis(self.points))
        lapack.times_triangle(U, 0, triangle * (self.s / self.v)[:, None])
        return 1 / self.v - explained(U, "diagonal")

    def precision_bound(self) -> Array:
        return np.ones(self.rows) / self.v

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        return self.score_less(R, np.zeros((1, 1)), replicates, gradient)

    def score_less(self, R: Array, level: Array, replicates: float, gradient: Gradient) -> Score:
        if (fitted := self._fit(R, level)) is None or not fitted.is_accurate:
            return self.general.score(R - level, replicates, gradient)
        s, v, z, log_determinant, inverse = (
            self.s,
            self.v,
            fitted.z,
            self._log_determinant(),
            self.factor,
        )
        assert inverse is not None
        del self.factor
        self.blocks.invert(inverse)
        weights, explained_share = z * s[:, None], 1.0 - inverse[self.blocks.diagonal]
        squares = np.einsum("ij,ij->i", z, z)
        # Each of these two forms of the gradient in s cancels where the other does not.
        trace_term = self.blocks.multiply_symmetric(inverse * self.G.reshape(-1), s[:, None])[:, 0]
        weak = (
            np.einsum("ij,ij->i", fitted.projected - self.G @ weights, z) - replicates * trace_term
        ) / v
        is_strong = self.variances > 2.0
        by_s = (
            is_strong * (squares - replicates * explained_share) / (s + ~is_strong)
            + ~is_strong * weak
        )
        self._pull(by_s, gradient)
        by_noise = (
            fitted.quadratic.sum() - squares.sum() - replicates * (len(R) - explained_share.sum())
        )
        by_values = (self.totals @ weights - fitted.total)[None] / v
        if gradient.in_values == "rows":
            by_values = (self.plan.basis(self.points) @ weights - (R - level)) / v
        return Score(fitted.quadratic, log_determinant, by_values, 0.5 * by_noise / self.noise)

    def _pull(self, by_s: Array, gradient: Gradient) -> None:
        start = 0
        for term, product, sd in zip(self.plan.own, self.products, self.sds, strict=True):
            share = by_s[start : (start := start + product.series.shape[2])]
            gradient.add(term.scale, (share * product.series[0, 0]).sum() / (2 * sd))
            product.pull(term.leaves, (share * sd)[None], gradient)

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        if (fitted := self._fit(R)) is None or self.factor is None:
            return self.general.predict(R, target, spread)
        m, start, cuts = len(target.points), 0, self.plan.harmonics
        mean = DOUBLE.zeros((m, R.shape[1]))
        features = DOUBLE.zeros((self.plan.count, 0 if spread == "none" else m))
        for term, product in zip(self.plan.own, self.products, strict=True):
            own = slice(start, start := start + product.series.shape[2])
            if term.index in target.terms:
                basis, s = (
                    basis_of(term.leaves, target.points, cuts, self.points),
                    self.s[own, None],
                )
                mean += basis @ (fitted.z[own] * s)
                if spread != "none":
                    features[own] = basis.T * s
        if spread == "none":
            return mean, np.zeros(())
        white = self.blocks.solve(self.factor, features).T
        return mean, explained(white, spread) + self.plan.beyond_the_data(
            self.points, target, spread
        )
