"""The columns that hold groups, their labels, and the hyperparameters of a new group."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from pymc.gp.cov import BaseCovariance

from pmgp.cov import ByGroup
from pmgp.data.labels import label_array, label_index, places_of, some_of
from pmgp.data.tables import numbers
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict.noise import per_draw
from pmgp.structure.structure import Grouping

Array = np.ndarray


def group_columns(fit: Fit) -> list[int]:
    """Return the places of the columns that a `ByGroup` splits on."""
    groupings = fit.structure.groupings
    return sorted({each.column for each in groupings if isinstance(each.kernel, ByGroup)})


def position(fit: Fit, name: str, column: int | str) -> int:
    """Return the place of a column that is given by its place or its name."""
    names = [each.name for each in fit.regression.encoding.columns]
    keys = [each.key for each in fit.regression.encoding.columns]
    counts = isinstance(column, int | np.integer) and -len(names) <= column < len(names)
    if column in keys and counts and keys.index(column) != int(column) % len(names):
        raise ValueError(
            f"{name} is {column!r}, which is the name of one column and the place of another. "
            f"Pass the name as text: {str(column)!r}."
        )
    if column in keys or column in names or (str(column) in names and not counts):
        return names.index(str(column))
    if counts:
        return int(column) % len(names)
    raise ValueError(
        f"{name} is {column!r}, but X has the columns {names}. Pass a name or a place."
    )


def require_groups(fit: Fit) -> None:
    if not group_columns(fit):
        raise ValueError("The model has no groups. Add a pmgp.cov.ByGroup term to cov_func.")


def group_column(fit: Fit, column: int | str | None) -> int:
    """Return the column of groups, or of a `Coregion`'s outputs, that is meant."""
    if not (columns := sorted(fit.structure.index_columns())):
        require_groups(fit)
    if column is None and group_columns(fit):
        columns = group_columns(fit)
    if column is None and len(columns) == 1:
        return columns[0]
    if column is None or position(fit, "column", column) not in columns:
        names = [fit.regression.encoding.columns[each].name for each in columns]
        raise ValueError(f"column is {column!r}, but the groups are in {names}. Pass one of those.")
    return position(fit, "column", column)


def known_groups(fit: Fit, column: int) -> tuple[Array, Array]:
    """Return the codes of a column's groups, and their labels."""
    own = fit.regression.encoding.columns[column]
    if own.labels is not None:
        return own.codes, label_array(own.labels)
    codes = np.unique(fit.first.points.values[0][:, column])
    codes = codes.astype(int) if np.array_equal(codes, codes.astype(int)) else codes
    return codes, codes


def code_of(fit: Fit, column: int, label: Hashable) -> float:
    """Return the number that a group's label is encoded as."""
    codes, labels = known_groups(fit, column)
    known = fit.regression.encoding.columns[column].labels
    [place] = places_of(label_index([label]), label_index(labels) if known is None else known)
    if place < 0:
        raise unknown_group(fit, column, label)
    return codes[place]


def unknown_group(fit: Fit, column: int, label: Hashable) -> ValueError:
    shown = some_of(known_groups(fit, column)[1])
    # A Coregion has no new outputs to offer.
    new = ", or ask for a new group with post.new_group()" * (column in group_columns(fit))
    return ValueError(
        f"{label!r} is not a group in column {fit.regression.encoding.columns[column].name!r}, "
        f"which has {shown}. Check its spelling{new}."
    )


def new_group_values(fit: Fit, given: Mapping[str, Any]) -> dict[tuple[Any, str], Array]:
    """Return a new group's hyperparameters, each with one row for every draw or for all."""
    spares = {}
    for name, value in given.items():
        owners = [each for each in fit.structure.groupings if name in each.values]
        given_for = (
            value.items() if isinstance(value, Mapping) else ((x.kernel, value) for x in owners)
        )
        by_kernel = {_own_kernel(fit, owners, kernel): each for kernel, each in given_for}
        kernels = {each.kernel for each in owners}
        if not kernels or not kernels >= set(by_kernel):
            raise ValueError(
                f"{name} was given for a term that has no {name} for each group. Leave it out."
            )
        if len(kernels) > 1 and not isinstance(value, Mapping):
            raise ValueError(f"Several ByGroup terms have their own {name}. Pass a dict by kernel.")
        for owner in (each for each in owners if each.kernel in by_kernel):
            spares[owner.kernel, name] = _by_draw(fit, name, by_kernel[owner.kernel])
    return spares


def _own_kernel(fit: Fit, owners: list[Grouping], kernel: BaseCovariance) -> BaseCovariance:
    """Return the posterior's copy of a `ByGroup`, or the same kernel if it has none."""
    kernel, kernels = fit.regression.copies.find(kernel), [each.kernel for each in owners]
    same = (each for each in kernels if fit.structure.same(each, kernel))
    return kernel if kernel in kernels else next(same, kernel)


def _by_draw(fit: Fit, name: str, value: Any) -> Array:
    values = per_draw(name, value, fit.draws) if np.ndim(value) else numbers(name, value)
    kind, least = ("finite", -np.inf) if name == "mean" else ("positive", 0)
    if values.shape[1:] not in ((), (1,)) or not np.all(np.isfinite(values) & (values > least)):
        raise ValueError(
            f"{name} must be one {kind} number, or one for each (chain, draw): {fit.draws.shape}."
        )
    return values.reshape(-1, 1)
