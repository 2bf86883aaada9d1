"""Scalar formulas in PyTensor's elementwise operations, simplified as they are built.

Every value is a double, and truth values are 0 and 1. Equal formulas are one object. The rules
bring each way to write a link to one form, so that 1/(1 + exp(−f)) and exp(f)/(1 + exp(f)) are both
sigmoid(f), and 1 − sigmoid(f) is sigmoid(−f).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pytensor.scalar as ps
from pytensor.tensor import TensorVariable

from pmgp.graphs.program import elementwise_function

type Operand = Expression | float

# The operation a · b or a / b, with 0 for NaN. It is the chain rule's product: a factor that is 0
# because nothing moves outweighs one that is infinite, as at an infinite bound or no exposure.
VANISHING = "vanishing"

_EXISTING: WeakValueDictionary[Any, Expression] = WeakValueDictionary()
_NOT_NEGATIVE = ps.exp, ps.sigmoid, ps.softplus, ps.erfc, ps.erfcx, ps.sqr, ps.sqrt, ps.abs


@dataclass(frozen=True, eq=False, repr=False)
class Expression:
    """A scalar formula: `op` of `args`, or else a constant `value` or a tensor `symbol`."""

    op: ps.ScalarOp | str | None
    args: tuple[Expression, ...]
    value: float | None
    symbol: TensorVariable | None
    symbols: frozenset[TensorVariable]  # all that it depends on

    def __add__(self, other: Operand) -> Expression:
        return _sum(self, wrapped(other))

    def __mul__(self, other: Operand) -> Expression:
        return _product(self, wrapped(other))

    def __truediv__(self, other: Operand) -> Expression:
        return _quotient(self, wrapped(other))

    def __rtruediv__(self, other: float) -> Expression:
        return _quotient(wrapped(other), self)

    def __neg__(self) -> Expression:
        return self * -1.0

    def __sub__(self, other: Operand) -> Expression:
        return self + -other

    def __rsub__(self, other: float) -> Expression:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


def wrapped(operand: Operand | TensorVariable) -> Expression:
    """Return a number as a constant, and a tensor as a symbol."""
    if isinstance(operand, Expression):
        return operand
    if isinstance(operand, TensorVariable):
        made = Expression(None, (), None, operand, frozenset([operand]))
        return _EXISTING.setdefault(id(operand), made)
    value = float(operand) + 0.0
    return _EXISTING.setdefault(value.hex(), Expression(None, (), value, None, frozenset()))


def verbatim(op: ps.ScalarOp | str, *operands: Operand) -> Expression:
    """Return `op` of the operands, with no rule applied but the folding of constants."""
    args = tuple(map(wrapped, operands))
    symbols = frozenset().union(*(each.symbols for each in args))
    if not symbols and not isinstance(op, str):
        with np.errstate(all="ignore"):
            return wrapped(float(elementwise_function(op)(*(np.array(x.value) for x in args))))
    return _EXISTING.setdefault((op, args), Expression(op, args, None, None, symbols))


def apply(op: ps.ScalarOp | str, *operands: Operand) -> Expression:
    """Return `op` of the operands, simplified."""
    args = tuple(map(wrapped, operands))
    rule = _RULES.get(op) if any(each.symbols for each in args) else None
    return (rule and rule(*args)) or verbatim(op, *args)


def switch(test: Operand, chosen: Operand, otherwise: Operand) -> Expression:
    return apply(ps.switch, test, chosen, otherwise)


def vanishing(product: Expression) -> Expression:
    scale, rest = _scaled(product)
    if not rest.symbols:
        return wrapped(0.0) if math.isnan(product.value or 0.0) else product
    return scale * verbatim(VANISHING, rest) if rest.op in (ps.mul, ps.true_div) else product


def is_not_negative(x: Expression) -> bool:
    """Whether its form alone shows that x ≥ 0."""
    if x.op in (ps.add, ps.mul, ps.true_div):
        return all(map(is_not_negative, x.args))
    if x.op in (ps.switch, ps.pow):
        return all(map(is_not_negative, x.args[1:] if x.op == ps.switch else x.args[:1]))
    return x.op in _NOT_NEGATIVE or (x.value is not None and x.value >= 0)


def _scaled(x: Expression) -> tuple[float, Expression]:
    """Return c and t, where x = c · t."""
    if x.op == ps.mul and x.args[0].value is not None:
        return x.args[0].value, x.args[1]
    return 1.0, x


def affine(x: Expression) -> tuple[float, float, Expression]:
    """Return a, b and t, where x = a + b · t."""
    if x.op not in (ps.add, ps.mul) or (constant := x.args[0].value) is None:
        return 0.0, 1.0, x
    a, b, t = affine(x.args[1])
    return (constant + a, b, t) if x.op == ps.add else (constant * a, constant * b, t)


def _sum(x: Expression, y: Expression) -> Expression:
    x, y = (y, x) if y.value is not None else (x, y)
    if x.value is None or y.value is not None or not math.isfinite(x.value):
        return verbatim(ps.add, x, y)
    if x.value == 0:
        return y
    a, b, t = affine(y)
    if (a := a + x.value) == 0:
        return b * t
    return _without_cancelling(a, b, t) or verbatim(ps.add, a, b * t)


def _without_cancelling(a: float, b: float, t: Expression) -> Expression | None:
    """Return a + b · t as a multiple of one function, such as a distribution's other tail."""
    if a == -b and t.op in (ps.gammainc, ps.gammaincc):
        return a * apply(ps.gammainc if t.op == ps.gammaincc else ps.gammaincc, *t.args)
    if a == -b and t.op == ps.betainc:
        return a * apply(ps.betainc, t.args[1], t.args[0], 1 - t.args[2])
    if len(t.args) != 1:
        return None
    [u] = t.args
    if abs(a) == abs(b) and t.op in (ps.erf, ps.tanh):
        u = u * (b / a)
        return a * apply(ps.erfc, -u) if t.op == ps.erf else 2 * a * apply(ps.sigmoid, 2 * u)
    if (t.op == ps.sigmoid and a == -b) or (t.op == ps.erfc and a == -2 * b):
        return -b * apply(t.op, -u)
    if (t.op == ps.exp and a == -b) or (t.op == ps.expm1 and a == b):
        return b * apply(ps.expm1 if t.op == ps.exp else ps.exp, u)
    return None


