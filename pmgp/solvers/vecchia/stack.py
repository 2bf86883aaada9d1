"""Several fields as one vector of nodes, with a pattern for the factor of their posterior.

The fields' maximin orders are interleaved. A node lists its own neighbours, and any earlier node
that shares a row with it. The data tie the fields together, so a wider pattern also has the entries
that are largest in a trial at typical values.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import sparse

from pmgp.jit.arrays import read_only
from pmgp.solvers.vecchia.field import Field
from pmgp.solvers.vecchia.sweep import Regressions
from pmgp.solvers.vecchia.widening import widened
from pmgp.sparse.elimination import Conditionals
from pmgp.sparse.pattern import Pattern

Array = np.ndarray


# No two points of a field are as far apart as two fields are.
_APART = 1e150


class Stack:
    """For each field, `nodes` has each point's node and `entries` the places of its regression.

    `links` are between ranks. If it is `in_order`, so are the nodes.
    """

    def __init__(
        self, fields: Sequence[Field], links: sparse.csr_array | None = None, in_order: bool = False
    ) -> None:
        self.fields, sizes = fields, [field.size for field in fields]
        keys = np.concatenate([x.near.ranks * len(fields) + i for i, x in enumerate(fields)])
        n, every = len(keys), np.empty(len(keys), np.int32)
        every[np.argsort(keys)] = np.arange(n)
        ranks, columns = np.split(every, np.cumsum(sizes)[:-1]), len(fields) > 1
        coordinates = np.zeros((n, max(x.near.tree.points.shape[1] for x in fields) + columns))
        for place, (field, own) in enumerate(zip(fields, ranks, strict=True)):
            coordinates[own, -1] = place * _APART
            coordinates[own, : field.near.tree.points.shape[1]] = field.near.tree.points
        links = self._links(ranks) if links is None else links
        self.pattern = Pattern(links, np.sort(every) if in_order else every, coordinates)
        self.nodes = [self.pattern.nodes[own] for own in ranks]
        self.entries = [
            self.pattern.locate(own, np.r_[own, np.uint32(n)][field.near.members[: field.size]])
            for field, own in zip(fields, self.nodes, strict=True)
        ]
        self.rows = np.column_stack([x[y.codes] for x, y in zip(self.nodes, fields, strict=True)])

    @classmethod
    def wider(
        cls, fields: Sequence[Field], typical: Sequence[Regressions], W: float, listed: int
    ) -> Stack:
        """Return one whose nodes list that many others. Each row has the precision W."""
        trial = cls(fields, in_order=True)
        information = trial.products.T @ np.full(len(trial.rows), W)
        return cls(fields, widened(trial.pattern, trial.prior(typical), information, listed))

    def _links(self, ranks: list[Array]) -> sparse.csr_array:
        shape, links = (sum(map(len, ranks)),) * 2, []
        for field, own in zip(self.fields, ranks, strict=True):
            members = field.near.members[field.near.order]
            members = own[np.where(members == field.size, members[:, -1:], members)]
            starts = np.searchsorted(members[:, -1], np.arange(shape[0] + 1)) * members.shape[1]
            entries = np.ones(members.size, bool), np.sort(members).ravel(), starts
            links.append(sparse.csr_array(entries, shape))
        for (a, first), (b, second) in combinations(zip(self.fields, ranks, strict=True), 2):
            ends = np.sort([first[a.codes], second[b.codes]], axis=0)[::-1]
            links.append(sparse.csr_array((np.ones(len(a.codes), bool), tuple(ends)), shape))
        return sum(links[1:], links[0])

    @cached_property
    def loadings(self) -> sparse.csr_array:
        """Z, (rows, nodes), which adds up each row's nodes."""
        (n, count), size = self.rows.shape, self.pattern.size
        starts = count * np.arange(n + 1)
        return sparse.csr_array((np.ones(n * count), self.rows.ravel(), starts), (n, size))

    @cached_property
    def products(self) -> sparse.csr_array:
        """(rows, entries): the entries of the coefficients of each row's squared sum."""
        i, j = np.triu_indices(len(self.fields))
        ends = np.sort([self.rows[:, i].ravel(), self.rows[:, j].ravel()], axis=0)
        entries, n = self.pattern.locate(ends[1], ends[0][:, None])[:, 0], len(self.rows)
        values = np.tile(2.0 - (i == j), n), entries, len(i) * np.arange(n + 1)
        return sparse.csr_array(values, (n, self.pattern.entries))

    def prior(self, regressions: Sequence[Regressions]) -> Conditionals:
        weights, variances = np.zeros(self.pattern.entries + 1), np.empty(self.pattern.size)
        for found, nodes, entries in zip(regressions, self.nodes, self.entries, strict=True):
            weights[entries], variances[nodes] = found.weights, found.variances[:, 0]
        return Conditionals(weights, variances)

    def by_field(self, by_prior: Conditionals, place: int) -> Array:
        """Return a gradient in the prior as one field's `pull` takes it."""
        field = self.fields[place]
        out = np.zeros(field.near.members.shape)
        # Padding has a weight of zero, so any entry may stand for it.
        by_prior.weights.take(self.entries[place], out=out[: field.size], mode="clip")
        out[: field.size, -1] = by_prior.variances[self.nodes[place]]
        return read_only(out)
