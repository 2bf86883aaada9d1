"""The reference solver: a Cholesky factor of K, or of each block if K is block diagonal.

With a = K⁻¹R the gradient in K is (a aᵀ − replicates · K⁻¹)/2, so nothing differentiates through
the factor. K is built, and that gradient contracted, over one triangle in cache-sized panels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from pmgp.algebra.covariance import Covariance, on_pairs, prior_spread
from pmgp.algebra.form import GROUPS, OPAQUE, KernelTerm, leaves_of
from pmgp.algebra.pairs import PairList
from pmgp.algebra.points import Gradient, Points, Target, distinct
from pmgp.errors import InvalidKernelError, NotPositiveDefiniteError
from pmgp.jit import extended_algebra
from pmgp.jit.arrays import DOUBLE, all_finite, as_doubles, log_sum, sums_by
from pmgp.jit.compiled import Compiled
from pmgp.jit.extended import ExtendedArray, as_extended
from pmgp.jit.lapack import Blocks
from pmgp.solvers import costs
from pmgp.solvers.memory import require_memory
from pmgp.solvers.seam import (
    DOUBLE_LOSS,
    EXTENDED_LOSS,
    MORE_NOISE,
    PIVOT_FLOOR,
    Plan,
    Score,
    Solver,
    Spread,
    explained,
    extendable,
    like_noise,
)

Array = np.ndarray

# Leaves are kept between the value and the gradient while they hold fewer entries than this.
_KEPT_ENTRIES = 2**20
# Matrices that PyTensor holds to evaluate and differentiate one opaque kernel, roughly.
_OPAQUE_MATRICES = 8
_THREADED_ROWS = 400
_PROBES = 4
# Past this cost in doubles, one gradient in double-doubles would take many minutes.
_MOST_EXTENDED_SECONDS = 30.0


@Compiled
def _copy_runs(places: Array, lengths: Array, flat: Array, buffer: Array, store: bool) -> None:
    """Copy consecutive runs of `flat` to their `places` in `buffer` if `store`, or back.

    On the way back the first entry of a run, which is on the diagonal, is halved.
    """
    at = 0
    for r in range(places.size):
        part, kept = flat[at : at + lengths[r]], buffer[places[r] : places[r] + lengths[r]]
        if store:
            for j in range(part.size):
                kept[j] = part[j]
        else:
            for j in range(part.size):
                part[j] = kept[j]
            part[0] *= 0.5
        at += part.size


class DensePlan(Plan):
    """One Cholesky factor, or one for each independent block that `block_of` numbers."""

    def __init__(
        self, terms: tuple[KernelTerm, ...], n: int, block_of: Array | None = None
    ) -> None:
        self.terms, self.block_of = terms, block_of
        self.is_dense = block_of is None
        self.name = "dense" if self.is_dense else "grouped"
        self.sizes = np.array([n]) if block_of is None else np.bincount(block_of)
        self.order = None if block_of is None else np.argsort(block_of, kind="stable")
        entries = float(self.sizes.astype(float) @ self.sizes)
        self.seconds, self.column_seconds = costs.dense(self.sizes, leaves_of(terms))
        self.memory = 8 * (entries + _OPAQUE_MATRICES * len(leaves_of(terms, OPAQUE)) * n * n)
        self.can_extend = extendable(terms) and self.seconds < _MOST_EXTENDED_SECONDS
        if block_of is not None:
            self.detail = f"{len(self.sizes):,} dense blocks of up to {self.sizes.max():,} rows"

    @property
    def gains_from_threads(self) -> bool:
        return bool(self.sizes.max() >= _THREADED_ROWS)

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.sizes)

    @cached_property
    def triangle(self) -> list[tuple[Array, PairList]]:
        """Return panels of the upper triangles, each with where its rows start in the buffer."""
        rows = np.arange(len(self.blocks.ends))
        panels = PairList(rows, rows, self.blocks.ends).panels
        return [(self.blocks.diagonal[panel.ranges[0]], panel) for _, panel in panels]

    def matrix(self, points: Points, kept: list[Covariance] | None = None) -> Array:
        """Return the blocks of K without noise, at sorted points. `kept` gains their panels."""
        buffer = points.number.empty(self.blocks.length)
        for places, panel in self.triangle:
            covariance = Covariance(self.terms, points, points, panel)
            _copy_runs(places, panel.lengths, covariance.values(), buffer, True)
            if kept is not None:
                kept.append(covariance)
        return buffer

    def pull(
        self, points: Points, twice: Array, gradient: Gradient, kept: Sequence[Covariance] = ()
    ) -> None:
        """Add to `gradient`, given twice the gradient in `matrix`."""
        for number, (places, panel) in enumerate(self.triangle):
            adjoint = np.empty_like(twice, shape=panel.size)
            _copy_runs(places, panel.lengths, adjoint, twice, False)
            covariance = kept[number] if kept else Covariance(self.terms, points, points, panel)
            covariance.pull(adjoint, gradient)

    def solver(self, points: Points, noise: Array) -> Dense:
        if not (points.is_extended and self.can_extend):
            return Dense(self, points.in_doubles(), noise)
        require_memory(7 * self.memory, "The dense solver in 32 digits", MORE_NOISE)
        return ExtendedDense(self, points, noise)

    def block_size(self, n: int) -> int:
        if leaves_of(self.terms, OPAQUE):
            return super().block_size(n)
        # Each block of points factors K again for every draw, so blocks are large.
        return super().block_size(max(int(self.sizes.max()) // (4 if self.order is None else 1), 1))

    def sort(self, R: Array) -> Array:
        return R if self.order is None else R[self.order]

    def unsort(self, R: Array) -> Array:
        if self.order is None:
            return R
        restored = np.empty_like(R)
        restored[self.order] = R
        return restored

    def draw(self, points: Points, normals: Array) -> Array:
        """Return prior draws at `points`, with no noise."""
        points, buffer = points.take(self.order), DOUBLE.empty(self.blocks.length)
        # Factoring the correlation matrix keeps rows of small variance from passing as rounding.
        sd = np.sqrt(np.maximum(prior_spread(self.terms, points, "diagonal"), 1e-300))
        for places, panel in self.triangle:
            i, j = panel.indices()
            flat = on_pairs(self.terms, points, points, panel) / sd[i] / sd[j]
            _copy_runs(places, panel.lengths, flat, buffer, True)
        return self.unsort(sd[:, None] * self.blocks.draw(buffer, normals))


class Dense(Solver):
    def __init__(self, plan: DensePlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.plan, self.blocks, self.sorted = plan, plan.blocks, points.take(plan.order)
        self._kept: list[Covariance] = []

    def _build(self, keep: bool) -> Array:
        buffer = self.plan.matrix(self.sorted, self._kept if keep else None)
        variances = buffer[self.blocks.diagonal]
        variances += self.noise if len(self.noise) == 1 else self.plan.sort(self.noise)
        if not all_finite(variances):
            raise InvalidKernelError("The covariance holds NaN or infinity.")
        buffer[self.blocks.diagonal] = variances
        factors = self._factor(buffer, variances)
        if factors is None:
            raise NotPositiveDefiniteError("The covariance matrix does not factor accurately.")
        return factors

    def _factor(self, buffer: Array, variances: Array) -> Array | None:
        """Return the blocks' factors, unless too few digits are left in them."""
        factored, most = self.blocks.factor(buffer), DOUBLE_LOSS * self.points.slack
        if not (factored and np.all(buffer[self.blocks.diagonal] ** 2 * most > variances)):
            return None
        if variances.max() < most * self.noise.min():
            return buffer
        # All the other rows can leave far less of a variance than its pivot shows, as on a grid.
        # Whitening a few fixed vectors finds that.
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (len(variances), _PROBES))
        white = self.blocks.solve(buffer, np.sqrt(variances)[:, None] * probes)
        return buffer if np.all(explained(white, "diagonal") < _PROBES * most) else None

    @cached_property
    def factors(self) -> Array:
        return self._build(keep=False)

    @cached_property
    def log_determinant(self) -> float:
        return 2 * log_sum(self.factors[self.blocks.diagonal])

    def whiten(self, R: Array) -> tuple[Array, float]:
        return self.blocks.solve(self.factors, self.plan.sort(R)), self.log_determinant

    def _solve_sorted(self, white: Array) -> Array:
        return self.blocks.solve(self.factors, white, transposed=True)

    def solve(self, R: Array) -> Array:
        return self.plan.unsort(self._solve_sorted(self.whiten(R)[0]))

    def _take_inverse(self) -> Array:
        """Return K⁻¹ in the factor's own memory. The factor is rebuilt if it is needed again."""
        buffer = self.factors
        del self.factors
        self.blocks.invert(buffer)
        return buffer

    def _twice_the_adjoint(self, white: Array, solved: Array, replicates: float) -> Array:
        twice = self._take_inverse()
        self.blocks.add_outer(twice, -replicates, solved)
        return twice

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        if "factors" not in vars(self):
            self._kept = []
            self.factors = self._build(self.blocks.length * len(self.terms) < _KEPT_ENTRIES)
        white, log_determinant = self.whiten(R)
        solved = self._solve_sorted(white)
        twice = self._twice_the_adjoint(white, solved, replicates)
        self.plan.pull(self.sorted, twice, gradient, self._kept)
        by_noise = like_noise(
            self.plan.unsort(0.5 * as_doubles(twice[self.blocks.diagonal])), self.noise
        )
        quadratic = np.einsum("ij,ij->j", white, white)
        return Score(quadratic, log_determinant, -self.plan.unsort(solved), by_noise)

    def precision_diagonal(self) -> Array:
        return self.plan.unsort(self._take_inverse()[self.blocks.diagonal])

    def innovations(self, R: Array) -> tuple[Array, Array]:
        sd = self.factors[self.blocks.diagonal]
        return self.plan.unsort(self.whiten(R)[0] * sd[:, None]), self.plan.unsort(sd**2)

    def _contacts(self, target: Target) -> tuple[Array, Array]:
        """Return each new point with each block that it is correlated with, in block order."""
        m, found = len(target.points), [np.zeros(0, np.intp)]
        if self.block_of is None:
            return np.arange(m), np.zeros(m, np.intp)
        for leaves in {term.having(GROUPS) for term in target.among(self.terms)}:
            both = [
                [each.inputs(leaf)[:, 0] for each in (self.points, target.points)]
                for leaf in leaves
            ]
            keys = map(np.concatenate, both)
            codes, first = distinct(keys, len(self.points) + m)
            partner = first[codes[-m:]]
            seen = np.flatnonzero(partner < len(self.points))
            found.append(self.block_of[partner[seen]] * m + seen)
        blocks, rows = np.divmod(np.unique(np.concatenate(found)), m)
        return rows, blocks

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        terms, m, n = target.among(self.terms), len(target.points), len(self.points)
        rows, blocks = self._contacts(target)
        starts = self.blocks.starts[blocks]
        pairs = PairList(rows, starts, starts + self.blocks.sizes[blocks])
        cross = on_pairs(terms, target.points, self.sorted, pairs)
        weights = self.whiten(R)[0]
        if spread == "none" and not self.points.is_extended:
            weights = self._solve_sorted(weights)
        else:
            self._whiten_rows(cross, np.bincount(blocks, minlength=len(self.blocks.sizes)))
        prior = prior_spread(terms, target.points.like(self.points), spread)
        # With no noise, nothing is left of the variance at the data in any precision.
        can_extend = self.plan.can_extend and self.noise.min() > 0
        if self.block_of is None:
            cross = cross.reshape(m, n)
            left = self.unexplained(prior, explained(cross, spread), can_extend)
            return as_doubles(cross) @ weights, left
        owners, columns = pairs.indices()
        scattered, removed = sparse.csr_array((as_doubles(cross), (owners, columns)), (m, n)), prior
        if spread != "none":
            removed = sums_by(owners, cross * cross, m)
        if spread == "full":
            variances, removed = removed, self.points.number((scattered @ scattered.T).toarray())
            removed[np.arange(m), np.arange(m)] = variances
        return scattered @ weights, self.unexplained(prior, removed, can_extend)

    def _whiten_rows(self, vectors: Array, counts: Array) -> None:
        """Overwrite each v with L⁻¹v. `vectors` holds `counts` of them for each block in turn."""
        self.blocks.solve_ragged(self.factors, vectors, counts)


