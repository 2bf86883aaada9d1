"""The data of a search, checked and put on a unit scale."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pmgp.data.aliases import Duration, TableLike
from pmgp.data.columns import Column, Encoding
from pmgp.data.labels import common_rows, row_labels
from pmgp.data.tables import numbers, read_table
from pmgp.data.times import parse_time_unit

Array = np.ndarray

_FEWEST_INPUTS = 10


def read_inputs(
    X: TableLike, time_unit: Duration | None, name: str = "X"
) -> tuple[Array, tuple[Column, ...]]:
    """Return `X` as the n × p numbers that a model would see, and its columns."""
    table = read_table(name, X)
    encoding = Encoding.learn(table, parse_time_unit(time_unit))
    return encoding.encode(name, table).values.astype(float), encoding.columns


def spacing(x: Array) -> float:
    """Return the median gap between neighbouring distinct values."""
    return float(np.median(np.diff(np.unique(x))))


@dataclass(frozen=True)
class Series:
    """The observed rows in order, with x from −1/2 to 1/2, and y of mean 0 and sd 1."""

    x: Array
    y: Array
    spacing: float  # of the scaled x
    middle: float
    span: float
    mean: float
    sd: float
    name: str
    unit: pd.Timedelta | None  # None unless x holds times

    @classmethod
    def of(cls, X: TableLike, y: ArrayLike, time_unit: Duration | None) -> Series:
        values, columns = read_inputs(X, time_unit)
        if len(columns) > 1:
            raise ValueError(
                f"X has {len(columns)} columns, and search_kernel takes one, as its kernels are "
                "fast only there. Pass one column, or fit your own candidates and rank them with "
                "pmgp.loo."
            )
        common_rows({"X": row_labels(X), "y": row_labels(y)})
        y, [column] = numbers("y", y), columns
        if y.shape not in ((len(values),), values.shape):
            raise ValueError(
                f"X has {len(values)} rows but y has shape {y.shape}. Pass one value of y for "
                "each row of X; use NaN for a missing one."
            )
        if np.isinf(y).any():
            raise ValueError("y holds infinity. Pass finite values, with NaN for a missing one.")
        seen = ~np.isnan(y.ravel())
        x, y = values[seen, 0], y.ravel()[seen]
        if (count := len(np.unique(x))) < _FEWEST_INPUTS:
            raise ValueError(
                f"y is observed at {count} distinct value(s) of X, too few to tell kernels apart. "
                f"Pass at least {_FEWEST_INPUTS}."
            )
        if y.min() == y.max():
            raise ValueError(
                f"Every value of y is {y[0]}, so there is nothing for a kernel to fit."
            )
        order = np.lexsort((y, x))
        x, y = x[order], y[order]
        middle, span = float(x[0] + x[-1]) / 2, float(x[-1] - x[0])
        mean, sd, x = float(y.mean()), float(y.std()), (x - middle) / span
        if not 1e-140 < sd < 1e140:
            raise ValueError(
                f"y has an sd of {sd:.3g}, whose square doubles cannot hold. Rescale y."
            )
        unit = None if column.kind == "numbers" else column.unit
        return cls(x, (y - mean) / sd, spacing(x), middle, span, mean, sd, column.name, unit)

    @property
    def most_cycles(self) -> float:
        """The highest frequency to look at: Nyquist's, unless the inputs come in tight bunches."""
        return min(0.5 / self.spacing, 10.0 * len(self.x))

    def length(self, value: float) -> str:
        """Describe a distance that is given in the units of X."""
        if self.unit is None:
            return f"{value:.4g}"
        seconds = value * (self.unit / pd.Timedelta(seconds=1))
        sizes = {"years": 31_557_600, "days": 86_400, "hours": 3600, "minutes": 60}
        name = next((name for name, size in sizes.items() if seconds >= 2 * size), "seconds")
        return f"{seconds / sizes.get(name, 1):.4g} {name}"
