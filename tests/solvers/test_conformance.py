"""Every route through the solvers, and the dense solver on the same model, against NumPy."""

import re
from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tests.oracle import QUICK, Oracle, assert_draws_follow, logp_and_gradient, slopes
from tests.solvers.routes import GAPS, ROUTES, THETA, grid, steps

SIGMA = 0.3
TIGHT = {"rtol": 1e-8, "atol": 1e-8}
each_route = pytest.mark.parametrize("name", ROUTES)


@pytest.fixture(params=[{}, {"solver": "dense"}], ids=["own", "dense"])
def solver(request, monkeypatch):
    if not request.param:
        # So few points would be drawn from a dense factor, whatever the route.
        monkeypatch.setattr("pmgp.conditioning.conditioned._FEW_POINTS", 0)
    return request.param


def fit(name, solver=None, y=None, **options):
    route = ROUTES[name]
    parts = route.parts()
    kernel, y = sum(parts[1:], parts[0]), route.y if y is None else y
    post = route.gp(kernel, **(solver or {})).condition(route.X, y, SIGMA, **options)
    return route, parts, post, Oracle(kernel, route.X, y, SIGMA)


@each_route
def test_evidence_and_predictions_match_the_oracle(name, solver):
    route, parts, post, oracle = fit(name, solver)
    assert post.solver == solver.get("solver", route.solver)
    assert post.log_evidence() == pytest.approx(oracle.log_evidence(), rel=1e-8)
    for which, part in ((post, None), (post.component(parts[0].pymc), parts[0])):
        mean, covariance = oracle.predict(route.Xnew, part)
        found = which.predict(route.Xnew)
        assert_allclose(found["mean"], mean, **TIGHT)
        assert_allclose(found["sd"] ** 2, np.diag(covariance), **TIGHT)
        assert_allclose(which.covariance(route.Xnew), covariance, **TIGHT)


@each_route
def test_gradient_matches_finite_differences_of_the_oracle(name, solver, python_calls):
    route = ROUTES[name]
    with pm.Model() as model:
        t, extra = pm.Normal("t", THETA, 0.01), pm.Normal("extra", [SIGMA, 0.2], 0.01)
        mean = pm.gp.mean.Constant(extra[1])
        gp = route.gp(route.kernel(t), mean_func=mean, **solver)
        gp.marginal_likelihood("y", route.X, route.y, extra[0])

    def expected(point):
        return Oracle(route.kernel(point[:6]), route.X, route.y - point[7], point[6]).log_evidence()

    function = logp_and_gradient(model, QUICK if solver else "NUMBA")
    start = np.r_[THETA, SIGMA, 0.2]
    factors = [2, 1.5, 0.7, 0.5, 0.6, 1.3, 2.5, -3], [0.5, 0.6, 1.5, 2.2, 1.7, 0.7, 1.4, 4]
    # The first call records the solver's steps. The others replay them, unless a guard fails.
    for point in (*(start * factors), start):
        value, *gradient = function(point[:6], point[6:])
        assert value == pytest.approx(expected(point), rel=1e-8)
        assert_allclose(np.concatenate(gradient), slopes(expected, point), rtol=1e-6, atol=1e-6)
    python_calls.clear()
    function(start[:6] * 1.0015, start[6:] * 1.0015)
    summary = gp.explain().splitlines()[0]
    assert bool(python_calls) == ("toeplitz" in summary or "hole" in summary)
    assert gp.explain().startswith(solver.get("solver", route.solver))


@pytest.mark.parametrize(
    "name",
    [
        "sum",
        "products",
        "oscillators",
        "brownian",
        "scaled",
        "warped",
        "polynomial",
        "periodic",
        "dense products",
        "own kernel",
        "own values",
        "bell",
        "additive bells",
        "coregion",
        "grid",
    ],
)
def test_gradient_in_random_inputs_and_noise_by_row_matches_the_oracle(name, solver):
    route = ROUTES[name]
    rows = np.arange(len(route.X))
    # Ties are moved apart, as a rough kernel has a kink there.
    point = np.array([route.X[:, 0] + 0.01 * np.cos(rows), SIGMA + 0.1 * np.sin(rows)])
    with pm.Model() as model:
        x, sigma = pm.Normal("x", point[0], 0.001), pm.Normal("sigma", point[1], 0.001)
        # Random inputs lie on no grid.
        gp = route.gp(**(solver or ({"solver": "auto"} if route.solver == "kronecker" else {})))
        gp.marginal_likelihood(
            "y", pm.math.concatenate([x[:, None], route.X[:, 1:]], 1), route.y, sigma
        )

    def expected(point):
        return Oracle(
            kernel, np.column_stack([point[0], route.X[:, 1:]]), route.y, point[1]
        ).log_evidence()

    kernel = route.kernel()
    function = logp_and_gradient(model)
    function(*(point + 0.05 * np.array([np.sin(3.0 * rows) ** 2, np.ones(len(rows))])))
    assert_allclose(function(*point)[1:], slopes(expected, point), rtol=1e-6, atol=1e-6)


