"""Predictions of the data from other rows: leave-one-out, leave-group-out and one step ahead."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pmgp.solvers.conditioned import Conditioned, Part
from pmgp.solvers.dense import DensePlan
from pmgp.solvers.seam import Declined, require_memory

Array = np.ndarray


class Held(NamedTuple):
    """Predictions of the data from other rows, each (k, n), with NaN where nothing is observed."""

    error: Array  # y less its prediction
    scale: Array  # the sd, or Student's scale
    df: Array
    log_density: Array  # (k, n), or (k, groups) for whole groups


def _held(fit: Conditioned, of_part: Callable[[Part], tuple[Array, ...]]) -> Held:
    out = np.full((4, fit.k, fit.n), np.nan)
    for part in fit.parts:
        places = np.ix_(np.arange(fit.k)[part.batch.replicates], part.rows())
        for field, values in zip(out, of_part(part), strict=True):
            field[places] = values.T
    return Held(*out)


def _given_others(
    fit: Conditioned, errors: Array, variances: Array, others: Array, seen: Array | int
) -> tuple[Array, ...]:
    """Return `Held`'s fields, given the quadratic form and the number of the other rows."""
    factor, df = fit.observations.scale(others, seen)
    own, density = errors**2 / variances, fit.observations.log_evidence
    if fit.observations.scale_prior.size:
        log_density = density(others + own, np.log(variances), seen + 1) - density(others, 0, seen)
    else:
        log_density = density(own, np.log(variances), 1)
    return errors, np.sqrt(variances * factor), df, log_density


def leave_one_out(fit: Conditioned) -> Held:
    def of_part(part: Part) -> tuple[Array, ...]:
        solved = part.run(lambda solver: solver.solve(part.batch.residuals))
        variances = 1 / part.run(lambda solver: solver.precision_diagonal())[:, None]
        others = np.sum(solved * part.batch.residuals, axis=0) - solved**2 * variances
        return _given_others(fit, solved * variances, variances, others, len(solved) - 1)

    return _held(fit, of_part)


def leave_groups_out(fit: Conditioned, group_of: Array) -> Held:
    """Predict each group, numbered from 0, from the others. The density is the group's."""
    joint = np.full((fit.k, group_of.max() + 1), np.nan)

    def of_part(part: Part) -> tuple[Array, ...]:
        R, labels = part.batch.residuals, group_of[part.rows()]
        order = np.argsort(labels, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
        require_memory(
            24.0 * sum(len(rows) ** 2 for rows in groups), "Leaving out groups", "Use smaller ones."
        )
        solved = part.run(lambda solver: solver.solve(R))
        blocks = part.run(lambda solver: solver.precision_blocks(groups))
        quadratic, density = np.sum(solved * R, axis=0), fit.observations.log_evidence
        errors, others = np.empty((2, *R.shape))
        variances, seen = np.empty((2, len(R), 1))
        for rows, block in zip(groups, blocks, strict=True):
            covariance, rest = np.linalg.inv(block), len(R) - len(rows)
            errors[rows], variances[rows, 0] = covariance @ solved[rows], np.diag(covariance)
            others[rows] = remaining = quadratic - np.sum(errors[rows] * solved[rows], axis=0)
            seen[rows] = rest
            whole = density(quadratic, -np.linalg.slogdet(block)[1], len(R))
            joint[part.batch.replicates, labels[rows[0]]] = whole - density(remaining, 0, rest)
        return _given_others(fit, errors, variances, others, seen)

    return _held(fit, of_part)._replace(log_density=joint)


def one_step(fit: Conditioned, times: Array) -> Held:
    """Predict each row from those at earlier `times`, and from ties in rows above it."""

    def of_part(part: Part) -> tuple[Array, ...]:
        _ = part.evidence
        batch, order = part.batch, np.argsort(times[part.rows()], kind="stable")
        points, R = batch.points.take(order), batch.residuals[order]
        noise = batch.noise if len(batch.noise) == 1 else batch.noise[order]
        try:
            solver = fit.problem.choice(points, noise).plan.solver(points, noise)
            errors, variances = solver.innovations(R)
        except Declined as reason:
            plan = DensePlan(fit.terms, len(points))
            require_memory(plan.memory, "One-step prediction by the dense solver", str(reason))
            errors, variances = plan.solver(points, noise).innovations(R)
        own = errors**2 / variances[:, None]
        earlier, seen = np.cumsum(own, axis=0) - own, np.arange(len(R))[:, None]
        fields = _given_others(fit, errors, variances[:, None], earlier, seen)
        return tuple(field[np.argsort(order)] for field in fields)

    return _held(fit, of_part)
