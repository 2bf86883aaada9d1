"""A differentiable PyTensor Op from NumPy code, which compiled graphs replay with no Python."""

from __future__ import annotations

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor import TensorLike
from pytensor.tensor.rewriting.basic import register_specialize

from pmgp.errors import InvalidKernelError
from pmgp.graphs.evaluator import read_masks_as_nan, sources, unknowns
from pmgp.graphs.host_op import HostOp, compile_call
from pmgp.jit import graph_call, replay
from pmgp.jit.arrays import contiguous, is_varying
from pmgp.jit.compiled import SOURCE_DIGEST

Array = np.ndarray
type Shape = tuple[Any, ...]
# The gradient in each input, by its position.
type Gradients = Mapping[int, Array]

# What parameter values that a sampler may try can cause.
FAILURES = InvalidKernelError, np.linalg.LinAlgError, ArithmeticError
# A constant with more entries is hashed once, and not compared on each call.
_LARGE = 2**15
# A finite difference of the gradient moves each input by at most this share of its scale.
_STEP = 1e-4


class Formula(ABC):
    """A function of arrays of doubles, written in recordable NumPy. Calling it makes its Op.

    Its `repr` and its equality must distinguish it from any other, since compiled code is cached by
    them.
    """

    # What fills the output where the parameters are not valid, unless that is to raise.
    on_failure: ClassVar[float | None] = None
    why_no_gradient: ClassVar[str] = "pmgp has no such derivative."

    @abstractmethod
    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Return the outputs' shapes, given the inputs'."""

    @abstractmethod
    def values(self, *arrays: Array) -> Sequence[Array]: ...

    def has_gradient(self, place: int, is_data: bool) -> bool:
        """Whether it can be differentiated in this input. Data depend on no random variable."""
        return False

    def written_out(self, inputs: Sequence[Variable], values: Sequence[Array]) -> list[Any] | None:
        """Return its outputs in plain Ops, if constant inputs allow. `values` are examples."""
        return None

    def __call__(self, *inputs: TensorLike) -> Any:
        tensors = [pt.as_tensor(each) for each in inputs]
        read_masks_as_nan(tensors)
        return FormulaOp(self, tuple(not unknowns([each]) for each in tensors))(*tensors)


class Map(Formula):
    """A formula with one output, and its vector-Jacobian product."""

    on_failure = np.nan

    def has_gradient(self, place: int, is_data: bool) -> bool:
        return not is_data

    @abstractmethod
    def pull(
        self, arrays: Sequence[Array], wanted: frozenset[int], value: Array, adjoint: Array
    ) -> Gradients:
        """Return the gradient of Σ adjoint · value. An input that is left out has no effect."""


class LogDensity(Formula):
    """A log density, whose value comes with its gradient in one pass."""

    on_failure = -np.inf

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [(1,)]

    def has_gradient(self, place: int, is_data: bool) -> bool:
        return not is_data

    @abstractmethod
    def score(self, arrays: Sequence[Array], wanted: frozenset[int]) -> tuple[Array, Gradients]:
        """Return the value and its gradient.

        If there are several values, a third argument may give their weights in the gradient.
        """

    # If set, it gives second derivatives. For the inputs and one's position, it returns how far
    # each entry of that input may move before the gradient bends.
    scale_of: ClassVar[Callable[..., Array] | None] = None


class FormulaOp(HostOp):
    """A formula's outputs, or its gradient in the `wanted` inputs.

    `is_data` has an entry for each of the formula's inputs. A gradient takes `extras` more: a
    `Map`'s value and adjoint, or a `LogDensity`'s weights. A `LogDensity`'s gives its value first.
    """

    __props__ = ("formula", "is_data", "wanted", "extras")

    def __init__(
        self,
        formula: Formula,
        is_data: tuple[bool, ...],
        wanted: tuple[int, ...] = (),
        extras: int = 0,
    ) -> None:
        self.formula, self.is_data, self.wanted, self.extras = formula, is_data, wanted, extras

    def __str__(self) -> str:
        return type(self.formula).__name__ + "Gradient" * bool(self.wanted)

    def gradient(self, wanted: Sequence[int], extras: int = 0) -> FormulaOp:
        return FormulaOp(self.formula, self.is_data, tuple(wanted), extras)

    def infer_shape(self, node: Apply | None, shapes: Sequence[Shape]) -> list[Shape]:
        gradients = [shapes[place] for place in self.wanted]
        if gradients and isinstance(self.formula, Map):
            return gradients
        return self.formula.shapes(shapes[: len(self.is_data)]) + gradients

    def make_node(self, *inputs: Variable) -> Apply:
        tensors = [pt.cast(pt.as_tensor(each), "float64") for each in inputs]
        shapes = self.infer_shape(None, [each.type.shape for each in tensors])
        return Apply(self, tensors, [pt.tensor(dtype="float64", shape=each) for each in shapes])

    @cached_property
    def roles(self) -> list[int]:
        """For each input, whether a replay may take it as constant."""
        is_steady = [x and place not in self.wanted for place, x in enumerate(self.is_data)]
        return [replay.STEADY if x else replay.CHANGING for x in is_steady + [False] * self.extras]

    @property
    def number(self) -> int:
        """Its `key`, cut to fit one word."""
        return int(self.key[:15], 16)

    def compute(self, *arrays: Array) -> Sequence[Array]:
        shapes = self.infer_shape(None, [each.shape for each in arrays])
        return replay.run(self.number, self.in_python, arrays, self.roles, shapes)

    def compute_each(self, *arrays: Array) -> Sequence[Array]:
        """Return `compute` along a leading axis, which has length 1 for a constant."""
        shapes = self.infer_shape(None, [each.shape[1:] for each in arrays])
        return replay.run_each(self.number, self.in_python, arrays, self.roles, shapes)

    def in_python(self, *arrays: Array) -> Sequence[Array]:
        try:
            with np.errstate(all="ignore"):
                found = self._outputs(arrays[: len(self.is_data)], arrays[len(self.is_data) :])
            return [contiguous(x) if is_varying(x) else np.array(x, order="C") for x in found]
        except FAILURES:
            if (failed := self.formula.on_failure) is None:
                raise
        shapes = self.infer_shape(None, [each.shape for each in arrays])
        values = len(shapes) - len(self.wanted)
        return [np.full(each, failed if i < values else 0.0) for i, each in enumerate(shapes)]

    def _outputs(self, arrays: Sequence[Array], extras: Sequence[Array]) -> Sequence[Array]:
        formula, wanted, first = self.formula, frozenset(self.wanted), list[Any]()
        if wanted and isinstance(formula, Map):
            found = formula.pull(arrays, wanted, *extras)
        elif wanted and isinstance(formula, LogDensity):
            *first, found = formula.score(arrays, wanted, *extras)
        else:
            return formula.values(*arrays)
        return first + [
            found[i].reshape(arrays[i].shape) if i in found else np.zeros(arrays[i].shape)
            for i in self.wanted
        ]

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        own, adjoint = inputs[: len(self.is_data)], cotangents[0]
        gradients = [
            grad_not_implemented(self, i, each, self.formula.why_no_gradient)
            if sources([each])
            else each.zeros_like()
            for i, each in enumerate(inputs)
        ]
        wanted = [
            place
            for place, each in enumerate(own)
            if sources([each]) and self.formula.has_gradient(place, not unknowns([each]))
        ]
        if self.wanted:
            if not getattr(self.formula, "scale_of", None):
                return gradients
            return self._second_order(inputs, outputs, cotangents)
        if not wanted:
            found = []
        elif isinstance(self.formula, Map):
            found = self.gradient(wanted, 2)(*own, outputs[0], adjoint, return_list=True)
        elif (1,) in (outputs[0].type.shape, adjoint.type.shape):
            # With no weights among its inputs, this node can also give the value.
            found = [adjoint[0] * each for each in self.gradient(wanted)(*own)[1:]]
        else:
            found = self.gradient(wanted, 1)(*own, adjoint)[1:]
        for place, gradient in zip(wanted, found, strict=True):
            gradients[place] = gradient
        return gradients

    def _second_order(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        """Return the pullback of a `LogDensity`'s value and gradient."""
        is_used = [not isinstance(each.type, DisconnectedType) for each in cotangents]
        adjoint, *steps = (
            each if used else out.zeros_like()
            for out, each, used in zip(outputs, cotangents, is_used, strict=True)
        )
        count = len(self.is_data)
        gradients = self.gradient(()).pullback(inputs[:count], outputs[:1], [adjoint])
        if not any(is_used[1:]):
            return gradients + [each.zeros_like() for each in inputs[count:]]
        # The Hessian is symmetric, so its pullback is the gradient's slope along the cotangents.
        by_weights, *slopes = HessianProduct(self)(*inputs, *steps)
        for place, slope in zip(self.wanted, slopes, strict=True):
            gradients[place] += slope
        return gradients + [by_weights] * self.extras


