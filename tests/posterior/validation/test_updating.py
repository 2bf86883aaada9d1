import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import pmgp
from pmgp.cov import ByGroup, Term
from tests.oracle import Kernels, Oracle
from tests.solvers.routes import ROUTES

SIGMA = 0.3
M32 = pm.gp.cov.Matern32


@pytest.mark.parametrize("name", ROUTES)
def test_an_update_matches_numpy_on_every_route(name):
    route = ROUTES[name]
    kernel, X, y = route.kernel(), route.X, route.y
    before = route.gp(kernel).condition(X[:-4], y[:-4], SIGMA)
    post, oracle = before.update(X[-4:], y[-4:]), Oracle(kernel, X, y, SIGMA)
    assert post.solver == route.solver and before.data.size == len(y) - 4
    mean, covariance = oracle.predict(route.Xnew)
    found = post.predict(route.Xnew)
    np.testing.assert_allclose(found["mean"], mean, rtol=0, atol=1e-8)
    np.testing.assert_allclose(found["sd"] ** 2, np.diag(covariance), rtol=0, atol=1e-8)
    np.testing.assert_allclose(post.log_evidence(), oracle.log_evidence(), rtol=0, atol=1e-8)


@settings(max_examples=10)
@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.booleans())
def test_rows_may_come_in_any_batches_with_their_own_noise(sizes, student):
    rng, ends = np.random.default_rng(sum(sizes)), np.cumsum(sizes)
    X, y, sd = rng.uniform(0.1, 3, (3, ends[-1]))
    sd[: ends[0]] = SIGMA
    gp, options = (
        pmgp.ConjugateGP(cov_func=M32(1, 1.0)),
        {"scale_prior": (3, 2) if student else None},
    )
    post = gp.condition(X[: ends[0]], y[: ends[0]], SIGMA, **options)
    for rows in map(slice, ends[:-1], ends[1:]):
        post = post.update(X[rows], y[rows], sigma_new=sd[rows])
    xr.testing.assert_allclose(post.band([1, 4]), gp.condition(X, y, sd, **options).band([1, 4]))
    with pytest.raises(ValueError, match="Pass sigma_new="):
        post.update([1.0], [1.0])


def test_dates_new_groups_views_and_row_labels_carry_on():
    days = pd.date_range("2024-03-28", periods=9, tz="Europe/Paris")
    frame = pd.DataFrame({"day": days, "shop": list("abababcca"), "y": np.sin(np.arange(9.0))})
    kernel = Term(M32(1, 3.0), "day") + ByGroup(Term(M32(1, 2.0), "day"), "shop")
    gp, old, new = pmgp.ConjugateGP(cov_func=kernel, time_unit="D"), frame[:6], frame[6:]
    before, whole = gp.condition(old, old["y"], SIGMA), gp.condition(frame, frame["y"], SIGMA)
    with pytest.raises(ValueError, match=r"new group\(s\) 'c'.*new_groups=True"):
        before.update(new, new["y"])
    post = before.update(new, new["y"], new_groups=True)
    xr.testing.assert_identical(post.data, whole.data)
    xr.testing.assert_allclose(post.group("c").band(days), whole.group("c").band(days))
    xr.testing.assert_allclose(*(x.leave_one_out(frame["shop"][::-1]) for x in (post, whole)))
    part = before.component("day", center=True).update(new, new["y"], new_groups=True)
    xr.testing.assert_allclose(part.band(days), whole.component("day", center=True).band(days))


def test_rows_that_it_already_has_are_refused_unless_they_are_true_repeats():
    frame = pd.DataFrame({"t": [0, 1, 2, 3], "y": [1, 2, 2, 0]}, index=list("abcd"))
    gp = pmgp.ConjugateGP(cov_func=Term(M32(1, 1.0), "t"))
    post = gp.condition(frame[:3], frame["y"][:3], SIGMA)
    with pytest.raises(ValueError, match=r"2 of the 3 new rows.*'b', 'c'.*repeats=True"):
        post.update(frame[1:], frame["y"][1:])
    both = pd.concat([frame[:3], frame[1:]], ignore_index=True)
    twice = post.update(frame[1:], frame["y"][1:], repeats=True)
    assert twice.log_evidence() == pytest.approx(
        gp.condition(both, both["y"], SIGMA).log_evidence()
    )
    assert post.update({"t": [0, 5]}, [2, 1]).data.size == 5


