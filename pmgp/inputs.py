"""Turns data as users hold it into arrays of numbers, and remembers the way back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

Array = np.ndarray

# Names that results use for their own variables and dimensions.
_RESERVED = frozenset(
    {"point", "chain", "draw", "replicate", "mean", "sd", "lower", "upper", "df", "scale", "y"}
)
_INSTANTS = ("datetime", "datetime64", "date", "period")
_DURATIONS = ("timedelta", "timedelta64")
_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")


def columns_of(name: str, X: Any) -> tuple[list[pd.Series], bool]:
    """Return the columns of `X`, and whether their names are the user's."""
    if isinstance(X, xr.Dataset):
        X = X.to_dataframe()[list(X.data_vars)]
    elif (
        isinstance(X, xr.DataArray | pd.Index) and X.ndim == 1 and not isinstance(X, pd.MultiIndex)
    ):
        X = pd.Series(X.to_numpy() if isinstance(X, xr.DataArray) else X, name=X.name)
    if not isinstance(X, pd.Series | pd.DataFrame):
        array = _as_array(name, X)
        if array.ndim > 2:
            raise ValueError(f"{name} has shape {array.shape}. Pass one row for each point.")
        X = pd.DataFrame(array.reshape(-1, 1) if array.ndim < 2 else array)
    frame = pd.DataFrame(X)
    if not frame.size:
        raise ValueError(f"{name} is empty. Pass at least one row and one column.")
    named = all(isinstance(label, str) for label in frame.columns)
    return [frame.iloc[:, place] for place in range(frame.shape[1])], named


def _as_array(name: str, values: Any) -> Array:
    if np.ma.isMaskedArray(values):
        return np.ma.filled(values.astype(float), np.nan)
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths. Make them the same.") from None
    # NumPy turns the numbers beside a label into text.
    return np.asarray(values, dtype=object) if array.dtype.kind in "US" else array


def _kind(column: pd.Series) -> str:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    inferred = pd.api.types.infer_dtype(column, skipna=True)
    if inferred in _NUMBERS:
        return "numbers"
    return "dates" if inferred in _INSTANTS else "durations" if inferred in _DURATIONS else inferred


def _floats(column: pd.Series) -> Array:
    return pd.to_numeric(column).to_numpy(dtype=float, na_value=np.nan, copy=True)


def _times(column: pd.Series) -> pd.Series:
    column = pd.Series(column.to_numpy()) if column.dtype == "category" else column
    column = column.infer_objects()
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    return pd.to_timedelta(column) if _kind(column) == "durations" else pd.to_datetime(column)


def parse_time_unit(time_unit: Any) -> pd.Timedelta | None:
    if time_unit is None:
        return None
    try:
        bare = isinstance(time_unit, str) and time_unit.isalpha()
        unit = pd.Timedelta(f"1{time_unit}" if bare else time_unit)
    except (ValueError, TypeError):
        unit = pd.NaT
    if isinstance(time_unit, int | float) or not unit > pd.Timedelta(0):
        raise ValueError(
            f"time_unit={time_unit!r} is not a fixed length of time. Pass one such as 's', 'h', "
            "'D' or 'W'. Months and years vary in length: write a year as '365.25D'."
        )
    return unit


@dataclass(frozen=True)
class Column:
    """How one column of the inputs maps to numbers."""

    name: str
    kind: str = "numbers"  # or "dates", "durations", "labels"
    unit: pd.Timedelta | None = None
    zoned: bool = False
    labels: pd.Index | None = None

    def encode(self, argument: str, column: pd.Series) -> tuple[Array, Array]:
        """Return the numbers, and the values to show. Unseen labels count on from the known."""
        where = f"Column {self.name!r} of {argument}"
        if column.isna().any():
            raise ValueError(
                f"{where} has NaN or a missing value in row {column.isna().to_numpy().argmax()}. "
                "Remove that row or fill it in; only y may be missing."
            )
        if self.labels is not None:
            shown = column.to_numpy(dtype=object)
            codes = self.labels.get_indexer(shown)
            codes[codes < 0] = len(self.labels) + pd.factorize(shown[codes < 0])[0]
            return codes, label_array(shown)
        if (kind := _kind(column)) != self.kind:
            raise TypeError(
                f"{where} holds {kind} where the model has {self.kind}. Pass {self.kind}."
            )
        if self.kind == "numbers":
            whole = pd.api.types.is_integer_dtype(column)
            numbers = column.to_numpy(dtype=np.int64, copy=True) if whole else _floats(column)
            if not np.isfinite(numbers).all():
                row = int(np.isfinite(numbers).argmin())
                raise ValueError(f"{where} holds infinity in row {row}. Pass finite inputs.")
            return numbers, numbers
        times = _times(column)
        if self.kind == "dates":
            if (times.dt.tz is not None) != self.zoned:
                raise TypeError(f"{where} must have a time zone if, and only if, X has one.")
            times = times.dt.tz_convert(None) if self.zoned else times
        shown = times.to_numpy(copy=True)
        since = shown - np.datetime64(0, "s") if self.kind == "dates" else shown
        return since / self.unit.to_timedelta64(), shown  # type: ignore[union-attr]


