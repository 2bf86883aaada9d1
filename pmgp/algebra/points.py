"""The numbers that fill a kernel's slots, and their gradients."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal, Protocol

import numpy as np
import pandas as pd

from pmgp.jit.arrays import DOUBLE, EXTENDED, Precision, as_doubles, peek
from pmgp.jit.extended import as_extended, is_extended
from pmgp.jit.recording import stop_recording

Array = np.ndarray

type InValues = Literal["rows", "total", "none"]


class Role(StrEnum):
    """What a slot holds."""

    PARAMETER = "parameter"
    ROWS = "rows"  # (n, p): the inputs, or a function of them
    PAIRS = "pairs"  # (n, n): a kernel that only PyTensor can evaluate


@dataclass(frozen=True)
class LeafSlots:
    """Where a leaf's numbers are among the slots."""

    name: str  # as the user knows it
    columns: tuple[int, ...]  # the columns of X that it depends on
    slot: int = 0  # where its inputs are; slot 0 means `X[:, columns]`
    parameters: tuple[int, ...] = ()  # the slot of each of `parameter_names`


class TermSlots(Protocol):
    @property
    def index(self) -> int: ...
    @property
    def scale(self) -> int: ...


@dataclass
class Points:
    """The values of a kernel's slots at some inputs: the data, or new points."""

    values: Sequence[Array]
    roles: tuple[Role, ...]
    # Each row's place in the inputs that it was taken from. Opaque matrices are never subset.
    index: Array | None = None
    # Opaque kernels between these points (rows) and the data (columns).
    crosses: Mapping[int, Array] = field(default_factory=dict)
    # Rows may stand for derivatives of f along `column`, of these orders.
    orders: Array | None = None
    column: int = 0
    # For each mapped slot, its Taylor coefficients from the first on: (order, n, p).
    slopes: Mapping[int, Array] = field(default_factory=dict)
    # The precision that kernels are evaluated in, where these are the right-hand points.
    number: Precision = DOUBLE
    # How many times the usual rounding error a solver may leave in its results at these data.
    slack: float = 1.0
    memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.values[0])

    @property
    def order(self) -> int:
        return 0 if self.orders is None else int(self.orders.max())

    @property
    def is_extended(self) -> bool:
        return self.number is EXTENDED

    def in_extended(self) -> Points:
        stop_recording("Double-double arithmetic stays in NumPy.")
        return replace(self, number=EXTENDED)

    def in_doubles(self) -> Points:
        return replace(self, number=DOUBLE) if self.is_extended else self

    def like(self, other: Points) -> Points:
        """Return these points in the precision of the others."""
        return self.in_extended() if other.is_extended else self

    def peeked(self) -> Points:
        """Return these points with plain arrays, even inside a recording."""
        return replace(self, values=[peek(each) for each in self.values])

    def places(self, rows: Array) -> Array:
        """Return where these rows were in the inputs that `take` was first called on."""
        return rows if self.index is None else self.index[rows]

    def scale(self, term: TermSlots) -> float:
        return 1.0 if term.scale < 0 else self.values[term.scale].item()

    def inputs(self, leaf: LeafSlots) -> Array:
        """Return the leaf's inputs, n × p."""
        rows = self.values[leaf.slot]
        if leaf.slot or leaf.columns == tuple(range(rows.shape[1])):
            return rows
        return rows[:, list(leaf.columns)]

    def series(self, leaf: LeafSlots) -> Array:
        """Return the Taylor coefficients of the leaf's inputs along `column`: (order + 1, n, p)."""
        inputs = self.inputs(leaf)
        if self.orders is None:
            return inputs[None]
        series = np.zeros((self.order + 1, *inputs.shape))
        series[0] = inputs
        if leaf.slot in self.slopes:
            series[1:] = self.slopes[leaf.slot][: self.order]
        elif not leaf.slot:
            series[1:2] = np.equal(leaf.columns, self.column)
        return series

    def derivative(self, series: Array) -> Array:
        """Return each row's own derivative from Taylor coefficients (order + 1, n, …)."""
        if self.orders is None:
            return series[0]
        chosen = series[self.orders, np.arange(len(self))]
        return (chosen.T * factorials(self.orders)).T

    def take(self, rows: Array | None) -> Points:
        if rows is None:
            return self
        pairs = zip(self.values, self.roles, strict=True)
        return replace(
            self,
            values=[value[rows] if role is Role.ROWS else value for value, role in pairs],
            index=self.places(rows),
            orders=None if self.orders is None else self.orders[rows],
            slopes={slot: slopes[:, rows] for slot, slopes in self.slopes.items()},
        )

    def join(self, new: Points) -> Points:
        """Return these rows, which are the data, followed by the new ones."""
        values = list(self.values)
        for slot, role in enumerate(self.roles):
            if role is Role.ROWS:
                values[slot] = np.concatenate([self.values[slot], new.values[slot]])
            elif role is Role.PAIRS and new.values[slot].ndim == 2:
                old, fresh = self.places(np.arange(len(self))), new.places(np.arange(len(new)))
                cross = new.crosses[slot][np.ix_(fresh, old)]
                top = [self.values[slot][np.ix_(old, old)], cross.T]
                values[slot] = np.block([top, [cross, new.values[slot][np.ix_(fresh, fresh)]]])
        before = (len(self), 0)
        orders = None if new.orders is None else np.pad(new.orders, before)
        slopes = {slot: np.pad(s, ((0, 0), before, (0, 0))) for slot, s in new.slopes.items()}
        return Points(
            values, self.roles, orders=orders, column=new.column, slopes=slopes, slack=self.slack
        )


