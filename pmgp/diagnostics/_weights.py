"""Pareto-smoothed weights, which take held-out data back out of the hyperparameter draws."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

from pmgp.errors import warn
from pmgp.posterior import Posterior, access
from pmgp.posterior.arviz import array_stats
from pmgp.posterior.execution import Execution

Array = np.ndarray


class Weights(NamedTuple):
    logs: Array  # (draws, terms), normalised over the draws
    pareto_k: Array | None  # (terms,); None if the hyperparameters are fixed
    good_k: float | None

    @property
    def unreliable(self) -> int:
        return 0 if self.pareto_k is None else int(np.sum(self.pareto_k > self.good_k))

    def warn_if_unreliable(self, way_out: str) -> None:
        if self.unreliable:
            warn(
                f"Pareto k is above {self.good_k:.2f} for {self.unreliable:,} of "
                f"{self.logs.shape[1]:,} terms: reweighting the hyperparameter draws cannot be "
                f"trusted there. See pareto_k. {way_out}"
            )


def _relative_efficiency(post: Posterior) -> float:
    """Return the hyperparameters' mean effective sample size for each draw, as ArviZ's loo does."""
    (chains, length), draws = access.draw_shape(post), access.hyperparameters(post).values()
    if chains == 1 or length < 4 or not draws:
        return 1.0
    sizes = [array_stats().ess(each, chain_axis=0, draw_axis=1, method="mean") for each in draws]
    return float(np.concatenate([np.ravel(each) for each in sizes]).mean() / (chains * length))


def smoothed_weights(post: Posterior, removed: Array, progressbar: bool) -> Weights:
    """Return the weights that remove data whose log likelihood is `removed`: (draws, terms)."""
    count, terms = removed.shape
    if count == 1:
        return Weights(np.zeros_like(removed), None, None)
    logs, pareto_k, r_eff = np.empty_like(removed), np.empty(terms), _relative_efficiency(post)
    with Execution(progressbar).showing("Reweighting ...") as execution:
        for term, own in enumerate(removed.T):
            logs[:, term], pareto_k[term] = _smoothed(own, r_eff)
            execution.advance(1 / terms)
    return Weights(logs, pareto_k, float(min(1 - 1 / np.log10(count), 0.7)))


def _smoothed(removed: Array, r_eff: float) -> tuple[Array, float]:
    if np.ptp(removed) <= 1e-10 * (1 + np.abs(removed).max()):
        # The hyperparameters do not touch this term, so equal weights are exact.
        return special.log_softmax(-removed), -np.inf
    try:
        with np.errstate(all="ignore"):
            logs, k = array_stats().psislw(removed, r_eff=r_eff)
    except (ValueError, IndexError):
        # The tail is too short or too tied to fit: the raw weights stand, unvouched for.
        return special.log_softmax(-removed), np.inf
    return logs, np.inf if np.isnan(k) else k
