"""K⁻¹ ≈ AᵀD⁻¹A, where each row of A regresses an observation on its nearest earlier ones.

The evidence and held-out rows are exact for that K. A new point is regressed on its nearest
observations under the kernel itself, so it depends on no other new point.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from pmgp.algebra.covariance import matrix
from pmgp.algebra.form import NOISE, KernelTerm, leaves_of
from pmgp.algebra.points import Gradient, Points, Target
from pmgp.jit.arrays import DOUBLE, log_sum
from pmgp.solvers import costs
from pmgp.solvers.seam import BLOCK_ENTRIES, DOUBLE_LOSS, Plan, PlanRequest, Score, Solver, Spread
from pmgp.solvers.vecchia import loops
from pmgp.solvers.vecchia.metric import LagKernel, scaled
from pmgp.solvers.vecchia.neighbours import Neighbours, neighbours_of
from pmgp.solvers.vecchia.option import Vecchia
from pmgp.solvers.vecchia.sweep import BlockBatch, BlockPass, Regressions, memory_of, padded_table

Array = np.ndarray

# A new point has this many times the neighbours of a row.
_MORE_NEIGHBOURS = 2
# The weights of the new points that are predicted at once have at most this many entries.
_HELD_WEIGHTS = 2**23


class VecchiaPlan(Plan):
    name, is_linear, ample_jitter = "vecchia", True, 10 / DOUBLE_LOSS
    gains_from_threads = False

    def __init__(
        self, terms: tuple[KernelTerm, ...], request: PlanRequest, option: Vecchia
    ) -> None:
        self.terms, self.option, self.in_turn = terms, option, request.in_turn
        self.given = LagKernel(terms, request.points).inputs(request.points)
        self.coordinates = scaled(self.given, option.scales)
        n = len(self.given)
        count = min(option.neighbors, n - 1)
        self.detail = self.approximation = f"approximate, {option.neighbors} neighbors"
        self.seconds, self.column_seconds = costs.vecchia(n, count, leaves_of(terms))
        self.memory = memory_of(n, count)

    @cached_property
    def near(self) -> Neighbours:
        return neighbours_of(self.coordinates, self.option.neighbors, self.in_turn)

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
        return max(_HELD_WEIGHTS // (_MORE_NEIGHBOURS * self.option.neighbors), 1)

    def solver(self, points: Points, noise: Array) -> Solver:
        return VecchiaSolver(self, points, noise)


class VecchiaSolver(Solver):
    def __init__(self, plan: VecchiaPlan, points: Points, noise: Array) -> None:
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

    def _sparse(self, found: Regressions, weights: Array) -> sparse.csr_array:
        """Return weights on the blocks' first members as a matrix on the rows of the data."""
        count, size = weights.shape
        # The padding has a weight of zero, so it may stand for any row.
        columns = np.r_[self.near.rows, 0][found.members[:count, :size]].ravel()
        starts = np.arange(count + 1) * size
        return sparse.csr_array((weights.ravel(), columns, starts), (count, self.rows))

    def precision_diagonal(self) -> Array:
        found = self.regressions
        squares = found._replace(weights=found.weights**2)
        return self._by_row(squares.transposed(1 / found.variances))[:, 0]

    def precision_blocks(self, groups: Sequence[Array]) -> list[Array]:
        found = self.regressions
        white = self._sparse(found, found.weights / np.sqrt(found.variances)).T.tocsr()
        return [(own @ own.T).toarray() for own in (white[rows] for rows in groups)]

    def innovations(self, R: Array) -> tuple[Array, Array]:
        if not self.plan.in_turn:
            return super().innovations(R)
        errors = self.regressions.errors(self._table(R))
        return self._by_row(errors), self._by_row(self.regressions.variances)[:, 0]

    def _own_terms(self, target: Target) -> frozenset[int] | None:
        """Return the target's terms if they are not all of them, or raise if it cannot be had."""
        own = target.among(self.terms)
        if target.points.orders is not None:
            raise ValueError(
                "solver=pmgp.Vecchia gives no derivatives: its mean jumps where the nearest "
                "neighbors change. Use an exact solver on a patch of the data."
            )
        if any(term.summand != NOISE for term in self.terms if term not in own):
            raise ValueError(
                "solver=pmgp.Vecchia cannot tell its stationary terms apart, as a point's "
                "neighbors say little about that. Ask for all of them together, or for terms with "
                "finitely many features."
            )
        return None if len(own) == len(self.terms) else frozenset(term.index for term in own)

    def _at(self, target: Target) -> Regressions:
        """Regress each new point on its nearest rows."""
        own, new, latest = self._own_terms(target), self.kernel.inputs(target.points), self._latest
        if latest is None or latest[1] != own or not np.array_equal(latest[0], new):
            option = self.plan.option
            count = _MORE_NEIGHBOURS * option.neighbors
            members = self.near.around(scaled(new, option.scales), count)
            inputs = np.vstack([self.plan.inputs, new])
            noise = np.vstack([self.noises, np.zeros((len(new), 1))])
            # With no noise, nothing is left of the variance at the data.
            floors = self.sweep.floors[0], -np.inf
            sweep = BlockPass(self.kernel, members, len(new), inputs, noise, floors, own)
            latest = self._latest = new, own, sweep.regressions()
        return latest[2]

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        m = len(target.points)
        if not target.among(self.terms):
            shape = {"none": (), "diagonal": (m,), "full": (m, m)}[spread]
            return np.zeros((m, R.shape[1])), np.zeros(shape)
        found = self._at(target)
        means = -found.errors(np.vstack([self._table(R), np.zeros((m, R.shape[1]))]))
        if spread == "full":
            return means, self._covariance(target, found)
        return means, found.variances[:, 0].copy() if spread == "diagonal" else np.zeros(())

    def _covariance(self, target: Target, found: Regressions) -> Array:
        """Return the covariance (m, m) of the prediction errors, under the exact kernel."""
        weights = self._sparse(found, found.weights[:, :-1])
        rows, new, own = np.unique(weights.indices), target.points, target.among(self.terms)
        weights, used = weights[:, rows].tocsc(), self.points.in_doubles().take(rows)
        noise = np.broadcast_to(self.noise, self.rows)[rows]
        total = matrix(own, new, new) + (weights * noise @ weights.T).toarray()
        step = max(BLOCK_ENTRIES // (len(rows) + len(new)), 1)
        for start in range(0, len(rows), step):
            some = np.arange(start, min(start + step, len(rows)))
            here = used.take(some)
            with_errors = 2 * matrix(own, new, here) + weights @ matrix(self.terms, used, here)
            total += weights[:, some] @ with_errors.T
        total = (total + total.T) / 2
        np.fill_diagonal(total, found.variances[:, 0])
        return total

    def sampling_variance(self, target: Target, true_noise: Array) -> Array:
        if not target.among(self.terms):
            return np.zeros(len(target.points))
        found = self._at(target)
        noise = np.broadcast_to(true_noise, self.rows)
        return self._sparse(found, found.weights[:, :-1] ** 2) @ noise


def _evidence(errors: Array, variances: Array) -> tuple[Array, float]:
    return np.einsum("ij,ij->j", errors, errors / variances), log_sum(variances)
