"""Finite-feature kernels that stand for another kernel, and report their error."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import BaseCovariance, Covariance
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.cov._factor import whitener
from pmgp.cov.arguments import active_columns, as_inputs, count, fixed_inputs, nan_unless, parameter
from pmgp.cov.features import FiniteFeatures
from pmgp.cov.stationary import centred, spectral_density
from pmgp.graphs.interpreter import Point, at_point, fixed_value, interpret
from pmgp.graphs.tensors import safe_sqrt

_BLOCK_ROWS = 1024


class Approximation(FiniteFeatures):
    """Base of the finite-feature kernels that stand for ``cov_func``."""

    def __init__(self, cov_func: Covariance) -> None:
        if not isinstance(cov_func, Covariance):
            raise TypeError(
                f"cov_func must be a covariance function with an input_dim, not {type(cov_func)}."
            )
        super().__init__(cov_func.input_dim, cov_func.active_dims)
        self.cov_func = cov_func

    def without_edges(self) -> FiniteFeatures:
        """Give the kernel of the same resolution, but with no boundary that pins f to zero.

        Examples
        --------
        >>> basis = pmgp.cov.HilbertSpace(pm.gp.cov.Matern32(1, 1.0), m=20, domain=(0, 5))
        >>> bool(basis.without_edges().diag([[0.0]]).eval(mode="FAST_COMPILE")[0] > 0.9)
        True
        """
        return self

    def approximation_error(self, X: TensorLike, point: Point = None) -> float:
        """Give the largest error in the covariance over all pairs of rows of ``X``.

        Parameters
        ----------
        X : array
            The inputs at which the kernel will be used. The time grows as their number squared.
        point : dict, optional
            Values of the random hyperparameters, by name.

        Returns
        -------
        float
            The largest ``|k_approximate − k|``, divided by the largest variance of ``k``.

        Examples
        --------
        >>> X = np.linspace(0, 1, 5)[:, None]
        >>> kernel = pmgp.cov.InducingPoints(pm.gp.cov.Matern32(1, ls=1.0), X)
        >>> kernel.approximation_error(X) < 1e-10
        True
        """
        X = fixed_inputs(X, self.input_dim)
        rows, columns = (pt.tensor(dtype="float64", shape=(None, X.shape[1])) for _ in range(2))
        graphs, _ = at_point([self.features(X), centred(self.cov_func, rows, columns)], point)
        features, exact = interpret([], graphs[0])(), interpret([rows, columns], graphs[1])
        blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, len(X), _BLOCK_ROWS)]
        error = variance = 0.0
        for i, left in enumerate(blocks):
            for right in blocks[i:]:
                block = exact(X[left], X[right])
                error = np.maximum(error, np.abs(features[left] @ features[right].T - block).max())
                variance = np.maximum(variance, block.max())
        if not np.isfinite(error):
            raise ValueError("The kernel is not finite on X. Check the values in point.")
        return float(error / variance) if error else 0.0


def holds_approximation(kernel: BaseCovariance) -> bool:
    """Whether a kernel is an `Approximation`, or is made of kernels of which one is."""
    if isinstance(kernel, list | tuple):
        return any(map(holds_approximation, kernel))
    return isinstance(kernel, Approximation) or (
        isinstance(kernel, BaseCovariance) and holds_approximation([*vars(kernel).values()])
    )


class HilbertSpace(Approximation):
    """A stationary kernel in a sine basis on a box (Solin and Särkkä, 2020).

    ``k(x, x′) = Σⱼ S(ωⱼ) φⱼ(x) φⱼ(x′)``, where S is the spectral density and, in each column,
    ``φⱼ(x) = √(2/W) sin(ωⱼ (x − lower))``, ``ωⱼ = πj / W`` and ``W = upper − lower``.

    Parameters
    ----------
    cov_func : Covariance
        A kernel with a ``power_spectral_density``.
    m : int or list of int
        Number of basis functions for each active column; at most 100,000 in all.
    domain : pair, or list of pairs
        ``(lower, upper)`` for each active column. The variance falls to zero at the edges, so
        leave a few lengthscales beyond the data and the new points. Inputs outside raise, or
        give NaN if they are symbolic.

    Examples
    --------
    >>> import pymc as pm
    >>> kernel = HilbertSpace(pm.gp.cov.ExpQuad(1, ls=1.0), m=40, domain=(-5, 15))
    >>> kernel.approximation_error(np.linspace(0, 10, 50)) < 1e-8
    True
    """

    def __init__(self, cov_func: Covariance, m: int | Sequence[int], domain: TensorLike) -> None:
        super().__init__(cov_func)
        sizes: list = list(m) if isinstance(m, Sequence | np.ndarray) else [m] * self.n_dims
        self.m = [count("m", size) for size in sizes]
        if len(self.m) != self.n_dims:
            raise ValueError(f"m has {len(self.m)} entries. Pass one for each active column.")
        count("The product of m", math.prod(self.m))
        edges = fixed_value(parameter("domain", domain, above=-np.inf, max_ndim=2))
        if edges is None or np.atleast_2d(edges).shape != (self.n_dims, 2):
            raise ValueError(
                f"domain must hold one fixed (lower, upper) pair for each of the {self.n_dims} "
                "active column(s)."
            )
        self.domain = np.atleast_2d(edges)
        self._widths = self.domain[:, 1] - self.domain[:, 0]
        if np.any(self._widths <= 0):
            raise ValueError(f"domain is {self.domain.tolist()}. Put each lower edge first.")
        self._frequencies = np.pi * (np.indices(self.m).reshape(self.n_dims, -1).T + 1)
        self._frequencies /= self._widths
        self._density = spectral_density(cov_func, self._frequencies)
        if self._density is None:
            raise ValueError(
                "cov_func has no spectral density, which HilbertSpace needs. Use a scaled "
                "stationary kernel or a sum of them on the same columns, or use InducingPoints."
            )

    def basis(self, X: TensorLike) -> TensorVariable:
        X = active_columns(self, X)
        inside = (self.domain[:, 0] <= X) & (self.domain[:, 1] >= X)
        fixed = fixed_value(inside)
        if fixed is not None and not fixed.all():
            raise ValueError(
                f"Row {np.argwhere(~fixed)[0, 0]} of X is outside the domain "
                f"{self.domain.tolist()}. Widen it to hold the data and all new points."
            )
        offsets = nan_unless(inside, X - self.domain[:, 0])
        waves = [pt.sin(offsets[:, [i]] * self._frequencies[:, i]) for i in range(self.n_dims)]
        return pt.mul(np.sqrt(np.prod(2 / self._widths)), *waves)

    def weight_factor(self) -> TensorVariable:
        return safe_sqrt(self._density)

    def without_edges(self) -> FiniteFeatures:
        return _BandLimited(self)


class _BandLimited(FiniteFeatures):
    """A `HilbertSpace`'s frequencies, and 0, with cosines beside the sines: a stationary kernel."""

    def __init__(self, sines: HilbertSpace) -> None:
        super().__init__(sines.input_dim, sines.active_dims)
        self.cov_func, self.lower = sines.cov_func, sines.domain[:, 0]
        # In each column, an order j > 0 stands for a sine and any other for a cosine.
        orders = np.indices(2 * np.array(sines.m) + 1).reshape(self.n_dims, -1).T - sines.m
        widths = sines.domain[:, 1] - self.lower
        self.frequencies, self.phases = np.pi * abs(orders) / widths, np.pi / 2 * (orders > 0)
        self.cell = np.prod(np.where(orders, 1.0, 0.5) / widths, axis=1)

    def basis(self, X: TensorLike) -> TensorVariable:
        offsets = active_columns(self, X) - self.lower
        columns = zip(self.frequencies.T, self.phases.T, strict=True)
        return math.prod(
            pt.cos(offsets[:, [i]] * w - phase) for i, (w, phase) in enumerate(columns)
        )

    def weight_factor(self) -> TensorVariable:
        return safe_sqrt(self.cell * spectral_density(self.cov_func, self.frequencies))


