"""`pmgp.sample` against posteriors that are known by quadrature."""

import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

import pmgp
from pmgp.errors import Declined
from pmgp.inference import independence
from pmgp.inference.parameters import Parameters
from pmgp.inference.reading import read
from pmgp.inference.target import MarginalPosterior
from pmgp.posterior.arviz import array_stats
from pmgp.posterior.execution import Execution
from tests.oracle import QUICK, Kernels

C, RNG = pm.gp.cov, np.random.default_rng(0)
T = np.linspace(0, 6, 15)
Y, K = np.sin(T) + 0.3 * RNG.normal(size=15), Kernels().radial("Matern32", 1.5)(T[:, None])


def sample(model, draws=1000, **options):
    return pmgp.sample(
        draws, model=model, **{"chains": 2, "random_seed": 1, "progressbar": False} | options
    )


def assert_follows(draws, grid, log_density):
    """The 5%, 50% and 95% points are right within Monte Carlo error."""
    draws, weights = np.asarray(draws), special.softmax(log_density)
    error, cdf = 4 / np.sqrt(array_stats().ess(draws, 0, 1)), np.cumsum(weights) - weights / 2
    assert error < 0.3
    for p in (0.05, 0.5, 0.95):
        assert abs(np.mean(draws < np.interp(p, cdf, grid)) - p) < 1.2 * error * np.sqrt(
            p * (1 - p)
        )


def assert_moments(draws, mean, sd):
    draws = np.asarray(draws)
    error = 4 / np.sqrt(np.min(array_stats().ess(draws, 0, 1)))
    assert np.all(abs(draws.mean((0, 1)) - mean) < error * sd)
    assert_allclose(draws.std((0, 1)), sd, rtol=error)


def amplitude_posterior(y, log_prior):
    """Return a grid of amplitudes, their log posterior, and the mean and sd of f."""
    grid, (values, vectors) = np.linspace(1e-4, 8, 4000), np.linalg.eigh(K)
    total, own = np.outer(grid**2, values) + 0.09, vectors.T @ y
    log_density = log_prior(grid) - 0.5 * np.sum(own**2 / total + np.log(total), axis=1)
    weights, shrunk = special.softmax(log_density), 1 - 0.09 / total
    means, variances = (shrunk * own) @ vectors.T, 0.09 * shrunk @ vectors.T**2
    mean = weights @ means
    return grid, log_density, mean, np.sqrt(weights @ (variances + (means - mean) ** 2))


def regression(kind, y=Y, prior=lambda: pm.HalfNormal("a", 2)):
    with pm.Model(coords={"time": T}) as model:
        t, kernel = pm.Data("t", T, dims="time"), prior() ** 2 * C.Matern32(1, 1.5)
        if kind == "conjugate":
            model.gp = pmgp.ConjugateGP(cov_func=kernel)
            model.gp.marginal_likelihood("y", t, y, 0.3, dims="time")
        elif kind == "observe":
            model.gp = pmgp.LatentGP(cov_func=kernel)
            model.gp.observe("y", t, y, lambda f: pm.Normal.dist(f, 0.3), dims="time")
        else:
            model.gp = pmgp.LatentGP(cov_func=kernel)
            f = model.gp.prior("f", t, dims="time")
            pm.Normal(
                "y", pm.Deterministic("twice", 2 * f, dims="time") / 2, 0.3, observed=y, dims="time"
            )
    return model


@pytest.mark.parametrize("kind", ["conjugate", "prior", "observe"])
@pytest.mark.parametrize("y", [Y, Y - np.sin(T)], ids=["a signal", "an amplitude near zero"])
def test_a_gp_has_its_exact_posterior(kind, y):
    model = regression(kind, y)
    idata = sample(model)
    grid, log_density, mean, sd = amplitude_posterior(y, stats.halfnorm(scale=2).logpdf)
    assert idata.posterior.attrs["sampler"] == "independence"
    assert_follows(idata.posterior["a"], grid, log_density)
    if kind != "conjugate":
        assert_moments(idata.posterior["f" if kind == "prior" else "y_f"], mean, sd)
    found = model.gp.posterior(idata.isel(draw=slice(None, None, 5))).predict(T)
    assert np.all(abs(found["mean"] - mean) < 0.25 * sd)


def test_the_result_has_pymcs_form_and_its_tools_take_it(tmp_path):
    model = regression("prior")
    idata = sample(model, 100, idata_kwargs={"log_likelihood": True})
    prior = pm.sample_prior_predictive(1, model=model, compile_kwargs={"mode": QUICK})
    assert {k: v.dims for k, v in idata.posterior.items()} == {
        k: v.dims for k, v in prior.prior.items()
    }
    for group in ("constant_data", "observed_data"):
        xr.testing.assert_equal(idata[group].to_dataset(), prior[group].to_dataset())
    assert_allclose(idata.log_likelihood["y"], stats.norm.logpdf(Y, idata.posterior["f"], 0.3))
    assert_allclose(idata.posterior["twice"], 2 * idata.posterior["f"])
    idata.to_netcdf(tmp_path / "trace.nc")
    pm.set_data({"t": T + 0.2}, model)
    loaded = xr.load_datatree(tmp_path / "trace.nc")
    new = pmgp.sample_posterior_predictive(loaded, model, var_names="f", predictions=True)
    assert abs(new.predictions["f"].mean(("chain", "draw")) - np.sin(T + 0.2)).max() < 0.5
    assert list(sample(model, 10, var_names=["twice"]).posterior) == ["twice"]
    with pytest.raises(ValueError, match=r"var_names has \['g'\]"):
        sample(model, var_names=["g"])


