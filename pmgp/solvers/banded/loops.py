"""Loops over rows that each touch a window of W Gaussian basis functions, or *bumps*.

A symmetric matrix on the bumps is kept as a band: row j holds its columns j − W + 1 to j + W, so
that any window's entries are contiguous in every row. `phi` is scratch space for one window. All
run in double or double-double precision.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pmgp.jit.compiled import Compiled, compiled_sums, inlined

Array = np.ndarray


class Bumps(NamedTuple):
    """At row i, bump first[i] + k is peak[i] · ratio[i]ʲ · shape[k], with j = k − W/2 + 1."""

    first: Array  # (n,) doubles
    offset: Array  # (n,) the distance from bump j = 0, in lengthscales
    peak: Array
    ratio: Array
    orders: Array  # (n,) the derivative that each row stands for, or empty
    shape: Array  # (W,)
    centres: Array  # (W,) in lengthscales


@Compiled
def place(steps: Array, step_of: Array, width: int, room: int, first: Array, share: Array) -> bool:
    """Find each row's `first` bump, and its offset as a `share` of the bumps' spacing.

    Return whether there are at most `room` bumps. Adding up the gaps between rows keeps near ones
    exact far from zero, and bumps that no row touches are skipped.
    """
    at, position = 0.0, 0.0 * steps[0]
    for i in range(first.size):
        position += steps[step_of[i]]
        whole = np.floor(position.real) if position.real < width else width
        position = position - whole if whole < width else 0.0 * steps[0]
        at += max(whole, 0.0)
        first[i], share[i] = at, position
    return at + width <= room


@inlined
def _fill(bumps: Bumps, i: int, phi: Array) -> int:
    """Write a row's values, outwards from the largest so that rounding stays small in those."""
    half, up, down = phi.size // 2, bumps.peak[i], bumps.peak[i]
    ratio, inverse = bumps.ratio[i], 1.0 / bumps.ratio[i]
    for k in range(half):
        up = up * ratio
        phi[half + k], phi[half - 1 - k] = (
            up * bumps.shape[half + k],
            down * bumps.shape[half - 1 - k],
        )
        down = down * inverse
    for k in range(phi.size if bumps.orders.size else 0):
        # Hermite's recurrence for the derivatives of exp(−t²).
        t, lower = bumps.offset[i] - bumps.centres[k], 0.0 * phi[k]
        for order in range(bumps.orders[i]):
            phi[k], lower = -2.0 * (t * phi[k] + lower * float(order)), phi[k]
    return int(bumps.first[i])


@inlined
def _times_window(band: Array, first: int, vector: Array, out: Array) -> None:
    width = vector.size
    for a in range(width):
        row, total = band[first + a, width - 1 - a :], 0.0 * vector[0]
        for b in range(width):
            total += row[b] * vector[b]
        out[a] = total


@inlined
def _add_to_window(band: Array, first: int, weight: float, vector: Array, start: int) -> None:
    """Add weight · vector vectorᵀ to the window's rows from `start` on."""
    width = vector.size
    for a in range(start, width):
        row, own = band[first + a, width - 1 - a :], weight * vector[a]
        for b in range(width):
            row[b] += own * vector[b]


@inlined
def _count(bumps: Bumps) -> int:
    return int(bumps.first[-1]) + bumps.shape.size


@Compiled
def factor(
    bumps: Bumps, weights: Array, most: float, band: Array, pivots: Array, phi: Array
) -> bool:
    """Leave Lᵀ of I + Φᵀ diag(weights) Φ = L diag(pivots) Lᵀ, unless an entry exceeds `most`."""
    width, count = phi.size, _count(bumps)
    for j in range(count + width):
        for b in range(2 * width):
            band[j, b] = 1.0 if b == width - 1 else 0.0
    for i in range(bumps.first.size):
        weight = weights[i if weights.size > 1 else 0]
        if weight.real != 0.0:
            _add_to_window(band, _fill(bumps, i, phi), weight, phi, 0)
    for j in range(count):
        if not band[j, width - 1].real < most:
            return False
    for j in range(pivots.size):
        pivots[j] = band[j, width - 1] if j < count else 1.0
        for b in range(width if j < count else 0):
            phi[b] = band[j, width - 1 + b] / pivots[j]
            band[j, width - 1 + b] = phi[b]
        if j < count:
            _add_to_window(band, j, -1.0 * pivots[j], phi, 1)
    return True


