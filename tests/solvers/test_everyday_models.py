"""ExpQuad, several outputs, fixed features and tied inputs, at their edges."""

import re

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, stats

import pmgp
from pmgp.jit import replay
from pmgp.solvers.low_rank.reduced import Reduced
from tests.oracle import Kernels, Oracle, assert_draws_follow, logp_and_gradient, slopes

C = pm.gp.cov
RNG = np.random.default_rng(13)


def check_gradient(kernel, X, y, theta, solver="auto", sigma=lambda t: t[-1]):
    """`kernel` is a function of t. The last two of `theta` are the mean and the noise."""
    with pm.Model() as model:
        t = pm.Normal("t", theta, 1e-4 * np.abs(theta))
        gp = pmgp.ConjugateGP(
            mean_func=pm.gp.mean.Constant(t[-2]), cov_func=kernel(t).pymc, solver=solver
        )
        gp.marginal_likelihood("y", X, y, sigma(t))

    def exact(scales):
        t, seen = theta * scales, ~np.isnan(y)
        noise = np.broadcast_to(sigma(t), len(y))[seen]
        return Oracle(kernel(t), X[seen], y[seen] - t[-2], noise).log_evidence()

    function, ones = logp_and_gradient(model), np.ones(len(theta))
    function(1.001 * theta)
    value, gradient = function(theta)
    assert value == pytest.approx(exact(ones), rel=1e-9)
    assert_allclose(gradient * theta, slopes(exact, ones), rtol=1e-6, atol=1e-6)
    return gp


@given(
    log_ls=st.floats(-9, 9),
    n=st.integers(1, 30),
    offset=st.sampled_from([0, 1.7e9]),
    solver=st.sampled_from(["banded", "grouped", "low_rank"]),
    seed=st.integers(0, 99),
)
def test_exp_quad_is_exact_at_any_lengthscale_with_ties_and_offsets(
    log_ls, n, offset, solver, seed
):
    rng, k = np.random.default_rng(seed), Kernels(2)
    X, Xnew = (
        np.column_stack([offset + rng.integers(-m, m, size) / 8, np.zeros(size)])
        for m, size in ((40, n), (99, 5))
    )
    X[1:, 1] = rng.integers(3, size=n - 1)
    ls, y = np.exp(max(log_ls, -2) if solver == "low_rank" else log_ls), rng.normal(size=n)
    kernel = k.radial("ExpQuad", ls) * 1.7
    kernel, sigma = k.by_group(kernel, 1) if solver == "grouped" else kernel, rng.uniform(0.1, 1, n)
    post = pmgp.ConjugateGP(cov_func=kernel.pymc, solver=solver).condition(X, y, sigma)
    oracle = Oracle(kernel, X, y, sigma)
    assert post.log_evidence() == pytest.approx(oracle.log_evidence(), rel=1e-11)
    mean, covariance = oracle.predict(Xnew)
    assert_allclose(post.predict(Xnew)["mean"], mean, atol=1e-11)
    assert_allclose(post.covariance(Xnew), covariance, atol=1e-11)


def test_exp_quad_tells_nearly_tied_inputs_apart_at_the_shortest_lengthscales():
    rng = np.random.default_rng(0)
    t, y = rng.integers(30, size=200) + rng.uniform(0, 5e-13, 200), rng.normal(size=200)
    with pm.Model() as model:
        kernel = pm.gp.cov.ExpQuad(1, ls=pm.Normal("ls", 2, 0.1))
        pmgp.ConjugateGP(cov_func=kernel, solver="banded").marginal_likelihood("y", t, y, 0.3)
    function = logp_and_gradient(model)
    for ls in (1e-12, 1e-14, 1e-20):
        K = np.exp(-0.5 * ((t[:, None] - t) / ls) ** 2) + 0.09 * np.eye(200)
        assert function(ls)[0] == pytest.approx(stats.multivariate_normal(cov=K).logpdf(y))


