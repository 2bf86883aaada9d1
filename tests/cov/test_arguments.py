import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose

from pmgp import cov
from tests.cov.cases import X, evaluate

SMOOTH = pm.gp.cov.ExpQuad(1, ls=1.0)

BAD_CALLS = [
    (lambda: cov.Matern(1, 0, 1.0), "nu must be finite and greater than 0"),
    (lambda: cov.Matern(1, np.inf, 1.0), "nu must be finite"),
    (lambda: cov.Matern(1, [1, 2], 1.0), "nu has 1 dimension"),
    (lambda: cov.Matern(1, 1.5, -1.0), "ls must be finite and greater than 0"),
    (lambda: cov.Matern(1, 1.5), "'ls' or 'ls_inv'"),
    (lambda: cov.Matern(2, 1.5, [1, 2, 3]), "ls has 3 values for 2"),
    (lambda: cov.Matern(2, 1.5, 1.0, active_dims=[2]), "does not fit input_dim=2"),
    (lambda: cov.Matern(3, 1.5, 1.0)(X), "input_dim=3"),
    (lambda: cov.Matern(1, 1.5, 1.0)(pd.date_range("2020", periods=3)), "dates to days"),
    (lambda: cov.Brownian(2), "acts on one column"),
    (lambda: cov.Brownian(1)([-1.0]), "Pass an origin at or below"),
    (lambda: cov.IntegratedBrownian(1, 2.0)([3.0], [1.0]), "Pass an origin at or below"),
    (lambda: cov.DampedOscillator(1, 1.0, 0.0), "damping must be"),
    (lambda: cov.DampedOscillator(1, np.nan, 1.0), "period must be"),
    (lambda: cov.SpectralMixture(1, [1, -1], 1.0, 1.0), "weights must be"),
    (lambda: cov.SpectralMixture(1, [1, 1], [1, 2, 3], 1.0), "periods has shape"),
    (lambda: cov.QuasiPeriodic(1, 1.0, 1.0, 1.0, harmonics=2.5), "whole number"),
    (lambda: cov.Mercer(2, [1.0, -0.1], lambda X: X), "eigenvalues must be"),
    (lambda: cov.Mercer(2, [1, 1, 1], lambda X: X), r"basis returned shape \(3, 2\)"),
    (lambda: cov.Features(1, lambda X: X[:, 0]), r"phi returned shape \(3,\)"),
    (lambda: cov.Features(3, lambda X: X.T), "phi returned shape"),
    (lambda: cov.Features(1, lambda X: np.array([X[:, 0]])), "phi returned shape"),
    (lambda: cov.Features(1, 2.0), "phi must be a function"),
    (lambda: cov.Features(2, None, [[1, 2], [2, 1]]), "positive semi-definite"),
    (lambda: cov.Features(2, None, [[1, 0.5], [0, 1]]), "not symmetric"),
    (lambda: cov.Features(2, None, np.ones((2, 3))), "square matrix"),
    (lambda: cov.Features(2, None, 2.0, chol=np.eye(2)), "only one"),
    (lambda: cov.Features(2, None, names=["a", "a"]), "distinct name"),
    (lambda: cov.Features(2, None, [1, 1], names=["a", "a", "b"]), "distinct name"),
    (lambda: cov.Fourier(1, 1.0, 0), "harmonics must be from 1"),
    (lambda: cov.Fourier(1, 1.0, 3, [1, 2]), "one variance for each harmonic"),
    (lambda: cov.PeriodicSobolev(1, 0.5), "greater than 0.5"),
    (lambda: cov.PeriodicSobolev(1, pm.HalfNormal.dist()), "Pass n_terms="),
    (lambda: cov.HilbertSpace(SMOOTH, 10**12, (0, 1)), "m must be from 1"),
    (lambda: cov.HilbertSpace(SMOOTH, 10, (1, 0)), "lower edge first"),
    (lambda: cov.HilbertSpace(SMOOTH, 10, (0, 1))([0.5, 2.0]), "Row 1 of X is outside"),
    (lambda: cov.HilbertSpace(cov.Brownian(1), 10, (0, 1)), "no spectral density"),
    (lambda: cov.HilbertSpace(SMOOTH + 1.0, 10, (0, 1)), "no spectral density"),
    (lambda: cov.InducingPoints(SMOOTH, [np.nan]), "Xu must be finite"),
    (lambda: cov.from_function(lambda x, y: x * y, 2), "must return a scalar"),
    (lambda: cov.check(SMOOTH, np.zeros(5001)), "Pass a subset"),
    (lambda: cov.check(SMOOTH, []), "X is empty"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=[text for _, text in BAD_CALLS])
def test_bad_arguments_raise_and_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("value", [-1.0, np.nan])
@pytest.mark.parametrize(
    "build",
    [
        lambda bad: cov.Matern(1, bad, 1.0),
        lambda bad: cov.Brownian(1, origin=-9 * bad),
        lambda bad: cov.IntegratedBrownian(1, origin=-9 * bad),
        lambda bad: cov.DampedOscillator(1, 1.0, bad),
        lambda bad: cov.DampedOscillator(1, bad, 1.0),
        lambda bad: cov.SpectralMixture(1, [2.0, bad], 1.0, 1.0),
        lambda bad: cov.SpectralMixture(1, [2.0, bad], 1.0, 1.0).expand(),
        lambda bad: cov.QuasiPeriodic(1, 1.0, 1.0, 1.0, nu=bad),
        lambda bad: cov.Features(1, None, bad),
        lambda bad: cov.Features(1, None, bad * np.eye(1)),
        lambda bad: cov.Fourier(1, 1.0, 2, bad),
        lambda bad: cov.PeriodicSobolev(1, bad, n_terms=2),
        lambda bad: cov.InducingPoints(SMOOTH * bad, [0.0, 1.0]),
    ],
)
def test_a_bad_random_hyperparameter_gives_nan(build, value):
    kernel, inputs = build(pytensor.shared(np.array(value))), X[:, :1]
    assert all(np.isnan(K).all() for K in evaluate([kernel(inputs), kernel(inputs, diag=True)]))


def test_a_negative_random_lengthscale_acts_as_its_absolute_value():
    kernels = cov.Matern(2, 1.2, pytensor.shared(np.array([-2.0, 1]))), cov.Matern(2, 1.2, [2, 1])
    assert_allclose(*evaluate([kernel(X) for kernel in kernels]))
    assert_allclose(*evaluate([kernel.power_spectral_density(X) for kernel in kernels]))


@pytest.mark.parametrize("convert", [list, pd.Series, pd.DataFrame, np.uint8])
def test_inputs_as_users_hold_them_give_the_same_matrix(convert):
    expected = np.exp(-np.abs(np.subtract.outer([3, 1, 2], [3, 1, 2])))
    assert_allclose(evaluate(cov.Matern(1, 0.5, 1)(convert([3, 1, 2]))), expected)
