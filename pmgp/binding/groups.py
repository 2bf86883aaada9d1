"""Settles each group column: its labels, their one order, and whether numbers keep their values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pymc.gp.mean import Mean
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pmgp.binding.functions import graph_makers, trial_rows, value_at
from pmgp.cov import Areas, ByGroup
from pmgp.cov.areas import settle_labels
from pmgp.cov.columns import group_means, reads_any_column
from pmgp.data.columns import Encoding
from pmgp.data.labels import axis_labels, covers, label_index, same_labels, seen_labels, some_of
from pmgp.data.tables import LARGEST_EXACT, Table, is_counted, kind_of
from pmgp.graphs.evaluator import sources
from pmgp.graphs.typical import TrialValues, typical
from pmgp.structure.structure import Grouping, Structure

Array = np.ndarray

# No vector of values by group is this long.
_NO_POSITION = 10**9


@dataclass
class _Readers:
    """What reads a group column besides `ByGroup` and `Coregion`."""

    computing: list[str] = field(default_factory=list)  # the names of those that need its value
    indexing: list[Variable] = field(default_factory=list)  # graphs that need a position
    in_kernel: bool = False


@dataclass(frozen=True)
class GroupBinder:
    """Matches the group columns of X to the kernels and mean functions that read them."""

    structure: Structure
    means: Sequence[Mean]
    table: Table
    model: pm.Model
    values: TrialValues
    is_tensor: bool  # then X is used as it is, and cannot be encoded
    like: Encoding | None  # of the data that the GP met first, whose order goes on

    def bind(self, unit: pd.Timedelta | None) -> Encoding:
        places = sorted(self.structure.index_columns())
        seen = {place: seen_labels(self.table.columns[place].dropna()) for place in places}
        for each in (x for x in self.structure.groupings if isinstance(x.kernel, Areas)):
            settle_labels(each.kernel, self.table.columns[each.column], self._name(each.column))
        encoding = Encoding.learn(self.table, unit, seen)
        rows = trial_rows(encoding.encode("X", self.table).values) if places else np.empty(0)
        for place in places:
            settled = self._settle(place, seen[place], self._readers(place, rows))
            encoding = encoding.with_column(place, **settled)
        return encoding

    def _name(self, place: int) -> str:
        return f"Column {self.table.names[place] if self.table.names else place!r} of X"

    def _readers(self, place: int, rows: Array) -> _Readers:
        """Find out by moving the column far past any position: only a look-up then fails."""
        structure, found = self.structure, _Readers()
        if name := structure.numeric_columns().get(place):
            found.computing, found.in_kernel = [name], True
        far = rows.copy()
        far[:, place] += _NO_POSITION
        # A mean by group is among the structure's groupings, and reads only labels.
        means = [x for x in self.means if reads_any_column([x]) or not group_means([x])]
        for key, maker in graph_makers(structure, means, rows).items():
            if isinstance(key, int) and not structure.reads(key, place):
                continue
            near = None
            try:
                near = value_at(maker, rows, self.values)
                if np.array_equal(near, value_at(maker, far, self.values), equal_nan=True):
                    continue
                indexes = False
            except Exception as error:  # The code is the user's, and the rows are made up.
                if near is None and not _runs(maker, self._numbers(place, rows), self.values):
                    continue
                indexes = near is not None and isinstance(error, IndexError)
            found.in_kernel |= isinstance(key, int)
            if indexes:
                found.indexing.append(maker(rows))
            else:
                found.computing.append(structure.name_of(key) if isinstance(key, int) else key[0])
        return found

    def _numbers(self, place: int, rows: Array) -> Array:
        """Return the trial rows with the column's own values, if those are numbers."""
        labels, own = seen_labels(self.table.columns[place]), rows.astype(float)
        if kind_of(labels) == "numbers":
            own[:, place] = labels.to_numpy(float)[rows[:, place].astype(int)]
        return own

    def _settle(self, place: int, seen: pd.Index, readers: _Readers) -> dict[str, Any]:
        groupings = [each for each in self.structure.groupings if each.column == place]
        column, name = self.table.columns[place], self._name(place)
        numeric = kind_of(seen) == "numbers"
        exact = numeric and np.abs(seen.to_numpy(float)).max() < LARGEST_EXACT
        outputs = any(not isinstance(each.kernel, ByGroup | Areas) for each in groupings)
        sizes = {len(typical(array)) for each in groupings for array in each.indexed.values()}
        stated = [label_index(x) for g in groupings if (x := getattr(g.kernel, "labels", None))]
        own = self._own_labels(groupings, seen)
        as_numbers = {"kind": "numbers", "labels": None, "covariate": readers.in_kernel}

        plain = exact and column.dtype != "category"
        positions = plain and (not sizes or bool(seen.isin(range(min(sizes))).all()))
        if plain and not any(kind_of(each) == "numbers" for each in stated):
            if positions and not self.table.framed and own:
                self._refuse_two_readings(name, own[0])
            measured = place in self.structure.numeric_columns() and not sizes
            bare = (positions and not self.table.framed) or measured
            if (bare and (not stated or self.is_tensor)) or (outputs and not stated):
                return as_numbers

        looked_up = [x for x in self._coordinates(readers.indexing) if covers(x, seen)]
        labels = self._order(place, seen, stated, [*own, *looked_up], sizes, bool(readers.indexing))
        for other in [] if stated else looked_up + (own if outputs else []):
            if not same_labels(other, labels):
                raise ValueError(
                    f"{name} has its groups in the order {some_of(labels)}, but it also indexes a "
                    f"variable with the coordinates {some_of(other)}. Give them one order."
                )
        if not is_counted(labels) and covers(pd.RangeIndex(len(labels)), labels):
            # Here an index of 0, 1, 2, … holds the groups' own labels, in another order.
            for term in (each.kernel for each in groupings if isinstance(each.kernel, ByGroup)):
                term.indexes |= {key: list(range(len(labels))) for key in term.counted}
        by_position = outputs or bool(readers.indexing)
        keeps = exact and (not by_position or is_counted(labels))
        if not keeps and (self.is_tensor or (numeric and readers.computing)):
            raise ValueError(
                f"{name} is needed both for its values and as a position among the groups, or its "
                "values are too long for doubles. Give X one column for each use."
            )
        if not keeps and (kernel := self.structure.numeric_columns().get(place)):
            raise ValueError(
                f"{name} holds labels, but {kernel} measures distances in it. Give {kernel} the "
                "other columns as active_dims."
            )
        return as_numbers | {"kind": "numbers" if keeps else "labels", "labels": labels}

    def _own_labels(self, groupings: list[Grouping], seen: pd.Index) -> list[pd.Index]:
        """Return the coordinates of the values by group, and note them on their kernels."""
        found = []
        for grouping in groupings:
            kernel = grouping.kernel
            for name, array in grouping.indexed.items():
                if getattr(kernel, "labels", None) or name in getattr(kernel, "indexes", ()):
                    continue
                size = len(typical(array))
                offered = [x for x in self._coordinates([array]) if len(x) == size]
                fitting = [each for each in offered if covers(each, seen)]
                self._check_coordinates(name, array, seen, size, offered, fitting)
                found += fitting[:1]
                if fitting and isinstance(kernel, ByGroup):
                    kernel.coordinates = {**kernel.coordinates, name: fitting[0].tolist()}
        return found

    def _check_coordinates(
        self,
        name: str,
        array: Variable,
        seen: pd.Index,
        size: int,
        offered: list[pd.Index],
        fitting: list[pd.Index],
    ) -> None:
        if any(not same_labels(each, fitting[0]) for each in fitting):
            raise ValueError(
                f"{name} is made of variables whose coordinates have the groups in different "
                "orders. Give them one order, or pass labels= to ByGroup."
            )
        if fitting or (kind_of(seen) == "numbers" and seen.isin(range(size)).all()):
            return
        if labelled := [each for each in offered if not is_counted(each)]:
            raise ValueError(
                f"{name} has the coordinates {some_of(labelled[0])}, but X has the groups "
                f"{some_of(seen)}. Spell them alike, or pass labels= to ByGroup."
            )
        known = {} if self.model is None else self.model.named_vars
        for each in sources([array]):
            if each.name and each.ndim and known.get(each.name) is not each:
                raise ValueError(
                    f"{name} depends on {each.name}, whose model and so whose coordinates are not "
                    "known here. Make the GP inside that model's block, or pass labels= to ByGroup."
                )

    def _coordinates(self, graphs: Iterable[Variable]) -> list[pd.Index]:
        named = (x for x in ancestors(graphs) if x.name and not isinstance(x, Constant))
        return [each for x in named for each in axis_labels(self.model, x) if each is not None]

    @staticmethod
    def _refuse_two_readings(name: str, coordinates: pd.Index) -> None:
        if not is_counted(coordinates):
            raise ValueError(
                f"{name} could hold positions, or the labels {some_of(coordinates)}. Pass ByGroup "
                f"labels=range({len(coordinates)}) for the first, or labels= those for the second."
            )

    def _order(
        self,
        place: int,
        seen: pd.Index,
        stated: list[pd.Index],
        coordinates: list[pd.Index],
        sizes: set[int],
        indexed: bool,
    ) -> pd.Index:
        """Return the first order that fits, of those that the manual lists."""
        groupings = [each for each in self.structure.groupings if each.column == place]
        column, orders = self.table.columns[place], list(coordinates)
        # A vector with labels of its own is matched by those, whatever its length.
        counted = {
            len(typical(array))
            for each in groupings
            for name, array in each.indexed.items()
            if name not in each.values or each.kernel.labels_of(name) is None
        }
        if self.like is not None and (first := self.like.columns[place].labels) is not None:
            orders.insert(0, first)
            if sizes or indexed:
                stated = stated or [first]
        if column.dtype == "category" and (counted or indexed):
            orders.append(label_index(column.cat.categories))
        if counted and column.dtype != "category":
            orders.append(pd.RangeIndex(min(counted)))
        for order in stated or [*orders, seen]:
            agreed = all(same_labels(order, each) for each in stated)
            if agreed and covers(order, seen) and counted <= {len(order)}:
                return order
        raise ValueError(
            f"{self._name(place)} has {len(seen)} groups, which do not match its kernel's labels "
            f"or its {sorted(sizes)} values by group. Give every group one label and one value, "
            "in the same order in each term."
        )


def _runs(maker: Callable[[Array], TensorVariable], rows: Array, values: TrialValues) -> bool:
    with suppress(Exception):
        return len(value_at(maker, rows, values)) == len(rows)
    return False


def check_positions(structure: Structure, encoding: Encoding, X: Array) -> None:
    """Refuse a column with no labels unless it holds positions in the vectors that it indexes."""
    for grouping in structure.groupings:
        column, values = encoding.columns[grouping.column], X[:, grouping.column]
        for size in {len(typical(each)) for each in grouping.indexed.values()}:
            if column.labels is None and (wrong := values[~np.isin(values, range(size))]).size:
                raise ValueError(
                    f"The input column {column.name!r} holds {wrong[0]:g}, but "
                    f"{type(grouping.kernel).__name__.removeprefix('Sized')} has values for {size} "
                    f"groups or outputs. Number them with whole numbers from 0 to {size - 1}."
                )
