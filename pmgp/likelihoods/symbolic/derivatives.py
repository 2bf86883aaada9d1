"""Derivatives of scalar formulas, by the chain rule from the inside out.

PyTensor works from the outside in, so NaN in the branch of a switch that is not taken reaches its
gradient, and its higher derivatives of log p divide by powers of p that underflow. Here a switch
chooses between its branches' derivatives, and a quotient is only ever divided by its denominator.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.dist_math import i0e_scalar, i1e_scalar
from pytensor.gradient import NullTypeGradError
from pytensor.graph.utils import MethodNotDefined
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import Elemwise

from pmgp.likelihoods.symbolic.expression import (
    VANISHING,
    Expression,
    apply,
    in_order,
    rebuilt,
    switch,
    vanishing,
    verbatim,
    wrapped,
)
from pmgp.likelihoods.symbolic.logarithms import with_stable_logs
from pmgp.likelihoods.symbolic.reader import read_scalar

exp, log, sigmoid, gammaln = (partial(apply, x) for x in (ps.exp, ps.log, ps.sigmoid, ps.gammaln))

_STEPWISE = ps.LogicalComparison, ps.FixedLogicalComparison, ps.Sign, ps.Floor, ps.Ceil, ps.Trunc
_INCOMPLETE = ps.gammainc, ps.gammaincc, ps.betainc
# A central difference of order 6: the weight of g(x + kh) − g(x − kh), by k.
_CENTRAL = {1: 45 / 60, 2: -9 / 60, 3: 1 / 60}

# The derivative of z = op(x), given z and x.
_UNARY: dict[Any, Callable[[Expression, Expression], Expression]] = {
    ps.exp: lambda z, x: z,
    ps.expm1: lambda z, x: exp(x),
    ps.sqr: lambda z, x: 2 * x,
    ps.abs: lambda z, x: apply(ps.sign, x),
    ps.sigmoid: lambda z, x: z * sigmoid(-x),
    ps.softplus: lambda z, x: sigmoid(x),
    ps.log1mexp: lambda z, x: -exp(x - z),
    ps.gammaln: lambda z, x: apply(ps.psi, x),
    ps.psi: lambda z, x: apply(ps.polygamma, 1.0, x),
    i0e_scalar: lambda z, x: apply(i1e_scalar, x) - apply(ps.sign, x) * z,
    i1e_scalar: lambda z, x: apply(i0e_scalar, x) - apply(ps.sign, x) * z - z / x,
}


def derivative(formula: Expression, symbol: TensorVariable) -> Expression:
    slopes, zero = {wrapped(symbol): wrapped(1.0)}, wrapped(0.0)
    for z in in_order([formula], slopes):
        if symbol in z.symbols:
            slopes[z] = _chain_rule(z, [slopes.get(each, zero) for each in z.args], symbol)
    return slopes.get(formula, zero)


def _chain_rule(z: Expression, slopes: list[Expression], symbol: TensorVariable) -> Expression:
    """Return the derivative of z, given those of its arguments."""
    op, x = z.op, z.args[0]
    if op == VANISHING:
        return slopes[0]
    if op == ps.add:
        return slopes[0] + slopes[1]
    if op == ps.true_div:
        return vanishing((slopes[0] - vanishing(z * slopes[1])) / z.args[1])
    if op in (ps.log, ps.log1p):
        return vanishing(slopes[0] / (x if op == ps.log else 1 + x))
    if op == ps.switch:
        # A constant at single values, as for 0 · log 0, only fills a gap in the other branch.
        fills_a_gap = slopes[1].value == 0 and _holds_at_single_values(x, symbol)
        return slopes[2] if fills_a_gap else switch(x, slopes[1], slopes[2])
    moving = [(i, slope) for i, slope in enumerate(slopes) if slope.value != 0]
    return sum((vanishing(_partial(z, i) * slope) for i, slope in moving), wrapped(0.0))


def _holds_at_single_values(test: Expression, symbol: TensorVariable) -> bool:
    if test.op == ps.mul:
        return any(_holds_at_single_values(each, symbol) for each in test.args)
    is_smooth = not any(isinstance(x.op, _STEPWISE) for x in in_order(test.args))
    return test.op == ps.eq and symbol in test.symbols and is_smooth


def _partial(z: Expression, place: int) -> Expression:
    """Return the derivative of z in one of its arguments."""
    op, args = z.op, z.args
    if op in _UNARY:
        return _UNARY[op](z, *args)
    if op == ps.mul:
        return args[1 - place]
    if op == ps.pow:
        return z * log(args[0]) if place else args[1] * apply(ps.pow, args[0], args[1] - 1)
    if op == ps.polygamma and place:
        return apply(op, args[0] + 1, args[1])
    if op in _INCOMPLETE:
        return _density(z) if place == len(args) - 1 else _in_shape(z, place)
    return wrapped(0.0) if isinstance(op, _STEPWISE) else _by_pytensor(z, place)


def _density(z: Expression) -> Expression:
    """Return the derivative of an incomplete gamma or beta function in its limit x."""
    *shapes, x = z.args
    log_x, log_rest = with_stable_logs([log(x), log(1 - x)])
    logs = vanishing((shapes[0] - 1) * log_x) - gammaln(shapes[0])
    if z.op != ps.betainc:
        return exp(logs - x) * (1.0 if z.op == ps.gammainc else -1.0)
    a, b = shapes
    return exp(logs + vanishing((b - 1) * log_rest) - gammaln(b) + gammaln(a + b))


def _in_shape(z: Expression, place: int) -> Expression:
    """Return its derivative in a shape, which has no closed form, to about ten digits."""
    assert z.op is not None
    shape, total = z.args[place], wrapped(0.0)
    step = 0.01 * shape / apply(ps.sqrt, 1 + shape)
    for k, weight in _CENTRAL.items():
        above, below = (
            log(verbatim(z.op, *z.args[:place], shape + side * step, *z.args[place + 1 :]))
            for side in (k, -k)
        )
        total += weight * (above - below)
    return z * (total / step)


def _by_pytensor(z: Expression, place: int) -> Expression:
    symbols = [pt.dscalar() for _ in z.args]
    try:
        graph = pt.grad(Elemwise(z.op)(*symbols), symbols[place], disconnected_inputs="ignore")
    except (NullTypeGradError, MethodNotDefined, NotImplementedError):
        raise ValueError(
            f"likelihood uses {z.op}, which has too few derivatives. Write it another way, or use "
            "f = LatentGP.prior(...) in an ordinary PyMC distribution."
        ) from None
    return rebuilt([read_scalar(graph)], dict(zip(map(wrapped, symbols), z.args, strict=True)))[0]


def without_support_tests(formula: Expression, f: TensorVariable) -> Expression:
    """Return a log likelihood without its outermost tests that y is possible whatever f is."""
    if formula.op != ps.switch:
        return formula
    test, *branches = formula.args
    possible = [each for each in branches if each.value != -math.inf]
    if len(possible) == 1 and f not in test.symbols:
        return without_support_tests(possible[0], f)
    return switch(test, *(without_support_tests(each, f) for each in branches))
