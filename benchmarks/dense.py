"""Log density and gradient on three inputs, beside PyMC and the cost of LAPACK alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pymc as pm
from scipy.linalg import lapack

import pmgp
from benchmarks.harness import (
    Row,
    agree,
    best_times,
    cost,
    gradient_call,
    once,
    positive,
    regression,
    speed_up,
)

C = pm.gp.cov


class Cauchy(C.Stationary):
    def full_from_distance(self, dist: Any, squared: bool = False) -> Any:
        return 1 / (1 + (dist if squared else dist**2))


def single(kind: type) -> Callable[[], Any]:
    return lambda: positive("eta", 1.0) ** 2 * kind(3, ls=positive("ell", [1.0, 1.5, 2.0]))


def composite() -> Any:
    a, b, c, d, e, f = positive("theta", [1.0, 1.5, 0.5, 2.0, 3.0, 0.2])
    seasonal = C.Periodic(3, period=e, ls=d, active_dims=[0]) * C.Matern32(3, ls=4 * b)
    return a**2 * C.ExpQuad(3, ls=b) + c**2 * seasonal + f**2 * C.Linear(3, 0.0)


def floor_seconds(n: int) -> float:
    """Return the least time of `potrf` and `potri`, without building or copying the matrix."""
    t = np.linspace(0, 5, n)
    K = np.asfortranarray(np.exp(-np.abs(t[:, None] - t)) + 0.1 * np.eye(n))

    def factor_and_invert() -> float:
        buffer = K.copy(order="F")
        return once(lambda: lapack.dpotri(lapack.dpotrf(buffer, 1, 0, 1)[0], 1, 1))[0]

    return min(factor_and_invert() for _ in range(4))


def rows(
    name: str, kernel: Callable[[], Any], n: int, target: float | None, limit: float | None
) -> Iterator[Row]:
    rng = np.random.default_rng(n)
    X = rng.uniform(0, 5, (n, 3))
    y = np.sin(X).sum(axis=1) + 0.3 * rng.standard_normal(n)
    calls = [
        gradient_call(regression(kind, kernel, X, y)) for kind in (pmgp.ConjugateGP, pm.gp.Marginal)
    ]
    agree(calls[0](), calls[1](), 1e-6)
    ours, theirs = best_times(*calls, rounds=max(6000 // n, 2))
    yield speed_up(f"Gradient, dense, {name}, n = {n:,}", ours, "`pm.gp.Marginal`", theirs, target)
    yield cost("The same", ours, "`potrf` + `potri`", floor_seconds(n), limit)


def one_term(sizes: tuple[int, ...] = (2000, 4000)) -> Iterator[Row]:
    for name, kind in (("Matérn-5/2", C.Matern52), ("`ExpQuad`", C.ExpQuad)):
        for n in sizes:
            yield from rows(name, single(kind), n, 4 if n > 500 else None, 1.3)


def one_term_small() -> Iterator[Row]:
    return one_term((500,))


def several_terms() -> Iterator[Row]:
    for n in (500, 2000):
        yield from rows("a sum with a product", composite, n, 2.5, None)
    yield from rows("a user's kernel", single(Cauchy), 2000, 2, None)
