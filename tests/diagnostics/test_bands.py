import tracemalloc

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import pmgp
from pmgp.diagnostics import _edges, bands
from pmgp.posterior import access
from pmgp.posterior.predict import mixture
from tests.diagnostics.cases import SIGMA, XNEW, X, Y, curves, fixed, law, mixed, oracle, sds

POST, DRAWS = fixed(), curves()


def compare(draws, **options):
    return pmgp.compare_bands(POST, draws, XNEW, **options)


def test_the_table_matches_the_oracle_numpy_and_arviz():
    draws = curves(2, rho=0.5)
    table, named = compare(draws, prob=0.9).table, xr.DataArray(draws, dims=("chain", "draw", "p"))
    lower, upper = stats.norm(law()[0], sds()).interval(0.9)
    low, high = np.quantile(draws, [0.05, 0.95], axis=(0, 1))
    expected = {
        "analytic_lower": lower,
        "analytic_upper": upper,
        "sampled_lower": low,
        "sampled_upper": high,
        "width_ratio": (high - low) / (upper - lower),
        "inside": np.mean((lower < draws) & (draws < upper), axis=(0, 1)),
        "r_hat": az.rhat(named),
        "ess_tail": az.ess(named, method="tail", prob=(0.05, 0.95)),
        "upper_mcse": az.mcse(named, method="quantile", prob=0.95),
    }
    for name, values in expected.items():
        assert_allclose(table[name], values, rtol=1e-8, err_msg=name)
    assert_allclose(table["upper_z"], (high - upper) / table["upper_mcse"], atol=0.3, rtol=0.5)


@pytest.mark.parametrize("rho", [0, 0.8])
def test_right_draws_rarely_raise_an_alarm_and_their_differences_are_standard(rho):
    reports = [compare(curves(seed, rho=rho)) for seed in range(40)]
    assert sum(not report.agree for report in reports) <= 2
    z = [report.table[["lower_z", "upper_z"]].to_dataarray() for report in reports]
    assert np.std(z) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("width", [0.85, 1 / 0.85])
def test_a_band_15_percent_too_narrow_differs_in_width(width):
    reports = [compare(curves(seed, width=width)) for seed in range(10)]
    assert sum(each.verdict == "differ" for each in reports) >= 9
    assert sum(each.regions[0].kind == "width" for each in reports) >= 9
    assert reports[0].regions[0].width_ratio == pytest.approx(width, abs=0.07)


def test_a_small_shift_over_a_tenth_of_the_range_is_found_and_placed():
    shift = 0.25 * sds() * (np.arange(10) == 3)
    reports = [compare(curves(seed) + shift) for seed in range(10)]
    found = [(each.regions[0].points.tolist(), each.regions[0].kind) for each in reports]
    assert found.count(([3], "location")) >= 9
    assert "x = 3.333: shifted +0.1" in repr(reports[0])


def test_a_shifted_and_narrow_band_differs_in_both():
    assert compare(curves(width=0.6) + sds()).regions[0].kind == "location and width"


def test_draws_that_never_move_differ():
    assert compare(np.zeros((4, 500, 10)) + law()[0]).verdict == "differ"


@pytest.mark.parametrize(
    ("draws", "prob", "reason"),
    [
        (DRAWS[:, :50], 0.95, "too few"),
        (DRAWS[:, :3], 0.95, "too few"),
        (DRAWS[:1, :1], 0.95, "too few"),
        (DRAWS, 0.999, "20,000 needed"),
        (DRAWS + np.array([0, 0, 1, 1])[:, None, None], 0.95, "R-hat"),
        (DRAWS[:1] + np.linspace(0, 2, 1000)[:, None], 0.95, "R-hat"),
    ],
)
def test_weak_draws_leave_it_undecided(draws, prob, reason):
    report = compare(draws, prob=prob)
    assert (report.verdict, report.agree) == ("undecided", False)
    assert reason in repr(report)


