"""Which solver each kernel gets, and what happens where one stops applying."""

import re

import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose
from scipy import interpolate, optimize
from threadpoolctl import threadpool_info, threadpool_limits

import pmgp
from pmgp.algebra.points import Points
from pmgp.errors import TooLargeError
from pmgp.graphs.evaluator import Evaluator
from pmgp.jit import lapack
from pmgp.jit.lapack import Blocks
from pmgp.solvers import costs
from pmgp.solvers.dense.solver import DensePlan
from pmgp.solvers.seam import Solver
from pmgp.solvers.tied.solver import Tied
from tests.cov import cases
from tests.oracle import Kernels, Oracle, Pair, logp_and_gradient, slopes
from tests.solvers.routes import ROUTES

C = pm.gp.cov
RNG = np.random.default_rng(7)


@pytest.mark.parametrize("shift", [0, cases.FAR])
@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.name)
def test_each_of_our_kernels_runs_on_its_solver_with_the_right_answer(case, shift):
    y = np.cos(np.arange(len(cases.X)))
    post = pmgp.ConjugateGP(cov_func=case.kernel(shift), solver=case.solver).condition(
        cases.X + shift, y, 0.3
    )
    oracle = Oracle(Pair(None, case.matrix), cases.X, y, 0.3)
    assert post.log_evidence() == pytest.approx(oracle.log_evidence(), rel=1e-8)
    covariance, found = oracle.predict(cases.XS)[1], post.covariance(cases.XS + shift)
    # An approximation's own tests check the variance that it adds to the diagonal.
    compared = ~np.eye(len(found), dtype=bool) | (
        case.name not in ("HilbertSpace", "InducingPoints")
    )
    assert_allclose(found.to_numpy()[compared], covariance[compared], atol=1e-8)


@pytest.mark.parametrize(("ls", "count"), [(1, 10), (0.2, 26), (0.05, 85)])
def test_periodics_series_is_cut_at_rounding_level(ls, count):
    gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Periodic(1, 2.0, ls=ls))
    features = int(re.search(r"(\d+) fixed feature", gp.explain())[1])
    # The cut is rounded up by at most an eighth.
    assert count - 2 <= features // 2 <= 1.125 * (count + 2)


@pytest.mark.parametrize("decaying", [False, True])
def test_the_cut_follows_a_random_lengthscale_and_stays_exact(decaying, monkeypatch):
    X, k = RNG.uniform(0, 9, (60, 1)), Kernels()
    monkeypatch.setattr(costs, "PREFERENCE", 1e3)  # A series wins until it has too many harmonics.

    def kernel(ls):
        return k.periodic(2.0, ls) * (k.radial("Matern12", 5.0) if decaying else 1.0)

    def expected(ls):
        return Oracle(kernel(ls), X, np.sin(X[:, 0]), 0.3).log_evidence()

    with pm.Model() as model:
        gp = pmgp.ConjugateGP(cov_func=kernel(pm.Normal("ls", 1, 0.1)).pymc)
        gp.marginal_likelihood("y", X, np.sin(X[:, 0]), 0.3)
    function = logp_and_gradient(model)
    for ls in (5.0, 1.0, 0.2, 0.05, 1e-3):
        assert_allclose(function(ls), [expected(ls), slopes(expected, ls, 1e-5 * ls)], rtol=1e-6)


def test_a_lengthscale_too_short_to_fit_raises_with_the_bound_that_works():
    t = np.arange(500_000) ** 1.001
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=C.Periodic(1, np.pi * 100, ls=pm.LogNormal("ls", -3, 2)))
        with pytest.raises(TooLargeError, match=r"Keep ls above 0\.\d+"):
            gp.marginal_likelihood("y", t, t, 1.0)


@pytest.mark.parametrize("seasonal", [False, True])
def test_memory_advice_names_the_lengthscale_at_fault_and_a_bound_that_fits(seasonal):
    X = RNG.uniform(0, 1000, (200_000, 2))

    def explain(ls):
        kernel = C.ExpQuad(2, ls=ls, active_dims=[0]) + C.Matern32(2, ls=1.0, active_dims=[1])
        if seasonal:
            kernel += C.Periodic(2, 7.0, ls=1.0, active_dims=[0])
        return pmgp.ConjugateGP(cov_func=kernel).explain(X)

    with pytest.raises(TooLargeError, match=r"ExpQuad has ls=0\.01,") as raised:
        explain(0.01)
    assert "Periodic has" not in str(raised.value)
    bound = float(re.search(r"Keep ls above (.+?),", str(raised.value))[1])
    assert explain(1.5 * bound).startswith("low_rank")


