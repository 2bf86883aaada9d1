"""Names, labels, dates and integers are bound once. What comes later is matched, or refused."""

from contextlib import nullcontext

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import pmgp
from tests.oracle import QUICK, Kernels, Oracle

C, ONE, TWO = pm.gp.cov, Kernels(1), Kernels(2)
RNG = np.random.default_rng(3)
T, CODE = np.tile(np.arange(4.0), 3), np.repeat([0, 1, 2], 4)
ROWS, Y = np.column_stack([T, CODE]), np.sin(T + CODE)
SIZE, CURVE = np.array([0.2, 1.0, 3.0]), TWO.radial("Matern32", 2.0)
GROUPED = Oracle(TWO.by_group(CURVE, 1, SIZE), ROWS, Y, 0.3)
NEW = np.array([[0.5, 0], [5.0, 2]])
SERIES = ONE.radial("Matern32", 5.0)


def gp_of(kernel, **options):
    return pmgp.ConjugateGP(cov_func=getattr(kernel, "pymc", kernel), **options)


def by_group(**options):
    return pmgp.cov.ByGroup(CURVE.pymc, 1, **options)


def frame(labels, rows=ROWS):
    return pd.DataFrame({"t": rows[:, 0], "g": [labels[int(code)] for code in rows[:, 1]]})


def assert_predicts(post, Xnew, oracle, rows):
    (mean, covariance), found = oracle.predict(rows), post.predict(Xnew)
    assert_allclose(found["mean"], mean, atol=1e-9)
    assert_allclose(found["sd"] ** 2, np.diag(covariance), atol=1e-9)


SORTED = {
    "text": ["iron", "lead", "zinc"],
    "numbers": [9, 10, 101],
    "negative": [-1, 0, 1],
    "from zero": [0, 1, 2],
    "from one": [1, 2, 3],
    "doses": [0.5, 2.0, 10.0],
    "long": [2**60, 2**60 + 1, 2**60 + 2],
    "longer": [2**70, 2**70 + 1, 2**70 + 2],
    "dates": list(pd.to_datetime(["1999-12-31", "2000-01-01", "2020-02-29"])),
    "pairs": [("a", 2), ("a", 10), ("b", 1)],
}


@pytest.mark.parametrize("labels", SORTED.values(), ids=SORTED)
def test_groups_have_the_documented_order_for_every_type_of_label(labels):
    mixed, shuffle = [labels[2], labels[0], labels[1]], RNG.permutation(12)
    by_label = {mixed[i]: SIZE[i] for i in (1, 2, 0)}

    def categories(X):
        return X.assign(g=pd.Categorical(X["g"], pd.Index(mixed, tupleize_cols=False)))

    for order, kernel, wrap in (
        (labels, by_group(amplitude=SIZE), pd.DataFrame),
        (mixed, by_group(amplitude=SIZE, labels=mixed), pd.DataFrame),
        (mixed, by_group(amplitude=SIZE), categories),
        (mixed, by_group(amplitude=by_label), pd.DataFrame),
        (mixed, by_group(amplitude=pd.Series(by_label)), categories),
        (mixed, by_group(amplitude=pd.Series(by_label).sort_index()), categories),
    ):
        post = gp_of(kernel).condition(wrap(frame(order)).iloc[shuffle], Y[shuffle], 0.3)
        assert_predicts(post, frame(order, NEW), GROUPED, NEW)
        assert_predicts(post.group(order[2]), [5.0], GROUPED, NEW[1:])
        assert_predicts(post, post.predict(frame(order, NEW)), GROUPED, NEW)


@pytest.mark.parametrize("labels", [["zinc", "iron", "lead"], [103, 101, 102], [2, 0, 1]])
def test_labels_keep_their_order_whichever_model_is_in_context(labels):
    with pm.Model(coords={"metal": labels}) as model:
        gp = gp_of(by_group(amplitude=pm.HalfNormal("size", dims="metal")))
        gp.marginal_likelihood("y", frame(labels), Y, 0.3)
    Xnew, expected = frame(labels, NEW), np.diag(GROUPED.predict(NEW)[1])
    changes = {}, {"jitter": 0}, {"given": {"y": Y}}, {"given": {"X": frame(labels)[["g", "t"]]}}
    for context in (nullcontext(), model, pm.Model(coords={"metal": sorted(labels)})):
        with context:
            for options in changes:
                assert_allclose(gp.predict(Xnew, {"size": SIZE}, True, **options)[1], expected)
    by_label = pd.Series(SIZE, labels)[::-1]
    draws = xr.DataArray([[by_label]], {"metal": by_label.index}, ("chain", "draw", "metal"))
    for source in (
        {"size": by_label},
        {"size": by_label.sort_index()},
        draws.transpose().to_dataset(name="size"),
        az.from_dict({"posterior": {"size": SIZE[None, None]}}),
    ):
        assert_predicts(gp.posterior(source), Xnew, GROUPED, NEW)
    others = [each * 7 for each in labels]
    with pytest.raises(ValueError, match=r"source holds size for .* but the model has it for"):
        gp.posterior(draws.assign_coords(metal=others).to_dataset(name="size"))


