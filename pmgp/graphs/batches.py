"""Evaluates a graph at many points at once, as NumPy calls on arrays with a leading axis.

Nothing is rewritten or compiled. An Op that has no rule here runs once for each point.
The graph must be *folded* (see `folding`), so that every shape is known and every leaf that is not
an input is a constant.
"""

from __future__ import annotations

import math
import pkgutil
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor import scalar
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import math as scalar_math
from pytensor.tensor import basic
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import Repeat
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)
from scipy import special

from pmgp.graphs.formula import FormulaOp, with_large_constants

Array = np.ndarray
# It takes each input with a leading axis, which has length 1 for a constant.
type Rule = Callable[..., Sequence[Array]]

_SCALAR_FUNCTIONS: dict[type, Callable[..., Array]] = {
    scalar.Add: lambda *each: reduce(np.add, each),
    scalar.Mul: lambda *each: reduce(np.multiply, each),
    scalar.Cast: np.asarray,
    scalar.Identity: np.asarray,
    scalar.Reciprocal: lambda x: 1.0 / x,
    scalar.Second: lambda like, x: np.broadcast_to(x, np.broadcast_shapes(like.shape, x.shape)),
    scalar.Clip: np.clip,
    scalar.Switch: lambda *each: _switched(*each),
    # NumPy's general power is many times slower than its square.
    scalar.Pow: lambda x, power: np.square(x) if np.array_equal(power.ravel(), [2]) else x**power,
    scalar_math.Softplus: partial(np.logaddexp, 0.0),
    scalar_math.Log1mexp: lambda x: np.where(
        x < -math.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))
    ),
    scalar_math.Psi: special.digamma,
}
_REDUCTIONS: dict[type, np.ufunc] = {
    scalar.Add: np.add,
    scalar.Mul: np.multiply,
    scalar.Maximum: np.maximum,
    scalar.Minimum: np.minimum,
    scalar.AND: np.bitwise_and,
    scalar.OR: np.bitwise_or,
}


def _switched(test: Array, chosen: Array, otherwise: Array) -> Array:
    """Most tests in a log density go one way for all rows, and then nothing need be copied."""
    if (count := np.count_nonzero(test)) not in (0, test.size):
        return np.where(test, chosen, otherwise)
    shape = np.broadcast_shapes(test.shape, chosen.shape, otherwise.shape)
    return np.broadcast_to(chosen if count else otherwise, shape)


def shape_of(variable: Variable) -> tuple[int, ...]:
    return getattr(variable.type, "shape", ())


def size_of(variable: Variable) -> int:
    return math.prod(shape_of(variable))


def is_product(node: Apply) -> bool:
    """Whether it multiplies matrices."""
    return isinstance(getattr(node.op, "core_op", node.op), Dot)


def perform(node: Apply, values: Sequence[object]) -> list[Array]:
    """Return the node's outputs by its own Python code."""
    cells: list[list[Array]] = [[None] for _ in node.outputs]  # type: ignore[list-item]
    if isinstance(node.op, Blockwise) and not hasattr(node.tag, "gufunc"):
        # Left to itself it would compile C.
        node.op.prepare_node(node, None, None, "py")
    node.op.perform(node, list(values), cells)
    return [cell[0] for cell in cells]


def selection(node: Apply) -> tuple[list[Variable], Array] | None:
    """If the node only moves entries, return the inputs that hold them and where each is from.

    The places count through those inputs, flattened and laid end to end.
    """
    op = node.op
    if isinstance(op, basic.Join | basic.MakeVector):
        count = len(node.inputs)
    elif isinstance(op, IncSubtensor | AdvancedIncSubtensor) and op.set_instead_of_inc:
        count = 2
    elif isinstance(
        op,
        Subtensor | AdvancedSubtensor | Reshape | DimShuffle | Repeat | basic.Alloc
        | basic.ExtractDiag,
    ):  # fmt: skip
        count = 1
    else:
        return None
    held, others = node.inputs[:count], node.inputs[count:]
    if node.outputs[0].dtype != "float64" or not all(isinstance(x, Constant) for x in others):
        return None
    ends = np.cumsum([0, *map(size_of, held)])
    places = [
        np.arange(start, stop, dtype=float).reshape(shape_of(each))
        for each, start, stop in zip(held, ends, ends[1:], strict=False)
    ]
    [moved] = perform(node, [*places, *(each.data for each in others)])
    return held, np.asarray(moved).astype(np.intp)


def _elementwise(node: Apply) -> Rule:
    op, dtypes = node.op.scalar_op, [each.dtype for each in node.outputs]
    function = _SCALAR_FUNCTIONS.get(type(op))
    if (
        function is None
        and (spec := getattr(op, "nfunc_spec", None))
        and spec[1] == len(node.inputs)
    ):
        function = pkgutil.resolve_name(spec[0] if "." in spec[0] else f"numpy.{spec[0]}")
    run = function or np.frompyfunc(op.impl, len(node.inputs), len(dtypes))
    if len(dtypes) > 1:
        return lambda *each: [np.asarray(*pair) for pair in zip(run(*each), dtypes, strict=True)]
    if dtypes[0].startswith("float") and not isinstance(op, scalar.Switch):
        # NumPy would take the logarithm of a small integer in half precision.
        return lambda *each: [np.asarray(run(*(np.asarray(x, float) for x in each)), dtypes[0])]
    return lambda *each: [np.asarray(run(*each), dtypes[0])]


