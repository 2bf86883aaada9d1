"""The solvers at their edges, against 60 digits and against double-double arithmetic."""

import mpmath
import numpy as np
import pymc as pm
import pytensor
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pmgp
from pmgp.jit.extended import as_extended
from tests.oracle import Kernels, Oracle, logp_and_gradient, slopes
from tests.solvers.sixty_digits import MODELS

RNG = np.random.default_rng(6)
T = np.cumsum(RNG.uniform(0.5, 1.5, 25))
NEW = np.array([T[0] - 0.7, T[11] + 0.2, T[-1] + 1])


def in_sixty_digits(name, ls, y, sigma):
    def k(a, b):
        r = abs(mpmath.mpf(a) - b) / ls
        s = mpmath.sqrt({"Matern12": 1, "Matern32": 3, "Matern52": 5}[name]) * r
        return {"Matern12": 1, "Matern32": 1 + s, "Matern52": 1 + s + s**2 / 3}[name] * mpmath.exp(
            -s
        )

    L = mpmath.cholesky(
        mpmath.matrix([[k(a, b) + (a == b) * mpmath.mpf(sigma) ** 2 for a in T] for b in T]), 0
    )

    def whiten(values):
        found = []
        for i, value in enumerate(values):
            found.append((value - mpmath.fdot(L[i, :i], found)) / L[i, i] if i else value / L[0, 0])
        return found

    white, crosses = whiten(y), [whiten([k(a, b) for a in T]) for b in NEW]
    evidence = -mpmath.fdot(white, white) / 2 - sum(
        mpmath.log(L[i, i] * mpmath.sqrt(2 * mpmath.pi)) for i in range(len(T))
    )
    return (
        evidence,
        [mpmath.fdot(c, white) for c in crosses],
        [mpmath.sqrt(1 - mpmath.fdot(c, c)) for c in crosses],
    )


@pytest.fixture(scope="module", params=["Matern12", "Matern32", "Matern52"])
def one_term(request):
    with pm.Model() as model:
        cov = getattr(pm.gp.cov, request.param)(1, ls=pm.LogNormal("ls", 0, 0.01))
        gp, y = pmgp.ConjugateGP(cov_func=cov), pytensor.shared(np.zeros(len(T)), "values")
        gp.marginal_likelihood("y", T, y, pm.Data("sigma", 0.1))
    return request.param, model, gp, logp_and_gradient(model, "NUMBA")


@pytest.mark.filterwarnings("error::pmgp.JitterWarning")
@pytest.mark.parametrize(
    ("ls", "sigma"),
    [(ls, sigma) for ls in (1e-6, 1, 1e2, 1e4, 1e6) for sigma in (1e-1, 1e-3, 1e-8)] + [(1e4, 0)],
)
def test_six_digits_hold_at_any_noise_and_lengthscale(one_term, ls, sigma):
    name, model, gp, function = one_term
    y = np.sin(0.5 + T / max(ls, 1)) + sigma * np.cos(9 * T)
    with mpmath.workdps(60):
        evidence, mean, sd = in_sixty_digits(name, mpmath.mpf(ls), y, sigma)
        by_log_ls = (in_sixty_digits(name, ls * mpmath.exp(1e-12), y, sigma)[0] - evidence) / 1e-12
    gp.y.set_value(y)
    model["sigma"].set_value(float(sigma))
    found, sd = gp.posterior({"ls": ls}).predict(NEW), np.array(sd, float)
    function(np.log(ls) + 0.01)
    assert_allclose(
        function(np.log(ls)), np.array([evidence, by_log_ls], float), rtol=1e-6, atol=1e-6
    )
    assert_allclose(found["sd"], sd, rtol=1e-6)
    assert np.all(np.abs(found["mean"] - np.array(mean, float)) < 1e-6 * sd + 1e-14)


@pytest.fixture(scope="module", params=MODELS)
def any_solver(request):
    case = MODELS[request.param]
    with pm.Model() as model:
        t, y = pm.LogNormal("t", np.log([1, 1, 0.1]), 0.01), pytensor.shared(case.X[:, 0], "values")
        gp = pmgp.ConjugateGP(cov_func=case.kernel(t[0] ** 2, t[1]), solver=case.solver)
        gp.marginal_likelihood("y", case.X, y, t[2])
    return case, gp, logp_and_gradient(model, "NUMBA")


