"""Single and double integrals of a kernel of one input.

Any two intervals split into pieces that either coincide or do not overlap. So a kernel need only
give its mean over each kind of pair, `within` and `apart`, and their sum has no cancellation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np
import pandas as pd
from numpy.polynomial import polynomial
from scipy import special

from pmgp.algebra.quadrature import average, rounding_of_start, unit_gauss

Array = np.ndarray
# (λ, p) for the function p(τ) exp(−λτ), with p's coefficients from the constant up.
type ExpPolynomial = tuple[complex, Array]

# Over this many lengthscales or fewer, eight Gauss nodes leave an error below 1e-18 for a function
# with no pole within one lengthscale of the real line.
_SHORT = 0.25
_NODES, _WEIGHTS = unit_gauss(8)


class LineKernel(Protocol):
    """A kernel of one input that can integrate itself over intervals."""

    def within(self, start: Array, length: Array) -> Array:
        """Return the mean of k(s, t) with s and t in one interval."""

    def apart(self, start: Array, first: Array, gap: Array, second: Array) -> Array:
        """Return the mean over two intervals of these lengths, one of which may be zero."""


def _weighted(weight: Array, mean: Callable[..., Array], *arguments: Array | float) -> Array:
    out, used = np.zeros(len(weight)), weight > 0
    if used.any():
        out[used] = weight[used] * mean(*(np.broadcast_to(a, used.shape)[used] for a in arguments))
    return out


def single_integral(line: LineKernel, lower: Array, upper: Array, x: Array) -> Array:
    """Return ∫ k(t, x) dt from `lower` up to `upper`."""
    cut = np.clip(x, lower, upper)
    left, right = cut - lower, upper - cut
    before = _weighted(left, line.apart, lower, left, x - cut, 0.0)
    return before + _weighted(right, line.apart, x, 0.0, cut - x, right)


def double_integral(
    line: LineKernel, one: tuple[Array, Array], other: tuple[Array, Array]
) -> Array:
    """Return ∬ k(s, t) over two intervals, each given by its lower and upper limits."""
    (a, b), (c, d) = np.where(one[0] <= other[0], (one, other), (other, one))
    cut = np.minimum(b, c)
    shared, tail = np.maximum(np.minimum(b, d) - c, 0.0), np.abs(b - d)
    return (
        _weighted((cut - a) * (d - c), line.apart, a, cut - a, c - cut, d - c)
        + _weighted(shared**2, line.within, c, shared)
        + _weighted(shared * tail, line.apart, c, shared, 0.0, tail)
    )


def _moments(z: Array, count: int) -> Array:
    """Return ∫₀¹ sʲ exp(−zs) ds for each j below `count`: (count, len(z))."""
    out, decay = np.empty((count, len(z)), z.dtype), np.exp(-z)
    for j in range(count):
        # The recurrence is stable for large z, and the series' terms shrink for small z.
        near = np.abs(z) <= j + 1
        out[j] = ((j * out[j - 1] if j else 1.0) - decay) / np.where(near, 1.0, z)
        small = z[near]
        series = np.ones_like(small)
        for term in range(20 + 2 * j if small.any() else 0, 0, -1):
            series = 1 + series * small / (j + 1 + term)
        out[j, near] = decay[near] * series / (j + 1)
    return out


class Exponentials:
    """k(τ) = Σ p(τ) exp(−λτ): half-integer Matérns, waves, oscillators and their products."""

    def __init__(self, modes: list[ExpPolynomial]) -> None:
        self.modes = modes

    def within(self, start: Array, length: Array) -> Array:
        total = np.zeros(len(length))
        for rate, p in self.modes:
            falls = -np.diff(_moments(rate * length, len(p) + 1), axis=0)
            total += 2 * (p @ (length ** np.arange(len(p))[:, None] * falls)).real
        return total

    def apart(self, start: Array, first: Array, gap: Array, second: Array) -> Array:
        total, sides = np.zeros(len(gap)), [pd.factorize(each) for each in (first, second)]
        for rate, p in self.modes:
            j = np.arange(len(p))[:, None]
            left, right = (
                (lengths**j / special.factorial(j) * _moments(rate * lengths, len(p)))[:, codes]
                for codes, lengths in sides
            )
            # Taylor's expansion of p about the gap.
            expanded = sum(
                polynomial.polyval(gap, polynomial.polyder(p, order))
                * (left[: order + 1] * right[order::-1]).sum(axis=0)
                for order in range(len(p))
            )
            total += (np.exp(-rate * gap) * expanded).real
        return total


class TailIntegrals:
    """A smooth stationary kernel, given by its repeated integrals.

    `tail(0, t)` is k at t lengthscales, and the derivative of `tail(j + 1, t)` is −`tail(j, t)`.
    """

    def __init__(self, ls: float, tail: Callable[[int, Array], Array]) -> None:
        self.ls, self._tail = ls, tail

    def _mean(self, level: int, gap: Array, *lengths: Array) -> Array:
        """Return the mean of a level at `gap` plus a uniform step over each of the lengths."""
        if not lengths:
            return self._tail(level, gap)
        length, *others = lengths
        out = np.empty(len(gap))
        for rows in (length == 0, (length > 0) & (length <= _SHORT), length > _SHORT):
            if not rows.any():
                continue
            at, step, rest = gap[rows], length[rows], [each[rows] for each in others]
            if step[0] == 0:
                out[rows] = self._mean(level, at, *rest)
            elif step[0] <= _SHORT:
                out[rows] = _WEIGHTS @ [self._mean(level, at + s * step, *rest) for s in _NODES]
            else:
                near, far = (self._mean(level + 1, end, *rest) for end in (at, at + step))
                out[rows] = (near - far) / step
        return out

    def within(self, start: Array, length: Array) -> Array:
        t, zero = length / self.ls, np.zeros(1)
        long = 2 * (self._tail(1, zero) + (self._tail(2, t) - self._tail(2, zero)) / t) / t
        short = self._tail(0, t[:, None] * _NODES) @ (2 * (1 - _NODES) * _WEIGHTS)
        return np.where(t > _SHORT, long, short)

    def apart(self, start: Array, first: Array, gap: Array, second: Array) -> Array:
        return self._mean(0, gap / self.ls, first / self.ls, second / self.ls)


class LagQuadrature:
    """Any other stationary kernel, by quadrature in the lag. Its kink is then at an end."""

    def __init__(self, kernel: Callable[[Array], Array], name: str) -> None:
        self.kernel, self.name = kernel, name

    def _ramp(self, gap: Array, length: Array, begin: Array, end: Array) -> Array:
        """Return the mean of k from `gap` on, times a weight that runs from `begin` to `end`."""

        def integrand(i: Array, s: Array) -> Array:
            values = self.kernel((gap[i, None] + s * length[i, None]).ravel()).reshape(s.shape)
            return values * (begin[i, None] * (1 - s) + end[i, None] * s)

        # The kernel is 1 at lag 0, so what is far below that need not be resolved.
        return average(integrand, rounding_of_start(gap, length), self.name, least_size=1e-12)[0][
            :, 0
        ]

    def within(self, start: Array, length: Array) -> Array:
        return _weighted(np.full(len(length), 2.0), self._ramp, 0.0, length, 1.0, 0.0)

    def apart(self, start: Array, first: Array, gap: Array, second: Array) -> Array:
        short, long = np.minimum(first, second), np.maximum(first, second)
        rise = _weighted(short, self._ramp, gap, short, 0.0, 1.0)
        level = _weighted(long - short, self._ramp, gap + short, long - short, 1.0, 1.0)
        return (rise + level + _weighted(short, self._ramp, gap + long, short, 1.0, 0.0)) / long
