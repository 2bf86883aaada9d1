"""The types of the arguments that many public functions share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable

# Inputs, with a row for each point. A Polars frame passes as an `ArrayLike`.
type TableLike = ArrayLike | pd.DataFrame | Mapping[str, ArrayLike] | TensorVariable
# Numbers, or a function of the model's variables.
type Numeric = ArrayLike | TensorVariable
type Duration = str | timedelta | np.timedelta64
type Seed = int | Sequence[int] | np.random.Generator | np.random.RandomState | None
