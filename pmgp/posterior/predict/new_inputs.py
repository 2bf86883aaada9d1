"""Turns `Xnew` into numbers, filling in the columns that it may leave out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable

from pmgp.algebra.form import leaves_of
from pmgp.binding.functions import mean_at
from pmgp.binding.regression import tensor_table
from pmgp.cov import ByGroup
from pmgp.cov.columns import group_means, reads_any_column
from pmgp.data.aliases import TableLike
from pmgp.data.columns import Inputs
from pmgp.data.tables import holds_tensor
from pmgp.graphs.evaluator import Evaluator, is_random, unknowns
from pmgp.posterior.fit import Fit
from pmgp.posterior.quantity import Quantity, check_predicts
from pmgp.posterior.terms.group_labels import group_columns, known_groups, unknown_group
from pmgp.posterior.terms.parts import columns_of
from pmgp.structure.structure import Grouping

Array = np.ndarray

_FOR_TENSORS = "Pass numbers, or for use in a model or an optimiser, call post.as_tensor(X)."


def encode(fit: Fit, quantities: Sequence[Quantity], Xnew: TableLike) -> Inputs:
    """Encode new inputs, which may leave out a group column that is set or has no effect."""
    shared, active = quantities[0], _columns_read(fit, quantities)
    chosen_groups, columns = dict(shared.settings[0][1]), group_columns(fit)
    unused = {
        c: known_groups(fit, c)[0][0] for c in columns if c not in active and c not in chosen_groups
    }
    new_groups = (
        {} if shared.new_groups is None else {c: _code_for_new_group(fit, c) for c in columns}
    )
    encoding = fit.regression.encoding
    if not isinstance(Xnew, Variable) and holds_tensor(Xnew):
        raise TypeError(f"Xnew holds a tensor. {_FOR_TENSORS}")
    if isinstance(Xnew, Variable):
        Xnew = tensor_table("Xnew", Xnew, model_of(fit, Xnew), current_value("Xnew", Xnew, fit))
    inputs = _with_own_columns(fit, quantities, Xnew, new_groups | unused | chosen_groups)
    check_predicts(fit.regression, quantities, inputs.values)
    for column in (unused | new_groups).keys() - chosen_groups:
        own = encoding.columns[column]
        if own.coordinate in inputs.coordinates:
            continue
        if own.covariate and column not in unused:
            raise ValueError(f"Xnew lacks the column {own.name!r}, which cov_func reads. Add it.")
        _check_mean_ignores(fit, quantities, inputs.values, column)
    means = group_means(mean for each in quantities for mean in each.means)
    for grouping in fit.structure.groupings:
        if grouping.column not in chosen_groups:
            needed = "mean" not in grouping.values or any(
                x.groups is grouping.kernel for x in means
            )
            _check_groups(fit, shared, grouping, inputs, needed and grouping.column in active)
    hidden = {encoding.columns[column].coordinate for column in chosen_groups}
    return Inputs(inputs.values, {k: v for k, v in inputs.coordinates.items() if k not in hidden})


def model_of(fit: Fit, Xnew: Variable) -> pm.Model | None:
    """Return the model that knows the names of a `pm.Data`'s columns, if they matter."""
    models = fit.regression.model, pm.Model.get_context(error_if_none=False)
    owners = [x for x in models if x is not None and x.named_vars.get(Xnew.name) is Xnew]
    encoding, is_data = fit.regression.encoding, isinstance(Xnew, SharedVariable) and Xnew.name
    if is_data and not owners and encoding.named and Xnew.ndim == 2 and encoding.columns[1:]:
        raise ValueError(
            f"Xnew is {Xnew.name!r}, from a model that this posterior does not know, so its "
            "columns have no names. Call this inside `with model:`, or pass a DataFrame."
        )
    return owners[0] if owners else fit.regression.model


def current_value(name: str, tensor: Variable, fit: Fit) -> Array:
    """Return a tensor's value now. It may depend on hyperparameters only if they are fixed."""
    values = {each: value for each, value in fit.draws.fixed.items() if each.owner is not None}
    if missing := unknowns([tensor], values):
        kind = "random variable" if is_random(missing[0]) else "symbolic input"
        raise ValueError(f"{name} depends on the {kind} {missing[0]}. {_FOR_TENSORS}")
    return Evaluator([tensor], values)()[0]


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


def _columns_read(fit: Fit, quantities: Sequence[Quantity]) -> set[int]:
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


def _count_of_values(fit: Fit, grouping: Grouping) -> int:
    return len(Evaluator([*grouping.indexed.values()], fit.draws.fixed, fit.draws.drawn)(0)[0])


def _code_for_new_group(fit: Fit, column: int) -> float:
    sizes = [
        _count_of_values(fit, each)
        for each in fit.structure.groupings
        if each.column == column and each.values
    ]
    return max([known_groups(fit, column)[0].max() + 1, *sizes])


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
        raise unknown_group(fit, grouping.column, shown[unseen][0].item())
    if column.labels is None and grouping.values:
        unseen = codes >= _count_of_values(fit, grouping)
    if active and unseen.any():
        given = quantity.new_groups or {}
        if absent := [name for name in grouping.values if (grouping.kernel, name) not in given]:
            raise ValueError(
                f"Each group has its own {' and '.join(absent)}, and a new one has none. Pass "
                f"post.new_group({', '.join(name + '=...' for name in absent)})."
            )
