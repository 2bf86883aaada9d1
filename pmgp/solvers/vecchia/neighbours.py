"""Each point's conditioning set. It depends on the coordinates alone, so all plans agree."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Iterator

import numpy as np

from pmgp.jit.arrays import read_only
from pmgp.jit.cores import share_out
from pmgp.jit.recording import recording_by
from pmgp.solvers import costs
from pmgp.solvers.vecchia.tree import build_tree, first_ranks, maximin, nearest

Array = np.ndarray

# Members come in whole multiples of this many rows, which is the most that a batch has.
MOST_BATCH_ROWS = 256
# A model's value, its gradient and its posteriors each make a plan. They share the latest searches.
_KEPT_SEARCHES, _KEPT_BYTES = 8, 2**28


class Neighbours:
    """Each point's `count` nearest earlier points: in maximin order, or as given if `in_turn`.

    Points are renumbered so that near ones lie together in memory, and point i is row `rows[i]`.
    Row i of `members`, (n, count + 1), lists its neighbours and then i itself. An early point has
    too few neighbours, and its list is padded with the number n.
    """

    def __init__(self, coordinates: Array, count: int, in_turn: bool) -> None:
        self.tree, self.rows = build_tree(coordinates)
        self.size = n = len(self.rows)
        self.places = np.empty(n, np.intp)
        self.places[self.rows] = np.arange(n)
        self.order = self.places if in_turn else maximin(self.tree)
        self.ranks = np.empty(n, np.intp)
        self.ranks[self.order] = np.arange(n)
        self._firsts = first_ranks(self.tree, self.ranks)
        self.members = self._search(self.tree.points, self.ranks, min(count, n - 1), 0)
        self._latest: tuple[Array, int, Array] | None = None

    def _search(self, points: Array, before: Array, count: int, first: int) -> Array:
        m, tree = len(points), (self.tree, self.ranks, self._firsts)
        members = np.full((m + -m % MOST_BATCH_ROWS, count + 1), self.size, np.uint32)
        members[:m, -1] = first + np.arange(m)

        def work(pieces: Iterator[range]) -> None:
            for own in (slice(piece.start, piece.stop) for piece in pieces):
                nearest(*tree, points[own], before[own], np.empty(count), members[own])

        if count:
            share_out(m, costs.neighbour_search(m, count), work)
        return read_only(members)

    def around(self, new: Array, count: int) -> Array:
        """Return the members for new points, which are numbered from n + 1 on."""
        latest, n = self._latest, self.size
        if latest is None or latest[1] != count or not np.array_equal(latest[0], new):
            members = self._search(new, np.full(len(new), n), min(count, n), n + 1)
            latest = self._latest = new, count, members
        return latest[2]


_FOUND: dict[tuple[object, ...], Neighbours] = {}
# Chains that start together would otherwise each make the same search.
_LOCK = threading.Lock()


def neighbours_of(coordinates: Array, count: int, in_turn: bool = False) -> Neighbours:
    key = hashlib.sha256(coordinates).digest(), coordinates.shape, count, in_turn
    with _LOCK, recording_by(None):
        found = _FOUND.pop(key) if key in _FOUND else Neighbours(coordinates, count, in_turn)
        _FOUND[key] = found
        while len(_FOUND) > _KEPT_SEARCHES or (
            len(_FOUND) > 1 and sum(x.members.nbytes for x in _FOUND.values()) > _KEPT_BYTES
        ):
            del _FOUND[next(iter(_FOUND))]
    return found
