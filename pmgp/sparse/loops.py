"""Products and solves with a sparse unit triangle A, whose `weights` lie on a pattern's entries.

A table has a row for each node. Its columns go `LANES` at a time, if they come in such multiples.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pmgp.jit.compiled import Compiled, compiled_sums, inlined
from pmgp.jit.lanes import LANES, in_every_lane, load, store
from pmgp.sparse.pattern import Lists

Array = np.ndarray

_WIDTH = LANES
# This many vectors share one pass over their ancestors.
TOGETHER = 4 * LANES


@inlined
def _load_one(table: Array, place: int) -> float:
    return table.flat[np.uint64(place)]


@inlined
def _store_one(table: Array, place: int, value: float) -> None:
    table.flat[np.uint64(place)] = value


@inlined
def _itself(value: float) -> float:
    return value


def _by_lanes(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function, whose last argument is a table, for lanes and for single columns."""
    names: Any = {"load": _load_one, "store": _store_one, "in_every_lane": _itself, "_WIDTH": 1}
    wide, single = Compiled(function), Compiled(function, ("contract", "reassoc"), 1, **names)
    return lambda *arguments: (single if arguments[-1].shape[1] % LANES else wide)(*arguments)


@_by_lanes
def times_precision(
    lists: Lists, weights: Array, variances: Array, x: Array, errors: Array, out: Array
) -> None:
    """errors = A x, and out += AᵀD⁻¹A x."""
    (starts, members), runs = lists, x.shape[1] // _WIDTH
    for c in range(runs):
        for k in range(len(x)):
            own, a = members[starts[k] : starts[k + 1]], weights[starts[k] : starts[k + 1]]
            total = in_every_lane(0.0)
            for p in range(own.size):
                total += in_every_lane(a[p]) * load(x, own[p] * runs + c)
            store(errors, k * runs + c, total)
            total = total * in_every_lane(1.0 / variances[k])
            for p in range(own.size):
                at = own[p] * runs + c
                store(out, at, load(out, at) + in_every_lane(a[p]) * total)


@_by_lanes
def solve(lists: Lists, weights: Array, x: Array) -> None:
    """Overwrite x with A⁻¹x."""
    (starts, members), runs = lists, x.shape[1] // _WIDTH
    for c in range(runs):
        for k in range(len(x)):
            own, a = members[starts[k] : starts[k + 1] - 1], weights[starts[k] : starts[k + 1]]
            total = in_every_lane(0.0)
            for p in range(own.size):
                total += in_every_lane(a[p]) * load(x, own[p] * runs + c)
            store(x, k * runs + c, load(x, k * runs + c) - total)


@_by_lanes
def solve_transposed(lists: Lists, weights: Array, x: Array) -> None:
    """Overwrite x with A⁻ᵀx."""
    (starts, members), runs = lists, x.shape[1] // _WIDTH
    for c in range(runs):
        for k in range(len(x) - 1, -1, -1):
            own, a = members[starts[k] : starts[k + 1] - 1], weights[starts[k] : starts[k + 1]]
            value = load(x, k * runs + c)
            for p in range(own.size):
                at = own[p] * runs + c
                store(x, at, load(x, at) - in_every_lane(a[p]) * value)


@compiled_sums
def add_outer(lists: Lists, left: Array, right: Array, out: Array) -> None:
    """Add left · rightᵀ on the pattern's entries."""
    starts, members = lists
    for k in range(len(left)):
        for entry in range(np.uint64(starts[k]), np.uint64(starts[k + 1])):
            total, member = 0.0, members[entry]
            for c in range(np.uint64(left.shape[1])):
                total += left[np.uint64(k), c] * right[member, c]
            out[entry] += total


@Compiled
def sparse_variances(
    lists: Lists,
    weights: Array,
    variances: Array,
    vectors: tuple[Array, Array],
    table: Array,
    marks: Array,
    out: Array,
) -> None:
    """out[i] += bᵀA⁻¹D A⁻ᵀb, for the vector b with the nodes and the values in row i of `vectors`.

    Only those nodes' ancestors count, and `marks` has a bit for each. It and the table, which has
    `TOGETHER` columns, start and end as zeros.
    """
    (starts, members), (nodes, values), runs = lists, vectors, TOGETHER // LANES
    for first in range(0, len(out), TOGETHER):
        count = min(TOGETHER, len(out) - first)
        for i in range(count):
            for j in range(nodes.shape[1]):
                node = nodes[first + i, j]
                table[node, i] += values[first + i, j]
                marks[node >> 6] |= 1 << (node & 63)
        for word in range(marks.size - 1, -1, -1):
            for bit in range(63, -1 if marks[word] else 63, -1):
                if not marks[word] >> bit & 1:
                    continue
                k = 64 * word + bit
                for entry in range(np.uint64(starts[k]), np.uint64(starts[k + 1] - 1)):
                    node, a = members[entry], in_every_lane(weights[entry])
                    marks[np.uint64(node >> 6)] |= 1 << (node & 63)
                    for c in range(runs):
                        at = node * runs + c
                        store(table, at, load(table, at) - a * load(table, k * runs + c))
                for i in range(count):
                    out[first + i] += variances[k] * table[k, i] ** 2
                table[k] = 0.0
            marks[word] = 0
