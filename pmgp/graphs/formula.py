"""An Op, with its gradient, from NumPy code that can be recorded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import grad_not_implemented
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.rewriting.basic import register_specialize

from pmgp.errors import InvalidKernelError
from pmgp.graphs.evaluator import sources, unknowns
from pmgp.graphs.host_op import ReplayedOp
from pmgp.jit.arrays import contiguous, is_varying

Array = np.ndarray
type Shape = tuple[Any, ...]
type Gradients = Mapping[int, Array]

# What parameter values that a sampler may try can cause.
FAILURES = InvalidKernelError, np.linalg.LinAlgError, ArithmeticError


class Formula(ABC):
    """A function of arrays of doubles. Its `repr` and its equality must tell it from any other."""

    # What fills the output where the parameters are not valid, unless that is to raise.
    on_failure: ClassVar[float | None] = None

    @abstractmethod
    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]: ...

    @abstractmethod
    def values(self, *arrays: Array) -> Sequence[Array]: ...

    def __call__(self, *inputs: Any) -> Any:
        tensors = [pt.cast(pt.as_tensor(each), "float64") for each in inputs]
        return Applied(self, tuple(not unknowns([each]) for each in tensors))(*tensors)


class Map(Formula):
    """A formula with one output, and a pullback. Inputs that it leaves out have no effect."""

    on_failure = np.nan

    @abstractmethod
    def pull(
        self, arrays: Sequence[Array], wanted: frozenset[int], value: Array, adjoint: Array
    ) -> Gradients: ...


class Density(Formula):
    """A formula of one number, which its gradient gives too."""

    on_failure = -np.inf

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [(1,)]

    @abstractmethod
    def score(self, arrays: Sequence[Array], wanted: frozenset[int]) -> tuple[Array, Gradients]: ...


class Applied(ReplayedOp):
    """A formula's outputs, or its gradient in the `wanted` inputs.

    A `Map`'s gradient also takes its value and that value's adjoint. A `Density`'s gives its value
    first.
    """

    __props__ = ("formula", "data", "wanted")

    def __init__(
        self, formula: Formula, data: tuple[bool, ...], wanted: tuple[int, ...] = ()
    ) -> None:
        self.formula, self.data, self.wanted = formula, data, wanted

    def __str__(self) -> str:
        return type(self.formula).__name__ + "Gradient" * bool(self.wanted)

    @cached_property
    def steady(self) -> Sequence[int]:
        own = [is_data and place not in self.wanted for place, is_data in enumerate(self.data)]
        return own + [False, False] * bool(self.wanted and isinstance(self.formula, Map))

    def infer_shape(self, node: Apply | None, shapes: Sequence[Shape]) -> list[Shape]:
        gradients = [shapes[place] for place in self.wanted]
        if gradients and isinstance(self.formula, Map):
            return gradients
        return self.formula.shapes(shapes) + gradients

    def make_node(self, *inputs: Any) -> Apply:
        shapes = self.infer_shape(None, [each.type.shape for each in inputs])
        return Apply(self, inputs, [pt.tensor(dtype="float64", shape=each) for each in shapes])

    def formulas(self, *arrays: Array) -> Sequence[Array]:
        try:
            with np.errstate(all="ignore"):
                found = self._outputs(arrays)
            return [contiguous(x) if is_varying(x) else np.array(x, order="C") for x in found]
        except FAILURES:
            if (failed := self.formula.on_failure) is None:
                raise
        shapes = self.infer_shape(None, [each.shape for each in arrays])
        values = len(shapes) - len(self.wanted)
        return [np.full(each, failed if i < values else 0.0) for i, each in enumerate(shapes)]

    def _outputs(self, arrays: Sequence[Array]) -> Sequence[Array]:
        formula, wanted, first = self.formula, frozenset(self.wanted), []
        if wanted and isinstance(formula, Map):
            found = formula.pull(arrays[:-2], wanted, *arrays[-2:])
        elif wanted and isinstance(formula, Density):
            value, found = formula.score(arrays, wanted)
            first = [value]
        else:
            return formula.values(*arrays)
        return first + [
            found[i].reshape(arrays[i].shape) if i in found else np.zeros(arrays[i].shape)
            for i in self.wanted
        ]

    def pullback(
        self, inputs: Sequence[Variable], outputs: Any, cotangents: Sequence[Variable]
    ) -> list[Any]:
        gradients = [
            grad_not_implemented(self, i, each, "pmgp has no such derivative.")
            if sources([each])
            else each.zeros_like()
            for i, each in enumerate(inputs)
        ]
        wanted = tuple(i for i, each in enumerate(inputs) if unknowns([each]))
        if self.wanted or not wanted or not isinstance(self.formula, Map | Density):
            return gradients
        op, [adjoint] = Applied(self.formula, self.data, wanted), cotangents
        if isinstance(self.formula, Map):
            found = op(*inputs, outputs[0], adjoint, return_list=True)
        else:
            found = [adjoint[0] * each for each in op(*inputs)[1:]]
        for place, gradient in zip(wanted, found, strict=True):
            gradients[place] = gradient
        return gradients


@register_specialize("fast_compile")
@node_rewriter([Applied])
def value_from_gradient(fgraph: Any, node: Apply) -> Any:
    """Take a density from its gradient's node, so that nothing runs twice."""
    if node.op.wanted or not isinstance(node.op.formula, Density):
        return None
    for other, _ in fgraph.clients[node.inputs[0]]:
        twin = isinstance(other.op, Applied) and other.op.wanted and other.inputs == node.inputs
        if twin and other.op.formula == node.op.formula:
            return other.outputs[:1]
    return None
