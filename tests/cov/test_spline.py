import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, interpolate

import pmgp
from pmgp.cov import Spline

KNOTS = np.array([0, 0.5, 1.5, 3, 4, 6.5, 10])
ROWS = np.arange(1, 41)
X = 10 * (ROWS * 0.6180339887 % 1) ** 2
Y = np.sin(X) + 0.3 * np.cos(37 * ROWS)
NEW = np.array([-1, 0.2, 2, 5, 9, 12])
# From mgcv 1.8-41: gam(y ~ s(x, bs="cr", k=7), knots=list(x=KNOTS), sp=2, scale=0.09), which
# divides the penalty by S.scale.
S_SCALE, EDF = 13.1127846997949, 6.12194707139378
FIT = [-1.12786221907869, 0.199203833997743, 0.875331978308027]
FIT += [-0.859535056892765, 0.475455291137223, -0.8226168468825]
SE = [0.43963726901291, 0.0893818267308212, 0.112417759735192]
SE += [0.115415729253071, 0.158984009639534, 0.593020069873011]


def kernel(vague):
    line = pm.gp.cov.Constant(vague) + vague * pm.gp.cov.Linear(1, 0)
    return 0.09 * S_SCALE / 2 * Spline(1, KNOTS) + line


@pytest.fixture(scope="module")
def post():
    return pmgp.ConjugateGP(cov_func=kernel(1e8)).condition(X, Y, 0.3)


def test_it_gives_the_fit_and_the_standard_errors_of_mgcv(post):
    found = post.predict(NEW)
    np.testing.assert_allclose(found["mean"], FIT, atol=1e-6, rtol=0)
    np.testing.assert_allclose(found["sd"], SE, atol=1e-6, rtol=0)
    assert post.summary()["edf", "mean"].drop("noise").sum() == pytest.approx(EDF, abs=1e-5)


def test_it_has_derivatives_and_integrals(post):
    curve = interpolate.CubicSpline(KNOTS, post.predict(KNOTS)["mean"], bc_type="natural")
    for order in (1, 2):
        slopes = post.derivative(order=order).predict(NEW)["mean"]
        np.testing.assert_allclose(slopes, curve(NEW.clip(0, 10), order), atol=1e-7)
    assert post.integral(0.2, 9)["mean"].item() == pytest.approx(curve.integrate(0.2, 9), abs=1e-7)


def test_it_works_in_pymcs_own_gp():
    densities = []
    for kind in (pm.gp.Marginal, pmgp.ConjugateGP):
        with pm.Model() as model:
            kind(cov_func=kernel(1.0)).marginal_likelihood("y", X[:, None], Y, 0.3, jitter=0.0)
        densities.append(model.logp().eval(mode="FAST_COMPILE"))
    assert densities[0] == pytest.approx(densities[1], rel=1e-9)


@settings(max_examples=15)
@given(st.lists(st.floats(0.05, 5), min_size=2, max_size=12), st.floats(-1e3, 1e3))
def test_the_weights_penalty_is_the_integral_of_the_squared_bend(gaps, start):
    knots = start + np.cumsum([0, *gaps])
    values = Spline(1, knots[::-1]).features(knots[:, None]).eval(mode="FAST_COMPILE")
    bend = interpolate.CubicSpline(knots, values, bc_type="natural").derivative(2)
    gram = integrate.quad_vec(lambda x: np.outer(bend(x), bend(x)), *knots[[0, -1]], points=knots)
    np.testing.assert_allclose(gram[0], np.eye(len(knots) - 2), atol=1e-6)
    line = np.polynomial.polynomial.polyfit(knots - start, values, 1)
    np.testing.assert_allclose(line, 0, atol=1e-8 * np.abs(values).max())


@pytest.mark.parametrize("knots", [5, [0, 1], [0, 1, 1, 2], [0, 1, np.nan], np.arange(1001)])
def test_bad_knots_are_refused(knots):
    with pytest.raises(ValueError, match="knots has"):
        Spline(1, knots)
