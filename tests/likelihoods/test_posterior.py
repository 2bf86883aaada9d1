import pickle
from functools import cache, partial

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import pmgp
from tests.likelihoods.cases import FAMILIES, DenseLaplace, exp
from tests.oracle import QUICK, Kernels, assert_draws_follow

C, RNG = pm.gp.cov, np.random.default_rng(0)
X, NEW = RNG.uniform(0, 10, (40, 1)), np.array([[1.0], [4.2], [11.0]])
EXPOSURE = RNG.uniform(5, 15, 40)
COUNTS = RNG.poisson(EXPOSURE * np.exp(np.sin(X[:, 0])))
KERNEL, EXACT = (
    Kernels().radial("Matern52", 1.5),
    partial(FAMILIES["poisson"].numpy, u=[np.log(EXPOSURE)]),
)


def counts(f, exposure):
    return pm.Poisson.dist(exposure * exp(f))


@cache
def fixed():
    return pmgp.LaplaceGP(cov_func=KERNEL.pymc).condition(X, COUNTS, counts, {"exposure": EXPOSURE})


@cache
def sampled(kind):
    with pm.Model():
        gp = kind(cov_func=C.Matern52(1, pm.LogNormal("ell", 0.4, 0.2)))
        level = pm.Normal("level", 0, 0.2)
        gp.observe("y", X, COUNTS, lambda f, e: counts(level + f, e), {"e": EXPOSURE})
        idata = pm.sample(600, tune=300, chains=2, random_seed=1, progressbar=False)
    return gp, idata, gp.posterior(idata)


KINDS = pytest.mark.parametrize("kind", [pmgp.LaplaceGP, pmgp.LatentGP])


def test_a_transform_must_be_monotone_and_serves_any_gp():
    with pytest.raises(ValueError, match="monotone"):
        fixed().band(NEW, transform=np.square)
    post = pmgp.ConjugateGP(cov_func=KERNEL.pymc).condition(X, np.sin(X), 0.2)
    plain, moved = (
        post.band(NEW, simultaneous=True, random_seed=1, transform=x) for x in (None, special.expit)
    )
    assert_allclose(moved["upper"], special.expit(plain["upper"]))


def test_new_observations_are_the_poisson_lognormals():
    post, data = fixed(), {"exposure": [1, 10, 3]}
    moments = post.predict(NEW)
    rate = stats.lognorm(moments["sd"], scale=data["exposure"] * np.exp(moments["mean"]))
    found = post.predict(NEW, noise=True, data=data)
    assert_allclose(found["mean"], rate.mean(), rtol=0.04)
    assert_allclose(found["sd"], np.sqrt(rate.mean() + rate.var()), rtol=0.06)
    simulated = RNG.poisson(rate.rvs((100_000, 3), random_state=RNG))
    band = post.band(NEW, 0.8, noise=True, data=data, random_seed=1)
    assert_allclose(
        band[["lower", "upper"]].to_dataarray(), np.quantile(simulated, [0.1, 0.9], 0), atol=1
    )
    draws = post.draw(NEW, 4000, noise=True, data=data, random_seed=1)
    assert_allclose(draws.mean("draw")[0], rate.mean(), rtol=0.07)
    assert (draws == draws.round()).all()
    for given, message in [(None, "likelihood takes"), ({"exposure": [1, 2]}, "has shape")]:
        with pytest.raises(ValueError, match=message):
            post.draw(NEW, noise=True, data=given)


def test_a_closure_over_rows_is_fitted_but_refused_at_new_rows():
    gp = pmgp.LaplaceGP(cov_func=KERNEL.pymc)
    post = gp.condition(X, COUNTS, lambda f: counts(f, EXPOSURE))
    assert post.log_evidence() == pytest.approx(fixed().log_evidence())
    ours, theirs = (x.predict(X, noise=True)["mean"] for x in (post, fixed()))
    assert_allclose(ours, theirs, rtol=0.05)
    for new in (NEW, X[::-1]):
        with pytest.raises(ValueError, match="data="):
            post.draw(new, noise=True)


def test_leave_one_out_is_the_cavitys_integral_and_near_a_refit():
    K, held = KERNEL(X), fixed().leave_one_out().isel(chain=0, draw=0)
    whole = DenseLaplace(K, COUNTS, EXACT)
    sites = whole.sites
    for row in (0, 7, X.argmax()):
        rest = np.arange(40) != row
        weights = np.linalg.solve(K[np.ix_(rest, rest)] + np.diag(1 / whole.W[rest]), K[row, rest])
        law = stats.norm(weights @ sites[rest], np.sqrt(1 - weights @ K[row, rest]))

        def density(f, row=row, law=law):
            return stats.poisson.pmf(COUNTS[row], EXPOSURE[row] * np.exp(f)) * law.pdf(f)

        expected = law.mean(), law.std(), np.log(integrate.quad(density, -6, 6, points=[0])[0])
        assert_allclose(held[["mean", "sd", "log_density"]].to_dataarray()[:, row], expected, 1e-7)
        rows = partial(FAMILIES["poisson"].numpy, u=[np.log(EXPOSURE[rest])])
        refit = DenseLaplace(K[np.ix_(rest, rest)], COUNTS[rest], rows)
        assert K[row, rest] @ refit.a == pytest.approx(law.mean(), abs=0.1 * law.std())


