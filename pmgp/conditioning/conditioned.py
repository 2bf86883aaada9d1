"""The posterior of f at one value of the hyperparameters, written once for every solver.

Shapes: n data rows, k replicates of y, m new points.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from operator import methodcaller

import numpy as np

from pmgp.algebra.covariance import diagonal, prior_spread
from pmgp.algebra.form import NOISE, KernelTerm
from pmgp.algebra.integrals import Integrals
from pmgp.algebra.points import Points, Target
from pmgp.algebra.validity import CLEARLY_NEGATIVE, check_shapes
from pmgp.conditioning.prior import draw_prior
from pmgp.errors import InvalidKernelError, NotPositiveDefiniteError
from pmgp.jit.arrays import DOUBLE, all_finite
from pmgp.jit.recording import stop_recording
from pmgp.solvers.escalation import in_enough_digits, jitter_ladder, rounded_variance
from pmgp.solvers.observations import Batch, Observations
from pmgp.solvers.planner import Planner
from pmgp.solvers.seam import Plan, Solver, Spread

Array = np.ndarray
# An extra right-hand side for a batch, (rows, 1), whose posterior mean is found in the same pass.
type Column = Callable[[BatchSolver], Array]

# For so few points one dense factor is the quickest prior draw. Noise of this share of the prior
# variance is far above what that factor loses to rounding.
_FEW_POINTS, _LEAST_NOISE = 250, 1e-7
_NOT_FINITE = "cov_func gives NaN or infinity at Xnew. Check those inputs."


class BatchSolver:
    """The linear system of one batch: the replicates that are observed at the same rows.

    Jitter is added only once the solver has failed without. A solver may overwrite its own factor,
    so threads take turns at it.
    """

    def __init__(self, planner: Planner, batch: Batch, plan: Plan | None = None) -> None:
        self.planner, self._forced = planner, plan
        self.batch = self._without_jitter = batch.levelled()
        self.plan = plan or planner.choice(batch.points, batch.noise).plan
        self.jitter, self.added = 0.0, 0.0  # as a share of the kernel's variance, and as a variance
        self._solvers: dict[bool, Solver] = {}
        self._ladder, self._lock = jitter_ladder(self.plan, batch.noise), threading.RLock()

    def run[T](self, work: Callable[[Solver], T]) -> T:
        """Return `work` of the solver, in doubles, else in double-doubles, else with jitter."""

        def attempt(points: Points) -> T:
            if points.is_extended not in self._solvers:
                self._solvers[points.is_extended] = self.plan.solver(points, self.batch.noise)
            return work(self._solvers[points.is_extended])

        with self._lock, self.plan.threads():
            while True:
                try:
                    return in_enough_digits(self.plan, self.batch.points, attempt)
                except NotPositiveDefiniteError:
                    self._add_jitter()

    def _add_jitter(self) -> None:
        stop_recording("Jitter must be reported.")
        points, self._solvers = self.batch.points, {}
        self.jitter = next(self._ladder, math.inf)
        self.added = self.jitter * rounded_variance(self.plan, points)
        self.batch = self._without_jitter._replace(noise=self._without_jitter.noise + self.added)
        # Jitter changes the noise, and that may change the choice.
        self.plan = self._forced or self.planner.choice(points, self.batch.noise).plan

    @cached_property
    def evidence(self) -> tuple[Array, float]:
        """The diagonal of RᵀK⁻¹R for the residuals R, (k,), and log det K."""
        return self.run(lambda solver: solver.evidence(self.batch.residuals))

    def with_final_jitter(self) -> BatchSolver:
        """Solve once, so that `batch.noise` includes any jitter, and return itself."""
        _ = self.evidence
        return self

    def whiten(self, R: Array) -> Array:
        return self.run(lambda solver: solver.whiten(R)[0])

    def predict(
        self, target: Target, spread: Spread, R: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the means (m, columns) for the data R, or else the residuals, and the spread."""
        R = self.batch.residuals if R is None else R
        return self.run(lambda solver: solver.predict(R, target, spread))

    def rows(self) -> Array:
        """Return each of its rows' position in the data."""
        return self.batch.points.places(np.arange(len(self.batch.points)))


