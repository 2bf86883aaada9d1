"""Simulation-based calibration of the whole path: the prior, NUTS, and the closed form for f.

    python benchmarks/sbc.py [--repeats 200]

Each repeat draws hyperparameters, f and y from the prior in NumPy, samples the hyperparameters
with nutpie, draws f with `Posterior.draw`, and ranks the true values among the draws. The ranks
are uniform if every step is right (Talts, Betancourt, Simpson, Vehtari and Gelman). A control
ranks f among draws that are too narrow, and must fail. The exit status is 1 if either does not.
"""

from __future__ import annotations

import argparse
import sys

import numpy as np
import nutpie
import pymc as pm
import xarray as xr
from scipy import stats

import pmgp

Array = np.ndarray

X = np.sort(np.random.default_rng(0).uniform(0, 10, 30))
XNEW = np.array([X[10], 5.0, 5.5, 11.0])
# Each hyperparameter is log-normal, with this median and this sd of its logarithm.
PRIORS = {"ls": (2.0, 0.5), "eta": (1.0, 0.5), "sigma": (0.3, 0.5)}
KEPT, THIN, BINS, LEVEL = 99, 5, 10, 0.01
CONTROL = "control: f(5), draws 30% too narrow"


def simulate(rng: np.random.Generator) -> tuple[dict[str, float], Array, Array]:
    """Return hyperparameters, f at XNEW, and y."""
    true = {name: rng.lognormal(np.log(median), sd) for name, (median, sd) in PRIORS.items()}
    both = np.r_[X, XNEW]
    s = np.sqrt(3) * np.abs(both[:, None] - both) / true["ls"]
    f = rng.multivariate_normal(0 * both, true["eta"] ** 2 * (1 + s) * np.exp(-s), method="eigh")
    return true, f[len(X) :], f[: len(X)] + true["sigma"] * rng.normal(size=len(X))


def summaries(f: Array) -> dict[str, Array]:
    """Return f at each point, and two values that depend on its joint law."""
    points = {f"f({x:.3g})": f[..., place] for place, x in enumerate(XNEW)}
    return points | {"f(5.5) − f(5)": f[..., 2] - f[..., 1], "largest f": f.max(axis=-1)}


def main(repeats: int) -> bool:
    with pm.Model() as model:
        ls, eta, sigma = (pm.LogNormal(k, np.log(median), sd) for k, (median, sd) in PRIORS.items())
        gp = pmgp.ConjugateGP(cov_func=eta**2 * pm.gp.cov.Matern32(1, ls=ls))
        gp.marginal_likelihood("y", X, pm.Data("data", np.sin(X)), sigma)
    # One compiled model serves every data set.
    compiled, ranks, divergences = nutpie.compile_pymc_model(model), [], 0
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        true, f, y = simulate(rng)
        options = {"draws": KEPT * THIN, "tune": 300, "chains": 1, "seed": seed + 1}
        trace = nutpie.sample(compiled.with_data(data=y), progress_bar=False, **options)
        divergences += int(trace["sample_stats"]["diverging"].sum())
        draws = trace["posterior"].to_dataset()[list(PRIORS)].isel(draw=slice(None, None, THIN))
        source = xr.DataTree.from_dict(
            {"posterior": draws, "observed_data": xr.Dataset({"y": ("row", y)})}
        )
        curves = gp.posterior(source).draw(XNEW, random_seed=rng, progressbar=False).to_numpy()[0]
        found = {name: draws[name].to_numpy() for name in PRIORS} | summaries(curves)
        found[CONTROL] = 0.7 * curves[:, 1] + 0.3 * curves[:, 1].mean()
        truth = true | summaries(f) | {CONTROL: f[1]}
        ranks.append({name: np.sum(found[name] < truth[name]) for name in truth})
    limit, met = LEVEL / (len(ranks[0]) - 1), True
    print(f"{repeats} data sets, {divergences} divergences. Ranks in {BINS} bins, and a χ² test:")
    for name in ranks[0]:
        counts = np.bincount([each[name] * BINS // (KEPT + 1) for each in ranks], minlength=BINS)
        p_value = stats.chisquare(counts).pvalue
        met &= (p_value > limit) != (name == CONTROL)
        verdict = "uniform" if p_value > limit else "not uniform"
        print(f"{name:<38}{''.join(f'{n:>4}' for n in counts)}   p = {p_value:<8.2g}{verdict}")
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=200)
    sys.exit(int(not main(parser.parse_args().repeats)))
