"""The public call, `gam`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike

from pmgp.cov.offset import Offset
from pmgp.data.aliases import Duration, TableLike
from pmgp.data.tables import numbers
from pmgp.formulas.basis_size import knots_wanted
from pmgp.formulas.covariates import Covariates
from pmgp.formulas.families import Response, family_name
from pmgp.formulas.kernels import Kernels
from pmgp.formulas.parsing import AREAS, INTERCEPT, parse
from pmgp.formulas.priors import Priors, Value, check_given, valid_name
from pmgp.gp import ConjugateGP, LatentGP
from pmgp.likelihoods.outcome import Outcome, read_data
from pmgp.solvers.choice import Requested, method_of


def gam(
    formula: str,
    data: TableLike,
    family: str | Callable[..., Any] = "normal",
    *,
    trials: str | ArrayLike | None = None,
    edges: Any = None,
    priors: Mapping[str, Value] | None = None,
    solver: Requested = "auto",
    time_unit: Duration | None = None,
) -> ConjugateGP | LatentGP:
    """Add an additive model to the PyMC model in context, and return its GP.

    The priors follow the data's scales. The GP's `priors` lists them by name.

    Parameters
    ----------
    formula
        Such as `"y ~ s(x) + group + (1 | site)"`. The terms are `x`, `a:b`, `a*b`, `s(x)` with
        `k=`, `period=` or `by=`, `te(a, b)`, `gp(a, b)` with `by=`, `areas(g)`, `(1 + x | g)` and
        `offset(x)`.
    data
        A data frame or a dict of columns. The response may have missing values.
    family
        "normal", "student_t", "poisson", "negative_binomial", "gamma" (these three with a log
        link), "bernoulli" or "binomial" (with a logit link); or a function from f to a
        distribution, as in `LatentGP.observe`.
    trials
        For "binomial": a column's name, a number, or one for each row.
    edges
        For `areas(g)`: the pairs of labels that touch, as in `pmgp.cov.Areas`, or a dict of those
        by column. To include areas without rows, make the column categorical.
    priors
        By name: a number, a distribution such as `pm.HalfNormal.dist(2)`, or a model's variable.
    solver
        As in `ConjugateGP`.
    time_unit
        The unit of slopes, periods and lengthscales on dates. By default it is a day.

    Examples
    --------
    >>> days = {"temp": [12, 15, 20, 24, 31], "sold": [3, 4, 9, 16, 18]}
    >>> with pm.Model() as model:
    ...     gp = pmgp.gam("sold ~ s(temp)", days, priors={"sigma": pm.HalfNormal.dist(2)})
    >>> model.free_RVs
    [s(temp)_sd_root, sigma]
    """
    model, (name, terms), kind = pm.modelcontext(None), parse(formula), family_name(family)
    if not any(each.columns or each.by for each in terms if each.kind != "offset"):
        raise ValueError(f"formula is {formula!r}, so nothing varies. Add a term, such as s(x).")
    if edges is not None and not any(each.kind == AREAS for each in terms):
        raise ValueError("edges is for a term such as areas(county). Add one, or leave it out.")
    edges = list(edges) if isinstance(edges, Iterator) else edges
    time_unit = "D" if time_unit is None else time_unit
    covariates = Covariates(data, terms, time_unit)
    y = numbers(f"Column {name!r} of data", covariates.column(name))
    counts, seen = _trials(trials, kind, covariates), ~np.isnan(y)
    offsets = [each.columns[0] for each in terms if each.kind == "offset"]
    known = sum(map(covariates.numbers, offsets), np.zeros(len(y)))
    response = Response(name, kind, y[seen], counts[seen], known[seen])
    wanted = knots_wanted(terms, covariates, response.rough_f, seen)
    by_row, splines = None if trials is None else {"trials": counts}, dict[Any, Any]()

    def build(own: Priors) -> tuple[Any, Any]:
        kernel = Kernels(terms, covariates, response.scale, wanted, own, splines, edges).total()
        level = own.fixed("Intercept_mean", response.level) if INTERCEPT in terms else 0.0
        mean = sum(map(Offset, offsets), pm.gp.mean.Constant(level))
        options = {"mean_func": mean, "cov_func": kernel, "solver": solver, "time_unit": time_unit}
        if kind == "normal":
            return ConjugateGP(**options), own.spread("sigma", response.scale)
        return LatentGP(**options), response.likelihood(own) if kind else family

    # A trial finds any fault before the user's model is touched.
    with pm.Model(model=None) as trial:
        gp = build(defaults := Priors({}))[0]
        if edges is not None or not method_of(solver).is_automatic:
            gp.explain(covariates.frame)
        if not kind:
            Outcome.of(family, read_data(by_row, len(y), None, "data"), len(y)).rows  # noqa: B018
    check_given(priors := {} if priors is None else priors, defaults.shown)
    label = valid_name(name)
    for taken in {label, *trial.named_vars} - set(priors):
        if model.name_for(taken) in model.named_vars:
            raise ValueError(
                f"The model already has a variable {taken!r}. Pass it in priors=, or call gam "
                'inside a named submodel: with pm.Model("second").'
            )
    gp, law = build(chosen := Priors(priors))
    if kind == "normal":
        gp.marginal_likelihood(label, covariates.frame, y, law)
    else:
        gp.observe(label, covariates.frame, y, law, by_row)
    gp.priors = pd.Series(chosen.shown, name="prior")
    return gp


def _trials(trials: str | ArrayLike | None, family: str, covariates: Covariates) -> np.ndarray:
    rows = len(covariates.frame)
    if family and (family == "binomial") == (trials is None):
        raise ValueError('Pass trials= if, and only if, the family is "binomial".')
    given = covariates.column(trials) if isinstance(trials, str) else trials
    counts = numbers("trials", 1 if given is None else given)
    if counts.shape not in ((), (rows,)) or not np.all((counts >= 0) & (counts % 1 == 0)):
        raise ValueError(f"trials must be a whole number of 0 or more for each of {rows:,} rows.")
    return np.broadcast_to(counts, rows).astype(np.int64)
