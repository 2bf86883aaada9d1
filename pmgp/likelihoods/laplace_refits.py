"""Laplace's approximation afresh on each fold's kept rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from pmgp.algebra.points import Points
from pmgp.conditioning.conditioned import Conditioned
from pmgp.graphs.evaluator import Evaluator
from pmgp.likelihoods.laplace import LaplaceInputs, LaplaceSites, Sites
from pmgp.likelihoods.observation_model import Values
from pmgp.likelihoods.refits import Fold, Refits, predicted_f, replayed_folds
from pmgp.solvers.options import kept_planner

Array = np.ndarray


class LaplaceRefits:
    """For one draw, f at each fold's held rows given its kept ones.

    Each search for a mode starts from the whole fit's mean, and runs until that is forgotten.
    """

    def __init__(
        self, formula: LaplaceSites, inputs: LaplaceInputs, values: Values, folds: Sequence[Fold]
    ) -> None:
        whole = Sites(*formula(*inputs.flat()))
        graphs = [*inputs._replace(start=whole.mean).flat(), whole.evidence_terms]
        self.values = Evaluator(graphs, values.fixed, values.drawn)
        varying = [place for place in self.values.varying if place < len(graphs) - 1]
        self.folds = replayed_folds(partial(_refit, formula), folds, varying, values.count)

    def __call__(self, conditioned: Conditioned, draw: int) -> Refits:
        *arrays, whole = (np.asarray(each, float) for each in self.values(draw))
        means, variances, evidence = zip(*(fold(*arrays) for fold in self.folds), strict=True)
        return Refits(np.hstack(means), np.hstack(variances), np.hstack([*evidence, whole.sum()]))


def _refit(formula: LaplaceSites, fold: Fold, y: Array, *others: Array) -> list[Array]:
    """Return the mean and the variance of f at the held rows, and the kept rows' log evidence."""
    kept, held, form = fold.kept, fold.held, formula.options.form
    mean, white = np.broadcast_to(others[0][0], y.shape), np.broadcast_to(others[1], y.shape)
    points = Points(others[4 : 4 + len(form.roles)], form.roles)
    noise = residuals = evidence = np.zeros(1)
    if len(kept):
        fewer = np.full(len(y), np.nan)
        fewer[kept] = y[kept]
        sites = Sites(*formula.values(fewer, *others))
        noise, residuals = (white + sites.variances)[kept], (sites.values - mean)[kept]
        evidence = sites.evidence_terms
    shift, variance = predicted_f(
        kept_planner(formula.options), points, kept, noise, residuals, held
    )
    return [mean[held] + shift, variance + white[held], evidence.sum(keepdims=True)]
