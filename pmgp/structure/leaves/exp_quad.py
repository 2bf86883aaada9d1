"""k = exp(−q/2)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pymc.gp import cov
from scipy import special

from pmgp.algebra.leaf import Leaf
from pmgp.algebra.lines import Bell, Line
from pmgp.algebra.points import Points
from pmgp.jit.arrays import contiguous
from pmgp.jit.compiled import Compiled
from pmgp.jit.elementary import fast_exp
from pmgp.jit.extended import is_extended
from pmgp.structure.leaves.radial import Profile, Radial

Array = np.ndarray


@Compiled
def _bell_curve(q: Array) -> None:
    for i in range(q.size):
        q[i] = fast_exp(-0.5 * q[i])


class BellShaped(Radial):
    """This profile, which is also a Periodic kernel's on a circle."""

    def profile(self, points: Points, q: Array) -> Profile:
        if is_extended(q):
            value = np.exp(-0.5 * q)
        else:
            _bell_curve((value := contiguous(q)).reshape(-1))
        return Profile(value, lambda: -0.5 * value)

    def profile_derivative(self, points: Points, q: Array, j: int) -> Array:
        return (-0.5) ** j * self.profile(points, q.copy()).value

    def profile_with(self, xp: Any, points: Points, q: Any) -> Any:
        return xp.exp(-0.5 * q)

    def smoothness(self, points: Points) -> float:
        return math.inf

    @property
    def is_product_of_columns(self) -> bool:
        return True


def _tail(level: int, t: Array) -> Array:
    if not level:
        return np.exp(-(t**2) / 2)
    area = math.sqrt(math.pi / 2) * special.erfc(t / math.sqrt(2))
    return area if level == 1 else np.exp(-(t**2) / 2) - t * area


class ExpQuad(BellShaped):
    reads = (cov.ExpQuad,)

    @property
    def without_state(self) -> str:
        return (
            "ExpQuad has no exact state-space form. Matern52 has one, and so has "
            "pmgp.cov.Matern with nu=3.5 or 4.5, which is nearer to it."
        )

    def by_axis(self) -> list[Leaf]:
        if self.slot or self.width == 1:
            return [self]
        return [
            replace(self, columns=(c,), width=1, component=i) for i, c in enumerate(self.columns)
        ]

    def line(self, points: Points, column: int, others: Sequence[Leaf]) -> Line | None:
        if not all(isinstance(each, ExpQuad) for each in others):
            return None
        rates = (1 / each.along(points, "ls", column) for each in (self, *others))
        return Bell(1 / math.hypot(*rates), _tail)
