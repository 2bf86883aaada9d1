"""A GP's prior as a `Posterior`, for any kind of GP."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pmgp.binding.binding import Arguments, made_up_inputs
from pmgp.binding.functions import mean_summands
from pmgp.binding.regression import Regression
from pmgp.data.aliases import Source, TableLike
from pmgp.data.tables import read_table
from pmgp.errors import InvalidKernelError
from pmgp.graphs.typical import typical
from pmgp.likelihoods.gaussian_model import GaussianModel
from pmgp.posterior import Posterior
from pmgp.posterior.prior import prior_fit
from pmgp.posterior.terms import summands

_PASS_X = "Pass prior_process an X: any rows with the columns that you will ask about."


def prior_process(
    gp: Any,
    own: Regression | None,
    bind: Callable[[Arguments], Regression],
    source: Source,
    X: TableLike,
) -> Posterior:
    """Return the prior at the hyperparameters in `source`.

    `own` has the GP's data, if it has met any, and `bind` gives it others.
    """

    def on(X: TableLike) -> Regression:
        rows = len(read_table("X", typical(X) if isinstance(X, Variable) else X).columns[0])
        return bind(Arguments(X, np.zeros(rows), 1.0, scale_prior=_scale_prior(own)))

    if X is not None or own is not None:
        regression = own if X is None else on(X)
        assert regression is not None
        has_noise = X is None and regression.observation.noise_is_additive
        fit = prior_fit(regression.observed_by(GaussianModel()), source, noise_is_known=has_noise)
    elif gp.time_unit is not None:
        raise ValueError(f"The GP has a time_unit, but has met no dates. {_PASS_X}")
    else:
        try:
            regression = on(made_up_inputs(gp.cov_func, 2, mean_summands(gp.mean_func)))
            _ = regression.inputs
        except (ValueError, TypeError) as error:
            raise ValueError(f"The GP cannot be tried on made-up inputs. {_PASS_X}") from error
        if any(column.labels is not None for column in regression.encoding.columns):
            raise ValueError(f"The GP has groups, but has met no labels. {_PASS_X}")
        # With no coordinates, nothing can be mistaken for data.
        try:
            fit = prior_fit(replace(regression, coordinates={}), source, noise_is_known=False)
        except InvalidKernelError as error:
            raise InvalidKernelError(f"{error} That X was made up. {_PASS_X}") from None
    return Posterior(fit, summands.whole(fit.regression))


def _scale_prior(own: Regression | None) -> tuple[Any, Any] | None:
    if own is None or own.scale_prior.type.shape == (0,):
        return None
    return own.scale_prior[0], own.scale_prior[1]
