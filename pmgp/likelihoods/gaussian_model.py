"""The observation model of `ConjugateGP`: y is f plus Gaussian noise, so y is its own site."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from pytensor.tensor import TensorVariable

from pmgp.conditioning import held_out
from pmgp.conditioning.conditioned import Conditioned
from pmgp.conditioning.forecasts import evidence_before_and_after, forecast
from pmgp.conditioning.jobs import ArrayJob, OneArray
from pmgp.likelihoods.observation_model import (
    DrawJob,
    Extended,
    ObservationModel,
    Omitted,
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
        self, problem: Problem, values: Values, omitted: Omitted, group_of: Array | None = None
    ) -> DrawJob[Sequence[Array]]:
        predict: Callable[..., held_out.HeldOut] = held_out.leave_one_out
        if group_of is not None:
            predict = partial(held_out.leave_groups_out, group_of=group_of)
        return ArrayJob(partial(_predicted, predict), [OneArray(omitted)])

    def one_step(
        self, problem: Problem, values: Values, omitted: Omitted, times: Array, skipped: int = 0
    ) -> DrawJob[Predicted]:
        in_turn = partial(held_out.one_step, times=times)
        return lambda conditioned, draw: _predicted(in_turn, conditioned, [omitted(draw)])

    def forecast(
        self,
        problem: Problem,
        values: Values,
        omitted: Omitted,
        times: Array,
        windows: Array,
        targets: list[Array],
    ) -> DrawJob[tuple[Predicted, Array]]:
        def job(conditioned: Conditioned, draw: int) -> tuple[Predicted, Array]:
            (error, *rest), evidence = forecast(conditioned, times, windows, targets, omitted(draw))
            y = conditioned.observations.y[:, np.concatenate(targets)]
            return Predicted(y - error, *rest), evidence

        return job

    def extend(self, problem: Problem, values: Values, old: int) -> DrawJob[Extended]:
        return lambda conditioned, draw: Extended(*evidence_before_and_after(conditioned, old))


def _evidence_terms(conditioned: Conditioned, draw: int) -> Array:
    quadratic, log_determinant, n = conditioned.evidence_terms()
    density = conditioned.observations.log_evidence
    constant = density(np.zeros_like(quadratic), 0.0, n)
    fit = density(quadratic, 0.0, n) - constant
    total = density(quadratic, log_determinant, n)
    return np.sum([total, fit, -0.5 * log_determinant, constant], axis=1)


def _predicted(
    predict: Callable[..., held_out.HeldOut], conditioned: Conditioned, omitted: list[Array]
) -> Predicted:
    error, *rest = predict(conditioned, omitted=omitted[0])
    return Predicted(conditioned.observations.y - error, *rest)
