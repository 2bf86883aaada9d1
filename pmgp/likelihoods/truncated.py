"""Draws from a truncated distribution that has no inverse distribution function.

PyMC rejects until every entry is inside. It keeps room for 10,000 rounds of all the entries, and
gives up where little of the mass is inside. Here only the entries that are left are drawn again,
and the last few come from bisecting the distribution function.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.type_other import NoneConst

from pmgp.graphs.interpreter import interpret

Array = np.ndarray

_ROUNDS, _HALVINGS, _WIDEST = 30, 1100, 2.0**62


def with_bounded_truncation(distribution: TensorVariable) -> TensorVariable:
    """Return the same random variable, with `TruncatedDraws` wherever PyMC would reject."""
    for node in toposort([distribution]):
        if isinstance(node.op, TruncatedRV) and _rejects(node.op):
            base = node.op.base_rv_op.make_node(*node.inputs[:-2])
            [rng], parameters = _states(base), base.op.dist_params(base)
            shape = pt.broadcast_shape(base.default_output(), *node.inputs[-2:])
            size = base.op.size_param(base)
            size = pt.as_tensor(shape) if NoneConst.equals(size) else size
            draws = TruncatedDraws(base, node.outputs[0])(rng, size, *node.inputs[-2:], *parameters)
            if node.outputs[0] is distribution:
                return with_bounded_truncation(draws)
            return with_bounded_truncation(graph_replace(distribution, {node.outputs[0]: draws}))
    return distribution


def _rejects(op: TruncatedRV) -> bool:
    return any(isinstance(node.op, Scan) for node in op.fgraph.apply_nodes)


def _states(node: Apply) -> list[Variable]:
    own = node.op.rng_params(node) if hasattr(node.op, "rng_params") else [node.inputs[0]]
    return list(own)


class TruncatedDraws(Op):
    """Draws from the distribution `base`, between two bounds.

    Its inputs are a generator, the size, the two bounds and the parameters of `base`.
    """

    def __init__(self, base: Apply, like: TensorVariable) -> None:
        self.type, self.core_ndims = like.type, base.op.ndims_params
        parameters = [
            pt.tensor(dtype=each.dtype, shape=(None,) * (1 + ndim))
            for each, ndim in zip(base.op.dist_params(base), self.core_ndims, strict=True)
        ]
        rng, x = _states(base)[0].type(), pt.dvector()
        build = getattr(base.op, "rv_op", base.op)
        flat = build(*parameters, rng=rng, return_next_rng=True)[1]
        self.sample = interpret([rng, *parameters], flat)
        tails = [tail(flat, x, warn_rvs=False) for tail in (pm.logcdf, pm.logccdf)]
        self.log_tails = interpret([x, *parameters], tails)

    def make_node(self, *inputs: TensorLike) -> Apply:
        return Apply(self, list(inputs), [self.type()])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: list[Any]) -> None:
        rng, size, *given = inputs
        lower, upper, *parameters = (
            np.broadcast_to(x, (*size, *core)).reshape(-1, *core)
            for x, ndim in zip(given, (0, 0, *self.core_ndims), strict=True)
            for core in [x.shape[x.ndim - ndim :]]
        )
        draws, left = np.empty(len(lower), self.type.dtype), np.arange(len(lower))
        for _ in range(_ROUNDS):
            draws[left] = self.sample(rng.spawn(1)[0], *(each[left] for each in parameters))
            left = left[(draws[left] < lower[left]) | (draws[left] > upper[left])]
            if not len(left):
                break
        else:
            own = [each[left] for each in parameters]
            draws[left] = self._inverted(rng.random(len(left)), lower[left], upper[left], own)
        outputs[0][0] = draws.reshape(size)

    def _inverted(self, u: Array, lower: Array, upper: Array, parameters: list[Array]) -> Array:
        """Return the least x whose probability, within the bounds, reaches u."""
        is_discrete = not self.type.dtype.startswith("float")
        low = np.maximum(np.ceil(lower) - 1.0 if is_discrete else lower, -_WIDEST)
        high = np.minimum(np.floor(upper, dtype=float) if is_discrete else upper, _WIDEST)
        ends = np.array([self.log_tails(end, *parameters) for end in (low, high)])
        # Work in the tail that the bounds lie in, which keeps its digits.
        upper_tail = ends[0, 0] > np.log(0.5)
        first, last = np.where(upper_tail, ends[:, 1], ends[:, 0])
        target = np.logaddexp(np.log1p(-u) + first, np.log(u) + last)
        for _ in range(_HALVINGS):
            # Halving asinh(x) finds the order of magnitude in a few steps.
            middle = np.sinh((np.arcsinh(low) + np.arcsinh(high)) / 2)
            middle = np.where(high - low < abs(middle), (low + high) / 2, middle)
            middle = np.clip(np.floor(middle), low + 1, high) if is_discrete else middle
            if not (unsettled := (low < middle) & (middle < high)).any():
                break
            below, above = self.log_tails(middle, *parameters)
            reached = np.where(upper_tail, above <= target, below >= target)
            low = np.where(unsettled & ~reached, middle, low)
            high = np.where(unsettled & reached, middle, high)
        return high
