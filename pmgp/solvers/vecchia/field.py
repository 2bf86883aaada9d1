"""The Vecchia prior of some terms' sum: each distinct input is regressed on its nearest earlier."""

from __future__ import annotations

import numpy as np

from pmgp.algebra.form import Terms
from pmgp.algebra.points import Gradient, Points, distinct
from pmgp.errors import InvalidKernelError
from pmgp.jit.arrays import DOUBLE
from pmgp.solvers.memory import require_memory
from pmgp.solvers.vecchia.metric import Embedding, LagKernel, check_applies
from pmgp.solvers.vecchia.neighbours import neighbours_of
from pmgp.solvers.vecchia.sweep import BlockBatch, BlockPass, Regressions, memory_of

Array = np.ndarray


class Field:
    """Row i has the point `codes[i]` of `size`. `jitter` is a share of the variance at each point.

    Values at which a block does not factor raise `NotPositiveDefiniteError`.
    """

    def __init__(
        self, terms: Terms, points: Points, neighbors: int, jitter: float, embedding: Embedding
    ) -> None:
        self.terms, self.jitter, points = terms, jitter, points.peeked()
        self._given = LagKernel(terms, points).inputs(points)
        codes, first = distinct(self._given.T, len(points))
        self.size, self.neighbors, self.embedding = len(first), neighbors, embedding
        require_memory(
            memory_of(self.size, min(neighbors, self.size)),
            f"The Vecchia prior at {self.size:,} inputs",
            "Use fewer inputs or neighbors.",
        )
        self.near = neighbours_of(embedding(points)[first], neighbors)
        self.codes, self.rows = self.near.places[codes], first[self.near.rows]
        self._inputs = self._given[np.r_[self.rows, 0]]

    def fits(self, points: Points) -> bool:
        """Whether these are the inputs that it was made for."""
        return np.array_equal(LagKernel(self.terms, points).inputs(points), self._given)

    def _noise(self, points: Points, new: int = 0) -> Array:
        noise = DOUBLE.zeros((self.size + 1 + new, 1))
        noise[: self.size] = self.jitter * sum(map(points.scale, self.terms))
        noise[self.size] = np.inf
        return noise

    def sweep(self, points: Points) -> BlockPass:
        if not self.fits(points):
            raise InvalidKernelError("The inputs have changed since the neighbours were found.")
        kernel, floors = LagKernel(self.terms, points), (self.jitter / 2,) * 2
        members, noise = self.near.members, self._noise(points)
        return BlockPass(kernel, members, self.size, self._inputs, noise, floors)

    def pull_jitter(self, by_noise: Array, gradient: Gradient) -> None:
        for term in self.terms:
            gradient.add(term.scale, self.jitter * by_noise.sum())

    def pull(self, points: Points, by_regressions: Array, gradient: Gradient) -> None:
        """Add to `gradient`, given that in each point's weights and, for the last, its variance."""
        check_applies(self.terms, gradient.wanted)
        sweep = self.sweep(points)

        def body(batch: BlockBatch) -> dict[str, Array]:
            own = batch.rows_of(by_regressions)
            by_variances = DOUBLE.copy(own[:, -1:])
            by_noise = batch.pull(own[None], np.ones(by_variances.shape), by_variances)
            return {"by_noise": batch.total(by_noise)}

        if not gradient.wanted.isdisjoint(sweep.kernel.parameters):
            self.pull_jitter(sweep.run(body, {"by_noise": 1}, (), gradient)["by_noise"], gradient)

    def at(self, points: Points, new: Points, count: int) -> Regressions:
        """Regress each new point on the field's nearest points."""
        kernel = LagKernel(self.terms, points)
        members = self.near.around(self.embedding(new), count)
        inputs, noise = np.vstack([self._inputs, kernel.inputs(new)]), self._noise(points, len(new))
        # At one of the field's own points, nothing is left of the variance.
        floors = self.jitter / 2, -np.inf
        return BlockPass(kernel, members, len(new), inputs, noise, floors).regressions()
