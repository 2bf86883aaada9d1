"""A PyMC random variable whose draws and density come from a `Law`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.pytensorf import normalize_rng_param
from pytensor.graph.basic import Apply
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from pmgp.binding.regression import Regression
from pmgp.graphs.evaluator import read_masks_as_nan
from pmgp.graphs.internals import name_op, register_distribution, register_vectorising
from pmgp.graphs.tensors import Tensors

_SEEDS = 2**63 - 1


class Law(ABC):
    """A distribution over vectors, with one or more replicates, given some tensors."""

    replicated: bool
    dtype, label = "float64", "ConjugateGP"
    regression: Regression | None = None  # the GP with its data, if this is its own variable

    @abstractmethod
    def shape(self, parameters: Tensors) -> tuple[TensorLike, TensorLike]:
        """Return the number of replicates and the length of the vector."""

    @abstractmethod
    def centre(self, parameters: Tensors) -> TensorVariable:
        """Return the mean, which broadcasts against that shape."""

    @abstractmethod
    def draws(
        self, parameters: Tensors, count: TensorVariable, seed: TensorVariable
    ) -> TensorVariable:
        """Return `count` draws of every replicate: (count, replicates, length)."""

    def log_density(self, parameters: Tensors, rows: TensorVariable) -> TensorVariable:
        """Return the log density of each row. They run through the replicates, perhaps again."""
        raise NotImplementedError

    def log_density_of(self, parameters: Tensors, value: TensorVariable) -> TensorVariable:
        """Return the log density of a value of the random variable."""
        if value.ndim == 1:
            return self.log_density(parameters, value[None])[0]
        rows = value if value.ndim == 2 else value.reshape((-1, value.shape[-1]))
        return self.log_density(parameters, rows).reshape(value.shape[:-1], ndim=value.ndim - 1)


class GaussianProcessRV(SymbolicRandomVariable):
    """The Op of a GP's random variable. Its `law` gives the draws and the log density."""

    ndim_supp = 1

    def __init__(self, *args: Any, law: Law, **kwargs: Any) -> None:
        self.law = law
        name_op(self, law.label)
        super().__init__(*args, **kwargs)

    def rebuild_rv(self, *parameters: TensorVariable, **options: Any) -> TensorVariable:
        return self.rv_op(*parameters, law=self.law, **options)

    @classmethod
    def rv_op(
        cls,
        *parameters: TensorVariable,
        law: Law,
        size: TensorVariable | None = None,
        rng: TensorVariable | None = None,
    ) -> TensorVariable:
        outer = [
            normalize_rng_param(rng),
            normalize_size_param(size),
            *map(pt.as_tensor, parameters),
        ]
        read_masks_as_nan(outer[2:])
        inner = [each.type() for each in outer]
        next_rng, seed = pt.random.integers(_SEEDS, rng=inner[0], return_next_rng=True)
        draws = _draws(law, inner[2:], outer[1] if rv_size_is_none(outer[1]) else inner[1], seed)
        # Sizes that are known now must show in the type, or PyMC cannot check `dims` against them.
        known = (*(() if rv_size_is_none(outer[1]) else tuple(outer[1])), law.shape(outer[2:])[1])
        static = pt.basic.infer_static_shape(known)[1]
        draws = pt.specify_shape(draws, (None,) * (draws.ndim - len(static)) + static)
        cores = [
            "(" + ",".join(f"p{i}_{j}" for j in range(p.ndim)) + ")"
            for i, p in enumerate(inner[2:])
        ]
        signature = f"[rng],[size],{','.join(cores)}->[rng],(m)"
        op = cls(inputs=inner, outputs=[next_rng, draws], extended_signature=signature, law=law)
        return op(*outer)


def _batch(law: Law, parameters: Tensors, size: TensorVariable) -> tuple[Any, ...]:
    if not rv_size_is_none(size):
        return tuple(size)
    return (law.shape(parameters)[0],) if law.replicated else ()


def _draws(
    law: Law, parameters: Tensors, size: TensorVariable, seed: TensorVariable
) -> TensorVariable:
    (replicates, length), batch = law.shape(parameters), _batch(law, parameters, size)
    count = pt.prod(batch) // replicates if batch else 1
    return pt.cast(law.draws(parameters, count, seed).reshape((*batch, length)), law.dtype)


def _log_density(
    op: GaussianProcessRV,
    values: Tensors,
    rng: TensorVariable,
    size: TensorVariable,
    *parameters: TensorVariable,
    **_: object,
) -> Any:
    return op.law.log_density_of(parameters, pt.cast(values[0], "float64"))


def _support_point(
    op: GaussianProcessRV,
    rv: TensorVariable,
    rng: TensorVariable,
    size: TensorVariable,
    *parameters: TensorVariable,
) -> TensorVariable:
    shape, centre = (
        (*_batch(op.law, parameters, size), op.law.shape(parameters)[1]),
        op.law.centre(parameters),
    )
    return pt.full(shape, centre if op.law.replicated else centre[0], op.law.dtype)


def _resize(
    op: GaussianProcessRV, rv: TensorVariable, new_size: TensorLike, expand: bool
) -> TensorVariable:
    size = (*new_size, *(tuple(rv.shape)[:-1] if expand else ()))
    return op.rebuild_rv(*rv.owner.inputs[2:], size=size)


def _vectorise(
    op: GaussianProcessRV,
    node: Apply,
    rng: TensorVariable,
    size: TensorVariable,
    *parameters: TensorVariable,
) -> Apply:
    """Draw once, from a seed of its own, for each entry of the parameters' leading axes."""
    pairs = list(zip(node.inputs[2:], parameters, strict=True))
    if all(new.ndim == old.ndim for old, new in pairs):
        return op.make_node(rng, size, *parameters)
    fronts = [tuple(new.shape)[: new.ndim - old.ndim] for old, new in pairs]
    front = pt.broadcast_shape(*fronts, arrays_are_shapes=True)
    next_rng, seeds = pt.random.integers(_SEEDS, size=front, rng=rng, return_next_rng=True)
    core, seed = [old.type() for old, _ in pairs], pt.lscalar()
    draws = _draws(op.law, core, size, seed)
    replace = dict(zip([seed, *core], [seeds, *parameters], strict=True))
    return [next_rng, vectorize_graph(draws, replace)]


register_distribution(GaussianProcessRV, _log_density, _support_point, _resize)
register_vectorising(GaussianProcessRV, _vectorise)


class GaussianProcess(pm.Distribution):
    """The PyMC distribution that makes a `GaussianProcessRV`."""

    rv_type = GaussianProcessRV
    rv_op = GaussianProcessRV.rv_op

    @classmethod
    def dist(cls, parameters: Tensors, law: Law, **kwargs: Any) -> TensorVariable:
        return super().dist(parameters, law=law, **kwargs)


def add_variable(name: str, parameters: Tensors, law: Law, **kwargs: Any) -> TensorVariable:
    """Add a GP's random variable to the model in context. A free one has PyTensor's precision."""
    if not {"observed", "default_transform"} & set(kwargs):
        law.dtype = pytensor.config.floatX
    return GaussianProcess(name, parameters, law, **kwargs)


def length_of(X: TensorVariable) -> TensorLike:
    return X.shape[0] if X.type.shape[0] is None else np.int64(X.type.shape[0])