def test_a_seed_gives_the_same_draws_on_any_cores_and_another_model_refuses_them():
    first, second = (sample(regression("conjugate"), 50, cores=cores) for cores in (1, 2))
    xr.testing.assert_equal(first.posterior.to_dataset(), second.posterior.to_dataset())
    with pytest.raises(ValueError, match="does not belong"):
        regression("conjugate", prior=lambda: pm.HalfNormal("a", 2.1)).gp.posterior(first)


def test_both_signs_of_an_amplitude_get_their_share():
    idata = sample(regression("prior", prior=lambda: pm.Normal("a", 0.3, 1)))
    grid, log_density = amplitude_posterior(Y, np.zeros_like)[:2]
    grid, log_density = np.r_[-grid[::-1], grid], np.r_[log_density[::-1], log_density]
    assert_follows(idata.posterior["a"], grid, log_density + stats.norm.logpdf(grid, 0.3))


def test_two_narrow_modes_far_apart_get_their_shares():
    with pm.Model() as model:
        x, _ = pm.StudentT("x", 5, sigma=3), pm.HalfNormal("other", shape=2)
        modes = [pm.Normal.dist(-4, 0.05), pm.Normal.dist(1.5, 0.3)]
        pm.Potential("two", pm.logp(pm.Mixture.dist([0.5, 0.5], modes), x))
    grid = np.linspace(-6, 4, 20_000)
    both = np.logaddexp(stats.norm.logpdf(grid, -4, 0.05), stats.norm.logpdf(grid, 1.5, 0.3))
    draws, log_density = sample(model).posterior["x"], both + stats.t.logpdf(grid, 5, 0, 3)
    assert_follows(draws, grid, log_density)
    assert (draws < 0).mean() == pytest.approx(
        special.softmax(log_density)[grid < 0].sum(), abs=0.05
    )


def test_a_heavy_tail_and_a_funnel():
    y, sd = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])
    with pm.Model() as model:  # Rubin's eight schools, centred
        effects = pm.Normal("effects", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=8)
        pm.Normal("y", effects, sd, observed=y)
        pm.Cauchy("wide", 1, 2)
    idata, grid = sample(model), np.linspace(1e-3, 60, 3000)
    laws = (stats.multivariate_normal(cov=25 + np.diag(sd**2 + tau**2)) for tau in grid)
    log_density = [each.logpdf(y) for each in laws] + stats.halfcauchy.logpdf(grid, scale=5)
    assert idata.posterior.attrs["integrated_out"] == "mu, effects"
    assert_follows(idata.posterior["tau"], grid, log_density)
    levels = np.linspace(0, 1, 2001)[1:-1]
    assert_follows(idata.posterior["wide"], stats.cauchy.ppf(levels, 1, 2), 0 * levels)


def test_a_vague_prior_on_a_large_covariate_loses_no_digits():
    x = 2000 + T
    with pm.Model() as model:
        slope, level = pm.Normal("slope", 0, 3), pm.Normal("level", 0, 1000)
        pm.Normal("y", level + slope * x, 0.3, observed=Y)
    A = np.c_[x, x**0] / 0.3
    covariance = np.linalg.inv(A.T @ A + np.diag([1 / 9, 1e-6]))
    mean = covariance @ A.T @ Y / 0.3
    assert_moments(sample(model).posterior["slope"], mean[0], np.sqrt(covariance[0, 0]))


FAMILIES = {
    "counts": (
        lambda eta, y: pm.Poisson("y", pt.exp(eta), observed=y),
        lambda eta, y: stats.poisson.logpmf(y, np.exp(eta)),
        np.array([[2, 0, 1], [4, 2, 7], [3, 1, 4], [1, 3, 2]]),
    ),
    "binary": (
        lambda eta, y: pm.Bernoulli("y", logit_p=eta, observed=y),
        lambda eta, y: special.log_expit((2 * y - 1) * eta),
        np.array([[1, 1, 1], [0, 0, 0], [1, 0, 1], [1, 1, 1]]),
    ),
    "outliers": (
        lambda eta, y: pm.StudentT("y", 4, eta, observed=y),
        lambda eta, y: stats.t.logpdf(y - eta, 4),
        np.array([[0.1, 0.5, 6], [2, 3, 2.5], [-1, -2, 0], [0, 1, 1]]),
    ),
}


