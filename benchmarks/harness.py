"""Timing, agreement checks and the rows of the table."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm


@dataclass(frozen=True)
class Row:
    """One comparison. `at_most` is for ratios of cost, where smaller is better."""

    work: str
    ours: str
    peer: str = ""
    ratio: float | None = None
    at_least: float | None = None
    at_most: float | None = None

    def __str__(self) -> str:
        ratio = target = verdict = ""
        if self.ratio is not None:
            ratio = f"{self.ratio:,.0f}×" if self.ratio >= 100 else f"{self.ratio:.3g}×"
            if self.at_least is not None:
                target, met = f"≥ {self.at_least:,g}×", self.ratio >= self.at_least
            if self.at_most is not None:
                target, met = f"≤ {self.at_most:,g}×", self.ratio <= self.at_most
            verdict = ("met" if met else "**missed**") if target else ""
        return "| " + " | ".join([self.work, self.ours, self.peer, ratio, target, verdict]) + " |"


def duration(seconds: float) -> str:
    unit, size = ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return (
        f"{seconds / size:,.0f} {unit}" if seconds >= 100 * size else f"{seconds / size:.3g} {unit}"
    )


def speed_up(work: str, ours: float, name: str, theirs: float, target: float | None = None) -> Row:
    return Row(work, duration(ours), f"{name}: {duration(theirs)}", theirs / ours, at_least=target)


def cost(work: str, ours: float, name: str, base: float, limit: float | None = None) -> Row:
    return Row(work, duration(ours), f"{name}: {duration(base)}", ours / base, at_most=limit)


def limited(work: str, value: float, limit: float | None, unit: str = "") -> Row:
    if limit is None:
        return Row(work, f"{value:.4g}{unit}")
    return Row(work, f"{value:.4g}{unit}", f"the limit: {limit}{unit}", value / limit, at_most=1)


def once(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def best_times(*works: Callable[[], Any], rounds: int = 5) -> list[float]:
    """Return each one's least time. They take turns, so a busy spell hits all alike."""
    for work in works:
        work()
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for work, own in zip(works, times, strict=True):
            start = time.perf_counter()
            while time.perf_counter() - start < 0.1:
                own.append(once(work)[0])
    return [min(own) for own in times]


def agree(ours: Any, theirs: Any, tolerance: float) -> None:
    """Stop unless the results are the same: timing a wrong answer means nothing."""
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def gradient_call(model: pm.Model) -> Callable[..., Any]:
    """Return the compiled log density and gradient as NUTS calls it, at a shift from the start."""
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    start = model.initial_point()
    point = np.concatenate([start[each.name] for each in model.value_vars], axis=None)
    return lambda shift=None: function(point if shift is None else point + shift)


def compare(*models: pm.Model, tolerance: float = 1e-6, rounds: int = 5) -> list[float]:
    """Time each model's gradient, once each agrees with the first."""
    calls = [gradient_call(model) for model in models]
    for call in calls[1:]:
        agree(calls[0](), call(), tolerance)
    return best_times(*calls, rounds=rounds)


def positive(name: str, value: Any) -> Any:
    """Return a hyperparameter that starts at `value`."""
    return pm.LogNormal(name, np.log(value), 0.5, initval=np.asarray(value, float))


def series(
    n: int, even: bool = False, per_lengthscale: float = 40
) -> tuple[np.ndarray, np.ndarray]:
    """Return sorted times in lengthscales, and a smooth signal with noise of sd 0.3."""
    rng = np.random.default_rng(n)
    t = np.arange(n) / 32 if even else np.sort(rng.uniform(0, n / per_lengthscale, n))
    return t, np.sin(t) + 0.6 * np.cos(2.3 * t) + 0.3 * rng.standard_normal(n)


def regression(kind: type, kernel: Callable[[], Any], X: np.ndarray, y: np.ndarray) -> pm.Model:
    """Return the same model on `pm.gp.Marginal` or `pmgp.ConjugateGP`. The GP is `model.gp`."""
    with pm.Model() as model:
        model.gp = kind(cov_func=kernel())
        model.gp.marginal_likelihood(
            "y", X.reshape(len(y), -1), y, positive("sigma", 0.3), jitter=0
        )
    return model


def matern32() -> Any:
    return positive("eta", 1.0) ** 2 * pm.gp.cov.Matern32(1, ls=positive("ell", 1.0))
