"""Finds the columns that kernels and means name, and records their positions in X."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import pandas as pd
from pymc.gp import cov as stock
from pymc.gp import mean as stock_mean
from pymc.gp.cov import BaseCovariance
from pymc.gp.mean import Mean

from pmgp.cov.areas import Areas
from pmgp.cov.by_group import ByGroup, SizedByGroup
from pmgp.cov.change_point import ChangePoint
from pmgp.cov.group_means import GroupMeans
from pmgp.cov.offset import Offset
from pmgp.cov.term import ColumnKey, Term
from pmgp.data.columns import Encoding
from pmgp.graphs.internals import factors_of

# These read no column themselves.
_BLIND = (stock.Add, stock.Prod, stock.Exponentiated, stock.Constant, stock.WhiteNoise, Term)


def inner_kernels(kernel: BaseCovariance) -> list[BaseCovariance]:
    """Return the kernels that see the same columns as this one, which is made of them."""
    kind = type(kernel)
    if kind in (stock.Add, stock.Prod):
        return [each for each in factors_of(kernel) if isinstance(each, stock.BaseCovariance)]
    if kind is stock.Exponentiated:
        return [kernel.kernel]
    if kind in (ByGroup, SizedByGroup) or (kind is Term and kernel.columns is None):
        return [kernel.cov_func]
    return [kernel.before, kernel.after] if kind is ChangePoint else []


def keys_of(kernel: BaseCovariance) -> list[ColumnKey]:
    """Return the columns that this kernel itself names."""
    if isinstance(kernel, Term):
        return kernel.columns or []
    if isinstance(kernel, Areas):
        return [kernel.column]
    key = kernel.dim if isinstance(kernel, ChangePoint) else None
    key = kernel.group_dim if isinstance(kernel, ByGroup) else key
    return [key] if isinstance(key, str) else []


def _walk(kernels: Iterable[BaseCovariance]) -> Iterator[BaseCovariance]:
    for kernel in kernels:
        if isinstance(kernel, stock.BaseCovariance):
            yield kernel
            yield from _walk(inner_kernels(kernel))


def _goes_by_position(kernel: BaseCovariance) -> bool:
    return type(kernel) not in _BLIND and not keys_of(kernel)


def uses_names(kernel: BaseCovariance) -> bool:
    """Whether it names its columns, so that its `input_dim` means nothing."""
    return any(isinstance(each, Term) or keys_of(each) for each in _walk([kernel]))


def _factors(means: Iterable[Mean]) -> Iterator[BaseCovariance]:
    for mean in means:
        both = type(mean) in (stock_mean.Add, stock_mean.Prod)
        yield from _factors([mean.m1, mean.m2]) if both else [mean]


def group_means(means: Iterable[Mean]) -> list[GroupMeans]:
    return [each for each in _factors(means) if isinstance(each, GroupMeans)]


def naming_kernels(means: Iterable[Mean]) -> list[BaseCovariance]:
    """Return the kernels through which these means name their columns."""
    named = (each for each in _factors(means) if isinstance(each, GroupMeans | Offset))
    return [each.term if isinstance(each, Offset) else each.groups for each in named]


def reads_any_column(means: Iterable[Mean]) -> bool:
    """Whether one of these mean functions is passed the whole of X."""
    known = stock_mean.Zero, stock_mean.Constant, GroupMeans, Offset
    return any(type(each) not in known for each in _factors(means))


def _everything(kernels: Sequence[BaseCovariance], means: Sequence[Mean]) -> list[Any]:
    return list(_walk([*kernels, *naming_kernels(means)]))


def named_columns(kernels: Sequence[BaseCovariance], means: Sequence[Mean]) -> list[str]:
    """Return the columns that the model reads, or none unless it reads them all by name."""
    every = _everything(kernels, means)
    keys = [key for each in every for key in keys_of(each)]
    if reads_any_column(means) or any(map(_goes_by_position, every)):
        return []
    names = [key for key in dict.fromkeys(keys) if isinstance(key, str)]
    return names if len(names) == len(set(keys)) else []


def least_width(kernel: BaseCovariance, means: Sequence[Mean]) -> int:
    """Return the fewest columns that X needs for the kernels that select by position."""
    every = _everything([kernel], means)
    places = [key for each in every for key in keys_of(each) if isinstance(key, int)]
    places += [x.place for x in every if isinstance(x, ByGroup) and not keys_of(x)]
    return max(*(getattr(each, "input_dim", 1) for each in every), *(x + 1 for x in places), 1)


def locate(
    kernels: Sequence[BaseCovariance], means: Sequence[Mean], columns: Sequence[Hashable]
) -> None:
    """Record each named column's position on the kernels, or raise if that is ambiguous."""
    for kernel in _everything(kernels, means):
        if keys := keys_of(kernel):
            kernel.places = tuple(_place(key, columns) for key in keys)
        if not inner_kernels(kernel) and _holds_names([*vars(kernel).values()]):
            outer = type(kernel).__name__
            raise ValueError(
                f"A {outer} holds a kernel with named columns, but hands it numbers with no names. "
                + (
                    "Leave out the outer Term's columns."
                    if isinstance(kernel, Term)
                    else f'Put the Term outside: Term({outer}(kernel, ...), "column").'
                )
            )
    for kernel in _walk(filter(uses_names, kernels)):
        if _goes_by_position(kernel) and getattr(kernel, "input_dim", len(columns)) != len(columns):
            name = type(kernel).__name__.removeprefix("Sized")
            raise ValueError(
                f"Other kernels name their columns, but {name} does not, and its input_dim of "
                f"{kernel.input_dim} is not the {len(columns)} column(s) of X. Name its columns "
                + ("too." if inner_kernels(kernel) else f'too: Term({name}(...), "column").')
            )


def _holds_names(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_names, value))
    return isinstance(value, stock.BaseCovariance) and (
        bool(keys_of(value)) or _holds_names([*vars(value).values()])
    )


def _place(key: ColumnKey, columns: Sequence[Hashable]) -> int:
    names = [str(each) for each in columns]
    if key in columns or (isinstance(key, str) and key in names):
        return names.index(str(key))
    if isinstance(key, int) and -len(names) <= key < len(names):
        return key % len(names)
    raise ValueError(
        f"The model reads the column {key!r}, but X has the columns {names}. Check its spelling, "
        "and pass X as a DataFrame or a dict."
    )


def count_dates(kernels: Sequence[BaseCovariance], encoding: Encoding) -> None:
    """Convert each change point's date to its column's numbers."""

    def visit(kernel: BaseCovariance, places: Sequence[int]) -> None:
        for each in _walk([kernel]):
            if type(each) is Term and each.places:
                visit(each.cov_func, each.places)
            elif isinstance(each, ChangePoint) and each.is_timed:
                column = encoding.columns[each.places[0] if each.places else places[int(each.dim)]]
                counts = column.encode("ChangePoint's location", pd.Series([each.location]))[0]
                each.counted = float(counts[0])

    for kernel in kernels:
        visit(kernel, range(len(encoding.columns)))
