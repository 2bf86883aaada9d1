"""A root of the Vecchia prior: f = A⁻¹ √D z, for the regressions' weights A and variances D."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from pmgp.algebra.form import Terms, leaves_of
from pmgp.algebra.points import Gradient, Points
from pmgp.jit.arrays import DOUBLE, contiguous, sums_by
from pmgp.solvers import costs
from pmgp.solvers.root import Jitter, Root, RootPlan
from pmgp.solvers.seam import PlanRequest
from pmgp.solvers.vecchia import loops
from pmgp.solvers.vecchia.field import Field
from pmgp.solvers.vecchia.metric import check_applies, embedding_of
from pmgp.solvers.vecchia.option import Layout, Metric
from pmgp.solvers.vecchia.sweep import BlockBatch, Regressions, padded_table

Array = np.ndarray


@dataclass(frozen=True)
class VecchiaRootPlan(RootPlan):
    """The sparse root of some terms' sum. `layout` is for these terms alone."""

    layout: Layout = field(kw_only=True)

    is_exact = False

    @property
    def takes_jitter(self) -> bool:  # type: ignore[override]
        """A chosen variance is white noise beside it, which the approximation must not see."""
        return self.jitter.variance is None

    @classmethod
    def claim(cls, terms: Terms, request: PlanRequest, jitter: Jitter) -> Iterator[Self]:
        """Only its own method makes one."""
        yield from ()

    def solver_for(self, terms: Terms, solver: str | Layout) -> Layout:
        rest = solver if isinstance(solver, Layout) else replace(self.layout, own=())
        own = (x._replace(term=y.index) for x, y in zip(self.layout.own, terms, strict=True))
        count = max(rest.count, self.layout.count)
        return replace(rest, count=count, on_f=True, whole=Metric(()), own=(*rest.own, *own))

    def root(self, request: PlanRequest) -> Root:
        # A field pools ties itself.
        return self.of_distinct_rows(request)

    def of_distinct_rows(self, request: PlanRequest) -> Root:
        embedding = embedding_of(self.terms, self.layout, request.points)
        return FieldRoot(
            Field(self.terms, request.points, self.layout.count, self.share, embedding)
        )


class FieldRoot(Root):
    """The field works its jitter out from its share of the variance, with the gradient in that."""

    def __init__(self, field: Field) -> None:
        self.field, self.near = field, field.near
        self.detail = f"the Vecchia approximation, with {field.neighbors} neighbors"
        self.seconds = 2 * costs.vecchia(field.size, field.neighbors, leaves_of(field.terms))[0]

    def _table(self, found: Regressions, z: Array) -> Array:
        table = padded_table(z.reshape(self.field.size, -1), self.near.rows)
        table[:-1] *= np.sqrt(found.variances)
        loops.solve(self.near.order, found.members, found.weights, table)
        return table

    def coloured(self, found: Regressions, z: Array) -> Array:
        """Return f, (n,) or (n, k), for z of (size,) or (size, k)."""
        return self._table(found, z).take(self.field.codes, axis=0).reshape(-1, *z.shape[1:])

    def colour(self, points: Points, jitter: Array, z: Array) -> Array:
        return self.coloured(self.field.sweep(points).regressions(), z)

    def pullback(
        self, points: Points, jitter: Array, z: Array, f: Array, by_f: Array, gradient: Gradient
    ) -> tuple[Array, Array]:
        """Each point's error, √variance · z, is held as the parameters move."""
        own, sweep = self.field, self.field.sweep(points)
        check_applies(own.terms, gradient.wanted)
        found = sweep.regressions()
        by_steps = sums_by(own.codes, DOUBLE.copy(by_f.reshape(len(by_f), -1)), own.size + 1)
        loops.solve_transposed(self.near.order, found.members, found.weights, by_steps)
        by_steps[-1], k = 0.0, by_steps.shape[1]

        def body(batch: BlockBatch) -> dict[str, Array]:
            f, steps = batch.values[:k], batch.values[k:, :, -1].swapaxes(0, 1)
            by_variances = (steps * batch.errors(f)).sum(axis=1, keepdims=True) / batch.variances
            by_noise = batch.pull(f, contiguous(-steps), 0.5 * by_variances)
            return {"by_noise": batch.total(by_noise)}

        if not gradient.wanted.isdisjoint(sweep.kernel.parameters):
            tables = self._table(found, z), by_steps
            own.pull_jitter(
                sweep.run(body, {"by_noise": 1}, tables, gradient)["by_noise"], gradient
            )
        by_z = by_steps[:-1] * np.sqrt(found.variances)
        return by_z.take(self.near.places, axis=0).reshape(z.shape), np.zeros(1)
