"""A fitted GP inside an optimiser, against BoTorch, and inside a calibration.

BoTorch runs in an environment of its own. Set BOTORCH_PYTHON to that environment's interpreter.
"""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.stats import qmc

import pmgp
from benchmarks.harness import Row, agree, best_times, duration, speed_up


def expected_improvement() -> Iterator[Row]:
    X = qmc.LatinHypercube(6, rng=0).random(200)
    y = np.sin(3 * X[:, 0] + X[:, 1]) + X[:, 2] * X[:, 3] - (X[:, 4] - X[:, 5]) ** 2
    ls, variance, sigma, at = np.linspace(0.5, 1.5, 6), 1.3, 0.05, 0.9 * X[y.argmax()] + 0.05
    post = pmgp.ConjugateGP(cov_func=variance * pm.gp.cov.Matern52(6, ls)).condition(X, y, sigma)
    x = pt.tensor("x", dtype="float64", shape=(6,))
    mean, spread = post.as_tensor(x, diag=True)
    sd = pt.sqrt(spread[0])
    z = (mean[0] - y.max()) / sd
    gain = sd * (z * pt.erfc(-z / np.sqrt(2)) / 2 + pt.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))
    function = pytensor.function([x], [gain, pt.grad(gain, x)])
    [ours], work = best_times(lambda: function(at)), "Expected improvement and its gradient"
    work += " at one point, 200 runs in 6 inputs"
    if "BOTORCH_PYTHON" not in os.environ:
        yield Row(work, duration(ours), "BoTorch: set BOTORCH_PYTHON")
        return
    problem = {"X": X, "y": y, "ls": ls, "variance": variance, "noise": sigma**2, "at": at}
    peer = subprocess.run(
        [os.environ["BOTORCH_PYTHON"], "-I", str(Path(__file__).with_name("botorch_peer.py"))],
        input=json.dumps({name: np.asarray(each).tolist() for name, each in problem.items()}),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    found = json.loads(peer.stdout)
    agree(function(at), [found["value"], found["gradient"]], 1e-6)
    yield speed_up(work, ours, f"BoTorch {found['version']}", found["seconds"], 2)


def _simulator(t: np.ndarray, rate: np.ndarray) -> np.ndarray:
    return np.exp(-rate * t) * np.cos(3 * t * np.sqrt(rate))


def calibration_coverage(simulations: int = 100) -> Iterator[Row]:
    """Each simulation has its own true input and noise. The measurements are the simulator's."""
    rng, times = np.random.default_rng(0), np.linspace(0.2, 1.8, 8)
    runs = qmc.scale(qmc.LatinHypercube(2, rng=rng).random(40), [0, 0.3], [2, 2])
    with pm.Model():
        kernel = pm.HalfNormal("eta") ** 2 * pm.gp.cov.Matern52(2, pm.LogNormal("ls", shape=2))
        gp = pmgp.ConjugateGP(cov_func=kernel)
        gp.marginal_likelihood("y", runs, _simulator(*runs.T), 1e-4)
        post = gp.posterior(pmgp.sample(random_seed=1, progressbar=False))
    with pm.Model() as model:
        rate = pm.Uniform("rate", 0.3, 2)
        mean, covariance = post.as_tensor({"x0": times, "x1": rate}, draws=20)
        measured = pm.Data("measured", np.zeros(8))
        pm.MvNormal("z", mean, covariance + 0.02**2 * np.eye(8), observed=measured)
    rates, start = np.linspace(0.35, 1.95, 33), pytensor.shared(np.float64(1))
    scan = post.predict(pm.math.cartesian(times, rates))["mean"].to_numpy().reshape(8, -1).T
    compiled = nutpie.compile_pymc_model(model, initial_points={"rate": start})
    covered, errors = 0, []
    for seed, truth in enumerate(rng.uniform(0.3, 2, simulations)):
        values = rng.normal(_simulator(times, truth), 0.02)
        start.set_value(rates[np.sum((scan - values) ** 2, axis=1).argmin()])
        own = compiled.with_data(measured=values)
        trace = nutpie.sample(own, draws=500, tune=200, chains=1, seed=seed, progress_bar=False)
        draws = trace.posterior["rate"].to_numpy()
        covered += np.quantile(draws, 0.025) < truth < np.quantile(draws, 0.975)
        errors.append(draws.mean() - truth)
    yield Row(
        f"Calibration by NUTS through an emulator of 40 runs, {simulations} simulations",
        f"the 95% interval held {covered}; RMSE {np.sqrt(np.mean(np.square(errors))):.3f}",
    )
