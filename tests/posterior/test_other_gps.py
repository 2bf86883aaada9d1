"""What comes after the fit, under another likelihood or an approximation."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pmgp
from pmgp.cov import Term
from tests.likelihoods.cases import FAMILIES, DenseLaplace
from tests.oracle import Kernels, Oracle
from tests.posterior.predict.test_centring import centred

RNG, k = np.random.default_rng(0), Kernels(2)
FRAME = pd.DataFrame(RNG.uniform(0, 4, (25, 2)), columns=["a", "b"])
X, COUNTS = FRAME.to_numpy(), RNG.poisson(np.exp(1 + np.sin(FRAME["a"])))
FIRST, SECOND = k.radial("Matern32", 1.0), k.radial("Matern52", 2.0, (1,))
KERNEL = Term(pm.gp.cov.Matern32(1, 1.0), "a") + Term(pm.gp.cov.Matern52(1, 2.0), "b")


def poisson(f):
    return pm.Poisson.dist(pm.math.exp(f))


def test_laplaces_effects_and_degrees_of_freedom_are_those_of_its_sites():
    post = pmgp.LaplaceGP(cov_func=KERNEL).condition(FRAME, COUNTS, poisson)
    laplace = DenseLaplace((FIRST + SECOND)(X), COUNTS, partial(FAMILIES["poisson"].numpy, u=[0]))
    oracle = Oracle(FIRST + SECOND, X, laplace.sites, laplace.W**-0.5)
    mean, covariance = centred(oracle, FIRST, X[:3] + 0.1)
    found = post.component("a", center=True).predict(X[:3, 0] + 0.1)
    np.testing.assert_allclose(found.to_dataarray(), [mean, np.diag(covariance) ** 0.5], atol=1e-7)
    table = post.summary(draws=20).xs("mean", axis=1, level=1)
    traces = [np.sum(part(X) * np.linalg.inv(oracle.K)) for part in (FIRST, SECOND)]
    np.testing.assert_allclose(table["edf"], traces, atol=1e-6)
    np.testing.assert_allclose(table["share"].sum(), 1)
    assert [len(each.collections) for each in pmgp.plot_effects(post)] == [1, 1]
    plt.close("all")


def test_a_sampled_f_is_split_into_centred_parts_that_add_up_to_it():
    with pm.Model():
        gp = pmgp.LatentGP(cov_func=KERNEL)
        gp.prior("f", FRAME)
    f = RNG.multivariate_normal(np.zeros(25), (FIRST + SECOND)(X), (1, 3))
    post = gp.posterior(xr.Dataset({"f": (("chain", "draw", "row"), f)}))
    parts = post.draw_components(post.terms, FRAME, center=True, random_seed=0)
    np.testing.assert_allclose(parts["a"] + parts["b"], f - f.mean(-1, keepdims=True), atol=0.02)
    table = post.summary(draws=3)
    assert table.index.tolist() == ["a", "b"] and table["edf"].isna().all(axis=None)
    np.testing.assert_allclose(gp.prior_process().predict(FRAME)["sd"], 2**0.5)


def test_vecchia_with_every_neighbour_gives_the_exact_results():
    kernel = Term(pm.gp.cov.Matern32(2, [1.0, 2.0]), ["a", "b"], "space") + 4.0
    near, exact = (
        pmgp.ConjugateGP(cov_func=kernel, solver=solver)
        .condition(FRAME[:20], COUNTS[:20], 0.5)
        .update(FRAME[20:], COUNTS[20:])
        for solver in (pmgp.Vecchia(neighbors=30), "auto")
    )
    assert near.solver == "vecchia"
    xr.testing.assert_allclose(*(x.component("space", True).band(X + 0.1) for x in (near, exact)))
    pd.testing.assert_frame_equal(*(x.summary(draws=2)["edf"] for x in (near, exact)))
    found = (pmgp.backtest(x, [2, 3], 1, dim="a").forecasts for x in (near, exact))
    pd.testing.assert_frame_equal(*found)


@pytest.mark.parametrize("name", ["space", "c"])
def test_centring_under_vecchia_is_as_close_as_the_approximation(name):
    frame = pd.DataFrame(np.random.default_rng(0).uniform(0, 10, (600, 3)), columns=list("abc"))
    y = np.sin(frame["a"]) * np.cos(frame["b"]) + 0.3 * frame["c"]
    line = pmgp.cov.Features(1, None, 1.0, active_dims="c")
    kernel = Term(pm.gp.cov.Matern32(2, 5.0), ["a", "b"], "space") + line + 25.0
    near, exact = (
        pmgp.ConjugateGP(cov_func=kernel, solver=solver)
        .condition(frame, y, 0.3)
        .component(name, center=True)
        .predict(frame[:50] + 0.05)
        for solver in (pmgp.Vecchia(), "auto")
    )
    assert np.all(np.abs(near["mean"] - exact["mean"]) < exact["sd"])
    np.testing.assert_allclose(near["sd"], exact["sd"], rtol=0.15)
