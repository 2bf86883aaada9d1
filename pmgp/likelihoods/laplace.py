"""Laplace's approximation: the evidence, its exact gradient, and the Gaussian sites.

At the mode, with S = 1/W and P = (K + S)⁻¹,

    log Z = Σ log p(y | f) − aᵀ(f − mean)/2 − [log det(K + S) + Σ log W]/2

Only the determinant feels the mode move. Its slope in f, times S, is one more column v for the
solvers, and the gradient in K is the score of (K + S) a + v less that of v.

The same v corrects the centre. With Σ the covariance at the mode and l‴ each row's third
derivative, the posterior mean is close to mode + Σ s, for s = l‴ diag(Σ)/2. That is the regression
on sites that are moved by v = S s.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmgp.algebra.points import Points
from pmgp.conditioning.likelihood import plan_for, without_jitter
from pmgp.errors import InvalidKernelError
from pmgp.graphs.formula import Formula, Gradients, LogDensity, Shape
from pmgp.jit.arrays import DOUBLE, all_finite, contiguous, dot, log_sum, pinned
from pmgp.jit.recording import is_recording, stop_recording
from pmgp.likelihoods.mode import Mode, find_mode
from pmgp.likelihoods.rows import RowLikelihood
from pmgp.likelihoods.solve import score_difference
from pmgp.likelihoods.suitability import NOT_FOUND, require_concave
from pmgp.solvers.observations import EvidenceInputs
from pmgp.solvers.options import PlannerOptions, kept_planner
from pmgp.solvers.seam import Solver, like_noise

Array = np.ndarray

_TOLERANCE, _ROUGH_TOLERANCE = 1e-11, 1e-5
_MEAN, _WHITE, _FIRST_SLOT = 1, 2, 5


class LaplaceInputs(NamedTuple):
    """What the approximation is a function of, as graphs or as arrays."""

    y: Any  # (n,), NaN where not observed
    mean: Any  # (1, n), or (1, 1)
    white: Any  # the variance of the kernel's white terms
    variance: Any  # the prior's, on average. Like `start`, it steers the search alone.
    start: Any
    slots: Sequence[Any]
    parameters: Sequence[Any]  # the likelihood's

    def flat(self) -> list[Any]:
        return [*self[:_FIRST_SLOT], *self.slots, *self.parameters]


def laplace_inputs(
    prior: EvidenceInputs[TensorVariable],
    variance: TensorVariable,
    rows: RowLikelihood,
    y: TensorVariable,
    inputs: Sequence[TensorVariable],
) -> LaplaceInputs:
    """Return the inputs of a search for the mode that starts at the mean."""
    parameters = rows.parameters(y, inputs)
    total = pt.atleast_1d(variance + prior.noise.mean())
    return LaplaceInputs(y, prior.mean, prior.noise, total, np.zeros(0), prior.slots, parameters)


@dataclass(frozen=True)
class AtTheMode:
    """What a formula of Laplace's approximation is built from.

    If `rough`, it is a pilot: any likelihood will do, and so will a point near the mode.
    """

    options: PlannerOptions
    likelihood: RowLikelihood
    rough: bool = False


class _AtMode:
    """Vectors hold the observed rows alone."""

    def __init__(self, of: AtTheMode, arrays: Sequence[Array], wanted: frozenset[int]) -> None:
        count = len(of.options.form.roles)
        own, rest = arrays[:_FIRST_SLOT], arrays[_FIRST_SLOT:]
        self.inputs = inputs = LaplaceInputs(*own, rest[:count], rest[count:])  # type: ignore[call-arg,arg-type]
        self.likelihood, self.rough, self.n = of.likelihood, of.rough, len(inputs.y)
        if len(rest[0]) != self.n or inputs.mean.size not in (1, self.n):
            raise ValueError(
                f"X has {len(rest[0])} rows, y has {self.n} values and mean_func gave "
                f"{inputs.mean.size}. Pass one value of y for each row; use NaN for a missing one."
            )
        self.slots = frozenset(i for i in range(count) if _FIRST_SLOT + i in wanted)
        self.planner = kept_planner(of.options, self.slots)
        if self.planner.method.approximation:
            stop_recording("Its solves run in NumPy, and a refusal now holds no memory.")
        missing = pinned(np.isnan(inputs.y)) != 0
        self.rows = np.flatnonzero(~missing) if missing.any() else None
        # A row that is not observed has the values of the first that is.
        self.source = np.where(missing, 0, np.cumsum(~missing) - 1) if missing.any() else None
        self.every = Points(inputs.slots, of.options.form.roles)
        self.points, self.white = self.every.take(self.rows), self.seen(inputs.white)
        self.mean, self.sd = self.seen(inputs.mean[0]), np.sqrt(inputs.variance.item() + 1e-200)

    def seen(self, values: Array) -> Array:
        return values if self.rows is None or len(values) == 1 else values.take(self.rows)

    def filled(self, values: Array, elsewhere: Any = 0.0) -> Array:
        if self.rows is None:
            return values
        whole = DOUBLE.empty(self.n)
        whole[:], whole[self.rows] = elsewhere, values
        return whole

    def _everywhere(self, f: Array) -> Array:
        return f if self.source is None else f.take(self.source)

    def evaluate(self, program: Callable[..., list[Array]], f: Array) -> list[Array]:
        found = program(self._everywhere(f), *self.inputs.parameters)
        return [self.seen(np.broadcast_to(each, (self.n,))) for each in found]

    def _solver(self, first: Array) -> Callable[[Array, Array], Array]:
        plan = plan_for(self.planner, self.points, first + self.white)

        def solve(S: Array, R: Array) -> Array:
            solved = without_jitter(
                self.planner, self.points, S + self.white, lambda x: x.solve(R[:, None]), plan
            )
            return contiguous(solved[:, 0])

        return solve

    @cached_property
    def mode(self) -> Mode:
        def expansion(f: Array) -> list[Array]:
            return self.evaluate(self.likelihood.expansion, f)

        start = self.inputs.start if len(self.inputs.start) == self.n else self.inputs.mean[0]
        start = np.broadcast_to(self.seen(start), (len(self.points),))
        tolerance = _ROUGH_TOLERANCE if self.rough else _TOLERANCE
        mode, found = find_mode(expansion, self._solver, self.mean, start, self.sd, tolerance)
        if not all_finite(mode.slope + mode.weight):
            raise InvalidKernelError(NOT_FOUND)
        if self.rough:
            return mode
        if not (mode.weight + 1e-8 * (abs(mode.slope) + 1 / self.sd) / self.sd).min() >= 0:
            stop_recording("The likelihood may not be concave.")
            require_concave(expansion, mode.f, self.sd, self.rows)
        if not found:
            raise InvalidKernelError(NOT_FOUND)
        return mode

    @cached_property
    def weight(self) -> Array:
        """W, raised past its own rounding. A row with next to none only tilts the posterior."""
        own = abs(self.mode.weight) if self.rough else self.mode.weight
        return np.maximum(own, (1e-12 * abs(self.mode.slope) + 1e-16 / self.sd) / self.sd)

    @cached_property
    def S(self) -> Array:
        return 1 / self.weight

    @cached_property
    def residuals(self) -> Array:
        return self.mode.f - self.mean + self.S * self.mode.a

    def solved[T](self, work: Callable[[Solver], T]) -> T:
        return without_jitter(self.planner, self.points, self.S + self.white, work)

    def terms(self, log_determinant: Any = None) -> Array:
        """Return the two parts of the log evidence: the height of the mode, and its width."""
        if log_determinant is None:
            log_determinant = self.solved(lambda x: x.evidence(self.residuals[:, None])[1])
        f, a, terms = self.mode.f, self.mode.a, DOUBLE.empty(2)
        terms[0] = self.evaluate(self.likelihood.checked, f)[0].sum() - 0.5 * dot(a, f - self.mean)
        terms[1] = -0.5 * (log_determinant + log_sum(self.weight))
        if not all_finite(terms):
            raise InvalidKernelError(NOT_FOUND)
        return terms

    def skew(self, solver: Solver) -> tuple[Array, Array]:
        """Return the evidence's slope in W, which is −diag(Σ)/2, and the column v."""
        mode, S = self.mode, self.S
        [weight_slope] = self.evaluate(self.likelihood.weight_slope, mode.f)
        by_weight = 0.5 * S * (S * solver.precision_diagonal() - 1)
        is_own = abs(mode.weight) if self.rough else mode.weight
        by_weight = np.where(is_own == self.weight, by_weight * np.sign(mode.weight), 0.0)
        return by_weight, S * by_weight * weight_slope

    def score(self, wanted: frozenset[int]) -> tuple[Array, Gradients]:
        mode, S = self.mode, self.S

        def work(solver: Solver) -> Any:
            by_weight, v = self.skew(solver)
            columns = self.residuals + v, v
            return by_weight, v, *score_difference(solver, self.every, self.slots, *columns, 1.0)

        by_weight, v, both, alone, by_slot = self.solved(work)
        found = {_FIRST_SLOT + slot: each for slot, each in by_slot.items()}
        found[_MEAN] = like_noise(self.filled(-both.by_values[:, 0]), self.inputs.mean[0])
        if _WHITE in wanted:
            found[_WHITE] = like_noise(
                self.filled(both.by_noise - alone.by_noise), self.inputs.white
            )
        first = _FIRST_SLOT + len(self.inputs.slots)
        if places := tuple(sorted(i - first for i in wanted if i >= first)):
            adjoints = np.ones(len(S)), v + S * alone.by_values[:, 0], by_weight
            given = self._everywhere(mode.f), *map(self.filled, adjoints), *self.inputs.parameters
            pulled = self.likelihood.pullback(places)(*given)
            found |= {first + i: contiguous(each) for i, each in zip(places, pulled, strict=True)}
        if not all(all_finite(found[place]) for place in wanted & found.keys()):
            raise InvalidKernelError("The gradient is not finite.")
        return self.terms(both.log_determinant).sum(keepdims=True), found


