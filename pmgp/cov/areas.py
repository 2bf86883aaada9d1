"""A field on areas, of which only the borders are known."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc.gp.cov import Covariance
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.cov.arguments import nan_unless, parameter
from pmgp.cov.by_group import positions
from pmgp.cov.term import ColumnKey, column_keys, take_columns
from pmgp.data.labels import label_index, places_of, seen_labels, some_of
from pmgp.data.tables import kind_of
from pmgp.graphs.interpreter import fixed_value
from pmgp.graphs.tensors import as_tensor
from pmgp.sparse.adjacency import Adjacency, adjacency_of


class Areas(Covariance):
    """The BYM2 model on a column of labels: a smooth part over the borders, and an independent one.

    ``f = √share · u + √(1 − share) · v``. Here v is standard normal in each area, and u is the
    intrinsic autoregression in which each area's mean is the average of its neighbours'. Each
    connected part of the map sums to zero in u, and is scaled to a typical variance of 1. An island
    is standard normal. The solver is exact and sparse.

    Parameters
    ----------
    edges
        The pairs of labels that touch: a list of pairs, or a table of two columns. Repeated and
        reversed pairs count once.
    column
        The name or the place of the column of `X` that holds the labels. As with a `Term`, other
        kernels in the sum name their columns too.
    share
        The spatial share of the variance, from 0 to 1. It may be random.
    labels
        Every area, islands and those without rows too. By default they are the column's, or its
        categories.

    Examples
    --------
    >>> borders = [("Fife", "Perth"), ("Perth", "Angus"), ("Angus", "Dundee")]
    >>> field = Areas(borders, "county", share=0.8, labels=["Angus", "Dundee", "Fife", "Perth"])
    >>> gp = pmgp.ConjugateGP(cov_func=field)
    >>> post = gp.condition({"county": ["Fife", "Angus"]}, [1, -1], sigma=0.3)
    >>> post.predict({"county": ["Dundee"]})["mean"].values.round(2).tolist()
    [-0.45]
    """

    # Where `column` is in X. A GP sets it, on its own copy.
    places: tuple[int, ...] | None = None

    def __init__(
        self,
        edges: Iterable[tuple[Hashable, Hashable]] | pd.DataFrame,
        column: ColumnKey,
        share: TensorLike = 1.0,
        labels: Iterable[Hashable] | None = None,
    ) -> None:
        super().__init__(1)
        if np.iterable(column) and not isinstance(column, str):
            raise ValueError(f"column is {column!r}. Pass one column's name or place.")
        [self.column], self.edges = column_keys("column", column), _pairs(edges)
        self.share = parameter("share", share, or_equal=True)
        if (fixed := fixed_value(self.share)) is not None and fixed > 1:
            raise ValueError(f"share is {fixed:g}. Pass a value from 0 to 1.")
        self.labels = None if labels is None else label_index(labels).tolist()
        if self.labels is not None:
            if len(set(self.labels)) < len(self.labels):
                raise ValueError("labels names an area twice. Pass each label once.")
            _require(self._ends(), self.labels, "edges has", "labels", "add it to labels")

    def _ends(self) -> pd.Index:
        return label_index([label for pair in self.edges for label in pair])

    def _codes(self, X: TensorLike) -> TensorVariable:
        """Return each row's area as a number: its label, or else its place in `labels`."""
        order = self._order()
        if order is None or not (isinstance(X, pd.DataFrame) and self.column in X):
            return take_columns(X, [self.column], self.places)[:, 0]
        given = label_index(X[self.column])
        _require(given, order, "X has", "labels", "add it to labels")
        return as_tensor("X", places_of(given, order))

    def _order(self) -> pd.Index | None:
        if kind_of(ends := self._ends()) == "numbers":
            return None
        return seen_labels(ends.to_series()) if self.labels is None else label_index(self.labels)

    def _covariance(self, first: TensorVariable, second: TensorVariable) -> TensorVariable:
        ends, order = self._ends(), self._order()
        codes = ends.to_numpy(float) if order is None else places_of(ends, order)
        adjacency, keys = adjacency_of(codes.reshape(-1, 2)), np.unique(codes)
        nodes = adjacency.nodes_of(keys)[0]
        smooth = pt.constant(np.pad(adjacency.covariance[np.ix_(nodes, nodes)], (0, 1)))
        i, j = (positions(each, keys.tolist()) for each in (first, second))
        share = nan_unless((self.share >= 0) & (self.share <= 1), self.share)
        return share * smooth[i, j] + pt.eq(first, second) * (1 - share * (i < len(keys)))

    def full(self, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
        codes = self._codes(X)
        return self._covariance(codes[:, None], (codes if Xs is None else self._codes(Xs))[None])

    def diag(self, X: TensorLike) -> TensorVariable:
        return self._covariance(*[self._codes(X)] * 2)


def settle_labels(kernel: Areas, column: pd.Series, name: str) -> None:
    """Give a GP's copy of the kernel its labels, and check them against a column of X."""
    seen = seen_labels(column.dropna())
    if kernel.labels is None:
        own = label_index(column.cat.categories) if column.dtype == "category" else seen
        fix = "list every area in labels=, or as a category, if some have no rows"
        _require(kernel._ends(), own, "edges has", name.replace("Column", "column", 1), fix)
        kernel.labels = own.tolist()
    _require(seen, kernel.labels, f"{name} has", "labels", "add it to labels")


def encoded(kernel: Areas, labels: pd.Index, codes: np.ndarray) -> Adjacency:
    """Return its map, with each of these labels as its code."""
    return adjacency_of(_coded_edges(kernel, labels, codes))


def numbered(kernel: Areas, labels: pd.Index, codes: np.ndarray) -> Areas:
    """Return the same kernel on one column that holds these labels' codes."""
    return Areas(_coded_edges(kernel, labels, codes), 0, kernel.share)


def _coded_edges(kernel: Areas, labels: pd.Index, codes: np.ndarray) -> np.ndarray:
    return codes[places_of(kernel._ends(), labels)].reshape(-1, 2)


def _pairs(edges: Iterable[tuple[Hashable, Hashable]] | pd.DataFrame) -> list[tuple[Hashable, ...]]:
    rows = edges.itertuples(index=False) if isinstance(edges, pd.DataFrame) else edges
    rows = edges.iter_rows() if hasattr(edges, "iter_rows") else rows  # polars
    try:
        listed = rows.tolist() if isinstance(rows, np.ndarray) else rows
        pairs = [() if isinstance(each, str) else tuple(each) for each in listed]
    except TypeError:
        pairs = []
    if not pairs or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            "edges must hold one or more pairs of labels, such as [('a', 'b'), ('b', 'c')]. For an "
            "adjacency matrix W, pass np.argwhere(W)."
        )
    for first, second in pairs:
        if first == second:
            raise ValueError(f"edges joins {first!r} to itself. Remove that pair.")
    return pairs


def _require(wanted: pd.Index, known: Iterable[Hashable], has: str, where: str, fix: str) -> None:
    if len(unknown := wanted[places_of(wanted, label_index(known)) < 0].unique()):
        raise ValueError(
            f"{has} the area(s) {some_of(unknown)}, which {where} does not. Check the spelling, or "
            f"{fix}."
        )
