"""Fits an approximation to its data: its distance to the lengthscales, and its size to its error.

A quick fit on some of the rows gives the hyperparameters. At those, ever costlier settings are set
beside the exact solver until one is close enough. All of it follows from the model and its data.
"""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pmgp.binding.regression import Regression
from pmgp.conditioning.discrepancy import LIMITS, Results, on_rows
from pmgp.conditioning.prior import draw_prior
from pmgp.errors import ApproximationWarning, TooLargeError, warn
from pmgp.gp.ops.evidence import Evidence
from pmgp.graphs.evaluator import Evaluator, Values, unknowns
from pmgp.graphs.formula import FAILURES
from pmgp.graphs.typical import central_values, initial_values
from pmgp.likelihoods.laplace import LaplaceEvidence, LaplaceSites, Sites
from pmgp.likelihoods.laplace_model import inputs_at_mean
from pmgp.likelihoods.outcome import Outcome
from pmgp.likelihoods.pilot import most_probable
from pmgp.solvers.choice import REFERENCE, Requested, approximation_of
from pmgp.solvers.observations import Observations
from pmgp.solvers.planner import Planner

Array = np.ndarray

# Up to `_ALL_ROWS`, every row is used. Beyond, `_SOME_ROWS` near ones, and as many from all over.
_ALL_ROWS, _SOME_ROWS, _HELD_ROWS, _MOST_FITS = 2500, 2000, 300, 3
# A site this many times as wide as the prior says nothing.
_WIDEST = 1e6
# Less noise than this share of the variance would take the exact solver into double-doubles.
_LEAST_NOISE = 1e-7
# Where no setting meets its share, a costlier one must be this many times as close to be taken.
_GAIN = 1.3


def with_fitted_neighbours(
    regression: Regression, outcome: Outcome | None = None
) -> tuple[Regression, Values | None]:
    """Return the regression with its final solver, and the values that the quick fit found."""
    if not regression.options.method.approximation or unknowns([regression.y, regression.prior.X]):
        return regression, None
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            solver, values, problems = _QuickFit(regression, outcome).run()
            solver, shares = _close_enough(regression, solver, problems, outcome is None)
    except FAILURES:  # The checks that follow say what is wrong with the model.
        return regression, None
    if shares.max() > 1 and solver.neighbors is None:
        means, sds, _ = shares * LIMITS
        warn(
            f"No number of neighbors suffices for these data. With {solver.count}, means are off "
            f"by {means:.2f} sd and sds by {sds:.0%}. The field is too smooth for pmgp.Vecchia: "
            'use a Matern32 or Matern52, pmgp.cov.HilbertSpace or solver="auto". To accept the '
            "error, pass neighbors=.",
            ApproximationWarning,
        )
    return regression.observed_by(regression.observation, solver=solver), values


