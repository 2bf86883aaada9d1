"""Evaluate small PyTensor graphs without waiting for a compiler."""

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import resolve_shapes
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import GraphRewriter, dfs_rewriter, node_rewriter
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
from pytensor.graph.utils import MissingInputError
from pytensor.scalar.basic import Pow
from pytensor.tensor.random.type import RandomType

type Point = Mapping[str, Any] | None

# An Op keeps the storage of its inner function, and may stand in many graphs.
_INTERPRETING = threading.RLock()


@node_rewriter([OpFromGraph])
def _inline(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return inline_ofg_node(node)


class _Mode(Mode):
    """A mode that keeps its rewrites, which take longer to look up than a small graph to run."""

    _kept: tuple[int, GraphRewriter] | None = None

    @property
    def optimizer(self) -> GraphRewriter:
        # A module that is imported later may register more of them.
        if self._kept is None or self._kept[0] != len(sys.modules):
            self._kept = len(sys.modules), super().optimizer
        return self._kept[1]


def without_compiler(rewrites: str | None = None) -> Mode:
    """Return a mode that runs on NumPy. It inlines inner graphs, which PyTensor compiles to C."""
    return _Mode("py", rewrites).register((dfs_rewriter(_inline, ignore_newtrees=False), -1))


_PLAIN = without_compiler()


def interpret(inputs: Sequence[Variable], outputs: Any) -> Callable[..., Any]:
    """Turn a graph into a function that runs on NumPy."""
    with _INTERPRETING:
        function = pytensor.function(list(inputs), outputs, mode=_PLAIN, on_unused_input="ignore")

    def quiet(*values: Any) -> Any:
        # A switch computes both of its branches; callers inspect the result for NaN.
        with _INTERPRETING, np.errstate(all="ignore"):
            return function(*values)

    return quiet


def fixed_value(tensor: Variable) -> np.ndarray | None:
    """Give the value of a tensor made of constants alone, or None."""
    if isinstance(tensor, Constant):
        return np.asarray(tensor.data)
    if all(isinstance(leaf, Constant) for leaf in graph_inputs([tensor])):
        return np.asarray(interpret([], tensor)())
    return None


def with_safe_powers(graph: Variable) -> Variable:
    """Return the same values, written so that x⁰ has a slope at x = 0 and not 0 · ∞."""
    powers = [
        each
        for each in ancestors([graph])
        if each.owner and isinstance(getattr(each.owner.op, "scalar_op", None), Pow)
    ]
    made: dict[Variable, Variable] = {}
    for node in toposort([graph]) if powers else ():
        inputs = [made.get(each, each) for each in node.inputs]
        if node.outputs[0] in powers:
            base, is_zero = inputs[0], pt.eq(inputs[1], 0)
            outputs = [pt.switch(is_zero, 1, base) ** inputs[1]]
        elif inputs != node.inputs:
            outputs = node.clone_with_new_inputs(inputs, strict=False).outputs
        else:
            continue
        made.update(zip(node.outputs, outputs, strict=True))
    return made.get(graph, graph)


def known_shape(tensor: Variable) -> tuple[int, ...] | None:
    """Give a tensor's shape, or None if it depends on an input that has no value."""
    if None not in tensor.type.shape:
        return tensor.type.shape
    try:
        # Resolving the shape first avoids drawing from a prior, which may be flat or slow.
        [shape] = resolve_shapes([tensor.shape])
        return tuple(interpret([], shape)().tolist())
    except MissingInputError:
        return None


def at_point(
    outputs: Sequence[Variable], point: Point
) -> tuple[list[Variable], dict[str, Variable]]:
    """Put the values in ``point`` in place of the variables with those names.

    Returns the new outputs, and the shared variables that now hold the values.
    """
    point = {} if point is None else point
    if not isinstance(point, Mapping):
        raise TypeError("point must be a dict from the names of hyperparameters to values.")
    named = [variable for variable in ancestors(outputs) if variable.name in point]
    reached = set(ancestors(outputs, blockers=named))
    replacements = {}
    for variable in (variable for variable in named if variable in reached):
        value = np.asarray(point[variable.name], dtype=variable.dtype)
        if not variable.type.is_valid_value(value):
            raise ValueError(
                f"point[{variable.name!r}] has shape {value.shape}, but that variable has shape "
                f"{variable.type.shape}. Pass one value of it, such as pm.find_MAP returns."
            )
        replacements[variable] = pytensor.shared(value, variable.name, shape=variable.type.shape)
    outputs = clone_replace(list(outputs), replacements)
    random = {
        variable.name or "an unnamed variable"
        for variable in ancestors(outputs)
        if variable.owner and any(isinstance(i.type, RandomType) for i in variable.owner.inputs)
    }
    if random:
        raise ValueError(
            f"The kernel depends on random variables with no value: {', '.join(sorted(random))}. "
            "Pass their values by name in point=, such as pm.find_MAP returns."
        )
    return list(outputs), {value.name: value for value in replacements.values()}


def evaluate(graph: Variable, point: Point = None) -> np.ndarray:
    """Give the value of a graph, with its random hyperparameters taken from ``point``."""
    [graph], _ = at_point([graph], point)
    return np.asarray(interpret([], graph)(), dtype=float)
