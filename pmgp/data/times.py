"""Dates and durations as counts of a unit, and the time zone that results carry."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmgp.data.aliases import Duration

Array = np.ndarray

# NetCDF has no zoned dates. A result holds the instants in UTC, and their zone in this attribute.
ZONE = "time_zone"
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
# pandas reads a bare number as nanoseconds, and its own code for month starts as milliseconds.
_MISREAD = re.compile(r"^[\d\s.+_-]*$|(?<![A-Za-z])(M|MS|Ms)(?![A-Za-z])")


def parse_time_unit(time_unit: Duration | None) -> pd.Timedelta | None:
    if time_unit is None:
        return None
    unit, length = pd.NaT, time_unit
    if isinstance(time_unit, np.timedelta64):
        misread = np.datetime_data(time_unit.dtype)[0] == "generic"
    elif isinstance(time_unit, str):
        misread, length = bool(_MISREAD.search(time_unit)), "1" * time_unit.isalpha() + time_unit
    else:
        misread = isinstance(time_unit, numbers.Real)
    if not misread:
        with suppress(ValueError, TypeError):
            unit = pd.Timedelta(length)
    if not unit > pd.Timedelta(0):
        raise ValueError(
            f"time_unit={time_unit!r} is not a fixed length of time. Pass one such as 'ms', 's', "
            "'h', 'D' or 'W'. Months and years vary in length: write a year as '365.25D'."
        )
    return unit


def as_times(where: str, column: pd.Series, kind: str) -> pd.DatetimeIndex | pd.TimedeltaIndex:
    """Return a column of dates or durations. Dates with several offsets come back in UTC."""
    index = pd.Index(column.astype(object) if column.dtype == "category" else column)
    index = index.infer_objects(copy=False) if index.dtype == object else index
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if kind == "durations" or isinstance(index, pd.DatetimeIndex):
        return pd.to_timedelta(index) if kind == "durations" else index
    zones = {getattr(each, "tzinfo", None) for each in index}
    if None in zones and len(zones) > 1:
        raise TypeError(f"{where} has dates with and without a time zone. Give all of them one.")
    return pd.to_datetime(index, utc=None not in zones)


def count_units(times: pd.DatetimeIndex | pd.TimedeltaIndex, unit: pd.Timedelta) -> Array:
    """Return the units since 1970, in the times' own resolution so that nothing can overflow."""
    length = int(unit.to_timedelta64().view("int64")) * _NANOSECONDS[unit.unit]
    ticks = Fraction(length, _NANOSECONDS[times.unit])
    if ticks.denominator > 1 or ticks >= 2**63:
        return times.asi8 * float(1 / ticks)
    whole, rest = np.divmod(times.asi8, int(ticks))
    return whole + rest / int(ticks)


def zone_name(times: Any) -> str | None:
    """Return a name that pandas reads back as the zone of these times, if they have one."""
    if getattr(times, "tz", None) is None:
        return None
    try:
        return str(pd.Timestamp(0, tz=str(times.tz)).tz)
    except (KeyError, ValueError):
        return "UTC"


def as_coordinates(columns: Mapping[str, Any], dim: str = "point") -> dict[str, xr.Variable]:
    """Return copies of the inputs as a result's coordinates."""
    return {
        name: xr.Variable(dim, np.array(values))
        if (zone := zone_name(values)) is None
        else xr.Variable(dim, np.array(values.tz_convert(None)), {ZONE: zone})
        for name, values in columns.items()
    }


def with_zone(array: xr.DataArray) -> Any:
    """Return the values as a vector, undoing `as_coordinates`."""
    if isinstance(array.dtype, pd.api.extensions.ExtensionDtype):
        return array.data
    values = array.to_numpy().ravel()
    if values.dtype.kind == "M" and ZONE in array.attrs:
        return pd.DatetimeIndex(values, tz="UTC").tz_convert(array.attrs[ZONE])
    return values


def wall_clock(array: xr.DataArray) -> Array:
    """Return a coordinate's values to show: dates as a clock in their own zone reads them."""
    values = with_zone(array)
    return np.asarray(values.tz_localize(None) if zone_name(values) else values)
