"""Sums of products of leaves on pairs of inputs, and their gradients in the slots."""

from __future__ import annotations

from functools import lru_cache, reduce
from typing import Any

import numpy as np

from pmgp.algebra.derivatives import derivative_covariance
from pmgp.algebra.form import KernelTerm, leaves_of
from pmgp.algebra.leaf import Evaluated, Leaf
from pmgp.algebra.pairs import PairList
from pmgp.algebra.points import Gradient, Points
from pmgp.jit.arrays import dot

Array = np.ndarray


class Covariance:
    """The kernel on a list of pairs. Each leaf is evaluated once, however many terms use it."""

    def __init__(
        self, terms: tuple[KernelTerm, ...], left: Points, right: Points, pairs: PairList
    ) -> None:
        self.terms, self.points, self.size = terms, right, pairs.size
        self.leaves: dict[Leaf, Evaluated] = {
            leaf: leaf.evaluate(left, right, pairs) for leaf in leaves_of(terms)
        }

    def _product(self, leaves: tuple[Leaf, ...], start: Any) -> Array:
        return reduce(np.multiply, (self.leaves[leaf][0] for leaf in leaves), start)

    def _scale(self, term: KernelTerm) -> Array:
        return self.points.number(self.points.scale(term))

    def values(self) -> Array:
        if len(self.terms) == 1 and self.terms[0].leaves:
            return self._product(self.terms[0].leaves, self._scale(self.terms[0]))
        total = self.points.number.zeros(self.size)
        for term in self.terms:
            total += self._product(term.leaves, self._scale(term))
        return total

    def pull(self, adjoint: Array, gradient: Gradient) -> None:
        """Add to `gradient`, given the gradient `adjoint` in `values()`."""
        by_leaf: dict[Leaf, Array] = {}
        for term in self.terms:
            scale, leaves = self.points.scale(term), term.leaves
            if not leaves:
                gradient.add(term.scale, adjoint.sum())
            for place, leaf in enumerate(leaves):
                others = self._product(leaves[:place] + leaves[place + 1 :], adjoint)
                if place == 0 and term.scale in gradient.wanted:
                    gradient.add(term.scale, dot(others, self.leaves[leaf][0]))
                if gradient.wants(leaf):
                    share = scale * others
                    by_leaf[leaf] = by_leaf[leaf] + share if leaf in by_leaf else share
        for leaf, share in by_leaf.items():
            self.leaves[leaf][1](share, gradient)


def on_pairs(terms: tuple[KernelTerm, ...], left: Points, right: Points, pairs: PairList) -> Array:
    """Return the covariance of each pair."""
    flat = right.number.zeros(pairs.size)
    for place, panel in pairs.panels if terms and pairs.size else ():
        if left.orders is None and right.orders is None:
            flat[place] = Covariance(terms, left, right, panel).values()
        else:
            flat[place] = derivative_covariance(terms, left, right.in_doubles(), panel)
    return flat


def matrix(terms: tuple[KernelTerm, ...], left: Points, right: Points) -> Array:
    flat = on_pairs(terms, left, right, PairList.all(len(left), len(right)))
    return flat.reshape(len(left), len(right))


def diagonal(terms: tuple[KernelTerm, ...], points: Points) -> Array:
    rows = np.arange(len(points))
    return on_pairs(terms, points, points, PairList(rows, rows, rows + 1))


def prior_spread(terms: tuple[KernelTerm, ...], points: Points, spread: str) -> Array:
    """Return the prior's covariance if `spread` is "full", its variances if "diagonal", or 0."""
    if spread == "none":
        return np.zeros(())
    return matrix(terms, points, points) if spread == "full" else diagonal(terms, points)


@lru_cache(maxsize=8)
def _triangle(n: int) -> tuple[PairList, Array, Array]:
    """Return the pairs of an upper triangle, their places in a matrix, and each entry's pair."""
    rows, (i, j), pair_of = np.arange(n), np.triu_indices(n), np.empty((n, n), np.intp)
    pair_of[i, j] = pair_of[j, i] = np.arange(len(i))
    return PairList(rows, rows, np.full(n, n)), i * n + j, pair_of


class Matrix:
    """The kernel on all pairs of a few points, with its leaves kept for the gradient."""

    def __init__(self, terms: tuple[KernelTerm, ...], points: Points) -> None:
        pairs, self.places, pair_of = _triangle(len(points))
        self.panels = [(place, Covariance(terms, points, points, x)) for place, x in pairs.panels]
        pieces = [each.values() for _, each in self.panels]
        flat = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
        self.values = points.number(flat).take(pair_of)

    def pull(self, adjoint: Array, gradient: Gradient) -> None:
        """Add to `gradient`, given a symmetric adjoint."""
        by_pair = adjoint.reshape(-1).take(self.places) * (
            2.0 - (self.places % (len(adjoint) + 1) == 0)
        )
        for place, covariance in self.panels:
            covariance.pull(by_pair[place], gradient)


def pull_mean_variance(
    terms: tuple[KernelTerm, ...], points: Points, adjoint: float, gradient: Gradient
) -> None:
    """Add the gradient of `adjoint` times the mean of the diagonal."""
    rows = np.arange(len(points))
    for _, panel in PairList(rows, rows, rows + 1).panels:
        Covariance(terms, points, points, panel).pull(
            np.full(panel.size, adjoint / len(rows)), gradient
        )
