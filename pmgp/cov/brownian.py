"""Brownian motion and its integral."""

from __future__ import annotations

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import Covariance
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.cov.arguments import ActiveDims, active_columns, check_columns, nan_unless, parameter
from pmgp.cov.term import TakesNames
from pmgp.graphs.interpreter import fixed_value


class _StartsAtOrigin(TakesNames, Covariance):
    """A process in one column that is zero at ``origin`` and undefined before it."""

    def __init__(
        self, input_dim: int, origin: TensorLike = 0.0, active_dims: ActiveDims = None
    ) -> None:
        super().__init__(input_dim, active_dims)
        check_columns(self, single=True)
        self.origin = parameter("origin", origin, above=-np.inf)

    def _times(self, X: TensorLike) -> TensorVariable:
        times = active_columns(self, X)[:, 0]
        fixed, origin = fixed_value(times), fixed_value(self.origin)
        if fixed is not None and origin is not None and np.any(fixed < origin):
            raise ValueError(
                f"{type(self).__name__} starts at origin={float(origin)}, but X holds "
                f"{np.nanmin(fixed)}. Pass an origin at or below the smallest input."
            )
        return nan_unless(times >= self.origin, times)

    def _between(self, s: TensorVariable, t: TensorVariable) -> TensorVariable:
        raise NotImplementedError

    def full(self, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
        s = self._times(X)
        t = s if Xs is None else self._times(Xs)
        return self._between(s[:, None], t[None, :])

    def diag(self, X: TensorLike) -> TensorVariable:
        times = self._times(X)
        return self._between(times, times)


class Brownian(_StartsAtOrigin):
    """Brownian motion, or a random walk: ``k(s, t) = min(s, t) − origin``.

    Parameters
    ----------
    input_dim : int
        Number of columns of ``X``.
    origin : float or tensor
        Where the process is zero. Earlier inputs raise, or give NaN if they are symbolic.
    active_dims : list of int or str, optional
        The one column to use.

    Examples
    --------
    >>> Brownian(1)([[1.0], [3.0]]).eval(mode="FAST_COMPILE").tolist()
    [[1.0, 1.0], [1.0, 3.0]]
    """

    def _between(self, s: TensorVariable, t: TensorVariable) -> TensorVariable:
        # Tied inputs share the gradient equally.
        return pt.switch(s < t, s, pt.switch(t < s, t, 0.5 * (s + t))) - self.origin


class IntegratedBrownian(_StartsAtOrigin):
    """The integral of Brownian motion, which is the prior of the cubic smoothing spline.

    ``k(s, t) = a³/3 + a² |s − t| / 2``, with ``a = min(s, t) − origin``.

    Parameters
    ----------
    input_dim : int
        Number of columns of ``X``.
    origin : float or tensor
        Where the process and its slope are zero. Earlier inputs raise, or give NaN if they are
        symbolic.
    active_dims : list of int or str, optional
        The one column to use.

    Examples
    --------
    >>> IntegratedBrownian(1)([[3.0]], [[5.0]]).eval(mode="FAST_COMPILE").tolist()
    [[18.0]]
    """

    def _between(self, s: TensorVariable, t: TensorVariable) -> TensorVariable:
        # One branch for both terms keeps the derivatives right at ties.
        elapsed = pt.switch(s <= t, s, t) - self.origin
        gap = pt.switch(s <= t, t - s, s - t)
        return elapsed**2 * (elapsed / 3 + gap / 2)
