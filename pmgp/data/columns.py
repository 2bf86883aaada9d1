"""How each column of X became numbers, so that whatever comes later is read alike."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmgp.data.labels import label_array, label_index, places_of
from pmgp.data.tables import LARGEST_EXACT, Table, floats, kind_of, read_table
from pmgp.data.times import as_times, count_units, with_zone, zone_name

Array = np.ndarray

# Names that results use for their own variables and dimensions.
_RESERVED = frozenset(
    {"point", "chain", "draw", "replicate", "mean", "sd", "lower", "upper", "df", "scale", "y"}
)
# Rounding an input to a double may move it by this share of the usual gap between inputs.
_MOST_ROUNDING = 1e-3


@dataclass(frozen=True, eq=False)
class Column:
    """How one column of X is encoded as numbers.

    A column of groups has their `labels`, in the order that the model uses. If its `kind` is
    "labels", a group is encoded as its position in those. If it is "numbers", a group keeps its
    value.
    """

    key: Hashable  # its name as the user spelt it
    kind: str = "numbers"  # or "dates", "durations", "labels"
    unit: pd.Timedelta | None = None
    zone: str | None = None
    labels: pd.Index | None = None
    covariate: bool = False  # whether a kernel reads these groups as more than groups

    @property
    def name(self) -> str:
        return str(self.key)

    @property
    def coordinate(self) -> str:
        """Its name in results."""
        return f"x_{self.name}" if self.name in _RESERVED else self.name

    @property
    def codes(self) -> Array:
        """What each of the labels is encoded as."""
        assert self.labels is not None
        return np.arange(len(self.labels)) if self.kind == "labels" else self.labels.to_numpy()

    def unseen(self, codes: Array) -> Array:
        """Return which of these encoded values are not among the labels, if there are labels."""
        return np.zeros(len(codes), bool) if self.labels is None else ~np.isin(codes, self.codes)

    def encode(self, argument: str, column: pd.Series) -> tuple[Array, Any]:
        """Return the numbers, and the values to show. Unseen labels count on from the known."""
        where = f"Column {self.name!r} of {argument}"
        if column.isna().any():
            raise ValueError(
                f"{where} has NaN or a missing value in row {column.isna().to_numpy().argmax()}. "
                "Remove that row or fill it in; only y may be missing."
            )
        if self.kind == "labels":
            assert self.labels is not None
            which, distinct = pd.factorize(column)
            codes = places_of(label_index(distinct), self.labels)
            codes[codes < 0] = len(self.labels) + np.arange(np.sum(codes < 0))
            return codes[which], label_array(distinct)[which]
        if (kind := kind_of(column)) != self.kind:
            raise TypeError(
                f"{where} holds {kind} where the model has {self.kind}. Pass {self.kind}."
            )
        if self.kind == "numbers":
            numbers = _whole(column)
            numbers = floats(column) if numbers is None or numbers.dtype != np.int64 else numbers
            if not np.isfinite(numbers).all():
                row = int(np.isfinite(numbers).argmin())
                raise ValueError(f"{where} holds infinity in row {row}. Pass finite inputs.")
            return numbers, numbers
        times = as_times(where, column, self.kind)
        if (zone_name(times) is None) != (self.zone is None):
            raise TypeError(
                f"{where} must have a time zone if, and only if, X has one. Use tz_localize, or "
                "pass a result's coordinate itself and not its .values."
            )
        return count_units(times, self.unit), times.tz_convert(self.zone) if self.zone else times

    def check_resolved(self, column: pd.Series) -> None:
        """Refuse data that doubles cannot tell apart."""
        where = f"Column {self.name!r} of X"
        if self.kind in ("dates", "durations"):
            exact = as_times(where, column, self.kind).asi8
        elif self.kind == "labels" or (exact := _whole(column)) is None:
            return
        largest = np.abs(exact.astype(float)).max()
        if self.kind == "numbers" and largest < LARGEST_EXACT:
            return
        distinct = np.unique(exact)
        rounded = distinct.astype(float)
        merged = self.kind == "numbers" and not np.diff(rounded).all()
        gaps = np.diff(distinct.astype(object) if largest > 2**62 else distinct).astype(float)
        if merged or (gaps.size and np.spacing(largest) > _MOST_ROUNDING * np.median(gaps)):
            raise ValueError(
                f"{where} holds values so close together, for their size, that doubles would "
                "round away the gaps between them. Subtract the first from all of them."
            )


def _whole(column: pd.Series) -> Array | None:
    """Return a column of integers exactly: as int64 if they fit, and as Python's if not."""
    if column.dtype.kind == "f" or (column := column.infer_objects()).dtype.kind == "f":
        return None
    if column.dtype.kind == "i":
        return column.to_numpy(dtype=np.int64, copy=True)
    if pd.api.types.infer_dtype(column := column.astype(object)) != "integer":
        return None
    exact = np.array([int(each) for each in column], object)
    return exact.astype(np.int64) if np.abs(exact).max() < 2**63 else exact


