"""ExpQuad on one input as a regression on Gaussian bumps, of which each row touches only a few.

With the bumps Φ and noise D, the weights' precision I + ΦᵀD⁻¹Φ is banded at any lengthscale. The
gradient and the variances need only the band of its inverse. Forming it squares the condition
number, so double-doubles, with closer bumps, take over where the noise is small.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from pmgp.algebra import bumps as lattice
from pmgp.algebra.form import GROUPS, KernelTerm
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Gradient, Points, Target
from pmgp.errors import Declined, InvalidKernelError, NotPositiveDefiniteError
from pmgp.jit.arrays import DOUBLE, all_finite, as_doubles, contiguous, log_sum
from pmgp.jit.recording import is_recording
from pmgp.solvers import costs
from pmgp.solvers.banded import loops
from pmgp.solvers.memory import require_memory
from pmgp.solvers.method import DrawRequest
from pmgp.solvers.seam import (
    BLOCK_ENTRIES,
    DOUBLE_LOSS,
    Plan,
    PlanRequest,
    Score,
    Solver,
    Spread,
    like_noise,
)
from pmgp.solvers.timeline import Timeline, Timelines

Array = np.ndarray

_EXTENDED_LOSS = 1e23
_NO_ORDERS = np.zeros(0, np.intp)


def exp_quad_of(terms: tuple[KernelTerm, ...]) -> Leaf:
    """Return the one `ExpQuad` leaf that the terms consist of, or raise `Declined`."""
    leaves = [leaf for term in terms for leaf in term.leaves if not leaf.splits_groups]
    if len(terms) != 1 or len(leaves) != 1 or not leaves[0].has_bumps:
        raise Declined("It takes one ExpQuad term.")
    if leaves[0].width != 1 or leaves[0].slot:
        raise Declined("It takes ExpQuad on one column, with no warp.")
    return leaves[0]


class BandedPlan(Plan):
    name = "banded"
    can_extend = is_linear = True

    def __init__(self, terms: tuple[KernelTerm, ...], request: PlanRequest) -> None:
        self.terms, self.leaf, points, n = (
            terms,
            exp_quad_of(terms),
            request.points,
            len(request.points),
        )
        if not (request.noise.min() > 0 and points.scale(terms[0]) >= 0):
            raise Declined("It needs noise in every row, and a positive scale.")
        if self.leaf not in request.harmonics:
            raise Declined("There are too few rows.")
        self.timelines = Timelines(self.leaf, terms[0].having(GROUPS), points, tabulate=False)
        self.block_of = self.timelines.group_of
        groups = 1 if self.block_of is None else int(self.block_of.max()) + 1
        # The cut bounds the number of spacings in the range, whatever the lengthscale is now.
        cut, width = request.harmonics[self.leaf], lattice.COARSE.window
        spacings = min(groups * (cut + width), width * n)
        if 0 not in request.varying and cut < lattice.COUNTLESS:
            timeline = self.timelines(points)
            steps = timeline.gaps * (cut / (np.ptp(timeline.times) or 1.0))
            spacings = int(np.minimum(steps, width).sum()) + (groups - 1) * width
        self.room = spacings + width + 2
        self.detail = f"up to {self.room:,} bumps"
        if groups > 1:
            self.name, self.detail = "grouped", f"{groups:,} groups with {self.detail} in all"
        self.seconds, self.column_seconds = costs.banded(n, self.room)
        self.memory = 8.0 * (16 * n + (2 * width + 4) * self.room)

    def least_jitter(self, noise: Array) -> float:
        return 1 / _EXTENDED_LOSS

    def block_size(self, n: int) -> int:
        return max(BLOCK_ENTRIES // 16, n // 2)

    def solver(self, points: Points, noise: Array) -> Banded:
        return Banded(self, points, noise)


class Basis:
    """The design matrix Φ of the bumps at some points, with rows in the order of the timeline."""

    def __init__(self, term: KernelTerm, points: Points, timeline: Timeline, room: int = 0) -> None:
        leaf, self.number, n = exp_quad_of((term,)), points.number, len(points)
        spacing, width = lattice.FINE if points.is_extended else lattice.COARSE
        ls = lattice.length(leaf, points)
        steps = self.number.copy(timeline.gaps) * (1 / (spacing * ls))
        steps[timeline.restarts] = width
        if not is_recording():
            room = int(np.fmin(as_doubles(steps), width).sum()) + width + 2
            require_memory(
                steps.itemsize * 2.0 * width * room, f"ExpQuad at ls={ls:.3g}", "Use a longer ls."
            )
        first, share = DOUBLE.empty(n), self.number.empty(n)
        if not (
            all_finite(timeline.gaps)
            and loops.place(steps, timeline.gap_of, width, room, first, share)
        ):
            raise InvalidKernelError("The inputs hold NaN or infinity.")
        centres = self.number(np.arange(1.0 - width // 2, width // 2 + 1)) * spacing
        # A scale of exactly zero would leave its gradient at 0/0.
        self.scale = np.maximum(points.scale(term), 1e-200)
        offset, orders = share * spacing, _NO_ORDERS
        peak = np.exp(-(offset * offset)) * lattice.height(spacing, self.scale)
        if points.orders is not None:
            orders = timeline.sort(points.orders)
            peak = peak * ((points.column in leaf.columns) / ls) ** orders
        ratio = np.exp(offset * (2 * spacing))
        self.bumps = loops.Bumps(
            first, offset, peak, ratio, orders, np.exp(-(centres * centres)), centres
        )
        self.room, self.width = room, width

    def at(self, rows: Array) -> loops.Bumps:
        *by_row, shape, centres = self.bumps
        return loops.Bumps._make([*(x[rows] if len(x) else x for x in by_row), shape, centres])

    def load(self, by_bump: Array, bumps: loops.Bumps | None = None) -> Array:
        """Return Φ by_bump."""
        bumps = bumps or self.bumps
        by_row = self.number.zeros((len(bumps.first), by_bump.shape[1]))
        loops.multiply(bumps, False, by_row, by_bump, self.number.empty(self.width))
        return by_row

    def project(self, by_row: Array, bumps: loops.Bumps | None = None) -> Array:
        """Return Φᵀ by_row."""
        by_bump, by_row = self.number.zeros((self.room, by_row.shape[1])), self.number(by_row)
        loops.multiply(
            bumps or self.bumps, True, contiguous(by_row), by_bump, self.number.empty(self.width)
        )
        return by_bump


class _Regression(Basis):
    """The weights' posterior, given each row's precision: 0 at a row that is only predicted."""

    def __init__(
        self, plan: BandedPlan, points: Points, timeline: Timeline, weights: Array
    ) -> None:
        super().__init__(plan.terms[0], points, timeline, plan.room)
        self.weights, empty = self.number(weights), self.number.empty
        self.band, self.pivots = empty((self.room + self.width, 2 * self.width)), empty(self.room)
        most = _EXTENDED_LOSS if points.is_extended else DOUBLE_LOSS * points.slack
        if not loops.factor(
            self.bumps, self.weights, most, self.band, self.pivots, empty(self.width)
        ):
            if not all_finite(self.bumps.peak):
                raise InvalidKernelError("The covariance holds NaN or infinity.")
            raise NotPositiveDefiniteError("The noise is too near the kernel's rounding error.")

    def solve(self, by_bump: Array) -> Array:
        loops.solve(self.bumps.first[-1:], self.band, self.pivots, by_bump)
        return by_bump

    def mean(self, R: Array) -> Array:
        return self.solve(self.project(R * self.weights[:, None]))

    def moments(self, bumps: loops.Bumps, *adjoint: Array) -> Array:
        """Return what `loops.moments` finds. The factor is gone afterwards."""
        room, out = self.number.empty((2, self.width)), self.number.empty((4, len(bumps.first)))
        loops.invert(self.bumps, self.band, self.pivots, *room)
        nothing = (
            self.number.zeros(1),
            *(self.number.empty((x, 0)) for x in (out.shape[1], self.room)),
        )
        loops.moments(bumps, self.band, *(adjoint or nothing), room, out)
        return out


class Banded(Solver):
    def __init__(self, plan: BandedPlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.plan, self.timeline = plan, plan.timelines(points)

    @cached_property
    def regression(self) -> _Regression:
        return _Regression(
            self.plan, self.points, self.timeline, 1 / self.timeline.sort(self.noise)
        )

    def _take_regression(self) -> _Regression:
        """Return the regression and forget it, for a caller that overwrites its factor."""
        regression = self.regression
        del self.regression
        return regression

    def _fit(self, R: Array) -> tuple[Array, Array]:
        """Return the weights' posterior mean, and the residuals of the sorted R."""
        R, regression = self.timeline.sort(R), self.regression
        mean = regression.mean(R)
        return mean, R - regression.load(mean)

    def _log_determinant(self) -> float:
        of_noise = log_sum(self.noise) * (len(self.points) / len(self.noise))
        return of_noise + log_sum(as_doubles(self.regression.pivots))

    def whiten(self, R: Array) -> tuple[Array, float]:
        mean, left = map(as_doubles, self._fit(R))
        sd = np.sqrt(self.timeline.sort(self.noise))[:, None]
        return np.vstack([left / sd, mean]), self._log_determinant()

    def solve(self, R: Array) -> Array:
        return self.timeline.unsort(as_doubles(self._fit(R)[1])) / self.noise[:, None]

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        (mean, left), log_determinant = self._fit(R), self._log_determinant()
        regression, leaf, unsort = self._take_regression(), self.plan.leaf, self.timeline.unsort
        weights, ls = regression.weights, leaf.scalar(self.points, "ls")
        solved = contiguous(left * weights[:, None])
        variances, zeroth, first, second = regression.moments(
            regression.bumps, replicates * weights, solved, mean
        )
        by_log_height = zeroth.sum()
        gradient.add(self.terms[0].scale, by_log_height / (2 * regression.scale))
        gradient.add(leaf.slot_of("ls"), lattice.by_length(by_log_height, second.sum(), ls))
        if leaf.slot in gradient.wanted:
            gradient.add_rows(self.points, leaf, unsort(lattice.by_input(first, ls))[:, None])
        precisions = weights * (1.0 - weights * variances)
        by_noise = as_doubles(0.5 * ((solved * solved).sum(axis=1) - replicates * precisions))
        quadratic = as_doubles((left * solved).sum(axis=0) + (mean * mean).sum(axis=0))
        by_noise = like_noise(unsort(by_noise), self.noise)
        return Score(quadratic, log_determinant, -unsort(as_doubles(solved)), by_noise)

    def precision_diagonal(self) -> Array:
        regression = self._take_regression()
        weights, variances = regression.weights, regression.moments(regression.bumps)[0]
        return self.timeline.unsort(as_doubles(weights * (1.0 - weights * variances)))

    def precision_bound(self) -> Array:
        return np.broadcast_to(1 / self.noise, len(self.points))

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        n, m = len(self.points), len(target.points)
        if not target.among(self.terms):
            return np.zeros((m, R.shape[1])), np.zeros({"none": (), "full": (m, m)}.get(spread, m))
        joint = self.points.join(target.points).like(self.points)
        timeline = self.plan.timelines(joint, joined=True)
        weights = np.concatenate([np.broadcast_to(1 / self.noise, n), np.zeros(m)])
        regression = _Regression(self.plan, joint, timeline, timeline.sort(weights))
        new = regression.at(timeline.unsort(np.arange(n + m))[n:])
        mean = regression.mean(timeline.sort(np.concatenate([R, np.zeros((m, R.shape[1]))])))
        means = as_doubles(regression.load(mean, new))
        if spread != "full":
            return means, np.zeros(()) if spread == "none" else as_doubles(
                regression.moments(new)[0]
            )
        covariance, step = np.empty((m, m)), max(BLOCK_ENTRIES // regression.room, 1)
        for start in range(0, m, step):
            units = np.eye(m, min(step, m - start), -start)
            solved = regression.solve(regression.project(units, new))
            covariance[:, start : start + step] = as_doubles(regression.load(solved, new))
        return means, (covariance + covariance.T) / 2

    def innovations(self, R: Array) -> tuple[Array, Array]:
        self.timeline.require_given_order()
        basis, (n, k), number = self.regression, R.shape, self.points.number
        out, sort = number.empty((n, k + 1)), self.timeline.sort
        out[:, :k] = sort(R)
        rooms = ((basis.width, basis.width), (basis.width, k), (2, basis.width))
        loops.one_step(basis.bumps, number(sort(self.noise)), *map(number.empty, rooms), out)
        out = self.timeline.unsort(as_doubles(out))
        return out[:, :k], out[:, k]


def draw(term: KernelTerm, job: DrawRequest) -> Array:
    points = job.request.points
    timeline = Timelines(exp_quad_of((term,)), term.having(GROUPS), points, tabulate=False)(points)
    basis = Basis(term, points, timeline)
    return timeline.unsort(basis.load(job.rng.standard_normal((basis.room, job.count))))
