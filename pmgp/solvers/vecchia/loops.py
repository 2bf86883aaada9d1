"""Many small regressions at once, each of a point on its neighbours.

A *block* is a point's neighbours and then the point itself. An array is (groups, entries, LANES),
with one block in each SIMD lane, and a block's covariance C is packed by the rows of its lower
triangle. For regression coefficients b, the `weights` are a = (−b, 1): the prediction error is aᵀr,
and its variance is aᵀC a. Padding has infinite noise, and so a weight of zero.
"""

from __future__ import annotations

import numpy as np

from pmgp.jit.compiled import Compiled, inlined
from pmgp.jit.lanes import LANES, all_above, in_every_lane, load, root, store

Array = np.ndarray


@inlined
def _row(i: int) -> int:
    """Return where row i of a triangle starts."""
    return (i * (i + 1)) >> 1


@Compiled
def gather(number: Array, members: Array, table: Array, out: Array) -> None:
    """Fill `out[c]` with column c of the table, at the members of the blocks of batch `number`."""
    columns, groups, size, _ = out.shape
    for g in range(groups):
        for lane in range(LANES):
            block = members[(int(number[0]) * groups + g) * LANES + lane]
            for c in range(columns):
                column = out[c, g]
                for i in range(size):
                    column[i, lane] = table[block[i], c]


@Compiled
def store_batch(number: Array, values: Array, out: Array) -> None:
    """Copy this batch's values to the rows of `out`, one for each block."""
    for g in range(len(values)):
        for lane in range(LANES):
            row = out[(int(number[0]) * len(values) + g) * LANES + lane]
            for i in range(values.shape[1]):
                row[i] = values[g, i, lane]


@Compiled
def load_batch(number: Array, values: Array, out: Array) -> None:
    """The reverse of `store_batch`."""
    for g in range(len(out)):
        for lane in range(LANES):
            row = values[(int(number[0]) * len(out) + g) * LANES + lane]
            for i in range(out.shape[1]):
                out[g, i, lane] = row[i]


@Compiled
def store_row(number: Array, values: Array, out: Array) -> None:
    for i in range(values.size):
        out[int(number[0]), i] = values[i]


@Compiled
def differences(inputs: Array, out: Array) -> None:
    """Fill each coordinate's triangles with the lags between the members."""
    columns, groups, size, _ = inputs.shape
    at = 0
    for first in range(0, columns * groups * size, size):
        for i in range(size):
            here = load(inputs, first + i)
            for j in range(i + 1):
                store(out, at + j, here - load(inputs, first + j))
            at += i + 1


@inlined
def _solve_transposed(L: Array, count: int, x: Array) -> None:
    """Overwrite the first `count` entries of x with L⁻ᵀx."""
    for i in range(count - 1, -1, -1):
        row = _row(i)
        own = load(x, i) * load(L, row + i)
        store(x, i, own)
        for j in range(i):
            store(x, j, load(x, j) - load(L, row + j) * own)


@inlined
def _factor(C: Array, noise: Array, floor: float, L: Array) -> bool:
    """Find all but the last pivot of the Cholesky factor. Its diagonal holds their inverses."""
    last, least = len(noise) - 1, load(C, 0) * in_every_lane(floor)
    for j in range(last):
        own = _row(j)
        pivot = load(C, own + j) + load(noise, j)
        for k in range(j):
            pivot -= load(L, own + k) * load(L, own + k)
        if not all_above(pivot, least):
            return False
        inverse = in_every_lane(1.0) / root(pivot)
        store(L, own + j, inverse)
        # Four rows at a time share their loads. Past the end, the last row is done again.
        for i in range(j + 1, last + 1, 4):
            a, b = _row(i), _row(min(i + 1, last))
            c, d = _row(min(i + 2, last)), _row(min(i + 3, last))
            p, q, r, s = load(C, a + j), load(C, b + j), load(C, c + j), load(C, d + j)
            for k in range(j):
                x = load(L, own + k)
                p, q = p - load(L, a + k) * x, q - load(L, b + k) * x
                r, s = r - load(L, c + k) * x, s - load(L, d + k) * x
            store(L, a + j, p * inverse)
            store(L, b + j, q * inverse)
            store(L, c + j, r * inverse)
            store(L, d + j, s * inverse)
    return True