@pytest.mark.filterwarnings("error::pmgp.JitterWarning")
@pytest.mark.parametrize("ratio", [1e2, 3e3, 1e4, 1e5, 1e6, 1e8])
def test_every_solver_holds_six_digits_at_an_amplitude_far_above_the_noise(any_solver, ratio):
    (case, gp, function), t = any_solver, np.array([ratio / 10, 1.1, 0.1])
    with mpmath.workdps(60):
        y = case.draw(t)
        evidence, gradient, mean, sd = case.exact(y, t)
    gp.y.set_value(y)
    function(np.log(t) + 0.01)
    found = gp.posterior({"t": t}).predict(case.Xnew)
    assert_allclose(np.hstack(function(np.log(t))), [evidence, *gradient], rtol=1e-6, atol=1e-6)
    assert_allclose(found["sd"], sd, rtol=1e-6)
    assert np.all(np.abs(found["mean"] - mean) < 1e-6 * sd + 1e-13 * np.abs(y).max())


@pytest.mark.parametrize(("ls", "sigma"), [(30.0, 0.3), (1e3, 1e-2), (1e6, 0.1)])
def test_a_million_points_agree_with_extended_precision(ls, sigma, monkeypatch):
    t = np.arange(1e6)
    y, new = np.sin(t / ls) + sigma * RNG.standard_normal(len(t)), [-3, 5e5 + 0.5, 1e6]
    gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=ls))

    def results():
        post = gp.condition(t, y, sigma)
        return [post.log_evidence(), *post.predict(new).to_dataarray().values.ravel()]

    found = results()
    monkeypatch.setattr("pmgp.solvers.state_space.solver.PIVOT_LOSS", 1e-300)
    assert_allclose(found, results(), rtol=1e-6)


@pytest.mark.parametrize("name", ["exp", "expm1", "cos", "sin", "sqrt"])
def test_double_double_functions_hold_thirty_digits(name):
    x = as_extended([1e-9, 0.3, 5.5, 40.0]) / 3.0
    with mpmath.workdps(50):
        for argument, value in zip(np.asarray(x), np.asarray(getattr(np, name)(x)), strict=True):
            exact = getattr(mpmath, name)(mpmath.mpf(argument.real) + argument.imag)
            assert abs((mpmath.mpf(value.real) + value.imag) / exact - 1) < 1e-30


NAMES = ["Matern12", "Matern32", "Matern52", "Exponential", "Cosine"]
products = st.lists(st.sampled_from(NAMES), min_size=1, max_size=2)


@given(
    terms=st.lists(products, min_size=1, max_size=3),
    extras=st.sets(st.sampled_from(["constant", "white"])),
    n=st.integers(1, 25),
    offset=st.sampled_from([0, 1e9]),
    solver=st.sampled_from(["state_space", "dense"]),
    seed=st.integers(0, 1000),
)
def test_generated_kernels_match_the_oracle_with_ties_shuffles_and_offsets(
    terms, extras, n, offset, solver, seed
):
    rng, k = np.random.default_rng(seed), Kernels()
    X, Xnew, y = (
        rng.integers(0, 30, (n, 1)) / 8,
        rng.integers(-8, 40, (4, 1)) / 8,
        rng.normal(size=n),
    )
    theta = rng.uniform(0.4, 2, 12)

    def kernel(t):
        parts = [getattr(k, name)(t[9 + (name == "white")]) for name in sorted(extras)]
        for i, names in enumerate(terms):
            product = k.radial(names[0], t[3 * i]) * t[3 * i + 2]
            parts.insert(0, product * k.radial(names[1], t[3 * i + 1]) if names[1:] else product)
        return sum(parts[1:], parts[0])

    with pm.Model() as model:
        t = pm.Normal("t", theta, 0.01)
        gp = pmgp.ConjugateGP(cov_func=kernel(t).pymc, solver=solver)
        gp.marginal_likelihood("y", X + offset, y, t[11] / 4)
    oracle, (value, gradient) = (
        Oracle(kernel(theta), X, y, theta[11] / 4),
        logp_and_gradient(model)(theta),
    )
    assert value == pytest.approx(oracle.log_evidence(), rel=1e-8)
    expected = slopes(lambda t: Oracle(kernel(t), X, y, t[11] / 4).log_evidence(), theta)
    assert_allclose(gradient, expected, rtol=1e-6, atol=1e-6)
    mean, covariance = oracle.predict(Xnew)
    assert_allclose(
        gp.predict(Xnew + offset, {"t": theta}, diag=True), [mean, np.diag(covariance)], atol=1e-8
    )