class InducingPoints(Approximation):
    """A kernel projected on its values at ``Xu``: ``k(x, Xu) k(Xu, Xu)⁻¹ k(Xu, x′)``.

    This is the Nyström, or subset-of-regressors, kernel. Its variance is too small away from
    ``Xu``. Directions in which ``k(Xu, Xu)`` is zero to rounding are left out; no jitter is added.

    Parameters
    ----------
    cov_func : Covariance
        The kernel to stand for.
    Xu : array or tensor
        The m inducing points, with the same columns as ``X``.

    Examples
    --------
    >>> import pymc as pm
    >>> kernel = InducingPoints(pm.gp.cov.ExpQuad(1, ls=1.0), np.linspace(0, 10, 25))
    >>> kernel.approximation_error(np.linspace(0, 10, 50)) < 1e-5
    True
    """

    def __init__(self, cov_func: Covariance, Xu: TensorLike) -> None:
        super().__init__(cov_func)
        self.Xu = as_inputs(parameter("Xu", Xu, above=-np.inf, max_ndim=2), self.input_dim, "Xu")
        if self.Xu.type.shape[0] is not None:
            count("The number of rows of Xu", self.Xu.type.shape[0], most=10_000)

    def basis(self, X: TensorLike) -> TensorVariable:
        return centred(self.cov_func, as_inputs(X, self.input_dim), self.Xu)

    def weight_factor(self) -> TensorVariable:
        return whitener(centred(self.cov_func, self.Xu, self.Xu))
