"""The observation model of `LatentGP`: each draw of f is conditioned on, as noise-free data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmgp.conditioning import held_out
from pmgp.conditioning.conditioned import Conditioned
from pmgp.graphs.evaluator import Evaluator
from pmgp.graphs.tensors import as_tensor
from pmgp.likelihoods import cavities
from pmgp.likelihoods.jitter import SLACK, describe_jitter, jitter_at_new_inputs, noise_given_f
from pmgp.likelihoods.laplace import LaplaceSites
from pmgp.likelihoods.laplace_model import inputs_at_mean
from pmgp.likelihoods.observation_model import (
    DrawJob,
    Extended,
    Omitted,
    Predicted,
    Problem,
    Values,
)
from pmgp.likelihoods.outcome import Outcome
from pmgp.likelihoods.refits import Fold, Refits, RefittedModel
from pmgp.likelihoods.rows import RowLikelihood
from pmgp.likelihoods.transport import Transport
from pmgp.solvers.observations import EvidenceInputs
from pmgp.solvers.root import Jitter

Array = np.ndarray


@dataclass(frozen=True, eq=False)
class SampledModel(RefittedModel):
    """f is a variable of the model, and the trace has its draws.

    `outcome` is None after `LatentGP.prior`, whose f may feed anything.
    """

    f: TensorVariable
    outcome: Outcome | None = None
    jitter: Jitter = field(default_factory=Jitter)

    @property
    def slack(self) -> float:
        return SLACK if self.jitter.is_least else 1.0

    def white_in_f(self, problem: Problem) -> Mapping[int, TensorVariable]:
        return jitter_at_new_inputs(problem.structure, problem.X, self.jitter)

    def sites(self, problem: Problem) -> EvidenceInputs[TensorVariable]:
        noise = noise_given_f(problem.structure, problem.X, self.jitter)
        return problem.prior._replace(y=pt.atleast_2d(as_tensor("f", self.f)), noise=noise)

    def evidence(self, problem: Problem, values: Values) -> DrawJob[Array]:
        raise ValueError("LatentGP samples f, so it has no evidence. Use pmgp.loo, or LaplaceGP.")

    def leave_rows_out(
        self, problem: Problem, values: Values, omitted: Omitted
    ) -> DrawJob[Predicted]:
        outcome = self.require_outcome("Leave-one-out")
        graphs = [problem.y, *outcome.rows.parameters(problem.y, outcome.inputs)]
        evaluator = Evaluator(graphs, values.fixed, values.drawn)
        return partial(_left_out, outcome.rows, evaluator, omitted)

    def _transport(self, problem: Problem, values: Values) -> Transport:
        outcome = self.require_outcome("Adding or removing rows")
        formula = LaplaceSites(problem.options, outcome.rows, rough=True)
        return Transport(formula, inputs_at_mean(problem, outcome), values)

    def refits(self, problem: Problem, values: Values, folds: Sequence[Fold]) -> DrawJob[Refits]:
        return self._transport(problem, values).refits(folds)

    def with_rows(self, outcome: Outcome | None, n: int) -> SampledModel:
        return replace(self, f=pt.TensorType("float64", (n,))(self.f.name), outcome=outcome)

    def extend(self, problem: Problem, values: Values, old: int) -> DrawJob[Extended]:
        return self._transport(problem, values).extended

    def row_weights(self, problem: Problem, values: Values) -> Callable[[int], Array] | None:
        if (outcome := self.outcome) is None:
            return None
        graphs = [problem.y, self.f, *outcome.rows.parameters(problem.y, outcome.inputs)]
        evaluator = Evaluator(graphs, values.fixed, values.drawn)

        def weights(draw: int) -> Array:
            y, f, *parameters = evaluator(draw)
            return np.where(np.isnan(y), 0.0, outcome.rows.expansion(f, *parameters)[2])

        return weights

    def check_draws(self, values: Values) -> None:
        f = Evaluator([self.f], values.fixed, values.drawn)
        count = max(map(len, values.drawn.values()), default=1)
        if all(np.array_equal(f(draw)[0], f(0)[0]) for draw in range(1, count)):
            raise ValueError(
                "source holds one value of f, as pm.find_MAP or a mean over draws gives. A "
                "LatentGP's uncertainty is in how its draws of f differ, so pass the result of "
                "pm.sample. For a posterior at fixed hyperparameters, use LaplaceGP."
            )

    def note(self, problem: Problem) -> str:
        return f"f is sampled, and has {describe_jitter(problem.structure, self.jitter)}"

    def explain(self, problem: Problem, solver: str) -> str:
        jitter = describe_jitter(problem.structure, self.jitter)
        return f"Each draw of f, which has {jitter}, is conditioned on by the\n{solver}"


def _left_out(
    likelihood: RowLikelihood,
    values: Evaluator,
    omitted: Omitted,
    conditioned: Conditioned,
    draw: int,
) -> Predicted:
    """Each row's cavity is given f at the other rows, which leaves more to importance weights."""
    y, *parameters = values(draw)
    f, held = conditioned.observations.y[0], held_out.leave_one_out(conditioned)
    cavity = np.where(np.isnan(y), np.nan, [f - held.error[0], held.scale[0] ** 2])
    return cavities.left_out(likelihood, parameters, cavities.Normal(*cavity), f, omitted(draw))
