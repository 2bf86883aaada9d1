"""Covariances between derivatives of f, from exact Taylor series of each leaf."""

from __future__ import annotations

import math

import numpy as np

from pmgp.algebra import taylor
from pmgp.algebra.form import KernelTerm, leaves_of
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.pairs import PairList
from pmgp.algebra.points import Points, factorials

Array = np.ndarray


def smoothness(leaf: Leaf, points: Points, column: int) -> float:
    """Return how many mean-square derivatives along `column` the leaf is known to have."""
    return leaf.smoothness(points) if column in leaf.columns else math.inf


def derivative_covariance(
    terms: tuple[KernelTerm, ...], left: Points, right: Points, pairs: PairList
) -> Array:
    """Return the covariance of each pair, where rows stand for derivatives."""
    i, j = pairs.indices()
    shape = (left.order + 1, right.order + 1, pairs.size)
    column = left.column if left.order else right.column
    series = {}
    for leaf in leaves_of(terms):
        if column in leaf.columns:
            series[leaf] = leaf.expand(right, _end(left, leaf)[:, i], _end(right, leaf)[:, j])
        else:
            series[leaf] = taylor.constant(leaf.evaluate(left, right, pairs)[0], shape)
    total = np.zeros(shape)
    for term in terms:
        product = taylor.constant(right.scale(term), shape)
        for leaf in term.leaves:
            product = taylor.times(product, series[leaf])
        total += product
    a, b = (
        np.zeros_like(rows) if points.orders is None else points.orders[rows]
        for points, rows in ((left, i), (right, j))
    )
    return total[a, b, np.arange(pairs.size)] * factorials(a) * factorials(b)


def _end(points: Points, leaf: Leaf) -> Array:
    if (leaf, "series") not in points.memo:
        points.memo[leaf, "series"] = points.series(leaf)
    return points.memo[leaf, "series"]
