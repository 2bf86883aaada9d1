"""Formulas of the transitions. Each works on NumPy arrays, and on scalars inside Numba."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

# Below this size of q s², `bend` cancels and its series takes over.
NEAR_CRITICAL = 0.01


@register_jitable
def oscillation(s: Any, damping: Any, side: float) -> tuple[Any, Any]:
    """Return even = e^(−ζs) cos(√q s) and odd = e^(−ζs) sin(√q s)/√q, where q = 1 − ζ².

    `side` has the sign of q.
    """
    q = (1.0 - damping) * (1.0 + damping)
    if side > 0:
        root, decay = np.sqrt(q), np.exp(s * -damping)
        return decay * np.cos(s * root), decay * np.sin(s * root) / root
    if side < 0:
        root = np.sqrt(-q)
        slow, fall = np.exp(s / -(damping + root)), np.expm1(s * (-2.0 * root))
        return slow * (1.0 + 0.5 * fall), slow * fall / (-2.0 * root)
    return np.exp(-s), s * np.exp(-s)


@register_jitable
def oscillator_entries(even: Any, odd: Any, damping: Any) -> tuple[Any, Any, Any, Any]:
    return even + odd * damping, odd, -odd, even - odd * damping


@register_jitable
def bend_far(s: Any, even: Any, odd: Any, damping: float) -> Any:
    """Return (odd − s · even)/q."""
    return (odd - s * even) / (1.0 - damping) / (1.0 + damping)


@register_jitable
def bend_near(s: Any, damping: float, terms: int) -> Any:
    small, series = s * s * (1.0 - damping) * (1.0 + damping), 0.0 * s
    for j in range(terms, 0, -1):
        series = (1.0 - small * series) / (2 * j * (2 * j + 3))
    return (1.0 - small * series) / 3.0 * (s * s * s) * np.exp(s * -damping)


@register_jitable
def entries_by_damping(s: Any, even: Any, odd: Any, bend: Any, damping: float) -> Any:
    """Return the derivatives of `oscillator_entries` in the damping."""
    by_odd = damping * bend - s * odd
    return bend, by_odd, -by_odd, 2.0 * s * (damping * odd - even) - bend


@intrinsic
def _power_of_two(typingctx: Any, exponent: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole = ir.IntType(64)
        biased = builder.add(builder.sext(values[0], whole), whole(1023))
        return builder.bitcast(builder.shl(biased, whole(52)), ir.DoubleType())

    return types.float64(types.int32), emit


_EXP_SERIES = tuple(1 / math.factorial(j) for j in range(13, -1, -1))


@register_jitable(forceinline=True)
def fast_decay(s: float) -> float:
    """Return exp(−s) for s ≥ 0 to rounding. Unlike a call to libm, it vectorises."""
    x = -min(s, 700.0)
    power = np.rint(x * 1.4426950408889634)
    small = (x - power * 6.93147180369123816490e-01) - power * 1.90821492927058770002e-10
    total = 0.0
    for coefficient in _EXP_SERIES:
        total = total * small + coefficient
    return total * _power_of_two(np.int32(power)) if s < 700.0 else 0.0
