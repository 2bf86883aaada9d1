"""Matérn kernels. At ν = order − 1/2, k is a polynomial in s = √(2ν q) times exp(−s)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
from pymc.gp import cov as stock
from pymc.gp.cov import BaseCovariance
from scipy import special

from pmgp import cov
from pmgp.algebra.atoms import Atom, Values, upper_shifts
from pmgp.algebra.leaf import Cuts, Reading
from pmgp.algebra.lines import ExpPolynomial
from pmgp.algebra.points import Points
from pmgp.cov.matern import matern_correlation
from pmgp.cov.matern_loops import correlation_in_place
from pmgp.graphs.interpreter import fixed_value
from pmgp.graphs.tensors import as_tensor
from pmgp.jit.arrays import Precision, as_doubles, empty_beside
from pmgp.jit.compiled import Compiled
from pmgp.jit.elementary import fast_exp
from pmgp.jit.extended import is_extended
from pmgp.structure.leaves.radial import Profile, Radial, over_distance

Array = np.ndarray

_ORDERS = {stock.Matern12: 1, stock.Exponential: 1, stock.Matern32: 2, stock.Matern52: 3}
_LARGEST_ORDER = 5


def _weights(order: int) -> list[Fraction]:
    """Return u with k = exp(−s) Σ uⱼ sʲ/j!."""
    top = order - 1
    return [Fraction(2**j * math.perm(top, j), math.perm(2 * top, j)) for j in range(order)]


@cache
def _polynomials(order: int) -> tuple[tuple[Fraction, ...], ...]:
    """Return the polynomials in s that multiply exp(−s) in k and in dk/dq, highest power first."""
    own = [*(u / math.factorial(j) for j, u in enumerate(_weights(order))), Fraction(0)]
    slope = [((j + 1) * own[j + 1] - own[j]) * Fraction(2 * order - 1, 2) for j in range(1, order)]
    return tuple(own[-2::-1]), tuple(slope[::-1])


@cache
def _in_doubles(order: int) -> list[tuple[float, ...]]:
    return [tuple(map(float, each)) for each in _polynomials(order)]


def _exactly(coefficients: tuple[Fraction, ...], s: Array) -> Array:
    """Evaluate a polynomial without rounding its coefficients, which would put a kink in k."""
    divisor, total = math.lcm(*(each.denominator for each in coefficients)), 0.0 * s
    for each in coefficients:
        total = total * s + float(each * divisor)
    return total / divisor


@Compiled
def _decaying_polynomials(
    q: Array, factor: float, first: tuple[float, ...], second: tuple[float, ...], out: Array
) -> None:
    """With s = √(factor · q), set q to first(s) · e⁻ˢ and `out` to second(s) · e⁻ˢ."""
    for i in range(q.size):
        s = np.sqrt(factor * q[i])
        a = b = 0.0
        for coefficient in first:
            a = a * s + coefficient
        for coefficient in second:
            b = b * s + coefficient
        decay = fast_exp(-s)
        q[i], out[i] = a * decay, b * decay


@Compiled
def _decay(s: Array, out: Array) -> None:
    for i in range(s.size):
        out[i] = fast_exp(-s[i])


@Compiled
def _times_powers(s: Array, out: Array) -> None:
    """Set row j to row 0 times sʲ/j!."""
    for j in range(1, len(out)):
        lower, row = out[j - 1], out[j]
        for i in range(s.size):
            row[i] = lower[i] * s[i] if j == 1 else lower[i] * s[i] / float(j)


def _derivative(nu: float, q: Array, j: int) -> Array:
    if nu > j:
        lower = matern_correlation(nu - j, q * nu / (nu - j))
        return (-nu / 2) ** j / special.poch(nu - j, j) * lower
    z = np.sqrt(2 * nu * np.where(q > 0, q, 1.0))
    scale = (-nu) ** j * 2 ** (1 - nu) / special.gamma(nu)
    return np.where(q > 0, scale * z ** (nu - j) * special.kv(nu - j, z), 0.0)


class Decay(Atom):
    """The state-space form of a half-integer Matérn kernel: F = N − I, for the upper shift N."""

    is_decay = True

    def __init__(self, order: int, slot: int) -> None:
        weights = _weights(order)
        self.entries = upper_shifts(order)
        self.divisor = math.lcm(*(weight.denominator for weight in weights))
        self.cross = np.array([float(weight * self.divisor) for weight in weights])
        self.speed, self.slot = math.sqrt(2 * order - 1), slot
        self._generator = (np.eye(order, k=1) - np.eye(order)).tolist()

    def generator(self, values: Values) -> list[list[Any]]:
        return self._generator

    def fill(self, s: Array, values: Values, number: Precision, out: Array) -> None:
        if is_extended(out):
            out[0] = np.exp(-s)
        else:
            _decay(s, out[0])
        _times_powers(s, out)


@dataclass(frozen=True)
class HalfIntegerMatern(Radial):
    order: int = 1

    reads = tuple(_ORDERS)
    is_invertible = has_spectrum = True
    __hash__ = Radial.__hash__

    @classmethod
    def read(cls, kernel: BaseCovariance) -> Reading:
        ls = as_tensor("ls", kernel.ls)
        ls = 2 * ls if type(kernel) is stock.Exponential else ls
        return Reading(cls, [ls], {"order": _ORDERS[type(kernel)]})

    def profile(self, points: Points, q: Array) -> Profile:
        order = self.order
        if order > 1 and not is_extended(q):
            slope = np.empty_like(q)
            _decaying_polynomials(q, 2.0 * order - 1, *_in_doubles(order), slope)
            return Profile(q, lambda: slope)
        s = np.sqrt(q * (2 * order - 1))
        decay, (own, by_q) = np.exp(-s), _polynomials(order)
        if order == 1:
            return Profile(decay, lambda: over_distance(-0.5 * decay * (as_doubles(s) > 0), s))
        return Profile(_exactly(own, s) * decay, lambda: _exactly(by_q, s) * decay)

    def profile_derivative(self, points: Points, q: Array, j: int) -> Array:
        if j:
            return _derivative(self.order - 0.5, q, j)
        return self.profile(points, q.flatten()).value.reshape(q.shape)

    def smoothness(self, points: Points) -> float:
        return self.order - 1

    def state_size(self, cuts: Cuts) -> int:
        return self.order

    def atoms(self, cuts: Cuts) -> list[Atom | None]:
        return [Decay(self.order, self.slot_of("ls"))]

    def modes(self, points: Points, column: int) -> list[ExpPolynomial]:
        rate = math.sqrt(2 * self.order - 1) / self.along(points, "ls", column)
        return [(rate, np.array(_in_doubles(self.order)[0][::-1]) * rate ** np.arange(self.order))]


class GeneralMatern(Radial):
    """A Matérn kernel whose ν is random, or is not a small half-integer."""

    reads = (cov.Matern,)
    parameter_names = ("ls", "nu")
    has_spectrum, can_extend, effort = True, False, 12.0

    @classmethod
    def read(cls, kernel: BaseCovariance) -> Reading:
        nu = fixed_value(as_tensor("nu", kernel.nu))
        if nu is not None and nu.item() + 0.5 in range(1, _LARGEST_ORDER + 1):
            return Reading(HalfIntegerMatern, [kernel.ls], {"order": int(nu.item() + 0.5)})
        return super().read(kernel)

    def profile(self, points: Points, q: Array) -> Profile:
        by_nu, by_q = empty_beside(q, (2, len(q)))
        correlation_in_place(points.values[self.slot_of("nu")].ravel(), q, by_nu, by_q)
        return Profile(q, lambda: by_q, lambda: by_nu)

    def profile_derivative(self, points: Points, q: Array, j: int) -> Array:
        return _derivative(self.scalar(points, "nu"), q, j)

    def smoothness(self, points: Points) -> float:
        return math.ceil(self.scalar(points, "nu")) - 1

    @property
    def smoothness_slots(self) -> tuple[int, ...]:
        return (self.slot_of("nu"),)

    @property
    def without_state(self) -> str:
        return "Matern has a state-space form only for a fixed nu of 0.5, 1.5, 2.5, 3.5 or 4.5."
