"""A sum of products of base kernels, and its fit by maximum evidence.

The solvers are called directly, with no PyTensor graph, so no candidate compiles anything.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import optimize

from pmgp.algebra.form import Form, KernelTerm
from pmgp.algebra.points import Role
from pmgp.conditioning import likelihood
from pmgp.graphs.formula import FAILURES
from pmgp.jit.threads import one_blas_thread
from pmgp.search.factors import BaseKernel, Bounds, Slot
from pmgp.search.series import Series
from pmgp.solvers.observations import Observations
from pmgp.solvers.planner import Planner

Array = np.ndarray
type Product = tuple[BaseKernel, ...]

# The limits of the noise and of each amplitude, in units of the sd of y.
_LOG_SD = np.log(1e-5), np.log(20.0)
# Every start gets a short run, and the best one a long run.
_SHORT_RUN, _LONG_RUN = 10, 150


class ScaledProduct(NamedTuple):
    """One term, variance × k₁ × k₂ × …, at a value of the optimiser's parameters."""

    factors: Product
    log_amplitude: float
    at: tuple[Array, ...]  # one for each factor

    @property
    def name(self) -> str:
        return " × ".join(factor.name for factor in self.factors)

    def variance(self) -> Slot:
        variance = np.exp(2 * self.log_amplitude)
        return np.array(variance), lambda by_variance: [2 * variance * by_variance.item()]


@dataclass(frozen=True)
class Candidate:
    """A sum of `ScaledProduct`s with a mean and a noise, at a value of all their parameters."""

    parts: tuple[ScaledProduct, ...] = ()
    mean: float = 0.0
    log_sigma: float = 0.0

    @property
    def name(self) -> str:
        return " + ".join(sorted(part.name for part in self.parts)) or "noise"

    def flat(self) -> Array:
        """Return the optimiser's parameter vector."""
        pieces = (np.concatenate([[part.log_amplitude], *part.at]) for part in self.parts)
        return np.concatenate([[self.mean, self.log_sigma], *pieces])

    def moved(self, flat: Array) -> Candidate:
        """Return the same kernel at another parameter vector."""
        values = iter(flat)
        mean, log_sigma = next(values), next(values)
        parts = tuple(
            ScaledProduct(
                factors, next(values), tuple(np.fromiter(values, float, len(each)) for each in at)
            )
            for factors, _, at in self.parts
        )
        return Candidate(parts, mean, log_sigma)

    def bounds(self, series: Series) -> Bounds:
        bounds: Bounds = [(None, None), _LOG_SD]
        for part in self.parts:
            bounds += [
                _LOG_SD,
                *(each for factor in part.factors for each in factor.bounds(series)),
            ]
        return bounds


class Fitted(NamedTuple):
    candidate: Candidate
    log_evidence: float  # in the units of the user's y
    penalised: float
    residuals: Array  # K⁻¹(y − mean), in which whatever the kernel has missed stands out


class Objective:
    """The log evidence of the scaled data, as a function of one kernel's parameter vector."""

    def __init__(self, series: Series, shape: Candidate) -> None:
        roles, terms = [Role.ROWS], []
        for index, part in enumerate(shape.parts):
            leaves = (factor.leaf(len(roles) + 1 + i) for i, factor in enumerate(part.factors))
            terms.append(KernelTerm(index, index, len(roles), tuple(leaves)))
            roles += [Role.PARAMETER, *(factor.role for factor in part.factors)]
        self.series, self.shape, self.form = series, shape, Form(tuple(terms), tuple(roles))
        self.wanted = frozenset(range(1, len(roles)))
        self.planner = Planner(self.form, varying=self.wanted)

    def score(self, flat: Array) -> tuple[float, Array, Array]:
        """Return the log evidence, its gradient, and K⁻¹(y − mean)."""
        series, candidate = self.series, self.shape.moved(flat)
        slots: list[Slot] = []
        for part in candidate.parts:
            slots.append(part.variance())
            slots += [each.slot(series, at) for each, at in zip(part.factors, part.at, strict=True)]
        noise = np.exp([2 * candidate.log_sigma])
        arrays = [series.y[None], np.full((1, 1), candidate.mean), noise, np.empty(0)]
        arrays += [series.x[:, None], *(value for value, _ in slots)]
        scored = likelihood.score(
            self.planner, Observations.of(self.form, arrays), self.wanted, np.ones(1)
        )
        residuals = -scored.by_residuals[0]
        gradient = [residuals.sum(), 2 * noise.item() * scored.by_noise.sum()]
        for slot, (_, pull) in enumerate(slots, 1):
            gradient += pull(scored.by_slot[slot])
        return scored.log_evidence.item(), np.array(gradient), residuals

    def maximise(self, start: Array, iterations: int) -> tuple[float, Array, Array]:
        """Run L-BFGS. Return the best log evidence seen, its parameters, and K⁻¹(y − mean)."""
        best = -np.inf, start, self.series.y

        def loss(flat: Array) -> tuple[float, Array]:
            nonlocal best
            try:
                value, gradient, residuals = self.score(flat)
            except FAILURES:
                value, gradient = np.nan, flat
            if not np.isfinite(value + gradient.sum()):
                # Infinity would end the run, where a poor value makes the line search step back.
                return min(1e3 - best[0], 1e300), np.zeros_like(flat)
            if value > best[0]:
                best = value, flat.copy(), residuals.copy()
            return -value, -gradient

        # The tolerance is relative to the log evidence, which grows with n.
        options = {
            "maxiter": iterations,
            "ftol": 2e-4 / len(self.series.y),
            "gtol": 1e-2,
            "maxcor": 30,
        }
        bounds = self.shape.bounds(self.series)
        optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return best


def fit(series: Series, starts: Sequence[Candidate]) -> Fitted:
    """Maximise the evidence of one kernel from several starts."""
    objective, n = Objective(series, starts[0]), len(series.y)
    # BLAS rounds differently on more threads, and the result must not depend on the executor.
    with one_blas_thread, np.errstate(all="ignore"):
        runs = [objective.maximise(start.flat(), _SHORT_RUN) for start in starts]
        value, flat, residuals = objective.maximise(max(runs, key=lambda run: run[0])[1], _LONG_RUN)
    log_evidence = float(value - n * np.log(series.sd))
    penalised = float(log_evidence - len(flat) * np.log(n) / 2)
    return Fitted(starts[0].moved(flat), log_evidence, penalised, residuals)