def _product(x: Expression, y: Expression) -> Expression:
    x, y = (y, x) if y.value is not None else (x, y)
    if y.value is not None:
        return verbatim(ps.mul, x, y)
    (b, right), (a, left) = _scaled(y), _scaled(x)
    if x.value is None:
        return a * b * verbatim(ps.mul, left, right)
    scale = x.value * b
    return wrapped(0.0) if scale == 0 else right if scale == 1 else verbatim(ps.mul, scale, right)


def _quotient(x: Expression, y: Expression) -> Expression:
    if y.value is not None:
        is_exact = abs(math.frexp(y.value)[0]) == 0.5
        return x * (1 / y.value) if is_exact else verbatim(ps.true_div, x, y)
    if x.value == 0:
        return x
    if y.op == ps.exp:
        return x * apply(ps.exp, -y.args[0])
    if y.op == ps.true_div and x.value is not None:
        return x * y.args[1] / y.args[0]
    if y.op == ps.add and is_not_negative(y) and any(_scaled(u)[1].op == ps.exp for u in y.args):
        # x / (u + v) is x/u times sigmoid(log u − log v).
        for u, v in (y.args[::-1], y.args):
            if u is x or u.value is not None:
                share = apply(ps.sigmoid, apply(ps.log, u) - apply(ps.log, v))
                return share if u is x else x / u * share
    return verbatim(ps.true_div, x, y)


