"""Held-out rows under a likelihood, from the posterior of f given the kept rows alone.

The sites of the whole fit have seen every row, so none of them is carried over to a fold.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pmgp.algebra.covariance import diagonal
from pmgp.algebra.points import Points, Target
from pmgp.conditioning.conditioned import BatchSolver, Conditioned
from pmgp.conditioning.held_out import MOST_RECORDED_ROWS
from pmgp.conditioning.products import rows_as_new_points
from pmgp.graphs.evaluator import Evaluator
from pmgp.jit.replayed import Replayed
from pmgp.likelihoods import cavities
from pmgp.likelihoods.observation_model import (
    DrawJob,
    ObservationModel,
    Omitted,
    Predicted,
    Problem,
    Values,
)
from pmgp.solvers.observations import Batch
from pmgp.solvers.planner import Planner

Array = np.ndarray


class Fold(NamedTuple):
    """The observed rows in some `order`, less a `removed` stretch, predict the `held` rows."""

    order: Array
    removed: slice
    held: Array

    @property
    def kept(self) -> Array:
        return np.sort(np.delete(self.order, self.removed))


class Refits(NamedTuple):
    """One draw's results for some folds. Their held rows lie end to end."""

    mean: Array  # of f, at the held rows
    variance: Array
    # The log evidence of each fold's kept rows, and last of all the rows, or unbiased estimates of
    # them up to a shared factor.
    log_evidence: Array


def replayed_folds(
    refit: Callable[..., Sequence[Array]], folds: Sequence[Fold], varying: Sequence[int], calls: int
) -> list[Replayed]:
    """Return `refit(fold, *arrays)` for each fold. Each has its own recording, if all fit."""
    fit_in_memory = sum(len(fold.kept) for fold in folds) <= MOST_RECORDED_ROWS
    return [Replayed(partial(refit, fold), varying, calls * fit_in_memory) for fold in folds]


def predicted_f(
    planner: Planner, points: Points, kept: Array, noise: Array, residuals: Array, held: Array
) -> tuple[Array, Array]:
    """Return the mean and the variance of the kernel's terms at some rows, given other rows."""
    new, terms = rows_as_new_points(points).take(held), planner.form.terms
    if not len(held) or not len(kept):
        return np.zeros(len(held)), diagonal(terms, new) if len(held) else np.zeros(0)
    system = BatchSolver(
        planner, Batch(slice(None), None, points.take(kept), noise, residuals[:, None])
    )
    means, variances = system.predict(Target(new, frozenset(x.index for x in terms)), "diagonal")
    return means[:, 0], np.maximum(variances, 0.0)


class RefittedModel(ObservationModel):
    """A model with a likelihood. Each fold takes a posterior of its own."""

    backtest_draws = 250

    @abstractmethod
    def refits(self, problem: Problem, values: Values, folds: Sequence[Fold]) -> DrawJob[Refits]:
        """Return the job that predicts f at each fold's held rows."""

    @abstractmethod
    def leave_rows_out(
        self, problem: Problem, values: Values, omitted: Omitted
    ) -> DrawJob[Predicted]:
        """Return the job that predicts each row from the others, with no refit."""

    def leave_out(
        self, problem: Problem, values: Values, omitted: Omitted, group_of: Array | None = None
    ) -> DrawJob[Predicted]:
        if group_of is None:
            return self.leave_rows_out(problem, values, omitted)
        order = _observed_rows(problem, values, group_of)
        ends = np.searchsorted(group_of[order], np.arange(group_of.max() + 2))
        stretches = [slice(*each) for each in itertools.pairwise(ends)]
        groups = np.flatnonzero(np.diff(ends))
        folds = [Fold(order, stretches[group], order[stretches[group]]) for group in groups]
        scoring = _Scoring(self, problem, values, folds, lambda draw: _at(omitted(draw), order))

        def job(conditioned: Conditioned, draw: int) -> Predicted:
            found, evidence, gains = scoring(conditioned, draw)
            joint = np.full((1, len(stretches)), np.nan)
            joint[0, groups] = evidence[-1] - evidence[:-1] + np.add.reduceat(gains, ends[groups])
            return _by_row(found, order, conditioned.n)._replace(log_density=joint)

        return job

    def one_step(
        self, problem: Problem, values: Values, omitted: Omitted, times: Array, skipped: int = 0
    ) -> DrawJob[Predicted]:
        order = _observed_rows(problem, values, times)
        folds = [Fold(order, slice(i, None), order[i : i + 1]) for i in range(skipped, len(order))]
        held = order[skipped:]
        scoring = _Scoring(self, problem, values, folds, lambda draw: _at(omitted(draw), held))

        def job(conditioned: Conditioned, draw: int) -> Predicted:
            found, evidence, gains = scoring(conditioned, draw)
            if self.f is not None:
                # A draw of f stands for the earlier rows only with its weight, and these densities
                # multiply up to that.
                found = found._replace(log_density=(np.diff(evidence) + gains)[None])
            return _by_row(found, held, conditioned.n)

        return job

    def forecast(
        self,
        problem: Problem,
        values: Values,
        omitted: Omitted,
        times: Array,
        windows: Array,
        targets: list[Array],
    ) -> DrawJob[tuple[Predicted, Array]]:
        order = _observed_rows(problem, values, times)
        starts = np.searchsorted(times[order], windows[:, 0], side="right")
        folds = [Fold(order, slice(i, None), rows) for i, rows in zip(starts, targets, strict=True)]
        scoring = _Scoring(self, problem, values, folds, omitted)
        return lambda conditioned, draw: scoring(conditioned, draw)[:2]


