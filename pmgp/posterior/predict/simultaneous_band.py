"""Widens a pointwise band until it holds whole curves."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import stats

from pmgp.data.aliases import Seed
from pmgp.posterior.arviz import array_stats
from pmgp.posterior.predict.summaries import Query

Array = np.ndarray

_SHAPES = ("pointwise", "constant")
# A point this much narrower than the widest may be known exactly, with draws that are rounding.
_NARROW = 1e-4
_PILOT_DRAWS = 1000


class Widened(NamedTuple):
    lower: Array  # (k, m)
    upper: Array
    critical: Array  # (k,) the factor on the pointwise half-widths, or the constant half-width
    error: Array  # (k,) its Monte Carlo standard error


def check_shape(shape: str, simultaneous: bool) -> None:
    if shape not in _SHAPES[: None if simultaneous else 1]:
        raise ValueError(
            f'shape is {shape!r}. Pass "pointwise", or "constant" with simultaneous=True.'
        )


def check_draws(draws: int, prob: float) -> None:
    if draws < (least := int(np.ceil(10 / min(prob, 1 - prob)))):
        raise ValueError(f"draws={draws} is too few for a {prob} quantile. Pass at least {least}.")


def _uncertain(query: Query, lower: Array, upper: Array, prob: float, seed: Seed) -> Array:
    """Return where f has posterior variance. Elsewhere the standardised draws are only rounding."""
    widths = upper - lower
    narrow = widths <= _NARROW * widths.max(axis=-1, keepdims=True)
    if not np.any(narrow & (widths > 0)):
        return widths > 0
    # Narrow points are real if their draws fall inside the pointwise band as often as they should.
    chains = len(query.fit.draws.chains)
    per_chain = -(-_PILOT_DRAWS // chains)
    inside = sum(
        np.sum((lower < some[0]) & (some[0] < upper), axis=0)
        for some in query.draws(per_chain, seed)
    )
    return ~narrow | (inside > stats.binom.ppf(1e-5, chains * per_chain, prob))


def widen(
    query: Query, band: tuple[Array, Array, Array], prob: float, shape: str, draws: int, seed: Seed
) -> Widened:
    """Scale the band's half-widths by the least factor that holds `prob` of the joint draws."""
    check_draws(draws, prob)
    mean, lower, upper = band
    # A very skewed mixture can have its mean outside a narrow band.
    centre = np.where((lower < mean) & (mean < upper), mean, (lower + upper) / 2)
    below, above = centre - lower, upper - centre
    if shape == "constant":
        centre, free = mean, np.ones(mean.shape, dtype=bool)
        below = above = np.ones_like(mean)
    else:
        free = _uncertain(query, lower, upper, prob, seed) & (below > 0) & (above > 0)
    down, up = (np.divide(1, half, out=np.zeros_like(half), where=free) for half in (below, above))
    chains, length = len(query.fit.draws.chains), len(query.fit.draws.draws)
    # A whole number of curves for each hyperparameter draw gives them all the same weight.
    per_chain = length * -(-draws // (chains * length))
    reach = [
        np.maximum((some[0] - centre) * up, (centre - some[0]) * down).max(axis=-1)
        for some in query.draws(per_chain, seed)
    ]
    by_chain = np.concatenate(reach).T.reshape(len(mean), chains, per_chain)
    critical = np.quantile(by_chain, prob, axis=(1, 2), method="inverted_cdf")
    error = array_stats().mcse(by_chain, chain_axis=1, draw_axis=2, method="quantile", prob=prob)
    if shape == "pointwise":
        # Holding every point takes at least what holding one does.
        critical = np.maximum(critical, 1.0)
    factor = critical[:, None]
    return Widened(centre - factor * below, centre + factor * above, critical, np.atleast_1d(error))
