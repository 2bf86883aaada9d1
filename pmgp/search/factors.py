"""The base kernels of the search.

The optimiser moves a kernel's unconstrained *coordinates*, which refer to the scaled `Series`. Its
*parameters* are the same values in the user's units. Each base kernel takes one array, its slot in
the solvers' `Form`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
from pymc.gp.cov import BaseCovariance

from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Role
from pmgp.cov import Fourier
from pmgp.search.series import Series
from pmgp.structure.leaves.dot_product import DotProduct
from pmgp.structure.leaves.matern import HalfIntegerMatern

Array = np.ndarray
type Bounds = list[tuple[float | None, float | None]]
# A slot's value, and the map from the gradient in it to the gradient in the coordinates.
type Slot = tuple[Array, Callable[[Array], list[float]]]

FEWEST_CYCLES = 2.0
# The evidence is sharp in the frequency, so a unit step must be a small part of a cycle.
_STEPS_PER_CYCLE = 20.0


def positive_prior(value: float, spread: float = 1.0) -> str:
    return f"LogNormal, mu=np.log({value:.6g}), sigma={spread:.2g}"


@dataclass(frozen=True)
class BaseKernel(ABC):
    """One kind of factor in a candidate: its parameters, their priors, and how it is described."""

    name: str

    role = Role.ROWS

    def leaf(self, slot: int) -> Leaf:
        return DotProduct(self.name, (0,), slot)

    @abstractmethod
    def bounds(self, series: Series) -> Bounds: ...

    @abstractmethod
    def start(self, series: Series, cycles: float, place: float) -> list[float]:
        """Return first coordinates, given a frequency and a `place` from 0 (short) to 1 (long)."""

    @abstractmethod
    def slot(self, series: Series, at: Array) -> Slot:
        """Return the array that the solvers read, and the chain rule back to the coordinates."""

    @abstractmethod
    def parameters(self, series: Series, at: Array) -> dict[str, float]: ...

    @abstractmethod
    def priors(self, series: Series, **parameters: float) -> dict[str, str]:
        """Return each parameter's prior, as a distribution's name and then its arguments."""

    @abstractmethod
    def kernel(self, series: Series, **parameters: float) -> BaseCovariance: ...

    @abstractmethod
    def code(self, series: Series, **names: str) -> str:
        """Return `kernel` as source, in terms of these variables."""

    @abstractmethod
    def noun(self, series: Series, **parameters: float) -> str:
        """Describe it in words, as the first factor of a term."""

    @abstractmethod
    def clause(self, series: Series, **parameters: float) -> str:
        """Describe in words how it modifies the factor before it."""


@dataclass(frozen=True)
class MaternFactor(BaseKernel):
    """A Matérn kernel. Its coordinate is the log lengthscale."""

    order: int

    role = Role.PARAMETER

    @property
    def _pymc_class(self) -> str:
        return f"Matern{2 * self.order - 1}2"

    def leaf(self, slot: int) -> Leaf:
        return HalfIntegerMatern(self._pymc_class, (0,), 0, (slot,), 1, order=self.order)

    def bounds(self, series: Series) -> Bounds:
        return [(np.log(series.spacing), np.log(20.0))]

    def start(self, series: Series, cycles: float, place: float) -> list[float]:
        return [(1 - place) * np.log(2 * series.spacing)]

    def slot(self, series: Series, at: Array) -> Slot:
        ls = np.exp(at[0])
        return np.array(ls), lambda by_ls: [by_ls.item() * ls]

    def parameters(self, series: Series, at: Array) -> dict[str, float]:
        return {"ell": float(np.exp(at[0]) * series.span)}

    def priors(self, series: Series, **parameters: float) -> dict[str, str]:
        return {"ell": positive_prior(parameters["ell"])}

    def kernel(self, series: Series, **parameters: float) -> BaseCovariance:
        return getattr(pm.gp.cov, self._pymc_class)(1, ls=parameters["ell"])

    def code(self, series: Series, **names: str) -> str:
        return f"pm.gp.cov.{self._pymc_class}(1, ls={names['ell']})"

    def noun(self, series: Series, **parameters: float) -> str:
        ell = parameters["ell"]
        what = f"a {self.name} trend" if ell > series.span / 5 else f"{self.name} variation"
        return f"{what} with a lengthscale of {series.length(ell)}"

    def clause(self, series: Series, **parameters: float) -> str:
        return f"which changes {self.name}ly over about {series.length(parameters['ell'])}"


@dataclass(frozen=True)
class PeriodicFactor(BaseKernel):
    """Harmonics whose variances fall by a constant ratio.

    Its coordinates are the frequency and the log of that ratio.
    """

    harmonics: int

    def _shares(self, ratio: float) -> Array:
        powers = ratio ** np.arange(self.harmonics)
        return powers / powers.sum()

    def bounds(self, series: Series) -> Bounds:
        cycles = _STEPS_PER_CYCLE * FEWEST_CYCLES, _STEPS_PER_CYCLE * series.most_cycles
        return [cycles, (np.log(1e-4), 0.0)]

    def start(self, series: Series, cycles: float, place: float) -> list[float]:
        return [_STEPS_PER_CYCLE * cycles, np.log(0.2)]

    def slot(self, series: Series, at: Array) -> Slot:
        orders, shares = np.arange(1, self.harmonics + 1), self._shares(np.exp(at[1]))
        rates = np.outer(series.x, orders * (2 * np.pi / _STEPS_PER_CYCLE))
        cos, sin = (wave(rates * at[0]) * np.sqrt(shares) for wave in (np.cos, np.sin))

        def pull(by_features: Array) -> list[float]:
            by_cos, by_sin = np.hsplit(by_features, 2)
            by_log_share = np.sum(by_cos * cos + by_sin * sin, axis=0) / 2
            by_frequency = np.sum((by_sin * cos - by_cos * sin) * rates)
            return [by_frequency, by_log_share @ (orders - orders @ shares)]

        return np.hstack([cos, sin]), pull

    def parameters(self, series: Series, at: Array) -> dict[str, float]:
        period = series.span * _STEPS_PER_CYCLE / at[0]
        return {"period": float(period), "ratio": float(np.exp(at[1]))}

    def priors(self, series: Series, **parameters: float) -> dict[str, str]:
        # The evidence has another mode at each extra cycle over the data, so stay within one.
        period = parameters["period"]
        return {
            "period": positive_prior(period, 0.1 * period / series.span),
            "ratio": positive_prior(parameters["ratio"]),
        }

    def kernel(self, series: Series, **parameters: float) -> BaseCovariance:
        return Fourier(1, parameters["period"], self.harmonics, self._shares(parameters["ratio"]))

    def code(self, series: Series, **names: str) -> str:
        return f"cycle({names['period']}, {names['ratio']})"

    @property
    def definition(self) -> str:
        """The function that `code` calls."""
        return (
            "def cycle(period, ratio):\n"
            f"    shares = ratio ** np.arange({self.harmonics})\n"
            f"    return pmgp.cov.Fourier(1, period, {self.harmonics}, shares / shares.sum())"
        )

    def noun(self, series: Series, **parameters: float) -> str:
        return f"a cycle with a period of {series.length(parameters['period'])}"

    def clause(self, series: Series, **parameters: float) -> str:
        return f"which swells and fades with a period of {series.length(parameters['period'])}"


@dataclass(frozen=True)
class LinearFactor(BaseKernel):
    """A line through zero. In a product, its coordinate is where it crosses.

    That is an angle a, with the feature x cos a − sin a / 4: a crossing far away, where the line is
    nearly flat, is then a short step from one nearby.
    """

    free: bool

    def bounds(self, series: Series) -> Bounds:
        return [(-1.57, 1.57)] * self.free

    def start(self, series: Series, cycles: float, place: float) -> list[float]:
        return [2.8 * place - 1.4] * self.free

    def slot(self, series: Series, at: Array) -> Slot:
        crossing = np.tan(at[0]) / 4 if self.free else 0.0
        size = np.hypot(0.25, crossing)
        feature = (series.x - crossing) / size
        if not self.free:
            return feature[:, None], lambda _: []
        slope = -4 * series.x * np.sin(at[0]) - np.cos(at[0])
        return feature[:, None], lambda by_feature: [by_feature[:, 0] @ slope]

    def parameters(self, series: Series, at: Array) -> dict[str, float]:
        return {"c": float(series.middle + series.span * np.tan(at[0]) / 4)} if self.free else {}

    def priors(self, series: Series, **parameters: float) -> dict[str, str]:
        return {
            name: f"Normal, mu={c!r}, sigma={series.span:.3g}" for name, c in parameters.items()
        }

    def kernel(self, series: Series, **parameters: float) -> BaseCovariance:
        c = parameters.get("c", series.middle)
        return pm.gp.cov.Linear(1, c=c) * (1 / ((series.span / 4) ** 2 + (c - series.middle) ** 2))

    def code(self, series: Series, **names: str) -> str:
        size = repr((series.span / 4) ** 2)
        if not self.free:
            return f"pm.gp.cov.Linear(1, c={series.middle!r}) * (1 / {size})"
        c = names["c"]
        return f"pm.gp.cov.Linear(1, c={c}) * (1 / ({size} + ({c} - {series.middle!r}) ** 2))"

    def noun(self, series: Series, **parameters: float) -> str:
        return "a linear trend"

    def clause(self, series: Series, **parameters: float) -> str:
        place = (parameters["c"] - series.middle) / series.span
        how = "grows" if place <= -0.5 else "shrinks" if place >= 0.5 else "shrinks and then grows"
        return f"whose size {how} linearly"


def base_kernels(harmonics: int) -> dict[str, BaseKernel]:
    """Return the base kernels by name, in the order that they take within a product."""
    every = (
        PeriodicFactor("periodic", harmonics),
        MaternFactor("smooth", 3),
        MaternFactor("rough", 1),
        LinearFactor("linear", False),
    )
    return {factor.name: factor for factor in every}
