import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pmgp
from pmgp.cov import Term
from tests.oracle import Kernels, Oracle
from tests.solvers.routes import ROUTES

C, SIGMA = pm.gp.cov, 0.3
SOME = "sum", "weekly", "bell", "tied", "fixed features", "own kernel", "own values", "all three"


@pytest.mark.parametrize("name", [*SOME, "grid + constant", "line on steps", "equal groups"])
def test_amplitudes_and_degrees_of_freedom_match_numpy(name):
    route = ROUTES[name]
    (first, *rest), X = route.parts(), route.X
    kernel = sum(rest, first)
    post = route.gp(kernel).condition(X, route.y, SIGMA)
    table = post.summary(draws=5).xs("mean", axis=1, level=1)
    matrices = [part(X) for part in (first, *rest)] + [SIGMA**2 * np.eye(len(X))]
    inverse = np.linalg.inv(sum(matrices))
    np.testing.assert_allclose(table["edf"], [np.sum(K * inverse) for K in matrices], atol=1e-8)
    np.testing.assert_allclose(table["amplitude"] ** 2, [np.diag(K).mean() for K in matrices])
    np.testing.assert_allclose(table["share"].sum(), 1)


@pytest.mark.filterwarnings("ignore::pmgp.MissingDataWarning")
def test_shares_match_draws_from_the_joint_normal_on_the_observed_rows():
    rng, k = np.random.default_rng(0), Kernels(2)
    X, parts = rng.uniform(0, 5, (30, 2)), (k.radial("Matern52", 1.5), k.radial("ExpQuad", 2, (1,)))
    y = np.sin(X[:, 0]) + X[:, 1] / 3 + SIGMA * rng.standard_normal(30)
    y[X[:, 1] > 4] = np.nan
    post = pmgp.ConjugateGP(cov_func=(parts[0] + parts[1]).pymc).condition(X, y, SIGMA)
    table, seen = post.summary(0.8, draws=4000, random_seed=1), ~np.isnan(y)
    matrices = [part(X[seen]) for part in parts]
    cross, K = np.vstack(matrices), Oracle(parts[0] + parts[1], X[seen], y[seen], SIGMA).K
    prior = np.block([[matrices[0], 0 * K], [0 * K, matrices[1]]])
    law = cross @ np.linalg.solve(K, y[seen]), prior - cross @ np.linalg.solve(K, cross.T)
    variances = rng.multivariate_normal(*law, 4000).reshape(4000, 2, -1).var(axis=2)
    shares = variances / (variances.sum(axis=1, keepdims=True) + SIGMA**2)
    expected = [shares.mean(axis=0), *np.quantile(shares, [0.1, 0.9], axis=0)]
    np.testing.assert_allclose(table["share"][:2].T, expected, atol=0.012)
    np.testing.assert_allclose(table["edf"]["mean"].sum(), seen.sum())


def test_lengths_are_in_the_datas_units_with_their_quantiles():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(size=(12, 2)), columns=["a", "b"])
    frame["day"] = pd.date_range("2024-01-01", periods=12)
    with pm.Model():
        eta, ls = pm.HalfNormal("eta"), pm.HalfNormal("ls")
        kernel = (
            eta**2 * Term(C.Exponential(1, ls) * C.Periodic(1, 7.0, 0.5), "day", "season")
            + Term(C.ExpQuad(2, ls_inv=[0.5, 0.25]), ["b", "a"])
            + Term(pmgp.cov.QuasiPeriodic(1, 3.0, 1.0, 9.0, harmonics=3), "a", "noise")
            + Term(pmgp.cov.HilbertSpace(C.Matern52(1, 0.7) + C.Matern32(1, 0.2), 5, (-2, 3)), "b")
        )
        gp = pmgp.ConjugateGP(cov_func=kernel, time_unit="D")
        gp.marginal_likelihood("y", frame, rng.standard_normal(12), SIGMA)
    values = np.linspace(1, 2, 21)
    trace = xr.Dataset({"eta": ("draw", values), "ls": ("draw", 10 * values)})
    table = gp.posterior(trace).summary(0.9, draws=3)
    assert table.index.tolist() == ["season", "b,a", "noise", "b", "sigma"]
    season = table.loc["season"]
    np.testing.assert_allclose(season["amplitude"].astype(float), [1.5, 1.05, 1.95])
    np.testing.assert_allclose(season["lengthscale"].astype(float), [15, 10.5, 19.5])
    assert table["time_unit"]["season"] == "1 days"
    means = table.xs("mean", axis=1, level=1).filter(regex="lengthscale|period").stack().dropna()
    assert means.drop("season").to_dict() == {
        ("b,a", "lengthscale[b]"): 2,
        ("b,a", "lengthscale[a]"): 4,
        ("noise", "lengthscale"): 9,
        ("noise", "period"): 3,
        ("b", "lengthscale"): 0.7,
        ("b", "lengthscale #2"): 0.2,
    }


def test_an_unknown_scale_widens_the_amplitudes_by_its_posterior():
    route = ROUTES["matern32"]
    gp = pmgp.ConjugateGP(cov_func=route.kernel().pymc)
    post = gp.condition(route.X, route.y, SIGMA, scale_prior=(3, 2))
    quadratic = route.y @ np.linalg.solve(
        Oracle(route.kernel(), route.X, route.y, SIGMA).K, route.y
    )
    scale = stats.invgamma(3 + len(route.y) / 2, scale=2 + quadratic / 2)
    found = post.summary(draws=4000, random_seed=0)["amplitude"].loc["noise", ["lower", "upper"]]
    np.testing.assert_allclose(found, SIGMA * np.sqrt(scale.interval(0.95)), rtol=0.02)
