"""The small linear systems that state-space kernels are built from.

An atom is k(τ) = e₁ᵀ exp(F · rate · τ) u for τ ≥ 0. A product of kernels is the Kronecker product
of their atoms. The entries of exp(F s) are a few *basis* functions of s = rate · τ. They are
written once for doubles and double-doubles: `number` converts to the precision in use.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from pmgp.algebra import transitions
from pmgp.algebra.form import Kind, Leaf
from pmgp.algebra.points import Gradient
from pmgp.errors import InvalidKernelError
from pmgp.jit.extended import as_doubles, dot

Array = np.ndarray
type Number = Callable[[Any], Array]
type Values = Sequence[Array]


def matern_weights(order: int) -> list[Fraction]:
    """Return u with k = exp(−s) Σ uⱼ sʲ/j! for the Matérn kernel of ν = order − 1/2."""
    top = order - 1
    return [Fraction(2**j * math.perm(top, j), math.perm(2 * top, j)) for j in range(order)]


def _upper_shifts(size: int) -> Array:
    shifts = np.arange(size) - np.arange(size)[:, None]
    return np.maximum(shifts, -1)


class Atom:
    """The constant kernel, and the base of the others."""

    entries = np.zeros((1, 1), dtype=int)  # which basis function each entry is; −1 for zero
    # u as whole numbers over a divisor. Rounding 2/3 would put a kink in a smooth kernel.
    cross, divisor = np.ones(1), 1
    speed, slot = 1.0, -1  # rate = speed / |the parameter in that slot|

    @cached_property
    def count(self) -> int:
        return int(self.entries.max()) + 1

    def generator(self, values: Values) -> Array:
        return np.zeros((1, 1))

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

    def fill(self, s: Array, values: Values, number: Number, out: Array) -> None:
        """Write the basis functions at `s` into the rows of `out`."""
        out[0] = 1.0

    def slopes(self, values: Values) -> list[tuple[int, int, float]]:
        """Return (a, b, c) such that the derivative of basis function a is Σ c · function b."""
        generator, found = self.generator(values).tolist(), []
        for a, (i, j) in enumerate(self._places):
            for inner, b in enumerate(self._columns[j]):
                if b >= 0 and generator[i][inner]:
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

    def series(self, order: int, times: Array, values: Values, number: Number) -> list[list[Array]]:
        """Return the Taylor coefficients of h and of u in a shift of the input: (1 or n, size)."""
        step = number(self.generator(values)) * self.rate(values)
        reads, crosses = [number(np.eye(1, len(self.entries)))], [number(self.cross[None])]
        for j in range(1, order + 1):
            reads.append((reads[-1][:, None, :] * step.T).sum(axis=2) / j)
            crosses.append((crosses[-1][:, None, :] * step).sum(axis=2) / -j)
        return [reads, crosses]


class Decay(Atom):
    """A half-integer Matérn kernel: exp(−s) times a Jordan block."""

    def __init__(self, leaf: Leaf) -> None:
        weights = matern_weights(leaf.order)
        self.entries = _upper_shifts(leaf.order)
        self.divisor = math.lcm(*(weight.denominator for weight in weights))
        self.cross = np.array([float(weight * self.divisor) for weight in weights])
        self.speed, self.slot = math.sqrt(2 * leaf.order - 1), leaf.parameters[0]
        self._generator = np.eye(leaf.order, k=1) - np.eye(leaf.order)

    def generator(self, values: Values) -> Array:
        return self._generator

    def fill(self, s: Array, values: Values, number: Number, out: Array) -> None:
        np.exp(np.negative(s, out=out[0]), out=out[0])
        for j in range(1, len(out)):
            np.multiply(out[j - 1], s / j if j > 1 else s, out=out[j])


class Rotation(Atom):
    """cos(2π · harmonic · τ / period)."""

    entries = np.array([[0, 1], [2, 0]])
    cross = np.array([1.0, 0.0])

    def __init__(self, slot: int, harmonic: int = 1) -> None:
        self.speed, self.slot = 2 * math.pi * harmonic, slot

    def generator(self, values: Values) -> Array:
        return np.array([[0.0, 1.0], [-1.0, 0.0]])

    def fill(self, s: Array, values: Values, number: Number, out: Array) -> None:
        out[0], out[1] = np.cos(s), np.sin(s)
        out[2] = -out[1]


class Oscillator(Atom):
    """A damped oscillator, smooth in the damping through critical damping."""

    entries = np.array([[0, 1], [2, 3]])
    cross = np.array([1.0, 0.0])

    def __init__(self, leaf: Leaf) -> None:
        self.speed, (self.slot, self.damping_slot) = 2 * math.pi, leaf.parameters

    def _damping(self, values: Values) -> float:
        damping = values[self.damping_slot].item()
        if not (damping > 0 and values[self.slot] > 0):
            raise InvalidKernelError("DampedOscillator needs a positive period and damping.")
        return damping

    def generator(self, values: Values) -> Array:
        return np.array([[0.0, 1.0], [-1.0, -2.0 * self._damping(values)]])

    def fill(self, s: Array, values: Values, number: Number, out: Array) -> None:
        damping = self._damping(values)
        even, odd = transitions.oscillation(s, number(damping), 1.0 - damping)
        out[0], out[1], out[2], out[3] = transitions.oscillator_entries(even, odd, damping)

    def pull(
        self, s: Array, basis: Array, adjoint: Array, values: Values, gradient: Gradient
    ) -> None:
        super().pull(s, basis, adjoint, values, gradient)
        if self.damping_slot not in gradient.wanted:
            return
        damping = self._damping(values)
        even, odd = 0.5 * (basis[0] + basis[3]), basis[1]
        near = np.abs(as_doubles(s) ** 2 * (1.0 - damping**2)) < transitions.NEAR_CRITICAL
        bend = 0.0 * s if damping == 1.0 else transitions.bend_far(s, even, odd, damping)
        bend[near] = transitions.bend_near(s[near], damping, 11 if s.dtype.kind == "c" else 5)
        slopes = transitions.entries_by_damping(s, even, odd, bend, damping)
        total = sum(dot(adjoint[j], slope) for j, slope in enumerate(slopes))
        gradient.add(self.damping_slot, total)


class Drift(Atom):
    """Brownian motion, or its integral. u grows with the time since the origin."""

    def __init__(self, leaf: Leaf) -> None:
        self.entries, self.origin_slot = _upper_shifts(leaf.order), leaf.parameters[0]
        self.cross = np.ones(leaf.order)

    def generator(self, values: Values) -> Array:
        return np.eye(len(self.entries), k=1)

    def fill(self, s: Array, values: Values, number: Number, out: Array) -> None:
        out[0], out[1:] = 1.0, s

    def series(self, order: int, times: Array, values: Values, number: Number) -> list[list[Array]]:
        reads, _ = super().series(order, times, values, number)
        t, size = elapsed(number(times), values[self.origin_slot]), len(self.entries)
        crosses = [number(np.zeros((len(times), size))) for _ in range(order + 1)]
        if size == 1:
            crosses[0][:, 0] = t
        else:
            crosses[0][:, 0], crosses[0][:, 1] = t * t * t / 3.0, 0.5 * t * t
            for cross in crosses[1:2]:
                cross[:, 0], cross[:, 1] = 0.5 * t * t, t
        return [reads, crosses]

    def cross_slope(self, times: Array, values: Values, number: Number) -> Array:
        """Return the derivative of u in the time since the origin."""
        slope = number(np.ones((len(times), len(self.entries))))
        if len(self.entries) == 2:
            t = elapsed(number(times), values[self.origin_slot])
            slope[:, 0], slope[:, 1] = t * t, t
        return slope


def elapsed(times: Array, origin: Array) -> Array:
    since = times - origin.item()
    if not np.all(as_doubles(since) >= 0):
        raise InvalidKernelError(
            f"A Brownian kernel starts at origin={origin.item()}, but the inputs go down to "
            f"{as_doubles(times).min()}. Pass an origin at or below the smallest input."
        )
    return since


def atom_of(leaf: Leaf) -> Atom:
    if leaf.kind is Kind.COSINE:
        return Rotation(leaf.parameters[0])
    return {Kind.MATERN: Decay, Kind.OSCILLATOR: Oscillator, Kind.BROWNIAN: Drift}[leaf.kind](leaf)
