import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from pmgp import theory

LIMITS = {
    1: [0.93007, 0.97999, 0.99443],
    1.5: [0.88349, 0.95605, 0.98363],
    2: [0.86108, 0.94248, 0.97637],
    3: [0.83964, 0.92843, 0.96821],
}


@pytest.mark.parametrize("alpha", LIMITS)
def test_limiting_coverage_matches_the_table_and_the_series(alpha):
    limits = [theory.limiting_coverage(alpha, prob) for prob in (0.8, 0.9, 0.95)]
    assert_allclose(limits, LIMITS[alpha], rtol=0, atol=5e-6)
    nu = theory.shrinkage(theory.periodic_sobolev_spectrum(alpha, 100_000), 0.05 ** (2 * alpha))
    z = stats.norm.ppf(0.975) * np.sqrt(nu.sum() / np.sum(nu**2))
    assert_allclose(limits[2], 2 * stats.norm.cdf(z) - 1, atol=1e-5)


def test_effective_dimension_is_inversely_proportional_to_the_bandwidth():
    dimension = theory.effective_dimension(theory.periodic_sobolev_spectrum(2, 20_000), 1e-8)
    assert_allclose(dimension * theory.bandwidth(2, 1e-8), np.pi / np.sqrt(2), rtol=1e-6)


@pytest.mark.parametrize("loss", ["sup", "pointwise"])
def test_optimal_lambda_is_proportional_to_the_best_trade_of_bias_and_noise(loss):
    def best(n, sigma):
        def squared_error(log_lam):
            # For α = 2 the worst squared bias is h⁴, and the variance σ² / (nh).
            h = np.exp(log_lam / 4)
            return np.log(h**4 + sigma**2 / (n * h) * (np.log(n) if loss == "sup" else 1))

        return np.exp(optimize.minimize_scalar(squared_error).x)

    settings = [(100, 1.0), (10**6, 1.0), (10**4, 0.1)]
    ratios = [theory.optimal_lambda(2, n, sigma, loss) / best(n, sigma) for n, sigma in settings]
    assert_allclose(ratios, ratios[0], rtol=1e-5)


def test_minimax_rate_has_the_slope_two_fifths_at_smoothness_two():
    assert_allclose(theory.minimax_rate(2, 5000), (5000 / np.log(5000)) ** -0.4)
