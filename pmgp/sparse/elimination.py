"""Conditions a sparse Gaussian on sparse information, one node at a time from the last.

The prior is xₖ = bᵀx + N(0, d), over the earlier nodes in k's list, and the data add −xᵀE x / 2 to
the log density. With ε the diagonal entry of E at node k, and e its entries with those nodes,

    g = 1 / (1 + d ε),   β = g (b − d e),   s = g (ε b + e)

The posterior is xₖ = βᵀx + N(0, g d), and integrating xₖ out adds b sᵀ + e βᵀ to E. The prior's
precision is never formed, so d may be as small as rounding, or so large that there is no prior.

Weights are the rows (−b, 1) of a unit triangle. E is held as the coefficients of xᵀE x, so twice
its entries off the diagonal. If the pattern lacks some pairs, the result is an incomplete factor.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pmgp.errors import NotPositiveDefiniteError
from pmgp.jit.arrays import DOUBLE, log_sum
from pmgp.jit.compiled import Compiled, compiled_sums
from pmgp.sparse import loops
from pmgp.sparse.pattern import Lists, PairPlaces, Pattern

Array = np.ndarray

# Data never widen a posterior, so 1 + d ε is at least 1. Below this, too many pairs were missing.
_LEAST_PIVOT = 0.5


class Conditionals(NamedTuple):
    """Each node given the earlier ones: the precision is AᵀD⁻¹A."""

    weights: Array  # A, by entry
    variances: Array  # D, by node


class Factor:
    """The posterior, given a prior and the information E, which it overwrites.

    `log_determinant` is that of the posterior's precision over the prior's.
    """

    def __init__(self, pattern: Pattern, prior: Conditionals, information: Array) -> None:
        self.pattern, self.prior, self.information = pattern, prior, information
        weights, pivots = DOUBLE.empty(pattern.entries), DOUBLE.empty(pattern.size)
        given = pattern.lists, pattern.pairs, prior, information
        if not _eliminate(*given, self._scratch(), weights, pivots):
            raise NotPositiveDefiniteError("The sparse factor of the posterior broke down.")
        self.posterior = Conditionals(weights, prior.variances / pivots)
        self.log_determinant = log_sum(pivots)

    def _scratch(self) -> Array:
        return DOUBLE.empty((2, int(np.diff(self.pattern.lists.starts).max())))

    def solve(self, table: Array) -> Array:
        """Return the posterior's covariance times the table, which it overwrites."""
        loops.solve_transposed(self.pattern.lists, self.posterior.weights, table)
        table *= self.posterior.variances[:, None]
        loops.solve(self.pattern.lists, self.posterior.weights, table)
        return table

    def slopes(self) -> tuple[Array, Conditionals]:
        """Return the gradients of `log_determinant` in the information and in the prior.

        The first is the posterior's covariance on the pattern, by Takahashi's recursion.
        """
        pattern, covariance = self.pattern, DOUBLE.empty(self.pattern.entries)
        by_prior = Conditionals(DOUBLE.empty(pattern.entries), DOUBLE.empty(pattern.size))
        given = pattern.lists, pattern.pairs, self.prior, self.information
        _reverse(*given, self._scratch(), covariance, by_prior)
        return covariance, by_prior


@Compiled
def _eliminate(
    lists: Lists,
    pairs: PairPlaces,
    prior: Conditionals,
    information: Array,
    scratch: Array,
    weights: Array,
    pivots: Array,
) -> bool:
    (starts, members), s = lists, scratch[0]
    for k in range(pivots.size - 1, -1, -1):
        first, last, d = starts[k], starts[k + 1] - 1, prior.variances[k]
        a, twice, out = prior.weights[first:last], information[first:last], weights[first:last]
        own, at = information[last], pairs.starts[k]
        pivots[k], weights[last] = 1.0 + d * own, 1.0
        if not pivots[k] > _LEAST_PIVOT:
            return False
        g = 1.0 / pivots[k]
        for p in range(a.size):
            s[p], out[p] = g * (0.5 * twice[p] - own * a[p]), g * (a[p] + 0.5 * d * twice[p])
        for p in range(a.size):
            member, left, right = members[first + p], -2.0 * a[p], -twice[p]
            row, places = information[starts[member] : starts[member + 1]], pairs.places[at:]
            for q in range(p):
                row[places[q]] += left * s[q] + right * out[q]
            row[row.size - 1] += 0.5 * (left * s[p] + right * out[p])
            at += p
    return True


@compiled_sums
def _reverse(
    lists: Lists,
    pairs: PairPlaces,
    prior: Conditionals,
    information: Array,
    scratch: Array,
    covariance: Array,
    by_prior: Conditionals,
) -> None:
    """Differentiate the elimination, from the first node on.

    With Σ among a list's members, the gradients are 2 Σ s in b and g ε − sᵀΣ s in d.
    """
    (starts, members), s, beta = lists, scratch[0], scratch[1]
    for k in range(starts.size - 1):
        first, last, d = starts[k], starts[k + 1] - 1, prior.variances[k]
        a, twice, at = prior.weights[first:last], information[first:last], pairs.starts[k]
        u, v, own = covariance[first:last], by_prior.weights[first:last], information[last]
        g = 1.0 / (1.0 + d * own)
        for p in range(a.size):
            s[p], beta[p] = g * (0.5 * twice[p] - own * a[p]), -g * (a[p] + 0.5 * d * twice[p])
        for p in range(a.size):
            member, beta_p, s_p = members[first + p], beta[p], s[p]
            row, places = covariance[starts[member] : starts[member + 1]], pairs.places[at:]
            u_p, v_p = row[row.size - 1] * beta_p, row[row.size - 1] * s_p
            for q in range(p):
                entry = row[places[q]]
                u_p, v_p = u_p + entry * beta[q], v_p + entry * s[q]
                u[q] += entry * beta_p
                v[q] += entry * s_p
            u[p], v[p], at = u_p, v_p, at + p
        variance, by_variance = g * d, g * own
        for p in range(a.size):
            variance, by_variance = variance + beta[p] * u[p], by_variance - s[p] * v[p]
            v[p] *= -2.0
        covariance[last], by_prior.variances[k], by_prior.weights[last] = variance, by_variance, 0.0
