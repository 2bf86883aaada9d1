import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, special, stats

import pmgp


def least(prior, prob=0.98):
    return stats.invgamma(prior["alpha"], scale=prior["beta"]).ppf((1 - prob) / 2)


@given(st.integers(3, 5000), st.floats(-8, 8), st.floats(0.01, 0.999999))
def test_little_lies_below_the_spacing_and_much_beyond_the_range(n, log_step, prob):
    step = 10.0**log_step
    prior = pmgp.lengthscale_prior(step * np.arange(n), prob)
    assert least(prior, prob) > step * (1 - 1e-7)
    assert stats.invgamma(prior["alpha"], scale=prior["beta"]).sf(10 * step * n) > 0.15


def test_ties_order_and_one_close_pair_do_not_move_the_limit():
    prior = pmgp.lengthscale_prior([5, 0, 1, 1, 1, 2, 3, 3 + 1e-9, 4, 5, 6])
    np.testing.assert_allclose(least(prior), 1, rtol=1e-7)


def test_dates_count_in_the_time_unit():
    weeks = pd.date_range("2020-01-01", periods=11, freq="7D")
    np.testing.assert_allclose(least(pmgp.lengthscale_prior(weeks, time_unit="D")), 7)
    with pytest.raises(TypeError, match="time_unit"):
        pmgp.lengthscale_prior(weeks)


def test_a_grid_gives_each_column_its_own_limit():
    grid = [(a, 100 * b) for a in range(21) for b in range(5)]
    np.testing.assert_allclose(least(pmgp.lengthscale_prior(grid)), [1, 100])


def test_scattered_points_are_as_far_apart_as_their_nearest_neighbours():
    X = np.random.default_rng(0).uniform(size=(400, 2)) * [1, 50]
    scaled = X / np.ptp(X, axis=0)
    distances = np.abs(scaled[:, None] - scaled).max(axis=2)
    nearest = np.median(np.sort(distances, axis=1)[:, 1])
    np.testing.assert_allclose(least(pmgp.lengthscale_prior(X)), nearest * np.ptp(X, axis=0))


def test_a_matern_term_finds_under_two_degrees_of_freedom_in_noise():
    rng, n = np.random.default_rng(0), 400
    x, y = rng.uniform(size=n), rng.normal(size=(n - 1, 60))
    prior, centring = pmgp.lengthscale_prior(x), linalg.helmert(n)
    sds, logs, edf = np.geomspace(0.003, 4, 30)[:, None], [], []
    for ell in np.geomspace(1e-3, 1e3, 16):
        s = np.sqrt(3) * abs(x[:, None] - x) / ell
        variances = 1 + sds**2 * np.linalg.eigvalsh(centring @ ((1 + s) * np.exp(-s)) @ centring.T)
        # The grid is even in the logarithms, and the amplitude is half-normal.
        weight = stats.invgamma(prior["alpha"], scale=prior["beta"]).logpdf(ell) + np.log(ell * sds)
        logs.append(
            weight - (sds**2 + np.log(variances).sum(1)[:, None] + 1 / variances @ y**2) / 2
        )
        edf.append(np.sum(1 - 1 / variances, axis=1))
    assert np.mean(np.ravel(edf) @ special.softmax(np.vstack(logs), axis=0)) < 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1, 1],), "2 distinct"),
        (([0, 1, np.nan, 3],), "NaN"),
        (([],), "empty"),
        (([0, 1, 2], 1.0), "prob"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        pmgp.lengthscale_prior(*arguments)
