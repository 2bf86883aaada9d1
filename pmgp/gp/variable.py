"""A PyMC random variable whose draws and density come from a `Law`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from pmgp.structure.private import register_distribution

type Tensors = Sequence[TensorVariable]


class Law(ABC):
    """A distribution over vectors, with one or more replicates, given some tensors."""

    replicated: bool

    @abstractmethod
    def shape(self, parameters: Tensors) -> tuple[Any, Any]:
        """Return the number of replicates and the length of the vector."""

    @abstractmethod
    def centre(self, parameters: Tensors) -> TensorVariable:
        """Return the mean, which broadcasts against that shape."""

    @abstractmethod
    def draws(self, parameters: Tensors, count: Any, seed: TensorVariable) -> TensorVariable:
        """Return `count` draws of every replicate: (count, replicates, length)."""

    @abstractmethod
    def log_density(self, parameters: Tensors, rows: TensorVariable) -> TensorVariable:
        """Return the log density of each row. They run through the replicates, perhaps again."""


class GaussianProcessRV(SymbolicRandomVariable):
    ndim_supp = 1

    def __init__(self, *args: Any, law: Law, **kwargs: Any) -> None:
        self.law = law
        super().__init__(*args, **kwargs)

    def rebuild_rv(self, *parameters: Any, **options: Any) -> TensorVariable:
        return self.rv_op(*parameters, law=self.law, **options)

    @classmethod
    def rv_op(cls, *parameters: Any, law: Law, size: Any = None, rng: Any = None) -> TensorVariable:
        outer = [
            normalize_rng_param(rng),
            normalize_size_param(size),
            *map(pt.as_tensor, parameters),
        ]
        inner = [each.type() for each in outer]
        replicates, length = law.shape(inner[2:])
        batch = (
            ((replicates,) if law.replicated else ())
            if rv_size_is_none(outer[1])
            else tuple(inner[1])
        )
        next_rng, seed = pt.random.integers(2**63 - 1, rng=inner[0], return_next_rng=True)
        count = pt.prod(batch) // replicates if batch else 1
        draws = law.draws(inner[2:], count, seed).reshape((*batch, length))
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


def _log_density(
    op: GaussianProcessRV, values: Tensors, rng: Any, size: Any, *parameters: Any, **_: Any
) -> Any:
    value = pt.cast(values[0], "float64")
    if value.ndim == 1:
        return op.law.log_density(parameters, value[None])[0]
    rows = value if value.ndim == 2 else value.reshape((-1, value.shape[-1]))
    return op.law.log_density(parameters, rows).reshape(value.shape[:-1], ndim=value.ndim - 1)


def _support_point(op: GaussianProcessRV, rv: Any, rng: Any, size: Any, *parameters: Any) -> Any:
    replicates, length = op.law.shape(parameters)
    centre = op.law.centre(parameters)
    batch = ((replicates,) if op.law.replicated else ()) if rv_size_is_none(size) else tuple(size)
    return pt.full((*batch, length), centre if op.law.replicated else centre[0])


def _resize(op: GaussianProcessRV, rv: Any, new_size: Any, expand: bool) -> Any:
    size = (*new_size, *(tuple(rv.shape)[:-1] if expand else ()))
    return op.rebuild_rv(*rv.owner.inputs[2:], size=size)


register_distribution(GaussianProcessRV, "ConjugateGP", _log_density, _support_point, _resize)


class GaussianProcess(pm.Distribution):
    rv_type = GaussianProcessRV
    rv_op = GaussianProcessRV.rv_op

    @classmethod
    def dist(cls, parameters: Tensors, law: Law, **kwargs: Any) -> TensorVariable:
        return super().dist(parameters, law=law, **kwargs)


def length_of(X: TensorVariable) -> Any:
    return X.shape[0] if X.type.shape[0] is None else np.int64(X.type.shape[0])
