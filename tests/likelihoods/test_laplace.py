from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.gaussian_process import GaussianProcessClassifier, kernels

import pmgp
from pmgp.graphs.formula import FormulaOp
from tests.likelihoods.cases import FAMILIES, DenseLaplace, U, exp
from tests.oracle import QUICK, Kernels, logp_and_gradient, slopes

C, RNG = pm.gp.cov, np.random.default_rng(0)
X = RNG.uniform(0, 10, (50, 1))
COUNTS, CLASSES = RNG.poisson(np.exp(1 + np.sin(X[:, 0]))), (np.sin(X[:, 0]) > RNG.random(50) - 0.5)


def poisson(f):
    return pm.Poisson.dist(exp(f))


def fixed(y=COUNTS, likelihood=poisson, data=None, X=X, **options):
    gp = pmgp.LaplaceGP(cov_func=2 * C.Matern32(1, 1.3), **options)
    return gp.condition(X, y, likelihood, data, progressbar=False)


def model_of(y, family, X=X, at=(2.0, 1.3, *U)):
    with pm.Model() as model:
        x = pm.Normal("x", np.array(at), 0.01)
        model.gp = pmgp.LaplaceGP(cov_func=x[0] * C.Matern32(1, x[1]))
        model.gp.observe("y", X, y, FAMILIES[family].pymc(x[2:]))
    return model


def dense(x, y, family, X=X):
    K = (Kernels().radial("Matern32", x[1]) * x[0])(X)
    return DenseLaplace(K, y, partial(FAMILIES[family].numpy, u=x[2:]))


@pytest.mark.parametrize("nu", [1.5, np.inf])
def test_it_is_scikit_learns_classifier(nu):
    kernel = kernels.ConstantKernel(2.0) * kernels.Matern(1.3, nu=nu)
    peer = GaussianProcessClassifier(kernel, optimizer=None).fit(X, CLASSES)
    with pm.Model() as model:
        variance, ls = exp(pm.Flat("logs", shape=2))
        shape = C.Matern32 if nu == 1.5 else C.ExpQuad
        gp = pmgp.LaplaceGP(cov_func=variance * shape(1, ls))
        gp.observe("y", X, CLASSES, lambda f: pm.Bernoulli.dist(logit_p=f))
    function = logp_and_gradient(model, "NUMBA")
    for logs in kernel.theta + np.array([[0, 0], [1, -1], [-2, 1]]):
        theirs = peer.log_marginal_likelihood(logs, eval_gradient=True)
        assert_allclose(np.hstack(function(logs)), np.hstack(theirs), rtol=0, atol=1e-6)


@pytest.mark.parametrize("solver", ["auto", "dense"])
def test_a_normal_likelihood_gives_the_conjugate_gp(solver):
    t, y, found = np.arange(50) / 5, np.log1p(COUNTS), []
    for kind in (pmgp.ConjugateGP, pmgp.LaplaceGP):
        with pm.Model() as model:
            x = pm.Normal("x", [2.0, 1.3, 0.4, 0.7], 0.01)
            kernel, mean = x[0] * C.Matern52(1, x[1]), pm.gp.mean.Constant(x[3])
            gp = kind(cov_func=kernel, mean_func=mean, solver=solver)
            if kind is pmgp.ConjugateGP:
                gp.marginal_likelihood("y", t, y, x[2])
            else:
                gp.observe("y", t, y, lambda f: pm.Normal.dist(f, x[2]))  # noqa: B023
        at = np.array([1.5, 1.1, 0.3, 0.2])
        post = gp.posterior({"x": at})
        results = post.band([0.3, 11]), post.derivative().predict([3]), post.integral(0, 4)
        held = post.leave_one_out()["log_density"]
        values = [each.to_dataarray() for each in results] + [held, *logp_and_gradient(model)(at)]
        found.append(np.concatenate(values, axis=None))
    assert_allclose(*found, rtol=1e-9, atol=1e-9)


