"""Blocks of K⁻¹, and nodes for many integrals, for one pass of the filter and the smoother."""

from __future__ import annotations

import numpy as np

from pmgp.algebra.integrals import Spans
from pmgp.algebra.quadrature import unit_gauss
from pmgp.jit.arrays import as_doubles
from pmgp.jit.compiled import Compiled
from pmgp.solvers.state_space.sweep import Sweep

Array = np.ndarray

# Gauss's rules of 4 and of 8 nodes integrate exp(−s) to rounding over these lengths of s.
_SHORT, _LONG = 0.15, 2.0


def _products(steps: Array, starts: Array, stops: Array, identity: Array) -> Array:
    """Return steps[stop − 1] ⋯ steps[start] for each range, from a tree of products of pairs."""
    early, late = (identity[np.zeros(len(starts), np.intp)] for _ in range(2))
    while (starts < stops).any():
        odd = (starts % 2 == 1) & (starts < stops)
        early[odd] = steps[starts[odd]] @ early[odd]
        starts = starts + odd
        odd = (stops % 2 == 1) & (starts < stops)
        late[odd] = late[odd] @ steps[stops[odd] - 1]
        starts, stops = np.minimum(starts, stops - odd) // 2, (stops - odd) // 2
        steps = steps[1::2] @ steps[: len(steps) - 1 : 2] if (starts < stops).any() else steps
    return late @ early


@Compiled
def _fill_blocks(
    sizes: Array, ranks: Array, readings: Array, steps: Array, carried: Array, out: Array
) -> None:
    """Write the blocks end to end, less their diagonals. Row j of a block is its `ranks[j]`.

    Row i's impulse starts in `carried[i]`, whose last row is scratch. Each later row of the block
    reads its entry from that impulse, and passes it on.
    """
    first, start, moved = 0, 0, carried[-1]
    for size in sizes:
        for j in range(first, first + size):
            for i in range(first, j):
                entry = readings[j, 0] * carried[i, 0]
                for a in range(1, moved.size):
                    entry += readings[j, a] * carried[i, a]
                out[start + ranks[i] * size + ranks[j]] = entry
                out[start + ranks[j] * size + ranks[i]] = entry
                for a in range(moved.size):
                    moved[a] = steps[j, a, 0] * carried[i, 0]
                    for b in range(1, moved.size):
                        moved[a] += steps[j, a, b] * carried[i, b]
                for a in range(moved.size):
                    carried[i, a] = moved[a]
        first, start = first + size, start + size * size


def precision_blocks(sweep: Sweep, groups: list[Array]) -> list[Array]:
    """Return the block of K⁻¹ for each set of rows, after `sweep.filter`.

    A unit value at one row leaves precision · gain in the filter's mean. Each later row passes that
    on through (I − precision · gain hᵀ) A, and reads its entry of K⁻¹ from it.
    """
    explained = sweep.smooth(keep_tails=True)[0]
    p, h, A = sweep.filtered.precisions[:, None], sweep.system.read, sweep.transitions()
    impulses, diagonal = p * sweep.filtered.gains, as_doubles(p + p * p * explained[:, None])[:, 0]
    readings = (-p * (sweep.tails + p * explained[:, None] * h))[:, None, :] @ A
    steps = A - impulses[:, :, None] * (h[:, None, :] @ A)
    place_of, identity = sweep.timeline.unsort(np.arange(len(A))), sweep.number(np.eye(A.shape[1]))

    orders = [np.argsort(place_of[rows]) for rows in groups]
    places = np.concatenate([place_of[rows][o] for rows, o in zip(groups, orders, strict=True)])
    sizes = np.array([len(rows) for rows in groups])
    firsts = np.cumsum(sizes) - sizes
    after_last = np.roll(places, 1) + 1
    after_last[firsts] = places[firsts]
    between = _products(steps, after_last, places, identity[None])

    flat, carried = sweep.zeros(int(sizes @ sizes)), impulses[np.append(places, 0)]
    readings, steps = (readings[places] @ between)[:, 0].copy(), steps[places] @ between
    _fill_blocks(sizes, np.concatenate(orders), readings, steps, carried, flat)
    pieces = np.split(as_doubles(flat), np.cumsum(sizes**2)[:-1])
    blocks = [each.reshape(size, size) for each, size in zip(pieces, sizes, strict=True)]
    for block, rows in zip(blocks, groups, strict=True):
        np.fill_diagonal(block, diagonal[place_of[rows]])
    return blocks


def gauss_nodes(
    spans: Spans, times: Array, rate: float, most: float
) -> tuple[Array, Array, Array] | None:
    """Return inputs, their weights and their intervals, or None if there would be over `most`.

    Between two neighbouring `times` a state-space kernel's covariance with every row of the data is
    smooth, so these sums stand for the integrals to rounding.
    """
    inside = np.searchsorted(times, spans.upper) - np.searchsorted(times, spans.lower)
    if not 4 * (inside.sum() + len(inside)) + 8 * (rate * spans.length).sum() / _LONG <= most:
        return None
    pieces, owners = spans.split(times)
    found = []
    for count, chosen in ((4, rate * pieces.length <= _SHORT), (8, rate * pieces.length > _SHORT)):
        panels = np.maximum(np.ceil(rate * pieces.length[chosen] / _LONG), 1).astype(np.intp)
        rows = np.repeat(np.flatnonzero(chosen), panels)
        turn = np.arange(len(rows)) - np.repeat(np.cumsum(panels) - panels, panels)
        (shares, weights), of = unit_gauss(count), np.repeat(panels, panels)[:, None]
        X = pieces.nodes(rows, (turn[:, None] + shares) / of)
        found.append(
            (X, (weights * pieces.length[rows, None] / of).ravel(), owners[rows].repeat(count))
        )
    X, weights, owners = map(np.concatenate, zip(*found, strict=True))
    return X, weights, owners