@each_route
def test_joint_draws_of_a_part_and_the_whole_have_the_oracles_moments(name, solver):
    route, parts, post, oracle = fit(name, solver)
    named = {"part": parts[0].pymc, "whole": [part.pymc for part in parts]}
    draws = post.draw_components(named, route.Xnew, draws=4000, random_seed=1)
    crosses = np.hstack([each(route.X, route.Xnew) for each in (parts[0], oracle.kernel)])
    own = parts[0](route.Xnew)
    prior = np.block([[own, own], [own, oracle.kernel(route.Xnew)]])
    weights = np.linalg.solve(oracle.K, crosses)
    both = np.concatenate([draws["part"], draws["whole"]], axis=-1)
    assert_draws_follow(both, oracle.y @ weights, prior - crosses.T @ weights)


@pytest.mark.parametrize("name", [name for name, route in ROUTES.items() if route.derivatives])
def test_derivatives_match_differences_of_the_oracle(name, solver):
    route, _, post, oracle = fit(name, solver)
    # Away from the data, where the posterior mean is smooth enough to difference.
    Xnew = route.Xnew[[0, 1]] + 0.137 * np.eye(route.X.shape[1])[0]
    for order in range(1, min(route.derivatives, 2) + 1):
        step = 2e-4 if order == 1 else 2e-3
        stencil = np.array([-1, 0, 1] if order == 1 else [2, -4, 2]) / (2 * step**order)
        shifts = step * np.outer([-1, 0, 1], np.eye(route.X.shape[1])[0])
        mean, covariance = oracle.predict((Xnew[:, None] + shifts).reshape(6, -1))
        difference, derivative = np.kron(np.eye(2), stencil), post.derivative(0, order)
        found, expected = derivative.predict(Xnew), difference @ covariance @ difference.T
        exact = derivative.covariance(Xnew).values
        assert_allclose(found["mean"], difference @ mean, rtol=5e-4, atol=2e-5)
        # Differences of a barely differentiable kernel converge only at first order.
        assert_allclose(exact, expected, atol=0.03 * expected.max() + 1e-14 / step ** (2 * order))
        assert_allclose(found["sd"] ** 2, np.diag(exact), **TIGHT)
        assert_allclose(
            exact, fit(name, {"solver": "dense"})[2].derivative(0, order).covariance(Xnew), **TIGHT
        )
    assert_draws_follow(derivative.draw(Xnew, 4000, random_seed=2), found["mean"].values, exact)


@each_route
def test_held_out_predictions_match_refitting(name, solver):
    route, _, post, oracle = fit(name, solver)
    rows = np.arange(len(route.X))
    order = np.argsort(route.X[:, 0], kind="stable")
    cases = [
        (post.leave_one_out(), [([i], rows[rows != i]) for i in rows]),
        (post.one_step_ahead(), [([i], order[: list(order).index(i)]) for i in rows]),
    ]
    for labels in [rows % 4, route.X[:, 1]] if route.X.shape[1] == 4 else [rows % 4]:
        splits = [(rows[labels == g], rows[labels != g]) for g in np.unique(labels)]
        cases.append((post.leave_one_out(labels), splits))
    for found, splits in cases:
        found = found.squeeze()
        for place, (held, given) in enumerate(splits):
            mean, covariance = oracle.predict_rows(held, given)
            assert_allclose(found["mean"].values[held], mean, **TIGHT)
            assert_allclose(found["sd"].values[held] ** 2, np.diag(covariance), **TIGHT)
            density = stats.multivariate_normal(mean, covariance).logpdf(oracle.y[held])
            assert_allclose(found["log_density"].values[place], density, **TIGHT)


@each_route
def test_an_unknown_scale_gives_student_t_results(name):
    a, b = 2.5, 0.7
    route, _, post, oracle = fit(name, scale_prior=(a, b))
    assert post.log_evidence() == pytest.approx(oracle.student_evidence(a, b), rel=1e-8)
    df, (mean, covariance) = 2 * a + len(route.X), oracle.predict(route.Xnew)
    covariance *= (2 * b + oracle.y @ np.linalg.solve(oracle.K, oracle.y)) / df
    upper = stats.t(df, mean, np.sqrt(np.diag(covariance))).ppf(0.95)
    assert_allclose(post.band(route.Xnew, 0.9)["upper"], upper, **TIGHT)
    assert_allclose(post.covariance(route.Xnew), covariance * df / (df - 2), **TIGHT)
    below = (post.draw(route.Xnew, 4000, random_seed=3) < upper).mean("draw")
    assert_allclose(below, 0.95, atol=5 * np.sqrt(0.95 * 0.05 / 4000))


