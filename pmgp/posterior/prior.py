"""The prior process, as a `Fit` without observations."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pymc.gp.cov import WhiteNoise
from pytensor.graph.basic import Variable

from pmgp.algebra.covariance import diagonal
from pmgp.algebra.validity import check_kernel
from pmgp.binding.regression import Regression
from pmgp.binding.source import Draws, read_source
from pmgp.conditioning.unconditioned import NoDataPlanner, Unconditioned
from pmgp.data.aliases import Source
from pmgp.graphs.evaluator import unknowns
from pmgp.graphs.typical import typical
from pmgp.posterior.fit import Fit
from pmgp.structure.reader import read


class PriorFit(Fit):
    """A `Fit` whose results are those of the prior.

    Its X has no y. It defines the columns, and the rows that centring averages over.
    """

    has_data, _kind = False, Unconditioned

    def __init__(self, regression: Regression, draws: Draws) -> None:
        super().__init__(regression, draws)
        self.planner = NoDataPlanner(self.structure.form, "auto", self.varying, draws.count)

    def check(self) -> None:
        check_kernel(self.structure.form.terms, self.first.points)
        # The diagonal meets every input, so it finds one that is out of a kernel's range.
        diagonal(self.structure.form.terms, self.first.points)


def prior_fit(regression: Regression, source: Source, noise_is_known: bool) -> PriorFit:
    """Return the regression's model with no observations, at the values in `source`."""
    X = regression.X
    n = len(typical(X, regression.model) if isinstance(X, Variable) else X)
    if n < 2:
        raise ValueError("X has one row. Pass prior_process an X with at least two.")
    regression = replace(regression, y=pt.constant(np.full(n, np.nan)), likelihood=None)
    source, without_noise = _prior_draws(source), _without_noise(regression, n)
    if source is None and (needed := unknowns(without_noise.graphs)):
        raise ValueError(
            f"The GP depends on {', '.join(sorted(str(x.name or x) for x in needed))}. Pass the "
            "result of pm.sample_prior_predictive, or a dict with a value for each."
        )
    draws = read_source(without_noise, source)
    # The noise matters only to those who ask for it, so the source need not settle it.
    own = {str(x.name) for x in unknowns(regression.graphs, {**draws.fixed, **draws.drawn})}
    if noise_is_known and own <= {*draws.others, *(source if isinstance(source, dict) else ())}:
        fit = PriorFit(regression, read_source(regression, source))
    else:
        fit = PriorFit(without_noise, draws)
    fit.check()
    return fit


def _prior_draws(source: Source) -> Any:
    if not isinstance(source, xr.DataTree) or source.data_vars:
        return source
    if "prior" not in source.children:
        raise ValueError(
            f"source has no prior group, only {list(source.children)}. Pass the result of "
            "pm.sample_prior_predictive, or the one group of draws that you mean."
        )
    return source.children["prior"]


def _without_noise(regression: Regression, n: int) -> Regression:
    """Noise that goes by row says nothing about new inputs, so they must bring their own."""
    own, noise = regression.structure, WhiteNoise(np.ones(n))
    structure = read(own.cov_func, noise, own.width, regression.encoding, means=regression.means)
    return replace(regression, structure=structure, jitter=0.0, relative_jitter=0.0)
