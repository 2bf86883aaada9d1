"""The Vecchia prior as a root. Its jitter is a share of the variance that it works out itself."""

from __future__ import annotations

import numpy as np

from pmgp.algebra.form import Term, leaves_of
from pmgp.algebra.points import Gradient, Points
from pmgp.solvers import costs
from pmgp.solvers.roots.root import JITTER, Root
from pmgp.solvers.seam import PlanRequest
from pmgp.solvers.vecchia.option import Vecchia
from pmgp.solvers.vecchia.root import VecchiaRoot

Array = np.ndarray


class Nearest(Root):
    def __init__(self, terms: tuple[Term, ...], request: PlanRequest, option: Vecchia) -> None:
        self.root = VecchiaRoot(terms, request.points, option.neighbors, JITTER, option.scales)
        self.detail = f"the Vecchia approximation, with {option.neighbors} neighbors"
        self.seconds = 2 * costs.vecchia(self.root.size, option.neighbors, leaves_of(terms))[0]

    def colour(self, points: Points, jitter: Array, z: Array) -> Array:
        return self.root.colour(points, z)

    def pullback(
        self, points: Points, jitter: Array, z: Array, f: Array, by_f: Array, gradient: Gradient
    ) -> tuple[Array, Array]:
        return self.root.pullback(points, z, by_f, gradient), np.zeros(1)
