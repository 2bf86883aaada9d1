"""Prior draws of the terms that are approximated."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np

from pmgp.algebra.form import KernelTerm
from pmgp.algebra.points import Points
from pmgp.errors import InvalidKernelError, NotPositiveDefiniteError
from pmgp.solvers.method import DrawRequest
from pmgp.solvers.vecchia.metric import LagKernel, axes_of
from pmgp.solvers.vecchia.option import Vecchia
from pmgp.solvers.vecchia.root import VecchiaPrior
from pmgp.solvers.vecchia.sweep import Regressions

Array = np.ndarray
type Terms = tuple[KernelTerm, ...]

# A draw has no noise to help it factor. The first of these adds a millionth of its sd.
_JITTERS = 1e-12, 1e-10, 1e-8


def draw(option: Vecchia, every: Terms, terms: Terms, job: DrawRequest) -> Array:
    """Return draws (n, count) of `terms`. The option's scales are for the columns of `every`."""
    points, axes = job.request.points, axes_of(every)
    # A part of the kernel, such as correlated noise, may read fewer columns.
    scales = option.scales and tuple(option.scales[axes.index(axis)] for axis in axes_of(terms))
    root, found = _factored(terms, points, option.neighbors, scales, job.kept)
    return root.colour(points, job.rng.standard_normal((root.size, job.count)), found)


def _factored(
    terms: Terms,
    points: Points,
    neighbors: int,
    scales: tuple[float, ...] | None,
    kept: dict[Hashable, Any],
) -> tuple[VecchiaPrior, Regressions]:
    """Return the root and its regressions. `kept` holds the latest, which may still fit."""
    values = [points.values[s].tobytes() for s in sorted(LagKernel(terms, points).parameters)]
    root, latest, found = kept.get(terms, (None, None, None))
    fits = root is not None and root.fits(points)
    if fits and values == latest:
        return root, found
    for jitter in _JITTERS:
        if not (fits and root.jitter == jitter):
            root = VecchiaPrior(terms, points, neighbors, jitter, scales)
        with suppress(NotPositiveDefiniteError):
            kept[terms] = root, values, (found := root.regressions(points))
            return root, found
    raise InvalidKernelError(
        "cov_func cannot be drawn from, as it is not positive semi-definite or has no variance. "
        "pmgp.cov.check(cov_func, X) shows where it fails."
    )
