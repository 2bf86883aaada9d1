"""LAPACK over the blocks of a block-diagonal matrix.

The blocks lie end to end in a flat buffer, and each keeps its upper triangle in C order, which
LAPACK reads as a lower one. A full matrix is a single block.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property, lru_cache, wraps
from typing import Any

import numpy as np

from pmgp.jit import small_blocks
from pmgp.jit.arrays import DOUBLE, contiguous
from pmgp.jit.compiled import Compiled
from pmgp.jit.fortran import INFO, LapackCalls

Array = np.ndarray

# OpenBLAS inverts a triangle of a few hundred rows at half the speed of its matrix products.
_LARGEST_TRIANGLE = 32
_KEPT_CALLS = 32


def _kept(lay_out: Callable[..., LapackCalls]) -> Callable[..., LapackCalls]:
    """Cache a method's `LapackCalls`: for small blocks, making them costs more than the calls."""

    @wraps(lay_out)
    def method(self: Blocks, *options: Hashable) -> LapackCalls:
        key = lay_out.__name__, options
        if (calls := self._calls.get(key)) is None:
            calls = lay_out(self, *options)
            if len(self._calls) < _KEPT_CALLS:
                self._calls[key] = calls
        return calls

    return method


class Blocks:
    """The layout of a block-diagonal matrix, and the routines that work on it.

    A block may stand for several equal ones, `copies` in all. The rows of a right-hand side then
    run through the copies of its first row, then those of its second, and so on.
    """

    def __init__(self, sizes: Array, copies: Array | int = 1) -> None:
        self.sizes = np.asarray(sizes, dtype=np.int64)
        self.copies = np.broadcast_to(copies, len(sizes))
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.offsets = np.cumsum(self.sizes**2) - self.sizes**2
        self.length = int(self.sizes @ self.sizes)
        self.block_of = np.repeat(np.arange(len(sizes)), self.sizes)
        within = np.arange(len(self.block_of)) - self.starts[self.block_of]
        self.diagonal = self.offsets[self.block_of] + within * (self.sizes[self.block_of] + 1)
        self.ends = (self.starts + self.sizes)[self.block_of]
        self.largest = self.sizes.max(initial=0)
        self.are_small = self.largest <= small_blocks.MOST_INVERTED
        self._calls: dict[Hashable, LapackCalls] = {}

    def _matrix(self, array: int) -> tuple[Any, Array]:
        return (array, self.offsets), self.sizes

    def _columns(self, k: int) -> tuple[Any, Array]:
        """Return the places and strides of k right-hand sides, in the second array."""
        width = self.copies * k
        return (1, np.cumsum(self.sizes * width) - self.sizes * width), width

    @_kept
    def _in_place(self, name: str) -> LapackCalls:
        return LapackCalls(name, "L", self.sizes, *self._matrix(0), INFO)

    def factor(self, buffer: Array) -> bool:
        """Overwrite each block with its Cholesky factor L, and say whether all exist."""
        if self.largest <= small_blocks.MOST_FACTORED:
            return bool(small_blocks.factor(self.sizes, buffer.reshape(-1)))
        return self._in_place("dpotrf")(buffer)

    @cached_property
    def _inversion(self) -> list[LapackCalls]:
        """Halve triangles until they are small. Corner C of [[A, 0], [C, B]] becomes −B⁻¹ C A⁻¹."""
        parts, cuts, small = np.array([self.offsets, self.sizes, self.sizes]), [], []
        while parts.size:
            large = parts[2] > _LARGEST_TRIANGLE
            small.append(parts[:, ~large])
            A, stride, size = parts[:, large]
            first = (size + 8) // 16 * 8
            B, second = A + first * (stride + 1), size - first
            cuts.append([A, B, A + first, stride, first, second])
            parts = np.hstack([[A, stride, first], [B, stride, second]])
        A, B, C, stride, first, second = np.hstack(cuts)
        divide = LapackCalls("dtrsm", *"RLNN", second, first, -1.0, (0, A), stride, (0, C), stride)
        A, B, C, stride, first, second = np.hstack(cuts)[:, ::-1]
        multiply = LapackCalls("dtrmm", *"LLNN", second, first, 1.0, (0, B), stride, (0, C), stride)
        A, stride, size = np.hstack(small)
        every = [divide, LapackCalls("dtrtri", *"LN", size, (0, A), stride, INFO), multiply]
        return [calls for calls in every if len(calls.places)]

    def invert(self, factors: Array) -> None:
        """Overwrite each factor with the inverse of its matrix."""
        if self.are_small:
            small_blocks.invert(self.sizes, factors)
            return
        for calls in (*self._inversion, self._in_place("dlauum")):
            calls(factors)

    @_kept
    def _triangular(self, name: str, transposed: bool, k: int) -> LapackCalls:
        columns, width = self._columns(k)
        if name == "dtrsm" and np.all(width == 1):
            flip = "T" if transposed else "N"
            return LapackCalls("dtrsv", "L", flip, "N", self.sizes, *self._matrix(0), columns, 1)
        shape = "N" if transposed else "T", "N", width, self.sizes
        return LapackCalls(name, "R", "L", *shape, 1.0, *self._matrix(0), columns, width)

    def _apply(self, name: str, factors: Array, R: Array, transposed: bool = False) -> Array:
        out = DOUBLE.copy(R)
        if out.size:
            self._triangular(name, transposed, R.shape[1])(factors, out)
        return out

    def solve(self, factors: Array, R: Array, transposed: bool = False) -> Array:
        """Return L⁻¹R, or L⁻ᵀR."""
        return self._apply("dtrsm", factors, R, transposed)

    def multiply(self, factors: Array, R: Array, transposed: bool = False) -> Array:
        """Return L R, or LᵀR."""
        return self._apply("dtrmm", factors, R, transposed)

    @_kept
    def _symmetric_product(self, k: int) -> LapackCalls:
        (_, places), width = self._columns(k)
        if np.all(width == 1):
            return LapackCalls(
                "dsymv", "L", self.sizes, 1.0, *self._matrix(0), (1, places), 1, 0.0, (2, places), 1
            )
        sides = (1, places), width, 0.0, (2, places), width
        return LapackCalls("dsymm", *"RL", width, self.sizes, 1.0, *self._matrix(0), *sides)

    def multiply_symmetric(self, buffer: Array, R: Array) -> Array:
        out = DOUBLE.empty(R.shape)
        if out.size:
            self._symmetric_product(R.shape[1])(buffer, contiguous(R), out)
        return out

    def solve_ragged(self, factors: Array, vectors: Array, counts: Array) -> None:
        """Overwrite each v with L⁻¹v. `vectors` holds `counts` of them for each block in turn."""
        lengths = counts * self.sizes
        columns = (1, np.cumsum(lengths) - lengths), self.sizes
        calls = LapackCalls("dtrsm", *"LLNN", self.sizes, counts, 1.0, *self._matrix(0), *columns)
        calls(factors, vectors)

    @_kept
    def _one_side(self, side: str, flip: str) -> LapackCalls:
        shape = "N", self.sizes, self.sizes
        return LapackCalls(
            "dtrsm", side, "L", flip, *shape, 1.0, *self._matrix(0), *self._matrix(1)
        )

    def solve_both_sides(self, factors: Array, buffer: Array) -> None:
        """Overwrite each block M, which has both triangles, with L⁻ᵀ M L⁻¹."""
        self._one_side("L", "T")(factors, buffer)
        self._one_side("R", "N")(factors, buffer)

    @_kept
    def _outer(self, keep: float, k: int) -> LapackCalls:
        rows, width = self._columns(k)
        return LapackCalls(
            "dsyrk", *"LT", self.sizes, width, 1.0, rows, width, keep, *self._matrix(0)
        )

    def add_outer(self, buffer: Array, keep: float, A: Array) -> None:
        """Overwrite each block M with keep · M + A Aᵀ, summed over its copies."""
        self._outer(float(keep), A.shape[1])(buffer, contiguous(A))

    @_kept
    def _symmetric(self, side: str) -> LapackCalls:
        shape, (first, second, out) = (self.sizes,) * 2, map(self._matrix, range(3))
        if self.are_small:
            pair = (*first, *second) if side == "L" else (*second, *first)
            return LapackCalls("dgemm", *"NN", *shape, self.sizes, 1.0, *pair, 0.0, *out)
        return LapackCalls("dsymm", side, "L", *shape, 1.0, *first, *second, 0.0, *out)

    def sandwich(self, outer: Array, inner: Array) -> None:
        """Overwrite each M of `inner`, which has both triangles, with Z M Z. Z is from `invert`."""
        half = DOUBLE.empty(self.length)
        self._symmetric("L")(outer, inner, half)
        self._symmetric("R")(outer, half, inner)

    def draw(self, buffer: Array, normals: Array) -> Array:
        """Return draws whose covariance is the matrix, which may be singular and is overwritten.

        A pivoted Cholesky factor stops where what is left is rounding error.
        """
        n, each = len(self.block_of), np.arange(len(self.sizes))
        pivots, ranks, draws = DOUBLE.empty(n), DOUBLE.empty(len(each)), DOUBLE.copy(normals)
        results = (1, self.starts), (2, each), -1.0, (3, 2 * self.starts), INFO
        calls = LapackCalls("dpstrf", "L", self.sizes, *self._matrix(0), *results)
        calls(buffer, pivots, ranks, DOUBLE.empty(2 * n))
        _clear_past_rank(self.starts, self.sizes, ranks, draws)
        _unpivot(self.starts[self.block_of], pivots, self.multiply(buffer, draws), draws)
        return draws