def test_exp_quad_in_long_groups_runs_a_band_for_each():
    X, k = np.column_stack([RNG.uniform(0, 9, 700), np.arange(700) % 2]), Kernels(2)
    gp = check_gradient(
        lambda t: k.by_group(k.radial("ExpQuad", t[0]), 1) * t[1],
        X,
        np.sin(X.sum(axis=1)),
        np.array([0.8, 1.2, 0.1, 0.3]),
    )
    assert "2 groups with up to" in gp.explain()


def test_exp_quad_on_two_inputs_is_low_rank_where_that_is_cheaper():
    X, kernel = (
        RNG.uniform(0, 2, (200, 2)),
        Kernels(2).radial("ExpQuad", np.array([1.0, 2.0]), (0, 1)),
    )
    y, Xnew = np.sin(X.sum(axis=1)), np.array([[1.0, 1], [4, 1], [-3, 30]])
    post = pmgp.ConjugateGP(cov_func=kernel.pymc, solver="low_rank").condition(X, y, 0.3)
    mean, covariance = Oracle(kernel, X, y, 0.3).predict(Xnew)
    assert_allclose(
        post.predict(Xnew).to_dataarray(), [mean, np.diag(covariance) ** 0.5], atol=1e-10
    )
    gp = pmgp.ConjugateGP(cov_func=kernel.pymc)
    assert gp.explain(X).startswith("dense")
    assert gp.explain(RNG.uniform(0, 2, (12_000, 2))).startswith("low_rank")


@pytest.mark.parametrize("solver", ["banded", "low_rank"])
def test_integrals_of_exp_quad_match_quadrature_of_the_oracle(solver):
    X, kernel = RNG.uniform(0, 4, (30, 1)), Kernels().radial("ExpQuad", 0.7)
    post = pmgp.ConjugateGP(cov_func=kernel.pymc, solver=solver).condition(X, np.sin(X[:, 0]), 0.3)
    grid = np.linspace(1, 15, 1401)
    mean, covariance = Oracle(kernel, X, np.sin(X[:, 0]), 0.3).predict(grid[:, None])
    variance = integrate.simpson(integrate.simpson(covariance, x=grid), x=grid)
    expected = integrate.simpson(mean, x=grid), variance**0.5
    assert_allclose(post.integral(1, 15).to_dataarray().squeeze(), expected, rtol=1e-7)


def test_the_density_is_the_same_across_changes_of_solver_and_cut_and_in_any_order():
    X, k = RNG.uniform(0, 10, (400, 2)), Kernels(2)
    y, lengths = np.sin(X).sum(axis=1), np.geomspace(0.01, 30, 15)

    def kernel(ls):
        return k.radial("ExpQuad", ls) + k.radial("ExpQuad", 3 * ls, (1,))

    with pm.Model() as model:
        gp = pmgp.ConjugateGP(cov_func=kernel(pm.LogNormal("ls")).pymc)
        gp.marginal_likelihood("y", X, y, 0.3)
    function = logp_and_gradient(model)
    upwards = [np.hstack(function(np.log(ls))) for ls in lengths]
    expected = [Oracle(kernel(ls), X, y, 0.3).log_evidence() for ls in lengths]
    assert_allclose(np.array(upwards)[:, 0], expected, rtol=1e-10)
    assert {gp.posterior({"ls": ls}).solver for ls in lengths[[0, -1]]} == {"dense", "low_rank"}
    # With nothing remembered, and from the other end, every bit is the same.
    for row in list(replay._PROGRAMS.held):
        replay._PROGRAMS._drop(row)
    pmgp.solvers.options.kept_planner.cache_clear()
    downwards = [np.hstack(function(np.log(ls))) for ls in lengths[::-1]]
    assert np.array_equal(upwards, downwards[::-1])


