"""Tries users' functions on a few rows, to learn what they can say about new inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.gp import mean as stock
from pymc.gp.mean import Mean
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.cov.feature_map import OTHER_ROWS, rows_agree
from pmgp.cov.group_means import GroupMeans
from pmgp.cov.offset import Offset
from pmgp.graphs.tensors import as_tensor
from pmgp.graphs.typical import TrialValues
from pmgp.structure.structure import Structure
from pmgp.structure.views import Pairs, Rows, on_floats

Array = np.ndarray
# A slot, or "mean_func" with a place among the mean's summands.
type Key = int | tuple[str, int]

_TRIAL_ROWS = 7


def mean_summands(mean_func: Mean) -> tuple[Mean, ...]:
    """Return the mean functions that add up to this one, without any `Zero`."""
    if type(mean_func) is stock.Add:
        return mean_summands(mean_func.m1) + mean_summands(mean_func.m2)
    return () if type(mean_func) is stock.Zero else (mean_func,)


def mean_at(means: Sequence[Mean], X: TensorLike) -> TensorVariable:
    """Return the sum of `means` at X, as a matrix that broadcasts against (replicates, rows)."""
    # A constant stays one number, so that the solvers need no gradient for each row.
    parts = [
        as_tensor(
            "mean_func",
            mean.c if type(mean) is stock.Constant and is_stock(mean) else on_floats(mean, X),
        )
        for mean in means
    ]
    parts = [pt.atleast_2d(p) if p.ndim < 2 else p.reshape((-1, X.shape[0])) for p in parts]
    return sum(parts[1:], parts[0]) if parts else pt.constant(np.zeros((1, 1)))


def is_stock(mean: Mean) -> bool:
    """Whether it is one of the stock means with no value for each row, which need no trial."""
    if type(mean) is stock.Prod:
        return is_stock(mean.m1) and is_stock(mean.m2)
    if type(mean) is stock.Linear:
        return as_tensor("mean_func", mean.b).ndim == 0
    if type(mean) in (GroupMeans, Offset):
        return True
    return type(mean) is stock.Constant and as_tensor("mean_func", mean.c).ndim == 0


def trial_rows(X: Array) -> Array:
    """Return a few rows that span the data, but never as many as the data have."""
    order = np.argsort(X[:: len(X) // 1000 + 1, 0], kind="stable") * (len(X) // 1000 + 1)
    count = _TRIAL_ROWS - (len(X) == _TRIAL_ROWS)
    return X[order[np.linspace(0, len(order) - 1, count).round().astype(int)]]


def graph_makers(
    structure: Structure, means: Sequence[Mean], anchor: Array
) -> dict[Key, Callable[[Array], TensorVariable]]:
    """Return, for each mean and each slot that goes by input, its graph with a row for each."""
    makers: dict[Key, Callable[[Array], TensorVariable]] = {
        ("mean_func", place): partial(_mean_by_row, mean) for place, mean in enumerate(means)
    }
    for slot, recipe in enumerate(structure.recipes):
        if isinstance(recipe, Rows):
            makers[slot] = partial(recipe, anchor=anchor)
        elif isinstance(recipe, Pairs):
            makers[slot] = partial(_pairs_by_row, recipe, anchor)
    return makers


def _pairs_by_row(recipe: Pairs, anchor: Array, X: Array) -> TensorVariable:
    """Return each row's covariance with a few fixed inputs, and its variance."""
    variances = recipe(X, None, anchor, diag=True)
    return pt.concatenate([recipe(X, anchor[:3], anchor), variances[:, None]], axis=1)


def _mean_by_row(mean: Mean, X: Array) -> TensorVariable:
    return mean_at([mean], X).T + pt.zeros((X.shape[0], 1))


def value_at(maker: Callable[[Array], TensorVariable], X: Array, values: TrialValues) -> Array:
    with np.errstate(all="ignore"):
        return values.evaluate(maker(X.copy()))


