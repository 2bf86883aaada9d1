"""Kernels with finitely many features: the weight-space view."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import Covariance
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.cov._factor import whitener
from pmgp.cov.arguments import ActiveDims, active_columns, check_columns, count, parameter
from pmgp.cov.feature_map import FeatureMap
from pmgp.cov.term import TakesNames
from pmgp.graphs.interpreter import fixed_value, known_shape
from pmgp.graphs.tensors import as_tensor, safe_sqrt


class FiniteFeatures(TakesNames, Covariance):
    """Base of the kernels of ``f(x) = basis(x) · w``, with Gaussian weights ``w``.

    A subclass gives `basis` and `weight_factor`. ``names`` labels the weights, or is None.

    Examples
    --------
    >>> Fourier(1, period=7.0, harmonics=2).features([[0.0]]).eval(mode="FAST_COMPILE").round()
    array([[1., 0., 1., 0.]])
    """

    names: list[str] | None = None

    def basis(self, X: TensorLike) -> TensorVariable:
        """Give the n × m basis functions at the unsliced ``X``.

        Examples
        --------
        >>> slope = pmgp.cov.Features(1, None, weight_cov=4.0)
        >>> slope.basis(np.array([[1.0], [3.0]])).eval().tolist()
        [[1.0], [3.0]]
        """
        raise NotImplementedError

    def weight_factor(self) -> TensorVariable:
        """Give the m prior sds of the weights, or an m × m matrix L with covariance L Lᵀ.

        Examples
        --------
        >>> pmgp.cov.Features(1, None, weight_cov=4.0).weight_factor().eval().tolist()
        [2.0]
        """
        raise NotImplementedError

    def features(self, X: TensorLike) -> TensorVariable:
        """Give the n × m matrix F with K = F Fᵀ.

        Examples
        --------
        >>> slope = pmgp.cov.Features(1, None, weight_cov=4.0)
        >>> slope.features(np.array([[1.0], [3.0]])).eval().tolist()
        [[2.0], [6.0]]
        """
        basis, factor = self.basis(X), self.weight_factor()
        return basis * factor if factor.ndim == 1 else basis @ factor

    def full(self, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
        features = self.features(X)
        return features @ (features if Xs is None else self.features(Xs)).T

    def diag(self, X: TensorLike) -> TensorVariable:
        return pt.sum(self.features(X) ** 2, axis=1)


class Features(FiniteFeatures):
    """Bayesian linear regression on features: ``k(x, x′) = φ(x)ᵀ weight_cov φ(x′)``.

    Parameters
    ----------
    input_dim : int
        Number of columns of ``X``.
    phi : callable or None
        Maps the n rows of the active columns to an n × m matrix, each row on its own. None uses
        the columns themselves. Written with ``pytensor.tensor`` it may hold random variables and
        has derivatives; written with NumPy or SciPy it has neither.
    weight_cov : float, array or tensor
        One variance for all weights, m variances, or an m × m covariance, which may be singular.
    names : list of str, optional
        A label for each weight.
    active_dims : list of int or str, optional
        The columns to use.
    chol : array or tensor, optional
        In place of ``weight_cov``, an m × m factor L of it, such as ``pm.LKJCholeskyCov`` gives.
    intercept : bool
        Put a column of ones before the features.

    Examples
    --------
    >>> line = Features(1, lambda X: X ** np.arange(2), [4.0, 1.0], names=["level", "slope"])
    >>> line([[2.0]], [[3.0]]).eval(mode="FAST_COMPILE").tolist()
    [[10.0]]
    """

    phi_name, intercept = "phi", False

    def __init__(
        self,
        input_dim: int,
        phi: Callable | None,
        weight_cov: TensorLike = 1.0,
        names: Sequence[str] | None = None,
        active_dims: ActiveDims = None,
        *,
        chol: TensorLike | None = None,
        intercept: bool = False,
    ) -> None:
        super().__init__(input_dim, active_dims)
        check_columns(self)
        if chol is None:
            self._factor = _factor_of(weight_cov)
        elif isinstance(weight_cov, float) and weight_cov == 1.0:
            self._factor = _square_matrix("chol", chol)
        else:
            raise ValueError("weight_cov and chol both set the weights' prior. Pass only one.")
        shape = known_shape(self._factor)
        width = shape[0] if shape else None
        if names is not None:
            self.names = [] if isinstance(names, str) else [str(name) for name in names]
            distinct = len(set(self.names))
            if not distinct or distinct != len(self.names) or width not in (None, distinct):
                raise ValueError(f"names is {names!r}. Pass one distinct name for each weight.")
            width = len(self.names)
        self.phi, self.intercept = phi, bool(intercept)
        width = width and width - self.intercept
        self._map = FeatureMap(self.phi_name, _identity if phi is None else phi, self.n_dims, width)

    def basis(self, X: TensorLike) -> TensorVariable:
        features = self._map(active_columns(self, X))
        ones = pt.ones_like(features[:, :1])
        return pt.concatenate([ones, features], axis=1) if self.intercept else features

    def weight_factor(self) -> TensorVariable:
        ones = np.ones((self._map.width or 0) + self.intercept)
        return self._factor if self._factor.ndim else self._factor * ones


def _identity(X: TensorLike) -> TensorVariable:
    return X


def _square_matrix(name: str, value: TensorLike) -> TensorVariable:
    matrix = parameter(name, value, above=-np.inf, max_ndim=2)
    shape = known_shape(matrix)
    if matrix.ndim != 2 or (shape and shape[0] != shape[1]):
        raise ValueError(
            f"{name} has shape {shape}. Pass a square matrix, one row for each weight."
        )
    return matrix


def _factor_of(weight_cov: TensorLike) -> TensorVariable:
    if as_tensor("weight_cov", weight_cov).ndim < 2:
        return safe_sqrt(parameter("weight_cov", weight_cov, or_equal=True, max_ndim=1))
    matrix = _square_matrix("weight_cov", weight_cov)
    factor = pt.specify_shape(matrix @ whitener(matrix), matrix.type.shape)
    fixed = fixed_value(factor)
    if fixed is None:
        return factor
    if np.isnan(fixed).any():
        raise ValueError(
            "weight_cov is not symmetric and positive semi-definite. Pass a covariance matrix, "
            "or pass a factor of one as chol=."
        )
    return pt.constant(fixed)


class Mercer(Features):
    """A kernel given by its eigenvalues and eigenfunctions: ``k(s, t) = Σ μⱼ ψⱼ(s) ψⱼ(t)``.

    Parameters
    ----------
    input_dim : int
        Number of columns of ``X``.
    eigenvalues : array or tensor
        The m values μⱼ ≥ 0.
    basis : callable
        Maps the n rows of the active columns to the n × m values ψⱼ, as ``phi`` in `Features`.
    names : list of str, optional
        A label for each eigenfunction.
    active_dims : list of int or str, optional
        The columns to use.

    Examples
    --------
    >>> j = np.arange(1, 200)
    >>> bridge = Mercer(1, (np.pi * j) ** -2.0, lambda X: np.sqrt(2) * pt.sin(np.pi * j * X))
    >>> bridge([[0.5]]).eval(mode="FAST_COMPILE").round(2)
    array([[0.25]])
    """

    phi_name = "basis"

    def __init__(
        self,
        input_dim: int,
        eigenvalues: TensorLike,
        basis: Callable,
        names: Sequence[str] | None = None,
        active_dims: ActiveDims = None,
    ) -> None:
        self.eigenvalues = pt.atleast_1d(
            parameter("eigenvalues", eigenvalues, or_equal=True, max_ndim=1)
        )
        super().__init__(input_dim, basis, self.eigenvalues, names, active_dims)


def fourier_basis(x: TensorVariable, period: TensorVariable, orders: np.ndarray) -> TensorVariable:
    """Give the cosine and then the sine of each harmonic, as columns."""
    # The remainder is exact, so the phase keeps its precision far from zero.
    angles = (2 * np.pi * (pt.mod(x, period) / period))[:, None] * np.repeat(orders, 2)
    return pt.cos(angles - np.tile([0, np.pi / 2], len(orders)))


def fourier_names(orders: np.ndarray) -> list[str]:
    """Label the columns of `fourier_basis`."""
    return [f"{wave}{order}" for order in orders for wave in ("cos", "sin")]


class Fourier(FiniteFeatures):
    """A seasonal term: ``k(τ) = Σⱼ variances[j] cos(2πjτ / period)``, with no constant.

    Parameters
    ----------
    input_dim : int
        Number of columns of ``X``.
    period : float or tensor
        Length of one cycle.
    harmonics : int
        Number of harmonics. Each has a cosine and a sine weight, named ``cos1``, ``sin1``, ….
    variances : float, array or tensor
        Prior variance of the weights: one for all, or one for each harmonic.
    active_dims : list of int or str, optional
        The one column to use.

    Examples
    --------
    >>> Fourier(1, period=365.25, harmonics=2, variances=[1.0, 0.25]).names
    ['cos1', 'sin1', 'cos2', 'sin2']
    """

    def __init__(
        self,
        input_dim: int,
        period: TensorLike,
        harmonics: int,
        variances: TensorLike = 1.0,
        active_dims: ActiveDims = None,
    ) -> None:
        super().__init__(input_dim, active_dims)
        check_columns(self, single=True)
        self.period = parameter("period", period)
        self.harmonics = count("harmonics", harmonics)
        self.variances = parameter("variances", variances, or_equal=True, max_ndim=1)
        shape = known_shape(self.variances)
        if shape not in [None, (), (harmonics,)]:
            raise ValueError(
                f"variances has shape {shape} for {harmonics} harmonics. "
                "Pass a scalar, or one variance for each harmonic."
            )
        self.names = fourier_names(np.arange(1, harmonics + 1))

    def basis(self, X: TensorLike) -> TensorVariable:
        orders = np.arange(1, self.harmonics + 1)
        return fourier_basis(active_columns(self, X)[:, 0], self.period, orders)

    def weight_factor(self) -> TensorVariable:
        sds = safe_sqrt(self.variances) * np.ones(self.harmonics)
        return sds[np.repeat(np.arange(self.harmonics), 2)]
