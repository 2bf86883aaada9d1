import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pmgp.cov import PeriodicSobolev
from tests.cov.cases import evaluate

LAGS = [1e-9, 0.01, 0.3, 0.5, 0.875]


@pytest.mark.parametrize(
    "alpha", [0.501, 0.75, 1, 1.4949, 1.4951, 1.5, 1.5 + 1e-12, 1.5049, 2, 2.5, 2.501, 7.5, 40.2]
)
def test_exact_kernel_matches_the_clausen_function(alpha):
    with mpmath.workdps(40):
        series = [mpmath.clcos(2 * alpha, 2 * mpmath.pi * lag) for lag in LAGS]
        expected = [float(1 + 2 * value) for value in [mpmath.zeta(2 * alpha), *series]]
    values = evaluate(PeriodicSobolev(1, alpha)([0.0, *LAGS], [0.0]))[:, 0]
    assert_allclose(values, expected, rtol=0, atol=1e-13 * expected[0])


@given(st.floats(0.6, 4), st.integers(1, 50))
def test_tail_is_the_largest_error_of_the_cut_series(alpha, n_terms):
    cut, lags = PeriodicSobolev(1, alpha, n_terms=n_terms), np.linspace(0, 1, 20)
    error = evaluate(PeriodicSobolev(1, alpha)(lags, [0.0]) - cut(lags, [0.0]))
    assert_allclose(np.abs(error).max(), cut.tail, rtol=1e-10, atol=1e-12)
