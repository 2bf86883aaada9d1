"""A GP with its data, as graphs that the hyperparameters may still flow through."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.gp.mean import Mean
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable

from pmgp.algebra.points import Role
from pmgp.binding.functions import UserFunctions, mean_at
from pmgp.data.columns import Encoding
from pmgp.data.copies import Copies
from pmgp.data.labels import axis_labels, label_index
from pmgp.data.observed import ObservedValues
from pmgp.data.tables import Table, read_table
from pmgp.graphs.evaluator import sources, unknowns
from pmgp.graphs.interpreter import fixed_value
from pmgp.graphs.typical import typical
from pmgp.jit.arrays import read_only
from pmgp.likelihoods.gaussian_model import GaussianModel
from pmgp.likelihoods.observation_model import ObservationModel
from pmgp.solvers.choice import Requested
from pmgp.solvers.observations import EvidenceInputs
from pmgp.solvers.options import PlannerOptions
from pmgp.structure.reader import read
from pmgp.structure.structure import Structure

Array = np.ndarray


def tensor_table(name: str, X: Variable, model: pm.Model, values: Array | None = None) -> Table:
    """Return a tensor's values, with the names that the model has for its columns."""
    values = typical(X, model) if values is None else values
    names = axis_labels(model, X)[1] if X.ndim == 2 else None
    table = read_table(name, values if names is None else pd.DataFrame(values, columns=names))
    return table._replace(framed=False)


def _is_plain_arithmetic(graph: Variable) -> bool:
    """Whether a compiled copy, as at new inputs, is sure to give the same features.

    One that factors a matrix is not: rounding can turn an eigenvector round.
    """
    homes = (type(getattr(x.op, "core_op", x.op)).__module__ for x in toposort([graph]))
    return all(home.startswith("pytensor.") and "linalg" not in home for home in homes)


@dataclass(frozen=True)
class Likelihood:
    """A regression's place in a model, and how that model stood at the time."""

    name: str
    observed: bool
    originals: Mapping[Variable, Array]  # what each shared variable held
    coords: Mapping[str, Any]
    values: ObservedValues

    def labels(self, dims: Any) -> dict[str, pd.Index]:
        held = (dim for dim in dims if self.coords.get(dim) is not None)
        return {dim: label_index(self.coords[dim]) for dim in held}


@dataclass(frozen=True, eq=False)
class Regression:
    """A GP's kernel and mean, its inputs and observations, and how those arise from f."""

    structure: Structure
    means: tuple[Mean, ...]
    X: Any  # (n, p): an array or a tensor
    y: TensorVariable  # (n,), or (k, n) for replicates
    scale_prior: TensorVariable
    encoding: Encoding
    coordinates: Mapping[str, Any] | None  # X as the user gave it, unless it is a tensor
    functions: UserFunctions
    solver: Requested = "auto"
    jitter: float = 0.0  # what the user asked for
    relative_jitter: float = 0.0  # what the covariance needs to factor
    rows: pd.Index | None = None  # the labels of the rows, if they had any
    copies: Copies = field(default_factory=Copies)  # from the user's objects to those in use
    model: pm.Model | None = None  # None for a posterior that was made with no model
    likelihood: Likelihood | None = None
    observation: ObservationModel = field(default_factory=GaussianModel)

    @cached_property
    def prior(self) -> EvidenceInputs[TensorVariable]:
        """What the evidence would be a function of, if y were f with Gaussian noise."""
        noise = self.structure.white_variance(self.X)
        if self.jitter:
            noise = noise + self.jitter
        if self.relative_jitter:
            noise = noise + self.relative_jitter * self.structure.mean_variance(self.X)
        y = self.y if self.y.ndim == 2 else self.y[None]
        mean, slots = mean_at(self.means, self.X), self.structure.slots(self.X)
        # Fixed features are worked out here once, and not by each check, sampler and posterior.
        for slot, role in enumerate(self.structure.form.roles):
            is_plain = slot and role is Role.ROWS and _is_plain_arithmetic(slots[slot])
            if is_plain and (values := fixed_value(slots[slot])) is not None:
                slots[slot] = pt.constant(read_only(np.array(values, order="C")))
        return EvidenceInputs(y, mean, noise, self.scale_prior, slots)

    @cached_property
    def inputs(self) -> EvidenceInputs[TensorVariable]:
        """The Gaussian regression that gives the posterior of f."""
        return self.observation.sites(self)

    @property
    def graphs(self) -> list[TensorVariable]:
        return self.inputs.flat()

    @property
    def prior_graphs(self) -> list[TensorVariable]:
        """The inputs, the mean, the kernel and the noise, without y."""
        return self.prior.flat()[1:]

    @property
    def outcome_inputs(self) -> Sequence[TensorVariable]:
        return () if (outcome := self.observation.outcome) is None else outcome.inputs

    @property
    def all_graphs(self) -> list[TensorVariable]:
        """All that a posterior may come to evaluate at the data."""
        return [*self.graphs, self.y, *self.outcome_inputs]

    @property
    def name(self) -> str:
        """What the model calls the observations, or the f of `LatentGP.prior`."""
        return "y" if self.likelihood is None else self.likelihood.name

    @property
    def options(self) -> PlannerOptions:
        return PlannerOptions(self.structure.form, self.solver, self.random_slots)

    def observed_by(self, observation: ObservationModel, **changes: Any) -> Regression:
        """Return a copy with another observation model, and the same graphs of the prior."""
        other = replace(self, observation=observation, **changes)
        vars(other)["prior"] = self.prior
        return other

    @cached_property
    def random_slots(self) -> tuple[int, ...]:
        slots = enumerate(self.prior.slots)
        return tuple(slot for slot, graph in slots if unknowns([graph]))

    @cached_property
    def exact(self) -> Structure | None:
        """The kernel with each named approximation put back as what it stands for, if any."""
        own = self.structure
        if not own.approximate:
            return None
        return read(
            own.cov_func, own.noise, own.width, self.encoding, lambda kernel: kernel.cov_func
        )

    def placed(self, name: str, observed: bool = True) -> Regression:
        """Return this regression as its model's likelihood, with the very graphs that it holds."""
        shared = [each for each in sources(self.all_graphs) if isinstance(each, SharedVariable)]
        likelihood = Likelihood(
            name,
            observed,
            {each: each.get_value(borrow=True) for each in shared},
            {} if self.model is None else dict(self.model.coords),
            ObservedValues(typical(self.y, self.model)),
        )
        placed = replace(self, likelihood=likelihood)
        vars(placed).update(prior=self.prior, inputs=self.inputs)
        return placed
