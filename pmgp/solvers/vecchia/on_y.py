"""K⁻¹ ≈ AᵀD⁻¹A, where each row of A regresses an observation on its nearest earlier ones.

With little noise that is as close as the form on f, and it takes one pass where that takes many.
The evidence and held-out rows are exact for this K. A new point is regressed on its nearest
observations, which cannot tell the terms apart: a part comes from the form on f.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial

import numpy as np

from pmgp.algebra.covariance import prior_spread
from pmgp.algebra.form import NOISE, KernelTerm, leaves_of
from pmgp.algebra.points import Gradient, Points, Target
from pmgp.jit.arrays import DOUBLE, log_sum
from pmgp.solvers import costs
from pmgp.solvers.seam import DOUBLE_LOSS, Plan, PlanRequest, Score, Solver, Spread
from pmgp.solvers.vecchia import loops
from pmgp.solvers.vecchia.metric import Embedding, LagKernel
from pmgp.solvers.vecchia.neighbours import Neighbours, neighbours_of
from pmgp.solvers.vecchia.new_points import (
    block_size,
    error_covariance,
    on_rows,
    refuse_derivatives,
)
from pmgp.solvers.vecchia.option import Layout
from pmgp.solvers.vecchia.sweep import BlockBatch, BlockPass, Regressions, memory_of, padded_table

Array = np.ndarray


class ObservationsPlan(Plan):
    """The plan for Vecchia's approximation to the density of y itself.

    `for_parts` makes the plan that can tell the terms apart.
    """

    name, is_linear, ample_jitter = "vecchia", True, 10 / DOUBLE_LOSS
    gains_from_threads = False

    def __init__(
        self,
        terms: tuple[KernelTerm, ...],
        request: PlanRequest,
        layout: Layout,
        embedding: Embedding,
        for_parts: Callable[[PlanRequest], Plan],
    ) -> None:
        neighbors, self.new_count = layout.count, layout.new_count
        self.terms, self.neighbors, self.in_turn = terms, neighbors, request.in_turn
        self.given = LagKernel(terms, request.points).inputs(request.points)
        self.embedding, self.coordinates = embedding, embedding(request.points)
        self.for_parts = cache(partial(for_parts, request))
        n = len(self.given)
        count = min(neighbors, n - 1)
        self.detail = self.approximation = f"approximate, {neighbors} neighbors"
        self.seconds, self.column_seconds = costs.vecchia(n, count, leaves_of(terms))
        self.memory = memory_of(n, count)

    @cached_property
    def near(self) -> Neighbours:
        return neighbours_of(self.coordinates, self.neighbors, self.in_turn)

    @cached_property
    def inputs(self) -> Array:
        """The inputs as a padded table. The padding's input is arbitrary, as its weight is zero."""
        return self.given[np.r_[self.near.rows, 0]]

    def fits(self, points: Points, noise: Array) -> bool:
        # The planner has compared X itself.
        return not leaves_of(self.terms, lambda leaf: leaf.slot) or np.array_equal(
            LagKernel(self.terms, points).inputs(points), self.given
        )

    def block_size(self, n: int) -> int:
        return block_size(self.new_count)

    def solver(self, points: Points, noise: Array) -> Solver:
        return _OnObservations(self, points, noise)


