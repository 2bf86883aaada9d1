"""Prior draws of the terms that are approximated."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np

from pmgp.algebra.form import Term
from pmgp.algebra.points import Points
from pmgp.errors import InvalidKernelError, NotPositiveDefiniteError
from pmgp.solvers.vecchia.metric import LagKernel, axes_of
from pmgp.solvers.vecchia.nested import approximated
from pmgp.solvers.vecchia.option import Vecchia
from pmgp.solvers.vecchia.root import VecchiaRoot
from pmgp.solvers.vecchia.sweep import Regressions

Array = np.ndarray
type Terms = tuple[Term, ...]

# A draw has no noise to help it factor. The first of these adds a millionth of its sd.
_JITTERS = 1e-12, 1e-10, 1e-8


class NearestDraws:
    """For any of a kernel's `terms`. `kept` holds the latest root, and its regressions."""

    def __init__(self, terms: Terms, option: Vecchia, kept: dict[Hashable, Any]) -> None:
        self.terms, self.option, self._kept = approximated(terms), option, kept

    def _root(self, terms: Terms, points: Points, jitter: float) -> VecchiaRoot:
        # A part of the kernel, such as correlated noise, may read fewer columns.
        scales, axes = self.option.scales, axes_of(self.terms)
        own = scales and tuple(scales[axes.index(axis)] for axis in axes_of(terms))
        return VecchiaRoot(terms, points, self.option.neighbors, jitter, own)

    def _factored(self, terms: Terms, points: Points) -> tuple[VecchiaRoot, Regressions]:
        values = [points.values[s].tobytes() for s in sorted(LagKernel(terms, points).parameters)]
        root, latest, found = self._kept.get(terms, (None, None, None))
        fits = root is not None and root.fits(points)
        if fits and values == latest:
            return root, found
        for jitter in _JITTERS:
            root = root if fits and root.jitter == jitter else self._root(terms, points, jitter)
            with suppress(NotPositiveDefiniteError):
                self._kept[terms] = root, values, (found := root.regressions(points))
                return root, found
        raise InvalidKernelError(
            "cov_func cannot be drawn from, as it is not positive semi-definite or has no "
            "variance. pmgp.cov.check(cov_func, X) shows where it fails."
        )

    def draw(self, terms: Terms, points: Points, count: int, rng: np.random.Generator) -> Array:
        """Return draws as columns."""
        root, found = self._factored(terms, points)
        return root.colour(points, rng.standard_normal((root.size, count)), found)