def _power(x: Expression, n: Expression) -> Expression | None:
    if x.op == ps.exp:
        return apply(ps.exp, n * x.args[0])
    if n.value in (-1, 0, 1):
        return 1 / x if n.value == -1 else x if n.value else wrapped(1.0)
    return apply(ps.sqr, x) if n.value == 2 else None


def _switch(test: Expression, chosen: Expression, otherwise: Expression) -> Expression | None:
    if test.value is not None or chosen is otherwise:
        return otherwise if test.value == 0 else chosen
    return None


def _log(x: Expression) -> Expression | None:
    scale, rest = _scaled(x)
    if scale < 0 and rest.op == ps.expm1:
        return math.log(-scale) + apply(ps.log1mexp, *rest.args)
    return x.args[0] if x.op == ps.exp else None


def _log1p(x: Expression) -> Expression | None:
    return apply(ps.log, total) if (total := 1 + x).op != ps.add else None


def _log1mexp(x: Expression) -> Expression | None:
    """Return log(1 − exp x) from the other tail, where x is the logarithm of a probability."""
    if x.op == ps.switch:
        return switch(x.args[0], *(apply(ps.log1mexp, each) for each in x.args[1:]))
    if x.op in (ps.log, ps.log1p):
        return apply(ps.log, float(x.op == ps.log) - x.args[0])
    scale, rest = _scaled(x)
    if scale == -1 and rest.op == ps.softplus:
        return -apply(ps.softplus, -rest.args[0])
    return x.args[0] if x.op == ps.log1mexp else None


_RULES: dict[ps.ScalarOp, Any] = {
    ps.add: lambda *terms: sum(terms[1:], terms[0]),
    ps.mul: lambda *factors: math.prod(factors[1:], start=factors[0]),
    ps.sub: lambda x, y: x - y,
    ps.neg: lambda x: -x,
    ps.true_div: _quotient,
    ps.reciprocal: lambda x: 1 / x,
    ps.pow: _power,
    ps.switch: _switch,
    ps.second: lambda _, x: x,
    ps.identity: lambda x: x,
    ps.maximum: lambda x, y: switch(apply(ps.lt, x, y), y, x),
    ps.minimum: lambda x, y: switch(apply(ps.gt, x, y), y, x),
    ps.clip: lambda x, low, high: apply(ps.minimum, apply(ps.maximum, x, low), high),
    ps.abs: lambda x: x if is_not_negative(x) else None,
    ps.sign: lambda x: wrapped(1.0) if x.op == ps.exp else None,
    ps.log: _log,
    ps.log1p: _log1p,
    ps.log1mexp: _log1mexp,
    VANISHING: vanishing,
    # A count that is truncated at 1 needs only the probability of 0.
    ps.gammaincc: lambda k, x: apply(ps.exp, -x) if k.value == 1 else None,
    ps.gammainc: lambda k, x: 1 - apply(ps.exp, -x) if k.value == 1 else None,
    ps.betainc: lambda a, b, x: apply(ps.exp, a * apply(ps.log, x)) if b.value == 1 else None,
}


def in_order(roots: Iterable[Expression], known: Any = ()) -> list[Expression]:
    """Return every part of the formulas that is not `known`, each after its arguments."""
    done: dict[Expression, None] = {}
    waiting = list(roots)[::-1]
    while waiting:
        if waiting[-1] in done or waiting[-1] in known:
            waiting.pop()
        elif needed := [x for x in waiting[-1].args if x not in done and x not in known]:
            waiting += needed[::-1]
        else:
            done[waiting.pop()] = None
    return list(done)


def rebuilt(
    roots: Sequence[Expression],
    replaced: Mapping[Expression, Expression],
    build: Callable[..., Expression] = apply,
) -> list[Expression]:
    """Return the formulas with some parts `replaced`, and the others from `build(op, *args)`."""
    made = dict(replaced)
    for x in in_order(roots, replaced):
        made[x] = x if x.op is None else build(x.op, *(made[each] for each in x.args))
    return [made[each] for each in roots]
