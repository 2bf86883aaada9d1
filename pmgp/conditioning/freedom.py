"""Each term's effective degrees of freedom: the trace of Kⱼ K⁻¹."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pmgp.algebra.form import Form, Role
from pmgp.algebra.points import Points
from pmgp.conditioning import likelihood
from pmgp.conditioning.conditioned import Conditioned
from pmgp.solvers.observations import Observations
from pmgp.solvers.planner import Planner

Array = np.ndarray


class Freedom:
    """The trace is the slope of log det K in the logarithm of the term's scale.

    So any solver's gradient gives it, once each term has a scale of its own.
    """

    def __init__(self, planner: Planner) -> None:
        self.terms, first = planner.form.terms, len(planner.form.roles)
        self.slots = range(first, first + len(self.terms))
        form = Form(
            tuple(replace(t, scale=slot) for t, slot in zip(self.terms, self.slots, strict=True)),
            (*planner.form.roles, *[Role.PARAMETER] * len(self.terms)),
        )
        self.planner = Planner(form, planner.method.setting, planner.varying | set(self.slots))

    def __call__(self, fit: Conditioned) -> tuple[Array, Array]:
        """Return each term's trace, and the diagonal of K⁻¹ summed over the rows of each noise.

        Both are averages over the replicates.
        """
        fit.evidence_terms()  # Settles any jitter.
        own, roles = fit.observations, self.planner.form.roles
        scales = np.array([own.points.scale(term) for term in self.terms], float)
        points = Points([*own.points.values, *map(np.array, scales)], roles)
        at_zero = Observations(
            0.0 * own.y, np.zeros((1, 1)), own.noise + fit.jitter[1], np.zeros(0), points
        )
        found = likelihood.score(self.planner, at_zero, frozenset(self.slots), np.ones(fit.k))
        slopes = np.array([found.by_slot[slot].item() for slot in self.slots])
        return -2 * scales * slopes / fit.k, -2 * found.by_noise / fit.k
