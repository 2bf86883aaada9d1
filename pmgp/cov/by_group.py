"""Independent copies of a kernel, one for each group."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc.gp import cov as stock
from pymc.gp.cov import BaseCovariance
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.cov.arguments import nan_unless, parameter
from pmgp.data.labels import covers, label_index, places_of, row_labels, some_of
from pmgp.data.tables import is_counted, kind_of
from pmgp.graphs.tensors import as_tensor


class ByGroup(stock.BaseCovariance):
    """Independent copies of `cov_func`, one for each value of an input column.

    k(x, x′) = [g = g′] · amplitude[g]² · cov_func(x / ls[g], x′ / ls[g]), with g = x[group_dim].

    Parameters
    ----------
    cov_func
        The kernel within a group. Its `input_dim` counts the group column. `Constant` gives a
        random intercept, and `WhiteNoise` noise that differs by group.
    group_dim
        The place or the name of the column of `X` that holds the groups. With a name, `cov_func`
        names its own columns too: it is a `Term`, a `Constant` or a `WhiteNoise`.
    amplitude, ls
        One value for each group, fixed or random. They multiply the sd and the lengthscales
        (periods too) of `cov_func`. A dict, a Series or a DataArray is matched by its labels.
    labels
        The groups in the order of `amplitude` and `ls`. By default: the coordinates of those
        vectors' dimension, a categorical column's categories, or the sorted labels.
    input_dim
        The number of columns of `X`, for a `cov_func` that has none.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pmgp
    >>> within = pm.gp.cov.Matern12(2, ls=1.0, active_dims=[0])
    >>> X = np.array([[0.0, 0], [1.0, 0], [1.0, 1]])
    >>> pmgp.cov.ByGroup(within, group_dim=1)(X).eval(mode="FAST_COMPILE")[0].round(2).tolist()
    [1.0, 0.37, 0.0]
    """

    cov_func: BaseCovariance
    group_dim: int | str
    places: tuple[int, ...] | None = None  # the position of a named `group_dim`, which a GP sets
    amplitude: TensorLike
    ls: TensorLike
    labels: list[Any] | None
    indexes: dict[str, list[Any]]  # the labels that `amplitude` or `ls` came with
    counted: set[str]  # those indexed 0, 1, 2, …, which may mean positions
    coordinates: dict[str, list[Any]]  # their dimensions' coordinates, which a GP sets

    def __new__(
        cls,
        cov_func: BaseCovariance | None = None,
        group_dim: int | str | None = None,
        *_: object,
        input_dim: int | None = None,
        **__: Any,
    ) -> Any:
        # PyMC asks every `Covariance` in a sum for the same input_dim, so only a kernel that
        # knows its own may be one.
        sized = isinstance(cov_func, stock.Covariance) or input_dim is not None
        sized |= isinstance(group_dim, str)
        return super().__new__(SizedByGroup if cls is ByGroup and sized else cls)

    def __init__(
        self,
        cov_func: stock.BaseCovariance,
        group_dim: int | str,
        *,
        amplitude: TensorLike | None = None,
        ls: TensorLike | None = None,
        labels: Sequence[Hashable] | None = None,
        input_dim: int | None = None,
    ) -> None:
        if not isinstance(cov_func, stock.BaseCovariance):
            raise TypeError(f"cov_func is {cov_func!r}. Pass a PyMC covariance function.")
        width = getattr(cov_func, "input_dim", input_dim)
        if input_dim not in (None, width):
            raise ValueError(f"input_dim is {input_dim}, but cov_func has {width}. Leave it out.")
        if isinstance(group_dim, str):
            if width not in (None, 1):
                raise ValueError(
                    f"group_dim is the name {group_dim!r}, so cov_func must name its columns too. "
                    'Pass pmgp.cov.Term(kernel, "column"), or the place of the group column.'
                )
            width = 1  # as for a Term
        elif not isinstance(group_dim, numbers.Integral) or not 0 <= group_dim < (width or np.inf):
            raise ValueError(
                f"group_dim is {group_dim!r}, which is not a column of X. Pass its name; or its "
                f"position, and count that column in the kernel's input_dim ({width})."
            )
        self.cov_func = cov_func
        self.group_dim = group_dim if isinstance(group_dim, str) else int(group_dim)
        self.labels = None if labels is None else list(labels)
        if self.labels is not None and len(set(self.labels)) < len(self.labels):
            raise ValueError("labels names a group twice. Pass each label once.")
        self.indexes, self.counted, self.coordinates = {}, set(), {}
        amplitude, ls = self.without_labels("amplitude", amplitude), self.without_labels("ls", ls)
        self.amplitude = _by_group("amplitude", amplitude, or_equal=True)
        self.ls = _by_group("ls", ls, or_equal=False)
        if width is not None:
            own = 0 if isinstance(group_dim, str) else group_dim
            self.input_dim = width
            self.active_dims = np.union1d(getattr(cov_func, "active_dims", own), own)

    @property
    def place(self) -> int:
        """The place of the group column."""
        if not isinstance(self.group_dim, str):
            return self.group_dim
        if self.places is None:
            raise ValueError(
                f"ByGroup finds the column {self.group_dim!r} in the data of one of pmgp's GPs. To "
                "call it yourself, pass the column's place as group_dim."
            )
        return self.places[0]

    def without_labels(self, name: str, values: TensorLike) -> Any:
        """Return values by group in the order of `labels`, if there is one, and note their own.

        Examples
        --------
        >>> ByGroup(pm.gp.cov.Constant(1.0), 0, labels="ab").without_labels("ls", {"b": 2, "a": 1})
        [np.int64(1), np.int64(2)]
        """
        by_key = isinstance(values, Mapping)
        values = pd.Series(values) if by_key else values
        index = row_labels(values)
        if index is None:
            return values
        if is_counted(index) and not by_key and self.labels is None:
            self.counted.add(name)
            return values
        wanted = index if self.labels is None else label_index(self.labels)
        if covers(index, wanted):
            self.indexes[name] = wanted.tolist()
            return list(np.asarray(values)[places_of(wanted, index)])
        if is_counted(index):
            return values
        raise ValueError(f"{name} has values for {some_of(index)}. Give each group exactly one.")

    def labels_of(self, name: str) -> list[Hashable] | None:
        """Return the groups in the order of "amplitude" or "ls", if that has labels of its own.

        Examples
        --------
        >>> ByGroup(pm.gp.cov.Constant(1.0), 0, ls={"b": 2.0, "a": 1.0}).labels_of("ls")
        ['b', 'a']
        """
        return self.indexes.get(name) or self.coordinates.get(name)

    def _of_rows(self, name: str, groups: TensorVariable) -> TensorVariable:
        labels = self.labels or self.indexes.get(name)
        numbered = labels is not None and kind_of(label_index(labels)) == "numbers"
        return value_of_group(getattr(self, name), positions(groups, labels if numbered else None))

    def _with(self, cov_func: BaseCovariance, input_dim: int | None = None) -> ByGroup:
        other = ByGroup(cov_func, self.group_dim, labels=self.labels, input_dim=input_dim)
        other.amplitude, other.ls, other.indexes = self.amplitude, self.ls, self.indexes
        other.counted = self.counted
        return other

    def _within(self, X: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """Return the inputs that `cov_func` sees, and each row's amplitude."""
        groups = X[:, self.place]
        amplitude = pt.ones_like(groups)
        if self.amplitude is not None:
            amplitude = self._of_rows("amplitude", groups)
        if self.ls is not None:
            stretch = self._of_rows("ls", groups)[:, None]
            X = (X / stretch)[:, self.place].set(groups)
        return X, amplitude

    def full(self, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
        X = as_tensor("X", X)
        other = X if Xs is None else as_tensor("Xs", Xs)
        left, left_amplitude = self._within(X)
        right, right_amplitude = self._within(other)
        same = pt.eq(X[:, self.place][:, None], other[:, self.place][None, :])
        within = self.cov_func(left, None if Xs is None else right)
        return same * pt.outer(left_amplitude, right_amplitude) * within

    def diag(self, X: TensorLike) -> TensorVariable:
        X = as_tensor("X", X)
        inputs, amplitude = self._within(X)
        return amplitude**2 * self.cov_func(inputs, diag=True)

    def _sized_for(self, other: Any) -> ByGroup:
        """Return this kernel with an input_dim, unless it or `other` has one."""
        if isinstance(self, stock.Covariance) or isinstance(other, stock.Covariance):
            return self
        return self._with(self.cov_func, 1 + max(self.place, getattr(other, "place", 0)))

    def __add__(self, other: Any) -> Any:
        return stock.BaseCovariance.__add__(self._sized_for(other), other)

    def __mul__(self, other: Any) -> Any:
        inner = self.cov_func
        scalar = not isinstance(other, stock.BaseCovariance) and getattr(other, "ndim", 0) == 0
        if scalar and type(self) is ByGroup and type(inner) is stock.Constant:
            return self._with(stock.Constant(inner.c * other))
        return stock.BaseCovariance.__mul__(self._sized_for(other), other)


class SizedByGroup(ByGroup, stock.Covariance):
    """What `ByGroup` returns when the number of columns is known."""


def positions(groups: TensorVariable, keys: Sequence[float] | None) -> TensorVariable:
    """Return each group's place among `keys`, or their number if it is not one of them."""
    if keys is None:
        return groups
    order = np.argsort(keys)
    ordered = pt.constant(np.asarray(keys, float)[order])
    nearest = pt.minimum(pt.searchsorted(ordered, groups), len(order) - 1)
    return pt.switch(pt.eq(ordered[nearest], groups), pt.constant(order)[nearest], len(order))


def value_of_group(values: TensorVariable, groups: TensorVariable) -> TensorVariable:
    """Return `values[groups]`, with NaN where a group is not a position in `values`."""
    position = pt.clip(groups, 0, values.shape[0] - 1).astype("int64")
    return nan_unless(pt.eq(position, groups), values[position])


def value_by_label(
    X: TensorLike,
    values: TensorVariable,
    spare: TensorVariable,
    column: int,
    keys: Sequence[float] | None,
) -> TensorVariable:
    """Return the value of each row's group, and `spare` for a group that has none."""
    groups = pt.minimum(positions(as_tensor("X", X)[:, column], keys), values.shape[0])
    return value_of_group(pt.concatenate([values, spare]), groups)


def _by_group(name: str, value: TensorLike, or_equal: bool) -> TensorVariable | None:
    if value is None:
        return None
    vector = parameter(name, value, or_equal=or_equal, max_ndim=1)
    if vector.ndim != 1:
        raise ValueError(
            f"{name} is a scalar. Pass one value for each group, or put a common value in cov_func."
        )
    return vector