class _OnObservations(Solver):
    def __init__(self, plan: ObservationsPlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.plan, self.near, self.kernel = plan, plan.near, LagKernel(plan.terms, points)
        self.noises = padded_table(noise[:, None], self.near.rows, np.inf)
        floors = (1 / (DOUBLE_LOSS * points.slack),) * 2
        self.sweep = BlockPass(
            self.kernel, self.near.members, self.rows, plan.inputs, self.noises, floors
        )
        self._latest: tuple[Array, frozenset[int] | None, Regressions] | None = None

    @cached_property
    def regressions(self) -> Regressions:
        return self.sweep.regressions()

    def _table(self, R: Array) -> Array:
        return padded_table(R, self.near.rows)

    def _by_row(self, table: Array) -> Array:
        return table.take(self.near.places, axis=0)

    def whiten(self, R: Array) -> tuple[Array, float]:
        errors, variances = self.regressions.errors(self._table(R)), self.regressions.variances
        return errors / np.sqrt(variances), log_sum(variances)

    def evidence(self, R: Array) -> tuple[Array, float]:
        """One pass, which keeps no weights."""

        def body(batch: BlockBatch) -> dict[str, Array]:
            return {"errors": batch.errors(batch.values), "variances": batch.variances}

        return _evidence(
            **self.sweep.run(body, {"errors": R.shape[1], "variances": 1}, [self._table(R)])
        )

    def solve(self, R: Array) -> Array:
        found = self.regressions
        return self._by_row(found.transposed(found.errors(self._table(R)) / found.variances))

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        members, size = self.near.members, self.sweep.size
        by_row, noise_by_row = gradient.in_values == "rows", len(self.noise) > 1
        # The weights are by far the largest result, so they are kept only if they are needed.
        whole = by_row and "regressions" not in vars(self)

        def body(batch: BlockBatch) -> dict[str, Array]:
            errors, variances = batch.errors(batch.values), batch.variances
            by_errors = errors / -variances
            squares = (by_errors * by_errors).sum(axis=1, keepdims=True)
            by_noise = batch.pull(batch.values, by_errors, 0.5 * (squares - replicates / variances))
            return {
                "errors": errors,
                "variances": variances,
                "weights": batch.weights if whole else batch.total(batch.weights),
                "by_noise": by_noise if noise_by_row else batch.total(by_noise),
            }

        widths = {
            "errors": R.shape[1],
            "variances": 1,
            "weights": size if whole else 1,
            "by_noise": size if noise_by_row else 1,
        }
        found = self.sweep.run(body, widths, [self._table(R)], gradient)
        errors, variances, weights, by_noise = found.values()
        if whole:
            self.regressions = Regressions(members, weights, variances)
        if by_row:
            by_values = self._by_row(self.regressions.transposed(errors / -variances))
        else:
            by_values = -(errors * (weights / variances)).sum(axis=0, keepdims=True)
        if noise_by_row:
            table = DOUBLE.zeros((self.rows + 1, 1))
            loops.add_transposed(members, by_noise, np.ones((self.rows, 1)), table)
            by_noise = self._by_row(table)
        else:
            by_noise = by_noise.sum(keepdims=True)
        return Score(*_evidence(errors, variances), by_values, by_noise.reshape(-1))

    def precision_diagonal(self) -> Array:
        found = self.regressions
        squares = found._replace(weights=found.weights**2)
        return self._by_row(squares.transposed(1 / found.variances))[:, 0]

    def precision_blocks(self, groups: Sequence[Array]) -> list[Array]:
        found = self.regressions
        weights = found.weights / np.sqrt(found.variances)
        white = on_rows(found.members, weights, self.near.rows, self.rows).T.tocsr()
        return [(own @ own.T).toarray() for own in (white[rows] for rows in groups)]

    def innovations(self, R: Array) -> tuple[Array, Array]:
        if not self.plan.in_turn:
            return super().innovations(R)
        errors = self.regressions.errors(self._table(R))
        return self._by_row(errors), self._by_row(self.regressions.variances)[:, 0]

    def _is_part(self, target: Target) -> bool:
        return any(x.summand != NOISE and x.index not in target.terms for x in self.terms)

    @cached_property
    def _for_parts(self) -> Solver:
        return self.plan.for_parts().solver(self.points, self.noise)

    def _at(self, target: Target) -> Regressions:
        """Regress each new point on its nearest rows."""
        refuse_derivatives(target)
        own = None if target.among(self.terms) == self.terms else target.terms
        new, latest = self.kernel.inputs(target.points), self._latest
        if latest is None or latest[1] != own or not np.array_equal(latest[0], new):
            members = self.near.around(self.plan.embedding(target.points), self.plan.new_count)
            inputs = np.vstack([self.plan.inputs, new])
            noise = np.vstack([self.noises, np.zeros((len(new), 1))])
            # With no noise, nothing is left of the variance at the data.
            floors = self.sweep.floors[0], -np.inf
            sweep = BlockPass(self.kernel, members, len(new), inputs, noise, floors, own)
            latest = self._latest = new, own, sweep.regressions()
        return latest[2]

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        m, own = len(target.points), target.among(self.terms)
        if not own:
            return np.zeros((m, R.shape[1])), prior_spread((), target.points, spread)
        if self._is_part(target):
            return self._for_parts.predict(R, target, spread)
        found = self._at(target)
        means = -found.errors(np.vstack([self._table(R), np.zeros((m, R.shape[1]))]))
        if spread == "full":
            given = self.points, self.noise, self.near.rows
            return means, error_covariance(own, self.terms, *given, target.points, found)
        return means, found.variances[:, 0].copy() if spread == "diagonal" else np.zeros(())

    def sampling_variance(self, target: Target, true_noise: Array) -> Array:
        if not target.among(self.terms):
            return np.zeros(len(target.points))
        if self._is_part(target):
            return self._for_parts.sampling_variance(target, true_noise)
        found = self._at(target)
        noise = np.broadcast_to(true_noise, self.rows)
        return on_rows(found.members, found.weights[:, :-1] ** 2, self.near.rows, self.rows) @ noise


def _evidence(errors: Array, variances: Array) -> tuple[Array, float]:
    return np.einsum("ij,ij->j", errors, errors / variances), log_sum(variances)