@pytest.mark.parametrize("name", ["Matern32", "ExpQuad", "with a line"])
def test_one_step_on_tied_rows_forms_no_dense_matrix(name, monkeypatch):
    t, y = RNG.integers(60, size=600).astype(float), RNG.normal(size=600)
    kernel = (C.ExpQuad if name == "ExpQuad" else C.Matern32)(1, ls=4.0)
    if name == "with a line":
        kernel += 1e-3 * C.Linear(1, c=30.0)
    expected = pmgp.ConjugateGP(cov_func=kernel, solver="dense").condition(t, y, 0.5)
    expected = expected.one_step_ahead()
    post = pmgp.ConjugateGP(cov_func=kernel).condition(t, y, 0.5)
    assert "60 distinct" in post.explain()
    solver = DensePlan.solver

    def only_small(plan, points, noise):
        assert len(points) <= 60
        return solver(plan, points, noise)

    monkeypatch.setattr(DensePlan, "solver", only_small)
    xr.testing.assert_allclose(post.one_step_ahead(), expected, rtol=1e-8, atol=1e-10)


def test_large_groups_of_tied_rows_are_left_out_without_their_blocks(monkeypatch):
    t, y, halves = np.arange(2400) % 9.0, RNG.normal(size=2400), np.arange(2400) // 1200
    gp = pmgp.ConjugateGP(cov_func=C.RatQuad(1, alpha=2.0, ls=3.0))
    post = gp.condition(t, y, 1.0)
    monkeypatch.delattr(Tied, "precision_blocks")
    monkeypatch.delattr(Solver, "precision_blocks")
    others = [gp.condition(t[halves != i], y[halves != i], 1.0).log_evidence() for i in (0, 1)]
    found = post.leave_one_out(halves)["log_density"]
    assert_allclose(np.ravel(found), post.log_evidence() - np.array(others), rtol=1e-9)


def test_a_weekly_period_on_whole_days_has_seven_features():
    assert "at 7 distinct" in pmgp.ConjugateGP(cov_func=C.Periodic(1, 7, ls=0.1)).explain(
        np.arange(1000)
    )


def test_a_shared_term_with_all_times_distinct_suggests_the_hilbert_space_form():
    X = np.column_stack([RNG.uniform(0, 9, 3000), np.arange(3000) % 50])
    gp = pmgp.ConjugateGP(cov_func=ROUTES["equal groups"].kernel().pymc)
    assert "HilbertSpace" in gp.explain(X)


def test_a_grid_takes_noise_along_one_axis_and_nothing_else():
    route = ROUTES["outputs"]
    X, gp, sigma = route.X, route.gp(), 0.2 + route.X[:, 1] / 5
    post, oracle = gp.condition(X, route.y, sigma), Oracle(route.kernel(), X, route.y, sigma)
    assert_allclose(post.covariance(route.Xnew), oracle.predict(route.Xnew)[1], atol=1e-9)
    with pytest.raises(ValueError, match="vary along one axis"):
        gp.condition(X, route.y, 0.2 + X.sum(axis=1) / 5)
    assert "1 hole" in gp.condition(X[1:], route.y[1:], 0.2).explain()

    def expected(sd):
        return Oracle(route.kernel(), X, route.y, sd[X[:, 1].astype(int)]).log_evidence()

    with pm.Model() as model:
        gp.marginal_likelihood(
            "y", X, route.y, pm.Normal("sd", 0.3, 0.01, shape=3)[X[:, 1].astype(int)]
        )
    sd = np.array([0.2, 0.3, 0.5])
    assert_allclose(logp_and_gradient(model)(sd)[1], slopes(expected, sd), rtol=1e-6)


def test_a_line_through_unix_seconds_keeps_its_digits():
    t, y = 1.7e9 + np.arange(50.0), 0.5 * np.arange(50.0) + RNG.normal(size=50)
    post = pmgp.ConjugateGP(cov_func=1e6 * C.Linear(1, 0.0) + 1e26).condition(t, y, 1.0)
    assert_allclose(post.predict(t)["mean"], np.polynomial.Polynomial.fit(t, y, 1)(t), atol=1e-4)


