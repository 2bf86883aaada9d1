"""A damped oscillator, smooth in the damping ζ through critical damping.

With q = 1 − ζ², its transition is made of even = e^(−ζs) cos(√q s) and odd = e^(−ζs) sin(√q s)/√q.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from pmgp import cov
from pmgp.algebra import taylor
from pmgp.algebra.atoms import Atom, Values
from pmgp.algebra.leaf import Cuts, Evaluated, Leaf
from pmgp.algebra.lines import ExpPolynomial
from pmgp.algebra.pairs import PairList, ends, pull_ends
from pmgp.algebra.points import Gradient, Points
from pmgp.errors import InvalidKernelError
from pmgp.jit.arrays import Precision, as_doubles
from pmgp.jit.compiled import Compiled
from pmgp.jit.extended import is_extended

Array = np.ndarray

# Within this of critical damping the two exponentials cancel in an integral.
_SERIES_WITHIN = 1e-3


def _even_and_odd(s: Array, damping: Any) -> tuple[Array, Array]:
    q = (1.0 - damping) * (1.0 + damping)
    if as_doubles(q) > 0:
        root, decay = np.sqrt(q), np.exp(s * -damping)
        angle = s * root
        return decay * np.cos(angle), decay * np.sin(angle) / root
    if as_doubles(q) < 0:
        root = np.sqrt(-q)
        slow, fall = np.exp(s / -(damping + root)), np.expm1(s * (-2.0 * root))
        return slow * (1.0 + 0.5 * fall), slow * fall / (-2.0 * root)
    return np.exp(-s), s * np.exp(-s)


@Compiled
def _pull_damping(
    damping: float, terms: int, s: Array, decay: Array, basis: Array, adjoint: Array, out: Array
) -> None:
    """Add the gradient in the damping to `out`.

    `bend` is (odd − s · even)/q. Where that cancels, some `terms` of its series take over.
    """
    for g in range(s.size):
        t, even, odd = s[g], 0.5 * (basis[0, g] + basis[3, g]), basis[1, g]
        small = t * t * (1.0 - damping) * (1.0 + damping)
        if abs(small.real) < 0.01:
            series = 0.0 * t
            for j in range(terms, 0, -1):
                series = (1.0 - small * series) / (2.0 * j * (2 * j + 3))
            bend = (1.0 - small * series) / 3.0 * (t * t * t) * decay[g]
        else:
            bend = (odd - t * even) / (1.0 - damping) / (1.0 + damping)
        out[0] += adjoint[0, g] * bend + (adjoint[1, g] - adjoint[2, g]) * (
            damping * bend - t * odd
        )
        out[0] += adjoint[3, g] * (2.0 * t * (damping * odd - even) - bend)


class Oscillation(Atom):
    entries = np.array([[0, 1], [2, 3]])
    cross = np.array([1.0, 0.0])

    def __init__(self, period_slot: int, damping_slot: int) -> None:
        self.speed, self.slot, self.damping_slot = 2 * math.pi, period_slot, damping_slot

    def _damping(self, values: Values) -> float:
        damping = values[self.damping_slot].item()
        if not (damping > 0 and values[self.slot] > 0):
            raise InvalidKernelError("DampedOscillator needs a positive period and damping.")
        return damping

    def generator(self, values: Values) -> list[list[Any]]:
        return [[0.0, 1.0], [-1.0, -2.0 * self._damping(values)]]

    def fill(self, s: Array, values: Values, number: Precision, out: Array) -> None:
        damping = self._damping(values)
        even, odd = _even_and_odd(s, number(damping))
        out[1], lean = odd, odd * damping
        np.add(even, lean, out=out[0])
        np.negative(odd, out=out[2])
        np.subtract(even, lean, out=out[3])

    def pull(
        self, s: Array, basis: Array, adjoint: Array, values: Values, gradient: Gradient
    ) -> None:
        super().pull(s, basis, adjoint, values, gradient)
        if self.damping_slot in gradient.wanted:
            damping, total = self._damping(values), np.zeros_like(adjoint, shape=1)
            terms = 11 if is_extended(s) else 5
            _pull_damping(damping, terms, s, np.exp(s * -damping), basis, adjoint, total)
            gradient.add(self.damping_slot, total)


class Oscillator(Leaf):
    reads = (cov.DampedOscillator,)
    parameter_names = ("period", "damping")
    is_stationary = is_invertible = True
    effort = 13.0

    def _at(self, points: Points, lags: Array) -> tuple[Oscillation, Array, Array]:
        """Return the atom, the scaled distances and the atom's basis at them."""
        atom = Oscillation(*self.parameters)
        s = lags * np.sign(as_doubles(lags)) * atom.rate(points.values)
        basis = points.number.empty((atom.count, len(lags)))
        atom.fill(s, points.values, points.number, basis)
        return atom, s, basis

    def evaluate(self, left: Points, right: Points, pairs: PairList) -> Evaluated:
        lags = np.subtract(*map(right.number, ends(self, left, right, pairs)))
        atom, s, basis = self._at(right, lags)

        def pull(adjoint: Array, gradient: Gradient) -> None:
            adjoints = np.zeros_like(basis)
            adjoints[0] = adjoint
            atom.pull(s, basis, adjoints, right.values, gradient)
            if self.slot in gradient.wanted:
                by_lag = adjoint * basis[2] * np.sign(as_doubles(lags)) * atom.rate(right.values)
                pull_ends(self, right, pairs, (by_lag, -by_lag), gradient)

        return basis[0], pull

    def smoothness(self, points: Points) -> float:
        return 1

    def _derivative(self, points: Points, lags: Array, j: int) -> Array:
        atom, _, basis = self._at(points, lags.ravel())
        step = np.array(atom.generator(points.values)) * atom.rate(points.values)
        values = np.linalg.matrix_power(step, j)[0] @ basis[atom.entries[:, 0]]
        return values.reshape(lags.shape) * np.where(lags < 0, -1.0, 1.0) ** j

    def expand(self, points: Points, here: Array, there: Array) -> Array:
        lags = np.subtract(*taylor.ends(here, there))[..., 0]
        return taylor.compose(partial(self._derivative, points), lags)

    def state_size(self, cuts: Cuts) -> int:
        return 2

    def atoms(self, cuts: Cuts) -> list[Atom | None]:
        return [Oscillation(*self.parameters)]

    def modes(self, points: Points, column: int) -> list[ExpPolynomial]:
        period, damping = (self.along(points, name, column) for name in self.parameter_names)
        rate, q = 2 * math.pi / period, (1 - damping) * (1 + damping)
        if abs(q) < _SERIES_WITHIN:
            j = np.arange(12)
            series = (-q) ** (j // 2) * damping ** (j % 2) * rate**j / special.factorial(j)
            return [(rate * damping, series)]
        root = np.emath.sqrt(-q)
        fast = damping + root
        weight = fast / (2 * root)
        return [(rate / fast, np.array([weight])), (rate * fast, np.array([-weight / fast**2]))]

    def at_lags(self, points: Points, column: int, lags: Array) -> Array:
        return self._at(points.in_doubles(), lags)[2][0]
