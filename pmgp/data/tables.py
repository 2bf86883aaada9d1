"""Reads any container into columns, and keeps the names that came with them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.graph.basic import Variable

from pmgp.data.times import with_zone

Array = np.ndarray

# Doubles hold every whole number up to this one.
LARGEST_EXACT = 2**53
_INSTANTS = ("datetime", "datetime64", "date", "period")
_DURATIONS = ("timedelta", "timedelta64")
_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")


class Table(NamedTuple):
    columns: list[pd.Series]
    names: list[Hashable] | None  # None if the columns are only counted
    framed: bool = False  # whether it came as a frame, where a group column always holds labels


def is_counted(index: pd.Index) -> bool:
    """Whether the labels are 0, 1, 2, …, which pandas and ArviZ make up where there are none."""
    return index.dtype.kind in "iu" and index.equals(pd.RangeIndex(len(index)))


def holds_tensor(values: Any) -> bool:
    """Whether it is a PyTensor variable, or a container with one inside."""
    if isinstance(values, Mapping):
        return any(map(holds_tensor, values.values()))
    if isinstance(values, np.ndarray) and values.dtype == object:
        values = values.ravel().tolist()
    if isinstance(values, list | tuple):
        return any(holds_tensor(x) for x in values if not isinstance(x, float | int | str))
    return isinstance(values, Variable)


def read_table(name: str, X: Any) -> Table:
    frame = _frame(name, X)
    if not frame.size:
        raise ValueError(f"{name} is empty. Pass at least one row and one column.")
    return Table(
        [frame.iloc[:, place] for place in range(frame.shape[1])],
        None if is_counted(frame.columns) else list(frame.columns),
        isinstance(X, Mapping) or hasattr(X, "columns") or _is_records(X),
    )


def _is_records(X: Any) -> bool:
    return isinstance(X, np.ndarray) and bool(X.dtype.names)


def _with_pandas_types(column: Any) -> Any:
    """Return a Polars series as a pandas one if NumPy would drop its zone or its categories."""
    dtype = getattr(column, "dtype", None)
    if not type(column).__module__.startswith("polars."):
        return column
    if zone := getattr(dtype, "time_zone", None):
        return pd.Series(pd.DatetimeIndex(column.to_numpy(), tz="UTC").tz_convert(zone))
    if type(dtype).__name__ == "Enum":
        return pd.Series(pd.Categorical(column.to_list(), dtype.categories.to_list()))  # type: ignore[union-attr]
    return column


def _frame(name: str, X: Any) -> pd.DataFrame:
    if isinstance(X, pd.DataFrame | pd.Series):
        return pd.DataFrame(X)
    if (column := _with_pandas_types(X)) is not X:
        return pd.DataFrame(column)
    if isinstance(X, pd.Index):
        return X.to_frame(index=False)
    if isinstance(X, xr.DataArray) and X.ndim < 2:
        return pd.DataFrame(pd.Series(with_zone(X), name=X.name))
    if isinstance(X, xr.DataArray) and X.ndim == 2:
        return pd.DataFrame(X.to_numpy(), columns=X.indexes.get(X.dims[1]))
    if isinstance(X, xr.Dataset):
        arrays = xr.broadcast(*X.data_vars.values())
        return pd.DataFrame({each.name: with_zone(each) for each in arrays})
    if isinstance(X, Mapping) or hasattr(X, "columns"):
        columns = {
            key: _with_pandas_types(X[key]) for key in (X if isinstance(X, Mapping) else X.columns)
        }
        try:
            return pd.DataFrame(columns)
        except ValueError as error:
            raise ValueError(f"{name} is not a table: {error}. Pass equal columns.") from None
    array = as_array(name, X)
    if array.ndim > 2:
        raise ValueError(f"{name} has shape {array.shape}. Pass one row for each point.")
    return pd.DataFrame(array.reshape(-1, 1) if array.ndim < 2 and not array.dtype.names else array)


def as_array(name: str, values: Any) -> Array:
    """Return an array with NaN or NaT wherever `values` is masked."""
    values = _with_pandas_types(values)
    listed = isinstance(values, list | tuple)
    try:
        masked = listed and any(isinstance(each, np.ma.MaskedArray) for each in values)
        array = np.ma.stack(values) if masked else np.asanyarray(values)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths. Make them the same.") from None
    if np.ma.is_masked(array):
        if array.dtype.kind in "mM":
            return np.ma.filled(array, array.dtype.type("NaT"))
        return np.ma.filled(array.astype(float if array.dtype.kind in "biuf" else object), np.nan)
    # NumPy turns the numbers beside a label into text, and rounds long integers beside a float.
    rounded = listed and array.dtype.kind == "f" and np.any(np.abs(array) > LARGEST_EXACT)
    return np.asarray(values, object) if array.dtype.kind in "US" or rounded else np.asarray(array)


def kind_of(column: pd.Series | pd.Index) -> str:
    """Return "numbers", "dates", "durations", or pandas' word for anything else."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    inferred = pd.api.types.infer_dtype(column, skipna=True)
    if inferred in _NUMBERS:
        return "numbers"
    return "dates" if inferred in _INSTANTS else "durations" if inferred in _DURATIONS else inferred


def floats(column: pd.Series) -> Array:
    return pd.to_numeric(column).to_numpy(dtype=float, na_value=np.nan, copy=True)


def numbers(name: str, values: Any) -> Array:
    """Return a copy as doubles, with NaN for whatever is missing."""
    if isinstance(values, pd.Series | pd.DataFrame | pd.Index):
        values = values.to_numpy()
    array = as_array(name, values)
    column = pd.Series(array.ravel())
    if (kind := kind_of(column)) != "numbers":
        raise TypeError(
            f"{name} holds {kind} values. Pass real numbers, with NaN for a missing one."
        )
    return floats(column).reshape(array.shape)