def _shuffled(op: DimShuffle, x: Array) -> list[Array]:
    order = [0, *(axis + 1 for axis in (*op.shuffle, *op.drop))]
    shape = [1 if axis == "x" else x.shape[axis + 1] for axis in op.new_order]
    return [x.transpose(order).reshape(len(x), *shape)]


def _selected(count: int, places: Array, *arrays: Array) -> list[Array]:
    points = max(map(len, arrays[:count]))
    flat = [np.broadcast_to(x.reshape(len(x), -1), (points, x[0].size)) for x in arrays[:count]]
    return [np.take(flat[0] if count == 1 else np.hstack(flat, dtype=float), places, axis=1)]


def _product(a: Array, b: Array) -> list[Array]:
    # With one matrix for all the points, a single large product is far quicker than many small.
    if len(a) == 1 and a.ndim == b.ndim == 3:
        return [np.tensordot(b, a[0], (1, 1)).transpose(0, 2, 1)]
    if len(b) == 1 and a.ndim == b.ndim == 3:
        return [np.tensordot(a, b[0], 1)]
    return [np.matmul(a, b)]


def _checked(failed: float, value: Array, *conditions: Array) -> list[Array]:
    holds = reduce(np.logical_and, conditions)
    if holds.all():
        return [value]
    return [np.where(holds.reshape(-1, *[1] * (value.ndim - 1)), value, failed)]


def _one_by_one(node: Apply, *arrays: Array) -> list[Array]:
    found = []
    for point in range(max(map(len, arrays))):
        values = [
            each.data if isinstance(each, Constant) else x[point % len(x), ...]
            for each, x in zip(node.inputs, arrays, strict=True)
        ]
        try:
            found.append(perform(node, values))
        except np.linalg.LinAlgError:
            if any(None in each.type.shape for each in node.outputs):
                raise
            found.append([np.full(shape_of(each), np.nan) for each in node.outputs])
    return [np.array(each) for each in zip(*found, strict=True)]


def _replayed(node: Apply, *arrays: Array) -> Sequence[Array]:
    try:
        return node.op.compute_each(*arrays)
    except np.linalg.LinAlgError:
        return _one_by_one(node, *arrays)


def rule_for(node: Apply) -> Rule:
    op = node.op
    if isinstance(op, Elemwise):
        return _elementwise(node)
    if isinstance(op, DimShuffle):
        return partial(_shuffled, op)
    if isinstance(op, CAReduce) and (ufunc := _REDUCTIONS.get(type(op.scalar_op))):
        axes = range(node.inputs[0].ndim) if op.axis is None else op.axis
        shifted, dtype = tuple(axis + 1 for axis in axes), node.outputs[0].dtype
        return lambda x: [ufunc.reduce(x, shifted, dtype)]
    if is_product(node):
        return _product
    if isinstance(op, basic.ScalarFromTensor | basic.TensorFromScalar):
        return lambda x: [x]
    if isinstance(op, CheckAndRaise):
        return partial(_checked, -np.inf if isinstance(op, CheckParameterValue) else np.nan)
    if (found := selection(node)) is not None:
        return partial(_selected, len(found[0]), found[1])
    if isinstance(op, FormulaOp):
        outputs = [each.type() for each in node.outputs]
        return partial(_replayed, Apply(with_large_constants(op, node), node.inputs, outputs))
    if isinstance(op, Blockwise) and not op.batch_ndim(node):
        node = Apply(op.core_op, node.inputs, [each.type() for each in node.outputs])
    return partial(_one_by_one, node)


def with_leading_axis(value: object) -> Array:
    if isinstance(value, np.ndarray | np.generic):
        return value[None]  # type: ignore[index]
    held = np.empty(1, object)
    held[0] = value
    return held


class BatchFunction:
    """From the inputs' values at some points, (points, …), to the outputs'. It is thread-safe."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        nodes = list(toposort(outputs))
        read = [*outputs, *(each for node in nodes for each in node.inputs)]
        self.constants = {x: with_leading_axis(x.data) for x in read if isinstance(x, Constant)}
        last_use = {each: node for node in nodes for each in node.inputs if each not in outputs}
        self.steps = [
            (node, rule_for(node), {each for each in node.inputs if last_use.get(each) is node})
            for node in nodes
        ]
        # The most entries that one point takes in any array.
        self.width = max((size_of(x) for x in read if not isinstance(x, Constant)), default=1)

    def __call__(self, points: int, *arrays: Array) -> list[Array]:
        values = self.constants | dict(zip(self.inputs, arrays, strict=True))
        with np.errstate(all="ignore"):
            for node, rule, finished in self.steps:
                found = rule(*[values[each] for each in node.inputs])
                values.update(zip(node.outputs, found, strict=True))
                for each in finished:
                    del values[each]
        return [np.broadcast_to(values[x], (points, *shape_of(x))) for x in self.outputs]
