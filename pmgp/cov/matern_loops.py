"""The Matérn correlation and its derivatives, in Numba.

With q = r²/2, the correlation is a Gamma mixture of squared exponentials:

    k = ν^ν e^(−ν) / Γ(ν) ∫ exp(ν (t + 1 − eᵗ) − q e^(−t)) dt.

The integrand is positive, log-concave and analytic, so the trapezoid rule converges
geometrically with no cancellation, and the same nodes give the derivatives in q and ν. For many
distances at one ν, the rule fills a piecewise polynomial table in log q instead.
"""

import math

import numpy as np

from pmgp.jit.arrays import empty_beside
from pmgp.jit.compiled import Compiled, callable_from_compiled

_NEGLIGIBLE = 1e-18
_UNDERFLOW = -5000.0  # far enough below log(5e-324) that no table cell straddles both
_TABLE_FROM = 256  # fewer distances than this do not repay the table
_CELL_OFFSET = 746  # cells have width 1, and log q lies within ±746 for every double
_ORDER = 13
TABLE_SHAPE = 2 * _CELL_OFFSET, _ORDER, 3
_NODES = np.cos(np.pi * (np.arange(_ORDER) + 0.5) / _ORDER)


@callable_from_compiled
def _log_normaliser(nu: float) -> tuple[float, float]:
    """Give ν log ν − ν − log Γ(ν) and its derivative, by Stirling's series where they cancel."""
    shifted, harmonic = nu, 0.0
    while shifted < 20.0:
        harmonic += 1.0 / shifted
        shifted += 1.0
    w = 1.0 / (shifted * shifted)
    slope = 0.5 / shifted + w * (1 / 12 - w * (1 / 120 - w * (1 / 252 - w * (1 / 240 - w / 132))))
    slope += harmonic + math.log(nu) - math.log(shifted)
    if nu < 20.0:
        return nu * math.log(nu) - nu - math.lgamma(nu), slope
    remainder = (1 / 12 - w * (1 / 360 - w * (1 / 1260 - w * (1 / 1680 - w / 1188)))) / nu
    return 0.5 * math.log(nu / (2 * math.pi)) - remainder, slope


@callable_from_compiled
def _quadrature(nu: float, log_q: float) -> tuple[float, float, float]:
    """Give log k and its derivatives in log q and in ν."""
    # The integrand peaks where eᵗ = 1 + excess.
    ratio = math.exp(min(0.5 * (log_q - math.log(nu)), 708.0))
    excess = ratio * (ratio / (0.5 + math.hypot(0.5, ratio)))
    mode = math.log1p(excess)
    peak = nu * (mode - excess) - math.exp(log_q - mode)
    if peak < _UNDERFLOW:
        return _UNDERFLOW, 0.0, 0.0
    step = 0.7 / math.sqrt(nu * (1.0 + excess) + math.exp(log_q - mode) + 9.0)
    total = total_pull = total_shape = 0.0
    for direction in (1, -1):
        for node in range(0 if direction == 1 else 1, 10_000):
            t = mode + direction * node * step
            shape = t - math.expm1(t) if abs(t) > 1e-4 else -t * t * (12 + t * (4 + t)) / 24
            pull = math.exp(log_q - t)
            weight = math.exp(nu * shape - pull - peak)
            if weight == 0.0:
                break
            total += weight
            total_pull += weight * pull
            total_shape += weight * shape
            if weight <= _NEGLIGIBLE * total and weight * pull <= _NEGLIGIBLE * total_pull:
                break
    log_constant, constant_slope = _log_normaliser(nu)
    log_value = log_constant + peak + math.log(step * total)
    return log_value, -total_pull / total, constant_slope + total_shape / total


@callable_from_compiled
def _fill_cell(nu: float, left: float, cell: np.ndarray) -> None:
    """Store the Newton form of the interpolant at Chebyshev nodes on [left, left + 1]."""
    for i in range(_ORDER):
        cell[i, 0], cell[i, 1], cell[i, 2] = _quadrature(nu, left + 0.5 + 0.5 * _NODES[i])
    for level in range(1, _ORDER):
        for i in range(_ORDER - 1, level - 1, -1):
            for j in range(3):
                cell[i, j] = (cell[i, j] - cell[i - 1, j]) / (_NODES[i] - _NODES[i - level])


@callable_from_compiled
def correlation_and_slopes(
    nus: np.ndarray,
    value: np.ndarray,
    by_nu: np.ndarray,
    by_distance: np.ndarray,
    table: np.ndarray,
) -> None:
    """Overwrite a vector of r² with k, and fill ∂k/∂ν and ∂k/∂r², for one ν or one for each.

    `table` is room of `TABLE_SHAPE`.
    """
    size = value.size
    tabulate = nus.size == 1 and size >= _TABLE_FROM
    for cell in range(len(table) if tabulate else 0):
        table[cell, 0, 0] = math.nan
    for i in range(size):
        nu, r2 = nus[i if nus.size > 1 else 0], value[i]
        if not (0.0 < nu < math.inf and r2 >= 0.0):
            value[i] = by_nu[i] = by_distance[i] = math.nan
        elif r2 == math.inf:
            value[i] = by_nu[i] = by_distance[i] = 0.0
        elif r2 == 0.0:
            # For ν ≤ 1 the slope is infinite, but a tie stays a tie, so zero is what chains.
            value[i], by_nu[i] = 1.0, 0.0
            by_distance[i] = -0.5 * nu / (nu - 1.0) if nu > 1.0 else 0.0
        else:
            log_q = math.log(r2) - math.log(2.0)
            if tabulate:
                left = math.floor(log_q)
                cell = left + _CELL_OFFSET
                if math.isnan(table[cell, 0, 0]):
                    _fill_cell(nu, float(left), table[cell])
                x = 2.0 * (log_q - left) - 1.0
                log_value = elasticity = nu_slope = 0.0
                for j in range(_ORDER - 1, -1, -1):
                    gap = x - _NODES[j]
                    log_value = log_value * gap + table[cell, j, 0]
                    elasticity = elasticity * gap + table[cell, j, 1]
                    nu_slope = nu_slope * gap + table[cell, j, 2]
            else:
                log_value, elasticity, nu_slope = _quadrature(nu, log_q)
            k = math.exp(min(log_value, 0.0))
            value[i], by_nu[i], by_distance[i] = k, k * nu_slope, k * elasticity / r2


_COMPILED = Compiled(correlation_and_slopes)


def correlation_in_place(
    nus: np.ndarray, value: np.ndarray, by_nu: np.ndarray, by_distance: np.ndarray
) -> None:
    _COMPILED(nus, value, by_nu, by_distance, empty_beside(value, TABLE_SHAPE))
