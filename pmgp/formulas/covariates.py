"""The columns that a formula names, checked and as the numbers that the model will see."""

from __future__ import annotations

import difflib

import numpy as np
import pandas as pd

from pmgp.data.aliases import Duration, TableLike
from pmgp.data.tables import kind_of, read_table
from pmgp.data.times import parse_time_unit
from pmgp.formulas.parsing import FormulaTerm
from pmgp.search.series import read_inputs

Array = np.ndarray
_ON_A_LINE = "numbers", "dates", "durations"


class Covariates:
    """The data of a formula's terms.

    `frame` has the terms' columns as the user holds them.
    """

    def __init__(self, data: TableLike, terms: list[FormulaTerm], time_unit: Duration) -> None:
        self.table, self.unit = read_table("data", data), parse_time_unit(time_unit)
        self.names = [str(each) for each in self.table.names or ()]
        self.frame = pd.DataFrame({x: self.column(x) for term in terms for x in term.reads})
        self._numbers: dict[str, Array] = {}
        offsets = {each.columns[0] for each in terms if each.kind == "offset"}
        for name, column in self.frame.items():
            if (missing := column.isna().to_numpy()).any():
                raise ValueError(
                    f"Column {name!r} of data lacks a value in {missing.sum():,} row(s), first in "
                    f"row {missing.argmax()}. Fill them in, or pass data.dropna(subset=[{name!r}])."
                )
            if name not in offsets and column.nunique() < 2:
                raise ValueError(
                    f"Column {name!r} of data is constant, so its effect cannot be told from the "
                    "intercept. Remove it from the formula."
                )

    def column(self, name: str) -> pd.Series:
        if self.names.count(name) > 1:
            raise ValueError(f"data has two columns named {name!r}. Drop one.")
        if name not in self.names:
            spelt = {each.casefold(): each for each in self.names}
            near = difflib.get_close_matches(name.casefold(), spelt, 1)
            fix = f"Did you mean {spelt[near[0]]!r}?" if near else f"Use one of {self.names[:30]}."
            raise ValueError(f"data has no column {name!r}. {fix}")
        return self.table.columns[self.names.index(name)]

    def has_labels(self, name: str) -> bool:
        column = self.frame[name]
        is_flag = pd.api.types.infer_dtype(column) in ("boolean", "categorical")
        return is_flag or kind_of(column) not in _ON_A_LINE

    def numbers(self, name: str) -> Array:
        """Return a column as doubles. Dates are counts of the time unit."""
        if self.has_labels(name):
            raise TypeError(
                f"Column {name!r} of data holds labels, such as {self.frame[name].iloc[0]!r}, "
                "where the formula needs numbers or dates. Convert it with pd.to_numeric or "
                "pd.to_datetime, or use it as a term of its own or as by=."
            )
        if name not in self._numbers:
            self._numbers[name] = read_inputs(self.frame[[name]], self.unit, "data")[0][:, 0]
        return self._numbers[name]

    def positions(self, term: FormulaTerm, name: str) -> Array:
        """Return where each row is along a smooth: its value, or its phase in a cycle."""
        x = self.numbers(name)
        if term.period is None:
            return x
        period = self.period(term)
        return np.round(x % period / period, 9) % 1

    def period(self, term: FormulaTerm) -> float:
        if not isinstance(term.period, str):
            return float(term.period or 0)
        if kind_of(self.frame[term.columns[0]]) == "numbers":
            raise ValueError(f"{term.name} is on a column of numbers. Give period= a number.")
        length = parse_time_unit(term.period)
        assert length is not None and self.unit is not None
        return length / self.unit
