"""Runs the compiled recursions for one model on one timeline, in one precision."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pmgp.algebra.points import Gradient
from pmgp.errors import InvalidKernelError
from pmgp.jit.arrays import DOUBLE, all_finite, as_doubles
from pmgp.jit.unroll import Unrollable
from pmgp.solvers.state_space import kalman
from pmgp.solvers.state_space.model import StateVectors
from pmgp.solvers.timeline import Timeline

Array = np.ndarray

# A longer tape is recorded a piece at a time, at the cost of filtering twice.
_TAPE_BYTES = 2**26
# Limits on d (d + k) for unrolling: always, in double-doubles, and at all. Compiling takes about a
# tenth of a second for each, which this many rows in all repay.
_ALWAYS_UNROLL, _EXTENDED_UNROLL, NEVER_UNROLL, _WORTH_UNROLLING = 12, 20, 260, 2e6
# How far rounding error may grow in a pivot, in doubles.
PIVOT_LOSS = 1e7
_OBSERVED = np.ones(1)


def unrolls(step: int, rows: float) -> bool:
    return step <= _ALWAYS_UNROLL or (step <= NEVER_UNROLL and rows >= _WORTH_UNROLLING)


class Sweep:
    """The Kalman filter, its reverse pass and the smoother, over the rows of one timeline.

    Arguments come in the caller's order of rows, and results stay in the timeline's.
    """

    def __init__(
        self,
        vectors: StateVectors,
        timeline: Timeline,
        noise: Array,
        evaluations: int,
        observed: Array | None = None,
    ) -> None:
        self.vectors, self.timeline, self.evaluations = vectors, timeline, evaluations
        self.model, self.count = vectors.model, len(timeline.gap_of)
        self.number = vectors.number
        if observed is None:
            observed = _OBSERVED if len(noise) == 1 else np.ones(self.count)
        rows = vectors.read, vectors.cross, self.number(noise), observed
        self.system = kalman.System(self._basis(), timeline.gap_of, *map(timeline.sort, rows))

    def empty(self, *shape: int) -> Array:
        return self.number.empty(shape)

    def zeros(self, *shape: int) -> Array:
        return self.number.zeros(shape)

    def _basis(self) -> Array:
        timeline, values = self.timeline, self.vectors.points.values
        gaps = self.number(timeline.gaps)
        if self.model.drifts:
            # u holds the time itself, so the gaps must add up to it in the precision in use.
            gaps = self.zeros(self.count)
            gaps[1:] = self.number(timeline.times[1:]) - timeline.times[:-1]
            gaps[timeline.restarts] = 0.0
        basis = self.empty(self.model.functions, len(gaps))
        self.distances = {}
        for atom, functions in self.model.basis_of.items():
            self.distances[atom] = gaps * atom.rate(values)
            atom.fill(self.distances[atom], values, self.number, basis[functions])
        if len(timeline.restarts):
            basis[:, timeline.restarts] = 0.0
        return basis

    def prior_variances(self) -> Array:
        """Return each row's variance without noise, or one value for all."""
        system = self.system
        variances = np.einsum("ij,ij->i", as_doubles(system.read), as_doubles(system.cross))
        return np.abs(variances)

    def check_finite(self) -> None:
        if not all(all_finite(each) for each in self.system):
            raise InvalidKernelError("The covariance holds NaN or infinity.")

    def _state(self, width: int) -> kalman.State:
        size = self.model.size
        return kalman.State(self.zeros(size, size), self.zeros(size, width))

    def _pattern(self, record: bool) -> kalman.StateLayout:
        return self.model.pattern(self.vectors.by_row, int(len(self.system.noise) > 1), record)

    def _scratch(self, width: int) -> kalman.Scratch:
        return kalman.scratch(self.number.empty, len(self.model.rows), self.model.size, width)

    def _run(
        self, kernel: Unrollable, count: int, state: kalman.State, record: bool, *rest: Any
    ) -> None:
        size, width = state.vectors.shape
        step, rows = size * (size + width), self.count * self.evaluations
        # A Periodic's series changes length as its lengthscale moves, and each would compile.
        unroll = unrolls(step, rows) and not self.model.harmonics
        run = (
            kernel.unrolled
            if unroll and (self.number is DOUBLE or step <= _EXTENDED_UNROLL)
            else kernel
        )
        run(count, self._pattern(record), state, self._scratch(width), rest)

    def _piece(self, arrays: Any, rows: slice) -> Any:
        """Return some rows of a tuple of arrays, leaving alone those that do not go by row."""
        if rows.stop - rows.start == self.count:
            return arrays
        named = arrays._asdict().items()
        whole = {name for name, array in named if name == "basis" or len(array) != self.count}
        return type(arrays)(*(array if name in whole else array[rows] for name, array in named))

    def _filter_piece(self, rows: slice, state: kalman.State, record: bool) -> None:
        system, filtered = self._piece(self.system, rows), self._piece(self.filtered, rows)
        count, values = rows.stop - rows.start, self.values[rows]
        self._run(kalman.filter_rows, count, state, record, system, values, filtered, self.tape)

    def filter(self, R: Array, record: bool = False) -> kalman.Filtered:
        """Run the forward pass. If `record`, keep what `reverse` needs."""
        n, size, width = self.count, self.model.size, R.shape[1]
        self.values, empty = self.timeline.sort(R), self.empty
        self.filtered = kalman.Filtered(empty(n, size), empty(n), empty(n), empty(n, width))
        entries = size * (size + 1) // 2 + size * width
        length = (
            max(_TAPE_BYTES // (entries * self.system.cross.dtype.itemsize), int(n**0.5))
            if record
            else n
        )
        self.tape = empty(min(length, n) if record else 1, entries)
        # The last piece is full, since it alone is filtered only once.
        stops = range(n, 0, -length)[::-1]
        self.pieces = [slice(max(stop - length, 0), stop) for stop in stops]
        self.checkpoints, state = [], self._state(width)
        for rows in self.pieces[:-1]:
            self.checkpoints.append(kalman.State(state.matrix.copy(), state.vectors.copy()))
            self._filter_piece(rows, state, False)
        self._filter_piece(self.pieces[-1], state, record)
        return self.filtered

    def reverse(
        self, replicates: float, gradient: Gradient, by_values: Array | None = None
    ) -> tuple[Array, Array]:
        """Add to `gradient`, and return the gradients in R and the noise in the caller's order.

        Given `by_values`, it is the pullback of `from_errors`, with the errors in place of R.
        """
        system, timeline, points = self.system, self.timeline, self.vectors.points
        sums = [
            self.zeros(*each.shape)
            for each in (system.basis, system.read, system.cross, system.noise)
        ]
        adjoints = kalman.Adjoints._make([*sums, self.empty(*self.values.shape)])
        state, unfilters = self._state(self.values.shape[1]), by_values is not None
        if by_values is not None:
            adjoints.values[:] = timeline.sort(by_values)
        for rows in reversed(self.pieces):
            if rows.stop < self.count:
                self._filter_piece(rows, self.checkpoints.pop(), True)
            given = self._piece(system, rows), self._piece(self.filtered, rows), self.tape
            count, out = rows.stop - rows.start, self._piece(adjoints, rows)
            self._run(kalman.reverse_rows, count, state, unfilters, *given, float(replicates), out)
        by_times = self.vectors.pull(
            timeline.unsort(adjoints.read), timeline.unsort(adjoints.cross), gradient
        )
        for atom, functions in self.model.basis_of.items():
            basis, adjoint = system.basis[functions], adjoints.basis[functions]
            atom.pull(self.distances[atom], basis, adjoint, points.values, gradient)
        time = self.model.time
        if time is not None and time.slot in gradient.wanted:
            by_times = by_times + timeline.unsort(self._by_times(adjoints.basis))
            gradient.add_rows(points, time, by_times[:, None])
        return timeline.unsort(as_doubles(adjoints.values)), timeline.unsort(
            as_doubles(adjoints.noise)
        )

    def _by_times(self, adjoint: Array) -> Array:
        values, by_gaps = self.vectors.points.values, self.zeros(self.count + 1)
        for atom, functions in self.model.basis_of.items():
            for a, b, slope in atom.slopes(values):
                product = adjoint[functions][a] * self.system.basis[functions][b]
                by_gaps[:-1] += product * slope * atom.rate(values)
        return as_doubles(by_gaps[:-1] - by_gaps[1:])

    def smooth(self, keep_tails: bool = False) -> tuple[Array, Array]:
        """After `filter`: the variance that later rows remove, and each value less its mean."""
        n, width = self.values.shape
        explained, misses = self.empty(n), self.empty(n, width)
        self.tails = self.empty(n if keep_tails else 1, self.model.size)
        rest = self.system, self.filtered, explained, misses, self.tails
        self._run(kalman.smooth_rows, n, self._state(width), keep_tails, *rest)
        return explained, misses

    def covariance(self, places: Array) -> Array:
        """After `smooth` with tails: the covariance of the rows at increasing `places`."""
        m, size = len(places), self.model.size
        lower, carried = self.zeros(m, m), self.empty(m, size)
        rest = self.system, self.filtered, self.tails, places, carried, lower
        kalman.covary_rows(self._pattern(False), self._state(size), self._scratch(size), rest)
        lower = as_doubles(lower)
        return lower + (lower * np.tri(m, k=-1, dtype=bool)).T

    def transitions(self) -> Array:
        """Return A for each row: (n, d, d)."""
        model, system = self.model, self.system
        A = self.zeros(self.count, model.size, model.size)
        for row, column, factors in zip(model.rows, model.columns, model.factors, strict=True):
            A[:, row, column] = math.prod(system.basis[f] for f in factors if f >= 0)[system.gap_of]  # type: ignore[index]
        return A

    def variances_of_sums(self, places: Array, weights: Array, owners: Array, count: int) -> Array:
        """After `smooth` with tails: the variance of each owner's weighted sum of unseen rows."""
        owner_of, weight_of = np.full(self.count, -1), np.zeros(self.count)
        owner_of[places], weight_of[places] = owners, weights
        first, last = np.full(count, self.count), np.full(count, -1)
        np.minimum.at(first, owners, places)
        np.maximum.at(last, owners, places)
        out = self.zeros(count)
        rest = self.system, self.filtered, self.tails, owner_of, weight_of, first, last, out
        kalman.sum_rows(self._pattern(False), self._state(1), self._scratch(1), rest)
        return out

    def forget_the_data(self) -> None:
        """Leave what `filter` and `smooth` would if no row were observed."""
        self.filtered.gains[:], self.filtered.precisions[:] = self.system.cross, 0.0
        self.tails[:] = self.system.read

    def from_errors(self, errors: Array) -> Array:
        """After `filter`: return the values (n, k) whose one-step prediction errors are these."""
        values, state = self.number(errors), self._state(errors.shape[1])
        self._run(
            kalman.unfilter_rows, self.count, state, False, self.system, self.filtered, values
        )
        return as_doubles(values)
