"""The observation model of `LaplaceGP`, and the measure of its error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
from pytensor.tensor import TensorVariable

from pmgp.algebra.covariance import diagonal
from pmgp.conditioning import held_out
from pmgp.conditioning.conditioned import Conditioned
from pmgp.conditioning.products import rows_as_new_points
from pmgp.graphs.evaluator import Evaluator
from pmgp.likelihoods import cavities
from pmgp.likelihoods.cavities import Normal
from pmgp.likelihoods.laplace import LaplaceInputs, LaplaceSites, Sites, laplace_inputs
from pmgp.likelihoods.laplace_refits import LaplaceRefits
from pmgp.likelihoods.observation_model import (
    ApproximationError,
    DrawJob,
    Omitted,
    Predicted,
    Problem,
    Values,
)
from pmgp.likelihoods.outcome import Outcome
from pmgp.likelihoods.refits import Fold, Refits, RefittedModel
from pmgp.solvers.observations import EvidenceInputs

Array = np.ndarray

LAPLACE_COST = (
    "Laplace's approximation: a gradient takes about 10 times as long as one of the solver's."
)
# A site this much wider than the prior tells other rows nothing, and subtracts without much loss.
_WIDEST = 1e7
# A mean this near the mode, in sds, shows a skew that widens the posterior by under 1%.
_SLIGHT_SHIFT = 0.1
_SKEW_ENTRIES = 2**18


def inputs_at_mean(problem: Problem, outcome: Outcome) -> LaplaceInputs:
    """Return the inputs of a search for the mode that starts at the prior's mean."""
    variance = problem.structure.mean_variance(problem.X)
    return laplace_inputs(problem.prior, variance, outcome.rows, problem.y, outcome.inputs)


@dataclass(frozen=True, eq=False)
class LaplaceModel(RefittedModel):
    """f is integrated out. Its posterior is the Gaussian of `LaplaceSites`."""

    outcome: Outcome
    attrs: ClassVar[dict[str, str]] = {"approximation": "Laplace"}
    room_for_sites = 2**27

    def _sites(self, problem: Problem) -> Sites:
        formula = LaplaceSites(problem.options, self.outcome.rows)
        return Sites(*formula(*inputs_at_mean(problem, self.outcome).flat()))

    def sites(self, problem: Problem) -> EvidenceInputs[TensorVariable]:
        sites, prior = self._sites(problem), problem.prior
        return prior._replace(y=sites.values[None], noise=prior.noise + sites.variances)

    def evidence(self, problem: Problem, values: Values) -> DrawJob[Array]:
        terms = Evaluator([self._sites(problem).evidence_terms], values.fixed, values.drawn)
        return partial(_evidence_terms, terms)

    def leave_rows_out(
        self, problem: Problem, values: Values, omitted: Omitted
    ) -> DrawJob[Predicted]:
        return partial(_ByRow(self, problem, values).left_out, omitted)

    def refits(self, problem: Problem, values: Values, folds: Sequence[Fold]) -> DrawJob[Refits]:
        formula = LaplaceSites(problem.options, self.outcome.rows)
        return LaplaceRefits(formula, inputs_at_mean(problem, self.outcome), values, folds)

    def with_rows(self, outcome: Outcome | None, n: int) -> LaplaceModel:
        return LaplaceModel(outcome or self.outcome)

    def error(self, problem: Problem, values: Values) -> DrawJob[ApproximationError]:
        return _ByRow(self, problem, values).error

    def note(self, problem: Problem) -> str:
        return "approximate, by Laplace"

    def explain(self, problem: Problem, solver: str) -> str:
        return f"{LAPLACE_COST}\n{solver}"


def _evidence_terms(terms: Evaluator, conditioned: Conditioned, draw: int) -> Array:
    [found] = terms(draw)
    return np.array([found.sum(), *found, 0.0])


