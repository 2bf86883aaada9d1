"""A GP with its data, as graphs that the hyperparameters may still flow through."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.gp import mean as stock
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pmgp.cov._arguments import as_tensor
from pmgp.inputs import Encoding
from pmgp.structure import Structure
from pmgp.structure.graphs import unknowns

Array = np.ndarray

# `Regression.graphs` holds y, the mean, the noise and the scale's prior before the slots.
FIRST_SLOT = 4


def mean_summands(mean_func: Any) -> tuple[Any, ...]:
    """Return the mean functions that add up to this one, without any `Zero`."""
    if type(mean_func) is stock.Add:
        return mean_summands(mean_func.m1) + mean_summands(mean_func.m2)
    return () if type(mean_func) is stock.Zero else (mean_func,)


def mean_at(means: Sequence[Any], X: Any) -> TensorVariable:
    """Return the sum of `means` at X, as a matrix that broadcasts against (replicates, rows)."""
    parts = [as_tensor("mean_func", mean(X)) for mean in means]
    parts = [pt.atleast_2d(p) if p.ndim < 2 else p.reshape((-1, X.shape[0])) for p in parts]
    return sum(parts[1:], parts[0]) if parts else pt.constant(np.zeros((1, 1)))


@dataclass(frozen=True)
class Regression:
    structure: Structure
    means: tuple[Any, ...]
    X: Any  # (n, p): an array or a tensor
    y: TensorVariable  # (n,), or (k, n) for replicates
    scale_prior: TensorVariable
    encoding: Encoding
    coordinates: Mapping[str, Array] | None  # X as the user gave it, unless it is a tensor
    solver: str = "auto"
    jitter: float = 0.0  # what the user asked for
    relative_jitter: float = 0.0  # what the covariance needs to factor
    # For a likelihood in a model: where it is, and what each shared variable held at the time.
    name: str | None = None
    model: Any = None
    originals: Mapping[Variable, Array] = field(default_factory=dict)

    @cached_property
    def graphs(self) -> list[TensorVariable]:
        """Return the arrays of `Observations.of`."""
        noise = self.structure.white_variance(self.X)
        if self.jitter:
            noise = noise + self.jitter
        if self.relative_jitter:
            noise = noise + self.relative_jitter * self.structure.mean_variance(self.X)
        y = self.y if self.y.ndim == 2 else self.y[None]
        return [
            y,
            mean_at(self.means, self.X),
            noise,
            self.scale_prior,
            *self.structure.slots(self.X),
        ]

    @cached_property
    def random_slots(self) -> tuple[int, ...]:
        slots = enumerate(self.graphs[FIRST_SLOT:])
        return tuple(slot for slot, graph in slots if unknowns([graph]))

    def placed(self, name: str, model: Any, originals: Mapping[Variable, Array]) -> Regression:
        """Return this regression as a model's likelihood, with the very graphs that it holds."""
        placed = replace(self, name=name, model=model, originals=originals)
        vars(placed)["graphs"] = self.graphs
        return placed
