"""Plain loops for blocks so small that LAPACK's own overhead outweighs its speed."""

from __future__ import annotations

from typing import Any

import numpy as np

from pmgp.jit.addresses import doubles_at, stack_words
from pmgp.jit.compiled import compiled_sums, inlined

Array = np.ndarray

# The sizes up to which these loops beat OpenBLAS.
MOST_FACTORED, MOST_INVERTED = 48, 112


@inlined
def _times_rows(u: Any, length: int, rows: Array, stride: int, count: int, out: Any) -> None:
    """Multiply the starts of some rows by u. Four sums at a time share their loads of it."""
    for j in range(0, count - 3, 4):
        a, b = rows[j * stride :], rows[(j + 1) * stride :]
        c, d = rows[(j + 2) * stride :], rows[(j + 3) * stride :]
        p = q = r = s = 0.0
        for k in range(length):
            p, q, r, s = p + u[k] * a[k], q + u[k] * b[k], r + u[k] * c[k], s + u[k] * d[k]
        out[j], out[j + 1], out[j + 2], out[j + 3] = p, q, r, s
    for j in range(count - count % 4, count):
        a, p = rows[j * stride :], 0.0
        for k in range(length):
            p += u[k] * a[k]
        out[j] = p


@compiled_sums
def factor(sizes: Array, buffer: Array) -> bool:
    """Overwrite each upper triangle with U, where the block is UᵀU. Uᵀ is left below it."""
    sums, at = doubles_at(stack_words(MOST_FACTORED)), 0
    for n in sizes:
        U, at = buffer[at : at + n * n], at + n * n
        for i in range(n):
            _times_rows(U[i * n :], i, U[i * n :], n, n - i, sums)
            row = U[i * (n + 1) :]
            if not row[0] > sums[0]:
                return False
            inverse = 1 / np.sqrt(row[0] - sums[0])
            for j in range(n - i):
                row[j] = row[j * n] = (row[j] - sums[j]) * inverse
    return True


@compiled_sums
def invert(sizes: Array, buffer: Array) -> None:
    """Overwrite each U with both triangles of Z = (UᵀU)⁻¹, from the last row up (Takahashi).

    U Z is lower triangular with the diagonal 1/Uᵢᵢ, which gives each row of Z from those below.
    """
    u, at = doubles_at(stack_words(MOST_INVERTED)), 0
    for n in sizes:
        Z, at = buffer[at : at + n * n], at + n * n
        for m in range(n):
            corner = (n - 1 - m) * (n + 1)
            inverse, row = 1 / Z[corner], Z[corner + 1 :]
            for k in range(m):
                u[k] = -inverse * row[k]
            _times_rows(u, m, Z[corner + 1 + n :], n, m, row)
            total = inverse * inverse
            for k in range(m):
                total, Z[corner + (k + 1) * n] = total + u[k] * row[k], row[k]
            Z[corner] = total
