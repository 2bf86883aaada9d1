"""Users' own means and features, and the variance that an approximation leaves out."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pmgp
from tests.oracle import QUICK, Kernels, logp_and_gradient

C, K = pm.gp.cov, Kernels()
X = np.linspace(1, 10, 12)[:, None]
Y, SMOOTH = np.sin(X[:, 0]), K.radial("Matern32", 2.0)
PLAIN = pmgp.ConjugateGP(cov_func=SMOOTH.pymc).condition(X, Y, 0.1)


def with_mean(mean):
    """Return a posterior that is `PLAIN` plus the mean function."""
    y = Y + pt.as_tensor(mean(X)).eval(mode=QUICK)
    return pmgp.ConjugateGP(mean_func=mean, cov_func=SMOOTH.pymc).condition(X, y, 0.1)


@pytest.mark.parametrize(
    "function",
    [
        lambda X: X - X.mean(),
        lambda X: X / X.max(),
        lambda X: X - X[0],
        lambda X: X.cumsum(axis=0),
        lambda X: X / X.shape[0],
        lambda X: stats.rankdata(np.asarray(X, float), axis=0),
        lambda X: (X > 5) * (X - X.mean()),
    ],
)
@pytest.mark.parametrize("role", ["phi", "mean_func", "warp_func"])
def test_a_function_of_other_rows_is_refused_when_the_model_is_built(function, role):
    options = {
        "phi": lambda: {"cov_func": pmgp.cov.Features(1, function, 1.0)},
        "mean_func": lambda: {"cov_func": SMOOTH.pymc, "mean_func": lambda X: function(X)[:, 0]},
        "warp_func": lambda: {
            "cov_func": C.WarpedInput(1, SMOOTH.pymc, lambda X: function(X.eval(mode=QUICK)))
        },
    }
    with pm.Model(), pytest.raises(ValueError, match=f"{role} gives a row another value"):
        pmgp.ConjugateGP(**options[role]()).marginal_likelihood("y", X, Y, 0.1)


def test_a_mean_with_a_value_for_each_row_fits_but_does_not_predict():
    gp = pmgp.ConjugateGP(mean_func=pm.gp.mean.Constant(X[:, 0]), cov_func=SMOOTH.pymc)
    post = gp.condition(X, Y + X[:, 0], 0.1)
    assert post.log_evidence() == pytest.approx(PLAIN.log_evidence())
    with pytest.raises(ValueError, match="mean_func holds values for the rows of X"):
        post.predict(X + 1)


def test_a_numpy_mean_integrates_and_its_slope_is_refused_by_name():
    post = with_mean(lambda X: np.interp(X[:, 0], [0, 3, 12], [0, 3, 3]))
    with pytest.warns(UserWarning, match="breaks="):
        found = post.integral(2, 5)
    for area in (found, post.integral(2, 5, breaks=[])):
        assert_allclose(area["mean"], PLAIN.integral(2, 5)["mean"] + 8.5, rtol=1e-10)
    with pytest.raises(ValueError, match="mean_func uses calls that PyTensor cannot trace"):
        post.derivative().predict([3.5])


def test_a_mean_that_traces_wrongly_is_not_differentiated():
    post = with_mean(lambda X: X[:, 0] * (1 + (np.asarray(X).ndim == 2)))
    with pytest.raises(ValueError, match="mean_func"):
        post.derivative().predict([3.5])


BUMPS = {
    "normal": (lambda m, u: m.exp(-(u**2) / 2), np.sqrt(2 * np.pi)),
    "box": (lambda m, u: 1.0 * (abs(u) < 1), 2.0),
    "tent": (lambda m, u: m.maximum(1 - abs(u), 0), 1.0),
    "two steps": (lambda m, u: m.tanh(u + 1) - m.tanh(u - 1), 4.0),
}


@pytest.mark.parametrize("width", [1e-2, 1e-4])
@pytest.mark.parametrize("name", BUMPS)
def test_quadrature_finds_a_narrow_bump(name, width):
    shape, area = BUMPS[name]
    expected = PLAIN.integral(0, [3, 10])["mean"] + [0, area]
    traced = with_mean(lambda X: shape(pt, (X[:, 0] - 3.7123) / width) / width)
    assert_allclose(traced.integral(0, [3, 10])["mean"], expected, rtol=1e-8)
    plain = with_mean(lambda X: shape(np, (np.asarray(X, float)[:, 0] - 3.7123) / width) / width)
    assert_allclose(plain.integral(0, [3, 10], breaks=[])["mean"], expected, rtol=1e-8)


def test_break_points_find_a_bump_that_no_scan_would():
    def bump(X):
        return stats.norm.pdf(np.asarray(X, float)[:, 0], 3.7123, 1e-7)

    found = with_mean(bump).integral(0, 1000, breaks=[3.7123])["mean"]
    assert_allclose(found, PLAIN.integral(0, 1000)["mean"] + 1, rtol=1e-6)
    with pytest.raises(ValueError, match="breaks"):
        with_mean(bump).integral(0, 10, breaks=[np.nan])


def test_a_narrow_feature_has_its_weights_integral():
    bump = pmgp.cov.Features(1, lambda X: pt.exp(-(((X - 4.2) / 1e-4) ** 2)), 9.0)
    found = pmgp.ConjugateGP(cov_func=bump).condition(X, Y, 0.1).integral(0, 10)
    assert found["sd"].item() == pytest.approx(3e-4 * np.sqrt(np.pi), rel=1e-8)


def test_a_short_kernel_of_the_users_own_is_integrated_or_refused():
    short = pmgp.cov.from_function(lambda x, y: pt.exp(-pt.sum((x - y) ** 2) / 2e-4), 1)
    found, expected = (
        pmgp.ConjugateGP(cov_func=kernel).condition(X, Y, 0.1).integral(0, 5)
        for kernel in (short, C.ExpQuad(1, ls=0.01))
    )
    assert_allclose(found.to_dataarray(), expected.to_dataarray(), rtol=1e-7)


@pytest.mark.parametrize(("order", "expected"), [(1, 2.0), (2, -6.0), (3, 0.0)])
def test_powers_have_slopes_at_zero(order, expected):
    weights, powers = np.array([1.0, 2, -3]), lambda X: X ** np.arange(3)
    gp = pmgp.ConjugateGP(cov_func=pmgp.cov.Features(1, powers, 1e8))
    for post in (
        gp.condition(X, powers(X) @ weights, 1e-3),
        pmgp.ConjugateGP(mean_func=lambda X: powers(X) @ weights).condition(X, Y, 1),
    ):
        assert_allclose(post.derivative(order=order).predict([0])["mean"], expected, atol=1e-8)


def test_a_vague_line_on_dates_keeps_its_digits_beside_a_dense_kernel():
    t = 19723 + 30 * X
    # Whitening by the well-conditioned part leaves a ridge regression, which QR solves.
    L = np.linalg.cholesky(K.radial("ExpQuad", 40.0)(t) + 0.01 * np.eye(12))
    W, u = 100 * np.linalg.solve(L, t ** np.arange(2)), np.linalg.solve(L, Y)
    R = np.linalg.qr(np.block([[W, u[:, None]], [np.eye(2, 3)]]), mode="r")
    pivots = np.r_[np.diag(L), np.diag(R)[:2]]
    expected = -(R[2, 2] ** 2) / 2 - np.log(np.abs(pivots)).sum() - 6 * np.log(2 * np.pi)
    kernel = pmgp.cov.Features(1, lambda X: X ** np.arange(2), 1e4) + C.ExpQuad(1, ls=40)
    with pm.Model() as model:
        gp = pmgp.ConjugateGP(cov_func=kernel)
        gp.marginal_likelihood("y", t, Y, pm.Normal("sigma", 1))
    assert gp.posterior({"sigma": 0.1}).log_evidence() == pytest.approx(expected, abs=1e-8)
    assert logp_and_gradient(model)(0.1)[0] == pytest.approx(expected, abs=1e-8)
