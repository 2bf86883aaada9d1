"""Mixtures of normal or Student-t distributions, with the components along the first axis."""

from __future__ import annotations

import numpy as np
from scipy import special, stats
from scipy.optimize import elementwise

Array = np.ndarray

_ENTRIES_AT_ONCE, _HALLEY_STEPS = 2**16, 5
_STEP = 0.125


def standard_cdf(z: Array, df: Array) -> Array:
    return special.ndtr(z) if np.isinf(df).all() else special.stdtr(df, z)


def standard_variance(df: Array) -> Array:
    """Return a component's variance over its squared scale."""
    with np.errstate(divide="ignore"):
        return np.where(df <= 2, np.inf, 1 / (1 - 2 / df))


def component_cdfs(at: Array, means: Array, scales: Array, df: Array) -> Array:
    """Return each component's distribution function, which is a step if its scale is 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        z = (at - means) / scales
    return standard_cdf(np.nan_to_num(z, copy=False, nan=np.inf, posinf=np.inf, neginf=-np.inf), df)


def quantile(
    p: float, means: Array, scales: Array, df: Array, weights: Array | None = None
) -> Array:
    """Return the mixture's `p` quantile for each column.

    `means` and `scales` are (components, columns), and `df` is infinite for normals. The components
    count equally unless they have `weights`.
    """
    if p > 0.5:
        # The lower tail keeps its relative precision.
        return -quantile(1 - p, -means, scales, df, weights)
    step = max(_ENTRIES_AT_ONCE // len(means), 16)
    blocks = (slice(start, start + step) for start in range(0, means.shape[1], step))
    return np.concatenate(
        [_solve(p, means[:, b], scales[:, b], np.reshape(df, (-1, 1)), weights) for b in blocks]
    )


def interval(
    prob: float, means: Array, scales: Array, df: Array, weights: Array | None = None
) -> tuple[Array, Array]:
    """Return the ends of the mixture's central interval."""
    lower, upper = (quantile((1 + side * prob) / 2, means, scales, df, weights) for side in (-1, 1))
    return lower, upper


def summary(prob: float, means: Array, scales: Array, df: Array) -> Array:
    """Return the mean, sd, lower and upper (4, k, m), given (count, k, m) and df (count, k)."""
    ends = [interval(prob, means[:, r], scales[:, r], df[:, r]) for r in range(means.shape[1])]
    mean, variance = moments(means, scales**2 * standard_variance(df)[..., None])
    return np.array([mean, np.sqrt(variance), *np.swapaxes(ends, 0, 1)])


def moments(means: Array, variances: Array) -> tuple[Array, Array]:
    """Return the mean and the variance of an equal mixture, given those of its components."""
    return means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0)


def _solve(p: float, means: Array, scales: Array, df: Array, weights: Array | None) -> Array:
    found = np.full(means.shape[1], np.nan)
    if len(means) > 1 and np.isinf(df).all():
        with np.errstate(all="ignore"):
            found = _by_halley(
                p,
                means,
                scales,
                np.full(len(means), 1 / len(means)) if weights is None else weights,
            )
    if (left := np.isnan(found)).any():
        found[left] = _by_bracketing(p, means[:, left], scales[:, left], df, weights)
    return found


def _by_halley(p: float, means: Array, scales: Array, weights: Array) -> Array:
    """Return a normal mixture's quantiles, from that of its moments, or NaN where that fails."""
    centre, found = weights @ means, np.full(means.shape[1], np.nan)
    means, inverse, columns = means - centre, 1 / scales, np.arange(means.shape[1])
    # The method is of third order, so a step this small leaves only rounding.
    small = 5e-5 * scales.min(axis=0)
    x = special.ndtri(p) * np.sqrt(weights @ (scales**2 + means**2))
    for _ in range(_HALLEY_STEPS):
        z = (x - means) * inverse
        densities = np.exp(-0.5 * z * z) * inverse
        probit, slope = special.ndtri(weights @ special.ndtr(z)), weights @ densities
        # On the probit scale the distribution function is nearly straight.
        rise = slope * np.exp(probit**2 / 2)
        bend = probit * rise - weights @ (densities * z * inverse) / slope
        step = (special.ndtri(p) - probit) / rise
        x = x + (step := step / (1 + step * bend / 2))
        done = abs(step) < small[columns]
        found[columns[done]] = x[done]
        if not (left := ~done & np.isfinite(x)).all():
            columns, x, means, inverse = columns[left], x[left], means[:, left], inverse[:, left]
    return centre + found


def _by_bracketing(
    p: float, means: Array, scales: Array, df: Array, weights: Array | None
) -> Array:
    own = means + scales * (special.ndtri(p) if np.isinf(df).all() else special.stdtrit(df, p))
    low, span = own.min(axis=0), np.ptp(own, axis=0)
    columns = np.flatnonzero(span > 0)
    if not len(columns):
        return low
    centred = means - low

    def excess(share: Array, column: Array) -> Array:
        cdfs = component_cdfs(share * span[column], centred[:, column], scales[:, column], df)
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
    """A mixture's mean and its variance or covariance, one component at a time (Welford)."""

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
