"""One pass over the blocks, a panel of them at a time, in the cache and on any free cores."""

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
from pmgp.solvers.vecchia.neighbours import MOST_PANEL_ROWS

Array = np.ndarray

# A panel has at most this many pairs, so that a dozen arrays of them stay in the second cache.
_PANEL_PAIRS = 8_000


class Regressions(NamedTuple):
    """Each block's last member on its others, as `loops` defines them."""

    members: Array
    weights: Array  # shaped like the members
    variances: Array  # (blocks, 1)

    def errors(self, table: Array) -> Array:
        out = DOUBLE.empty((len(self.variances), table.shape[1]))
        loops.multiply(self.members, self.weights, table, out)
        return out

    def transposed(self, values: Array) -> Array:
        """Return the gradient in the table of Σ values · errors, if the blocks are the table's."""
        table = DOUBLE.zeros((len(values) + 1, values.shape[1]))
        loops.add_transposed(self.members, self.weights, values, table)
        return table


def memory_of(n: int, neighbors: int) -> float:
    """Return the bytes of the tree, the members, two results for each member, and a panel."""
    return n * (200.0 + 20 * neighbors) + 50.0 * LANES * neighbors**2


def table_of(values: Array, rows: Array, nobody: float = 0.0) -> Array:
    """Return these rows of the values, and then one for nobody."""
    table = DOUBLE.empty((len(rows) + 1, values.shape[1]))
    table[:-1], table[-1] = values.take(rows, axis=0) if len(values) > 1 else values, nobody
    return table


class Sweep:
    """The first `count` blocks of `members`, which number the rows of `inputs` and `noise`.

    `floors` are those of `loops.regress`. The last member sees only the terms in `own`, if given.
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
        pairs = _PANEL_PAIRS * max(1.0, *(leaf.effort for leaf in leaves))
        rows = min(pairs / self.pairs, MOST_PANEL_ROWS, 2 * count)
        self.groups = 1 << max(int(rows / LANES).bit_length() - 1, 0)
        self.turns = -(-count // (self.groups * LANES))
        self.seconds = costs.vecchia(count, self.size - 1, leaves)[0]

    def run(
        self,
        body: Callable[[Panel], dict[str, Array]],
        widths: dict[str, int],
        values: Sequence[Array] = (),
        gradient: Gradient | None = None,
    ) -> dict[str, Array]:
        """Return those of the `body`'s results that `widths` names, with a row for each block.

        It finds the members' `values` in its panel, and what it pulls there goes to `gradient`.
        """
        table = read_only(contiguous(np.hstack([*self.columns, *values])))
        rows = self.turns * self.groups * LANES
        wanted = sorted(gradient.wanted & self.kernel.parameters) if gradient else []
        by_block = [DOUBLE.empty((rows, width)) for width in widths.values()]
        # A sum for each turn, so that the total does not depend on the threads.
        by_turn = [DOUBLE.empty((self.turns, self.kernel.values[slot].size)) for slot in wanted]

        def one_turn(turn: Array, *outputs: Array) -> None:
            panel = Panel(self, turn, table, frozenset(wanted))
            found = body(panel)
            for name, out in zip(widths, outputs, strict=False):
                loops.keep(turn, found[name], out)
            for slot, out in zip(wanted, outputs[len(widths) :], strict=True):
                loops.keep_row(turn, panel.gradient.slots[slot].reshape(-1), out)

        repeat(self.turns, self.seconds, one_turn, *by_block, *by_turn)
        for slot, parts in zip(wanted, by_turn, strict=True):
            gradient.add(slot, parts.sum(axis=0))  # type: ignore[union-attr]
        return {name: out[: self.count] for name, out in zip(widths, by_block, strict=True)}

    def regressions(self) -> Regressions:
        return Regressions(self.members, **self.run(vars, {"weights": self.size, "variances": 1}))


class Panel:
    """One turn's blocks, regressed. Arrays are (groups, entries, LANES)."""

    def __init__(self, sweep: Sweep, turn: Array, table: Array, wanted: frozenset[int]) -> None:
        self.groups, size, p = sweep.groups, sweep.size, len(sweep.kernel.columns)
        gathered = DOUBLE.empty((table.shape[1], self.groups, size, LANES))
        loops.gather(turn, sweep.members, table, gathered)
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
