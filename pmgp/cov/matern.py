"""The Matérn kernel of any smoothness."""

import math
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.gp.cov import Stationary
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.cov import matern_loops
from pmgp.cov.arguments import (
    ActiveDims,
    check_columns,
    differences,
    nan_unless,
    ones_for_rows,
    parameter,
)
from pmgp.cov.matern_loops import TABLE_SHAPE, correlation_and_slopes, correlation_in_place
from pmgp.cov.term import TakesNames
from pmgp.graphs.tensors import as_tensor


def matern_with_slopes(nu: ArrayLike, square_distance: ArrayLike) -> tuple[np.ndarray, ...]:
    """Give the Matérn correlation and its derivatives in ν and in r², on NumPy arrays.

    Examples
    --------
    >>> value, by_nu, by_square_distance = matern_with_slopes(2.0, 0.0)
    >>> float(by_square_distance)
    -1.0
    """
    nus, distances = np.asarray(nu, dtype=float), np.asarray(square_distance, dtype=float)
    shape = np.broadcast_shapes(nus.shape, distances.shape)
    if nus.size != 1:
        nus = np.broadcast_to(nus, shape)
    flat = np.broadcast_to(distances, shape).flatten(), *np.empty((2, math.prod(shape)))
    correlation_in_place(nus.flatten(), *flat)
    return tuple(result.reshape(shape) for result in flat)


def matern_correlation(nu: ArrayLike, square_distance: ArrayLike) -> np.ndarray:
    """Give the Matérn correlation at r² in lengthscales, on NumPy arrays that broadcast.

    The result is NaN where ν is not positive and finite, or r² is negative.

    Examples
    --------
    >>> matern_correlation(0.5, [0.0, 1.0]).round(4)
    array([1.    , 0.3679])
    """
    return matern_with_slopes(nu, square_distance)[0]


class MaternOp(Op):
    """Map ν (a scalar, or one for each distance) and r² to k, ∂k/∂ν and ∂k/∂r²."""

    __props__ = ()

    def make_node(self, nu: TensorVariable, square_distance: TensorVariable) -> Apply:
        return Apply(self, [nu, square_distance], [square_distance.type() for _ in range(3)])

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: list) -> None:
        for output, result in zip(outputs, matern_with_slopes(*inputs), strict=True):
            output[0] = result

    def infer_shape(self, *arguments: Any) -> list:
        return [arguments[-1][1]] * 3

    def pullback(self, inputs: Sequence, outputs: Sequence, cotangents: Sequence) -> list:
        nu, square_distance = inputs
        value, by_nu, by_distance = outputs
        of_value, of_by_nu, of_by_distance = (
            None if isinstance(cotangent.type, DisconnectedType) else cotangent
            for cotangent in cotangents
        )
        reason = "Matern has only a first derivative in nu."
        if of_by_nu is not None:
            return [grad_not_implemented(self, i, inputs[i], reason) for i in range(2)]
        if of_by_distance is None:
            nu_part = of_value * by_nu
            return [nu_part if nu.ndim else nu_part.sum(), of_value * by_distance]
        # For ν > 1 the slope is a multiple of the correlation of order ν − 1. Otherwise Bessel's
        # equation gives the curvature, and does not cancel.
        lower = pt.switch(nu > 1, nu - 1, 1)
        smooth = -0.5 * (nu / lower) ** 2 * self(lower, square_distance * (nu / lower))[2]
        apart = pt.switch(square_distance > 0, square_distance, np.inf)
        rough = (0.5 * nu * value + (nu - 1) * by_distance) / apart
        distance_part = of_by_distance * pt.switch(nu > 1, smooth, rough)
        if of_value is not None:
            distance_part += of_value * by_distance
        return [grad_not_implemented(self, 0, nu, reason), distance_part]


@register_funcify_default_op_cache_key(MaternOp)
def _numba_matern(op: MaternOp, node: Apply, **kwargs: object) -> tuple[Callable, int]:
    @numba_njit
    def matern(nu: np.ndarray, square_distance: np.ndarray) -> tuple[np.ndarray, ...]:
        shape = square_distance.shape
        value = square_distance.flatten()
        by_nu, by_distance = np.empty_like(value), np.empty_like(value)
        correlation_and_slopes(nu.flatten(), value, by_nu, by_distance, np.empty(TABLE_SHAPE))
        return value.reshape(shape), by_nu.reshape(shape), by_distance.reshape(shape)

    # PyTensor's cache holds a copy of the compiled loop, so its key follows the source.
    sources = (Path(path).read_bytes() for path in (__file__, matern_loops.__file__))
    return matern, zlib.crc32(b"".join(sources))