def test_residuals_pass_a_right_model_and_flag_overdispersion():
    t = np.linspace(0, 10, 400)
    rate, gp = 2 * np.exp(np.sin(t)), pmgp.LaplaceGP(cov_func=KERNEL.pymc)
    p_values = []
    for y in (RNG.poisson(rate), RNG.poisson(rate * RNG.gamma(1, size=400))):
        post = gp.condition(t, y, counts, {"exposure": 2})
        residuals = pmgp.loo_residuals(post, random_seed=1)
        p_values.append(stats.kstest(residuals["pit"], "uniform").pvalue)
    assert p_values[0] > 0.05 > 1e-3 > p_values[1]
    assert len(pmgp.plot_loo(residuals)) == 2


def test_laplace_agrees_with_sampling_on_counts_and_not_on_few_binary_rows():
    quick, exact = (sampled(kind)[2] for kind in (pmgp.LaplaceGP, pmgp.LatentGP))
    assert pmgp.compare_bands(quick, exact, NEW).verdict != "differ"
    y, kernel = X[:, 0] > 5, 25 * KERNEL.pymc

    def binary(f):
        return pm.Bernoulli.dist(logit_p=f)

    with pm.Model():
        gp = pmgp.LatentGP(cov_func=kernel)
        gp.observe("y", X, y, binary)
        idata = pm.sample(600, chains=2, random_seed=1, progressbar=False)
    quick = pmgp.LaplaceGP(cov_func=kernel).condition(X, y, binary)
    assert pmgp.compare_bands(quick, gp.posterior(idata), NEW).verdict == "differ"


@pytest.mark.filterwarnings("ignore:.*(Pareto|shape parameter)")
def test_arviz_compares_them_and_takes_their_replicates():
    scores = {}
    for kind in (pmgp.LaplaceGP, pmgp.LatentGP):
        gp, idata, _ = sampled(kind)
        idata = idata.isel(draw=slice(None, None, 3))
        post = gp.posterior(idata)
        scores[kind.__name__], tree = pmgp.loo(post), pmgp.to_arviz(post, idata, random_seed=1)
        assert az.loo(tree).elpd == pytest.approx(scores[kind.__name__].elpd, abs=0.3)
        replicates = tree.posterior_predictive["y"]
        assert replicates.dtype == tree.observed_data["y"].dtype == np.int64
        assert replicates.mean() == pytest.approx(COUNTS.mean(), rel=0.05)
    assert abs(az.compare(scores)["elpd_diff"]).max() < 1.5


@KINDS
def test_it_is_saved_whole(kind, tmp_path):
    gp, idata, _ = sampled(kind)
    post = gp.posterior(idata.isel(draw=slice(5)))
    post.save(tmp_path / "post.pkl")
    loaded = pmgp.load(tmp_path / "post.pkl")
    assert repr(loaded) == repr(post)
    for call in (
        lambda x: x.band(NEW),
        lambda x: x.data,
        lambda x: x.leave_one_out(),
        lambda x: x.draw(NEW, noise=True, data={"e": 3.0}, random_seed=1),
    ):
        xr.testing.assert_allclose(call(loaded), call(post))
    assert b"pmgp.likelihoods" not in (tmp_path / "post.pkl").read_bytes()


@KINDS
@pytest.mark.parametrize(
    "change",
    [{"inputs": X[::-1]}, {"inputs": 1.02 * X}, {"shape": C.ExpQuad}, {"mean": 0.1}, {"sd": 0.25}],
)
def test_the_trace_of_a_slightly_different_model_is_refused(kind, change):
    def build(inputs=X, shape=C.Matern52, mean=0.0, sd=0.2):
        with pm.Model():
            kernel = shape(1, pm.LogNormal("ell", 0.4, sd))
            gp = kind(cov_func=kernel, mean_func=pm.gp.mean.Constant(mean))
            level = pm.Normal("level", 0, 0.2)
            gp.observe("y", inputs, COUNTS, lambda f, e: counts(level + f, e), {"e": EXPOSURE})
        return gp

    with pytest.raises(ValueError, match="does not belong"):
        build(**change).posterior(sampled(kind)[1])
    if "sd" in change:
        assert repr(build().posterior(sampled(kind)[1])) == repr(sampled(kind)[2])


