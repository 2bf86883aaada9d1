"""The coverage of a band at fixed hyperparameters."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import special

from pmgp.coverage import _simultaneous, bias_aware
from pmgp.coverage._analysis import Analysis, Truth, random_names, rounding, true_noise, truth_at
from pmgp.data.aliases import Numeric, Seed, TableLike
from pmgp.data.labels import common_rows, row_labels
from pmgp.data.traces import is_trace
from pmgp.gp import ConjugateGP
from pmgp.gp.base import whole_posterior
from pmgp.posterior import results
from pmgp.posterior.predict.sampling_distribution import SamplingDistribution

Array = np.ndarray


def _inside(half: Array, bias: Array, sd: Array, slack: float) -> Array:
    """Return the chance that N(bias, sd²) lies within ±half."""
    size, unit = np.abs(bias), np.where(sd > slack, sd, 1.0)
    chance = special.ndtr((half - size) / unit) - special.ndtr((-half - size) / unit)
    return np.where(sd > slack, chance, size <= half + slack)


def band_coverage(
    gp: ConjugateGP,
    X: TableLike,
    truth: Truth,
    sigma: Numeric,
    Xnew: TableLike,
    prob: float = 0.95,
    simultaneous: bool = False,
    *,
    true_sigma: ArrayLike | None = None,
    point: Mapping[str, ArrayLike] | None = None,
    norm_bound: float | None = None,
    shape: str = "pointwise",
    draws: int = 10_000,
    random_seed: Seed = None,
) -> xr.Dataset:
    """Return how often the band holds `truth`, over data sets `y = truth(X) + normal noise`.

    Pointwise coverage is exact: ``Φ((z√v − b)/s) − Φ((−z√v − b)/s)`` for the bias b, the sampling
    sd s and the posterior sd √v. It costs about as much as a few predictions.

    Parameters
    ----------
    gp, X, sigma
        The model, its inputs and its noise, as for `gp.condition`.
    truth
        A function from inputs to one value for each row. It gets pandas and xarray inputs as they
        are, and any others as an n × d array.
    Xnew, prob, simultaneous, shape
        The band, as for `post.band`.
    true_sigma
        The sd of the real noise, if it is not `sigma`: one, or one for each row.
    point
        Values for any random hyperparameters, by name, such as `pm.find_MAP` returns.
    norm_bound
        Study `bias_aware_band` with this bound, not the credible band.
    draws, random_seed
        For a simultaneous band: the number of simulated curves, and their seed.

    Returns
    -------
    xarray.Dataset
        `coverage`, `bias`, `sampling_sd`, `posterior_sd` and `width` along `point`. For a
        simultaneous band, `coverage` is the chance of holding all the points at once, with the
        standard error `coverage_se`; `pointwise_coverage` is then that of the pointwise band.

    Examples
    --------
    >>> X = np.linspace(0, 1, 200)
    >>> smooth_prior = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern52(1, ls=1.0))
    >>> found = pmgp.band_coverage(smooth_prior, X, lambda x: abs(x - 0.5), 0.1, [0.2, 0.5])
    >>> (found["coverage"] > 0.9).values.tolist()
    [True, False]
    """
    _simultaneous.check_band(prob, simultaneous, shape, draws)
    if simultaneous and norm_bound is not None:
        raise ValueError("The bias-aware band is pointwise. Pass norm_bound or simultaneous=True.")
    analysis, values, wanted = (
        Analysis.of(gp, sigma),
        truth_at(truth, X, "X"),
        truth_at(truth, Xnew, "Xnew"),
    )
    common_rows({"X": row_labels(X), "true_sigma": row_labels(true_sigma)})
    regression = analysis.regression(X, values)
    if is_trace(point) or (point is None and random_names(regression)):
        raise ValueError(
            f"Exact coverage needs one value for each of {random_names(regression)}. Pass point=, "
            "such as pm.find_MAP returns, or refit them with pmgp.coverage_study."
        )
    if regression.scale_prior.type.shape != (0,):
        raise ValueError("With scale_prior the band's width depends on y. Use pmgp.coverage_study.")
    sampling = SamplingDistribution(whole_posterior(regression, point), Xnew)
    if true_sigma is None and sampling.has_white_noise:
        noise = sampling.model_noise
    else:
        noise = true_noise(sigma, true_sigma, len(values))
    mean, posterior_sd = sampling.query.moments()
    bias, sd, slack = mean - wanted, np.sqrt(sampling.variance(noise)), rounding(values, wanted)
    half = special.ndtri((1 + prob) / 2) * posterior_sd
    attrs = {"prob": float(prob), "simultaneous": int(simultaneous)}
    if norm_bound is not None:
        worst = bias_aware.largest_bias(sampling, posterior_sd, norm_bound)
        half, attrs["norm_bound"] = bias_aware.half_width(worst, sd, prob), float(norm_bound)
    found = results.dataset(
        sampling.fit,
        sampling.coordinates,
        attrs,
        coverage=_inside(half, bias, sd, slack),
        bias=bias,
        sampling_sd=sd,
        posterior_sd=posterior_sd,
        width=2 * half,
    )
    if not simultaneous:
        return found
    rng = np.random.default_rng(random_seed)
    halves = _simultaneous.half_widths(sampling, prob, shape, draws, rng)
    share, error = _simultaneous.coverage(sampling, halves + slack, bias[0], noise, draws, rng)
    found = found.rename(coverage="pointwise_coverage")
    return found.assign(coverage=share, coverage_se=error, width=("point", 2 * halves[1]))