class _QuickFit:
    def __init__(self, regression: Regression, outcome: Outcome | None) -> None:
        self.regression, self.outcome, self.form = regression, outcome, regression.structure.form
        self.method = approximation_of(regression.solver)
        graphs = [*regression.prior.flat(), *(outcome.inputs if outcome else ())]
        self.values: Values = central_values(graphs, initial_values(regression.model))

    def _prior(self) -> Observations:
        return Observations.of(self.form, Evaluator(self.regression.prior.flat(), self.values)())

    def _subsets(self, solver: Requested, data: Observations) -> list[Array]:
        """Return rows in an order that their order in the data does not affect."""
        coordinates = approximation_of(solver).coordinates(
            self.form.terms, data.points, data.points
        )
        seen = np.flatnonzero(np.isfinite(data.y).any(axis=0))
        seen = np.random.default_rng(0).permutation(seen[np.lexsort(coordinates[seen].T)])
        if len(seen) <= _ALL_ROWS:
            return [seen]
        distances = np.linalg.norm(coordinates[seen] - coordinates[seen[0]], axis=1)
        return [seen[np.sort(np.argsort(distances, kind="stable")[:_SOME_ROWS])], seen[:_SOME_ROWS]]

    def _fit(self, solver: Requested, rows: Array, climbs: bool) -> Observations:
        """Move the values to those that suit these rows, and return their Gaussian regression."""
        regression, terms = self.regression, self.form.terms
        data = self._prior()
        hidden = np.where(np.isin(np.arange(len(data.points)), rows), 0.0, np.nan)
        method = approximation_of(solver)
        options = replace(regression.options, solver=method.quick(terms, on_y=not self.outcome))
        if self.outcome is None:
            prior = regression.prior._replace(y=regression.prior.y + hidden)
            evidence = Evidence.of(options, prior.flat()).sum()
        else:
            inputs = inputs_at_mean(regression, self.outcome)
            flat = inputs._replace(y=inputs.y + pt.constant(hidden)).flat()
            evidence = LaplaceEvidence(options, self.outcome.rows, rough=True)(*flat)[0]
        if climbs:
            self.values = most_probable(regression.model, evidence, self.values)
            data = self._prior()
        if self.outcome is None:
            return data
        sites = Sites(*LaplaceSites(options, self.outcome.rows, rough=True)(*flat))
        f, S, weights = Evaluator([sites.mean, sites.variances, sites.weights], self.values)()
        S = np.minimum(S, _WIDEST * sum(map(data.points.scale, terms)))
        return replace(data, y=(f + S * weights + hidden)[None], noise=data.noise + S)

    def run(self) -> tuple[Any, Values, list[Observations]]:
        """Return the setting, the values, and small regressions that are like the whole one."""
        solver, terms, whole = self.regression.solver, self.form.terms, self._prior()
        for _ in range(_MOST_FITS):
            subsets = self._subsets(solver, whole)
            data = self._fit(solver, np.concatenate(subsets), bool(self.values))
            problems = [on_rows(data, rows) for rows in subsets]
            noise = 1 / np.mean(1 / problems[-1].noise)
            earlier, solver = solver, self.method.layout_at(terms, data.points, noise)
            if not self.values or not solver.is_far_from(earlier):
                break
        if len(problems) > 1:
            # With as little noise as all the rows leave together, these stand for the wide scales.
            thin, rng = problems[1], np.random.default_rng(0)
            noise = thin.noise * _SOME_ROWS / np.isfinite(whole.y).any(axis=0).sum()
            planner = Planner(self.form, solver)
            f = draw_prior(planner, terms, thin.points, planner.harmonics(thin.points), 1, rng)
            y = f.T + np.sqrt(noise) * rng.standard_normal(len(f))
            problems[1] = Observations(y, np.zeros((1, 1)), noise, np.zeros(0), thin.points)
        return solver, self.values, problems


def _close_enough(
    regression: Regression, solver: Requested, problems: list[Observations], is_gaussian: bool
) -> tuple[Any, Array]:
    """Return the cheapest setting that is close enough, and its errors as shares of the limits."""
    form, n = regression.structure.form, len(problems[0].points)
    method = approximation_of(solver)
    candidates, held = (
        method.candidates(form.terms, problems[0], is_gaussian),
        min(_HELD_ROWS, n // 8),
    )
    best = candidates[0][0], np.full(3, np.inf)
    if len(candidates) == 1 or not held:
        return best[0], np.zeros(3)
    exact = []
    for data in problems:
        least = _LEAST_NOISE * sum(map(data.points.scale, method.approximated(form.terms)))
        kept = on_rows(replace(data, noise=np.maximum(data.noise, least)), np.arange(held, n))
        exact.append(Results(form, REFERENCE.setting, kept, data.points.take(np.arange(held))))
    # Where the noise is above what the data leave of f's variance, distant rows still count. On y
    # the errors would then be alike over wide regions, and add up in a total.
    if np.median(problems[0].noise) > exact[0].variance:
        candidates = method.candidates(form.terms, problems[0], is_gaussian=False)
        best = candidates[0][0], best[1]
    for setting, allowed in candidates:
        shares = np.zeros(3)
        with suppress(TooLargeError, *FAILURES):
            for each in (
                y for x in exact for y in Results(form, setting, x.data, x.new).against(x)
            ):
                if not np.all((shares := np.maximum(shares, each.shares)) < allowed):
                    break
            else:
                return setting, shares
            best = (setting, shares) if _GAIN * shares.max() < best[1].max() else best
    return best
