import mpmath
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pmgp.cov import Matern
from pmgp.cov.matern import matern_correlation, matern_correlation_tensor, matern_with_slopes
from tests.cov.cases import X, evaluate, matern

SQUARES = np.array([1e-300, 1e-60, 1e-18, 1e-8, 1e-3, 0.3, 1.0, 7.0, 100.0, 1000.0])


def exact(nu, square):
    nu = mpmath.mpf(nu)
    z = mpmath.sqrt(2 * nu * square)
    return 2 ** (1 - nu) / mpmath.gamma(nu) * z**nu * mpmath.besselk(nu, z)


def exact_slope(nu, square):
    z = mpmath.sqrt(2 * mpmath.mpf(nu) * square)
    return (
        -nu / z * exact(nu, square) * mpmath.besselk(mpmath.mpf(nu) - 1, z) / mpmath.besselk(nu, z)
    )


@pytest.mark.parametrize("nu", [0.1, 0.3, 0.5, 0.999, 1.0, 1.2, 2.5, 7.3, 19.9, 20.1, 100.0])
@pytest.mark.parametrize("copies", [1, 40], ids=["quadrature", "table"])
def test_value_and_distance_slope_match_mpmath(nu, copies):
    value, _, slope = matern_with_slopes(nu, np.tile(SQUARES, (copies, 1)))
    with mpmath.workdps(30):
        assert_allclose(value[0], [float(exact(nu, s)) for s in SQUARES], rtol=1e-10)
        assert_allclose(slope[0], [float(exact_slope(nu, s)) for s in SQUARES], rtol=1e-10)


@pytest.mark.parametrize("nu", [0.1, 0.9, 3.3, 99.5])
def test_slope_in_nu_matches_mpmath(nu):
    with mpmath.workdps(30):
        expected = [float(mpmath.diff(lambda v, s=s: exact(v, s), nu)) for s in SQUARES[2:8]]
    assert_allclose(matern_with_slopes(nu, SQUARES[2:8])[1], expected, rtol=1e-10, atol=1e-14)


@given(st.floats(-3, 6), st.floats(-40, 6))
def test_table_agrees_with_quadrature_and_never_rises(log_nu, log_square):
    nu, squares = 10**log_nu, 10**log_square * np.linspace(1, 30, 300)
    tabulated = matern_correlation(nu, squares)
    assert_allclose(tabulated, matern_correlation(np.full(300, nu), squares), 1e-10, 1e-300)
    assert np.all(np.diff(tabulated) < 1e-13)


def test_extreme_arguments_give_the_limits():
    assert matern_correlation(0.1, [0.0, 1e300, np.inf]).tolist() == [1, 0, 0]
    assert_allclose(matern_correlation([1e14, 1e300], 2.0), np.exp(-1), rtol=1e-12)
    assert np.all(matern_correlation(1e-300, [1e-300, 1.0, 1e300]) < 1e-290)
    assert np.isnan(
        matern_correlation([0, -1, np.nan, np.inf, 1, 1], [1, 0, 1, 1, -1, np.nan])
    ).all()


def test_density_matches_pymc_in_two_dimensions():
    ours, theirs = Matern(2, 2.5, [0.7, 2.1]), pm.gp.cov.Matern52(2, [0.7, 2.1])
    densities = evaluate([ours.power_spectral_density(X), theirs.power_spectral_density(X)])
    assert_allclose(*densities, rtol=1e-6)  # PyMC's constants are in single precision


def test_wrapped_periodic_accepts_it():
    kernel = pm.gp.cov.WrappedPeriodic(Matern(1, 0.8, 0.7), period=3.0)
    expected = matern(0.8, np.sin(np.pi * (X[:, :1] - X[:, 0]) / 3) / 0.7)
    assert_allclose(evaluate(kernel(X[:, :1])), expected, rtol=1e-12)


@pytest.mark.parametrize(("nu", "lag"), [(2.5, 0.0), (1.3, 0.0), (1.3, 0.6), (0.7, 0.6), (1, 2.0)])
def test_second_derivative_in_the_inputs_is_right(nu, lag):
    s = pytensor.shared(np.array(lag))
    curvature = pytensor.grad(pytensor.grad(Matern(1, nu, 1.0)(s[None], [0.0])[0, 0], s), s)
    expected = mpmath.diff(lambda r: exact(nu, r * r), lag, 2) if lag else -nu / (nu - 1)
    assert_allclose(evaluate(curvature), float(expected), rtol=1e-10)


def test_tensor_function_broadcasts_nu_with_its_gradient():
    nu, squares = pytensor.shared(np.array([0.6, 2.2])), np.array([[0.5], [2.0], [3.0]])
    gradient = evaluate(pytensor.grad(matern_correlation_tensor(nu, squares).sum(), nu))
    up, down = (matern(nu.get_value() + h, np.sqrt(squares)) for h in (1e-6, -1e-6))
    assert_allclose(gradient, (up - down).sum(axis=0) / 2e-6, rtol=1e-6)


@pytest.mark.filterwarnings("error:Numba will use object mode")
@pytest.mark.parametrize("mode", ["NUMBA", "JAX"])
def test_compiled_value_and_gradient_match_numpy(mode):
    if mode == "JAX":
        pytest.importorskip("jax")
        import pmgp.cov._jax  # noqa: F401
    nu, squares = pt.scalar(), pt.matrix()
    value = matern_correlation_tensor(nu, squares.T).T
    outputs = [value, *pytensor.grad(value.sum(), [nu, squares])]
    results = pytensor.function([nu, squares], outputs, mode=mode)(1.7, X)
    value, by_nu, by_distance = matern_with_slopes(1.7, X)
    for result, expected in zip(results, [value, by_nu.sum(), by_distance], strict=True):
        assert_allclose(result, expected, rtol=1e-13)


def test_jax_differentiates_the_op_itself():
    jax = pytest.importorskip("jax")
    from pmgp.cov._jax import _matern

    gradient = jax.grad(lambda nu, squares: _matern(nu, squares)[0].sum(), (0, 1))(1.7, X)
    _, by_nu, by_distance = matern_with_slopes(1.7, X)
    assert_allclose(gradient[0], by_nu.sum())
    assert_allclose(gradient[1], by_distance)
