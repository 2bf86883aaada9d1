"""Tests the edges of an analytic band against draws."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

from pmgp.posterior.access import MixtureComponents
from pmgp.posterior.arviz import array_stats
from pmgp.posterior.predict import mixture

Array = np.ndarray

# ArviZ splits each chain, and needs this many draws in it.
_LEAST_DRAWS = 4


class Edge(NamedTuple):
    """One edge at some points."""

    analytic: Array
    sampled: Array
    mcse: Array  # of their difference
    z: Array  # the difference in standard errors, positive if the sampled edge is higher
    ess: Array  # of the sampled quantile
    effective: Array  # the independent draws that would have the error of both sides together


def r_hat(draws: Array) -> Array:
    """Return R-hat for draws over (chain, draw, point). One chain is compared with itself."""
    if len(draws) == 1:
        half = draws.shape[1] // 2
        draws = draws[0, : 2 * half].reshape(2, half, draws.shape[2])
    if draws.shape[1] < _LEAST_DRAWS:
        return np.full(draws.shape[2], np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        return array_stats().rhat(draws, chain_axis=0, draw_axis=1)


def _mixture_error(edge: Array, parts: MixtureComponents, chains: int) -> tuple[Array, Array]:
    """Return the Monte Carlo error of the mixture's mass below its edge, and of the edge."""
    count = len(parts.means)
    if count == 1:
        return np.zeros_like(edge), np.zeros_like(edge)
    masses = mixture.component_cdfs(edge, *parts)
    if count // chains < _LEAST_DRAWS:
        error = masses.std(axis=0, ddof=1) / np.sqrt(count)
    else:
        by_chain = masses.reshape(chains, -1, len(edge))
        error = array_stats().mcse(by_chain, chain_axis=0, draw_axis=1, method="mean")
    law = stats.norm if np.isinf(parts.df).all() else stats.t(parts.df)
    with np.errstate(all="ignore"):
        density = np.nan_to_num(law.pdf((edge - parts.means) / parts.scales) / parts.scales)
        return error, np.where(error > 0, error / density.mean(axis=0), 0.0)


def _cautious_ess(ess: Array, count: int, tail: float) -> Array:
    """Lower a tail's ESS by about its own standard error, since a high one raises false alarms.

    The autocorrelation is learnt from only `ess * tail` separate visits to the tail.
    """
    ess = np.minimum(ess, count)
    return ess / (1 + (1 - ess / count) / np.sqrt(ess * tail))


def compare_edge(p: float, draws: Array, parts: MixtureComponents, chains: int) -> Edge:
    """Compare the `p` quantiles of the draws and of the mixture, which has `chains` chains.

    The test counts the draws below the analytic edge. That share has a known variance, whereas a
    quantile's estimated error is so noisy that its ratio has heavy tails. `z` is the signed root
    of the binomial deviance, at the effective number of draws.
    """
    analytic, sampled = mixture.quantile(p, *parts), np.quantile(draws, p, axis=(0, 1))
    if draws.shape[1] < _LEAST_DRAWS:
        return Edge(analytic, sampled, *np.full((4, len(sampled)), np.nan))
    mass_error, edge_error = _mixture_error(analytic, parts, chains)
    options = {"chain_axis": 0, "draw_axis": 1, "method": "quantile", "prob": p}
    with np.errstate(divide="ignore", invalid="ignore"):
        ess, mcse = array_stats().ess(draws, **options), array_stats().mcse(draws, **options)
    cautious = _cautious_ess(ess, draws[..., 0].size, min(p, 1 - p))
    effective = 1 / (1 / cautious + mass_error**2 / (p * (1 - p)))
    share = np.mean(draws <= analytic, axis=(0, 1))
    deviance = 2 * effective * (special.kl_div(share, p) + special.kl_div(1 - share, 1 - p))
    z = np.sign(p - share) * np.sqrt(np.maximum(deviance, 0))
    return Edge(analytic, sampled, np.hypot(mcse, edge_error), z, ess, effective)


def neighbour_correlations(draws: Array, edge: Array, order: Array) -> Array:
    """Return the correlation of being below `edge`, between each point in `order` and the next."""
    found = []
    for first, second in pairwise(draws[..., point] <= edge[point] for point in order):
        a, b = first.mean(), second.mean()
        spread = np.sqrt(a * (1 - a) * b * (1 - b))
        found.append((np.mean(first & second) - a * b) / spread if spread else 0.0)
    return np.clip(found, 0, 1)


def threshold(correlations: Array, level: float) -> float:
    """Return the |z| that either edge passes anywhere with probability at most `level`.

    This is the bound of Hunter and Worsley: along a chain of points, each one adds only the
    chance that it passes and its neighbour does not, which is 2 T(z, √((1 − ρ)/(1 + ρ))) for
    Owen's T. Repeated points add nothing, and independent ones give Bonferroni's bound.
    """
    slopes = np.sqrt((1 - correlations) / (1 + correlations))

    def excess(z: float) -> float:
        return 4 * special.ndtr(-z) + 4 * special.owens_t(z, slopes).sum() - level

    return optimize.brentq(excess, 0, 40)
