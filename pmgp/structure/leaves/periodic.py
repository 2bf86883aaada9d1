"""k = exp(−Σ sin²(π τ/period)/(2 ls²)): `ExpQuad` on circles, and on one column a cosine series.

With a = 1/(4 ls²) and θ = 2πτ/period, k = e⁻ᵃ (I₀(a) + 2 Σ Iⱼ(a) cos jθ). The ratios Iⱼ/Iⱼ₋₁ follow
from a recurrence that is stable downwards, and the weights add up to 1.
"""

from __future__ import annotations

import math

import numpy as np
from pymc.gp import cov

from pmgp.algebra import taylor
from pmgp.algebra.atoms import Atom
from pmgp.algebra.features import MOST_HARMONICS
from pmgp.algebra.leaf import Cuts, Evaluated
from pmgp.algebra.lines import ExpPolynomial
from pmgp.algebra.points import Gradient, Points
from pmgp.errors import InvalidKernelError
from pmgp.jit.arrays import all_between, contiguous, empty_beside
from pmgp.jit.compiled import Compiled, inlined
from pmgp.structure.leaves.cosine import Rotation
from pmgp.structure.leaves.exp_quad import GaussianProfile

Array = np.ndarray

# The series is cut where the rest of it is below this, or for tiny noise below its square.
_ROUNDING = 1e-16


@inlined
def _first_ratio(ls: float, last: int) -> int:
    """Return where the recurrence must start, to be exact up to harmonic `last`."""
    return last + int(4.0 / abs(ls)) + 25


@Compiled
def _series_weights(ls: float, weights: Array, log_slopes: Array) -> None:
    """Fill each harmonic's weight in that series, and the derivative of its logarithm in ls."""
    a, ratio, tail = 0.25 / ls**2, 0.0, 0.0
    for j in range(_first_ratio(ls, weights.size), 0, -1):
        above, ratio = ratio, a / (2 * j + a * ratio)
        tail = ratio * (1.0 + tail)
        if j < weights.size:
            weights[j], log_slopes[j] = ratio, (j + a * (above - 1.0)) * (-2 / ls)
    weights[0], log_slopes[0] = 2 / (1 + 2 * tail), a * (ratio - 1.0) * (-2 / ls)
    for j in range(1, weights.size):
        weights[j] *= weights[j - 1]
    weights[0] *= 0.5


@Compiled
def _last_harmonic(ls: float, negligible: float) -> int:
    """Return the cut, rounded up to four binary digits so that plans can be reused."""
    if 4.5 / abs(ls) > MOST_HARMONICS:
        return MOST_HARMONICS + 1
    a, log_weight, start = max(0.25 / ls**2, 1e-200), 0.0, _first_ratio(ls, int(6.5 / abs(ls)) + 8)
    # The first pass finds the weight of harmonic `start`, and the second comes down from it.
    for downwards in (False, True):
        ratio = tail = 0.0
        for j in range(start, 0, -1):
            if downwards and np.exp(log_weight) * (1.0 + tail) > negligible:
                step = 2 ** max(int(np.log2(j)) - 3, 0)
                return j + -j % step
            ratio = a / (2 * j + a * ratio)
            tail = ratio * (1.0 + tail)
            log_weight += -np.log(ratio) if downwards else np.log(ratio)
        log_weight += np.log(2 / (1 + 2 * tail))
    return 1


def _phases(inputs: Array, origin: Array, period: Array) -> Array:
    """Return 2π (x − origin)/period, with whole periods removed before anything is rounded."""
    return np.fmod(inputs - origin, period) * (2 * np.pi / period)


