"""`Vecchia` on f: likelihoods, sums of fields and their parts, and the neighbours that it takes."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pmgp
from pmgp.cov import ByGroup, Rotated, Term
from pmgp.solvers.vecchia import on_f
from tests.oracle import Kernels, logp_and_gradient, slopes
from tests.solvers.test_vecchia import precision_by_definition, use_form

C, N, QUIET = pm.gp.cov, 500, {"progressbar": False}
RNG = np.random.default_rng(3)
FRAME = pd.DataFrame(RNG.random((N + 60, 3)), columns=["east", "north", "depth"])
FRAME["year"] = RNG.integers(2001, 2004, len(FRAME))
DATA, NEW = FRAME[:N], FRAME[N:]
F = (np.sin(5 * DATA["east"] + DATA["year"]) + np.cos(4 * DATA["north"]) + DATA["depth"]).values
COUNTS, PRESENT = RNG.poisson(np.exp(F - 1)), RNG.random(N) < 1 / (1 + np.exp(-F))


def poisson(f):
    return pm.Poisson.dist(pm.math.exp(f))


def field(kind, ls, name):
    return Term(kind(2, ls), ["east", "north"], name)


SUMS = {
    "rough and smooth": lambda ls: field(C.Matern12, 0.1, "b") * 0.3,
    "each year": lambda ls: Term(ByGroup(field(C.Matern32, ls, None), "year"), name="b"),
    "autoregressive": lambda ls: Term(
        field(C.Matern32, ls, None) * Term(C.Matern12(1, 1.0), "year"), name="b"
    ),
    "covariate": lambda ls: Term(C.Matern52(1, ls), "depth", "b"),
    "few inputs": lambda ls: Term(C.Matern12(1, ls), "year", "b"),
}


def assert_close(ours, exact, means=0.05, sds=0.03):
    assert np.sqrt((((ours["mean"] - exact["mean"]) / exact["sd"]) ** 2).mean()) < means
    assert np.sqrt(((ours["sd"] / exact["sd"] - 1) ** 2).mean()) < sds


def test_the_means_are_those_of_the_definition_and_the_rest_is_close(monkeypatch):
    use_form(monkeypatch, on_f=True)
    X, kernel = DATA[["east", "north"]].values, Kernels(2).radial("Matern32", 0.2, (0, 1))
    gp = pmgp.ConjugateGP(cov_func=kernel.pymc, solver=pmgp.Vecchia(15))
    post, prior = gp.condition(X, F, 1.0), precision_by_definition(kernel(X), X, 15)
    covariance = np.linalg.inv(prior + np.eye(N))
    found = post.predict(X)
    assert_allclose(found["mean"], covariance @ F, atol=1e-7)
    assert_allclose(found["sd"] ** 2, np.diag(covariance), rtol=0.05)
    size = np.linalg.slogdet(np.linalg.inv(prior) + np.eye(N))[1] + N * np.log(2 * np.pi)
    assert post.log_evidence() == pytest.approx(-(F @ F - F @ covariance @ F + size) / 2, abs=0.3)


@pytest.mark.parametrize("name", SUMS)
def test_each_part_of_a_sum_is_close_to_the_exact_one(name, tmp_path):
    kernel = field(C.Matern32, 0.4, "a") + SUMS[name](0.3) + ByGroup(C.Constant(0.5), "year")
    ours, exact = (
        pmgp.LaplaceGP(cov_func=kernel, solver=solver).condition(DATA, COUNTS, poisson, **QUIET)
        for solver in (pmgp.Vecchia(), "dense")
    )
    ours.save(tmp_path / "post")
    assert pmgp.load(tmp_path / "post").log_evidence() == ours.log_evidence()
    assert ours.log_evidence() == pytest.approx(exact.log_evidence(), abs=0.5)
    for view in (
        lambda x: x.predict(NEW),
        lambda x: x.component("a").predict(NEW),
        lambda x: x.component("b", center=True).predict(NEW),
        lambda x: x.total(NEW, by="year"),
        lambda x: x.leave_one_out(),
    ):
        assert_close(view(ours), view(exact))


@pytest.mark.parametrize("name", ["each year", "covariate"])
def test_laplaces_gradient_is_that_of_its_value(name):
    y = np.where(np.arange(200) % 9, PRESENT[:200], np.nan)
    with pm.Model() as model, pytest.warns(pmgp.MissingDataWarning):
        ls, angle = pm.LogNormal("ls", -1, 0.3), pm.Normal("angle", 0.4, 0.2)
        turned = Rotated(C.Matern32(2, ls * np.array([1, 0.4])), angle)
        kernel = pm.LogNormal("v", 0, 0.3) * Term(turned, ["east", "north"]) + SUMS[name](ls) + 2.0
        gp = pmgp.LaplaceGP(cov_func=kernel, solver=pmgp.Vecchia(6))
        gp.observe("y", DATA[:200], y, lambda f: pm.Bernoulli.dist(logit_p=f))
    function, at = logp_and_gradient(model), [-1.1, 0.3, 0.2]
    assert_allclose(function(*at)[1:], slopes(lambda x: function(*x)[0], at, 1e-3), atol=2e-5)


def test_a_factor_that_breaks_down_or_is_off_gives_way(monkeypatch):
    use_form(monkeypatch, on_f=True)
    kernel = field(C.Matern32, 0.4, "a") + SUMS["each year"](0.3)

    def part(solver):
        post = pmgp.ConjugateGP(cov_func=kernel, solver=solver).condition(DATA, F, 0.05, **QUIET)
        return post.component("a").predict(NEW)

    exact = part("dense")
    monkeypatch.setattr(on_f, "_WIDTHS", (0.3, 1.7))
    assert_close(part(pmgp.Vecchia(30)), exact, 0.1)
    monkeypatch.setattr(on_f, "_VARIANCES", 0.0)
    assert_close(part(pmgp.Vecchia(30)), exact, 0.1, 0.01)


def test_neighbours_follow_the_fitted_angle_and_a_trace_brings_its_own():
    X = DATA[["east", "north"]].values
    truth = {"ls": np.array([1.0, 0.05]), "angle": np.array(0.7)}
    exact = pmgp.ConjugateGP(cov_func=Rotated(C.Matern32(2, truth["ls"]), 0.7))
    y = exact.prior_process().draw(X, 1, random_seed=1).values.ravel() + RNG.normal(0, 0.1, N)

    def build(y):
        with pm.Model() as model:
            ls, angle = pm.LogNormal("ls", [-1, -1.5], 1), pm.Uniform("angle", 0, np.pi / 2)
            gp = pmgp.ConjugateGP(
                cov_func=Rotated(C.Matern32(2, ls), angle), solver=pmgp.Vecchia(12)
            )
            gp.marginal_likelihood("y", X, pm.Data("values", y), 0.1)
        return gp, model

    (gp, model), new = build(y), NEW.values[:, :2]
    post = gp.posterior(truth)
    assert_close(post.predict(new), exact.condition(X, y, 0.1).predict(new), 0.15)
    assert pmgp.check_neighbors(post, new).better_scales is None
    assert pmgp.check_neighbors(gp.posterior(truth | {"angle": 0.1}), new).better_scales

    point = {"ls_log__": np.log(truth["ls"]), "angle_interval__": -np.log(np.pi / 1.4 - 1)}
    draws = {
        k: (("chain", "draw", "ls_dim")[: 2 + v.ndim], v[None, None]) for k, v in truth.items()
    }
    held = {"values": ("row", y), "y_neighbors": ("byte", model["y_neighbors"].data)}
    lp = ("chain", "draw"), [[logp_and_gradient(model)(**point)[0]]]
    groups = {"posterior": draws, "constant_data": held, "sample_stats": {"lp": lp}}
    trace = xr.DataTree.from_dict({name: xr.Dataset(each) for name, each in groups.items()})
    other = build(np.sin(9 * X[:, 0]))[0]
    assert other.posterior(trace).log_evidence() == pytest.approx(post.log_evidence(), rel=1e-12)


def test_it_says_when_no_number_of_neighbours_will_do():
    X, gp = DATA.values[:, :3], pmgp.ConjugateGP(cov_func=C.ExpQuad(3, 0.4), solver=pmgp.Vecchia())
    with pytest.warns(pmgp.ApproximationWarning, match="No number of neighbors.*HilbertSpace"):
        gp.condition(X, np.sin(3 * X[:, 0]) + RNG.normal(0, 0.003, N), 0.003, **QUIET)


def test_a_formulas_fields_are_integrated_out_and_agree_with_the_exact_ones():
    rows, found = DATA[:60].assign(y=F[:60]), []
    fixed = {
        f"gp(east, north{by})_{x}_ls": 0.4 for x in ("east", "north") for by in ("", ", by=year")
    }
    fixed |= {"gp(east, north)_sd": 0.8, "gp(east, north, by=year)_sd": 0.5}
    for solver in ("auto", pmgp.Vecchia(20)):
        with pm.Model():
            formula = "y ~ depth + gp(east, north) + gp(east, north, by=year)"
            gp = pmgp.gam(
                formula, rows, lambda f: pm.Normal.dist(f, 0.5), priors=fixed, solver=solver
            )
            assert ("on the vecchia solver" in pmgp.explain()) == (solver != "auto")
            idata = pmgp.sample(150, chains=2, random_seed=1, **QUIET)
        found.append(idata.posterior["y_f"])
    assert pmgp.check_neighbors(gp.posterior(idata.isel(draw=slice(9))), NEW).suffice
    summaries = [{"mean": x.mean(["chain", "draw"]), "sd": x.std(["chain", "draw"])} for x in found]
    assert_close(*summaries, 0.2, 0.15)
