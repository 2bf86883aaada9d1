"""Radial kernels as functions of the scaled square distance q."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy import special

from pmgp.cov.matern import matern_correlation, matern_with_slopes
from pmgp.ops.pairs import bell_curve, decaying_polynomials
from pmgp.solvers.atoms import matern_weights
from pmgp.structure import Kind, Leaf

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
        return np.cos(2 * np.pi * r), lambda: -2 * np.pi**2 * np.sinc(2 * r), None
    if leaf.kind is Kind.RAT_QUAD:
        ratio = q / (2 * shape) if shape > 0 else q * np.nan
        logarithm = np.log1p(ratio)
        value = np.exp(-shape * logarithm)
        return (
            value,
            lambda: -0.5 * value / (1 + ratio),
            lambda: value * (ratio / (1 + ratio) - logarithm),
        )
    value = np.require(q, requirements="C")
    bell_curve(value.reshape(-1))
    return value, lambda: -0.5 * value, None


@cache
def _matern_polynomials(order: int) -> tuple[tuple[float, ...], ...]:
    """Return the polynomials in s that multiply exp(−s) in k and in dk/dq, highest power first."""
    own = [weight / math.factorial(j) for j, weight in enumerate(matern_weights(order))] + [0]
    slope = [((j + 1) * own[j + 1] - own[j]) * (order - 0.5) for j in range(1, order)]
    return tuple(map(float, own[-2::-1])), tuple(map(float, slope[::-1]))


def _half_integer_matern(order: int, q: Array) -> Profile:
    if order > 1:
        slope = np.empty_like(q)
        decaying_polynomials(q, 2.0 * order - 1, *_matern_polynomials(order), slope)
        return q, lambda: slope, None
    s = np.sqrt(q, out=q)
    decay = np.exp(-s)
    # The slope is infinite at distance zero, where no parameter moves the distance.
    return decay, lambda: np.divide(-0.5 * decay, s, out=np.zeros_like(s), where=s > 0), None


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
