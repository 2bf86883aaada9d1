"""Turns scalar formulas into PyTensor graphs, or into NumPy calls that a recording can repeat."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import Elemwise

from pmgp.graphs.program import as_doubles, elementwise_function, fingerprint
from pmgp.likelihoods.symbolic.expression import VANISHING, Expression, in_order, verbatim, wrapped

Array = np.ndarray


def _steps(formulas: Sequence[Expression]) -> list[tuple[Expression, Expression]]:
    """Return each part in order, with how to compute it: x + (−1 · y) is one subtraction."""
    steps, needed = [], set(formulas)
    for x in reversed(in_order(formulas)):
        if x not in needed:
            continue
        step = x
        for left, right in (x.args, x.args[::-1]) if x.op == ps.add else ():
            if right.op == ps.mul and right.args[0].value == -1:
                step = verbatim(ps.sub, left, right.args[1])
        needed.update(step.args)
        steps.append((x, step))
    return steps[::-1]


def as_tensors(formulas: Sequence[Expression]) -> list[TensorVariable]:
    """Return the formulas as graphs of their symbols."""
    made: dict[Expression, TensorVariable] = {}
    for x, step in _steps(formulas):
        args = [made[each] for each in step.args]
        if step.op is None:
            tensor = pt.constant(np.float64(x.value)) if x.symbol is None else x.symbol
        elif step.op == VANISHING:
            tensor = pt.switch(pt.isnan(args[0]), np.float64(0), args[0])
        elif step.op == ps.polygamma:
            tensor = pt.polygamma(pt.cast(args[0], "int64"), args[1])
        else:
            tensor = Elemwise(step.op)(*args)
        made[x] = pt.cast(tensor, "float64")
    return [made[each] for each in formulas]


def formula_digest(formula: Expression, symbols: Sequence[TensorVariable]) -> str:
    """Return a text that two formulas share only if they compute the same from these symbols."""
    places = {x: place for place, x in enumerate(map(wrapped, symbols))}
    total = hashlib.sha256(f"{len(symbols)}".encode())
    for x in in_order([formula], places):
        name = x.op if isinstance(x.op, str | None) else fingerprint(x.op)
        total.update(repr((name, x.value, [places[each] for each in x.args])).encode())
        places[x] = len(places)
    return total.hexdigest()


def _without_nan(values: Array) -> Array:
    return np.where(values == values, values, 0.0)


class ElementwiseProgram:
    """A function from an array for each symbol to one for each formula. The arrays broadcast."""

    is_elementwise = True

    def __init__(self, symbols: Sequence[TensorVariable], formulas: Sequence[Expression]) -> None:
        self.symbols, self.formulas = list(map(wrapped, symbols)), list(formulas)
        steps = _steps(formulas)
        self.constants = {x: np.array(x.value) for x, _ in steps if x.value is not None}
        last_use = {arg: x for x, step in steps for arg in step.args if arg not in formulas}
        self.steps: list[tuple[Expression, Callable[..., Array], tuple, set[Expression]]] = [
            (
                x,
                _without_nan if isinstance(step.op, str) else elementwise_function(step.op),
                step.args,
                {arg for arg in step.args if last_use.get(arg) is x},
            )
            for x, step in steps
            if step.op is not None
        ]

    def __call__(self, *arrays: Array) -> list[Array]:
        values = self.constants | dict(zip(self.symbols, arrays, strict=True))
        with np.errstate(all="ignore"):
            for x, function, args, finished in self.steps:
                values[x] = as_doubles(function(*(values[each] for each in args)))
                for each in finished:
                    del values[each]
        return [values[each] for each in self.formulas]
