"""Compiled graphs, which replay the solvers' steps with no Python."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import pmgp
from pmgp.graphs.formula import FormulaOp
from pmgp.solvers.state_space import tangents
from tests.oracle import Kernels, Oracle, logp_and_gradient, slopes
from tests.solvers.routes import ROUTES, THETA

RNG = np.random.default_rng(4)
POINT = np.array([1.1, 0.8, 2.0, 0.4, 0.7, 0.3, 0.2, 0.1])


def kernel(t):
    k = Kernels()
    return (
        k.radial("Matern32", t[0]) * k.radial("Cosine", t[2]) * t[1]
        + k.oscillator(t[2], t[3])
        + t[4]
    )


@pytest.fixture(scope="module")
def compiled():
    X = RNG.uniform(0, 8, (30, 1))
    X[3] = X[9]
    with pm.Model() as model:
        t, inputs = pm.Normal("t", POINT, 0.01), pm.Data("X", X)
        gp = pmgp.ConjugateGP(
            mean_func=pm.gp.mean.Linear(t[6:7]), cov_func=kernel(t).pymc, solver="state_space"
        )
        sigma = t[5] * pt.exp(t[7] * pt.sin(inputs[:, 0]))
        gp.marginal_likelihood("y", inputs, pytensor.shared(np.sin(X[:, 0]), "values"), sigma)
    outputs = [model.observedlogp, pt.grad(model.observedlogp, model.value_vars[0])]
    return model, gp, pytensor.function(model.value_vars, outputs, mode="NUMBA"), X


@pytest.fixture
def run(compiled, monkeypatch):
    """Set the data and evaluate. Also say whether Python was called, once it has met the data."""
    model, gp, function, _ = compiled
    calls, compute = [], FormulaOp.compute
    monkeypatch.setattr(FormulaOp, "compute", lambda *args: calls.append(1) or compute(*args))

    def run(X, y, point=POINT):
        model["X"].set_value(X)
        gp.y.set_value(y)
        function(np.where(np.arange(8) == 3, point, 1.01 * point))
        calls.clear()
        return *function(point), bool(calls)

    return run


def in_numpy(function, point):
    """Evaluate with nothing recorded, and by the reverse pass."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FormulaOp, "compute", FormulaOp.in_python)
        patch.setattr("pmgp.solvers.state_space.tangents.applies", lambda model: False)
        return function(point)


def expected(X, y):
    seen = ~np.isnan(y)
    X, y = X[seen], y[seen]
    return lambda t: Oracle(
        kernel(t), X, y - t[6] * X[:, 0], t[5] * np.exp(t[7] * np.sin(X[:, 0]))
    ).log_evidence()


def test_the_graph_makes_one_pass(compiled):
    ops = [node.op for node in compiled[2].maker.fgraph.apply_nodes]
    assert [type(op) for op in ops if isinstance(op, FormulaOp)] == [FormulaOp]


@pytest.mark.parametrize("damping", [0.4, 1 - 1e-9, 1.0, 1.01, 3.0])
@pytest.mark.parametrize("gap", [False, True])
def test_machine_code_matches_the_oracle(compiled, run, damping, gap):
    X, point = compiled[3], np.where(np.arange(8) == 3, damping, POINT)
    y = np.where(gap & (np.arange(30) % 7 == 0), np.nan, np.sin(X[:, 0]))
    value, gradient, in_python = run(X, y, point)
    assert not in_python
    assert value == pytest.approx(expected(X, y)(point), rel=1e-10)
    assert_allclose(gradient, slopes(expected(X, y), point), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("n", "in_order"), [(30, False), (17, False), (45, True)])
def test_data_set_after_compiling_give_the_right_answer(run, n, in_order):
    X = np.arange(n)[:, None] / 4 if in_order else RNG.uniform(0, 8, (n, 1))
    value, gradient, in_python = run(X, np.cos(X[:, 0]))
    assert not in_python
    assert value == pytest.approx(expected(X, np.cos(X[:, 0]))(POINT), rel=1e-10)
    assert_allclose(gradient, slopes(expected(X, np.cos(X[:, 0])), POINT), rtol=1e-6, atol=1e-7)


