"""Rows in the order that a recursion visits them."""

from __future__ import annotations

import numpy as np
import pandas as pd

Array = np.ndarray

_SAMPLE = 512


class Timeline:
    """Rows sorted by group, then time; ties keep their order.

    `gaps[gap_of]` is each row's distance from the row before. Evenly spaced data have few
    distinct gaps, and if `tabulate`, each transition is then computed once.
    """

    def __init__(self, times: Array, groups: Array | None, tabulate: bool) -> None:
        self.key = times.copy(), None if groups is None else groups.copy()
        order = np.argsort(times, kind="stable") if groups is None else np.lexsort((times, groups))
        self.order = None if np.all(order[1:] > order[:-1]) else order
        self.times = self.sort(self.key[0])
        gaps = np.diff(self.times, prepend=self.times[0])
        if groups is not None:
            gaps[1:][np.diff(self.sort(groups)) != 0] = -1.0
        sample = gaps[:_SAMPLE]
        if tabulate and len(np.unique(sample)) <= len(sample) // 4:
            self.gap_of, gaps = pd.factorize(gaps)
        else:
            self.gap_of = np.arange(len(gaps))
        self.restarts = np.flatnonzero(gaps < 0)
        self.gaps = np.maximum(gaps, 0.0)

    def matches(self, times: Array, groups: Array | None) -> bool:
        same_groups = groups is None or np.array_equal(groups, self.key[1])  # type: ignore[arg-type]
        return same_groups and np.array_equal(times, self.key[0])

    def sort(self, rows: Array) -> Array:
        """Return `rows` in order. An array of length 1 stands for every row, and is kept."""
        if self.order is None or len(rows) == 1:
            return np.require(rows, requirements="C")
        return rows.take(self.order, axis=0)

    def unsort(self, rows: Array) -> Array:
        if self.order is None or len(rows) == 1:
            return rows
        restored = np.empty_like(rows)
        restored[self.order] = rows
        return restored
