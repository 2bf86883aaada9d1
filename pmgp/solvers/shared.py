"""Terms that are seen at few distinct inputs, on top of an inner solver.

Z picks each row's input, and P is the terms' covariance there. P may be singular, so it is never
inverted. With ZᵀB⁻¹Z = TᵀT, the data reduce to observations T · latent + unit noise, whose
covariance I + T P Tᵀ is safe to work with.
"""

from __future__ import annotations

import numpy as np

from pmgp.errors import NotPositiveDefiniteError
from pmgp.solvers.covariance import Matrix, matrix, prior_spread
from pmgp.solvers.eigen import eigen
from pmgp.solvers.low_rank import LatentPlan, LatentSolver, LeastSquares
from pmgp.solvers.points import Gradient, Points, Target, distinct, keys_of
from pmgp.solvers.seam import PIVOT_FLOOR, Declined, Job, Plan, Solver, Spread, explained
from pmgp.structure import Kind, Leaf, Term
from pmgp.structure.form import leaves_of

Array = np.ndarray


def _cycles(leaf: Leaf, varying: frozenset[int]) -> bool:
    """Whether the leaf sees only the phase of its inputs."""
    return leaf.kind is Kind.PERIODIC and not leaf.slot and leaf.parameters[1] not in varying


class Repeats:
    """The distinct inputs of some leaves: `codes` for each row, and the `first` row of each."""

    def __init__(self, leaves: tuple[Leaf, ...], job: Job) -> None:
        if 0 in job.varying:
            raise Declined("X is random, so equal inputs need not stay equal.")
        for leaf in leaves:
            if leaf.kind is Kind.OPAQUE:
                raise Declined(f"{leaf.name} is evaluated only as a whole n × n matrix.")
        self.cyclic = [leaf for leaf in leaves if _cycles(leaf, job.varying)]
        self.others = [leaf for leaf in leaves if leaf not in self.cyclic]
        self.codes, self.first = distinct(self._keys(job.points), len(job.points))

    def _keys(self, points: Points) -> list[Array]:
        keys = keys_of(points, self.others)
        for leaf in self.cyclic:
            keys.extend(np.mod(points.inputs(leaf), points.values[leaf.parameters[1]].ravel()).T)
        return keys

    def hold(self, points: Points) -> bool:
        """Whether the same rows are still equal. Only mapped inputs and periods can change."""
        if not self.cyclic and not any(leaf.slot for leaf in self.others):
            return True
        partners = self.first[self.codes]
        return all(np.array_equal(key[partners], key) for key in self._keys(points))


def check_noise_survives(signal_to_noise: Array) -> None:
    if signal_to_noise.max() * PIVOT_FLOOR > 100:
        raise NotPositiveDefiniteError("The noise is below the kernel's rounding error.")


class SharedPlan(LatentPlan):
    def __init__(self, own: tuple[Term, ...], repeats: Repeats, inner: Plan) -> None:
        super().__init__(own, inner, len(repeats.codes), len(repeats.first))
        self.repeats = repeats
        self.name = "grouped" if leaves_of(inner.terms, Kind.GROUP) else "low_rank"
        names = " + ".join(dict.fromkeys(term.name for term in own))
        self.detail = f"{names} at {self.count:,} distinct input(s), on top of {inner.detail}"

    def fits(self, points: Points, noise: Array) -> bool:
        return self.repeats.hold(points) and super().fits(points, noise)

    def solver(self, points: Points, noise: Array) -> Solver:
        return Shared(self, points, noise)


class Shared(LatentSolver):
    def __init__(self, plan: SharedPlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.codes, self.distinct = plan.repeats.codes, points.take(plan.repeats.first)
        self.identity = np.eye(plan.count)
        self.white, inner_determinant = self.inner.whiten(self.load(self.identity))
        self.reduction = LeastSquares(self.white, ridge=0.0)
        T, self.P = self.reduction.T, Matrix(self.own, self.distinct)
        self.signal, self.Q = eigen(T @ self.P.values @ T.T)
        check_noise_survives(self.signal)
        self.total = (1 + self.signal)[:, None]
        self.V = self.reduction.solution(self.Q) * np.sqrt(self.signal / (1 + self.signal))
        self.log_determinant = inner_determinant + float(np.log1p(self.signal).sum())

    def load(self, latent: Array) -> Array:
        return latent.take(self.codes, axis=0)

    def _rotated(self, white: Array) -> Array:
        return self.Q.T @ self.reduction.project(white)

    def fit(self, white: Array) -> tuple[Array, Array]:
        standard = self._rotated(white) / np.sqrt(self.total)
        return self.V @ (standard * np.sqrt(self.signal)[:, None]), standard * np.sqrt(
            self.signal[:, None] / self.total
        )

    def pull(self, white: Array, mean: Array, copies: float, by: Array, gradient: Gradient) -> None:
        back = self.reduction.T.T @ self.Q
        solved = back @ (self._rotated(white) / self.total)
        adjoint = 0.5 * (solved @ solved.T - copies * back @ (back.T / self.total))
        self.P.pull(adjoint, gradient)

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        own, k, white = target.among(self.own), R.shape[1], self.inner.whiten(R)[0]
        cross = matrix(own, target.points, self.distinct) @ self.reduction.T.T
        columns = R - self.load(self.fit(white)[0])
        if spread != "none":
            columns = np.hstack([columns, self.load(self.identity)])
        inner, variances = self.inner.predict(columns, target, spread)
        means = inner[:, :k] + cross @ (self.Q @ (self._rotated(white) / self.total))
        if spread == "none":
            return means, variances
        # The inner solver's part of the target leans on the reduced observations' noise.
        lean = self.reduction.divide(inner[:, k:])
        seen = (cross + lean) @ self.Q / np.sqrt(self.total.T)
        prior = prior_spread(own, target.points, spread) + explained(lean, spread)
        return means, variances + prior - explained(seen, spread)

    def innovations(self, R: Array) -> tuple[Array, Array]:
        values, vectors = eigen(self.P.values)
        return self._innovations(R, self.load(vectors * np.sqrt(values)))
