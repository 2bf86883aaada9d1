"""The offset that a likelihood adds to f, such as an intercept or the logarithm of an exposure."""

from __future__ import annotations

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort


def scalar_op(variable: Variable) -> scalar.ScalarOp | None:
    return getattr(variable.owner.op, "scalar_op", None) if variable.owner else None


def following(outputs: Sequence[Variable], f: Variable) -> set[Variable]:
    """Return the variables that depend on f."""
    found = {f}
    for node in toposort(outputs):
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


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
