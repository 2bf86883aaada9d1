"""A log likelihood as a function of f and of parameters that are worked out before f is known."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import resolve_shapes, rewrite_pregrad
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.replace import clone_replace, graph_replace
from pytensor.graph.traversal import ancestors, walk
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.tensor import TensorType, TensorVariable

from pmgp.graphs.evaluator import Evaluator, sources
from pmgp.graphs.program import Program, digest
from pmgp.graphs.tensors import Tensors
from pmgp.likelihoods.offset import following
from pmgp.likelihoods.symbolic.derivatives import derivative, without_support_tests
from pmgp.likelihoods.symbolic.evaluation import ElementwiseProgram, as_tensors, formula_digest
from pmgp.likelihoods.symbolic.expression import (
    Expression,
    in_order,
    rebuilt,
    switch,
    vanishing,
    verbatim,
    wrapped,
)
from pmgp.likelihoods.symbolic.logarithms import with_stable_logs
from pmgp.likelihoods.symbolic.reader import ROW, NotElementwise, Reader

type RowProgram = ElementwiseProgram | Program
type Shapes = Sequence[tuple[int, ...] | None]

_OTHER_LENGTH = Assert(
    "The likelihood's number of levels or components has changed. Build the model again."
)


class Density(ABC):
    """Makes programs of f and of the values of the `parameters`."""

    parameters: list[TensorVariable]  # graphs of y and of the likelihood's inputs, in doubles
    key: str  # the same for two only if their programs are

    @abstractmethod
    def value(self, checked: bool) -> RowProgram:
        """Return the log likelihood. If `checked`, it is −∞ where PyMC refuses a parameter."""

    @abstractmethod
    def in_f(self, *orders: int) -> RowProgram:
        """Return derivatives of these orders in f. From the second on, they are negated."""

    @abstractmethod
    def pullback(self, wanted: Sequence[int]) -> RowProgram:
        """Return the gradient of Σ adjoints · in_f(0, 1, 2) in some parameters, by row or whole.

        It takes the three adjoints after f.
        """

    @abstractmethod
    def graph(self, f: TensorVariable, parameters: Tensors) -> TensorVariable:
        """Return the checked log likelihood as a graph."""


def read_density(
    logp: TensorVariable,
    f: TensorVariable,
    y: TensorVariable,
    inputs: Tensors,
    columns: int,
    shapes: Shapes,
) -> Density:
    """Read PyMC's `logp`. The first `columns` of the `inputs` are data by row."""
    known = [(i, inputs[i], shape) for i, shape in enumerate(shapes) if shape is not None]
    # A length that differs between these two sets of inputs is the number of rows.
    examples = [
        {
            x: np.zeros((rows, *shape[1:]) if i < columns else shape, x.dtype)
            for i, x, shape in known
        }
        for rows in (2, 3)
    ]
    same_lengths = []

    def length(tensor: Variable, axis: int) -> int | None:
        [graph] = resolve_shapes([tensor.shape[axis]])
        if sources([graph], examples[0]):
            return None
        found, other = (int(Evaluator([graph], each)()[0]) for each in examples)
        if found != other:
            return None
        same_lengths.append(wrapped(_OTHER_LENGTH(1.0, pt.eq(graph, found))))
        return found

    reader = Reader(f, length)
    try:
        value = reader.entry(logp, (ROW,))
    except NotElementwise:
        return _TensorDensity(logp, f)
    return _ScalarDensity(value, [*reader.checks, *same_lengths], f, y, inputs[:columns])


class _ScalarDensity(Density):
    """One row's formula. Its programs broadcast, so f may have further axes in front."""

    def __init__(
        self,
        value: Expression,
        checks: list[Expression],
        f: TensorVariable,
        y: TensorVariable,
        data: Tensors,
    ) -> None:
        value, *checks = with_stable_logs([value, *dict.fromkeys(checks)])
        # The checks without f come first, so that their product is one parameter.
        checks.sort(key=lambda check: f in check.symbols)
        formulas = [switch(math.prod(checks), value, -math.inf), value]
        parts = _parts_without_f(formulas, f, y, data)
        self.parameters = [pt.atleast_1d(each) for each in as_tensors(parts)]
        self._symbols = [pt.dscalar() for _ in range(1 + len(parts))]
        stand_ins = dict(zip([wrapped(f), *parts], map(wrapped, self._symbols), strict=True))
        self._checked, self._unchecked = rebuilt(formulas, stand_ins, verbatim)
        self._in_f = [without_support_tests(self._unchecked, self._symbols[0])]
        self.key = formula_digest(self._checked, self._symbols)
        self._ops: dict[tuple[TensorType, ...], _WithPartials] = {}

    def _derivative(self, order: int) -> Expression:
        while len(self._in_f) <= order:
            self._in_f.append(derivative(self._in_f[-1], self._symbols[0]))
        return -self._in_f[order] if order > 1 else self._in_f[order]

    def value(self, checked: bool) -> RowProgram:
        return ElementwiseProgram(self._symbols, [self._checked if checked else self._unchecked])

    def in_f(self, *orders: int) -> RowProgram:
        return ElementwiseProgram(self._symbols, [self._derivative(order) for order in orders])

    def pullback(self, wanted: Sequence[int]) -> RowProgram:
        (f, *parameters), adjoints = self._symbols, [pt.dscalar() for _ in range(3)]
        terms = (vanishing(self._derivative(i) * wrapped(x)) for i, x in enumerate(adjoints))
        total = sum(terms, wrapped(0.0))
        gradients = [derivative(total, parameters[place]) for place in wanted]
        return ElementwiseProgram([f, *adjoints, *parameters], gradients)

    def graph(self, f: TensorVariable, parameters: Tensors) -> TensorVariable:
        if (types := tuple(each.type for each in (f, *parameters))) not in self._ops:
            self._ops[types] = self._op([each() for each in types])
        return self._ops[types](f, *parameters)[0]

    def _op(self, own: Tensors) -> _WithPartials:
        partials = (derivative(self._in_f[0], each) for each in self._symbols)
        vectors = dict(zip(map(wrapped, self._symbols), map(wrapped, own), strict=True))
        graphs = as_tensors(rebuilt([self._checked, *partials], vectors, verbatim))
        # Each inlining multiplies the stack traces of a constant output, until memory runs out.
        graphs = [pt.second(own[0], x) if x.owner is None else x for x in graphs]
        return _WithPartials(list(own), graphs, inline=True)


