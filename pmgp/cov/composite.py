"""Kernels that are sums and products of simpler ones."""

from __future__ import annotations

import itertools
import math
import operator
from functools import reduce

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import Constant, Cosine, Covariance, ExpQuad, Periodic, Stationary
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.cov.arguments import (
    ActiveDims,
    check_columns,
    count,
    differences,
    nan_unless,
    ones_for_rows,
    parameter,
)
from pmgp.cov.matern import Matern, scaled_square_distance
from pmgp.cov.term import TakesNames
from pmgp.graphs.interpreter import fixed_value, known_shape
from pmgp.graphs.tensors import as_tensor

_MAX_HARMONICS = 200


class Composite(TakesNames, Covariance):
    """Base of the kernels that equal an expression in simpler ones.

    Examples
    --------
    >>> type(QuasiPeriodic(1, period=1.0, ls=1.0, decay=5.0).expand()).__name__
    'Prod'
    """

    def expand(self) -> Covariance:
        """Give the same kernel in PyMC's kernels and `Matern`, to apply to the unsliced ``X``.

        Examples
        --------
        >>> kernel, X = pmgp.cov.QuasiPeriodic(1, period=2.0, ls=1.0, decay=5.0), np.eye(2, 1)
        >>> np.allclose(kernel.expand()(X).eval(), kernel(X).eval())
        True
        """
        raise NotImplementedError


