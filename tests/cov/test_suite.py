"""What every kernel must satisfy."""

import operator
from functools import reduce

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.pytensorf import rewrite_pregrad
from scipy import stats

import pmgp
from pmgp import cov
from tests.cov.cases import CASES, FAR, INTERPRET, XS, X, evaluate
from tests.oracle import QUICK


def for_each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def central_differences(function, value, step=1e-6):
    value = np.asarray(value, dtype=float)
    steps = step * np.eye(value.size).reshape(-1, *value.shape)
    slopes = [(function(value + h) - function(value - h)) / (2 * step) for h in steps]
    return np.reshape(slopes, value.shape)


@for_each(CASES)
@pytest.mark.parametrize("shift", [0.0, FAR])
def test_values_match_the_oracle_near_and_far_from_zero(case, shift):
    kernel, inputs = case.kernel(shift), X + shift
    full, cross, diag = evaluate(
        [kernel(inputs), kernel(inputs, XS + shift), kernel(inputs, diag=True)]
    )
    assert_allclose(full, case.matrix(X), rtol=1e-12, atol=1e-12)
    assert_allclose(cross, case.matrix(X, XS), rtol=1e-12, atol=1e-12)
    assert_allclose(diag, np.diag(full), rtol=1e-12)


@for_each(CASES)
def test_matrix_is_positive_semidefinite_on_crowded_inputs(case):
    inputs = np.random.default_rng(0).uniform(0, 4, (60, 2))
    eigenvalues = np.linalg.eigvalsh(evaluate(case.kernel()(np.r_[inputs, inputs + 1e-7])))
    assert eigenvalues[0] > -1e-13 * eigenvalues[-1]


@for_each(CASES)
def test_gradients_at_ties_match_differences_of_the_oracle(case):
    weights = np.random.default_rng(1).normal(size=(len(X), len(X)))
    inputs = pytensor.shared(X)
    symbols = {name: pytensor.shared(np.asarray(v)) for name, v in case.parameters.items()}
    cost = pt.sum(weights * case.kernel(**symbols)(inputs))
    by_input, *by_parameter = evaluate(pytensor.grad(cost, [inputs, *symbols.values()]))

    expected = central_differences(lambda moved: np.sum(weights * case.matrix(moved)), X)
    assert_allclose(by_input, expected, rtol=1e-5, atol=1e-6)
    for (name, value), gradient in zip(case.parameters.items(), by_parameter, strict=True):
        expected = central_differences(
            lambda moved, name=name: np.sum(weights * case.matrix(X, **{name: moved})), value
        )
        assert_allclose(gradient, expected, rtol=1e-6, atol=1e-7, err_msg=name)


@for_each([case for case in CASES if case.parameters])
@pytest.mark.parametrize("kind", [pmgp.ConjugateGP, pm.gp.Marginal])
def test_gradients_survive_pymcs_rewrites_of_a_model(case, kind):
    y, names = np.sin(X.sum(axis=1)), list(case.parameters)
    with pm.Model() as model:
        random = {
            name: pm.Normal(name, v, 1e-3 * np.abs(v) + 1e-9) for name, v in case.parameters.items()
        }
        kind(cov_func=case.kernel(**random)).marginal_likelihood("y", X, y, 0.3, jitter=0)
    gradients = pytensor.grad(rewrite_pregrad(model.observedlogp), model.value_vars)
    found = pytensor.function(model.value_vars, gradients, mode=QUICK)(*case.parameters.values())
    for name, gradient in zip(names, found, strict=True):

        def likelihood(moved, name=name):
            K = case.matrix(X, **{name: moved}) + 0.09 * np.eye(len(X))
            return stats.multivariate_normal.logpdf(y, cov=K)

        expected = central_differences(likelihood, case.parameters[name])
        assert_allclose(gradient, expected, rtol=1e-6, atol=1e-7, err_msg=name)


@for_each(CASES)
def test_marginal_gives_the_normal_log_density_after_pickling(case):
    y, kernel = np.sin(X.sum(axis=1)), cloudpickle.loads(cloudpickle.dumps(case.kernel()))
    with pm.Model() as model:
        gp = pm.gp.Marginal(cov_func=2.0 * kernel + 0.5)
        gp.marginal_likelihood("y", X, y, sigma=0.3, jitter=0)
    covariance = 2 * case.matrix(X) + 0.5 + 0.09 * np.eye(len(X))
    assert_allclose(evaluate(model.logp()), stats.multivariate_normal.logpdf(y, cov=covariance))


@for_each([case for case in CASES if case.has_density])
def test_hsgp_rebuilds_the_kernel_from_its_spectral_density(case):
    kernel = case.kernel()
    m, half_width = ([4000], [40.0]) if kernel.n_dims == 1 else ([120, 120], [12.0, 12.0])
    with pm.Model():
        gp = pm.gp.HSGP(m=m, L=half_width, cov_func=1.0 * kernel)
        with pytensor.config.change_flags(mode=INTERPRET):
            basis, sds = evaluate(list(gp.prior_linearized(X)))
    # The variance beyond the last frequency is 3e-3 for ν = 1/2 and less for the others.
    assert_allclose(basis * sds**2 @ basis.T, case.matrix(X), atol=4e-3)


@for_each([case for case in CASES if case.solver == "low_rank"])
def test_basis_and_weight_factor_make_up_the_features(case):
    kernel = case.kernel()
    basis, factor, features = evaluate(
        [kernel.basis(X), kernel.weight_factor(), kernel.features(X)]
    )
    assert factor.shape == (basis.shape[1],) * factor.ndim
    assert_allclose(basis @ (np.diag(factor) if factor.ndim == 1 else factor), features)
    assert kernel.names is None or len(kernel.names) == basis.shape[1]


@for_each([case for case in CASES if isinstance(case.kernel(), cov.Composite)])
def test_expansion_is_the_same_kernel(case):
    # PyMC's Cosine adds 1e-12 under its square root.
    assert_allclose(evaluate(case.kernel().expand()(X, XS)), case.matrix(X, XS), atol=1e-9)


def test_latent_samples_a_sum_of_all_kernels():
    one_of_each = {type(case.kernel()): case for case in CASES}
    fixed = reduce(operator.add, [case.kernel() for case in one_of_each.values()])
    with pm.Model():
        nu = pm.LogNormal("nu", 0.5, 0.3)
        f = pm.gp.Latent(cov_func=0.02 * fixed + cov.Matern(2, nu, 1.0)).prior("f", X[1:])
        pm.Poisson("y", pm.math.exp(f), observed=[1, 40, 3, 2, 1])
        draws = pm.sample(100, tune=100, chains=1, random_seed=1, progressbar=False, quiet=True)
    assert abs(draws.posterior["f"].values[0, :, 1].mean() - np.log(40)) < 0.3
    assert 0.15 < np.log(draws.posterior["nu"].values).std() < 0.5
