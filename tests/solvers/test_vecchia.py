"""`Vecchia` against NumPy: exact with every neighbour, and otherwise true to its definition."""

import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.gradient import NullTypeGradError
from scipy import stats
from scipy.spatial.distance import cdist

import pmgp
from pmgp.algebra.form import KernelTerm
from pmgp.algebra.points import Gradient, Points, Role
from pmgp.jit import cores
from pmgp.solvers import costs
from pmgp.solvers.vecchia.field import Field
from pmgp.solvers.vecchia.method import VecchiaMethod
from pmgp.solvers.vecchia.metric import Embedding, axes_of
from pmgp.solvers.vecchia.neighbours import Neighbours
from pmgp.solvers.vecchia.option import Metric
from pmgp.solvers.vecchia.root import FieldRoot
from pmgp.structure.leaves.matern import HalfIntegerMatern
from tests.oracle import (
    PROFILES,
    QUICK,
    Kernels,
    Oracle,
    Pair,
    assert_draws_follow,
    logp_and_gradient,
    slopes,
)

C, K = pm.gp.cov, Kernels(3)
RNG = np.random.default_rng(0)
N, SIGMA, TIGHT = 41, 0.3, {"rtol": 1e-8, "atol": 1e-8}
X, XNEW, Y = RNG.random((N, 3)), RNG.random((6, 3)), RNG.standard_normal(N)
TIED = np.r_[X[:30], X[:8], X[:3]]
EVERY = pmgp.Vecchia(N - 1)


def warped(ls):
    def formula(X, Xs):
        return np.exp(-cdist(np.sin(3 * X), np.sin(3 * (X if Xs is None else Xs))) / ls)

    return Pair(C.WarpedInput(3, C.Matern12(3, ls=ls), lambda X: pt.sin(3 * X)), formula)


def turned(angle, ls):
    def formula(X, Xs):
        axes = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        ends = (x[:, :2] @ axes / [ls, 0.2] for x in (X, X if Xs is None else Xs))
        return PROFILES["Matern32"](cdist(*ends))

    inner = C.Matern32(3, ls=pt.stack([ls, 0.2]), active_dims=[0, 1])
    return Pair(pmgp.cov.Rotated(inner, angle), formula)


def space(ls):
    return K.radial("Matern32", ls, (0, 1))


KERNELS = {
    "by column": lambda a, b: K.radial("Matern52", b * np.array([1, 2, 0.5]), (0, 1, 2)) * a,
    "space times time": lambda a, b: space(b) * K.radial("Matern12", a, (2,)),
    "sum": lambda a, b: K.radial("ExpQuad", b, (2, 0)) * a + K.radial("RatQuad", a, (1,), alpha=b),
    "any nu": lambda a, b: K.radial("Matern", b, (0, 1), nu=a),
    "waves": lambda a, b: space(b) * K.periodic(a, b, (2,)) + K.oscillator(b, a / 3) * space(1.0),
    "features on top": lambda a, b: (
        space(b) + K.linear(0.5, (1, 2)) * a + K.constant(a) + K.periodic(0.7, a, (2,))
    ),
    "rotated": turned,
    "warped": lambda a, b: warped(b) * a,
}


def condition(kernel, X=X, y=Y, sigma=SIGMA, solver=EVERY, **options):
    gp = pmgp.ConjugateGP(cov_func=getattr(kernel, "pymc", kernel), solver=solver)
    return gp.condition(X, y, sigma, progressbar=False, **options)


def use_form(monkeypatch, on_f):
    def only(method, *_):
        return [(replace(method.setting, on_f=on_f), None)]

    monkeypatch.setattr(VecchiaMethod, "candidates", only)


@pytest.fixture(params=[False, True], ids=["on y", "on f"])
def on_f(request, monkeypatch):
    use_form(monkeypatch, request.param)
    return request.param


