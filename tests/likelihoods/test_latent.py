import arviz as az
import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pmgp
from pmgp.graphs.formula import FormulaOp
from tests.likelihoods.cases import exp
from tests.oracle import QUICK, Kernels, assert_draws_follow, slopes

C, RNG = pm.gp.cov, np.random.default_rng(0)
X, NEW = np.sort(RNG.uniform(0, 6, (25, 1)), axis=0), np.array([[-0.5], [2.0], [2.1], [7.0]])
COUNTS = RNG.poisson(np.exp(2 + np.sin(X[:, 0])))
KERNEL = Kernels().radial("Matern32", 1.0) * 0.8


def sample(draws=500, **options):
    return pm.sample(draws, tune=400, chains=2, random_seed=1, progressbar=False, **options)


def draw(variable, count=4000):
    return pm.draw(variable, count, random_seed=1, mode=QUICK)


@pytest.mark.parametrize("shape", [C.Matern52, C.ExpQuad])
def test_one_word_changes_neither_the_density_nor_its_gradient(shape):
    found, z = [], RNG.normal(size=25)
    for kind in (pm.gp.Latent, pmgp.LatentGP):
        with pm.Model() as model:
            kernel = pm.HalfNormal("eta") ** 2 * shape(1, pm.LogNormal("ell"))
            gp = kind(cov_func=kernel, mean_func=pm.gp.mean.Constant(pm.Normal("level")))
            pm.Poisson("y", exp(gp.prior("f", X, jitter=1e-4)), observed=COUNTS)
        point = {"eta_log__": 0.1, "ell_log__": -0.3, "level": 1.0, "f_rotated_": z}
        mode = QUICK if kind is pm.gp.Latent else None
        found.append(np.hstack(model.compile_fn([model.logp(), model.dlogp()], mode=mode)(point)))
    assert_allclose(*found, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"reparameterize": False}])
@pytest.mark.parametrize("outputs", [1, 2])
def test_prior_and_conditional_draws_are_jointly_the_prior(options, outputs):
    with pm.Model():
        gp = pmgp.LatentGP(cov_func=KERNEL.pymc, mean_func=pm.gp.mean.Constant(2.0))
        f, new = gp.prior("f", X[::5], outputs, **options), gp.conditional("new", NEW)
    both = np.concatenate(draw([f, new], 600), axis=-1)
    assert both.shape == (600, 2, 9) if outputs == 2 else both.shape == (600, 9)
    assert_draws_follow(both, np.full(9, 2.0), KERNEL(np.vstack([X[::5], NEW])))


def test_sums_and_given_follow_pymc():
    slow, values = Kernels().radial("ExpQuad", 3.0), np.sin(X[::4, 0])
    total = (KERNEL + slow)(X[::4])
    weights = np.linalg.solve(total, slow(X[::4], NEW)).T
    with pm.Model():
        first, second = (pmgp.LatentGP(cov_func=each.pymc) for each in (KERNEL, slow))
        given = {"gp": first + second, "X": X[::4], "f": values}
        part = second.conditional("part", NEW, given=given)
        both = first + second
        f = both.prior("f", X[::4])
        own = second.conditional("own", NEW, given={"gp": both})
    covariance = slow(NEW) - weights @ slow(X[::4], NEW)
    assert_draws_follow(draw(part, 1000), weights @ values, covariance)
    f, own = draw([f, own], 1000)
    assert_draws_follow(own - f @ weights.T, np.zeros(4), covariance)
    with pytest.raises(TypeError, match="Make both LatentGPs"):
        first + pmgp.ConjugateGP(cov_func=slow.pymc)
    with pytest.raises(NotImplementedError, match="LatentGP"):
        pmgp.ConjugateGP(cov_func=slow.pymc).prior("f", X)


def test_explain_names_each_root_its_jitter_and_the_way_out():
    grid = np.stack(np.meshgrid(np.arange(9.0), np.arange(7.0)), axis=-1).reshape(-1, 2)
    cases = {
        "63 standard normals": C.WhiteNoise(1.0),
        "recursion": C.Matern32(2, 1.0, active_dims=[0]),
        "grid of 9 × 7": C.ExpQuad(2, 1.0),
        "1 weight for each of 7 groups.\nf has no jitter": pmgp.cov.ByGroup(C.Constant(1.0), 1),
        "7 dense blocks": pmgp.cov.ByGroup(C.ExpQuad(2, 1.0, active_dims=[0]), 1),
        "1e-12 of the kernel's variance": C.Matern32(2, 1.0),
    }
    for pattern, kernel in cases.items():
        assert pd.Series([pmgp.LatentGP(cov_func=kernel).explain(grid)]).str.contains(pattern)[0]


def test_explain_offers_only_what_would_be_faster_than_a_dense_root():
    series = pmgp.LatentGP(cov_func=C.ExpQuad(1, 30.0)).explain(np.arange(2000.0))
    assert "Matern52 in place of ExpQuad" in series and "LaplaceGP" in series
    field = pmgp.LatentGP(cov_func=C.Matern32(2, 0.2)).explain(RNG.random((2000, 2)))
    assert "pass solver=pmgp.Vecchia()" in field and "LaplaceGP" not in field


