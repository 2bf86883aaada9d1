"""Prior draws of a term that is approximated."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from pmgp.algebra.form import Terms
from pmgp.errors import InvalidKernelError, NotPositiveDefiniteError
from pmgp.solvers.method import DrawRequest
from pmgp.solvers.vecchia.field import Field
from pmgp.solvers.vecchia.metric import LagKernel, embedding_of
from pmgp.solvers.vecchia.option import Layout
from pmgp.solvers.vecchia.root import FieldRoot

# A draw has no noise to help it factor. The first of these adds a millionth of its sd.
_JITTERS = 1e-12, 1e-10, 1e-8


def draw(terms: Terms, layout: Layout, job: DrawRequest) -> np.ndarray:
    """Return draws (n, count). `job.kept` holds the latest field, which may still fit."""
    points = job.request.points
    values = [points.values[s].tobytes() for s in sorted(LagKernel(terms, points).parameters)]
    field, latest, found = job.kept.get(terms, (None, None, None))
    fits = field is not None and field.fits(points)
    for jitter in () if fits and values == latest else _JITTERS:
        if not (fits and field.jitter == jitter):
            field = Field(terms, points, layout.count, jitter, embedding_of(terms, layout, points))
        with suppress(NotPositiveDefiniteError):
            job.kept[terms] = field, values, (found := field.sweep(points).regressions())
            break
        found = None
    if found is None:
        raise InvalidKernelError(
            "cov_func cannot be drawn from, as it is not positive semi-definite or has no "
            "variance. pmgp.cov.check(cov_func, X) shows where it fails."
        )
    return FieldRoot(field).coloured(found, job.rng.standard_normal((field.size, job.count)))
