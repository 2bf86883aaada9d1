import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytensor.gradient import NullTypeGradError
from scipy.interpolate import BSpline

import pmgp
from pmgp.cov import Features
from pmgp.graphs.interpreter import evaluate as evaluate_at
from tests.cov.cases import AWKWARD, AWKWARD_POINT, XS, X, awkward_model, evaluate
from tests.oracle import logp_and_gradient

KNOTS = np.r_[[0.1] * 4, 2.0, [4.0] * 4]


def splines(X):
    return BSpline.design_matrix(X[:, 0], KNOTS, 3)


def test_features_reproduce_bayesian_linear_regression():
    prior, y = np.array([[2.0, 0.5], [0.5, 1.0]]), np.cos(X[:, 0])
    weight_cov = np.linalg.inv(np.linalg.inv(prior) + X.T @ X / 0.09)
    kernel = Features(2, None, prior)
    K, cross, new = evaluate([kernel(X), kernel(XS, X), kernel(XS)])
    gain = cross @ np.linalg.inv(K + 0.09 * np.eye(len(X)))
    mean, covariance = gain @ y, new - gain @ cross.T
    assert_allclose(mean, XS @ weight_cov @ X.T @ y / 0.09)
    assert_allclose(covariance, XS @ weight_cov @ XS.T)


@given(st.integers(1, 6), st.integers(0, 6), st.integers(0, 1000))
def test_any_covariance_factors_whatever_its_rank_and_units(size, rank, seed):
    rng = np.random.default_rng(seed)
    root, units = rng.normal(size=(size, rank)), 10 ** rng.uniform(-8, 8, size)
    kernel = Features(size, None, np.outer(units, units) * (root @ root.T))
    factor = evaluate(kernel.weight_factor()) / units[:, None]
    assert_allclose(factor @ factor.T, root @ root.T, atol=1e-12)


def test_gradient_is_right_at_repeated_eigenvalues():
    correlation = pytensor.shared(np.array(0.0))
    kernel = Features(2, None, np.eye(2) + correlation * (1 - np.eye(2)))
    gradient = evaluate(pytensor.grad(kernel(X).sum(), correlation))
    assert_allclose(gradient, 2 * X.sum(axis=0).prod())


def test_an_lkj_factor_and_a_random_feature_map_work():
    with pm.Model(coords={"weight": ["a", "b"]}):
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist())
        rate = pm.HalfNormal("rate", dims="weight")
        kernel = Features(2, lambda X: pt.sin(X * rate), chol=chol, names=["a", "b"])
    L, rates = np.array([[1.0, 0.0], [0.5, 2.0]]), np.array([0.3, 1.1])
    K = evaluate_at(kernel(X), {"chol": L[np.tril_indices(2)], "rate": rates})
    assert_allclose(K, np.sin(X * rates) @ L @ L.T @ np.sin(X * rates).T)


@pytest.mark.parametrize("wrap", [np.asarray, pytensor.shared])
@pytest.mark.parametrize(
    "phi",
    [
        lambda X: np.column_stack([np.ones(len(X)), X[:, 0] ** 2]),
        lambda X: np.vander(X[:, 0], 3),
        lambda X: np.c_[X, np.sin(X)],
        lambda X: X * (X != 2),
        lambda X: np.where(X > 1, X, 0),
    ],
)
def test_a_feature_map_in_numpy_gives_its_numpy_values(phi, wrap):
    assert_allclose(evaluate(Features(2, phi, 3.0)(wrap(X))), 3 * phi(X) @ phi(X).T)


def test_a_map_that_refuses_trial_inputs_works_once_its_width_is_given():
    with pytest.raises(ValueError, match="one variance or one name for each feature"):
        Features(1, splines)
    expected = (splines(X) @ splines(X).T).toarray()
    assert_allclose(evaluate(Features(1, splines, np.ones(5))(X[:, 0])), expected)


def test_differentiating_a_numpy_map_says_how_to_rewrite_it():
    inputs = pt.matrix()
    features = Features(1, lambda X: np.vander(X[:, 0], 3)).features(inputs)
    with pytest.raises(NullTypeGradError, match=r"Write it with pytensor\.tensor"):
        pytensor.grad(features.sum(), inputs)


def test_building_a_kernel_draws_nothing_from_its_priors():
    with pm.Model(coords={"weight": ["a", "b"]}):
        variances = pm.HalfFlat("variances", dims="weight")
    K = evaluate_at(Features(2, None, variances)(X), {"variances": [1.0, 2.0]})
    assert_allclose(K, X * [1, 2] @ X.T)


@pytest.mark.parametrize("kind", [pmgp.ConjugateGP, pm.gp.Marginal])
@pytest.mark.parametrize("name", AWKWARD)
def test_a_models_gradient_is_right_at_repeated_eigenvalues(name, kind):
    model, expected = awkward_model(name, kind)
    assert_allclose(logp_and_gradient(model)(AWKWARD_POINT)[1], expected, rtol=1e-6, atol=1e-8)
