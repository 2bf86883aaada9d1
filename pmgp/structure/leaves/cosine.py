"""k = cos(2π √q)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from pymc.gp import cov

from pmgp.algebra import taylor
from pmgp.algebra.atoms import Atom, Values
from pmgp.algebra.leaf import Cuts
from pmgp.algebra.lines import ExpPolynomial
from pmgp.algebra.points import Points
from pmgp.jit.arrays import Precision
from pmgp.structure.leaves.radial import Profile, Radial, over_distance

Array = np.ndarray


class Rotation(Atom):
    """cos(2π · harmonic · τ / period)."""

    entries = np.array([[0, 1], [2, 0]])
    cross = np.array([1.0, 0.0])

    def __init__(self, slot: int, harmonic: int = 1) -> None:
        self.speed, self.slot = 2 * math.pi * harmonic, slot

    def generator(self, values: Values) -> list[list[Any]]:
        return [[0.0, 1.0], [-1.0, 0.0]]

    def fill(self, s: Array, values: Values, number: Precision, out: Array) -> None:
        np.cos(s, out=out[0])
        np.negative(np.sin(s, out=out[1]), out=out[2])


class Cosine(Radial):
    reads = (cov.Cosine,)
    effort = 6.0

    @property
    def is_always_valid(self) -> bool:
        return self.width == 1

    def profile(self, points: Points, q: Array) -> Profile:
        r = np.sqrt(q)
        return Profile(
            np.cos(2 * np.pi * r), lambda: over_distance(-np.pi * np.sin(2 * np.pi * r), r)
        )

    def smoothness(self, points: Points) -> float:
        return math.inf if self.width == 1 else 0

    def expand(self, points: Points, here: Array, there: Array) -> Array:
        lags = np.subtract(*taylor.ends(here, there))[..., 0]
        return taylor.compose(taylor.cosine, 2 * np.pi * lags / self.scalar(points, "ls"))

    def state_size(self, cuts: Cuts) -> int:
        return 2

    def atoms(self, cuts: Cuts) -> list[Atom | None]:
        return [Rotation(self.slot_of("ls"))]

    def modes(self, points: Points, column: int) -> list[ExpPolynomial]:
        frequency = 2j * math.pi / self.along(points, "ls", column)
        return [(sign * frequency, np.array([0.5])) for sign in (1, -1)]
