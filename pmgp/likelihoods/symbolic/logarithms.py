"""Logarithms in forms that keep their digits, and those of their derivatives, far in the tails."""

from __future__ import annotations

import math
from collections.abc import Sequence

import pytensor.scalar as ps

from pmgp.likelihoods.symbolic.expression import (
    Expression,
    affine,
    apply,
    is_not_negative,
    rebuilt,
    switch,
    vanishing,
    verbatim,
    wrapped,
)

# Below this, softplus(x) is exp(x) to rounding.
_FAR = -37.0


def with_stable_logs(formulas: Sequence[Expression]) -> list[Expression]:
    """Return the same values, with no logarithm taken of a number that may round to 0 or 1."""

    def build(op: ps.ScalarOp, *args: Expression) -> Expression:
        if op == ps.log:
            return _log(*args)
        if op == ps.log1p and affine(args[0])[2].op == ps.exp:
            return _log(1 + args[0])
        return apply(op, *args)

    return rebuilt(formulas, {}, build)


def log_add_exp(x: Expression, y: Expression) -> Expression:
    """Return log(exp x + exp y). Either may be −∞."""
    x, y = (y, x) if y.value is not None else (x, y)
    if x.value is not None and math.isfinite(x.value):
        return x + apply(ps.softplus, y - x)
    is_first = apply(ps.gt, x, y)
    high, low = switch(is_first, x, y), switch(is_first, y, x)
    return switch(apply(ps.gt, high, -math.inf), high + apply(ps.softplus, low - high), high)


def _log(x: Expression) -> Expression:
    plain = apply(ps.log, x)
    if x.op is None or plain.op != ps.log:
        return plain
    if x.op == ps.switch:
        return switch(x.args[0], _log(x.args[1]), _log(x.args[2]))
    if x.op in (ps.mul, ps.true_div) and any(map(is_not_negative, x.args)):
        left, right = map(_log, x.args)
        return left + right if x.op == ps.mul else left - right
    if x.op in (ps.pow, ps.sqr, ps.sqrt) and is_not_negative(x.args[0]):
        power = x.args[1] if x.op == ps.pow else wrapped(2.0 if x.op == ps.sqr else 0.5)
        return vanishing(power * _log(x.args[0]))
    if x.op == ps.add:
        return _log_of_sum(*x.args) or plain
    u = x.args[0]
    if x.op == ps.sigmoid:
        return -apply(ps.softplus, -u)
    if x.op == ps.softplus:
        return switch(apply(ps.lt, u, _FAR), u, plain)
    if x.op == ps.erfc:
        tail = verbatim(ps.log, apply(ps.erfcx, u)) - apply(ps.sqr, u)
        return switch(apply(ps.gt, u, 0.0), tail, plain)
    return plain


def _log_of_sum(x: Expression, y: Expression) -> Expression | None:
    if x.op == ps.sigmoid and (-y).op == ps.sigmoid:
        # An ordinal level: sigmoid(u) − sigmoid(v) = sigmoid(u) sigmoid(−v) (1 − exp(v − u)).
        [u], [v] = x.args, (-y).args
        return _log(x) - apply(ps.softplus, v) + apply(ps.log1mexp, v - u)
    if is_not_negative(x) and is_not_negative(y) and ps.exp in (affine(x)[2].op, affine(y)[2].op):
        return log_add_exp(_log(x), _log(y))
    return None