class HessianProduct(HostOp):
    """The slope of a `LogDensity`'s value and gradient along a step in the wanted inputs.

    The steps come last. It is a central difference, of fourth order, of the exact gradient.
    """

    __props__ = ("gradient",)

    def __init__(self, gradient: FormulaOp) -> None:
        self.gradient, self.count = gradient, len(gradient.roles)

    def make_node(self, *inputs: Variable) -> Apply:
        tensors = [pt.cast(each, "float64") for each in inputs]
        outputs = self.gradient.make_node(*tensors[: self.count]).outputs
        return Apply(self, tensors, [each.type() for each in outputs])

    def infer_shape(self, node: Apply | None, shapes: Sequence[Shape]) -> list[Shape]:
        return self.gradient.infer_shape(None, shapes)

    def compute(self, *arrays: Array) -> Sequence[Array]:
        op, inputs = self.gradient, arrays[: self.count]
        steps = dict(zip(op.wanted, arrays[self.count :], strict=True))
        scales = {i: op.formula.scale_of(inputs[: len(op.is_data)], i) for i in steps}  # type: ignore[attr-defined]
        size = _STEP / (max(np.max(abs(steps[i]) / scales[i], initial=0) for i in steps) or 1.0)

        def moved(times: int) -> Sequence[Array]:
            pairs = enumerate(inputs)
            return op.compute(*(np.asarray(x + times * size * steps.get(i, 0)) for i, x in pairs))

        found = zip(*map(moved, (1, -1, 2, -2)), strict=True)
        with np.errstate(invalid="ignore"):
            return [np.asarray((8 * (a - b) - (c - d)) / (12 * size)) for a, b, c, d in found]

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        reason = "pmgp gives two derivatives of the log density."
        return [grad_not_implemented(self, i, each, reason) for i, each in enumerate(inputs)]