def test_the_spline_kernel_with_a_line_is_the_smoothing_spline():
    t, new = np.sort(RNG.uniform(0, 5, 80)), np.linspace(0.3, 4.7, 9)
    y, penalty = np.sin(t) + 0.2 * RNG.normal(size=80), 0.3
    kernel = pmgp.cov.IntegratedBrownian(1) * (1 / penalty) + 1e10 * C.Linear(1, 0.0) + 1e10
    post, spline = (
        pmgp.ConjugateGP(cov_func=kernel).condition(t, y, 1.0),
        interpolate.make_smoothing_spline(t, y, lam=penalty),
    )
    assert post.solver == "low_rank"
    assert_allclose(post.predict(new)["mean"], spline(new), atol=1e-7)
    assert_allclose(post.derivative().predict(new)["mean"], spline(new, 1), atol=1e-7)


def test_brownian_motion_recovers_the_nile_variances():
    # Durbin and Koopman, Time Series Analysis by State Space Methods, chapter 2.
    nile = sm.datasets.nile.load_pandas().data
    with pm.Model() as model:
        logs = pm.Normal("logs", 8, 1, shape=2)
        gp = pmgp.ConjugateGP(cov_func=pm.math.exp(logs[1]) * pmgp.cov.Brownian(1, 1871) + 1e12)
        gp.marginal_likelihood("y", nile["year"], nile["volume"], pm.math.exp(logs[0] / 2))
    function = logp_and_gradient(model)
    best = optimize.minimize(lambda x: tuple(-each for each in function(x)), [9.0, 7.0], jac=True)
    assert_allclose(np.exp(best.x), [15099, 1469.1], rtol=0.01)


@pytest.mark.parametrize(("n", "expected"), [(50, 1), (400, 2)])
def test_only_large_dense_models_keep_their_blas_threads(n, expected, monkeypatch):
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    seen, factor = [], Blocks.factor
    monkeypatch.setattr(Blocks, "factor", lambda *args: seen.append(threads()) or factor(*args))
    with pm.Model() as model:
        gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.ExpQuad(1, ls=pm.LogNormal("ls")), solver="dense")
        gp.marginal_likelihood("y", np.arange(n), np.zeros(n), 0.3)
    seen.clear()
    with threadpool_limits(2):
        logp_and_gradient(model)(0.0)
        gp.posterior({"ls": 1.0}).predict([0.5])
        assert threads() == {2}
    assert seen == [{expected}] * 2


@pytest.mark.parametrize("size", [32, 33])
@pytest.mark.parametrize("ls", [0.5, 1e5])
def test_an_evenly_spaced_axis_splits_in_two_and_matches_the_oracle(size, ls, monkeypatch):
    sizes, decompose = [], lapack.eigh
    monkeypatch.setattr(lapack, "eigh", lambda K: sizes.append(len(K)) or decompose(K))
    X = pm.math.cartesian(np.linspace(0, 3, size), np.array([0, 1, 3.0]))
    kernel, y = Kernels(2).radial("ExpQuad", ls, (0, 1)), np.sin(7 * X.sum(axis=1))
    post, oracle = (
        pmgp.ConjugateGP(cov_func=kernel.pymc, solver="kronecker").condition(X, y, 0.3),
        Oracle(kernel, X, y, 0.3),
    )
    assert post.log_evidence() == pytest.approx(oracle.log_evidence(), rel=1e-10)
    assert_allclose(post.covariance(X[:5] + 0.1), oracle.predict(X[:5] + 0.1)[1], atol=1e-10)
    assert set(sizes) == {3, 16, size - 16}


@pytest.mark.parametrize("has_rat_quad", [True, False])
def test_a_kernel_that_is_dense_anyway_has_one_plan_for_all_lengthscales(has_rat_quad):
    """Each new plan would be recorded afresh, at twenty times the cost of a gradient."""
    t, plans = np.sort(np.random.default_rng(0).uniform(0, 30, 400))[:, None], set()
    with pm.Model() as model:
        kernel = pm.gp.cov.Periodic(1, 1.0, pm.LogNormal("ls")) * pm.gp.cov.Matern12(1, 20.0)
        gp = pmgp.ConjugateGP(
            cov_func=kernel + pm.gp.cov.RatQuad(1, 1, 2) if has_rat_quad else kernel
        )
        gp.marginal_likelihood("y", t, np.sin(6 * t[:, 0]), 0.3)
    planner = gp._regression.options.planner(evaluations=10_000)
    for ls in (0.03, 0.05, 0.3, 1, 30):
        slots = Evaluator(gp._regression.prior.slots, {model["ls"]: ls})()
        plans.add(planner.choice(Points(slots, planner.form.roles), np.array([0.09])).plan)
    if has_rat_quad:
        assert len(plans) <= 2 and {plan.name for plan in plans} == {"dense"}
    else:
        assert {plan.name for plan in plans} == {"dense", "state_space"}
