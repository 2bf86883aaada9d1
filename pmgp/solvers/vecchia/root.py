"""A root of the Vecchia prior: f = A⁻¹ √D z, for the regressions' weights A and variances D."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pmgp.algebra.form import KernelTerm, leaves_of
from pmgp.algebra.points import Gradient, Points, distinct
from pmgp.errors import InvalidKernelError
from pmgp.jit.arrays import DOUBLE, contiguous, sums_by
from pmgp.solvers import costs
from pmgp.solvers.memory import require_memory
from pmgp.solvers.root import Jitter, Root, RootPlan, Terms
from pmgp.solvers.seam import PlanRequest
from pmgp.solvers.vecchia import loops
from pmgp.solvers.vecchia.metric import LagKernel, check_applies, pilot_scales, scaled
from pmgp.solvers.vecchia.neighbours import neighbours_of
from pmgp.solvers.vecchia.option import Vecchia
from pmgp.solvers.vecchia.sweep import BlockBatch, BlockPass, Regressions, memory_of, padded_table

Array = np.ndarray

_DEFAULT = Vecchia()


class VecchiaPrior:
    """Draws of stationary terms at these inputs, as a smooth function of `size` standard normals.

    Tied inputs share one value. `jitter` is a share of the variance that is added to each. Without
    `scales`, the neighbours follow from the parameters in `points`. Terms that it cannot take raise
    `Declined`, and values at which a block does not factor raise `NotPositiveDefiniteError`.
    """

    def __init__(
        self,
        terms: tuple[KernelTerm, ...],
        points: Points,
        neighbors: int,
        jitter: float,
        scales: tuple[float, ...] | None = None,
    ) -> None:
        check_applies(terms)
        self.terms, self.jitter, points = terms, jitter, points.peeked()
        self._given = LagKernel(terms, points).inputs(points)
        codes, first = distinct(self._given.T, len(points))
        self.size, self.scales = len(first), scales or pilot_scales(terms, points, neighbors)
        require_memory(
            memory_of(self.size, min(neighbors, self.size)),
            f"The Vecchia prior at {self.size:,} inputs",
            "Use fewer inputs or neighbors.",
        )
        self.near = neighbours_of(scaled(self._given[first], self.scales), neighbors)
        self.codes = self.near.places[codes]
        self._inputs = self._given[first[np.r_[self.near.rows, 0]]]

    def fits(self, points: Points) -> bool:
        """Whether these are the inputs that it was made for."""
        return np.array_equal(LagKernel(self.terms, points).inputs(points), self._given)

    def _sweep(self, points: Points) -> BlockPass:
        if not self.fits(points):
            raise InvalidKernelError("The inputs have changed since the neighbours were found.")
        noise = DOUBLE.empty((self.size + 1, 1))
        noise[:-1], noise[-1] = self.jitter * sum(map(points.scale, self.terms)), np.inf
        kernel, floors = LagKernel(self.terms, points), (self.jitter / 2,) * 2
        return BlockPass(kernel, self.near.members, self.size, self._inputs, noise, floors)

    def regressions(self, points: Points) -> Regressions:
        return self._sweep(points).regressions()

    def _table(self, found: Regressions, z: Array) -> Array:
        table = padded_table(z.reshape(self.size, -1), self.near.rows)
        table[:-1] *= np.sqrt(found.variances)
        loops.solve(self.near.order, found.members, found.weights, table)
        return table

    def colour(self, points: Points, z: Array, found: Regressions | None = None) -> Array:
        """Return f, (n,) or (n, k), for z of (size,) or (size, k). `found` spares a pass."""
        table = self._table(found or self.regressions(points), z)
        return table.take(self.codes, axis=0).reshape(len(self.codes), *z.shape[1:])

    def pullback(
        self,
        points: Points,
        z: Array,
        by_f: Array,
        gradient: Gradient,
        found: Regressions | None = None,
    ) -> Array:
        """Add the gradient in the slots, and return that in z.

        Each point's error, √variance · z, is held as the parameters move.
        """
        sweep = self._sweep(points)
        check_applies(self.terms, gradient.wanted)
        found = found or sweep.regressions()
        by_steps = sums_by(self.codes, DOUBLE.copy(by_f.reshape(len(by_f), -1)), self.size + 1)
        loops.solve_transposed(self.near.order, found.members, found.weights, by_steps)
        by_steps[-1], k = 0.0, by_steps.shape[1]

        def body(batch: BlockBatch) -> dict[str, Array]:
            f, own = batch.values[:k], batch.values[k:, :, -1].swapaxes(0, 1)
            by_variances = (own * batch.errors(f)).sum(axis=1, keepdims=True) / batch.variances
            by_noise = batch.pull(f, contiguous(-own), 0.5 * by_variances)
            return {"by_noise": batch.total(by_noise)}

        if not gradient.wanted.isdisjoint(sweep.kernel.parameters):
            tables = self._table(found, z), by_steps
            by_noise = sweep.run(body, {"by_noise": 1}, tables, gradient)["by_noise"].sum()
            for term in self.terms:
                gradient.add(term.scale, self.jitter * by_noise)
        by_z = by_steps[:-1] * np.sqrt(found.variances)
        return by_z.take(self.near.places, axis=0).reshape(z.shape)


@dataclass(frozen=True)
class VecchiaRootPlan(RootPlan):
    option: Vecchia = _DEFAULT

    is_exact = False

    @classmethod
    def claim(
        cls, terms: Terms, request: PlanRequest, jitter: Jitter, option: Vecchia = _DEFAULT
    ) -> Iterator[Self]:
        if jitter.variance is not None:
            raise ValueError("jitter cannot be chosen with solver=pmgp.Vecchia. Leave it out.")
        check_applies(terms, request.varying)
        scales = option.scales or pilot_scales(terms, request.points, option.neighbors)
        yield cls(terms, jitter, pools_ties=True, option=replace(option, scales=scales))

    def root(self, request: PlanRequest) -> Root:
        # The prior pools ties itself.
        return self.of_distinct_rows(request)

    def of_distinct_rows(self, request: PlanRequest) -> Root:
        option = self.option
        prior = VecchiaPrior(
            self.terms, request.points, option.neighbors, self.share, option.scales
        )
        return VecchiaRoot(prior, option.neighbors)


class VecchiaRoot(Root):
    """The prior works its jitter out from its share of the variance, with the gradient in that."""

    def __init__(self, prior: VecchiaPrior, neighbors: int) -> None:
        self.prior, self.detail = prior, f"the Vecchia approximation, with {neighbors} neighbors"
        self.seconds = 2 * costs.vecchia(prior.size, neighbors, leaves_of(prior.terms))[0]

    def colour(self, points: Points, jitter: Array, z: Array) -> Array:
        return self.prior.colour(points, z)

    def pullback(
        self, points: Points, jitter: Array, z: Array, f: Array, by_f: Array, gradient: Gradient
    ) -> tuple[Array, Array]:
        return self.prior.pullback(points, z, by_f, gradient), np.zeros(1)