def _observed_rows(problem: Problem, values: Values, key: Array) -> Array:
    """Return the observed rows, in the order of their keys and then of the data."""
    [y] = Evaluator([problem.y], values.fixed, values.drawn)(0)
    seen = np.flatnonzero(~np.isnan(y))
    return seen[np.argsort(key[seen], kind="stable")]


def _at(variance: Array, rows: Array) -> Array:
    return variance if len(variance) == 1 else variance[rows]


def _by_row(found: Predicted, rows: Array, n: int) -> Predicted:
    whole = np.full((4, 1, n), np.nan)
    whole[:, :, rows] = found
    return Predicted(*whole)


class _Scoring:
    """Integrates each held row's likelihood against the Gaussian for its f."""

    def __init__(
        self,
        model: RefittedModel,
        problem: Problem,
        values: Values,
        folds: Sequence[Fold],
        omitted: Omitted,
    ) -> None:
        outcome = model.require_outcome("Holding out rows")
        self.refits, self.omitted = model.refits(problem, values, folds), omitted
        self.likelihood, self.held = outcome.rows, [fold.held for fold in folds]
        graphs = outcome.rows.parameters(problem.y, outcome.inputs)
        self.parameters = Evaluator(graphs, values.fixed, values.drawn)

    def __call__(self, conditioned: Conditioned, draw: int) -> tuple[Predicted, Array, Array]:
        """Return the predictions, the evidences, and what omitted variance adds to each density."""
        mean, variance, evidence = self.refits(conditioned, draw)
        parameters, wider = self.parameters(draw), variance + self.omitted(draw)
        density = before = self._densities(parameters, mean, variance, conditioned.n)
        if np.any(wider != variance):
            density = self._densities(parameters, mean, wider, conditioned.n)
        fields = np.array([mean, np.sqrt(wider), np.full_like(mean, np.inf), density])
        return Predicted(*fields[:, None]), evidence, density - before

    def _densities(self, parameters: list[Array], mean: Array, variance: Array, n: int) -> Array:
        if self.likelihood.checked.is_elementwise:
            rows = np.concatenate(self.held)
            own = [each if len(each) == 1 else each[rows] for each in parameters]
            return cavities.log_predictive(self.likelihood, own, cavities.Normal(mean, variance))
        return np.concatenate(list(self._fold_by_fold(parameters, np.array([mean, variance]), n)))

    def _fold_by_fold(self, parameters: list[Array], moments: Array, n: int) -> Iterator[Array]:
        """A user's own Op may take only vectors of all the rows."""
        ends = np.cumsum([len(rows) for rows in self.held])
        for rows, own in zip(self.held, np.split(moments, ends[:-1], axis=1), strict=True):
            whole = np.full((2, n), np.nan)
            whole[:, rows] = own
            if len(rows):
                yield cavities.log_predictive(self.likelihood, parameters, cavities.Normal(*whole))[
                    rows
                ]
