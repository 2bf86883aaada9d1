"""The base of kernels that are a function of the scaled square distance q."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from pmgp.algebra import pair_loops, taylor
from pmgp.algebra.leaf import Evaluated, Leaf
from pmgp.algebra.pairs import PairList, coordinates
from pmgp.algebra.points import Gradient, Points
from pmgp.jit.arrays import as_doubles, dot

Array = np.ndarray


class Profile(NamedTuple):
    """The kernel; then, on request, its derivative in q and in its shape parameter."""

    value: Array
    by_q: Callable[[], Array]
    by_shape: Callable[[], Array] | None = None


def over_distance(values: Array, distances: Array) -> Array:
    """Divide by a distance. At zero any slope will do, since no parameter moves that distance."""
    return values / (distances + (as_doubles(distances) == 0))


class Radial(Leaf):
    parameter_names: ClassVar[tuple[str, ...]] = ("ls",)
    by_column: ClassVar[tuple[str, ...]] = ("ls",)
    is_stationary = True

    @abstractmethod
    def profile(self, points: Points, q: Array) -> Profile:
        """Evaluate the kernel at `q`, which may be overwritten."""

    def profile_derivative(self, points: Points, q: Array, j: int) -> Array:
        """Return the j-th derivative in q, or 0 where it is infinite and multiplies a zero."""
        raise NotImplementedError

    # q is measured between the inputs themselves, unless a kind maps them first.

    def embed(self, points: Points, right: Points) -> Array:
        """Return coordinates, with a row for each and a whole number of rows for each column."""
        return coordinates(points, self)

    def pull_embedding(self, points: Points, by_coordinates: Array, gradient: Gradient) -> None:
        gradient.add_rows(points, self, by_coordinates.T)

    def distances(self, points: Points, lags: Array) -> Array:
        """Return the Taylor series of each column's distance, given that of its lag."""
        return lags

    def evaluate(self, left: Points, right: Points, pairs: PairList) -> Evaluated:
        here, there = (right.number(self.embed(each, right)) for each in (left, right))
        inverse = 1 / self.vector(right, "ls")
        scale = inverse if len(there) == self.width else np.tile(inverse, len(there) // self.width)
        q = right.number.empty(pairs.size)
        pair_loops.square_distances(pairs.ranges, here, there, scale, q)
        value, by_q, by_shape = self.profile(right, q)

        def pull(adjoint: Array, gradient: Gradient) -> None:
            ls, *others = self.parameters
            if by_shape is not None and others[0] in gradient.wanted:
                gradient.add(others[0], dot(adjoint, by_shape()))
            weights = by_q() * adjoint
            if ls in gradient.wanted:
                moments = right.number.zeros(len(scale))
                pair_loops.square_moments(pairs.ranges, here, there, weights, moments)
                by_ls = (moments * (-2 * scale**3)).reshape(-1, self.width)
                gradient.add(ls, by_ls.sum(axis=0) if len(by_ls) > 1 else by_ls[0], self.component)
            if not gradient.wanted.isdisjoint((self.slot, *(() if by_shape else others))):
                pulled = right.number.zeros(there.shape)
                pair_loops.pull_coordinates(pairs.ranges, there, weights, 1.0, pulled)
                self.pull_embedding(right, pulled * (-2 * scale**2)[:, None], gradient)

        return value, pull

    def expand(self, points: Points, here: Array, there: Array) -> Array:
        left, right = taylor.ends(here, there)
        scaled = self.distances(points, left - right) / self.vector(points, "ls")
        q = taylor.times(scaled, scaled).sum(axis=-1)
        return taylor.compose(partial(self.profile_derivative, points), q)

    def at_lags(self, points: Points, column: int, lags: Array) -> Array:
        return self.profile(points, (lags / self.along(points, "ls", column)) ** 2).value
