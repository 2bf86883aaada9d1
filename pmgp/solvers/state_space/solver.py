"""The linear-time solver for kernels of one input.

The recursion subtracts what earlier rows explain from the prior variance, so it loses digits when
the data leave little unexplained: tiny noise, or a lengthscale far above the spacing. Each run
measures that loss, and repeats itself in double-double arithmetic when doubles are not enough.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pmgp.algebra.form import GROUPS, SERIES, KernelTerm, has_state, leaves_of
from pmgp.algebra.integrals import Integrals
from pmgp.algebra.points import Gradient, Points, Target
from pmgp.errors import Declined, NotPositiveDefiniteError
from pmgp.jit.arrays import DOUBLE, EXTENDED, Precision, all_finite, as_doubles, log_sum
from pmgp.jit.extended import as_extended
from pmgp.jit.recording import stop_recording
from pmgp.solvers import costs
from pmgp.solvers.memory import has_room
from pmgp.solvers.seam import (
    BLOCK_ENTRIES,
    EvidenceTerms,
    Forecast,
    Plan,
    PlanRequest,
    Score,
    Solver,
    Spread,
)
from pmgp.solvers.state_space import blocks, forecasts, tangents
from pmgp.solvers.state_space.model import StateModel, StateVectors, state_size, transition_entries
from pmgp.solvers.state_space.sweep import PIVOT_LOSS, Sweep, unrolls
from pmgp.solvers.timeline import Timelines

Array = np.ndarray

# How far rounding error may grow in a variance, in doubles.
_VARIANCE_LOSS = 1e8
# What `PIVOT_FLOOR` and `_VARIANCE_LOSS` are to doubles, these are to double-doubles.
EXTENDED_FLOOR, _EXTENDED_LOSS = 1e-26, 1e24

_FEWEST_INTERVALS = 16


def check_applies(terms: tuple[KernelTerm, ...]) -> None:
    """Raise `Declined` unless the terms are state-space kernels of one input, grouped alike."""
    timed, reasons = leaves_of(terms, has_state), []
    for leaf in leaves_of(terms):
        if not (leaf in timed or leaf.scales_state or leaf.splits_groups):
            reasons.append(leaf.without_state)
        elif leaf in timed and leaf.width != 1:
            reasons.append(f"{leaf.name} acts on {leaf.width} columns, and a state follows one.")
    if len({(leaf.slot, leaf.columns) for leaf in timed}) > 1:
        reasons.append(
            "The terms act on different columns or warps, and a state follows one: no exact solver "
            "is linear in n for such a sum."
        )
    if len({frozenset(term.having(GROUPS)) for term in terms}) > 1:
        reasons.append("Some terms are shared between groups that others keep apart.")
    if reasons:
        raise Declined(" ".join(dict.fromkeys(reasons)))


class StateSpacePlan(Plan):
    is_linear = is_filter = True

    def __init__(self, terms: tuple[KernelTerm, ...], request: PlanRequest) -> None:
        check_applies(terms)
        points, cuts, n = request.points, request.harmonics, len(request.points)
        self.terms, self.harmonics, self.evaluations = terms, cuts, request.evaluations
        self.size, timed = state_size(terms, points, cuts), leaves_of(terms, has_state)
        tabulate = all(leaf.is_stationary and leaf.slot not in request.varying for leaf in timed)
        self.timeline = Timelines(
            next(iter(timed), None), leaves_of(terms, GROUPS), points, tabulate
        )
        self.name, self.detail = "state_space", f"a state of size {self.size}"
        if (groups := self.timeline.group_of) is not None:
            self.name, self.block_of = "grouped", groups
            self.detail = f"{groups.max() + 1:,} groups, each {self.detail}"
        unrolled = unrolls(self.size * (self.size + 1), n * costs.SAMPLER_CALLS) and not leaves_of(
            terms, SERIES
        )
        by_row = any(not x.is_stationary and not x.splits_groups for x in leaves_of(terms))
        entries = transition_entries(terms, points, cuts)
        self.seconds, self.column_seconds = costs.state_space(
            n, self.size, entries, unrolled, by_row
        )
        self.memory = 8.0 * n * (3 * self.size + 8) + 8 * self.size**2 * min(n, n**0.5 + 10)
        self.stays_cheapest = self.block_of is None and not cuts
        self._model: StateModel | None = None

    def least_jitter(self, noise: Array) -> float:
        return EXTENDED_FLOOR

    def model(self, points: Points) -> StateModel:
        # Not built until the plan is chosen: a declined one may have a huge state.
        if self._model is None:
            self._model = StateModel(self.terms, points, self.harmonics)
        return self._model

    def solver(self, points: Points, noise: Array) -> StateSpace:
        return StateSpace(self, points.in_doubles(), noise)

    def block_size(self, n: int) -> int:
        # Each block filters all the data again, so a block is never much smaller than they are.
        return max(BLOCK_ENTRIES // (self.size + 2), n // 2)


class StateSpace(Solver):
    def __init__(self, plan: StateSpacePlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.plan, self.model = plan, plan.model(points)
        self._pivot_loss = PIVOT_LOSS * points.slack
        self._variance_loss = _VARIANCE_LOSS * points.slack

    def _precisely[T](self, attempt: Callable[[Precision], T | None]) -> T:
        """Return what `attempt` gives in doubles, or in double-doubles if it gives nothing."""
        for number in (DOUBLE, EXTENDED):
            if (result := attempt(number)) is not None:
                return result
            stop_recording("Double-double arithmetic stays in NumPy.")
        raise NotPositiveDefiniteError("The covariance does not factor.")

    def _is_sound(self, sweep: Sweep, rows: Array | slice = slice(None)) -> bool:
        """Whether these rows' pivots can be trusted in the sweep's precision."""
        prior, variances = sweep.prior_variances(), as_doubles(sweep.filtered.variances)
        if (
            sweep.number is DOUBLE
            and len(prior) == 1
            and np.all(variances > prior / self._pivot_loss)
        ):
            return True
        variances = variances[rows]
        prior = prior if len(prior) == 1 else prior[rows]
        if sweep.number is EXTENDED:
            precisions = as_doubles(sweep.filtered.precisions)[rows]
            return bool(np.all((precisions > 0) & (precisions * prior * EXTENDED_FLOOR < 1)))
        if np.all(variances >= prior / self._pivot_loss) and all_finite(
            sweep.filtered.precisions[rows]
        ):
            return True
        sweep.check_finite()
        return False

    def _filter(self, R: Array, record: bool = False) -> Sweep:
        timeline = self.plan.timeline(self.points, joined=False)

        def attempt(number: Precision) -> Sweep | None:
            vectors = StateVectors(self.model, self.points, number, self.model.by_row)
            sweep = Sweep(vectors, timeline, self.noise, self.plan.evaluations)
            sweep.filter(R, record)
            return sweep if self._is_sound(sweep) else None

        return self._precisely(attempt)

    @staticmethod
    def _evidence(sweep: Sweep) -> tuple[Array, float]:
        errors, precisions = (
            as_doubles(sweep.filtered.errors),
            as_doubles(sweep.filtered.precisions),
        )
        return np.einsum("ij,ij->j", errors * precisions[:, None], errors), -log_sum(precisions)

    def evidence(self, R: Array) -> tuple[Array, float]:
        return self._evidence(self._filter(R))

    def whiten(self, R: Array) -> tuple[Array, float]:
        filtered = self._filter(R).filtered
        white, precisions = as_doubles(filtered.errors), as_doubles(filtered.precisions)
        white *= np.sqrt(precisions)[:, None]
        return white, -log_sum(precisions)

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        few = gradient.in_values != "rows" and R.shape[1] == replicates == len(self.noise) == 1
        if few and tangents.applies(self.model) and self.model.time.slot not in gradient.wanted:  # type: ignore[union-attr]
            timeline = self.plan.timeline(self.points, joined=False)
            if found := tangents.score(self.model, timeline, self.points, self.noise, R, gradient):
                return found
        sweep = self._filter(R, record=True)
        return Score(*self._evidence(sweep), *sweep.reverse(replicates, gradient))

    def solve(self, R: Array) -> Array:
        sweep = self._filter(R)
        solved = as_doubles(sweep.smooth()[1]) * as_doubles(sweep.filtered.precisions)[:, None]
        return sweep.timeline.unsort(solved)

    def precision_diagonal(self) -> Array:
        sweep = self._filter(np.empty((len(self.points), 0)))
        precisions = as_doubles(sweep.filtered.precisions)
        return sweep.timeline.unsort(precisions * (1 + precisions * as_doubles(sweep.smooth()[0])))

    def precision_blocks(self, groups: list[Array]) -> list[Array]:
        n, size = len(self.points), self.model.size
        if size**2 > sum(map(len, groups)) or not has_room(80.0 * n * size**2):
            return super().precision_blocks(groups)
        return blocks.precision_blocks(self._filter(np.empty((n, 0))), groups)

    def integrate(self, R: Array, integrals: Integrals) -> tuple[Array, Array]:
        """Integrate by sums over nodes among the rows, where that beats a solve for each interval.

        The sums have the integrals' covariance with the data, so only their prior variance differs.
        """
        terms, spans, m = integrals.among(self.terms), integrals.spans, len(integrals)
        leaves = leaves_of(self.terms, lambda leaf: not leaf.splits_groups)
        plain = all(not leaf.slot and leaf.columns == (spans.column,) for leaf in leaves)
        if integrals.pairs or not plain or not terms or m < _FEWEST_INTERVALS:
            return super().integrate(R, integrals)
        values = self.points.values
        rate = max(sum(atom.fastest(values) for atom in block.atoms) for block in self.model.blocks)
        overlap = max(spans.length.sum() / (spans.upper.max() - spans.lower.min() + 1e-300), 1.0)
        times = np.unique(values[0][:, spans.column])
        nodes = blocks.gauss_nodes(spans, times, rate, min(m / 2, 50) * (len(R) + m) / overlap)
        if nodes is None:
            return super().integrate(R, integrals)
        X, weights, owners = nodes
        target = Target(integrals.source.points(X, True), frozenset(term.index for term in terms))
        padded = np.concatenate([R, np.zeros((len(X), R.shape[1]))])

        def attempt(number: Precision) -> tuple[Array, Array] | None:
            sweep, places = self._joint_sweep(target, self.noise, number)
            data = sweep.system.observed > 0
            sweep.filter(padded)
            if not self._is_sound(sweep, data):
                return None
            if number is DOUBLE and _filter_loss(sweep, data) > self._variance_loss:
                return None
            means = -as_doubles(sweep.smooth(keep_tails=True)[1][places]) * weights[:, None]
            posterior = sweep.variances_of_sums(places, weights, owners, m)
            sweep.forget_the_data()
            removed = as_doubles(sweep.variances_of_sums(places, weights, owners, m) - posterior)
            return np.column_stack([np.bincount(owners, each, m) for each in means.T]), removed

        means, removed = self._precisely(attempt)
        return means, integrals.prior(terms, self.points) - removed

    def innovations(self, R: Array) -> tuple[Array, Array]:
        sweep = self._filter(R)
        sweep.timeline.require_given_order()
        errors, precisions = sweep.filtered.errors, sweep.filtered.precisions
        return sweep.timeline.unsort(as_doubles(errors)), sweep.timeline.unsort(
            1 / as_doubles(precisions)
        )

    def forecasts(self, R: Array, times: Array, windows: Array) -> list[Forecast]:
        timeline = self.plan.timeline(self.points, joined=False)
        spans = forecasts.spans_of(timeline, times, windows)

        def attempt(number: Precision) -> list[Forecast] | None:
            vectors = StateVectors(self.model, self.points, number, self.model.by_row)
            sweep = forecasts.BranchingSweep(vectors, timeline, self.noise, self.plan.evaluations)
            predicted = sweep.filter_and_branch(R, spans)
            return sweep.forecasts(spans, predicted) if self._is_sound(sweep) else None

        return self._precisely(attempt)

    def evidence_and_tail(self, R: Array, first: int) -> tuple[EvidenceTerms, EvidenceTerms | None]:
        sweep = self._filter(R)
        order, (_, _, precisions, errors) = sweep.timeline.order, sweep.filtered
        if order is not None and np.any(order[first:] < first):
            return self._evidence(sweep), None
        errors, precisions = as_doubles(errors[first:]), as_doubles(precisions[first:])
        return self._evidence(sweep), (precisions @ errors**2, -np.log(precisions).sum())

    def _joint_sweep(
        self, target: Target, noise: Array, number: Precision, direction: float = 1.0
    ) -> tuple[Sweep, Array]:
        """Return a sweep over the data and the new points, and where the new points lie in it."""
        n, joint = len(self.points), self.points.join(target.points)
        whole = len(target.among(self.terms)) == len(self.terms) and joint.orders is None
        vectors = StateVectors(self.model, joint, number, self.model.by_row or not whole, direction)
        vectors.keep_only(target.terms, n)
        joint_noise, observed = number.copy(np.ones(len(joint))), np.zeros(len(joint))
        joint_noise[:n], observed[:n] = noise, 1.0
        timeline = self.plan.timeline(joint, True, direction)
        sweep = Sweep(vectors, timeline, joint_noise, self.plan.evaluations, observed)
        return sweep, timeline.unsort(np.arange(len(joint)))[n:]

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        values = np.concatenate([R, np.zeros((len(target.points), R.shape[1]))])

        def attempt(number: Precision) -> tuple[Array, Array] | None:
            sweep, places = self._joint_sweep(target, self.noise, number)
            filtered, data = sweep.filter(values), sweep.system.observed > 0
            if not self._is_sound(sweep, data):
                return None
            explained, misses = sweep.smooth(keep_tails=spread == "full")
            means = -as_doubles(misses[places])
            if spread == "none":
                return means, np.zeros(())
            variances = as_doubles(filtered.variances[places] - explained[places])
            loss = _smoother_loss(sweep, data, places, variances)
            if (
                number is DOUBLE
                and max(loss.max(), _filter_loss(sweep, data)) > self._variance_loss
            ):
                return None
            if spread == "diagonal" and loss.max() > _EXTENDED_LOSS and not self.model.drifts:
                # Just before dense data, 32 digits may not do. Seen from the far side, they do.
                back, places = self._joint_sweep(target, self.noise, number, direction=-1.0)
                other = as_doubles(back.filter(values).variances[places] - back.smooth()[0][places])
                data = back.system.observed > 0
                return means, np.where(
                    _smoother_loss(back, data, places, other) < loss, other, variances
                )
            if spread == "diagonal":
                return means, variances
            rank = np.argsort(np.argsort(places))
            return means, sweep.covariance(np.sort(places))[np.ix_(rank, rank)]

        return self._precisely(attempt)

    def sampling_variance(self, target: Target, true_noise: Array) -> Array:
        # It is the slope of the posterior variance along the true noise. In 32 digits, a step of
        # 1e-12 of the smallest pivot leaves both the curvature and the rounding at that level.
        nothing = np.empty((len(self.points) + len(target.points), 0))
        pivot = 1 / as_doubles(self._filter(nothing[: len(self.points)]).filtered.precisions).max()
        step, variances = 1e-12 * pivot / (true_noise.max() or 1.0), []
        for noise in (
            as_extended(self.noise),
            as_extended(self.noise) + as_extended(true_noise) * step,
        ):
            sweep, places = self._joint_sweep(target, noise, EXTENDED)
            before = sweep.filter(nothing).variances[places]
            variances.append(before - sweep.smooth()[0][places])
        return as_doubles(variances[1] - variances[0]) / step


def _filter_loss(sweep: Sweep, data: Array) -> float:
    """Return how far rounding error grows in the filter's variances.

    It acts as process noise, and adds up over the pivot/variance rows that the filter remembers.
    """
    shares = np.square(sweep.filtered.variances)
    shares *= sweep.filtered.precisions
    shares += 1e-300
    return np.where(data, np.divide(sweep.prior_variances(), shares, out=shares), 0.0).max()


def _smoother_loss(sweep: Sweep, data: Array, places: Array, variances: Array) -> Array:
    """Return how far it grows in each posterior variance.

    The smoother subtracts terms of size (variance given earlier rows)²/(the least such variance).
    """
    before = as_doubles(sweep.filtered.variances)
    least = np.where(data & (before > 0), before, np.inf).min()
    return before[places] ** 2 / least / np.maximum(variances, 1e-300)
