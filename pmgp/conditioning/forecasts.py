"""Predictions of the rows just after each of several cut-offs, from the rows up to it."""

from __future__ import annotations

from contextlib import suppress
from operator import methodcaller

import numpy as np

from pmgp.conditioning.conditioned import BatchSolver, Conditioned
from pmgp.conditioning.held_out import HeldOut, by_refitting, given_others
from pmgp.conditioning.products import sibling
from pmgp.errors import Declined
from pmgp.solvers.choice import FILTER
from pmgp.solvers.seam import Forecast

Array = np.ndarray


def forecast(
    conditioned: Conditioned, times: Array, windows: Array, targets: list[Array], omitted: Array
) -> tuple[HeldOut, Array]:
    """Predict the rows in each window (cut-off, end], whose sorted places are its `targets`.

    Return the predictions, window after window; and the log evidence of the rows up to each
    cut-off, with that of all the rows last. Cut-offs must not decrease. `omitted` is added to the
    predictions' variances.
    """
    starts = np.cumsum([0, *map(len, targets)])
    held, evidence = np.full((4, conditioned.k, starts[-1]), np.nan), np.zeros(len(windows) + 1)
    windows, extra = np.vstack([windows, [np.inf, np.inf]]), np.broadcast_to(omitted, starts[-1])
    for system in conditioned.batch_solvers:
        rows, replicates = system.rows(), np.arange(conditioned.k)[system.batch.replicates]
        if len(rows) < np.count_nonzero(~np.isnan(conditioned.observations.y[replicates[0]])):
            raise ValueError(
                "Some rows repeat others and have no noise, so they have no density of their own. "
                "Remove the repeats, or pass a sigma above 0."
            )
        found = _forecasts(system, times[rows], windows)
        for number, each in enumerate(found):
            terms = each.quadratic, each.log_determinant, each.seen
            evidence[number] += conditioned.observations.log_evidence(*terms).sum()
        for each, start, own in zip(found, starts, targets, strict=False):
            columns = start + np.searchsorted(own, rows[each.rows])
            places, variances = np.ix_(replicates, columns), each.variances + extra[columns]
            others = np.broadcast_to(each.quadratic, each.errors.shape)
            fields = given_others(conditioned, each.errors, variances[:, None], others, each.seen)
            for field, values in zip(held, fields, strict=True):
                field[places] = values.T
    return HeldOut(*held), evidence


def evidence_before_and_after(conditioned: Conditioned, old: int) -> tuple[float, float]:
    """Return the log evidence of the first `old` rows, or NaN unless that is free; and of all."""
    density, before, after = conditioned.observations.log_evidence, 0.0, 0.0
    if not all(each.plan.is_filter for each in conditioned.batch_solvers):
        return np.nan, conditioned.log_evidence().sum()
    for system in conditioned.batch_solvers:
        R, rows = system.batch.residuals, system.batch.rows
        first = old if rows is None else int(np.searchsorted(rows, old))
        work = methodcaller("evidence_and_tail", R, first)
        (quadratic, log_determinant), tail = system.run(work)
        after += density(quadratic, log_determinant, len(R)).sum()
        if tail is None or system.jitter:
            before = np.nan
        else:
            before += density(quadratic - tail[0], log_determinant - tail[1], first).sum()
    return before, after


def _forecasts(system: BatchSolver, times: Array, windows: Array) -> list[Forecast]:
    if (filtering := _filtering(system, len(windows))) is not None:
        with suppress(Declined):
            return filtering.run(methodcaller("forecasts", system.batch.residuals, times, windows))
    system.with_final_jitter()  # Every cut-off has the same jitter.
    return [
        by_refitting(
            system,
            np.flatnonzero(times <= cutoff),
            np.flatnonzero((times > cutoff) & (times <= end)),
        )
        for cutoff, end in windows
    ]


def _filtering(system: BatchSolver, count: int) -> BatchSolver | None:
    """Return a filtering solver, if one pass of it beats `count` refits by the chosen one."""
    if system.plan.is_filter and system.plan.block_of is None:
        return system
    if not system.planner.method.is_automatic:
        return None
    try:
        plan = (
            sibling(system.planner, FILTER.setting)
            .choice(system.batch.points, system.batch.noise)
            .plan
        )
    except ValueError:
        return None
    if not plan.is_filter or plan.seconds > count * system.plan.seconds:
        return None
    return BatchSolver(system.planner, system.with_final_jitter().batch, plan)
