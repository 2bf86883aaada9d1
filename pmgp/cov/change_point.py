"""One kernel before a point, and another after it."""

from __future__ import annotations

import datetime
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc.gp.cov import BaseCovariance, Covariance
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.cov.arguments import nan_unless, parameter
from pmgp.cov.term import column_keys, take_columns
from pmgp.graphs.internals import with_exact_distances
from pmgp.graphs.interpreter import fixed_value

_TIMES = (str, datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)


class ChangePoint(Covariance):
    """One process before a point, and an independent one after it.

    ``f(x) = (1 − s(x)) f₁(x) + s(x) f₂(x)``, with ``s = logistic((x − location − shift) / width)``.
    If both kernels have a state-space form, so has this one.

    Parameters
    ----------
    before, after : Covariance
        The two kernels. `Constant(0)` is no process at all.
    location : float, tensor or date
        Where the change is half done.
    width : float or tensor
        The change takes about six widths. A fixed 0 is a step, whose location NUTS cannot sample.
    dim : int or str
        The column that the change runs along. With a name, the kernels are `Term` objects.
    shift : float or tensor
        Added to `location`. It lets a date be uncertain, and counts in the time unit.

    Examples
    --------
    >>> import pymc as pm
    >>> level = pm.gp.cov.Constant(1.0)
    >>> step = ChangePoint(level, level, location=1.5, width=0)
    >>> step(np.array([[0.0], [1.0], [2.0]])).eval(mode="FAST_COMPILE")[0].tolist()
    [1.0, 1.0, 0.0]
    """

    # Where a named `dim` is in X, and a date's count of time units. A GP sets them on its own copy.
    places: tuple[int, ...] | None = None
    counted: float | None = None

    def __init__(
        self,
        before: BaseCovariance,
        after: BaseCovariance,
        location: TensorLike,
        width: TensorLike,
        dim: int | str = 0,
        shift: TensorLike = 0.0,
    ) -> None:
        for name, kernel in (("before", before), ("after", after)):
            if not isinstance(kernel, BaseCovariance):
                raise TypeError(f"{name} is {kernel!r}. Pass a PyMC covariance function.")
        [self.dim] = column_keys("dim", [dim])
        least = 1 if isinstance(self.dim, str) else self.dim + 1
        sizes = {each.input_dim for each in (before, after) if isinstance(each, Covariance)}
        if isinstance(self.dim, str) and sizes - {1}:
            raise ValueError(
                f"dim is the name {dim!r}, so before and after must name their columns too. Put "
                "each in a pmgp.cov.Term."
            )
        if len(sizes) > 1 or not 0 < least <= min(sizes, default=least):
            raise ValueError(
                f"dim is {dim!r}, and before and after have the input_dim {sorted(sizes)}. Give "
                "them the same one, and count dim from 0 among its columns."
            )
        super().__init__(min(sizes, default=least))
        self.before, self.after = before, after
        self.location = _time_or_number(location)
        self.width = parameter("width", width, or_equal=True)
        self.shift = parameter("shift", shift, above=-np.inf)

    @property
    def is_timed(self) -> bool:
        """Whether `location` is a date or a duration."""
        return isinstance(self.location, pd.Timestamp | pd.Timedelta)

    def shares(self, x: TensorLike) -> tuple[TensorVariable, TensorVariable]:
        """Give the weights 1 − s and s at values of the column.

        Examples
        --------
        >>> change = pmgp.cov.ChangePoint(rough, smooth, location=1.0, width=0.5)
        >>> [each.eval().round(2).tolist() for each in change.shares(np.array([1.0, 2.0]))]
        [[0.5, 0.12], [0.5, 0.88]]
        """
        if self.is_timed and self.counted is None:
            raise ValueError("location is a date, which only a GP with a time_unit can count.")
        past = x - (pt.constant(np.float64(self.counted)) if self.is_timed else self.location)
        past = past - self.shift
        if fixed_value(self.width) == 0:
            return pt.cast(past < 0, "float64"), pt.cast(past >= 0, "float64")
        past = past / nan_unless(self.width > 0, self.width)
        return pt.sigmoid(-past), pt.sigmoid(past)

    def _shares_at(self, X: TensorLike) -> tuple[TensorVariable, TensorVariable]:
        return self.shares(take_columns(X, [self.dim], self.places)[:, 0])

    def full(self, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
        left, right = self._shares_at(X), self._shares_at(X if Xs is None else Xs)
        before, after = (pt.outer(*pair) for pair in zip(left, right, strict=True))
        return before * with_exact_distances(self.before)(X, Xs) + after * with_exact_distances(
            self.after
        )(X, Xs)

    def diag(self, X: TensorLike) -> TensorVariable:
        before, after = self._shares_at(X)
        return before**2 * self.before(X, diag=True) + after**2 * self.after(X, diag=True)


def _time_or_number(location: TensorLike) -> Any:
    if not isinstance(location, _TIMES):
        return parameter("location", location, above=-np.inf)
    kind = (
        pd.Timedelta if isinstance(location, datetime.timedelta | np.timedelta64) else pd.Timestamp
    )
    try:
        time = kind(location)
    except ValueError:
        time = pd.NaT
    if time is pd.NaT:
        raise ValueError(f"location is {location!r}. Pass a number, a tensor or a date.")
    return time
