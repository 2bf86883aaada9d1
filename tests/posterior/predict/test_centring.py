import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pmgp
from pmgp.conditioning import products
from tests.oracle import Kernels, Oracle, assert_draws_follow
from tests.solvers.routes import ROUTES

SIGMA = 0.3


def centred(oracle, part, Xnew):
    """The mean and covariance of the part less its mean over the rows, from the joint matrix."""
    n, m = len(oracle.X), len(Xnew)
    mean, covariance = oracle.predict(np.vstack([Xnew, oracle.X]), part)
    contrast = np.hstack([np.eye(m), np.full((m, n), -1 / n)])
    return mean @ contrast.T, contrast @ covariance @ contrast.T


@pytest.mark.parametrize("name", ROUTES)
def test_a_centred_part_matches_numpy_on_every_route(name, monkeypatch):
    # The products with the weights then go through each term's own solver, as for large data.
    monkeypatch.setattr(products, "_FEWEST_PAIRS", 0)
    route = ROUTES[name]
    first, *rest = route.parts()
    kernel = sum(rest, first)
    post = route.gp(kernel).condition(route.X, route.y, SIGMA)
    assert post.solver == route.solver
    mean, covariance = centred(Oracle(kernel, route.X, route.y, SIGMA), first, route.Xnew)
    part = post.component(first.pymc, center=True)
    band = part.band(route.Xnew)
    half = stats.norm.ppf(0.975) * np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(band["lower"], mean - half, rtol=0, atol=1e-8)
    np.testing.assert_allclose(band["upper"], mean + half, rtol=0, atol=1e-8)
    np.testing.assert_allclose(part.covariance(route.Xnew), covariance, rtol=0, atol=1e-8)


@pytest.mark.parametrize("name", ["matern + linear", "own kernel", "crossed", "grid + constant"])
def test_centred_draws_follow_the_centred_posterior(name):
    route = ROUTES[name]
    first, second = route.parts()
    post = pmgp.ConjugateGP(cov_func=(first + second).pymc).condition(route.X, route.y, SIGMA)
    oracle = Oracle(first + second, route.X, route.y, SIGMA)
    parts = {"first": first.pymc, "second": second.pymc}
    draws = post.draw_components(parts, route.Xnew, 4000, center=True, random_seed=1)
    assert_draws_follow(draws["first"], *centred(oracle, first, route.Xnew))
    assert_draws_follow(draws["first"] + draws["second"], *centred(oracle, None, route.Xnew))


def additive(n, seed=0):
    rng, k = np.random.default_rng(seed), Kernels(2)
    X = rng.uniform(0, 5, (n, 2))
    parts = k.radial("Matern52", 1.5) * 2.0, k.radial("Matern32", 2.0, (1,))
    return parts, X, np.sin(X[:, 0]) + X[:, 1] + SIGMA * rng.standard_normal(n)


@settings(max_examples=10)
@given(st.integers(2, 30), st.floats(0, 9))
def test_a_centred_part_averages_zero_and_a_constant_in_it_changes_nothing(n, power):
    (first, second), X, y = additive(n, n)
    level = pm.gp.cov.Constant(10.0**power)
    post = pmgp.ConjugateGP(cov_func=first.pymc + second.pymc + level).condition(X, y, SIGMA)
    alone, both = (post.component(x, center=True) for x in (first.pymc, [first.pymc, level]))
    assert abs(alone.predict(X)["mean"].mean()) < 1e-7
    assert abs(alone.covariance(X).mean()) < 1e-7
    xr.testing.assert_allclose(alone.predict(X), both.predict(X), atol=1e-7)


@pytest.mark.filterwarnings("ignore::pmgp.MissingDataWarning")
def test_each_replicate_is_centred_over_its_own_observed_rows_with_its_mean_function():
    (first, second), X, y = additive(20)
    Y, Xnew, slopes = np.array([y, -y]), X[:4] + 0.1, np.array([0.5, -0.2])
    Y[0, :6] = Y[1, 15:] = np.nan
    own = pmgp.ConjugateGP(mean_func=pm.gp.mean.Linear(slopes, 3.0), cov_func=first.pymc)
    post = (own + pmgp.ConjugateGP(cov_func=second.pymc)).condition(X, Y, SIGMA)
    part = post.component(own, center=True)
    found, draws = part.predict(Xnew), part.draw(Xnew, 3000, random_seed=0)
    for replicate, values in enumerate(Y):
        seen = ~np.isnan(values)
        oracle = Oracle(first + second, X[seen], values[seen] - X[seen] @ slopes - 3, SIGMA)
        mean, covariance = centred(oracle, first, Xnew)
        mean += (Xnew - X[seen].mean(axis=0)) @ slopes
        np.testing.assert_allclose(found["mean"][replicate], mean, atol=1e-9)
        np.testing.assert_allclose(found["sd"][replicate] ** 2, np.diag(covariance), atol=1e-9)
        assert_draws_follow(draws.isel(replicate=replicate), mean, covariance)


