"""Runs a graph of elementwise operations as NumPy calls, which a recording can repeat."""

from __future__ import annotations

import hashlib
import math
import uuid
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor
from pytensor import scalar
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import math as scalar_math
from pytensor.tensor.basic import Alloc, MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All, Sum
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from scipy import special

from pmgp.graphs.host_op import HostOp
from pmgp.graphs.interpreter import interpret
from pmgp.jit.arrays import is_varying

Array = np.ndarray

_RECURRENCE_STEPS, _BERNOULLI = 12, special.bernoulli(16)[2::2].tolist()


def _softplus(x: Array) -> Array:
    return np.maximum(x, 0.0) + np.log1p(np.exp(-abs(x)))


def _log1mexp(x: Array) -> Array:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _polygamma(order: Array, x: Array) -> Array:
    """Return a derivative of digamma at x > 0, from Stirling's series at x + 12."""
    k, far = int(order.item()), 1.0 / (x + _RECURRENCE_STEPS)
    series = 0.0 * far
    for j in range(len(_BERNOULLI), 0, -1):
        series = (series + _BERNOULLI[j - 1] * math.perm(2 * j + k - 1, k - 1)) * (far * far)
    total = (math.factorial(k - 1) + math.factorial(k) / 2 * far + series) * far**k
    for step in range(_RECURRENCE_STEPS):
        total = total + math.factorial(k) / (x + step) ** (k + 1)
    return total if k % 2 else -total


def _chained(ufunc: np.ufunc) -> Callable[..., Array]:
    return lambda *arrays: reduce(ufunc, arrays)


# Truth values are held as 0 and 1.
_FUNCTIONS: dict[type, Callable[..., Any]] = {
    scalar.Add: _chained(np.add),
    scalar.Mul: _chained(np.multiply),
    scalar.Sub: np.subtract,
    scalar.TrueDiv: np.divide,
    scalar.Neg: np.negative,
    scalar.Reciprocal: lambda x: 1.0 / x,
    scalar.Pow: lambda x, n: x ** int(n.item()) if _is_small_power(n) else np.power(x, n),
    scalar.Sqr: np.square,
    scalar.Sqrt: np.sqrt,
    scalar.Abs: np.absolute,
    scalar.Sign: np.sign,
    scalar.Exp: np.exp,
    scalar.Expm1: np.expm1,
    scalar.Log: np.log,
    scalar.Log1p: np.log1p,
    scalar.Tanh: np.tanh,
    scalar.Sin: np.sin,
    scalar.Cos: np.cos,
    scalar.ArcTan: np.arctan,
    scalar.Floor: np.floor,
    scalar.Trunc: np.trunc,
    scalar.Maximum: _chained(np.maximum),
    scalar.Minimum: _chained(np.minimum),
    scalar.Identity: lambda x: x,
    scalar.Second: lambda like, x: np.broadcast_to(x, np.broadcast_shapes(like.shape, x.shape)),
    scalar.Switch: np.where,
    scalar.LT: np.less,
    scalar.GT: np.greater,
    scalar.LE: np.less_equal,
    scalar.GE: np.greater_equal,
    scalar.EQ: np.equal,
    scalar.NEQ: np.not_equal,
    scalar.IsNan: lambda x: x != x,
    scalar.IsInf: lambda x: abs(x) == np.inf,
    scalar_math.Sigmoid: lambda x: 1.0 / (1.0 + np.exp(-x)),
    scalar_math.Softplus: _softplus,
    scalar_math.Log1mexp: _log1mexp,
    scalar_math.Erf: special.erf,
    scalar_math.Erfc: special.erfc,
    scalar_math.Erfcx: special.erfcx,
    scalar_math.GammaLn: special.gammaln,
    scalar_math.Psi: special.digamma,
    scalar_math.PolyGamma: _polygamma,
}
_LOGIC: dict[type, Callable[..., Any]] = {
    scalar.AND: _chained(np.multiply),
    scalar.OR: _chained(np.maximum),
    scalar.Invert: lambda x: 1.0 - x,
}


def _is_small_power(exponent: Array) -> bool:
    return not is_varying(exponent) and exponent.size == 1 and exponent.item() in (2, 3, 4)


def as_doubles(values: Any) -> Any:
    return values.astype(float, copy=False) if is_varying(values) else np.asarray(values, float)


def elementwise_function(op: scalar.ScalarOp) -> Callable[..., Any]:
    """Return an operation as a function of arrays of doubles, which broadcast."""
    if type(op) in _FUNCTIONS:
        return _FUNCTIONS[type(op)]
    if name := getattr(op, "nfunc_spec", None):
        library = special if name[0].startswith("scipy.special.") else np
        function = getattr(library, name[0].rpartition(".")[2])
    else:
        function = np.vectorize(op.impl, otypes=[float])
    # Making plain arrays of the inputs ends a recording.
    return lambda *arrays: function(*map(np.asarray, arrays))


