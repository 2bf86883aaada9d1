import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import pmgp
from pmgp.conditioning import forecasts
from pmgp.posterior.predict import mixture
from tests.oracle import Kernels, Oracle
from tests.posterior.validation.test_updating import Gridded
from tests.solvers.routes import ROUTES

SIGMA = 0.3
M32 = pm.gp.cov.Matern32


def check(result, oracle, cutoffs, horizon):
    t, count = oracle.X[:, 0], 0
    for cutoff in cutoffs:
        own = result.forecasts[result.forecasts["cutoff"] == cutoff].sort_values("row")
        rows = np.flatnonzero((t > cutoff) & (t <= cutoff + horizon))
        mean, covariance = oracle.predict_rows(rows, np.flatnonzero(t <= cutoff))
        law, count = stats.norm(mean, np.sqrt(np.diag(covariance))), count + len(rows)
        z = (oracle.y[rows] - mean) / law.std()
        # Gneiting and Raftery (2007), section 4.2.
        crps = z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5
        expected = {
            "row": rows,
            "mean": mean,
            "sd": law.std(),
            "upper": law.ppf(0.975),
            "crps": law.std() * crps,
            "log_density": law.logpdf(oracle.y[rows]),
            "covered": np.abs(z) < stats.norm.ppf(0.975),
        }
        for name, values in expected.items():
            np.testing.assert_allclose(own[name], values, rtol=0, atol=1e-8, err_msg=name)
    assert len(result.forecasts) == count > 0


@pytest.mark.parametrize("name", ROUTES)
def test_a_backtest_matches_numpy_on_every_route(name):
    route = ROUTES[name]
    t, kernel = route.X[:, 0], route.kernel()
    post = route.gp(kernel).condition(route.X, route.y, SIGMA)
    cutoffs, horizon = np.unique(np.quantile(t, [0.3, 0.5, 0.6], method="lower")), 0.51 * np.ptp(t)
    result = pmgp.backtest(post, cutoffs[::-1], horizon, dim=0)
    check(result, Oracle(kernel, route.X, route.y, SIGMA), cutoffs, horizon)


@pytest.mark.parametrize("name", ["even steps", "grid", "bell", "weekly", "groups"])
def test_a_solver_that_was_asked_for_by_name_backtests_too(name):
    route = ROUTES[name]
    gp, t = pmgp.ConjugateGP(cov_func=route.kernel().pymc, solver=route.solver), route.X[:, 0]
    result = pmgp.backtest(gp.condition(route.X, route.y, SIGMA), [np.median(t)], 2.01, dim=0)
    check(result, Oracle(route.kernel(), route.X, route.y, SIGMA), [np.median(t)], 2.01)


@pytest.mark.parametrize("noise", [SIGMA, 1e-5])
def test_a_series_with_a_covariate_takes_one_pass_whatever_the_cutoffs(noise, monkeypatch):
    monkeypatch.delattr(forecasts, "by_refitting")
    k, rng = Kernels(2), np.random.default_rng(0)
    X, sds = rng.uniform(0, 30, (60, 2)), noise * rng.uniform(1, 2, 60)
    kernel = k.radial("Matern12", 2.0) + k.linear(0.0, (1,)) * 0.01
    post = pmgp.ConjugateGP(cov_func=kernel.pymc).condition(X, np.sin(X[:, 0]), sds)
    result = pmgp.backtest(post, range(5, 35), 4, dim=0)
    check(result, Oracle(kernel, X, np.sin(X[:, 0]), sds), range(5, 30), 4)


@pytest.mark.filterwarnings("ignore::pmgp.MissingDataWarning")
def test_dates_replicates_gaps_and_an_unknown_scale_match_a_refit():
    hours = pd.date_range("2024-01-01", periods=30, freq="h", tz="Asia/Tokyo", name="hour")
    Y = np.random.default_rng(0).standard_normal((2, 30))
    Y[0, 22] = Y[1, 3] = np.nan
    gp = pmgp.ConjugateGP(mean_func=pm.gp.mean.Constant(1.0), cov_func=M32(1, 0.2), time_unit="D")
    post = gp.condition(hours, Y, SIGMA, scale_prior=(3, 2))
    result = pmgp.backtest(post, ["2024-01-01 10:00", "2024-01-01 20:00"], "5h", prob=0.8)
    assert result.by_horizon()["count"].to_dict() == {
        pd.Timedelta(hours=h): 4 - (h == 2) for h in range(1, 6)
    }
    refit = gp.condition(hours[:21], Y[:, :21], SIGMA, scale_prior=(3, 2))
    own = result.forecasts.query("cutoff == @hours[20] and replicate == 1")
    band = refit.band(hours[21:26], 0.8, noise=True).isel(replicate=1)
    np.testing.assert_allclose(own[["mean", "lower", "upper"]].T, band.to_dataarray(), atol=1e-9)
    axes = pmgp.plot_backtest(result, where={"replicate": 1})
    assert axes[1].get_xlabel() == "hours ahead"
    np.testing.assert_allclose(axes[0].lines[1].get_ydata(), own["mean"])
    np.testing.assert_allclose(axes[2].lines[0].get_ydata(), result.by_horizon()["coverage"])
    plt.close("all")


