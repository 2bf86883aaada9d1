"""Turns inputs that hold tensors into one symbolic matrix with all the columns of X."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pmgp.binding.regression import tensor_table
from pmgp.data.tables import holds_tensor
from pmgp.graphs.tensors import as_tensor
from pmgp.posterior import results
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict import new_inputs
from pmgp.posterior.quantity import Quantity
from pmgp.posterior.terms import group_labels
from pmgp.posterior.terms.parts import columns_of


def encode(fit: Fit, quantity: Quantity, X: Any) -> TensorVariable:
    """Return X as a matrix (m, p). Whatever is not symbolic is read as `predict` reads it."""
    if not holds_tensor(X):
        return pt.constant(new_inputs.encode(fit, [quantity], X).values.astype(float))
    given = X if isinstance(X, Mapping) else _by_column(fit, quantity, _stacked(X))
    columns, shown = fit.regression.encoding.columns, results.data_coordinates(fit)
    known = {key: values for key, values in given.items() if not holds_tensor(values)}
    count = max((len(each) for each in known.values() if np.ndim(each)), default=1)
    trial = {key: x if np.ndim(x) else pd.Series([x] * count) for key, x in known.items()}
    symbolic = {}
    for key in (each for each in given if each not in known):
        column = columns[place := group_labels.position(fit, "A key of X", key)]
        if column.kind == "labels":
            raise ValueError(
                f"Column {column.name!r} holds labels, which a tensor cannot. Pass X as a dict of "
                "columns with labels in that one, or choose a group first with post.group(label)."
            )
        symbolic[place] = pt.atleast_1d(as_tensor(f"X[{key!r}]", _stacked(given[key])))
        if symbolic[place].ndim > 1:
            raise ValueError(f"X[{key!r}] is a matrix. Pass one value, or one for each row.")
        # A value of the data stands in for it, so that the other columns can be checked.
        own = fit.inputs[:, place] if column.kind == "numbers" else shown[column.coordinate]
        trial[key] = own[np.zeros(count, int)]
    values = new_inputs.encode(fit, [quantity], trial).values.astype(float)
    every = (symbolic.get(place, pt.constant(each)) for place, each in enumerate(values.T))
    return pt.stack(pt.broadcast_arrays(*every), axis=1)


def _stacked(values: Any) -> TensorVariable:
    """Return one tensor for nested lists of tensors and numbers."""
    if isinstance(values, Variable):
        return values
    if not holds_tensor(values):
        return as_tensor("X", values)
    return pt.stack([_stacked(each) for each in values])


def _by_column(fit: Fit, quantity: Quantity, X: TensorVariable) -> dict[str, Variable]:
    """Name a tensor's columns. As in `predict`, it may leave out those that have no effect."""
    columns, chosen = fit.regression.encoding.columns, set(quantity.settings[0][1])
    every, read = set(range(len(columns))), set(columns_of(fit.regression, quantity)) - chosen
    groups = set(group_labels.group_columns(fit))
    absent = groups - read if quantity.new_groups is None else groups
    choices = {len(x): sorted(x) for x in (read - absent, every - chosen - absent, every) if x}
    if X.ndim < 2:
        X = pt.atleast_1d(X)[:, None] if 1 in choices else pt.atleast_2d(X)
    width, names = X.type.shape[1], None
    if isinstance(X, SharedVariable) and X.ndim == 2:
        table = tensor_table("X", X, new_inputs.model_of(fit, X), X.get_value())
        width, names = len(table.columns), table.names if fit.regression.encoding.named else None
    width = len(columns) if width is None else width
    if X.ndim != 2 or not (names or width in choices):
        raise ValueError(
            f"X has shape {X.type.shape}. Pass one row for each point, with the columns "
            f"{[each.name for each in columns]}, or a dict of columns by name."
        )
    X, known = pt.specify_shape(X, (None, width)), {each.name for each in columns}
    names = names or [columns[place].name for place in choices[width]]
    return {str(name): X[:, i] for i, name in enumerate(names) if str(name) in known}
