"""The jitter in a sampled f changes no answer, even where the prior is far wider than the noise."""

import mpmath
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from pytensor.graph.replace import graph_replace

import pmgp
from pmgp.graphs.interpreter import interpret, without_compiler

pytestmark = pytest.mark.filterwarnings("error::pmgp.JitterWarning")

C, RNG = pm.gp.cov, np.random.default_rng(0)
LINE = np.linspace(0, 1, 60)[:, None]
GRID = np.stack(np.meshgrid(np.arange(8) / 7, np.arange(7) / 6), axis=-1).reshape(-1, 2)
MAP = RNG.random((60, 2))
# The kernel at a lengthscale, the inputs, and the solver.
ROOTS = {
    "markov": (lambda ls: C.Matern52(1, 10 * ls), LINE, "auto"),
    "two markov": (lambda ls: C.Matern52(1, 10 * ls) + C.Matern52(1, 30 * ls), LINE, "auto"),
    "filter": (lambda ls: C.Matern52(1, 10 * ls) * C.Matern52(1, 20.0), LINE, "auto"),
    "periodic": (lambda ls: C.Periodic(1, 0.37, ls=ls), LINE, "auto"),
    "cholesky": (lambda ls: C.ExpQuad(1, ls), LINE, "auto"),
    "cholesky map": (lambda ls: C.RatQuad(2, 2.0, 3 * ls), MAP, "auto"),
    "grid": (lambda ls: C.ExpQuad(2, 2 * ls), GRID, "auto"),
    "weights": (lambda ls: C.Linear(1, -ls) + C.Constant(1.0), LINE, "auto"),
    "vecchia": (lambda ls: C.ExpQuad(2, 2 * ls), MAP, pmgp.Vecchia(59)),
}


def functions(kernel, X, solver="auto", **options):
    """Return the GP, its model, f(t, z), and the gradients of weights · f in t and z."""
    with pm.Model() as model:
        t = pm.Normal("t", 1.0, 0.01, shape=2)
        gp = pmgp.LatentGP(cov_func=t[0] * kernel(t[1]), solver=solver)
        [f], weights = model.replace_rvs_by_values([gp.prior("f", X, **options)]), pt.dvector()
    gradients = pt.grad(f @ weights, model.value_vars)
    inputs = model.value_vars
    return gp, model, interpret(inputs, f), interpret([*inputs, weights], gradients)


def trace_of(f, t, z):
    values = {"t": [t] * len(z), "f_rotated_": z, "f": [f(t, each) for each in z]}
    arrays = {k: (("chain", "draw", f"{k}_dim_0"), np.array([v])) for k, v in values.items()}
    return xr.Dataset(arrays, {"chain": [0], "draw": np.arange(len(z))})


def matern(nu, ls, x, y):
    p, s = int(nu - 0.5), mpmath.sqrt(2 * nu) * abs(mpmath.mpf(x) - mpmath.mpf(y)) / ls
    terms = (mpmath.binomial(p, i) * mpmath.fac(p + i) * (2 * s) ** (p - i) for i in range(p + 1))
    return mpmath.exp(-s) * sum(terms) / mpmath.fac(2 * p)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_a_materns_root_and_gradient_are_those_of_the_exact_cholesky_factor(nu):
    x, (z, weights) = (
        np.r_[RNG.uniform(0, 5, 9), 1, 1 + 1e-9, 0.3, 0.1 + 0.2],
        RNG.normal(size=(2, 13)),
    )
    _, _, f, gradients = functions(lambda ls: pmgp.cov.Matern(1, nu=nu, ls=ls), x)
    order = np.argsort(x)

    def exact(ls):
        K = mpmath.matrix([[2 * matern(nu, ls, a, b) for a in x[order]] for b in x[order]])
        return np.array(mpmath.cholesky(K).tolist())

    for ls in (0.05, 2.0, 3000.0):
        with mpmath.workdps(150):
            step = mpmath.mpf(ls) / 10**20
            L, moved = exact(mpmath.mpf(ls)), exact(ls + step)
            by_ls, L = float(weights[order] @ (moved - L) @ z[order] / step), L.astype(float)
        by_t, by_z = gradients([2, ls], z, weights)
        assert_allclose(f([2, ls], z)[order], L @ z[order], rtol=0, atol=1e-8)
        assert_allclose(by_z[order], weights[order] @ L, rtol=0, atol=1e-8)
        assert_allclose(by_t, [weights[order] @ L @ z[order] / 4, by_ls], rtol=1e-6)


