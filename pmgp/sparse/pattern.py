"""Where a sparse lower triangle has entries, and where each step of an elimination puts its own."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pmgp.jit.arrays import read_only
from pmgp.jit.compiled import Compiled, inlined

Array = np.ndarray


class Lists(NamedTuple):
    """Node k lists `members[starts[k]:starts[k + 1]]`: some earlier nodes, and last itself."""

    starts: Array
    members: Array


class PairPlaces(NamedTuple):
    """For each pair p > q in a node's list, the place in member p's list that stands for q."""

    starts: Array
    places: Array


class Pattern:
    """The lower triangle `links`, whose diagonal is full, renumbered to suit the cache.

    Its row r is node `nodes[r]`. Nodes follow the order of `sweep`, but each comes after those that
    it lists. An elimination links every two members of a list. Where the triangle has no such
    entry, the member with the nearest `coordinates` stands in. That keeps the matrix's effect on
    smooth vectors, which dropping the entry would not.
    """

    def __init__(self, links: sparse.csr_array, sweep: Array, coordinates: Array) -> None:
        links.sum_duplicates()
        self.size = n = len(sweep)
        order, stack, seen = np.empty(n, np.intp), np.empty(n, np.intp), np.zeros(n, np.intp)
        _after_members(_lists(links.indptr, links.indices), sweep, stack, seen, order)
        self.nodes, links = np.empty(n, np.uint32), links[order]
        self.nodes[order] = np.arange(n)
        self.lists = _lists(links.indptr, self.nodes[links.indices])
        self.entries = len(self.lists.members)
        self.diagonal = read_only(self.lists.starts[1:] - 1)
        self.coordinates = coordinates[order]

    @cached_property
    def pairs(self) -> PairPlaces:
        (starts, members), n = self.lists, self.size
        widths = np.diff(starts) - 1
        firsts = np.r_[0, np.cumsum(widths * (widths - 1) // 2)]
        pairs = PairPlaces(
            firsts, np.empty(firsts[-1], np.uint8 if widths.max() < 256 else np.uint16)
        )
        kind = np.int32 if self.entries < 2**31 else np.int64
        every = np.arange(self.entries, dtype=kind), members.astype(kind), starts.astype(kind)
        users = sparse.csr_array(every, (n, n)).tocsc()
        block = np.empty((self.coordinates.shape[1] + 1, widths.max() + 1))
        scratch = np.full(n, -1), np.empty(n, np.intp), block
        lists = _lists(users.indptr, users.indices)
        _place_pairs(self.lists, lists, users.data, self.coordinates, *scratch, pairs)
        return PairPlaces(*map(read_only, pairs))

    def locate(self, nodes: Array, members: Array) -> Array:
        """Return the entry of each `members[i, j]` in the list of `nodes[i]`, or else `entries`."""
        out = np.empty(members.shape, np.uint32)
        _locate(self.lists, nodes.astype(np.uint32), members.astype(np.uint32, "C"), out)
        return out


def _lists(starts: Array, members: Array) -> Lists:
    return Lists(read_only(starts.astype(np.intp)), read_only(members.astype(np.uint32)))


@Compiled
def _after_members(lists: Lists, sweep: Array, stack: Array, seen: Array, order: Array) -> None:
    """Fill `order` depth first. `seen` counts the members of each list that have been visited."""
    starts, members = lists
    done = 0
    for first in sweep:
        stack[0], depth = first, int(seen[first] == 0)
        while depth:
            node = stack[depth - 1]
            member = members[starts[node] + seen[node]]
            seen[node] += 1
            if member == node:
                order[done], done, depth = node, done + 1, depth - 1
            elif seen[member] == 0:
                stack[depth], depth = member, depth + 1


@inlined
def nearest_member(block: Array, count: int, point: Array) -> int:
    """Return the nearest of a block's first columns. Its last row is scratch space."""
    distances, best, least = block[point.size], 0, np.inf
    distances[:count] = 0.0
    for c in range(point.size):
        along, x = block[c], point[c]
        for p in range(count):
            distances[p] += (along[p] - x) * (along[p] - x)
    for p in range(count):
        if distances[p] < least:
            best, least = p, distances[p]
    return best


@Compiled
def _place_pairs(
    lists: Lists,
    users: Lists,
    entries: Array,
    coordinates: Array,
    known_for: Array,
    places: Array,
    block: Array,
    pairs: PairPlaces,
) -> None:
    """Fill `pairs`, with the nearest member in the place of an entry that the pattern lacks.

    `users` has the nodes that list each node, and `entries` where they do.
    """
    starts, members = lists
    for node in range(starts.size - 1):
        own = members[starts[node] : starts[node + 1]]
        for p in range(own.size):
            known_for[own[p]], places[own[p]] = node, p
            for c in range(coordinates.shape[1]):
                block[c, p] = coordinates[own[p], c]
        for use in range(users.starts[node], users.starts[node + 1]):
            user = users.members[use]
            p = entries[use] - starts[user]
            for q in range(0 if user == node else p):
                other = members[starts[user] + q]
                if known_for[other] != node:
                    known_for[other] = node
                    places[other] = nearest_member(block, own.size, coordinates[other])
                pairs.places[pairs.starts[user] + p * (p - 1) // 2 + q] = places[other]


@Compiled
def _locate(lists: Lists, nodes: Array, members: Array, out: Array) -> None:
    for i in range(nodes.size):
        first = lists.starts[nodes[i]]
        own = lists.members[first : lists.starts[nodes[i] + 1]]
        for j in range(members.shape[1]):
            place = 0
            for p in range(own.size):
                place += (p + 1) * (own[p] == members[i, j])
            out[i, j] = first + place - 1 if place else lists.members.size