def test_a_mean_and_a_noise_see_the_groups_in_the_kernels_order():
    labels, level = ["zinc", "iron", "lead"], np.array([5.0, -1, 2])
    with pm.Model(coords={"metal": labels}):
        levels, size = (pm.HalfNormal(name, dims="metal") for name in ("level", "size"))
        gp = gp_of(by_group(amplitude=size), mean_func=lambda X: levels[X[:, 1].astype(int)])
        noise = pmgp.cov.ByGroup(C.WhiteNoise(1), 1, amplitude=size / 4)
        gp.marginal_likelihood("y", frame(labels), Y, noise)
    oracle = Oracle(GROUPED.kernel, ROWS, Y - level[CODE], SIZE[CODE] / 4)
    found = gp.posterior({"level": level, "size": SIZE}).predict(frame(labels, NEW))
    assert_allclose(found["mean"], oracle.predict(NEW)[0] + level[[0, 2]])


@pytest.mark.parametrize(
    "wrap", [np.asarray, pd.DataFrame, lambda X: pd.DataFrame(X, None, ["t", "g"])]
)
def test_a_number_that_is_a_group_and_a_covariate_keeps_its_value(wrap):
    X = np.column_stack([T, np.array([0.0, 10, 40])[CODE]])
    own, effect = TWO.by_group(CURVE, 1), pmgp.cov.Features(2, None, 1.0, active_dims=[1])
    oracle = Oracle(own + TWO.linear(0.0, [1]), X, Y, 0.1)
    post = gp_of(own.pymc + effect).condition(wrap(X), Y, 0.1)
    assert post.coefficients(effect)["mean"].item() == pytest.approx(
        X[:, 1] @ np.linalg.solve(oracle.K, Y)
    )
    assert_predicts(post.group(40), [0.5], oracle, np.array([[0.5, 40]]))
    post = gp_of(own, mean_func=pm.gp.mean.Linear(np.array([0, 0.2]))).condition(wrap(X), Y, 0.1)
    assert post.log_evidence() == pytest.approx(Oracle(own, X, Y - X[:, 1] / 5, 0.1).log_evidence())


def test_long_ids_in_an_integer_array_do_not_merge():
    post = gp_of(by_group()).condition(ROWS.astype(int) + np.array([0, 2**60]), Y, 0.3)
    oracle = Oracle(TWO.by_group(CURVE, 1), ROWS, Y, 0.3)
    assert_predicts(post.group(2**60 + 2), [5], oracle, NEW[1:])


def test_integers_neither_overflow_in_a_function_nor_merge():
    t = np.array([1, 2, 3], "int32") * 1_000_000
    gp = gp_of(SERIES, mean_func=lambda X: X[:, 0] ** 4 / 1e24)
    assert_allclose(
        gp.condition(t, np.zeros(3), 1).predict(t + 1000)["mean"], (t / 1e6 + 1e-3) ** 4
    )
    with pytest.raises(ValueError, match="Subtract the first"):
        gp.condition(2**60 + np.arange(3), np.zeros(3), 1)


def test_columns_go_by_name_wherever_they_have_one():
    kernel = TWO.radial("ExpQuad", np.array([1, 3.0]), (0, 1))
    oracle, named = Oracle(kernel, ROWS, Y, 0.3), pd.DataFrame(ROWS, columns=["a", 2020])
    assert_predicts(gp_of(kernel).condition(named, Y, 0.3), named[[2020, "a"]], oracle, ROWS)
    with pm.Model(coords={"column": ["a", "b"], "swapped": ["b", "a"]}):
        gp = gp_of(kernel)
        gp.marginal_likelihood("y", pm.Data("X", ROWS, dims=("row", "column")), Y, 0.3)
        swapped = pm.Data("Xnew", NEW[:, ::-1], dims=("new", "swapped"))
        f = gp.conditional("f", swapped)
    for Xnew in (pd.DataFrame(NEW[:, ::-1], columns=["b", "a"]), swapped):
        assert_predicts(gp.posterior(), Xnew, oracle, NEW)
    assert_allclose(
        pm.distributions.distribution.support_point(f).eval(mode=QUICK), oracle.predict(NEW)[0]
    )


def test_a_lone_column_of_another_name_is_refused():
    post = gp_of(SERIES).condition(pd.DataFrame({"temp": T}), Y, 0.3)
    for rain in (pd.DataFrame({"rain": T}), pd.Series(T, name="rain")):
        with pytest.raises(ValueError, match=r"lacks the column\(s\) \['temp'\]"):
            post.predict(rain)
    grouped = gp_of(by_group()).condition(frame([101, 102, 103]), Y, 0.3)
    with pytest.raises(ValueError, match=r"lacks the column\(s\) \['t'\]"):
        grouped.group(101).predict(frame([101, 102, 103])[["g"]])


def labelled(values):
    return xr.DataArray(values, {"row": np.arange(len(values))})


GAPS = pd.DataFrame({"x": [0, np.nan, 2, 3], "y": [0, 1, np.nan, 3]})


