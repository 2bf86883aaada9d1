"""Forms of a log likelihood whose derivatives hold their digits far into the tails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.math import Erf, Erfc, Log1mexp

type Change = Callable[[Apply, list[Variable], set[Variable]], Variable | None]

_FAR = -40.0


def scalar_op(variable: Variable) -> Any:
    return getattr(variable.owner.op, "scalar_op", None) if variable.owner else None


def following(outputs: Sequence[Variable], f: Variable) -> set[Variable]:
    """Return the variables that depend on f."""
    found = {f}
    for node in toposort(outputs):
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _rebuilt(graph: Variable, f: Variable, change: Change) -> Variable:
    """Copy what depends on f, letting `change` give any node's output in terms of new inputs."""
    moving = following([graph], f)
    made: dict[Variable, Variable] = {}
    for node in (each for each in toposort([graph]) if each.outputs[0] in moving):
        inputs = [made.get(each, each) for each in node.inputs]
        if (changed := change(node, inputs, moving)) is not None:
            made[node.outputs[0]] = changed
        else:
            copy = node.clone_with_new_inputs(inputs, strict=False)
            made.update(zip(node.outputs, copy.outputs, strict=True))
    return made.get(graph, graph)


def _log_odds(u: Variable) -> Variable:
    """Return the logit of erfc(u)/2."""
    sign = pt.switch(u > 0, 1.0, -1.0)
    log_tail = pt.log(pt.erfcx(sign * u) / 2) - u * u
    return sign * (log_tail - pt.log1p(-pt.exp(log_tail)))


def with_logistic_probits(distribution: Variable, f: Variable) -> Variable:
    """Write each normal distribution function as a sigmoid, whose logarithms PyTensor keeps."""

    def change(node: Apply, inputs: list[Variable], moving: set[Variable]) -> Variable | None:
        if isinstance(op := scalar_op(node.outputs[0]), Erfc):
            return 2 * pt.sigmoid(_log_odds(inputs[0]))
        return 2 * pt.sigmoid(_log_odds(-inputs[0])) - 1 if isinstance(op, Erf) else None

    return _rebuilt(distribution, f, change)


def with_checks_as_values(logp: Variable, f: Variable) -> Variable:
    """Return −∞ where PyMC would raise for a parameter."""

    def change(node: Apply, inputs: list[Variable], moving: set[Variable]) -> Variable | None:
        if not isinstance(node.op, CheckAndRaise) or not inputs[0].dtype.startswith("float"):
            return None
        return pt.switch(pt.all([pt.cast(x, "bool") for x in inputs[1:]]), inputs[0], -np.inf)

    return _rebuilt(logp, f, change)


def _is_impossible(variable: Variable) -> bool:
    return isinstance(variable, Constant) and bool(np.all(variable.data == -np.inf))


def _singles_out(test: Variable, moving: set[Variable]) -> bool:
    """Whether a test holds only at single values of f."""
    if isinstance(op := scalar_op(test), scalar.AND | scalar.Mul):
        return any(_singles_out(each, moving) for each in test.owner.inputs)
    return isinstance(op, scalar.EQ | scalar.IsInf) and test in moving


def without_edges(logp: Variable, f: Variable) -> Variable:
    """Return the formula that holds inside the support. Its derivatives are far shorter."""

    def change(node: Apply, inputs: list[Variable], moving: set[Variable]) -> Variable | None:
        if isinstance(node.op, CheckAndRaise):
            return inputs[0]
        if isinstance(scalar_op(node.outputs[0]), Log1mexp):
            # Its own derivatives divide powers of exp(−x), which overflow.
            far = inputs[0] < _FAR
            return pt.switch(far, -pt.exp(inputs[0]), pt.log1mexp(pt.switch(far, _FAR, inputs[0])))
        if not isinstance(scalar_op(node.outputs[0]), scalar.Switch):
            return None
        test, first, second = node.inputs
        if second in moving and (_is_impossible(first) or _singles_out(test, moving)):
            return inputs[2]
        return inputs[1] if first in moving and _is_impossible(second) else None

    return _rebuilt(logp, f, change)


def shift_of(distribution: Variable, f: Variable) -> Variable:
    """Return h, where f enters only as f + h, or as a multiple of exp(f + h)."""
    moving, shift, current = following([distribution], f), pt.zeros(1), f
    nodes, exponentiated = list(toposort([distribution])), False
    while len(users := [node for node in nodes if current in node.inputs]) == 1:
        op, inputs = scalar_op(users[0].outputs[0]), users[0].inputs
        others = [each for each in inputs if each not in moving]
        if op is None or len(others) != len(inputs) - 1 or users[0].outputs[0].ndim != 1:
            break
        if isinstance(op, scalar.Mul) and exponentiated:
            shift = sum((pt.log(pt.maximum(abs(each), 1e-300)) for each in others), shift)
        elif isinstance(op, scalar.Add) and not exponentiated:
            shift = sum(others, shift)
        elif isinstance(op, scalar.Sub) and not exponentiated and inputs[0] is current:
            shift = shift - others[0]
        elif isinstance(op, scalar.Exp) and not exponentiated:
            exponentiated = True
        else:
            break
        current = users[0].outputs[0]
    return pt.switch(pt.isnan(shift) | pt.isinf(shift), 0.0, shift)
