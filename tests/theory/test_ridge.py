import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.kernel_ridge import KernelRidge

from pmgp import cov, theory
from tests.cov.cases import evaluate

X, XNEW = np.random.default_rng(0).uniform(size=(20, 1)), np.array([[0.1], [0.55], [1.2]])
Y, SIGMA, LAM = np.sin(6 * X[:, 0]), 0.3, 0.01
KERNEL, PEER = cov.Matern(1, 1.3, 0.4), kernels.Matern(0.4, nu=1.3)


def test_ridge_fit_and_covariance_are_the_posterior_under_the_scaled_prior():
    prior = SIGMA**2 / (20 * LAM) * PEER
    assert_allclose(evaluate(theory.scaled_prior(KERNEL, SIGMA, 20, LAM)(X)), prior(X))
    gp = GaussianProcessRegressor(prior, alpha=SIGMA**2, optimizer=None).fit(X, Y)
    mean, covariance = gp.predict(XNEW, return_cov=True)
    assert_allclose(theory.kernel_ridge(KERNEL, X, Y, LAM, XNEW), mean)
    assert_allclose(theory.posterior_covariance(KERNEL, X, SIGMA, LAM, XNEW), covariance)


def test_ridge_fit_minimises_the_penalised_squared_error():
    spectrum = theory.periodic_sobolev_spectrum(2, n_terms=5)
    penalty = np.diag(np.sqrt(LAM / spectrum.eigenvalues))
    system = np.r_[spectrum.eigenfunctions(X) / np.sqrt(20), penalty]
    minimiser = np.linalg.lstsq(system, np.r_[Y / np.sqrt(20), np.zeros(11)])[0]
    fit = theory.kernel_ridge(spectrum.kernel(), X, Y, LAM, XNEW)
    assert_allclose(fit, spectrum.values(minimiser, XNEW))


def test_posterior_covariance_is_the_bias_of_noiseless_ridge_regression():
    ridge = KernelRidge(alpha=20 * LAM, kernel="precomputed").fit(PEER(X), PEER(X, XNEW))
    bias = PEER(XNEW) - ridge.predict(PEER(XNEW, X))
    covariance = theory.posterior_covariance(KERNEL, X, SIGMA, LAM, XNEW)
    assert_allclose(covariance, SIGMA**2 / (20 * LAM) * bias)


def test_a_random_pymc_kernel_works_at_a_point_far_from_zero():
    with pm.Model():
        kernel = 1.0 * pm.gp.cov.ExpQuad(1, ls=pm.HalfNormal("ls"))
    fit = theory.kernel_ridge(kernel, X + 1e6, Y, LAM, XNEW + 1e6, point={"ls": 0.5})
    peer = KernelRidge(alpha=20 * LAM, kernel="rbf", gamma=2.0).fit(X, Y)
    assert_allclose(fit, peer.predict(XNEW), atol=1e-8)
    with pytest.raises(ValueError, match="no value: ls"):
        theory.kernel_ridge(kernel, X, Y, LAM, XNEW)
