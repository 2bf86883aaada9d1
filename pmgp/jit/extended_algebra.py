"""Factorisations in double-double arithmetic, which LAPACK does not have.

Each runs as many short compiled calls, so that Ctrl-C can interrupt it.
"""

from __future__ import annotations

import math

import numpy as np

from pmgp.jit.compiled import Compiled
from pmgp.jit.extended import as_extended, rounded
from pmgp.jit.extended_type import double_double

Array = np.ndarray

# One compiled call makes about this many multiplications.
_STEP_WORK = 2**25
_MOST_SWEEPS = 40


def _steps(count: int, work_each: int) -> list[tuple[int, int]]:
    size = max(_STEP_WORK // max(work_each, 1), 1)
    return [(start, min(start + size, count)) for start in range(0, count, size)]


@Compiled
def _cholesky_rows(U: Array, start: int, stop: int) -> bool:
    for i in range(start, stop):
        row = U[i, i:]
        for k in range(i):
            weight, earlier = U[k, i], U[k, i:]
            for j in range(row.size):
                row[j] -= weight * earlier[j]
        if not row[0].hi > 0.0:
            return False
        rough = double_double(math.sqrt(row[0].hi), 0.0)
        inverse = 2.0 / (rough + row[0] / rough)
        for j in range(row.size):
            row[j] = row[j] * inverse
    return True


def cholesky(K: Array) -> bool:
    """Overwrite the upper triangle with U, where K = UᵀU, and say whether that exists."""
    return all(_cholesky_rows(K, *step) for step in _steps(len(K), K.size // 4))


@Compiled
def _solve_rows(U: Array, vectors: Array) -> None:
    for vector in vectors:
        for i in range(vector.size):
            if vector[i].hi == 0.0:
                continue
            vector[i] = vector[i] / U[i, i]
            known, row, rest = vector[i], U[i, i + 1 :], vector[i + 1 :]
            for j in range(rest.size):
                rest[j] -= known * row[j]


def solve_rows(U: Array, vectors: Array) -> None:
    """Overwrite each row v with v U⁻¹."""
    for start, stop in _steps(len(vectors), U.size // 2):
        _solve_rows(U, vectors[start:stop])


@Compiled
def _add_gram_rows(rows: Array, weight: float, out: Array, start: int, stop: int) -> None:
    for i in range(start, stop):
        total = out[i, i:]
        for row in rows:
            if row[i] != 0.0:
                factor, others = double_double(row[i], 0.0) * weight, row[i:]
                for j in range(total.size):
                    total[j] += factor * others[j]


def add_gram(rows: Array, weight: float, out: Array) -> None:
    """Add weight · rowsᵀ rows to the upper triangle, with no rounding of the products."""
    rows = np.ascontiguousarray(rows)
    for step in _steps(len(out), rows.size // 2):
        _add_gram_rows(rows, float(weight), out, *step)


@Compiled
def _rotate_rows(A: Array, V: Array, negligible: float, start: int, stop: int) -> int:
    """Zero these rows' entries of A by Jacobi's rotations. Return how many it took."""
    count, n = 0, A.shape[0]
    for p in range(start, stop):
        for q in range(p + 1, n):
            size = math.sqrt(abs(A[p, p].hi * A[q, q].hi))
            if abs(A[p, q].hi) <= max(1e-24 * size, negligible):
                continue
            # Any angle keeps the eigenvalues, so doubles can choose it. Only c² + s² must be 1.
            theta = (A[q, q] - A[p, p]).hi / (2.0 * A[p, q].hi)
            tangent = math.copysign(1.0, theta) / (abs(theta) + math.hypot(theta, 1.0))
            half = double_double(tangent / (1.0 + math.hypot(tangent, 1.0)), 0.0)
            c, s = (1.0 - half * half) / (1.0 + half * half), 2.0 * half / (1.0 + half * half)
            for M in (A, V):
                first, second = M[p], M[q]
                for j in range(n):
                    first[j], second[j] = c * first[j] - s * second[j], s * first[j] + c * second[j]
            for j in (p, q):
                A[j, p], A[j, q] = c * A[j, p] - s * A[j, q], s * A[j, p] + c * A[j, q]
            for j in range(n):
                A[j, p], A[j, q] = A[p, j], A[q, j]
            count += 1
    return count


def eigh(K: Array) -> tuple[Array, Array]:
    """Return the eigenvalues of a symmetric matrix, and its eigenvectors as columns."""
    A, V, n = as_extended(np.array(K, order="C")), as_extended(np.eye(len(K))), len(K)
    negligible = 1e-31 * float(np.abs(rounded(K)).max())
    for _ in range(_MOST_SWEEPS):
        if not sum(_rotate_rows(A, V, negligible, *step) for step in _steps(n, 8 * n * n)):
            break
    return A[np.arange(n), np.arange(n)], V.T
