"""Observations with any likelihood: binding them, and their law."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.binding.regression import Regression
from pmgp.data.aliases import Numeric
from pmgp.gp.checks import Trials
from pmgp.gp.ops.marginal import MarginalLaw, check_set_data
from pmgp.gp.ops.variable import Law, length_of
from pmgp.graphs.evaluator import unknowns
from pmgp.graphs.host_op import HostOp
from pmgp.graphs.program import digest
from pmgp.graphs.tensors import Tensors
from pmgp.graphs.typical import at_initial_point, initial_values, typical
from pmgp.likelihoods import suitability
from pmgp.likelihoods.laplace import LaplaceEvidence, laplace_inputs
from pmgp.likelihoods.laplace_model import inputs_at_mean
from pmgp.likelihoods.outcome import Outcome, read_data
from pmgp.likelihoods.pilot import PilotSites, pilot_sites
from pmgp.likelihoods.rows import may_be_missing
from pmgp.solvers.observations import EvidenceInputs

Array = np.ndarray


def read_outcome(
    regression: Regression, likelihood: object, data: Mapping[str, Numeric] | None
) -> Outcome:
    """Return the traced likelihood, once it has been tried on the data."""
    if regression.y.ndim != 1 or regression.inputs.mean.type.shape[0] not in (1, None):
        raise ValueError(
            "y or mean_func has several replicates. Stack them into one column, with a label for "
            "each in X, and use pmgp.cov.ByGroup."
        )
    with_sites(regression).hardest()
    n = len(typical(regression.y, regression.model))
    outcome = Outcome.of(likelihood, read_data(data, n, regression.rows, "X"), n)
    check_data(regression, outcome, regression.y)
    return outcome


def with_sites(regression: Regression) -> Trials:
    """Return trials of the kernel with noise that differs in every row, as that of sites does."""
    rows = pt.arange(regression.prior.X.shape[0], dtype="float64")
    y = pt.switch(pt.isnan(regression.prior.y), np.nan, 0.0)
    graphs = regression.prior._replace(y=y, noise=1 + rows / rows.size).flat()
    trials = Trials(graphs, regression.options, initial_values(regression.model))
    trials.planner.of_sites = True
    return trials


def check_data(regression: Regression, outcome: Outcome, y: TensorVariable) -> None:
    """Raise unless the likelihood can give y, as it and the other data now stand."""
    if not unknowns([y]):
        graphs = [y, regression.prior.mean, *outcome.inputs]
        y, mean, *inputs = at_initial_point(graphs, regression.model)
        suitability.check_rows(outcome.rows, y, inputs, outcome.names, mean[0])


def require_suitable(regression: Regression, outcome: Outcome) -> None:
    """Raise unless Laplace's approximation can take the likelihood."""
    inputs = inputs_at_mean(regression, outcome)
    graphs = [inputs.y, inputs.mean, inputs.variance, *inputs.parameters]
    y, mean, variance, *parameters = at_initial_point(graphs, regression.model)
    rows = np.flatnonzero(~np.isnan(y))

    def expansion(f: Array) -> list[Array]:
        everywhere = np.full(len(y), f[0])
        everywhere[rows] = f
        found = outcome.rows.expansion(everywhere, *parameters)
        return [np.broadcast_to(each, y.shape)[rows] for each in found]

    centres = np.broadcast_to(mean[0], y.shape)[rows], y[rows]
    suitability.require_suitable(expansion, centres, np.sqrt(variance.item()), rows)


def pilot_of(
    regression: Regression, outcome: Outcome, model: pm.Model, best: Mapping[Variable, Array] | None
) -> tuple[PilotSites, Any]:
    """Return the pilot's sites, and what to take from them for the present hyperparameters."""
    shift = outcome.rows.shift(regression.y, outcome.inputs)
    inputs = inputs_at_mean(regression, outcome)
    return pilot_sites(model, regression.options, outcome.rows, inputs, shift, best), shift


