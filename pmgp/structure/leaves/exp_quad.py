"""k = exp(−q/2)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from pymc.gp import cov
from scipy import special

from pmgp.algebra import bumps, taylor
from pmgp.algebra.features import Loadings
from pmgp.algebra.leaf import Cuts, Evaluated, Leaf
from pmgp.algebra.lines import LineKernel, TailIntegrals
from pmgp.algebra.points import Gradient, Points
from pmgp.jit.arrays import contiguous
from pmgp.jit.compiled import Compiled
from pmgp.jit.elementary import fast_exp
from pmgp.jit.extended import is_extended
from pmgp.structure.leaves.radial import Profile, Radial

Array = np.ndarray


@Compiled
def _gaussian_in_place(q: Array) -> None:
    for i in range(q.size):
        q[i] = fast_exp(-0.5 * q[i])


@Compiled
def _next_size(needed: float) -> int:
    """Round up to 52, 64, 80, 96, 128, 192, …. Each size is a plan of its own, so they are few."""
    for size in (52, 64, 80):
        if size >= needed:
            return size
    size = 96
    while size < needed and size < bumps.COUNTLESS:
        size = size // 3 * 4 if size % 3 == 0 else size // 2 * 3
    return size


class GaussianProfile(Radial):
    """exp(−q/2), for `ExpQuad` and for `Periodic`, which maps its inputs onto circles."""

    def profile(self, points: Points, q: Array) -> Profile:
        if is_extended(q):
            value = np.exp(-0.5 * q)
        else:
            _gaussian_in_place((value := contiguous(q)).reshape(-1))
        return Profile(value, lambda: -0.5 * value)

    def profile_derivative(self, points: Points, q: Array, j: int) -> Array:
        return (-0.5) ** j * self.profile(points, q.copy()).value

    def smoothness(self, points: Points) -> float:
        return math.inf

    @property
    def is_product_of_columns(self) -> bool:
        return True


def _tail(level: int, t: Array) -> Array:
    """Return exp(−t²/2), integrated `level` times from t to infinity."""
    if not level:
        return np.exp(-(t**2) / 2)
    area = math.sqrt(math.pi / 2) * special.erfc(t / math.sqrt(2))
    return area if level == 1 else np.exp(-(t**2) / 2) - t * area


class ExpQuad(GaussianProfile):
    reads = (cov.ExpQuad,)
    has_bumps = has_spectrum = True
    effort = 0.7

    @property
    def without_state(self) -> str:
        return "ExpQuad has no exact state-space form."

    def by_axis(self) -> list[Leaf]:
        if self.slot or self.width == 1:
            return [self]
        return [
            replace(self, columns=(c,), width=1, component=i) for i, c in enumerate(self.columns)
        ]

    def cut(self, points: Points, tiny_noise: bool = False, stretch: float = 1.0) -> int:
        inputs, lattice = points.inputs(self), bumps.FINE if tiny_noise else bumps.COARSE
        span = (inputs.max() - inputs.min()) / (stretch * bumps.length(self, points))
        return _next_size((span + 2 * bumps.REACH) / lattice.spacing + 1)

    def has_features(self, cuts: Cuts) -> bool:
        return all(axis in cuts for axis in self.by_axis())

    def feature_count(self, points: Points, cuts: Cuts) -> int:
        return math.prod(cuts[axis] for axis in self.by_axis())

    def features(self, points: Points, data: Points, cuts: Cuts) -> Evaluated:
        """Return the Gaussian bumps that reach the data, and their pullback."""
        if self.width > 1:
            product = Loadings(axes := self.by_axis(), points, data, cuts)
            return product.series, partial(product.pull, axes)
        ls, count = bumps.length(self, points), cuts[self]
        low, high = data.inputs(self).min(), data.inputs(self).max()
        spacing = ((high - low) / ls + 2 * bumps.REACH) / (count - 1)
        is_value = np.eye(points.order + 1, 1)[:, :, None]
        centres = is_value * (np.arange(count) * spacing - bumps.REACH)
        t = ((points.series(self) - is_value * low) / ls - centres)[:, None]
        squares = taylor.times(t, t)
        height = bumps.height(spacing)
        series = taylor.compose(lambda q, j: np.exp(-q) * ((-1) ** j * height), squares)[:, 0]

        def pull(adjoint: Array, gradient: Gradient) -> None:
            shares, signed = adjoint * series[0], self.vector(points, "ls")
            by_ls = bumps.by_length(shares.sum(), np.einsum("ij,ij", shares, squares[0, 0]), signed)
            gradient.add(self.slot_of("ls"), by_ls, self.component)
            if self.slot in gradient.wanted:
                by_input = bumps.by_input(np.einsum("ij,ij->i", shares, t[0, 0]), ls)
                gradient.add_rows(points, self, by_input[:, None])

        return series, pull

    def line(self, points: Points, column: int, others: Sequence[Leaf]) -> LineKernel | None:
        if not all(isinstance(each, ExpQuad) for each in others):
            return None
        rates = (1 / each.along(points, "ls", column) for each in (self, *others))
        return TailIntegrals(1 / math.hypot(*rates), _tail)