class SpectralMixture(Composite):
    """A sum of damped cosines (Wilson and Adams, 2013).

    ``k(τ) = Σ_q weights[q] · envelope(‖τ / ls[q]‖) · Π_d cos(2π τ_d / periods[q, d])``.

    Parameters
    ----------
    input_dim : int
        Number of columns of ``X``.
    weights : array or tensor
        The variance of each of the Q components.
    periods, ls : float, array or tensor
        One value for all components, Q values, or Q rows with a value for each active column.
    nu : float or tensor, optional
        Use a Matérn envelope of this smoothness in place of ``exp(−r²/2)``.
    active_dims : list of int or str, optional
        The columns to use.

    Examples
    --------
    >>> kernel = SpectralMixture(1, weights=[1.0, 0.5], periods=[7.0, 30.0], ls=50.0, nu=1.5)
    >>> kernel([[0.0]], diag=True).eval(mode="FAST_COMPILE").tolist()
    [1.5]
    """

    def __init__(
        self,
        input_dim: int,
        weights: TensorLike,
        periods: TensorLike,
        ls: TensorLike,
        nu: TensorLike | None = None,
        active_dims: ActiveDims = None,
    ) -> None:
        super().__init__(input_dim, active_dims)
        check_columns(self)
        self.weights = pt.atleast_1d(parameter("weights", weights, or_equal=True, max_ndim=1))
        shape = known_shape(self.weights)
        if not shape or not shape[0]:
            raise ValueError("weights needs a known length of 1 or more: one for each component.")
        self.n_components = shape[0]
        self.periods = self._by_component("periods", periods)
        self.ls = self._by_component("ls", ls)
        self.nu = None if nu is None else parameter("nu", nu)

    def _by_component(self, name: str, value: TensorLike) -> TensorVariable:
        tensor, shape = parameter(name, value, max_ndim=2), (self.n_components, self.n_dims)
        given = known_shape(tensor)
        if given not in [None, (), shape[:1], shape]:
            raise ValueError(
                f"{name} has shape {given}, but weights has {shape[0]} component(s). "
                f"Pass a scalar, or shape {shape[:1]} or {shape}."
            )
        return (tensor[:, None] if tensor.ndim == 1 else tensor) * np.ones(shape)

    def _components(self) -> list[tuple[TensorVariable, Stationary, TensorVariable]]:
        """Give the weight, envelope and periods of each component."""
        weights, components = nan_unless(self.weights >= 0, self.weights), []
        for q in range(self.n_components):
            options = {"ls": pt.abs(self.ls[q]), "active_dims": self.active_dims}
            if self.nu is None:
                envelope = ExpQuad(self.input_dim, **options)
            else:
                envelope = Matern(self.input_dim, self.nu, **options)
            components.append((weights[q], envelope, self.periods[q]))
        return components

    def expand(self) -> Covariance:
        terms = []
        for weight, envelope, periods in self._components():
            waves = [
                Cosine(self.input_dim, ls=periods[i], active_dims=[dim])
                for i, dim in enumerate(self.active_dims)
            ]
            terms.append(reduce(operator.mul, waves, envelope * weight))
        return reduce(operator.add, terms)

    def full(self, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
        # PyMC's own distances would lose accuracy far from zero.
        lags, terms = differences(self, X, Xs), []
        for weight, envelope, periods in self._components():
            square_distance = scaled_square_distance(lags, envelope.ls)
            waves = [pt.cos(2 * np.pi * lag / periods[i]) for i, lag in enumerate(lags)]
            damping = envelope.full_from_distance(square_distance, squared=True)
            terms.append(pt.mul(weight, damping, *waves))
        return pt.add(*terms)

    def diag(self, X: TensorLike) -> TensorVariable:
        valid = pt.all(self.weights >= 0)
        if self.nu is not None:
            valid = valid & (self.nu > 0)
        return nan_unless(valid, self.weights.sum()) * ones_for_rows(self, X)

    def power_spectral_density(self, omega: TensorLike) -> TensorVariable:
        """Give the envelopes' densities, moved to ±2π / period in each column."""
        omega = as_tensor("omega", omega)
        signs = np.array(list(itertools.product([-1.0, 1.0], repeat=self.n_dims)))
        terms = [
            weight * envelope.power_spectral_density(omega - 2 * np.pi * sign / periods)
            for weight, envelope, periods in self._components()
            for sign in signs
        ]
        return pt.add(*terms) / len(signs)


class QuasiPeriodic(Composite):
    """A periodic pattern that drifts: PyMC's ``Periodic`` times a Matérn kernel.

    ``k(τ) = exp(−sin²(πτ / period) / (2 ls²)) · Matern_ν(τ / decay)``.

    With ``harmonics=J`` the periodic factor is instead ``Σ w_j cos(2πjτ / period)`` for j from 0
    to J. The weights are those of its cosine series, scaled to add up to 1.

    Parameters
    ----------
    input_dim : int
        Number of columns of ``X``.
    period, ls : float or tensor
        As in ``pm.gp.cov.Periodic``: a smaller ``ls`` allows more detail within a period.
    decay : float or tensor
        The lengthscale over which the pattern changes.
    nu : float or tensor
        Smoothness of that change.
    harmonics : int, optional
        A fixed number of harmonics, at most 200. A few cost far less than the whole series.
    active_dims : list of int or str, optional
        The one column to use.

    Examples
    --------
    >>> kernel = QuasiPeriodic(1, period=1.0, ls=0.7, decay=10.0, nu=0.5, harmonics=3)
    >>> kernel([[0.0]], [[10.0]]).eval(mode="FAST_COMPILE").round(4)
    array([[0.3679]])
    """

    def __init__(
        self,
        input_dim: int,
        period: TensorLike,
        ls: TensorLike,
        decay: TensorLike,
        nu: TensorLike = 1.5,
        harmonics: int | None = None,
        active_dims: ActiveDims = None,
    ) -> None:
        super().__init__(input_dim, active_dims)
        check_columns(self, single=True)
        self.period = parameter("period", period)
        self.ls = parameter("ls", ls)
        self.decay = parameter("decay", decay)
        self.nu = parameter("nu", nu)
        self.harmonics = (
            None if harmonics is None else count("harmonics", harmonics, _MAX_HARMONICS)
        )

    def _envelope(self) -> Matern:
        return Matern(self.input_dim, self.nu, self.decay, active_dims=self.active_dims)

    def _periodic(self) -> Periodic:
        return Periodic(self.input_dim, self.period, ls=self.ls, active_dims=self.active_dims)

    def _weights(self, harmonics: int) -> TensorVariable:
        orders = pt.constant(np.arange(harmonics + 1.0))
        weights = self._periodic().power_spectral_density_approx(orders)
        return weights / weights.sum()

    def expand(self) -> Covariance:
        if self.harmonics is None:
            return self._envelope() * self._periodic()
        weights = self._weights(self.harmonics)
        waves = [
            Cosine(self.input_dim, ls=self.period / j, active_dims=self.active_dims) * weights[j]
            for j in range(1, self.harmonics + 1)
        ]
        return self._envelope() * reduce(operator.add, waves, Constant(weights[0]))

    def full(self, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
        [lag] = differences(self, X, Xs)
        angle = 2 * np.pi * lag / self.period
        if self.harmonics is None:
            pattern = self._periodic().full_from_distance(pt.sin(angle / 2) / self.ls)
        else:
            weights = self._weights(self.harmonics)
            waves = (weights[j] * pt.cos(j * angle) for j in range(1, self.harmonics + 1))
            pattern = pt.add(weights[0], *waves)
        return self._envelope().full(X, Xs) * pattern

    def diag(self, X: TensorLike) -> TensorVariable:
        return self._envelope().diag(X)

    def power_spectral_density(self, omega: TensorLike) -> TensorVariable:
        """Give the Matérn density, moved to each harmonic and weighted."""
        harmonics = self.harmonics
        if harmonics is None:
            ls = fixed_value(self.ls)
            if ls is None or ls < 1e-3:
                raise NotImplementedError(
                    "The spectral density of QuasiPeriodic is a series whose length grows as "
                    "1/ls. Pass harmonics=, or a fixed ls of at least 0.001."
                )
            # The weights fall like exp(−2 j² ls²), so this reaches rounding level.
            harmonics = math.ceil(4.5 / ls) + 15
        shifts = 2 * np.pi * np.arange(harmonics + 1.0)[:, None] / self.period
        omega, density = as_tensor("omega", omega)[:, None], self._envelope().power_spectral_density
        return (density(omega - shifts) + density(omega + shifts)) @ self._weights(harmonics) / 2
