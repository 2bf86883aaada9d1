"""Reads PyMC's graph of a log likelihood into a scalar formula for one row.

An axis that does not run over the rows, such as a mixture's components or ordinal levels, is
written out entry by entry. So an index into a tensor has numbers, and `ROW` for the rows' axis.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, special
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import All, Dot
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, indices_from_subtensor

from pmgp.likelihoods.symbolic.expression import Expression, apply, switch, verbatim, wrapped
from pmgp.likelihoods.symbolic.logarithms import log_add_exp

ROW = slice(None)
type Index = tuple[Any, ...]

_PASSES_ON = SpecifyShape, TypeCastingOp, basic.ScalarFromTensor, basic.TensorFromScalar
# Without f in it, any other operation stays in PyTensor, and its result is a symbol.
_READ_WITHOUT_F = Elemwise, DimShuffle, basic.Alloc, CheckAndRaise, Subtensor, Shape, *_PASSES_ON
_ON_TRUTH_VALUES: dict[Any, Callable[..., Expression]] = {
    ps.and_: lambda x, y: x * y,
    ps.or_: lambda x, y: apply(ps.gt, x + y, 0.0),
    ps.xor: lambda x, y: apply(ps.neq, x, y),
    ps.invert: lambda x: 1 - x,
}
_MOST_ENTRIES = 200


class NotElementwise(Exception):
    """The graph mixes rows, or has an operation that cannot be written out for one."""


def read_scalar(graph: Variable) -> Expression:
    return Reader(None, lambda tensor, axis: None).entry(graph, ())


class Reader:
    """Turns one entry of a tensor into an `Expression`.

    `length` gives the length of a tensor's axis, or None if that axis runs over the rows.
    """

    def __init__(self, f: Variable | None, length: Callable[[Variable, int], int | None]) -> None:
        self.f, self._length_of = f, length
        self.checks: list[Expression] = []  # what the parameters must satisfy
        self._entries: dict[tuple[Variable, Index], Expression] = {}

    def entry(self, tensor: Variable, index: Index) -> Expression:
        index = tuple(0 if n == 1 else i for i, n in zip(index, _shape(tensor), strict=True))
        if (tensor, index) not in self._entries:
            self._entries[tensor, index] = self._read(tensor, index)
        return self._entries[tensor, index]

    def _has_f(self, tensor: Variable) -> bool:
        return self.f in ancestors([tensor])

    def _length(self, tensor: Variable, axis: int) -> int:
        length = _shape(tensor)[axis] or self._length_of(tensor, axis)
        if length is None or length > _MOST_ENTRIES:
            raise NotElementwise
        return length

    def _read(self, tensor: Variable, index: Index) -> Expression:
        if isinstance(tensor, Constant) and np.unique(np.asarray(tensor.data)[index]).size == 1:
            return wrapped(np.asarray(tensor.data)[index].flat[0])
        if tensor is self.f:
            if index != (ROW,):
                raise NotElementwise
            return wrapped(tensor)
        node = tensor.owner
        if node and (isinstance(node.op, _READ_WITHOUT_F) or self._has_f(tensor)):
            try:
                return self._result(node, tensor, index)
            except NotElementwise:
                if self._has_f(tensor):
                    raise
        return wrapped(tensor if index in ((), (ROW,)) else tensor[index])

    def _result(self, node: Apply, output: Variable, index: Index) -> Expression:
        op, inputs = node.op, node.inputs
        if isinstance(op, Elemwise) and len(node.outputs) == 1:
            return _elementwise(node, [self.entry(each, index) for each in inputs])
        if isinstance(op, DimShuffle):
            places = dict(zip(op.new_order, index, strict=True))
            return self.entry(inputs[0], tuple(places.get(i, 0) for i in range(inputs[0].ndim)))
        if isinstance(op, CheckAndRaise):
            self.checks += [check for each in inputs[1:] for check in self._conditions(each)]
        if isinstance(op, (CheckAndRaise, basic.Alloc, *_PASSES_ON)):
            return self.entry(inputs[0], index[len(index) - len(_shape(inputs[0])) :])
        if isinstance(op, special.LogAddExp):
            own = (self.entry(each, index[len(index) - each.ndim :]) for each in inputs)
            return reduce(log_add_exp, own)
        if isinstance(op, special.LogSumExp | CAReduce):
            return self._reduced(node, index)
        if isinstance(op, special.Softmax | special.LogSoftmax):
            total = reduce(log_add_exp, self._along(inputs[0], index, op.axis))
            share = self.entry(inputs[0], index) - total
            return apply(ps.exp, share) if isinstance(op, special.Softmax) else share
        if isinstance(op, OpFromGraph):
            return self.entry(inline_ofg_node(node)[node.outputs.index(output)], index)
        if isinstance(op, Dot):
            rows = self._along(inputs[0], (index[0], 0), [1])
            columns = self._along(inputs[1], (0, index[1]), [0])
            return apply(ps.add, *(x * y for x, y in zip(rows, columns, strict=True)))
        if isinstance(op, CumOp) and op.axis is not None:
            before = self._along(inputs[0], index, [op.axis])[: _number(index[op.axis]) + 1]
            return apply(ps.add if op.mode == "add" else ps.mul, *before)
        return self._picked(node, index)

    def _picked(self, node: Apply, index: Index) -> Expression:
        op, inputs = node.op, node.inputs
        if isinstance(op, Shape | Shape_i):
            return wrapped(self._length(inputs[0], op.i if not index else _number(index[0])))
        if isinstance(op, basic.Join):
            place = _number(index[op.axis])
            for piece in inputs:
                if place < (length := self._length(piece, op.axis)):
                    return self.entry(piece, (*index[: op.axis], place, *index[op.axis + 1 :]))
                place -= length
        if isinstance(op, Subtensor):
            return self._sliced(inputs[0], indices_from_subtensor(inputs[1:], op.idx_list), index)
        if isinstance(op, AdvancedSubtensor) and op.idx_list == (0, 1) and inputs[0].ndim == 2:
            return self._taken_along(inputs[0], inputs[1], inputs[2], index)
        raise NotElementwise

    def _along(self, tensor: Variable, index: Index, axes: Any) -> list[Expression]:
        """Return the entries at every place on some axes, and at `index` on the others."""
        places = [range(self._length(tensor, i)) if i in axes else [x] for i, x in enumerate(index)]
        return [self.entry(tensor, each) for each in itertools.product(*places)]

    def _reduced(self, node: Apply, index: Index) -> Expression:
        [tensor], op, kept = node.inputs, node.op, iter(index)
        axes = range(tensor.ndim) if op.axis is None else op.axis
        whole = tuple(0 if i in axes else next(kept) for i in range(tensor.ndim))
        if not isinstance(op, CAReduce):
            return reduce(log_add_exp, self._along(tensor, whole, axes))
        pair = _ON_TRUTH_VALUES.get(op.scalar_op) or (lambda x, y: apply(op.scalar_op, x, y))
        return reduce(pair, self._along(tensor, whole, axes))

    def _sliced(self, tensor: Variable, keys: Index, index: Index) -> Expression:
        def number(key: Variable | None) -> int | None:
            return None if key is None else int(_number(self.entry(key, ()).value))

        inner, outer = [], iter(index)
        for axis, key in enumerate((*keys, *[ROW] * (tensor.ndim - len(keys)))):
            if not isinstance(key, slice):
                inner.append(range(self._length(tensor, axis))[number(key) or 0])
            elif key == ROW:
                inner.append(next(outer))
            else:
                places = range(self._length(tensor, axis))
                chosen = places[number(key.start) : number(key.stop) : number(key.step)]
                inner.append(chosen[_number(next(outer))])
        return self.entry(tensor, tuple(inner))

    def _taken_along(
        self, table: Variable, rows: Variable, column: Variable, index: Index
    ) -> Expression:
        """Return table[row, column[row]], as the probability of an observed level is."""
        counted = rows.owner.inputs[0] if rows.owner else rows
        if not (counted.owner and isinstance(counted.owner.op, basic.ARange)) or index[0] != ROW:
            raise NotElementwise
        if [self.entry(each, ()).value for each in counted.owner.inputs[::2]] != [0, 1]:
            raise NotElementwise
        level, kinds = self.entry(column, index), list[tuple[Expression, Expression]]()
        for k, entry in enumerate(self._along(table, (ROW, 0), [1])):
            is_this = apply(ps.eq, level, k)
            if kinds and (merged := self._merged(is_this, entry, kinds[-1][1])):
                is_this, entry = kinds.pop()[0] + is_this, merged
            kinds.append((is_this, entry))
        return reduce(lambda rest, kind: switch(kind[0], kind[1], rest), kinds[1:], kinds[0][1])

    def _merged(self, test: Expression, x: Expression, y: Expression) -> Expression | None:
        """Return switch(test, x, y) as one formula of f, if they differ only in parts without f."""
        if x is y or self.f not in x.symbols | y.symbols:
            return switch(test, x, y)
        if x.op is None or x.op != y.op:
            return None
        args = [self._merged(test, *pair) for pair in zip(x.args, y.args, strict=True)]
        return apply(x.op, *filter(None, args)) if all(args) else None

    def _conditions(self, test: Variable) -> Iterator[Expression]:
        """Yield what must hold in a row, for a test of all the rows to pass."""
        op = test.owner and test.owner.op
        if isinstance(op, basic.MakeVector | All | basic.ScalarFromTensor):
            for each in test.owner.inputs:
                yield from self._conditions(each)
        elif not self._has_f(test):
            yield self.entry(test.all() if _shape(test) else test, ())
        else:
            for axis in range(test.ndim):
                others = set(range(test.ndim)) - {axis}
                try:
                    yield from self._along(test, (ROW,) * test.ndim, others)
                    return
                except NotElementwise:
                    continue
            raise NotElementwise


def _shape(variable: Variable) -> tuple[int | None, ...]:
    return getattr(variable.type, "shape", ())


def _number(place: Any) -> Any:
    if place is None or place == ROW:
        raise NotElementwise
    return place


def _elementwise(node: Apply, args: list[Expression]) -> Expression:
    op, dtype = node.op.scalar_op, np.dtype(node.outputs[0].dtype)
    if isinstance(op, ps.Cast):
        if dtype.kind == "b":
            return apply(ps.neq, args[0], 0.0)
        truncates = dtype.kind != "f" and node.inputs[0].dtype.startswith("float")
        return apply(ps.trunc, *args) if truncates else args[0]
    if op in _ON_TRUTH_VALUES:
        if dtype.kind != "b":
            raise NotElementwise
        return reduce(_ON_TRUTH_VALUES[op], args) if args[1:] else _ON_TRUTH_VALUES[op](*args)
    if op == ps.second:
        return args[1]
    if any(each.symbols for each in args):
        return apply(op, *args)
    # PyMC's constants may be in single precision.
    value = verbatim(op, *args).value or 0.0
    return wrapped(dtype.type(value) if math.isfinite(value) else value)
