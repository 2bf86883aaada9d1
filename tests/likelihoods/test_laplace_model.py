"""Laplace's corrected mean and its stated error, against exact posteriors by quadrature."""

import pickle

import numpy as np
import pymc as pm
import pytest
from scipy import special

import pmgp

C, GRID = pm.gp.cov, np.linspace(-80, 30, 110_001)


def poisson(f):
    return pm.Poisson.dist(pm.math.exp(f))


def binary(f):
    return pm.Bernoulli.dist(logit_p=f)


LOG_LIKELIHOODS = {
    poisson: lambda y: y.sum() * GRID - len(y) * np.exp(GRID),
    binary: lambda y: y.sum() * GRID + len(y) * special.log_expit(-GRID),
}


def one_level(likelihood, y, sd):
    """Return Laplace's posterior of a constant f, and the exact mean and sd."""
    weights = special.softmax(LOG_LIKELIHOODS[likelihood](y) - (GRID / sd) ** 2 / 2)
    mean = weights @ GRID
    post = pmgp.LaplaceGP(cov_func=C.Constant(sd**2)).condition(np.arange(len(y)), y, likelihood)
    return post, mean, np.sqrt(weights @ (GRID - mean) ** 2)


@pytest.mark.parametrize(
    ("likelihood", "y", "sd"),
    [
        (poisson, np.arange(30) < 3, 2.0),
        (poisson, np.zeros(30), 2.0),
        (binary, np.arange(20) < 2, 3.0),
        (binary, np.ones(1), 2.0),
    ],
)
def test_the_mean_is_close_and_the_stated_errors_are_about_the_true_ones(likelihood, y, sd):
    post, mean, spread = one_level(likelihood, y * 1, sd)
    found = post.predict([0])
    centre, width = abs(found["mean"].item() - mean) / spread, spread / found["sd"].item() - 1
    assert centre < 0.06
    assert found.attrs["centre_error"] == pytest.approx(centre, abs=0.025)
    assert found.attrs["width_error"] == pytest.approx(width, rel=0.6)
    assert f"centre off by {found.attrs['centre_error']:.2f} sd" in repr(post)
    assert "at most" in post.explain()
    assert not post.data.attrs


def test_a_posterior_that_is_far_from_gaussian_is_refused_also_after_saving():
    post = one_level(poisson, np.zeros(50), 10.0)[0]
    for each in (post, pickle.loads(pickle.dumps(post))):
        assert np.isfinite(each.log_evidence())
        for call in (each.predict, each.band, each.draw, lambda _: each.summary()):  # noqa: B023
            with pytest.raises(ValueError, match=r"would mislead.*pmgp\.LatentGP"):
                call([1.0])


def test_the_expected_total_of_sparse_counts_is_the_observed_one():
    x = np.arange(2000.0)
    y = np.random.default_rng(0).poisson(np.exp(np.sin(x / 9) - 1.5))
    post = pmgp.LaplaceGP(cov_func=C.Matern32(1, 10.0) + 4.0).condition(x, y, poisson)
    # Under a vague intercept the exact posterior of the total is close to Gamma(Σy, 1).
    total = post.band(x, transform=np.exp)["mean"].sum()
    assert abs(total - y.sum()) < 0.1 * np.sqrt(y.sum())
