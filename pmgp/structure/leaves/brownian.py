"""Brownian motion, or for order 2 its integral."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pymc.gp.cov import BaseCovariance

from pmgp import cov
from pmgp.algebra import taylor
from pmgp.algebra.atoms import Atom, Values, upper_shifts
from pmgp.algebra.leaf import Cuts, Evaluated, Leaf, Reading
from pmgp.algebra.lines import LineKernel
from pmgp.algebra.pairs import PairList, ends, pull_ends
from pmgp.algebra.points import Gradient, Points
from pmgp.errors import InvalidKernelError
from pmgp.jit.arrays import Precision, as_doubles, peek

Array = np.ndarray


def _elapsed(times: Array, origin: Array) -> Array:
    since = times - origin.item()
    if not np.all(as_doubles(since) >= 0):
        raise InvalidKernelError(
            f"A Brownian kernel starts at origin={origin.item()}, but the inputs go down to "
            f"{peek(as_doubles(times)).min()}. Pass an origin at or below the smallest input."
        )
    return since


class Drift(Atom):
    """The state-space form of Brownian motion or its integral, whose u grows from the origin."""

    def __init__(self, order: int, origin_slot: int) -> None:
        self.entries, self.origin_slot = upper_shifts(order), origin_slot
        self.cross = np.ones(order)

    def generator(self, values: Values) -> list[list[Any]]:
        return np.eye(len(self.entries), k=1).tolist()

    def fill(self, s: Array, values: Values, number: Precision, out: Array) -> None:
        out[0], out[1:] = 1.0, s

    def series(
        self, order: int, times: Array, values: Values, number: Precision
    ) -> list[list[Array]]:
        reads, _ = super().series(order, times, values, number)
        t, size = _elapsed(number(times), values[self.origin_slot]), len(self.entries)
        crosses = [number.zeros((len(times), size)) for _ in range(order + 1)]
        if size == 1:
            crosses[0][:, 0] = t
        else:
            crosses[0][:, 0], crosses[0][:, 1] = t * t * t / 3.0, 0.5 * t * t
            for cross in crosses[1:2]:
                cross[:, 0], cross[:, 1] = 0.5 * t * t, t
        return [reads, crosses]

    def cross_slope(self, times: Array, values: Values, number: Precision) -> Array:
        slope = number.zeros((len(times), len(self.entries))) + 1.0
        if len(self.entries) == 2:
            t = _elapsed(number(times), values[self.origin_slot])
            slope[:, 0], slope[:, 1] = t * t, t
        return slope


@dataclass(frozen=True)
class _BrownianMeans:
    origin: Array
    order: int

    def within(self, start: Array, length: Array) -> Array:
        t = _elapsed(start, self.origin)
        if self.order == 1:
            return t + length / 3
        return t**3 / 3 + t**2 * length / 2 + t * length**2 / 4 + length**3 / 20

    def apart(self, start: Array, first: Array, gap: Array, second: Array) -> Array:
        early = _elapsed(start, self.origin) + first / 2
        if self.order == 1:
            return early
        late = early + gap + (first + second) / 2
        return (early**2 + first**2 / 12) * late / 2 - early * (early**2 + first**2 / 4) / 6


@dataclass(frozen=True)
class BrownianLeaf(Leaf):
    order: int = 1

    reads = (cov.Brownian, cov.IntegratedBrownian)
    parameter_names = may_be_zero = ("origin",)
    __hash__ = Leaf.__hash__

    @classmethod
    def read(cls, kernel: BaseCovariance) -> Reading:
        return Reading(cls, [kernel.origin], {"order": 1 + cls.reads.index(type(kernel))})

    def evaluate(self, left: Points, right: Points, pairs: PairList) -> Evaluated:
        origin = right.values[self.slot_of("origin")]
        s, t = (_elapsed(end, origin) for end in ends(self, left, right, pairs))
        early, late = right.number(np.minimum(s, t)), right.number(np.maximum(s, t))

        def pull(adjoint: Array, gradient: Gradient) -> None:
            by_early = adjoint * (1.0 if self.order == 1 else early * (late - early / 2))
            by_late = adjoint * (0.0 if self.order == 1 else early**2 / 2)
            gradient.add(self.slot_of("origin"), -(by_early + by_late).sum())
            if self.slot in gradient.wanted:
                first = s <= t
                amounts = by_early * first + by_late * ~first, by_late * first + by_early * ~first
                pull_ends(self, right, pairs, amounts, gradient)

        return early if self.order == 1 else early**2 * (late / 2 - early / 6), pull

    def smoothness(self, points: Points) -> float:
        return self.order - 1

    def expand(self, points: Points, here: Array, there: Array) -> Array:
        s, t = (end[..., 0] for end in taylor.ends(here, there))
        for end in (s, t):
            end[0, 0] = _elapsed(end[0, 0], points.values[self.slot_of("origin")])
        early, late = np.where(s[0, 0] <= t[0, 0], (s, t), (t, s))
        return taylor.times(taylor.times(early, early), late / 2 - early / 6)

    def state_size(self, cuts: Cuts) -> int:
        return self.order

    def atoms(self, cuts: Cuts) -> list[Atom | None]:
        return [Drift(self.order, self.slot_of("origin"))]

    def line(self, points: Points, column: int, others: Sequence[Leaf]) -> LineKernel | None:
        return None if others else _BrownianMeans(points.values[self.slot_of("origin")], self.order)
