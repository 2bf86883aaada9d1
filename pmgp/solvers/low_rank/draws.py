"""Prior draws of a term with few features: Φ w, for standard normal weights w."""

from __future__ import annotations

import numpy as np

from pmgp.algebra.features import Loadings, basis_of, sds_of, width
from pmgp.algebra.form import KernelTerm
from pmgp.errors import Declined
from pmgp.solvers.low_rank.solver import check_series
from pmgp.solvers.method import DrawRequest


def draw(term: KernelTerm, job: DrawRequest) -> np.ndarray:
    check_series((term,), job.request)
    points, n = job.request.points, len(job.request.points)
    # Bumps must reach every point that is drawn, and not just the data.
    axes = (axis for leaf in term.leaves if leaf.has_bumps for axis in leaf.by_axis())
    cuts = {**job.request.harmonics, **{x: x.cut(points) for x in axes if x.width == 1}}
    most = max(n, 100) if term.is_finite else n / 4
    if (
        not all(x.has_features(cuts) for x in term.leaves)
        or width(term.leaves, points, cuts) > most
    ):
        raise Declined("The term has too many features.")
    if term.leaves and all(leaf.is_dot_product for leaf in term.leaves):
        basis, sds = (
            basis_of(term.leaves, points, cuts),
            sds_of(term.leaves, points, cuts).series[0].T,
        )
    else:
        basis, sds = Loadings(term.leaves, points, points, cuts).values, np.ones((1, 1))
    weights = job.rng.standard_normal((basis.shape[1], job.count))
    return basis @ (np.sqrt(points.scale(term)) * sds * weights)
