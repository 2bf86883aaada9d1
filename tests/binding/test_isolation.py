"""Nothing is shared: with the user's objects, a second model or a second thread."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pmgp
from tests.oracle import QUICK, Kernels, Oracle, assert_draws_follow, logp_and_gradient

C, K = pm.gp.cov, Kernels()
X, XNEW = np.arange(10.0)[:, None], np.array([[4.4], [11.0]])
Y = np.sin(2 * X[:, 0])


def answers(post):
    found = post.predict(XNEW), post.integral(0, 2, breaks=[]), post.leave_one_out()
    return np.concatenate([each.to_dataarray().values.ravel() for each in found])


def wave(X, period):
    return pt.sin(X / period)


@pytest.mark.parametrize(
    "options",
    [
        lambda a: {"cov_func": C.Matern32(1, ls=a)},
        lambda a: {"cov_func": C.Matern32(1, ls=pt.as_tensor(a))},
        lambda a: {"cov_func": pmgp.cov.Matern(1, 0.8, a)},
        lambda a: {"cov_func": C.Linear(1, c=a)},
        lambda a: {"cov_func": pmgp.cov.Features(1, None, a)},
        lambda a: {"cov_func": pmgp.cov.Features(1, lambda X: wave(X, a), 1.0)},
        lambda a: {"cov_func": pmgp.cov.Features(1, partial(wave, period=a), 1.0)},
        lambda a: {"cov_func": C.WarpedInput(1, C.ExpQuad(1, ls=1), lambda X, a: X / a, a)},
        lambda a: {"cov_func": pmgp.cov.InducingPoints(C.ExpQuad(1, ls=3), a)},
        lambda a: {"cov_func": C.Matern32(1, ls=1), "mean_func": pm.gp.mean.Linear(a)},
        lambda a: {"cov_func": C.Matern32(1, ls=1), "mean_func": lambda X: X @ a},
    ],
)
def test_editing_an_array_afterwards_changes_no_posterior(options):
    array = np.array([1.5])
    post = pmgp.ConjugateGP(**options(array)).condition(X, Y, 0.1)
    array[:] = 5
    expected = answers(pmgp.ConjugateGP(**options(np.array([1.5]))).condition(X, Y, 0.1))
    assert_allclose(answers(post), expected, rtol=1e-12)


def test_posteriors_made_in_a_loop_keep_their_own_values():
    posts = []
    for period in (0.5, 2.0):
        kernel = pmgp.cov.Features(1, lambda X: wave(X, period), 1.0)  # noqa: B023
        posts.append(pmgp.ConjugateGP(cov_func=kernel).condition(X, Y, 1e-4))
    assert_allclose(posts[0].predict(XNEW)["mean"], np.sin(2 * XNEW[:, 0]), rtol=1e-6)


def test_a_change_that_cannot_be_copied_is_refused():
    settings = SimpleNamespace(period=0.5)
    kernel = pmgp.cov.Features(1, lambda X: wave(X, settings.period), 1.0)
    post = pmgp.ConjugateGP(cov_func=kernel).condition(X, Y, 0.1)
    settings.period = 2.0
    for ask in (post.predict, post.derivative().band, post.draw, partial(post.integral, 0)):
        with pytest.raises(ValueError, match="phi gives other values"):
            ask(XNEW)


def test_editing_the_trace_the_data_the_kernel_or_a_result_changes_no_posterior():
    frame, y = pd.DataFrame({"t": X[:, 0].copy()}), pd.Series(Y, copy=True)
    with pm.Model():
        kernel = C.Matern32(1, ls=pm.HalfNormal("ls") * pm.Data("unit", 1.0))
        gp = pmgp.ConjugateGP(cov_func=kernel)
        gp.marginal_likelihood("y", frame, y, pm.Data("sd", 0.1))
        idata = az.from_dict({"posterior": {"ls": np.array([[1.0, 2.0]])}})
        post = gp.posterior(idata)
        before = answers(post)
        pm.set_data({"unit": 3.0, "sd": 2.0})
    idata.posterior["ls"].values[:], frame.iloc[:], y.iloc[:], kernel.ls = 9, 9.0, 9.0, 9.0
    for result in (post.data, post.leave_one_out()["mean"]):
        result.values[:], result["t"].values[:] = 9, 9
    assert_allclose(answers(post), before, rtol=0)
    assert_allclose(post.data["t"], X[:, 0])


def test_a_second_model_of_the_same_form_uses_nothing_of_the_first():
    for harmonics, rows in ((1, X), (4, X[::-1] / 3)):
        kernel = pmgp.cov.Fourier(1, 2.3, harmonics=harmonics) * C.Matern32(1, ls=3.0)
        with pm.Model() as model:
            gp = pmgp.ConjugateGP(cov_func=kernel)
            y = gp.marginal_likelihood("y", rows, Y, 0.1)
            f = gp.conditional("f", XNEW, shape=(3000, 2))
        oracle = Oracle(lambda A, B=None, k=kernel: k(A, B).eval(mode=QUICK), rows, Y, 0.1)
        many = pm.distributions.shape_utils.change_dist_size(y, 3000)
        # Compiled graphs find their Ops by a key, which equal forms share.
        ys, fs = pm.draw([many, f], random_seed=1, mode="NUMBA")
        assert_draws_follow(ys, np.zeros(10), oracle.K)
        assert_draws_follow(fs, *oracle.predict(XNEW))
        density = model.observedlogp.eval()
        assert density == pytest.approx(oracle.log_evidence())


@pytest.fixture
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("solver", ["dense", "auto"])
def test_threads_share_a_posterior_safely(solver, restless_threads):
    two, rng = Kernels(2), np.random.default_rng(0)
    rows, y = np.column_stack([rng.uniform(0, 7, 30), np.arange(30) % 3]), rng.normal(size=30)
    curve, sizes = two.radial("Matern32", 1.0), rng.uniform(0.1, 1, 40)
    with pm.Model():
        kappa, W = pm.HalfNormal("b") * np.array([1, 2, 3]), np.array([[1], [-1], [0.5]])
        outputs = C.Coregion(2, W=W, kappa=kappa, active_dims=[1])
        gp = pmgp.ConjugateGP(cov_func=curve.pymc * outputs, solver=solver)
        gp.marginal_likelihood("y", rows, y, 0.1)
    post = gp.posterior(xr.Dataset({"b": (("chain", "draw"), [sizes])}))
    starts = [0, 5, 10, 15]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda i: post.predict(rows[i : i + 5], per_draw=True), starts))
    oracles = [Oracle(curve * two.coregion(1.0, b, 1), rows, y, 0.1) for b in sizes]
    expected = [oracle.predict(rows[:20])[0] for oracle in oracles]
    assert_allclose(xr.concat(found, "point")["mean"][0], expected, atol=1e-9)


@pytest.mark.parametrize("name", ["Matern32", "ExpQuad"])
def test_threads_may_score_models_of_one_form(name, restless_threads):
    def evidence(shift):
        with pm.Model() as model:
            gp = pmgp.ConjugateGP(cov_func=K.radial(name, pm.Normal("ls", 1)).pymc)
            gp.marginal_likelihood("y", X * shift, Y, 0.1)
        return logp_and_gradient(model)

    functions = [evidence(shift) for shift in (1, 2, 3)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda f: [f(ls)[0] for ls in range(1, 30)], functions))
    expected = [
        [Oracle(K.radial(name, ls), X * shift, Y, 0.1).log_evidence() for ls in range(1, 30)]
        for shift in (1, 2, 3)
    ]
    assert_allclose(found, expected, rtol=1e-8)
