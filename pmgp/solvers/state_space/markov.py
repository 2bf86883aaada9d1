"""The Cholesky factor of one half-integer Matérn kernel, which needs no jitter.

f is the first entry of a state x with dx = F x ds + noise, where s = rate · time and F = N − I for
the upper shift N. Over a gap s, x moves by A = exp(F s) and gains the covariance Q(s). Given f at
the earlier rows, x has the mean m and the covariance P, and each row takes the step

    M = A P Aᵀ + Q,   gain = M₀ / M₀₀,   m ← A m + gain · √M₀₀ z,   P ← M − M₀₀ gain gainᵀ

Nothing is subtracted from the prior's variance, as it is in the Kalman filter of `kalman`, so M₀₀
keeps its digits however smooth f is. The first row and column of P are zero, and are not kept.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pmgp.algebra.form import GROUPS, KernelTerm, has_state
from pmgp.algebra.points import Gradient, Points
from pmgp.errors import InvalidKernelError
from pmgp.jit.arrays import DOUBLE, all_finite, dot
from pmgp.jit.compiled import Compiled, inlined
from pmgp.jit.unroll import Unrollable, each_row
from pmgp.solvers import costs
from pmgp.solvers.root import Root
from pmgp.solvers.timeline import Timeline, Timelines

Array = np.ndarray

# A gap after which nothing is remembered, which stands before the first row of each group.
_FOREVER = 1000.0
# Below this argument, this many terms of a series give the incomplete gamma function.
_SERIES_BELOW, _SERIES_TERMS = 2.0, 24
# Covers the rounding in P, which could leave it indefinite between inputs that nearly tie.
_SAFE_SIDE = 1 + 1e-14


class _Steps(NamedTuple):
    """What the forward passes leave. A symmetric matrix is packed by the rows of its lower half."""

    gap_of: Array  # (n,)
    decay: Array  # (d, gaps) A[i, j] is row j − i
    covariances: Array  # (d (d + 1) / 2, n) M
    precisions: Array  # (n,) 1 / M₀₀
    errors: Array  # (n,) √M₀₀ z
    means: Array  # (d, n) A m


@Compiled
def _incomplete_gamma(s: Array, decay: Array, series: Array, total: Array, out: Array) -> None:
    """Set row m > 0 to P(m, 2s) = e⁻²ˢ Σ (2s)ᵏ/k! over k ≥ m, given e⁻ˢ. No digits cancel."""
    top = len(out) - 1
    first, last, tail = out[0], out[top - 1], out[top]
    for i in range(s.size):
        first[i] = tail[i] = decay[i] * decay[i]
    for m in range(1, top):
        lower, row, factor = out[m - 1], out[m], 2.0 / m
        for i in range(s.size):
            row[i] = lower[i] * s[i] * factor
            tail[i] += row[i]
    # Horner's rule, in short passes that vectorise.
    for k in range(len(series)):
        a, b, c, d = series[k, 0], series[k, 1], series[k, 2], series[k, 3]
        for i in range(s.size):
            x = 2.0 * s[i]
            total[i] = ((((total[i] + a) * x + b) * x + c) * x + d) * x
    for i in range(s.size):
        near, far = last[i] * total[i] + 1e-300, 1.0 - tail[i]
        tail[i] = near if 2.0 * s[i] < _SERIES_BELOW else far
    for m in range(top - 1, 0, -1):
        row, above = out[m], out[m + 1]
        for i in range(s.size):
            row[i] += above[i]


@inlined
def _packed(i: int, j: int) -> int:
    return max(i, j) * (max(i, j) + 1) // 2 + min(i, j)


@Unrollable
def _covariance_rows(
    count: int, constants: tuple, carried: tuple, scratch: tuple, rest: tuple
) -> None:
    (weights,), (P, _), (A, _, M, AP), (steps, gamma) = constants, carried, scratch, rest
    d = len(weights)
    for row in each_row(count):
        gap = steps.gap_of[row]
        for i in range(d):
            A[i] = steps.decay[i, gap]
        for i in range(d):
            for j in range(1, d):
                AP[i, j] = 0.0
                for k in range(max(i, 1), d):
                    AP[i, j] += A[k - i] * P[max(k, j), min(k, j)]
        for i in range(d):
            for j in range(i + 1):
                M[i, j] = gamma[2 * d - 1 - i - j, gap] * weights[i, j]
                for k in range(max(j, 1), d):
                    M[i, j] += AP[i, k] * A[k - j]
                steps.covariances[_packed(i, j), row] = M[i, j]
        steps.precisions[row] = precision = 1.0 / M[0, 0]
        for i in range(1, d):
            for j in range(1, i + 1):
                kept = M[i, j] * (_SAFE_SIDE if i == j else 1.0)
                P[i, j] = kept - M[i, 0] * M[j, 0] * precision


@Unrollable
def _mean_rows(count: int, constants: tuple, carried: tuple, scratch: tuple, rest: tuple) -> None:
    (_, m), (steps,), d = carried, rest, len(constants[0])
    for row in each_row(count):
        gap, error = steps.gap_of[row], steps.errors[row]
        for i in range(d):
            moved = 0.0
            for k in range(d - 1, i - 1, -1):
                moved += steps.decay[k - i, gap] * m[k]
            steps.means[i, row] = moved
            gain = steps.covariances[_packed(i, 0), row] * steps.precisions[row] if i else 1.0
            m[i] = moved + error * gain


@Unrollable
def _reverse_rows(
    count: int, constants: tuple, carried: tuple, scratch: tuple, rest: tuple
) -> None:
    """Turn `by_f` into the gradient in the errors, and fill that in each row's s.

    That takes no derivative of A or Q, since dM/ds = F M + M Fᵀ + the noise's rate.
    """
    (weights,), (by_M, by_m), (A, gain, M, half) = constants, carried, scratch
    (steps, by_f, by_s), d = rest, len(weights)
    for done in each_row(count):
        row = count - 1 - done
        precision, error, gap = steps.precisions[row], steps.errors[row], steps.gap_of[row]
        for i in range(d):
            A[i] = steps.decay[i, gap]
            for j in range(d):
                M[i, j] = steps.covariances[_packed(i, j), row]
            gain[i] = M[i, 0] * precision
        by_m[0] += by_f[row]
        through_gains = quadratic = 0.0
        for i in range(1, d):
            pushed = 0.0
            for j in range(1, d):
                pushed += by_M[i, j] * gain[j]
            by_M[i, 0] = by_M[0, i] = by_m[i] * (0.5 * error * precision) - pushed
            through_gains += by_m[i] * gain[i]
            quadratic += pushed * gain[i]
        by_f[row] = by_m[0] + through_gains
        by_M[0, 0] = (by_m[0] - through_gains) * (0.5 * error * precision) + quadratic
        total = by_M[d - 1, d - 1] * (2.0 * weights[d - 1, d - 1])
        for i in range(d):
            total += by_m[i] * (
                (steps.means[i + 1, row] if i + 1 < d else 0.0) - steps.means[i, row]
            )
            for j in range(d):
                total += by_M[i, j] * ((M[i + 1, j] if i + 1 < d else 0.0) - M[i, j]) * 2.0
        by_s[row] = total
        for i in range(d - 1, -1, -1):
            by_m[i] *= A[0]
            for k in range(i):
                by_m[i] += A[i - k] * by_m[k]
            for j in range(d):
                half[i, j] = 0.0
                for k in range(i + 1):
                    half[i, j] += A[i - k] * by_M[k, j]
        for i in range(1, d):
            for j in range(1, i + 1):
                total = 0.0
                for k in range(j + 1):
                    total += half[i, k] * A[j - k]
                by_M[i, j] = by_M[j, i] = total


def applies(term: KernelTerm) -> bool:
    """Whether a term is one Matérn kernel on a column of X, perhaps for each group."""
    leaves = [leaf for leaf in term.leaves if not leaf.splits_groups]
    if len(leaves) != 1 or leaves[0].slot or leaves[0].has_series or not has_state(leaves[0]):
        return False
    return all(atom is not None and atom.is_decay for atom in leaves[0].atoms({}))


class MarkovRoot(Root):
    """The rows of a group must have distinct inputs."""

    def __init__(self, term: KernelTerm, points: Points) -> None:
        self.term, [self.leaf] = term, term.having(has_state)
        self.timeline = Timelines(self.leaf, term.having(GROUPS), points, tabulate=True)
        [self.atom] = filter(None, self.leaf.atoms({}))
        self.size = d = len(self.atom.entries)
        # Q[i, j] = weights[i, j] · P(2d − 1 − i − j, 2s), and f has a variance of 1.
        powers = range(d - 1, -1, -1)
        weights = np.array([[math.comb(a + b, a) / 2 ** (a + b) for b in powers] for a in powers])
        self.weights = weights / weights[0, 0]
        series = [1 / math.perm(2 * d - 2 + k, k) for k in range(_SERIES_TERMS, 0, -1)]
        self.series = np.reshape(series, (-1, 4))
        self.detail = f"a recursion on a state of size {d}"
        if (groups := self.timeline.group_of) is not None:
            self.detail += f", for each of {groups.max() + 1:,} groups"
        self.seconds = 1.5 * costs.state_space(len(points), d, d * d, True, False)[0]

    def _run(self, rows: Unrollable, steps: _Steps, *rest: Array) -> None:
        d = self.size
        carried = DOUBLE.zeros((d, d)), DOUBLE.zeros(d)
        scratch = tuple(DOUBLE.empty(shape) for shape in (d, d, (d, d), (d, d)))
        rows.unrolled(len(steps.gap_of), (self.weights,), carried, scratch, (steps, *rest))

    def _forward(self, points: Points, timeline: Timeline, z: Array) -> tuple[_Steps, Array]:
        """Return the steps, and each row's sd given the earlier ones, in the order of time."""
        d, n, gaps, empty = self.size, len(z), timeline.gaps, DOUBLE.empty
        s = gaps * self.atom.rate(points.values) + _FOREVER * (gaps == 0)
        by_row = empty((d * (d + 1) // 2, n)), empty(n), empty(n), empty((d, n))
        steps, gamma = _Steps(timeline.gap_of, empty((d, len(s))), *by_row), empty((2 * d, len(s)))
        self.atom.fill(s, points.values, DOUBLE, steps.decay)
        _incomplete_gamma(s, steps.decay[0], self.series, DOUBLE.zeros(len(s)), gamma)
        self._run(_covariance_rows, steps, gamma)
        sd = np.sqrt(points.scale(self.term) * steps.covariances[0])
        if not all_finite(sd):
            raise InvalidKernelError("The covariance holds NaN, infinity or a negative variance.")
        steps.errors[:] = sd * timeline.sort(z)
        self._run(_mean_rows, steps)
        return steps, sd

    def colour(self, points: Points, jitter: Array, z: Array) -> Array:
        timeline = self.timeline(points)
        steps = self._forward(points, timeline, z)[0]
        return timeline.unsort(steps.means[0] + steps.errors)

    def pullback(
        self, points: Points, jitter: Array, z: Array, f: Array, by_f: Array, gradient: Gradient
    ) -> tuple[Array, Array]:
        timeline, slot = self.timeline(points), self.atom.slot
        steps, sd = self._forward(points, timeline, z)
        by_errors, by_s = DOUBLE.copy(timeline.sort(by_f)), DOUBLE.zeros(len(z) + 1)
        self._run(_reverse_rows, steps, by_errors, by_s)
        rate, gaps = self.atom.rate(points.values), timeline.gaps.take(timeline.gap_of)
        gradient.add(slot, -dot(by_s[:-1], gaps) * rate / points.values[slot].item())
        gradient.add(self.term.scale, dot(f, by_f) / (2 * points.scale(self.term) + 1e-300))
        if self.leaf.slot in gradient.wanted:
            by_times = timeline.unsort(rate * (by_s[:-1] - by_s[1:]))
            gradient.add_rows(points, self.leaf, by_times[:, None])
        return timeline.unsort(sd * by_errors), np.zeros(1)
