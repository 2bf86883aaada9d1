"""Vectorises the GP's Ops by a loop, so that each step still knows which inputs are constant."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor import TensorVariable

from pmgp.graphs.host_op import HostOp
from pmgp.graphs.internals import register_vectorising

Array = np.ndarray


class Batched(HostOp):
    """Runs the Op `core` for each entry of some leading axes, of which each input has `leading`."""

    __props__ = ("core", "leading")

    def __init__(self, core: HostOp, leading: tuple[int, ...]) -> None:
        self.core, self.leading = core, leading

    def core_inputs(self, inputs: Sequence[Variable]) -> list[Variable]:
        return [
            pt.tensor(dtype=each.dtype, shape=each.type.shape[count:]) if count else each
            for each, count in zip(inputs, self.leading, strict=True)
        ]

    def make_node(self, *inputs: Variable) -> Apply:
        inputs = tuple(map(pt.as_tensor, inputs))
        fronts = (
            pt.tensor(shape=x.type.shape[:n]) for x, n in zip(inputs, self.leading, strict=True)
        )
        front = pt.add(0, *fronts).type.shape
        outputs = self.core.make_node(*self.core_inputs(inputs)).outputs
        return Apply(
            self, inputs, [pt.tensor(dtype="float64", shape=front + x.type.shape) for x in outputs]
        )

    def compute(self, *arrays: Array) -> Sequence[Array]:
        pairs = list(zip(arrays, self.leading, strict=True))
        front = np.broadcast_shapes(*(each.shape[:count] for each, count in pairs))
        spread = [np.broadcast_to(each, front + each.shape[count:]) for each, count in pairs]
        found = [
            self.core.compute(*(np.array(each[index], order="C") for each in spread))
            for index in np.ndindex(front)
        ]
        return [np.array(each).reshape(front + each[0].shape) for each in zip(*found, strict=True)]

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        core_inputs, depth = self.core_inputs(inputs), max(self.leading)
        core_outputs = self.core(*core_inputs, return_list=True)
        core_cotangents = [
            each if isinstance(each.type, DisconnectedType) else out.type()
            for out, each in zip(core_outputs, cotangents, strict=True)
        ]
        pairs = zip([*core_inputs, *core_cotangents], [*inputs, *cotangents], strict=True)
        replacements = {core: whole for core, whole in pairs if core is not whole}
        gradients = self.core.pullback(core_inputs, core_outputs, core_cotangents)
        known = [i for i, each in enumerate(gradients) if isinstance(each, TensorVariable)]
        for i, each in zip(
            known, vectorize_graph([gradients[i] for i in known], replacements), strict=True
        ):
            gradients[i] = _summed_like(each, inputs[i], depth)
        return gradients


def _summed_like(gradient: Variable, like: Variable, depth: int) -> Variable:
    """Undo the broadcasting of an input along the leading axes."""
    gradient = gradient.sum(axis=tuple(range(gradient.ndim - like.ndim)))
    spread = [i for i in range(min(depth, like.ndim)) if like.type.shape[i] == 1]
    return pt.broadcast_to(gradient.sum(axis=spread, keepdims=True), like.shape)


def _vectorise(op: HostOp, node: Apply, *inputs: Variable) -> Apply:
    leading = tuple(new.ndim - old.ndim for new, old in zip(inputs, node.inputs, strict=True))
    if not any(leading):
        return op.make_node(*inputs)
    return Batched(op, leading).make_node(*inputs)


register_vectorising(HostOp, _vectorise)