@pytest.mark.parametrize(
    "arguments",
    [
        (GAPS["x"].dropna(), GAPS["y"].dropna(), 0.1),
        (labelled(T), labelled(Y)[::-1], 0.1),
        (pd.Series(T), labelled(Y)[::-1], 0.1),
        (pd.Series(T), Y, pd.Series(1 + T)[::-1]),
        (T, pd.Series(Y), pd.DataFrame(np.diag(1 + T)).iloc[::-1, ::-1]),
        ({"t": pd.Series(T)}, pd.Series(Y)[::-1], 0.1),
        (pd.Series(T), [pd.Series(Y), pd.Series(Y)[::-1]], 0.1),
    ],
)
def test_rows_whose_labels_differ_are_refused(arguments):
    with pytest.raises(ValueError, match="may not belong together"):
        gp_of(SERIES).condition(*arguments)


def test_later_rows_are_matched_by_label_or_refused():
    X, y = frame("abc"), pd.Series(Y)
    with pm.Model():
        gp = gp_of(CURVE + TWO.by_group(CURVE, 1))
        gp.marginal_likelihood("y", X, y, 0.3)
    post = gp.posterior()
    expected = post.leave_one_out("g")["log_density"]
    assert_allclose(
        post.leave_one_out(X["g"].sample(frac=1, random_state=0))["log_density"], expected
    )
    for ask in (
        lambda: post.leave_one_out(X["g"].rename(lambda row: row + 1)),
        lambda: gp.predict(X, given={"y": y[::-1]}),
        lambda: post.predict(X, noise=True, sigma_new=(1 + X["t"])[::-1]),
        lambda: post.integral(X["t"], X["t"][::-1], at={"g": "a"}),
        lambda: post.integral(X["t"], 9, at=X[["g"]][::-1]),
    ):
        with pytest.raises(ValueError, match="to_numpy"):
            ask()


def test_replicates_keep_their_masks():
    masked = np.ma.array([1, -999, 2, 1], mask=[0, 1, 0, 0])
    with pytest.warns(pmgp.MissingDataWarning):
        post = gp_of(SERIES).condition(np.arange(4), [masked] * 2, 0.1)
    oracle = Oracle(SERIES, np.array([[0.0], [2], [3]]), [[1, 2, 1]] * 2, 0.1)
    assert_allclose(post.predict([1])["mean"], oracle.predict(np.ones((1, 1)))[0])


HOURS = np.arange(12.0)[:, None]
HOURLY = Oracle(SERIES, HOURS, Y, 0.1)


def test_zoned_dates_span_a_clock_change_and_results_are_valid_inputs(tmp_path):
    t = pd.date_range("2023-10-28 20:00", periods=12, freq="h", tz="Europe/Madrid")
    gp, offsets = gp_of(SERIES, time_unit="h"), [pd.Timestamp(each.isoformat()) for each in t]
    assert_predicts(gp.condition(offsets, Y, 0.1), t, HOURLY, HOURS)
    post = gp.condition(t, Y, 0.1)
    band = post.band(t.tz_convert("Asia/Tokyo"))
    assert band["x"].attrs["time_zone"] == "Europe/Madrid"
    band.to_netcdf(tmp_path / "band.nc")
    for Xnew in (post.data["x"], post.data, band, xr.load_dataset(tmp_path / "band.nc")["x"]):
        assert_predicts(post, Xnew, HOURLY, HOURS)
    ax = pmgp.plot_band(band, ax=Figure().subplots())
    ticks = ax.xaxis.get_major_formatter().format_ticks(ax.lines[0].get_xdata(orig=False))
    assert ticks[5:9] == ["01:00", "02:00", "02:00", "03:00"]
    area = post.integral(t[0], t[-1])
    assert_allclose(post.integral(area["lower_limit"], area["upper_limit"])["mean"], area["mean"])
    for naive in (t.tz_localize(None), band["x"].values):
        with pytest.raises(TypeError, match="time zone"):
            post.predict(naive)


@pytest.mark.parametrize("start", ["0001-01-01", "1500-03-01", "2262-04-11T18", "9999-01-01"])
@pytest.mark.parametrize("resolution", ["h", "s", "us"])
def test_dates_of_any_century(start, resolution):
    t = (np.datetime64(start, "h") + np.arange(12)).astype(f"datetime64[{resolution}]")
    post = gp_of(SERIES, time_unit="h").condition(t, Y, 0.1)
    for Xnew in (t.astype("datetime64[ms]"), t.astype("datetime64[s]").tolist(), post.data):
        assert_predicts(post, Xnew, HOURLY, HOURS)
    assert np.array_equal(post.predict(t)["x"], t)


@pytest.mark.parametrize("unit", ["MS", "M", "1MS", "ME", "Y", "30", 30, np.timedelta64(3), "-1D"])
def test_a_unit_that_pandas_would_misread_is_refused(unit):
    with pytest.raises(ValueError, match="not a fixed length of time"):
        gp_of(SERIES).condition(pd.date_range("2020", periods=12, freq="MS"), Y, 1, time_unit=unit)
