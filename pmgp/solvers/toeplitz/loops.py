"""The quadratic loops of a symmetric Toeplitz matrix T with first column t.

The filter of order k is a, with a[0] = 1, such that Σ a[i] y[k − i] is the error in predicting y[k]
from all before it. Each order adds to a its own mirror image, times a reflection coefficient.
"""

from __future__ import annotations

import numpy as np

from pmgp.jit.compiled import Compiled, compiled_sums

Array = np.ndarray

# Far below rounding, and its products stay clear of the subnormal numbers that processors crawl on.
NEGLIGIBLE = 1e-60


@compiled_sums
def durbin(
    t: Array, reverse: Array, front: Array, back: Array, reflections: Array, variances: Array
) -> bool:
    """Find each order's reflection and error variance, and say whether all those are positive.

    `t` ends with a spare entry, and `reverse` is it backwards. `front` gets the first half of the
    last filter and `back` the first half of its mirror image, so that every loop runs forwards.
    Both start as zeros.
    """
    n = variances.size
    front[0], back[n - 1], variances[0] = 1.0, 1.0, t[0]
    missed = t[1]
    for k in range(1, n):
        reflection, half = -missed / variances[k - 1], k // 2 + 1
        if abs(reflection) < NEGLIGIBLE:
            reflection = 0.0
        if not abs(reflection) < 1.0:
            return False
        reflections[k] = reflection
        variances[k] = variances[k - 1] - variances[k - 1] * reflection * reflection
        a, b = front[:half], back[n - 1 - k : n - 1 - k + half]
        far, near = reverse[n - 1 - k : n - 1 - k + half], t[1 : half + 1]
        # At an even order the halves share their last entry.
        if k % 2 == 0:
            a[half - 1] = b[half - 1]
        missed = 0.0
        for i in range(half):
            first, second = a[i] + reflection * b[i], b[i] + reflection * a[i]
            a[i], b[i] = first, second
            missed += first * far[i] + second * near[i]
        if k % 2 == 0:
            missed -= a[half - 1] * near[half - 1]
    return True


@Compiled
def mirrored_filters(reflections: Array, start: int, front: Array, back: Array, out: Array) -> None:
    """Write the mirror images of the filters from order `start` on, as the rows of `out`.

    `front` and `back` hold the whole of the filter before, and of its mirror image.
    """
    n = reflections.size
    for row in range(out.shape[0]):
        k = start + row
        a, b, own, reflection = front[: k + 1], back[n - 1 - k :], out[row], reflections[k]
        for i in range(k + 1):
            a[i], b[i] = a[i] + reflection * b[i], b[i] + reflection * a[i]
            own[i] = b[i]
        for i in range(k + 1, own.size):
            own[i] = 0.0


@Compiled
def advance(a: Array, b: Array, start: int, stop: int, diagonals: Array) -> None:
    """Move along the diagonals of T⁻¹, by T⁻¹[i, j] = T⁻¹[i − 1, j − 1] + a[i] a[j] − b[i] b[j].

    `diagonals` holds column `start` − 1 in its n entries from n − `start`, and ends with column
    `stop` − 1 in those from n − `stop`. Entries before a column are zeros.
    """
    n = a.size
    for j in range(start, stop):
        column, first, second = diagonals[n - 1 - j : 2 * n - 1 - j], a[j], b[j]
        for i in range(n):
            column[i] += a[i] * first - b[i] * second