@pytest.mark.parametrize(
    ("name", "inputs", "shape"),
    [
        *((name, X, 1.0) for name in KERNELS),
        ("by column", X, np.linspace(0.5, 2, N)),
        ("by column", TIED, 1.0),
        ("features on top", TIED, np.linspace(0.5, 2, N)),
    ],
)
def test_with_every_neighbour_it_is_exact(name, inputs, shape, on_f, python_calls):
    with pm.Model() as model:
        a, b, sigma, level = (pm.Flat(each) for each in ("a", "b", "sigma", "level"))
        for each in (a, b, sigma):
            model.set_initval(each, 1.0)
        gp = pmgp.ConjugateGP(
            mean_func=pm.gp.mean.Constant(level), cov_func=KERNELS[name](a, b).pymc, solver=EVERY
        )
        gp.marginal_likelihood("y", inputs, Y, sigma * shape)

    def oracle(at):
        return Oracle(KERNELS[name](*at[:2]), inputs, Y - at[3], at[2] * shape)

    function = logp_and_gradient(model)
    for at in ([1.3, 0.4, 0.3, 0.2], [1.2, 0.45, 0.35, 0.1]):
        python_calls.clear()
        value, *gradient = function(*at)
        assert value == pytest.approx(oracle(at).log_evidence(), rel=1e-10)
        assert_allclose(gradient, slopes(lambda x: oracle(x).log_evidence(), at, 1e-4), **TIGHT)
    assert on_f or not python_calls

    post = gp.posterior(dict(zip(("a", "b", "sigma", "level"), at, strict=True)), progressbar=False)
    exact, found = oracle(at), post.predict(XNEW)
    mean, covariance = exact.predict(XNEW)
    assert_allclose(found["mean"], mean + at[3], **TIGHT)
    assert_allclose(found["sd"] ** 2, np.diag(covariance), **TIGHT)
    assert_allclose(post.covariance(XNEW), covariance, **TIGHT)
    assert_allclose(post.leave_one_out()["sd"][0, 0], np.diag(np.linalg.inv(exact.K)) ** -0.5)


