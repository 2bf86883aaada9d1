"""The posterior of a part's level: its average over the data rows.

With weights w on the rows, the part's kernel K₁ and the rest of the covariance K₂, put a = K₁w and
b = K₂w. The level has the mean aᵀK⁻¹r and the variance aᵀK⁻¹b, and its covariance with the part at
a new input is the part's posterior mean there for the data b. None of these subtracts anything.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from pmgp.algebra.form import NOISE, Term, leaves_of
from pmgp.algebra.integrals import Integrals
from pmgp.algebra.points import Points, Target, distinct
from pmgp.conditioning.conditioned import BatchSolver, Conditioned
from pmgp.conditioning.products import blocks, times, with_the_data
from pmgp.conditioning.unconditioned import Unconditioned
from pmgp.solvers.seam import Solver

Array = np.ndarray

# Every part of one posterior needs the same products.
_PRODUCTS: WeakKeyDictionary[BatchSolver, dict[Term, Array]] = WeakKeyDictionary()


def row_weights(fit: Conditioned) -> Array:
    """Return equal weights (k, n) on each replicate's observed rows, or on a prior's every row."""
    seen = ~np.isnan(fit.observations.y) | isinstance(fit, Unconditioned)
    return seen / seen.sum(axis=1, keepdims=True)


def _batch_weights(fit: Conditioned, solving: BatchSolver) -> Array:
    every, rows = row_weights(fit)[solving.batch.replicates][0], solving.rows()
    if len(rows) == np.count_nonzero(every):
        return every[rows]
    # A repeat with no noise is not among the rows, and its twin counts for it.
    columns = sorted({column for leaf in leaves_of(fit.terms) for column in leaf.columns})
    codes = distinct(fit.observations.points.values[0][:, columns].T, fit.n)[0]
    return np.bincount(codes, every)[codes[rows]] / np.bincount(codes[rows])[codes[rows]]


def level_of(fit: Conditioned, selection: frozenset[int]) -> Level:
    terms = tuple(term for term in fit.terms if term.index in selection and term.summand != NOISE)
    if isinstance(fit, Unconditioned):
        return _PriorLevel(fit, terms)
    if fit.planner.method.is_exact:
        return Level(fit, terms)
    return (_LocalLevel if fit.planner.method.approximated(terms) else _FiniteLevel)(fit, terms)


class Level:
    """The average of some terms: its `mean` and its `variance`, (k,), before any `scale`."""

    def __init__(self, fit: Conditioned, terms: tuple[Term, ...]) -> None:
        self.fit, self.terms, self.selection = fit, terms, frozenset(t.index for t in terms)
        self.mean, self.variance = np.zeros((2, fit.k))
        self.weights = {solving: self._weights(solving) for solving in fit.batch_solvers}
        for solving in fit.batch_solvers:
            _ = solving.evidence  # Settles any jitter, which is part of K₂.
            replicates = solving.batch.replicates
            self.mean[replicates], self.variance[replicates] = self._moments(solving)

    def _weights(self, solving: BatchSolver) -> Array:
        return _batch_weights(self.fit, solving)

    def _product(self, solving: BatchSolver, terms: Sequence[Term]) -> Array:
        known, points = _PRODUCTS.setdefault(solving, {}), solving.batch.points
        for term in (each for each in terms if each not in known):
            at = with_the_data(points)
            known[term] = times(self.fit.planner, term, at, points, self.weights[solving])
        return sum((known[term] for term in terms), np.zeros(len(points)))[:, None]

    def _rest(self, solving: BatchSolver) -> Array:
        """Return b."""
        others = self._product(solving, [t for t in self.fit.terms if t not in self.terms])
        return others + (solving.batch.noise * self.weights[solving])[:, None]

    def _moments(self, solving: BatchSolver) -> tuple[Array, float]:
        columns = self._product(solving, self.terms), self._rest(solving), solving.batch.residuals
        white = solving.run(partial(_whitened, np.hstack(columns)))
        return white[:, 0] @ white[:, 2:], white[:, 0] @ white[:, 1]

    def _predicted(self, solving: BatchSolver, R: Array, other: Points | Integrals) -> Array:
        if isinstance(other, Integrals):
            return solving.run(partial(_integrated, R, other))
        return solving.predict(Target(other, self.selection), "none", R)[0]

    def _covariance(self, solving: BatchSolver, other: Points | Integrals) -> Array:
        """Return its covariance with the same terms at points, or with their integrals."""
        return self._predicted(solving, self._rest(solving), other)[:, 0]

    def _prior_covariance(self, other: Points | Integrals, data: Points, weights: Array) -> Array:
        if isinstance(other, Integrals):
            raise ValueError("This centred part has no integrals. Leave out center=True.")
        each = (times(self.fit.planner, term, other, data, weights) for term in self.terms)
        return sum(each, np.zeros(len(other)))

    def removed_from(self, spread: Array, other: Points | Integrals) -> Array:
        """Return the spread, (k, m) or (k, m, m), of `other` once the terms lose their level."""
        sizes = other.spans.length if isinstance(other, Integrals) else np.ones(len(other))
        half = -0.5 * self.variance[:, None] * sizes
        for solving in self.fit.batch_solvers:
            half[solving.batch.replicates] += self._covariance(solving, other)
        if spread.ndim == 2:
            return np.maximum(spread - 2 * half * sizes, 0.0)
        spread = spread - half[:, :, None] * sizes - sizes[:, None] * half[:, None, :]
        variances = np.einsum("kii->ki", spread)
        np.maximum(variances, 0.0, out=variances)
        return spread


class _PriorLevel(Level):
    def _weights(self, solving: BatchSolver) -> Array:
        return row_weights(self.fit)[0]

    def _moments(self, solving: BatchSolver) -> tuple[Array, float]:
        rows = with_the_data(self.fit.observations.points)
        return np.zeros(1), self._covariance(solving, rows).mean()

    def _covariance(self, solving: BatchSolver, other: Points | Integrals) -> Array:
        return self._prior_covariance(other, self.fit.observations.points, self.weights[solving])


# An approximate K⁻¹ does not undo the exact matrix of the terms that it approximates, and the level
# could be off by many of its sds. So these two never multiply by that matrix.


class _LocalLevel(Level):
    """The level of the approximated terms.

    Its mean is the average of their predictions at the rows. Given the data it is as uncertain as
    the level of all the rest, which has the variance wᵀb − bᵀK⁻¹b.
    """

    def _moments(self, solving: BatchSolver) -> tuple[Array, float]:
        batch, weights, rest = solving.batch, self.weights[solving], self._rest(solving)
        each = blocks(with_the_data(batch.points), solving.plan.block_size(len(weights)))
        means = np.vstack([self._predicted(solving, batch.residuals, rows) for rows in each])
        white = solving.run(partial(_whitened, rest))[:, 0]
        return weights @ means, weights @ rest[:, 0] - white @ white


class _FiniteLevel(Level):
    """The level of terms that stay exact: its prior, less what the data explain."""

    def _moments(self, solving: BatchSolver) -> tuple[Array, float]:
        own = self._product(solving, self.terms)
        white = solving.run(partial(_whitened, np.hstack([own, solving.batch.residuals])))
        prior = self.weights[solving] @ own[:, 0]
        return white[:, 0] @ white[:, 1:], prior - white[:, 0] @ white[:, 0]

    def _covariance(self, solving: BatchSolver, other: Points | Integrals) -> Array:
        prior = self._prior_covariance(other, solving.batch.points, self.weights[solving])
        return prior - self._predicted(solving, self._product(solving, self.terms), other)[:, 0]


def _whitened(R: Array, solver: Solver) -> Array:
    return solver.whiten(R)[0]


def _integrated(R: Array, integrals: Integrals, solver: Solver) -> Array:
    return solver.integrate(R, integrals)[0]
