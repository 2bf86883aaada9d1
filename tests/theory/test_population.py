import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

from pmgp import cov, theory
from tests.cov.cases import evaluate

SPECTRUM = theory.periodic_sobolev_spectrum(2, n_terms=100)
X, XNEW = (np.arange(200) + 0.5) / 200, np.array([0.1, 0.3, 0.5])


def kink(x):
    return np.abs(x - 0.5)


def finite_sample(Xnew):
    """The weights of the posterior mean and the posterior covariance, at σ = 0.1, λ = 0.001."""
    kernel = cov.PeriodicSobolev(1, 2)
    K, cross, new = evaluate([kernel(X), kernel(X, Xnew), kernel(Xnew)])
    weights = np.linalg.solve(K + 0.2 * np.eye(200), cross)
    return weights, 0.05 * (new - cross.T @ weights)


def test_population_gps_match_the_finite_sample_covariances():
    weights, covariance = finite_sample(XNEW)
    spectrum = theory.periodic_sobolev_spectrum(2, n_terms=2500)
    posterior = evaluate(theory.population_posterior(spectrum, 1e-3, 0.1, 200)(XNEW))
    sampling = evaluate(theory.population_sampling(spectrum, 1e-3, 0.1, 200)(XNEW))
    assert_allclose(posterior, covariance, rtol=0, atol=1e-8)
    assert_allclose(sampling, 0.01 * weights.T @ weights, rtol=0, atol=1e-8)
    assert_allclose(np.sqrt([posterior[0, 0], sampling[0, 0]]), [0.02499108, 0.02164147], 0, 5e-9)
    assert_allclose(theory.effective_dimension(spectrum, 1e-3), 12.49108, rtol=0, atol=5e-6)


def test_coverage_at_a_kink_falls_with_n():
    coverage = [
        theory.pointwise_coverage(
            SPECTRUM, theory.optimal_lambda(2, n, 0.1, "pointwise"), 0.1, n, [0.5], kink
        )[0]
        for n in (256, 4096, 65536)
    ]
    assert_allclose(coverage, [0.94, 0.87, 0.60], rtol=0, atol=0.005)


def test_a_band_pinned_at_zero_covers_only_a_truth_that_is_zero_there():
    spectrum = theory.brownian_spectrum(300)
    coverage = [theory.pointwise_coverage(spectrum, 0.1, 1, 50, [0], f) for f in (np.sin, np.cos)]
    assert_allclose(coverage, [[1], [0]])


def test_simultaneous_coverage_matches_refitting_simulated_data():
    grid, rng = np.arange(40) / 40, np.random.default_rng(0)
    weights, covariance = finite_sample(grid)
    paths = rng.multivariate_normal(np.zeros(40), covariance, 20_000)
    half_width = np.quantile(np.abs(paths).max(axis=1), 0.95)
    fits = (2 * kink(X) + 0.1 * rng.normal(size=(20_000, 200))) @ weights
    expected = np.mean(np.abs(fits - 2 * kink(grid)).max(axis=1) <= half_width)
    result = theory.simultaneous_coverage(
        SPECTRUM, 1e-3, 0.1, 200, grid, lambda x: 2 * kink(x), random_seed=1
    )
    assert abs(result.coverage - expected) < 4 * np.sqrt(2) * result.standard_error < 0.03
    assert_allclose(result.half_width, half_width, rtol=0.02)


def test_standard_error_matches_the_spread_around_the_exact_one_point_coverage():
    spectrum = theory.periodic_sobolev_spectrum(2, n_terms=30)
    coverage, error, _ = np.transpose(
        [
            theory.simultaneous_coverage(
                spectrum, 1e-3, Xnew=[0.3], prob=0.8, draws=2000, random_seed=seed
            )
            for seed in range(60)
        ]
    )
    exact = 2 * stats.norm.cdf(stats.norm.ppf(0.9) * 0.02499108 / 0.02164147) - 1
    assert abs(coverage.mean() - exact) < 4 * error.mean() / np.sqrt(60)
    assert 0.75 < coverage.std() / error.mean() < 1.25


def test_without_bias_a_simultaneous_band_covers_more_than_a_pointwise_one():
    result = theory.simultaneous_coverage(SPECTRUM, 1e-3, random_seed=0)
    assert theory.limiting_coverage(2) + 4 * result.standard_error < result.coverage < 1