def factorials(orders: Array) -> Array:
    return np.array([math.factorial(order) for order in range(orders.max() + 1)], float)[orders]


@dataclass(frozen=True)
class Target:
    """What to predict: the sum of some terms, by their indices, at new points."""

    points: Points
    terms: frozenset[int]

    def among[T: TermSlots](self, terms: Iterable[T]) -> tuple[T, ...]:
        return tuple(term for term in terms if term.index in self.terms)


class Gradient:
    """Accumulates the gradient of one scalar in each of the `wanted` slots.

    `in_values` says what the caller needs of the gradient in the residuals R: its "rows", only
    their "total", or "none". For the last two, a solver may return just the total, as a 1 × 1
    matrix.
    """

    def __init__(
        self, points: Points, wanted: frozenset[int], in_values: InValues = "rows"
    ) -> None:
        self.wanted, self.in_values = wanted, in_values
        self.slots = {slot: DOUBLE.zeros(points.values[slot].shape) for slot in wanted}

    def wants(self, leaf: LeafSlots) -> bool:
        return not self.wanted.isdisjoint((leaf.slot, *leaf.parameters))

    @contextmanager
    def in_precision_of(self, points: Points) -> Iterator[Gradient]:
        """Give a gradient whose sums keep the points' digits until all have been added."""
        if not points.is_extended:
            yield self
            return
        own = copy.copy(self)
        own.slots = {slot: as_extended(np.zeros(total.shape)) for slot, total in self.slots.items()}
        yield own
        for slot, total in self.slots.items():
            total += as_doubles(own.slots[slot])

    def _in_precision(self, slot: int, amount: Any) -> Any:
        return amount if is_extended(self.slots[slot]) else as_doubles(amount)

    def add(self, slot: int, amount: Any, component: int = -1) -> None:
        """Add to a parameter. One that was broadcast takes the sum."""
        if slot not in self.wanted:
            return
        total = self.slots[slot]
        if total.size == 1 or component >= 0:
            total = total.reshape(-1)[max(component, 0) * (total.size > 1) :][:1]
            amount = self._in_precision(
                slot, amount.sum() if getattr(amount, "size", 1) > 1 else amount
            )
            total += amount.reshape(-1)
        else:
            total += self._in_precision(slot, amount).reshape(total.shape)

    def add_rows(self, points: Points, leaf: LeafSlots, amount: Array) -> None:
        """Add to the leaf's inputs, given n × p for the rows of `points`."""
        if leaf.slot not in self.wanted:
            return
        total, rows = self.slots[leaf.slot], slice(None) if points.index is None else points.index
        if leaf.slot:
            total[rows] += self._in_precision(leaf.slot, amount)
        else:
            for place, column in enumerate(leaf.columns):
                total[rows, column] += self._in_precision(0, amount[:, place])


def distinct(columns: Iterable[Array], size: int) -> tuple[Array, Array]:
    """Number the distinct rows of these columns, in the order in which they first appear.

    Return each row's number, (size,), and the first row with each number.
    """
    codes = np.zeros(size, dtype=np.intp)
    for column in columns:
        own, levels = pd.factorize(column, use_na_sentinel=False)
        codes = pd.factorize(codes * len(levels) + own)[0]
        if size and codes[-1] == size - 1:
            break
    # Numbers are given in order of first appearance.
    return codes, np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def keys_of(points: Points, leaves: Iterable[LeafSlots]) -> list[Array]:
    """Return columns that are equal in two rows only if these leaves cannot tell them apart."""
    leaves = list(leaves)
    columns = sorted({column for leaf in leaves for column in leaf.columns})
    keys = [points.values[0][:, column] for column in columns]
    for slot in sorted({leaf.slot for leaf in leaves}):
        if slot and points.roles[slot] is Role.ROWS:
            keys.extend(points.values[slot].T)
    return keys if points.orders is None else [*keys, points.orders]
