"""Many curves at a few points come from their covariance, and have the same law."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pmgp
from pmgp.conditioning.conditioned import Conditioned
from tests.oracle import assert_draws_follow

T = np.linspace(0, 10, 40)


@pytest.fixture(autouse=True)
def no_pathwise_draws(monkeypatch):
    monkeypatch.delattr(Conditioned, "draw")


def test_each_replicate_has_its_mean_covariance_and_tails():
    gp, new = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, 2.0)), [0.3, 0.3, 0.6, 12.0]
    post = gp.condition(T, [np.sin(T), 3 * np.cos(5 * T)], 0.3, scale_prior=(3.0, 2.0))
    draws = post.draw(new, 20_000, random_seed=1).values[0]
    means, covariances = post.predict(new)["mean"].values, post.covariance(new).values
    for own, mean, covariance in zip(draws.swapaxes(0, 1), means, covariances, strict=True):
        assert_draws_follow(own, mean, covariance)
    assert_allclose(draws[..., 0], draws[..., 1], atol=1e-6)


def test_curves_pass_through_data_that_have_no_noise():
    post = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern52(1, 2.0)).condition(T, np.sin(T), 0.0)
    draws = post.draw([T[3], 11.0], 100, random_seed=1).values[0]
    assert_allclose(draws[:, 0], np.sin(T[3]), atol=1e-7)
    assert draws[:, 1].std() > 0.1
