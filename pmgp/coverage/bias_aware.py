"""Bands that cover every function up to a given norm."""

from __future__ import annotations

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import special
from scipy.optimize import elementwise

from pmgp.coverage._analysis import true_noise
from pmgp.data.aliases import TableLike
from pmgp.data.labels import by_rows
from pmgp.posterior import Posterior, results
from pmgp.posterior.predict.sampling_distribution import SamplingDistribution
from pmgp.theory.arguments import number

Array = np.ndarray


def largest_bias(sampling: SamplingDistribution, posterior_sd: Array, norm_bound: float) -> Array:
    """Return B √(v − σ²‖w‖²): the posterior variance is the worst squared bias plus the noise's."""
    bound = number("norm_bound", norm_bound)
    if not sampling.has_white_noise:
        raise ValueError(
            "norm_bound needs independent noise, but sigma is correlated between rows. Pass an sd "
            "as sigma."
        )
    return bound * np.sqrt(np.maximum(posterior_sd**2 - sampling.variance(sampling.model_noise), 0))


def half_width(bias: Array, sd: Array, prob: float) -> Array:
    """Return the `prob` quantile of |N(bias, sd²)|."""
    ratio = np.minimum(bias / np.where(sd > 0, sd, np.inf), 1e3)
    bracket = special.ndtri(prob) - 1, special.ndtri((1 + prob) / 2) + 1
    beyond = elementwise.find_root(
        lambda d, t: special.ndtr(-d) + special.ndtr(-d - 2 * t) - (1 - prob),
        bracket,
        args=(ratio,),
    )
    return bias + sd * beyond.x


def bias_aware_band(
    post: Posterior,
    Xnew: TableLike,
    norm_bound: float,
    prob: float = 0.95,
    *,
    true_sigma: ArrayLike | None = None,
) -> xr.Dataset:
    """Return a pointwise confidence band that holds for every truth up to a given RKHS norm.

    At each point it covers any such truth in at least `prob` of repeated data sets with normal
    noise, and the worst one in exactly `prob`. The hyperparameters must not depend on y.

    Parameters
    ----------
    post
        A posterior at fixed hyperparameters, or a derivative of one.
    Xnew
        New inputs.
    norm_bound
        A bound on the norm of the truth less the prior mean, in the RKHS of `cov_func` with its
        amplitude. The data cannot confirm it.
    prob
        The confidence level.
    true_sigma
        The sd of the real noise, if it is not the model's: one, or one for each row.

    Returns
    -------
    xarray.Dataset
        `mean`, `lower`, `upper`, `largest_bias` and `sampling_sd`. `pmgp.plot_band` draws it.

    Examples
    --------
    >>> band = pmgp.bias_aware_band(post, [0.5], norm_bound=2.0)
    >>> band["lower"].item() < post.band([0.5])["lower"].item()
    True
    """
    if not isinstance(post, Posterior):
        raise TypeError(f"post is a {type(post).__name__}. Pass gp.condition(X, y, sigma).")
    results.check_prob(prob)
    sampling = SamplingDistribution(post, Xnew)
    fit, (mean, posterior_sd) = sampling.fit, sampling.query.moments()
    true_sigma = by_rows("true_sigma", true_sigma, fit.regression.rows)
    noise = sampling.model_noise if true_sigma is None else true_noise(None, true_sigma, fit.n)
    bias, sd = largest_bias(sampling, posterior_sd, norm_bound), np.sqrt(sampling.variance(noise))
    half = half_width(bias, sd, prob)
    attrs = {"prob": float(prob), "kind": "bias-aware", "norm_bound": float(norm_bound)}
    edges = {"lower": mean - half, "upper": mean + half}
    return results.dataset(
        fit, sampling.coordinates, attrs, mean=mean, **edges, largest_bias=bias, sampling_sd=sd
    )
