"""Pareto-smoothed weights, which put data into the hyperparameter draws or take them out."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from pmgp.binding.source import Draws
from pmgp.posterior.arviz import array_stats

Array = np.ndarray

# Weights are too few below this effective count, or below half the draws if that is less.
_FEWEST_DRAWS = 100
# With an effective sample size of this share, weights are too even for Pareto's k to matter.
_EVEN = 0.9


def relative_efficiency(draws: Draws) -> float:
    """Return the hyperparameters' mean effective sample size for each draw, as ArviZ's loo does."""
    (chains, length), values = (
        draws.shape,
        [v for k, v in draws.drawn.items() if k.name and not np.isnan(v[0]).any()],
    )
    if chains == 1 or length < 4 or not values:
        return 1.0
    by_chain = (each.reshape(chains, length, *each.shape[1:]) for each in values)
    sizes = [array_stats().ess(each, chain_axis=0, draw_axis=1, method="mean") for each in by_chain]
    return float(np.concatenate([np.ravel(each) for each in sizes]).mean() / (chains * length))


def largest_good_k(count: int) -> float:
    return float(min(1 - 1 / np.log10(count), 0.7))


def smoothed(removed: Array, r_eff: float) -> tuple[Array, float]:
    """Return the log weights that remove data of this log likelihood, and their Pareto k."""
    if np.ptp(removed) <= 1e-10 * (1 + np.abs(removed).max()):
        # The hyperparameters do not touch this term, so equal weights are exact.
        return special.log_softmax(-removed), -np.inf
    try:
        with np.errstate(all="ignore"):
            logs, k = array_stats().psislw(removed, r_eff=r_eff)
    except (ValueError, IndexError):
        # The tail is too short or too tied to fit: keep the raw weights, with k = ∞.
        return special.log_softmax(-removed), np.inf
    return logs, np.inf if np.isnan(k) else k


class Reweighted(NamedTuple):
    weights: Array  # they add up to 1
    pareto_k: float
    effective: float  # the number of equal weights that they are worth
    reliable: bool


def reweighted(log_ratios: Array, r_eff: float) -> Reweighted:
    """Return the weights for draws whose density has changed by these log ratios."""
    count = len(log_ratios)
    logs, k = smoothed(log_ratios.max() - log_ratios, r_eff)
    weights = special.softmax(logs)
    # Smoothing trims the largest weights, so the raw ones count too.
    effective = min(1 / np.sum(each**2) for each in (weights, special.softmax(log_ratios)))
    tame = effective >= _EVEN * count or k <= largest_good_k(count)
    enough = effective >= min(_FEWEST_DRAWS, count / 2)
    return Reweighted(weights, float(k), float(effective), bool(tame and enough))


def systematic_picks(weights: Array, count: int) -> Array:
    """Return `count` draws' numbers in order, by systematic resampling."""
    places = (np.arange(count) + 0.5) / count
    return np.searchsorted(np.cumsum(weights), places).clip(max=len(weights) - 1)


def select_draws(draws: Draws, picks: Array) -> Draws:
    """Return the draws with these numbers, in the same shape of chains."""
    return replace(
        draws,
        drawn={variable: values[picks] for variable, values in draws.drawn.items()},
        others={name: v if len(v) == 1 else v[picks] for name, v in draws.others.items()},
    )