@dataclass(frozen=True)
class LaplaceEvidence(AtTheMode, LogDensity):
    """Laplace's log evidence, as a function of the flat `LaplaceInputs`."""

    def values(self, *arrays: Array) -> Sequence[Array]:
        return [_AtMode(self, arrays, frozenset()).terms().sum(keepdims=True)]

    def score(self, arrays: Sequence[Array], wanted: frozenset[int]) -> tuple[Array, Gradients]:
        return _AtMode(self, arrays, wanted).score(wanted)


class Sites(NamedTuple):
    """By row, with NaN in `values` where y is not observed."""

    values: Any
    variances: Any
    mean: Any  # of the posterior of f
    weights: Any  # K⁻¹ times that mean less the prior's
    evidence_terms: Any


# At fixed hyperparameters, a posterior, its accuracy and its evidence all ask for the same sites.
_LATEST: dict[object, Sites] = {}


@dataclass(frozen=True)
class LaplaceSites(AtTheMode, Formula):
    """The sites, centred on the corrected mean. Rough ones are centred on the mode."""

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [*[shapes[0]] * 4, (2,)]

    def values(self, *arrays: Array) -> Sequence[Array]:
        if is_recording():
            return self._sites(arrays)
        key = self, *((x.shape, hashlib.sha256(np.ascontiguousarray(x)).digest()) for x in arrays)
        if (found := _LATEST.get(key)) is None:
            found = self._sites(arrays)
            _LATEST.clear()
            _LATEST[key] = found
        return [np.array(each) for each in found]

    def _sites(self, arrays: Sequence[Array]) -> Sites:
        at = _AtMode(self, arrays, frozenset())

        def corrected(solver: Solver) -> tuple[Array, Array, float]:
            v = np.zeros(len(at.S)) if self.rough else at.skew(solver)[1]
            return v, solver.solve(v[:, None])[:, 0], solver.evidence(at.residuals[:, None])[1]

        v, solved, log_determinant = at.solved(corrected)
        return Sites(
            at.filled(at.mean + at.residuals + v, np.nan),
            at.filled(at.S, 1.0),
            at.filled(at.mode.f + v - at.S * solved, at.inputs.mean[0]),
            at.filled(at.mode.a + solved),
            at.terms(log_determinant),
        )