@each_route
def test_replicates_are_independent_data_sets(name):
    y = np.stack([ROUTES[name].y, np.cos(3 * ROUTES[name].y)])
    route, _, post, oracle = fit(name, y=y)
    assert post.log_evidence() == pytest.approx(oracle.log_evidence(), rel=1e-8)
    assert_allclose(post.predict(route.Xnew)["mean"], oracle.predict(route.Xnew)[0], **TIGHT)


@each_route
def test_data_containers_may_change_their_number_of_rows(name):
    route = ROUTES[name]
    with pm.Model() as model:
        kernel = route.kernel(pm.Normal("t", THETA, 0.01))
        # These apply to any number of rows. For the others, the planner chooses afresh.
        stays = route.solver in ("state_space", "banded")
        gp = route.gp(kernel) if stays else route.gp(kernel, solver="auto")
        gp.marginal_likelihood("y", pm.Data("X", route.X), pm.Data("values", route.y), SIGMA)
    function, direction = logp_and_gradient(model), np.cos(np.arange(6))
    for rows in (slice(None), slice(3, None), slice(1)):
        pm.set_data({"X": route.X[rows], "values": route.y[rows]}, model)

        def expected(t, rows=rows):
            return Oracle(route.kernel(t), route.X[rows], route.y[rows], SIGMA).log_evidence()

        function(1.001 * THETA)
        value, gradient = function(THETA)
        assert value == pytest.approx(expected(THETA), rel=1e-8)
        along = slopes(lambda step: expected(THETA + step * direction), 0.0)
        assert gradient @ direction == pytest.approx(along, rel=1e-6, abs=1e-6)


def scattered(n, columns=1):
    return np.random.default_rng(n).uniform(0, 6, (n, columns))


def in_groups(n, count):
    return np.column_stack([scattered(n), np.arange(n) % count, np.zeros((n, 2))])


@pytest.mark.parametrize(
    ("name", "X", "plan"),
    [
        ("bell + line", 20 * scattered(500), "on top of banded"),
        ("additive bells", scattered(400, 2), "on top of independent noise"),
        ("own values", in_groups(300, 6), "each a state"),
        ("mixed model", in_groups(300, 6), "on top of grouped .*each a state"),
        ("grid + constant", grid(np.arange(16) ** 0.7, np.arange(12))[0], "on top of kronecker"),
        ("line on steps", steps(700, GAPS)[0], "on top of toeplitz .*5 hole"),
        ("grid with holes + constant", grid(*[np.arange(8) ** 0.7] * 3)[0][4:], "kronecker .*hole"),
    ],
)
def test_the_planner_nests_solvers_on_larger_data_and_they_match_the_oracle(name, X, plan):
    route = replace(ROUTES[name], data=(X, X[:4] + 0.1 * np.eye(X.shape[1])[0]))
    with pm.Model() as model:
        gp = route.gp(route.kernel(pm.Normal("t", THETA, 0.01)), solver="auto")
        gp.marginal_likelihood("y", X, route.y, SIGMA)
    assert re.search(plan, gp.explain().splitlines()[0])
    function, direction = logp_and_gradient(model), np.cos(np.arange(6))
    function(1.3 * THETA)
    value, gradient = function(THETA)

    def oracle_at(step):
        return Oracle(route.kernel(THETA + step * direction), X, route.y, SIGMA)

    oracle, post = oracle_at(0.0), gp.posterior({"t": THETA})
    assert value == pytest.approx(oracle.log_evidence(), rel=1e-8)
    along = slopes(lambda step: oracle_at(step).log_evidence(), 0.0, 1e-3)
    assert gradient @ direction == pytest.approx(along, rel=1e-6, abs=1e-6)
    mean, covariance = oracle.predict(route.Xnew)
    assert_allclose(post.predict(route.Xnew)["mean"], mean, **TIGHT)
    assert_allclose(post.covariance(route.Xnew), covariance, **TIGHT)
    variances = 1 / np.diag(np.linalg.inv(oracle.K))
    assert_allclose(post.leave_one_out()["sd"].squeeze() ** 2, variances, **TIGHT)