@Compiled
def regress(
    C: Array, noise: Array, floors: tuple[float, float], L: Array, weights: Array, variances: Array
) -> bool:
    """Fill the Cholesky factors L, the weights and the error variances, or return False.

    That is if a pivot is under `floors[0]` of the kernel's variance, or an error variance is under
    `floors[1]` of it.
    """
    last = weights.shape[1] - 1
    for g in range(len(C)):
        block, factor, own, row = C[g], L[g], weights[g], _row(last)
        if not _factor(block, noise[g], floors[0], factor):
            return False
        variance = load(block, row + last) + load(noise[g], last)
        for j in range(last):
            variance -= load(factor, row + j) * load(factor, row + j)
            store(own, j, in_every_lane(0.0) - load(factor, row + j))
        if not all_above(variance, load(block, 0) * in_every_lane(floors[1])):
            return False
        _solve_transposed(factor, last, own)
        store(own, last, in_every_lane(1.0))
        store(variances, g, variance)
    return True


@Compiled
def add_up(values: Array, out: Array) -> None:
    for g in range(len(values)):
        total = in_every_lane(0.0)
        for i in range(values.shape[1]):
            total += load(values[g], i)
        store(out, g, total)


@Compiled
def errors_of(weights: Array, values: Array, out: Array) -> None:
    """out[:, c] = aᵀr, for the members' values r in `values[c]`."""
    columns, groups, size, _ = values.shape
    for g in range(groups):
        for c in range(columns):
            total = in_every_lane(0.0)
            for i in range(size):
                total += load(weights, g * size + i) * load(values, (c * groups + g) * size + i)
            store(out, g * columns + c, total)


@Compiled
def pull(
    L: Array,
    weights: Array,
    values: Array,
    by_errors: Array,
    by_variances: Array,
    by_triangle: Array,
    by_noise: Array,
) -> None:
    """Fill the gradients in C and in the noise, given those in the errors and their variances.

    The gradient in C is v aᵀ, with v = by_variance · a − (N⁻¹ Σ by_error · r, 0), where N is the
    neighbours' part of C.
    """
    columns, groups, size, _ = values.shape
    for g in range(groups):
        factor, a, v, out = L[g], weights[g], by_noise[g], by_triangle[g]
        for i in range(size - 1):
            total, row = in_every_lane(0.0), _row(i)
            for c in range(columns):
                total -= load(by_errors, g * columns + c) * load(
                    values, (c * groups + g) * size + i
                )
            for j in range(i):
                total -= load(factor, row + j) * load(v, j)
            store(v, i, total * load(factor, row + i))
        _solve_transposed(factor, size - 1, v)
        store(v, size - 1, in_every_lane(0.0))
        for i in range(size):
            row, a_i = _row(i), load(a, i)
            v_i = load(v, i) + load(by_variances, g) * a_i
            store(v, i, v_i)
            for j in range(i):
                store(out, row + j, v_i * load(a, j) + a_i * load(v, j))
            store(out, row + i, v_i * a_i)
        for i in range(size):
            store(v, i, load(out, _row(i) + i))


# A is the sparse matrix with each block's weights in a row. A table is (n + 1, k): its last row is
# the padding that short lists of neighbours point to.


@Compiled
def multiply(members: Array, weights: Array, table: Array, out: Array) -> None:
    """out = A · table."""
    for i in range(len(out)):
        for c in range(out.shape[1]):
            total = 0.0
            for j in range(members.shape[1]):
                total += weights[i, j] * table[members[i, j], c]
            out[i, c] = total


@Compiled
def add_transposed(members: Array, weights: Array, values: Array, table: Array) -> None:
    """table += Aᵀ · values."""
    for i in range(len(values)):
        for c in range(values.shape[1]):
            for j in range(members.shape[1]):
                table[members[i, j], c] += weights[i, j] * values[i, c]


@Compiled
def solve(order: Array, members: Array, weights: Array, table: Array) -> None:
    """Overwrite the table with A⁻¹ · table. In this `order`, A is a lower triangle."""
    for i in order:
        own = table[i]
        for j in range(members.shape[1] - 1):
            weight, other = weights[i, j], table[members[i, j]]
            for c in range(own.size):
                own[c] -= weight * other[c]


@Compiled
def solve_transposed(order: Array, members: Array, weights: Array, table: Array) -> None:
    """Overwrite the table with A⁻ᵀ · table."""
    for step in range(order.size - 1, -1, -1):
        i = order[step]
        for c in range(table.shape[1]):
            own = table[i, c]
            for j in range(members.shape[1] - 1):
                table[members[i, j], c] -= weights[i, j] * own
