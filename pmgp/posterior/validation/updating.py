"""Adds rows to a posterior without sampling again."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pmgp.algebra.form import NOISE
from pmgp.algebra.validity import check_kernel
from pmgp.binding import new_rows
from pmgp.binding.regression import Regression
from pmgp.binding.source import Draws, Origin
from pmgp.conditioning.conditioned import Conditioned
from pmgp.conditioning.forecasts import evidence_before_and_after
from pmgp.conditioning.products import sibling
from pmgp.data.columns import Inputs
from pmgp.errors import InvalidKernelError, RefitNeededError, TooLargeError
from pmgp.posterior import results
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict.noise import NewNoise
from pmgp.posterior.quantity import Quantity
from pmgp.posterior.validation.reweighting import relative_efficiency, resampled, reweighted
from pmgp.solvers.seam import Plan

Array = np.ndarray

_MANY_ROWS = 10_000


def updated(
    fit: Fit,
    view: Quantity,
    X: Any,
    y: Any,
    sigma_new: Any,
    new_groups: bool,
    execution: Execution,
) -> Fit:
    fit.regression.observation.require_additive_noise("An update", "Refit on all the rows.")
    if fit.y_varies:
        raise ValueError(f"y is a free variable, so rows cannot be added to it. {new_rows.REFIT}")
    if any(len(values) > 1 for values in (view.new_groups or {}).values()):
        raise ValueError(
            "This posterior has a new group's values for each draw, and an update moves the draws. "
            "Update the whole posterior."
        )
    # Every update starts from the sampler's own draws, so that no error builds up unseen.
    origin = fit.draws.origin
    regression, draws = _extended(
        fit, origin.draws if origin else fit.draws, X, y, sigma_new, new_groups
    )
    whole = _fit_by_any_solver(regression, draws, fit.choice.plan)
    if not whole.data.varying or draws.count == 1:
        return whole
    with execution.showing() as shown:
        job = partial(_before_and_after, fit.n * fit.has_data)
        before, after = np.transpose(list(whole.each_draw(job, shown.part(0.5), 2)))
        if origin:
            before = origin.log_evidence
        elif np.isnan(before).any():
            before = np.fromiter(fit.each_draw(_total, shown.part(0.5), 1), float)
    if not np.isfinite(after - before).all():
        raise InvalidKernelError("The log evidence is not finite. Check the new rows.")
    found = reweighted(after - before, relative_efficiency(draws))
    if not found.reliable:
        raise RefitNeededError(
            f"The {draws.count:,} draws cannot stand for the posterior with these rows. Reweighted "
            f"they are worth {found.effective:.0f}, with a Pareto k of {found.pareto_k:.2f}. The "
            "rows added since sampling contradict the fit or say much more than it did, or the "
            "draws are too few. Check those rows, then refit: run pm.sample on all the data."
        )
    moved = replace(resampled(draws, found.weights), origin=Origin(draws, before, found.effective))
    result = Fit(whole.regression, moved)
    result.planner, result.reported_jitter = whole.planner, whole.reported_jitter
    return result


def _total(conditioned: Conditioned, draw: int) -> float:
    return conditioned.log_evidence().sum()


def _before_and_after(old: int, conditioned: Conditioned, draw: int) -> tuple[float, float]:
    return evidence_before_and_after(conditioned, old)


def _fit_by_any_solver(regression: Regression, draws: Draws, earlier: Plan | None = None) -> Fit:
    """A solver that was asked for by name may need a grid that the new rows spoil."""
    fit = Fit(regression, draws)
    # Choosing again would cost a fifth of a solve.
    if earlier and earlier.stays_cheapest and fit.n > _MANY_ROWS:
        fit.planner = sibling(fit.planner, earlier.name)
    try:
        _check(fit)
    except (InvalidKernelError, TooLargeError):
        raise
    except ValueError:
        if (method := regression.options.method).is_automatic or not method.is_exact:
            raise
        return _fit_by_any_solver(replace(regression, solver="auto"), draws)
    return fit


def _check(fit: Fit) -> None:
    """Plan, and solve only if some rows have no noise: a solve costs half of a forecast."""
    if not np.nanmin(fit.first.noise) > 0:
        return fit.check()
    check_kernel(fit.structure.form.terms, fit.first.points)
    with np.errstate(all="ignore"):
        fit.conditioned(0)


def _extended(
    fit: Fit, draws: Draws, X: Any, y: Any, sigma_new: Any, new_groups: bool
) -> tuple[Regression, Draws]:
    regression, noise = fit.regression, None
    new_rows.check_extends(regression)
    encoding, inputs, values, rows = new_rows.read_rows(regression, X, y, new_groups)
    if len(values) != fit.k:
        raise ValueError(
            f"y has {len(values)} replicate(s), but the posterior has {fit.k}. Pass the shape "
            f"({fit.k}, {values.shape[1]}), with NaN where one is missing."
        )
    if sigma_new is not None:
        sd, draws = _new_sd(draws, sigma_new, X, values.shape[1], fit.has_data)
        noise = new_rows.noise_for_both(regression, fit.n * fit.has_data, sd)
    elif fit.structure.goes_by_row([NOISE]):
        raise ValueError(
            "The noise of the new rows is not known. Pass sigma_new=, as one sd or one for each."
        )
    if fit.has_data:
        inputs = new_rows.stacked(Inputs(fit.inputs, results.data_coordinates(fit)), inputs)
        values = np.hstack([fit.first.y, values])
        rows = None if rows is None or regression.rows is None else regression.rows.append(rows)
    return new_rows.with_rows(regression, encoding, inputs, values, rows, noise), draws


def _new_sd(draws: Draws, sigma_new: Any, X: Any, count: int, by_row: bool) -> tuple[Any, Draws]:
    """Return the new rows' sd as a tensor, and the draws with its values if it has several."""
    given = NewNoise(draws, sigma_new, X, count)
    sds = np.sqrt([given.variance(draw, slice(None)) for draw in range(draws.count)])
    if not by_row and np.all(sds == sds[:, :1]):
        sds = sds[:, 0]
    if np.all(sds == sds[0]):
        return pt.constant(sds[0]), draws
    sd = pt.tensor(dtype="float64", shape=sds.shape[1:])
    return sd, replace(draws, drawn={**draws.drawn, sd: sds})
