"""The periodic Sobolev kernel, exact and as a cut series."""

from __future__ import annotations

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import Covariance
from pytensor.tensor import TensorLike, TensorVariable
from scipy import special

from pmgp.cov.arguments import (
    ActiveDims,
    active_columns,
    check_columns,
    count,
    differences,
    nan_unless,
    ones_for_rows,
    parameter,
)
from pmgp.cov.features import FiniteFeatures, fourier_basis, fourier_names
from pmgp.cov.term import TakesNames
from pmgp.graphs.interpreter import fixed_value

_POWERS = 30  # terms fall at least as fast as 4^(−k) for angles up to π
_NEAR_POLE = 0.01
_STIELTJES = np.array(
    [
        0.5772156649015329,
        -0.07281584548367672,
        -0.009690363192872318,
        0.002053834420303346,
        0.0023253700654673,
        0.0007933238173010627,
    ]
)


def _cosine_series(s: float, angle: TensorVariable) -> TensorVariable:
    """Sum j^(−s) cos(jθ) over j ≥ 1, for |θ| ≤ π, by the polylogarithm's expansion at 1:

    π |θ|^(s−1) / (2 Γ(s) cos(πs/2)) + Σ_k (−1)^k ζ(s − 2k) θ^(2k) / (2k)!.
    """
    k = np.arange(_POWERS)
    taylor = (-1.0) ** k / special.factorial(2 * k)
    coefficients = taylor * special.zeta(s - 2 * k)
    pole = round((s - 1) / 2)
    offset = s - 1 - 2 * pole
    is_tie = pt.eq(angle, 0)
    size = pt.switch(is_tie, 1, pt.abs(angle))
    if pole >= _POWERS:
        cusp = pt.zeros_like(size)
    elif pole >= 1 and abs(offset) < _NEAR_POLE:
        coefficients[pole] = 0
        cusp = taylor[pole] * size ** (2 * pole) * _cancel_poles(pole, offset, pt.log(size))
    else:
        cosine = (-1) ** (pole + 1) * np.sin(np.pi * offset / 2)
        cusp = np.pi * special.rgamma(s) / (2 * cosine) * size ** np.float64(s - 1)
    needed = np.flatnonzero(np.abs(coefficients) * np.pi ** (2 * k) > 1e-18)[-1] + 1
    square, polynomial = angle**2, 0
    for coefficient in coefficients[:needed][::-1]:
        polynomial = polynomial * square + coefficient
    return polynomial + pt.switch(is_tie, 0, cusp)


def _cancel_poles(pole: int, offset: float, log_angle: TensorVariable) -> TensorVariable:
    """Add the two terms of the expansion that are infinite at s = 2·pole + 1.

    With ε = offset their sum is proportional to ζ(1 + ε) − g θ^ε / ε, where
    g = (πε/2) / sin(πε/2) · Γ(s − ε) / Γ(s). Both ζ(1 + ε) − 1/ε and log(g) / ε are power series.
    """
    k = np.arange(len(_STIELTJES))
    regular_zeta = np.sum(_STIELTJES * (-offset) ** k / special.factorial(k))
    sine_part = np.sum(special.zeta(2 * k + 2) / (k + 1) * (offset / 2) ** (2 * k + 1)) / 2
    gamma_part = np.sum(special.polygamma(k, 2 * pole + 1) * offset**k / special.factorial(k + 1))
    exponent = log_angle + (sine_part - gamma_part)
    return regular_zeta - (pt.expm1(np.float64(offset) * exponent) / offset if offset else exponent)