def _mislabelled():
    """A steep boundary, with one row deep on the wrong side."""
    y = (X[:, 0] > 5).astype(int)
    y[X.argmax()] = 0
    return y


HARD = {
    "no counts": ("poisson", np.zeros(50), (25.0, 1.3, 0.0, 1.0)),
    "no counts, dispersed": ("negative binomial", np.zeros(50), (25.0, 1.3, 0.0, 1.0)),
    "a million": ("poisson", RNG.poisson(1e6 * np.exp(np.sin(X[:, 0]) / 3)), (1.0, 1.3, 13.0, 1)),
    "a million, far from the mean": ("poisson", RNG.poisson(1e6, 50), (1.0, 1.3, 0.0, 1.0)),
    "a million, dispersed": ("negative binomial", RNG.poisson(1e6, 50), (1.0, 1.3, 13.0, 9.0)),
    **{
        f"{name}, {link}": (link, y, at)
        for link in ("logit", "probit")
        for name, y, at in [
            ("separated", (X[:, 0] > 5) * 1, (1e4, 5.0, 0.0, 1.0)),
            ("mislabelled", _mislabelled(), (1e4, 50.0, 0.0, 1.0)),
            ("mislabelled at a logit of 40", np.arange(50) > 0, (0.01, 1.0, 40.0, 1.0)),
        ]
    },
}
MISLEADING = {"no counts", "no counts, dispersed", "separated, logit", "separated, probit"}


@pytest.mark.parametrize("name", HARD)
def test_extreme_data(name):
    family, y, at = HARD[name]
    at, y = np.array(at), y * 1
    model = model_of(y, family, at=at)
    value, gradient = logp_and_gradient(model)(at)
    exact = dense(at, y, family)
    # PyMC's probit holds √2 in single precision.
    assert value == pytest.approx(exact.log_evidence, rel=1e-6 if family == "probit" else 1e-8)
    scaled = slopes(
        lambda h: dense(at + h * (abs(at) + 1e-3), y, family).log_evidence, np.zeros(4), 1e-3
    )
    assert_allclose(gradient * (abs(at) + 1e-3), scaled, rtol=1e-5, atol=1e-5)
    post = model.gp.posterior({"x": at})
    if name in MISLEADING:
        assert post.log_evidence() == pytest.approx(value)
        for call in (lambda: post.band(X), lambda: post.draw(X), lambda: pmgp.loo(post)):
            with pytest.raises(ValueError, match=r"would mislead.*LatentGP"):
                call()
        return
    found, (mean, covariance) = post.predict(X), exact.predict(exact.K, exact.K)
    assert_allclose(found["mean"], mean, rtol=1e-6, atol=1e-7)
    assert_allclose(found["sd"] ** 2, np.diag(covariance), rtol=1e-5)
    assert np.isfinite(pmgp.loo(post).elpd)


def test_the_value_does_not_depend_on_earlier_calls_and_needs_no_python(monkeypatch):
    function, at = logp_and_gradient(model_of(COUNTS, "poisson"), "NUMBA"), np.r_[2, 1.3, U]
    function(1.1 * at)
    first, calls, formulas = np.hstack(function(at)), [], FormulaOp.in_python
    monkeypatch.setattr(FormulaOp, "in_python", lambda *args: calls.append(1) or formulas(*args))
    for elsewhere in ([9, 0.2, -3, 1], [0.1, 7, 4, 1]):
        value = function(np.array(elsewhere, float))[0]
        assert value == pytest.approx(dense(np.array(elsewhere), COUNTS, "poisson").log_evidence)
        assert np.array_equal(np.hstack(function(at)), first)
    assert not calls


