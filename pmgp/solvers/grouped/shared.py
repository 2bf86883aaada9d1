"""Terms that are seen at few distinct inputs, on top of an inner solver.

Z picks each row's input, and P is the terms' covariance there. P may be singular, so it is never
inverted. With ZᵀB⁻¹Z = TᵀT, the data reduce to observations T · latent + unit noise, whose
covariance I + T P Tᵀ is safe to work with.
"""

from __future__ import annotations

import numpy as np

from pmgp.algebra.covariance import Matrix, matrix, prior_spread
from pmgp.algebra.form import GROUPS, KernelTerm, leaves_of
from pmgp.algebra.points import Gradient, Points, Target
from pmgp.jit.arrays import as_doubles
from pmgp.solvers import costs
from pmgp.solvers.eigen import EIGEN_LOSS, MOST_EXTENDED_ROWS, check_noise_survives, eigen
from pmgp.solvers.low_rank.solver import LeastSquares, WoodburyPlan, WoodburySolver
from pmgp.solvers.repeats import DistinctInputs
from pmgp.solvers.seam import DOUBLE_LOSS, Plan, Solver, Spread, explained, extendable

Array = np.ndarray


class SharedPlan(WoodburyPlan):
    def __init__(self, own: tuple[KernelTerm, ...], repeats: DistinctInputs, inner: Plan) -> None:
        super().__init__(own, inner, len(repeats.codes), len(repeats.first), eigenvalues=True)
        self.repeats, self.own_can_extend = (
            repeats,
            extendable(own) and self.count <= MOST_EXTENDED_ROWS,
        )
        self.can_extend = inner.can_extend or self.own_can_extend
        # Any other kernel would be dense at new inputs.
        self.is_linear &= all(x.is_finite or x.splits_groups for x in leaves_of(own))
        self.seconds += costs.on_pairs(leaves_of(own), self.count**2)
        self.ample_jitter = max(inner.ample_jitter, len(repeats.codes) / EIGEN_LOSS)
        self.name = "grouped" if leaves_of(inner.terms, GROUPS) else "low_rank"
        names = " + ".join(dict.fromkeys(term.name for term in own))
        self.detail = f"{names} at {self.count:,} distinct input(s), on top of {inner.detail}"

    def fits(self, points: Points, noise: Array) -> bool:
        return self.repeats.still_hold(points) and super().fits(points, noise)

    def solver(self, points: Points, noise: Array) -> Solver:
        return Shared(self, points, noise)


class Shared(WoodburySolver):
    def __init__(self, plan: SharedPlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.codes, self.can_extend = plan.repeats.codes, plan.own_can_extend
        self.is_approximate = bool(plan.approximation)
        self.distinct = (points if self.can_extend else points.in_doubles()).take(
            plan.repeats.first
        )
        self.white, inner_determinant = self.inner.whiten(self.features())
        self.reduction = LeastSquares(self.white, ridge=0.0)
        T, self.P = self.reduction.T, Matrix(self.own, self.distinct)
        self.exact_signal, self.exact_Q = eigen(T @ self.P.values @ T.T)
        most = DOUBLE_LOSS if self.can_extend else EIGEN_LOSS
        check_noise_survives(self.exact_signal, most * points.slack)
        # Only what meets the kernel again needs the digits of double-doubles.
        self.signal, self.Q = as_doubles(self.exact_signal), as_doubles(self.exact_Q)
        self.total = (1 + self.signal)[:, None]
        self.V = self.reduction.solution(self.Q) * np.sqrt(self.signal / (1 + self.signal))
        self.log_determinant = inner_determinant + np.log1p(self.signal).sum()

    def features(self) -> Array:
        return self.load(np.eye(len(self.distinct)))

    def load(self, latent: Array) -> Array:
        return latent.take(self.codes, axis=0)

    def _rotated(self, white: Array) -> Array:
        return self.Q.T @ self.reduction.project(white)

    def fit(self, white: Array) -> tuple[Array, Array]:
        standard = self._rotated(white) / np.sqrt(self.total)
        return self.V @ (standard * np.sqrt(self.signal)[:, None]), standard * np.sqrt(
            self.signal[:, None] / self.total
        )

    def pull(
        self, white: Array, mean: Array, replicates: float, by: Array, gradient: Gradient
    ) -> None:
        back = self.reduction.T.T @ self.Q
        solved = self.distinct.number(back @ (self._rotated(white) / self.total))
        trace_term = self.distinct.number(back * np.sqrt(replicates / self.total.T))
        with gradient.in_precision_of(self.distinct) as own:
            self.P.pull(0.5 * (solved @ solved.T - trace_term @ trace_term.T), own)

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        own, k, white = target.among(self.own), R.shape[1], self.inner.whiten(R)[0]
        cross = matrix(own, target.points, self.distinct) @ self.reduction.T.T
        inner, variances = self.predict_inner(R, white, self.fit(white)[0], target, spread)
        means = inner[:, :k] + as_doubles(cross @ self.exact_Q) @ (
            self._rotated(white) / self.total
        )
        if spread == "none":
            return means, variances
        # The inner solver's terms at the new points covary with the reduced observations' noise.
        noise_weights = self.distinct.number(self.reduction.divide(inner[:, k:]))
        seen = (cross + noise_weights) @ self.exact_Q / np.sqrt(1 + self.exact_signal)
        prior = prior_spread(own, target.points.like(self.distinct), spread) + explained(
            noise_weights, spread
        )
        return means, self.unexplained(variances + prior, explained(seen, spread), self.can_extend)

    def sampling_variance(self, target: Target, true_noise: Array) -> Array:
        if self.is_approximate:
            # The weights of an approximate mean are not those that `solve` gives.
            raise ValueError(
                "With solver=pmgp.Vecchia and a ByGroup term, the mean has no variance over fresh "
                "noise. Use an exact solver."
            )
        return super().sampling_variance(target, true_noise)

    def innovations(self, R: Array) -> tuple[Array, Array]:
        values, vectors = map(as_doubles, eigen(self.P.values))
        return self._innovations(R, self.load(vectors * np.sqrt(values)))
