"""Lists of pairs of inputs, which leaves are evaluated on."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from pmgp.algebra.points import Gradient, LeafSlots, Points
from pmgp.jit.arrays import contiguous, sums_by

Array = np.ndarray

# Work on about this many pairs at a time stays in the processor's cache.
_PANEL = 32_000


class PairList:
    """Left row `rows[r]` with each right row from `starts[r]` up to `stops[r]`."""

    def __init__(self, rows: Array, starts: Array, stops: Array) -> None:
        self.ranges = rows, starts, stops
        self.lengths = stops - starts
        self.size = int(self.lengths.sum())

    @staticmethod
    @lru_cache(maxsize=8)
    def all(left: int, right: int) -> PairList:
        return PairList(np.arange(left), np.zeros(left, np.intp), np.full(left, right))

    def indices(self) -> tuple[Array, Array]:
        rows, starts, _ = self.ranges
        shifts = starts - (np.cumsum(self.lengths) - self.lengths)
        return np.repeat(rows, self.lengths), np.arange(self.size) + np.repeat(shifts, self.lengths)

    @cached_property
    def panels(self) -> list[tuple[slice, PairList]]:
        """Return the list in pieces, each with its place among the pairs."""
        return list(self._split())

    def _split(self) -> Iterator[tuple[slice, PairList]]:
        ends = np.cumsum(self.lengths)
        cuts = [0, *(np.flatnonzero(np.diff(ends // _PANEL)) + 1).tolist(), len(ends)]
        done = 0
        for start, stop in pairwise(cuts):
            panel = PairList(*(each[start:stop] for each in self.ranges))
            yield slice(done, done + panel.size), panel
            done += panel.size


def coordinates(points: Points, leaf: LeafSlots) -> Array:
    """Return the leaf's inputs as p × n."""
    if leaf not in points.memo:
        points.memo[leaf] = contiguous(points.inputs(leaf).T)
    return points.memo[leaf]


def ends(leaf: LeafSlots, left: Points, right: Points, pairs: PairList) -> tuple[Array, Array]:
    """Return the one input column at each end of each pair."""
    i, j = pairs.indices()
    return coordinates(left, leaf)[0, i], coordinates(right, leaf)[0, j]


def pull_ends(
    leaf: LeafSlots,
    points: Points,
    pairs: PairList,
    amounts: tuple[Array, Array],
    gradient: Gradient,
) -> None:
    both = zip(pairs.indices(), amounts, strict=True)
    first, second = (sums_by(rows, amount, len(points)) for rows, amount in both)
    gradient.add_rows(points, leaf, (first + second)[:, None])
