"""Pareto-smoothed importance weights, 1 / p(held-out y | draw), for hyperparameter draws."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pmgp.errors import warn
from pmgp.posterior import Posterior, access
from pmgp.posterior.execution import Execution
from pmgp.posterior.validation.reweighting import largest_good_k, smoothed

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


def smoothed_weights(post: Posterior, removed: Array, progressbar: bool) -> Weights:
    """Return the weights that remove data whose log likelihood is `removed`: (draws, terms)."""
    count, terms = removed.shape
    if count == 1:
        return Weights(np.zeros_like(removed), None, None)
    logs, pareto_k, r_eff = (
        np.empty_like(removed),
        np.empty(terms),
        access.relative_efficiency(post),
    )
    with Execution(progressbar).showing("Reweighting ...") as execution:
        for term, own in enumerate(removed.T):
            logs[:, term], pareto_k[term] = smoothed(own, r_eff)
            execution.advance(1 / terms)
    return Weights(logs, pareto_k, largest_good_k(count))