def test_replicates_gaps_a_scale_prior_and_a_mean_by_row_agree_with_the_dense_solver(on_f):
    y = np.array([Y, Y[::-1], Y**2])
    y[1, :5] = np.nan
    results = []
    for solver in (EVERY, "dense"):
        with pm.Model() as model, pytest.warns(pmgp.MissingDataWarning):
            gp = pmgp.ConjugateGP(
                mean_func=pm.gp.mean.Linear(pm.Normal("slopes", 0.2, shape=3)),
                cov_func=C.Matern32(3, ls=pm.LogNormal("ls", shape=3)),
                solver=solver,
            )
            gp.marginal_likelihood("y", X, y, pm.HalfNormal("sigma"), scale_prior=(3, 2))
        point = model.initial_point()
        post = gp.posterior(point)
        held = post.leave_one_out(np.arange(N) // 7), post.one_step_ahead(2), post.band(XNEW)
        found = [*logp_and_gradient(model)(**point), *(x for each in held for x in each.values())]
        results.append(np.concatenate(found, axis=None))
    assert_allclose(*results, **TIGHT)


def test_coefficients_correlated_noise_and_the_mean_over_fresh_noise_are_exact_too(on_f):
    line = pmgp.cov.Features(3, None, weight_cov=4.0)
    field, noise = space(0.4).pymc, 0.1 * C.Matern12(3, 0.1, active_dims=[2]) + C.WhiteNoise(0.2)
    ours, exact = (condition(field + line, sigma=noise, solver=x) for x in (EVERY, "dense"))
    xr.testing.assert_allclose(ours.coefficients(line), exact.coefficients(line), **TIGHT)
    for view in (lambda x: x, lambda x: x.component(field), lambda x: x.component(line)):
        assert_allclose(view(ours).covariance(XNEW), view(exact).covariance(XNEW), **TIGHT)
    draws = ours.draw(XNEW, 4000, noise=True, random_seed=1)
    assert_draws_follow(draws, exact.predict(XNEW)["mean"], exact.covariance(XNEW, noise=True).data)
    ours, exact = (
        pmgp.band_coverage(gp, X, lambda X: X[:, 0], SIGMA, XNEW)
        for gp in (pmgp.ConjugateGP(cov_func=field + line, solver=x) for x in (EVERY, "dense"))
    )
    xr.testing.assert_allclose(ours, exact, **TIGHT)


def test_effects_for_groups_stay_exact(on_f):
    frame = pd.DataFrame({"east": X[:, 0], "north": X[:, 1], "sensor": list("abc" * 14)[:N]})
    results = []
    for solver in (EVERY, "dense"):
        with pm.Model() as model:
            offsets = pmgp.cov.ByGroup(C.Constant(pm.HalfNormal("v")), 2, input_dim=3)
            kernel = space(pm.LogNormal("ls", -1)).pymc + offsets + C.Constant(2.0)
            gp = pmgp.ConjugateGP(cov_func=kernel, solver=solver)
            gp.marginal_likelihood("y", frame, Y, SIGMA)
        post = gp.posterior(point := model.initial_point())
        held = post.coefficients(offsets), post.population().band(frame), post.leave_one_out()
        found = [*logp_and_gradient(model)(**point), *(x for each in held for x in each.values())]
        results.append(np.concatenate(found, axis=None))
        mean, covariance = post.predict(frame[:4])["mean"].data, post.covariance(frame[:4]).data
        assert_draws_follow(post.draw(frame[:4], 2000, random_seed=1), mean, covariance)
    assert_allclose(*results, **TIGHT)


def test_new_data_get_new_neighbours_and_no_gradient(on_f):
    with pm.Model() as model:
        gp = pmgp.ConjugateGP(cov_func=space(pm.LogNormal("ls")).pymc, solver=pmgp.Vecchia(4))
        gp.marginal_likelihood("y", pm.Data("X", X), pm.Data("values", Y), SIGMA)
        function = logp_and_gradient(model)
        for inputs in (X, X**2, TIED[5:]):
            pm.set_data({"X": inputs, "values": Y[: len(inputs)]})
            fresh = condition(space(1.0), inputs, Y[: len(inputs)], solver=pmgp.Vecchia(4))
            assert function(0.0)[0] == pytest.approx(fresh.log_evidence(), rel=1e-12)
    [ls] = model.value_vars
    curvature = pt.grad(pt.grad(model.observedlogp, ls), ls).eval({ls: 0.0}, mode=QUICK)
    assert curvature == pytest.approx(slopes(lambda x: function(x)[1], 0.0), rel=1e-6)
    with pytest.raises(NullTypeGradError, match="must stay fixed"):
        pt.grad(model.observedlogp, model["X"])


def maximin_by_definition(X):
    gaps = np.full(len(X), np.inf)
    order = [np.argmin(cdist(X, [(X.min(axis=0) + X.max(axis=0)) / 2]))]
    for _ in X[1:]:
        gaps = np.minimum(gaps, np.linalg.norm(X - X[order[-1]], axis=1))
        order.append(np.argmax(gaps))
    return np.array(order)


def precision_by_definition(covariance, X, count):
    order, root = maximin_by_definition(X), np.zeros_like(covariance)
    for i, row in enumerate(order):
        near = order[np.argsort(cdist(X[[row]], X[order[:i]])[0])[:count]]
        weights = np.linalg.solve(covariance[np.ix_(near, near)], covariance[near, row])
        root[row, row], root[row, near] = 1, -weights
        root[row] /= np.sqrt(covariance[row, row] - weights @ covariance[near, row])
    return root.T @ root


def test_few_neighbours_on_y_give_the_density_and_the_kriging_of_the_definition(monkeypatch):
    use_form(monkeypatch, on_f=False)
    X, y, scales = RNG.random((300, 3)), RNG.standard_normal(300), np.array([0.2, 0.4, 0.8])
    kernel = K.radial("Matern32", scales, (0, 1, 2))
    post = condition(kernel, X, y, solver=pmgp.Vecchia(5))
    covariance = Oracle(kernel, X, y, SIGMA).K
    precision = precision_by_definition(covariance, X / scales, 5)
    exact = stats.multivariate_normal(cov=np.linalg.inv(precision)).logpdf(y)
    assert post.log_evidence() == pytest.approx(exact, rel=1e-10)
    assert_allclose(post.leave_one_out()["mean"][0, 0], y - precision @ y / np.diag(precision))
    weights = np.zeros((len(XNEW), 300))
    for own, x in zip(weights, XNEW[:, None], strict=True):
        near = np.argsort(cdist(x / scales, X / scales)[0])[:10]
        own[near] = np.linalg.solve(covariance[np.ix_(near, near)], kernel(X[near], x))[:, 0]
    cross = weights @ kernel(X, XNEW)
    assert_allclose(post.predict(XNEW)["mean"], weights @ y, **TIGHT)
    spread = kernel(XNEW) - cross - cross.T + weights @ covariance @ weights.T
    assert_allclose(post.covariance(XNEW), spread, **TIGHT)


@given(st.integers(1, 150), st.integers(1, 4), st.integers(1, 12), st.booleans(), st.booleans())
def test_the_order_is_maximin_and_the_neighbours_are_the_nearest(n, p, count, on_grid, in_turn):
    rng = np.random.default_rng([n, p])
    X = rng.integers(5, size=(n, p)) * 1.0 if on_grid else rng.standard_normal((n, p)) ** 3
    near = Neighbours(X, count, in_turn)
    assert sorted(near.order) == list(range(n))
    distances = cdist(X[near.rows], X[near.rows])
    for i, point in enumerate(near.order):
        *members, own = near.members[point]
        members, earlier = [x for x in members if x < n], near.order[:i]
        assert own == point and len(set(members) & set(earlier)) == len(members)
        assert_allclose(distances[point, members], np.sort(distances[point, earlier])[:count])
        if in_turn:
            assert near.rows[point] == i
        elif i:
            farthest = distances[np.ix_(near.order[i:], earlier)].min(axis=1).max()
            assert distances[point, earlier].min() == pytest.approx(farthest)


@pytest.fixture(scope="module")
def square():
    rng = np.random.default_rng(1)
    X, new, fields = rng.random((3000, 2)), rng.random((500, 2)), {}
    for name, inputs in (("Matern12", X), ("Matern32", X), ("ExpQuad", X[:1000])):
        covariance = PROFILES[name](cdist(inputs, inputs) / 0.1) + SIGMA**2 * np.eye(len(inputs))
        y = np.linalg.cholesky(covariance) @ rng.standard_normal(len(inputs))
        fields[name] = getattr(C, name)(2, ls=0.1), inputs, y
    return fields, new


@pytest.mark.parametrize("name", ["Matern12", "Matern32"])
def test_the_default_is_close_to_exact_and_the_report_says_how_close(square, name):
    fields, new = square
    post = condition(*fields[name], solver=pmgp.Vecchia())
    dense = condition(*fields[name], solver="dense")
    ours, exact = post.predict(new), dense.predict(new)
    shift = np.sqrt((((ours["mean"] - exact["mean"]) / exact["sd"]) ** 2).mean()).item()
    wider = abs(ours["sd"] / exact["sd"] - 1).max().item()
    assert shift < 0.05 and wider < 0.03
    report = pmgp.check_neighbors(post, new, patch=3000)
    found = report.table.loc["exact on a patch", ["mean_rms", "sd_max", "log_evidence"]]
    assert_allclose(found, [shift, wider, dense.log_evidence() - post.log_evidence()], rtol=1e-6)
    assert report.suffice and repr(report).startswith(f"{report.neighbors} neighbors suffice")
    assert report.better_scales is None


def test_the_report_flags_three_neighbours_on_a_smooth_field(square):
    fields, new = square
    post = condition(*fields["ExpQuad"], solver=pmgp.Vecchia(3))
    report = pmgp.check_neighbors(post, new, patch=500)
    assert not report.suffice and (report.table["mean_rms"] > 0.5).all()
    assert "too few for the means, the sds and the evidence" in repr(report)
    with pytest.raises(ValueError, match="patch is 4"):
        pmgp.check_neighbors(post, new, patch=4)
    with pytest.raises(ValueError, match="exact and has no neighbors"):
        pmgp.check_neighbors(condition(space(0.3), solver="auto"), XNEW)


def test_a_point_depends_on_no_other_and_joint_draws_keep_to_the_pointwise_results(square):
    fields, new = square
    post = condition(*fields["Matern32"], solver=pmgp.Vecchia())
    band = post.band(new)
    for rows in ([7], slice(None, None, -3)):
        assert_allclose(post.band(new[rows]).to_dataarray(), band.to_dataarray()[:, rows], 1e-12)
    close = np.r_[0.5 + 0.05 * new[:8], fields["Matern32"][1][:1]]
    draws = post.draw(close, 1500, random_seed=1, progressbar=False)
    assert_draws_follow(draws, post.predict(close)["mean"].data, post.covariance(close).data)


def test_the_order_of_the_rows_does_not_matter_even_on_a_grid(on_f):
    grid = pm.math.cartesian(np.arange(12.0), np.arange(15.0))
    y, shuffled = RNG.standard_normal(180), RNG.permutation(180)
    first, second = (
        condition(C.Matern32(2, ls=3), grid[rows], y[rows], solver=pmgp.Vecchia(6))
        for rows in (slice(None), shuffled)
    )
    assert first.log_evidence() == pytest.approx(second.log_evidence(), rel=1e-14)
    assert_allclose(*(each.predict(grid + 0.5)["mean"] for each in (first, second)), atol=1e-13)


def test_threads_change_no_digit_and_a_failure_on_any_gives_minus_infinity(square, monkeypatch):
    _, inputs, y = square[0]["Matern32"]
    use_form(monkeypatch, on_f=False)
    monkeypatch.setattr(costs, "vecchia", lambda *_: (0.2, 0.0))
    with pm.Model() as model:
        kernel = pm.Flat("variance", initval=1.0) * C.Matern32(2, ls=pm.LogNormal("ls"))
        gp = pmgp.ConjugateGP(cov_func=kernel, solver=pmgp.Vecchia(10))
        gp.marginal_likelihood("y", inputs, y, pm.HalfNormal("sigma") * (1 + inputs[:, 0]))
    function, results, started, start = logp_and_gradient(model), [], [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda x: started.append(x) or start(x))
    for count in (1, 3):
        monkeypatch.setattr(cores, "free_cores", lambda count=count: count)
        results.append(function(1.0, -2.0, -1.0))
        assert len(started) == count - 1
    assert_array_equal(*results)
    # A shorter step would magnify the rounding of a log density in the thousands.
    expected = slopes(lambda x: function(*x)[0], [1, -2, -1], step=1e-3)
    assert_allclose(results[0][1:], expected, rtol=1e-7)
    assert function(1.0, np.nan, -1.0)[0] == -np.inf


def test_a_pair_of_inputs_too_close_for_no_noise_brings_jitter_with_a_warning(square):
    kernel, inputs, y = square[0]["Matern12"]
    post = condition(kernel, inputs, y, 0, pmgp.Vecchia(20))
    assert_allclose(post.predict(inputs[:50])["mean"], y[:50], atol=1e-9)
    with pytest.warns(pmgp.JitterWarning):
        condition(kernel, np.r_[inputs, inputs[-1:] + 1e-13], np.r_[y, y[-1]], 0, pmgp.Vecchia(20))


def test_it_is_offered_but_never_chosen():
    gp, inputs = pmgp.ConjugateGP(cov_func=C.Matern32(2, ls=0.1)), RNG.random((5000, 2))
    assert gp.explain(inputs).startswith("dense") and "solver=pmgp.Vecchia()" in gp.explain(inputs)
    with pytest.raises(ValueError, match=r"(?s)needs .* GB.*solver=pmgp\.Vecchia"):
        gp.condition(RNG.random((400_000, 2)), np.zeros(400_000), 0.1)
    series = pmgp.ConjugateGP(cov_func=C.Matern32(1, ls=0.1), solver=pmgp.Vecchia())
    assert "state_space solver is exact" in series.explain(inputs[:, 0])


def test_forward_draws_work_on_a_frame_with_dates():
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.rint(X[:, 2] * 300), "D")
    frame = pd.DataFrame({"east": X[:, 0], "north": X[:, 1], "day": days})
    with pm.Model():
        kernel = C.Matern32(3, ls=[0.3, 0.3, 100])
        gp = pmgp.ConjugateGP(cov_func=kernel, solver=pmgp.Vecchia(15), time_unit="D")
        y = gp.marginal_likelihood("y", frame, Y, 0.5)
        f = gp.conditional("f", frame[:3])
    post = gp.posterior()
    mean, covariance = post.predict(frame[:3])["mean"].data, post.covariance(frame[:3]).data
    assert_draws_follow(pm.draw(f, 300, random_seed=1, mode=QUICK), mean, covariance)
    prior = K.radial("Matern32", 0.3, (0, 1, 2))(np.c_[X[:, :2], np.rint(X[:, 2] * 300) * 0.003])
    draws = pm.draw(y, 300, random_seed=1, mode=QUICK)
    assert_draws_follow(draws, np.zeros(N), prior + 0.25 * np.eye(N))
    with pytest.raises(NotImplementedError, match="no log density"):
        pm.logp(f, np.zeros(3))