# LAPACK has written 32-bit integers into the doubles `ranks` and `pivots`.


@Compiled
def _clear_past_rank(starts: Array, sizes: Array, ranks: Array, rows: Array) -> None:
    for block in range(sizes.size):
        rows[starts[block] + ranks.view(np.int32)[block] : starts[block] + sizes[block]] = 0.0


@Compiled
def _unpivot(firsts: Array, pivots: Array, rows: Array, out: Array) -> None:
    places = pivots.view(np.int32)
    for i in range(firsts.size):
        for j in range(rows.shape[1]):
            out[firsts[i] + places[i] - 1, j] = rows[i, j]


@lru_cache(maxsize=64)
def one_block(size: int) -> Blocks:
    return Blocks(np.array([size]))


def upper_triangle(matrix: Array) -> Array:
    """Return a copy with zeros below the diagonal, whatever was there."""
    out, upper = DOUBLE.zeros(matrix.shape), np.triu_indices(len(matrix))
    out[upper] = matrix[upper]
    return out


def times_triangle(rows: Array, start: int, upper: Array, transposed: bool = False) -> None:
    """Overwrite the columns of `rows` from `start` on, C, with C U, or with C Uᵀ."""
    sizes, stride = (len(upper), len(rows)), rows.shape[1]
    operands = 1.0, (0, 0), len(upper), (1, start), stride
    LapackCalls("dtrmm", "L", "L", "NT"[transposed], "N", *sizes, *operands)(
        contiguous(upper), rows
    )