def _elementwise(node: Apply) -> Callable[..., Any] | None:
    if not isinstance(node.op, Elemwise) or len(node.outputs) > 1:
        return None
    op, dtype = node.op.scalar_op, node.outputs[0].dtype
    if isinstance(op, scalar.Cast):
        if dtype == "float64" or node.inputs[0].dtype == "bool":
            return _FUNCTIONS[scalar.Identity]
        return np.trunc if dtype == "int64" else None
    if isinstance(op, scalar.UnaryBitOp | scalar.BinaryBitOp):
        return _LOGIC.get(type(op)) if dtype == "bool" else None
    return elementwise_function(op)


def _as_call(node: Apply) -> Callable[..., Any]:
    op = node.op
    if function := _elementwise(node):
        return function
    if isinstance(op, DimShuffle) and list(op.shuffle) == sorted(op.shuffle):
        return lambda x: x.reshape(tuple(1 if i == "x" else x.shape[i] for i in op.new_order))
    if isinstance(op, Sum):
        return lambda x: x.sum(axis=op.axis)
    if isinstance(op, All) and node.inputs[0].dtype == "bool" and not node.outputs[0].ndim:
        return lambda x: x.min()
    if isinstance(op, MakeVector) and node.inputs:
        return lambda *each: np.concatenate([x.reshape(1) for x in each])
    if isinstance(op, Alloc):
        return lambda x, *shape: np.broadcast_to(x, tuple(map(int, shape)))
    if isinstance(op, Shape | Shape_i):
        return lambda x: x.shape[op.i] if isinstance(op, Shape_i) else x.shape
    if isinstance(op, SpecifyShape | CheckAndRaise | ScalarFromTensor | TensorFromScalar):
        return lambda x, *_: x
    return _Interpreted(node)


class _Interpreted:
    """Any other Op, by its own Python. It ends a recording, unless its inputs are constants."""

    def __init__(self, node: Apply) -> None:
        inputs = [each if isinstance(each, Constant) else each.type() for each in node.inputs]
        self.free = {i: each for i, each in enumerate(inputs) if not isinstance(each, Constant)}
        outputs = node.clone_with_new_inputs(inputs).outputs
        self.run = interpret(list(self.free.values()), outputs if outputs[1:] else outputs[0])

    def __call__(self, *arrays: Any) -> Any:
        return self.run(*(np.asarray(arrays[i], each.dtype) for i, each in self.free.items()))


class Program:
    """A function from arrays of doubles to such arrays. It needs no compiler."""

    is_elementwise = False  # its inputs have the graph's axes, and no others

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        nodes = list(toposort(outputs, blockers=inputs))
        self.constants = {
            each: as_doubles(each.data) if hasattr(each.type, "dtype") else each.data
            for each in ancestors(outputs, blockers=inputs)
            if isinstance(each, Constant)
        }
        last_use = {each: node for node in nodes for each in node.inputs if each not in outputs}
        self.steps = [
            (node, _as_call(node), {each for each in node.inputs if last_use.get(each) is node})
            for node in nodes
        ]

    def __reduce__(self) -> tuple[object, ...]:
        return Program, (self.inputs, self.outputs)

    def __call__(self, *arrays: Array) -> list[Array]:
        values = self.constants | dict(zip(self.inputs, arrays, strict=True))
        with np.errstate(all="ignore"):
            for node, call, finished in self.steps:
                found = call(*(values[each] for each in node.inputs))
                found = found if node.outputs[1:] else [found]
                values.update(zip(node.outputs, map(as_doubles, found), strict=True))
                for each in finished:
                    del values[each]
        return [values[each] for each in self.outputs]


def digest(outputs: Sequence[Variable], inputs: Sequence[Variable] = ()) -> str:
    """Return a text that two graphs share only if they compute the same from these inputs."""
    total = hashlib.sha256()
    printed = partial(pytensor.dprint, file="str", print_type=True, id_type="CHAR")
    total.update(printed([*inputs, *outputs]).encode())
    for each in ancestors(outputs):
        op = each.owner and getattr(each.owner.op, "scalar_op", each.owner.op)
        if isinstance(each, Constant) and isinstance(each.data, np.ndarray):
            total.update(each.data.tobytes())
        elif op:
            total.update(fingerprint(op).encode())
    return total.hexdigest()


def fingerprint(op: Op) -> str:
    if isinstance(op, HostOp):
        return op.key
    if type(op).__module__.partition(".")[0] in ("pytensor", "pymc", "pmgp"):
        return str(op)
    # What a user's own Op prints need not say what it computes.
    return uuid.uuid4().hex
