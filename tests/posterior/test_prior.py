from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pmgp
from pmgp.cov import ByGroup, Term
from tests.oracle import Kernels, assert_draws_follow
from tests.solvers.routes import ROUTES

M32 = pm.gp.cov.Matern32


@pytest.mark.parametrize("name", ["sum", "periodic", "bell", "own kernel", "crossed", "outputs"])
def test_the_prior_is_the_kernel(name):
    route = ROUTES[name]
    kernel, zeros = route.kernel(), np.zeros(len(route.Xnew))
    prior = pmgp.ConjugateGP(cov_func=kernel.pymc).prior_process()
    np.testing.assert_allclose(prior.covariance(route.Xnew), kernel(route.Xnew), atol=1e-10)
    assert_draws_follow(prior.draw(route.Xnew, 3000, random_seed=0), zeros, kernel(route.Xnew))
    assert prior.data.size == prior.log_evidence() == 0


def test_slopes_integrals_and_centred_parts_of_a_prior(tmp_path):
    k, X, Xnew = Kernels(), np.linspace(0, 3, 7)[:, None], np.array([[0.2], [5.0]])
    kernel = k.radial("Matern32", 2.0) * 4
    gp = pmgp.ConjugateGP(mean_func=pm.gp.mean.Linear([2.0], 1.0), cov_func=kernel.pymc)
    gp.prior_process(X=X).save(tmp_path / "prior.pkl")
    prior = pmgp.load(tmp_path / "prior.pkl")
    np.testing.assert_allclose(prior.derivative().predict([1]).to_dataarray(), [[2], [3**0.5]])
    nodes, weights = np.polynomial.legendre.leggauss(100)
    area = prior.integral(-1, 1)
    np.testing.assert_allclose(area["sd"] ** 2, weights @ kernel(nodes[:, None]) @ weights, 1e-6)
    contrast = np.hstack([np.eye(2), np.full((2, 7), -1 / 7)])
    covariance = contrast @ kernel(np.vstack([Xnew, X])) @ contrast.T
    part, mean = prior.component(gp, center=True), 2 * (Xnew[:, 0] - 1.5)
    np.testing.assert_allclose(part.covariance(Xnew), covariance)
    assert_draws_follow(part.draw(Xnew, 3000, random_seed=0), mean, covariance)
    post, refit = prior.update(X, X[:, 0], sigma_new=0.2), gp.condition(X, X[:, 0], 0.2)
    xr.testing.assert_allclose(post.band(Xnew, noise=True), refit.band(Xnew, noise=True))


def test_prior_draws_give_the_mixture_and_never_the_data():
    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=4), "shop": list("abab")})
    with pm.Model():
        kernel = pm.HalfNormal("eta") ** 2 * ByGroup(Term(M32(1, 2.0), "day"), "shop")
        gp = pmgp.ConjugateGP(cov_func=kernel, time_unit="D")
        gp.marginal_likelihood("y", frame, [50.0] * 4, pm.HalfNormal("sigma"))
    etas, dims = np.array([[0.5, 1.0, 3.0]]), ("chain", "draw")
    draws = xr.Dataset({"eta": (dims, etas), "sigma": (dims, etas / 2)})
    idata = xr.DataTree.from_dict({"prior": draws, "posterior": 100 * draws})
    with ThreadPoolExecutor(1) as executor:
        band = gp.prior_process(idata).band(frame, noise=True, executor=executor)
    np.testing.assert_allclose(stats.norm.cdf(band["upper"][0], 0, etas * 1.25**0.5).mean(), 0.975)
    at_a_point = gp.prior_process({"eta": 2.0})
    np.testing.assert_allclose(at_a_point.group("a").predict(frame["day"])["sd"], 2)
    for call, message in [
        (gp.prior_process, "depends on eta. Pass the result of pm.sample_prior_predictive"),
        (lambda: gp.prior_process(idata.drop_nodes("prior")), "no prior group"),
        (lambda: at_a_point.predict(frame, noise=True), "Pass sigma_new="),
        (at_a_point.summary, "a prior has none"),
        (lambda: pmgp.loo(at_a_point), "a prior has none"),
        (pmgp.ConjugateGP(cov_func=kernel).prior_process, "Pass prior_process an X"),
        (pmgp.ConjugateGP(cov_func=pmgp.cov.Brownian(1, 1900)).prior_process, "an X"),
        (lambda: pmgp.plot_effects(pmgp.ConjugateGP(cov_func=M32(1, 1)).prior_process()), "an X"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_an_unknown_scale_makes_the_prior_students():
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=M32(1, 1.0))
        gp.marginal_likelihood("y", [0, 1], [9, -9], 0.1, scale_prior=(3, 2))
    for prior in (gp.prior_process(), gp.prior_process(X=[0, 5])):
        np.testing.assert_allclose(prior.band([0])["upper"], stats.t.ppf(0.975, 6) * (2 / 3) ** 0.5)
