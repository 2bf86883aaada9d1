"""Kernels on named columns."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pymc.gp.cov import BaseCovariance, Covariance
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.graphs.internals import with_exact_distances
from pmgp.graphs.tensors import as_tensor

type ColumnKey = str | int


class Term(Covariance):
    """A kernel on named columns of `X`, under a name.

    Terms on different columns add and multiply, with no `active_dims`. `X` may have other columns,
    which are ignored. The solver is the one that the same kernels would get without names.

    Parameters
    ----------
    cov_func
        Any covariance function, with an `input_dim` that counts only `columns`.
    columns
        A column's name or place, or a list of them. None leaves `cov_func` to read what it would.
    name
        What `post.component`, `post.summary` and `plot_effects` call it; by default, its columns.
        It covers the whole summand, amplitude included, and a product of terms is `"a:b"`.

    Examples
    --------
    >>> import pandas as pd, pymc as pm, pmgp
    >>> days = pd.DataFrame({"temp": [12, 20, 31], "wind": [9, 2, 5], "note": ["a", "b", None]})
    >>> temp = 4 * Term(pm.gp.cov.Matern52(1, ls=10), "temp")
    >>> wind = Term(pm.gp.cov.Matern52(1, ls=5), "wind")
    >>> post = pmgp.ConjugateGP(cov_func=temp + wind).condition(days, [-1, 1, 2], sigma=0.3)
    >>> post.component("temp").predict({"temp": [25]})["mean"].values.round(2).tolist()
    [1.34]
    """

    # Where `columns` are in X. A GP sets it, on its own copy.
    places: tuple[int, ...] | None = None

    def __init__(
        self,
        cov_func: BaseCovariance,
        columns: ColumnKey | Sequence[ColumnKey] | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(cov_func, BaseCovariance):
            raise TypeError(f"cov_func is {cov_func!r}. Pass a PyMC covariance function.")
        if not isinstance(name, str | None) or name == "":
            raise TypeError(f"name is {name!r}. Pass some text, or leave it out.")
        if columns is None and name is None:
            raise ValueError("Term has neither columns nor a name. Pass one of them, or both.")
        # PyMC adds and multiplies only kernels of one input_dim, so every Term claims the same.
        super().__init__(1)
        self.cov_func, self.name = cov_func, name
        self.columns = None if columns is None else column_keys("columns", columns)
        if self.columns and getattr(cov_func, "input_dim", len(self.columns)) != len(self.columns):
            raise ValueError(
                f"columns is {self.columns}, but cov_func has input_dim={cov_func.input_dim}. "
                f"Inside a Term, input_dim counts only its own columns: pass {len(self.columns)}."
            )

    def _seen(self, X: TensorLike) -> TensorVariable:
        if X is None or self.columns is None:
            return X
        return take_columns(X, self.columns, self.places)

    def full(self, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
        return with_exact_distances(self.cov_func)(self._seen(X), self._seen(Xs))

    def diag(self, X: TensorLike) -> TensorVariable:
        return self.cov_func(self._seen(X), diag=True)


def column_keys(argument: str, columns: Any) -> list[ColumnKey]:
    """Return one name or place, or several, as a list."""
    keys = list(columns) if np.iterable(columns) and not isinstance(columns, str) else [columns]
    valid = (isinstance(key, str | numbers.Integral) and not isinstance(key, bool) for key in keys)
    if not keys or not all(valid) or len(set(keys)) < len(keys):
        raise ValueError(
            f"{argument} is {columns!r}. Pass a column's name or place, or a list of distinct ones."
        )
    return [str(key) if isinstance(key, str) else int(key) for key in keys]


def take_columns(
    X: TensorLike, keys: Sequence[ColumnKey], places: Sequence[int] | None
) -> TensorVariable:
    """Return some columns as a matrix: by their names in a frame, or else by their places."""
    if isinstance(X, pd.DataFrame) and set(keys) <= set(X.columns):
        return as_tensor("X", X[list(keys)].to_numpy())
    if places is None and any(isinstance(key, str) for key in keys):
        raise ValueError(
            f"The kernel reads the column(s) {list(keys)}, and X has none by those names. Pass a "
            "DataFrame that has them."
        )
    return as_tensor("X", X)[:, list(keys if places is None else places)]


class TakesNames:
    """Makes a kernel that is given names as `active_dims` a `Term` on those columns."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if not any(map(_holds_text, (*args, *kwargs.values()))):
            return super().__new__(cls)
        call = inspect.signature(cls.__init__).bind(None, *args, **kwargs)
        if not _holds_text(names := call.arguments.get("active_dims")):
            return super().__new__(cls)
        columns = column_keys("active_dims", names)
        call.arguments["active_dims"] = None
        if "input_dim" in call.arguments:
            call.arguments["input_dim"] = len(columns)
        return Term(cls(*call.args[1:], **call.kwargs), columns)


def _holds_text(value: object) -> bool:
    values = value if isinstance(value, list | tuple | pd.Index) else [value]
    return any(isinstance(each, str) for each in values)
