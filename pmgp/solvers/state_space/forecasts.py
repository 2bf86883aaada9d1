"""Forecasts from many cut-offs in one pass: at each, a copy of the filter runs on with no data."""

from __future__ import annotations

import numpy as np

from pmgp.errors import Declined
from pmgp.jit.arrays import as_doubles
from pmgp.solvers.seam import Forecast
from pmgp.solvers.state_space import kalman
from pmgp.solvers.state_space.sweep import Sweep
from pmgp.solvers.timeline import Timeline

Array = np.ndarray


def spans_of(timeline: Timeline, times: Array, windows: Array) -> list[slice]:
    """Return the sorted rows in each window (cut-off, end]."""
    times = timeline.sort(times)
    if len(timeline.restarts) or np.any(times[1:] < times[:-1]):
        raise Declined("The state follows another input than the cut-offs' column.")
    return [slice(*ends) for ends in np.searchsorted(times, windows, side="right").tolist()]


class BranchingSweep(Sweep):
    def filter_and_branch(self, R: Array, spans: list[slice]) -> list[tuple[Array, Array]]:
        """Filter, and return each span's errors and variances given the rows before it."""
        n, size, width, empty = self.count, self.model.size, R.shape[1], self.empty
        self.values, self.tape = (
            self.timeline.sort(R),
            empty(1, size * (size + 1) // 2 + size * width),
        )
        self.filtered = kalman.Filtered(empty(n, size), empty(n), empty(n), empty(n, width))
        seeing, state, done, found = self.system, self._state(width), 0, []
        blind = seeing._replace(observed=np.zeros_like(seeing.observed))
        for span in (*spans, slice(n, n)):
            if span.start > done:
                self._filter_piece(slice(done, span.start), state, False)
            if span.stop > span.start:
                self.system, copy = blind, kalman.State(state.matrix.copy(), state.vectors.copy())
                self._filter_piece(span, copy, False)
            self.system, done = seeing, span.start
            errors, variances = self.filtered.errors[span], self.filtered.variances[span]
            found.append((np.array(as_doubles(errors)), np.array(as_doubles(variances))))
        return found[:-1]

    def forecasts(self, spans: list[slice], predicted: list[tuple[Array, Array]]) -> list[Forecast]:
        """After `filter_and_branch`: add the noise, and the evidence up to each cut-off."""
        errors, precisions = as_doubles(self.filtered.errors), as_doubles(self.filtered.precisions)
        rows = self.timeline.sort(np.arange(self.count))
        noise = np.broadcast_to(as_doubles(self.system.noise), self.count)
        quadratic, log_determinant, done, found = np.zeros(errors.shape[1]), 0.0, 0, []
        for span, (own, variances) in zip(spans, predicted, strict=True):
            since, done = slice(done, span.start), span.start
            quadratic = quadratic + precisions[since] @ errors[since] ** 2
            log_determinant -= np.log(precisions[since]).sum()
            variances = variances + noise[span]
            found.append(Forecast(rows[span], own, variances, done, quadratic, log_determinant))
        return found
