"""Group columns at prediction time: which are known, which may be left out, and new ones."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from pymc.gp.cov import BaseCovariance
from pytensor.graph.basic import Variable

from pmgp.algebra.form import leaves_of
from pmgp.binding.functions import mean_at
from pmgp.binding.regression import tensor_table
from pmgp.cov import ByGroup
from pmgp.cov.columns import group_means, reads_any_column
from pmgp.data.aliases import TableLike
from pmgp.data.columns import Inputs
from pmgp.data.labels import label_array, label_index, places_of, some_of
from pmgp.data.tables import numbers
from pmgp.graphs.evaluator import Evaluator, unknowns
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict.noise import per_draw
from pmgp.posterior.quantity import Quantity, check_predicts
from pmgp.posterior.terms.parts import columns_of
from pmgp.structure.structure import Grouping

Array = np.ndarray


def group_columns(fit: Fit) -> list[int]:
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
    codes, labels = known_groups(fit, column)
    known = fit.regression.encoding.columns[column].labels
    [place] = places_of(label_index([label]), label_index(labels) if known is None else known)
    if place < 0:
        raise _unseen(fit, column, label)
    return codes[place]


def _unseen(fit: Fit, column: int, label: Hashable) -> ValueError:
    shown = some_of(known_groups(fit, column)[1])
    # A Coregion has no new outputs to offer.
    new = ", or ask for a new group with post.new_group()" * (column in group_columns(fit))
    return ValueError(
        f"{label!r} is not a group in column {fit.regression.encoding.columns[column].name!r}, "
        f"which has {shown}. Check its spelling{new}."
    )


def _size(fit: Fit, grouping: Grouping) -> int:
    return len(Evaluator([*grouping.indexed.values()], fit.draws.fixed, fit.draws.drawn)(0)[0])


def _fresh_code(fit: Fit, column: int) -> float:
    sizes = [
        _size(fit, each)
        for each in fit.structure.groupings
        if each.column == column and each.values
    ]
    return max([known_groups(fit, column)[0].max() + 1, *sizes])


def _active(fit: Fit, quantities: Sequence[Quantity]) -> set[int]:
    """Return the columns that the quantities' kernels and means by group read."""
    chosen = {summand for quantity in quantities for summand in quantity.summands}
    terms = tuple(term for term in fit.structure.form.terms if term.summand in chosen)
    whites = [
        leaf for white in fit.structure.whites if white.summand in chosen for leaf in white.leaves
    ]
    leaves = (*leaves_of(terms), *(leaf for leaf in whites if not leaf.splits_groups))
    by_group = group_means(mean for quantity in quantities for mean in quantity.means)
    return {column for leaf in leaves for column in leaf.columns} | {
        x.groups.place for x in by_group
    }


def _with_own_columns(
    fit: Fit, quantities: Sequence[Quantity], Xnew: TableLike, optional: Mapping[int, float]
) -> Inputs:
    """Encode new inputs in full, or else with only the columns that the quantities read."""
    encoding = fit.regression.encoding
    try:
        return encoding.encode("Xnew", Xnew, optional)
    except ValueError:
        read = {column for each in quantities for column in columns_of(fit.regression, each)}
        unread = set(range(len(encoding.columns))) - read - set(optional)
        if not unread:
            raise
    # The other terms are evaluated too, so they need inputs at which they are valid.
    stand_ins = {column: fit.inputs[0, column] for column in unread}
    return encoding.encode("Xnew", Xnew, {**optional, **stand_ins}, unread)


def encode(fit: Fit, quantities: Sequence[Quantity], Xnew: TableLike) -> Inputs:
    """Encode new inputs, which may leave out a group column that is set or has no effect."""
    shared, active = quantities[0], _active(fit, quantities)
    settled, columns = dict(shared.settings[0][1]), group_columns(fit)
    idle = {c: known_groups(fit, c)[0][0] for c in columns if c not in active and c not in settled}
    fresh = {} if shared.new_groups is None else {c: _fresh_code(fit, c) for c in columns}
    encoding = fit.regression.encoding
    if isinstance(Xnew, Variable):
        Xnew = tensor_table("Xnew", Xnew, fit.regression.model, current_value("Xnew", Xnew, fit))
    inputs = _with_own_columns(fit, quantities, Xnew, fresh | idle | settled)
    check_predicts(fit.regression, quantities, inputs.values)
    for column in (idle | fresh).keys() - settled:
        own = encoding.columns[column]
        if own.coordinate in inputs.coordinates:
            continue
        if own.covariate and column not in idle:
            raise ValueError(f"Xnew lacks the column {own.name!r}, which cov_func reads. Add it.")
        _check_mean_ignores(fit, quantities, inputs.values, column)
    means = group_means(mean for each in quantities for mean in each.means)
    for grouping in fit.structure.groupings:
        if grouping.column not in settled:
            needed = "mean" not in grouping.values or any(
                x.groups is grouping.kernel for x in means
            )
            _check_groups(fit, shared, grouping, inputs, needed and grouping.column in active)
    hidden = {encoding.columns[column].coordinate for column in settled}
    return Inputs(inputs.values, {k: v for k, v in inputs.coordinates.items() if k not in hidden})


def current_value(name: str, tensor: Variable, fit: Fit) -> Array:
    """Return a tensor's value now. It may depend on hyperparameters only if they are fixed."""
    values = {each: value for each, value in fit.draws.fixed.items() if each.owner is not None}
    if missing := unknowns([tensor], values):
        raise ValueError(f"{name} depends on the random variable {missing[0]}. Pass numbers.")
    return Evaluator([tensor], values)()[0]


def _check_mean_ignores(fit: Fit, quantities: Sequence[Quantity], X: Array, column: int) -> None:
    codes, means = known_groups(fit, column)[0], [m for each in quantities for m in each.means]
    means = [mean for mean in means if reads_any_column([mean])]
    probe = np.tile(X[-1], (len(codes), 1))
    probe[:, column] = codes
    if np.ptp(
        Evaluator([mean_at(means, probe)], fit.draws.fixed, fit.draws.drawn)(0)[0], axis=1
    ).any():
        name = fit.regression.encoding.columns[column].name
        raise ValueError(f"Xnew lacks the column {name!r}, which mean_func reads. Add it.")


def _check_groups(
    fit: Fit, quantity: Quantity, grouping: Grouping, inputs: Inputs, active: bool
) -> None:
    column, codes = (
        fit.regression.encoding.columns[grouping.column],
        inputs.values[:, grouping.column],
    )
    unseen = column.unseen(codes)
    allowed = quantity.new_groups is not None and isinstance(grouping.kernel, ByGroup)
    if unseen.any() and not allowed:
        shown = inputs.coordinates[column.coordinate]
        raise _unseen(fit, grouping.column, shown[unseen][0].item())
    if column.labels is None and grouping.values:
        unseen = codes >= _size(fit, grouping)
    if active and unseen.any():
        given = quantity.new_groups or {}
        if absent := [name for name in grouping.values if (grouping.kernel, name) not in given]:
            raise ValueError(
                f"Each group has its own {' and '.join(absent)}, and a new one has none. Pass "
                f"post.new_group({', '.join(name + '=...' for name in absent)})."
            )


def spare_values(fit: Fit, given: Mapping[str, Any]) -> dict[tuple[Any, str], Array]:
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
