"""The small linear systems, or *atoms*, that state-space kernels are built from.

An atom is k(τ) = e₁ᵀ exp(F · rate · τ) u for τ ≥ 0, and a product of kernels is the Kronecker
product of their atoms. The entries of exp(F s) are a few *basis* functions of s = rate · τ. They
are written once for doubles and double-doubles: `number` makes arrays in the precision in use.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pmgp.algebra.points import Gradient
from pmgp.errors import InvalidKernelError
from pmgp.jit.arrays import Precision, dot, is_varying

Array = np.ndarray
type Values = Sequence[Array]


def upper_shifts(size: int) -> Array:
    shifts = np.arange(size) - np.arange(size)[:, None]
    return np.maximum(shifts, -1)


class Atom:
    """The constant kernel, and the base of the others."""

    entries = np.zeros((1, 1), dtype=int)  # which basis function each entry is; −1 for zero
    # u as whole numbers over a divisor. Rounding 2/3 would put a kink in a smooth kernel.
    cross, divisor = np.ones(1), 1
    speed, slot = 1.0, -1  # rate = speed / |the parameter in that slot|
    origin_slot = -1  # if u grows with the time since an origin
    is_decay = False  # whether it is a Matérn kernel's, whose basis `tangents` can differentiate

    @cached_property
    def count(self) -> int:
        return int(self.entries.max()) + 1

    def generator(self, values: Values) -> list[list[Any]]:
        """Return F."""
        return [[0.0]]

    def rate(self, values: Values) -> float:
        if self.slot < 0:
            return self.speed
        length = abs(values[self.slot].item())
        if not length > 0:
            raise InvalidKernelError("A lengthscale or period is 0 or NaN. Pass a positive one.")
        return self.speed / length

    def fastest(self, values: Values) -> float:
        """Return a bound on how fast the basis functions decay or turn, for each unit of input."""
        return self.rate(values) * np.abs(self.generator(values)).max() * (self.slot >= 0)

    def fill(self, s: Array, values: Values, number: Precision, out: Array) -> None:
        """Write the basis functions at `s` into the rows of `out`."""
        out[0] = 1.0

    def cross_slope(self, times: Array, values: Values, number: Precision) -> Array:
        """Return the derivative of u in the time since the origin."""
        raise NotImplementedError

    def slopes(self, values: Values) -> list[tuple[int, int, float]]:
        """Return (a, b, c) such that the derivative of basis function a is Σ c · function b."""
        generator, found = self.generator(values), []
        for a, (i, j) in enumerate(self._places):
            for inner, b in enumerate(self._columns[j]):
                if b >= 0 and (is_varying(generator[i][inner]) or generator[i][inner]):
                    found.append((a, b, generator[i][inner]))
        return found

    @cached_property
    def _places(self) -> list[list[int]]:
        return [np.argwhere(self.entries == a)[0].tolist() for a in range(self.count)]

    @cached_property
    def _columns(self) -> list[list[int]]:
        return self.entries.T.tolist()

    def pull(
        self, s: Array, basis: Array, adjoint: Array, values: Values, gradient: Gradient
    ) -> None:
        """Add the gradient in this atom's parameters, given the adjoint of its basis."""
        if self.slot in gradient.wanted:
            scaled = basis * s
            total = sum(c * dot(adjoint[a], scaled[b]) for a, b, c in self.slopes(values))
            gradient.add(self.slot, -total / values[self.slot].item())

    def series(
        self, order: int, times: Array, values: Values, number: Precision
    ) -> list[list[Array]]:
        """Return the Taylor coefficients of h and of u in a shift of the input: (1 or n, size)."""
        reads, crosses = [number(np.eye(1, len(self.entries)))], [number(self.cross[None])]
        for j in range(1, order + 1):
            step = number(self.generator(values)) * self.rate(values)
            reads.append((reads[-1][:, None, :] * step.T).sum(axis=2) / j)
            crosses.append((crosses[-1][:, None, :] * step).sum(axis=2) / -j)
        return [reads, crosses]
