"""The inverse of a symmetric Toeplitz matrix T, in O(n) memory. Vectors are rows.

With a the last filter over its error's sd, and b = (0, a[n − 1], …, a[1]), the formula of Gohberg
and Semencul is T⁻¹ = L(a) L(a)ᵀ − L(b) L(b)ᵀ. L(a) is the lower triangular Toeplitz matrix with
first column a, so each product is a convolution.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import fft

from pmgp.errors import NotPositiveDefiniteError
from pmgp.solvers.toeplitz import loops

Array = np.ndarray

# A pass over the square of more rows takes about a second.
_LONG_ROWS = 100_000

# How many times the variance may exceed what the other rows leave of it, for six digits to hold.
_MOST_LOSS = 3e6
# The most that the inverse may be off by, as a share of itself.
_MOST_RESIDUAL = 2e-7
# Work on this many entries at a time stays in the processor's cache.
_CACHED = 2**16
_FILTERS_AT_ONCE = 32


class ToeplitzInverse:
    """Raises `NotPositiveDefiniteError` unless it holds six digits."""

    def __init__(self, column: Array) -> None:
        self.n = n = len(column)
        if not column[0] > 0:
            raise NotPositiveDefiniteError("The covariance has no variance.")
        t = np.append(column / column[0], 0.0)
        t[np.abs(t) < loops.NEGLIGIBLE] = 0.0
        front, back, self.reflections, variances = np.zeros((4, n))
        if not loops.durbin.interruptibly(
            len(t) > _LONG_ROWS, t, t[::-1].copy(), front, back, self.reflections, variances
        ):
            raise NotPositiveDefiniteError("The covariance matrix does not factor.")
        self.variances = variances * column[0]
        self.a = np.concatenate([front[: (n + 1) // 2], back[: n // 2][::-1]])
        self.a /= np.sqrt(self.variances[-1])
        self.b = np.append(0.0, self.a[:0:-1])
        self.length = 2 * fft.next_fast_len(n, real=True)
        self._a, self._b, spectrum = self._spectra(np.stack([self.a, self.b, column]))
        self._t = 2 * spectrum.real - column[0]
        # Far from the ends, this is the precision of a row given the others.
        self.precision = float(self.a @ self.a)
        residual = self._values(self._t * self._a)
        residual[0] -= 1 / self.a[0]
        error = np.sqrt(residual @ residual * self.precision)
        if not (column[0] * self.precision < _MOST_LOSS and error < _MOST_RESIDUAL):
            raise NotPositiveDefiniteError("Durbin's recursion has lost too many digits.")
        # Diagonal j of T⁻¹ adds up to Σ (n − j − 2i) a[i] a[i + j].
        tilted = self._spectra((n - 2.0 * np.arange(n)) * self.a)
        self._sums = (self._a.conj() * tilted).real
        # The recursion factors a matrix near T. To first order, the trace of its inverse times T,
        # less n, is what its log determinant lacks.
        sums = self._values(self._sums)
        lacking = 2 * np.sum(sums * column) - sums[0] * column[0] - n
        self.log_determinant = float(np.log(self.variances).sum() + lacking)

    def _spectra(self, rows: Array) -> Array:
        return fft.rfft(rows, self.length)

    def _values(self, spectra: Array) -> Array:
        return fft.irfft(spectra, self.length)[..., : self.n]

    def _batches(self, rows: Array) -> Iterator[slice]:
        step = max(_CACHED // self.length, 4)
        return (slice(start, start + step) for start in range(0, len(rows), step))

    def _roughly(self, rows: Array) -> Array:
        spectra = self._spectra(rows)
        first, second = (
            each * self._spectra(self._values(each.conj() * spectra)) for each in (self._a, self._b)
        )
        return self._values(first - second)

    def solve(self, rows: Array) -> Array:
        """Return rows T⁻¹. The formula cancels, so its residual is solved for again."""
        out = np.empty(rows.shape)
        for some in self._batches(rows):
            rough = self._roughly(rows[some])
            residual = rows[some] - self._values(self._t * self._spectra(rough))
            out[some] = rough + self._roughly(residual)
        return out

    def errors(self, R: Array) -> Array:
        """Return the error in predicting each row of R, which is n × k, from those above it."""
        n, out = self.n, np.empty(R.shape)
        front, back = np.zeros((2, n))
        front[0] = back[-1] = 1.0
        room = np.empty(_FILTERS_AT_ONCE * n)
        for start in range(0, n, _FILTERS_AT_ONCE):
            stop = min(start + _FILTERS_AT_ONCE, n)
            filters = room[: (stop - start) * stop].reshape(-1, stop)
            loops.mirrored_filters(self.reflections, start, front, back, filters)
            out[start:stop] = filters @ R[:stop]
        return out

    def diagonal(self) -> Array:
        half = np.cumsum(self.a**2 - self.b**2)[: (self.n + 1) // 2]
        return np.concatenate([half, half[: self.n // 2][::-1]])

    def columns(self, places: Array) -> Iterator[tuple[int, Array]]:
        """Yield i with column `places[i]` of T⁻¹, in any order. Each overwrites the last."""
        n, diagonals, done = self.n, np.zeros(2 * self.n), 0
        # The second half mirrors the first, where the sums cancel less.
        nearer = np.minimum(places, n - 1 - places)
        for i in np.argsort(nearer).tolist():
            stop, is_long = int(nearer[i]) + 1, len(self.a) > _LONG_ROWS
            loops.advance.interruptibly(is_long, self.a, self.b, done, stop, diagonals)
            column, done = diagonals[n - stop : 2 * n - stop], stop
            yield i, column if nearer[i] == places[i] else column[::-1]

    def lag_sums(self, rows: Array, share: float) -> Array:
        """Return the sum along each upper diagonal of rowsᵀ rows − share · T⁻¹."""
        power = -share * self._sums
        for some in self._batches(rows):
            parts = self._spectra(rows[some]).view(float)
            power += np.einsum("ij,ij->j", parts, parts).reshape(-1, 2).sum(axis=1)
        return self._values(power)
