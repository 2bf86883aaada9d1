"""Simulation-based calibration of `pmgp.sample`: a GP and group effects, under three likelihoods.

Each repeat draws everything from the prior in NumPy, and ranks the truth among thinned draws. The
ranks are uniform if every step is right (Talts, Betancourt, Simpson, Vehtari and Gelman).
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pymc as pm
from scipy import special, stats

import pmgp
from benchmarks.harness import Row

_REPEATS, _KEPT, _BINS = 100, 49, 5
X, GROUP = np.linspace(0, 10, 40), np.arange(40) % 4
FAMILIES = {
    "normal": (lambda eta, rng: rng.normal(eta, 0.3), lambda eta: pm.Normal.dist(eta, 0.3)),
    "Poisson": (
        lambda eta, rng: rng.poisson(np.exp(1 + eta)),
        lambda eta: pm.Poisson.dist(pm.math.exp(1 + eta)),
    ),
    "binary": (
        lambda eta, rng: rng.binomial(1, special.expit(eta)),
        lambda eta: pm.Bernoulli.dist(logit_p=eta),
    ),
}


def _ranks(family: str, rng: np.random.Generator) -> tuple[list[int], str]:
    simulate, likelihood = FAMILIES[family]
    ell, amplitude = rng.lognormal([0.7, -0.3], 0.4)
    s, effects = np.sqrt(3) * abs(X[:, None] - X) / ell, rng.normal(0, 0.5, 4)
    f = rng.multivariate_normal(0 * X, amplitude**2 * (1 + s) * np.exp(-s), method="eigh")
    with pm.Model() as model:
        shape = pm.gp.cov.Matern32(1, pm.LogNormal("ell", 0.7, 0.4))
        gp = pmgp.LatentGP(cov_func=pm.LogNormal("amplitude", -0.3, 0.4) ** 2 * shape)
        eta = gp.prior("f", X) + pm.Normal("effects", 0, 0.5, shape=4)[GROUP]
        model.register_rv(likelihood(eta), "y", observed=simulate(f + effects[GROUP], rng))
        found = pmgp.sample(_KEPT, chains=1, random_seed=rng, progressbar=False).posterior
    draws = found["ell"], found["amplitude"], found["f"][..., 20], found["effects"][..., 0]
    truths = ell, amplitude, f[20], effects[0]
    return [int((x < truth).sum()) for x, truth in zip(draws, truths, strict=True)], found.sampler


def sample_calibration() -> Iterator[Row]:
    for family in FAMILIES:
        rng = np.random.default_rng(0)
        ranks, samplers = zip(*(_ranks(family, rng) for _ in range(_REPEATS)), strict=True)
        bins = np.transpose(ranks) * _BINS // (_KEPT + 1)
        p = [stats.chisquare(np.bincount(each, minlength=_BINS)).pvalue for each in bins]
        shown = ", ".join(f"{each:.2f}" for each in p)
        yield Row(f"Calibration, {family}", f"p = {shown}; {dict(Counter(samplers))}", "uniform")
        assert min(p) > 0.001, "The ranks are not uniform."
