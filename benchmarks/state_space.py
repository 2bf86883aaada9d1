"""Log density and gradient on one input, beside PyMC, celerite2 and tinygp."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import celerite2
import celerite2.pymc
import jax
import numpy as np
import pymc as pm
import tinygp
from celerite2 import backprop
from tinygp.kernels import quasisep

import pmgp
from benchmarks.harness import (
    Row,
    agree,
    best_times,
    compare,
    cost,
    gradient_call,
    matern32,
    positive,
    regression,
    series,
    speed_up,
)

jax.config.update("jax_enable_x64", True)

# Amplitude, period and damping of two oscillators.
OSCILLATORS = np.array([[0.8, 6.0, 0.1], [0.5, 2.7, 0.3]])


def celerite_model(t: np.ndarray, y: np.ndarray) -> pm.Model:
    with pm.Model() as model:
        eta, ell, sigma = positive("eta", 1.0), positive("ell", 1.0), positive("sigma", 0.3)
        # Its Matérn-3/2 is an approximation that improves as eps falls.
        term = celerite2.pymc.terms.Matern32Term(sigma=eta, rho=ell, eps=1e-4)
        celerite2.pymc.GaussianProcess(term, t=t, yerr=sigma).marginal("y", observed=y)
    return model


def celerite_passes(t: np.ndarray, y: np.ndarray) -> Callable[[], float]:
    """Return celerite2's four C++ passes alone, on matrices and buffers made beforehand."""
    term = celerite2.terms.Matern32Term(sigma=1.0, rho=1.0, eps=1e-4)
    c, a, U, V = term.get_celerite_matrices(t, np.full(len(t), 0.09))
    n, Y = len(t), y[:, None].copy()
    d, W, S, Z, F = (
        np.empty(n),
        np.empty((n, 2)),
        np.empty((n, 2, 2)),
        np.empty((n, 1)),
        np.empty((n, 2, 1)),
    )
    by_t, by_c, by_a, by_U, by_V, by_W, by_Y = map(np.empty_like, (t, c, a, U, V, W, Y))
    backprop.factor_fwd(t, c, a, U, V, d, W, S)
    backprop.solve_lower_fwd(t, c, U, W, Y, Z, F)
    by_Z, by_d = -Z / d[:, None], 0.5 * (Z[:, 0] ** 2 / d - 1) / d
    value = -0.5 * np.sum(Z[:, 0] ** 2 / d + np.log(2 * np.pi * d))

    def passes() -> float:
        backprop.factor_fwd(t, c, a, U, V, d, W, S)
        backprop.solve_lower_fwd(t, c, U, W, Y, Z, F)
        backprop.solve_lower_rev(t, c, U, W, Y, Z, F, by_Z, by_t, by_c, by_U, by_W, by_Y)
        backprop.factor_rev(t, c, a, U, V, d, W, S, by_d, by_W, by_t, by_c, by_a, by_U, by_V)
        return value

    return passes


def tinygp_call(
    kernel: Callable[[Any], Any], start: list[float], t: Any, y: Any
) -> Callable[[], Any]:
    """Return tinygp's log density and gradient in the logarithms of `start`, priors included."""
    centre, t, y = np.log(start), jax.numpy.asarray(t), jax.numpy.asarray(y)

    @jax.jit
    @jax.value_and_grad
    def density(logs: Any, t: Any, y: Any) -> Any:
        values = jax.numpy.exp(logs)
        gp = tinygp.GaussianProcess(kernel(values), t, diag=values[-1] ** 2, assume_sorted=True)
        return gp.log_probability(y) + jax.scipy.stats.norm.logpdf(logs, centre, 0.5).sum()

    return lambda: jax.block_until_ready(density(centre, t, y))


def against_pymc() -> Iterator[Row]:
    t, y = series(2000)
    models = (regression(kind, matern32, t, y) for kind in (pmgp.ConjugateGP, pm.gp.Marginal))
    ours, theirs = compare(*models, rounds=3)
    yield speed_up("Gradient, Matérn-3/2, n = 2,000", ours, "`pm.gp.Marginal`", theirs, 1000)


def against_peers() -> Iterator[Row]:
    for n in (100_000, 1_000_000):
        t, y = series(n)
        model = regression(pmgp.ConjugateGP, matern32, t, y)
        ours, celerite, bare = (
            gradient_call(model),
            gradient_call(celerite_model(t, y)),
            celerite_passes(t, y),
        )
        tiny = tinygp_call(lambda v: quasisep.Matern32(v[1], v[0]), [1.0, 1.0, 0.3], t, y)
        agree(ours(), celerite(), 1e-5)
        agree(ours(), tiny(), 1e-7)
        agree([model.gp.posterior(model.initial_point()).log_evidence()], [bare()], 1e-6)
        times, work = best_times(ours, celerite, tiny, bare), f"Gradient, Matérn-3/2, n = {n:,}"
        yield speed_up(work, times[0], "celerite2 in PyMC", times[1], 5)
        yield speed_up(work, times[0], "tinygp", times[2], 5)
        yield speed_up(work, times[0], "celerite2's bare C++ passes", times[3], 3)


def oscillators() -> Iterator[Row]:
    def kernel() -> Any:
        total = positive("eta", 1.0) ** 2 * pm.gp.cov.Matern52(1, ls=positive("ell", 1.0))
        for number, start in enumerate(OSCILLATORS):
            sd, period, damping = positive(f"oscillator{number}", start)
            total += sd**2 * pmgp.cov.DampedOscillator(1, period, damping)
        return total

    def tiny_kernel(v: Any) -> Any:
        first, second = (quasisep.SHO(2 * np.pi / v[i + 1], 0.5 / v[i + 2], v[i]) for i in (2, 5))
        return quasisep.Matern52(v[1], v[0]) + first + second

    t, y = series(100_000)
    ours = gradient_call(regression(pmgp.ConjugateGP, kernel, t, y))
    tiny = tinygp_call(tiny_kernel, [1.0, 1.0, *OSCILLATORS.ravel(), 0.3], t, y)
    agree(ours(), tiny(), 1e-7)
    times = best_times(ours, tiny)
    yield speed_up(
        "Gradient, Matérn-5/2 + 2 oscillators, n = 100,000", times[0], "tinygp", times[1], 2
    )
    spaced = gradient_call(regression(pmgp.ConjugateGP, kernel, *series(100_000, even=True)))
    even, uneven = best_times(spaced, ours)
    yield speed_up("The same, evenly spaced", even, "pmgp, uneven", uneven, 1.5)


def spacing() -> Iterator[Row]:
    models = [regression(pmgp.ConjugateGP, matern32, *series(100_000, x)) for x in (True, False)]
    t, y = series(100_000, even=True)
    tiny = tinygp_call(lambda v: quasisep.Matern32(v[1], v[0]), [1.0, 1.0, 0.3], t, y)
    agree(gradient_call(models[0])(), tiny(), 1e-7)
    even, uneven = best_times(*map(gradient_call, models))
    yield speed_up(
        "Gradient, Matérn-3/2, n = 100,000, evenly spaced", even, "pmgp, uneven", uneven, 1.5
    )
    t, y = series(100_000)
    order = np.random.default_rng(0).permutation(len(t))
    shuffled, in_order = compare(
        *(regression(pmgp.ConjugateGP, matern32, t[o], y[o]) for o in (order, slice(None)))
    )
    yield cost("The same, uneven and shuffled", shuffled, "pmgp, sorted", in_order)
