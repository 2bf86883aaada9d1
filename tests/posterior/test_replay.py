"""Work over many draws is replayed from a recording, and equal draws share it."""

import gc
import weakref

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pmgp
from pmgp.conditioning.conditioned import BatchSolver

X = np.random.default_rng(0).uniform(0, 4, (20, 2))
RESULTS = {
    "band": lambda post: post.band(X + 0.1),
    "centred": lambda post: post.component(post.terms[0], center=True).predict(X + 0.1),
    "draws": lambda post: post.draw(X[:3] + 0.1, random_seed=1),
    "covariance": lambda post: post.covariance(X[:5] + 0.1),
    "total": lambda post: post.total(X + 0.1),
    "leave-one-out": lambda post: post.leave_one_out(),
    "summary": lambda post: xr.DataArray(post.summary(draws=60, random_seed=1).to_numpy()),
}


def posterior(lengths):
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(2, pm.HalfNormal("ls")))
        gp.marginal_likelihood("y", X, np.sin(X[:, 0]), 0.3)
    return gp.posterior(xr.Dataset({"ls": ("draw", lengths)}))


@pytest.fixture
def systems(monkeypatch):
    """A list that grows with each linear system that is set up in Python."""
    made, original = [], BatchSolver.__init__
    monkeypatch.setattr(BatchSolver, "__init__", lambda *args: made.append(1) or original(*args))
    return made


@pytest.mark.parametrize("name", RESULTS)
def test_a_replay_gives_what_numpy_does_with_few_solves_in_python(name, systems, monkeypatch):
    post = posterior(np.geomspace(0.2, 5, 60))
    replayed = RESULTS[name](post)
    assert len(systems) < 10
    monkeypatch.setattr("pmgp.jit.replayed.FEWEST_CALLS", np.inf)
    xr.testing.assert_allclose(replayed, RESULTS[name](post), rtol=1e-7, atol=1e-9)
    assert len(systems) > 60


def shops(kind, n=600):
    rng = np.random.default_rng(0)
    data = np.column_stack([rng.uniform(0, 30, n), rng.integers(3, size=n)])
    with pm.Model():
        trend = pm.gp.cov.Matern32(2, pm.HalfNormal("ls"), active_dims=[0])
        gp = kind(cov_func=trend + pmgp.cov.ByGroup(pm.gp.cov.Constant(0.5), 1))
        if kind is pmgp.ConjugateGP:
            gp.marginal_likelihood("y", data, rng.normal(size=n), 0.8)
        else:
            gp.observe("y", data, rng.poisson(1, n), lambda f: pm.Poisson.dist(pm.math.exp(f)))
    return gp.posterior(xr.Dataset({"ls": ("draw", np.geomspace(1, 3, 50))})), data


@pytest.mark.parametrize(
    "result",
    [
        lambda post, data: post.difference(0, 1).predict(data[:4]),
        lambda post, data: post.covariance(data[:4]),
        lambda post, data: post.leave_one_out(groups=1),
    ],
    ids=["difference", "covariance", "groups left out"],
)
def test_a_series_with_group_effects_is_replayed_too(result, systems, monkeypatch):
    post, data = shops(pmgp.ConjugateGP)
    replayed = result(post, data)
    assert len(systems) < 20
    monkeypatch.setattr("pmgp.jit.replayed.FEWEST_CALLS", np.inf)
    xr.testing.assert_allclose(replayed, result(post, data), rtol=1e-7, atol=1e-9)
    assert len(systems) > 50


def test_laplace_finds_each_draws_mode_once(monkeypatch):
    post, data = shops(pmgp.LaplaceGP, 40)
    first = post.predict(data[:4])
    monkeypatch.setattr("pmgp.graphs.formula.FormulaOp.compute", None)
    xr.testing.assert_identical(first, post.predict(data[:4]))


@pytest.mark.parametrize("kind", [pmgp.ConjugateGP, pmgp.LaplaceGP])
def test_a_posterior_is_freed_at_once(kind):
    law = 0.5 if kind is pmgp.ConjugateGP else lambda f: pm.Poisson.dist(pm.math.exp(f))
    gp = kind(cov_func=pm.gp.cov.Matern32(2, 1.0))
    gc.disable()
    try:
        post = gp.condition(X, X[:, 0].round(), law)
        post.band(X + 0.1)
        arrays = weakref.ref(post._fit)
        del post
        assert arrays() is None
    finally:
        gc.enable()


def test_repeats_of_a_draw_share_one_solver(systems):
    post, distinct = posterior(np.repeat([0.5, 2.0], 10)), posterior([0.5, 2.0])
    systems.clear()
    band = post.band(X + 0.1)
    assert len(systems) == 2
    xr.testing.assert_allclose(band, distinct.band(X + 0.1))
