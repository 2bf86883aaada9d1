"""A prior for a lengthscale, from the inputs alone."""

from __future__ import annotations

import numpy as np
from scipy import spatial, special

from pmgp.data.aliases import Duration, TableLike
from pmgp.posterior.results import check_prob
from pmgp.search.series import read_inputs, spacing

_MOST_QUERIES = 2000
# With these, a Matérn term spends under 2 degrees of freedom on pure noise.
_SHAPE, _LEAST_BETA = 0.3, 0.02


def lengthscale_prior(
    X: TableLike, prob: float = 0.98, *, time_unit: Duration | None = None
) -> dict[str, float]:
    """Return `alpha` and `beta` of an inverse-gamma prior that prefers a flat curve.

    Lengthscales below the inputs' spacing all look like noise, so they get almost no mass. The
    upper tail is long, so that an input with little effect can have one far beyond its range.

    Parameters
    ----------
    X
        The inputs. With several columns, `alpha` and `beta` have one value for each.
    prob
        At most (1 − prob)/2 of the prior lies below the spacing.
    time_unit
        The model's unit for dates and durations in `X`.

    Notes
    -----
    The spacing is the median gap between a column's distinct values. With several columns it is at
    least the median distance to the nearest other point, with each column scaled by its range, and
    at most half the range. `beta` is at least a fiftieth of the range, or else short lengthscales
    would find curves in noise.

    Examples
    --------
    >>> prior = pmgp.lengthscale_prior(np.linspace(0, 10, 101))
    >>> {name: round(value, 3) for name, value in prior.items()}
    {'alpha': 0.3, 'beta': 0.264}
    >>> with pm.Model():
    ...     ell = pm.InverseGamma("ell", **prior)
    """
    check_prob(prob)
    values, columns = read_inputs(X, time_unit)
    for column, each in zip(columns, values.T, strict=True):
        if (count := len(np.unique(each))) < 3:
            raise ValueError(
                f"Column {column.name!r} of X has {count} distinct value(s), so they say "
                "nothing of a lengthscale. Pass only columns with 3 or more."
            )
    ranges = np.ptp(values, axis=0)
    lower = np.array([spacing(each) for each in values.T])
    if len(columns) > 1:
        nearest = _nearest_distance((values - values.min(axis=0)) / ranges)
        lower = np.maximum(lower, min(nearest, 0.5) * ranges)
    beta = np.maximum(lower * special.gammainccinv(_SHAPE, (1 - prob) / 2), _LEAST_BETA * ranges)
    prior = {"alpha": np.full(len(beta), _SHAPE), "beta": beta}
    return prior if len(columns) > 1 else {name: each.item() for name, each in prior.items()}


def _nearest_distance(points: np.ndarray) -> float:
    points = np.unique(points, axis=0)
    some = points[:: len(points) // _MOST_QUERIES + 1]
    return float(np.median(spatial.KDTree(points).query(some, k=[2], p=np.inf)[0]))
