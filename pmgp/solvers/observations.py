"""The data at one value of the hyperparameters, and the rows that a solver is given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from pmgp.algebra.covariance import diagonal, on_pairs
from pmgp.algebra.form import Form, KernelTerm, leaves_of
from pmgp.algebra.pairs import PairList
from pmgp.algebra.points import Points, distinct
from pmgp.errors import InvalidKernelError
from pmgp.jit.arrays import all_finite, contiguous, is_varying, pinned

Array = np.ndarray


class EvidenceInputs[T](NamedTuple):
    """What the log evidence is a function of: graphs, arrays, or anything that goes with those."""

    y: T
    mean: T
    noise: T
    scale_prior: T
    slots: Sequence[T]

    @classmethod
    def of(cls, flat: Sequence[T]) -> EvidenceInputs[T]:
        y, mean, noise, scale_prior, *slots = flat
        return cls(y, mean, noise, scale_prior, slots)

    @property
    def X(self) -> T:
        return self.slots[0]

    def flat(self) -> list[T]:
        return [self.y, self.mean, self.noise, self.scale_prior, *self.slots]


class Batch(NamedTuple):
    """Replicates that are observed at the same rows."""

    replicates: Array | slice
    rows: Array | None  # None for all
    points: Points
    noise: Array
    residuals: Array  # (rows, replicates)
    level: Array | None = None  # a constant mean that is still to be taken from them

    def levelled(self) -> Batch:
        if self.level is None:
            return self
        return self._replace(residuals=self.residuals - self.level, level=None)


@dataclass(frozen=True)
class Observations:
    """A Gaussian regression as arrays: y (k, n), its mean, its noise and the kernel's slots."""

    y: Array  # (k, n), NaN where not observed
    mean: Array  # broadcasts against y
    noise: Array  # (n,), or (1,)
    scale_prior: Array  # (a, b) of an inverse-gamma prior on a factor of K, or empty
    points: Points

    @classmethod
    def of(cls, form: Form, arrays: Sequence[Array]) -> Observations:
        """Gather the `EvidenceInputs`, which come flat."""
        y, mean, noise, scale_prior, slots = EvidenceInputs.of(arrays)
        n = len(slots[0])
        if y.shape[1] != n:
            raise ValueError(
                f"X has {n} rows but y has {y.shape[1]} values. Pass one value of y for each row "
                "of X; use NaN for a missing one."
            )
        if len(noise) not in (1, n):
            raise ValueError(
                f"X has {n} rows but sigma has {len(noise)} values. Pass one value for all rows, "
                "or one for each."
            )
        if mean.shape[0] not in (1, len(y)) or mean.shape[1] not in (1, n):
            raise ValueError(
                f"X has {n} rows but mean_func gave {mean.size} values. Give one a row."
            )
        return cls(y, mean, noise, scale_prior, Points(slots, form.roles))

    def batches(self, terms: tuple[KernelTerm, ...], merge_repeats: bool) -> list[Batch]:
        """Leave out the rows that are not observed, and those that only repeat another."""
        is_noisy = bool(self.noise.min() > 0)
        if is_noisy and is_varying(self.mean) and self.mean.size == 1 and all_finite(self.mean):
            # In a recording, y then stays a constant.
            batches = replace(self, mean=np.zeros((1, 1))).batches(terms, merge_repeats)
            return [batch._replace(level=self.mean) for batch in batches]
        residuals = self.y - self.mean
        if is_noisy and all_finite(self.y) and all_finite(self.mean):
            return [Batch(slice(None), None, self.points, self.noise, contiguous(residuals.T))]
        seen = pinned(np.isnan(self.y)) == 0
        if not all_finite(residuals[seen]):
            raise InvalidKernelError("y holds infinity, or mean_func gave NaN or infinity.")
        if not np.all(np.broadcast_to(self.noise, seen.shape)[seen] >= 0):
            raise InvalidKernelError("The noise variance is negative or NaN. Check sigma.")
        batches = []
        patterns, pattern_of = (
            np.unique(seen, axis=0, return_inverse=True) if len(seen) > 1 else (seen, np.zeros(1))
        )
        for number, pattern in enumerate(patterns):
            replicates, rows = np.flatnonzero(pattern_of == number), np.flatnonzero(pattern)
            if not len(rows):
                raise ValueError("Every value of y is NaN. Pass at least one observation.")
            if merge_repeats and not is_noisy:
                rows = self._without_repeats(terms, replicates, rows, residuals)
            noise = self.noise if len(self.noise) == 1 else self.noise[rows]
            chosen = residuals[np.ix_(replicates, rows)].T.copy()
            batches.append(Batch(replicates, rows, self.points.take(rows), noise, chosen))
        return batches

    def _without_repeats(
        self, terms: tuple[KernelTerm, ...], replicates: Array, rows: Array, residuals: Array
    ) -> Array:
        """Drop noise-free rows that say what an earlier one said, and refuse any that differ."""
        exact = rows[np.broadcast_to(self.noise, len(self.points))[rows] == 0]
        columns = sorted({column for leaf in leaves_of(terms) for column in leaf.columns})
        codes, first = distinct(self.points.values[0][exact][:, columns].T, len(exact))
        later = exact != exact[first[codes]]
        if not later.any():
            return rows
        repeat, original = exact[later], exact[first[codes]][later]
        # A user's kernel may go by row, as white noise does. Then equal inputs are not repeats.
        between = on_pairs(
            terms, self.points, self.points, PairList(repeat, original, original + 1)
        )
        same = np.isclose(between, diagonal(terms, self.points)[repeat], rtol=1e-14, atol=0)
        repeat, original, values = repeat[same], original[same], residuals[replicates]
        rounding = 1e-14 * np.abs(self.y[np.ix_(replicates, original)])
        conflicts = np.any(np.abs(values[:, repeat] - values[:, original]) > rounding, axis=0)
        if conflicts.any():
            raise InvalidKernelError(
                f"Rows {original[conflicts][0]} and {repeat[conflicts][0]} have the same inputs "
                "and different values of y, but there is no noise to explain it. Pass a sigma "
                "above 0, or remove one of the rows."
            )
        return np.setdiff1d(rows, repeat)

    def scale(self, quadratic: Array, n: int | Array) -> tuple[Array, Array]:
        """Return what multiplies the posterior covariance, and the degrees of freedom."""
        if not self.scale_prior.size:
            return np.ones_like(quadratic), np.full_like(quadratic, np.inf)
        a, b = self.scale_prior
        if not (a > 0 and b > 0):
            raise InvalidKernelError(f"scale_prior is ({a}, {b}). Pass two positive numbers.")
        return (2 * b + quadratic) / (2 * a + n), np.broadcast_to(2 * a + n, quadratic.shape)

    def log_evidence(
        self, quadratic: Array, log_determinant: Array | float, n: int | Array
    ) -> Array:
        """Return the normal log density, or Student's if the scale is integrated out."""
        if not self.scale_prior.size:
            return -0.5 * (quadratic + (log_determinant + n * np.log(2 * np.pi)))
        a, b = self.scale_prior
        constant = special.gammaln(a + n / 2) - special.gammaln(a) - n / 2 * np.log(2 * np.pi * b)
        return constant - 0.5 * log_determinant - (a + n / 2) * np.log1p(quadratic / (2 * b))

    def by_scale_prior(self, quadratic: Array, n: int) -> Array:
        """Return the gradient of one replicate's `log_evidence` in (a, b)."""
        a, b = self.scale_prior
        by_a = special.digamma(a + n / 2) - special.digamma(a) - np.log1p(quadratic / (2 * b))
        return np.concatenate([by_a, a / b - (2 * a + n) / (2 * b + quadratic)])
