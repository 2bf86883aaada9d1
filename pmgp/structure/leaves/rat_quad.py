"""k = (1 + q/2α)^−α."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from pymc.gp import cov
from scipy import special

from pmgp.algebra.leaf import Leaf
from pmgp.algebra.lines import LineKernel, TailIntegrals
from pmgp.algebra.points import Points
from pmgp.structure.leaves.radial import Profile, Radial

Array = np.ndarray

# The tail has no finite area at alpha = 1/2.
_LEAST_ALPHA = 0.55


def _tail(alpha: float, level: int, t: Array) -> Array:
    """Return the kernel at t lengthscales, integrated `level` times as `TailIntegrals` needs."""
    u = t**2 / (2 * alpha)
    logarithm = np.log1p(u)
    if not level:
        return np.exp(-alpha * logarithm)
    share = np.where(
        u < 1,
        special.betaincc(0.5, alpha - 0.5, u / (1 + u)),
        special.betainc(alpha - 0.5, 0.5, 1 / (1 + u)),
    )
    area = math.sqrt(math.pi * alpha / 2) / special.poch(alpha - 0.5, 0.5) * share
    if level == 1:
        return area
    return -alpha * logarithm * special.exprel((1 - alpha) * logarithm) - t * area


class RatQuad(Radial):
    reads = (cov.RatQuad,)
    parameter_names = ("ls", "alpha")
    has_spectrum, effort = True, 4.0

    def profile(self, points: Points, q: Array) -> Profile:
        alpha = self.scalar(points, "alpha")
        ratio = q / (2 * alpha) if alpha > 0 else q * np.nan
        logarithm = np.log1p(ratio)
        value = np.exp(-alpha * logarithm)
        return Profile(
            value,
            lambda: -0.5 * value / (1 + ratio),
            lambda: value * (ratio / (1 + ratio) - logarithm),
        )

    def profile_derivative(self, points: Points, q: Array, j: int) -> Array:
        alpha = self.scalar(points, "alpha")
        power = np.exp(-(alpha + j) * np.log1p(q / (2 * alpha)))
        return (-0.5 / alpha) ** j * special.poch(alpha, j) * power

    def smoothness(self, points: Points) -> float:
        return math.inf

    def line(self, points: Points, column: int, others: Sequence[Leaf]) -> LineKernel | None:
        if others or (alpha := self.scalar(points, "alpha")) < _LEAST_ALPHA:
            return None
        return TailIntegrals(self.along(points, "ls", column), partial(_tail, alpha))