@settings(max_examples=8)
@given(st.integers(0, 99), st.sampled_from([np.inf, 4.0]))
def test_the_crps_of_a_mixture_is_its_integral(seed, df):
    rng = np.random.default_rng(seed)
    means, scales, weights = rng.normal(size=5), rng.uniform(0.7, 2, 5), rng.dirichlet(np.ones(5))
    y = rng.normal(0, 4)

    def cdf(x):
        return weights @ stats.t.cdf(x, df, means, scales)

    below = integrate.quad(lambda x: cdf(x) ** 2, -np.inf, y)[0]
    above = integrate.quad(lambda x: (1 - cdf(x)) ** 2, y, np.inf)[0]
    found = mixture.crps(np.array([y]), means[:, None], scales[:, None], np.full(5, df), weights)
    np.testing.assert_allclose(found, below + above, atol=1e-7)


def test_the_later_rows_are_taken_out_of_the_hyperparameters_or_the_cutoff_is_flagged():
    post = Gridded.fit(slice(40), 1000)[0]
    with pytest.warns(UserWarning, match="At 1 of 2 cut-offs, the latest of them 0.25"):
        result = pmgp.backtest(post, [0.25, 7.75], 1.0)
    assert result.cutoffs["reliable"].tolist() == [False, True]
    assert result.by_horizon(reliable_only=True)["count"].tolist() == [1] * 4
    rows, past = np.array([35]), np.arange(32)
    means, variances = np.transpose(
        [[x.item() for x in each.predict_rows(rows, past)] for each in Gridded.oracles(slice(40))]
    )
    honest, leaky = (
        np.sqrt(w @ (variances + (means - w @ means) ** 2))
        for w in map(Gridded.weights, (slice(32), slice(40)))
    )
    found = result.forecasts["sd"].iloc[-1]
    assert abs(found - honest) < 0.015 * honest and abs(found - honest) < abs(found - leaky) / 2


def test_after_an_update_a_cutoff_at_the_first_fit_has_that_fits_own_draws():
    before = Gridded.fit(slice(28))[0]
    result = pmgp.backtest(before.update(Gridded.X[28:], Gridded.y[28:]), Gridded.X[27], 1.0)
    band = before.band(Gridded.X[28:32], noise=True)
    np.testing.assert_allclose(result.forecasts[["mean", "lower", "upper"]].T, band.to_dataarray())


def test_a_fitted_point_is_flagged_and_bad_arguments_name_their_cause():
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=M32(1, pm.HalfNormal("ls")))
        gp.marginal_likelihood("y", np.arange(5.0), np.ones(5), SIGMA)
    post = gp.posterior({"ls": 1.0})
    with pytest.warns(UserWarning, match="at one point"):
        assert not pmgp.backtest(post, [2], 1).cutoffs["reliable"].any()
    for arguments, message in [
        ((post, [-1], 1), "no observation before it"),
        ((post, [4], 1), "No observation lies within"),
        ((post, [2], 0), "horizon is 0"),
        ((post, [np.nan], 1), "cutoffs has NaN"),
        ((post.derivative(), [2], 1), "whole posterior"),
        ((gp.prior_process({"ls": 1.0}), [2], 1), "a prior has none"),
    ]:
        with pytest.raises(ValueError, match=message):
            pmgp.backtest(*arguments)


@pytest.mark.parametrize(
    ("freq", "horizon"),
    [
        ("MS", pd.DateOffset(months=3)),
        ("ME", pd.DateOffset(months=3)),
        ("MS", "3 months"),
        ("MS", "3MS"),
        ("ME", "1Q"),
        ("MS", np.timedelta64(3, "M")),
        ("QE", pd.offsets.QuarterEnd(3)),
        ("B", "3B"),
    ],
)
def test_a_horizon_may_be_any_calendar_offset(freq, horizon):
    dates = pd.date_range("2020-01-01", periods=36, freq=freq, tz="Europe/Paris")
    gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=100.0), time_unit="D")
    result = pmgp.backtest(gp.condition(dates, np.sin(np.arange(36)), 0.2), dates[18:30], horizon)
    assert result.forecasts["row"].tolist() == [i + k for i in range(18, 30) for k in (1, 2, 3)]
    assert result.by_horizon()["count"].tolist() == [12, 12, 12]


def test_months_need_dates():
    post = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, 1.0)).condition([0, 1], [0, 1], 0.2)
    with pytest.raises(ValueError, match="months or other calendar periods need dates"):
        pmgp.backtest(post, [0], "3 months")
