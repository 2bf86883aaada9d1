"""Radial kernels as functions of the scaled square distance q."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache

import numpy as np
from scipy import special

from pmgp.algebra.atoms import matern_weights
from pmgp.algebra.form import Kind, Leaf
from pmgp.algebra.pair_loops import bell_curve, decaying_polynomials
from pmgp.cov.matern import matern_correlation, matern_with_slopes
from pmgp.jit.extended import as_doubles, is_extended

Array = np.ndarray
# The kernel; then, on request, its derivative in q and in its shape parameter if it has one.
type Profile = tuple[Array, Callable[[], Array], Callable[[], Array] | None]


def profile(leaf: Leaf, q: Array, shape: float) -> Profile:
    """Evaluate the leaf at `q`, which may be overwritten. `shape` is its ν or alpha."""
    if leaf.kind is Kind.MATERN:
        return _half_integer_matern(leaf.order, q)
    if leaf.kind is Kind.BESSEL:
        value, by_nu, by_q = matern_with_slopes(shape, q)
        return value, lambda: by_q, lambda: by_nu
    if leaf.kind is Kind.COSINE:
        r = np.sqrt(q, out=q)
        return np.cos(2 * np.pi * r), lambda: _over(-np.pi * np.sin(2 * np.pi * r), r), None
    if leaf.kind is Kind.RAT_QUAD:
        ratio = q / (2 * shape) if shape > 0 else q * np.nan
        logarithm = np.log1p(ratio)
        value = np.exp(-shape * logarithm)
        return (
            value,
            lambda: -0.5 * value / (1 + ratio),
            lambda: value * (ratio / (1 + ratio) - logarithm),
        )
    if is_extended(q):
        value = np.exp(-0.5 * q)
    else:
        bell_curve((value := np.require(q, requirements="C")).reshape(-1))
    return value, lambda: -0.5 * value, None


def _over(values: Array, distances: Array) -> Array:
    """Divide by a distance. At zero any slope will do, since no parameter moves that distance."""
    return values / (distances + (as_doubles(distances) == 0))


@cache
def _matern_polynomials(order: int) -> tuple[tuple[Fraction, ...], ...]:
    """Return the polynomials in s that multiply exp(−s) in k and in dk/dq, highest power first."""
    own = [weight / math.factorial(j) for j, weight in enumerate(matern_weights(order))]
    own.append(Fraction(0))
    slope = [((j + 1) * own[j + 1] - own[j]) * Fraction(2 * order - 1, 2) for j in range(1, order)]
    return tuple(own[-2::-1]), tuple(slope[::-1])


@cache
def _in_doubles(order: int) -> list[tuple[float, ...]]:
    return [tuple(map(float, each)) for each in _matern_polynomials(order)]


def _exactly(coefficients: tuple[Fraction, ...], s: Array) -> Array:
    """Evaluate a polynomial without rounding its coefficients, which would put a kink in k."""
    divisor, total = math.lcm(*(each.denominator for each in coefficients)), 0.0 * s
    for each in coefficients:
        total = total * s + float(each * divisor)
    return total / divisor


def _half_integer_matern(order: int, q: Array) -> Profile:
    if order > 1 and not is_extended(q):
        slope = np.empty_like(q)
        decaying_polynomials(q, 2.0 * order - 1, *_in_doubles(order), slope)
        return q, lambda: slope, None
    s = np.sqrt(q * (2 * order - 1))
    decay, (own, by_q) = np.exp(-s), _matern_polynomials(order)
    if order == 1:
        return decay, lambda: _over(-0.5 * decay * (as_doubles(s) > 0), s), None
    return _exactly(own, s) * decay, lambda: _exactly(by_q, s) * decay, None


def profile_derivative(leaf: Leaf, shape: float, q: Array, j: int) -> Array:
    """Return the j-th derivative in q, or 0 where it is infinite: there it multiplies a zero."""
    if j == 0 or leaf.kind in (Kind.EXP_QUAD, Kind.PERIODIC):
        return (-0.5) ** j * profile(leaf, q.copy(), shape)[0]
    if leaf.kind is Kind.RAT_QUAD:
        return (-0.5 / shape) ** j * special.poch(shape, j) * (1 + q / (2 * shape)) ** (-shape - j)
    nu = shape if leaf.kind is Kind.BESSEL else leaf.order - 0.5
    if nu > j:
        lower = matern_correlation(nu - j, q * nu / (nu - j))
        return (-nu / 2) ** j / special.poch(nu - j, j) * lower
    z = np.sqrt(2 * nu * np.where(q > 0, q, 1.0))
    scale = (-nu) ** j * 2 ** (1 - nu) / special.gamma(nu)
    return np.where(q > 0, scale * z ** (nu - j) * special.kv(nu - j, z), 0.0)
