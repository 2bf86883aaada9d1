"""Prior draws of a stationary term on and around a lattice, by circulant embedding.

Past the longest lag in use the kernel is tapered to zero and made periodic, so that it is a cosine
series. If no coefficient is negative, waves with those variances are an exact draw. A kernel that
decays too slowly for that has, if it is smooth, a pivoted Cholesky factor of low rank.
"""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np
from scipy import fft, special

from pmgp.algebra.covariance import diagonal, matrix
from pmgp.algebra.form import KernelTerm, Terms
from pmgp.algebra.points import Points
from pmgp.errors import Declined
from pmgp.solvers.method import DrawRequest
from pmgp.solvers.seam import BLOCK_ENTRIES
from pmgp.solvers.toeplitz.lattice import OFF_LATTICE, Lattice, stationary_column

Array = np.ndarray

# On fewer rows a dense factor is as quick.
_FEWEST_ROWS = 256
_MOST_COLUMNS, _MOST_WAVES = 1024, 2**22
# Points that need a lattice of more than this many cells each are taken as scattered.
_CELLS_A_ROW = 16


def draw(term: KernelTerm, job: DrawRequest) -> Array:
    points, data, count, rng = job.request.points, job.data_rows, job.count, job.rng
    column = stationary_column((term,))
    if len(points) < _FEWEST_ROWS:
        raise Declined("There are too few rows.")
    circle = _CirculantEmbedding.of((term,), points, column, data)
    if circle and circle.embed(paddings=(2, 4)):
        return circle.draw(count, rng)
    if (factor := _low_rank_factor((term,), points)) is not None:
        return factor.T @ rng.standard_normal((len(factor), count))
    if circle and circle.embed(paddings=(16, 64)):
        return circle.draw(count, rng)
    raise Declined("No circulant embedding is exact.")


def _negligible(points: Points) -> float:
    """Return the share of the variance that a dense factor would also take for rounding."""
    return len(points) * float(np.finfo(float).eps)


def _low_rank_factor(terms: Terms, points: Points) -> Array | None:
    """Return the rows of a pivoted Cholesky factor, if few of them leave only rounding error."""
    variances = np.maximum(diagonal(terms, points), 1e-300)
    left, factor = variances.copy(), np.empty((min(len(points) // 5, _MOST_COLUMNS), len(points)))
    for rank in range(len(factor)):
        pivot = np.argmax(left / variances, keepdims=True)
        if left[pivot] <= _negligible(points) * variances[pivot]:
            return factor[:rank]
        row = matrix(terms, points.take(pivot), points)[0] - factor[:rank, pivot[0]] @ factor[:rank]
        factor[rank] = row / np.sqrt(left[pivot])
        left -= factor[rank] ** 2
    return None


def _waves(amplitudes: Array) -> Array:
    """Return Σ Re(amplitudes[k] e^(iπkj/h)) for j up to h, where the last k is h."""
    half = amplitudes.shape[-1] - 1
    scale = np.r_[2.0, np.ones(half - 1), 2.0] * half
    return fft.irfft(amplitudes * scale)[..., : half + 1]


class _CirculantEmbedding:
    """The lattice's own rows come first in `points`. Any others may lie between its cells."""

    def __init__(self, terms: Terms, points: Points, lattice: Lattice) -> None:
        self.terms, self.points, self.lattice = terms, points, lattice
        others = points.values[0][len(lattice.cell) :, lattice.column]
        self.others = (others - lattice.origin) / lattice.step
        self.parts = 1  # that each step is cut into
        self.span = math.ceil(np.ptp(np.r_[0, lattice.size - 1, self.others]))

    @classmethod
    def of(cls, terms: Terms, points: Points, column: int, data: int) -> _CirculantEmbedding | None:
        if points.order or not np.isfinite(points.values[0][:, column]).all():
            return None
        for rows in filter(None, dict.fromkeys([len(points), data])):
            with suppress(Declined):
                some = points.take(np.arange(rows))
                return cls(terms, points, Lattice.of(some, column, _CELLS_A_ROW * rows))
        return None

    def embed(self, paddings: tuple[int, ...]) -> bool:
        """Find the waves' weights, on half a circle this many times the span, if any are exact."""
        # Between cells the waves hold only if the kernel has none faster than the lattice shows.
        for parts in (1, 4, 16) if len(self.others) else (1,):
            self.parts = parts
            for padding in paddings:
                if padding * self.parts * self.span > min(_MOST_WAVES, len(self.points) ** 2 / 16):
                    break
                if self._weigh(padding):
                    if not len(self.others) or self._holds(OFF_LATTICE):
                        return True
                    break
        return False

    def _kernel(self, lags: Array) -> Array:
        return self.lattice.kernel(self.terms, self.points, lags / self.parts).values()

    def _weigh(self, padding: int) -> bool:
        used = self.parts * self.span + 1
        half = fft.next_fast_len(padding * used, real=True)
        lags = np.arange(half + 1)
        taper = special.erfc(12 * (lags - used) / (half - used) - 6) / 2
        weights = fft.dct(self._kernel(lags) * taper, type=1) / half
        weights[[0, -1]] /= 2
        self.allowed = 4 * _negligible(self.points) * weights.sum()
        self.weights = np.where(weights > self.allowed / (2 * half), weights, 0.0)
        self.speeds = lags * (np.pi / half)
        return bool(np.abs(self.weights - weights).sum() <= self.allowed)

    def _holds(self, shift: float) -> bool:
        """Whether the waves also give the kernel at lags that are this much past whole ones."""
        lags = np.arange(self.parts * self.span)
        found = _waves(self.weights * np.exp(1j * shift * self.speeds))[: len(lags)]
        missed = found - self._kernel(np.r_[0, lags + shift])[1:]
        return bool(np.abs(missed).max() <= 2 * self.allowed)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        live, n = np.flatnonzero(self.weights), len(self.lattice.cell)
        draws, sd = np.empty((len(self.points), count)), np.sqrt(self.weights[live])
        step = max(BLOCK_ENTRIES // (2 * len(self.weights)), 1)
        rows = max(BLOCK_ENTRIES // (2 * len(live) + 1), 1)
        for start in range(0, count, step):
            out = draws[:, start : start + step]
            own = rng.standard_normal((out.shape[1], 2 * len(live))).view(complex) * sd
            amplitudes = np.zeros((len(own), len(self.weights)), complex)
            amplitudes[:, live] = own
            out[:n] = _waves(amplitudes)[:, self.parts * self.lattice.cell].T
            for first in range(0, len(self.others), rows):
                angles = np.outer(self.parts * self.others[first : first + rows], self.speeds[live])
                out[n + first :][:rows] = np.exp(-1j * angles).view(float) @ own.view(float).T
        return draws
