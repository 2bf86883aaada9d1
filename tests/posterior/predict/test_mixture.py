"""Results over many hyperparameter draws."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import pmgp
from pmgp.posterior.predict.mixture import quantile
from tests.oracle import Kernels, Oracle, assert_draws_follow
from tests.test_pitfalls import peak_bytes

RNG = np.random.default_rng(9)
X, Y, XNEW = RNG.uniform(0, 5, (15, 1)), RNG.normal(size=15), np.array([[0.3], [2.0], [6.0]])
LS, SHIFT = RNG.uniform(0.3, 3, (2, 3)), RNG.normal(size=(2, 3))


def mixed(ls=LS, shift=SHIFT, **options):
    with pm.Model():
        ell, c = pm.Deterministic("ls", pm.math.exp(pm.Normal("hidden"))), pm.Normal("shift")
        gp = pmgp.ConjugateGP(
            mean_func=pm.gp.mean.Constant(c), cov_func=pm.gp.cov.Matern32(1, ls=ell)
        )
        gp.marginal_likelihood("y", X, Y, 0.3, **options)
    draws = xr.Dataset({"ls": (("chain", "draw"), ls), "shift": (("chain", "draw"), shift)})
    return gp.posterior(draws.assign_coords(draw=10 + np.arange(ls.shape[1]))), c


def test_results_are_those_of_the_mixture_of_the_oracles():
    post, shift = mixed()
    oracles = [
        Oracle(Kernels().radial("Matern32", ls), X, Y - c, 0.3)
        for ls, c in zip(LS.flat, SHIFT.flat, strict=True)
    ]
    means = np.array([each.predict(XNEW)[0] for each in oracles]) + SHIFT.reshape(-1, 1)
    covariances = np.array([each.predict(XNEW)[1] for each in oracles])
    sds, covariance = (
        np.sqrt(np.einsum("sii->si", covariances)),
        covariances.mean(0) + np.cov(means.T, ddof=0),
    )
    each = post.predict(XNEW, per_draw=True)
    assert each["draw"].values.tolist() == [10, 11, 12]
    assert_allclose(each.to_dataarray(), np.reshape([means, sds], (2, 2, 3, 3)))
    assert_allclose(post.predict(XNEW)["sd"] ** 2, np.diag(covariance))
    assert_allclose(post.covariance(XNEW), covariance)
    assert_allclose(
        post.log_evidence().values.ravel(), [oracle.log_evidence() for oracle in oracles]
    )
    terms = post.evidence_terms()
    assert_allclose(
        terms["complexity"].values.ravel(), [-np.linalg.slogdet(o.K)[1] / 2 for o in oracles]
    )
    assert_allclose(
        terms["fit"] + terms["complexity"] - 7.5 * np.log(2 * np.pi), terms["log_evidence"]
    )
    band = post.band(XNEW, 0.9, noise=True, sigma_new=abs(shift))
    noisy = np.hypot(sds, SHIFT.reshape(-1, 1))
    assert_allclose(stats.norm.cdf(band["lower"], means, noisy).mean(0), 0.05)
    assert_allclose(stats.norm.cdf(band["upper"], means, noisy).mean(0), 0.95)
    assert post.draw(XNEW).shape == (2, 3, 3)
    assert_draws_follow(post.draw(XNEW, 3000, random_seed=1), means.mean(0), covariance)


def test_a_seed_gives_the_same_draws_on_any_executor():
    post = mixed()[0]
    with ThreadPoolExecutor(2) as executor:
        xr.testing.assert_identical(
            post.draw(XNEW, random_seed=1, executor=executor), post.draw(XNEW, random_seed=1)
        )
        xr.testing.assert_identical(post.band(XNEW, executor=executor), post.band(XNEW))
    assert not np.array_equal(post.draw(XNEW, random_seed=1), post.draw(XNEW, random_seed=2))


def test_blocks_bound_the_memory_and_change_nothing(monkeypatch):
    post, grid = (
        mixed(RNG.uniform(1, 2, (1, 100)), RNG.normal(size=(1, 100)))[0],
        np.linspace(0, 5, 8000),
    )
    whole = post.band(grid[::100])
    monkeypatch.setattr("pmgp.posterior.predict.summaries._HELD_ENTRIES", 100_000)
    monkeypatch.setattr("pmgp.posterior.predict.mixture._ENTRIES_AT_ONCE", 10_000)
    found = []
    # Holding every draw at every point would take 12.8 MB.
    assert peak_bytes(lambda: found.append(post.band(grid))) < 8e6
    xr.testing.assert_allclose(found[0].isel(point=slice(None, None, 100)), whole, rtol=1e-10)


@given(
    seed=st.integers(0, 999),
    p=st.sampled_from([1e-9, 0.025, 0.5, 0.9]),
    df=st.sampled_from([np.inf, 1.5, 30]),
    unit=st.sampled_from([1e-9, 1, 1e9]),
    apart=st.sampled_from([0, 1e-12, 1, 30]),
)
def test_quantiles_invert_the_mixtures_distribution_function(seed, p, df, unit, apart):
    rng = np.random.default_rng(seed)
    means, scales = (
        unit * apart * rng.normal(size=(5, 4)),
        unit * rng.lognormal(0, min(apart, 1), (5, 4)),
    )
    found = quantile(p, means, scales, np.full(5, df))
    assert_allclose(stats.t.cdf(found, df, means, scales).mean(0), p, rtol=1e-8)


@pytest.mark.parametrize(("p", "expected"), [(0.1, 0), (0.4, 1), (0.9, 5)])
def test_parts_with_no_spread_are_steps(p, expected):
    found = quantile(p, np.array([[0.0], [1], [5]]), np.zeros((3, 1)), np.full(3, np.inf))
    assert found == pytest.approx(expected, abs=1e-9)
