"""Held-out rows and binned integrals: their digits, their growth, their progress and Ctrl-C."""

import io
import signal
import threading
import time
import tracemalloc

import mpmath as mp
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import pmgp
from pmgp.posterior import execution
from tests.oracle import Kernels, Oracle

C, K = pm.gp.cov, Kernels()
RNG = np.random.default_rng(9)
KERNEL = K.radial("Matern52", 1.0)


@pytest.mark.parametrize(
    "groups",
    [
        np.arange(240) // 8,
        RNG.integers(0, 60, 240),
        np.arange(240) // 120,
        np.arange(240) % 200 // 150,
    ],
    ids=["runs", "scattered", "halves", "large and small"],
)
@pytest.mark.parametrize("scale_prior", [None, (3.0, 2.0)])
def test_groups_left_out_on_the_state_space_solver(groups, scale_prior):
    t = np.sort(RNG.uniform(0, 30, 240)).round(1)
    y, sigma, order = (
        np.sin(t) + 0.3 * RNG.normal(size=240),
        RNG.uniform(0.2, 0.4, 240),
        RNG.permutation(240),
    )
    t, y, groups, seen = t[order], y[order], groups[order], np.arange(240) != 17
    with pytest.warns(pmgp.MissingDataWarning):
        post = pmgp.ConjugateGP(cov_func=KERNEL.pymc).condition(
            t, np.where(seen, y, np.nan), sigma, scale_prior=scale_prior
        )
    found, oracle = post.leave_one_out(groups).squeeze(), Oracle(KERNEL, t[:, None], y, sigma)
    assert post.solver == "state_space"
    assert np.isnan(found["mean"][17])
    for label in np.unique(groups[seen]):
        rows, rest = (np.flatnonzero(seen & each) for each in (groups == label, groups != label))
        mean, covariance = oracle.predict_rows(rows, rest)
        law = stats.multivariate_normal(mean, covariance)
        if scale_prior:
            df = 6 + len(rest)
            factor = (4 + y[rest] @ np.linalg.solve(oracle.K[np.ix_(rest, rest)], y[rest])) / df
            law = stats.multivariate_t(mean, covariance * factor, df)
            covariance = covariance * factor * df / (df - 2)
        assert_allclose(found["mean"][rows], mean, atol=1e-9)
        assert_allclose(found["sd"][rows] ** 2, np.diag(covariance), rtol=1e-9)
        assert found["log_density"].sel(group=label) == pytest.approx(law.logpdf(y[rows]), rel=1e-9)


@pytest.mark.parametrize(
    "kernel",
    [
        KERNEL.pymc,
        C.Matern12(1, ls=2) * C.Cosine(1, ls=3),
        pmgp.cov.Brownian(1, origin=-3.0),
        KERNEL.pymc + 100 * C.Linear(1, 0.0),
    ],
)
def test_binned_integrals_on_the_state_space_solver(kernel):
    t = RNG.uniform(0, 20, 60).round(1)
    edges = np.sort(np.r_[-2, t[:12], RNG.uniform(0, 20, 20), 23])
    lower, upper = np.r_[edges[:-1], 0, 9, 5, 5], np.r_[edges[1:], 20, 2, 5, 5 + 1e-3]
    found, expected = (
        pmgp.ConjugateGP(cov_func=kernel, solver=solver)
        .condition(t, np.sin(t), 0.3)
        .integral(lower, upper)
        for solver in ("auto", "dense")
    )
    assert_allclose(found.to_dataarray(), expected.to_dataarray(), rtol=1e-7, atol=1e-10)


