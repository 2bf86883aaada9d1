"""Matches labels by value: of groups, of rows, and of a variable's dimensions."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from pmgp.data.tables import is_counted, kind_of

Array = np.ndarray


def label_index(labels: Iterable[Hashable]) -> pd.Index:
    """Return labels in the plainest index that holds them. A tuple stays one label."""
    if getattr(getattr(labels, "dtype", None), "kind", "O") in "biuf":
        return pd.Index(np.asarray(labels))
    labels = list(labels)
    index = pd.Index(labels, tupleize_cols=False)
    # Long integers beside a float would be rounded into each other.
    return index if index.tolist() == labels else pd.Index(labels, object, tupleize_cols=False)


def seen_labels(column: pd.Series) -> pd.Index:
    """Return the labels in a column: in the order of its categories, or else sorted."""
    if column.dtype == "category":
        return label_index(column.cat.remove_unused_categories().cat.categories)
    return label_index(pd.factorize(column, sort=True)[1])


def label_array(labels: Any) -> Any:
    """Return labels in a dtype that NetCDF can hold. `places_of` finds them again."""
    index = label_index(labels)
    if index.dtype.kind in "biufmM":
        return index.to_numpy(copy=True) if getattr(index, "tz", None) is None else _texts(index)
    return _texts(index)


def _texts(labels: pd.Index) -> Array:
    return np.array([str(each) for each in labels])


def places_of(wanted: pd.Index, labels: pd.Index) -> Array:
    """Return the place of each wanted label among the distinct `labels`, or −1."""
    alike = wanted.dtype == labels.dtype
    places = (labels if alike else labels.astype(object)).get_indexer(
        wanted if alike else wanted.astype(object)
    )
    if (places < 0).any() and labels.dtype.kind not in "biuf" and kind_of(labels) != "string":
        # Results and traces hold such labels as text.
        texts = pd.Index(_texts(labels))
        if texts.is_unique:
            places[places < 0] = texts.get_indexer(_texts(wanted[places < 0]))
    return places


def covers(labels: pd.Index, wanted: pd.Index) -> bool:
    """Whether `labels` are distinct, and include all that are `wanted`."""
    return labels.is_unique and bool(np.all(places_of(wanted, labels) >= 0))


def same_labels(first: pd.Index, second: pd.Index) -> bool:
    return len(first) == len(second) and (first.equals(second) or list(first) == list(second))


def some_of(labels: Iterable[Hashable]) -> str:
    """Return the first few labels, for a message."""
    listed = pd.Index(labels, tupleize_cols=False)[:7].tolist()
    return ", ".join(map(repr, listed[:6])) + (", …" if len(listed) > 6 else "")


def row_labels(values: Any, replicates: bool = False) -> pd.Index | None:
    """Return the labels of the rows, if any. With `replicates`, rows run along the last axis."""
    across = replicates and getattr(values, "ndim", 1) == 2 and values.shape[1] > 1
    if isinstance(values, pd.Series | pd.DataFrame):
        if across:
            return None if is_counted(values.columns) else values.columns
        return values.index
    if isinstance(values, xr.DataArray | xr.Dataset) and values.dims:
        dims = list(values.dims)
        if isinstance(values, xr.Dataset) and len(dims) > 1:
            return None
        return values.indexes.get(dims[across])
    if isinstance(values, Mapping):
        found = {str(key): row_labels(each) for key, each in values.items()}
        return common_rows(found)
    if replicates and isinstance(values, list | tuple) and values and hasattr(values[0], "shape"):
        return common_rows({f"replicate {i}": row_labels(each) for i, each in enumerate(values)})
    return None


def common_rows(labels: Mapping[str, pd.Index | None]) -> pd.Index | None:
    """Return the row labels that the named arguments share, and refuse any that differ.

    One value stands for every row, and lengths that differ have an error of their own.
    """
    labelled = {name: each for name, each in labels.items() if each is not None}
    for (first, ours), (second, theirs) in combinations(labelled.items(), 2):
        if len(ours) == len(theirs) and not same_labels(ours, theirs):
            shuffled = ours.isin(theirs).all()
            raise ValueError(
                f"{first} and {second} have "
                + ("the same index in different orders" if shuffled else "different row labels")
                + f" ({some_of(ours)} against {some_of(theirs)}), so their rows may not belong "
                f"together. Take both from one table, or pass {second}.to_numpy() if the rows are "
                "in the right order."
            )
    return next(iter(labelled.values()), None)


def by_rows(name: str, values: Any, rows: pd.Index | None) -> Any:
    """Return values for the rows of the data in the data's order, if both have labels."""
    own = row_labels(values)
    if own is None or rows is None or same_labels(own, rows):
        return values
    if not covers(own, rows):
        raise ValueError(
            f"{name} has the row labels {some_of(own)}, but the data have {some_of(rows)}. Take it "
            f"from the same table, or pass {name}.to_numpy() if its rows are in the right order."
        )
    places = places_of(rows, own)
    return values[places] if isinstance(values, xr.DataArray) else values.iloc[places]


def axis_labels(model: pm.Model | None, variable: Variable) -> list[pd.Index | None]:
    """Return the coordinates of each axis of one of the model's variables, where it has them."""
    dims, coords = dims_of(model, variable), {} if model is None else model.coords
    labels = [None if coords.get(dim) is None else label_index(coords[dim]) for dim in dims]
    return labels + [None] * (getattr(variable, "ndim", 0) - len(dims))


def dims_of(model: pm.Model | None, variable: Variable) -> tuple[str | None, ...]:
    if model is None or model.named_vars.get(variable.name) is not variable:
        return ()
    return tuple(model.named_vars_to_dims.get(variable.name) or ())
