"""The posterior of some terms' average over the data rows, which centring subtracts.

With weights w on the rows, those terms' kernel K₁ and the rest of the covariance K₂, put a = K₁w
and b = K₂w. The average has the mean aᵀK⁻¹r and the variance aᵀK⁻¹b, and its covariance with the
terms at a new input is their posterior mean there for the data b. No formula has a subtraction.
"""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from pmgp.algebra.form import NOISE, KernelTerm, leaves_of
from pmgp.algebra.integrals import Integrals
from pmgp.algebra.points import Points, Target, distinct
from pmgp.conditioning.conditioned import BatchSolver, Conditioned
from pmgp.conditioning.products import blocks, kernel_times, rows_as_new_points
from pmgp.conditioning.unconditioned import Unconditioned
from pmgp.jit.arrays import DOUBLE, pinned

Array = np.ndarray

# Each term's kernel times w. Every part of one posterior needs the same products.
_PRODUCTS: WeakKeyDictionary[BatchSolver, dict[KernelTerm, Array]] = WeakKeyDictionary()


def row_weights(conditioned: Conditioned) -> Array:
    """Return equal weights (k, n) on each replicate's observed rows, or on a prior's every row."""
    if (seen := conditioned.observed) is None:
        missing = pinned(np.isnan(conditioned.observations.y))
        seen = (missing == 0) | isinstance(conditioned, Unconditioned)
    return seen / seen.sum(axis=1, keepdims=True)


def average_of(conditioned: Conditioned, selection: frozenset[int]) -> Average:
    """Return the posterior of the average over the observed rows of the selected terms."""
    terms = tuple(x for x in conditioned.terms if x.index in selection and x.summand != NOISE)
    if isinstance(conditioned, Unconditioned):
        return _PriorAverage(conditioned, terms)
    if (method := conditioned.planner.method.approximation) is None:
        return Average(conditioned, terms)
    return (_ApproximatedAverage if method.approximated(terms) else _ExactAverage)(
        conditioned, terms
    )


class Average:
    """The posterior of wᵀf₁: `mean` and `variance` (k,), before any `scale_prior` factor."""

    def __init__(self, conditioned: Conditioned, terms: tuple[KernelTerm, ...]) -> None:
        self.conditioned, self.terms = conditioned, terms
        self.weights = {system: self._weights(system) for system in conditioned.batch_solvers}
        moments = {
            system: self._moments(system.with_final_jitter())
            for system in conditioned.batch_solvers
        }
        self.mean = conditioned.by_replicate(lambda system: moments[system][0])
        self.variance = conditioned.by_replicate(lambda system: moments[system][1].reshape(1))

    def _weights(self, system: BatchSolver) -> Array:
        conditioned, rows = self.conditioned, system.rows()
        every = row_weights(conditioned)[system.batch.replicates][0]
        if np.count_nonzero(every[rows]) == np.count_nonzero(every):
            return every[rows]
        # A noise-free duplicate is not among the solver's rows, so its original takes its weight.
        columns = sorted(
            {column for leaf in leaves_of(conditioned.terms) for column in leaf.columns}
        )
        X = conditioned.observations.points.values[0]
        codes = distinct(X[:, columns].T, conditioned.n)[0]
        return np.bincount(codes, every)[codes[rows]] / np.bincount(codes[rows])[codes[rows]]

    def _product(self, system: BatchSolver, terms: Sequence[KernelTerm]) -> Array:
        """Return these terms' kernel times w, as a column."""
        known, points = _PRODUCTS.setdefault(system, {}), system.batch.points
        for term in (each for each in terms if each not in known):
            at = rows_as_new_points(points)
            known[term] = kernel_times(system.planner, term, at, points, self.weights[system])
        return sum((known[term] for term in terms), np.zeros(len(points)))[:, None]

    def column(self, system: BatchSolver) -> Array:
        """Return b = K₂w, (rows, 1), whose posterior mean `centred` needs."""
        others = self._product(system, [x for x in self.conditioned.terms if x not in self.terms])
        return others + (system.batch.noise * self.weights[system])[:, None]

    def _moments(self, system: BatchSolver) -> tuple[Array, Array]:
        columns = self._product(system, self.terms), self.column(system), system.batch.residuals
        white = system.whiten(np.hstack(columns))
        return white[:, 0] @ white[:, 2:], white[:, 0] @ white[:, 1]

    def _covariance(self, other: Points | Integrals, predicted: Array) -> Array:
        """Return its covariance (k, m) with the same terms at points, or with their integrals."""
        return predicted

    def _prior_covariance(self, other: Points | Integrals, data: Points, weights: Array) -> Array:
        if isinstance(other, Integrals):
            raise ValueError("This centred part has no integrals. Leave out center=True.")
        planner = self.conditioned.planner
        products = (kernel_times(planner, term, other, data, weights) for term in self.terms)
        return sum(products, np.zeros(len(other)))

    def centred(self, spread: Array, other: Points | Integrals, predicted: Array) -> Array:
        """Return the variances (k, m) or covariances (k, m, m) of `other` less the average.

        `predicted` is the posterior mean of `other` for the data `column`.
        """
        sizes = other.spans.length if isinstance(other, Integrals) else np.ones(len(other))
        half = self._covariance(other, predicted) - 0.5 * self.variance[:, None] * sizes
        if spread.ndim == 2:
            return np.maximum(spread - 2 * half * sizes, 0.0)
        spread = spread - half[:, :, None] * sizes - sizes[:, None] * half[:, None, :]
        variances = np.einsum("kii->ki", spread)
        np.maximum(variances, 0.0, out=variances)
        return spread