class Conditioned:
    """The posterior of f − m given y, at one value of the hyperparameters.

    Each result has a row for each replicate, and leaves out the mean function m. `observations` may
    be a function, which is called on first use. `observed` (k, n) marks the rows with data where y
    is a draw of f, and so has no NaN to mark the others.
    """

    def __init__(
        self,
        planner: Planner,
        observations: Observations | Callable[[], Observations],
        observed: Array | None = None,
    ) -> None:
        self.observed = observed
        self.planner, self._observations, self.terms = planner, observations, planner.form.terms

    @cached_property
    def observations(self) -> Observations:
        return self._observations() if callable(self._observations) else self._observations

    @cached_property
    def batch_solvers(self) -> list[BatchSolver]:
        return [BatchSolver(self.planner, each) for each in self.planner.batches(self.observations)]

    @property
    def k(self) -> int:
        return self.observations.y.shape[0]

    @property
    def n(self) -> int:
        return self.observations.y.shape[1]

    @property
    def jitter(self) -> tuple[float, float]:
        """The most added so far: as a share of the kernel's variance, and as a variance."""
        systems = vars(self).get("batch_solvers", ())
        return max(((each.jitter, each.added) for each in systems), default=(0.0, 0.0))

    @cached_property
    def _noise_terms(self) -> frozenset[int]:
        """As in PyMC, correlated noise at new inputs is drawn afresh, whatever the data."""
        return frozenset(term.index for term in self.terms if term.summand == NOISE)

    def by_replicate(self, result: Callable[[BatchSolver], Array]) -> Array:
        """Stack each batch's result, whose first axis is its replicates or has length 1."""
        results = [result(system) for system in self.batch_solvers]
        if len(results) == 1 and len(results[0]) == self.k:
            return results[0]
        out = DOUBLE.empty((self.k, *results[0].shape[1:]))
        for system, values in zip(self.batch_solvers, results, strict=True):
            out[system.batch.replicates] = values
        return out

    def evidence_terms(self) -> tuple[Array, Array, Array]:
        """Return the quadratic form, the log determinant and the number of observed rows: (k,)."""
        return (
            self.by_replicate(lambda system: system.evidence[0]),
            self.by_replicate(lambda system: system.evidence[1] * np.ones(1)),
            self.by_replicate(lambda system: np.array([len(system.batch.points)])),
        )

    def log_evidence(self) -> Array:
        return self.observations.log_evidence(*self.evidence_terms())

    @cached_property
    def scale(self) -> tuple[Array, Array]:
        """Each replicate's factor on its covariances, and Student's df: (k,).

        Under `scale_prior=(a, b)` they are (2b + rᵀK⁻¹r)/(2a + n) and 2a + n, and otherwise 1 and
        ∞.
        """
        if not self.observations.scale_prior.size:
            return np.ones(self.k), np.full(self.k, np.inf)
        quadratic, _, n = self.evidence_terms()
        return self.observations.scale(quadratic, n)

    def _solved(self, method: str, column: Column | None, *arguments: object) -> list[Array]:
        """Return the means and the spread from a solver's `method`, then any `column`'s means."""
        found = {}
        for system in self.batch_solvers:
            R, own = system.batch.residuals, system.batch.residuals.shape[1]
            R = R if column is None else np.hstack([R, column(system)])
            means, spread = system.run(methodcaller(method, R, *arguments))
            found[system] = means.T[:own], spread[None], means.T[own:]
        count = 2 if column is None else 3
        return [self.by_replicate(lambda system: found[system][i]) for i in range(count)]  # noqa: B023

    def predict(self, target: Target, spread: Spread, column: Column | None = None) -> list[Array]:
        """Return means (k, m), and variances (k, m) or covariances (k, m, m), before `scale`.

        The means (k, m) for any extra right-hand side `column` follow.
        """
        check_shapes(self.terms, target.points)
        fresh = tuple(term for term in target.among(self.terms) if term.index in self._noise_terms)
        target = Target(target.points, target.terms - self._noise_terms)
        means, spreads, *others = self._solved("predict", column, target, spread)
        if fresh:
            spreads = spreads + prior_spread(fresh, target.points, spread)
        variances = np.einsum("kii->ki", spreads) if spread == "full" else spreads
        if not (all_finite(means) and all_finite(variances)):
            raise InvalidKernelError(_NOT_FINITE)
        if variances.min() < 0:
            prior = diagonal(target.among(self.terms), target.points)
            if np.any(variances < CLEARLY_NEGATIVE * np.abs(prior) - 1e-300):
                raise InvalidKernelError(
                    f"A posterior variance is {variances.min():.3g}, so cov_func is not positive "
                    "semi-definite on X and Xnew together. pmgp.cov.check(cov_func, X) shows where."
                )
            np.maximum(variances, 0.0, out=variances)
        return [means, spreads, *others]

    def integrate(self, integrals: Integrals, column: Column | None = None) -> list[Array]:
        """Return the integrals' means and their spread, as `predict` does."""
        self.planner.method.require("integrals")
        return self._solved("integrate", column, integrals)

    def draw(
        self,
        new: Points,
        selections: Sequence[frozenset[int]],
        whites: Sequence[tuple[Array, Sequence[int]]],
        count: int,
        rng: np.random.Generator,
    ) -> Array:
        """Return joint draws of the sum of each selection of terms: (selections, count, k, m).

        By Matheron's rule, a draw is f* + K*K⁻¹(r − f − ε) for a joint prior draw of f*, f and ε.
        `whites` are variances of fresh noise at the new points, each with the selections it is in.
        """
        check_shapes(self.terms, new)
        out = DOUBLE.empty((len(selections), count, self.k, len(new)))
        for system in self.batch_solvers:
            draws = self._draw_batch(
                system.with_final_jitter(), new, selections, whites, count, rng
            )
            out[:, :, system.batch.replicates] = draws
        if not all_finite(out):
            raise InvalidKernelError(_NOT_FINITE)
        return out

    def _draw_batch(
        self,
        system: BatchSolver,
        new: Points,
        selections: Sequence[frozenset[int]],
        whites: Sequence[tuple[Array, Sequence[int]]],
        count: int,
        rng: np.random.Generator,
    ) -> Array:
        batch, m = system.batch, len(new)
        n, k = batch.residuals.shape
        at_data = np.sqrt(batch.noise)[:, None] * rng.standard_normal((n, count * k))
        at_new = DOUBLE.zeros((len(selections), m, count * k))
        harmonics, joint = self.planner.harmonics(batch.points), batch.points.join(new)
        noisy = [place for place, each in enumerate(selections) if each & self._noise_terms]
        if noisy:
            fresh = tuple(term for term in self.terms if term.index in self._noise_terms)
            at_new[noisy] += draw_prior(self.planner, fresh, new, harmonics, count * k, rng)
        selections = [each - self._noise_terms for each in selections]
        densely = n + m <= _FEW_POINTS and bool(
            batch.noise.min() > _LEAST_NOISE * diagonal(self.terms, joint).max()
        )
        # Terms that are in the same selections are drawn as one sum.
        sums: dict[tuple[int, ...], list[KernelTerm]] = {}
        for term in self.terms:
            places = tuple(i for i, each in enumerate(selections) if term.index in each)
            sums.setdefault(places, []).append(term)
        for places, terms in sums.items():
            points = joint if places else batch.points
            draws = draw_prior(
                self.planner, tuple(terms), points, harmonics, count * k, rng, n, densely
            )
            at_data += draws[:n]
            for place in places:
                at_new[place] += draws[n:]
        for variance, within in whites:
            draws = np.sqrt(variance)[:, None] * rng.standard_normal((m, count * k))
            for place in within:
                at_new[place] += draws
        if self.observations.scale_prior.size:
            factor, df = (np.tile(each[batch.replicates], count) for each in self.scale)
            sd = np.sqrt(factor * df / rng.chisquare(df))
            at_data, at_new = at_data * sd, at_new * sd
        left = np.tile(batch.residuals, count) - at_data
        for draws, chosen in zip(at_new, selections, strict=True):
            draws += system.predict(Target(new, chosen), "none", left)[0]
        return np.moveaxis(at_new.reshape(-1, m, count, k), 1, 3)

    def sampling_variance(self, target: Target, true_noise: Array) -> Array:
        """Return Var(wᵀy) = Σᵢ wᵢ² true_noiseᵢ, (k, m), where wᵀy is the posterior mean."""

        def of_batch(system: BatchSolver) -> Array:
            noise = true_noise if len(true_noise) == 1 else true_noise[system.rows()]
            return system.run(lambda solver: solver.sampling_variance(target, noise))[None]

        return np.maximum(self.by_replicate(of_batch), 0.0)
