"""Seconds for a gradient on each solver, on one core of the machine in docs/performance.md.

The choice of solver rests on these constants and on no clock, so that a seed gives the same draws
anywhere. `python -m benchmarks choice` sets them beside measured times. Where there are two
results, the second is what each further column of R adds.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from functools import cache

import numpy as np

from pmgp.algebra.leaf import Leaf
from pmgp.jit.threads import one_blas_thread

type Cost = tuple[float, float]

# A multiplication and an addition in a large matrix product; a pass over one entry of an array.
PRODUCT, PASS = 5.2e-11, 6e-10
# A gradient's fixed share: replayed, and in NumPy.
REPLAYED, IN_NUMPY = 3e-6, 4e-4
# A Matérn kernel and its gradient on one pair. `Leaf.effort` is in this unit.
_PAIR = 4e-9
# What double-double arithmetic multiplies the dense solver's cost by.
EXTENDED = 20
# Structure is worth this much more time: it keeps more digits, and it predicts faster.
PREFERENCE = 1.3
# A sampler calls the log density about this often.
SAMPLER_CALLS = 10_000
# Bumps are tried where the rows outnumber this to the power of the columns.
ROWS_FOR_BUMPS = 60


def on_pairs(leaves: Iterable[Leaf], pairs: float) -> float:
    return pairs * _PAIR * (0.5 + sum(leaf.effort for leaf in leaves))


def dense(sizes: np.ndarray, leaves: Iterable[Leaf]) -> Cost:
    squares, cubes = (float(np.sum(sizes.astype(float) ** power)) for power in (2, 3))
    factoring = PRODUCT * cubes / 2 + 6 * PASS * squares + 1.2e-7 * float(sizes.sum())
    return REPLAYED + factoring + on_pairs(
        leaves, squares / 2
    ), 2 * PRODUCT * squares + 20 * PASS * float(sizes.sum())


def state_space(n: int, size: int, entries: int, unrolled: bool, by_row: bool) -> Cost:
    """Return a Kalman filter's cost. Its transition has `entries` that are not zero."""
    step = size * (size + entries)
    row = 2e-8 + 1.7e-9 * step if unrolled else 2e-7 + 1.5e-9 * step + 2e-8 * entries
    return REPLAYED * (1 + 2 * size * by_row) + n * (
        row + 12 * PASS * size * by_row
    ), n * 3 * PASS * (size + entries)


def diagonal(n: int) -> Cost:
    return REPLAYED + 4 * PASS * n, 4 * PASS * n


def banded(n: int, bumps: int) -> Cost:
    return 2 * REPLAYED + 6e-7 * n + 5e-7 * bumps, 2e-8 * (n + bumps)


def woodbury(n: int, count: int, inner: Cost, eigenvalues: bool) -> Cost:
    """Return the cost of `count` latent values on top of an inner solver."""
    # The inner solver runs forwards three times and backwards once.
    around = 2 * inner[0] + 1.5 * count * inner[1]
    own = n * count * (PRODUCT * count * (0.5 if eigenvalues else 2.5) + 14 * PASS)
    square = PRODUCT * count**3 * (8 if eigenvalues else 1.5) + PASS * count**2 * (
        130 if eigenvalues else 12
    )
    return 2 * REPLAYED + around + own + square, 2 * inner[1] + 5 * PRODUCT * n * count


def woodbury_memory(n: int, count: int) -> float:
    """Return the bytes that `count` latent values add."""
    return 8.0 * count * (7 * n + 6 * count)


def reduced(count: int) -> float:
    return 2 * REPLAYED + PRODUCT * count**3 / 2 + 12 * PASS * count**2


def panel(n: int, count: int, distinct_blocks: np.ndarray, blocks: np.ndarray) -> float:
    sizes = distinct_blocks.astype(float)
    own = float(np.sum(3.5 * PRODUCT * sizes**3 + 11 * PASS * sizes**2 + 5e-7))
    shared = 4.5 * PRODUCT * count**3 + 25 * PASS * count**2
    return 3 * REPLAYED + own + shared + 15 * PASS * n + 4 * PRODUCT * float(blocks @ blocks)


def tied(n: int, seconds: float, column_seconds: float) -> Cost:
    return seconds + REPLAYED + PASS * n, column_seconds + 10 * PASS * n


def kronecker(n: int, shape: tuple[int, ...]) -> Cost:
    axes = sum(3 * PRODUCT * size**3 + 130 * PASS * size**2 + 4 * REPLAYED for size in shape)
    column = n * (2 * PRODUCT * sum(shape) + 15 * PASS)
    return axes + column, column


def kronecker_probes(n: int, shape: tuple[int, ...], holes: int) -> float:
    """Return what holes add to a grid."""
    each = n * (8 * PASS + PRODUCT * (0.75 * sum(shape) + 1.5 * holes)) + 0.5 * PRODUCT * holes**2
    return 2 * IN_NUMPY + 5 * PRODUCT * n * sum(shape) + holes * each


def toeplitz(n: int, leaves: int) -> Cost:
    transform = PASS * n * math.log2(2 * n)
    kernel = leaves * (0.3 * IN_NUMPY + 40 * PASS * n)
    return (
        2 * IN_NUMPY + kernel + 40 * transform + 2 * PRODUCT * n**2,
        20 * transform + PRODUCT * n**2 / 2,
    )


def toeplitz_point(n: int) -> float:
    """Return the time to predict at one point between the steps of a series."""
    return 1.1e-7 * n


def toeplitz_probes(n: int, holes: int) -> float:
    """Return what holes add to a series."""
    transform = PASS * n * math.log2(2 * n)
    own = PRODUCT * (0.3 * n**2 + 0.1 * n * holes**2 + 2 * holes**3)
    return 1.5 * IN_NUMPY + (45 + 5 * holes) * transform + own


def vecchia(n: int, neighbors: int, leaves: Iterable[Leaf]) -> Cost:
    size, leaves = neighbors + 1, list(leaves)
    # A series takes the sine and cosine of every lag here, and elsewhere of every input.
    pair = on_pairs(leaves, 1) / 3 + 6 * _PAIR * sum(leaf.has_series for leaf in leaves)
    row = PRODUCT * size**3 / 6 + pair * size * (size + 1) / 2
    return 4 * REPLAYED + n * row, n * 4 * PASS * size


def areas(nodes: int, entries: int, pairs: int) -> Cost:
    column = PASS * (3 * entries + 60 * nodes)
    return 4 * REPLAYED + 3 * PASS * pairs + 20 * PASS * entries + 4 * column, column


def elimination(nodes: int, listed: float) -> Cost:
    """An incomplete factor whose nodes each list that many others, and conjugate gradients."""
    column = 25 * PASS * nodes * (listed + 10)
    return 5 * IN_NUMPY + 1.5 * PASS * nodes * listed**2 + column, column / 4


def neighbour_search(n: int, neighbors: int) -> float:
    return 1.5e-7 * n * neighbors


@cache
def slowness() -> float:
    """Return this machine's time for a matrix product, over the one that the constants have."""
    matrix, times = np.ones((200, 200)), []
    with one_blas_thread:
        for _ in range(5):
            start = time.perf_counter()
            matrix @ matrix
            times.append(time.perf_counter() - start)
    return min(times) / (PRODUCT * 200**3)