class _ByRow:
    """Work on each row's cavity, in which the other rows are their sites."""

    def __init__(self, model: LaplaceModel, problem: Problem, values: Values) -> None:
        sites, self.likelihood = model._sites(problem), model.outcome.rows
        parameters = self.likelihood.parameters(problem.y, model.outcome.inputs)
        graphs = [sites.mean, sites.variances, sites.weights, problem.prior.noise, *parameters]
        self.values = Evaluator(graphs, values.fixed, values.drawn)

    def left_out(self, omitted: Omitted, conditioned: Conditioned, draw: int) -> Predicted:
        mean, S, weights, white, *parameters = self.values(draw)
        cavity = _SiteRegression(conditioned, white).fitted(mean, S, weights)[0]
        return cavities.left_out(self.likelihood, parameters, cavity, mean, omitted(draw))

    def error(self, conditioned: Conditioned, draw: int) -> ApproximationError:
        """Return how far one parallel sweep of expectation propagation moves each row.

        That takes the rows one at a time, so the variance that their joint skew adds is added.
        """
        mean, fitted, weights, white, *parameters = self.values(draw)
        regression = _SiteRegression(conditioned, white)
        cavity, before = regression.fitted(mean, fitted, weights)
        matched = cavities.tilted(self.likelihood, parameters, cavity, mean)[1]
        S = 1 / np.maximum(1 / matched.variance - 1 / cavity.variance, 1 / regression.widest)
        values = matched.mean + S * (matched.mean - cavity.mean) / cavity.variance
        after, seen = regression.given(values, S)[1], ~np.isnan(cavity.mean)
        sd, slope = np.sqrt(np.where(seen, before.variance, 0.0)), self.likelihood.weight_slope
        third = -sum(slope(mean + side * sd, *parameters)[0] for side in (-1, 1)) / 2
        added = regression.joint_skew(np.nan_to_num(third + 0 * sd), fitted, before.variance)
        return ApproximationError(
            ((after.mean - before.mean) / np.sqrt(before.variance))[seen],
            0.5 * np.log((after.variance[seen] + added) / before.variance[seen]),
        )


class _SiteRegression:
    """One draw's prior, conditioned on any sites. `white` is the variance of its white terms."""

    def __init__(self, conditioned: Conditioned, white: Array) -> None:
        self.planner, self.data, self.white = conditioned.planner, conditioned.observations, white
        variance = diagonal(conditioned.terms, self.data.points).mean() + white.mean()
        self.widest, self.seen = _WIDEST * variance, ~np.isnan(self.data.y[0])

    def _conditioned(self, y: Array, S: Array) -> Conditioned:
        y, noise = np.where(self.seen, y, np.nan), self.white + np.where(self.seen, S, 1.0)
        return Conditioned(self.planner, replace(self.data, y=y[None], noise=noise))

    def given(self, y: Array, S: Array) -> tuple[Normal, Normal]:
        """Return each row's cavity and its posterior, for sites with these values and variances."""
        held = held_out.leave_one_out(self._conditioned(y, S))
        variance = np.maximum(held.scale[0] ** 2 - S, 1e-16 * S)
        share = S / (S + variance)
        posterior = Normal(y - share * held.error[0], share * variance)
        return Normal(y - held.error[0], variance), posterior

    def fitted(self, mean: Array, S: Array, weights: Array) -> tuple[Normal, Normal]:
        """Return `given` for the sites with this posterior mean, K `weights` above the prior's."""
        S = np.minimum(S, self.widest)
        cavity, posterior = self.given(np.zeros_like(S), S)
        cavity = cavity._replace(mean=mean - cavity.variance * weights)
        return cavity, posterior._replace(mean=mean)

    def joint_skew(self, third: Array, S: Array, variance: Array) -> Array:
        """Return what pairs of rows add to each observed row's variance, from some seeded draws.

        To second order that is Σᵢⱼ l‴ⱼ Σⱼₖ² l‴ₖ Σₖᵢ / 2, summed over j ≠ k. With the terms j = k it
        is the variance of Σ (l‴ d²/2) for deviations d of the posterior. Random signs leave those.
        `third` is each row's l‴, averaged over one sd on either side.
        """
        conditioned = self._conditioned(self.data.mean[0], np.minimum(S, self.widest))
        [solving], third, variance = (
            conditioned.batch_solvers,
            third[self.seen],
            variance[self.seen],
        )
        noise = solving.batch.noise[:, None]

        def times_covariance(R: Array) -> Array:
            R = np.ascontiguousarray(noise * R)
            return R - noise * solving.run(lambda solver: solver.solve(R))

        shift = times_covariance((third * variance / 2)[:, None])[:, 0]
        if np.mean(shift**2 / variance) < _SLIGHT_SHIFT**2:
            return np.zeros_like(variance)
        rng, terms = np.random.default_rng(0), frozenset(term.index for term in conditioned.terms)
        count = int(np.clip(_SKEW_ENTRIES // len(S), 8, 200))
        d = conditioned.draw(rows_as_new_points(self.data.points), [terms], [], count, rng)[0, :, 0]
        squares = third[:, None] * d.T[self.seen] ** 2 / 2
        squares -= squares.mean(axis=1, keepdims=True)
        total, own = (
            times_covariance(squares * signs).var(axis=1, ddof=1)
            for signs in (1.0, rng.choice([-1.0, 1.0], squares.shape))
        )
        return np.maximum(total - own, 0.0)
