"""Draws that are bent to the likelihood's skew, against quadrature."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from pmgp.inference.parameters import Parameters
from pmgp.inference.reading import read
from pmgp.inference.target import MarginalPosterior, Recovery
from pmgp.posterior.execution import Execution
from tests.inference.test_sample import assert_follows, assert_moments, sample

LAWS = {
    "counts": (lambda f: pm.Poisson.dist(pm.math.exp(f)), lambda f: stats.poisson(np.exp(f))),
    "binary": (lambda f: pm.Bernoulli.dist(logit_p=f), lambda f: stats.bernoulli(special.expit(f))),
}


@pytest.mark.parametrize("name", LAWS)
def test_the_estimate_is_unbiased_and_the_recovered_draw_is_the_one_that_was_weighed(name):
    covariance, y, count = np.array([[2.0, 1.2], [1.2, 1.5]]), np.array([0, 1]), 20_000
    with pm.Model() as model:
        f = pm.MvNormal("f", np.zeros(2), covariance)
        model.register_rv(LAWS[name][0](f), "y", observed=y)
    grid = np.stack(np.meshgrid(*[np.linspace(-9, 7, 321)] * 2), axis=-1).reshape(-1, 2)
    mass = stats.multivariate_normal(cov=covariance).pdf(grid) * 0.05**2
    mass *= LAWS[name][1](grid).pmf(y).prod(axis=1)

    target = MarginalPosterior(read(Parameters(model)), 1, Execution())
    target.has_skewed_draws = True
    target.fit_sites(0, target.initial, np.array([-0.3, 0.1]), np.array([0.8, 0.6]))
    points, seeds = np.empty((count, 0)), np.arange(count)
    found = target.evaluate(points, seeds, with_draws=True)
    weights = np.exp(found.log_density) / mass.sum()
    assert abs(weights.mean() - 1) < 4 * weights.std() / np.sqrt(count) < 0.01
    assert_allclose(weights @ found.draws[0] / count, mass @ grid / mass.sum(), atol=0.03)

    normals = target.kept_normals(seeds[:9], found.signs[:9], np.zeros((9, 4)))
    assert_allclose(Recovery(target, [f], True)(points[:9], normals)[0], found.draws[0][:9])


def test_thousands_of_counts_with_their_own_effects_need_no_nuts():
    rng, z = np.random.default_rng(0), np.linspace(-8, 8, 801)
    y = rng.poisson(np.exp(2 + 0.5 * rng.normal(size=1500)))
    with pm.Model() as model:
        sd = pm.HalfNormal("sd")
        pm.Poisson("y", pm.math.exp(2 + sd * pm.Normal("z", shape=len(y))), observed=y)
    found = sample(model, 750).posterior
    assert (found.attrs["sampler"], found.attrs["thinning"]) == ("independence", 1)

    sds, (values, counts) = np.linspace(0.4, 0.6, 81), np.unique(y, return_counts=True)
    joint = stats.poisson.pmf(values[:, None, None], np.exp(2 + sds[:, None] * z))
    joint *= stats.norm.pdf(z)
    log_density = counts @ np.log(joint.sum(axis=2)) - sds**2 / 2
    assert_follows(found["sd"], sds, log_density)
    given = special.softmax(log_density) @ (joint / joint.sum(axis=2, keepdims=True))
    mean, rows = given @ z, np.searchsorted(values, y[:5])
    assert_moments(found["z"][..., :5], mean[rows], np.sqrt(given @ z**2 - mean**2)[rows])
    # Over all the rows, a bias of a hundredth of an sd would show.
    assert abs(float(found["z"].mean()) - counts @ mean / len(y)) < 0.003
