"""Recipes that turn inputs into the graph of a slot. They are plain data, so they pickle."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmgp.cov._arguments import as_tensor
from pmgp.cov.by_group import value_of_group


@dataclass(frozen=True)
class ByLabel:
    """One value for each group. A group past the end takes `spare`, which starts as NaN."""

    values: TensorVariable
    spare: TensorVariable
    column: int

    def __call__(self, X: Any) -> TensorVariable:
        groups = pt.minimum(as_tensor("X", X)[:, self.column], self.values.shape[0])
        return value_of_group(pt.concatenate([self.values, self.spare]), groups)[:, None]


@dataclass(frozen=True)
class View:
    """The inputs as a kernel inside `WarpedInput`, `ScaledCov` or `ByGroup` sees them."""

    columns: tuple[int, ...]  # the columns of X that are read
    warps: tuple[Callable[[Any], Any] | tuple[int, ...], ...] = ()  # then maps and selections
    stretches: tuple[ByLabel, ...] = ()  # these divide the columns before any warp
    groups: frozenset[int] = frozenset()  # columns that are equal wherever the kernel is not zero
    centred: bool = False  # whether only differences matter

    @property
    def plain(self) -> bool:
        return not self.warps and not self.stretches

    def select(self, dims: Any) -> View:
        dims = tuple(int(dim) for dim in dims)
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
        extra = [each.column for each in self.stretches if each.column not in self.columns]
        return (*self.columns, *dict.fromkeys(extra))

    def __call__(self, X: Any, anchor: Any) -> Any:
        """Apply the view. `anchor` is the data, which every set of inputs is centred on alike."""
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


def _width(X: Any) -> int:
    return X.shape[1] if isinstance(X, np.ndarray) else X.type.shape[1]


@dataclass(frozen=True)
class Rows:
    """A slot with one row for each input: `function` of the view, as an n × p matrix."""

    view: View
    function: Callable[[Any], Any] | None = None
    name: str = "warp_func"

    def __call__(self, X: Any, anchor: Any) -> TensorVariable:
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
    kernel: Any

    def __call__(self, X: Any, Xs: Any, anchor: Any, diag: bool = False) -> TensorVariable:
        shape = (X.shape[0],) if diag else (X.shape[0], (X if Xs is None else Xs).shape[0])
        if callable(self.kernel):
            other = None if Xs is None else self.view(Xs, anchor)
            values = self.kernel(self.view(X, anchor), other, diag=diag)
        else:
            values = pt.diag(self.kernel) if diag and self.kernel.ndim == 2 else self.kernel
        return pt.broadcast_to(as_tensor("cov_func", values), shape)
