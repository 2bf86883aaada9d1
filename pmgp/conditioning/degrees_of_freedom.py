"""Each term's effective degrees of freedom: the trace of Kⱼ K⁻¹."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pmgp.algebra.form import Form
from pmgp.algebra.points import Points, Role
from pmgp.conditioning import likelihood
from pmgp.conditioning.conditioned import Conditioned
from pmgp.jit.arrays import pinned
from pmgp.solvers.observations import Observations
from pmgp.solvers.planner import Planner

Array = np.ndarray


class DegreesOfFreedom:
    """The trace is the derivative of log det K in the logarithm of the term's scale.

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

    def __call__(self, conditioned: Conditioned) -> tuple[list[Array], Array]:
        """Return each term's trace, and the diagonal of K⁻¹ summed over the rows of each noise.

        Both are averages over the replicates.
        """
        added = max(system.with_final_jitter().added for system in conditioned.batch_solvers)
        data, k = conditioned.observations, conditioned.k
        scales = [(data.points.scale(term) * np.ones(1)).reshape(()) for term in self.terms]
        points = Points([*data.points.values, *scales], self.planner.form.roles)
        zeros = np.where(pinned(np.isnan(data.y)), np.nan, 0.0)
        at_zero = Observations(zeros, np.zeros((1, 1)), data.noise + added, np.zeros(0), points)
        found = likelihood.score(self.planner, at_zero, frozenset(self.slots), np.ones(k))
        slopes = (found.by_slot[slot] for slot in self.slots)
        traces = [-2 / k * scale * slope for scale, slope in zip(scales, slopes, strict=True)]
        return traces, -2 / k * found.by_noise