class OutcomeDraws(HostOp):
    """An observation for each entry of f. Its inputs are a seed, f and the outcome's own."""

    __props__ = ("label",)

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = replace(outcome, inputs=())
        self.label = digest([outcome.distribution], [outcome.f, *outcome.stand_ins])

    def make_node(self, *inputs: TensorVariable) -> Apply:
        return Apply(self, list(map(pt.as_tensor, inputs)), [pt.dtensor3()])

    def infer_shape(self, node: Apply | None, shapes: Sequence[Any]) -> list[Any]:
        return [shapes[1]]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        seed, f, *inputs = arrays
        return [self.outcome.draw(f, inputs, np.random.default_rng([int(seed), 1]))]


@dataclass(eq=False)
class _Observations(Law):
    """The distribution of y under a likelihood. Its last parameters are the outcome's inputs."""

    regression: Regression = field()
    outcome: Outcome
    dtype: str
    replicated = False

    def _split(self, parameters: Tensors) -> tuple[Tensors, Tensors]:
        count = len(parameters) - len(self.outcome.inputs)
        return parameters[:count], parameters[count:]

    def _checked(self, y: TensorVariable) -> TensorVariable:
        """Return y, having met any data that were set since the model was built."""
        if y.ndim != 1:
            raise NotImplementedError("A GP's likelihood takes one vector of observations.")
        assert self.regression.likelihood is not None
        check_set_data(self.regression.likelihood.values, y, self.regression.prior.X)
        check_data(self.regression, self.outcome, y)
        return y


@dataclass(eq=False)
class GivenF(_Observations):
    """The first parameter is f. The density goes by row, as an ordinary distribution's does."""

    label = "Likelihood"

    def shape(self, parameters: Tensors) -> tuple[TensorLike, TensorLike]:
        return 1, length_of(parameters[0])

    def centre(self, parameters: Tensors) -> TensorVariable:
        return pt.zeros((1, 1))

    def draws(
        self, parameters: Tensors, count: TensorVariable, seed: TensorVariable
    ) -> TensorVariable:
        [f], inputs = self._split(parameters)
        return OutcomeDraws(self.outcome)(seed, pt.broadcast_to(f, (count, 1, f.shape[0])), *inputs)

    def log_density_of(self, parameters: Tensors, value: TensorVariable) -> TensorVariable:
        [f], inputs = self._split(parameters)
        return self.outcome.rows.logp(f, self._checked(value), inputs)


@dataclass(eq=False)
class Laplace(_Observations):
    """The first parameters are where the search starts, the prior's variance and the prior's."""

    label = "LaplaceGP"

    def _prior(self, parameters: Tensors) -> EvidenceInputs[TensorVariable]:
        return EvidenceInputs.of([None, *self._split(parameters)[0][2:]])

    def shape(self, parameters: Tensors) -> tuple[TensorLike, TensorLike]:
        return 1, length_of(self._prior(parameters).X)

    def centre(self, parameters: Tensors) -> TensorVariable:
        return pt.zeros((1, 1))

    def draws(
        self, parameters: Tensors, count: TensorVariable, seed: TensorVariable
    ) -> TensorVariable:
        prior = MarginalLaw(self.regression.options, False, None)
        f = prior.draws(self._prior(parameters).flat()[1:], count, seed)
        return OutcomeDraws(self.outcome)(seed, f, *self._split(parameters)[1])

    def log_density_of(self, parameters: Tensors, value: TensorVariable) -> TensorVariable:
        rows, own, y = self.outcome.rows, self._split(parameters)[1], self._checked(value)
        inputs = laplace_inputs(self._prior(parameters), parameters[1], rows, y, own)
        evidence = LaplaceEvidence(self.regression.options, rows)
        return evidence(*inputs._replace(start=parameters[0]).flat())[0]


def observed_as(regression: Regression, outcome: Outcome) -> TensorVariable:
    """Return y as PyMC is to hold it: in whole numbers, if the likelihood's are and none is NaN."""
    whole = outcome.rows.is_discrete and not may_be_missing(regression.y)
    return pt.cast(regression.y, "int64") if whole else regression.y
