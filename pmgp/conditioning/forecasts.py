"""Predictions of the rows just after each of several cut-offs, from the rows up to it."""

from __future__ import annotations

from contextlib import suppress
from operator import methodcaller

import numpy as np

from pmgp.algebra.points import Target
from pmgp.conditioning.conditioned import BatchSolver, Conditioned
from pmgp.conditioning.held_out import Held, _given_others
from pmgp.conditioning.products import sibling, with_the_data
from pmgp.errors import Declined
from pmgp.solvers.choice import FILTER
from pmgp.solvers.observations import Batch
from pmgp.solvers.seam import Forecast

Array = np.ndarray


def forecast(
    fit: Conditioned, times: Array, windows: Array, targets: list[Array]
) -> tuple[Held, Array]:
    """Predict the rows in each window (cut-off, end], whose sorted places are its `targets`.

    Return the predictions, window after window; and the log evidence of the rows up to each
    cut-off, with that of all the rows last. Cut-offs must not decrease.
    """
    starts = np.cumsum([0, *map(len, targets)])
    held, evidence = np.full((4, fit.k, starts[-1]), np.nan), np.zeros(len(windows) + 1)
    windows = np.vstack([windows, [np.inf, np.inf]])
    for solving in fit.batch_solvers:
        rows, replicates = solving.rows(), np.arange(fit.k)[solving.batch.replicates]
        if len(rows) < np.count_nonzero(~np.isnan(fit.observations.y[replicates[0]])):
            raise ValueError(
                "Some rows repeat others and have no noise, so they have no density of their own. "
                "Remove the repeats, or pass a sigma above 0."
            )
        found = _forecasts(solving, times[rows], windows)
        for number, each in enumerate(found):
            terms = each.quadratic, each.log_determinant, each.seen
            evidence[number] += fit.observations.log_evidence(*terms).sum()
        for each, start, own in zip(found, starts, targets, strict=False):
            places = np.ix_(replicates, start + np.searchsorted(own, rows[each.rows]))
            others = np.broadcast_to(each.quadratic, each.errors.shape)
            fields = _given_others(fit, each.errors, each.variances[:, None], others, each.seen)
            for field, values in zip(held, fields, strict=True):
                field[places] = values.T
    return Held(*held), evidence


def evidence_before_and_after(fit: Conditioned, old: int) -> tuple[float, float]:
    """Return the log evidence of the first `old` rows, or NaN unless that is free; and of all."""
    density, before, after = fit.observations.log_evidence, 0.0, 0.0
    if not all(each.plan.is_filter for each in fit.batch_solvers):
        return np.nan, fit.log_evidence().sum()
    for solving in fit.batch_solvers:
        R, rows = solving.batch.residuals, solving.batch.rows
        first = old if rows is None else int(np.searchsorted(rows, old))
        work = methodcaller("evidence_and_tail", R, first)
        (quadratic, log_determinant), tail = solving.run(work)
        after += density(quadratic, log_determinant, len(R)).sum()
        if tail is None or solving.jitter:
            before = np.nan
        else:
            before += density(quadratic - tail[0], log_determinant - tail[1], first).sum()
    return before, after


def _forecasts(solving: BatchSolver, times: Array, windows: Array) -> list[Forecast]:
    if (filtering := _filtering(solving, len(windows))) is not None:
        with suppress(Declined):
            return filtering.run(methodcaller("forecasts", solving.batch.residuals, times, windows))
    _ = solving.evidence  # Settles any jitter, so that every cut-off has the same.
    return [_by_refitting(solving, times, *window) for window in windows]


def _filtering(solving: BatchSolver, count: int) -> BatchSolver | None:
    """Return a filtering solver, if one pass of it beats `count` refits by the chosen one."""
    if solving.plan.is_filter and solving.plan.block_of is None:
        return solving
    if not solving.planner.method.is_automatic:
        return None
    try:
        plan = (
            sibling(solving.planner, FILTER.setting)
            .choice(solving.batch.points, solving.batch.noise)
            .plan
        )
    except ValueError:
        return None
    if not plan.is_filter or plan.seconds > count * solving.plan.seconds:
        return None
    _ = solving.evidence
    return BatchSolver(solving.planner, solving.batch, plan)


def _by_refitting(solving: BatchSolver, times: Array, cutoff: float, end: float) -> Forecast:
    batch, planner = solving.batch, solving.planner
    past, rows = np.flatnonzero(times <= cutoff), np.flatnonzero((times > cutoff) & (times <= end))
    noise, R = np.broadcast_to(batch.noise, len(times)), batch.residuals
    if len(past) == len(times):
        return Forecast(rows, R[rows], noise[rows], len(past), *solving.evidence)
    if not planner.method.takes_any_rows:
        # What the whole data have, such as a grid, their first rows may lack.
        planner = sibling(planner, "auto")
    kept = batch.noise if len(batch.noise) == 1 else noise[past]
    fewer = BatchSolver(
        planner, Batch(batch.replicates, None, batch.points.take(past), kept, R[past])
    )
    errors, variances = R[rows], noise[rows].copy()
    terms, size = frozenset(t.index for t in planner.form.terms), fewer.plan.block_size(len(past))
    for block in (slice(start, start + size) for start in range(0, len(rows), size)):
        target = Target(with_the_data(batch.points).take(rows[block]), terms)
        means, spread = fewer.predict(target, "diagonal")
        errors[block] -= means
        variances[block] += np.maximum(spread, 0.0)
    return Forecast(rows, errors, variances, len(past), *fewer.evidence)