@dataclass(frozen=True)
class Inputs:
    """Encoded inputs. Integers stay integers, since a mean function may index with them."""

    values: Array  # (n, p)
    coordinates: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Encoding:
    """How the columns of `X` became numbers, to treat new inputs alike."""

    columns: tuple[Column, ...]
    named: bool = False

    @classmethod
    def plain(cls, width: int) -> Encoding:
        return cls(tuple(Column(name) for name in default_names(width)))

    @classmethod
    def learn(
        cls, table: Table, unit: pd.Timedelta | None, labels: Mapping[int, pd.Index] | None = None
    ) -> Encoding:
        """Return a table's encoding. `labels` has the groups of each column that holds labels."""
        names, labels = table.names or default_names(len(table.columns)), labels or {}
        if len(set(map(str, names))) < len(names):
            raise ValueError(f"X has two columns with one name: {names}. Rename one.")
        learnt = []
        for place, (name, column) in enumerate(zip(names, table.columns, strict=True)):
            kind, where = "labels" if place in labels else kind_of(column), f"Column {name!r} of X"
            if kind in ("dates", "durations") and unit is None:
                raise TypeError(
                    f"{where} holds {kind}, and lengthscales need a unit. Pass time_unit='D' to "
                    "count in days, or 's', 'h', 'W' or '365.25D'."
                )
            if kind not in ("labels", "numbers", "dates", "durations"):
                raise TypeError(
                    f"{where} holds {kind} values, such as {column.iloc[0]!r}. Convert it with "
                    "pd.to_numeric or pd.to_datetime, or if it names groups, pass its name or its "
                    "position as group_dim to pmgp.cov.ByGroup."
                )
            zone = zone_name(as_times(where, column.dropna(), kind)) if kind == "dates" else None
            learnt.append(Column(name, kind, unit, zone, labels.get(place)))
            if not column.isna().any():
                learnt[-1].check_resolved(column)
        return cls(tuple(learnt), table.names is not None)

    def with_column(self, place: int, **changes: Any) -> Encoding:
        columns = list(self.columns)
        columns[place] = replace(columns[place], **changes)
        return replace(self, columns=tuple(columns))

    def encode(
        self,
        argument: str,
        X: Any,
        optional: Mapping[int, float] | None = None,
        ignored: Container[int] = (),
    ) -> Inputs:
        """Encode `X`. A column in `optional` takes the value there if `X` lacks it.

        It does so in any case if it is also `ignored`.
        """
        optional = optional or {}
        given = self.match(argument, X, optional)
        encoded = {
            place: self.columns[place].encode(argument, each)
            for place, each in given.items()
            if place not in ignored
        }
        n = len(next(iter(given.values())))
        values = [
            encoded[place][0] if place in encoded else np.full(n, optional[place])
            for place in range(len(self.columns))
        ]
        shown = {self.columns[place].coordinate: encoded[place][1] for place in sorted(encoded)}
        return Inputs(np.column_stack(values), shown)

    def match(self, argument: str, X: Any, optional: Container[int] = ()) -> dict[int, pd.Series]:
        """Return the columns of `X` by their places: by name if both sides have names."""
        table = X if isinstance(X, Table) else read_table(argument, self._inputs_of_result(X))
        names, width = [column.name for column in self.columns], len(table.columns)
        needed = [place for place in range(len(names)) if place not in optional]
        given = [str(name) for name in table.names or range(width)]
        found = {}
        for place, column in enumerate(self.columns):
            for alias in (column.name, column.coordinate) if self.named else (column.name, place):
                if given.count(str(alias)) > 1:
                    raise ValueError(f"{argument} has two columns named {alias!r}. Drop one.")
                if str(alias) in given:
                    found[place] = table.columns[given.index(str(alias))]
                    break
        missing = [names[place] for place in needed if place not in found]
        if table.names is None:
            # Counted columns are names only where X had the same ones in another order.
            by_name = table.framed and self.named and not missing
        else:
            by_name = self.named or (not missing and len(found) == width)
        if by_name and (missing or not found):
            raise ValueError(
                f"{argument} lacks the column(s) {missing or names}: it has {given}. Name them as "
                f"in X, or pass {argument}.to_numpy() to go by position."
            )
        if by_name:
            return found
        if width not in (len(names), len(needed)):
            raise ValueError(
                f"{argument} has {width} column(s) but X has {len(names)}. Pass one row for each "
                "point, with the columns of X."
            )
        places = needed if width == len(needed) else range(len(names))
        return dict(zip(places, table.columns, strict=True))

    def _inputs_of_result(self, X: Any) -> Any:
        """Return the points that one of pmgp's results is about, or anything else as it is."""
        if not isinstance(X, xr.Dataset | xr.DataArray) or "point" not in X.dims:
            return X
        held = [each.coordinate for each in self.columns if each.coordinate in X.coords]
        result = isinstance(X, xr.Dataset) or (X.name in {*_RESERVED, "f"} - set(held))
        return pd.DataFrame({name: with_zone(X[name]) for name in held}) if held and result else X


def default_names(width: int) -> list[str]:
    return ["x"] if width == 1 else [f"x{place}" for place in range(width)]
