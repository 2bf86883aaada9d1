"""The posterior at one value of the hyperparameters, written once for every solver."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from pmgp.algebra.covariance import diagonal, prior_spread
from pmgp.algebra.form import NOISE
from pmgp.algebra.integrals import Integrals
from pmgp.algebra.points import Points, Target
from pmgp.algebra.validity import CLEARLY_NEGATIVE, check_shapes
from pmgp.conditioning.prior import PriorSampler
from pmgp.errors import InvalidKernelError, NotPositiveDefiniteError
from pmgp.solvers.escalation import in_enough_digits, jitter_ladder, rounded_variance
from pmgp.solvers.observations import Batch, Observations
from pmgp.solvers.planner import Planner
from pmgp.solvers.seam import Plan, Solver, Spread

Array = np.ndarray


class BatchSolver:
    """One batch and its solver, with jitter added only once the solver has failed without.

    A solver may overwrite its own factor, so threads take turns at it.
    """

    def __init__(self, planner: Planner, batch: Batch, plan: Plan | None = None) -> None:
        self.planner, self.batch, self.original, self._forced = planner, batch, batch, plan
        self.plan = plan or planner.choice(batch.points, batch.noise).plan
        self.jitter, self.added = 0.0, 0.0
        self._solvers: dict[bool, Solver] = {}
        self._ladder, self._lock = jitter_ladder(self.plan, batch.noise), threading.RLock()

    def _solver(self, points: Points) -> Solver:
        if points.is_extended not in self._solvers:
            self._solvers[points.is_extended] = self.plan.solver(points, self.batch.noise)
        return self._solvers[points.is_extended]

    def run[T](self, work: Callable[[Solver], T]) -> T:
        with self._lock, self.plan.threads():
            while True:
                try:
                    return in_enough_digits(
                        self.plan, self.batch.points, lambda p: work(self._solver(p))
                    )
                except NotPositiveDefiniteError:
                    self._add_jitter()

    def _add_jitter(self) -> None:
        points, self._solvers = self.batch.points, {}
        self.jitter = next(self._ladder, math.inf)
        self.added = self.jitter * rounded_variance(self.plan, points)
        self.batch = self.original._replace(noise=self.original.noise + self.added)
        # Jitter changes the noise, and that may change the choice.
        self.plan = self._forced or self.planner.choice(points, self.batch.noise).plan

    @cached_property
    def evidence(self) -> tuple[Array, float]:
        return self.run(lambda solver: solver.evidence(self.batch.residuals))

    def predict(
        self, target: Target, spread: Spread, R: Array | None = None
    ) -> tuple[Array, Array]:
        R = self.batch.residuals if R is None else R
        return self.run(lambda solver: solver.predict(R, target, spread))

    def integrate(self, integrals: Integrals) -> tuple[Array, Array]:
        return self.run(lambda solver: solver.integrate(self.batch.residuals, integrals))

    def rows(self) -> Array:
        return self.batch.points.places(np.arange(len(self.batch.points)))


class Conditioned:
    """Results have one row for each replicate, and leave out the mean function."""

    def __init__(self, planner: Planner, observations: Observations) -> None:
        self.planner, self.observations, self.terms = planner, observations, planner.form.terms
        # As in PyMC, correlated noise at new inputs is drawn afresh: the data say nothing of it.
        self._noise_terms = frozenset(term.index for term in self.terms if term.summand == NOISE)
        (self.k, self.n), self._prior = observations.y.shape, PriorSampler(planner)
        self.batch_solvers = [
            BatchSolver(planner, batch) for batch in planner.batches(observations)
        ]

    @property
    def jitter(self) -> tuple[float, float]:
        """Return the most that was added so far: relative to the kernel's variance, and itself."""
        return max((solving.jitter, solving.added) for solving in self.batch_solvers)

    def _gather(self, result: Callable[[BatchSolver], Array]) -> Array:
        """Stack each batch's result, whose first axis is its replicates or has length 1."""
        results = [result(solving) for solving in self.batch_solvers]
        if len(results) == 1 and len(results[0]) == self.k:
            return results[0]
        out = np.empty((self.k, *results[0].shape[1:]))
        for solving, values in zip(self.batch_solvers, results, strict=True):
            out[solving.batch.replicates] = values
        return out

    def evidence_terms(self) -> tuple[Array, Array, Array]:
        """Return the quadratic form, the log determinant and the number of observed rows."""
        return (
            self._gather(lambda solving: solving.evidence[0]),
            self._gather(lambda solving: np.array([solving.evidence[1]])),
            self._gather(lambda solving: np.array([len(solving.batch.points)])),
        )

    def log_evidence(self) -> Array:
        return self.observations.log_evidence(*self.evidence_terms())

    @cached_property
    def scale(self) -> tuple[Array, Array]:
        """Return what multiplies each replicate's covariances, and its degrees of freedom."""
        if not self.observations.scale_prior.size:
            return np.ones(self.k), np.full(self.k, np.inf)
        quadratic, _, n = self.evidence_terms()
        return self.observations.scale(quadratic, n)

    def predict(self, target: Target, spread: Spread) -> tuple[Array, Array]:
        """Return means (k, m), and variances (k, m) or covariances (k, m, m), before `scale`."""
        check_shapes(self.terms, target.points)
        fresh = tuple(term for term in target.among(self.terms) if term.index in self._noise_terms)
        target = Target(target.points, target.terms - self._noise_terms)
        found = {each: each.predict(target, spread) for each in self.batch_solvers}
        means = self._gather(lambda solving: found[solving][0].T)
        spreads = self._gather(lambda solving: found[solving][1][None])
        if fresh:
            spreads = spreads + prior_spread(fresh, target.points, spread)
        variances = np.einsum("kii->ki", spreads) if spread == "full" else spreads
        if not (np.isfinite(means).all() and np.isfinite(variances).all()):
            raise InvalidKernelError("cov_func gives NaN or infinity at Xnew. Check those inputs.")
        if variances.min() < 0:
            prior = diagonal(target.among(self.terms), target.points)
            if np.any(variances < CLEARLY_NEGATIVE * np.abs(prior) - 1e-300):
                raise InvalidKernelError(
                    f"A posterior variance is {variances.min():.3g}, so cov_func is not positive "
                    "semi-definite on X and Xnew together. pmgp.cov.check(cov_func, X) shows where."
                )
            np.maximum(variances, 0.0, out=variances)
        return means, spreads

    def draw(
        self,
        new: Points,
        selections: Sequence[frozenset[int]],
        whites: Sequence[tuple[Array, Sequence[int]]],
        count: int,
        rng: np.random.Generator,
    ) -> Array:
        """Return joint draws of each selection of terms: (selections, count, k, m).

        A draw is a prior draw plus the prediction of what it leaves of the data (Matheron's rule).
        `whites` are variances of fresh noise at the new points, each with the selections it is in.
        """
        check_shapes(self.terms, new)
        out = np.empty((len(selections), count, self.k, len(new)))
        for solving in self.batch_solvers:
            _ = solving.evidence  # Settles any jitter, which the drawn noise must include.
            out[:, :, solving.batch.replicates] = self._draw_batch(
                solving, new, selections, whites, count, rng
            )
        if not np.isfinite(out).all():
            raise InvalidKernelError("cov_func gives NaN or infinity at Xnew. Check those inputs.")
        return out

    def _draw_batch(
        self,
        solving: BatchSolver,
        new: Points,
        selections: Sequence[frozenset[int]],
        whites: Sequence[tuple[Array, Sequence[int]]],
        count: int,
        rng: np.random.Generator,
    ) -> Array:
        batch, m = solving.batch, len(new)
        n, k = batch.residuals.shape
        at_data = np.sqrt(batch.noise)[:, None] * rng.standard_normal((n, count * k))
        at_new = np.zeros((len(selections), m, count * k))
        harmonics, joint = self.planner.harmonics(batch.points), batch.points.join(new)
        noisy = [place for place, each in enumerate(selections) if each & self._noise_terms]
        if noisy:
            fresh = tuple(term for term in self.terms if term.index in self._noise_terms)
            at_new[noisy] += self._prior.draw(fresh, new, harmonics, count * k, rng)
        selections = [each - self._noise_terms for each in selections]
        cells: dict[tuple[bool, ...], list] = {}
        for term in self.terms:
            cells.setdefault(tuple(term.index in each for each in selections), []).append(term)
        for members, terms in cells.items():
            points = joint if any(members) else batch.points
            draws = self._prior.draw(tuple(terms), points, harmonics, count * k, rng, n)
            at_data += draws[:n]
            at_new[list(members)] += draws[n:] if any(members) else 0.0
        for variance, places in whites:
            at_new[list(places)] += np.sqrt(variance)[:, None] * rng.standard_normal((m, count * k))
        if self.observations.scale_prior.size:
            factor, df = (np.tile(each[batch.replicates], count) for each in self.scale)
            sd = np.sqrt(factor * df / rng.chisquare(df))
            at_data, at_new = at_data * sd, at_new * sd
        left = np.tile(batch.residuals, count) - at_data
        for draws, chosen in zip(at_new, selections, strict=True):
            draws += solving.predict(Target(new, chosen), "none", left)[0]
        return at_new.reshape(-1, m, count, k).transpose(0, 2, 3, 1)

    def integrate(self, integrals: Integrals) -> tuple[Array, Array]:
        """Return the integrals' means (k, m) and their spread, as `predict` does."""
        self.planner.method.require("integrals")
        found = {each: each.integrate(integrals) for each in self.batch_solvers}
        return self._gather(lambda solving: found[solving][0].T), self._gather(
            lambda solving: found[solving][1][None]
        )

    def sampling_variance(self, target: Target, true_noise: Array) -> Array:
        """Return the variance (k, m) of the posterior mean over fresh noise of this variance."""

        def of_batch(solving: BatchSolver) -> Array:
            noise = true_noise if len(true_noise) == 1 else true_noise[solving.rows()]
            return solving.run(lambda solver: solver.sampling_variance(target, noise))[None]

        return np.maximum(self._gather(of_batch), 0.0)
