"""A k-d tree that also gives the maximin order, and neighbours among the earlier points alone.

Node 1 is the root, and node i has the children 2i and 2i + 1. All leaves are equally deep, and
leaf j holds the points from `starts[j]` up to `starts[j + 1]`.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from pmgp.jit.addresses import doubles_at, stack_words, words_at
from pmgp.jit.compiled import Compiled, inlined

Array = np.ndarray

_LEAF_POINTS = 24
# Room for the nodes that a search has still to visit: one for each level.
_DEPTH = 64

# Fused products would break ties between equal distances differently on different machines.
_unfused = partial(Compiled, fastmath=())


class Tree(NamedTuple):
    points: Array  # (n, p), with those of a leaf together
    starts: Array
    low: Array  # (nodes, p) the corners of each node's box
    high: Array


def build_tree(points: Array) -> tuple[Tree, Array]:
    """Return the tree, and the row of each of its points. Neither depends on the rows' order."""
    n, p = points.shape
    leaves = 1 << ((n - 1) // _LEAF_POINTS).bit_length()
    rows = np.lexsort(points.T)
    tree = Tree(points[rows], np.arange(leaves + 1) * n // leaves, *np.empty((2, 2 * leaves, p)))
    _split(tree, rows)
    return tree, rows


@inlined
def select(points: Array, rows: Array, column: int, low: int, middle: int, high: int) -> None:
    """Move the points from `low` to `high` so that the least in a column come before `middle`."""
    while low < high:
        # A pivot from a scrambled place keeps sorted and periodic inputs from being a worst case.
        pivot = points[low + (low * 7919 + high * 104729) % 1000003 % (high - low + 1), column]
        i, j = low, high
        while i <= j:
            while points[i, column] < pivot:
                i += 1
            while points[j, column] > pivot:
                j -= 1
            if i <= j:
                rows[i], rows[j] = rows[j], rows[i]
                for c in range(points.shape[1]):
                    points[i, c], points[j, c] = points[j, c], points[i, c]
                i, j = i + 1, j - 1
        if middle <= j:
            high = j
        elif middle >= i:
            low = i
        else:
            return


@_unfused
def _split(tree: Tree, rows: Array) -> None:
    """Fill in the boxes from the root down, and halve each across its longest side."""
    points, starts, low, high = tree
    leaves, span = starts.size - 1, 2 * (starts.size - 1)
    for node in range(1, 2 * leaves):
        span //= 1 if node & (node - 1) else 2
        leaf = node * span - leaves
        start, stop, longest = starts[leaf], starts[leaf + span], 0
        for c in range(points.shape[1]):
            least, most = np.inf, -np.inf
            for i in range(start, stop):
                least, most = min(least, points[i, c]), max(most, points[i, c])
            low[node, c], high[node, c] = least, most
            if most - least > high[node, longest] - low[node, longest]:
                longest = c
        if span > 1:
            select(points, rows, longest, start, starts[leaf + span // 2], stop - 1)


@inlined
def _to_box(tree: Tree, node: int, points: Array, i: int) -> float:
    total = 0.0
    for c in range(np.uint64(points.shape[1])):
        x, at = points[np.uint64(i), c], np.uint64(node)
        gap = max(max(tree.low[at, c] - x, x - tree.high[at, c]), 0.0)
        total += gap * gap
    return total


@inlined
def _to_point(tree: Tree, j: int, points: Array, i: int) -> float:
    total = 0.0
    for c in range(np.uint64(points.shape[1])):
        gap = tree.points[np.uint64(j), c] - points[np.uint64(i), c]
        total += gap * gap
    return total


def maximin(tree: Tree) -> Array:
    """Return the points in an order in which each is the farthest from all those before it."""
    order, middle = np.empty(len(tree.points), np.intp), (tree.low[1] + tree.high[1]) / 2
    order[0] = np.argmin(((tree.points - middle) ** 2).sum(axis=1))
    _maximin(tree, np.full(len(order), np.inf), np.full(len(tree.low), np.inf), order)
    return order


@_unfused
def _maximin(tree: Tree, gaps: Array, widest: Array, order: Array) -> None:
    """Fill `order` from its second place on.

    `gaps` holds each point's squared distance to the nearest chosen one, and `widest` the largest
    gap in each node.
    """
    points, starts = tree.points, tree.starts
    leaves, waiting = starts.size - 1, words_at(stack_words(_DEPTH))
    for step in range(order.size - 1):
        chosen, waiting[0], count = order[step], 1, 1
        gaps[chosen] = -1.0
        while count:
            count -= 1
            node = waiting[count]
            if _to_box(tree, node, points, chosen) > widest[node]:
                continue
            if node < leaves:
                waiting[count], waiting[count + 1], count = 2 * node, 2 * node + 1, count + 2
                continue
            most = -1.0
            for j in range(starts[node - leaves], starts[node - leaves + 1]):
                gaps[j] = min(gaps[j], _to_point(tree, j, points, chosen))
                most = max(most, gaps[j])
            while node and widest[node] != most:
                widest[node] = most
                most, node = max(most, widest[node ^ 1]), node // 2
        node = 1
        while node < leaves:
            node = 2 * node + (widest[2 * node + 1] > widest[2 * node])
        for j in range(starts[node - leaves], starts[node - leaves + 1]):
            if gaps[j] == widest[node]:
                order[step + 1] = j


def first_ranks(tree: Tree, ranks: Array) -> Array:
    """Return the least rank in each node."""
    levels = [np.minimum.reduceat(ranks, tree.starts[:-1])]
    while len(levels[-1]) > 1:
        levels.append(levels[-1].reshape(-1, 2).min(axis=1))
    return np.concatenate([[0], *reversed(levels)])


@_unfused
def nearest(
    tree: Tree, ranks: Array, firsts: Array, points: Array, before: Array, found: Array, out: Array
) -> None:
    """Fill each row of `out`, but for its last entry, with the nearest neighbours of one point.

    Only tree points with a rank below `before[i]` count for point i. If there are too few, the rest
    of the row stays as it was. `found` is scratch space for the squared distances.
    """
    starts, leaves, last = tree.starts, tree.starts.size - 1, found.size - 1
    waiting, reaches = words_at(stack_words(_DEPTH)), doubles_at(stack_words(_DEPTH))
    for i in range(len(points)):
        members, bound, filled, radius = out[i], before[i], 0, np.inf
        waiting[0], reaches[0], count = 1, 0.0, 1
        while count:
            count -= 1
            node = waiting[count]
            if reaches[count] >= radius or firsts[node] >= bound:
                continue
            if node < leaves:
                left = _to_box(tree, 2 * node, points, i)
                right = _to_box(tree, 2 * node + 1, points, i)
                nearer = 2 * node + (right < left)
                waiting[count], reaches[count] = nearer ^ 1, max(left, right)
                waiting[count + 1], reaches[count + 1] = nearer, min(left, right)
                count += 2
                continue
            for j in range(starts[node - leaves], starts[node - leaves + 1]):
                distance = _to_point(tree, j, points, i)
                if (distance < radius) & (ranks[j] < bound):
                    place, filled = min(filled, last), filled + 1
                    while place and found[np.uint64(place - 1)] > distance:
                        to, below = np.uint64(place), np.uint64(place - 1)
                        found[to], members[to], place = found[below], members[below], place - 1
                    found[place], members[place] = distance, j
                    radius = found[last] if filled > last else np.inf