def matern_correlation_tensor(nu: TensorLike, square_distance: TensorLike) -> TensorVariable:
    """Give `matern_correlation` as a PyTensor expression, with gradients in both arguments.

    Examples
    --------
    >>> matern_correlation_tensor(pt.scalar("nu"), pt.matrix("r2")).ndim
    2
    """
    nu, square_distance = as_tensor("nu", nu), as_tensor("square_distance", square_distance)
    if nu.ndim:
        nu, square_distance = pt.broadcast_arrays(nu, square_distance)
    return MaternOp()(nu, square_distance)[0]


class Matern(TakesNames, Stationary):
    """The Matérn kernel for any smoothness ν > 0, which may be random.

    ``k = 2^(1−ν) / Γ(ν) · z^ν K_ν(z)``, with ``z = √(2ν) ‖(x − x′) / ls‖``.

    Parameters
    ----------
    input_dim : int
        Number of columns of ``X``.
    nu : float or tensor
        Smoothness. Draws have ``ceil(ν) − 1`` derivatives.
    ls, ls_inv : float, array or tensor
        Lengthscale or its inverse: one, or one for each active column. Pass one of the two.
    active_dims : list of int or str, optional
        The columns to use.

    Examples
    --------
    >>> Matern(1, nu=0.8, ls=2.0)([[0.0], [1.0]]).eval(mode="FAST_COMPILE").shape
    (2, 2)
    """

    def __init__(
        self,
        input_dim: int,
        nu: TensorLike,
        ls: TensorLike | None = None,
        ls_inv: TensorLike | None = None,
        active_dims: ActiveDims = None,
    ) -> None:
        super().__init__(
            input_dim,
            ls=None if ls is None else parameter("ls", ls, max_ndim=1),
            ls_inv=None if ls_inv is None else parameter("ls_inv", ls_inv, max_ndim=1),
            active_dims=active_dims,
        )
        check_columns(self)
        if self.ls.type.shape not in [(), (None,), (1,), (self.n_dims,)]:
            raise ValueError(
                f"ls has {self.ls.type.shape[0]} values for {self.n_dims} active column(s). "
                "Pass one lengthscale, or one for each active column."
            )
        self.nu = parameter("nu", nu)

    def _lengthscales(self) -> TensorVariable:
        return pt.abs(self.ls) * np.ones(self.n_dims)

    def full(self, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
        square_distance = scaled_square_distance(differences(self, X, Xs), self._lengthscales())
        return self.full_from_distance(square_distance, squared=True)

    def diag(self, X: TensorLike) -> TensorVariable:
        return nan_unless(self.nu > 0, ones_for_rows(self, X))

    def full_from_distance(self, dist: TensorLike, squared: bool = False) -> TensorVariable:
        """Give the correlation at distances measured in lengthscales."""
        dist = as_tensor("dist", dist)
        return matern_correlation_tensor(self.nu, dist if squared else dist**2)

    def power_spectral_density(self, omega: TensorLike) -> TensorVariable:
        """Give ``(2π/ν)^(D/2) Γ(ν + D/2) / Γ(ν) Π ls (1 + ‖ls ω‖² / 2ν)^(−ν − D/2)`` by row."""
        nu, ls, half_dims = self.nu, self._lengthscales(), self.n_dims / 2
        scaled = pt.sum((as_tensor("omega", omega) * ls) ** 2, axis=-1)
        log_constant = half_dims * pt.log(2 * np.pi / nu) + pt.gammaln(nu + half_dims)
        log_decay = (nu + half_dims) * pt.log1p(scaled / (2 * nu))
        return pt.prod(ls) * pt.exp(log_constant - pt.gammaln(nu) - log_decay)


def scaled_square_distance(lags: Sequence[TensorVariable], ls: TensorVariable) -> TensorVariable:
    """Sum (lag / ls)² over the columns."""
    return pt.add(*(pt.square(lag / ls[dim]) for dim, lag in enumerate(lags)))