def test_a_dense_root_that_cannot_fit_is_refused_at_once():
    with pm.Model() as model, pytest.raises(MemoryError, match="HilbertSpace"):
        pmgp.LatentGP(cov_func=C.ExpQuad(1, 1.0)).prior("f", np.arange(500_000.0))
    assert not model.named_vars


def test_the_vecchia_prior_with_all_neighbours_is_the_dense_one():
    points, kernel = RNG.random((12, 2)), Kernels(2).radial("Matern32", 0.4, (0, 1))
    with pm.Model() as model:
        ls = pm.Normal("ls", 0.4, 0.01)
        cov_func = C.Matern32(2, ls) + C.Constant(2.0)
        gp = pmgp.LatentGP(cov_func=cov_func, solver=pmgp.Vecchia(11))
        [f] = model.replace_rvs_by_values([gp.prior("f", points)])
    outputs = [f, pytensor.grad(f[3], model.value_vars[0])]
    colour = pytensor.function(model.value_vars, outputs, mode=QUICK)
    root = np.array([colour(0.4, z)[0] for z in np.eye(13)])
    assert_allclose(root.T @ root, kernel(points) + 2, atol=2e-6)
    z = RNG.normal(size=13)
    assert colour(0.4, z)[1] == pytest.approx(slopes(lambda ls: colour(ls, z)[0][3], 0.4))
    post = gp.posterior(
        az.from_dict(
            {"posterior": {"ls": np.full((1, 2), 0.4), "f_rotated_": np.array([[z, 3 * z]])}}
        )
    )
    assert "approximate" in repr(post)
    assert_allclose(post.predict(points)["mean"], colour(0.4, 2 * z)[0], atol=1e-4)


def test_inputs_may_be_set_and_a_trace_keeps_its_own():
    with pm.Model() as model:
        kernel = C.Matern32(1, pm.LogNormal("ell", 0, 0.2)) + C.Constant(4.0)
        gp = pmgp.LatentGP(cov_func=kernel)
        f = gp.prior("f", pm.Data("X", X))
        pm.Poisson("y", exp(f), observed=pm.Data("counts", COUNTS), shape=f.shape)
        idata = sample(50)
        before = gp.posterior(idata).predict(NEW)
        pm.set_data({"X": np.round(X[:20]), "counts": COUNTS[:20]})
    assert draw(model["f_rotated_"], 1).shape == (1 + len(np.unique(np.round(X[:20]))),)
    assert gp.posterior(idata).predict(NEW).equals(before)
    with pm.Model():
        other = pmgp.LatentGP(cov_func=C.Matern32(1, pm.LogNormal("ell")) + C.Constant(4.0))
        other.prior("f", 2 * X)
    with pytest.raises(ValueError, match="does not belong"):
        other.posterior(idata)


LIKELIHOODS = {
    "poisson": (lambda level: lambda f: pm.Poisson.dist(exp(level + f)), COUNTS),
    "bernoulli": (lambda level: lambda f: pm.Bernoulli.dist(logit_p=level + f), COUNTS > 7),
    "student": (
        lambda level: lambda f: pm.StudentT.dist(3, level + f, sigma=0.3),
        np.log(COUNTS + 1) + 4 * (np.arange(25) == 11),
    ),
}


def _fitted(kind, call, name):
    likelihood, y = LIKELIHOODS[name]
    with pm.Model() as model:
        kernel = pm.LogNormal("eta", 0, 0.3) ** 2 * C.Matern32(1, pm.LogNormal("ell", 0, 0.3))
        gp, given_f = kind(cov_func=kernel), likelihood(pm.Normal("level", 1, 1))
        if call == "prior":
            model.register_rv(given_f(gp.prior("y_f", X)), "y", observed=y * 1)
        else:
            gp.observe("y", X, y, given_f)
        return gp, sample(1000, target_accept=0.9)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_both_calls_agree_with_pymc(name):
    names = ["eta", "ell", "level", "y_f"]
    theirs = _fitted(pm.gp.Latent, "prior", name)[1]
    for call in ("prior", "observe"):
        gp, ours = _fitted(pmgp.LatentGP, call, name)
        a, b = (az.summary(x, var_names=names, round_to="none") for x in (ours, theirs))
        for moment in ("mean", "sd"):
            error = np.hypot(a[f"mcse_{moment}"], b[f"mcse_{moment}"])
            assert (abs(a[moment] - b[moment]) < 4.5 * error).all()
        report = pmgp.compare_bands(gp.posterior(ours), theirs.posterior["y_f"], X)
        assert report.verdict != "differ"


def _observed(y=COUNTS):
    with pm.Model() as model:
        level, model.gp = pm.Normal("level", 2, 0.3), pmgp.LatentGP(cov_func=KERNEL.pymc)
        model.gp.observe(
            "y",
            X,
            y,
            lambda f, exposure: pm.Poisson.dist(exposure * exp(level + f)),
            {"exposure": pm.Data("exposure", np.ones(25))},
        )
    return model