def test_the_error_of_the_hyperparameter_draws_counts():
    rng = np.random.default_rng(3)
    lengths = rng.choice([0.7, 2.0], (2, 300), p=[0.56, 0.44])
    short = rng.random((4, 20_000, 1)) < 0.5
    draws = np.where(short, curves(1, (4, 20_000), ls=0.7), curves(1, (4, 20_000), ls=2.0))
    report = pmgp.compare_bands(mixed(lengths), draws, XNEW)
    assert report.agree
    assert (report.table["ess_both"] < 0.5 * report.table["ess_tail"]).any()
    few = pmgp.compare_bands(mixed([0.3, 6.0]), draws[:, :1000], XNEW)
    assert few.verdict != "agree"


def test_the_error_of_an_analytic_edge_matches_its_spread_over_repeats():
    rng, found = np.random.default_rng(0), []
    for _ in range(200):
        parts = access.MixtureComponents(
            *rng.lognormal(0, 0.5, (2, 200, 1)), np.full((200, 1), np.inf)
        )
        edge = mixture.quantile(0.9, *parts)
        found.append([edge, _edges._mixture_error(edge, parts, 2)[1]])
    edges, errors = np.squeeze(found).T
    assert errors.mean() == pytest.approx(edges.std(), rel=0.15)


def test_the_threshold_is_between_one_point_and_bonferroni_and_holds_its_level():
    assert _edges.threshold(np.ones(98), 0.01) == pytest.approx(stats.norm.isf(0.01 / 4))
    assert _edges.threshold(np.zeros(98), 0.01) == pytest.approx(stats.norm.isf(0.01 / 200), 1e-4)
    lags = np.abs(np.subtract.outer(range(30), range(30)))
    z = np.random.default_rng(0).multivariate_normal(np.zeros(30), 0.9**lags, (50_000, 2))
    rate = np.mean(np.abs(z).max(axis=(1, 2)) > _edges.threshold(np.full(58, 0.9), 0.01))
    assert 0.007 < rate < 0.0105


@settings(max_examples=8)
@given(st.permutations(range(10)), st.sampled_from([1e-6, 1.0, 1e6]))
def test_order_and_units_do_not_change_the_test(order, unit):
    gp = pmgp.ConjugateGP(cov_func=unit**2 * oracle().kernel.pymc)
    post, order = gp.condition(X, unit * Y, unit * SIGMA), list(order)
    report, base = pmgp.compare_bands(post, unit * DRAWS[..., order], XNEW[order]), compare(DRAWS)
    assert report.threshold == pytest.approx(base.threshold)
    assert_allclose(report.table["upper_z"], base.table["upper_z"][order], atol=1e-6)


NAMED = xr.DataArray(DRAWS, {"chain": range(4), "draw": range(1000)}, ("chain", "draw", "f_dim_0"))
TREE = xr.DataTree.from_dict({"posterior": xr.Dataset({"f": NAMED, "g": NAMED + 1})})


@pytest.mark.parametrize(
    ("sampled", "name"),
    [
        (DRAWS.tolist(), None),
        (NAMED.transpose("f_dim_0", "draw", "chain"), None),
        (NAMED.stack(sample=("chain", "draw")), None),
        (TREE, "f"),
        (TREE["posterior"], "f"),
        (xr.DataTree.from_dict({"predictions": xr.Dataset({"f": NAMED})}), None),
    ],
)
def test_every_form_of_draws_gives_the_same_table(sampled, name):
    xr.testing.assert_allclose(compare(sampled, var_name=name).table, compare(DRAWS).table)


@pytest.mark.parametrize("single", [DRAWS.reshape(1, -1, 10), DRAWS.reshape(-1, 10).astype("f4")])
def test_a_single_chain_gets_a_verdict_and_a_split_r_hat(single):
    assert compare(single).agree
    assert_allclose(compare(single).table["r_hat"], 1, atol=0.01)
    assert compare(single + sds() / 2).verdict == "differ"


