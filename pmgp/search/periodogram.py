"""The frequencies at which to start a periodic kernel."""

from __future__ import annotations

import numpy as np
import scipy
from scipy import fft, ndimage

from pmgp.search.factors import FEWEST_CYCLES
from pmgp.search.series import Series

# Grid cells in the shortest period, and frequencies between one whole cycle and the next.
_CELLS, _OVERSAMPLING = 8, 8
# A wide median is steady, and a narrow one follows the steep rise at the lowest frequencies.
_BACKGROUND_CYCLES = 60, 12


def peaks(series: Series, values: np.ndarray) -> list[float]:
    """Return the periodogram's peaks, in cycles over the range, the most prominent first.

    Uneven inputs are moved to a fine grid, so that one FFT does the work. A peak is measured
    against the median around it, as a trend would otherwise put them all at low frequencies.
    """
    cells = fft.next_fast_len(int(_CELLS * series.most_cycles), real=True)
    grid = np.bincount(np.rint((series.x - series.x[0]) * cells).astype(int), values)
    count = int(_OVERSAMPLING * series.most_cycles) + 1
    power = np.abs(fft.rfft(grid, _OVERSAMPLING * cells)[:count]) ** 2
    windows = (min(_OVERSAMPLING * width, count - 1) for width in _BACKGROUND_CYCLES)
    medians = [ndimage.median_filter(power, window, mode="mirror") for window in windows]
    height = power / (np.max(medians, axis=0) + 1e-300)
    height[: int(_OVERSAMPLING * FEWEST_CYCLES) - 1] = 0
    # The largest side lobes of a peak lie within two cycles of it.
    # SciPy loads this module on first use, which keeps it out of `import pmgp`.
    found = scipy.signal.find_peaks(np.r_[height, 0], distance=2 * _OVERSAMPLING)[0]
    cycles = found[np.argsort(-height[found], kind="stable")] / _OVERSAMPLING
    return np.maximum(cycles, FEWEST_CYCLES).tolist() or [FEWEST_CYCLES]