def test_prior_draws_know_nothing_of_the_pilot():
    model = _observed()
    f, level, y = draw([model["y_f"], model["level"], model["y"]], 1500)
    assert_draws_follow(f[:, ::6], np.zeros(5), KERNEL(X[::6]))
    rate = np.exp(level[:, None] + f)
    assert y.dtype == np.int64
    assert np.std((y - rate) / np.sqrt(rate)) == pytest.approx(1, abs=0.03)


def test_f_has_its_own_density_and_may_be_given_a_start():
    model, f = _observed(), np.sin(X[:, 0])
    exact = stats.multivariate_normal(cov=KERNEL(X) + 0.8e-12 * np.eye(25)).logpdf(f)
    assert pm.logp(model["y_f"], f, warn_rvs=False).eval(mode=QUICK) == pytest.approx(exact)
    model.set_initval(model["y_f"], f)
    [value] = model.replace_rvs_by_values([model["y_f"]])
    back = model.compile_fn(value, inputs=model.value_vars, mode=QUICK)
    assert_allclose(back(model.initial_point()), f, atol=1e-7)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImplicitFreezeWarning")
@pytest.mark.filterwarnings("ignore::pmgp.MissingDataWarning")
def test_after_sampling_f_stays_and_new_data_get_new_sites(monkeypatch):
    calls, formulas = [], FormulaOp.in_python
    monkeypatch.setattr(FormulaOp, "in_python", lambda *args: calls.append(1) or formulas(*args))
    with _observed(np.where(np.arange(25) == 3, np.nan, COUNTS)) as model:
        idata = sample()
        assert len(calls) < 500
        pointwise = pm.compute_log_likelihood(idata, extend_inferencedata=False, progressbar=False)
        rate = np.exp(idata.posterior["level"] + idata.posterior["y_f"]).values
        assert_allclose(pointwise["y"][..., 4:], stats.poisson.logpmf(COUNTS, rate)[..., 4:])
        assert (pointwise["y"][..., 3] == 0).all()
        pm.set_data({"exposure": np.full(25, 100.0)})
        later = pm.sample_posterior_predictive(idata, predictions=True, progressbar=False)
        assert_allclose(
            later.predictions["y"].mean(("chain", "draw")), 100 * rate.mean((0, 1)), 0.02
        )
        again = sample()
    assert model.gp.posterior(idata).predict(X)["mean"].values == pytest.approx(
        idata.posterior["y_f"].mean(("chain", "draw")).values, abs=2e-3
    )
    # With the first sites, it would take far longer paths.
    assert again.sample_stats["n_steps"].mean() < 20
    assert az.ess(again, var_names="level")["level"] > 200


@pytest.mark.parametrize("kind", [pmgp.LatentGP, pmgp.LaplaceGP])
def test_jax_and_a_pickled_model_give_the_same_gradient(kind):
    from pymc.sampling.jax import get_jaxified_logp

    jax = pytest.importorskip("jax")
    with pm.Model() as model:
        level, gp = pm.Normal("level", 2), kind(cov_func=C.Matern32(1, pm.LogNormal("ell")))
        gp.observe("y", X, COUNTS, lambda f: pm.Poisson.dist(exp(level + f)))
    point = {k: v + 0.1 for k, v in model.initial_point().items()}
    copy = cloudpickle.loads(cloudpickle.dumps(model))
    expected = copy.compile_dlogp(mode=QUICK)(point)
    assert_allclose(model.compile_dlogp(mode=QUICK)(point), expected, rtol=1e-12)
    found = jax.grad(get_jaxified_logp(model))([point[x.name] for x in model.value_vars])
    assert_allclose(np.concatenate(found, axis=None), expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("call", ["prior", "observe"])
def test_simulation_based_calibration(call):
    import nutpie

    with pm.Model() as model:
        ell, level = pm.LogNormal("ell", 0, 0.3), pm.Normal("level", 1, 0.5)
        gp, counts = pmgp.LatentGP(cov_func=C.Matern32(1, ell)), pm.Data("counts", COUNTS[::2])
        if call == "prior":
            pm.Poisson("y", exp(level + gp.prior("y_f", X[::2])), observed=counts)
        else:
            gp.observe("y", X[::2], counts, lambda f: pm.Poisson.dist(exp(level + f)))
    compiled, rng, ranks = nutpie.compile_pymc_model(model), np.random.default_rng(1), []
    for seed in range(60):
        ell, level = rng.lognormal(0, 0.3), rng.normal(1, 0.5)
        f = rng.multivariate_normal(np.zeros(13), Kernels().radial("Matern32", ell)(X[::2]))
        simulated = compiled.with_data(counts=rng.poisson(np.exp(level + f)))
        options = {"draws": 200, "tune": 150, "chains": 1, "progress_bar": False, "seed": seed}
        found = nutpie.sample(simulated, **options).posterior
        eta = (found["level"] + found["y_f"]).values[0]
        ranks.append([(found["ell"] < ell).mean(), (found["level"] < level).mean()])
        ranks[-1] += [(eta[:, 4] < level + f[4]).mean(), (eta.std(axis=1) < f.std()).mean()]
    assert min(stats.kstest(each, "uniform").pvalue for each in np.transpose(ranks)) > 0.005
