import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import pmgp
from pmgp.search.candidate import Candidate, Fitted, Objective, ScaledProduct
from pmgp.search.factors import LinearFactor, MaternFactor, PeriodicFactor
from pmgp.search.periodogram import peaks
from pmgp.search.result import summarise
from pmgp.search.series import Series

search = partial(pmgp.search_kernel, progressbar=False)
rng = np.random.default_rng(1)
X = rng.uniform(0, 50, 90)
NOISE = rng.normal(size=90)
Y = 0.1 * X + np.sin(2 * np.pi * X / 7) + 0.2 * NOISE
CHEAP = {"bases": ["periodic", "linear"], "max_steps": 2}

# Every factor, alone and in a product.
EVERYTHING = Candidate(
    (
        ScaledProduct(
            (PeriodicFactor("periodic", 2), MaternFactor("rough", 1)),
            -0.5,
            (np.r_[140.0, -1], np.r_[0.2]),
        ),
        ScaledProduct(
            (MaternFactor("smooth", 3), LinearFactor("linear", True)),
            -1.0,
            (np.r_[-2.0], np.r_[0.7]),
        ),
        ScaledProduct((LinearFactor("linear", False),), -0.2, (np.empty(0),)),
    ),
    mean=0.1,
    log_sigma=-1.5,
)


@pytest.fixture(scope="module")
def found():
    return search(X, Y)


def run(code, X, y):
    namespace = {"X": X, "y": y}
    exec(code, namespace)
    return namespace["model"], namespace["gp"]


def test_a_line_plus_a_cycle_is_found(found):
    assert found.table.index[0] == "linear + periodic"
    assert found.finished
    assert found.point["period_2"] == pytest.approx(7, rel=0.01)
    assert found.sigma == pytest.approx(0.2 * NOISE.std(), rel=0.1)
    assert "a linear trend" in found.description
    assert f"a cycle with a period of {found.point['period_2']:.4g}" in found.description


def test_the_table_is_ranked_by_bic(found):
    table = found.table
    assert table["penalised"].is_monotonic_decreasing
    expected = table["log_evidence"] - table["parameters"] * np.log(90) / 2
    np.testing.assert_allclose(table["penalised"], expected)
    noise = stats.norm(Y.mean(), Y.std()).logpdf(Y).sum()
    assert table.loc["noise", "log_evidence"] == pytest.approx(noise)


def test_the_winners_evidence_matches_numpy(found):
    point, lags, orders = found.point, X[:, None] - X, np.arange(1, 5)
    centred = (X - (X.min() + X.max()) / 2) / (np.ptp(X) / 4)
    shares = point["ratio_2"] ** orders / np.sum(point["ratio_2"] ** orders)
    K = point["eta_1"] ** 2 * np.outer(centred, centred) + point["sigma"] ** 2 * np.eye(90)
    K += (
        point["eta_2"] ** 2
        * np.cos(2 * np.pi * lags[..., None] * orders / point["period_2"])
        @ shares
    )
    expected = stats.multivariate_normal(np.full(90, point["level"]), K).logpdf(Y)
    assert found.table["log_evidence"].iloc[0] == pytest.approx(expected, abs=1e-7)


def test_the_code_runs_and_has_the_same_evidence(found):
    model, gp = run(found.code, X, Y)
    assert {each.name for each in model.free_RVs} == set(found.point)
    evidence = found.table["log_evidence"].iloc[0]
    assert gp.posterior(found.point).log_evidence() == pytest.approx(evidence, abs=1e-7)
    # A sampler sees the same density, and a gradient in every variable.
    point = {f"{name}_log__": np.log(value) for name, value in found.point.items()}
    point["level"] = np.exp(point.pop("level_log__"))
    outputs = [model.observedlogp, model.dlogp()]
    density, gradient = model.compile_fn(outputs, inputs=model.value_vars, mode="FAST_COMPILE")(
        point
    )
    assert density == pytest.approx(evidence, abs=1e-7)
    assert np.isfinite(gradient).all() and np.count_nonzero(gradient) == len(point)


