"""`Areas` against the pseudo-inverse of the Laplacian, part by part."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pmgp
from pmgp.cov import Areas, Term
from tests.oracle import QUICK, assert_draws_follow, logp_and_gradient, slopes

C, RNG, TIGHT = pm.gp.cov, np.random.default_rng(0), {"rtol": 1e-8, "atol": 1e-8}
# A grid, a pair, a triangle with no rows, and two islands, of which one has no rows.
PARTS = [range(42), range(42, 44), range(44, 47)]
EDGES = [(i, i + 1) for i in range(41) if i % 7 < 6] + [(i, i + 7) for i in range(35)]
EDGES += [(42, 43), (44, 45), (45, 46), (46, 44)]
LABELS = [f"area {i}" for i in range(49)]
NAMED = [(LABELS[i], LABELS[j]) for i, j in [*EDGES, (1, 0), (0, 1)]]
ROWS = np.r_[RNG.permutation(43)[:38], 47, 3, 3, 47]
FRAME = pd.DataFrame({"area": np.array(LABELS)[ROWS], "x": RNG.normal(size=len(ROWS))})
EVERY, Y = pd.DataFrame({"area": LABELS, "x": 0.0}), RNG.normal(size=len(ROWS))


def bym2(share):
    touch, covariance = np.zeros((49, 49)), np.eye(49)
    touch[tuple(np.transpose(EDGES))] = 1
    laplacian = np.diag((touch + touch.T).sum(axis=0)) - touch - touch.T
    for own in (np.ix_(part, part) for part in PARTS):
        inverse = np.linalg.pinv(laplacian[own], 1e-10)
        covariance[own] += share * (inverse / stats.gmean(np.diag(inverse)) - covariance[own])
    return covariance


@pytest.mark.parametrize("solver", ["areas", "dense"])
def test_the_evidence_its_gradient_and_the_posterior_are_exact(solver, python_calls, tmp_path):
    with pm.Model() as model:
        share, scale, sigma = (pm.Flat(name, initval=0.5) for name in ("share", "scale", "sigma"))
        gp = pmgp.ConjugateGP(cov_func=scale * Areas(NAMED, "area", share, LABELS), solver=solver)
        gp.marginal_likelihood("y", FRAME, Y, sigma)

    def covariance(at):
        return at[1] * bym2(at[0])[np.ix_(ROWS, ROWS)] + at[2] ** 2 * np.eye(len(ROWS))

    def evidence(at):
        return stats.multivariate_normal.logpdf(Y, cov=covariance(at))

    function = logp_and_gradient(model)
    for at in ([0.6, 1.5, 0.4], [0.0, 1.3, 0.5], [1.0, 0.7, 0.3]):
        python_calls.clear()
        assert_allclose(function(*at), [evidence(at), *slopes(evidence, at, 1e-4)], 1e-7)
        assert not python_calls or at[0] == 0.6
        gp.posterior(dict(zip(("share", "scale", "sigma"), at, strict=True))).save(tmp_path / "p")
        post, prior, inverse = (
            pmgp.load(tmp_path / "p"),
            at[1] * bym2(at[0]),
            np.linalg.inv(covariance(at)),
        )
        mean, spread = prior[:, ROWS] @ inverse @ Y, prior - prior[:, ROWS] @ inverse @ prior[ROWS]
        assert_allclose(
            post.predict(EVERY)[["mean", "sd"]].to_dataarray(),
            [mean, np.diag(spread) ** 0.5],
            **TIGHT,
        )
        assert_allclose(post.covariance(EVERY), spread, **TIGHT)
        assert_allclose(post.leave_one_out()["sd"][0, 0], np.diag(inverse) ** -0.5)
    some = [0, 3, 42, 43, 47, 48]
    draws = post.draw(EVERY.iloc[some], 2000, random_seed=1)
    assert_draws_follow(draws, mean[some], spread[np.ix_(some, some)])
    assert function(1.2, 1.0, 0.3)[0] == -np.inf


def test_the_kernel_and_its_root_are_the_definition():
    assert_allclose(Areas(NAMED, "area", 0.7, LABELS)(EVERY).eval(mode=QUICK), bym2(0.7), **TIGHT)
    numbered = np.arange(49.0)[:, None]
    assert_allclose(Areas(EDGES, 0)(numbered, diag=True).eval(mode=QUICK), np.diag(bym2(1)))
    with pm.Model() as model:
        kernel = pm.Normal("scale", 2) * Areas(EDGES, 0, pm.Normal("share", 0.5, 0.1), range(49))
        [f] = model.replace_rvs_by_values([pmgp.LatentGP(cov_func=kernel).prior("f", ROWS)])
    outputs = [f, f @ Y, *pytensor.grad(f @ Y, model.value_vars)]
    colour = pytensor.function(model.value_vars, outputs, mode=QUICK)
    size = len(model.initial_point()["f_rotated_"])
    root, z = np.array([colour(2.0, 0.7, z)[0] for z in np.eye(size)]), RNG.normal(size=size)
    assert_allclose(root.T @ root, 2 * bym2(0.7)[np.ix_(ROWS, ROWS)], **TIGHT)
    expected = slopes(lambda at: colour(*at, z)[1], [2.0, 0.7], 1e-4)
    assert_allclose(np.hstack(colour(2.0, 0.7, z)[2:]), np.r_[expected, root @ Y], **TIGHT)


def test_counts_with_other_terms_on_top_agree_with_the_dense_solver():
    kernel = Areas(NAMED, "area", 0.8, LABELS) + Term(C.Linear(1, 0.0), "x") + C.Constant(4.0)
    y, found = RNG.poisson(3, len(ROWS)), []
    for solver in ("low_rank", "dense"):
        gp = pmgp.LaplaceGP(cov_func=kernel, solver=solver)
        post = gp.condition(FRAME, y, lambda f: pm.Poisson.dist(pm.math.exp(f)))
        part = post.component("area", center=True).band({"area": LABELS})
        found.append(np.r_[post.log_evidence(), part["upper"], post.total(EVERY)["sd"]])
    assert_allclose(*found, **TIGHT)
    assert len(pmgp.plot_effects(post)) == 2


def test_a_formula_takes_areas_without_rows_as_categories():
    data = FRAME.assign(area=pd.Categorical(FRAME["area"], LABELS), y=Y)
    with pm.Model():
        gp = pmgp.gam("y ~ areas(area) - 1", data, edges=pd.DataFrame(NAMED))
        with pytest.raises(ValueError, match="needs the pairs"):
            pmgp.gam("x ~ areas(area)", data)
    post = gp.posterior({"areas(area)_sd": 2.0, "areas(area)_share": 0.3, "sigma": 0.5})
    prior = 4 * bym2(0.3)
    weights = np.linalg.solve(prior[np.ix_(ROWS, ROWS)] + 0.25 * np.eye(len(Y)), Y)
    assert_allclose(post.predict(EVERY)["mean"], prior[:, ROWS] @ weights, **TIGHT)


def test_it_explains_itself_with_no_data():
    for kernel in (Areas(NAMED, "area", labels=LABELS), Areas(EDGES, 0)):
        assert " solver (" in pmgp.ConjugateGP(cov_func=kernel, solver="areas").explain()


def test_bad_input_is_refused_by_name():
    def fit(*arguments, **options):
        kernel = Areas(*arguments, **options)
        return pmgp.ConjugateGP(cov_func=kernel).condition(FRAME, Y, 0.3)

    for call, message in [
        (lambda: fit([*NAMED, ("area 1", "Atlantis")], "area", 1, LABELS), "'Atlantis'"),
        (lambda: fit(NAMED, "area"), "edges has .*which column 'area' of X does not.*labels="),
        (lambda: fit(NAMED, "area", labels=LABELS[:47]), "Column 'area' of X has .*'area 47'"),
        (lambda: fit(NAMED, "area", 1, LABELS).predict({"area": ["Mu"]}), "'Mu' is not a group"),
        (lambda: Areas([(1, 1)], 0), "joins 1 to itself"),
        (lambda: Areas(np.eye(3), 0), "np.argwhere"),
        (lambda: Areas(EDGES, 0, 1.5), "share is 1.5"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
