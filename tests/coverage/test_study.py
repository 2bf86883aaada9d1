"""Coverage studies against the exact coverage and NumPy refits, on each kind of executor."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pmgp
from pmgp.coverage import FailedReplicateWarning, _refits
from pmgp.coverage._replicates import Design
from tests.oracle import QUICK, Kernels, Oracle

KERNEL = Kernels().radial("Matern32", 1.5)
GP = pmgp.ConjugateGP(cov_func=KERNEL.pymc)
X, XNEW = np.linspace(0, 1, 40)[:, None], np.linspace(0, 1, 5)[:, None]
QUIET = {"random_seed": 1, "progressbar": False}


def kink(X):
    return np.abs(X[:, 0] - 0.5)


def scattered(rng):
    return rng.uniform(size=(30 + rng.integers(5), 1))


def data_sets(design, count):
    """Return the data that a study with the seed 1 sees."""
    source = Design(design, kink, 0.1, None, int(np.random.default_rng(1).integers(2**63)))
    return [source.simulate(replicate)[:2] for replicate in range(count)]


def random_noise():
    with pm.Model() as model:
        sigma = pm.LogNormal("sigma", -2, 1)
        gp = pmgp.ConjugateGP(cov_func=KERNEL.pymc)
        gp.marginal_likelihood("y", X, kink(X), sigma)
        gp.conditional("f", XNEW)
    return model, gp, sigma


def log_posterior(X, y, sigma):
    return Oracle(KERNEL, X, y, sigma).log_evidence() + stats.lognorm(1, 0, np.exp(-2)).logpdf(
        sigma
    )


@pytest.mark.parametrize("simultaneous", [False, True])
def test_a_study_at_fixed_values_matches_the_exact_coverage(simultaneous):
    arguments = GP, X, kink, 0.1, XNEW, 0.8, simultaneous
    exact = pmgp.band_coverage(*arguments, true_sigma=0.12, random_seed=2)
    found = pmgp.coverage_study(*arguments, true_sigma=0.12, replicates=4000, **QUIET)
    error = np.sqrt(0.25 / 4000 + 3 * exact.get("coverage_se", 0) ** 2)
    assert np.all(abs(found["coverage"] - exact["coverage"]) < 4 * error)
    assert np.all(abs(found["bias"] - exact["bias"]) < 4 * exact["sampling_sd"] / 4000**0.5)
    assert_allclose(found["sampling_sd"], exact["sampling_sd"], rtol=0.05)
    assert_allclose(found["width"], exact["width"], rtol=0.03 if simultaneous else 1e-9)
    first = [
        found[name].values.flat[0] for name in ("coverage", "coverage_lower", "coverage_upper")
    ]
    assert_allclose(first[1:], stats.binomtest(round(4000 * first[0]), 4000).proportion_ci())


def test_a_random_design_matches_refits_in_numpy():
    found = pmgp.coverage_study(GP, scattered, kink, 0.1, XNEW, 0.7, True, replicates=12, **QUIET)
    fits = [Oracle(KERNEL, X, y, 0.1).predict(XNEW) for X, y in data_sets(scattered, 12)]
    errors = np.abs([mean - kink(XNEW) for mean, _ in fits])
    halves = stats.norm.ppf(0.85) * np.sqrt([np.diag(covariance) for _, covariance in fits])
    assert_allclose(found["sup_error"], errors.max(axis=1))
    assert_allclose(found["pointwise_coverage"], (errors <= halves).mean(axis=0))
    assert np.all(found["width"] > 2.5 * halves.mean(axis=0))


def test_map_refits_match_numpy_compile_once_and_leave_the_model_alone(monkeypatch):
    (model, gp, sigma), compiled, original = random_noise(), [], _refits.compile_graph
    monkeypatch.setattr(_refits, "compile_graph", lambda *a: compiled.append(a) or original(*a))
    options = {"refit": "map", "true_sigma": 0.1, "replicates": 10, **QUIET}
    with pytensor.config.change_flags(mode=QUICK):
        found = pmgp.coverage_study(gp, scattered, kink, sigma, XNEW, **options)
        assert len(compiled) == 1
        with ThreadPoolExecutor(2) as pool:
            pooled = pmgp.coverage_study(gp, scattered, kink, sigma, XNEW, executor=pool, **options)
    xr.testing.assert_identical(found, pooled)
    assert list(model.named_vars) == ["sigma", "y", "f"]
    for (X, y), error in zip(data_sets(scattered, 10), found["sup_error"], strict=True):
        cost = lambda sigma: -log_posterior(X, y, sigma)  # noqa: B023, E731
        best = optimize.minimize_scalar(cost, bounds=(0.01, 1)).x
        assert_allclose(
            error, abs(Oracle(KERNEL, X, y, best).predict(XNEW)[0] - kink(XNEW)).max(), 1e-3
        )


def test_sampled_refits_match_integration_over_the_noise_and_repeat_on_an_executor():
    _, gp, sigma = random_noise()
    options = {"refit": "nuts", "true_sigma": 0.1, "replicates": 2, **QUIET}
    options["sample_kwargs"] = {"draws": 300, "tune": 200, "chains": 1}
    found = pmgp.coverage_study(gp, X, kink, sigma, XNEW, **options)
    grid = np.linspace(0.04, 0.25, 60)
    for (_, y), error in zip(data_sets(X, 2), found["sup_error"], strict=True):
        mass = np.exp([log_posterior(X, y, each) for each in grid])
        means = [Oracle(KERNEL, X, y, each).predict(XNEW)[0] for each in grid]
        assert_allclose(error, abs(mass @ means / mass.sum() - kink(XNEW)).max(), atol=0.003)
    assert found["divergences"].shape == (2,)
    with ThreadPoolExecutor(1) as pool:
        pooled = pmgp.coverage_study(gp, X, kink, sigma, XNEW, executor=pool, **options)
    xr.testing.assert_identical(found, pooled)


def test_a_seed_gives_the_same_result_on_a_dask_cluster():
    distributed = pytest.importorskip("distributed")
    place = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    place["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, **place) as cluster,
        distributed.Client(cluster) as client,
    ):
        for design, count in ((lambda rng: rng.uniform(size=30), 20), (X, 1200)):
            arguments = GP, design, lambda x: abs(x - 0.5), 0.1, XNEW, 0.9, design is X
            here = pmgp.coverage_study(*arguments, replicates=count, **QUIET)
            there = pmgp.coverage_study(
                *arguments, replicates=count, executor=client.get_executor(), **QUIET
            )
            xr.testing.assert_identical(here, there)


def test_failed_replicates_are_counted_and_widen_the_interval():
    def sometimes_negative(rng):
        return rng.uniform(-0.02, 1, (20, 1))

    gp = pmgp.ConjugateGP(cov_func=pmgp.cov.Brownian(1))
    bad = np.array([X.min() < 0 for X, _ in data_sets(sometimes_negative, 16)])
    with pytest.warns(FailedReplicateWarning, match=f"{bad.sum()} of 16 replicates failed"):
        found = pmgp.coverage_study(
            gp, sometimes_negative, kink, 0.1, [0.7], replicates=16, **QUIET
        )
    assert np.array_equal(found["failed"], bad) and np.array_equal(found["sup_error"].isnull(), bad)
    assert all("origin" in reason for reason in found["failure"].values[bad])
    hits = round(found["coverage"].item() * (~bad).sum())
    assert_allclose(found["coverage_lower"], stats.binomtest(hits, 16).proportion_ci().low)
    with pytest.raises(ValueError, match=r"All 3 replicates failed.*origin"):
        pmgp.coverage_study(gp, lambda rng: -X, kink, 0.1, [0.7], replicates=3, **QUIET)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, 'Pass refit="map"'),
        ({"refit": "mle"}, "refit is 'mle'"),
        ({"refit": "map", "point": {"sigma": 1}}, "point fixes"),
        ({"refit": "map", "true_sigma": None}, "Pass true_sigma="),
        ({"refit": "map", "model": pm.Model()}, "which model lacks"),
        ({"refit": "nuts", "sample_kwargs": {"seed": 1}}, "may not hold"),
        ({"replicates": 0}, "replicates is 0"),
        ({"replicates": 10**12}, "fewer replicates"),
    ],
)
def test_a_study_that_cannot_be_run_raises(options, message):
    _, gp, sigma = random_noise()
    with pytest.raises(ValueError, match=message):
        pmgp.coverage_study(gp, X, kink, sigma, XNEW, **{"true_sigma": 0.1} | options)


def test_a_model_with_other_observations_raises():
    model, gp, sigma = random_noise()
    with model:
        pm.Normal("calibration", 0, sigma, observed=[0.1])
    with pytest.raises(ValueError, match="also observes"):
        pmgp.coverage_study(gp, X, kink, sigma, XNEW, true_sigma=0.1, refit="map")
