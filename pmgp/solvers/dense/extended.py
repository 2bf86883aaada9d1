"""The dense solver in double-double arithmetic, for noise so small that doubles lose it in K.

Only what meets the kernel needs 32 digits: the factor, the gradient in K and the covariances with
new points. Rounding the finished factor moves f by just 1e-16 of its sd, so LAPACK does the rest.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pmgp.algebra.points import Gradient
from pmgp.jit import extended_algebra
from pmgp.jit.arrays import as_doubles
from pmgp.jit.extended import ExtendedArray, as_extended
from pmgp.solvers.dense.solver import Dense
from pmgp.solvers.seam import EXTENDED_LOSS, PIVOT_FLOOR, Score

Array = np.ndarray


class ExtendedDense(Dense):
    def _matrices(self, buffer: Array) -> Iterator[Array]:
        for offset, size in zip(self.blocks.offsets, self.blocks.sizes, strict=True):
            yield buffer[offset : offset + size * size].reshape(size, size)

    def _factor(self, buffer: Array, variances: Array) -> Array | None:
        self._extended = buffer
        if not all(map(extended_algebra.cholesky, self._matrices(buffer))):
            return None
        # With no noise at all, the last digits of y would set the slope between close inputs.
        floor = 1 / EXTENDED_LOSS if self.noise.min() > 0 else PIVOT_FLOOR
        pivots = as_doubles(buffer[self.blocks.diagonal]) ** 2
        return as_doubles(buffer).copy() if np.all(pivots > floor * as_doubles(variances)) else None

    def _twice_the_adjoint(self, white: Array, solved: Array, replicates: float) -> ExtendedArray:
        twice = as_extended(np.zeros(self.blocks.length))
        blocks = self._matrices(self._extended), self._matrices(twice), self.blocks.starts
        for U, out, start in zip(*blocks, strict=True):
            inverse = as_extended(np.eye(len(U)))
            extended_algebra.solve_rows(U, inverse)
            extended_algebra.add_gram(as_doubles(inverse).T, -replicates, out)
            extended_algebra.add_gram(
                as_doubles(inverse @ white[start : start + len(U)]).T, 1.0, out
            )
        return twice

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        with gradient.in_precision_of(self.points) as own:
            return super().score(R, replicates, own)

    def _whiten_rows(self, vectors: Array, counts: Array) -> None:
        _, start = self.factors, 0
        for U, count in zip(self._matrices(self._extended), counts, strict=True):
            stop = start + count * len(U)
            extended_algebra.solve_rows(U, vectors[start:stop].reshape(count, len(U)))
            start = stop