def test_a_batch_with_no_observation_changes_nothing_but_warns():
    post = pmgp.ConjugateGP(cov_func=M32(1, 1.0)).condition([0, 1], [1, 2], SIGMA)
    with pytest.warns(pmgp.MissingDataWarning, match="1 of the 1"):
        xr.testing.assert_allclose(post.update([2], [np.nan]).band([2]), post.band([2]))


def test_a_named_solver_gives_way_when_the_new_rows_spoil_its_grid():
    route = ROUTES["even steps"]
    gp = pmgp.ConjugateGP(cov_func=route.kernel().pymc, solver="toeplitz")
    post = gp.condition(route.X, route.y, SIGMA).update([np.pi], [0.0])
    oracle = Oracle(route.kernel(), np.vstack([route.X, [np.pi]]), [*route.y, 0.0], SIGMA)
    np.testing.assert_allclose(post.log_evidence(), oracle.log_evidence())


def test_rows_that_cannot_be_added_are_refused_with_the_cause():
    X, y, gp = np.arange(4.0), np.ones(4), pmgp.ConjugateGP(cov_func=M32(1, 1.0))
    post = gp.condition(X, y, SIGMA)
    by_group = ByGroup(pm.gp.cov.Constant(1.0), "g", amplitude={"a": 1, "b": 2})
    grouped = pmgp.ConjugateGP(cov_func=by_group).condition({"g": list("abab")}, y, SIGMA)
    for call, message in [
        (lambda: post.update([5, 6], [1]), "X has 2 rows but y has 1"),
        (lambda: post.update([np.nan], [1]), "NaN"),
        (lambda: post.update([5], [np.inf]), "infinity"),
        (lambda: post.update([5, 6], np.ones((3, 2))), "3 replicate"),
        (lambda: post.update(pd.Series([5, 6]), pd.Series([1, 2], [1, 0])), "different orders"),
        (lambda: gp.condition(X, y, np.eye(4)).update([5], [1]), "sigma holds values for the rows"),
        (lambda: gp.condition(X, y, 0).update([1.0], [2]), "same inputs and different values"),
        (lambda: grouped.update({"g": ["c"]}, [1], new_groups=True), "each known one only"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


class Gridded:
    """Exact posteriors of a lengthscale and a noise sd on a grid, and draws from them."""

    lengths, sds = (
        x.ravel() for x in np.meshgrid(np.geomspace(0.3, 6, 20), np.geomspace(0.1, 1, 20))
    )
    X = np.arange(40.0)[:, None] / 4
    y = np.sin(X[:, 0]) + SIGMA * np.random.default_rng(3).standard_normal(40)

    @classmethod
    def oracles(cls, rows):
        kernels = (Kernels().radial("Matern32", each) for each in cls.lengths)
        return [
            Oracle(k, cls.X[rows], cls.y[rows], sd) for k, sd in zip(kernels, cls.sds, strict=True)
        ]

    @classmethod
    def weights(cls, rows):
        return special.softmax([each.log_evidence() for each in cls.oracles(rows)])

    @classmethod
    def fit(cls, rows, count=400):
        rng = np.random.default_rng(0)
        picks = rng.choice(len(cls.sds), count, p=cls.weights(rows))
        with pm.Model():
            gp = pmgp.ConjugateGP(cov_func=M32(1, pm.HalfNormal("ls")))
            sigma = pm.HalfNormal("sigma")
            gp.marginal_likelihood("y", pm.Data("X", cls.X[rows]), cls.y[rows], sigma)
        values = {"ls": cls.lengths, "sigma": cls.sds}
        # A trace is never tied, as a grid is.
        trace = {k: v[picks] * rng.lognormal(0, 1e-4, count) for k, v in values.items()}
        dims = "chain", "draw"
        return gp.posterior(
            xr.Dataset({k: (dims, v.reshape(2, -1)) for k, v in trace.items()})
        ), sigma


@pytest.fixture(scope="module")
def sampled():
    return Gridded.fit(slice(28))


def test_over_draws_an_update_agrees_with_the_exact_refit_and_not_with_stale_draws(sampled):
    post = sampled[0].update(Gridded.X[28:], Gridded.y[28:])
    found = post.predict([10.5], per_draw=True)["sd"].values.ravel()
    exact = np.array(
        [x.predict(np.array([[10.5]]))[1].item() ** 0.5 for x in Gridded.oracles(slice(40))]
    )
    refit, stale = Gridded.weights(slice(40)), Gridded.weights(slice(28))
    error = np.sqrt(refit @ (exact - refit @ exact) ** 2 / 200)
    assert abs(found.mean() - refit @ exact) < 2 * error < abs(found.mean() - stale @ exact) / 2
    assert "reweighted" in repr(post)


def test_updates_in_turn_and_through_a_file_equal_one_update(sampled, tmp_path):
    (post, sigma), X, y = sampled, Gridded.X, Gridded.y
    post.update(X[28:33], y[28:33], sigma_new=2 * sigma).save(tmp_path / "post.pkl")
    twice = pmgp.load(tmp_path / "post.pkl").update(X[33:], y[33:], sigma_new=2 * sigma)
    once = post.update(X[28:], y[28:], sigma_new=2 * sigma)
    xr.testing.assert_allclose(twice.log_evidence(), once.log_evidence())
    with pytest.raises(ValueError, match="update has resampled the draws"):
        once.predict([1.0], noise=True, sigma_new=np.ones((2, 200, 1)))


@pytest.mark.filterwarnings("ignore::pmgp.MissingDataWarning")
@pytest.mark.parametrize("times", [[12.0, 11.0], [12.0, 3.3]], ids=["after", "among"])
def test_draws_are_repeated_by_the_new_rows_evidence_wherever_they_lie(times):
    X, sds = np.r_[Gridded.X[::-2, 0], times][:, None], np.linspace(0.25, 0.5, 200)
    Y = np.array([np.sin(X[:, 0]), np.cos(X[:, 0])])
    Y[0, 3] = np.nan
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=M32(1, 2.0))
        gp.marginal_likelihood("y", X[:-2], Y[:, :-2], pm.HalfNormal("sigma"), scale_prior=(3, 2))
    post = gp.posterior(xr.Dataset({"sigma": ("draw", sds)})).update(times, Y[:, -2:])

    def evidence(sd, rows):
        seen = [np.flatnonzero(~np.isnan(y[rows])) for y in Y]
        kernel = Kernels().radial("Matern32", 2.0)
        oracles = (Oracle(kernel, X[own], y[own], sd) for own, y in zip(seen, Y, strict=True))
        return sum(each.student_evidence(3, 2) for each in oracles)

    before, after = (np.array([evidence(sd, slice(end)) for sd in sds]) for end in (-2, None))
    picked = np.abs(post.log_evidence().values.reshape(-1, 1) - after).argmin(axis=1)
    expected = 200 * special.softmax(array_stats.psislw(before - after)[0])
    assert np.abs(np.cumsum(np.bincount(picked, minlength=200) - expected)).max() <= 0.5
    assert np.abs(np.cumsum(1 - expected)).max() > 2


def test_a_long_series_is_updated_as_if_it_were_fitted_whole():
    t, gp = np.arange(10_100) / 10, pmgp.ConjugateGP(cov_func=M32(1, 2.0))
    post = gp.condition(t[:-50], np.sin(t[:-50]), SIGMA).update(t[-50:], np.sin(t[-50:]))
    xr.testing.assert_allclose(post.band([1012]), gp.condition(t, np.sin(t), SIGMA).band([1012]))
    assert post.explain().startswith("state_space")


def test_rows_that_contradict_the_fit_ask_for_a_refit(sampled):
    wild = 3 * np.random.default_rng(1).standard_normal(12)
    with pytest.raises(pmgp.RefitNeededError, match="refit"):
        sampled[0].update(Gridded.X[28:], wild)