class _PriorAverage(Average):
    def _weights(self, system: BatchSolver) -> Array:
        return row_weights(self.conditioned)[0]

    def column(self, system: BatchSolver) -> Array:
        return DOUBLE.zeros((len(system.batch.points), 1))

    def _moments(self, system: BatchSolver) -> tuple[Array, Array]:
        rows = rows_as_new_points(self.conditioned.observations.points)
        return np.zeros(1), self._covariance(rows, np.zeros(1)).mean()

    def _covariance(self, other: Points | Integrals, predicted: Array) -> Array:
        [weights] = self.weights.values()
        return self._prior_covariance(other, self.conditioned.observations.points, weights)


# An approximate K⁻¹ does not undo the exact matrix of the terms that it approximates, and the
# average could be off by many of its sds. So these two never multiply by that matrix.


class _ApproximatedAverage(Average):
    """The average of the terms that a solver approximates.

    Its mean is the average of their predictions at the rows, and its variance that for the data b.
    """

    def _moments(self, system: BatchSolver) -> tuple[Array, Array]:
        weights, R = self.weights[system], np.hstack([self.column(system), system.batch.residuals])
        selection = frozenset(term.index for term in self.terms)
        pieces = blocks(
            rows_as_new_points(system.batch.points), system.plan.block_size(len(weights))
        )
        means = np.vstack([system.predict(Target(x, selection), "none", R)[0] for x in pieces])
        return weights @ means[:, 1:], weights @ means[:, 0]


class _ExactAverage(Average):
    """The average of terms that such a solver keeps exact, with the variance wᵀa − aᵀK⁻¹a."""

    def column(self, system: BatchSolver) -> Array:
        return self._product(system, self.terms)

    def _moments(self, system: BatchSolver) -> tuple[Array, Array]:
        a = self.column(system)
        white = system.whiten(np.hstack([a, system.batch.residuals]))
        prior = self.weights[system] @ a[:, 0]
        return white[:, 0] @ white[:, 1:], prior - white[:, 0] @ white[:, 0]

    def _covariance(self, other: Points | Integrals, predicted: Array) -> Array:
        def prior(system: BatchSolver) -> Array:
            return self._prior_covariance(other, system.batch.points, self.weights[system])[None]

        return self.conditioned.by_replicate(prior) - predicted
