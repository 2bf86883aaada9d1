"""One table of kernels, each with an independent NumPy oracle and the solver it should get."""

from collections.abc import Callable
from dataclasses import dataclass

import mpmath
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from scipy import special, stats

from pmgp import cov
from tests.oracle import slopes

INTERPRET = Mode("py", None)

# Unsorted, with a tie, and exact in doubles after adding FAR.
X = np.array([[1.25, 0.5], [0.125, 2.0], [3.5, 1.125], [1.25, 0.5], [2.0625, 3.0], [0.75, 0.25]])
XS = np.array([[0.5, 1.5], [3.5, 1.125], [2.75, 0.375]])
FAR = 1.7e9


def evaluate(graph):
    # Ops that hold an inner graph compile it in the default mode.
    with np.errstate(all="ignore"), pytensor.config.change_flags(mode=INTERPRET):
        return pytensor.function([], graph, mode=INTERPRET)()


@dataclass(frozen=True)
class Case:
    """A kernel on two columns.

    ``build(shift, **parameters)`` makes it for inputs moved by ``shift``, and
    ``oracle(X, Xs, **parameters)`` gives its matrix on the inputs before that move.
    """

    name: str
    solver: str
    parameters: dict
    build: Callable
    oracle: Callable
    has_density: bool = False

    def kernel(self, shift=0.0, **parameters):
        return self.build(shift, **(self.parameters | parameters))

    def matrix(self, X, Xs=None, **parameters):
        return self.oracle(X, X if Xs is None else Xs, **(self.parameters | parameters))


def lag(X, Xs, column=0):
    return X[:, column, None] - Xs[:, column]


def matern(nu, r):
    z = np.sqrt(2 * nu) * np.where(r == 0, 1.0, np.abs(r))
    return np.where(r == 0, 1.0, 2 ** (1 - nu) / special.gamma(nu) * z**nu * special.kv(nu, z))


def oscillator(X, Xs, period, damping):
    omega = 2 * np.pi / period
    drift = np.array([[0, 1], [-(omega**2), -2 * damping * omega]])
    # exp(lag · drift) by its series and squaring.
    step = np.abs(lag(X, Xs))[..., None, None] * drift / 1024
    excess = sum(np.linalg.matrix_power(step, j) / special.factorial(j) for j in range(1, 16))
    for _ in range(10):
        excess = 2 * excess + excess @ excess
    return 1 + excess[..., 0, 0]


def change_point(X, Xs, offset, width, ls):
    s, t = (special.expit((each[:, 0] - 1.5 - offset) / width) for each in (X, Xs))
    before, after = matern(1.5, lag(X, Xs) / ls), matern(0.5, lag(X, Xs) / 2)
    return np.outer(1 - s, 1 - t) * before + np.outer(s, t) * after


def rotated(X, Xs, angle, ls):
    turned = (lag(X, Xs) + 1j * lag(X, Xs, 1)) * np.exp(-1j * angle)
    return matern(1.5, np.hypot(turned.real / ls[0], turned.imag / ls[1]))


def integrated_brownian(X, Xs, start):
    s, t = X[:, :1] + start, Xs[:, 0] + start
    low = np.minimum(s, t)
    return s * t * low - (s + t) * low**2 / 2 + low**3 / 3


def periodic(tau, period, ls):
    return np.exp(-(np.sin(np.pi * tau / period) ** 2) / (2 * ls**2))


def few_harmonics(X, Xs, period, ls, decay):
    grid = np.arange(256) / 256
    weights = np.fft.rfft(periodic(grid, 1, ls)).real[:3] * [1, 2, 2]
    waves = np.cos(2 * np.pi * lag(X, Xs)[..., None] * np.arange(3) / period)
    return waves @ weights / weights.sum() * matern(2.5, lag(X, Xs) / decay)


def gaussian_mixture(X, Xs, weights, periods, ls):
    tau = (X[:, None] - Xs)[:, :, None]
    factors = np.exp(-0.5 * (tau / ls[:, None]) ** 2) * np.cos(2 * np.pi * tau / periods)
    return factors.prod(axis=-1) @ weights


def matern_mixture(X, Xs, weights, periods, ls):
    tau = lag(X, Xs)[..., None]
    return (matern(1.5, tau / ls) * np.cos(2 * np.pi * tau / periods)) @ weights


def cosine_sum(X, Xs, period, variances):
    orders = np.arange(1, len(variances) + 1)
    return np.cos(2 * np.pi * lag(X, Xs)[..., None] * orders / period) @ variances


def sobolev(X, Xs, period):
    clausen = np.vectorize(lambda tau: float(mpmath.clcos(3, 2 * mpmath.pi * abs(tau) / period)))
    return 1 + 2 * clausen(lag(X, Xs))


