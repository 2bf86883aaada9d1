"""The posterior of a part's level: its average over the data rows.

With weights w on the rows, the part's kernel K₁ and the rest of the covariance K₂, put a = K₁w and
b = K₂w. The level has the mean aᵀK⁻¹r and the variance aᵀK⁻¹b, and its covariance with the part at
a new input is the part's posterior mean there for the data b. None of these subtracts anything.
"""

from __future__ import annotations

from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from pmgp.algebra.form import NOISE, leaves_of
from pmgp.algebra.integrals import Integrals
from pmgp.algebra.points import Points, Target, distinct
from pmgp.conditioning.conditioned import BatchSolver, Conditioned
from pmgp.conditioning.products import times, with_the_data
from pmgp.conditioning.unconditioned import Unconditioned
from pmgp.solvers.seam import Solver

Array = np.ndarray

# Every part of one posterior needs the same products.
_PRODUCTS: WeakKeyDictionary[BatchSolver, tuple[Array, list[Array]]] = WeakKeyDictionary()


def row_weights(fit: Conditioned) -> Array:
    """Return equal weights (k, n) on each replicate's observed rows, or on a prior's every row."""
    seen = ~np.isnan(fit.observations.y) | isinstance(fit, Unconditioned)
    return seen / seen.sum(axis=1, keepdims=True)


def _products(fit: Conditioned, solving: BatchSolver) -> tuple[Array, list[Array]]:
    """Return w on the batch's rows, and each term's matrix times w."""
    if solving not in _PRODUCTS:
        points, rows = solving.batch.points, solving.rows()
        every = row_weights(fit)[solving.batch.replicates][0]
        weights = every[rows]
        if len(rows) < np.count_nonzero(every):
            # A repeat with no noise is not among the rows, and its twin counts for it.
            columns = sorted({column for leaf in leaves_of(fit.terms) for column in leaf.columns})
            codes = distinct(fit.observations.points.values[0][:, columns].T, fit.n)[0]
            own = codes[rows]
            weights = np.bincount(codes, every)[own] / np.bincount(own)[own]
        found = [
            times(fit.planner, term, with_the_data(points), points, weights) for term in fit.terms
        ]
        _PRODUCTS[solving] = weights, found
    return _PRODUCTS[solving]


class Level:
    """The average of some terms: its `mean` and its `variance`, (k,), before any `scale`."""

    def __init__(self, fit: Conditioned, selection: frozenset[int]) -> None:
        self.fit, self.mean, self.variance = fit, np.zeros(fit.k), np.zeros(fit.k)
        self.terms = tuple(t for t in fit.terms if t.index in selection and t.summand != NOISE)
        self._rest: dict[BatchSolver, Array] = {}
        if isinstance(fit, Unconditioned):
            self.variance += self._prior_covariance(with_the_data(fit.observations.points)).mean()
            return
        for solving in fit.batch_solvers:
            _ = solving.evidence  # Settles any jitter, which is part of K₂.
            (weights, products), batch = _products(fit, solving), solving.batch
            own, rest = np.zeros(len(weights)), batch.noise * weights
            for term, product in zip(fit.terms, products, strict=True):
                (own if term in self.terms else rest)[:] += product
            self._rest[solving] = rest[:, None]
            white = solving.run(partial(_whitened, np.column_stack([own, rest, batch.residuals])))
            self.variance[batch.replicates] = white[:, 0] @ white[:, 1]
            self.mean[batch.replicates] = white[:, 0] @ white[:, 2:]

    def _prior_covariance(self, at: Points) -> Array:
        fit, weights = self.fit, row_weights(self.fit)[0]
        each = (times(fit.planner, t, at, fit.observations.points, weights) for t in self.terms)
        return sum(each, np.zeros(len(at)))

    def covariance(self, other: Points | Integrals) -> Array:
        """Return its covariance (k, m) with the same terms at points, or with their integrals."""
        out = np.empty((self.fit.k, len(other)))
        if isinstance(self.fit, Unconditioned):
            if isinstance(other, Integrals):
                raise ValueError("A centred prior has no integrals here. Leave out center=True.")
            return np.broadcast_to(self._prior_covariance(other), out.shape)
        for solving, rest in self._rest.items():
            if isinstance(other, Integrals):
                found = solving.run(partial(_integrated, rest, other))
            else:
                target = Target(other, frozenset(term.index for term in self.terms))
                found = solving.predict(target, "none", rest)[0]
            out[solving.batch.replicates] = found[:, 0]
        return out

    def removed_from(self, spread: Array, other: Points | Integrals) -> Array:
        """Return the spread, (k, m) or (k, m, m), of `other` once the terms lose their level."""
        sizes = other.spans.length if isinstance(other, Integrals) else np.ones(len(other))
        half = self.covariance(other) - 0.5 * self.variance[:, None] * sizes
        if spread.ndim == 2:
            return np.maximum(spread - 2 * half * sizes, 0.0)
        spread = spread - half[:, :, None] * sizes - sizes[:, None] * half[:, None, :]
        variances = np.einsum("kii->ki", spread)
        np.maximum(variances, 0.0, out=variances)
        return spread


def _whitened(R: Array, solver: Solver) -> Array:
    return solver.whiten(R)[0]


def _integrated(R: Array, integrals: Integrals, solver: Solver) -> Array:
    return solver.integrate(R, integrals)[0]
