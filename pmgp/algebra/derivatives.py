"""Covariances between derivatives of f, from exact Taylor series of each leaf."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from pmgp.algebra import taylor
from pmgp.algebra.atoms import elapsed
from pmgp.algebra.form import Kind, Leaf, Term, leaves_of
from pmgp.algebra.pairs import PairList, evaluate, oscillate, parameter, shape_of
from pmgp.algebra.points import Points, factorials
from pmgp.algebra.profiles import profile_derivative

Array = np.ndarray


def smoothness(leaf: Leaf, points: Points, column: int) -> float:
    """Return how many mean-square derivatives along `column` the leaf is known to have."""
    if column not in leaf.columns:
        return math.inf
    if leaf.kind is Kind.BESSEL:
        return math.ceil(shape_of(points, leaf)) - 1
    if leaf.kind in (Kind.MATERN, Kind.BROWNIAN):
        return leaf.order - 1
    limits = {Kind.OSCILLATOR: 1, Kind.GROUP: 0, Kind.COREGION: 0, Kind.OPAQUE: 0}
    return limits.get(leaf.kind, math.inf)


def derivative_covariance(
    terms: tuple[Term, ...], left: Points, right: Points, pairs: PairList
) -> Array:
    """Return the covariance of each pair, where rows stand for derivatives."""
    i, j = pairs.indices()
    shape = (left.order + 1, right.order + 1, pairs.size)
    column = left.column if left.order else right.column
    series = {}
    for leaf in leaves_of(terms):
        if column in leaf.columns:
            series[leaf] = _series(leaf, right, _end(left, leaf)[:, i], _end(right, leaf)[:, j])
        else:
            series[leaf] = taylor.constant(evaluate(leaf, left, right, pairs)[0], shape)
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


def _series(leaf: Leaf, points: Points, here: Array, there: Array) -> Array:
    """Expand the leaf, given the series of its inputs at each end: (order + 1, pairs, p)."""
    if leaf.kind is Kind.FEATURES:
        return np.einsum("anp,bnp->abn", here, there)
    left, right = np.zeros((2, len(here), len(there), *here.shape[1:]))
    left[:, 0], right[0, :] = here, there
    if leaf.kind is Kind.BROWNIAN:
        s, t = left[..., 0], right[..., 0]
        for end in (s, t):
            end[0, 0] = elapsed(end[0, 0], points.values[leaf.parameters[0]])
        early, late = np.where(s[0, 0] <= t[0, 0], (s, t), (t, s))
        return taylor.times(taylor.times(early, early), late / 2 - early / 6)
    lags = left - right
    if leaf.kind is Kind.OSCILLATOR:
        return taylor.compose(partial(_oscillator_derivative, leaf, points), lags[..., 0])
    if leaf.kind is Kind.PERIODIC:
        lags = taylor.compose(taylor.sine, np.pi * lags / parameter(points, leaf, 1))
    scaled = lags / parameter(points, leaf, 0)
    if leaf.kind is Kind.COSINE:
        return taylor.compose(taylor.cosine, 2 * np.pi * scaled[..., 0])
    q = taylor.times(scaled, scaled).sum(axis=-1)
    return taylor.compose(partial(profile_derivative, leaf, shape_of(points, leaf)), q)


def _oscillator_derivative(leaf: Leaf, points: Points, lags: Array, j: int) -> Array:
    atom, _, basis = oscillate(leaf, points, lags)
    power = np.linalg.matrix_power(atom.generator(points.values) * atom.rate(points.values), j)
    return power[0] @ basis[atom.entries[:, 0]] * np.where(lags < 0, -1.0, 1.0) ** j
