"""Predictions of the data from other rows: leave-one-out, leave-group-out and one step ahead."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from pmgp.algebra.points import Target
from pmgp.conditioning.conditioned import BatchSolver, Conditioned
from pmgp.errors import Declined, InvalidKernelError
from pmgp.solvers.memory import require_memory
from pmgp.solvers.observations import Batch
from pmgp.solvers.seam import BLOCK_ENTRIES, Plan, Solver

Array = np.ndarray

# A pivot of K⁻¹ below this share of what was subtracted to get it is worked out again.
_CANCELLED = 1e-5


class Held(NamedTuple):
    """Predictions of the data from other rows, each (k, n), with NaN where nothing is observed."""

    error: Array  # y less its prediction
    scale: Array  # the sd, or Student's scale
    df: Array
    log_density: Array  # (k, n), or (k, groups) for whole groups


class _LeftOut(NamedTuple):
    """Some rows given all the others."""

    errors: Array  # (rows, k)
    variances: Array  # (rows,)
    quadratic: Array  # (k,) of the errors, in their covariance
    log_determinant: float  # of that covariance


def _held(fit: Conditioned, of_batch: Callable[[BatchSolver], tuple[Array, ...]]) -> Held:
    out, seen = np.full((4, fit.k, fit.n), np.nan), ~np.isnan(fit.observations.y)
    for solving in fit.batch_solvers:
        replicates = np.arange(fit.k)[solving.batch.replicates]
        if merged := set(np.flatnonzero(seen[replicates[0]]).tolist()) - set(
            solving.rows().tolist()
        ):
            raise ValueError(
                f"Row {min(merged)} repeats an earlier one and has no noise, so each predicts the "
                "other exactly and has no density. Remove the repeat, or pass a sigma above 0."
            )
        for field, values in zip(out, of_batch(solving), strict=True):
            field[np.ix_(replicates, solving.rows())] = values.T
    if np.isnan(out[:, seen]).any():
        row = np.argwhere(np.isnan(out).any(axis=0) & seen)[0, 1]
        raise InvalidKernelError(
            f"Row {row} cannot be predicted from the others in the digits that there are. Narrow "
            "the priors of any linear terms, or rescale their inputs."
        )
    return Held(*out)


def _density(
    fit: Conditioned,
    own: Array,
    log_determinant: Array | float,
    count: int,
    others: Array,
    seen: Array | int,
) -> Array:
    """Return the log density of `count` rows, given the quadratic form of the `seen` others."""
    density = fit.observations.log_evidence
    if not fit.observations.scale_prior.size:
        return density(own, log_determinant, count)
    return density(others + own, log_determinant, seen + count) - density(others, 0, seen)


def _given_others(
    fit: Conditioned, errors: Array, variances: Array, others: Array, seen: Array | int
) -> tuple[Array, ...]:
    """Return `Held`'s fields, given the quadratic form and the number of the other rows."""
    factor, df = fit.observations.scale(others, seen)
    log_density = _density(fit, errors**2 / variances, np.log(variances), 1, others, seen)
    return errors, np.sqrt(variances * factor), df, log_density


def _whitened_rows(solver: Solver, R: Array, rows: Array) -> tuple[Array, Array]:
    """Return these columns of the identity, and R, whitened. Their products cancel nothing."""
    units = np.zeros((len(R), len(rows)))
    units[rows, np.arange(len(rows))] = 1.0
    white = solver.whiten(np.hstack([units, R]))[0]
    return white[:, : len(rows)], white[:, len(rows) :]