class Periodic(GaussianProfile):
    reads = (cov.Periodic,)
    parameter_names = by_column = ("ls", "period")

    def embed(self, points: Points, right: Points) -> Array:
        # A memo that held the points themselves would tie them in a cycle.
        origin = right.memo.setdefault((self, "origin"), right.inputs(self)[0].copy())
        held = points.memo.get(self)
        if held is None or held[0] is not origin:
            angles = _phases(points.inputs(self), origin, self.vector(points, "period")).T
            circles = contiguous(0.5 * np.vstack([np.cos(angles), np.sin(angles)]))
            held = points.memo[self] = origin, circles
        return held[1]

    def pull_embedding(self, points: Points, by_coordinates: Array, gradient: Gradient) -> None:
        circles, p = self.embed(points, points), self.width
        by_angle = by_coordinates[p:] * circles[:p] - by_coordinates[:p] * circles[p:]
        self._pull_phases(points, points.memo[self, "origin"], by_angle.T, gradient)

    def _pull_phases(
        self, points: Points, origin: Array, adjoint: Array, gradient: Gradient
    ) -> None:
        period = self.vector(points, "period")
        by_input, spans = adjoint * (2 * np.pi / period), points.inputs(self) - origin
        gradient.add(self.slot_of("period"), -(by_input * spans).sum(axis=0) / period)
        gradient.add_rows(points, self, by_input)

    def distances(self, points: Points, lags: Array) -> Array:
        return taylor.compose(taylor.sine, np.pi * lags / self.vector(points, "period"))

    def keys(self, points: Points, varying: frozenset[int]) -> list[Array] | None:
        if self.slot or self.slot_of("period") in varying:
            return None
        return list(np.mod(points.inputs(self), self.vector(points, "period")).T)

    @property
    def has_series(self) -> bool:
        return self.width == 1

    def outnumbers(self, points: Points) -> bool:
        return bool(abs(self.scalar(points, "ls")) * len(points) < 1)

    def cut(self, points: Points, tiny_noise: bool = False, stretch: float = 1.0) -> int:
        return self._cut(stretch * self.scalar(points, "ls"), tiny_noise)

    @staticmethod
    def _cut(ls: float, tiny_noise: bool) -> int:
        if not all_between(abs(ls), 0.0):
            raise InvalidKernelError(f"Periodic has ls={ls}. Pass a positive, finite lengthscale.")
        return _last_harmonic(ls, _ROUNDING ** (1 + tiny_noise))

    def weights(self, points: Points, cut: int) -> tuple[Array, Array]:
        return self._weights(self.scalar(points, "ls"), cut)

    @staticmethod
    def _weights(ls: float, cut: int) -> tuple[Array, Array]:
        weights, log_slopes = empty_beside(ls, (2, cut + 1))
        _series_weights(ls, weights, log_slopes)
        return weights, log_slopes

    @property
    def is_finite(self) -> bool:
        return self.has_series

    def feature_count(self, points: Points, cuts: Cuts) -> int:
        return 2 * cuts[self] + 1

    def basis_slots(self) -> tuple[int, ...]:
        return self.slot, self.slot_of("period")

    def basis(self, points: Points, data: Points, cuts: Cuts) -> Array:
        """Return the basis 1, then cos jθ, then sin jθ, as a Taylor series."""
        period = self.scalar(points, "period")
        angles = points.series(self) * (2 * np.pi / period)
        angles[0] = _phases(points.inputs(self), data.inputs(self)[0], period)
        phases = (angles * np.arange(1, cuts[self] + 1))[:, None]
        waves = [taylor.compose(wave, phases) for wave in (taylor.cosine, taylor.sine)]
        return np.concatenate([taylor.constant(1.0, (*phases.shape[:3], 1)), *waves], axis=3)[:, 0]

    def basis_sds(self, points: Points, cuts: Cuts) -> Evaluated:
        harmonic_of = np.r_[0 : cuts[self] + 1, 1 : cuts[self] + 1]
        weights, log_slopes = (each[harmonic_of] for each in self.weights(points, cuts[self]))
        sds, slot = np.sqrt(weights), self.slot_of("ls")
        return sds[None, None], lambda by, gradient: gradient.add(slot, by * sds * log_slopes / 2)

    def features(self, points: Points, data: Points, cuts: Cuts) -> Evaluated:
        count, basis = cuts[self], self.basis(points, data, cuts)
        sds, pull_sds = self.basis_sds(points, cuts)
        series = basis * sds

        def pull(adjoint: Array, gradient: Gradient) -> None:
            pull_sds(np.einsum("ij,ij->j", adjoint, basis[0]), gradient)
            if not gradient.wanted.isdisjoint(self.basis_slots()):
                cos, sin = slice(1, count + 1), slice(count + 1, None)
                by_angle = adjoint[:, sin] * series[0, :, cos] - adjoint[:, cos] * series[0, :, sin]
                by_phase = by_angle @ np.arange(1.0, count + 1)[:, None]
                self._pull_phases(points, data.inputs(self)[0], by_phase, gradient)

        return series, pull

    def frequency(self, points: Points, cuts: Cuts) -> float:
        return cuts[self] / abs(self.scalar(points, "period"))

    def state_size(self, cuts: Cuts) -> int:
        return 2 * cuts[self] + 1

    def atoms(self, cuts: Cuts) -> list[Atom | None]:
        return [None, *(Rotation(self.slot_of("period"), j + 1) for j in range(cuts[self]))]

    def modes(self, points: Points, column: int) -> list[ExpPolynomial] | None:
        ls, period = (self.along(points, name, column) for name in self.parameter_names)
        if (cut := self._cut(ls, False)) > MOST_HARMONICS:
            return None
        shares, frequency = self._weights(ls, cut)[0], 2j * math.pi / period
        return [(j * frequency, shares[[abs(j)]] / (2 if j else 1)) for j in range(-cut, cut + 1)]

    def at_lags(self, points: Points, column: int, lags: Array) -> Array:
        sines = np.sin(np.pi * lags / self.along(points, "period", column))
        return super().at_lags(points, column, sines)
