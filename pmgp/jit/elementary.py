"""Elementary functions for compiled loops. Unlike calls to libm, they vectorise."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pmgp.jit.compiled import Compiled, inlined

_EXP_SERIES = tuple(1 / math.factorial(j) for j in range(13, -1, -1))


@intrinsic
def _power_of_two(typingctx: Any, exponent: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole = ir.IntType(64)
        biased = builder.add(builder.sext(values[0], whole), whole(1023))
        return builder.bitcast(builder.shl(biased, whole(52)), ir.DoubleType())

    return types.float64(types.int32), emit


@inlined
def fast_exp(x: float) -> float:
    """Return exp(x) to rounding, with 0 below 1e-304 and infinity above 1e304."""
    inside = x if abs(x) < 700.0 else 0.0
    power = np.rint(inside * 1.4426950408889634)
    small = (inside - power * 6.93147180369123816490e-01) - power * 1.90821492927058770002e-10
    total = 0.0
    for coefficient in _EXP_SERIES:
        total = total * small + coefficient
    beyond = 0.0 if x < 0.0 else x * np.inf
    return total * _power_of_two(np.int32(power)) if abs(x) < 700.0 else beyond


@Compiled
def add_logarithms(values: np.ndarray, total: np.ndarray) -> None:
    """Add Σ log values to `total[0]`, by a product whose exponent is kept apart."""
    product, exponent, whole = 1.0, 0, values.size - values.size % 4
    for i in range(0, whole, 4):
        first, second = values[i] * values[i + 1], values[i + 2] * values[i + 3]
        least = min(min(values[i], values[i + 1]), min(values[i + 2], values[i + 3]))
        if least > 1e-50 and first * second < 1e200:
            product *= first * second
        else:
            for j in range(i, i + 4):
                total[0] += np.log(values[j])
        if not 1e-100 < product < 1e100:
            product, power = math.frexp(product)
            exponent += power
    for i in range(whole, values.size):
        total[0] += np.log(values[i])
    total[0] += np.log(product) + exponent * math.log(2.0)


@inlined
def erfcx(x: float) -> float:
    """Return exp(x²) erfc(x), by a continued fraction where the product would lose digits."""
    if x < 4.0:
        return math.exp(x * x) * math.erfc(x)
    tail = x
    for depth in range(24, 0, -1):
        tail = x + 0.5 * depth / tail
    return 1.0 / (math.sqrt(math.pi) * tail)


@inlined
def digamma(x: float) -> float:
    """Return ψ(x) for x > 0, by its recurrence and then Stirling's series."""
    total = 0.0
    while 0.0 < x < 20.0:
        total, x = total - 1.0 / x, x + 1.0
    w = 1.0 / (x * x)
    series = w * (1 / 12 - w * (1 / 120 - w * (1 / 252 - w * (1 / 240 - w / 132))))
    return total + np.log(x) - 0.5 / x - series
