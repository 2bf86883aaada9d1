"""Marks the f of `LatentGP.prior` in a graph, where it is a deterministic like any other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pytensor.compile.ops import TypeCastingOp, ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.rewriting.basic import register_canonicalize, register_useless

from pmgp.graphs.internals import register_vectorising


class LatentValues(TypeCastingOp):
    """The identity. It survives the cloning of a model, and is gone once a graph is compiled."""

    regression: Any = None  # the GP and its inputs, a `Regression`, once they are bound

    # Each stands for its own GP.
    __eq__, __hash__ = object.__eq__, object.__hash__
    make_node, infer_shape, pullback = ViewOp.make_node, ViewOp.infer_shape, ViewOp.pullback


register_vectorising(LatentValues, lambda op, node, values: op.make_node(values))


@register_useless
@register_canonicalize("fast_compile")
@node_rewriter([LatentValues])
def remove_mark(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable]:
    return node.inputs


def marker_of(variable: Variable) -> LatentValues | None:
    """Return the mark of a named variable that is a `LatentGP`'s f, or else None."""
    node = variable.owner if variable.name else None
    if node is not None and isinstance(node.op, ViewOp) and node.inputs[0].name is None:
        node = node.inputs[0].owner
    return node.op if node is not None and isinstance(node.op, LatentValues) else None
