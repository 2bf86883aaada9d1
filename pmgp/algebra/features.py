"""Terms of finite rank as Φ Φᵀ: constants, features, a Periodic's cosine series, and products."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from scipy import special

from pmgp.algebra import taylor
from pmgp.algebra.form import Kind, Leaf, Term
from pmgp.algebra.pairs import phases
from pmgp.algebra.points import Gradient, Points
from pmgp.errors import InvalidKernelError

Array = np.ndarray

# A cosine series is cut where the rest of it is below this, or for tiny noise below its square.
_ROUNDING = 1e-16
# A lengthscale that needs more harmonics than this has no use for the series.
MOST_HARMONICS = 20_000


def harmonic_weights(ls: float, harmonics: int) -> tuple[Array, Array]:
    """Return wⱼ with exp(−sin²(θ/2)/(2 ls²)) = Σ wⱼ cos(jθ), and their derivatives in ls."""
    a = 0.25 / ls**2
    bessel = special.ive(np.arange(-1, harmonics + 2), a)
    twice = np.where(np.arange(harmonics + 1) > 0, 2.0, 1.0)
    by_a = (bessel[:-2] + bessel[2:]) / 2 - bessel[1:-1]
    return twice * bessel[1:-1], twice * by_a * (-2 * a / ls)


def harmonics_needed(ls: float, tiny_noise: bool = False) -> int:
    """Return where to cut the series so that its tail is at rounding level."""
    if not 0 < abs(ls) < math.inf:
        raise InvalidKernelError(f"Periodic has ls={ls}. Pass a positive, finite lengthscale.")
    if 4.5 / abs(ls) > MOST_HARMONICS:
        return MOST_HARMONICS + 1
    weights, _ = harmonic_weights(ls, int((4.5 + 2 * tiny_noise) / abs(ls)) + 16 * (1 + tiny_noise))
    return max(int(np.sum(np.cumsum(weights[::-1]) > _ROUNDING ** (1 + tiny_noise))) - 1, 1)


def is_finite(term: Term) -> bool:
    periodic = term.of_kind(Kind.PERIODIC)
    return term.only(Kind.FEATURES, Kind.PERIODIC) and all(leaf.width == 1 for leaf in periodic)


def width(leaves: tuple[Leaf, ...], points: Points, harmonics: Mapping[Leaf, int]) -> int:
    """Return the number of features in the product of these leaves."""
    return math.prod(
        2 * harmonics[leaf] + 1 if leaf.kind is Kind.PERIODIC else points.inputs(leaf).shape[1]
        for leaf in leaves
    )


class _Fourier:
    """A Periodic leaf's features: √w₀, then √wⱼ cos(jθ), then √wⱼ sin(jθ)."""

    def __init__(self, leaf: Leaf, points: Points, data: Points, harmonics: int) -> None:
        ls, self.period = (points.values[slot].item() for slot in leaf.parameters)
        self.leaf, self.points, self.orders = leaf, points, np.arange(1, harmonics + 1)
        self.weights, self.by_ls = harmonic_weights(ls, harmonics)
        self.origin = data.inputs(leaf)[0]
        angles = points.series(leaf) * (2 * np.pi / self.period)
        angles[0] = phases(points.inputs(leaf), self.origin, np.array(self.period))
        turns = (angles * self.orders)[:, None]
        waves = [taylor.compose(wave, turns) for wave in (taylor.cosine, taylor.sine)]
        self.of_column = np.r_[0, self.orders, self.orders]
        ones = taylor.constant(1.0, (*turns.shape[:3], 1))
        series = np.concatenate([ones, *waves], axis=-1)[:, 0]
        self.series = series * np.sqrt(self.weights[self.of_column])

    def pull(self, adjoint: Array, gradient: Gradient) -> None:
        features, count = self.series[0], len(self.orders)
        by_log_weight = np.bincount(self.of_column, np.einsum("ij,ij->j", adjoint, features)) / 2
        gradient.add(self.leaf.parameters[0], by_log_weight @ (self.by_ls / self.weights))
        if gradient.wanted.isdisjoint((self.leaf.slot, self.leaf.parameters[1])):
            return
        cos, sin = slice(1, count + 1), slice(count + 1, None)
        turning = adjoint[:, sin] * features[:, cos] - adjoint[:, cos] * features[:, sin]
        by_input = turning @ self.orders[:, None] * (2 * np.pi / self.period)
        spans = self.points.inputs(self.leaf) - self.origin
        gradient.add(self.leaf.parameters[1], -np.sum(by_input * spans) / self.period)
        gradient.add_rows(self.points, self.leaf, by_input)


class Loadings:
    """The features of a product of leaves: the Kronecker product of theirs, row by row."""

    def __init__(
        self, leaves: tuple[Leaf, ...], points: Points, data: Points, harmonics: Mapping[Leaf, int]
    ) -> None:
        self.leaves, self.points = leaves, points
        self.fourier = {
            leaf: _Fourier(leaf, points, data, harmonics[leaf])
            for leaf in leaves
            if leaf.kind is Kind.PERIODIC
        }
        self.parts = [
            self.fourier[leaf].series if leaf in self.fourier else points.series(leaf)
            for leaf in leaves
        ]
        order, n = points.order, len(points)
        series = self.parts[0] if leaves else taylor.constant(1.0, (order + 1, 1, n, 1))[:, 0]
        for part in self.parts[1:]:
            product = taylor.times(series[:, None, :, :, None], part[:, None, :, None, :])
            series = product.reshape(order + 1, n, -1)
        self.series = series

    @property
    def values(self) -> Array:
        return self.points.derivative(self.series)

    def pull(self, adjoint: Array, gradient: Gradient) -> None:
        row = len(self.parts)
        adjoint = adjoint.reshape(len(adjoint), *(part.shape[2] for part in self.parts))
        for place, leaf in enumerate(self.leaves):
            if gradient.wanted.isdisjoint((leaf.slot, *leaf.parameters)):
                continue
            operands: list[object] = [adjoint, [row, *range(row)]]
            for other, part in enumerate(self.parts):
                operands += [] if other == place else [part[0], [row, other]]
            share = np.einsum(*operands, [row, place])  # type: ignore[call-overload]
            if leaf in self.fourier:
                self.fourier[leaf].pull(share, gradient)
            else:
                gradient.add_rows(self.points, leaf, share)
