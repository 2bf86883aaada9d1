"""A stationary kernel whose axes are turned."""

from __future__ import annotations

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.gp import cov as stock
from pymc.gp.cov import BaseCovariance, Covariance
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.cov.arguments import as_inputs, parameter
from pmgp.cov.composite import QuasiPeriodic, SpectralMixture
from pmgp.cov.oscillator import DampedOscillator
from pmgp.cov.term import Term
from pmgp.graphs.internals import factors_of, with_exact_distances
from pmgp.graphs.tensors import as_tensor


class Rotated(Covariance):
    """A stationary kernel on two columns, with its axes turned anticlockwise by `angle`.

    ``k(x, x′) = cov_func(u, u′)``, with ``u₁ = x₁ cos(angle) + x₂ sin(angle)`` and
    ``u₂ = x₂ cos(angle) − x₁ sin(angle)``. So the first lengthscale lies along the direction that
    is `angle` from the earlier column's axis, towards the later one's.

    Half a turn changes nothing, and a quarter turn swaps the two lengthscales. So give a random
    angle a range of π/2 if both lengthscales are free, or of π if the first is the longer.

    Parameters
    ----------
    cov_func : Covariance
        A stationary kernel that reads two columns, or sums and products of such kernels.
    angle : float or tensor
        In radians.

    Examples
    --------
    >>> ridges = Rotated(pm.gp.cov.ExpQuad(2, ls=[10.0, 0.5]), np.pi / 4)
    >>> ridges([[0, 0]], [[1, 1], [1, -1]]).eval(mode="FAST_COMPILE").round(2).tolist()
    [[0.99, 0.02]]
    """

    def __new__(
        cls, cov_func: BaseCovariance | None = None, angle: TensorLike | None = None
    ) -> Any:
        if type(cov_func) is Term:
            return Term(cls(cov_func.cov_func, angle), cov_func.columns, cov_func.name)
        return super().__new__(cls)

    def __init__(self, cov_func: Covariance, angle: TensorLike) -> None:
        if not isinstance(cov_func, Covariance):
            raise TypeError(f"cov_func is {cov_func!r}. Pass a covariance function on two columns.")
        name, columns = type(cov_func).__name__, sorted(_columns_read(cov_func))
        if len(columns) != 2:
            raise ValueError(
                f"Rotated turns two columns, but this {name} reads {len(columns)}. Turn the kernel "
                "of those two, and multiply the result by a kernel of any others."
            )
        super().__init__(cov_func.input_dim, columns)
        self.cov_func, self.angle = cov_func, parameter("angle", angle, above=-np.inf)

    def _turned(self, X: TensorVariable, origin: TensorVariable) -> TensorVariable:
        dims = self.active_dims.tolist()
        own = dict(zip(dims, turned((X - origin)[:, dims], self.angle), strict=True))
        return pt.stack([own.get(i, X[:, i]) for i in range(self.input_dim)], axis=1)

    def full(self, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
        given = [as_inputs(each, self.input_dim) for each in (X, Xs) if each is not None]
        # Turning about one of the points keeps the differences of inputs that are far from zero.
        return with_exact_distances(self.cov_func)(*(self._turned(x, given[0][0]) for x in given))

    def diag(self, X: TensorLike) -> TensorVariable:
        return self.cov_func(as_inputs(X, self.input_dim), diag=True)


def turned(plane: TensorVariable, angle: TensorVariable) -> list[TensorVariable]:
    """Return the two coordinates, along the turned axes, of points (n, 2)."""
    across, up, cos, sin = plane[:, 0], plane[:, 1], pt.cos(angle), pt.sin(angle)
    return [across * cos + up * sin, up * cos - across * sin]


_STATIONARY = stock.Stationary, DampedOscillator, QuasiPeriodic, Rotated, SpectralMixture


def _columns_read(kernel: BaseCovariance) -> set[int]:
    """Return the columns that a stationary kernel reads, and refuse any other."""
    if type(kernel) in (stock.Add, stock.Prod):
        return set().union(*map(_columns_read, factors_of(kernel)))
    if type(kernel) is stock.Exponentiated:
        return _columns_read(kernel.kernel)
    if isinstance(kernel, _STATIONARY):
        return {int(dim) % kernel.input_dim for dim in kernel.active_dims}
    if isinstance(kernel, Term):
        raise ValueError(
            "cov_func is a sum or a product of named terms. Put the Term outside: "
            'Term(Rotated(kernel, angle), ["x", "y"]).'
        )
    if isinstance(kernel, stock.Constant | stock.WhiteNoise) or (
        not isinstance(kernel, stock.BaseCovariance) and as_tensor("cov_func", kernel).ndim < 2
    ):
        return set()
    raise ValueError(
        f"Rotated takes stationary kernels, and {type(kernel).__name__} is not one. Turn its "
        "inputs with pm.gp.cov.WarpedInput."
    )
