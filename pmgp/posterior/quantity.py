"""What a `Posterior` is about, and its graphs at new inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import BaseCovariance
from pytensor.gradient import NullTypeGradError, pushforward
from pytensor.graph.basic import Variable

from pmgp.cov._arguments import as_tensor
from pmgp.inputs import numbers
from pmgp.posterior.regression import Regression, mean_at
from pmgp.structure import NOISE, Role, Structure
from pmgp.structure.form import Term, leaves_of

Array = np.ndarray


@dataclass(frozen=True)
class Quantity:
    """Some summands of f with some mean functions, or a derivative or a contrast of those."""

    summands: frozenset[int]
    means: tuple[Any, ...]
    order: int = 0
    column: int = 0
    # A weighted sum of the function with some group columns set.
    settings: tuple[tuple[float, Mapping[int, float]], ...] = ((1.0, {}),)
    # If unseen groups are allowed: their hyperparameters, one row for each draw or for all.
    new_groups: Mapping[Variable, Array] | None = None
    # Rows that stand in a slot at the new points. They turn features into their weights.
    rows: Mapping[int, Any] = field(default_factory=dict)

    def terms(self, structure: Structure) -> tuple[Term, ...]:
        return tuple(term for term in structure.form.terms if term.summand in self.summands)

    def selection(self, structure: Structure) -> frozenset[int]:
        return frozenset(term.index for term in self.terms(structure))

    def spares(self, structure: Structure) -> dict[Variable, Array]:
        """Return an unseen group's hyperparameters. A term that is not predicted gets ones."""
        given = self.new_groups or {}
        by_label = (each for grouping in structure.groupings for each in grouping.values.values())
        return {each.spare: given.get(each.spare, np.ones((1, 1))) for each in by_label}

    def stack(self, X: Array) -> Array:
        """Return one copy of X for each setting."""
        copies = np.tile(X, (len(self.settings), 1, 1))
        for copy, (_, setting) in zip(copies, self.settings, strict=True):
            for column, value in setting.items():
                copy[:, column] = value
        return copies.reshape(-1, X.shape[1])

    def combine(self, values: Array, axis: int = -1) -> Array:
        """Return the weighted sum over the copies that `stack` made."""
        if len(self.settings) == 1:
            return values
        copies = zip(self.settings, np.split(values, len(self.settings), axis), strict=True)
        return np.sum([weight * copy for (weight, _), copy in copies], axis=0)


def noise_sd(name: str, sigma: Any) -> Any:
    """Return a noise sd as a scalar or a vector. Fixed ones must not be negative."""
    if isinstance(sigma, Variable):
        return sigma
    if isinstance(sigma, list | tuple) and any(isinstance(each, Variable) for each in sigma):
        return as_tensor(name, sigma)
    sd = numbers(name, sigma)
    if sum(size > 1 for size in sd.shape) > 1 or not sd.size:
        raise ValueError(
            f"{name} has shape {sd.shape}. Pass one sd, one for each row, or a covariance function."
        )
    if np.any(sd < 0) or np.isinf(sd).any() or np.isnan(sd).all():
        bad = sd[~(sd >= 0) | np.isinf(sd)].flat[0]
        raise ValueError(f"{name} holds {bad}, but it is an sd. Pass finite values of 0 or more.")
    return sd.ravel() if sd.size > 1 else sd.reshape(())


def new_noise(structure: Structure, noise: bool, sigma_new: Any, flag: str = "noise") -> Any:
    """Return the sd of the noise at new points if the user gave it, after checking the request."""
    if sigma_new is None:
        if noise and structure.goes_by_row([NOISE]):
            raise ValueError(
                f"{flag}=True needs the noise at the new points, but sigma has one value for each "
                "row of X. Pass sigma_new=, as one sd or one for each new point."
            )
        return None
    if not noise:
        raise ValueError(f"sigma_new has no effect without {flag}=True. Pass both, or neither.")
    if isinstance(sigma_new, BaseCovariance):
        raise TypeError(
            "sigma_new is a covariance function. Pass one sd, or one for each new point."
        )
    sd = noise_sd("sigma_new", sigma_new)
    if not isinstance(sd, Variable) and np.isnan(sd).any():
        raise ValueError("sigma_new holds NaN. Pass an sd for every new point.")
    return pt.atleast_1d(as_tensor("sigma_new", sd)).ravel()


def white_at(regression: Regression, X: Any, summand: int) -> Any:
    """Return the variance of one summand's white terms at new inputs."""
    if regression.structure.goes_by_row([summand]):
        raise ValueError(
            "cov_func has a WhiteNoise with one value for each row of X, which says nothing about "
            "new inputs. Pass those values as sigma instead."
        )
    return regression.structure.white_variance(X, regression.X, [summand])


def slopes_at(regression: Regression, quantities: Sequence[Quantity], X: Array) -> dict[Any, Any]:
    """Return, as graphs, each quantity's mean's derivative and each mapped slot's Taylor series."""
    structure, order, column = regression.structure, quantities[0].order, quantities[0].column
    at = pt.tensor("Xnew", dtype="float64", shape=X.shape)
    direction = pt.constant(np.broadcast_to(np.eye(X.shape[1])[column], X.shape))

    def derivatives(graph: Any, name: str) -> list[Any]:
        found = [graph]
        try:
            for _ in range(order):
                found.append(pushforward(found[-1], at, direction, disconnected_outputs="ignore"))
        except (NullTypeGradError, NotImplementedError) as error:
            raise ValueError(
                f"PyTensor cannot differentiate {name} in its inputs: {error}"
            ) from None
        return found

    graphs: dict[Any, Any] = {"at": at}
    for place, quantity in enumerate(quantities):
        graphs["mean", place] = derivatives(mean_at(quantity.means, at), "mean_func")[-1]
        for leaf in leaves_of(quantity.terms(structure)):
            if (
                leaf.slot
                and structure.form.roles[leaf.slot] is Role.ROWS
                and column in leaf.columns
            ):
                series = derivatives(structure.recipes[leaf.slot](at, regression.X), leaf.name)
                scaled = [each / math.factorial(j) for j, each in enumerate(series)]
                graphs["slopes", leaf.slot] = pt.stack(scaled[1:])
    return graphs
