"""Simultaneous bands at fixed hyperparameters, and their coverage, by simulation."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from pmgp.posterior import results
from pmgp.posterior.predict import simultaneous_band
from pmgp.posterior.predict.sampling_distribution import SamplingDistribution

Array = np.ndarray

# Up to this many points, drawing from their covariance beats passing each draw through the data.
MOST_FOR_MATRIX = 1000
_DRAWS_AT_ONCE = 1000
# A point this much narrower than the widest is known to rounding.
_PINNED = 1e-6


def check_band(prob: float, simultaneous: bool, shape: str, draws: Any) -> None:
    results.check_prob(prob)
    simultaneous_band.check_shape(shape, simultaneous)
    results.check_count("draws", draws)
    if simultaneous:
        simultaneous_band.check_draws(draws, prob)


def _normals(covariance: Array, count: int, rng: np.random.Generator) -> Iterator[Array]:
    # Factoring the correlations keeps narrow points as accurate as wide ones.
    sd = np.sqrt(np.maximum(np.diag(covariance), 0.0))
    unit = np.where(sd > _PINNED * sd.max(), sd, np.inf)
    values, vectors = np.linalg.eigh(covariance / unit / unit[:, None])
    root = (vectors * np.sqrt(np.maximum(values, 0.0))) @ vectors.T * sd
    for start in range(0, count, _DRAWS_AT_ONCE):
        yield rng.standard_normal((min(_DRAWS_AT_ONCE, count - start), len(root))) @ root


def half_widths(
    sampling: SamplingDistribution, prob: float, shape: str, draws: int, rng: np.random.Generator
) -> Array:
    """Return the band's half-widths (3, m): one Monte Carlo error less, as found, and one more."""
    query = sampling.query
    (mean,), (sd,) = query.moments()
    if len(sd) <= MOST_FOR_MATRIX:
        curves = _normals(query.covariance()[1][0], draws, rng)
    else:
        curves = (some[0][:, 0] - mean for some in query.draws(draws, rng))
    unit = np.ones_like(sd) if shape == "constant" else sd
    divisor = np.where(unit > _PINNED * unit.max(), unit, np.inf)
    reach = np.concatenate([np.abs(some / divisor).max(axis=1) for some in curves])
    levels = prob + np.sqrt(prob * (1 - prob) / draws) * np.array([-1, 0, 1])
    return np.quantile(reach, levels)[:, None] * unit


def coverage(
    sampling: SamplingDistribution,
    halves: Array,
    bias: Array,
    noise: Array,
    draws: int,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Return the chance of covering every point, and its error, which counts the band's own."""
    if len(bias) <= MOST_FOR_MATRIX:
        errors = _normals(sampling.covariance(noise), draws, rng)
    else:
        errors = sampling.errors(noise, draws, rng)
    hits = [(np.abs(bias + some) <= halves[:, None]).all(axis=2).sum(axis=1) for some in errors]
    low, share, high = np.sum(hits, axis=0) / draws
    variance = max(share * (1 - share), 1 / draws) / draws + ((high - low) / 2) ** 2
    return float(share), float(np.sqrt(variance))
