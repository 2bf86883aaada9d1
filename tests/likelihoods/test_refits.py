"""Updates, backtests, one-step scores and groups left out, under a likelihood."""

import pickle
from functools import cache, partial

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

import pmgp
from tests.likelihoods.cases import FAMILIES, DenseLaplace, exp
from tests.oracle import Kernels

RNG, N = np.random.default_rng(0), 12
X, HOURS = np.arange(N)[:, None] / 2, RNG.uniform(1, 3, N)
COUNTS, EVERY = RNG.poisson(HOURS * np.exp(0.5 + np.sin(X[:, 0]))), np.arange(N)
LENGTHS, Z = np.array([0.8, 3.0]), np.linspace(-9, 9, 721)[:, None]
NORMAL = special.softmax(-(Z[:, 0] ** 2) / 2)


def counts(f, hours):
    return pm.Poisson.dist(hours * exp(f))


def laplace(rows, ls=1.5):
    K = Kernels().radial("Matern32", ls)(X)
    own = partial(FAMILIES["poisson"].numpy, u=[np.log(HOURS[rows])])
    fit = DenseLaplace(K[np.ix_(rows, rows)], COUNTS[rows], own)
    mean, covariance = fit.predict(K[:, rows], K)
    return fit.log_evidence, mean, np.sqrt(np.diag(covariance))


def fixed(rows=EVERY, y=COUNTS):
    gp = pmgp.LaplaceGP(cov_func=pm.gp.cov.Matern32(1, 1.5))
    return gp.condition(X[rows], y[rows], counts, {"hours": HOURS[rows]})


def test_laplaces_backtest_scores_the_counts_that_a_refit_predicts():
    table, k = pmgp.backtest(fixed(), X[[5, 8], 0], 1.0, prob=0.8).forecasts, np.arange(3000)
    assert table["row"].tolist() == [6, 7, 9, 10]
    for own in table.itertuples():
        _, mean, sd = laplace(EVERY[X[:, 0] <= own.cutoff])
        masses = NORMAL @ stats.poisson.pmf(
            k, HOURS[own.row] * np.exp(mean[own.row] + sd[own.row] * Z)
        )
        below, centre = masses.cumsum(), masses @ k
        expected = centre, np.sqrt(masses @ (k - centre) ** 2), np.sum((below - (own.y <= k)) ** 2)
        assert_allclose((own.mean, own.sd, own.crps), expected, rtol=1e-6)
        assert own.log_density == pytest.approx(np.log(masses[int(own.y)]), abs=1e-8)
        assert [own.lower, own.upper] == np.searchsorted(below, [0.1, 0.9]).tolist()


def test_no_row_past_a_cut_off_reaches_laplaces_forecast():
    tables = (pmgp.backtest(fixed(y=y), [3], 1.0) for y in (COUNTS, COUNTS + 500 * (EVERY > 6)))
    ordinary, wild = (each.forecasts for each in tables)
    assert_allclose(
        *(each[["mean", "sd", "lower", "upper"]] for each in (ordinary, wild)), rtol=1e-9
    )
    _, mean, sd = laplace(EVERY[:7])
    f = np.linspace(4, 7, 3001)
    terms = stats.poisson.logpmf(COUNTS[7] + 500, HOURS[7] * np.exp(f))
    expected = special.logsumexp(terms + stats.norm.logpdf(f, mean[7], sd[7]), b=1e-3)
    assert wild["log_density"][0] == pytest.approx(expected)


@cache
def exact(rows):
    """Return weighted draws of the lengthscale and of f given some rows, and their evidence."""
    rows, rng, count = list(rows), np.random.default_rng(1), 100_000
    roots = [np.linalg.cholesky(Kernels().radial("Matern32", ls)(X)) for ls in LENGTHS]
    logs, draws = [], []
    for root in roots:
        # The proposal for the whitened f is a widened Laplace approximation.
        own = partial(FAMILIES["poisson"].numpy, u=[np.log(HOURS[rows])])
        fit = DenseLaplace(root[rows] @ root[rows].T, COUNTS[rows], own)
        covariance = np.linalg.inv(np.eye(N) + root[rows].T * fit.W @ root[rows])
        proposal = stats.multivariate_normal(root[rows].T @ fit.a, 1.2 * covariance)
        z = proposal.rvs(count, rng)
        draws.append(z @ root.T)
        terms = stats.poisson.logpmf(COUNTS[rows], HOURS[rows] * np.exp(draws[-1][:, rows]))
        logs.append(terms.sum(axis=1) + stats.norm.logpdf(z).sum(axis=1) - proposal.logpdf(z))
    logs = np.concatenate(logs)
    evidence = special.logsumexp(logs) - np.log(len(logs))
    return LENGTHS.repeat(count), np.vstack(draws), special.softmax(logs), evidence


