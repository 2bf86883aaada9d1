"""Make use of stationarity in a kernel that the user supplies."""

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import Covariance, Stationary
from pytensor.tensor import TensorVariable


def spectral_density(cov_func: Covariance, omega: np.ndarray) -> TensorVariable | None:
    """Give a kernel's spectral density, or None. PyMC has several ways to say it has none."""
    try:
        density = cov_func.power_spectral_density(pt.constant(omega))
    except (AttributeError, NotImplementedError, TypeError, ValueError):
        return None
    return density if isinstance(density, TensorVariable) and density.ndim == 1 else None


def centred(
    cov_func: Covariance, X: TensorVariable, Xs: TensorVariable | None = None
) -> TensorVariable:
    """Give ``cov_func(X, Xs)``, on centred inputs if the kernel is known to be stationary.

    PyMC's distances lose accuracy far from zero, and the shift changes nothing else.
    """
    omega = np.ones((1, getattr(cov_func, "n_dims", 1)))
    if not isinstance(cov_func, Stationary) and spectral_density(cov_func, omega) is None:
        return cov_func(X, Xs)
    centre = (X if Xs is None else Xs).mean(axis=0)
    return cov_func(X - centre, None if Xs is None else Xs - centre)
