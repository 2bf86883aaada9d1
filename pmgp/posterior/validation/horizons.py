"""How far a forecast reaches from each cut-off: a fixed length, or a calendar offset."""

from __future__ import annotations

import datetime
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset
from pandas.tseries.offsets import BaseOffset

from pmgp.data.aliases import Duration
from pmgp.data.columns import Column
from pmgp.data.tables import numbers
from pmgp.data.times import count_units, parse_time_unit

Array = np.ndarray
type Horizon = float | Duration | BaseOffset

_MONTHS_IN = {"M": 1, "mo": 1, "month": 1, "Q": 3, "quarter": 3, "Y": 12, "year": 12}
_IN_MONTHS = re.compile(rf"\s*(\d*)\s*({'|'.join(_MONTHS_IN)})s?\s*")


def read_horizon(column: Column, horizon: Horizon, cutoffs: Array, shown: Any, times: Any) -> Array:
    """Return the end of each step of the horizon, (cut-offs, steps), in the column's numbers.

    A calendar offset has a step for each month or period in it, and a fixed length has one. `shown`
    and `times` are the cut-offs and the data as the user has them.
    """
    if (offset := _calendar_offset(horizon)) is None:
        return cutoffs[:, None] + _length(column, horizon)
    if column.kind != "dates":
        raise ValueError(
            f"horizon is {horizon!r}, and months or other calendar periods need dates, but "
            f"{column.name!r} holds {column.kind}. Pass a length in its own units."
        )
    starts, periods = pd.DatetimeIndex(shown), set(offset.kwds)
    if type(offset) is pd.DateOffset and periods and periods <= {"months", "years"}:
        months = offset.n * (offset.kwds.get("months", 0) + 12 * offset.kwds.get("years", 0))
        ends = [starts + pd.DateOffset(months=step) for step in range(1, months + 1)]
        if pd.DatetimeIndex(times).is_month_end.all():
            # For a series of month ends, a month after 28 February is 31 March.
            ends = [
                each.where(~starts.is_month_end, each + pd.offsets.MonthEnd(0)) for each in ends
            ]
    else:
        ends = [
            pd.DatetimeIndex([x + step * offset.base for x in starts])
            for step in range(1, offset.n + 1)
        ]
    if not ends or np.any(ends[-1] <= starts):
        raise ValueError(f"horizon is {horizon!r}. Pass an offset that moves each cut-off forward.")
    return np.column_stack([count_units(each, column.unit) for each in ends])


def _calendar_offset(horizon: Horizon) -> BaseOffset | None:
    """Return the horizon as an offset, unless it has a fixed length."""
    if isinstance(horizon, np.timedelta64) and np.datetime_data(horizon.dtype)[0] in ("M", "Y"):
        return pd.DateOffset(months=int(horizon.astype("timedelta64[M]").astype(int)))
    if isinstance(horizon, str):
        if found := _IN_MONTHS.fullmatch(horizon):
            return pd.DateOffset(months=int(found[1] or 1) * _MONTHS_IN[found[2]])
        with suppress(ValueError):
            parse_time_unit(horizon)
            return None
        with suppress(ValueError):
            return to_offset(horizon)
    return horizon if isinstance(horizon, BaseOffset) else None


def _length(column: Column, horizon: Horizon) -> float:
    if column.kind != "numbers" and isinstance(horizon, str | datetime.timedelta | np.timedelta64):
        with suppress(ValueError):
            return pd.Timedelta(parse_time_unit(horizon)) / column.unit
    else:
        with suppress(TypeError, ValueError):
            if not (length := numbers("horizon", horizon)).ndim and length > 0:
                return float(length)
    others = {"dates": ', or such as "28D" or "3 months"', "durations": ', or such as "28D"'}
    raise ValueError(
        f"horizon is {horizon!r}. Pass how far ahead to forecast: one positive length, in the "
        f"units of {column.name!r}{others.get(column.kind, '')}."
    )
