"""What every solver offers. K is the covariance of the observations, noise included."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from pmgp.algebra.covariance import matrix
from pmgp.algebra.form import KernelTerm, leaves_of
from pmgp.algebra.integrals import Integrals
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Gradient, Points, Target
from pmgp.errors import Declined, NotPositiveDefiniteError
from pmgp.jit.arrays import as_doubles
from pmgp.jit.extended import is_extended
from pmgp.jit.threads import one_blas_thread

Array = np.ndarray
type Spread = Literal["none", "diagonal", "full"]
# The diagonal of RᵀK⁻¹R, (k,), and log det K.
type EvidenceTerms = tuple[Array, float]

# Entries in the largest temporary array of any work that goes in blocks.
BLOCK_ENTRIES = 2**21
# With no noise, a squared pivot below this share of its row's variance is rounding error.
PIVOT_FLOOR = 1e-13
# How many times a variance may exceed what the data leave of it, for six digits to hold: in
# doubles, and in double-doubles.
DOUBLE_LOSS, EXTENDED_LOSS = 1e8, 1e20
# The `replicates` of a score with no determinant. Nested solvers divide by its root.
NEXT_TO_NONE = 1e-100
_LONG_SECONDS = 3.0
MORE_NOISE = (
    "It has room for doubles while sigma, or the sd that a likelihood leaves for one row, is over "
    "a thousandth of the kernel's sd. Bound their priors to keep it so."
)


@dataclass(frozen=True)
class PlanRequest:
    """What a solver may look at when it plans."""

    points: Points
    noise: Array  # (n,), or (1,) for all rows
    varying: frozenset[int]  # slots that change between evaluations, or that are differentiated
    evaluations: int  # about how many evaluations will follow
    harmonics: Mapping[Leaf, int]  # where each Periodic's cosine series may be cut
    vague: bool = False  # whether the terms of finite rank would drown the noise in a dense matrix
    data_may_change: bool = True  # whether slots that are not `varying` may, as by pm.set_data
    in_turn: bool = False  # whether rows must go in their order, so neither pooled nor on a lattice
    of_sites: bool = False  # whether the noise stands for a likelihood, so a user cannot change it


class Score(NamedTuple):
    quadratic: Array  # (k,) the diagonal of RᵀK⁻¹R
    log_determinant: float
    by_values: Array  # (n, k) the gradient in R, which is −K⁻¹R
    by_noise: Array  # shaped like the noise


class Forecast(NamedTuple):
    """Some rows predicted from those up to a cut-off, and the evidence terms of those."""

    rows: Array
    errors: Array  # (rows, k)
    variances: Array  # (rows,) with the noise
    seen: int  # the number of rows up to the cut-off
    quadratic: Array  # (k,)
    log_determinant: float


class Plan(ABC):
    """A solver for one data set, with everything that outlasts the parameter values."""

    name: str
    terms: tuple[KernelTerm, ...]
    seconds: float  # for one gradient, as `costs` reckons
    column_seconds: float  # for each further column of R
    memory: float  # bytes
    detail: str = ""
    approximation: str = ""  # what to tell the user, if the results are not exact
    block_of: Array | None = None  # for each row, if K is block diagonal
    can_extend = False  # whether double-double points give its solver more digits
    is_dense = False  # whether it factors the whole covariance of its distinct rows
    is_linear = False  # whether it stays linear in n on any subset of the rows
    is_filter = False  # whether its solver has `forecasts` and `evidence_and_tail`
    stays_cheapest = False  # whether no other solver could win with more rows
    ample_jitter = 0.0  # a share of the variance that always suffices, if that is above the usual

    @abstractmethod
    def solver(self, points: Points, noise: Array) -> Solver:
        """Return the solver for these values."""

    @property
    def rounded_terms(self) -> tuple[KernelTerm, ...]:
        """The terms that go into a factorisation, whose variance jitter is a share of."""
        return self.terms

    def least_jitter(self, noise: Array) -> float:
        """Return the least jitter worth trying, as a share of the variance of `rounded_terms`."""
        if not self.can_extend:
            return 0.1 / DOUBLE_LOSS
        return 1 / EXTENDED_LOSS if noise.min() > 0 else PIVOT_FLOOR

    def fits(self, points: Points, noise: Array) -> bool:
        """Whether what the plan found in the data, such as ties or a grid, still holds."""
        return True

    @property
    def gains_from_threads(self) -> bool:
        # NumPy and SciPy each bring a pool of BLAS threads, which spin while the other's work.
        # Short calls to both in turn took up to eight times as long as on one thread.
        return self.seconds > _LONG_SECONDS

    def threads(self) -> AbstractContextManager[None]:
        """Return the context to use a solver in."""
        return nullcontext() if self.gains_from_threads else one_blas_thread

    def seconds_by_point(self, new: Points) -> float:
        """Return the time of a prediction's work that must be done afresh for each new point."""
        return 0.0

    def block_size(self, n: int) -> int:
        """Return how many new points to predict at once."""
        return max(BLOCK_ENTRIES // n, 64)


class Solver(ABC):
    """K at fixed values. R is n × k. Any method may raise `NotPositiveDefiniteError`."""

    def __init__(self, plan: Plan, points: Points, noise: Array) -> None:
        self.terms, self.block_of = plan.terms, plan.block_of
        self.points, self.noise, self.rows = points, noise, len(points)

    @abstractmethod
    def whiten(self, R: Array) -> tuple[Array, float]:
        """Return W, linear in R, with WᵀW = RᵀK⁻¹R; and log det K."""

    def expect(self, R: Array, white: Callable[[], Array]) -> Array:
        """Return R, which comes next. A solver that iterates may take its `whiten` from `white`."""
        return R

    def evidence(self, R: Array) -> tuple[Array, float]:
        """Return the diagonal of RᵀK⁻¹R, and log det K."""
        white, log_determinant = self.whiten(R)
        return np.einsum("ij,ij->j", white, white), log_determinant

    @abstractmethod
    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        """Differentiate −(tr RᵀK⁻¹R + replicates · log det K)/2.

        The gradient in the kernel's slots is added to `gradient`.
        """

    def score_less(self, R: Array, level: Array, replicates: float, gradient: Gradient) -> Score:
        """Return the score of R − level, for one number. A solver may cache its work on R."""
        return self.score(R - level, replicates, gradient)

    @abstractmethod
    def solve(self, R: Array) -> Array:
        """Return K⁻¹R."""

    @abstractmethod
    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        """Return means (m, k), and variances (m,), their covariance (m, m) or a zero."""

    @abstractmethod
    def precision_diagonal(self) -> Array:
        """Return the diagonal of K⁻¹."""

    def precision_bound(self) -> Array | None:
        """If diag K⁻¹ comes from a subtraction, return its first operand, to judge rounding."""
        return None

    def precision_blocks(self, groups: list[Array]) -> list[Array]:
        """Return the block of K⁻¹ for each set of rows."""
        blocks = []
        for batch in self._probes(groups):
            probes = np.zeros((self.rows, max(start + len(rows) for rows, start in batch)))
            for rows, start in batch:
                probes[rows, start + np.arange(len(rows))] = 1.0
            solved = self.solve(probes)
            blocks += [solved[rows, start : start + len(rows)] for rows, start in batch]
        return blocks

    def _probes(self, groups: list[Array]) -> Iterator[list[tuple[Array, int]]]:
        """Give each group columns of the identity. Independent groups may share theirs."""
        if self.block_of is not None:
            touched = np.concatenate([np.unique(self.block_of[rows]) for rows in groups])
            if len(np.unique(touched)) == len(touched):
                yield [(rows, 0) for rows in groups]
                return
        batch: list[tuple[Array, int]] = []
        width = 0
        for rows in groups:
            if batch and (width + len(rows)) * self.rows > BLOCK_ENTRIES:
                yield batch
                batch, width = [], 0
            batch.append((rows, width))
            width += len(rows)
        yield batch

    def innovations(self, R: Array) -> tuple[Array, Array]:
        """Return each row's error (n, k) and variance (n,) given the rows above it."""
        raise Declined(f"{type(self).__name__} has no one-step form.")

    def forecasts(self, R: Array, times: Array, windows: Array) -> list[Forecast]:
        """Predict, in one pass, the rows with `times` in each sorted window (cut-off, end]."""
        raise Declined(f"{type(self).__name__} does not take the rows in one pass.")

    def evidence_and_tail(self, R: Array, first: int) -> tuple[EvidenceTerms, EvidenceTerms | None]:
        """Return `evidence`, and the share in it of the rows from `first` on, if that is free."""
        return self.evidence(R), None

    def integrate(self, R: Array, integrals: Integrals) -> tuple[Array, Array]:
        """Return the means cᵀK⁻¹R and the spread C − cᵀK⁻¹c, for covariances c with the data."""
        terms, data, m = integrals.among(self.terms), self.points.in_doubles(), len(integrals)
        step = m if integrals.pairs else max(BLOCK_ENTRIES // (4 * len(R)), 1)
        means, spreads = [], []
        for start in range(0, m, step):
            some = integrals.take(np.arange(start, min(start + step, m)))
            white = self.whiten(np.hstack([some.cross(terms, data).T, R]).copy())[0]
            own = white[:, : len(some)].T
            means.append(own @ white[:, len(some) :])
            spreads.append(some.prior(terms, data) - explained(own, some.spread))
        return np.concatenate(means), np.concatenate(spreads)

    def sampling_variance(self, target: Target, true_noise: Array) -> Array:
        """Return the variance of the posterior mean when only the noise is drawn again."""
        weights = self.solve(
            matrix(target.among(self.terms), target.points, self.points.in_doubles()).T
        )
        return np.broadcast_to(true_noise, len(weights)) @ weights**2

    def unexplained(self, prior: Array, removed: Array, can_extend: bool) -> Array:
        """Return prior − removed as doubles. Raise if it `can_extend` and few digits are left."""
        left = prior - removed
        if can_extend and left.ndim and not is_extended(left):
            before, after = (
                np.diagonal(each) if left.ndim == 2 else each for each in (prior, left)
            )
            if np.any(10 * DOUBLE_LOSS * self.points.slack * after < before):
                raise NotPositiveDefiniteError(
                    "A posterior variance is below the prior's rounding."
                )
        return as_doubles(left)


class Shortcut(Solver):
    """A faster way to some of a `general` solver's results, which gives all the others."""

    @property
    @abstractmethod
    def general(self) -> Solver: ...

    def whiten(self, R: Array) -> tuple[Array, float]:
        return self.general.whiten(R)

    def solve(self, R: Array) -> Array:
        return self.general.solve(R)

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        return self.general.predict(R, target, spread)

    def precision_diagonal(self) -> Array:
        return self.general.precision_diagonal()

    def precision_bound(self) -> Array | None:
        return self.general.precision_bound()

    def precision_blocks(self, groups: list[Array]) -> list[Array]:
        return self.general.precision_blocks(groups)

    def innovations(self, R: Array) -> tuple[Array, Array]:
        return self.general.innovations(R)

    def integrate(self, R: Array, integrals: Integrals) -> tuple[Array, Array]:
        return self.general.integrate(R, integrals)

    def sampling_variance(self, target: Target, true_noise: Array) -> Array:
        return self.general.sampling_variance(target, true_noise)


def quickest(ways: Iterable[Callable[[], Plan]]) -> Plan:
    """Return the cheapest of the plans that can be made, or raise the first one's reason."""
    plans, reasons = [], []
    for make in ways:
        try:
            plans.append(make())
        except Declined as reason:
            reasons.append(str(reason))  # The error itself would keep every caller's frame alive.
    if not plans:
        raise Declined(reasons[0])
    return min(plans, key=lambda plan: plan.seconds)


def explained(rows: Array, spread: Spread) -> Array:
    """Return rows · rowsᵀ if `spread` is "full", its diagonal if "diagonal", and else 0."""
    if spread == "none":
        return np.zeros(())
    if spread == "full":
        return rows @ rows.T
    return (rows * rows).sum(axis=1) if is_extended(rows) else np.einsum("ij,ij->i", rows, rows)


def extendable(terms: tuple[KernelTerm, ...]) -> bool:
    """Whether these terms can be evaluated to 32 digits."""
    return not leaves_of(terms, lambda leaf: not leaf.can_extend)


def like_noise(by_row: Array, noise: Array) -> Array:
    """Return a gradient in each row's noise variance, summed if all rows share one."""
    return by_row if len(noise) == len(by_row) else by_row.sum(keepdims=True)