def hilbert_space(X, Xs, ls):
    omega = np.pi * np.arange(1, 13) / 10
    density = np.sqrt(2 * np.pi) * ls * np.exp(-0.5 * (omega * ls) ** 2)
    return np.sin((X[:, :1] + 3) * omega) * density @ np.sin((Xs[:, :1] + 3) * omega).T / 5


XU = np.array([[0.0, 0.0], [1.25, 0.0], [2.5, 0.0], [4.0, 0.0]])


def inducing_points(X, Xs, ls):
    def k(A, B):
        return 2 * np.exp(-0.5 * (lag(A, B) / ls) ** 2)

    return k(X, XU) @ np.linalg.solve(k(XU, XU), k(XU, Xs))


def powers(X):
    return X[:, :1] ** np.arange(3)


def sines(X):
    return np.sin(X[:, :1] * np.arange(1, 4))


FIRST = {"active_dims": [0]}
ROOT = np.array([[1.0, 0.2], [0.5, 0.7], [0.3, 0.4]])

CASES = [
    *(
        Case(
            f"Matern-{nu}",
            "state_space",
            {"ls": 1.3},
            lambda shift, ls, nu=nu: cov.Matern(2, nu, ls, active_dims=[1]),
            lambda X, Xs, ls, nu=nu: matern(nu, lag(X, Xs, 1) / ls),
            has_density=True,
        )
        for nu in (0.5, 1.5, 2.5, 3.5, 4.5)
    ),
    Case(
        "ChangePoint",
        "state_space",
        {"offset": 0.25, "width": 0.5, "ls": 1.3},
        lambda shift, offset, width, ls: cov.ChangePoint(
            cov.Matern(2, 1.5, ls, **FIRST),
            cov.Matern(2, 0.5, 2.0, **FIRST),
            1.5 + shift,
            width,
            shift=offset,
        ),
        change_point,
    ),
    Case(
        "Matern-two-columns",
        "dense",
        {"nu": 1.8, "ls": np.array([1.3, 0.8])},
        lambda shift, nu, ls: cov.Matern(2, nu, ls),
        lambda X, Xs, nu, ls: matern(nu, np.linalg.norm((X[:, None] - Xs) / ls, axis=-1)),
        has_density=True,
    ),
    Case(
        "Rotated",
        "dense",
        {"angle": 0.4, "ls": np.array([2.3, 0.8])},
        lambda shift, angle, ls: cov.Rotated(pm.gp.cov.Matern32(2, ls), angle),
        rotated,
    ),
    Case(
        "Matern-rough",
        "dense",
        {"nu": 0.7, "ls_inv": 0.9},
        lambda shift, nu, ls_inv: cov.Matern(2, nu, ls_inv=ls_inv, **FIRST),
        lambda X, Xs, nu, ls_inv: matern(nu, lag(X, Xs) * ls_inv),
        has_density=True,
    ),
    Case(
        "Brownian",
        "state_space",
        {"start": 0.5},
        lambda shift, start: cov.Brownian(2, origin=shift - start, **FIRST),
        lambda X, Xs, start: np.minimum(X[:, :1], Xs[:, 0]) + start,
    ),
    Case(
        "IntegratedBrownian",
        "state_space",
        {"start": 0.5},
        lambda shift, start: cov.IntegratedBrownian(2, origin=shift - start, **FIRST),
        integrated_brownian,
    ),
    *(
        Case(
            f"DampedOscillator-{damping}",
            "state_space",
            {"period": 2.3, "damping": damping},
            lambda shift, **p: cov.DampedOscillator(2, **p, **FIRST),
            oscillator,
            has_density=True,
        )
        for damping in (0.2, 1.0, 3.0)
    ),
    Case(
        "SpectralMixture-gaussian",
        "dense",
        {
            "weights": np.array([1.0, 0.4]),
            "periods": np.array([[2.1, 5.0], [1.3, 3.3]]),
            "ls": np.array([1.5, 0.9]),
        },
        lambda shift, **p: cov.SpectralMixture(2, **p),
        gaussian_mixture,
        has_density=True,
    ),
    Case(
        "SpectralMixture-matern",
        "state_space",
        {"weights": np.array([1.0, 0.4]), "periods": np.array([2.1, 1.3]), "ls": 1.5},
        lambda shift, **p: cov.SpectralMixture(2, nu=1.5, **p, **FIRST),
        matern_mixture,
        has_density=True,
    ),
    Case(
        "QuasiPeriodic",
        "state_space",
        {"period": 1.7, "ls": 0.8, "decay": 2.5},
        lambda shift, **p: cov.QuasiPeriodic(2, **p, **FIRST),
        lambda X, Xs, decay, **p: periodic(lag(X, Xs), **p) * matern(1.5, lag(X, Xs) / decay),
        has_density=True,
    ),
    Case(
        "QuasiPeriodic-harmonics",
        "state_space",
        {"period": 1.7, "ls": 0.4, "decay": 2.5},
        lambda shift, **p: cov.QuasiPeriodic(2, nu=2.5, harmonics=2, **p, **FIRST),
        few_harmonics,
        has_density=True,
    ),
    Case(
        "Features-variances",
        "low_rank",
        {"variances": np.array([2.0, 0.3])},
        lambda shift, variances: cov.Features(2, lambda X: X - shift, variances),
        lambda X, Xs, variances: X * variances @ Xs.T,
    ),
    Case(
        "Features-singular",
        "low_rank",
        {"root": ROOT},
        lambda shift, root: cov.Features(2, lambda X: powers(X - shift), root @ root.T, **FIRST),
        lambda X, Xs, root: powers(X) @ root @ root.T @ powers(Xs).T,
    ),
    Case(
        "Features-chol",
        "low_rank",
        {"chol": ROOT[:2]},
        lambda shift, chol: cov.Features(2, lambda X: X - shift, chol=chol),
        lambda X, Xs, chol: X @ chol @ chol.T @ Xs.T,
    ),
    Case(
        "Mercer",
        "low_rank",
        {"mu": np.array([1.0, 0.5, 0.1])},
        lambda shift, mu: cov.Mercer(2, mu, lambda X: sines(X - shift), **FIRST),
        lambda X, Xs, mu: sines(X) * mu @ sines(Xs).T,
    ),
    Case(
        "Fourier",
        "low_rank",
        {"period": 1.7, "variances": np.array([1.0, 0.5, 0.1])},
        lambda shift, **p: cov.Fourier(2, harmonics=3, **p, **FIRST),
        cosine_sum,
    ),
    Case(
        "PeriodicSobolev",
        "dense",
        {"period": 2.9},
        lambda shift, period: cov.PeriodicSobolev(2, 1.5, period, **FIRST),
        sobolev,
    ),
    Case(
        "PeriodicSobolev-cut",
        "low_rank",
        {"alpha": 1.2, "period": 2.9},
        lambda shift, **p: cov.PeriodicSobolev(2, n_terms=4, **p, **FIRST),
        lambda X, Xs, alpha, period: (
            1 + cosine_sum(X, Xs, period, 2 * np.arange(1, 5) ** (-2 * alpha))
        ),
    ),
    Case(
        "HilbertSpace",
        "low_rank",
        {"ls": 0.9},
        lambda shift, ls: cov.HilbertSpace(
            pm.gp.cov.ExpQuad(2, ls=ls, **FIRST), 12, (shift - 3, shift + 7)
        ),
        hilbert_space,
    ),
    Case(
        "InducingPoints",
        "low_rank",
        {"ls": 0.9},
        lambda shift, ls: cov.InducingPoints(2 * pm.gp.cov.ExpQuad(2, ls=ls, **FIRST), XU + shift),
        inducing_points,
    ),
    Case(
        "from_function",
        "dense",
        {"ls": 0.9},
        lambda shift, ls: cov.from_function(lambda x, y: 1 / (1 + pt.sum((x - y) ** 2) / ls), 2),
        lambda X, Xs, ls: 1 / (1 + ((X[:, None] - Xs) ** 2).sum(axis=-1) / ls),
    ),
]


def uncorrelated(t):
    return t[0] * np.eye(3) + t[1] * (1 - np.eye(3))


def rank_one(t):
    return t[0] * np.diag([1.0, 0, 0])


# Weight covariances whose eigenvalues repeat at this point, as they do where samplers start.
AWKWARD, AWKWARD_POINT = {"uncorrelated": uncorrelated, "singular": rank_one}, np.array([1.3, 0.0])


def awkward_model(name, kind):
    """Return a model with such a covariance, and its likelihood's gradient from NumPy."""
    inputs = np.column_stack([X, np.cos(X[:, 0])])
    y, weight_cov = np.sin(inputs.sum(axis=1)), AWKWARD[name]
    with pm.Model() as model:
        gp = kind(cov_func=cov.Features(3, None, weight_cov(pm.Normal("t", AWKWARD_POINT, 0.01))))
        gp.marginal_likelihood("y", inputs, y, 0.3, jitter=0)

    def likelihood(t):
        K = inputs @ weight_cov(t) @ inputs.T + 0.09 * np.eye(len(y))
        return stats.multivariate_normal.logpdf(y, cov=K)

    return model, slopes(likelihood, AWKWARD_POINT)
