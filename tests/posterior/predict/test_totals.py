"""Totals agree with the joint normal that they sum."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import pmgp
from pmgp.posterior.predict import totals

T = np.linspace(0, 10, 15)
NEW = pd.DataFrame({"t": np.linspace(-1, 12, 60), "area": np.linspace(1, 2, 60)})
NEW["region"] = pd.Categorical(np.tile(["west", "east", "north"], 20), ["west", "north", "east"])
WEIGHTS = pd.get_dummies(NEW["region"]).to_numpy().T * NEW["area"].to_numpy()


def fitted(y=None, **options):
    gp = pmgp.ConjugateGP(cov_func=pmgp.cov.Matern(1, 1.5, 2.0, active_dims=["t"]))
    return gp.condition({"t": T}, np.sin(T) if y is None else y, 0.3, **options)


def test_a_sum_is_exact_for_each_label_and_replicate_under_students_t():
    post = fitted([np.sin(T), np.cos(T)], scale_prior=(3.0, 2.0))
    found = post.total(NEW, "area", by="region", prob=0.8)
    mean = post.predict(NEW)["mean"].values @ WEIGHTS.T
    sd = np.sqrt(np.einsum("ai,kij,aj->ka", WEIGHTS, post.covariance(NEW).values, WEIGHTS))
    assert found["region"].values.tolist() == ["west", "north", "east"]
    assert_allclose([found["mean"], found["sd"]], [mean, sd])
    assert_allclose(found["upper"], stats.t.ppf(0.9, 21, mean, sd * np.sqrt(19 / 21)))
    with pytest.raises(ValueError, match="Student-t"):
        post.total(NEW, transform=np.exp)


@pytest.mark.parametrize("size", [20, 500])
def test_a_sum_of_rates_has_the_moments_of_lognormals(size, monkeypatch):
    monkeypatch.setattr(totals.Totals, "_block_size", size)
    post = fitted()
    found = post.total(NEW, NEW["area"], np.exp, NEW["region"], random_seed=1)
    covariance = post.covariance(NEW).values
    rates = WEIGHTS * np.exp(post.predict(NEW)["mean"].values + np.diag(covariance) / 2)
    assert_allclose(found["mean"], rates.sum(axis=1))
    assert_allclose(found["sd"] ** 2, np.diag(rates @ np.expm1(covariance) @ rates.T), rtol=0.1)
    sums = np.exp(post.draw(NEW, 4000, random_seed=2).values[0]) @ WEIGHTS.T
    assert_allclose(np.mean(sums < found["lower"].values, axis=0), 0.025, atol=0.01)


def test_costly_draws_are_thinned_evenly(monkeypatch):
    with pm.Model():
        gp = pmgp.ConjugateGP(
            mean_func=pm.gp.mean.Constant(pm.Normal("level")), cov_func=pm.gp.cov.Matern32(1, 2.0)
        )
        gp.marginal_likelihood("y", T, np.sin(T), 0.3)
    levels = np.linspace(0, 3, 600).reshape(2, 300)
    post = gp.posterior(xr.Dataset({"level": (("chain", "draw"), levels)}))
    exact = post.total([20.0, 21.0])
    monkeypatch.setattr(totals, "_SECONDS", 0.0)
    found = post.total([20.0, 21.0], transform=np.positive, random_seed=1)
    assert found.attrs["hyperparameter_draws"] == 200 and not found.dims
    assert_allclose(found.to_dataarray(), exact.to_dataarray(), atol=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2]}, "one for each of the 60 rows"),
        ({"weights": np.nan}, "finite"),
        ({"weights": NEW["area"][::-1]}, "different orders"),
        ({"by": "regoin"}, "Xnew has the columns"),
        ({"by": [None] * 60}, "a label for each"),
        ({"transform": np.log}, "undefined"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fitted().total(NEW, **options)
