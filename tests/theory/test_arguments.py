import numpy as np
import pymc as pm
import pytest

from pmgp import cov, theory

SPECTRUM, KERNEL = theory.periodic_sobolev_spectrum(3, n_terms=5), cov.Brownian(1)
ZERO = np.zeros(11)


@pytest.mark.parametrize("alpha", [0.5, -1, np.nan])
@pytest.mark.parametrize(
    "call",
    [
        theory.limiting_coverage,
        theory.periodic_sobolev_spectrum,
        lambda alpha: theory.bandwidth(alpha, 1.0),
        lambda alpha: theory.optimal_lambda(alpha, 10, 1.0),
        lambda alpha: theory.minimax_rate(alpha, 10),
        lambda alpha: theory.sobolev_norm(ZERO, SPECTRUM, alpha),
    ],
)
def test_alpha_of_a_half_or_less_raises(call, alpha):
    with pytest.raises(ValueError, match=r"alpha must be greater than 0\.5"):
        call(alpha)


@pytest.mark.parametrize("lam", [0, -1.0])
@pytest.mark.parametrize(
    "call",
    [
        lambda lam: theory.scaled_prior(KERNEL, 1.0, 10, lam),
        lambda lam: theory.kernel_ridge(KERNEL, [1], [1], lam, [1]),
        lambda lam: theory.posterior_covariance(KERNEL, [1], 1.0, lam, [1]),
        lambda lam: theory.bandwidth(2, lam),
        lambda lam: theory.equivalent_kernel(SPECTRUM, lam),
        lambda lam: theory.bias_operator(ZERO, SPECTRUM, lam),
        lambda lam: theory.simultaneous_coverage(SPECTRUM, lam),
    ],
)
def test_lambda_of_zero_or_less_raises(call, lam):
    with pytest.raises(ValueError, match="lam must be greater than 0"):
        call(lam)


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        (lambda x: 1.0, "result of truth has shape"),
        (lambda x: np.c_[x, x], "result of truth has shape"),
        (lambda x: np.where(x > 0.5, np.nan, x), "result of truth is nan"),
        (np.zeros(3), "truth has shape .* one for each eigenfunction"),
    ],
)
def test_a_truth_of_the_wrong_shape_or_with_nan_raises(truth, message):
    with pytest.raises(ValueError, match=message):
        theory.population_score(ZERO, truth, SPECTRUM, 1.0)
    with pytest.raises(ValueError, match=message):
        theory.pointwise_coverage(SPECTRUM, 1.0, 1.0, 10, [0.5], truth)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.limiting_coverage(2, prob=95), "prob must be"),
        (lambda: theory.kernel_ridge(KERNEL, [1, 2], [1], 1.0, [1]), "y has shape"),
        (lambda: theory.numerical_spectrum(KERNEL, np.ones(10_001)), "Pass fewer rows"),
        (lambda: theory.numerical_spectrum(pm.gp.cov.Cosine(2, 1.3), np.eye(3, 2) * 0.65), "semi"),
        (lambda: theory.simultaneous_coverage(SPECTRUM, 1.0, draws=20), "Pass more draws"),
    ],
)
def test_other_bad_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
