"""Prior draws of the terms that are approximated."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from pmgp.algebra.form import Term
from pmgp.algebra.points import Points
from pmgp.errors import InvalidKernelError, NotPositiveDefiniteError
from pmgp.solvers.vecchia.metric import LagKernel, pilot_scales
from pmgp.solvers.vecchia.option import Vecchia
from pmgp.solvers.vecchia.root import VecchiaRoot

Array = np.ndarray

# A draw has no noise to help it factor. The first of these adds a millionth of its sd.
_JITTERS = 1e-12, 1e-10, 1e-8


def draw(
    terms: tuple[Term, ...],
    points: Points,
    option: Vecchia,
    count: int,
    rng: np.random.Generator,
    kept: dict[Hashable, Any],
) -> Array:
    """Return draws as columns. `kept` holds the latest root, and its regressions at the values."""
    kernel = LagKernel(terms, points)
    values = [points.values[slot].tobytes() for slot in sorted(kernel.parameters)]
    root, latest, found = kept.get(terms, (None, None, None))
    if root is None or not root.fits(points):
        root, latest = None, None
    for jitter in _JITTERS if values != latest else ():
        if root is None or root.jitter != jitter:
            scales = option.scales
            # A part of the kernel, such as correlated noise, may read fewer columns.
            if scales is None or len(scales) != len(kernel.axes):
                scales = pilot_scales(terms, points, option.neighbors)
            root = VecchiaRoot(terms, points, option.neighbors, jitter, scales)
        try:
            found = root.regressions(points)
            break
        except NotPositiveDefiniteError:
            if jitter == _JITTERS[-1]:
                raise InvalidKernelError(
                    "cov_func cannot be drawn from, as it is not positive semi-definite or has no "
                    "variance. pmgp.cov.check(cov_func, X) shows where it fails."
                ) from None
    kept[terms] = root, values, found
    return root.colour(points, rng.standard_normal((root.size, count)), found)
