"""Chooses a wider pattern by trying the elimination, and keeping each node's largest entries."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from pmgp.jit.compiled import Compiled
from pmgp.solvers.vecchia.tree import select
from pmgp.sparse.elimination import Conditionals
from pmgp.sparse.pattern import Lists, Pattern, nearest_member

Array = np.ndarray


def widened(
    pattern: Pattern, prior: Conditionals, information: Array, listed: int
) -> sparse.csr_array:
    """Return the links, with up to `listed` for each node. Nodes must be in rank order."""
    n, own = pattern.size, np.diff(pattern.lists.starts)
    starts = np.r_[0, np.cumsum(np.maximum(own, np.minimum(listed, np.arange(n)) + 1))]
    # Places that stay unused hold the node itself.
    kept = Lists(starts, np.repeat(np.arange(n, dtype=np.uint32), np.diff(starts)))
    users = np.full(n, -1), np.empty((starts[-1], 2), np.intp)
    row = np.full(n, -1), np.empty(n, np.intp), np.empty((n, 1)), np.empty((n, 2))
    block = np.empty((pattern.coordinates.shape[1] + 1, np.diff(starts).max()))
    given = pattern.lists, prior, information, pattern.coordinates
    _try_elimination(*given, kept, np.empty((starts[-1], 4)), users, row, block)
    return sparse.csr_array((np.ones(starts[-1], bool), kept.members, starts), (n, n))


@Compiled
def _try_elimination(
    lists: Lists,
    prior: Conditionals,
    information: Array,
    coordinates: Array,
    kept: Lists,
    values: Array,
    users: tuple[Array, Array],
    row: tuple[Array, Array, Array, Array],
    block: Array,
) -> None:
    """Each node gathers what the later nodes that list it have passed on, as `Factor` defines that.

    For each kept entry, `values` has −2 b, 2 e, s and −β. `users` chains the entries that list a
    node. `row` has scratch space for one node's candidates: their marks, numbers, keys and sums.
    """
    (latest, chain), (marks, found, keys, sums) = users, row
    for node in range(marks.size - 1, -1, -1):
        first, last = lists.starts[node], lists.starts[node + 1] - 1
        count, use, own = last - first, latest[node], information[last]
        for p in range(count):
            member = found[p] = lists.members[first + p]
            marks[member], sums[member, 0] = node, information[first + p]
            sums[member, 1] = prior.weights[first + p]
        while use >= 0:
            left, right = -values[use, 0], -values[use, 1]
            for entry in range(np.uint64(chain[use, 1]), np.uint64(use)):
                member = kept.members[entry]
                if marks[member] != node:
                    marks[member], found[count], count = node, member, count + 1
                    sums[member, 0] = sums[member, 1] = 0.0
                sums[member, 0] += left * values[entry, 2] + right * values[entry, 3]
            own, use = own + 0.5 * (left * values[use, 2] + right * values[use, 3]), chain[use, 0]
        start = kept.starts[node]
        room = min(kept.starts[node + 1] - start - 1, count)
        for p in range(count):
            size = abs(sums[found[p], 0])
            keys[p, 0] = -size if size < np.inf else 0.0
        if last - first < room < count:
            select(keys, found, 0, last - first, room, count - 1)
        for p in range(1, room):
            while p and found[p - 1] > found[p]:
                found[p - 1], found[p], p = found[p], found[p - 1], p - 1
        for c in range(coordinates.shape[1]):
            for p in range(room):
                block[c, p] = coordinates[found[p], c]
            block[c, room] = coordinates[node, c]
        for p in range(room, count):
            place = nearest_member(block, room + 1, coordinates[found[p]])
            if place == room:
                own += sums[found[p], 0]
            else:
                sums[found[place], 0] += sums[found[p], 0]
        own, d = abs(own), prior.variances[node]
        g = 1.0 / (1.0 + d * own)
        for p in range(room):
            entry, twice, a = start + p, sums[found[p], 0], sums[found[p], 1]
            kept.members[entry], values[entry, 0], values[entry, 1] = found[p], 2.0 * a, twice
            values[entry, 2] = g * (0.5 * twice - own * a)
            values[entry, 3] = g * (a + 0.5 * d * twice)
            chain[entry, 0], chain[entry, 1], latest[found[p]] = latest[found[p]], start, entry
