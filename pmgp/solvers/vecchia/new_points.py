"""What both forms of the approximation do with new points that are regressed on old ones."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from pmgp.algebra.covariance import matrix
from pmgp.algebra.form import Terms
from pmgp.algebra.points import Points, Target
from pmgp.solvers.seam import BLOCK_ENTRIES
from pmgp.solvers.vecchia.sweep import Regressions

Array = np.ndarray

# The weights of the new points that are predicted at once have at most this many entries.
_HELD_WEIGHTS = 2**23


def block_size(neighbors: int) -> int:
    return max(_HELD_WEIGHTS // neighbors, 1)


def refuse_derivatives(target: Target) -> None:
    if target.points.orders is not None:
        raise ValueError(
            "solver=pmgp.Vecchia gives no derivatives: its mean jumps where the nearest "
            "neighbors change. Use an exact solver on a patch of the data."
        )


def on_rows(members: Array, weights: Array, rows: Array, n: int) -> sparse.csr_array:
    """Return weights on the blocks' first members as a matrix. Point i is row `rows[i]` of n."""
    count, size = weights.shape
    # The padding has a weight of zero, so it may stand for any row.
    columns = np.r_[rows, 0][members[:count, :size]].ravel()
    return sparse.csr_array((weights.ravel(), columns, np.arange(count + 1) * size), (count, n))


def error_covariance(
    own: Terms,
    terms: Terms,
    points: Points,
    noise: Array,
    rows: Array,
    new: Points,
    found: Regressions,
) -> Array:
    """Return the covariance (m, m), under the exact kernel, of the regressions' errors.

    They predict the `own` terms at the new points, from all the `terms` and the noise at the rows.
    """
    weights = on_rows(found.members, found.weights[:, :-1], rows, len(points))
    rows = np.unique(weights.indices)
    weights, used = weights[:, rows].tocsc(), points.in_doubles().take(rows)
    noise = np.broadcast_to(noise, len(points))[rows]
    total = matrix(own, new, new) + (weights * noise @ weights.T).toarray()
    step = max(BLOCK_ENTRIES // (len(rows) + len(new)), 1)
    for start in range(0, len(rows), step):
        some = np.arange(start, min(start + step, len(rows)))
        here = used.take(some)
        with_errors = 2 * matrix(own, new, here) + weights @ matrix(terms, used, here)
        total += weights[:, some] @ with_errors.T
    total = (total + total.T) / 2
    np.fill_diagonal(total, found.variances[:, 0])
    return total
