"""Forecasts from many cut-offs in one pass: at each, a copy of the filter runs on with no data."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pmgp.errors import Declined
from pmgp.jit.arrays import Precision, as_doubles
from pmgp.solvers.state_space import kalman
from pmgp.solvers.state_space.model import StateVectors
from pmgp.solvers.state_space.solver import StateSpace
from pmgp.solvers.state_space.sweep import Sweep

Array = np.ndarray


class Forecast(NamedTuple):
    """Some rows given those up to a cut-off, and the evidence of those."""

    rows: Array
    errors: Array  # (rows, k)
    variances: Array  # (rows,) with the noise
    seen: int
    quadratic: Array  # (k,)
    log_determinant: float


class _Branching(Sweep):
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


def in_one_pass(solver: StateSpace, R: Array, times: Array, windows: Array) -> list[Forecast]:
    """Forecast the rows with `times` in each window (cut-off, end]. Cut-offs must not decrease."""
    timeline = solver.plan.timeline(solver.points, joined=False)
    times, rows = timeline.sort(times), timeline.sort(np.arange(len(R)))
    if len(timeline.restarts) or np.any(times[1:] < times[:-1]):
        raise Declined("The state follows another input than the cut-offs' column.")
    spans = [slice(*ends) for ends in np.searchsorted(times, windows, side="right").tolist()]

    def attempt(number: Precision) -> tuple[Sweep, list[tuple[Array, Array]]] | None:
        vectors = StateVectors(solver.model, solver.points, number, solver.model.by_row)
        sweep = _Branching(vectors, timeline, solver.noise, solver.plan.evaluations)
        found = sweep.filter_and_branch(R, spans)
        return (sweep, found) if solver._is_sound(sweep) else None

    sweep, found = solver._precisely(attempt)
    errors, precisions = as_doubles(sweep.filtered.errors), as_doubles(sweep.filtered.precisions)
    noise, forecasts = np.broadcast_to(solver.noise, len(R)), []
    quadratic, log_determinant, done = np.zeros(R.shape[1]), 0.0, 0
    for span, (own, variances) in zip(spans, found, strict=True):
        fresh, done = slice(done, span.start), span.start
        quadratic = quadratic + precisions[fresh] @ errors[fresh] ** 2
        log_determinant -= np.log(precisions[fresh]).sum()
        variances = variances + noise[rows[span]]
        forecasts.append(Forecast(rows[span], own, variances, done, quadratic, log_determinant))
    return forecasts
