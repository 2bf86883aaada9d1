"""Mixtures of normal or Student-t distributions. The first axis runs over the parts."""

from __future__ import annotations

import numpy as np
from scipy import special, stats
from scipy.optimize import elementwise

Array = np.ndarray

_ENTRIES_AT_ONCE = 2**19
_STEP = 0.125


def standard_cdf(z: Array, df: Array) -> Array:
    return special.ndtr(z) if np.isinf(df).all() else special.stdtr(df, z)


def standard_variance(df: Array) -> Array:
    """Return a part's variance over its squared scale."""
    with np.errstate(divide="ignore"):
        return np.where(df <= 2, np.inf, 1 / (1 - 2 / df))


def part_cdfs(at: Array, means: Array, scales: Array, df: Array) -> Array:
    """Return each part's distribution function. A part with no spread is a step."""
    with np.errstate(divide="ignore", invalid="ignore"):
        z = (at - means) / scales
    return standard_cdf(np.nan_to_num(z, copy=False, nan=np.inf, posinf=np.inf, neginf=-np.inf), df)


def quantile(
    p: float, means: Array, scales: Array, df: Array, weights: Array | None = None
) -> Array:
    """Return the mixture's `p` quantile for each column. `df` is infinite for normal parts.

    The parts count equally unless they have `weights`.
    """
    if p > 0.5:
        # The lower tail keeps its relative precision.
        return -quantile(1 - p, -means, scales, df, weights)
    step = max(_ENTRIES_AT_ONCE // len(means), 1)
    blocks = (slice(start, start + step) for start in range(0, means.shape[1], step))
    return np.concatenate(
        [_solve(p, means[:, b], scales[:, b], np.reshape(df, (-1, 1)), weights) for b in blocks]
    )


def _solve(p: float, means: Array, scales: Array, df: Array, weights: Array | None) -> Array:
    own = means + scales * (special.ndtri(p) if np.isinf(df).all() else special.stdtrit(df, p))
    low, span = own.min(axis=0), np.ptp(own, axis=0)
    columns = np.flatnonzero(span > 0)
    if not len(columns):
        return low
    centred = means - low

    def excess(share: Array, column: Array) -> Array:
        cdfs = part_cdfs(share * span[column], centred[:, column], scales[:, column], df)
        mass = cdfs.mean(axis=0) if weights is None else weights @ cdfs
        # On the probit scale the function is nearly straight, so the search is short.
        return special.ndtri(np.clip(mass, 1e-300, 1 - 1e-16)) - special.ndtri(p)

    tolerances = {"xatol": 1e-13, "fatol": 1e-13}
    found = elementwise.find_root(excess, (0.0, 1.0), args=(columns,), tolerances=tolerances)
    # Where rounding hides the change of sign, the root is at the end that is nearer to zero.
    at_end = np.abs(found.f_bracket[1]) < np.abs(found.f_bracket[0])
    at_end &= found.f_bracket[0] < 0
    low[columns] += span[columns] * np.where(found.success, found.x, at_end)
    return low


def crps(y: Array, means: Array, scales: Array, df: Array, weights: Array) -> Array:
    """Return the continuous ranked probability score of each column: E|X − y| − E|X − X′|/2."""
    df, z = np.reshape(df, (-1, 1)), (y - means) / scales
    if np.isinf(df).all():
        tails = stats.norm.pdf(z)
    else:
        tails = stats.t.pdf(z, df) * (df + z**2) / (df - 1)
    distance = weights @ (scales * (z * (2 * standard_cdf(z, df) - 1) + 2 * tails))
    # The second term is ∫F(1 − F), which is smooth: the trapezoid rule in asinh(x) converges fast.
    middle = weights @ means
    width = np.sqrt(weights @ (scales**2 + (means - middle) ** 2))
    reach = 3.5 if np.isinf(df).all() else 12.0
    for u in np.arange(-reach, reach + _STEP / 2, _STEP):
        below = weights @ standard_cdf((middle + width * np.sinh(u) - means) / scales, df)
        distance -= below * (1 - below) * width * np.cosh(u) * _STEP
    return distance


class RunningMoments:
    """The mean and the variance or covariance of a mixture, one part at a time (Welford)."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = self.total = np.zeros(())

    def add(self, mean: Array, spread: Array) -> None:
        self.count += 1
        step = mean - self.mean
        self.mean = self.mean + step / self.count
        if self.count > 1:
            between = step**2 if spread.ndim == mean.ndim else step[..., None] * step[..., None, :]
            spread = spread + between * (1 - 1 / self.count)
        self.total = self.total + spread

    @property
    def spread(self) -> Array:
        return self.total / self.count
