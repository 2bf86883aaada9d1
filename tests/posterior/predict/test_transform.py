import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import pmgp

FAR = [100.0]


def normal(level, sd):
    """Far from its one observation, f is N(level, sd²)."""
    kernel, mean = sd**2 * pm.gp.cov.Matern32(1, 1), pm.gp.mean.Constant(level)
    return pmgp.ConjugateGP(mean_func=mean, cov_func=kernel).condition([0], [level], 1)


def by_quadrature(function, level, sd, low=-np.inf):
    def moment(power, centre):
        def integrand(f):
            return (function(f) - centre) ** power * stats.norm.pdf(f, level, sd)

        ends = max(low, level - 12 * sd), level + 12 * sd
        return integrate.quad(integrand, *ends, points=[max(low, 0)], epsrel=1e-11)[0]

    return moment(1, 0), moment(2, moment(1, 0)) ** 0.5


def indicator(p):
    return p, np.sqrt(p * (1 - p))


def box_cox(f):
    return special.inv_boxcox(f, 0.5)


@pytest.mark.parametrize(
    ("function", "level", "sd", "expected"),
    [
        (lambda f: f > 0.01, 0, 1, indicator(stats.norm.sf(0.01))),
        (lambda f: f > 0, 0, 1, indicator(0.5)),
        (lambda f: f > 6, 0, 1, indicator(stats.norm.sf(6))),
        (box_cox, 5, 1, (12.5, np.sqrt(12.375))),
        (np.exp, 0, 10, (np.exp(50), np.exp(100))),
        (np.exp, 30, 1e-7, (np.exp(30), 1e-7 * np.exp(30))),
        (pm.math.invlogit, 1, 40, by_quadrature(special.expit, 1, 40)),
        (lambda f: np.maximum(f, 0), 0.3, 1, by_quadrature(lambda f: max(f, 0), 0.3, 1)),
        (np.cbrt, 0.3, 1, by_quadrature(np.cbrt, 0.3, 1)),
        (np.log, 8, 1, by_quadrature(np.log, 8, 1, 1e-9)),
    ],
)
def test_the_mean_and_sd_of_a_transform_converge(function, level, sd, expected):
    found = normal(level, sd).predict(FAR, transform=function)
    assert_allclose(found.to_dataarray()[:, 0], expected, rtol=1e-6)
    band = normal(level, sd).band(FAR, transform=function)
    assert band["mean"].item() == pytest.approx(expected[0], rel=1e-6)


@pytest.mark.parametrize(
    ("function", "level", "message"),
    [
        (lambda f: np.exp(f**2), 0, "grows too fast"),
        (lambda f: np.exp(np.exp(f)), 0, "grows too fast"),
        (lambda f: 1 / f, 3.1, "does not converge"),
        (np.log, 2.5, "undefined with a probability of 0.0062"),
        (lambda f: f - f.mean(), 0, "from that one alone"),
    ],
)
def test_or_else_they_raise(function, level, message):
    with pytest.raises(ValueError, match=message):
        normal(level, 1).predict(FAR, transform=function)


def test_over_draws_they_are_those_of_the_mixture():
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, 1))
        gp.marginal_likelihood("y", [0, 1], [2, 1], pm.HalfNormal("sigma"))
    post = gp.posterior(xr.Dataset({"sigma": ("draw", [0.1, 0.5, 1.5])}))
    own, each = (post.predict([0.4], True, True, transform=g) for g in (None, np.exp))
    laws = stats.lognorm(own["sd"], scale=np.exp(own["mean"]))
    assert_allclose(each.to_dataarray(), [laws.mean(), laws.std()])
    expected = laws.mean().mean(), np.sqrt(laws.var().mean() + laws.mean().var())
    assert_allclose(post.predict([0.4], True, transform=np.exp).to_dataarray()[:, 0], expected)


def test_a_decreasing_transform_swaps_the_edges():
    band = normal(1, 0.5).band(FAR, 0.9, transform=lambda f: np.exp(-f))
    expected = stats.lognorm(0.5, scale=np.exp(-1)).interval(0.9)
    np.testing.assert_allclose([band["lower"].item(), band["upper"].item()], expected)
