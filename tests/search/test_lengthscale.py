import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import pmgp


def limits(prior, prob=0.98):
    return stats.invgamma(prior["alpha"], scale=prior["beta"]).interval(prob)


@given(st.integers(3, 5000), st.floats(-8, 8), st.floats(0.01, 0.999999))
def test_the_tails_end_at_the_spacing_and_the_range(n, log_step, prob):
    step = 10.0**log_step
    prior = pmgp.lengthscale_prior(step * np.arange(n), prob)
    np.testing.assert_allclose(limits(prior, prob), [step, step * (n - 1)], rtol=1e-7)


def test_ties_order_and_one_close_pair_do_not_move_the_limits():
    prior = pmgp.lengthscale_prior([5, 0, 1, 1, 1, 2, 3, 3 + 1e-9, 4, 5, 6])
    np.testing.assert_allclose(limits(prior), [1, 6], rtol=1e-7)


def test_dates_count_in_the_time_unit():
    weeks = pd.date_range("2020-01-01", periods=11, freq="7D")
    np.testing.assert_allclose(limits(pmgp.lengthscale_prior(weeks, time_unit="D")), [7, 70])
    with pytest.raises(TypeError, match="time_unit"):
        pmgp.lengthscale_prior(weeks)


def test_a_grid_gives_each_column_its_own_limits():
    grid = [(a, 100 * b) for a in range(21) for b in range(5)]
    np.testing.assert_allclose(limits(pmgp.lengthscale_prior(grid)), [[1, 100], [20, 400]])


def test_scattered_points_are_as_far_apart_as_their_nearest_neighbours():
    X = np.random.default_rng(0).uniform(size=(400, 2)) * [1, 50]
    scaled = X / np.ptp(X, axis=0)
    distances = np.abs(scaled[:, None] - scaled).max(axis=2)
    nearest = np.median(np.sort(distances, axis=1)[:, 1])
    np.testing.assert_allclose(limits(pmgp.lengthscale_prior(X))[0], nearest * np.ptp(X, axis=0))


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