def test_what_it_cannot_do_is_refused_with_the_reason():
    near, other = space(0.1).pymc, C.WarpedInput(3, C.Matern12(2, 1.0), np.exp, active_dims=[2, 2])
    post = condition(near + other, solver=pmgp.Vecchia(5))
    with pm.Model():
        moving = pmgp.ConjugateGP(cov_func=near, solver=EVERY)
        random_inputs = pm.Normal("X", X, 0.1)
        for call, message in [
            (lambda: pmgp.Vecchia(0), "neighbors is 0"),
            (lambda: pmgp.Vecchia(2.5), "whole number"),
            (lambda: pmgp.Vecchia(scales=[1, -1]), "scales is"),
            (lambda: pmgp.ConjugateGP(solver="vecchia"), r"pmgp\.Vecchia\(\)"),
            (lambda: condition(near, solver=pmgp.Vecchia(5, [1, 2, 3])), "3 scales.*2 column"),
            (lambda: condition(near * C.Linear(3, 0.0)), "neither stationary"),
            (lambda: condition(C.Circular(3, 1.0, active_dims=[0])), "whole n × n matrix"),
            (lambda: condition(C.Linear(3, 0.0)), "No term needs it"),
            (lambda: moving.marginal_likelihood("y", random_inputs, Y, SIGMA), "are random"),
            (lambda: post.component(near).predict(XNEW), "share no column"),
            (lambda: post.derivative().predict(XNEW), "no derivatives"),
            (lambda: post.integral(0, 1, dim=0, at={1: 0.5, 2: 0.5}), "no integrals"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()


TERMS = (KernelTerm(0, 0, 1, (HalfIntegerMatern("Matern32", (0, 1), 0, (2,), 2, order=2),)),)


def points_at(theta, inputs=TIED):
    roles = Role.ROWS, Role.PARAMETER, Role.PARAMETER
    return Points([inputs, np.array(theta[0]), np.array(theta[1:])], roles)


def root_at(points, count):
    embedding = Embedding(TERMS, axes_of(TERMS), Metric((1.0, 1.0)), points)
    return FieldRoot(Field(TERMS, points, count, 1e-3, embedding))


@pytest.mark.parametrize("count", [4, N])
def test_the_root_is_that_of_the_prior_and_tied_inputs_share_a_value(count):
    points = points_at([2.0, 0.3, 0.3])
    root = root_at(points, count)
    factor = root.colour(points, None, np.eye(root.field.size))
    assert root.field.size == 30
    assert_array_equal(factor[30:38], factor[:8])
    prior = 2 * (space(0.3)(X[:30]) + 1e-3 * np.eye(30))
    expected = np.linalg.inv(precision_by_definition(prior, X[:30, :2], count))
    assert_allclose(factor[:30] @ factor[:30].T, expected, **TIGHT)


@pytest.mark.parametrize("inputs", [TIED, RNG.random((2000, 3))])
def test_the_root_pulls_gradients_back(inputs):
    theta = np.array([2.0, 0.3, 0.5])
    root = root_at(points := points_at(theta, inputs), 15)
    z, step, by_f = RNG.standard_normal((3, len(inputs)))
    z, step, gradient = (
        z[: root.field.size],
        step[: root.field.size],
        Gradient(points, frozenset([1, 2])),
    )
    by_z = root.pullback(points, None, z, None, by_f, gradient)[0]
    assert by_z @ step == pytest.approx(by_f @ root.colour(points, None, step))
    expected = slopes(lambda x: by_f @ root.colour(points_at(x, inputs), None, z), theta, 1e-4)
    assert_allclose(np.r_[gradient.slots[1], gradient.slots[2]], expected, rtol=1e-7)
