"""Exact coverage and the bias-aware band, against NumPy, simulation and known values."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import pmgp
from pmgp import theory
from pmgp.coverage import _simultaneous
from pmgp.coverage.bias_aware import half_width
from pmgp.posterior.predict.sampling_distribution import SamplingDistribution
from tests.oracle import Kernels, Oracle
from tests.solvers.routes import ROUTES

KERNEL = Kernels().radial("Matern52", 0.6)
GP = pmgp.ConjugateGP(cov_func=KERNEL.pymc)
X, XNEW = np.random.default_rng(0).uniform(size=(60, 1)), np.linspace(0, 1, 11)[:, None]


def kink(X):
    return np.abs(X[:, 0] - 0.5)


def smoother(kernel, X, Xnew, sigma):
    """Return the weights (n, m) of the posterior mean, and the posterior covariance."""
    return Oracle(kernel, X, np.eye(len(X)), sigma).predict(Xnew)


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("name", ROUTES)
def test_bias_and_both_spreads_match_the_oracles_weights(name, by_row):
    route = ROUTES[name]
    kernel, true_sigma = route.kernel(), 0.4 + by_row * np.sin(np.arange(len(route.X))) / 3
    weights, covariance = smoother(kernel, route.X, route.Xnew, 0.3)
    gp, expected = route.gp(kernel), weights.T * true_sigma**2 @ weights
    given = true_sigma if by_row else 0.4
    found = pmgp.band_coverage(gp, route.X, kink, 0.3, route.Xnew, true_sigma=given)
    assert_allclose(found["bias"], kink(route.X) @ weights - kink(route.Xnew), atol=1e-8)
    assert_allclose(found["sampling_sd"] ** 2, np.diag(expected), rtol=1e-8, atol=1e-12)
    assert_allclose(found["posterior_sd"] ** 2, np.diag(covariance), rtol=1e-8)
    if by_row:
        sampling = SamplingDistribution(gp.condition(route.X, route.y, 0.3), route.Xnew)
        assert_allclose(sampling.covariance(true_sigma**2), expected, atol=1e-9)


def test_the_periodic_sobolev_case_gives_the_known_values():
    prior = theory.scaled_prior(pmgp.cov.PeriodicSobolev(1, alpha=2), 0.1, 200, 1e-3)
    gp, design, Xnew = (
        pmgp.ConjugateGP(cov_func=prior),
        (np.arange(200) + 0.5) / 200,
        [0.1, 0.3, 0.5],
    )
    found = pmgp.band_coverage(gp, design, kink, 0.1, Xnew)
    assert_allclose(found["bias"], [0.00205378, -0.00007558, 0.01978889], atol=1e-8)
    assert_allclose(found["sampling_sd"], 0.02164146, atol=1e-8)
    assert_allclose(found["posterior_sd"], 0.02499113, atol=1e-8)
    assert_allclose(found["coverage"], [0.975756, 0.976384, 0.910578], atol=1e-6)
    band = pmgp.bias_aware_band(gp.condition(design, design, 0.1), Xnew, norm_bound=1)
    assert_allclose(band["largest_bias"], 0.01249814, atol=1e-8)


def test_the_weights_square_norm_is_the_slope_of_the_variance_in_the_noise():
    def variance(noise):
        return np.diag(smoother(KERNEL, X, XNEW, noise**0.5)[1])

    slope = (variance(0.04 + 1e-5) - variance(0.04 - 1e-5)) / 2e-5
    found = pmgp.band_coverage(GP, X, kink, 0.2, XNEW, true_sigma=1.0)
    assert_allclose(found["sampling_sd"] ** 2, slope, rtol=1e-6)


def simulated_errors(count, true_sigma, mean=0.0):
    y = kink(X) + true_sigma * np.random.default_rng(1).standard_normal((count, len(X)))
    means, covariance = Oracle(KERNEL, X, y - mean, 0.05).predict(XNEW)
    return means + mean - kink(XNEW), covariance


def test_pointwise_coverage_matches_brute_force_within_four_standard_errors():
    gp = pmgp.ConjugateGP(mean_func=pm.gp.mean.Constant(3.0), cov_func=KERNEL.pymc)
    exact = pmgp.band_coverage(gp, X, kink, 0.05, XNEW, 0.9, true_sigma=0.07)["coverage"]
    errors, covariance = simulated_errors(40_000, 0.07, mean=3.0)
    hits = np.abs(errors) <= stats.norm.ppf(0.95) * np.sqrt(np.diag(covariance))
    assert np.all(abs(hits.mean(axis=0) - exact) < 4 * np.sqrt(exact * (1 - exact) / 40_000))
    assert exact[5] < 0.7


def test_coverage_averages_to_the_nominal_level_over_truths_from_the_prior():
    # At one point the bias is linear in the truth, so its law over the prior is normal, with the
    # variance that its principal functions add up to. Gauss-Hermite then averages exactly.
    inputs = np.vstack([X, [[0.37]]])
    prior, weights = KERNEL(inputs), smoother(KERNEL, X, inputs[-1:], 0.1)[0][:, 0]
    reading = np.r_[weights, -1]
    direction = prior @ reading / np.sqrt(reading @ prior @ reading)
    values, vectors = np.linalg.eigh(prior - np.outer(direction, direction))
    rng, (nodes, masses) = np.random.default_rng(2), np.polynomial.hermite_e.hermegauss(15)

    def coverage(node):
        f = node * direction + vectors @ (np.sqrt(values.clip(0)) * rng.standard_normal(61))
        found = pmgp.band_coverage(GP, X, lambda x: f[:-1] if len(x) > 1 else f[-1:], 0.1, [0.37])
        return found["coverage"].item()

    each = np.array([coverage(node) for node in nodes])
    assert each @ masses / masses.sum() == pytest.approx(0.95, abs=1e-6)
    assert each.min() < 0.5


@pytest.mark.parametrize("most", [1000, 0])
@pytest.mark.parametrize("shape", ["pointwise", "constant"])
def test_simultaneous_coverage_matches_brute_force(shape, most, monkeypatch):
    monkeypatch.setattr(_simultaneous, "MOST_FOR_MATRIX", most)
    options = {"true_sigma": 0.07, "shape": shape, "random_seed": 1}
    found = pmgp.band_coverage(GP, X, kink, 0.05, XNEW, simultaneous=True, **options)
    errors, covariance = simulated_errors(100_000, 0.07)
    curves = np.random.default_rng(3).multivariate_normal(np.zeros(11), covariance, 200_000)
    unit = np.sqrt(np.diag(covariance)) if shape == "pointwise" else np.ones(11)
    half = np.quantile(np.abs(curves / unit).max(axis=1), 0.95) * unit
    assert_allclose(found["width"], 2 * half, rtol=0.03)
    expected = (np.abs(errors) <= half).all(axis=1).mean()
    assert abs(found["coverage"] - expected) < 4 * found["coverage_se"] < 0.05


def test_the_standard_error_matches_the_spread_about_the_exact_coverage_of_one_point():
    runs = [
        pmgp.band_coverage(GP, X, kink, 0.05, [0.5], 0.8, True, draws=2000, random_seed=seed)
        for seed in range(40)
    ]
    z = [float((r["coverage"] - r["pointwise_coverage"][0]) / r["coverage_se"]) for r in runs]
    assert 0.7 < np.sqrt(np.mean(np.square(z))) < 1.4


def test_the_bias_aware_band_covers_the_worst_truth_exactly_and_others_more():
    weights = smoother(KERNEL, X, XNEW[[4]], 0.1)[0][:, 0]
    centres, gp = np.vstack([X, XNEW[[4]]]), GP

    def coverage(coefficients, **options):
        unit = coefficients / np.sqrt(coefficients @ KERNEL(centres) @ coefficients)
        found = pmgp.band_coverage(
            gp, X, lambda x: 5 * KERNEL(x, centres) @ unit, 0.1, XNEW, true_sigma=0.15, **options
        )
        return found["coverage"].values

    worst = np.r_[weights, -1]
    assert coverage(worst, norm_bound=5)[4] == pytest.approx(0.95, abs=1e-7)
    assert coverage(worst)[4] < 0.5
    for other in [worst, *np.random.default_rng(4).standard_normal((5, 61))]:
        assert coverage(other, norm_bound=5).min() > 0.95 - 1e-7


def test_the_bias_aware_band_of_a_slope_matches_differenced_weights():
    y, ends = np.sin(X[:, 0]), np.array([[0.4 - 1e-4], [0.4 + 1e-4]])
    weights, covariance = smoother(KERNEL, X, ends, 0.1)
    step = np.array([-1, 1]) / 2e-4
    sd = 0.1 * np.linalg.norm(weights @ step)
    bias = 2 * np.sqrt(step @ covariance @ step - sd**2)
    band = pmgp.bias_aware_band(GP.condition(X, y, 0.1).derivative(), [0.4], 2, prob=0.9)
    upper = y @ weights @ step + stats.foldnorm(bias / sd, scale=sd).ppf(0.9)
    assert_allclose(band["upper"], upper, rtol=1e-4)


@settings(max_examples=25)
@given(st.floats(0, 1e4), st.floats(1e-3, 1e3), st.floats(0.01, 0.999))
def test_the_half_width_holds_its_probability(bias, sd, prob):
    [half] = half_width(np.array([bias]), np.array([sd]), prob)
    assert np.diff(stats.norm(bias, sd).cdf([-half, half]))[0] == pytest.approx(prob, abs=1e-8)


def test_without_noise_a_band_covers_always_or_never():
    found = pmgp.band_coverage(GP, [0, 0.1, 1], lambda x: 9 * kink(x), 0, [0.1, 0.5, 0.099])
    assert found["coverage"].values.tolist()[:2] == [1, 0]


def test_a_point_fixes_random_hyperparameters_and_dates_reach_the_truth():
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(20), "D")
    with pm.Model():
        ls, sigma = pm.HalfNormal("ls"), pm.HalfNormal("sigma")
        gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern52(1, ls=ls))
        gp.marginal_likelihood("y", dates, np.zeros(20), sigma, time_unit="D")
    point = {"ls": 0.6, "sigma": 0.1}
    found = pmgp.band_coverage(gp, dates, lambda t: t.day, sigma, dates[:3], point=point)
    expected = pmgp.band_coverage(GP, np.arange(20), lambda x: x + 1, 0.1, np.arange(3))
    assert_allclose(found.to_dataarray(), expected.to_dataarray(), atol=1e-9)
    with pytest.raises(ValueError, match=r"\['ls', 'sigma'\]. Pass point="):
        pmgp.band_coverage(gp, dates, lambda t: t.day, sigma, dates)
    draws = xr.Dataset({name: ("draw", [value] * 2) for name, value in point.items()})
    with pytest.raises(ValueError, match="draws of its hyperparameters"):
        pmgp.bias_aware_band(gp.posterior(draws), dates, 1.0)


def test_values_by_group_keep_the_order_of_the_models_coords():
    frame = pd.DataFrame({"t": X[:, 0], "g": ["a", "b"] * 30})
    with pm.Model(coords={"g": ["b", "a"]}):
        curve = pm.gp.cov.Matern52(2, ls=0.6, active_dims=[0])
        gp = pmgp.ConjugateGP(
            cov_func=pmgp.cov.ByGroup(curve, 1, amplitude=pm.HalfNormal("a", dims="g"))
        )
        gp.marginal_likelihood("y", frame, kink(X), 0.1)
    found = pmgp.band_coverage(gp, frame, lambda d: d["t"], 0.1, frame[:1], point={"a": [9.0, 1.0]})
    assert_allclose(found["posterior_sd"] ** 2, smoother(KERNEL, X[::2], X[:1], 0.1)[1][0])


@pytest.mark.parametrize("function", [pmgp.band_coverage, pmgp.coverage_study])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"truth": lambda x: x[1:]}, r"truth\(X(new)?\) has shape"),
        ({"truth": lambda x: 1.0}, "has shape"),
        ({"truth": lambda x: np.where(x > 0.5, np.nan, x)}, "is nan at row"),
        ({"truth": np.zeros(60)}, "Pass a function"),
        ({"true_sigma": -1}, "true_sigma is an sd"),
        ({"true_sigma": [1, 2]}, "true_sigma has 2 values"),
        ({"sigma": KERNEL.pymc + pm.gp.cov.WhiteNoise(0.1)}, "Pass true_sigma="),
        ({"prob": 95}, "prob is 95"),
        ({"shape": "constant"}, "simultaneous=True"),
        ({"simultaneous": True, "draws": 20}, "too few"),
        ({"gp": KERNEL.pymc}, "ConjugateGP"),
    ],
)
def test_bad_arguments_raise(function, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(**{"gp": GP, "X": X, "truth": kink, "sigma": 0.1, "Xnew": XNEW} | changes)


def test_a_bias_aware_band_that_would_have_no_guarantee_raises():
    total = pmgp.ConjugateGP(cov_func=KERNEL.pymc + pm.gp.cov.Constant(1.0))
    cases = [
        (GP.condition(X, kink(X), 0.1), -1, "norm_bound"),
        (total.condition(X, kink(X), 0.1).component(KERNEL.pymc), 1, "component"),
        (GP.condition(X, kink(X), KERNEL.pymc + pm.gp.cov.WhiteNoise(0.1)), 1, "independent"),
        (GP.condition(X, kink(X), 0.1, scale_prior=(2, 1)), 1, "scale_prior"),
    ]
    for post, bound, message in cases:
        with pytest.raises(ValueError, match=message):
            pmgp.bias_aware_band(post, XNEW, bound)
