"""An approximate kernel's omitted variance at data rows that are predicted from other rows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pmgp.likelihoods.observation_model import Omitted
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict.omitted import OmittedVariance
from pmgp.posterior.terms.summands import whole

Array = np.ndarray


def _omitted(fit: Fit, rows: Array, least: Callable[[Array], Array]) -> Omitted:
    """Return the omitted variance at data rows, given the bounding box of their training rows.

    `least` maps inputs (n, p), with ∞ where y is missing, to the columnwise minimum over the
    training rows of each prediction.
    """
    if not fit.structure.approximate:
        return lambda draw: np.zeros(1)
    unseen = np.isnan(fit.observed).all(axis=0)[:, None]
    box = np.array([sign * least(np.where(unseen, np.inf, sign * fit.inputs)) for sign in (1, -1)])
    box[np.isinf(box)] = np.nan
    return OmittedVariance(fit, [whole(fit.regression)], fit.inputs[rows], box)


def omitted_without_own_group(fit: Fit, group_of: Array) -> Omitted:
    """Return the omitted variance at every row, given the rows of all the other groups."""

    def least(X: Array) -> Array:
        is_lowest = group_of[:, None] == group_of[X.argmin(axis=0)]
        return np.where(is_lowest, X.min(axis=0, where=~is_lowest, initial=np.inf), X.min(axis=0))

    return _omitted(fit, np.arange(fit.n), least)


def omitted_given_first(fit: Fit, rows: Array, order: Array, counts: Array) -> Omitted:
    """Return the omitted variance at some rows, each given the first `counts` rows in `order`."""

    def least(X: Array) -> Array:
        return np.minimum.accumulate(np.vstack([np.full(X.shape[1], np.inf), X[order]]))[counts]

    return _omitted(fit, rows, least)