@settings(max_examples=25)
@given(
    st.sampled_from(["poisson", "binomial", "negative binomial", "logit"]),
    st.floats(-4, 4),
    st.floats(-2, 3),
    st.floats(-5, 5),
    st.integers(1, 30),
)
def test_any_hyperparameters_give_the_dense_result(family, log_variance, log_ls, level, n):
    x, rng = np.array([np.exp(log_variance), np.exp(log_ls), level, 1.2]), np.random.default_rng(n)
    y = FAMILIES[family].simulate(np.sin(X[:n, 0]), rng)
    gp = pmgp.LaplaceGP(cov_func=x[0] * C.Matern32(1, x[1]))
    post = gp.condition(X[:n], y, FAMILIES[family].pymc(x[2:]), progressbar=False)
    assert post.log_evidence() == pytest.approx(dense(x, y, family, X[:n]).log_evidence, rel=1e-8)


def _by_differences(logpdf):
    def rows(f, y, h=1e-3):
        a, b, c, d, e = (logpdf(f + k * h, y) for k in range(-2, 3))
        return c, (8 * (d - b) - (e - a)) / (12 * h), (30 * c + a + e - 16 * (b + d)) / (12 * h * h)

    return rows


def _ordinal(f, y):
    edges = np.array([-np.inf, -1, 1, np.inf])
    return np.log(special.expit(edges[y + 1] - f) - special.expit(edges[y] - f))


