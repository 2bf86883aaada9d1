"""The log evidence log N(y | mean, K + noise) in a graph, with the solvers' own gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable

from pmgp.algebra.points import InValues, Role
from pmgp.conditioning import likelihood
from pmgp.data.observed import note_evaluated
from pmgp.errors import InvalidKernelError
from pmgp.graphs.formula import Gradients, LogDensity, Shape
from pmgp.jit.arrays import all_finite, is_varying
from pmgp.jit.recording import is_recording
from pmgp.solvers.observations import Observations
from pmgp.solvers.options import PlannerOptions, kept_planner

Array = np.ndarray

# The positions of the `EvidenceInputs`.
_Y, _MEAN, _NOISE, _SCALE_PRIOR, _FIRST_SLOT = range(5)


@dataclass(frozen=True)
class Evidence(LogDensity):
    """Each replicate's log evidence, (k,), from the flat `EvidenceInputs`.

    Parameter values that give no valid covariance give −inf.
    """

    options: PlannerOptions

    @classmethod
    def of(cls, options: PlannerOptions, inputs: Sequence[Variable]) -> Variable:
        return cls(options)(*inputs)

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [shapes[_Y][:1]]

    why_no_gradient = "With an approximate solver, the inputs must stay fixed."

    def has_gradient(self, place: int, is_data: bool) -> bool:
        return place - _FIRST_SLOT not in self.options.fixed_slots

    def _observations(self, arrays: Sequence[Array]) -> Observations:
        observations = Observations.of(self.options.form, arrays)
        if is_recording() and not is_varying(observations.y):
            note_evaluated(observations.y)
        return observations

    def values(self, *arrays: Array) -> Sequence[Array]:
        planner = kept_planner(self.options, frozenset())
        return [likelihood.log_evidence(planner, self._observations(arrays))]

    def score(
        self, arrays: Sequence[Array], wanted: frozenset[int], weights: Array | None = None
    ) -> tuple[Array, Gradients]:
        observations, mean = self._observations(arrays), arrays[_MEAN]
        slots = frozenset(place - _FIRST_SLOT for place in wanted if place >= _FIRST_SLOT)
        in_values: InValues = "total" if _MEAN in wanted else "none"
        if _Y in wanted or (_MEAN in wanted and mean.shape[1] > 1):
            in_values = "rows"
        planner = kept_planner(self.options, slots)
        weights = np.ones(1) if weights is None else weights
        scored = likelihood.score(planner, observations, slots, weights, in_values)
        found = {_FIRST_SLOT + slot: each for slot, each in scored.by_slot.items()}
        found |= {_Y: scored.by_residuals, _NOISE: scored.by_noise}
        found[_SCALE_PRIOR] = scored.by_scale_prior
        if _MEAN in wanted:
            broadcast = tuple(axis for axis in (0, 1) if mean.shape[axis] == 1)
            found[_MEAN] = -scored.by_residuals.sum(axis=broadcast, keepdims=True)
        if not all(all_finite(found[place]) for place in wanted):
            raise InvalidKernelError("The gradient is not finite.")
        return scored.log_evidence, found

    def scale_of(self, arrays: Sequence[Array], place: int) -> Array:
        sizes = np.abs(arrays[place])
        if place in (_Y, _MEAN):
            return np.array(np.nanstd(arrays[_Y] - arrays[_MEAN]) or 1.0)
        if place < _FIRST_SLOT or self.options.form.roles[place - _FIRST_SLOT] is Role.PARAMETER:
            return np.where(sizes > 0, sizes, 1e-3 * (sizes.max() or 1.0))
        spread = arrays[place].std(axis=0) / np.sqrt(len(sizes))
        return np.where(spread > 0, spread, 1e-2 * (sizes.max() or 1.0))
