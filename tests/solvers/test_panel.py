"""Groups on common inputs: the quick route, and the one that takes over when digits are short."""

import mpmath
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pmgp
from pmgp.solvers.grouped.shared import Shared
from tests.oracle import Kernels, Oracle, logp_and_gradient, slopes
from tests.solvers.routes import ROUTES, THETA


@pytest.fixture
def general_runs(monkeypatch):
    runs, start = [], Shared.__init__
    monkeypatch.setattr(Shared, "__init__", lambda *args: runs.append(1) or start(*args))
    return runs


@pytest.mark.parametrize("name", ["shared + groups", "equal groups", "all three"])
@pytest.mark.parametrize("by_row", [False, True])
def test_replicates_with_gaps_and_noise_by_row_match_the_oracle(name, by_row, general_runs):
    route = ROUTES[name]
    rows = np.arange(len(route.X))
    y = np.stack([route.y, np.cos(3 * route.y), np.where(rows == 4, np.nan, route.y**2)])
    point = np.r_[THETA, 0.3 + 0.1 * np.sin(rows) if by_row else 0.3]
    with pm.Model() as model, pytest.warns(pmgp.MissingDataWarning):
        t = pm.Normal("t", point, 0.001)
        gp = route.gp(route.kernel(t[:6]))
        gp.marginal_likelihood("y", route.X, y, t[6:] if by_row else t[6])

    def expected(t):
        kernel, sigma, seen = route.kernel(t[:6]), t[6:] * np.ones(len(rows)), rows != 4
        gapped = Oracle(kernel, route.X[seen], y[2, seen], sigma[seen])
        return Oracle(kernel, route.X, y[:2], sigma).log_evidence() + gapped.log_evidence()

    general_runs.clear()
    value, gradient = logp_and_gradient(model)(point)
    assert not general_runs
    assert value == pytest.approx(expected(point), rel=1e-10)
    assert_allclose(gradient, slopes(expected, point), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("count", [3, 40])
def test_blocks_that_are_halved_for_inversion_match_the_oracle(count):
    rng = np.random.default_rng(count)
    schedules = [rng.choice(np.arange(75) / 10, size, False) for size in (70, 33, 50)]
    X = np.array([[time, g] for g in range(count) for time in schedules[g % 3][: 75 - g // 3 * 5]])
    X = X[:420]
    route, y = ROUTES["equal groups"], np.sin(X.sum(axis=1))
    with pm.Model() as model:
        kernel = route.kernel(pm.Normal("t", THETA, 0.001)).pymc
        pmgp.ConjugateGP(cov_func=kernel).marginal_likelihood("y", X, y, 0.3)
    expected = slopes(lambda t: Oracle(route.kernel(t), X, y, 0.3).log_evidence(), THETA, 1e-4)
    assert_allclose(logp_and_gradient(model)(THETA)[1], expected, rtol=1e-6, atol=1e-6)


def in_forty_digits(X, y, logs):
    eta, ell, tau, rho, sigma = map(mpmath.exp, logs)

    def k(i, j):
        s, lag = mpmath.sqrt(3) * abs(X[i, 0] - X[j, 0]) / ell, X[i, 0] - X[j, 0]
        own = tau**2 * mpmath.exp(-((lag / rho) ** 2) / 2) * int(X[i, 1] == X[j, 1])
        return eta**2 * (1 + s) * mpmath.exp(-s) + own + sigma**2 * (i == j)

    K = mpmath.matrix([[k(i, j) for i in range(len(X))] for j in range(len(X))])
    return -(mpmath.fdot(y, mpmath.lu_solve(K, y)) + mpmath.log(mpmath.det(2 * mpmath.pi * K))) / 2


@pytest.mark.parametrize(
    ("eta", "tau", "quick"),
    [
        (1, 1, True),
        (100, 0.01, True),
        (200, 200, True),
        (1, 250, True),
        (1e4, 1, False),
        (1, 3e3, False),
    ],
)
def test_six_digits_hold_on_both_sides_of_the_handover(eta, tau, quick, general_runs):
    X = np.array([[time / 2, g] for g in range(3) for time in range(8) if time != g])
    k, logs = Kernels(2), np.log([eta, 5.0, tau, 6.0, 1.0])
    y = eta * np.sin(X[:, 0] / 4) + tau * np.cos(X[:, 1] + X[:, 0] / 5) + np.cos(9 * X.sum(axis=1))
    with pm.Model() as model:
        t = pm.math.exp(pm.Normal("logs", logs, 0.001))
        own = k.by_group(k.radial("ExpQuad", t[3]), 1) * t[2] ** 2
        gp = pmgp.ConjugateGP(cov_func=(k.radial("Matern32", t[1]) * t[0] ** 2 + own).pymc)
        gp.marginal_likelihood("y", X, y, t[4])
    general_runs.clear()
    value, gradient = logp_and_gradient(model)(logs)
    assert bool(general_runs) != quick
    with mpmath.workdps(40):
        at = mpmath.matrix(logs)
        exact = in_forty_digits(X, y, at)
        steps = (in_forty_digits(X, y, at + 1e-14 * mpmath.eye(5)[:, j]) for j in range(5))
        by_logs = [float((each - exact) / 1e-14) for each in steps]
    assert value == pytest.approx(float(exact), rel=1e-8)
    assert_allclose(gradient, by_logs, rtol=1e-6, atol=1e-6)
