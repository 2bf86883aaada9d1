"""What every square root offers, and how rows with equal inputs share one value."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from pmgp.algebra.points import Gradient, Points
from pmgp.jit.arrays import sums_by

Array = np.ndarray

# A share of the kernel's variance. With much less, a factor's rounding error shows in f.
JITTER = 1e-6


class Root(ABC):
    """L with L Lᵀ = K + jitter · I, for one data set. `jitter` holds one variance."""

    detail: str
    seconds: float  # for one gradient

    @abstractmethod
    def colour(self, points: Points, jitter: Array, z: Array) -> Array:
        """Return f = L z."""

    @abstractmethod
    def pullback(
        self, points: Points, jitter: Array, z: Array, f: Array, by_f: Array, gradient: Gradient
    ) -> tuple[Array, Array]:
        """Add to `gradient`, and return the gradients in z and in the jitter."""


class Pooled(Root):
    """A root at the `first` row of each distinct input. `codes` says which each row has."""

    def __init__(self, inner: Root, codes: Array, first: Array) -> None:
        self.inner, self.codes, self.first, self.seconds = inner, codes, first, inner.seconds
        self.detail = f"{inner.detail}, at {len(first):,} distinct inputs"

    def colour(self, points: Points, jitter: Array, z: Array) -> Array:
        return self.inner.colour(points.take(self.first), jitter, z).take(self.codes)

    def pullback(
        self, points: Points, jitter: Array, z: Array, f: Array, by_f: Array, gradient: Gradient
    ) -> tuple[Array, Array]:
        own = f.take(self.first), sums_by(self.codes, by_f, len(self.first))
        return self.inner.pullback(points.take(self.first), jitter, z, *own, gradient)