class PeriodicSobolev(TakesNames, Covariance):
    """The periodic Sobolev kernel: ``k(τ) = 1 + 2 Σ_{j≥1} j^(−2α) cos(2πjτ / period)``.

    The whole series is summed to rounding level.

    Parameters
    ----------
    input_dim : int
        Number of columns of ``X``.
    alpha : float
        Smoothness, above 1/2. It must be fixed unless ``n_terms`` is given.
    period : float or tensor
        Length of one cycle.
    n_terms : int, optional
        Stop at this frequency. The result is then a `TruncatedPeriodicSobolev`.
    active_dims : list of int or str, optional
        The one column to use.

    Examples
    --------
    >>> PeriodicSobolev(1, alpha=2)([[0.0]], [[0.3]]).eval(mode="FAST_COMPILE")
    array([[0.30081919]])
    """

    def __new__(
        cls,
        input_dim: int = 1,
        alpha: TensorLike | None = None,
        period: TensorLike = 1.0,
        n_terms: int | None = None,
        active_dims: ActiveDims = None,
    ) -> Any:
        if n_terms is None:
            return super().__new__(cls, input_dim, alpha, period, None, active_dims)
        return TruncatedPeriodicSobolev(input_dim, alpha, n_terms, period, active_dims)

    def __init__(
        self,
        input_dim: int,
        alpha: TensorLike,
        period: TensorLike = 1.0,
        n_terms: int | None = None,
        active_dims: ActiveDims = None,
    ) -> None:
        super().__init__(input_dim, active_dims)
        check_columns(self, single=True)
        fixed = fixed_value(parameter("alpha", alpha, above=0.5))
        if fixed is None:
            raise TypeError(
                "The exact PeriodicSobolev needs a fixed alpha. Pass n_terms= to learn alpha."
            )
        self.alpha = float(fixed)
        self.period = parameter("period", period)

    def full(self, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
        [lag] = differences(self, X, Xs)
        cycles = lag / self.period
        return 1 + 2 * _cosine_series(2 * self.alpha, 2 * np.pi * (cycles - pt.round(cycles)))

    def diag(self, X: TensorLike) -> TensorVariable:
        return (1 + 2 * special.zeta(2 * self.alpha)) * ones_for_rows(self, X)


class TruncatedPeriodicSobolev(FiniteFeatures):
    """`PeriodicSobolev` up to the frequency ``n_terms``, with ``2 n_terms + 1`` features.

    The basis is 1, √2 cos(2πjx / period), √2 sin(2πjx / period), and ``alpha`` may be random.

    Examples
    --------
    >>> f"{TruncatedPeriodicSobolev(1, alpha=2, n_terms=100).tail:.1e}"
    '6.6e-07'
    """

    def __init__(
        self,
        input_dim: int,
        alpha: TensorLike,
        n_terms: int,
        period: TensorLike = 1.0,
        active_dims: ActiveDims = None,
    ) -> None:
        super().__init__(input_dim, active_dims)
        check_columns(self, single=True)
        self.alpha = parameter("alpha", alpha, above=0.5)
        self.period = parameter("period", period)
        self.n_terms = count("n_terms", n_terms)
        # The constant has the same variance as the first pair.
        self.frequencies = np.r_[1.0, np.repeat(np.arange(1, n_terms + 1), 2)]
        self.names = ["constant", *fourier_names(np.arange(1, n_terms + 1))]

    @property
    def tail(self) -> float:
        """The variance left out, ``2 Σ j^(−2α)`` over ``j > n_terms``: the largest error in k."""
        alpha = fixed_value(self.alpha)
        if alpha is None:
            raise ValueError("The tail depends on alpha. Build the kernel at a fixed alpha for it.")
        return float(2 * special.zeta(2 * alpha, self.n_terms + 1))

    def basis(self, X: TensorLike) -> TensorVariable:
        x = active_columns(self, X)[:, 0]
        waves = fourier_basis(x, self.period, np.arange(1, self.n_terms + 1))
        return pt.concatenate([pt.ones_like(x)[:, None], np.sqrt(2) * waves], axis=1)

    def weight_factor(self) -> TensorVariable:
        return nan_unless(self.alpha > 0.5, pt.power(self.frequencies, -self.alpha))