class _WithPartials(OpFromGraph):
    """An elementwise function, whose further outputs are its derivatives in each input."""

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True] * len(node.outputs) for _ in node.inputs]

    def pullback(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> list[Variable]:
        if not all(isinstance(each.type, DisconnectedType) for each in cotangents[1:]):
            return super().pullback(inputs, outputs, cotangents)
        adjoint = cotangents[0]
        by_row = (pt.switch(pt.eq(adjoint, 0), 0.0, adjoint * each) for each in outputs[1:])
        return [
            each.sum(keepdims=True) if x.type.shape == (1,) else each
            for x, each in zip(inputs, by_row, strict=True)
        ]


def _parts_without_f(
    formulas: Sequence[Expression], f: TensorVariable, y: TensorVariable, data: Tensors
) -> list[Expression]:
    """Return the largest parts that are worked out before f is known.

    PyTensor differentiates those, and gives NaN where an infinite bound or an exposure of 0 meets
    a random variable. So a part that joins values by row to another input stays in the formula.
    """
    every = in_order(formulas)
    symbols = {x.symbol for x in every if x.symbol is not None} - {f, y}
    may_be_random = {each for each in symbols if set(sources([each])) - {y, *data}}

    def is_part(x: Expression) -> bool:
        own = x.symbols - {y}
        joins = len(own) > 1 and any(each.ndim for each in own) and own & may_be_random
        return f not in own and not joins

    found = [arg for x in every if not is_part(x) for arg in x.args] + list(formulas)
    return [each for each in dict.fromkeys(found) if each.symbols and is_part(each)]


class _TensorDensity(Density):
    """A graph with operations of a user's own, which PyTensor differentiates as it stands."""

    def __init__(self, logp: TensorVariable, f: TensorVariable) -> None:
        logp = _simplified(logp)
        checks = [x for x in ancestors([logp]) if x.owner and isinstance(x.owner.op, CheckAndRaise)]
        tests = [pt.cast(test, "bool") for check in checks for test in check.owner.inputs[1:]]
        forms = [reduce(lambda rest, test: pt.switch(test, rest, -np.inf), tests, logp), logp]
        moving = following(forms, f)

        def is_part(each: Variable) -> bool:
            return each not in moving and isinstance(each.type, TensorType)

        def is_number(each: Variable) -> bool:
            return isinstance(each, Constant) and each.data.size <= 1

        reached = walk(forms, lambda x: x.owner.inputs if x.owner and not is_part(x) else [])
        parts = [x for x in filter(is_part, reached) if not is_number(x)]
        self.parameters = [pt.cast(each, "float64") for each in parts]
        self._symbols = [f, *(each.type() for each in self.parameters)]
        own = zip(parts, self._symbols[1:], strict=True)
        stand_ins = {part: pt.cast(symbol, part.dtype) for part, symbol in own}
        self._checked, self._unchecked = clone_replace(forms, stand_ins)
        self.key = digest([self._checked], self._symbols)

    def _derivatives(self, *orders: int) -> list[TensorVariable]:
        found = [self._unchecked]
        for _ in range(max(orders)):
            found += _gradient(found[-1].sum(), self._symbols[:1])
        return [-found[order] if order > 1 else found[order] for order in orders]

    def value(self, checked: bool) -> RowProgram:
        return Program(self._symbols, [self._checked if checked else self._unchecked])

    def in_f(self, *orders: int) -> RowProgram:
        return Program(self._symbols, self._derivatives(*orders))

    def pullback(self, wanted: Sequence[int]) -> RowProgram:
        (f, *parameters), adjoints = self._symbols, [pt.dvector() for _ in range(3)]
        terms = zip(adjoints, self._derivatives(0, 1, 2), strict=True)
        total = sum((adjoint * each).sum() for adjoint, each in terms)
        gradients = _gradient(total, [parameters[place] for place in wanted])
        return Program([f, *adjoints, *parameters], gradients)

    def graph(self, f: TensorVariable, parameters: Tensors) -> TensorVariable:
        given = zip(self._symbols, [f, *parameters], strict=True)
        typed = {symbol: symbol.type.filter_variable(each) for symbol, each in given}
        return graph_replace(self._checked, typed, strict=False)


def _gradient(total: TensorVariable, symbols: Tensors) -> list[TensorVariable]:
    return _simplified(pt.grad(total, list(symbols), disconnected_inputs="ignore"))


def _simplified[T](graphs: T) -> T:
    # Rewrites work in place.
    return rewrite_pregrad(clone_replace(graphs))
