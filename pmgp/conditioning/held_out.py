"""Predictions of the data from other rows: leave-one-out, leave-group-out and one step ahead."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from pmgp.algebra.points import Target
from pmgp.conditioning.conditioned import BatchSolver, Conditioned
from pmgp.conditioning.products import rows_as_new_points, sibling
from pmgp.errors import Declined, InvalidKernelError
from pmgp.jit.arrays import DOUBLE, pinned
from pmgp.jit.recording import stop_recording
from pmgp.solvers.memory import require_memory
from pmgp.solvers.observations import Batch
from pmgp.solvers.seam import BLOCK_ENTRIES, Forecast, Plan, Solver

Array = np.ndarray

# A diagonal entry of K⁻¹ that cancellation has cut to this share is computed again.
_CANCELLED = 1e-5
_NONE = np.zeros(1)
# A recording of refits holds some hundred doubles for each of their rows.
MOST_RECORDED_ROWS = 300_000
# Measured costs: of one entry of a group's block of K⁻¹, and of predicting a group by a refit.
_SECONDS_AN_ENTRY, _REFIT_SECONDS, _GRADIENTS_A_REFIT = 5e-8, 3e-3, 2


class HeldOut(NamedTuple):
    """Predictions of the data from other rows, each (k, n), with NaN where nothing is observed."""

    error: Array  # y less its prediction
    scale: Array  # the sd, or Student's scale
    df: Array
    log_density: Array  # (k, n), or (k, groups) for whole groups


class _LeftOut(NamedTuple):
    """Some rows given all the others."""

    errors: Array  # (rows, k)
    variances: Array  # (rows,)
    removed: Array  # (k,) how much less the quadratic form is without these rows
    quadratic: Array  # (k,) of the errors, in their covariance with any omitted variance
    log_determinant: float  # of that covariance


def _by_row(
    conditioned: Conditioned, of_batch: Callable[[BatchSolver], tuple[Array, ...]]
) -> HeldOut:
    """Gather each batch's fields, which are (its rows, its replicates)."""
    out, seen = (
        DOUBLE.empty((4, conditioned.k, conditioned.n)),
        pinned(np.isnan(conditioned.observations.y)) == 0,
    )
    out[...] = np.nan
    for system in conditioned.batch_solvers:
        replicates, rows = np.arange(conditioned.k)[system.batch.replicates], system.rows()
        if len(rows) < np.count_nonzero(seen[replicates[0]]):
            row = np.setdiff1d(np.flatnonzero(seen[replicates[0]]), rows)[0]
            raise ValueError(
                f"Row {row} repeats an earlier one and has no noise, so each predicts the "
                "other exactly and has no density. Remove the repeat, or pass a sigma above 0."
            )
        for field, values in zip(out, of_batch(system), strict=True):
            field[np.ix_(replicates, rows)] = values.T
    if np.any(failed := np.isnan(out) & seen):
        raise InvalidKernelError(
            f"Row {np.argwhere(failed)[0, 2]} cannot be predicted from the others in the digits "
            "that there are. Narrow the priors of any linear terms, or rescale their inputs."
        )
    return HeldOut(*out)


def _omitted_at(system: BatchSolver, omitted: Array) -> Array:
    """Return a variance for all rows or for each as a column over the batch's rows."""
    rows = system.rows()
    return omitted.take(rows if len(omitted) > 1 else 0 * rows)[:, None]


def _density(
    conditioned: Conditioned,
    own: Array,
    log_determinant: Array | float,
    count: int,
    others: Array,
    seen: Array | int,
) -> Array:
    """Return the log density of `count` rows, given the quadratic form of the `seen` others."""
    density = conditioned.observations.log_evidence
    if not conditioned.observations.scale_prior.size:
        return density(own, log_determinant, count)
    return density(others + own, log_determinant, seen + count) - density(others, 0, seen)


def given_others(
    conditioned: Conditioned, errors: Array, variances: Array, others: Array, seen: Array | int
) -> tuple[Array, ...]:
    """Return `HeldOut`'s fields, given the quadratic form and the number of the other rows."""
    factor, df = np.ones((1, 1)), np.full(errors.shape, np.inf)
    if conditioned.observations.scale_prior.size:
        factor, df = conditioned.observations.scale(others, seen)
    log_density = _density(conditioned, errors**2 / variances, np.log(variances), 1, others, seen)
    return errors, np.broadcast_to(np.sqrt(variances * factor), errors.shape), df, log_density


def _whitened_rows(solver: Solver, R: Array, rows: Array) -> tuple[Array, Array]:
    """Return L⁻¹eᵢ for these rows i, and L⁻¹R. Their inner products give K⁻¹ᵢⱼ and K⁻¹R stably."""
    units = np.zeros((len(R), len(rows)))
    units[rows, np.arange(len(rows))] = 1.0
    white = solver.whiten(np.hstack([units, R]))[0]
    return white[:, : len(rows)], white[:, len(rows) :]