OTHERS = {
    "gamma": (
        lambda f: pm.Gamma.dist(3, 3 / exp(f)),
        lambda f, y: stats.gamma.logpdf(y, 3, scale=np.exp(f) / 3),
        COUNTS + 0.5,
    ),
    "log sd": (
        lambda f: pm.Normal.dist(0, exp(f)),
        lambda f, y: stats.norm.logpdf(y, 0, np.exp(f)),
        COUNTS - 2.5,
    ),
    "ordinal": (lambda f: pm.OrderedLogistic.dist(f, [-1.0, 1.0]), _ordinal, COUNTS % 3),
    "censored": (
        lambda f: pm.Censored.dist(pm.Normal.dist(f, 1.0), upper=4),
        lambda f, y: np.where(y < 4, stats.norm.logpdf(y, f), stats.norm.logsf(4, f)),
        np.minimum(COUNTS, 4.0),
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_distributions_need_no_code_of_their_own(name):
    likelihood, logpdf, y = OTHERS[name]
    K, post = (Kernels().radial("Matern32", 1.3) * 2)(X), fixed(y, likelihood)
    exact = DenseLaplace(K, y, _by_differences(logpdf))
    assert post.log_evidence() == pytest.approx(exact.log_evidence, abs=1e-6)
    assert post.draw([1, 2], 5, noise=True, random_seed=1).shape == (1, 5, 2)


def test_a_mixed_model_has_the_one_dimensional_laplace_of_each_group():
    frame = pd.DataFrame(
        {"herd": np.arange(50) % 7, "size": 3 + COUNTS, "period": np.arange(50) % 2}
    )
    y, at = COUNTS // 2, np.array([-1.0, 0.4, 0.7])

    def by_group(x):
        def one(rows):
            def both(f, _):
                p = special.expit(f + x[rows["period"]])
                own, size = y[rows.index], rows["size"].to_numpy()
                parts = stats.binom.logpmf(own, size, p), own - size * p, size * p * (1 - p)
                return [each.sum(keepdims=True) for each in parts]

            return DenseLaplace(np.array([[x[2] ** 2]]), np.zeros(1), both).log_evidence

        return sum(one(rows) for _, rows in frame.groupby("herd"))

    with pm.Model() as model:
        x = pm.Normal("x", at, 0.1)
        gp = pmgp.LaplaceGP(cov_func=pmgp.cov.ByGroup(C.Constant(x[2] ** 2), 0))
        gp.observe(
            "y",
            frame[["herd"]],
            y,
            lambda f, size, period: pm.Binomial.dist(size, logit_p=x[period] + f),
            frame[["size", "period"]],
        )
    value, gradient = logp_and_gradient(model)(at)
    assert value == pytest.approx(by_group(at), rel=1e-10)
    assert_allclose(gradient, slopes(by_group, at), rtol=1e-6)


def test_data_that_are_set_get_a_new_pilot_and_new_checks():
    at = np.r_[2, 1.3, U]
    with pm.Model() as model:
        x = pm.Normal("x", at, 0.01)
        gp = pmgp.LaplaceGP(cov_func=x[0] * C.Matern32(1, x[1]))
        gp.observe("y", pm.Data("X", X), pm.Data("counts", COUNTS), FAMILIES["poisson"].pymc(x[2:]))
    function = logp_and_gradient(model, "NUMBA")
    for rows in (slice(None), slice(7, None)):
        pm.set_data({"X": X[rows], "counts": 3 * COUNTS[rows]}, model)
        exact = dense(at, 3 * COUNTS[rows], "poisson", X[rows]).log_evidence
        assert function(at)[0] == pytest.approx(exact, rel=1e-10)
        assert gp.posterior({"x": at}).log_evidence() == pytest.approx(exact, rel=1e-10)
    pm.set_data({"counts": np.where(np.arange(43) == 5, -1, COUNTS[7:])}, model)
    for call in (model.logp, lambda: gp.posterior({"x": at})):
        with pytest.raises(ValueError, match="-1 in row 5"):
            call()


def test_missing_rows_are_left_out_whatever_their_other_values():
    y, exposure = COUNTS.astype(float), 1 + RNG.random(50)
    y[[0, 9]] = exposure[[0, 9]] = np.nan

    def counts(f, exposure):
        return pm.Poisson.dist(exposure * exp(f))

    with pytest.warns(pmgp.MissingDataWarning):
        post = fixed(y, counts, {"exposure": exposure})
    seen = ~np.isnan(y)
    fewer = fixed(y[seen], counts, {"exposure": exposure[seen]}, X[seen])
    assert post.log_evidence() == pytest.approx(fewer.log_evidence(), rel=1e-12)
    assert pmgp.loo(post).elpd == pytest.approx(pmgp.loo(fewer).elpd, rel=1e-9)
    assert pmgp.loo_residuals(post).sizes["point"] == 48


def _with(row, value, y=COUNTS):
    return np.where(np.arange(50) == row, value, y)


REFUSED = {
    "in row 3, which the likelihood cannot": (_with(3, -1), poisson, None),
    "2.5 in row 4": (_with(4, 2.5), poisson, None),
    "2 in row 6": (_with(6, 2, CLASSES), lambda f: pm.Bernoulli.dist(logit_p=f), None),
    "99 in row 8": (_with(8, 99), lambda f, n: pm.Binomial.dist(n, logit_p=f), {"n": 50}),
    "not log-concave.*LatentGP": (COUNTS, lambda f: pm.StudentT.dist(4, f), None),
    "not log-concave": (1e4 * COUNTS, lambda f: pm.StudentT.dist(4, 1e4 * f, sigma=3e3), None),
    "is not log-concave": (COUNTS // 3, lambda f: pm.ZeroInflatedPoisson.dist(0.7, exp(f)), None),
    "not smooth.*LatentGP": (COUNTS, lambda f: pm.Laplace.dist(f, 1), None),
    "not finite where f equals its mean": (COUNTS, lambda f: pm.Poisson.dist(f), None),
    "mixes the values of f": (COUNTS, lambda f: pm.Poisson.dist(exp(f - f.mean())), None),
    "one number for each row": (COUNTS, lambda f: pm.MvNormal.dist(f, np.eye(50)), None),
    "does not use f": (COUNTS, lambda f: pm.Poisson.dist(1), None),
    "Return a distribution": (COUNTS, exp, None),
    "Pass a function": (COUNTS, "poisson", None),
    "creates the model variable 'y'": (COUNTS, lambda f: pm.Poisson("y", exp(f)), None),
    r"likelihood\(f, e=...\) failed": (COUNTS, poisson, {"e": np.ones(50)}),
    r"data\['e'\] has shape \(3,\)": (COUNTS, lambda f, e: poisson(e * f), {"e": [1, 2, 3]}),
    r"NaN in row 2": (COUNTS, lambda f, e: poisson(e * f), {"e": _with(2, np.nan)}),
    "cannot be evaluated on 50 rows": (COUNTS, lambda f: poisson(f + np.arange(7.0)), None),
    "several replicates": (np.stack([COUNTS] * 2), poisson, None),
    "Pass a dict": (COUNTS, poisson, [1, 2]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_it_cannot_take_is_refused_and_changes_nothing(message):
    with pm.Model() as model, pytest.raises((ValueError, TypeError), match=message):
        pmgp.LaplaceGP(cov_func=C.Matern32(1, 1.0)).observe("y", X, *REFUSED[message])
    assert not model.named_vars


def test_values_by_row_in_another_order_are_refused():
    y = pd.Series(COUNTS)
    with pytest.raises(ValueError, match="different orders"):
        fixed(y, lambda f, e: poisson(e * f), {"e": y[::-1]})


def test_a_mode_that_is_not_found_has_no_density():
    with pm.Model() as model:
        mean = pm.gp.mean.Constant(pm.Normal("level", 5, 0.1))
        gp = pmgp.LaplaceGP(cov_func=C.Matern32(1, 1.0), mean_func=mean)
        gp.observe("y", X, COUNTS + 1, lambda f: pm.Poisson.dist(pt.sqrt(f)))
    function = logp_and_gradient(model)
    assert np.isfinite(function(5.0)[0])
    assert function(-1e6)[0] == -np.inf
    with pytest.raises(ValueError, match="mode of f was not found"):
        gp.posterior({"level": -1e6})


def test_its_advice_is_only_what_it_can_take():
    grid = np.stack(np.meshgrid(np.arange(60.0), np.arange(50.0)), axis=-1).reshape(-1, 2)
    axes = [C.Matern12(2, 5.0, active_dims=[column]) for column in (0, 1)]
    text = pmgp.LaplaceGP(cov_func=axes[0] * axes[1]).explain(grid)
    assert "pass solver=pmgp.Vecchia()" in text
    assert "one sigma for all rows. The" not in text


def test_it_says_that_it_is_approximate():
    post = fixed()
    assert "approximate" in repr(post)
    assert "approximation" in post.explain()
    assert post.band([1.0]).attrs["approximation"] == post.draw([1.0]).approximation == "Laplace"
    with pytest.raises(ValueError, match="each row its own"):
        fixed(solver="toeplitz")


@pytest.mark.parametrize("name", HARD)
def test_extreme_data_give_latent_gp_sites_at_the_mode_and_an_exact_gradient(name):
    family, y, at = HARD[name]
    with pm.Model() as model:
        gp = pmgp.LatentGP(cov_func=at[0] * C.Matern32(1, at[1]))
        gp.observe("y", X, y * 1, FAMILIES[family].pymc(at[2:]), jitter=1e-10 * at[0])
    [z], [f], logp = model.value_vars, model.replace_rvs_by_values([model["y_f"]]), model.logp()
    function = pytensor.function([z], [f, logp, pt.grad(logp, z)], mode=QUICK)
    exact = dense(np.array(at), y * 1, family)
    sd = np.sqrt(np.diag(exact.predict(exact.K, exact.K)[1]))
    assert np.all(abs(function(np.zeros(100))[0] - exact.mode) < 0.05 * sd)
    point, direction = np.random.default_rng(0).normal(size=(2, 100))
    slope = slopes(lambda h: function(point + h * direction)[1], 0.0, 1e-3)
    assert function(point)[2] @ direction == pytest.approx(slope, rel=1e-4)
