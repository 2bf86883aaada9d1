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
from pmgp.errors import InvalidKernelError, NotPositiveDefiniteError
from pmgp.solvers.escalation import in_enough_digits, jitter_ladder, rounded_variance
from pmgp.solvers.observations import Batch, Observations
from pmgp.solvers.planner import Problem
from pmgp.solvers.seam import Plan, Solver, Spread

Array = np.ndarray


class Part:
    """One batch and its solver, with jitter added only once the solver has failed without.

    A solver may overwrite its own factor, so threads take turns at it.
    """

    def __init__(self, problem: Problem, batch: Batch, plan: Plan | None = None) -> None:
        self.problem, self.batch, self.original, self._forced = problem, batch, batch, plan
        self.plan = plan or problem.choice(batch.points, batch.noise).plan
        self.jitter, self.added = 0.0, 0.0
        self._solvers: dict[bool, Solver] = {}
        self._ladder, self._lock = jitter_ladder(self.plan, batch.noise), threading.RLock()

    def _solver(self, points: Points) -> Solver:
        if points.is_wide not in self._solvers:
            self._solvers[points.is_wide] = self.plan.solver(points, self.batch.noise)
        return self._solvers[points.is_wide]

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
        self.plan = self._forced or self.problem.choice(points, self.batch.noise).plan

    @cached_property
    def evidence(self) -> tuple[Array, float]:
        return self.run(lambda solver: solver.evidence(self.batch.residuals))

    def rows(self) -> Array:
        return self.batch.points.places(np.arange(len(self.batch.points)))


class Conditioned:
    """Results have one row for each replicate, and leave out the mean function."""

    def __init__(self, problem: Problem, observations: Observations) -> None:
        self.problem, self.observations, self.terms = problem, observations, problem.form.terms
        # As in PyMC, correlated noise at new inputs is drawn afresh: the data say nothing of it.
        self._noise_terms = frozenset(term.index for term in self.terms if term.summand == NOISE)
        self.k, self.n = observations.y.shape
        self.parts = [Part(problem, batch) for batch in problem.batches(observations)]

    @property
    def jitter(self) -> tuple[float, float]:
        """Return the most that was added so far: relative to the kernel's variance, and itself."""
        return max((part.jitter, part.added) for part in self.parts)

    def _gather(self, result: Callable[[Part], Array]) -> Array:
        """Stack each part's result, whose first axis is its replicates or has length 1."""
        results = [result(part) for part in self.parts]
        if len(results) == 1 and len(results[0]) == self.k:
            return results[0]
        out = np.empty((self.k, *results[0].shape[1:]))
        for part, values in zip(self.parts, results, strict=True):
            out[part.batch.replicates] = values
        return out

    def evidence_terms(self) -> tuple[Array, Array, Array]:
        """Return the quadratic form, the log determinant and the number of observed rows."""
        return (
            self._gather(lambda part: part.evidence[0]),
            self._gather(lambda part: np.array([part.evidence[1]])),
            self._gather(lambda part: np.array([len(part.batch.points)])),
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
        found = {
            part: part.run(lambda solver: solver.predict(part.batch.residuals, target, spread))  # noqa: B023
            for part in self.parts
        }
        means = self._gather(lambda part: found[part][0].T)
        spreads = self._gather(lambda part: found[part][1][None])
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
        for part in self.parts:
            _ = part.evidence  # Settles any jitter, which the drawn noise must include.
            out[:, :, part.batch.replicates] = self._draw_part(
                part, new, selections, whites, count, rng
            )
        if not np.isfinite(out).all():
            raise InvalidKernelError("cov_func gives NaN or infinity at Xnew. Check those inputs.")
        return out

    def _draw_part(
        self,
        part: Part,
        new: Points,
        selections: Sequence[frozenset[int]],
        whites: Sequence[tuple[Array, Sequence[int]]],
        count: int,
        rng: np.random.Generator,
    ) -> Array:
        batch, m = part.batch, len(new)
        n, k = batch.residuals.shape
        at_data = np.sqrt(batch.noise)[:, None] * rng.standard_normal((n, count * k))
        at_new = np.zeros((len(selections), m, count * k))
        harmonics, joint = self.problem.harmonics(batch.points), batch.points.join(new)
        noisy = [place for place, each in enumerate(selections) if each & self._noise_terms]
        if noisy:
            fresh = tuple(term for term in self.terms if term.index in self._noise_terms)
            at_new[noisy] += self.problem.prior.draw(fresh, new, harmonics, count * k, rng)
        selections = [each - self._noise_terms for each in selections]
        cells: dict[tuple[bool, ...], list] = {}
        for term in self.terms:
            cells.setdefault(tuple(term.index in each for each in selections), []).append(term)
        for members, terms in cells.items():
            points = joint if any(members) else batch.points
            draws = self.problem.prior.draw(tuple(terms), points, harmonics, count * k, rng)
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
            draws += part.run(lambda solver: solver.predict(left, Target(new, chosen), "none"))[0]  # noqa: B023
        return at_new.reshape(-1, m, count, k).transpose(0, 2, 3, 1)

    def integrate(self, integrals: Integrals) -> tuple[Array, Array]:
        """Return the integrals' means (k, m) and their spread, as `predict` does."""
        found = {
            part: part.run(lambda solver: solver.integrate(part.batch.residuals, integrals))  # noqa: B023
            for part in self.parts
        }
        return self._gather(lambda part: found[part][0].T), self._gather(
            lambda part: found[part][1][None]
        )

    def sampling_variance(self, target: Target, true_noise: Array) -> Array:
        """Return the variance (k, m) of the posterior mean over fresh noise of this variance."""

        def of_part(part: Part) -> Array:
            noise = true_noise if len(true_noise) == 1 else true_noise[part.rows()]
            return part.run(lambda solver: solver.sampling_variance(target, noise))[None]

        return np.maximum(self._gather(of_part), 0.0)
