"""Integrals of the posterior against quadrature of the NumPy oracle, and against mpmath."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import mpmath as mp
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import pmgp
from tests.oracle import Kernels, Oracle, assert_draws_follow
from tests.solvers.routes import ROUTES

C, SIGMA = pm.gp.cov, 0.3
X, Y = np.array([[0.0], [1.0], [2.5]]), np.array([1.0, -0.5, 0.3])
LOWER, UPPER = np.array([0.2, 2.9, 1.0]), np.array([2.1, 1.4, 1.0])


def fit(kernel, X=X, y=Y, mean_func=None, **options):
    gp = pmgp.ConjugateGP(cov_func=kernel, mean_func=mean_func or pm.gp.mean.Zero())
    return gp.condition(X, y, SIGMA, **options)


def gauss(edges, count):
    nodes, weights = special.roots_legendre(count)
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (nodes + 1)).ravel(), (half * weights).ravel()


def expected(oracle, row, a, b, part=None):
    """Return the mean and variance. Panels end at the data; the square is two triangles."""
    part, low, high = part or oracle.kernel, min(a, b), max(a, b)

    def rows(t):
        return np.column_stack([t, np.tile(row[1:], (len(t), 1))])

    t, weights = gauss(np.unique(np.clip([*oracle.X[:, 0], *np.linspace(a, b, 9)], low, high)), 24)
    cross = part(oracle.X, rows(t)) @ weights
    prior = 0.0
    for s, weight in zip(*gauss(np.linspace(low, high, 3), 30), strict=True):
        t, weights = gauss(np.linspace(low, s, 3), 40)
        prior += 2 * weight * part(rows([s]), rows(t))[0] @ weights
    solved = np.linalg.solve(oracle.K, cross)
    return np.sign(b - a) * oracle.y @ solved, prior - cross @ solved


@pytest.mark.parametrize("name", ROUTES)
def test_integrals_match_quadrature_of_the_oracle(name):
    route = ROUTES[name]
    parts, row = route.parts(), route.Xnew[0]
    kernel = sum(parts[1:], parts[0])
    post = route.gp(kernel).condition(route.X, route.y, SIGMA)
    oracle = Oracle(kernel, route.X, route.y, SIGMA)
    where = {"dim": 0, "at": dict(list(enumerate(row))[1:])}
    found = post.integral(LOWER, UPPER, **where)
    moments = [expected(oracle, row, a, b) for a, b in zip(LOWER[:2], UPPER[:2], strict=True)]
    assert_allclose(np.c_[found["mean"], found["sd"] ** 2], [*moments, (0, 0)], 1e-7, 1e-9)
    own = post.component(parts[0].pymc).integral(0.2, 2.1, **where)
    assert_allclose(
        [own["mean"].item(), own["sd"].item() ** 2],
        expected(oracle, row, 0.2, 2.1, parts[0]),
        1e-7,
        1e-9,
    )


def oscillator(damping):
    def formula(t):
        s, root = 2 * mp.pi * t / 3, mp.sqrt(1 - mp.mpf(damping) ** 2)
        return (mp.exp(-damping * s) * (mp.cos(root * s) + damping * s * mp.sinc(root * s))).real

    return pmgp.cov.DampedOscillator(1, 3.0, damping), formula


STATIONARY = {
    "Matern32": (C.Matern32(1, ls=1.0), lambda t: (1 + mp.sqrt(3) * t) * mp.exp(-mp.sqrt(3) * t)),
    "ExpQuad": (C.ExpQuad(1, ls=1.0), lambda t: mp.exp(-(t**2) / 2)),
    "RatQuad 1": (C.RatQuad(1, 1.0, ls=1.0), lambda t: 1 / (1 + t**2 / 2)),
    "RatQuad 30": (C.RatQuad(1, 30.0, ls=1.0), lambda t: (1 + t**2 / 60) ** -30),
    "RatQuad 1/2": (C.RatQuad(1, 0.5, ls=1.0), lambda t: 1 / mp.sqrt(1 + t**2)),
    "no closed form": (
        C.ExpQuad(1, ls=1.0) * C.Matern12(1, ls=1.0),
        lambda t: mp.exp(-(t**2) / 2 - t),
    ),
    "critical": oscillator(1 + 1e-9),
    "near critical": oscillator(0.999),
    "overdamped": oscillator(5.0),
}


@pytest.mark.parametrize("length", [2.0**-20, 0.5, 2.0**20])
@pytest.mark.parametrize("name", STATIONARY)
def test_very_short_and_long_intervals_far_from_zero_match_mpmath(name, length):
    kernel, formula = STATIONARY[name]

    def quad(f, start, stop):
        inside = [each for each in 4.0 ** np.arange(11) if start < each < stop]
        return mp.quad(f, [start, *inside, stop], method="gauss-legendre")

    # One observation, half a lengthscale before the interval.
    cross = quad(formula, 0.5, 0.5 + length)
    prior = 2 * length**2 * quad(lambda t: (1 - t / length) * formula(t) / length, 0, length)
    found = fit(kernel, [1e9], [2.0]).integral(1e9 + 0.5, 1e9 + 0.5 + length)
    pivot = 1 + SIGMA**2
    assert_allclose(found["mean"], float(2 * cross / pivot), rtol=1e-11)
    assert_allclose(found["sd"] ** 2, float(prior - cross**2 / pivot), rtol=1e-11)


def test_a_rough_matern_matches_scipy():
    kernel = Kernels().radial("Matern", 0.8, nu=0.3)
    found = fit(kernel.pymc, [0.5], [1.0]).integral(0, 2)

    def quad(f, stop):
        return integrate.quad(lambda t: f(t) * kernel(np.array([[t]]), X[:1]).item(), 0, stop)[0]

    cross = quad(np.ones_like, 0.5) + quad(np.ones_like, 1.5)
    assert_allclose(found["mean"], cross / 1.09, rtol=1e-8)
    assert_allclose(found["sd"] ** 2, quad(lambda t: 4 - 2 * t, 2) - cross**2 / 1.09, rtol=1e-8)


@pytest.mark.parametrize("name", ["products", "brownian", "scaled", "grid", "polynomial"])
def test_joint_draws_of_overlapping_intervals_have_the_oracles_moments(name):
    route = ROUTES[name]
    kernel, row = route.kernel(), route.Xnew[0]
    oracle = Oracle(kernel, route.X, route.y, SIGMA)
    draws = (
        route.gp(kernel)
        .condition(route.X, route.y, SIGMA)
        .draw_integral(
            [0, 1, 0, 2.5],
            [1, 2.5, 2.5, 0.5],
            4000,
            dim=0,
            at=dict(list(enumerate(row))[1:]),
            random_seed=1,
        )
    )
    (first, a), (second, b), (_, both) = (
        expected(oracle, row, *ends) for ends in [(0, 1), (1, 2.5), (0, 2.5)]
    )
    between = (both - a - b) / 2
    assert_draws_follow(draws[..., :2], [first, second], np.array([[a, between], [between, b]]))
    assert_allclose(draws[..., 0] + draws[..., 1], draws[..., 2], atol=1e-5)
    mean, variance = expected(oracle, row, 0, 0.5)
    assert_allclose((draws[..., 2] + draws[..., 3]).var(), variance, rtol=0.1)
    assert_allclose((draws[..., 2] + draws[..., 3]).mean(), mean, atol=0.1 * variance**0.5)


@settings(max_examples=15)
@given(st.lists(st.floats(-5, 5), min_size=3, max_size=3))
def test_integrals_over_adjacent_intervals_add_up(limits):
    a, b, c = limits
    post = fit(C.Matern52(1, ls=0.7) * C.Cosine(1, ls=2.0) + C.ExpQuad(1, ls=1.3))
    first, second, whole = post.integral([a, b, a], [b, c, c])["mean"].values
    assert first + second == pytest.approx(whole, abs=1e-12)


def test_the_integral_of_a_slope_is_the_change_in_f():
    kernel = Kernels().radial("Matern52", 1.0)
    mean, covariance = Oracle(kernel, X, Y, SIGMA).predict(np.array([[0.2], [2.1]]))
    found = fit(kernel.pymc).derivative().integral(0.2, 2.1)
    assert_allclose(found["mean"], mean @ [-1, 1])
    assert_allclose(found["sd"] ** 2, covariance @ [-1, 1] @ [-1, 1])


@pytest.mark.parametrize("name", ["stations", "dense radial", "polynomial"])
def test_a_derivative_along_another_column_matches_quadrature_of_its_posterior(name):
    route = ROUTES[name]
    mean_func = pm.gp.mean.Linear(np.array([1.0, 2.0, 3.0]))
    slope = fit(route.kernel().pymc, route.X, route.y, mean_func).derivative(2)
    t, weights = gauss(np.linspace(0.2, 1.1, 20), 12)
    rows = np.column_stack([t, 0 * t + 0.4, 0 * t + 1.3])
    found = slope.integral(0.2, 1.1, dim=0, at={1: 0.4, 2: 1.3})
    assert_allclose(found["mean"], slope.predict(rows)["mean"].values @ weights, rtol=1e-7)
    assert_allclose(found["sd"] ** 2, slope.covariance(rows).values @ weights @ weights, rtol=1e-6)


def test_groups_and_their_differences_match_quadrature_of_their_posteriors():
    route = ROUTES["shared + groups"]
    frame = pd.DataFrame(
        {"time": route.X[:, 0], "who": np.array(list("abcdef"))[route.X[:, 1].astype(int)]}
    )
    curve = C.Matern52(2, ls=1.0, active_dims=[0])
    post = fit(curve + pmgp.cov.ByGroup(curve, 1, amplitude=np.arange(1.0, 7)), frame, route.y)
    t, weights = gauss(np.linspace(0, 2, 17), 10)
    views = post.group("b"), post.difference("b", "c"), post.population()
    for view in (*views, post.new_group(amplitude=2.0)):
        found = view.integral(0, 2)
        assert_allclose(found["mean"], view.predict(t)["mean"].values @ weights, rtol=1e-8)
        assert_allclose(found["sd"] ** 2, view.covariance(t).values @ weights @ weights, rtol=1e-6)
    by_label = post.integral(0, 2, at={"who": ["b", "c"]})
    assert_allclose(by_label["mean"].values @ [1, -1], views[1].integral(0, 2)["mean"])
    with pytest.raises(ValueError, match="at lacks a group"):
        post.integral(0, 2)
    with pytest.raises(ValueError, match="holds labels"):
        post.integral(0, 2, dim="who")


def test_a_mean_with_a_jump_replicates_with_gaps_and_an_unknown_scale_give_student_t_results():
    kernel, (a, b) = Kernels().radial("Matern32", 1.0), (2.5, 0.7)
    y, shift = np.array([Y, [0.4, np.nan, 2.0]]), X[:, 0] ** 2 + (X[:, 0] > 0.7)
    with pytest.warns(pmgp.MissingDataWarning):
        post = fit(kernel.pymc, X, y, lambda X: X[:, 0] ** 2 + (X[:, 0] > 0.7), scale_prior=(a, b))
    found, draws = post.integral(0, 2, prob=0.9), post.draw_integral(0, 2, 8000, random_seed=1)
    for replicate, seen in enumerate(~np.isnan(y)):
        oracle = Oracle(kernel, X[seen], (y[replicate] - shift)[seen], SIGMA)
        (mean, variance), df = expected(oracle, X[0], 0, 2), 2 * a + seen.sum()
        variance *= (2 * b + oracle.y @ np.linalg.solve(oracle.K, oracle.y)) / df
        law, own = stats.t(df, mean + 8 / 3 + 1.3, variance**0.5), found.isel(replicate=replicate)
        assert_allclose(own.to_dataarray()[:, 0], [law.mean(), law.std(), *law.interval(0.9)], 1e-9)
        assert stats.kstest(draws[0, :, replicate, 0], law.cdf).pvalue > 1e-3


def test_a_band_over_draws_holds_the_mixtures_quantiles_on_any_executor():
    with pm.Model():
        ls = pm.HalfNormal("ls")
        kernel = Kernels().scaled(Kernels().radial("Matern32", ls), ls / 10)
        gp = pmgp.ConjugateGP(cov_func=kernel.pymc)
        gp.marginal_likelihood("y", X, Y, SIGMA)
    post = gp.posterior(xr.Dataset({"ls": (("chain", "draw"), [[0.3, 3.0]])}))
    kernels = [Kernels().scaled(Kernels().radial("Matern32", ls), ls / 10) for ls in (0.3, 3.0)]
    means, variances = np.transpose([expected(Oracle(k, X, Y, SIGMA), X[0], 0, 2) for k in kernels])
    found = post.integral(0, 2, prob=0.8)
    assert_allclose(found["sd"] ** 2, variances.mean() + means.var())
    edges = np.array([found["lower"], found["upper"]])
    assert_allclose(stats.norm.cdf(edges, means, variances**0.5).mean(axis=1), [0.1, 0.9])
    with ThreadPoolExecutor(2) as pool:
        pooled = post.draw_integral(0, 2, 6, random_seed=1, executor=pool)
    assert_allclose(pooled, post.draw_integral(0, 2, 6, random_seed=1))


def test_dates_integrate_in_the_time_unit():
    start = pd.Timestamp("2024-01-01")
    post = fit(C.Matern32(1, ls=1.0), start + pd.to_timedelta(X[:, 0], "D"), time_unit="D")
    found = post.integral(start, pd.to_datetime(["2024-01-02", "2024-01-03"]))
    assert_allclose(
        found.to_dataarray(), fit(C.Matern32(1, ls=1.0)).integral(0, [1, 2]).to_dataarray()
    )
    assert found["upper_limit"][1] == np.datetime64("2024-01-03")
    with pytest.raises(TypeError, match="lower holds numbers"):
        post.integral(0, start)


def test_many_intervals_go_in_blocks():
    post, edges = fit(C.Matern32(1, ls=1.0)), np.linspace(0, 3, 151)
    lower, upper = np.transpose(list(pairwise(edges)))
    assert_allclose(post.integral(lower, upper)["mean"].sum(), post.integral(0, 3)["mean"])


@pytest.mark.parametrize(
    ("limits", "options", "message"),
    [
        ((np.nan, 1), {}, "lower has NaN"),
        ((0, np.inf), {}, "upper holds infinity"),
        (([], 1), {}, "lower is empty"),
        (([0, 1], [1, 2, 3]), {}, r"lengths \[2, 3, 1\]"),
        (([[0, 1]], 2), {}, "lower has 2 columns"),
        ((0, 1), {"dim": None}, "Pass dim="),
        ((0, 1), {"at": None}, "at lacks the column"),
        ((0, 1), {"at": {0: 1, 1: 1}}, "integrated along"),
        ((0, 1), {"at": {1: np.nan}}, "of at has NaN"),
        ((0, 1), {"prob": 95}, "prob is 95"),
        ((-2, 1), {}, "origin"),
    ],
)
def test_bad_limits_raise(limits, options, message):
    post = fit(pmgp.cov.Brownian(2, -1.0, [0]) * pmgp.cov.Brownian(2, -1.0, [1]), np.c_[X, X])
    with pytest.raises(ValueError, match=message):
        post.integral(*limits, **{"dim": 0, "at": {1: 0.5}} | options)


@pytest.mark.parametrize(
    ("mean_func", "message"),
    [(lambda X: pt.sin(1e8 * X[:, 0]), "not converge"), (lambda X: pt.sqrt(X[:, 0]), "NaN")],
)
def test_quadrature_that_fails_raises(mean_func, message):
    with pytest.raises(ValueError, match=message):
        fit(C.Matern32(1, ls=1.0), mean_func=mean_func).integral(-1, 1)
