"""The intrinsic autoregression u on a map of areas, scaled, and its posterior.

Its precision is the graph's Laplacian. Each connected part sums to zero, and is scaled so that the
geometric mean of its variances is 1 (Freni-Sterrantino, Ventrucci and Rue 2018).
"""

from __future__ import annotations

import hashlib
from functools import cached_property, lru_cache

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import splu

from pmgp.jit.arrays import DOUBLE, log_sum, read_only, sums_by
from pmgp.jit.lanes import LANES
from pmgp.jit.recording import recording_by
from pmgp.sparse import loops
from pmgp.sparse.elimination import Conditionals, Factor
from pmgp.sparse.pattern import Pattern

Array = np.ndarray

# A prior variance that leaves a node to its information alone.
_FLAT = 2.0**100
_ENTRIES_AT_ONCE, _MOST_HELD_NODES = 2**21, 3000


def adjacency_of(edges: Array) -> Adjacency:
    """Return the map with these pairs of numbers, (edges, 2). Equal maps are one object."""
    return _adjacency(np.unique(np.sort(np.asarray(edges, float)), axis=0).tobytes())


@lru_cache(maxsize=8)
def _adjacency(edges: bytes) -> Adjacency:
    return Adjacency(edges)


class Adjacency:
    """The areas that touch another are its nodes. It is known by the bytes of its sorted edges."""

    def __init__(self, edges: bytes) -> None:
        self._edges, self._digest = edges, hashlib.sha256(edges).hexdigest()[:32]
        self._areas, ends = np.unique(np.frombuffer(edges), return_inverse=True)
        self.size = n = len(self._areas)
        touch = sparse.csr_array((np.ones(len(ends) // 2), (ends[::2], ends[1::2])), (n, n))
        with recording_by(None):
            self.pattern, ranks = _filled(touch := touch + touch.T)
            self._nodes = self.pattern.nodes[ranks].astype(np.intp)
            self.edges = read_only(np.sort(self._nodes[ends].reshape(-1, 2)).T.copy())
            self.parts = np.empty(n, np.intp)
            self.parts[self._nodes] = csgraph.connected_components(touch)[1]
            self.counts, self.roots = np.bincount(self.parts), np.unique(self.parts, True)[1]
            flat = np.where(np.isin(np.arange(n), self.roots), 0.0, _FLAT)
            self.flat = Conditionals(read_only(np.zeros(self.pattern.entries)), read_only(flat))
            self._scale(np.ones(len(self.counts)))
            logarithms = np.bincount(self.parts, np.log(self.prior.variances))
            self._scale(np.exp(logarithms / self.counts))
            self.variances = self.prior.variances

    def _scale(self, by_part: Array) -> None:
        self.weights, laplacian = by_part[self.parts[self.edges[0]]], np.zeros(self.pattern.entries)
        laplacian[self.pattern.locate(self.edges[1], self.edges[0][:, None])[:, 0]] = (
            -2 * self.weights
        )
        laplacian[self.pattern.diagonal] = np.bincount(self.edges.ravel(), np.tile(self.weights, 2))
        self.laplacian = read_only(laplacian)
        self.prior = ZeroSum(self, np.zeros(self.size))

    def __repr__(self) -> str:
        return f"Adjacency({self._digest})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Adjacency) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __reduce__(self) -> tuple[object, ...]:
        return _adjacency, (self._edges,)

    def nodes_of(self, areas: Array) -> tuple[Array, Array]:
        """Return each area's node, and a 1; or for an island, any node and a 0."""
        places = np.minimum(np.searchsorted(self._areas, areas), self.size - 1)
        return self._nodes[places], 1.0 * (self._areas[places] == areas)

    def totals(self, table: Array) -> Array:
        """Return, for each node, the sum of the rows of its part."""
        return sums_by(self.parts, table, len(self.counts)).take(self.parts, axis=0)

    @cached_property
    def covariance(self) -> Array:
        return self.prior.between(*[np.arange(self.size)] * 2)

    def covariance_of(self, first: Array, second: Array) -> Array:
        """Return the prior covariance of each pair of nodes."""
        if np.array_equal(first, second):
            return self.variances[first]
        with recording_by(None):
            if self.size <= _MOST_HELD_NODES:
                return self.covariance[first, second]
            (rows, i), (columns, j) = (np.unique(x, return_inverse=True) for x in (first, second))
            if len(rows) < len(columns):
                return self.prior.between(columns, rows)[j, i]
            return self.prior.between(rows, columns)[i, j]


def _filled(touch: sparse.csr_array) -> tuple[Pattern, Array]:
    """Return the exact factor's pattern in a minimum-degree order, and each area's rank in it."""
    n = touch.shape[0]
    matrix = (sparse.diags_array(1 + touch.sum(axis=0)) - touch).tocsc()
    options = {"diag_pivot_thresh": 0.0, "options": {"SymmetricMode": True}}
    ranks = n - 1 - splu(matrix, "MMD_AT_PLUS_A", **options).perm_c
    order = np.argsort(ranks)
    lower = sparse.tril(touch[order][:, order], format="csr")
    lists = [set(each.tolist()) for each in np.split(lower.indices, lower.indptr[1:-1])]
    for own in filter(None, reversed(lists)):
        # Its latest member inherits the others.
        lists[max(own)] |= own - {max(own)}
    members = np.fromiter((x for k, own in enumerate(lists) for x in (*own, k)), np.int32)
    starts = np.cumsum([0, *(len(own) + 1 for own in lists)])
    links = sparse.csr_array((np.ones(len(members), bool), members, starts), (n, n))
    return Pattern(links, np.arange(n), np.zeros((n, 0))), ranks


class ZeroSum:
    """u, given observations of its nodes with these precisions. Tables have a row for each node.

    The factor holds each part's first node, its root, at zero, and leaves the covariance Σ. With
    c = Σ 1 and the others' response β to the root, conditioning on the sum gives the covariance

        Σ − c cᵀ / 1ᵀc + q qᵀ / p,   q = β − c · 1ᵀβ / 1ᵀc,   p = (1ᵀβ)² / 1ᵀc + ε

    where ε is the information that reaches the root. So a part needs no observation.
    """

    def __init__(self, adjacency: Adjacency, precisions: Array) -> None:
        self.adjacency, pattern, roots = adjacency, adjacency.pattern, adjacency.roots
        information = DOUBLE.copy(adjacency.laplacian)
        information[pattern.diagonal] = adjacency.laplacian[pattern.diagonal] + precisions
        self.factor = Factor(pattern, adjacency.flat, information)
        beta = DOUBLE.copy(1.0 * (adjacency.flat.variances == 0)[:, None])
        loops.solve(pattern.lists, self.factor.posterior.weights, beta)
        c = self.factor.solve(DOUBLE.copy(np.ones((adjacency.size, 1))))
        response, spread = adjacency.totals(beta), adjacency.totals(c)
        p = response**2 / spread + information[pattern.diagonal[roots[adjacency.parts]]][:, None]
        self._removed, self._added = (
            c / np.sqrt(spread),
            (beta - c * response / spread) / np.sqrt(p),
        )
        # Up to a constant, which the prior's has too.
        self.log_determinant = self.factor.log_determinant + log_sum((p * spread)[roots])

    def solve(self, table: Array) -> Array:
        """Return the covariance times the table."""
        k, totals = table.shape[1], self.adjacency.totals
        padded = DOUBLE.zeros((len(table), k + -k % LANES * (k > 2)))
        padded[:, :k] = table
        added, removed = (x * totals(x * table) for x in (self._added, self._removed))
        return self.factor.solve(padded)[:, :k] + (added - removed)

    @cached_property
    def variances(self) -> Array:
        pinned = self.factor.slopes()[0][self.adjacency.pattern.diagonal]
        return pinned + (self._added**2 - self._removed**2)[:, 0]

    def between(self, rows: Array, columns: Array) -> Array:
        """Return the covariance of some nodes with others."""
        nodes = np.arange(self.adjacency.size)[:, None]
        pieces = np.array_split(columns, len(columns) * len(nodes) // _ENTRIES_AT_ONCE + 1)
        return np.hstack([self.solve(1.0 * (nodes == x)).take(rows, axis=0) for x in pieces])