@pytest.mark.parametrize("name", ROOTS)
def test_f_is_the_kernels_own_to_rounding_and_smooth_in_its_parameters(name):
    kernel, X, solver = ROOTS[name]
    _, model, f, gradients = functions(kernel, X, solver)
    size, t = model["f_rotated_"].type.shape[0], np.ones(2)
    L = np.array([f(t, z) for z in np.eye(size)]).T
    assert_allclose(L @ L.T, kernel(1.0)(X).eval(mode=without_compiler()), rtol=0, atol=3e-12)

    z, weights = RNG.normal(size=size), RNG.normal(size=len(X))
    # Rounding must not shake f by more than a thousandth of noise that is 1e-5 of its sd.
    assert np.abs(f([1, 1 + 1e-12], z) - f(t, z)).max() < 1e-8
    by_t, by_z = gradients(t, z, weights)
    at = [[weights @ f(t + k * step, z) for k in (1, -1, 2, -2)] for step in 4e-3 * np.eye(2)]
    assert_allclose(by_t, np.dot(at, [8, -8, -1, 1]) / (12 * 4e-3), rtol=1e-5, atol=1e-5)
    assert_allclose(by_z, weights @ L, rtol=0, atol=1e-8)


@pytest.mark.parametrize("name", ROOTS)
def test_new_points_follow_each_draw_as_closely_as_the_kernel_lets_them(name):
    kernel, X, solver = ROOTS[name]
    gp, model, f, _ = functions(kernel, X, solver)
    t, z = np.array([1e10, 1.0]), RNG.normal(size=(2, model["f_rotated_"].type.shape[0]))
    trace, rows = trace_of(f, t, z), [11, 25, 30]
    # The prior's sd is 1e5. Jitter of 1e-6 would miss by about 100.
    post, at_rows = gp.posterior(trace), trace["f"].values[0][:, rows]
    assert "rounding" in repr(post)
    assert_allclose(post.predict(X[rows])["mean"], at_rows.mean(axis=0), rtol=0, atol=0.5)
    with model:
        gp.conditional("new", X[rows])
        new = pm.sample_posterior_predictive(
            trace, var_names=["new"], progressbar=False, compile_kwargs={"mode": without_compiler()}
        )
    assert_allclose(new.posterior_predictive["new"][0], at_rows, rtol=0, atol=0.5)


def test_a_chosen_jitter_is_in_f_and_at_new_points_alike():
    gp, model, f, _ = functions(lambda ls: C.ExpQuad(1, ls), LINE, jitter=0.01)
    t, z = np.ones(2), RNG.normal(size=(2, 60))
    K = np.exp(-0.5 * (LINE - LINE.T) ** 2) + 0.01 * np.eye(60)
    assert_allclose(f(t, z[0]), np.linalg.cholesky(K) @ z[0], atol=1e-10)
    trace, cross = trace_of(f, t, z), np.exp(-0.5 * (LINE[:, 0] - 0.42) ** 2)
    means = trace["f"].values[0] @ np.linalg.solve(K, cross)
    variance = 1.01 - cross @ np.linalg.solve(K, cross)
    assert_allclose(gp.posterior(trace).predict([0.42])["sd"] ** 2, variance + means.var())
    with model:
        new = gp.conditional("new", [0.42])
    given = graph_replace(new, {model["t"]: pt.ones(2), model["f_rotated_"]: pt.as_tensor(z[0])})
    draws = pm.draw(given, 400, random_seed=1, mode=without_compiler())
    assert draws.var() == pytest.approx(variance, rel=0.25)


def test_observe_gives_f_the_exact_posterior_under_a_prior_1e4_times_the_noise():
    kernel, y = 1e8 * C.Matern52(1, 30.0), 2e4 + 300 * LINE[:, 0] + RNG.normal(size=60)
    with pm.Model() as model:
        pmgp.LatentGP(cov_func=kernel).observe("y", LINE, y, lambda f: pm.Normal.dist(f, 1.0))
    [z], [f] = model.value_vars, model.replace_rvs_by_values([model["y_f"]])
    at = interpret([z], [f, pt.grad(model.logp(), z)])
    (centre, tilt), moved = at(np.zeros(120)), [at(each) for each in np.eye(120)]
    A, precision = centre - np.array([x[0] for x in moved]), tilt - np.array([x[1] for x in moved])
    exact = pmgp.ConjugateGP(cov_func=kernel).condition(LINE, y, 1.0).predict(LINE)
    assert_allclose(centre - np.linalg.solve(precision, tilt) @ A, exact["mean"], rtol=0, atol=1e-4)
    assert_allclose(np.diag(A.T @ np.linalg.solve(precision, A)), exact["sd"] ** 2, rtol=1e-4)
