"""Loops over pairs of inputs.

Left row `rows[r]` is paired with the right rows from `starts[r]` up to `stops[r]`, and results
lie end to end in one flat array. Coordinates come transposed, p × n, so that the loops vectorise.
"""

from __future__ import annotations

import numpy as np

from pmgp.algebra.transitions import fast_decay
from pmgp.jit.compiled import Compiled, compiled_sums

Array = np.ndarray
type Ranges = tuple[Array, Array, Array]


@Compiled
def square_distances(ranges: Ranges, left: Array, right: Array, scale: Array, out: Array) -> None:
    """out = Σ ((left − right) · scale)². Subtracting first keeps inputs far from zero exact."""
    rows, starts, stops = ranges
    at = 0
    for r in range(rows.size):
        part = out[at : at + stops[r] - starts[r]]
        for j in range(part.size):
            part[j] = 0.0
        for c in range(scale.size):
            here, others, by = left[c, rows[r]], right[c, starts[r] : stops[r]], scale[c]
            for j in range(part.size):
                step = (here - others[j]) * by
                part[j] += step * step
        at += part.size


@Compiled
def bell_curve(q: Array) -> None:
    """Set q to exp(−q/2)."""
    for i in range(q.size):
        q[i] = fast_decay(0.5 * q[i]) if q[i] == q[i] else np.nan


@Compiled
def decaying_polynomials(
    q: Array, factor: float, first: tuple[float, ...], second: tuple[float, ...], out: Array
) -> None:
    """With s = √(factor · q), set q to first(s) · e⁻ˢ and `out` to second(s) · e⁻ˢ.

    Coefficients run from the highest power down.
    """
    for i in range(q.size):
        s = np.sqrt(factor * q[i])
        a = b = 0.0
        for coefficient in first:
            a = a * s + coefficient
        for coefficient in second:
            b = b * s + coefficient
        decay = fast_decay(s)
        q[i], out[i] = a * decay, b * decay


@compiled_sums
def square_moments(ranges: Ranges, left: Array, right: Array, weights: Array, out: Array) -> None:
    """Add Σ weights · (left − right)² to `out`, one sum for each coordinate."""
    rows, starts, stops = ranges
    at = 0
    for r in range(rows.size):
        part = weights[at : at + stops[r] - starts[r]]
        for c in range(out.size):
            here, others, total = left[c, rows[r]], right[c, starts[r] : stops[r]], 0.0
            for j in range(part.size):
                step = here - others[j]
                total += part[j] * step * step
            out[c] += total
        at += part.size


@Compiled
def dot_products(ranges: Ranges, left: Array, right: Array, out: Array) -> None:
    """out = Σ left · right."""
    rows, starts, stops = ranges
    at = 0
    for r in range(rows.size):
        part = out[at : at + stops[r] - starts[r]]
        for j in range(part.size):
            part[j] = 0.0
        for c in range(left.shape[0]):
            here, others = left[c, rows[r]], right[c, starts[r] : stops[r]]
            for j in range(part.size):
                part[j] += here * others[j]
        at += part.size


@compiled_sums
def pull_coordinates(ranges: Ranges, both: Array, weights: Array, own: float, out: Array) -> None:
    """Add to each end of each pair weights · (other end − own · this end).

    With `own` at 0 this is the gradient of dot products, and at 1 of −½ square distances.
    """
    rows, starts, stops = ranges
    at = 0
    for r in range(rows.size):
        part = weights[at : at + stops[r] - starts[r]]
        for c in range(both.shape[0]):
            here, others, total = both[c, rows[r]], both[c, starts[r] : stops[r]], 0.0
            sums = out[c, starts[r] : stops[r]]
            for j in range(part.size):
                total += part[j] * (others[j] - own * here)
                sums[j] += part[j] * (here - own * others[j])
            out[c, rows[r]] += total
        at += part.size


@Compiled
def copy_runs(places: Array, lengths: Array, flat: Array, buffer: Array, store: bool) -> None:
    """Copy consecutive runs of `flat` to their `places` in `buffer` if `store`, or back.

    On the way back the first entry of a run, which is on the diagonal, is halved.
    """
    at = 0
    for r in range(places.size):
        part, kept = flat[at : at + lengths[r]], buffer[places[r] : places[r] + lengths[r]]
        if store:
            for j in range(part.size):
                kept[j] = part[j]
        else:
            for j in range(part.size):
                part[j] = kept[j]
            part[0] *= 0.5
        at += part.size


@Compiled
def take_blocks(sizes: Array, codes: Array, table: Array, buffer: Array) -> None:
    """Fill each square block of `buffer` from `table`, at the next `size` of the `codes`."""
    at = start = 0
    for size in sizes:
        own = codes[start : start + size]
        for i in range(size):
            row, part = table[own[i]], buffer[at : at + size]
            for j in range(size):
                part[j] = row[np.uintp(own[j])]
            at += size
        start += size


@Compiled
def add_blocks(sizes: Array, codes: Array, buffer: Array, table: Array) -> None:
    """Add each block's upper triangle and half its diagonal to `table`, as `take_blocks` reads."""
    at = start = 0
    for size in sizes:
        for i in range(size):
            own, part = codes[start + i : start + size], buffer[at + i : at + size]
            row = table[own[0]]
            row[own[0]] += 0.5 * part[0]
            for j in range(1, own.size):
                row[np.uintp(own[j])] += part[j]
            at += size
        start += size
