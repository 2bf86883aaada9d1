"""`as_tensor` gives `predict` and `covariance` as graphs, with gradients in the inputs."""

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import pmgp
from pmgp.graphs.interpreter import interpret
from pmgp.posterior.tensors import moments
from tests.cov import cases as kernels
from tests.posterior.io import cases

C, T, Y, NEW = pm.gp.cov, cases.T, cases.Y, cases.NEW


def assert_same(post, X, Xnew, inputs=(), values=()):
    graphs = [*post.as_tensor(X), post.as_tensor(X, diag=True)[1]]
    mean, covariance, variance = interpret(list(inputs), graphs)(*values)
    expected = post.predict(Xnew)
    assert_allclose(mean, expected["mean"], rtol=1e-8, atol=1e-9)
    assert_allclose(variance, expected["sd"] ** 2, rtol=1e-8, atol=1e-9)
    assert_allclose(covariance, post.covariance(Xnew), rtol=1e-8, atol=1e-9)


def assert_slopes(post, at):
    X, weights = pt.tensor(dtype="float64", shape=at.shape), np.cos(np.arange(len(at)))
    mean, covariance = post.as_tensor(X)
    cost = pt.sum(
        mean @ weights + covariance @ weights @ weights + post.as_tensor(X, True)[1][..., 0]
    )
    value = interpret([X], cost)
    steps = 1e-6 * np.eye(at.size).reshape(-1, *at.shape)
    expected = [(value(at + step) - value(at - step)) / 2e-6 for step in steps]
    assert_allclose(interpret([X], pt.grad(cost, X))(at).ravel(), expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(
    "case", {type(x.kernel()): x for x in kernels.CASES}.values(), ids=lambda x: x.name
)
def test_each_kernel_has_its_values(case):
    post = pmgp.ConjugateGP(cov_func=case.kernel()).condition(kernels.X, Y[:6], 0.3)
    X = pt.dmatrix()
    assert_same(post, X, kernels.XS, [X], [kernels.XS])


@pytest.mark.parametrize(
    "kernel",
    [
        C.Matern32(2, 1.3) * C.Cosine(2, 3.0, active_dims=[0]) + C.Linear(2, 1.0),
        pmgp.cov.Rotated(C.Matern52(2, [2.0, 0.7]), 0.4) + pmgp.cov.Matern(2, 1.8, 1.0),
    ],
)
def test_gradients_match_differences_at_the_data_too(kernel):
    post = pmgp.ConjugateGP(cov_func=kernel).condition(kernels.X, Y[:6], 0.3)
    assert_slopes(post, kernels.XS[:2])


@pytest.mark.filterwarnings("ignore::pmgp.MissingDataWarning")
@pytest.mark.parametrize("name", [x for x in cases.CASES if x not in ("derivative", "functions")])
def test_each_kind_of_posterior_has_its_values_after_loading(name, tmp_path):
    case = cases.built(name)
    case.post.save(tmp_path / "post")
    assert_same(pmgp.load(tmp_path / "post"), case.Xnew, case.Xnew)


def test_a_centred_part_takes_its_own_column_and_a_dict_takes_labels():
    frame = pd.DataFrame({"t": T, "u": np.cos(3 * T), "g": cases.GROUPS})
    t, u = (pmgp.cov.Term(C.Matern52(1, 1.0), each) for each in "tu")
    gp = pmgp.ConjugateGP(mean_func=pmgp.Offset("u"), cov_func=t + u + pmgp.cov.ByGroup(t, "g"))
    post, x = gp.condition(frame, Y, 0.2), pt.dvector()
    assert_same(post.component(["u", "offset(u)"], center=True), x, {"u": NEW}, [x], [NEW])
    assert_same(post.difference("a", "b").deviation(), {"t": x}, {"t": NEW}, [x], [NEW])
    new = pd.DataFrame({"g": "b", "u": NEW[1], "t": NEW})
    assert_same(post, {"g": "b", "u": x[1], "t": x}, new, [x], [NEW])
    assert_same(post.group("b"), [[x[0], x[1]]], new[:1], [x], [NEW])
    with pytest.raises(ValueError, match="holds labels"):
        post.as_tensor(pt.dmatrix())
    with pytest.raises(ValueError, match=r"has shape \(1, 4\)"):
        post.as_tensor(pt.ones((1, 4)))


def test_a_simulator_without_noise_keeps_its_digits():
    X = np.random.default_rng(0).random((60, 2))
    post = pmgp.ConjugateGP(cov_func=C.ExpQuad(2, 1.0)).condition(X, np.sin(X.sum(axis=1)), 1e-6)
    new = np.vstack([X[:2], X[:2] + 0.05])
    assert_same(post, pt.constant(new), new)


def test_many_rows_go_through_the_solver_also_when_compiled_and_pickled(monkeypatch):
    monkeypatch.setattr(moments, "_MOST_ENTRIES", 0)
    with pytest.warns(pmgp.MissingDataWarning):
        gp = pmgp.ConjugateGP(cov_func=C.Matern52(1, 1.0), solver="state_space")
        post = gp.condition(T, [Y, np.where(T == 2, np.nan, -Y)], 0.2)
    x = pt.dvector()
    assert_same(post, x, NEW, [x], [NEW])
    assert_slopes(post, NEW)
    x, variance = cloudpickle.loads(cloudpickle.dumps((x, post.as_tensor(x, diag=True)[1])))
    assert_allclose(pytensor.function([x], variance)(NEW), post.predict(NEW)["sd"] ** 2)


def test_it_enters_another_model_with_a_stated_number_of_draws():
    post = cases.built("sampled").post
    with pm.Model() as model:
        mean, variance = post.as_tensor(pm.Normal("x"), diag=True, draws=2)
        pm.Normal("y", mean, pt.sqrt(variance), observed=[0.3])
    each = post.predict([0.7], per_draw=True).isel(draw=1, point=0)
    sd = np.sqrt(np.mean(each["sd"] ** 2) + each["mean"].var()).item()
    expected = pm.logp(pm.Normal.dist(each["mean"].mean().item(), sd), 0.3)
    assert_allclose(interpret(model.value_vars, model.observedlogp)(0.7), interpret([], expected)())


@pytest.mark.parametrize("X", [pt.dvector("x"), [pt.dscalar("x")], {"x": pm.Normal.dist(shape=2)}])
def test_predict_points_to_it(X):
    with pytest.raises((TypeError, ValueError), match="as_tensor"):
        cases.built("fixed").post.predict(X)


def test_the_gps_own_methods_point_to_it_from_another_model():
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=C.Matern52(1, pm.HalfNormal("ls")))
        gp.marginal_likelihood("y", T, Y, 0.2)
    with pm.Model():
        x = pm.Normal("x", shape=(1, 1))
        with pytest.raises(ValueError, match="as_tensor"):
            gp.predict(x, point={"ls": 1.0})
        with pytest.raises(ValueError, match="as_tensor"):
            gp.conditional("f", x)