@register_specialize("fast_compile")
@node_rewriter([FormulaOp])
def share_one_pass(
    fgraph: FunctionGraph, node: Apply
) -> dict[Variable, Variable] | list[Variable] | None:
    """Drop the gradients that nothing uses, and take a density from its gradient's node."""
    op, count = node.op, len(node.op.is_data)
    if op.wanted:
        first = len(node.outputs) - len(op.wanted)
        used = {
            i: x for i, x in zip(op.wanted, node.outputs[first:], strict=True) if fgraph.clients[x]
        }
        if len(used) == len(op.wanted):
            return None
        extras = op.extras if used else 0
        fewer = op.gradient(list(used), extras)(*node.inputs[: count + extras], return_list=True)
        pairs = zip([*node.outputs[:first], *used.values()], fewer, strict=False)
        return {old: new for old, new in pairs if fgraph.clients[old]}
    for other, _ in fgraph.clients[node.inputs[0]] if isinstance(op.formula, LogDensity) else ():
        is_twin = isinstance(other.op, FormulaOp) and other.op.formula == op.formula
        is_twin = is_twin and other.op.wanted and other.inputs[:count] == node.inputs
        if is_twin and node.outputs[0] not in ancestors(other.inputs[count:]):
            return other.outputs[:1]
    return None


def without_unused_gradients(graphs: Sequence[Variable]) -> list[Variable]:
    """Return copies of graphs that will not be compiled, with `share_one_pass` applied."""
    fgraph = FunctionGraph(outputs=list(graphs), copy_inputs=False)
    dfs_rewriter(share_one_pass).rewrite(fgraph)
    return fgraph.outputs


def with_large_constants(op: FormulaOp, node: Apply) -> FormulaOp:
    """Return a copy of the Op whose key stands for the node's large constants."""
    large = {
        i: each
        for i, each in enumerate(node.inputs)
        if isinstance(each, Constant) and op.roles[i] == replay.STEADY and each.data.size > _LARGE
    }
    if not large:
        return op
    known, digest = copy.copy(op), hashlib.sha256(f"{op.key}{list(large)}".encode())
    for each in large.values():
        if not hasattr(each.tag, "pmgp_digest"):
            each.tag.pmgp_digest = hashlib.sha256(np.ascontiguousarray(each.data)).digest()
        digest.update(each.tag.pmgp_digest)
    known.roles = [replay.KNOWN if i in large else x for i, x in enumerate(op.roles)]
    known.key = digest.hexdigest()
    return known


@register_funcify_and_cache_key(FormulaOp)
def _compile_replay(op: FormulaOp, node: Apply, **_: object) -> tuple[Callable[..., Any], str]:
    """Return code that replays a recording, and calls Python only if none fits."""
    op = with_large_constants(op, node)
    ranks = [each.ndim for each in (*node.inputs, *node.outputs)]
    if max(ranks) > 2:
        return compile_call(op, node)
    names = [f"x{i}" for i in range(len(node.inputs))]
    sizes = [
        tuple(f"{name}.shape[{axis}]" for axis in range(each.ndim))
        for name, each in zip(names, node.inputs, strict=True)
    ]
    shapes = ("".join(f"{size}, " for size in shape) for shape in op.infer_shape(node, sizes))
    inputs = ", ".join(names)
    key = graph_call.register(op.number, op.compute_for_graph, op.roles, ranks)
    source = f"""
def formula({inputs}):
    outputs = {"".join(f"np.empty(({shape})), " for shape in shapes)}
    replay_or_call({key}, {replay.mask(op.roles)}, ({inputs},), outputs)
    return outputs{"[0]" if len(node.outputs) == 1 else ""}
"""
    scope = globals() | {"replay_or_call": graph_call.replay_or_call}
    function = numba_njit(compile_numba_function_src(source, "formula", scope))
    return function, hashlib.sha256(f"{source}{SOURCE_DIGEST}".encode()).hexdigest()