def test_outputs_may_be_labels_and_one_is_picked_by_its_label():
    frame = pd.DataFrame(
        {"time": RNG.uniform(0, 9, 300), "kind": RNG.choice(["rain", "heat", "wind"], 300)}
    )
    k, y, new = Kernels(2), np.sin(frame["time"]), np.array([0.5, 11.0])
    kernel = k.radial("Matern32", 1.2) * k.coregion(0.8, 0.3, 1)
    post = pmgp.ConjugateGP(cov_func=kernel.pymc).condition(frame, y, 0.3)
    X = np.column_stack([frame["time"], frame["kind"].map({"heat": 0, "rain": 1, "wind": 2})])
    mean, covariance = Oracle(kernel, X, y, 0.3).predict(
        np.column_stack([[*new, *new], [2, 2, 0, 0]])
    )
    assert post.solver == "state_space"
    assert_allclose(post.group("wind").covariance(new), covariance[:2, :2], atol=1e-10)
    assert_allclose(
        post.difference("wind", "heat").predict(new)["mean"], mean[:2] - mean[2:], atol=1e-10
    )
    with pytest.raises(ValueError, match="'snow' is not a group"):
        post.group("snow")


def test_the_integral_of_a_chosen_output_needs_no_value_for_its_column():
    rng, k = np.random.default_rng(0), Kernels(2)
    X = np.column_stack([rng.uniform(0, 9, 60), np.arange(60) % 3])
    frame = pd.DataFrame({"time": X[:, 0], "kind": ["heat", "rain", "wind"] * 20})
    kernel, y = k.radial("Matern52", 1.2) * k.coregion(0.8, 0.3, 1), rng.normal(size=60)
    post = pmgp.ConjugateGP(cov_func=kernel.pymc).condition(frame, y, 0.3)
    oracle, t = Oracle(kernel, X, y, 0.3), np.linspace(1, 4, 301)
    heat, rain = (
        integrate.simpson(oracle.predict(np.column_stack([t, np.full(301, code)]))[0], x=t)
        for code in (0, 1)
    )
    assert_allclose(post.group("rain").integral(1, 4)["mean"], rain, rtol=1e-6)
    assert_allclose(post.difference("rain", "heat").integral(1, 4)["mean"], rain - heat, rtol=1e-6)
    with pytest.raises(ValueError, match=r"'wind'\. Check its spelling\.$"):
        post.group("snow")


