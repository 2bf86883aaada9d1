"""The damped oscillator driven by white noise."""

from __future__ import annotations

from math import factorial

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import Covariance
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.cov.arguments import (
    ActiveDims,
    check_columns,
    differences,
    nan_unless,
    ones_for_rows,
    parameter,
)
from pmgp.cov.term import TakesNames
from pmgp.graphs.tensors import as_tensor

# Below this squared phase, this many terms of the series reach rounding level.
_NEAR_CRITICAL, _SERIES_TERMS = 0.01, 6


class DampedOscillator(TakesNames, Covariance):
    """The stationary solution, of unit variance, of ``f″ + 2ζω f′ + ω² f = white noise``.

    ``k = e^(−ζx) (cos(βx) + ζ sin(βx) / β)``, with ``x = ω |τ|``, ``ω = 2π / period`` and
    ``β = √(1 − ζ²)``. Past ζ = 1, β is imaginary and the kernel no longer oscillates.

    Parameters
    ----------
    input_dim : int
        Number of columns of ``X``.
    period : float or tensor
        The period with no damping.
    damping : float or tensor
        The damping ratio ζ > 0. At 1 the kernel is Matérn-3/2 with ``ls = √3 / ω``.
    active_dims : list of int or str, optional
        The one column to use.

    Examples
    --------
    >>> kernel = DampedOscillator(1, period=2 * np.pi, damping=1.0)
    >>> kernel([[0.0]], [[1.0]]).eval(mode="FAST_COMPILE").round(4)
    array([[0.7358]])
    """

    def __init__(
        self,
        input_dim: int,
        period: TensorLike,
        damping: TensorLike,
        active_dims: ActiveDims = None,
    ) -> None:
        super().__init__(input_dim, active_dims)
        check_columns(self, single=True)
        self.period = parameter("period", period)
        self.damping = parameter("damping", damping)

    def _if_valid(self, value: TensorVariable) -> TensorVariable:
        return nan_unless((self.period > 0) & (self.damping > 0), value)

    def full(self, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
        [lag] = differences(self, X, Xs)
        # Unlike abs, a switch keeps the second derivative at a tie.
        x = pt.switch(lag >= 0, lag, -lag) * (2 * np.pi / self.period)
        decay = self.damping * x
        square_phase = (1 - self.damping) * (1 + self.damping) * x**2

        # Each branch gets a harmless argument where it is not chosen, so gradients stay finite.
        is_near = pt.abs(square_phase) < _NEAR_CRITICAL
        small = pt.switch(is_near, square_phase, 0)
        phase = pt.sqrt(pt.switch(is_near, 1, pt.abs(square_phase)))

        series = 0
        for k in reversed(range(_SERIES_TERMS)):
            series = (1 + decay / (2 * k + 1)) / factorial(2 * k) - small * series
        oscillating = pt.cos(phase) + decay * pt.sin(phase) / phase
        # cosh and sinh would overflow, so factor out the slower of the two exponentials.
        fall = pt.expm1(-2 * phase) / 2
        overdamped = pt.exp(-(x**2) / (decay + phase)) * (1 + fall - decay * fall / phase)
        others = pt.exp(-decay) * pt.switch(is_near, series, oscillating)
        return self._if_valid(pt.switch(square_phase <= -_NEAR_CRITICAL, overdamped, others))

    def diag(self, X: TensorLike) -> TensorVariable:
        return self._if_valid(ones_for_rows(self, X))

    def power_spectral_density(self, omega: TensorLike) -> TensorVariable:
        """Give ``4ζω₀³ / ((ω₀² − ω²)² + (2ζω₀ω)²)`` for each row of ``omega``."""
        natural = 2 * np.pi / self.period
        ratio = as_tensor("omega", omega)[:, 0] / natural
        response = (1 - ratio**2) ** 2 + (2 * self.damping * ratio) ** 2
        return self._if_valid(4 * self.damping / (natural * response))
