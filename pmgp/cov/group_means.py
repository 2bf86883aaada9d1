"""A mean function with one value for each group."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from pymc.gp.cov import Constant
from pymc.gp.mean import Mean
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.cov.arguments import parameter
from pmgp.cov.by_group import ByGroup, value_by_label
from pmgp.cov.term import column_keys


class GroupMeans(Mean):
    """A mean for each group, matched to a column's labels.

    Parameters
    ----------
    values
        One value for each group, fixed or random. A dict, a Series, a DataArray or a variable with
        `dims` is matched by its labels.
    column
        The name or the place of the column of `X` that holds the groups.
    labels
        The groups in the order of `values`, as in `pmgp.cov.ByGroup`.

    Examples
    --------
    >>> import pandas as pd, pymc as pm, pmgp
    >>> curve = pmgp.cov.Term(pm.gp.cov.Matern32(1, ls=1.0), "day")
    >>> gp = pmgp.ConjugateGP(mean_func=GroupMeans({"b": 10, "a": 0}, "site"), cov_func=curve)
    >>> post = gp.condition(pd.DataFrame({"day": [0, 1], "site": ["a", "b"]}), [0, 10], 0.1)
    >>> post.predict({"day": [5, 5], "site": ["b", "a"]})["mean"].values.tolist()
    [10.0, 0.0]
    """

    # The arguments of `value_by_label`, in the column's order. A GP sets them on its own copy.
    lookup: tuple[Any, ...] | None = None

    def __init__(
        self, values: TensorLike, column: int | str, labels: Sequence[Hashable] | None = None
    ) -> None:
        super().__init__()
        [column] = column_keys("column", [column])
        # A ByGroup matches labels to groups, here as it does for its amplitudes.
        self.groups = ByGroup(Constant(1.0), column, labels=labels)
        ordered = self.groups.without_labels("mean", values)
        self.values = parameter("values", ordered, above=-np.inf, max_ndim=1)
        if self.values.ndim != 1:
            raise ValueError(
                "values is a scalar. Pass one value for each group, or use pm.gp.mean.Constant."
            )

    def __call__(self, X: TensorLike) -> TensorVariable:
        if self.lookup is None:
            raise ValueError(
                "GroupMeans learns its column's labels from a GP's data. Pass it as mean_func to "
                "one of pmgp's GPs."
            )
        return value_by_label(X, *self.lookup)