@pytest.mark.parametrize(
    ("sampled", "options", "message"),
    [
        (DRAWS[..., :9], {}, r"shape \(4, 1000, 9\), but Xnew has 10"),
        (DRAWS.T, {}, "shape"),
        (DRAWS[0, 0], {}, "shape"),
        (DRAWS[:, :0], {}, "shape"),
        ([DRAWS[0], DRAWS[1, :5]], {}, "ragged"),
        (np.where(DRAWS[1, 5, 2] == DRAWS, np.nan, DRAWS), {}, "chain 1, draw 5, point 2"),
        (np.where(DRAWS > 1, np.inf, DRAWS), {}, "infinity"),
        (np.ma.masked_greater(DRAWS, 1), {}, "NaN"),
        (DRAWS.astype(str)[:, :5], {}, "numbers"),
        (POST.draw(XNEW[::-1], 5), {}, "other values of 'x'"),
        (TREE, {}, r"holds \['f', 'g'\]"),
        (TREE, {"var_name": "h"}, "var_name is 'h'"),
        (DRAWS, {"var_name": "f"}, "Leave it out"),
        (DRAWS, {"replicate": 1}, "replicate is 1"),
        *((DRAWS, {"prob": prob}, "prob is") for prob in (0.0, 1.0, 95, -0.1, np.nan, "0.9")),
    ],
)
def test_bad_input_is_refused_with_its_cause(sampled, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compare(sampled, **options)


def test_draws_of_new_observations_need_noise():
    noisy = DRAWS + SIGMA * np.random.default_rng(9).normal(size=DRAWS.shape)
    assert compare(noisy, noise=True).agree
    assert compare(noisy).regions[0].kind == "width"


def test_a_student_t_posterior_agrees_with_student_t_draws_only():
    post, small = fixed(X[:2], Y[:2], scale_prior=(1, 1)), oracle(X=X[:2], y=Y[:2])
    mean, covariance = small.predict(XNEW)
    shape = covariance * (2 + small.y @ np.linalg.solve(small.K, small.y)) / 4
    for df, verdict in ((4, "agree"), (np.inf, "differ")):
        draws = stats.multivariate_t(mean, shape, df, seed=0).rvs((4, 1000))
        assert pmgp.compare_bands(post, draws, XNEW).verdict == verdict


@pytest.mark.parametrize("Xnew", [X[:3], np.r_[X[:3], XNEW]])
def test_points_of_zero_variance_agree_only_if_the_draws_are_pinned_there(Xnew):
    post = fixed(sigma=0)
    draws = post.draw(Xnew, 2000, random_seed=1)
    assert pmgp.compare_bands(post, draws, Xnew).agree
    draws[..., 1] += 1e-3
    report = pmgp.compare_bands(post, draws, Xnew)
    assert np.flatnonzero(report.table["differs"]).tolist() == [1]
    assert "differ in location" in repr(report)


def test_each_replicate_is_compared_with_its_own_curve():
    post = fixed(y=np.stack([-Y, Y]))
    with pytest.raises(ValueError, match="replicate="):
        pmgp.compare_bands(post, DRAWS, XNEW)
    assert pmgp.compare_bands(post, np.stack([-DRAWS, DRAWS], 2), XNEW, replicate=1).agree
    assert pmgp.compare_bands(post, DRAWS, XNEW, replicate=0).verdict == "differ"


def test_blocks_of_points_give_the_same_table(monkeypatch):
    post = mixed(np.linspace(1.4, 1.6, 8))
    whole = pmgp.compare_bands(post, DRAWS, XNEW).table
    monkeypatch.setattr("pmgp.posterior.predict.summaries._HELD_ENTRIES", 8 * 4)
    monkeypatch.setattr(bands, "_ENTRIES_AT_ONCE", 4000 * 3)
    xr.testing.assert_allclose(pmgp.compare_bands(post, DRAWS, XNEW).table, whole)


def test_working_memory_is_far_below_the_size_of_the_draws(monkeypatch):
    monkeypatch.setattr(bands, "_ENTRIES_AT_ONCE", 2**13)
    draws = np.tile(DRAWS, 10)
    compare(DRAWS)
    tracemalloc.start()
    pmgp.compare_bands(POST, draws, np.tile(XNEW, (10, 1)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < draws.nbytes / 3


def test_a_report_shows_dates_and_escapes_labels():
    def dated(days):
        times = pd.Timestamp("1970-01-01") + pd.to_timedelta(days[:, 0], "D")
        return pd.DataFrame({"<b>day</b>": times})

    report = pmgp.compare_bands(fixed(dated(X), time_unit="D"), DRAWS + 1, dated(XNEW))
    assert "<b>day</b> = 1970-01-01 to 1970-01-11" in repr(report)
    assert "&lt;b&gt;day" in report._repr_html_()
    assert "<b>" not in report._repr_html_()