def _solved_and_diagonal(R: Array, solver: Solver) -> tuple[Array, Array]:
    solved, precisions = solver.solve(R), solver.precision_diagonal()
    bound = solver.precision_bound()
    if bound is None or np.all(precisions > _CANCELLED * bound):
        return solved, precisions
    # These rows have so much leverage that their diagonal entries lost their digits.
    levered = np.flatnonzero(~(precisions > _CANCELLED * bound))
    step = max(BLOCK_ENTRIES // len(R), 1)
    for rows in (levered[start : start + step] for start in range(0, len(levered), step)):
        units, white = _whitened_rows(solver, R, rows)
        solved[rows], precisions[rows] = units.T @ white, np.sum(units**2, axis=0)
    return solved, precisions


def leave_one_out(conditioned: Conditioned, omitted: Array = _NONE) -> HeldOut:
    """Predict each row from the others (Rasmussen and Williams, eq. 5.12).

    Its error is (K⁻¹r)ᵢ / K⁻¹ᵢᵢ and its variance 1 / K⁻¹ᵢᵢ, to which `omitted` is added.
    """

    def of_batch(system: BatchSolver) -> tuple[Array, ...]:
        solved, precisions = system.with_final_jitter().run(
            partial(_solved_and_diagonal, system.batch.residuals)
        )
        variances = 1 / precisions[:, None]
        others = system.evidence[0] - solved**2 * variances
        wider = variances + _omitted_at(system, omitted)
        return given_others(conditioned, solved * variances, wider, others, len(solved) - 1)

    return _by_row(conditioned, of_batch)


def _from_blocks(R: Array, groups: list[Array], omitted: Array, solver: Solver) -> list[_LeftOut]:
    """Predict each group from the others, through its block of K⁻¹.

    With the block TᵀT of K⁻¹, a group's errors are (TᵀT)⁻¹ times its rows of K⁻¹R.
    """
    solved, bound, found = solver.solve(R), solver.precision_bound(), []
    for rows, block in zip(groups, solver.precision_blocks(groups), strict=True):
        T, failed = linalg.lapack.dpotrf(block)
        sizes = np.diag(block) if bound is None else bound[rows]
        if failed or not np.all(np.diag(T) ** 2 > _CANCELLED * sizes):
            units, white = _whitened_rows(solver, R, rows)
            Q, T = np.linalg.qr(units)
            standard, inverse = Q.T @ white, linalg.lapack.dtrtri(T)[0]
        else:
            inverse = linalg.lapack.dtrtri(T)[0]
            standard = inverse.T @ solved[rows]
        variances, log_determinant = np.sum(inverse**2, axis=1), -np.log(np.diag(T) ** 2).sum()
        errors, removed = inverse @ standard, np.sum(standard**2, axis=0)
        if omitted[rows].any():
            root = np.linalg.cholesky(np.eye(len(rows)) + (T * omitted[rows]) @ T.T)
            standard = linalg.solve_triangular(root, standard, lower=True)
            log_determinant += 2 * np.log(np.diag(root)).sum()
        quadratic = np.sum(standard**2, axis=0)
        found.append(
            _LeftOut(errors, variances + omitted[rows], removed, quadratic, log_determinant)
        )
    return found


def _on_rows(system: BatchSolver, rows: Array, noise: Array) -> BatchSolver:
    """Return the solver for some of a batch's rows, with this noise for each of the batch's."""
    batch, planner = system.batch, system.planner
    if not planner.method.takes_any_rows:
        # What the whole data have, such as a grid, some of their rows may lack.
        planner = sibling(planner, "auto")
    noise = noise if len(noise) == 1 else noise[rows]
    return BatchSolver(
        planner,
        Batch(batch.replicates, None, batch.points.take(rows), noise, batch.residuals[rows]),
    )


def by_refitting(system: BatchSolver, kept: Array, rows: Array) -> Forecast:
    """Predict some of a batch's `rows` from its `kept` rows, by solving again with those alone."""
    batch = system.batch
    fewer = system if len(kept) == len(batch.points) else _on_rows(system, kept, batch.noise)
    terms = frozenset(term.index for term in system.planner.form.terms)
    errors, variances = DOUBLE.copy(batch.residuals[rows]), DOUBLE.empty(len(rows))
    variances[:] = batch.noise if len(batch.noise) == 1 else batch.noise[rows]
    size = fewer.plan.block_size(len(kept))
    for block in (slice(start, start + size) for start in range(0, len(rows), size)):
        target = Target(rows_as_new_points(batch.points).take(rows[block]), terms)
        means, spread = fewer.predict(target, "diagonal")
        errors[block] -= means
        variances[block] += np.maximum(spread, 0.0)
    return Forecast(rows, errors, variances, len(kept), *fewer.evidence)


def _large_group(system: BatchSolver, rows: Array, omitted: Array) -> _LeftOut:
    """The group's density is the evidence of all the rows over that of the others."""
    every, whole = np.arange(len(omitted)), system
    rest = by_refitting(system, np.setdiff1d(every, rows), rows)
    if np.any(omitted[rows] > 0):
        whole = _on_rows(system, every, system.batch.noise + omitted * np.isin(every, rows))
    return _LeftOut(
        rest.errors,
        rest.variances + omitted[rows],
        system.evidence[0] - rest.quadratic,
        whole.evidence[0] - rest.quadratic,
        whole.evidence[1] - rest.log_determinant,
    )


def _largest_block(plan: Plan, sizes: Array) -> float:
    """Return the size past which a group's block of K⁻¹ costs more than fitting the rest again."""
    if not plan.is_linear or len(sizes) == 1:
        return np.inf
    replayed = _GRADIENTS_A_REFIT * plan.seconds
    refit, can_replay = _REFIT_SECONDS + replayed, len(sizes) * sizes.sum() <= MOST_RECORDED_ROWS
    if can_replay and replayed < np.minimum(_SECONDS_AN_ENTRY * sizes**2, refit).mean():
        return 0.0
    return (refit / _SECONDS_AN_ENTRY) ** 0.5


def leave_groups_out(conditioned: Conditioned, group_of: Array, omitted: Array = _NONE) -> HeldOut:
    """Predict each group, numbered from 0, from the others. The density is the group's."""
    joint = DOUBLE.copy(np.full((conditioned.k, group_of.max() + 1), np.nan))

    def of_batch(system: BatchSolver) -> tuple[Array, ...]:
        R, labels = system.batch.residuals, group_of[system.rows()]
        order = np.argsort(labels, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
        most = _largest_block(system.plan, np.array([len(rows) for rows in groups]))
        small, large = [x for x in groups if len(x) <= most], [x for x in groups if len(x) > most]
        require_memory(
            24.0 * sum(len(rows) ** 2 for rows in small), "Leaving out groups", "Use smaller ones."
        )
        if small or len(large) * len(R) > MOST_RECORDED_ROWS:
            stop_recording("Blocks stay in NumPy, and so do many refits.")
        whole, extra = system.evidence[0], _omitted_at(system, omitted)[:, 0]
        found = system.run(partial(_from_blocks, R, small, extra)) if small else []
        found += [_large_group(system, rows, extra) for rows in large]
        errors, others = DOUBLE.empty((2, *R.shape))
        variances, seen = DOUBLE.empty((len(R), 1)), np.empty((len(R), 1))
        for rows, left in zip(small + large, found, strict=True):
            remaining, rest = whole - left.removed, len(R) - len(rows)
            errors[rows], variances[rows, 0] = left.errors, left.variances
            others[rows], seen[rows] = remaining, rest
            joint[system.batch.replicates, labels[rows[0]]] = _density(
                conditioned, left.quadratic, left.log_determinant, len(rows), remaining, rest
            )
        return given_others(conditioned, errors, variances, others, seen)

    return _by_row(conditioned, of_batch)._replace(log_density=joint)


def _innovations(conditioned: Conditioned, batch: Batch) -> tuple[Array, Array]:
    """Return one-step errors and variances, by the cheapest solver that can filter in order."""

    def by(plan: Plan | None) -> tuple[Array, Array]:
        system = BatchSolver(conditioned.planner, batch, plan)
        return system.run(lambda solver: solver.innovations(batch.residuals))

    def instead(plan: Plan, reason: Declined) -> tuple[Array, Array]:
        require_memory(plan.memory, f"One-step prediction by the {plan.name} solver", str(reason))
        return by(plan)

    try:
        return by(None)
    except Declined as first:
        try:
            return instead(conditioned.planner.in_turn(batch.points, batch.noise), first)
        except Declined as second:
            return instead(conditioned.planner.reference(batch.points, batch.noise), second)


def one_step(conditioned: Conditioned, times: Array, omitted: Array = _NONE) -> HeldOut:
    """Predict each row from those at earlier `times`, and from ties in rows above it."""

    def of_batch(system: BatchSolver) -> tuple[Array, ...]:
        batch = system.with_final_jitter().batch
        order = np.argsort(times[system.rows()], kind="stable")
        points, R = batch.points.take(order), batch.residuals[order]
        noise = batch.noise if len(batch.noise) == 1 else batch.noise[order]
        errors, variances = _innovations(
            conditioned, Batch(batch.replicates, None, points, noise, R)
        )
        own = errors**2 / variances[:, None]
        earlier, seen = np.cumsum(own, axis=0) - own, np.arange(len(R))[:, None]
        wider = variances[:, None] + _omitted_at(system, omitted)[order]
        fields = given_others(conditioned, errors, wider, earlier, seen)
        return tuple(field[np.argsort(order)] for field in fields)

    return _by_row(conditioned, of_batch)
