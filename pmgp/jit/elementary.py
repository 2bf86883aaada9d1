"""Elementary functions for compiled loops. Unlike calls to libm, they vectorise."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from pmgp.jit.addresses import Intrinsic
from pmgp.jit.compiled import Compiled, inlined

_EXP_SERIES = tuple(1 / math.factorial(j) for j in range(13, -1, -1))


@intrinsic
def _power_of_two(typingctx: Context, exponent: types.Type) -> Intrinsic:
    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        whole = ir.IntType(64)
        biased = builder.add(builder.sext(values[0], whole), whole(1023))
        return builder.bitcast(builder.shl(biased, whole(52)), ir.DoubleType())

    return types.float64(types.int32), emit


@inlined
def _exp_parts(x: float) -> tuple[float, np.int32]:
    """Return m and p with exp(x) = m 2ᵖ, where m is between √½ and √2."""
    power = np.rint(x * 1.4426950408889634)
    small = (x - power * 6.93147180369123816490e-01) - power * 1.90821492927058770002e-10
    total = 0.0
    for coefficient in _EXP_SERIES:
        total = total * small + coefficient
    return total, np.int32(power)


@inlined
def fast_exp(x: float) -> float:
    """Return exp(x) for a kernel's decay: 0 below 1e-304, which avoids slow subnormal numbers."""
    mantissa, power = _exp_parts(x if abs(x) < 700.0 else 0.0)
    beyond = 0.0 if x < 0.0 else x * np.inf
    return mantissa * _power_of_two(power) if abs(x) < 700.0 else beyond


@inlined
def exp(x: float) -> float:
    """Return exp(x) to rounding, wherever a double can hold it."""
    mantissa, power = _exp_parts(x if abs(x) < 746.0 else 0.0)
    half, beyond = np.int32(power >> 1), 0.0 if x < 0.0 else x * np.inf
    value = mantissa * _power_of_two(half) * _power_of_two(np.int32(power - half))
    return value if abs(x) < 746.0 else beyond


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
def log_gamma(x: float) -> float:
    return math.lgamma(x) if x > -math.inf else x


@inlined
def digamma(x: float) -> float:
    """Return ψ(x), by reflection if x < 0, then its recurrence, then Stirling's series."""
    total = 0.0
    if x == 0.0:
        return -1.0 / x
    if x < 0.0:
        fraction = x - np.rint(x)
        total, x = -math.pi / math.tan(math.pi * fraction) if fraction else np.nan, 1.0 - x
    while 0.0 < x < 20.0:
        total, x = total - 1.0 / x, x + 1.0
    w = 1.0 / (x * x)
    series = w * (1 / 12 - w * (1 / 120 - w * (1 / 252 - w * (1 / 240 - w / 132))))
    return total + np.log(x) - 0.5 / x - series
