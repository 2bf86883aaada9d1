"""K = B + Z P Zᵀ: a few latent values, with prior covariance P, on top of an inner solver's B.

The log evidence is the maximum of a variational bound over the latent values' mean and
covariance V Vᵀ. At the maximum their own movement does not matter, so the gradient in B is the
inner solver's gradient on the fixed columns [R − Z · mean, Z V]. Any solver can be the inner one.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from functools import cached_property

import numpy as np

from pmgp.algebra.covariance import prior_spread
from pmgp.algebra.features import MOST_HARMONICS, Loadings, width
from pmgp.algebra.form import SERIES, KernelTerm, leaves_of
from pmgp.algebra.integrals import Integrals
from pmgp.algebra.points import Gradient, Points, Target
from pmgp.errors import Declined, InvalidKernelError
from pmgp.jit import lapack
from pmgp.jit.arrays import DOUBLE, all_finite, contiguous, log_sum
from pmgp.solvers import costs
from pmgp.solvers.seam import BLOCK_ENTRIES, Plan, PlanRequest, Score, Solver, Spread, explained

Array = np.ndarray

# Forming WᵀW squares the condition number. Below this relative squared pivot, QR takes over.
_SAFE_PIVOT = 1e-6
_ROWS_AT_ONCE = 64
_ROUNDING = 1e-12
# Waves that turn more often in an interval are integrated in closed form, against every row.
_MOST_TURNS = 50


def _triangle(factor: Array, values: Array, transposed: bool = False) -> Array:
    """Return T⁻¹ values, or T⁻ᵀ values, for an upper triangle."""
    return lapack.one_block(len(factor)).solve(contiguous(factor), values, not transposed)


class LeastSquares:
    """Minimises |W x − b|² + ridge · |x|², through an upper triangle with TᵀT = WᵀW + ridge · I."""

    def __init__(self, W: Array, ridge: float) -> None:
        self.W, identity = W, np.eye(W.shape[1])
        gram = W.T @ W + ridge * identity
        if not all_finite(gram):
            raise InvalidKernelError("The covariance holds NaN or infinity.")
        factor = DOUBLE.copy(gram)
        self.needs_qr = not lapack.one_block(len(gram)).factor(factor) or bool(
            np.any(np.diagonal(factor) ** 2 < _SAFE_PIVOT * np.diagonal(gram))
        )
        if self.needs_qr:
            self.Q, self.T = lapack.qr(np.vstack([W, math.sqrt(ridge) * identity]))
        else:
            self.T = lapack.upper_triangle(factor)
        self.log_determinant = log_sum(np.diagonal(self.T) ** 2)

    def project(self, b: Array) -> Array:
        """Return T x = T⁻ᵀWᵀb, for the minimiser x."""
        if self.needs_qr:
            return self.Q[: len(b)].T @ b
        return _triangle(self.T, self.W.T @ b, transposed=True)

    def solution(self, projected: Array) -> Array:
        """Return x, given T x."""
        return _triangle(self.T, projected)

    def divide(self, rows: Array) -> Array:
        """Return rows T⁻¹."""
        return _triangle(self.T, rows.T, transposed=True).T


def check_series(terms: tuple[KernelTerm, ...], request: PlanRequest) -> None:
    cuts = (request.harmonics.get(leaf, math.inf) for leaf in leaves_of(terms, SERIES))
    if any(x > MOST_HARMONICS for x in cuts):
        raise Declined(f"Periodic needs over {MOST_HARMONICS:,} harmonics at this lengthscale.")


def sd_of(term: KernelTerm, points: Points) -> Array:
    # A scale of exactly zero would leave its gradient at 0/0.
    return np.sqrt(np.maximum(points.scale(term), 1e-200))


class WoodburyPlan(Plan):
    """The base of plans that add `count` latent values, for the `own` terms, to an `inner` plan."""

    def __init__(
        self,
        own: tuple[KernelTerm, ...],
        inner: Plan,
        n: int,
        count: int,
        eigenvalues: bool = False,
    ) -> None:
        self.own, self.inner, self.count = own, inner, count
        self.terms, self.approximation = own + inner.terms, inner.approximation
        self.can_extend, self.is_linear, self.ample_jitter = (
            inner.can_extend,
            inner.is_linear,
            inner.ample_jitter,
        )
        cost = inner.seconds, inner.column_seconds
        self.seconds, self.column_seconds = costs.woodbury(n, count, cost, eigenvalues)
        self.memory = inner.memory + costs.woodbury_memory(n, count)

    def fits(self, points: Points, noise: Array) -> bool:
        return self.inner.fits(points, noise)

    def seconds_by_point(self, new: Points) -> float:
        return self.inner.seconds_by_point(new)

    def block_size(self, n: int) -> int:
        return min(self.inner.block_size(n), max(BLOCK_ENTRIES // self.count, n // 2))


class WoodburySolver(Solver):
    """Solves with K = B + Z P Zᵀ by Woodbury's identity. The latent values' covariance is V Vᵀ."""

    white: Array  # the inner solver's whitening of Z
    V: Array
    log_determinant: float

    def __init__(self, plan: WoodburyPlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.own, self.inner = plan.own, plan.inner.solver(points, noise)

    @abstractmethod
    def features(self) -> Array:
        """Return Z."""

    @abstractmethod
    def load(self, latent: Array) -> Array:
        """Return Z · latent."""

    @abstractmethod
    def fit(self, white: Array) -> tuple[Array, Array]:
        """Return the latent values' mean, and rows whose squares add up to meanᵀ P⁻¹ mean."""

    @abstractmethod
    def pull(
        self, white: Array, mean: Array, replicates: float, by: Array, gradient: Gradient
    ) -> None:
        """Add the gradient in Z P Zᵀ, given the inner solver's gradient in its columns."""

    def whiten(self, R: Array) -> tuple[Array, float]:
        white = self.inner.whiten(R)[0]
        mean, penalty = self.fit(white)
        return np.vstack([white - self.white @ mean, penalty]), self.log_determinant

    def _less(self, R: Array, white: Array, mean: Array, V: Array | None = None) -> Array:
        """Return the columns R − Z · mean and any Z V, for the inner solver's whitening of R."""
        left = R - self.load(mean)

        def whitened() -> Array:
            return np.hstack([white - self.white @ mean, *([] if V is None else [self.white @ V])])

        return self.inner.expect(left if V is None else self._columns(left, V), whitened)

    def predict_inner(
        self, R: Array, white: Array, mean: Array, target: Target, spread: Spread
    ) -> tuple[Array, Array]:
        """Return the inner solver's prediction for R − Z · mean, and for Z if there is a spread."""
        if not target.among(self.inner.terms):
            width = R.shape[1] + (spread != "none") * len(mean)
            return np.zeros((len(target.points), width)), np.zeros(())
        if spread == "none":
            return self.inner.predict(self._less(R, white, mean), target, spread)
        columns = self.inner.expect(
            np.hstack([R - self.load(mean), self.features()]),
            lambda: np.hstack([white - self.white @ mean, self.white]),
        )
        return self.inner.predict(columns, target, spread)

    def solve(self, R: Array) -> Array:
        white = self.inner.whiten(R)[0]
        return self.inner.solve(self._less(R, white, self.fit(white)[0]))

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        k, white = R.shape[1], self.inner.whiten(R)[0]
        mean, penalty = self.fit(white)
        columns = self._less(R, white, mean, math.sqrt(replicates) * self.V)
        gradient.in_values = "rows"  # `pull` reads it.
        inner = self.inner.score(columns, replicates, gradient)
        self.pull(white, mean, replicates, inner.by_values, gradient)
        quadratic = inner.quadratic[:k] + np.sum(penalty**2, axis=0)
        return Score(quadratic, self.log_determinant, inner.by_values[:, :k], inner.by_noise)

    def _columns(self, left: Array, V: Array) -> Array:
        return np.hstack([left, self.load(V)])

    def _correction(self) -> Array:
        """Return U with K⁻¹ = B⁻¹ − U Uᵀ."""
        return self.inner.solve(self.inner.expect(self.load(self.V), lambda: self.white @ self.V))

    def precision_diagonal(self) -> Array:
        removed = explained(self._correction(), "diagonal")
        return self._inner_diagonal - removed

    @cached_property
    def _inner_diagonal(self) -> Array:
        return self.inner.precision_diagonal()

    def precision_bound(self) -> Array:
        bound = self.inner.precision_bound()
        return self._inner_diagonal if bound is None else bound

    def precision_blocks(self, groups: list[Array]) -> list[Array]:
        correction, blocks = self._correction(), self.inner.precision_blocks(groups)
        pairs = zip(groups, blocks, strict=True)
        return [block - explained(correction[rows], "full") for rows, block in pairs]

    def _innovations(self, R: Array, loadings: Array) -> tuple[Array, Array]:
        """Return one-step errors and variances, for standard normal weights on `loadings`."""
        errors, variances = self.inner.innovations(np.hstack([loadings, R]))
        return self.sequential_regression(errors, variances, loadings.shape[1])

    @staticmethod
    def sequential_regression(errors: Array, variances: Array, m: int) -> tuple[Array, Array]:
        """Return the one-step errors (n, k) and variances (n,) of a regression on m features.

        `errors` is (n, m + k): the inner solver's one-step errors for the m features, and then for
        R. `variances` are the inner solver's too.
        """
        k, R = errors.shape[1] - m, errors[:, m:]
        sd = np.sqrt(variances)
        white, errors = errors / sd[:, None], np.empty_like(R)
        # The regression on the rows so far, as the triangle [T, T · mean].
        known = np.eye(m, m + k)
        for start in range(0, len(R), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            spread = _triangle(known[:, :m], white[rows, :m].T, transposed=True)
            factor = np.linalg.qr(np.vstack([spread, np.eye(spread.shape[1])]), mode="r")
            steps = _triangle(factor, white[rows, m:] - spread.T @ known[:, m:], transposed=True)
            sd[rows] *= np.diag(factor)
            errors[rows] = steps * sd[rows, None]
            known = np.linalg.qr(np.vstack([known, white[rows]]), mode="r")[:m]
        return errors, sd**2


class LowRankPlan(WoodburyPlan):
    name = "low_rank"

    def __init__(self, own: tuple[KernelTerm, ...], inner: Plan, request: PlanRequest) -> None:
        self.harmonics = request.harmonics
        count = sum(width(term.leaves, request.points, request.harmonics) for term in own)
        super().__init__(own, inner, len(request.points), count)
        rest = f"{inner.name} ({inner.detail})" if inner.terms else inner.detail
        self.detail = f"{count:,} feature(s) on top of {rest}"

    @property
    def rounded_terms(self) -> tuple[KernelTerm, ...]:
        return self.inner.rounded_terms

    def least_jitter(self, noise: Array) -> float:
        return self.inner.least_jitter(noise)

    def solver(self, points: Points, noise: Array) -> Solver:
        return LowRank(self, points, noise)

    def beyond_the_data(self, data: Points, target: Target, spread: Spread) -> Array | float:
        """Return the prior spread of the features that are left out, as they reach no data."""
        total: Array | float = 0.0
        for term in (each for each in target.among(self.own) if not each.is_finite):
            features = Loadings(term.leaves, target.points, data, self.harmonics).values
            prior = prior_spread((term,), target.points, spread)
            left = prior - explained(features, spread) * data.scale(term)
            sizes = np.sqrt(np.outer(np.diag(prior), np.diag(prior))) if spread == "full" else prior
            # Near the data nothing is left out, and rounding could outweigh a small variance.
            total += left * (np.abs(left) > _ROUNDING * sizes)
        return total


class LowRank(WoodburySolver):
    """Z holds features, and P is the identity."""

    def __init__(self, plan: LowRankPlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.plan: LowRankPlan = plan
        self.harmonics = plan.harmonics
        self.sds = [sd_of(term, points) for term in self.own]
        self.loadings = self._loadings(points)
        self.Z = self._scaled(self.loadings, self.own)
        self.white, inner_determinant = self.inner.whiten(self.Z)
        self.regression = LeastSquares(self.white, ridge=1.0)
        self.V = self.regression.solution(np.eye(plan.count))
        self.log_determinant = inner_determinant + self.regression.log_determinant

    def _loadings(self, points: Points) -> list[Loadings]:
        return [Loadings(term.leaves, points, self.points, self.harmonics) for term in self.own]

    def _scaled(self, loadings: list[Loadings], terms: tuple[KernelTerm, ...]) -> Array:
        parts = zip(self.own, loadings, self.sds, strict=True)
        return np.hstack([each.values * (sd if term in terms else 0.0) for term, each, sd in parts])

    def features(self) -> Array:
        return self.Z

    def load(self, latent: Array) -> Array:
        return self.Z @ latent

    def _columns(self, left: Array, V: Array) -> Array:
        # V is a triangle here, which halves the work.
        columns = DOUBLE.empty((len(left), left.shape[1] + len(V)))
        columns[:, : left.shape[1]], columns[:, left.shape[1] :] = left, self.Z
        lapack.times_triangle(columns, left.shape[1], V)
        return columns

    def fit(self, white: Array) -> tuple[Array, Array]:
        mean = self.regression.solution(self.regression.project(white))
        return mean, mean

    def pull(
        self, white: Array, mean: Array, replicates: float, by: Array, gradient: Gradient
    ) -> None:
        # ZᵀK⁻¹R is the mean. Rounding in R − Z · mean leaves a gap, which a vague prior magnifies.
        k = mean.shape[1]
        by[:, :k] += by[:, k:] @ (self.V.T @ (mean + self.Z.T @ by[:, :k])) / math.sqrt(replicates)
        by_features, start = DOUBLE.copy(by[:, k:]), 0
        lapack.times_triangle(by_features, 0, math.sqrt(replicates) * self.V, transposed=True)
        by_features -= by[:, :k] @ mean.T
        for term, loadings, sd in zip(self.own, self.loadings, self.sds, strict=True):
            share = by_features[:, start : start + loadings.series.shape[2]]
            gradient.add(term.scale, np.einsum("ij,ij", share, loadings.values) / (2 * sd))
            if any(map(gradient.wants, term.leaves)):
                loadings.pull(term.leaves, share * sd, gradient)
            start += share.shape[1]

    def _unexplained(self, target: Target, through_inner: Array) -> Array:
        """Return the target's features less what the inner solver predicts of them."""
        return self._scaled(self._loadings(target.points), target.among(self.own)) - through_inner

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        k, white = R.shape[1], self.inner.whiten(R)[0]
        mean = self.fit(white)[0]
        inner, variances = self.predict_inner(R, white, mean, target, spread)
        features = self._unexplained(target, np.zeros(()))
        if spread != "none":
            variances = variances + explained(
                self.regression.divide(features - inner[:, k:]), spread
            )
            variances = variances + self.plan.beyond_the_data(self.points, target, spread)
        return inner[:, :k] + features @ mean, variances

    def integrate(self, R: Array, integrals: Integrals) -> tuple[Array, Array]:
        own, k = integrals.among(self.own), R.shape[1]
        if any(not term.is_finite or self._turns(term, integrals) > _MOST_TURNS for term in own):
            return super().integrate(R, integrals)
        mean, features = self.fit(self.inner.whiten(R)[0])[0], []
        for term, loadings, sd in zip(self.own, self.loadings, self.sds, strict=True):
            totals = np.zeros((len(integrals), loadings.series.shape[2]))
            if term in own:
                totals = integrals.features(term.leaves, term.name, self.points, self.harmonics)
            features.append(sd * totals)
        inner, spread = self.inner.integrate(np.hstack([R - self.Z @ mean, self.Z]), integrals)
        left = self.regression.divide(np.hstack(features) - inner[:, k:])
        return inner[:, :k] + np.hstack(features) @ mean, spread + explained(left, integrals.spread)

    def _turns(self, term: KernelTerm, integrals: Integrals) -> float:
        """Return the number of cycles of the term's highest frequency in the longest interval."""
        along = (leaf for leaf in term.leaves if integrals.spans.column in leaf.columns)
        speed = sum(leaf.frequency(self.points, self.harmonics) for leaf in along)
        return speed * integrals.spans.length.max()

    def innovations(self, R: Array) -> tuple[Array, Array]:
        return self._innovations(R, self.Z)

    def sampling_variance(self, target: Target, true_noise: Array) -> Array:
        # The weights on the data are the inner solver's plus U · gainᵀ.
        U, m = self._correction(), self.Z.shape[1]
        noisy = U * true_noise[:, None]
        inner = self.inner.predict(np.hstack([self.Z, noisy]), target, "none")[0]
        gain = self.regression.divide(self._unexplained(target, inner[:, :m]))
        added = np.sum(gain * (2 * inner[:, m:] + gain @ (U.T @ noisy)), axis=1)
        return self.inner.sampling_variance(target, true_noise) + added
