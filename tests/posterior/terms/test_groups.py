"""Hierarchical models: labels, predictions at each level, and linear effects."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize

import pmgp
from pmgp.cov import ByGroup, Features
from tests.oracle import QUICK, Kernels, Oracle, assert_draws_follow, logp_and_gradient

C, K = pm.gp.cov, Kernels(2)
RNG = np.random.default_rng(8)
NAMES = np.array(["ant", "bee", "cat"])
X = np.column_stack([RNG.choice([0.0, 1, 2, 3], 18), np.arange(18) % 3])
Y, TIMES = RNG.normal(size=18), np.array([0.5, 2.0, 3.5])
FRAME = pd.DataFrame({"time": X[:, 0], "who": NAMES[X[:, 1].astype(int)]})
SHARED, OWN = K.radial("Matern52", 2.0), K.by_group(K.radial("Matern32", 1.0) * 0.5, 1)
ORACLE = Oracle(SHARED + OWN, X, Y - 1, 0.3)


def at(group):
    return np.column_stack([TIMES, np.full(3, group)])


@pytest.fixture(scope="module")
def post():
    gp = pmgp.ConjugateGP(mean_func=pm.gp.mean.Constant(1), cov_func=(SHARED + OWN).pymc)
    return gp.condition(FRAME, Y, 0.3)


def test_each_level_matches_the_oracle(post):
    both, contrast = ORACLE.predict(np.vstack([at(2), at(0)])), np.hstack([np.eye(3), -np.eye(3)])
    levels = [
        (post.population(), 1, ORACLE.predict(at(0), SHARED)),
        (post.group("bee"), 1, ORACLE.predict(at(1))),
        (post.deviation().group("bee"), 0, ORACLE.predict(at(1), OWN)),
        (post.new_group(), 1, ORACLE.predict(at(7))),
        (post.difference("cat", "ant"), 0, (contrast @ both[0], contrast @ both[1] @ contrast.T)),
    ]
    for level, offset, (mean, covariance) in levels:
        upper = offset + mean + 1.959963984540 * np.sqrt(np.diag(covariance))
        assert_allclose(level.band(TIMES)["upper"], upper, atol=1e-9)
        assert_allclose(level.covariance(pd.DataFrame({"time": TIMES})), covariance, atol=1e-9)
        assert_draws_follow(level.draw(TIMES, 4000, random_seed=1), offset + mean, covariance)


@pytest.mark.parametrize(
    "kind", [list, lambda v: pd.Categorical(v, ["cat", "zebra", "bee", "ant"])]
)
def test_labels_map_alike_whatever_their_order_and_come_back(post, kind):
    found = post.predict(pd.DataFrame({"who": kind(["cat", "ant", "cat"]), "time": TIMES}))
    assert_allclose(found["mean"], 1 + ORACLE.predict(np.column_stack([TIMES, [2, 0, 2]]))[0])
    assert found["who"].values.tolist() == ["cat", "ant", "cat"]


def test_an_unseen_label_raises_unless_a_new_group_is_asked_for(post):
    new = pd.DataFrame({"time": TIMES, "who": ["dog", "eel", "ant"]})
    for ask in (lambda: post.predict(new), lambda: post.group("dog")):
        with pytest.raises(ValueError, match=r"'dog' is not a group in column 'who'.*new_group"):
            ask()
    assert_allclose(
        post.new_group().covariance(new),
        ORACLE.predict(np.column_stack([TIMES, [7, 8, 0]]))[1],
        atol=1e-9,
    )


def test_numbered_subjects_in_a_frame_are_labels_too():
    frame = FRAME.assign(who=308 + X[:, 1].astype(int))
    post = pmgp.ConjugateGP(cov_func=(SHARED + OWN).pymc).condition(frame, Y - 1, 0.3)
    assert_allclose(post.predict(at(309))["mean"], ORACLE.predict(at(1))[0])
    with pytest.raises(ValueError, match="is not a group"):
        post.predict(at(1))


def test_values_by_group_follow_their_coordinates_and_a_new_group_needs_its_own():
    amplitude, ls = np.array([0.5, 1.0, 2.0, 0.7]), np.array([1.0, 3.0, 0.4, 1.5])
    with pm.Model(coords={"animal": NAMES[::-1]}):
        sizes = {name: pm.LogNormal(name, dims="animal") for name in ("amplitude", "ls")}
        gp = pmgp.ConjugateGP(cov_func=SHARED.pymc + ByGroup(C.Matern32(2, ls=1.0), 1, **sizes))
        gp.marginal_likelihood("y", FRAME.assign(time=X[:, 0] + 1e9), Y, 0.3)
    post = gp.posterior({"amplitude": amplitude[2::-1], "ls": ls[2::-1]})
    oracle = Oracle(SHARED + K.by_group(K.radial("Matern32", 1.0), 1, amplitude, ls), X, Y, 0.3)
    assert_allclose(post.group("ant").covariance(TIMES + 1e9), oracle.predict(at(0))[1], atol=1e-9)
    assert_allclose(
        post.population().covariance(TIMES + 1e9), oracle.predict(at(0), SHARED)[1], atol=1e-9
    )
    with pytest.raises(ValueError, match=r"new_group\(ls=\.\.\.\)"):
        post.new_group(amplitude=0.7).predict(TIMES + 1e9)
    new = post.new_group(amplitude=0.7, ls=1.5)
    assert_allclose(new.covariance(TIMES + 1e9), oracle.predict(at(3))[1], atol=1e-9)


def test_by_group_is_a_pymc_kernel_too():
    values = np.array([0.5, 1.0, 2.0])
    for pair in (
        K.by_group(K.radial("ExpQuad", 1.0), 1, values, 1 / values),
        K.by_group(K.white(0.5), 1, values),
    ):
        assert_allclose(pair.pymc(X).eval(mode=QUICK), pair(X), atol=1e-12)
        assert_allclose(pair.pymc(X, at(2)).eval(mode=QUICK), pair(X, at(2)), atol=1e-12)
        assert_allclose(pair.pymc(X, diag=True).eval(mode=QUICK), np.diag(pair(X)))
    bare = 2.0 * ByGroup(C.Constant(1.0), 1) + ByGroup(C.Constant(3.0), 0)
    same = X[:, None] == X
    assert_allclose(bare(X).eval(mode=QUICK), 2 * same[..., 1] + 3 * same[..., 0])


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda: ByGroup(SHARED.pymc, 2), "group_dim is 2"),
        (lambda: ByGroup(SHARED.pymc, 1, amplitude=2.0), "amplitude is a scalar"),
        (lambda: ByGroup(SHARED.pymc, 1, ls=[1.0, 2.0]), "3 groups"),
        (lambda: ByGroup(SHARED.pymc, 1, labels=["ant", "bee"]), "do not match"),
        (lambda: OWN.pymc + C.ExpQuad(2, ls=1), "ExpQuad measures distances"),
        (lambda: OWN.pymc + C.Linear(2, 0.0), "Linear measures distances"),
    ],
)
def test_bad_groups_raise(kernel, message):
    with pytest.raises(ValueError, match=message):
        pmgp.ConjugateGP(cov_func=kernel()).condition(FRAME, Y, 0.3)


def line(X):
    return pm.math.stack([X[:, 0] ** 0, X[:, 0]], axis=1)


def test_maximum_likelihood_and_random_effects_match_statsmodels():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"t": np.tile(np.arange(8.0), 25), "g": np.repeat(np.arange(25), 8)})
    effects = rng.multivariate_normal([2, 0.5], [[1, 0.1], [0.1, 0.2]], 25)[data["g"]]
    y = effects[:, 0] + effects[:, 1] * data["t"] + 0.5 * rng.standard_normal(200)
    peer = smf.mixedlm("y ~ t", data.assign(y=y), groups="g", re_formula="~t").fit(
        reml=False, gtol=1e-9
    )
    with pm.Model() as model:
        p = pm.Normal("p", 1, 0.1, shape=6)
        chol = pm.math.stack([[p[2], 0], [p[3], p[4]]])
        random = ByGroup(Features(2, line, chol=chol, active_dims=[0]), 1)
        gp = pmgp.ConjugateGP(
            mean_func=pm.gp.mean.Linear(p[1] * np.array([1, 0]), p[0]), cov_func=random
        )
        gp.marginal_likelihood("y", data, y, p[5])
    function = logp_and_gradient(model)
    best = optimize.minimize(lambda x: tuple(-each for each in function(x)), np.ones(6), jac=True)
    assert -best.fun == pytest.approx(peer.llf, abs=1e-5)
    assert_allclose([*best.x[:2], best.x[5] ** 2], [*peer.fe_params, peer.scale], rtol=1e-3)
    found = gp.posterior({"p": best.x}).coefficients(random)
    assert found["mean"].dims == ("g", "coefficient")
    assert_allclose(found["mean"], pd.DataFrame(peer.random_effects).T, atol=1e-3)
    assert_allclose(found["sd"].sel(g=3) ** 2, np.diag(peer.random_effects_cov[3]), rtol=1e-2)


def test_coefficients_are_bayesian_linear_regression_and_their_draws_are_joint():
    prior = np.array([[4.0, 1.0], [1.0, 2.0]])
    fixed = Features(2, line, prior, names=["intercept", "slope"], active_dims=[0])
    random = ByGroup(C.Constant(0.5), 1)
    post = pmgp.ConjugateGP(cov_func=fixed + random).condition(FRAME, Y, 0.3)
    design = np.column_stack([np.ones(18), X[:, 0], X[:, 1:] == np.arange(3)])
    precision = np.diag([0, 0, 2.0, 2, 2]) + design.T @ design / 0.09
    precision[:2, :2] += np.linalg.inv(prior)
    covariance = np.linalg.inv(precision)
    mean, found = covariance @ design.T @ Y / 0.09, post.coefficients(fixed, covariance=True)
    assert_allclose(found["mean"].sel(coefficient=["intercept", "slope"]), mean[:2])
    assert_allclose(found["covariance"], covariance[:2, :2])
    draws = post.draw_coefficients({"beta": fixed, "u": random}, 4000, random_seed=1)
    assert_draws_follow(np.concatenate([draws["beta"], draws["u"]], axis=-1), mean, covariance)
    assert list(az.summary(draws, kind="stats").index) == [
        "beta[intercept]",
        "beta[slope]",
        "u[ant]",
        "u[bee]",
        "u[cat]",
    ]
    with pytest.raises(ValueError, match="no coefficients"):
        pmgp.ConjugateGP(cov_func=SHARED.pymc).condition(X, Y, 0.3).coefficients(SHARED.pymc)


def test_an_lkj_hierarchy_agrees_with_the_same_one_written_with_latent():
    def random_lines():
        sds = pm.LogNormal.dist(-1, 0.3)
        chol = pm.LKJCholeskyCov("chol", n=2, eta=4, sd_dist=sds, store_in_trace=False)[0]
        return ByGroup(Features(2, line, chol=chol, active_dims=[0]), 1)

    rows, first = np.unique(X, axis=0, return_inverse=True)
    options = {"chains": 2, "tune": 500, "random_seed": 1, "progressbar": False}
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=SHARED.pymc + random_lines(), solver="grouped")
        gp.marginal_likelihood("y", X, Y, 0.6)
        post = gp.posterior(pm.sample(500, **options))
    with pm.Model():
        f = pm.gp.Latent(cov_func=SHARED.pymc + random_lines()).prior("f", rows)
        pm.Normal("y", f[first], 0.6, observed=Y)
        latent = pm.sample(2500, target_accept=0.9, **options)
    assert post.solver == "grouped"
    assert pmgp.compare_bands(post, latent.posterior["f"], rows).agree
