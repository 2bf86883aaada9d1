"""Kernel ridge regression, and the GP whose posterior it describes."""

from __future__ import annotations

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.gp.cov import Covariance
from scipy import linalg

from pmgp.cov.arguments import fixed_inputs
from pmgp.cov.stationary import centred
from pmgp.data.aliases import TableLike
from pmgp.graphs.interpreter import Point, evaluate
from pmgp.theory.arguments import check_rows, number, vector


def kernel_matrix(
    cov_func: Covariance, X: np.ndarray, Xs: np.ndarray | None, point: Point
) -> np.ndarray:
    """Evaluate a kernel on NumPy inputs."""
    K = evaluate(centred(cov_func, pt.constant(X), None if Xs is None else pt.constant(Xs)), point)
    if not np.isfinite(K).all():
        raise ValueError("cov_func is not finite on these inputs. See pmgp.cov.check.")
    return K


def _inputs(cov_func: Covariance, X: TableLike, Xnew: TableLike) -> tuple[np.ndarray, np.ndarray]:
    input_dim = getattr(cov_func, "input_dim", 1)
    return (
        check_rows("X", fixed_inputs(X, input_dim)),
        check_rows("Xnew", fixed_inputs(Xnew, input_dim, "Xnew")),
    )


def _ridge_root(cov_func: Covariance, X: np.ndarray, lam: float, point: Point) -> np.ndarray:
    """Give the lower Cholesky factor of G = K(X, X) + nλI."""
    penalty = len(X) * number("lam", lam) * np.eye(len(X))
    try:
        return linalg.cholesky(kernel_matrix(cov_func, X, None, point) + penalty, lower=True)
    except linalg.LinAlgError:
        raise ValueError(
            f"K + n·lam·I is not positive definite at lam={lam:g}. Use a larger lam, or test the "
            "kernel with pmgp.cov.check."
        ) from None


def scaled_prior(cov_func: Covariance, sigma: float, n: int, lam: float) -> Covariance:
    """Give the prior ``σ² K / (nλ)``, whose posterior mean is `kernel_ridge` at λ.

    Examples
    --------
    >>> from pmgp.cov import Brownian
    >>> scaled_prior(Brownian(1), sigma=2, n=10, lam=0.1)([1.0]).eval(mode="FAST_COMPILE")
    array([[4.]])
    """
    return cov_func * np.float64(number("sigma", sigma) ** 2 / number("n", n) / number("lam", lam))


def kernel_ridge(
    cov_func: Covariance,
    X: ArrayLike,
    y: ArrayLike,
    lam: float,
    Xnew: ArrayLike,
    point: Point = None,
) -> np.ndarray:
    """Give, at ``Xnew``, the f that minimises ``(1/n) Σ (yᵢ − f(Xᵢ))² + λ ‖f‖²_H``.

    It is ``K(x, X) (K(X, X) + nλI)⁻¹ y``: the posterior mean under `scaled_prior`, for any σ.
    ``point`` gives the values of random hyperparameters, by name.

    Examples
    --------
    >>> from pmgp.cov import Brownian
    >>> kernel_ridge(Brownian(1), X=[1.0], y=[4.0], lam=3.0, Xnew=[0.5, 2.0])
    array([0.5, 1. ])
    """
    X, Xnew = _inputs(cov_func, X, Xnew)
    y = vector("y", y, len(X), "row")
    coefficients = linalg.cho_solve((_ridge_root(cov_func, X, lam, point), True), y)
    return kernel_matrix(cov_func, Xnew, X, point) @ coefficients


def posterior_covariance(
    cov_func: Covariance,
    X: ArrayLike,
    sigma: float,
    lam: float,
    Xnew: ArrayLike,
    point: Point = None,
) -> np.ndarray:
    """Give the posterior covariance at ``Xnew`` under `scaled_prior`.

    It is ``σ²/(nλ) [K(x, x′) − K(x, X) (K(X, X) + nλI)⁻¹ K(X, x′)]``. The bracket is the bias at
    x′ of `kernel_ridge` fitted to noise-free values of ``K(x, ·)``.

    Examples
    --------
    >>> from pmgp.cov import Brownian
    >>> posterior_covariance(Brownian(1), X=[1.0], sigma=2.0, lam=3.0, Xnew=[1.0])
    array([[1.]])
    """
    X, Xnew = _inputs(cov_func, X, Xnew)
    scale = number("sigma", sigma) ** 2 / (len(X) * number("lam", lam))
    root = _ridge_root(cov_func, X, lam, point)
    half = linalg.solve_triangular(root, kernel_matrix(cov_func, X, Xnew, point), lower=True)
    return scale * (kernel_matrix(cov_func, Xnew, None, point) - half.T @ half)
