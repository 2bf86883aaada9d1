"""Simultaneous bands, judged on curves that NumPy draws from the oracle."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import pmgp
from tests.diagnostics.cases import SIGMA, X, Y, fixed, kernel, mixed, oracle
from tests.oracle import Kernels, Oracle

XNEW = np.linspace(0, 10, 30)[:, None]
each_shape = pytest.mark.parametrize("shape", ["pointwise", "constant"])


def curves(mean, covariance, count=40_000, seed=0):
    return np.random.default_rng(seed).multivariate_normal(mean, covariance, count, method="eigh")


def held(band, curves):
    return np.all((band["lower"].values <= curves) & (curves <= band["upper"].values), 1).mean()


def whole(post, Xnew=XNEW, shape="pointwise", random_seed=1, **options):
    return post.band(Xnew, simultaneous=True, shape=shape, random_seed=random_seed, **options)


def assert_holds(post, shape, drawn, Xnew=XNEW, **options):
    assert held(whole(post, Xnew, shape, **options), drawn) == pytest.approx(0.95, abs=0.01)
    assert held(post.band(Xnew, **options), drawn) < 0.9


@each_shape
def test_a_fixed_band_holds_the_whole_curve(shape):
    assert_holds(fixed(), shape, curves(*oracle().predict(XNEW)))


@each_shape
def test_a_band_over_draws_holds_the_whole_curve(shape):
    lengths = [0.4, 1.0, 2.0, 5.0]
    drawn = [curves(*oracle(ls).predict(XNEW), 10_000, i) for i, ls in enumerate(lengths)]
    assert_holds(mixed(np.reshape(lengths, (2, 2))), shape, np.concatenate(drawn))


@each_shape
def test_a_predictive_band_holds_all_new_observations(shape):
    mean, covariance = oracle().predict(XNEW)
    assert_holds(fixed(), shape, curves(mean, covariance + SIGMA**2 * np.eye(30)), noise=True)


@each_shape
def test_a_components_band_holds_the_whole_component(shape):
    rough, smooth = kernel(0.8), Kernels().radial("Matern52", 5.0)
    post = pmgp.ConjugateGP(cov_func=(rough + smooth).pymc).condition(X, Y, SIGMA)
    drawn = curves(*Oracle(rough + smooth, X, Y, SIGMA).predict(XNEW, rough))
    assert_holds(post.component(rough.pymc), shape, drawn)


@each_shape
def test_a_derivatives_band_holds_the_whole_derivative(shape):
    smooth, step = Kernels().radial("Matern52", 1.5), 1e-3
    mean, covariance = Oracle(smooth, X, Y, SIGMA).predict(np.r_[XNEW - step, XNEW + step])
    difference = np.hstack([-np.eye(30), np.eye(30)]) / (2 * step)
    drawn = curves(difference @ mean, difference @ covariance @ difference.T)
    post = pmgp.ConjugateGP(cov_func=smooth.pymc).condition(X, Y, SIGMA)
    assert_holds(post.derivative(), shape, drawn)


@each_shape
def test_a_group_differences_band_holds_the_whole_difference(shape):
    k, panel = Kernels(2), np.column_stack([X, np.arange(len(X)) % 3])
    both = k.radial("Matern32", 3.0) + k.by_group(k.radial("Matern32", 1.0), 1)
    pair = np.column_stack([np.r_[XNEW, XNEW], np.repeat([0, 2], 30)])
    drawn = curves(*Oracle(both, panel, Y, SIGMA).predict(pair))
    post = pmgp.ConjugateGP(cov_func=both.pymc).condition(panel, Y, SIGMA)
    assert_holds(post.difference(0, 2), shape, drawn[:, :30] - drawn[:, 30:])


def test_independent_points_give_sidaks_critical_value_and_its_error_is_right():
    far = 100.0 * np.arange(1, 9)
    bands = [whole(fixed(), far, draws=2000, random_seed=seed) for seed in range(60)]
    values, errors = np.array([[b["critical_value"], b["critical_value_mcse"]] for b in bands]).T
    sidak = stats.norm.ppf((1 + 0.95 ** (1 / 8)) / 2) / stats.norm.ppf(0.975)
    assert values.mean() == pytest.approx(sidak, abs=4 * errors.mean() / np.sqrt(60))
    assert errors.mean() == pytest.approx(values.std(), rel=0.3)


@settings(max_examples=10)
@given(st.floats(0.2, 0.99), st.lists(st.floats(-2, 12), min_size=1, max_size=6))
def test_it_contains_the_pointwise_band_and_a_constant_one_has_one_width(prob, Xnew):
    post, options = fixed(), {"prob": prob, "draws": 2000}
    wide, narrow = whole(post, Xnew, **options), post.band(Xnew, prob)
    assert np.all(
        (wide["lower"] <= narrow["lower"] + 1e-12) & (narrow["upper"] <= wide["upper"] + 1e-12)
    )
    ball = whole(post, Xnew, "constant", **options)
    assert_allclose(ball["upper"] - ball["lower"], 2 * ball["critical_value"].item())


@pytest.mark.parametrize("solver", ["state_space", "dense"])
def test_known_points_do_not_widen_the_band(solver):
    post = pmgp.ConjugateGP(cov_func=kernel().pymc, solver=solver).condition(X, Y, 0)
    band = whole(post, np.r_[XNEW, X])
    drawn = curves(*oracle(sigma=0).predict(XNEW))
    assert held(band.isel(point=slice(30)), drawn) == pytest.approx(0.95, abs=0.01)
    assert_allclose(whole(post, X)["upper"], Y, atol=1e-6)


def test_points_that_are_narrow_but_uncertain_are_held_too():
    Xnew = np.r_[X, [[50.0]]]
    mean, sd = oracle(sigma=1e-6).predict(Xnew)[0], np.r_[np.full(len(X), 1e-6), 1]
    drawn = mean + sd * np.random.default_rng(0).normal(size=(40_000, len(Xnew)))
    assert_holds(fixed(sigma=1e-6), "pointwise", drawn, Xnew)


def test_each_replicate_has_its_own_band():
    bands = whole(fixed(y=np.stack([Y, 3 - Y])))
    assert bands["critical_value"].dims == ("replicate",)
    drawn = curves(*oracle(y=3 - Y).predict(XNEW))
    assert held(bands.isel(replicate=1), drawn) == pytest.approx(0.95, abs=0.01)


def test_many_rows_and_points_need_no_cross_matrix():
    x = np.arange(60_000.0)
    band = whole(fixed(x, np.sin(x)), x + 0.5, prob=0.5, draws=20)
    assert band["critical_value"] > 5


def test_too_few_draws_or_an_unknown_shape_are_refused():
    with pytest.raises(ValueError, match="at least 200"):
        whole(fixed(), draws=100)
    with pytest.raises(ValueError, match="shape is 'round'"):
        whole(fixed(), shape="round")