@compiled_sums
def invert(bumps: Bumps, band: Array, pivots: Array, phi: Array, product: Array) -> None:
    """Overwrite the factor with the band of the inverse, by Takahashi's recursion."""
    width = phi.size
    for j in range(_count(bumps) - 1, -1, -1):
        for b in range(width):
            phi[b] = -1.0 * band[j, width - 1 + b] if b else 0.0
        _times_window(band, j, phi, product)
        diagonal = 1.0 / pivots[j]
        for b in range(1, width):
            diagonal += phi[b] * product[b]
            band[j, width - 1 + b] = band[j + b, width - 1 - b] = product[b]
        band[j, width - 1] = diagonal


@Compiled
def solve(count: Array, band: Array, pivots: Array, values: Array) -> None:
    """Overwrite each column v with (L diag(pivots) Lᵀ)⁻¹v. `count` is the last window's start."""
    width = band.shape[1] // 2
    size = int(count[0]) + width
    for j in range(size):
        for b in range(1, min(width, size - j)):
            for column in range(values.shape[1]):
                values[j + b, column] -= band[j, width - 1 + b] * values[j, column]
    for j in range(size - 1, -1, -1):
        for column in range(values.shape[1]):
            values[j, column] = values[j, column] / pivots[j]
        for b in range(1, min(width, size - j)):
            for column in range(values.shape[1]):
                values[j, column] -= band[j, width - 1 + b] * values[j + b, column]


@compiled_sums
def multiply(bumps: Bumps, transposed: bool, by_row: Array, by_bump: Array, phi: Array) -> None:
    """Add Φ by_bump to `by_row`, or if `transposed`, Φᵀ by_row to `by_bump`."""
    columns, flat = by_row.shape[1], by_bump.reshape(-1)
    for i in range(bumps.first.size):
        own, window = by_row[i], flat[_fill(bumps, i, phi) * columns :]
        if columns == 1 and transposed:
            for k in range(phi.size):
                window[k] += phi[k] * own[0]
        elif columns == 1:
            total = own[0]
            for k in range(phi.size):
                total += phi[k] * window[k]
            own[0] = total
        else:
            for k in range(phi.size):
                weights = window[k * columns :]
                source, target = (own, weights) if transposed else (weights, own)
                for column in range(columns):
                    target[column] += phi[k] * source[column]


@compiled_sums
def moments(
    bumps: Bumps,
    inverse: Array,
    trace_weights: Array,
    solved: Array,
    means: Array,
    room: Array,
    out: Array,
) -> None:
    """For each row, find φᵀ inverse φ, and Σ adjoint · φ · tᵖ for p = 0, 1, 2.

    The adjoint of φ is means · solved − trace_weight · inverse φ, and t is the distance from each
    bump.
    """
    phi, product, columns = room[0], room[1], solved.shape[1]
    for i in range(bumps.first.size):
        first, trace_weight = (
            _fill(bumps, i, phi),
            trace_weights[i if trace_weights.size > 1 else 0],
        )
        _times_window(inverse, first, phi, product)
        variance = zeroth = along = second = 0.0 * phi[0]
        for k in range(phi.size):
            variance += phi[k] * product[k]
            product[k] = -1.0 * trace_weight * product[k]
        for column in range(columns):
            for k in range(phi.size):
                product[k] += solved[i, column] * means[first + k, column]
        for k in range(phi.size):
            t, share = bumps.offset[i] - bumps.centres[k], product[k] * phi[k]
            zeroth, along, second = zeroth + share, along + share * t, second + share * t * t
        out[0, i], out[1, i], out[2, i], out[3, i] = variance, zeroth, along, second


@compiled_sums
def one_step(bumps: Bumps, noise: Array, P: Array, mean: Array, room: Array, out: Array) -> None:
    """Run a Kalman filter whose state is the window's weights, with this `mean` and covariance P.

    `out` is (n, k + 1). Its first k columns hold the values, and become the one-step errors. The
    last gets their variances.
    """
    phi, gain, width, last = room[0], room[1], len(P), -len(P)
    for i in range(bumps.first.size):
        first = _fill(bumps, i, phi)
        shift, last = first - last, first
        for a in range(width if shift else 0):
            for b in range(width):
                P[a, b] = P[a + shift, b + shift] if max(a, b) + shift < width else 1.0 * (a == b)
            for column in range(mean.shape[1]):
                mean[a, column] = mean[a + shift, column] if a + shift < width else 0.0
        variance = noise[i if noise.size > 1 else 0]
        for a in range(width):
            gain[a] = 0.0
            for b in range(width):
                gain[a] += P[a, b] * phi[b]
            variance += gain[a] * phi[a]
            for column in range(mean.shape[1]):
                out[i, column] -= phi[a] * mean[a, column]
        for a in range(width):
            own = gain[a] / variance
            for b in range(width):
                P[a, b] -= own * gain[b]
            for column in range(mean.shape[1]):
                mean[a, column] += own * out[i, column]
        out[i, -1] = variance
