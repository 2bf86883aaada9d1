"""The types of the arguments that many public functions share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from pymc.gp.cov import BaseCovariance
from pytensor.tensor import TensorVariable

# Inputs, with a row for each point. A Polars frame passes as an `ArrayLike`.
type TableLike = ArrayLike | pd.DataFrame | Mapping[str, ArrayLike] | TensorVariable
# Numbers, or a function of the model's variables.
type Numeric = ArrayLike | TensorVariable
# The noise's sd, for all rows or for each, or else its covariance function.
type Noise = Numeric | BaseCovariance
# Where the hyperparameters' values come from: a trace or one of its groups, a point, or nowhere.
type Source = xr.DataTree | xr.Dataset | Mapping[str, ArrayLike] | None
type Duration = str | timedelta | np.timedelta64
type Seed = int | Sequence[int] | np.random.Generator | np.random.RandomState | None
