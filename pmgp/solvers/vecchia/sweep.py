"""One pass over all blocks, in batches that fit the cache, on any free cores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pmgp.algebra.form import leaves_of
from pmgp.algebra.points import Gradient
from pmgp.errors import NotPositiveDefiniteError
from pmgp.jit.arrays import DOUBLE, contiguous, read_only
from pmgp.jit.control_flow import repeat
from pmgp.jit.lanes import LANES
from pmgp.solvers import costs
from pmgp.solvers.vecchia import loops
from pmgp.solvers.vecchia.metric import LagKernel
from pmgp.solvers.vecchia.neighbours import MOST_BATCH_ROWS

Array = np.ndarray

# A batch has at most this many pairs, so that a dozen arrays of them stay in the second cache.
_BATCH_PAIRS = 8_000


class Regressions(NamedTuple):
    """The regression of each point on its neighbours: the rows of A, and the diagonal of D."""

    members: Array
    weights: Array  # shaped like the members
    variances: Array  # (blocks, 1)

    def errors(self, table: Array) -> Array:
        """Return A · table: the prediction errors, (blocks, k)."""
        out = DOUBLE.empty((len(self.variances), table.shape[1]))
        loops.multiply(self.members, self.weights, table, out)
        return out

    def transposed(self, values: Array) -> Array:
        """Return Aᵀ · values as a padded table, (n + 1, k)."""
        table = DOUBLE.zeros((len(values) + 1, values.shape[1]))
        loops.add_transposed(self.members, self.weights, values, table)
        return table


def memory_of(n: int, neighbors: int) -> float:
    """Return the bytes of the tree, the members, two results for each member, and a batch."""
    return n * (200.0 + 20 * neighbors) + 50.0 * LANES * neighbors**2


def padded_table(values: Array, rows: Array, padding: float = 0.0) -> Array:
    """Return these rows of the values, and a last row of `padding`: (len(rows) + 1, k)."""
    table = DOUBLE.empty((len(rows) + 1, values.shape[1]))
    table[:-1], table[-1] = values.take(rows, axis=0) if len(values) > 1 else values, padding
    return table


class BlockPass:
    """A pass over the first `count` blocks of `members`, which index `inputs` and `noise`.

    `floors` are as in `loops.regress`. If `own` is given, each block's last member is the sum of
    those terms alone.
    """

    def __init__(
        self,
        kernel: LagKernel,
        members: Array,
        count: int,
        inputs: Array,
        noise: Array,
        floors: tuple[float, float],
        own: frozenset[int] | None = None,
    ) -> None:
        self.kernel, self.members, self.count = kernel, members, count
        self.floors, self.own, self.size = floors, own, members.shape[1]
        self.columns, leaves = [inputs[:, kernel.columns], noise], leaves_of(kernel.terms)
        self.pairs = self.size * (self.size + 1) // 2
        # A costly leaf may have work to do for each call, and gains little from the cache.
        pairs = _BATCH_PAIRS * max(1.0, *(leaf.effort for leaf in leaves))
        rows = min(pairs / self.pairs, MOST_BATCH_ROWS, 2 * count)
        self.groups = 1 << max(int(rows / LANES).bit_length() - 1, 0)
        self.batches = -(-count // (self.groups * LANES))
        self.seconds = costs.vecchia(count, self.size - 1, leaves)[0]

    def run(
        self,
        body: Callable[[BlockBatch], dict[str, Array]],
        widths: dict[str, int],
        values: Sequence[Array] = (),
        gradient: Gradient | None = None,
    ) -> dict[str, Array]:
        """Call `body` on each batch, and return the results that `widths` names: (count, width).

        The batch holds the padded tables `values` at its members. What `body` passes to its `pull`
        is added to `gradient`.
        """
        table = read_only(contiguous(np.hstack([*self.columns, *values])))
        rows = self.batches * self.groups * LANES
        wanted = sorted(gradient.wanted & self.kernel.parameters) if gradient else []
        by_block = [DOUBLE.empty((rows, width)) for width in widths.values()]
        # A sum for each batch, so that the total does not depend on the threads.
        by_batch = [DOUBLE.empty((self.batches, self.kernel.values[slot].size)) for slot in wanted]

        def one_batch(number: Array, *outputs: Array) -> None:
            batch = BlockBatch(self, number, table, frozenset(wanted))
            found = body(batch)
            for name, out in zip(widths, outputs, strict=False):
                loops.store_batch(number, found[name], out)
            for slot, out in zip(wanted, outputs[len(widths) :], strict=True):
                loops.store_row(number, batch.gradient.slots[slot].reshape(-1), out)

        repeat(self.batches, self.seconds, one_batch, *by_block, *by_batch)
        for slot, parts in zip(wanted, by_batch, strict=True):
            gradient.add(slot, parts.sum(axis=0))  # type: ignore[union-attr]
        return {name: out[: self.count] for name, out in zip(widths, by_block, strict=True)}

    def regressions(self) -> Regressions:
        return Regressions(self.members, **self.run(vars, {"weights": self.size, "variances": 1}))


class BlockBatch:
    """The regressions of one batch of blocks. Arrays are (groups, entries, LANES)."""

    def __init__(
        self, sweep: BlockPass, number: Array, table: Array, wanted: frozenset[int]
    ) -> None:
        self.groups, size, p = sweep.groups, sweep.size, len(sweep.kernel.columns)
        self.number = number
        gathered = DOUBLE.empty((table.shape[1], self.groups, size, LANES))
        loops.gather(number, sweep.members, table, gathered)
        lags, self.values = DOUBLE.empty((p, self.groups * sweep.pairs * LANES)), gathered[p + 1 :]
        loops.differences(gathered[:p], lags)
        self.covariance = sweep.kernel.at(lags)
        self.gradient = Gradient(self.covariance.points, wanted)
        C = self.covariance.values().reshape(self.groups, sweep.pairs, LANES)
        if sweep.own is not None:
            C[:, -size:] = sweep.kernel.at(lags, sweep.own).values().reshape(C.shape)[:, -size:]
        self.L, self.weights, self.variances = map(self._empty, (sweep.pairs, size, 1))
        if not loops.regress(C, gathered[p], sweep.floors, self.L, self.weights, self.variances):
            raise NotPositiveDefiniteError("A row's neighbours' covariance does not factor.")

    def _empty(self, entries: int) -> Any:
        return DOUBLE.empty((self.groups, entries, LANES))

    def rows_of(self, by_block: Array) -> Array:
        out = self._empty(by_block.shape[1])
        loops.load_batch(self.number, by_block, out)
        return out

    def total(self, by_member: Array) -> Array:
        out = self._empty(1)
        loops.add_up(by_member, out)
        return out

    def errors(self, values: Array) -> Array:
        out = self._empty(len(values))
        loops.errors_of(self.weights, values, out)
        return out

    def pull(self, values: Array, by_errors: Array, by_variances: Array) -> Array:
        """Add to `gradient`, and return the gradient in each member's noise."""
        by_triangle, by_noise = self._empty(self.L.shape[1]), self._empty(self.weights.shape[1])
        loops.pull(self.L, self.weights, values, by_errors, by_variances, by_triangle, by_noise)
        self.covariance.pull(by_triangle.reshape(-1), self.gradient)
        return by_noise