def _solved_and_diagonal(R: Array, solver: Solver) -> tuple[Array, Array]:
    solved, precisions = solver.solve(R), solver.precision_diagonal()
    bound = solver.precision_bound()
    levered = np.flatnonzero([] if bound is None else ~(precisions > _CANCELLED * bound))
    step = max(BLOCK_ENTRIES // len(R), 1)
    for rows in (levered[start : start + step] for start in range(0, len(levered), step)):
        units, white = _whitened_rows(solver, R, rows)
        solved[rows], precisions[rows] = units.T @ white, np.sum(units**2, axis=0)
    return solved, precisions


def leave_one_out(fit: Conditioned) -> Held:
    def of_batch(solving: BatchSolver) -> tuple[Array, ...]:
        solved, precisions = solving.run(partial(_solved_and_diagonal, solving.batch.residuals))
        variances = 1 / precisions[:, None]
        others = solving.evidence[0] - solved**2 * variances
        return _given_others(fit, solved * variances, variances, others, len(solved) - 1)

    return _held(fit, of_batch)


def _from_blocks(R: Array, groups: list[Array], solver: Solver) -> list[_LeftOut]:
    """With the block TᵀT of K⁻¹, a group's errors are (TᵀT)⁻¹ times its rows of K⁻¹R."""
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
        found.append(
            _LeftOut(inverse @ standard, variances, np.sum(standard**2, 0), log_determinant)
        )
    return found


def _by_refitting(solving: BatchSolver, rows: Array) -> _LeftOut:
    batch, rest = solving.batch, np.setdiff1d(np.arange(len(solving.batch.points)), rows)
    noise = np.broadcast_to(batch.noise, len(batch.points))
    kept = batch.noise if len(batch.noise) == 1 else noise[rest]
    fewer = BatchSolver(
        solving.planner,
        Batch(batch.replicates, None, batch.points.take(rest), kept, batch.residuals[rest]),
    )
    target = Target(batch.points.take(rows), frozenset(term.index for term in solving.plan.terms))
    means, variances = fewer.run(
        lambda solver: solver.predict(fewer.batch.residuals, target, "diagonal")
    )
    quadratic = solving.evidence[0] - fewer.evidence[0]
    log_determinant = solving.evidence[1] - fewer.evidence[1]
    return _LeftOut(
        batch.residuals[rows] - means, variances + noise[rows], quadratic, log_determinant
    )


def leave_groups_out(fit: Conditioned, group_of: Array) -> Held:
    """Predict each group, numbered from 0, from the others. The density is the group's."""
    joint = np.full((fit.k, group_of.max() + 1), np.nan)

    def of_batch(solving: BatchSolver) -> tuple[Array, ...]:
        R, labels, whole = solving.batch.residuals, group_of[solving.rows()], solving.evidence[0]
        order = np.argsort(labels, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
        # A large group's block costs its size cubed, which is more than fitting the rest again.
        most = (
            (1e12 * solving.plan.seconds) ** (1 / 3)
            if solving.plan.is_linear and groups[1:]
            else np.inf
        )
        small, large = [x for x in groups if len(x) <= most], [x for x in groups if len(x) > most]
        require_memory(
            24.0 * sum(len(rows) ** 2 for rows in small), "Leaving out groups", "Use smaller ones."
        )
        found = solving.run(partial(_from_blocks, R, small)) if small else []
        found += [_by_refitting(solving, rows) for rows in large]
        errors, others = np.empty((2, *R.shape))
        variances, seen = np.empty((2, len(R), 1))
        for rows, left in zip(small + large, found, strict=True):
            remaining, rest = whole - left.quadratic, len(R) - len(rows)
            errors[rows], variances[rows, 0] = left.errors, left.variances
            others[rows], seen[rows] = remaining, rest
            joint[solving.batch.replicates, labels[rows[0]]] = _density(
                fit, left.quadratic, left.log_determinant, len(rows), remaining, rest
            )
        return _given_others(fit, errors, variances, others, seen)

    return _held(fit, of_batch)._replace(log_density=joint)


def _innovations(fit: Conditioned, batch: Batch) -> tuple[Array, Array]:
    """Use the chosen solver, or else the cheapest that takes rows in turn, or else the dense."""

    def by(plan: Plan | None) -> tuple[Array, Array]:
        solving = BatchSolver(fit.planner, batch, plan)
        return solving.run(lambda solver: solver.innovations(batch.residuals))

    def instead(plan: Plan, reason: Declined) -> tuple[Array, Array]:
        require_memory(plan.memory, f"One-step prediction by the {plan.name} solver", str(reason))
        return by(plan)

    try:
        return by(None)
    except Declined as first:
        try:
            return instead(fit.planner.in_turn(batch.points, batch.noise), first)
        except Declined as second:
            return instead(fit.planner.reference(batch.points, batch.noise), second)


def one_step(fit: Conditioned, times: Array) -> Held:
    """Predict each row from those at earlier `times`, and from ties in rows above it."""

    def of_batch(solving: BatchSolver) -> tuple[Array, ...]:
        _ = solving.evidence
        batch, order = solving.batch, np.argsort(times[solving.rows()], kind="stable")
        points, R = batch.points.take(order), batch.residuals[order]
        noise = batch.noise if len(batch.noise) == 1 else batch.noise[order]
        errors, variances = _innovations(fit, Batch(batch.replicates, None, points, noise, R))
        own = errors**2 / variances[:, None]
        earlier, seen = np.cumsum(own, axis=0) - own, np.arange(len(R))[:, None]
        fields = _given_others(fit, errors, variances[:, None], earlier, seen)
        return tuple(field[np.argsort(order)] for field in fields)

    return _held(fit, of_batch)
