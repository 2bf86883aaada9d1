"""False-alarm rates and power of `compare_bands`, and the coverage of simultaneous bands.

    python benchmarks/calibration.py [--repeats 200] [--only alarms|power|simultaneous]

The curves that are judged come from NumPy and the formulas, not from pmgp. The exit status is 1
if a target is missed.
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from scipy import signal

import pmgp

Array = np.ndarray

CHAINS, DRAWS, POINTS, SIGMA = 4, 1000, 30, 0.3
X = np.sort(np.random.default_rng(0).uniform(0, 10, 30))
Y = np.sin(X) + SIGMA * np.random.default_rng(1).normal(size=30)
XNEW = np.linspace(0, 10, POINTS)
LENGTHS = np.geomspace(0.5, 4, 16)


@cache
def exact(ls: float) -> tuple[Array, Array]:
    """Return the posterior mean at XNEW and a factor of its covariance, for Matérn-3/2."""

    def kernel(a: Array, b: Array) -> Array:
        s = np.sqrt(3) * np.abs(a[:, None] - b) / ls
        return (1 + s) * np.exp(-s)

    weights = np.linalg.solve(kernel(X, X) + SIGMA**2 * np.eye(len(X)), kernel(X, XNEW))
    return Y @ weights, np.linalg.cholesky(kernel(XNEW, XNEW) - kernel(XNEW, X) @ weights)


def posterior(lengths: Array | float) -> pmgp.Posterior:
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=pm.LogNormal("ls")))
        gp.marginal_likelihood("y", X, Y, SIGMA)
    if np.ndim(lengths) == 0:
        return gp.posterior({"ls": lengths})
    return gp.posterior(xr.Dataset({"ls": (("chain", "draw"), lengths)}))


def chains(rng: np.random.Generator, rho: float, shape: tuple[int, ...]) -> Array:
    """Return stationary standard normal chains with autocorrelation `rho` along the second axis."""
    steps = rng.normal(size=shape)
    steps[:, 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], steps, axis=1)


def sticky(rng: np.random.Generator, rho: float, shape: tuple[int, int]) -> Array:
    """Return chains of places in LENGTHS that stay put with probability `rho`."""
    moved = np.where(rng.random(shape) < rho, 0, np.arange(shape[1]))
    fresh = rng.integers(len(LENGTHS), size=shape)
    return np.take_along_axis(fresh, np.maximum.accumulate(moved, axis=1), axis=1)


def mixed_curves(places: Array, normals: Array) -> Array:
    curves = np.empty_like(normals)
    for place, (mean, factor) in enumerate(map(exact, LENGTHS)):
        curves[places == place] = mean + normals[places == place] @ factor.T
    return curves


type Case = Callable[[np.random.Generator], tuple[pmgp.Posterior, Array]]


def fixed_case(rho: float = 0.0, width: float = 1.0, shift: float = 0.0) -> Case:
    post, (mean, factor) = posterior(1.5), exact(1.5)
    moved = shift * np.linalg.norm(factor, axis=1) * (np.arange(POINTS) * 10 // POINTS == 4)
    shape = CHAINS, DRAWS, POINTS
    return lambda rng: (post, mean + moved + width * chains(rng, rho, shape) @ factor.T)


def mixed_case(rng: np.random.Generator) -> tuple[pmgp.Posterior, Array]:
    """Give each side its own chains of lengthscales, the analytic side short ones."""
    post = posterior(LENGTHS[sticky(rng, 0.5, (CHAINS, 100))])
    normals = rng.normal(size=(CHAINS, DRAWS, POINTS))
    return post, mixed_curves(sticky(rng, 0.5, (CHAINS, DRAWS)), normals)


def rates(cases: dict[str, Case], repeats: int, least: float, most: float) -> bool:
    print(f"\n{'draws':<44}{'agree':>8}{'differ':>8}{'undecided':>11}  target for differ")
    met = True
    for name, case in cases.items():
        verdicts = Counter(
            pmgp.compare_bands(*case(np.random.default_rng(seed)), XNEW, progressbar=False).verdict
            for seed in range(repeats)
        )
        agree, differ, undecided = (verdicts[v] / repeats for v in ("agree", "differ", "undecided"))
        met &= least <= differ <= most
        shown = f"{agree:>8.1%}{differ:>8.1%}{undecided:>11.1%}"
        print(f"{name:<44}{shown}  {least:.0%} to {most:.0%}", flush=True)
    return met


def alarms(repeats: int) -> bool:
    cases = {
        "right, independent": fixed_case(),
        "right, autocorrelation 0.8": fixed_case(rho=0.8),
        "right, Monte Carlo error on both sides": mixed_case,
    }
    return rates(cases, repeats, 0, 0.05)


def power(repeats: int) -> bool:
    cases = {
        "sampled band 15% too narrow": fixed_case(width=0.85),
        "analytic band 15% too narrow": fixed_case(width=1 / 0.85),
        "shifted 0.25 sd over a tenth of the range": fixed_case(shift=0.25),
    }
    return rates(cases, repeats, 0.9, 1)


def simultaneous(repeats: int) -> bool:
    rng, count, met = np.random.default_rng(0), 100_000, True
    normals, (mean, factor) = rng.normal(size=(count, POINTS)), exact(1.5)
    places = rng.integers(len(LENGTHS), size=count)
    cases: dict[str, Any] = {
        "fixed": (posterior(1.5), mean + normals @ factor.T),
        "mixed": (posterior(LENGTHS[None]), mixed_curves(places, normals)),
    }

    def held(band: xr.Dataset, curves: Array) -> float:
        return np.all((band["lower"].data <= curves) & (curves <= band["upper"].data), 1).mean()

    print(f"\nShare of {count:,} curves wholly inside a 95% band (target 94% to 96%), 20 seeds")
    for name, (post, curves) in cases.items():
        print(f"{name + ', a pointwise band':<44}{held(post.band(XNEW), curves):>8.1%}")
        for shape in ("pointwise", "constant"):
            options = {"simultaneous": True, "shape": shape, "progressbar": False}
            shares = [held(post.band(XNEW, random_seed=i, **options), curves) for i in range(20)]
            met &= min(shares) >= 0.94 and max(shares) <= 0.96
            print(f"{f'{name}, simultaneous, {shape}':<44}{min(shares):>8.1%} to {max(shares):.1%}")
    return met


if __name__ == "__main__":
    studies = {study.__name__: study for study in (alarms, power, simultaneous)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--only", choices=studies)
    arguments = parser.parse_args()
    print(f"{arguments.repeats} repeats of {CHAINS} × {DRAWS:,} draws at {POINTS} points")
    chosen = [studies[arguments.only]] if arguments.only else studies.values()
    sys.exit(int(not all([study(arguments.repeats) for study in chosen])))
