"""Loops over pairs of inputs.

Left row `rows[r]` is paired with the right rows from `starts[r]` up to `stops[r]`, and results
lie end to end in one flat array. Coordinates come transposed, p × n, so that the loops vectorise.
"""

from __future__ import annotations

import numpy as np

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