def test_code_and_kernel_agree_for_every_factor_on_dates_with_gaps():
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(X, "D")
    y, unit = np.where(np.arange(90) % 9, 1e3 * Y, np.nan), pd.Timedelta("6h")
    series = Series.of(dates, y, unit)
    evidence = Objective(series, EVERYTHING).score(EVERYTHING.flat())[0] - 80 * np.log(series.sd)
    result = summarise(series, [Fitted(EVERYTHING, evidence, 0.0, series.y)], True, unit)
    with pytest.warns(pmgp.MissingDataWarning):
        gp = run(result.code, dates, y)[1]
        fixed = result.gp.condition(dates, y, result.sigma)
    assert gp.posterior(result.point).log_evidence() == pytest.approx(evidence, abs=1e-7)
    assert fixed.log_evidence() == pytest.approx(evidence, abs=1e-7)
    assert f"a period of {np.ptp(X[~np.isnan(y)]) / 7:.4g} days" in result.description


def test_the_gradient_matches_finite_differences():
    objective, at = Objective(Series.of(X, Y, None), EVERYTHING), EVERYTHING.flat()
    expected = optimize.approx_fprime(at, lambda flat: objective.score(flat)[0], 1e-6)
    np.testing.assert_allclose(objective.score(at)[1], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_white_noise_has_no_structure(seed):
    y = np.random.default_rng(seed).normal(size=200)
    result = search(np.arange(200), y)
    assert result.table.index[0] == "noise"
    assert result.description.startswith("No structure")
    gp = run(result.code, np.arange(200), y)[1]
    expected = stats.norm(y.mean(), y.std()).logpdf(y).sum()
    assert gp.posterior(result.point).log_evidence() == pytest.approx(expected)


def test_a_growing_cycle_is_a_product():
    result = search(X, X * np.sin(2 * np.pi * X / 7) + NOISE, **CHEAP)
    assert result.table.index[0] == "periodic × linear"
    assert result.point["c_1"] == pytest.approx(0, abs=1)
    assert not result.finished and "max_steps" in repr(result)


def test_the_periodogram_finds_a_weak_cycle_over_a_random_walk():
    rng, x = np.random.default_rng(0), np.arange(1000.0)
    series = Series.of(x, rng.normal(size=1000).cumsum() + np.sin(2 * np.pi * x / 9), None)
    assert peaks(series, series.y)[0] == pytest.approx(999 / 9, abs=0.3)


@pytest.mark.parametrize("scale", [1e-9, 1e12])
def test_units_order_and_missing_rows_change_nothing(scale):
    plain = search(X, Y, **CHEAP)
    moved = search(np.r_[1e9 + 60 * X[::-1], 0], scale * np.r_[Y[::-1] + 100, np.nan], **CHEAP)
    assert moved.table.index[0] == plain.table.index[0]
    assert moved.point["period_2"] == pytest.approx(60 * plain.point["period_2"], rel=1e-4)
    evidence = plain.table["log_evidence"].iloc[0] - 90 * np.log(scale)
    assert moved.table["log_evidence"].iloc[0] == pytest.approx(evidence, abs=0.01)


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_every_executor_gives_the_same_result(kind):
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(3) if kind == "threads" else ProcessPoolExecutor(1, spawn) as executor:
        spread = search(X, Y, executor=executor, **CHEAP)
    alone = search(X, Y, **CHEAP)
    pd.testing.assert_frame_equal(spread.table, alone.table, check_exact=True)
    assert spread.code == alone.code


def test_a_label_stays_text():
    result = search(pd.Series(X, name="<b>t</b>"), Y, bases=["linear"])
    assert "Along <b>t</b>" in repr(result)
    assert "Along &lt;b&gt;t&lt;/b&gt;" in result._repr_html_()
    assert "<b>" not in result._repr_html_() + result.code


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": np.c_[X, X]}, "X has 2 columns"),
        ({"y": Y[1:]}, "X has 90 rows"),
        ({"y": np.ones(90)}, "nothing for a kernel"),
        ({"y": np.r_[Y[1:], np.inf]}, "infinity"),
        ({"y": np.full(90, np.nan)}, "0 distinct"),
        ({"X": pd.Series(X), "y": pd.Series(Y)[::-1]}, "different orders"),
        ({"bases": ["wiggly"]}, "bases"),
        ({"bases": "linear"}, "bases"),
        ({"restarts": 0}, "restarts"),
        ({"harmonics": 21}, "harmonics"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        search(**{"X": X, "y": Y} | changes)
