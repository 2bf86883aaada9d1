"""What every coverage calculation starts from: the truth, its noise, and a fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.gp.cov import BaseCovariance
from pytensor.graph.basic import Variable

from pmgp.binding.regression import Regression
from pmgp.data.labels import common_rows, row_labels
from pmgp.data.tables import numbers, read_table
from pmgp.gp import ConjugateGP
from pmgp.gp.conjugate import model_of, with_other_data
from pmgp.graphs.evaluator import unknowns
from pmgp.theory.arguments import vector

Array = np.ndarray
type Truth = Callable[[Any], Any]


def truth_at(truth: Truth, X: Any, name: str) -> Array:
    """Call the truth with a copy of pandas or xarray inputs, or else with an n × d array."""
    if not callable(truth):
        raise TypeError(f"truth is a {type(truth).__name__}. Pass a function of the inputs.")
    if isinstance(X, Variable):
        raise TypeError(f"{name} is a tensor. Pass its values, such as {name}.get_value().")
    columns = read_table(name, X).columns
    labelled = isinstance(X, pd.DataFrame | pd.Series | pd.Index | xr.DataArray | xr.Dataset)
    given = X.copy(deep=True) if labelled else np.column_stack(columns)
    called, values = f"truth({name})", truth(given)
    common_rows({name: row_labels(X), called: row_labels(values)})
    return vector(called, numbers(called, values), len(columns[0]), f"row of {name}")


def true_noise(sigma: Any, true_sigma: Any, n: int) -> Array:
    """Return the variance of the noise that makes the data: (1,) or (n,)."""
    if true_sigma is None and isinstance(sigma, Variable | BaseCovariance):
        raise ValueError(
            "sigma is not a plain number, so it does not say how noisy the data really are. Pass "
            "true_sigma=, as one sd or one for each row."
        )
    name = "sigma" if true_sigma is None else "true_sigma"
    sd = numbers(name, sigma if true_sigma is None else true_sigma).ravel()
    if len(sd) not in (1, n):
        raise ValueError(f"X has {n} rows but {name} has {len(sd)} values. Pass one, or one each.")
    if not np.all(np.isfinite(sd) & (sd >= 0)):
        raise ValueError(f"{name} is an sd. Pass finite values of 0 or more.")
    return sd**2


def rounding(*values: Array) -> float:
    """Return by how much a band of no width may miss these values through rounding alone."""
    return 1e-12 * max(float(np.abs(each).max()) for each in values)


@dataclass(frozen=True)
class Analysis:
    """A GP with its noise model, to be fitted to any data. Data that it already has are ignored."""

    gp: ConjugateGP
    sigma: Any
    model: pm.Model | None

    @classmethod
    def of(cls, gp: ConjugateGP, sigma: Any, model: pm.Model | None = None) -> Analysis:
        """By default the model is the GP's own, or else the one in context."""
        if not isinstance(gp, ConjugateGP):
            raise TypeError(f"gp is a {type(gp).__name__}. Pass a pmgp.ConjugateGP.")
        return cls(gp, sigma, model or model_of(gp))

    def regression(self, X: Any, y: Array) -> Regression:
        return with_other_data(self.gp, X, y, self.sigma, self.model)


def random_names(regression: Regression) -> list[str]:
    return sorted(str(each.name or each) for each in unknowns(regression.graphs))
