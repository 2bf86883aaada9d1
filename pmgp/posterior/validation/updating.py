"""Adds rows to a posterior without sampling again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmgp.algebra.form import NOISE
from pmgp.algebra.validity import check_kernel
from pmgp.binding import new_rows
from pmgp.binding.regression import Regression
from pmgp.binding.source import Draws, Origin
from pmgp.conditioning.products import sibling
from pmgp.data.aliases import Numeric, TableLike
from pmgp.data.columns import Inputs
from pmgp.data.labels import row_labels
from pmgp.errors import InvalidKernelError, RefitNeededError, TooLargeError
from pmgp.graphs.evaluator import Evaluator
from pmgp.likelihoods.outcome import Outcome
from pmgp.likelihoods.suitability import check_rows
from pmgp.posterior import results
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict import outcomes
from pmgp.posterior.predict.noise import NewNoise
from pmgp.posterior.quantity import Quantity
from pmgp.posterior.validation import data_rows
from pmgp.posterior.validation.reweighting import (
    relative_efficiency,
    reweighted,
    select_draws,
    systematic_picks,
)
from pmgp.solvers.seam import Plan

Array = np.ndarray

_MANY_ROWS = 10_000


class NewRows(NamedTuple):
    """The arguments of `Posterior.update`."""

    X: TableLike
    y: Numeric
    sigma_new: Numeric
    data: Mapping[str, Numeric] | None
    new_groups: bool
    repeats: bool


def updated(fit: Fit, view: Quantity, rows: NewRows, execution: Execution) -> Fit:
    """Return the fit with the new rows. Draws are resampled by p(new y | old y, draw)."""
    if fit.has_data:
        fit.require_observations("An update")
    if any(len(values) > 1 for values in (view.new_groups or {}).values()):
        raise ValueError(
            "This posterior has a new group's values for each draw, and an update moves the draws. "
            "Update the whole posterior."
        )
    # Every update starts from the sampler's own draws, so that no error builds up unseen.
    origin = fit.draws.origin
    regression, draws = _extended(fit, origin.draws if origin else fit.draws, rows)
    whole = _fit_by_any_solver(regression, draws, fit.choice.plan)
    if not whole.data.varying or draws.count == 1:
        return whole
    observation = regression.observation
    with execution.showing() as shown:
        job = observation.extend(whole.regression, draws, fit.n * fit.has_data)
        found = list(whole.each_draw(job, shown.part(0.5), 2 + fit.n, about_f=False))
        before, after = np.transpose([each[:2] for each in found])
        if origin:
            before = origin.log_evidence
        elif np.isnan(before).any():
            before = data_rows.evidence_terms(fit, shown.part(0.5))["log_evidence"].values.ravel()
    if not np.isfinite(after - before).all():
        raise InvalidKernelError("The log evidence is not finite. Check the new rows.")
    weights = reweighted(after - before, relative_efficiency(draws))
    if not weights.reliable:
        raise RefitNeededError(
            f"The {draws.count:,} draws cannot stand for the posterior with these rows. Reweighted "
            f"they are worth {weights.effective:.0f}, with a Pareto k of {weights.pareto_k:.2f}. "
            "The rows added since sampling contradict the fit or say much more than it did, or the "
            "draws are too few. Check those rows, then refit: run pm.sample on all the data."
        )
    moved = {} if observation.f is None else {observation.f: np.array([each.f for each in found])}
    picks = systematic_picks(weights.weights, draws.count)
    resampled = select_draws(replace(draws, drawn={**draws.drawn, **moved}), picks)
    result = Fit(
        whole.regression, replace(resampled, origin=Origin(draws, before, weights.effective))
    )
    result.planner, result.reported_jitter = whole.planner, whole.reported_jitter
    return result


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
        if (method := regression.options.method).is_automatic or method.approximation:
            raise
        return _fit_by_any_solver(replace(regression, solver="auto"), draws)
    return fit


def _check(fit: Fit) -> None:
    """Check the kernel and choose a solver. Solve only if a row has no noise, as that is slow."""
    if not np.nanmin(fit.first.noise) > 0:
        return fit.check()
    check_kernel(fit.structure.form.terms, fit.first.points)
    with np.errstate(all="ignore"):
        _ = fit.conditioned(0).batch_solvers


def _extended(fit: Fit, draws: Draws, new: NewRows) -> tuple[Regression, Draws]:
    """Return the regression with the new rows, and the draws with any values for those."""
    regression, noise, observation = fit.regression, None, fit.regression.observation
    new_rows.check_extends(regression)
    encoding, inputs, y, rows = new_rows.read_rows(regression, new.X, new.y, new.new_groups)
    if len(y) != fit.k:
        raise ValueError(
            f"y has {len(y)} replicate(s), but the posterior has {fit.k}. Pass the shape "
            f"({fit.k}, {y.shape[1]}), with NaN where one is missing."
        )
    outcomes.noise_is_from_likelihood(fit, True, new.sigma_new, new.data)
    count, outcome, columns = y.shape[1], observation.outcome, list[tuple[Array, Array]]()
    if new.sigma_new is not None:
        given = NewNoise(draws, new.sigma_new, row_labels(new.X), count)
        sds = np.sqrt([given.variance(draw, slice(None)) for draw in range(draws.count)])
        is_one_sd = not fit.has_data and np.all(sds == sds[:, :1])
        sd, draws = _as_tensor(sds[:, 0] if is_one_sd else sds, draws)
        noise = new_rows.noise_for_both(regression, fit.n * fit.has_data, sd)
    elif fit.structure.goes_by_row([NOISE]):
        raise ValueError(
            "The noise of the new rows is not known. Pass sigma_new=, as one sd or one for each."
        )
    if outcome is not None:
        outcome, draws, columns = _with_new_data(fit, outcome, draws, new, y[0])
    if fit.has_data:
        if not new.repeats:
            new_rows.refuse_repeats([(fit.inputs, inputs.values), *columns], fit.observed, y, rows)
        inputs = new_rows.stacked(Inputs(fit.inputs, results.data_coordinates(fit)), inputs)
        y = np.hstack([fit.observed, y])
        rows = None if rows is None or regression.rows is None else regression.rows.append(rows)
    longer = observation.with_rows(outcome, y.shape[1])
    if observation.f is not None:
        # The sampler drew no f at the new rows.
        sampled = Evaluator([observation.f], draws.fixed, draws.drawn)
        f = np.array(
            [np.r_[sampled(draw)[0], np.full(count, np.nan)] for draw in range(draws.count)]
        )
        others = {k: v for k, v in draws.drawn.items() if k is not observation.f}
        draws = replace(draws, drawn={**others, longer.f: f})
    regression = replace(regression, observation=longer)
    return new_rows.with_rows(regression, encoding, inputs, y, rows, noise), draws


def _with_new_data(
    fit: Fit, outcome: Outcome, draws: Draws, new: NewRows, y: Array
) -> tuple[Outcome, Draws, list[tuple[Array, Array]]]:
    """Return the outcome with the new rows' values, and the old and new values of each column."""
    own, count = Evaluator(outcome.inputs, draws.fixed, draws.drawn)(0), len(outcome.names)
    outcomes.require_free_of_rows(outcome, own)
    given = outcomes.new_data(outcome, draws, new.data, row_labels(new.X), ~np.isnan(y), "X")
    first, inputs = [each(0)[0] for each in given], list(outcome.inputs)
    if not np.isnan(y).all():
        check_rows(outcome.rows, y, [*first, *own[count:]], outcome.names, fit.first.mean.mean())
    for place, column in enumerate(given):
        values = np.array([column(draw)[0] for draw in range(draws.count if column.varying else 1)])
        tensor, draws = _as_tensor(values, draws)
        inputs[place] = pt.concatenate([inputs[place], tensor])
    return replace(outcome, inputs=inputs), draws, list(zip(own[:count], first, strict=True))


def _as_tensor(values: Array, draws: Draws) -> tuple[TensorVariable, Draws]:
    """Return values by draw as a tensor, and the draws with its values if it has several."""
    if np.array_equal(values, np.broadcast_to(values[0], values.shape), equal_nan=True):
        return pt.constant(values[0]), draws
    tensor = pt.tensor(dtype=values.dtype.name, shape=values.shape[1:])
    return tensor, replace(draws, drawn={**draws.drawn, tensor: values})