def posterior(kind, rows=range(N), count=600):
    """Return the posterior from exact draws, under a prior that is even on two lengthscales."""
    (lengths, f, weights, _), rng, rows = exact(rows), np.random.default_rng(2), list(rows)
    with pm.Model():
        gp = kind(cov_func=pm.gp.cov.Matern32(1, pm.HalfNormal("ls")))
        gp.observe("y", X[rows], COUNTS[rows], counts, {"hours": HOURS[rows]})
    picks = rng.choice(len(f), count, p=weights)
    ls = lengths[picks] * rng.lognormal(0, 1e-3, count)
    trace = {"ls": ("draw", ls), "y_f": (("draw", "row"), f[picks][:, rows])}
    return gp.posterior(xr.Dataset(trace))


KINDS = pytest.mark.parametrize("kind", [pmgp.LaplaceGP, pmgp.LatentGP])


@KINDS
def test_an_update_over_draws_is_the_exact_posterior_and_is_saved(kind):
    def updated(post, rows):
        return post.update(X[rows], COUNTS[rows], data={"hours": HOURS[rows]})

    before = posterior(kind, range(8))
    post = updated(pickle.loads(pickle.dumps(updated(before, EVERY[8:10]))), EVERY[10:])
    _, f, weights, _ = exact(range(N))
    mean = weights @ f
    sd, found = np.sqrt(weights @ (f - mean) ** 2), post.predict(X)
    assert np.abs((found["mean"] - mean) / sd).max() < 0.15
    assert_allclose(found["sd"], sd, rtol=0.12)
    assert np.abs((before.predict(X)["mean"] - mean) / sd).max() > 1
    xr.testing.assert_allclose(found, updated(before, EVERY[8:]).predict(X))
    assert_allclose(post.data, COUNTS)
    scored = pmgp.backtest(post, X[9], 0.5).forecasts["log_density"].item()
    assert scored == pytest.approx(exact(range(11))[3] - exact(range(10))[3], abs=0.1)


@KINDS
@pytest.mark.filterwarnings("ignore:Pareto k")
def test_held_out_scores_over_draws_are_the_exact_ones(kind):
    post, evidence = posterior(kind, count=300), [exact(range(n))[3] for n in (9, 10, 11, 12)]
    scores = pmgp.one_step_scores(post, min_observations=9).elpd_i
    assert_allclose(scores, np.diff(evidence), atol=0.1)
    table = pmgp.backtest(post, X[[8, 10], 0], 0.5).forecasts
    assert_allclose(table["log_density"], np.diff(evidence)[::2], atol=0.1)
    _, f, weights, _ = exact(range(9))
    assert table["mean"][0] == pytest.approx(weights @ np.exp(f[:, 9]) * HOURS[9], rel=0.1)
    by_group = pmgp.loo(post, np.minimum(EVERY // 3, 3)).elpd_i
    assert by_group[3] == pytest.approx(evidence[3] - evidence[0], abs=0.15)


def test_an_update_checks_its_rows_and_their_values():
    post, data = fixed(EVERY[:8]), {"hours": [2.5]}
    closed = pmgp.LaplaceGP(cov_func=pm.gp.cov.Matern32(1, 1.5)).condition(
        X, COUNTS, lambda f: counts(f, HOURS)
    )
    for call, message in [
        (lambda: post.update([9], [1]), r"the likelihood takes \['hours'\]"),
        (lambda: post.update([9], [1.5], data=data), "1.5 in row 0"),
        (lambda: post.update([9], [1], data={"hours": [0]}), "cannot give with hours=0"),
        (lambda: post.update([9], [1], data=data, sigma_new=1), "sigma_new is for Gaussian"),
        (lambda: post.update(X[7:9], COUNTS[7:9], data={"hours": HOURS[7:9]}), "1 of the 2 new"),
        (lambda: closed.update([9], [1]), "holds values for the rows of X"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert post.update(X[7:8], COUNTS[7:8], data=data).data.size == 9
    ours, theirs = (pmgp.backtest(x, [4], 1.0).forecasts for x in (closed, fixed()))
    assert_allclose(ours["log_density"], theirs["log_density"])
    assert_allclose(ours["mean"], theirs["mean"], rtol=0.05)