def test_groups_and_bins_take_memory_in_proportion_to_the_rows():
    # One entry for each pair of a row and a group would take 1.3 GB.
    t = np.arange(40_000) / 10
    post = pmgp.ConjugateGP(cov_func=KERNEL.pymc).condition(t, np.sin(t), 0.3)
    near = pmgp.ConjugateGP(cov_func=KERNEL.pymc, solver="dense").condition(
        t[:300], np.sin(t[:300]), 0.3
    )
    tracemalloc.start()
    try:
        held, halves = post.leave_one_out(t // 1), post.leave_one_out(t // 2000)
        bins = post.integral(t[:-10:10], t[10::10])
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()
    assert_allclose(held["sd"][..., :50], near.leave_one_out(t[:300] // 1)["sd"][..., :50])
    assert_allclose(halves["sd"][..., :50], np.sqrt(1.09))
    assert_allclose(bins["sd"][:5], near.integral(t[:50:10], t[10:60:10])["sd"])


@pytest.mark.parametrize("spend", [1e2, 2e3, 5e4])
@pytest.mark.parametrize("rough", [0.0, 1.0])
def test_held_out_rows_keep_their_digits_at_high_leverage(spend, rough):
    n, t = 14, np.arange(14.0)
    X = np.column_stack([t, np.ones(n), spend * (t == 7)])
    y = X @ [0.1, 1, 2 / spend] + 0.3 * RNG.normal(size=n)
    kernel = pmgp.cov.Features(3, None, 1e8) + rough * C.Matern12(3, ls=2, active_dims=[0])
    post = pmgp.ConjugateGP(cov_func=kernel).condition(X, y, 0.3)
    with mp.workdps(60):
        Z, rest = (
            mp.matrix(X.tolist()),
            rough * np.exp(-np.abs(t[:, None] - t) / 2) + 0.09 * np.eye(n),
        )
        P = (10**8 * Z * Z.T + mp.matrix(rest.tolist())) ** -1
        solved = P * mp.matrix(y.tolist())

        def density(start, stop):
            block, own = P[start:stop, start:stop], solved[start:stop, 0]
            return float(mp.log(mp.det(block / 2 / mp.pi)) - (own.T * block**-1 * own)[0]) / 2

        rows, pairs = ([density(i, i + size) for i in range(0, n, size)] for size in (1, 2))
    assert_allclose(pmgp.loo(post).elpd_i, rows, rtol=1e-6)
    assert_allclose(pmgp.loo(post, t // 2).elpd_i, pairs, rtol=1e-6)


@pytest.fixture(scope="module")
def slow():
    """A posterior whose every job takes minutes."""
    t = np.arange(20_000) / 10
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=C.Matern52(1, ls=pm.HalfNormal("ls")))
        gp.marginal_likelihood("y", t, np.sin(t), 0.3)
    jobs = {
        "band": lambda post, **options: post.band(t[:100], **options),
        "draw": lambda post, **options: post.draw(t[:10], **options),
        "integral": lambda post, **options: post.integral(0, 5, **options),
        "evidence": lambda post, **options: post.log_evidence(**options),
    }
    for job in jobs.values():
        job(gp.posterior(xr.Dataset({"ls": (("chain", "draw"), [[1.0, 2]])})))
    return gp.posterior(xr.Dataset({"ls": (("chain", "draw"), [np.linspace(1, 2, 10**5)])})), jobs


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="It sends itself SIGINT.")
@pytest.mark.parametrize("name", ["band", "draw", "integral", "evidence"])
def test_slow_work_shows_progress_and_stops_at_ctrl_c(slow, name, monkeypatch):
    (post, jobs), before, shown = slow, set(threading.enumerate()), name != "evidence"
    monkeypatch.setattr(execution, "_PATIENCE_SECONDS", 0.0)
    monkeypatch.setattr("pymc.progress_bar.rich_progress.stderr", out := io.StringIO())
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    start = time.monotonic()
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            jobs[name](post, progressbar=shown)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
    assert time.monotonic() - start < 5.5
    assert ("Conditioning" in out.getvalue()) == shown


@pytest.mark.parametrize("shown", [True, False])
def test_a_slow_first_solve_shows_progress(shown, monkeypatch):
    monkeypatch.setattr(execution, "_PATIENCE_SECONDS", 0.0)
    monkeypatch.setattr("pymc.progress_bar.rich_progress.stderr", out := io.StringIO())

    def slow_mean(X):
        time.sleep(0.02)
        return X[:, 0]

    gp = pmgp.ConjugateGP(mean_func=slow_mean, cov_func=KERNEL.pymc)
    gp.condition([0.0, 1], [0, 1], 0.3, progressbar=shown)
    assert ("100%" in out.getvalue()) == shown