@pytest.mark.parametrize(
    ("family", "sampler"), [*((each, "independence") for each in FAMILIES), ("counts", "NUTS")]
)
def test_other_likelihoods_stay_exact(family, sampler, monkeypatch):
    if sampler == "NUTS":
        monkeypatch.setattr(independence, "_MOST_R_HAT", 0)
    likelihood, log_likelihood, y = FAMILIES[family]
    with pm.Model() as model:
        effects = pm.Normal("effects", 0, pm.Gamma("tau", 4, 2), shape=4)
        likelihood(effects[np.arange(12) // 3], y.ravel())
    idata = sample(model)
    tau, eta = np.linspace(0.05, 12, 600), np.linspace(-45, 45, 3001)
    by_group = np.exp(log_likelihood(eta[:, None, None], y).sum(axis=2))
    prior = stats.norm.pdf(eta, 0, tau[:, None])
    log_density = np.log(prior @ by_group).sum(axis=1) + stats.gamma.logpdf(tau, 4, scale=0.5)
    assert idata.posterior.attrs["sampler"] == sampler
    assert_follows(idata.posterior["tau"], tau, log_density)
    first = special.softmax(log_density) / (prior @ by_group[:, 0]) @ prior * by_group[:, 0]
    assert_follows(idata.posterior["effects"][..., 0], eta, np.log(first + 1e-300))


@pytest.mark.parametrize("moves_them", [False, True])
def test_sites_are_fixed_only_where_a_parameter_hardly_moves_them(moves_them, monkeypatch):
    """The rows are many, and the one weight has a posterior that quadrature gives."""
    rng, fixed = np.random.default_rng(5), []
    x = rng.normal(3 if moves_them else -0.3, 1, 1200)
    y = rng.poisson(np.exp(0.3 * x + 1))
    fit = MarginalPosterior.fit_sites
    monkeypatch.setattr(
        MarginalPosterior, "fit_sites", lambda *a: (fixed.append(a[0].has_fixed_sites), fit(*a))
    )
    with pm.Model() as model:
        slope, rate = pm.Normal("slope"), pm.Gamma("rate", 3, 1)
        pm.Poisson("y", rate * pt.exp(slope * x), observed=y)
    idata, grid = sample(model, 500), np.linspace(0.2, 0.4, 2000)
    # The rate's gamma prior is conjugate.
    exposure = np.exp(np.outer(grid, x)).sum(axis=1)
    log_density = grid * (x @ y) - (3 + y.sum()) * np.log(1 + exposure) - grid**2 / 2
    assert_follows(idata.posterior["slope"], grid, log_density)
    assert any(fixed) and fixed[-1] != moves_them


def test_a_weight_that_feeds_a_potential_is_sampled_with_it():
    with pm.Model() as model:
        weight = pm.Normal("weight")
        pm.Normal("y", weight * T + pm.Normal("level"), 3, observed=Y)
        pm.Potential("wall", -((weight - 1) ** 4))
    grid = np.linspace(-2, 3, 2000)
    given = stats.multivariate_normal(cov=1 + 9 * np.eye(15)).logpdf(Y - np.outer(grid, T))
    idata = sample(model)
    assert idata.posterior.attrs["integrated_out"] == "level"
    assert_follows(idata.posterior["weight"], grid, given - grid**2 / 2 - (grid - 1) ** 4)


def test_missing_values_are_imputed_as_in_pymc():
    with pm.Model() as model, warnings.catch_warnings(action="ignore"):
        pm.Normal("y", pm.Normal("level", 0, 10), 1, observed=[1.0, np.nan, 3.0])
    idata = sample(model)
    assert_moments(idata.posterior["y_unobserved"], 4 / 2.01, np.sqrt(1 + 1 / 2.01))
    assert (idata.posterior["y"][..., 2] == 3).all()


def test_the_checks_flag_a_proposal_that_misses_a_tail(monkeypatch):
    def narrow(pilot):
        pilot.proposal = independence.Mixture(
            [independence.Student(np.zeros(1), np.eye(1) / 8, 1e6)]
        )

    monkeypatch.setattr(independence.ProposalFit, "refit", narrow)
    monkeypatch.setattr(independence.ProposalFit, "run", lambda pilot: narrow(pilot) or 0.9)
    with pm.Model() as model:
        pm.Laplace("x", 0, 1)

    pilot = independence.find_modes(MarginalPosterior(read(Parameters(model)), 1, Execution()), RNG)
    with pytest.raises(Declined, match=r"pareto_k|ess_bulk"):
        independence.sample(pilot, 2, 1000)


def test_a_discrete_model_goes_to_pymc_and_a_chain_that_fails_says_so():
    with pm.Model() as model:
        pm.Normal("x", 50 * pm.Bernoulli("side", 0.5), 0.1)
        assert "side is not continuous" in pmgp.explain()
    starts = [{"side": 0, "x": 0.0}, {"side": 1, "x": 50.0}]
    with pytest.warns(pmgp.ConvergenceWarning, match="R-hat"):
        idata = sample(
            model, 100, tune=20, cores=1, initvals=starts, compile_kwargs={"mode": QUICK}
        )
    assert "R-hat" in idata.posterior.attrs["failed_checks"]