def test_one_value_of_f_is_no_posterior_and_draws_of_f_keep_their_data():
    idata = sampled(pmgp.LatentGP)[1]
    with pm.Model():
        gp = pmgp.LatentGP(cov_func=C.Matern52(1, pm.LogNormal("ell", 0.4, 0.2)))
        level, data = pm.Normal("level", 0, 0.2), {"e": EXPOSURE}
        gp.observe("y", X, pm.Data("counts", COUNTS), lambda f, e: counts(level + f, e), data)
        mean = idata.posterior.to_dataset().mean(("chain", "draw"))
        for one in (mean, dict(mean), idata.isel(chain=[0], draw=[0])):
            with pytest.raises(ValueError, match="one value of f"):
                gp.posterior(one)
        assert_allclose(gp.posterior(idata, data="current").data, COUNTS)
        pm.set_data({"counts": 5 * COUNTS})
        with pytest.raises(ValueError, match="cannot move draws of f"):
            gp.posterior(idata, data="current")


@KINDS
def test_what_needs_gaussian_noise_says_so(kind):
    with pytest.raises(ValueError, match="needs Gaussian noise"):
        sampled(kind)[2].covariance(NEW, noise=True)


def test_f_may_be_the_log_noise_of_another_gp_and_both_are_saved():
    y = np.sin(X[:, 0]) + np.random.default_rng(1).normal(0, np.exp(X[:, 0] / 4 - 3))
    with pm.Model():
        noise = pmgp.LatentGP(cov_func=C.Matern32(1, 8.0), mean_func=pm.gp.mean.Constant(-2.0))
        signal = pmgp.ConjugateGP(cov_func=KERNEL.pymc)
        signal.marginal_likelihood("y", X, y, exp(noise.prior("log_sd", X)))
        idata = pm.sample(50, tune=200, chains=2, random_seed=1, progressbar=False)
    log_sd, post = (pickle.loads(pickle.dumps(gp.posterior(idata))) for gp in (noise, signal))
    sd = np.exp(log_sd.draw([0.5, 9.5], random_seed=1))
    band = post.band([0.5, 9.5], noise=True, sigma_new=sd)
    width = (band["upper"] - band["lower"]).values
    assert width[1] > 3 * width[0]
    with pytest.raises(ValueError, match=r"LatentGP\.prior does not know"):
        pmgp.loo(log_sd)


@KINDS
def test_frames_dates_labels_parts_and_coefficients(kind):
    days = pd.date_range("2020-01-01", periods=20).repeat(2)
    frame = pd.DataFrame({"day": days, "site": ["a", "b"] * 20, "dose": X[:, 0] / 10})
    Term, k = pmgp.cov.Term, Kernels(3)
    line = Term(C.Linear(1, 0.0), "dose")
    kernel = Term(C.Matern52(1, 5.0), "day") + line + pmgp.cov.ByGroup(C.Constant(0.3), "site")
    encoded = np.column_stack([np.arange(40) // 2, np.arange(40) % 2, frame["dose"]])
    K = (k.radial("Matern52", 5.0) + k.by_group(k.constant(0.3), 1) + k.linear(0.0, (2,)))(encoded)
    with pm.Model():
        gp = kind(cov_func=kernel, time_unit="D")
        gp.observe("y", frame, pd.Series(COUNTS), counts, {"exposure": pd.Series(EXPOSURE)})
    exact = DenseLaplace(K, COUNTS, EXACT)
    weights = np.linalg.solve(K + np.diag(1 / exact.W), exact.sites)
    # Given draws of f with Laplace's mean, the mean of any part is Laplace's.
    draws = xr.Dataset({"y_f": (("draw", "row"), np.outer([0.9, 1.1], K @ weights))})
    post = gp.posterior(draws if kind is pmgp.LatentGP else None)
    assert post.coefficients(line)["mean"].item() == pytest.approx(
        encoded[:, 2] @ weights, abs=1e-3
    )
    gap = 0.3 * (weights[::2].sum() - weights[1::2].sum())
    difference = post.difference("a", "b").predict(frame[["day", "dose"]][:1])["mean"].item()
    assert difference == pytest.approx(gap, abs=1e-3)
    assert np.isfinite(post.component("day").derivative().band(frame[["day"]])["upper"]).all()
    summary = post.summary(draws=50, random_seed=1)
    assert list(summary.index) == post.terms
    assert summary["share"]["mean"].sum() == pytest.approx(1)
    assert len(pmgp.plot_effects(post)) >= 3
    assert gp.prior_process().predict(frame[:1])["sd"] ** 2 == pytest.approx(K[0, 0])


def test_laplaces_conditional_and_prior_draws():
    with pm.Model():
        gp = pmgp.LaplaceGP(cov_func=KERNEL.pymc)
        y, new = (
            gp.observe("y", X, COUNTS, counts, {"exposure": EXPOSURE}),
            gp.conditional("f", NEW),
        )
    mean, covariance = DenseLaplace(KERNEL(X), COUNTS, EXACT).predict(KERNEL(NEW, X), KERNEL(NEW))
    assert_draws_follow(pm.draw(new, 600, random_seed=1, mode=QUICK), mean, covariance)
    draws = pm.draw(y, 1500, random_seed=1)
    assert (draws / EXPOSURE).mean() == pytest.approx(np.exp(0.5), rel=0.06)
