"""Rows in the order that a recursion visits them: by group, then time. Ties keep their order."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Points, distinct
from pmgp.errors import Declined
from pmgp.jit.arrays import DOUBLE, contiguous, is_varying
from pmgp.jit.compiled import Compiled, inlined

Array = np.ndarray

_SAMPLE = 512


class Piece(NamedTuple):
    """Some consecutive rows, with the fields of a `Timeline` for them."""

    rows: slice
    gaps: Array
    gap_of: Array
    restarts: Array
    gap: float  # the place in `gaps` of the one that every row has, or NaN


class Timeline:
    """`gaps[gap_of]` is each row's distance from the last. A group starts at the gaps `restarts`.

    Evenly spaced data have few distinct gaps, and if `tabulate`, each transition is computed once.
    """

    def __init__(self, times: Array, groups: Array | None, tabulate: bool) -> None:
        self.key = times.copy(), None if groups is None else groups.copy()
        self.order = None
        if groups is not None or not np.all(times[1:] >= times[:-1]):
            order = (
                np.argsort(times, kind="stable") if groups is None else np.lexsort((times, groups))
            )
            self.order = None if np.all(order[1:] > order[:-1]) else order
        self.times, gaps = self.sort(self.key[0]), np.zeros(len(times))
        np.subtract(self.times[1:], self.times[:-1], out=gaps[1:])
        if groups is not None:
            gaps[1:][np.diff(self.sort(groups)) != 0] = -1.0
        sample = gaps[:_SAMPLE]
        if tabulate and len(np.unique(sample)) <= len(sample) // 4:
            self.gap_of, gaps = pd.factorize(gaps)
        else:
            self.gap_of = np.arange(len(gaps))
        self.restarts = np.flatnonzero(gaps < 0)
        self.gaps = np.maximum(gaps, 0.0, out=gaps)

    def matches(self, times: Array, groups: Array | None) -> bool:
        same_groups = groups is None or np.array_equal(groups, self.key[1])  # type: ignore[arg-type]
        return same_groups and np.array_equal(times, self.key[0])

    def sort(self, rows: Array) -> Array:
        """Return `rows` in order. An array of length 1 stands for every row, and is kept."""
        if self.order is None or len(rows) == 1:
            return contiguous(rows)
        return rows.take(self.order, axis=0)

    def unsort(self, rows: Array) -> Array:
        if self.order is None or len(rows) == 1:
            return rows
        restored = np.empty_like(rows)
        restored[self.order] = rows
        return restored

    def require_given_order(self) -> None:
        """Raise unless each group's rows came in the order of their times."""
        groups = self.key[1]
        by_group = None if groups is None else np.argsort(groups, kind="stable")
        if self.order is not None and not np.array_equal(self.order, by_group):  # type: ignore[arg-type]
            raise Declined("The rows are not in the order of the kernel's own input.")

    def pieces(self, length: int) -> list[Piece]:
        """Cut the rows up. Unless the gaps are tabulated, each piece has only its own."""
        n, found = len(self.gap_of), []
        for start in range(0, n, length):
            rows = slice(start, min(start + length, n))
            if len(self.gaps) < n:
                own = self.gap_of[rows]
                gap = float(own[0]) if np.all(own == own[0]) else np.nan
                found.append(Piece(rows, self.gaps, own, self.restarts, gap))
            else:
                inside = self.restarts[slice(*np.searchsorted(self.restarts, [start, rows.stop]))]
                gap_of = self.gap_of[: rows.stop - start]
                found.append(Piece(rows, self.gaps[rows], gap_of, inside - start, np.nan))
        return found


class MovingTimeline(Timeline):
    """A timeline of random inputs, which each replay sorts again."""

    def __init__(self, times: Array, groups: Array | None) -> None:
        n, keys = len(times), np.zeros(len(times), np.intp) if groups is None else groups
        self.order = DOUBLE.empty(n)
        _find_order(contiguous(times), keys, self.order)
        self.times, self.gap_of = self.sort(times), np.arange(n)
        self.restarts = np.flatnonzero(np.diff(np.sort(keys))) + 1
        self.gaps = DOUBLE.zeros(n)
        self.gaps[1:] = self.times[1:] - self.times[:-1]
        self.gaps[self.restarts] = 0.0

    def _moved(self, rows: Array, forwards: bool) -> Array:
        if len(rows) == 1:
            return contiguous(rows)
        out = DOUBLE.empty(rows.shape)
        flat = (each.reshape(len(rows), -1) for each in (contiguous(rows), out))
        _permute(self.order, *flat, forwards)
        return out

    def sort(self, rows: Array) -> Array:
        return self._moved(rows, True)

    def unsort(self, rows: Array) -> Array:
        return self._moved(rows, False)


class Timelines:
    """Puts any points in the order of one leaf's input. A sort is kept while its inputs stay."""

    def __init__(
        self, time: Leaf | None, groups: tuple[Leaf, ...], data: Points, tabulate: bool
    ) -> None:
        self.time, self.groups, self.tabulate = time, groups, tabulate
        self.group_of = self._group_of(data)
        self._kept: dict[tuple[bool, float], Timeline] = {}

    def _group_of(self, points: Points) -> Array | None:
        columns = [points.inputs(leaf)[:, 0] for leaf in self.groups]
        return distinct(columns, len(points))[0] if columns else None

    def __call__(self, points: Points, joined: bool = False, direction: float = 1.0) -> Timeline:
        """The points are the data, unless `joined` by others. A `direction` of −1 goes back."""
        times = np.zeros(len(points)) if self.time is None else points.inputs(self.time)[:, 0]
        times = times if direction > 0 else -times
        groups = self._group_of(points) if joined else self.group_of
        if is_varying(times):
            return MovingTimeline(times, groups)
        timeline = self._kept.get((joined, direction))
        if timeline is None or not timeline.matches(times, groups):
            timeline = self._kept[joined, direction] = Timeline(times, groups, self.tabulate)
        return timeline


@inlined
def _comes_before(times: Array, groups: Array, i: int, j: int) -> bool:
    if groups[i] != groups[j]:
        return groups[i] < groups[j]
    return times[i] < times[j] or (times[i] == times[j] and i < j)


@Compiled
def _find_order(times: Array, groups: Array, order: Array) -> None:
    """Shell's sort, which needs no memory of its own."""
    step = 0
    for i in range(times.size):
        order[i] = i
        step = step or (times.size if i and _comes_before(times, groups, i, i - 1) else 0)
    while step > 1:
        step = max(step * 5 // 11, 1)
        for i in range(step, times.size):
            row, j = int(order[i]), i
            while j >= step and _comes_before(times, groups, row, int(order[j - step])):
                order[j], j = order[j - step], j - step
            order[j] = row


@Compiled
def _permute(order: Array, rows: Array, out: Array, forwards: bool) -> None:
    for i in range(order.size):
        target, source = (i, int(order[i])) if forwards else (int(order[i]), i)
        for j in range(rows.shape[1]):
            out[target, j] = rows[source, j]
