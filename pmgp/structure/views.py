"""Picklable functions, or *recipes*, that give the graph of a slot at any inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import BaseCovariance
from pytensor.tensor import TensorVariable

from pmgp.cov.by_group import value_by_label
from pmgp.graphs.tensors import as_tensor

# The inputs, (n, p).
type InputMatrix = np.ndarray | TensorVariable


def on_floats(function: Callable[..., Any], *inputs: Any) -> TensorVariable:
    """Call a user's function on doubles, as powers of integers overflow, unless it indexes."""
    whole = [each is not None and str(each.dtype).startswith("int") for each in inputs]
    if any(whole):
        with suppress(IndexError, TypeError):
            pairs = zip(inputs, whole, strict=True)
            return function(*(each.astype("float64") if cast else each for each, cast in pairs))
    return function(*inputs)


@dataclass(frozen=True)
class ByLabel:
    """A hyperparameter with a value for each group. An unseen group gets `spare`, at first NaN."""

    values: TensorVariable
    spare: TensorVariable
    column: int
    keys: tuple[float, ...] | None  # what the column holds for each group, if not its position

    def __call__(self, X: InputMatrix) -> TensorVariable:
        return value_by_label(X, self.values, self.spare, self.column, self.keys)[:, None]


@dataclass(frozen=True)
class View:
    """The map from X to the inputs of a kernel inside `WarpedInput`, `ScaledCov` or `ByGroup`."""

    columns: tuple[int, ...]  # the columns of X that are read
    warps: tuple[Callable[[Any], Any] | tuple[int, ...], ...] = ()  # then maps and selections
    stretches: tuple[ByLabel, ...] = ()  # these divide the columns before any warp
    groups: frozenset[int] = frozenset()  # columns that are equal wherever the kernel is not zero
    centred: bool = False  # whether only differences matter

    @property
    def plain(self) -> bool:
        """Whether it only picks columns."""
        return not self.warps and not self.stretches

    def select(self, columns: Iterable[int | str]) -> View:
        dims = tuple(int(dim) for dim in columns)
        if self.warps:
            return replace(self, warps=(*self.warps, dims))
        if max(dims) >= len(self.columns) or min(dims) < -len(self.columns):
            raise ValueError(
                f"active_dims is {list(dims)}, but the kernel is given {len(self.columns)} "
                f"column(s). Count columns from 0."
            )
        return replace(self, columns=tuple(self.columns[dim] for dim in dims))

    def then(self, warp: Callable[[Any], Any]) -> View:
        return replace(self, warps=(*self.warps, warp))

    @property
    def sources(self) -> tuple[int, ...]:
        """The columns of X that its result depends on."""
        extra = [each.column for each in self.stretches if each.column not in self.columns]
        return (*self.columns, *dict.fromkeys(extra))

    def __call__(self, X: InputMatrix, anchor: InputMatrix) -> TensorVariable:
        """Return the mapped inputs. `anchor` is the data's X, whose first row is any origin."""
        seen = X if self.columns == tuple(range(_width(X))) else X[:, list(self.columns)]
        if self.stretches:
            seen = as_tensor("X", seen)
            if self.centred and not self.warps:
                # Dividing first would round away the differences between inputs far from zero.
                seen = seen - as_tensor("X", anchor)[0][list(self.columns)]
            moves = np.array([column not in self.groups for column in self.columns])
            for stretch in self.stretches:
                seen = seen / pt.switch(moves, stretch(X), 1.0)
        for warp in self.warps:
            seen = seen[:, list(warp)] if isinstance(warp, tuple) else warp(pt.as_tensor(seen))
        return seen


def _width(X: InputMatrix) -> int:
    return X.shape[1] if isinstance(X, np.ndarray) else X.type.shape[1]


@dataclass(frozen=True)
class Rows:
    """A slot with one row for each input: `function` of the view, as an n × p matrix."""

    view: View
    function: Callable[[Any], Any] | None = None
    name: str = "warp_func"
    written_by_user: bool = False  # whether `function` may be

    @property
    def is_users(self) -> bool:
        return self.written_by_user or bool(self.view.warps)

    def __call__(self, X: InputMatrix, anchor: InputMatrix) -> TensorVariable:
        return on_floats(self._rows, X, anchor)

    def _rows(self, X: InputMatrix, anchor: InputMatrix) -> TensorVariable:
        seen = self.view(X, anchor)
        rows = as_tensor(self.name, seen if self.function is None else self.function(seen))
        if rows.ndim > 2:
            raise ValueError(
                f"{self.name} returned {rows.ndim} dimensions. Return one row an input."
            )
        if rows.ndim == 0:
            return pt.full((X.shape[0], 1), rows)
        return rows[:, None] if rows.ndim == 1 else rows


@dataclass(frozen=True)
class Pairs:
    """A slot with one entry for each pair of inputs: a kernel, or an array in its place."""

    view: View
    kernel: BaseCovariance
    is_users = True

    def __call__(
        self, X: InputMatrix, Xs: InputMatrix | None, anchor: InputMatrix, diag: bool = False
    ) -> TensorVariable:
        shape = (X.shape[0],) if diag else (X.shape[0], (X if Xs is None else Xs).shape[0])
        if callable(self.kernel):
            values = on_floats(self._diagonal if diag else self._full, X, Xs, anchor)
        else:
            values = pt.diag(self.kernel) if diag and self.kernel.ndim == 2 else self.kernel
        return pt.broadcast_to(as_tensor("cov_func", values), shape)

    def _full(self, X: InputMatrix, Xs: InputMatrix | None, anchor: InputMatrix) -> TensorVariable:
        seen = (self.view(each, anchor) for each in (X, Xs) if each is not None)
        return self.kernel(*seen)

    def _diagonal(
        self, X: InputMatrix, _: InputMatrix | None, anchor: InputMatrix
    ) -> TensorVariable:
        try:
            return self.kernel(self.view(X, anchor), diag=True)
        except (NotImplementedError, TypeError):
            # PyMC asks for a diagonal only in predict(diag=True), so a kernel need not have one.
            return pt.diag(self(X, None, anchor))
