"""The models that people write most, beside `pm.gp.Marginal` and NumPy's dense evidence."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pymc as pm
from scipy import linalg

import pmgp
from benchmarks.harness import (
    Row,
    agree,
    best_times,
    cost,
    gradient_call,
    positive,
    regression,
    series,
    speed_up,
)
from benchmarks.sampling import peak_memory

C = pm.gp.cov


def bell(column: np.ndarray, ls: float = 1.0) -> np.ndarray:
    return np.exp(-0.5 * ((column[:, None] - column) / ls) ** 2)


def against_marginal(
    work: str, kernel: Callable[[], Any], X: np.ndarray, y: np.ndarray, K: np.ndarray, target: float
) -> Iterator[Row]:
    """`K` is the kernel at the initial point. The time is the worst of three nearby points."""
    ours, theirs = (regression(kind, kernel, X, y) for kind in (pmgp.ConjugateGP, pm.gp.Marginal))
    factor = linalg.cholesky(K + 0.09 * np.eye(len(y)), lower=True)
    white = linalg.solve_triangular(factor, y, lower=True)
    exact = -white @ white / 2 - np.log(np.diag(factor) * np.sqrt(2 * np.pi)).sum()
    agree([ours.compile_logp(ours.observed_RVs)(ours.initial_point())], [exact], 1e-8)
    call, peer = gradient_call(ours), gradient_call(theirs)
    agree(call(), peer(), 1e-6)
    *times, slow = best_times(*(lambda by=by: call(by) for by in (-0.2, 0, 0.2)), peer, rounds=3)
    yield speed_up(f"Gradient, {work}", max(times), "`pm.gp.Marginal`", slow, target)


def exp_quad_kernel() -> Any:
    return positive("eta", 1.0) ** 2 * C.ExpQuad(1, ls=positive("ell", 1.0))


def exp_quad() -> Iterator[Row]:
    t, y = series(2000, per_lengthscale=20)
    work = "`ExpQuad`, 2,000 uneven inputs over 100 lengthscales"
    return against_marginal(work, exp_quad_kernel, t, y, bell(t), 300)


def exp_quad_million() -> Iterator[Row]:
    sets = (series(n, per_lengthscale=20) for n in (1_000_000, 100_000))
    models = (regression(pmgp.ConjugateGP, exp_quad_kernel, *each) for each in sets)
    large, small = best_times(*map(gradient_call, models))
    yield cost("Gradient, `ExpQuad`, n = 1,000,000", large, "pmgp, n = 100,000", small, 12)
    yield peak_memory("The same, peak memory", 1)


def additive_kernel(columns: int = 3) -> Any:
    eta, ell = (positive(name, np.ones(columns)) for name in ("eta", "ell"))
    terms = [eta[j] ** 2 * C.ExpQuad(columns, ls=ell[j], active_dims=[j]) for j in range(columns)]
    return sum(terms[1:], terms[0])


def cloud(n: int, columns: int = 3) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(n)
    X = rng.uniform(0, 5, (n, columns))
    return X, np.sin(X).sum(axis=1) + 0.3 * rng.standard_normal(n)


def additive() -> Iterator[Row]:
    X, y = cloud(2000)
    work = "three `ExpQuad` terms on separate columns, 2,000 rows over 5 lengthscales"
    return against_marginal(work, additive_kernel, X, y, sum(map(bell, X.T)), 100)


LOADINGS = np.array([[1.0, 0.2], [0.7, 0.5], [0.3, 0.9]])


def outputs_kernel() -> Any:
    W, kappa = positive("W", LOADINGS), positive("kappa", np.full(3, 0.3))
    time = C.Matern32(2, ls=positive("ell", 1.0), active_dims=[0])
    return C.Coregion(2, W=W, kappa=kappa, active_dims=[1]) * time


def three_outputs(n: int) -> tuple[np.ndarray, np.ndarray]:
    (t, y), output = series(n), np.random.default_rng(0).integers(3, size=n)
    return np.column_stack([t, output]), y


def outputs() -> Iterator[Row]:
    X, y = three_outputs(2000)
    s, output = 3**0.5 * np.abs(X[:, :1] - X[:, 0]), X[:, 1].astype(int)
    K = (LOADINGS @ LOADINGS.T + 0.3 * np.eye(3))[np.ix_(output, output)] * (1 + s) * np.exp(-s)
    work = "`Coregion` × `Matern32`, 3 outputs, 2,000 rows at different inputs"
    return against_marginal(work, outputs_kernel, X, y, K, 1000)


def hilbert_space() -> Iterator[Row]:
    def kernel() -> Any:
        return positive("eta", 1.0) ** 2 * C.Matern52(2, ls=positive("ell", 1.0))

    def approximate() -> Any:
        return pmgp.cov.HilbertSpace(kernel(), [30, 30], [(-2.5, 7.5)] * 2)

    calls = [
        gradient_call(regression(pmgp.ConjugateGP, approximate, *cloud(n, 2)))
        for n in (20_000, 2000)
    ]
    with pm.Model() as peer:
        X, y = cloud(20_000, 2)
        f = pm.gp.HSGP(m=[30, 30], L=[5.0, 5.0], cov_func=kernel()).prior("f", X)
        pm.Normal("y", f, positive("sigma", 0.3), observed=y)
    large, small, theirs = best_times(*calls, gradient_call(peer))
    work = "Gradient, `HilbertSpace`, 30 × 30 features, n = 20,000"
    yield cost(work, large, "pmgp, n = 2,000", small, 1.2)
    yield cost("The same", large, "`pm.gp.HSGP`", theirs, 3)
