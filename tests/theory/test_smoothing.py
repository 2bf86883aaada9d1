import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pmgp import theory
from tests.cov.cases import evaluate

SPECTRUM, LAM = theory.periodic_sobolev_spectrum(2, n_terms=40), 1e-3
GRID = (np.arange(200) + 0.5) / 200  # the mean over it integrates these series exactly
ON_GRID = SPECTRUM.eigenfunctions(GRID)


def smooth(x):
    return np.exp(np.sin(2 * np.pi * x))


def l2_product(f, g):
    return np.mean((ON_GRID @ f) * (ON_GRID @ g))


def rkhs_product(f, g):
    return (theory.rkhs_norm(f + g, SPECTRUM) ** 2 - theory.rkhs_norm(f - g, SPECTRUM) ** 2) / 4


@given(st.integers(0, 1000), st.floats(1e-3, 10))
def test_inner_product_identities_hold_for_any_functions(seed, lam):
    f, g = np.random.default_rng(seed).normal(size=(2, 81)) / SPECTRUM.orders**2

    def against_f(other):
        return theory.lambda_inner_product(f, other, SPECTRUM, lam)

    assert_allclose(against_f(g), l2_product(f, g) + lam * rkhs_product(f, g))
    assert_allclose(against_f(theory.smoothing_operator(g, SPECTRUM, lam)), l2_product(f, g))
    assert_allclose(against_f(theory.bias_operator(g, SPECTRUM, lam)), lam * rkhs_product(f, g))


def test_equivalent_kernel_reproduces_under_the_lambda_inner_product():
    kernel = theory.equivalent_kernel(SPECTRUM, LAM)
    value = theory.lambda_inner_product(smooth, lambda X: evaluate(kernel(X, [0.3])), SPECTRUM, LAM)
    assert_allclose(value, smooth(0.3))


def test_smoothing_is_integration_against_the_equivalent_kernel_and_bias_is_the_rest():
    integral = evaluate(theory.equivalent_kernel(SPECTRUM, LAM)(GRID)) @ smooth(GRID) / 200
    assert_allclose(ON_GRID @ theory.smoothing_operator(smooth, SPECTRUM, LAM), integral)
    bias = ON_GRID @ theory.bias_operator(smooth, SPECTRUM, LAM)
    assert_allclose(bias, smooth(GRID) - integral, atol=1e-12)


def test_sample_score_is_zero_at_the_ridge_fit_only():
    X, y = np.random.default_rng(0).uniform(size=(2, 30))
    for lam, is_the_fit in [(LAM, True), (2 * LAM, False)]:
        fit = ON_GRID.T @ theory.kernel_ridge(SPECTRUM.kernel(), X, y, lam, GRID) / 200
        assert (np.abs(theory.sample_score(fit, X, y, SPECTRUM, LAM)).max() < 1e-12) == is_the_fit


def test_population_score_is_the_mean_sample_score_and_zero_at_the_smoothed_truth():
    f = np.random.default_rng(0).normal(size=81)
    expected = theory.sample_score(f, GRID, smooth(GRID), SPECTRUM, LAM)
    assert_allclose(theory.population_score(f, smooth, SPECTRUM, LAM), expected)
    fit = ON_GRID.T @ theory.kernel_ridge(SPECTRUM.kernel(), GRID, smooth(GRID), LAM, GRID) / 200
    assert_allclose(theory.population_score(fit, smooth, SPECTRUM, LAM), 0, atol=1e-12)


def test_effective_dimension_of_brownian_motion_matches_its_closed_form():
    spectrum, root = theory.brownian_spectrum(100_000), np.sqrt(0.01)
    missing = np.tanh(1 / root) / (2 * root) - theory.effective_dimension(spectrum, 0.01)
    assert_allclose(missing, spectrum.tail / 0.01, rtol=1e-6)


def test_a_spectrum_too_short_for_lambda_warns():
    with pytest.warns(UserWarning, match="larger n_terms"):
        theory.effective_dimension(SPECTRUM, 1e-8)
