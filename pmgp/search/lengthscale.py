"""A prior for a lengthscale, from the inputs alone."""

from __future__ import annotations

import numpy as np
from scipy import optimize, spatial, special

from pmgp.data.aliases import Duration, TableLike
from pmgp.posterior.results import check_prob
from pmgp.search.series import read_inputs, spacing

_MOST_QUERIES = 2000


def lengthscale_prior(
    X: TableLike, prob: float = 0.98, *, time_unit: Duration | None = None
) -> dict[str, float]:
    """Return `alpha` and `beta` of an inverse-gamma prior between the inputs' spacing and range.

    The data cannot tell apart lengthscales below the spacing, which all look like noise, or those
    above the range, which all look like a line.

    Parameters
    ----------
    X
        The inputs. With several columns, `alpha` and `beta` have one value for each.
    prob
        The prior probability between the two limits. The rest is split evenly.
    time_unit
        The model's unit for dates and durations in `X`.

    Notes
    -----
    The spacing is the median gap between a column's distinct values. With several columns it is at
    least the median distance to the nearest other point, with each column scaled by its range, and
    at most half the range.

    Examples
    --------
    >>> prior = pmgp.lengthscale_prior(np.linspace(0, 10, 101))
    >>> {name: round(value, 3) for name, value in prior.items()}
    {'alpha': 1.494, 'beta': 0.566}
    >>> with pm.Model():
    ...     ell = pm.InverseGamma("ell", **prior)
    """
    check_prob(prob)
    values, columns = read_inputs(X, time_unit)
    for column, each in zip(columns, values.T, strict=True):
        if (count := len(np.unique(each))) < 3:
            raise ValueError(
                f"Column {column.name!r} of X has {count} distinct value(s), so nothing lies "
                "between its spacing and its range. Pass only columns with 3 or more."
            )
    ranges = np.ptp(values, axis=0)
    lower = np.array([spacing(each) for each in values.T])
    if len(columns) > 1:
        nearest = _nearest_distance((values - values.min(axis=0)) / ranges)
        lower = np.maximum(lower, min(nearest, 0.5) * ranges)
    tail = (1 - prob) / 2
    alpha = np.array([_shape(ratio, tail) for ratio in ranges / lower])
    prior = {"alpha": alpha, "beta": lower * special.gammainccinv(alpha, tail)}
    return prior if len(columns) > 1 else {name: each.item() for name, each in prior.items()}


def _nearest_distance(points: np.ndarray) -> float:
    points = np.unique(points, axis=0)
    some = points[:: len(points) // _MOST_QUERIES + 1]
    return float(np.median(spatial.KDTree(points).query(some, k=[2], p=np.inf)[0]))


def _shape(ratio: float, tail: float) -> float:
    """Return the shape whose two tail quantiles stand in this ratio."""

    def excess(log_shape: float) -> float:
        shape = np.exp(log_shape)
        low = special.gammaincinv(shape, tail)
        return (ratio * low - special.gammainccinv(shape, tail)) / (ratio * low + 1e-300 + shape)

    # The ratio of the quantiles falls as the shape grows, so halve until it is too large.
    log_shape = np.log(1e4)
    while excess(log_shape) > 0:
        log_shape -= 0.5
    return float(np.exp(optimize.brentq(excess, log_shape, log_shape + 0.5, xtol=1e-13)))
