import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

from pmgp import cov, theory
from tests.cov.cases import evaluate

POINTS = np.array([0.05, 0.3, 0.5, 0.91])
KNOWN = [
    (theory.periodic_sobolev_spectrum(2, n_terms=30), cov.PeriodicSobolev(1, 2)),
    (theory.brownian_spectrum(30), cov.Brownian(1)),
]


@pytest.mark.parametrize(("spectrum", "kernel"), KNOWN)
def test_known_spectra_are_orthonormal_and_solve_the_eigenvalue_equation(spectrum, kernel):
    grid = (np.arange(5000) + 0.5) / 5000
    psi = spectrum.eigenfunctions(grid)
    assert_allclose(psi.T @ psi / 5000, np.eye(psi.shape[1]), atol=1e-12)
    applied = evaluate(kernel(POINTS, grid)) @ psi / 5000
    assert_allclose(applied, spectrum.eigenfunctions(POINTS) * spectrum.eigenvalues, atol=1e-8)
    trace = evaluate(kernel(grid, diag=True)).mean()
    assert_allclose(spectrum.eigenvalues.sum() + spectrum.tail, trace, rtol=1e-12)


def test_numerical_spectrum_approaches_the_known_one():
    numerical, known = theory.numerical_spectrum(cov.Brownian(1), n_terms=5), KNOWN[1][0]
    assert_allclose(numerical.eigenvalues, known.eigenvalues[:5], rtol=1e-4)
    assert_allclose(numerical.tail, 0.5 - known.eigenvalues[:5].sum(), rtol=1e-4)
    psi = known.eigenfunctions(POINTS)[:, :5]
    assert_allclose(np.abs(numerical.eigenfunctions(POINTS)), np.abs(psi), atol=1e-4)


def test_on_a_design_the_effective_dimension_is_the_trace_of_the_smoother():
    X = np.random.default_rng(0).normal(size=(30, 2))
    with pm.Model():
        kernel = pm.gp.cov.ExpQuad(2, ls=pm.HalfNormal("ls"))
    spectrum = theory.numerical_spectrum(kernel, X, point={"ls": 1.0})
    K = np.exp(-0.5 * ((X[:, None] - X) ** 2).sum(axis=-1))
    smoother = np.linalg.solve(K + 0.3 * np.eye(30), K)
    assert_allclose(theory.effective_dimension(spectrum, 0.01), np.trace(smoother))
    assert_allclose(evaluate(theory.equivalent_kernel(spectrum, 0.01)(X)), 30 * smoother, atol=1e-8)


def test_rkhs_norm_of_a_kernel_section_is_the_kernel_value():
    def section(X):
        return evaluate(cov.PeriodicSobolev(1, 2)(X, [0.25]))

    spectrum = theory.periodic_sobolev_spectrum(2, n_terms=100)
    expected = 1 + np.pi**4 / 45 - spectrum.tail
    assert_allclose(theory.rkhs_norm(section, spectrum) ** 2, expected, rtol=1e-10)


def test_norms_match_integrals_of_derivatives():
    def wave(x):
        return np.exp(np.sin(2 * np.pi * x))

    x = np.arange(200) / 200
    slope = np.cos(2 * np.pi * x) * wave(x)  # the derivative over 2π
    expected = np.sqrt(wave(x).mean() ** 2 + np.mean(slope**2))
    assert_allclose(theory.sobolev_norm(wave, KNOWN[0][0], alpha=1), expected)
    # The Brownian RKHS norm is the L² norm of the derivative.
    assert_allclose(theory.rkhs_norm(lambda x: x * (2 - x), KNOWN[1][0]) ** 2, 4 / 3, rtol=1e-6)


def test_holder_norm_of_the_kink_matches_its_fourier_series():
    odd = np.arange(1, 31, 2)
    expected = 0.25 + np.sum(odd**0.4 * np.sqrt(2) / (np.pi * odd) ** 2)
    assert_allclose(theory.holder_norm(lambda x: abs(x - 0.5), KNOWN[0][0], 0.4), expected)
