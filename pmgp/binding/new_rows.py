"""A regression with more rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.gp.cov import BaseCovariance, WhiteNoise
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pmgp.algebra.points import distinct
from pmgp.binding.binding import _observed, _rows_last
from pmgp.binding.groups import check_positions
from pmgp.binding.regression import Regression
from pmgp.cov import ByGroup
from pmgp.data.aliases import TableLike
from pmgp.data.columns import Encoding, Inputs
from pmgp.data.labels import common_rows, label_index, places_of, row_labels, some_of
from pmgp.data.observed import ObservedValues, warn_of_missing
from pmgp.data.tables import numbers
from pmgp.graphs.evaluator import unknowns
from pmgp.structure.reader import read

Array = np.ndarray

REFIT = "Fit the model again on all the rows."


def check_extends(regression: Regression) -> None:
    """Refuse a model that is tied to the rows that it has."""
    structure, functions = regression.structure, regression.functions
    functions.check_unchanged()
    for name, data in (("X", regression.X), ("y", regression.y)):
        if isinstance(data, Variable) and unknowns([data]):
            raise ValueError(f"{name} is random, so rows cannot be added to it. {REFIT}")
    tied = [functions.name(key) for key in functions.positional]
    tied += ["sigma"] * (not isinstance(structure.noise, BaseCovariance))
    tied += ["cov_func"] * structure.goes_by_row(range(len(structure.summands)))
    if tied:
        raise ValueError(
            f"{tied[0]} holds values for the rows of X, which say nothing about new rows. {REFIT}"
        )


def read_rows(
    regression: Regression, X: TableLike, y: ArrayLike, new_groups: bool
) -> tuple[Encoding, Inputs, Array, pd.Index | None]:
    """Return the encoding with any new groups, and the new inputs, observations and row labels."""
    for name, value in (("X", X), ("y", y)):
        if isinstance(value, Variable):
            raise TypeError(f"{name} is a tensor. Pass the new rows as numbers or as a table.")
    y = _rows_last(y, X)
    rows = common_rows({"X": row_labels(X), "y": row_labels(y, replicates=True)})
    encoding = _with_new_groups(regression, X, new_groups)
    inputs = encoding.encode("new X", X)
    check_positions(regression.structure, encoding, inputs.values)
    # Unlike the first rows, these may all be missing.
    values = numbers("y", y)
    _observed(np.where(np.isnan(values), 0.0, values), len(inputs.values), False)
    warn_of_missing(values)
    return encoding, inputs, values.reshape(-1, len(inputs.values)), rows


def _with_new_groups(regression: Regression, X: TableLike, allowed: bool) -> Encoding:
    encoding = regression.encoding
    given = encoding.match("new X", X) if regression.structure.groupings else {}
    for place, column in enumerate(encoding.columns):
        if column.labels is None:
            continue
        labels = label_index(given[place].dropna().unique())
        if not len(unseen := labels[places_of(labels, column.labels) < 0]):
            continue
        found = f"Column {column.name!r} of X has the new group(s) {some_of(unseen)}"
        groupings = [each for each in regression.structure.groupings if each.column == place]
        if any(each.indexed or not isinstance(each.kernel, ByGroup) for each in groupings):
            raise ValueError(f"{found}, and the model has values for each known one only. {REFIT}")
        if not allowed:
            raise ValueError(f"{found}. Check the spelling, or pass new_groups=True.")
        encoding = encoding.with_column(place, labels=label_index([*column.labels, *unseen]))
    return encoding


def refuse_repeats(
    columns: Sequence[tuple[Array, Array]], old_y: Array, y: Array, labels: pd.Index | None
) -> None:
    """Raise if a new row equals an old one in y and in each of these old and new `columns`."""
    is_repeat = ~np.isnan(y).all(axis=0)
    for before, after in zip(old_y, y, strict=True):
        rows = np.flatnonzero(np.isin(before, after))
        tables = [np.concatenate([old[rows], new]) for old, new in (*columns, (before, after))]
        codes, first = distinct(np.column_stack(tables).T, len(rows) + len(after))
        is_repeat &= (first[codes[len(rows) :]] < len(rows)) | np.isnan(after)
    if is_repeat.any():
        shown = np.flatnonzero(is_repeat) if labels is None else labels[is_repeat]
        raise ValueError(
            f"The posterior already has {is_repeat.sum():,} of the {len(is_repeat):,} new rows, "
            f"with the same inputs and y: {some_of(shown)}. Leave those out, or they would count "
            "twice. If they are new observations that happen to be equal, pass repeats=True."
        )


def noise_for_both(regression: Regression, old: int, sd: TensorVariable) -> TensorVariable:
    """Return the noise of `old` rows as it was, and then that of the new ones."""
    noise = regression.structure.noise
    if type(noise) is not WhiteNoise:
        raise ValueError(
            "sigma is a covariance function, which gives the new rows their noise. Leave out "
            "sigma_new."
        )
    if not old:
        return WhiteNoise(sd)
    earlier = pt.cast(pt.as_tensor(noise.sigma), "float64").ravel() * np.ones(old)
    return WhiteNoise(pt.concatenate([earlier, sd]))


def with_rows(
    regression: Regression,
    encoding: Encoding,
    inputs: Inputs,
    y: Array,
    rows: pd.Index | None,
    noise: TensorVariable | None = None,
) -> Regression:
    """Return the same model on these data, and with this noise if one is given."""
    structure, likelihood = regression.structure, regression.likelihood
    if noise is not None:
        structure = read(
            structure.cov_func, noise, structure.width, encoding, means=regression.means
        )
    inputs.values.flags.writeable = False
    y = y if regression.y.ndim == 2 else y[0]
    return replace(
        regression,
        structure=structure,
        X=inputs.values,
        y=pt.constant(y),
        encoding=encoding,
        coordinates=inputs.coordinates,
        rows=rows,
        likelihood=likelihood and replace(likelihood, values=ObservedValues(y)),
    )


def stacked(first: Inputs, second: Inputs) -> Inputs:
    coordinates: Mapping[str, Any] = {
        name: values.append(second.coordinates[name])
        if isinstance(values, pd.Index)
        else np.concatenate([values, second.coordinates[name]])
        for name, values in first.coordinates.items()
    }
    return Inputs(np.concatenate([first.values, second.values]), coordinates)