def test_outputs_of_rank_one_at_tied_times_draw_and_predict():
    X, W = np.column_stack([np.arange(300) // 3 / 9, np.arange(300) % 3]), np.array([1.0, -2, 0.5])
    cov = C.Coregion(2, B=np.outer(W, W), active_dims=[1]) * C.Matern32(2, 1.0, active_dims=[0])
    post = pmgp.ConjugateGP(cov_func=cov, solver="state_space").condition(X, np.sin(X[:, 0]), 0.3)
    Xnew = np.array([[20.0, 0], [20, 1], [20, 2]])
    assert_draws_follow(post.draw(Xnew, 2000, random_seed=0), np.zeros(3), np.outer(W, W))


@pytest.mark.parametrize("level", [0.2, 1e3, 1e7])
@pytest.mark.parametrize("variance", [1e-12, 0.7, 1e4])
def test_fixed_features_keep_their_digits_at_any_prior_and_offset(level, variance):
    X, k = RNG.uniform(0, 6, (200, 1)), Kernels()
    y = np.where(np.arange(200) % 9, np.cos(X[:, 0]) + RNG.normal(size=200), np.nan)
    theta = np.array([variance, 0.5, 1.3, 0.1, 0.9])
    with pm.Model() as model:
        t = pm.Normal("t", theta, 1e-4 * theta)
        gp = pmgp.ConjugateGP(
            mean_func=pm.gp.mean.Constant(level + t[3]), cov_func=k.weighted(t[:3]).pymc
        )
        with pytest.warns(pmgp.MissingDataWarning):
            gp.marginal_likelihood("y", X, y + level, t[4])
    seen = ~np.isnan(y)
    residuals, basis = (y + level - (level + 0.1))[seen], np.cos(X[seen] * [0.5, 1, 2])
    oracle = Oracle(k.weighted(theta[:3]), X[seen], residuals, 0.9)
    solved, inverse = np.linalg.solve(oracle.K, residuals), np.linalg.inv(oracle.K)
    by_variances = ((basis.T @ solved) ** 2 - np.diag(basis.T @ inverse @ basis)) / 2
    expected = [*by_variances, solved.sum(), 0.9 * (solved @ solved - np.trace(inverse))]
    value, gradient = logp_and_gradient(model)(theta)
    assert "reduced once" in gp.explain()
    assert value == pytest.approx(oracle.log_evidence(), rel=1e-8)
    assert_allclose(gradient, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("signal", [1.0, 1e4])
def test_fixed_features_are_centred_and_left_out_with_no_general_solver(signal, monkeypatch):
    """With the larger signal, yᵀy less its fitted part would keep only eight digits."""
    monkeypatch.setattr(Reduced, "general", property(lambda _: pytest.fail("It was built.")))
    X, variance = RNG.uniform(0, 6, (200, 1)), signal**2
    basis = np.cos(X * [0.5, 1, 2])
    y = signal * basis @ [0.3, -1, 0.5] + RNG.normal(size=200)
    kernel = Kernels().weighted(np.full(3, variance)).pymc
    post = pmgp.ConjugateGP(cov_func=kernel).condition(X, y, 1.0)
    assert "reduced once" in post.explain()

    def weights(rows):
        covariance = np.linalg.inv(basis[rows].T @ basis[rows] + np.eye(3) / variance)
        return covariance @ basis[rows].T @ y[rows], covariance

    held = post.leave_one_out().squeeze()
    for row in (0, 77):
        mean, covariance = weights(np.arange(200) != row)
        assert held["mean"][row] == pytest.approx(basis[row] @ mean, abs=1e-6)
        assert held["sd"][row] ** 2 == pytest.approx(1 + basis[row] @ covariance @ basis[row])
    (mean, covariance), centred = weights(slice(None)), basis - basis.mean(axis=0)
    found = post.component(kernel, center=True).predict(X)
    assert_allclose(found["mean"], centred @ mean, rtol=1e-9, atol=1e-6)
    assert_allclose(found["sd"] ** 2, np.diag(centred @ covariance @ centred.T), rtol=1e-6)
    quadratic = np.sum((y - basis @ mean) ** 2) + mean @ mean / variance
    log_determinant = -np.linalg.slogdet(covariance / variance)[1]
    expected = -(quadratic + log_determinant + 200 * np.log(2 * np.pi)) / 2
    assert post.log_evidence() == pytest.approx(expected, rel=1e-9)


def steps_memory(function, *point):
    """Return the bytes that a gradient's program holds."""
    function(*point)
    return list(replay._PROGRAMS.held.values())[-1][2]


def test_a_hilbert_space_gradient_touches_no_row_and_follows_new_data():
    n, cov = 40_000, C.Matern52(1, ls=1.0)
    X = RNG.uniform(0, 5, (n, 1))
    with pm.Model() as model:
        ls, y = pm.LogNormal("ls"), pm.Data("values", np.sin(X[:, 0]))
        approximate = pmgp.cov.HilbertSpace(C.Matern52(1, ls=ls), 12, (-3, 8))
        gp = pmgp.ConjugateGP(mean_func=pm.gp.mean.Constant(pm.Normal("c")), cov_func=approximate)
        gp.marginal_likelihood("y", X, y, 0.3)
    function = logp_and_gradient(model, "NUMBA")
    # Only y, which may be set, is held and compared. The basis alone would be 12 times as much.
    assert steps_memory(function, 0.0, 0.1) < 1.5 * 8 * n
    features = pmgp.cov.HilbertSpace(cov, 12, (-3, 8)).features(X).eval(mode="FAST_COMPILE")
    for values in (np.sin(X[:, 0]), np.cos(X[:, 0])):
        y.set_value(values)
        A, projected = np.eye(12) + features.T @ features / 0.09, features.T @ (values - 0.1) / 0.09
        quadratic = np.sum((values - 0.1) ** 2) / 0.09 - projected @ np.linalg.solve(A, projected)
        exact = -(quadratic + np.linalg.slogdet(A)[1] + n * np.log(2 * np.pi * 0.09)) / 2
        assert function(0.0, 0.1)[0] == pytest.approx(exact, rel=1e-9)


def test_a_basis_that_is_set_afterwards_is_reduced_again():
    X, y = RNG.uniform(0, 6, (200, 1)), RNG.normal(size=200)
    with pm.Model() as model:
        speed = pm.Data("speed", 1.0)
        cov = pmgp.cov.Features(1, lambda X: pm.math.cos(speed * X), pm.LogNormal("v"))
        pmgp.ConjugateGP(cov_func=cov).marginal_likelihood("y", X, y, 0.5)
    function = logp_and_gradient(model)
    for value in (1.0, 2.0):
        speed.set_value(value)
        oracle = Oracle(Kernels().linear(0.0), np.cos(value * X), y, 0.5)
        assert function(0.0)[0] == pytest.approx(oracle.log_evidence(), rel=1e-10)


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("counts", ["equal", "unequal"])
def test_tied_inputs_cost_by_their_distinct_values(by_row, counts):
    distinct, k = RNG.uniform(0, 3, (25, 2)), Kernels(2)
    X = distinct[np.arange(150) % 25 if counts == "equal" else RNG.integers(25, size=150)]
    y, weights = (
        np.sin(X.sum(axis=1)) + RNG.normal(size=150),
        RNG.uniform(1, 2, 150) if by_row else 1,
    )

    def kernel(t):
        return k.radial("RatQuad", t[0], (0, 1), alpha=t[1])

    theta = np.array([0.8, 1.5, 0.2, 0.7])
    gp = check_gradient(kernel, X, y, theta, sigma=lambda t: t[-1] * weights)
    assert re.match(r"dense solver \(at 2\d distinct inputs\)", gp.explain())
    post, oracle = gp.posterior({"t": theta}), Oracle(kernel(theta), X, y - 0.2, 0.7 * weights)
    assert_allclose(post.covariance(X[:3] + 0.1), oracle.predict(X[:3] + 0.1)[1], atol=1e-10)
    rows = np.arange(150)
    mean, _ = oracle.predict_rows(rows[rows % 7 == 3], rows[rows % 7 != 3])
    assert_allclose(post.leave_one_out(rows % 7)["mean"].squeeze()[3::7], mean + 0.2, atol=1e-10)


class Cauchy(C.Stationary):
    def full_from_distance(self, dist, squared=False):
        return 1 / (1 + (dist if squared else dist**2))


LINE, CLOUD = RNG.uniform(0, 100, 1500), RNG.uniform(0, 9, (6000, 2))
GRID = pm.math.cartesian(np.arange(50.0), np.arange(40.0))


@pytest.mark.parametrize(
    ("cov", "X", "solver", "advice"),
    [
        (
            C.Matern32(1, 1.0),
            LINE,
            "dense",
            'no approximation, pass solver="auto". The state_space',
        ),
        (
            C.RatQuad(1, 2.0, 1.0),
            LINE,
            "auto",
            "no approximation, use Matern52 in place of RatQuad",
        ),
        (C.RatQuad(1, 2.0, 1.0) + Cauchy(1, 2.0), LINE, "auto", "of RatQuad and Cauchy"),
        (C.Matern32(2, 1.0), GRID, "auto", "one Matern52 for each column.* The kronecker"),
        (C.Matern32(2, 1.0), CLOUD, "auto", "approximately, pass solver=pmgp.Vecchia"),
        (Cauchy(2, 1.0), CLOUD[:2500], "auto", "approximately, .*InducingPoints"),
    ],
)
def test_explain_offers_the_least_change_and_its_gain(cov, X, solver, advice):
    text = pmgp.ConjugateGP(cov_func=cov, solver=solver).explain(X)
    assert re.match(r"dense solver, n = [\d,]+: about [\d.]+ m?s and ", text)
    assert re.search(rf"\nTo go about [\d,.]+ times faster.*{advice}", text)


def test_explain_lists_every_obstacle_and_has_no_advice_for_a_fast_model():
    cov = C.RatQuad(2, 2.0, 1.0, active_dims=[0]) + C.Matern32(2, 1.0)
    [line] = (
        x
        for x in pmgp.ConjugateGP(cov_func=cov).explain(CLOUD).splitlines()
        if x.startswith("state")
    )
    assert "RatQuad has no" in line
    assert "Matern32 acts on 2 columns" in line
    assert "\n" not in pmgp.ConjugateGP(cov_func=C.ExpQuad(1, 1.0)).explain(
        LINE.repeat(50) + RNG.normal(size=75_000)
    )
