import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose

from pmgp.cov import Brownian, HilbertSpace, InducingPoints, Matern
from tests.cov.cases import CASES, FAR, X, evaluate, lag

GRID = np.linspace(0, 4, 30)


@pytest.mark.parametrize(("name", "variance"), [("HilbertSpace", 1), ("InducingPoints", 2)])
@pytest.mark.parametrize("shift", [0.0, FAR])
def test_reported_error_is_the_largest_relative_gap_at_the_point(name, variance, shift):
    [case] = [case for case in CASES if case.name == name]
    with pm.Model():
        kernel = case.kernel(shift, ls=pm.HalfNormal("ls"))
    gap = case.matrix(X, ls=0.5) / variance - np.exp(-0.5 * (lag(X, X) / 0.5) ** 2)
    assert_allclose(kernel.approximation_error(X + shift, {"ls": 0.5}), np.abs(gap).max())
    with pytest.raises(ValueError, match="no value: ls"):
        kernel.approximation_error(X + shift)


def test_error_covers_rows_past_the_first_block():
    kernel = InducingPoints(Brownian(1), [1.0])
    assert_allclose(kernel.approximation_error(np.r_[np.ones(1100), 4.0]), 3 / 4)


def test_hilbert_space_converges_on_two_columns_and_flags_a_tight_domain():
    exact = pm.gp.cov.ExpQuad(2, ls=[1.0, 0.6])
    assert HilbertSpace(exact, [40, 50], [(-4, 8), (-3, 6)]).approximation_error(X) < 1e-10
    assert HilbertSpace(exact, [40, 50], [(0, 4), (0, 4)]).approximation_error(X) > 0.5


def test_hilbert_space_gradient_survives_a_density_that_underflows():
    ls = pytensor.shared(np.array(1.0))
    value = HilbertSpace(pm.gp.cov.ExpQuad(1, ls=ls), 500, (-10, 10))([0.0], [1.0])[0, 0]
    assert_allclose(evaluate(pytensor.grad(value, ls)), np.exp(-0.5))


def test_crowded_and_repeated_inducing_points_need_no_jitter():
    Xu = np.repeat(np.linspace(0, 4, 100), 2)
    assert InducingPoints(1e12 * pm.gp.cov.ExpQuad(1, ls=1.0), Xu).approximation_error(GRID) < 1e-11


def test_inducing_points_at_the_data_are_exact():
    assert InducingPoints(Matern(1, 0.8, 1.0), GRID).approximation_error(GRID) < 1e-13
