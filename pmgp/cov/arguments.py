"""Read and validate the inputs and hyperparameters of a kernel."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import Covariance
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.graphs.interpreter import fixed_value
from pmgp.graphs.tensors import as_tensor

type ActiveDims = Sequence[int] | Sequence[str] | np.ndarray | None

MAX_FEATURES = 100_000


def parameter(
    name: str, value: object, *, above: float = 0.0, or_equal: bool = False, max_ndim: int = 0
) -> TensorVariable:
    """Convert a hyperparameter. A fixed one must be finite and above the bound."""
    tensor = as_tensor(name, value)
    if max_ndim == 0 and tensor.type.shape == (1,):
        tensor = tensor[0]
    if tensor.ndim > max_ndim:
        allowed = ["a scalar", "a scalar or a vector", "a scalar, a vector or a matrix"][max_ndim]
        raise ValueError(f"{name} has {tensor.ndim} dimension(s). Pass {allowed}.")
    fixed = fixed_value(tensor)
    if fixed is not None:
        good = np.isfinite(fixed) & (fixed >= above if or_equal else fixed > above)
        if not good.all():
            bound = f" and {'at least' if or_equal else 'greater than'} {above:g}"
            raise ValueError(
                f"{name} must be finite{bound if np.isfinite(above) else ''}, "
                f"but it holds {fixed[~good].flat[0]:g}. Pass a value in that range."
            )
    return tensor


def count(name: str, value: object, most: int = MAX_FEATURES) -> int:
    """Validate a fixed number of terms."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a fixed whole number, not {value!r}.")
    if not 1 <= int(value) <= most:
        raise ValueError(f"{name} must be from 1 to {most:,}, not {int(value):,}.")
    return int(value)


def nan_unless(valid: TensorLike, value: object) -> TensorVariable:
    """Mark a random hyperparameter's invalid values, so that a sampler can reject them."""
    return value * pt.switch(valid, np.float64(1), np.nan)


def check_columns(kernel: Covariance, *, single: bool = False) -> None:
    """Validate ``active_dims``, which PyMC lets run one past the last column."""
    dims = kernel.active_dims
    if dims.ndim != 1 or dims.max() >= kernel.input_dim or dims.min() < -kernel.input_dim:
        raise ValueError(
            f"active_dims={dims.tolist()} does not fit input_dim={kernel.input_dim}. "
            f"Pass a list of columns from 0 to {kernel.input_dim - 1}."
        )
    if single and len(dims) != 1:
        raise ValueError(
            f"{type(kernel).__name__} acts on one column, but {len(dims)} are active. "
            "Choose one, such as active_dims=[0]."
        )


def as_inputs(X: TensorLike, input_dim: int, name: str = "X") -> TensorVariable:
    """Convert inputs to a matrix with one row for each point."""
    X = as_tensor(name, X)
    if X.ndim == 1 and input_dim == 1:
        X = X[:, None]
    if X.ndim != 2 or (X.type.shape[1] is not None and X.type.shape[1] < input_dim):
        raise ValueError(
            f"{name} has shape {X.type.shape}, but the kernel has input_dim={input_dim}. "
            f"Pass one row for each point and {input_dim} column(s)."
        )
    return X


def fixed_inputs(X: TensorLike, input_dim: int, name: str = "X") -> np.ndarray:
    """Convert inputs to a finite NumPy matrix with at least one row."""
    values = fixed_value(
        as_inputs(X.get_value() if hasattr(X, "get_value") else X, input_dim, name)
    )
    if values is None or not values.size or not np.isfinite(values).all():
        raise ValueError(
            f"{name} is empty, symbolic, or holds NaN or infinity. Pass rows of finite numbers."
        )
    return values


def active_columns(kernel: Covariance, X: TensorLike) -> TensorVariable:
    """Select the kernel's columns of ``X``."""
    return as_inputs(X, kernel.input_dim)[:, kernel.active_dims]


def differences(kernel: Covariance, X: TensorLike, Xs: TensorLike) -> list[TensorVariable]:
    """Give the matrix of x − x′ for each active column, before any scaling can round it."""
    X = as_inputs(X, kernel.input_dim)
    Xs = X if Xs is None else as_inputs(Xs, kernel.input_dim)
    return [X[:, dim][:, None] - Xs[:, dim][None, :] for dim in kernel.active_dims.tolist()]


def ones_for_rows(kernel: Covariance, X: TensorLike) -> TensorVariable:
    """Give the diagonal of a kernel of unit variance."""
    return pt.ones(as_inputs(X, kernel.input_dim).shape[0], dtype="float64")
