"""What comes after the fit, under another likelihood or an approximation."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pmgp
from pmgp.cov import Term
from tests.oracle import Kernels

RNG, k = np.random.default_rng(0), Kernels(2)
FRAME = pd.DataFrame(RNG.uniform(0, 4, (25, 2)), columns=["a", "b"])
X, COUNTS = FRAME.to_numpy(), RNG.poisson(np.exp(1 + np.sin(FRAME["a"])))
FIRST, SECOND = k.radial("Matern32", 1.0), k.radial("Matern52", 2.0, (1,))
KERNEL = Term(pm.gp.cov.Matern32(1, 1.0), "a") + Term(pm.gp.cov.Matern52(1, 2.0), "b")


def poisson(f):
    return pm.Poisson.dist(pm.math.exp(f))


@pytest.mark.parametrize("kind", [pmgp.LaplaceGP, pmgp.LatentGP])
def test_parts_are_centred_over_the_observed_rows_under_a_likelihood(kind):
    with pm.Model():
        gp = kind(cov_func=KERNEL)
        with pytest.warns(pmgp.MissingDataWarning):
            gp.observe("y", FRAME, np.where(FRAME["a"] < 3, COUNTS, np.nan), poisson)
    f = RNG.multivariate_normal(np.zeros(25), (FIRST + SECOND)(X), (1, 3))
    post, seen = (
        gp.posterior(xr.Dataset({"y_f": (("chain", "draw", "row"), f)})),
        FRAME.query("a < 3"),
    )
    assert abs(post.component("a", center=True).predict(seen)["mean"].mean()) < 1e-8
    parts = post.draw_components(post.terms, seen, center=True, random_seed=0)
    np.testing.assert_allclose(parts.mean("point").to_dataarray(), 0, atol=1e-6)
    assert post.summary(draws=3).index.tolist() == ["a", "b"]
    assert [len(each.collections) for each in pmgp.plot_effects(post)] == [1, 1]
    plt.close("all")


def test_a_new_observation_has_no_sd_where_its_tails_are_too_heavy():
    with pm.Model():
        gp = pmgp.LatentGP(cov_func=KERNEL)
        gp.observe(
            "y", FRAME, X[:, 0], lambda f, nu: pm.StudentT.dist(nu, mu=f), {"nu": X[:, 1] + 2}
        )
    post = gp.posterior(xr.Dataset({"y_f": (("draw", "row"), [[0.0] * 25, [1e-3] * 25])}))
    found = post.predict(FRAME[:3], noise=True, data={"nu": [0.5, 1.9, 10]})
    np.testing.assert_allclose(found["sd"], [np.inf, np.inf, (10 / 8) ** 0.5], rtol=0.03)
    assert abs(found["mean"][0]) < 0.1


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