def test_long_series_go_in_pieces(compiled, run, monkeypatch):
    monkeypatch.setattr("pmgp.solvers.state_space.sweep._TAPE_BYTES", 2**20)
    X = np.sort(RNG.uniform(0, 4000, (100_000, 1)), axis=0)
    y = np.sin(X[:, 0]) + 0.3 * RNG.standard_normal(len(X))
    point = POINT * (np.arange(8) != 6)
    value, gradient, in_python = run(X, y, point)
    general = in_numpy(logp_and_gradient(compiled[0]), point)
    assert not in_python
    assert_allclose([value, *gradient], [general[0], *general[1]], rtol=1e-8)
    assert_allclose(gradient, slopes(lambda t: run(X, y, t)[0], point), rtol=1e-5)


@pytest.mark.parametrize("place", range(8))
def test_bad_values_give_minus_infinity(compiled, run, place):
    X = compiled[3]
    assert run(X, X[:, 0], np.where(np.arange(8) == place, np.nan, POINT))[0] == -np.inf


def test_the_value_alone_is_right_with_and_without_noise():
    X, y = np.arange(6.0)[:, None], np.sin(np.arange(6.0))
    with pm.Model() as model:
        gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern12(1, ls=2.0))
        gp.marginal_likelihood("y", X, y, pm.Normal("sigma", 1))
    function = pytensor.function(model.value_vars, model.observedlogp, mode="NUMBA")
    for sigma in (0.3, 0.0):
        oracle = Oracle(Kernels().radial("Matern12", 2.0), X, y, sigma)
        assert function(sigma) == pytest.approx(oracle.log_evidence(), rel=1e-10)


def test_mismatched_data_raise_from_inside_the_compiled_graph(compiled, run):
    with pytest.raises(ValueError, match="X has 30 rows but y has 2 values"):
        run(compiled[3], np.zeros(2))


@pytest.fixture(scope="module", params=["Matern12", "Matern32", "Matern52"])
def one_term(request):
    """One Matérn term with one mean and one noise, whose derivatives travel with the filter."""
    with pm.Model() as model:
        t, X = pm.Normal("t", [1.1, 0.8, 0.3, 0.5], 0.01), pm.Data("X", np.arange(3.0)[:, None])
        cov = (Kernels().radial(request.param, t[0]) * t[1]).pymc
        gp = pmgp.ConjugateGP(
            mean_func=pm.gp.mean.Constant(t[3]), cov_func=cov, solver="state_space"
        )
        gp.marginal_likelihood("y", X, pytensor.shared(np.zeros(3), "values"), t[2])
    outputs = [model.observedlogp, pt.grad(model.observedlogp, model.value_vars[0])]
    function = pytensor.function(model.value_vars, outputs, mode="NUMBA")

    def run(times, y, point):
        X.set_value(times[:, None])
        gp.y.set_value(y)
        function(1.01 * np.array(point))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(FormulaOp, "compute", None)
            return function(point)

    return request.param, run, partial(in_numpy, logp_and_gradient(model))


@pytest.mark.parametrize("ls", [1.1, -1.1, 1e-4])
def test_carried_derivatives_match_the_oracle_with_ties_and_gaps(one_term, ls):
    name, run, _ = one_term
    times, point = np.sort(RNG.uniform(0, 8, 40).round(1)), np.array([ls, 0.8, 0.3, 0.5])
    seen = np.arange(40) % 7 > 0

    def exact(t):
        kernel = Kernels().radial(name, abs(t[0])) * t[1]
        return Oracle(kernel, times[seen, None], np.sin(times[seen]) - t[3], t[2]).log_evidence()

    value, gradient = run(times, np.where(seen, np.sin(times), np.nan), point)
    assert value == pytest.approx(exact(point), rel=1e-10)
    assert_allclose(gradient, slopes(exact, point), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("ls", "sigma"), [(1.1, 0.3), (300.0, 0.03)])
def test_carried_derivatives_match_the_reverse_pass_over_many_pieces(one_term, ls, sigma):
    _, run, general = one_term
    times, point = np.sort(RNG.uniform(0, 500, 5000)), np.array([ls, 0.8, sigma, 0.5])
    y = np.sin(times / ls) + sigma * RNG.standard_normal(len(times))
    value, gradient = run(times, y, point)
    assert_allclose([value, *gradient], np.hstack(general(point)), rtol=1e-7)


@pytest.mark.parametrize("ls", [0.3, 4.0, 60.0, 700.0])
def test_even_spacing_settles_and_wakes_at_a_missing_value_or_a_new_spacing(one_term, ls):
    _, run, general = one_term
    times = np.cumsum(np.repeat([1.0, 0.25, 7.0, 0.25], [12_000, 5000, 1, 5000]))
    y, point = np.sin(times / ls) + 0.3 * RNG.standard_normal(len(times)), [ls, 0.8, 0.3, 0.5]
    y[6000] = np.nan
    value, gradient = run(times, y, point)
    assert_allclose([value, *gradient], np.hstack(general(point)), rtol=1e-7)


