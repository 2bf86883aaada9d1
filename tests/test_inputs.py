import datetime
import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pmgp
from pmgp.errors import TooLargeError

C = pm.gp.cov
X, Y, XNEW = [0, 2, 5], [1, -0.5, 0.25], [1, 6]
GP = pmgp.ConjugateGP(cov_func=C.Matern32(1, ls=2))
CLEAN = GP.condition(np.array(X, float)[:, None], np.array(Y), 0.2).predict(
    np.array(XNEW, float)[:, None]
)
DAY = pd.Timestamp("2024-02-27")


def assert_clean(found):
    assert_allclose(found[["mean", "sd"]].to_dataarray(), CLEAN.to_dataarray(), atol=1e-12)


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        tuple,
        np.float32,
        lambda v: [[each] for each in v],
        lambda v: np.array(v, dtype=object),
        lambda v: np.array(v)[::-1].copy()[::-1],
        lambda v: pd.Series(v, index=np.arange(len(v))[::-1], name="mean"),
        lambda v: pd.Series(v).convert_dtypes(),
        lambda v: pd.DataFrame({"t": v}),
        pd.Index,
        lambda v: xr.DataArray(v, dims="row"),
        np.ma.array,
    ],
)
def test_any_container_gives_the_clean_result(wrap):
    assert_clean(GP.condition(wrap(X), wrap(Y), 0.2).predict(wrap(XNEW)))


def test_unsigned_integers_do_not_wrap_around():
    assert_clean(GP.condition(np.uint8(X), Y, 0.2).predict(np.uint8(XNEW)))


@pytest.mark.parametrize(
    "y",
    [
        [1, None, -0.5, 0.25],
        pd.array([1, pd.NA, -0.5, 0.25]),
        np.ma.array([1, 9, -0.5, 0.25], mask=[0, 1, 0, 0]),
    ],
)
def test_every_spelling_of_missing_is_missing(y):
    with pytest.warns(pmgp.MissingDataWarning):
        assert_clean(GP.condition([0, 1, 2, 5], y, 0.2).predict(XNEW))


@pytest.mark.parametrize(
    "dates",
    [
        lambda days: DAY + pd.to_timedelta(days, "D"),
        lambda days: pd.Series(DAY + pd.to_timedelta(days, "D")).dt.tz_localize("Asia/Tokyo"),
        lambda days: np.datetime64("2024-02-27") + np.array(days),
        lambda days: np.datetime64("1066-10-14") + np.array(days),
        lambda days: [DAY.date() + datetime.timedelta(day) for day in days],
        lambda days: pd.period_range(DAY, periods=9, freq="D")[days],
        lambda days: pd.to_timedelta(days, "D"),
    ],
)
def test_dates_and_durations_need_a_unit_and_come_back(dates):
    with pytest.raises(TypeError, match="time_unit"):
        GP.condition(dates(X), Y, 0.2)
    post = GP.condition(dates(X), Y, 0.2, time_unit="D")
    assert_clean(found := post.predict(dates(XNEW)))
    assert np.diff(found["x"])[0] == np.timedelta64(5, "D")
    hourly = pmgp.ConjugateGP(cov_func=C.Matern32(1, ls=48), time_unit="h")
    assert_clean(hourly.condition(dates(X), Y, 0.2).predict(dates(XNEW)))
    with pytest.raises(TypeError, match="holds numbers where the model has"):
        post.predict(XNEW)