def qr(matrix: Array) -> tuple[Array, Array]:
    """Return Q, with the shape of this tall matrix, and the square upper triangle."""
    (n, m), columns = matrix.shape, DOUBLE.copy(matrix.T)
    scales, work = DOUBLE.empty(m), DOUBLE.empty(64 * m)
    rest = (0, 0), n, (1, 0), (2, 0), len(work), INFO
    LapackCalls("dgeqrf", n, m, *rest)(columns, scales, work)
    triangle = upper_triangle(columns[:, :m].T)
    LapackCalls("dorgqr", n, m, m, *rest)(columns, scales, work)
    return columns.T, triangle


@lru_cache(maxsize=64)
def _eigen_calls(n: int) -> tuple[LapackCalls, int, int]:
    reals, wholes = 1 + 6 * n + 2 * n * n, 3 + 5 * n
    work = (2, 0), reals, (3, 0), wholes
    return (
        LapackCalls("dsyevd", "V", "L", np.array([n]), (0, 0), n, (1, 0), *work, INFO),
        reals,
        wholes,
    )


def eigh(matrix: Array) -> tuple[Array, Array] | None:
    """Return the eigenvalues and eigenvectors from the upper triangle, if they converge."""
    (calls, *room), values = _eigen_calls(len(matrix)), DOUBLE.empty(len(matrix))
    rows = DOUBLE.copy(matrix)
    return (values, rows.T) if calls(rows, values, *map(DOUBLE.empty, room)) else None