class UserFunctions:
    """The means and kernels that a user wrote, with what they gave on the trial rows.

    One that fails on fewer rows than the data have holds a value for each row of the data, as a
    known covariance matrix does. It is `positional`: fit for the data, and for nothing else.
    """

    def __init__(
        self, structure: Structure, means: Sequence[Mean], X: Array, values: TrialValues
    ) -> None:
        self.structure, self.means, self.rows = structure, means, trial_rows(X)
        self.makers = {
            key: maker
            for key, maker in graph_makers(structure, means, self.rows).items()
            if not self._is_known(key)
        }
        self.values = values
        self._traced: dict[Key, bool] = {}
        self.results = {key: self._try(key, self.rows) for key in self.makers}
        self.positional = {key for key, result in self.results.items() if result is None}
        for key in self.makers.keys() - self.positional:
            if self._treats_rows_alone(key):
                continue
            if key not in (*structure.opaque_slots, *structure.noise_slots):
                raise ValueError(OTHER_ROWS.format(name=self.name(key)))
            self.positional.add(key)

    def _is_known(self, key: Key) -> bool:
        if isinstance(key, int):
            return not self.structure.recipes[key].is_users
        return is_stock(self.means[key[1]])

    def name(self, key: Key) -> str:
        return self.structure.name_of(key) if isinstance(key, int) else key[0]

    def _try(self, key: Key, rows: Array) -> Array | None:
        try:
            result = value_at(self.makers[key], rows, self.values)
        except Exception:  # The code is the user's, and it was written for other rows.
            return None
        return result if len(result) == len(rows) else None

    def _treats_rows_alone(self, key: Key) -> bool:
        whole: Any = self.results[key]
        return all(
            rows_agree(whole, places, self._try(key, self.rows[places]))
            for places in ([0, 0], [-1, -1], [4, 2, 3, 1])
        )

    def check_unchanged(self) -> None:
        """Refuse to go on if a function reads something that could not be copied, and it moved."""
        for key in self.makers.keys() - self.positional:
            whole: Any = self.results[key]
            if not rows_agree(whole, slice(None), self._try(key, self.rows)):
                raise ValueError(
                    f"{self.name(key)} gives other values than when the GP met its data, so "
                    "something that it reads has changed. Restore that, or build the GP again."
                )

    def traces(self, means: Sequence[Mean] = (), slots: Sequence[int] = ()) -> bool:
        """Whether these give on a tensor what they give on an array. NumPy code seldom does."""
        own = [i for i, mean in enumerate(self.means) if any(mean is each for each in means)]
        keys: list[Key] = [*slots, *(("mean_func", place) for place in own)]
        for key in self.makers.keys() & keys - self._traced.keys():
            tensor = pytensor.shared(self.rows.astype(float), shape=(None, self.rows.shape[1]))
            try:
                traced = self.values.evaluate(self.makers[key](tensor))
            except Exception:  # As in `_try`.
                traced = None
            whole = self.results[key]
            self._traced[key] = whole is not None and rows_agree(whole, slice(None), traced)
        return all(self._traced.get(key, True) for key in keys)

    def blank_slots(self, with_noise: bool = True) -> list[int]:
        """Return the slots that have no value at new inputs, or are not needed there."""
        noise = self.structure.noise_slots
        return [
            slot
            for slot in sorted({*self.structure.opaque_slots, *noise})
            if slot in self.positional or (slot in noise and not with_noise)
        ]

    def check_predicts(self, slots: Any, means: Sequence[Mean], at_the_data: bool) -> None:
        """Refuse new inputs if these slots or means, or any mapped slot, are positional."""
        for key in self.positional:
            if key in self.blank_slots():
                needed = key in slots
            else:
                used = isinstance(key, int) or any(self.means[key[1]] is each for each in means)
                needed = used and not at_the_data
            if needed:
                raise ValueError(
                    f"{self.name(key)} holds values for the rows of X, or depends on all of them, "
                    "which says nothing about new inputs. To predict, write it as a function of "
                    "each input alone."
                )
