import math

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from pmgp import cov
from tests.cov.cases import X, evaluate


@pytest.mark.parametrize(
    "kernel",
    [
        pm.gp.cov.Matern12(2, ls=1.0),
        pm.gp.cov.WhiteNoise(0.1),
        1e-12 * cov.Matern(2, 0.4, 1.0) + 1e-12 * cov.Features(2, None),
    ],
)
def test_valid_kernels_pass_every_check(kernel):
    report = cov.check(kernel, X)
    assert report and not report.skipped and report.witness is None


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_cosine_in_two_dimensions_fails_with_a_witness(scale):
    report = cov.check(scale * pm.gp.cov.Cosine(2, ls=1.0), X)
    K = scale * np.cos(2 * np.pi * np.linalg.norm(X[:, None] - X, axis=-1))
    assert not report and list(report.problems) == ["positive_semidefinite"]
    assert report.min_eigenvalue < 0
    assert_allclose(report.witness @ K @ report.witness, report.min_eigenvalue)


def test_asymmetry_is_flagged():
    kernel = cov.from_function(lambda x, y: 5 + pt.sum(x - y), 2)
    assert list(cov.check(kernel, X).problems) == ["symmetric"]


def test_a_diagonal_that_disagrees_is_flagged():
    class Doubled(pm.gp.cov.ExpQuad):
        def full(self, X, Xs=None):
            return 2 * super().full(X, Xs)

    assert "diag gives 1 for row 0, but full gives 2" in repr(cov.check(Doubled(2, ls=1.0), X))


def test_a_square_root_at_zero_distance_is_flagged_by_name():
    with pm.Model():
        ls, eta = pm.HalfNormal("ls"), pm.HalfNormal("eta")
    kernel = cov.from_function(lambda x, y: eta * pt.exp(-pt.sqrt(pt.sum((x - y) ** 2) / ls)), 2)
    report = cov.check(kernel, X, point={"ls": 1.0, "eta": 2.0})
    assert list(report.problems) == ["gradients"]
    assert "in X, ls is not finite" in report.problems["gradients"]


def test_nan_is_flagged():
    assert "finite" in cov.check(cov.from_function(lambda x, y: (x - y) / (x - y), 1), [0]).problems


def test_a_gradient_that_does_not_exist_is_reported_as_skipped():
    report = cov.check(cov.Features(1, lambda X: np.vander(X[:, 0], 2)), [0.0, 1.0])
    assert report.ok and list(report.skipped) == ["gradients"]


@pytest.mark.parametrize(
    "k", [lambda x, y: math.exp(-abs(x[0] - y[0])), lambda x, y: 1.0 * (x[0] == y[0])]
)
def test_a_function_that_does_not_trace_is_refused(k):
    with pytest.raises(TypeError, match=r"pytensor\.tensor"):
        cov.from_function(k, 1)


def test_a_function_of_numpy_ufuncs_or_a_constant_works():
    kernel = cov.from_function(lambda x, y: np.exp(-abs(x - y)), 2, active_dims=[1])
    assert_allclose(evaluate(kernel(X)), np.exp(-np.abs(X[:, 1:] - X[:, 1])))
    assert_allclose(evaluate(cov.from_function(lambda x, y: 2, 2)(X)), np.full((6, 6), 2))