class ExtendedDense(Dense):
    """The same in double-double arithmetic, for noise so small that doubles lose it in K.

    Only the factor, the gradient in K and the covariances with new points need 32 digits. Rounding
    the finished factor moves f by just 1e-16 of its sd, so LAPACK does the rest.
    """

    def _matrices(self, buffer: Array) -> Iterator[Array]:
        for offset, size in zip(self.blocks.offsets, self.blocks.sizes, strict=True):
            yield buffer[offset : offset + size * size].reshape(size, size)

    def _factor(self, buffer: Array, variances: Array) -> Array | None:
        self._extended = buffer
        if not all(map(extended_algebra.cholesky, self._matrices(buffer))):
            return None
        # With no noise at all, the last digits of y would set the slope between close inputs.
        floor = 1 / EXTENDED_LOSS if self.noise.min() > 0 else PIVOT_FLOOR
        pivots = as_doubles(buffer[self.blocks.diagonal]) ** 2
        return as_doubles(buffer).copy() if np.all(pivots > floor * as_doubles(variances)) else None

    def _twice_the_adjoint(self, white: Array, solved: Array, replicates: float) -> ExtendedArray:
        twice = as_extended(np.zeros(self.blocks.length))
        blocks = self._matrices(self._extended), self._matrices(twice), self.blocks.starts
        for U, out, start in zip(*blocks, strict=True):
            inverse = as_extended(np.eye(len(U)))
            extended_algebra.solve_rows(U, inverse)
            extended_algebra.add_gram(as_doubles(inverse).T, -replicates, out)
            extended_algebra.add_gram(
                as_doubles(inverse @ white[start : start + len(U)]).T, 1.0, out
            )
        return twice

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        with gradient.in_precision_of(self.points) as own:
            return super().score(R, replicates, own)

    def _whiten_rows(self, vectors: Array, counts: Array) -> None:
        _, start = self.factors, 0
        for U, count in zip(self._matrices(self._extended), counts, strict=True):
            stop = start + count * len(U)
            extended_algebra.solve_rows(U, vectors[start:stop].reshape(count, len(U)))
            start = stop
