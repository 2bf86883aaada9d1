"""Blocks of K⁻¹, and nodes for many integrals, for one pass of the filter and the smoother."""

from __future__ import annotations

import numpy as np

from pmgp.algebra.integrals import Spans
from pmgp.algebra.quadrature import unit_gauss
from pmgp.jit.arrays import as_doubles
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

    blocks: list[Array] = [np.zeros(0)] * len(groups)
    for size in np.unique(sizes):
        members = np.flatnonzero(sizes == size)
        lower = np.zeros((len(members), size, size))
        carried = sweep.zeros(len(members), A.shape[1], size)
        for j in range(size):
            rows, arriving = (
                places[firsts[members] + j],
                between[firsts[members] + j] @ carried[..., :j],
            )
            lower[:, j, :j], lower[:, j, j] = (
                as_doubles(readings[rows] @ arriving)[:, 0],
                diagonal[rows] / 2,
            )
            carried[..., :j], carried[..., j] = steps[rows] @ arriving, impulses[rows]
        for member, block in zip(members, lower + lower.mT, strict=True):
            rank = np.argsort(orders[member])
            blocks[member] = block[np.ix_(rank, rank)]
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
