"""Predictions at new points that are whole steps apart, in O(n log n) for all of them.

Their covariances with the data are windows on one table, so the means are a convolution. With P the
inverse, cᵀPc changes from one window to the next by (a · w)² − (b · w)², where w spans both windows
and a and b are the vectors of the Gohberg–Semencul formula.
"""

from __future__ import annotations

import numpy as np
from scipy import fft

from pmgp.algebra.covariance import matrix
from pmgp.algebra.form import KernelTerm
from pmgp.algebra.points import Points
from pmgp.solvers.seam import BLOCK_ENTRIES
from pmgp.solvers.toeplitz.inverse import ToeplitzInverse
from pmgp.solvers.toeplitz.lattice import Lattice

Array = np.ndarray

_FEWEST_POINTS = 32
# The running sum is checked by solving at this many points, to this share of the least variance.
_CHECKS, _AGREEMENT = 9, 3e-8


class Shifts:
    """New point p is `places[p]` steps past the earliest."""

    def __init__(self, table: Array, places: Array, n: int) -> None:
        self.table, self.places, self.n = table, places, n
        self.length = fft.next_fast_len(len(table), real=True)
        self.spectrum = fft.rfft(table, self.length)

    @classmethod
    def of(
        cls, terms: tuple[KernelTerm, ...], new: Points, lattice: Lattice, allowed: float
    ) -> Shifts | None:
        """Return the new points as whole steps from one of them, or None if they are not.

        `new` is measured from the lattice's origin. Each may be moved by `allowed`.
        """
        x, n = new.values[0][:, lattice.column], lattice.size
        if len(x) < _FEWEST_POINTS or (new.orders is not None and np.ptp(new.orders)):
            return None
        earliest = np.argmin(x, keepdims=True)
        places = np.rint((x - x[earliest]) / lattice.step)
        moved = np.abs(x - x[earliest] - places * lattice.step).max()
        if not (moved <= allowed and places.max() < _FEWEST_POINTS * max(n, len(x))):
            return None
        cells = lattice.at(new, np.arange(n, -places.max() - 1, -1) * lattice.step)
        return cls(matrix(terms, new.take(earliest), cells)[0], places.astype(np.intp), n)

    def _sums(self, rows: Array) -> Array:
        """Return each row's product with the covariances of each step from the earliest point."""
        product = fft.rfft(rows, self.length) * self.spectrum
        return fft.irfft(product, self.length)[:, self.n : len(self.table)]

    def means(self, solved: Array) -> Array:
        """Return (m, k), given the k rows of (K⁻¹R)ᵀ."""
        step = max(BLOCK_ENTRIES // self.length, 1)
        some = (solved[start : start + step] for start in range(0, len(solved), step))
        return np.vstack([self._sums(rows)[:, self.places] for rows in some]).T

    def explained(self, inverse: ToeplitzInverse, prior: Array) -> Array | None:
        """Return cᵀPc for each point, unless the running sum has lost digits that matter."""
        gained, lost = self._sums(np.stack([np.r_[inverse.a, 0], np.r_[0, inverse.a[::-1]]]))
        running = np.cumsum((gained - lost) * (gained + lost))
        checked = np.sort(self.places)[np.linspace(0, len(prior) - 1, _CHECKS).astype(np.intp)]
        windows = self.table[checked[:, None] + np.arange(self.n, 0, -1)]
        starts = np.einsum("ij,ij->i", windows, inverse.solve(windows)) - running[checked]
        removed = running[self.places] + np.median(starts)
        return removed if np.ptp(starts) <= _AGREEMENT * (prior - removed).min() else None
