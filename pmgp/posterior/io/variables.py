"""A model's variables without the model: their names, types, labels and transforms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.graph.replace import clone_replace
from pytensor.tensor import TensorType, TensorVariable
from pytensor.tensor.random.basic import NormalRV

from pmgp.graphs.evaluator import unknowns

Array = np.ndarray


def data_variable(kind: TensorType, name: str | None, value: Array) -> TensorVariable:
    return pytensor.shared(np.asarray(value, kind.dtype), name, shape=kind.shape)


def random_variable(kind: TensorType, name: str | None, value: Array) -> TensorVariable:
    """Return a random variable that is always `value`. A posterior has no use for the prior."""
    rng, centre = pytensor.shared(np.random.default_rng(0)), data_variable(kind, None, value)
    _, variable = NormalRV(dtype=kind.dtype)(centre, 0, rng=rng, return_next_rng=True)
    variable.name = name
    return variable


def describe_model(model: pm.Model, bound: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return what it takes to read a point. `bound` has the coordinates that the data met."""
    if model is None:
        return None
    transformed = {
        variable: transform.backward(model.rvs_to_values[variable], *variable.owner.inputs)
        for variable in model.free_RVs
        if (transform := model.rvs_to_transforms.get(variable)) is not None
        if not getattr(transform, "loses_information", False)
    }
    # A bound may be random itself.
    bounds = unknowns(transformed.values())
    return {
        # Labels that pm.set_data has replaced say nothing about the order of the draws.
        "coords": {k: v if bound.get(k, v) == v else None for k, v in model.coords.items()},
        "dims": {name: tuple(dims) for name, dims in model.named_vars_to_dims.items()},
        "free": [
            (each, model.rvs_to_values[each], transformed.get(each))
            for each in model.free_RVs
            if each in transformed or each in bounds
        ],
    }


class _StoredTransform(Transform):
    """The way back from a sampler's value, as a graph of that value."""

    name = "stored"

    def __init__(self, graph: TensorVariable) -> None:
        self.graph = graph

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return self.graph

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        raise NotImplementedError("A loaded posterior has no model to sample.")


def build_model(description: Mapping[str, Any] | None) -> pm.Model:
    """Return a model with no density, outside any that is in context."""
    if description is None:
        return None
    model = pm.Model(model=None)
    for dim, labels in description["coords"].items():
        model.add_coord(dim, labels, length=0 if labels is None else None)
    for name, dims in description["dims"].items():
        model.named_vars[name] = pt.TensorType("float64", (None,) * len(dims))(name)
        model.named_vars_to_dims[name] = dims
    resolved: dict[TensorVariable, TensorVariable] = {}
    for variable, value, graph in description["free"]:
        # The variables come in the model's order, so those in a bound are already resolved.
        own = value if graph is None else clone_replace(graph, resolved)
        resolved[variable] = variable.type.filter_variable(own, allow_convert=True)
        model.free_RVs.append(variable)
        model.rvs_to_values[variable], model.values_to_rvs[value] = value, variable
        model.rvs_to_transforms[variable] = None if graph is None else _StoredTransform(own)
    return model
