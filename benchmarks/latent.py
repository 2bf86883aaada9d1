"""Poisson counts near 20, 40 uneven rows to a lengthscale, and an intercept in the likelihood."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import arviz as az
import numpy as np
import pymc as pm
from scipy.special import expit

import pmgp
from benchmarks.harness import (
    Row,
    agree,
    best_times,
    cost,
    gradient_call,
    matern32,
    once,
    regression,
    series,
    speed_up,
)
from benchmarks.sampling import effective_rate, peak_memory, sample

NAMES, SEEDS, LEVEL = ["eta", "ell", "level"], (1, 2, 3), np.log(20)


def counts(n: int) -> tuple[np.ndarray, np.ndarray]:
    t, rng = series(n)[0], np.random.default_rng(1)
    prior = pmgp.ConjugateGP(cov_func=0.25 * pm.gp.cov.Matern32(1, ls=1.0)).prior_process(X=t)
    f = prior.draw(t, 1, random_seed=rng, progressbar=False).values.ravel()
    return t, rng.poisson(np.exp(LEVEL + f))


def _level() -> Any:
    return pm.Normal("level", 2.0, 2.0)


def observed(kind: type, t: np.ndarray, y: np.ndarray) -> pm.Model:
    with pm.Model() as model:
        model.gp, level = kind(cov_func=matern32()), _level()
        model.gp.observe("y", t, y, lambda f: pm.Poisson.dist(pm.math.exp(level + f)))
    return model


def fed(make: Any, t: np.ndarray, y: np.ndarray, **options: Any) -> pm.Model:
    with pm.Model() as model:
        model.gp, level = make(cov_func=matern32()), _level()
        f = model.gp.prior("f", t[:, None], **options)
        pm.Poisson("y", pm.math.exp(level + f), observed=y)
    return model


def latent_gradient() -> Iterator[Row]:
    t, y = counts(1000)
    calls = [gradient_call(fed(kind, t, y, jitter=1e-6)) for kind in (pmgp.LatentGP, pm.gp.Latent)]
    shift = np.r_[np.zeros(3), np.random.default_rng(0).normal(size=1000)]
    agree(*(call(shift) for call in calls), 1e-4)
    ours, theirs = best_times(*(lambda call=call: call(shift) for call in calls))
    yield speed_up("Gradient, `LatentGP.prior`, n = 1,000", ours, "`pm.gp.Latent`", theirs, 500)


def laplace_gradient() -> Iterator[Row]:
    n, rng = 100_000, np.random.default_rng(0)
    laplace = gradient_call(observed(pmgp.LaplaceGP, *counts(n)))
    conjugate = gradient_call(regression(pmgp.ConjugateGP, matern32, *series(n)))
    # Around the true values, by about twice the posterior's sd.
    shifts = [np.log(0.5), 0, LEVEL - 2] + 0.03 * rng.normal(size=(10, 3))
    ours, base = best_times(*(lambda c=c: [c(x) for x in shifts] for c in (laplace, conjugate)))
    yield cost("Gradient, `LaplaceGP`, n = 100,000", ours / 10, "`ConjugateGP`", base / 10, 15)


def _hilbert(size: int, t: np.ndarray, y: np.ndarray, form: str = "centered") -> pm.Model:
    # The boundary lies five lengthscales outside the data.
    options = {"m": [size], "c": 1 + 10 / np.ptp(t), "parametrization": form}
    return fed(lambda cov_func: pm.gp.HSGP(**options, cov_func=cov_func), t, y)


def _median_rate(model: pm.Model, draws: int = 1000) -> float:
    fits = (sample(model, draws, seed, var_names=NAMES) for seed in SEEDS)
    return float(np.median([effective_rate(each, NAMES) for each in fits]))


def _rows(n: int, theirs: float, peer: str, targets: tuple[float, float]) -> Iterator[Row]:
    calls = "LatentGP.observe", "LaplaceGP"
    for kind, call, target in zip((pmgp.LatentGP, pmgp.LaplaceGP), calls, targets, strict=True):
        ours = _median_rate(observed(kind, *counts(n)))
        work = f"Least bulk ESS a second, `{call}`, n = {n:,}"
        yield Row(work, f"{ours:.3g}", f"{peer}: {theirs:.3g}", ours / theirs, target)


def latent_sampled() -> Iterator[Row]:
    t, y = counts(1000)
    new = np.linspace(t[0], t[-1], 100)
    # The bands are of the log rate. Those of f are mostly the intercept's doubt, and test little.
    with pm.Model() as exact:
        gp = pmgp.LatentGP(cov_func=matern32(), mean_func=pm.gp.mean.Constant(_level()))
        gp.observe("y", t, y, lambda f: pm.Poisson.dist(pm.math.exp(f)))
    post = gp.posterior(sample(exact, 2000), progressbar=False)
    for size in (100, 150, 200, 300, 450):
        with _hilbert(size, t, y) as peer:
            peer.gp.conditional("new", new[:, None])
        fit = sample(peer, 2000, var_names=["level", "new"]).posterior
        report = pmgp.compare_bands(post, fit["level"] + fit["new"], new, progressbar=False)
        if (verdict := report.verdict) == "agree":
            break
    rates = {form: _median_rate(_hilbert(size, t, y, form)) for form in ("centered", "noncentered")}
    form, theirs = max(rates.items(), key=lambda pair: pair[1])
    yield from _rows(1000, theirs, f"`HSGP`, {form}, m = {size}, bands {verdict}", (1.5, 5))

    # At 10,000 rows one HSGP run takes hours. So it is granted as many effective draws for each
    # gradient as it had at 1,000, at the measured time of a gradient with the same frequencies.
    large = round(size * (250 + 10) / (25 + 10))
    small_call, large_call = (
        gradient_call(_hilbert(m, *counts(n))) for m, n in ((size, 1000), (large, 10_000))
    )
    quick, slow = best_times(small_call, large_call)
    peer_text = f"`HSGP`, m = {large:,}, scaled by its gradient's time"
    yield from _rows(10_000, theirs * quick / slow, peer_text, (10, 50))


def laplace_sampled() -> Iterator[Row]:
    seconds, idata = once(lambda: sample(observed(pmgp.LaplaceGP, *counts(100_000)), 500))
    np.testing.assert_allclose(idata.posterior["eta"].mean(), 0.5, rtol=0.1)
    assert az.rhat(idata.posterior.to_dataset()).to_array().max() < 1.05
    yield cost("NUTS, `LaplaceGP`, 2 × (500 + 500), n = 100,000", seconds, "the limit", 600, 1)
    yield peak_memory("The same, peak memory", 1)


def _poisson(rate: float) -> tuple[Any, Any]:
    return (
        lambda f: pm.Poisson.dist(rate * pm.math.exp(f)),
        lambda f, rng: rng.poisson(rate * np.exp(f)),
    )


_BINARY = lambda f: pm.Bernoulli.dist(logit_p=f), lambda f, rng: rng.binomial(1, expit(f))
# The likelihood, its simulator and the prior's sd.
ERROR_CASES = {
    "counts near 20": (*_poisson(20), 1.0),
    "counts near 0.4": (*_poisson(0.4), 1.0),
    "binary, f with an sd of 1": (*_BINARY, 1.0),
    "binary, f with an sd of 4": (*_BINARY, 4.0),
}


def laplace_error() -> Iterator[Row]:
    """Hold Laplace's 95% bands against 16,000 exact draws, at the true hyperparameters."""
    t, new = series(200, per_lengthscale=10)[0], np.linspace(0, 20, 100)
    for name, (likelihood, simulate, sd) in ERROR_CASES.items():
        kernel, rng = sd**2 * pm.gp.cov.Matern32(1, 1.0), np.random.default_rng(1)
        f = pmgp.LatentGP(cov_func=kernel).prior_process(X=t).draw(t, 1, random_seed=rng)
        y = simulate(f.values.ravel(), rng)
        with pm.Model() as model:
            gp = pmgp.LatentGP(cov_func=kernel)
            gp.observe("y", t, y, likelihood)
        idata = pm.sample(8000, chains=2, random_seed=1, progressbar=False, model=model)
        mean = np.exp if "counts" in name else expit
        totals = mean(idata.posterior["y_f"]).sum(axis=-1)
        exact = gp.posterior(idata).draw(new, random_seed=1, progressbar=False)
        quick = pmgp.LaplaceGP(cov_func=kernel).condition(t, y, likelihood, progressbar=False)
        table = pmgp.compare_bands(quick, exact, new).table
        shift = abs(table["sampled_mean"] - table["analytic_mean"]) / exact.std(("chain", "draw"))
        total = quick.band(t, transform=mean, progressbar=False)["mean"].sum()
        widths, held = 1 / table["width_ratio"], table["inside"]
        yield Row(
            f"Laplace's error, {name}",
            f"mean off by {shift.mean():.2f} sds, at most {shift.max():.2f}; "
            f"{widths.min():.2f} to {widths.max():.2f} as wide; "
            f"holds {held.mean():.1%}, at least {held.min():.1%}; "
            f"total off by {abs(total - totals.mean()) / totals.std():.2f} sds; says {quick!r}",
            "`LatentGP`",
        )