def label_array(labels: Any) -> Array:
    """Return labels in a plain dtype, which netCDF can hold."""
    array = pd.Series(list(labels)).to_numpy()
    return array.astype(str) if array.dtype == object else array


@dataclass(frozen=True)
class Inputs:
    """Encoded inputs. Integers stay integers, since a mean function may index with them."""

    values: Array  # (n, p)
    coordinates: Mapping[str, Array]


@dataclass(frozen=True)
class Encoding:
    """How the columns of `X` became numbers, to treat new inputs alike."""

    columns: tuple[Column, ...]
    named: bool = False

    @classmethod
    def plain(cls, width: int) -> Encoding:
        return cls(tuple(Column(name) for name in _default_names(width)))

    @classmethod
    def learn(
        cls,
        columns: Sequence[pd.Series],
        named: bool,
        unit: pd.Timedelta | None,
        labels: Mapping[int, pd.Index],
    ) -> Encoding:
        """`labels` gives the order of the labels in each column that holds some."""
        names = [str(each.name) for each in columns] if named else _default_names(len(columns))
        if len(set(names)) < len(names):
            raise ValueError(f"X has two columns with one name: {names}. Rename one.")
        learnt = []
        for place, (name, column) in enumerate(zip(names, columns, strict=True)):
            kind = "labels" if place in labels else _kind(column)
            if kind in ("dates", "durations") and unit is None:
                raise TypeError(
                    f"Column {name!r} of X holds {kind}, and lengthscales need a unit. Pass "
                    "time_unit='D' to count in days, or 's', 'h', 'W' or '365.25D'."
                )
            if kind not in ("labels", "numbers", "dates", "durations"):
                raise TypeError(
                    f"Column {name!r} of X holds {kind} values, such as {column.iloc[0]!r}. "
                    "Convert it with pd.to_numeric or pd.to_datetime, or if it names groups, pass "
                    "its position as group_dim to pmgp.cov.ByGroup."
                )
            zoned = kind == "dates" and _times(column).dt.tz is not None
            learnt.append(Column(name, kind, unit, zoned, labels.get(place)))
        return cls(tuple(learnt), named)

    def encode(self, argument: str, X: Any, optional: Mapping[int, float] | None = None) -> Inputs:
        """Encode `X`, which may leave out the columns in `optional`. Those take its values."""
        optional = optional or {}
        given = self._match(argument, *columns_of(argument, X), optional)
        encoded = {
            place: self.columns[place].encode(argument, each) for place, each in given.items()
        }
        n = len(next(iter(given.values())))
        values = [
            encoded[place][0] if place in encoded else np.full(n, optional[place])
            for place in range(len(self.columns))
        ]
        shown = {self.coordinate(place): each[1] for place, each in sorted(encoded.items())}
        return Inputs(np.column_stack(values), shown)

    def coordinate(self, place: int) -> str:
        name = self.columns[place].name
        return f"x_{name}" if name in _RESERVED else name

    def _match(
        self, argument: str, columns: list[pd.Series], named: bool, optional: Mapping[int, float]
    ) -> dict[int, pd.Series]:
        names = [column.name for column in self.columns]
        needed = [place for place in range(len(names)) if place not in optional]
        if named and self.named and (len(needed) > 1 or len(columns) > 1):
            by_name = {column.name: column for column in columns}
            if missing := [names[place] for place in needed if names[place] not in by_name]:
                raise ValueError(
                    f"{argument} lacks the column(s) {missing}. Name them as in X: {names}."
                )
            return {place: by_name[name] for place, name in enumerate(names) if name in by_name}
        if len(columns) not in (len(names), len(needed)):
            raise ValueError(
                f"{argument} has {len(columns)} column(s) but X has {len(names)}. Pass one row for "
                "each point, with the columns of X."
            )
        places = needed if len(columns) == len(needed) else range(len(names))
        return dict(zip(places, columns, strict=True))


def _default_names(width: int) -> list[str]:
    return ["x"] if width == 1 else [f"x{place}" for place in range(width)]


def holds_numbers(column: pd.Series) -> bool:
    return _kind(column) == "numbers" and column.dtype != "category"


def numbers(name: str, values: Any) -> Array:
    """Return a copy as doubles, with NaN for whatever is missing."""
    if isinstance(values, pd.Series | pd.DataFrame | pd.Index):
        values = values.to_numpy()
    array = _as_array(name, values)
    column = pd.Series(array.ravel())
    if (kind := _kind(column)) != "numbers":
        raise TypeError(
            f"{name} holds {kind} values. Pass real numbers, with NaN for a missing one."
        )
    return _floats(column).reshape(array.shape)


def check_aligned(X: Any, name: str, values: Any) -> None:
    """Refuse pandas objects whose rows carry the same labels in different orders."""
    if not all(isinstance(each, pd.Series | pd.DataFrame) for each in (X, values)):
        return
    first, second = X.index, values.index
    if len(first) == len(second) and not first.equals(second) and first.isin(second).all():
        raise ValueError(
            f"X and {name} have the same index in different orders, and rows are paired by "
            f"position. Pass {name}.loc[X.index], or {name}.to_numpy() if the order is right."
        )
