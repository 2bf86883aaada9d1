"""The observation model of `ConjugateGP`: y is f plus Gaussian noise, so y is its own site."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from pytensor.tensor import TensorVariable

from pmgp.conditioning import held_out
from pmgp.conditioning.conditioned import Conditioned
from pmgp.likelihoods.observation_model import (
    DrawJob,
    ObservationModel,
    Predicted,
    Problem,
    Values,
)
from pmgp.solvers.observations import EvidenceInputs

Array = np.ndarray


class GaussianModel(ObservationModel):
    noise_is_additive = True

    def sites(self, problem: Problem) -> EvidenceInputs[TensorVariable]:
        return problem.prior

    def evidence(self, problem: Problem, values: Values) -> DrawJob[Array]:
        return _evidence_terms

    def leave_out(
        self, problem: Problem, values: Values, group_of: Array | None = None
    ) -> DrawJob[Predicted]:
        if group_of is None:
            return partial(_predicted, held_out.leave_one_out)
        return partial(_predicted, partial(held_out.leave_groups_out, group_of=group_of))

    def one_step(self, problem: Problem, values: Values, times: Array) -> DrawJob[Predicted]:
        return partial(_predicted, partial(held_out.one_step, times=times))


def _evidence_terms(conditioned: Conditioned, draw: int) -> Array:
    quadratic, log_determinant, n = conditioned.evidence_terms()
    density = conditioned.observations.log_evidence
    constant = density(np.zeros_like(quadratic), 0.0, n)
    fit = density(quadratic, 0.0, n) - constant
    total = density(quadratic, log_determinant, n)
    return np.sum([total, fit, -0.5 * log_determinant, constant], axis=1)


def _predicted(
    predict: Callable[[Conditioned], held_out.Held], conditioned: Conditioned, draw: int
) -> Predicted:
    error, *rest = predict(conditioned)
    return Predicted(conditioned.observations.y - error, *rest)