def test_results_with_dates_survive_netcdf(tmp_path):
    band = GP.condition(DAY + pd.to_timedelta(X, "D"), Y, 0.2, time_unit="D").band([DAY])
    band.to_netcdf(tmp_path / "band.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "band.nc"), band)


def test_named_columns_are_matched_by_name():
    frame = pd.DataFrame({"a": X, "b": [3.0, 1, 0]})
    post = pmgp.ConjugateGP(cov_func=C.ExpQuad(2, ls=[1, 5])).condition(frame, Y, 0.2)
    xr.testing.assert_identical(
        post.predict(frame.assign(other="text")[["b", "other", "a"]]),
        post.predict(frame.values).assign_coords(a=("point", X)),
    )
    with pytest.raises(ValueError, match=r"lacks the column\(s\) \['b'\]"):
        post.predict(frame.rename(columns={"b": "B"}))


def test_a_posterior_keeps_its_own_copy_and_cannot_be_changed():
    inputs, values, sigma = np.array(X, float), np.array(Y), np.full(3, 0.2)
    post = GP.condition(inputs, values, sigma)
    inputs[:], values[:], sigma[:] = 7, 7, 7
    post.data.values[:] = 7
    assert_clean(post.predict(XNEW))
    assert_clean(pickle.loads(pickle.dumps(post)).predict(XNEW))
    with pytest.raises(AttributeError):
        post.solver = "dense"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": [0, np.nan, 1]}, "X has NaN or a missing value in row 1"),
        ({"X": [0, 1, np.inf]}, "X holds infinity in row 2"),
        ({"X": [], "y": []}, "X is empty"),
        ({"X": np.ones((3, 2))}, r"X has 2 column\(s\), but cov_func has input_dim=1"),
        ({"X": np.ones((3, 1, 1))}, "X has shape"),
        ({"X": [[0], [1, 2], [3]]}, "different lengths"),
        ({"X": ["2020-01-01"] * 3}, "pd.to_datetime"),
        ({"X": [DAY, pd.NaT, DAY], "time_unit": "D"}, "missing value in row 1"),
        ({"X": [DAY] * 3, "time_unit": "Y"}, "365.25D"),
        ({"X": pd.Series(X), "y": pd.Series(Y)[::-1]}, "same index in different orders"),
        ({"y": [1, 2]}, "X has 3 rows but y has 2 values"),
        ({"y": np.ones((3, 2))}, r"Several replicates have the shape \(k, 3\)"),
        ({"y": [1, np.inf, 2]}, "y holds infinity in row 1"),
        ({"y": [np.nan] * 3}, "Every value of y"),
        ({"y": ["a", "b", "c"]}, "y holds string"),
        ({"y": [1j, 2, 3]}, "y holds complex"),
        ({"sigma": -0.1}, "sigma holds -0.1"),
        ({"sigma": pytensor.shared(-0.1)}, "sigma holds -0.1"),
        ({"sigma": np.nan}, "sigma holds nan"),
        ({"sigma": [0.1, np.nan, 0.1]}, "sigma"),
        ({"sigma": [0.1, 0.2]}, "X has 3 rows but sigma has 2 values"),
        ({"sigma": np.ones((3, 2))}, "sigma has shape"),
        ({"sigma": np.eye(2)}, "sigma has shape"),
        ({"jitter": -1}, "jitter is -1"),
        ({"scale_prior": (0, 1)}, "scale_prior must be"),
        ({"cov_func": -1.0 * C.Matern32(1, ls=1)}, "not positive semi-definite"),
        ({"cov_func": -0.01 * C.ExpQuad(1, ls=1)}, "not positive semi-definite"),
        (
            {"cov_func": C.Cosine(2, ls=1), "X": [[0, 0], [0.5, 0], [0.25, 0.43]]},
            "not positive semi-definite",
        ),
        ({"cov_func": C.Matern32(1, ls=0)}, "Matern32 has ls=0"),
        ({"cov_func": C.Matern32(1, ls=[1, 2])}, "2 values of ls for 1 column"),
        ({"cov_func": C.Coregion(1, B=np.eye(2)), "X": [0, 1.9, 1]}, "holds 1.9"),
        ({"cov_func": C.Coregion(1, B=np.eye(2)), "X": [0, -1, 1]}, "holds -1"),
        ({"cov_func": pmgp.cov.Brownian(1, origin=1.0)}, "origin"),
        (
            {"cov_func": C.ExpQuad(1, ls=1), "solver": "state_space"},
            "ExpQuad has no exact state-space form",
        ),
    ],
)
def test_bad_input_raises_with_its_cause_and_changes_nothing(changes, message):
    arguments = {"cov_func": GP.cov_func, "solver": "auto", "X": X, "y": Y, "sigma": 0.2} | changes
    gp = pmgp.ConjugateGP(cov_func=arguments.pop("cov_func"), solver=arguments.pop("solver"))
    with pytest.raises((ValueError, TypeError), match=message):
        gp.condition(**arguments)
    with pm.Model() as model, pytest.raises((ValueError, TypeError), match=message):
        gp.marginal_likelihood("y", **arguments)
    assert not model.named_vars
    with pytest.raises(ValueError, match="no data"):
        gp.posterior()


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda post: post.predict([np.nan]), "Xnew has NaN"),
        (lambda post: post.predict([]), "Xnew is empty"),
        (lambda post: post.predict(np.ones((2, 2))), r"Xnew has 2 column\(s\) but X has 1"),
        (lambda post: post.predict(XNEW, sigma_new=1), "no effect without noise=True"),
        (
            lambda post: post.predict(XNEW, noise=True, sigma_new=[1, 2, 3]),
            "sigma_new has 3 values",
        ),
        (lambda post: post.band(XNEW, prob=95), "prob is 95"),
        (lambda post: post.draw(XNEW, draws=0), "draws is 0"),
        (lambda post: post.component(C.Matern52(1, ls=2)), "not one of the terms"),
        (lambda post: post.derivative(order=2), r"Matern32 has 1 derivative\(s\)"),
        (lambda post: post.derivative(dim=1), "dim is 1"),
        (lambda post: post.population(), "no groups"),
    ],
)
def test_bad_questions_raise_with_their_cause(ask, message):
    with pytest.raises(ValueError, match=message):
        ask(GP.condition(X, Y, 0.2))


@pytest.mark.parametrize("kernel", [C.RatQuad(1, 2.0, ls=1), C.Gibbs(1, lambda x: 1 + x**2)])
def test_a_dense_problem_that_cannot_fit_is_refused_with_the_way_out(kernel):
    t = np.sqrt(np.arange(1e6))
    with pytest.raises(TooLargeError, match="Matern52"):
        pmgp.ConjugateGP(cov_func=kernel).condition(t, t, 1)
    with pm.Model(), pytest.raises(TooLargeError, match="Matern52"):
        pmgp.ConjugateGP(cov_func=kernel).marginal_likelihood("y", t, t, 1)


def test_results_that_cannot_fit_are_refused():
    post, t = GP.condition(X, Y, 0.2), np.arange(1e6)
    for ask in (lambda: post.covariance(t), lambda: post.draw(t, 10**6)):
        with pytest.raises(TooLargeError, match="fewer points"):
            ask()
