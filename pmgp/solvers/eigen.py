"""Eigenvalues and eigenvectors of kernel matrices."""

from __future__ import annotations

import numpy as np

from pmgp.errors import InvalidKernelError, NotPositiveDefiniteError
from pmgp.jit import extended_algebra, lapack
from pmgp.jit.arrays import all_finite, as_doubles
from pmgp.jit.extended import is_extended
from pmgp.solvers.seam import EXTENDED_LOSS

Array = np.ndarray

# In doubles, the largest eigenvalue may be this many times the noise.
EIGEN_LOSS = 3e9
# Past this many rows, Jacobi's method in double-doubles takes minutes.
MOST_EXTENDED_ROWS = 400
_WORTH_SPLITTING = 32
# Entries this close, relative to the largest, differ by no more than LAPACK's own rounding.
_ROUNDING = 32 * np.finfo(float).eps


def _whole(K: Array) -> tuple[Array, Array]:
    if (found := lapack.eigh(K)) is None:
        raise NotPositiveDefiniteError("The kernel matrix's eigenvalues did not converge.")
    return found


def _by_parity(K: Array) -> tuple[Array, Array]:
    """If K is its own mirror image, its eigenvectors are even or odd: two problems of half size."""
    n, half = len(K), len(K) // 2
    upper, vectors = n - half, np.zeros_like(K)
    near, far = K[:upper, :upper], K[:upper, ::-1][:, :upper]
    # A middle row is its own image, and so counts once.
    weights = np.where(np.arange(upper) < half, 1.0, 0.5**0.5)[:, None]
    even_values, even = _whole(weights * weights.T * (near + far))
    odd_values, odd = _whole((near - far)[:half, :half])
    vectors[:upper, :upper] = vectors[::-1][:upper, :upper] = even * (0.5**0.5 / weights)
    vectors[:half, upper:], vectors[::-1][:half, upper:] = odd * 0.5**0.5, odd * -(0.5**0.5)
    return np.concatenate([even_values, odd_values]), vectors


def eigen(K: Array, may_mirror: bool = False) -> tuple[Array, Array]:
    """Return the eigenvalues, in no order, and the eigenvectors."""
    if not all_finite(K):
        raise InvalidKernelError("The covariance holds NaN or infinity.")
    if is_extended(K):
        values, vectors = extended_algebra.eigh(K)
        _check_sign(as_doubles(values))
        return values * (as_doubles(values) > 0), vectors
    # A stationary kernel on evenly spaced inputs is mirrored.
    mirrored = (
        may_mirror
        and len(K) >= _WORTH_SPLITTING
        and np.abs(K - K[::-1, ::-1]).max() <= _ROUNDING * K.max()
    )
    values, vectors = _by_parity(K) if mirrored else _whole(K)
    _check_sign(values)
    return np.maximum(values, 0.0), vectors


def _check_sign(values: Array) -> None:
    if values.min() < -1e-10 * abs(values.max()):
        raise NotPositiveDefiniteError("The kernel matrix has a negative eigenvalue.")


def check_noise_survives(signal_to_noise: Array, most: float) -> None:
    """An eigenvalue's error is a share of the largest one, which the noise must stand out from."""
    most = EXTENDED_LOSS if is_extended(signal_to_noise) else most
    if as_doubles(signal_to_noise).max() > most:
        raise NotPositiveDefiniteError("The noise is too near the kernel's rounding error.")