NESTED = ["sum", "matern + linear", "dense radial", "dense groups", "equal groups", "all three"]


@pytest.mark.parametrize("name", NESTED)
@pytest.mark.parametrize("student", [False, True])
def test_replicates_gaps_an_unknown_scale_and_new_rows_need_no_python(name, student, python_calls):
    route = ROUTES[name]
    with pm.Model() as model:
        t, X = pm.Normal("t", THETA, 0.01), pm.Data("X", route.X)
        gp = route.gp(route.kernel(t), mean_func=pm.gp.mean.Constant(t[0]))
        y = pytensor.shared(np.stack([route.y] * 3), "values")
        gp.marginal_likelihood("y", X, y, t[2] / 2, scale_prior=(t[3], t[4]) if student else None)
    rows = np.arange(len(route.X))[:1:-1]
    values = np.cos(np.outer([1, 2, 3], route.y[rows]))
    values[0, 3] = values[1:, 5:7] = np.nan
    function = logp_and_gradient(model)
    X.set_value(route.X[rows])
    y.set_value(values)

    def exact(t):
        oracles = (
            Oracle(route.kernel(t), route.X[rows][seen], each[seen] - t[0], t[2] / 2)
            for each, seen in zip(values, ~np.isnan(values), strict=True)
        )
        return sum(x.student_evidence(t[3], t[4]) if student else x.log_evidence() for x in oracles)

    function(1.01 * THETA)
    python_calls.clear()
    value, gradient = function(THETA)
    assert not python_calls
    assert value == pytest.approx(exact(THETA), rel=1e-9)
    assert_allclose(gradient, slopes(exact, THETA), rtol=1e-6, atol=1e-6)


def test_many_gps_of_one_form_in_one_model_each_keep_their_program(python_calls):
    sets = RNG.uniform(0, 5, (30, 2, 8))
    with pm.Model() as model:
        cov = pm.gp.cov.Matern32(1, ls=pm.LogNormal("ls"))
        for number, (x, y) in enumerate(sets):
            pmgp.ConjugateGP(cov_func=cov).marginal_likelihood(f"y{number}", x, y, 0.3)
    function = logp_and_gradient(model)
    function(0.5)
    python_calls.clear()
    oracles = (Oracle(Kernels().radial("Matern32", 1.0), x[:, None], y, 0.3) for x, y in sets)
    assert function(0.0)[0] == pytest.approx(sum(x.log_evidence() for x in oracles), rel=1e-10)
    assert not python_calls


def test_random_inputs_may_change_their_order_without_python(python_calls):
    y, groups = RNG.normal(size=40), np.arange(40.0) % 3
    kernel = Kernels(2).by_group(Kernels(2).radial("Matern32", 1.0), 1)
    with pm.Model() as model:
        X = pt.stack([pm.Normal("x", np.arange(40.0)), groups], axis=1)
        pmgp.ConjugateGP(cov_func=kernel.pymc, solver="grouped").marginal_likelihood("y", X, y, 0.3)
    function, x = logp_and_gradient(model), RNG.uniform(0, 9, 40)
    function(RNG.uniform(0, 9, 40))
    python_calls.clear()

    def exact(x):
        return Oracle(kernel, np.column_stack([x, groups]), y, 0.3).log_evidence()

    assert_allclose(np.hstack(function(x)), [exact(x), *slopes(exact, x)], rtol=1e-6, atol=1e-6)
    assert not python_calls


@pytest.mark.parametrize("ls", [0.7, 30.0])
def test_a_settled_filter_matches_the_toeplitz_solver(ls, monkeypatch):
    carried, score = [], tangents.score
    monkeypatch.setattr(tangents, "score", lambda *args: carried.append(1) or score(*args))
    t = np.arange(12_000) / 4
    y, found = np.sin(t / ls) + 0.3 * np.cos(1000 * t**2), []
    for solver in ("state_space", "toeplitz"):
        with pm.Model() as model:
            theta = pm.LogNormal("theta", np.log([ls, 0.3]), 0.01)
            gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=theta[0]), solver=solver)
            gp.marginal_likelihood("y", t, y, theta[1])
        found.append(np.hstack(logp_and_gradient(model)(np.log([ls, 0.3]))))
    assert carried
    assert_allclose(*found, rtol=1e-8)