def test_noise_free_repeats_count_as_often_as_they_stand_in_the_data():
    k, X = Kernels(), np.array([[0.0], [1], [1], [1], [3]])
    first, second = k.radial("Matern32", 1.0), k.radial("Matern12", 3.0)
    post = pmgp.ConjugateGP(cov_func=(first + second).pymc).condition(X, [1, 2, 2, 2, 0], 0)
    part = post.component(first.pymc, center=True)
    assert abs(part.predict(X)["mean"].mean()) < 1e-12 and abs(part.covariance(X).mean()) < 1e-12


def test_a_centred_band_over_draws_holds_the_mixtures_quantiles():
    (_, second), X, y = additive(25)
    lengths, k, Xnew = np.array([0.4, 1.5, 6.0]), Kernels(2), X[:3] + 0.2
    with pm.Model():
        own = pm.gp.cov.Matern52(2, pm.HalfNormal("ls"), active_dims=[0])
        gp = pmgp.ConjugateGP(cov_func=own + second.pymc)
        gp.marginal_likelihood("y", X, y, SIGMA)
    post = gp.posterior(xr.Dataset({"ls": ("draw", lengths)}))
    upper, mass = post.component(own, center=True).band(Xnew, 0.9)["upper"].values, 0
    for first in (k.radial("Matern52", each) for each in lengths):
        mean, covariance = centred(Oracle(first + second, X, y, SIGMA), first, Xnew)
        mass += stats.norm.cdf(upper, mean, np.sqrt(np.diag(covariance))) / 3
    np.testing.assert_allclose(mass, 0.95, atol=1e-9)


def test_integrals_slopes_noise_and_files_of_a_centred_part(tmp_path):
    (first, second), X, y = additive(25)
    post = pmgp.ConjugateGP(cov_func=(first + second).pymc).condition(X, y, SIGMA)
    plain, part = post.component(second.pymc), post.component(second.pymc, center=True)
    nodes, weights = np.polynomial.legendre.leggauss(300)
    mean, covariance = centred(
        Oracle(first + second, X, y, SIGMA), second, np.column_stack([nodes, 2.5 + 1.5 * nodes])
    )
    area = part.integral(4, 1)
    np.testing.assert_allclose(area["mean"], -1.5 * weights @ mean, atol=1e-7)
    np.testing.assert_allclose(area["sd"] ** 2, 1.5**2 * weights @ covariance @ weights, atol=1e-7)
    xr.testing.assert_allclose(
        part.derivative().predict([1, 2]), plain.derivative(1).predict([1, 2])
    )
    noisy = part.predict([1.0], noise=True)["sd"] ** 2 - part.predict([1.0])["sd"] ** 2
    np.testing.assert_allclose(noisy, SIGMA**2)
    part.save(tmp_path / "part.pkl")
    xr.testing.assert_allclose(pmgp.load(tmp_path / "part.pkl").band([1, 2]), part.band([1, 2]))
    with pytest.raises(ValueError, match="derivative has no level"):
        post.derivative().component(first.pymc, center=True)


def test_a_long_series_is_centred_without_its_matrix():
    t = np.arange(100_000) / 100
    trend, fast = (pmgp.cov.Term(pm.gp.cov.Matern32(1, ls), "t", str(ls)) for ls in (300.0, 1.0))
    post = pmgp.ConjugateGP(cov_func=trend + fast).condition(pd.DataFrame({"t": t}), np.sin(t), 0.3)
    plain, part = (post.component("300.0", center).predict(t) for center in (False, True))
    np.testing.assert_allclose(part["mean"], plain["mean"] - plain["mean"].mean(), atol=1e-8)
    assert (part["sd"] ** 2).mean() < (plain["sd"] ** 2).mean()
