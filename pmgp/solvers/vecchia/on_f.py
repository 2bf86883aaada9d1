"""K = Z Q⁻¹ Zᵀ + noise, where Q = AᵀD⁻¹A is the Vecchia precision of the fields at their nodes.

The nodes' posterior has the precision P = Q + ZᵀWZ, for W = 1/noise. An incomplete factor of P
gives the determinant and pointwise variances (after Schäfer, Katzfuss and Owhadi 2021), and
preconditions the conjugate gradients that give every mean. A new point is regressed on the nearest
nodes.
"""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np
from scipy import sparse

from pmgp.algebra.covariance import prior_spread
from pmgp.algebra.form import Terms, leaves_of
from pmgp.algebra.points import Gradient, Points, Target
from pmgp.errors import InseparableError, NotPositiveDefiniteError
from pmgp.jit.arrays import log_sum
from pmgp.jit.lanes import LANES
from pmgp.jit.recording import stop_recording
from pmgp.solvers import costs
from pmgp.solvers.memory import has_room
from pmgp.solvers.root import ROUNDING_JITTER
from pmgp.solvers.seam import NEXT_TO_NONE, Plan, PlanRequest, Score, Solver, Spread, like_noise
from pmgp.solvers.vecchia.field import Field
from pmgp.solvers.vecchia.metric import at_typical_values, embedding_of
from pmgp.solvers.vecchia.new_points import block_size, error_covariance, refuse_derivatives
from pmgp.solvers.vecchia.option import Layout
from pmgp.solvers.vecchia.stack import Stack
from pmgp.solvers.vecchia.sweep import Regressions, memory_of
from pmgp.sparse import loops
from pmgp.sparse.elimination import Conditionals, Factor

Array = np.ndarray

# A solve stops when its error, in posterior sds, is this share of the whitened data.
_TOLERANCE, _MOST_STEPS = 1e-8, 300
# Patterns to try in turn, as multiples of the narrowest.
_WIDTHS = 1.0, 1.7, 3.0
# Where f itself is given, the pattern is that for noise of this share of the variance.
_LEAST_NOISE = 1e-4
# For several fields, the factor's variances must be within this of the solves' (root mean square).
_VARIANCES = 0.04

# A model's value, its gradient and its posteriors each make a plan. They share their patterns.
_STACKS: WeakValueDictionary[object, Stack] = WeakValueDictionary()
_LOCK = threading.Lock()


class FieldsPlan(Plan):
    """The plan for a sum of fields, each with its own Vecchia prior.

    `parts` has each field's terms, and the layout for those.
    """

    name, is_linear, ample_jitter = "vecchia", True, 1e-6
    gains_from_threads = False

    def __init__(self, parts: Sequence[tuple[Terms, Layout]], request: PlanRequest) -> None:
        self.parts, self.neighbors, self.points = parts, parts[0][1].count, request.points.peeked()
        self.terms, n = tuple(term for terms, _ in parts for term in terms), len(self.points)
        self.detail = self.approximation = f"approximate, {self.neighbors} neighbors"
        self.count, self.size = min(self.neighbors, n - 1), len(parts) * n
        listed = self.count * (len(parts) + (len(parts) > 1))
        self.widths = sorted({min(int(listed * each), self.size) for each in _WIDTHS})
        self.seconds, self.column_seconds = costs.elimination(self.size, self.widths[0])
        self.seconds += sum(2 * costs.vecchia(n, self.count, leaves_of(x))[0] for x, _ in parts)
        self.memory = self.memory_at(self.widths[0])
        self.new_count = parts[0][1].new_count
        self._stacks: dict[int, Stack] = {}

    def memory_at(self, listed: int) -> float:
        return memory_of(self.size, self.count) + self.size * listed * (48.0 + listed / 2)

    @cached_property
    def fields(self) -> list[Field]:
        own = self.points, self.neighbors, ROUNDING_JITTER
        return [Field(x, *own, embedding_of(x, layout, self.points)) for x, layout in self.parts]

    def stack(self, listed: int) -> Stack:
        with _LOCK:
            if listed not in self._stacks:
                codes = hashlib.sha256(np.array([field.codes for field in self.fields])).digest()
                key: tuple[object, ...] = codes, *(field.near for field in self.fields)
                if is_wider := listed > self.count or len(self.parts) > 1:
                    key = key, listed, self.points.slack > 1, *self.parts
                if (stack := _STACKS.get(key)) is None:
                    stack = _STACKS[key] = self._wider(listed) if is_wider else Stack(self.fields)
                    _ = stack.pattern.pairs
                self._stacks[listed] = stack
            return self._stacks[listed]

    def _wider(self, listed: int) -> Stack:
        """The pattern rests on the layout alone, so that every plan for these rows has the same."""
        points, noise = self.points, self.parts[0][1].noise
        for terms, layout in self.parts:
            points = at_typical_values(terms, layout, points)
        if points.slack > 1:
            noise = _LEAST_NOISE * sum(map(points.scale, self.terms))
        typical = [field.sweep(points).regressions() for field in self.fields]
        return Stack.wider(self.fields, typical, 1 / noise, listed)

    def fits(self, points: Points, noise: Array) -> bool:
        # The planner has compared X itself.
        slots = {leaf.slot for leaf in leaves_of(self.terms)} - {0}
        return all(np.array_equal(points.peeked().values[x], self.points.values[x]) for x in slots)

    def block_size(self, n: int) -> int:
        return block_size(self.new_count * len(self.parts))

    def solver(self, points: Points, noise: Array) -> Solver:
        stop_recording("Conjugate gradients run in NumPy.")
        return Fields(self, points.in_doubles(), noise)


class Fields(Solver):
    """The fields' posterior, through a sparse incomplete factor.

    It takes the first pattern on which the factor holds, of those wider than `above`.
    """

    def __init__(self, plan: FieldsPlan, points: Points, noise: Array, above: int = -1) -> None:
        super().__init__(plan, points, noise)
        if not noise.min() > 0:
            raise NotPositiveDefiniteError("Some observations have no noise.")
        self.plan, self.W = plan, np.broadcast_to(1 / noise, len(points))[:, None]
        self._latest: tuple[Points | None, dict[Field, Regressions]] = None, {}
        self._expected: tuple[Array, Callable[[], Array]] | None = None
        memo = points.memo
        for width in (each for each in plan.widths if each > above):
            if width > plan.widths[0] and not has_room(plan.memory_at(width)):
                break
            stack = plan.stack(width)
            # Each of Newton's steps has other noise, and the same prior.
            if stack not in memo:
                memo[stack] = stack.prior([x.sweep(self.points).regressions() for x in plan.fields])
            with suppress(NotPositiveDefiniteError):
                self.factor = Factor(stack.pattern, memo[stack], stack.products.T @ self.W[:, 0])
                self.stack, self.width, self.prior = stack, width, memo[stack]
                self.Z, self.Zt = stack.loadings, stack.loadings.T
                return
        raise NotPositiveDefiniteError("The sparse factor of the posterior broke down.")

    @property
    def log_determinant(self) -> float:
        return self.factor.log_determinant + log_sum(self.noise) * (self.rows / len(self.noise))

    def _times_prior(self, x: Array, added: Array) -> tuple[Array, Array]:
        """Return Q x + `added`, and the prior's errors A x."""
        errors = np.empty_like(x)
        loops.times_precision(self.stack.pattern.lists, *self.prior, x, errors, added)
        return added, errors

    def _solved(self, R: Array, b: Array | float = 0.0) -> Array:
        """Return P⁻¹(ZᵀW R + b), for one column or `LANES`."""
        x = self.factor.solve(self.Zt @ (self.W * R) + b)
        fitted = self.Z @ x
        pull, errors = self._times_prior(x, self.Zt @ (self.W * (fitted - R)) - b)
        own = np.minimum(*(_dots(each, self.W * each) for each in (fitted, fitted - R)))
        allowed = _TOLERANCE**2 * (own + _dots(errors, errors / self.prior.variances[:, None]))
        direction, before = np.zeros(()), np.full(R.shape[1], np.inf)
        for _ in range(_MOST_STEPS):
            step = self.factor.solve(pull.copy())
            # A column of zeros, and one with NaN, is done.
            if not np.any((left := _dots(pull, step)) > allowed):
                return x
            direction, before = step + direction * (left / before), left + 1e-300
            product = self._times_prior(direction, self.Zt @ (self.W * (self.Z @ direction)))[0]
            length = left / (_dots(direction, product) + 1e-300)
            x -= length * direction
            pull -= length * product
        raise NotPositiveDefiniteError("Conjugate gradients did not converge.")

    def expect(self, R: Array, white: Callable[[], Array]) -> Array:
        self._expected = R, white
        return R

    def _means(self, R: Array) -> Iterator[tuple[slice, Array]]:
        """Yield some columns, and the nodes' posterior means for them, which may be padded."""
        expected, self._expected = self._expected, None
        errors = expected[1]()[self.rows :] if expected and expected[0] is R else None
        for some in _batches(R.shape[1]):
            if errors is None:
                x = self._solved(_padded(R[:, some]))
            else:
                x = _padded(errors[:, some] * np.sqrt(self.prior.variances)[:, None])
                loops.solve(self.stack.pattern.lists, self.prior.weights, x)
            yield some, x

    def _parts(self, R: Array) -> Iterator[tuple[slice, Array, Array, Array]]:
        """Yield some columns, the means x, the residuals R − Z x and the prior's errors A x."""
        for some, x in self._means(R):
            errors, k = self._times_prior(x, np.zeros_like(x))[1], some.stop - some.start
            yield some, x[:, :k], R[:, some] - self.Z @ x[:, :k], errors[:, :k]

    def whiten(self, R: Array) -> tuple[Array, float]:
        white, sds = np.empty((self.rows + self.Z.shape[1], R.shape[1])), self.prior.variances**0.5
        for some, _, left, errors in self._parts(R):
            white[: self.rows, some] = left * np.sqrt(self.W)
            white[self.rows :, some] = errors / sds[:, None]
        return white, self.log_determinant

    def solve(self, R: Array) -> Array:
        solved = np.empty(R.shape)
        for some, x in self._means(R):
            solved[:, some] = self.W * (R[:, some] - self.Z @ x[:, : some.stop - some.start])
        return solved

    @cached_property
    def _slopes(self) -> tuple[Array, Conditionals]:
        """The log determinant's gradients in the noise, which is diag K⁻¹, and in the prior."""
        covariance, by_prior = self.factor.slopes()
        W = self.W[:, 0]
        return W * (1 - W * (self.stack.products @ covariance)), by_prior

    def precision_diagonal(self) -> Array:
        return self._slopes[0].copy()

    def precision_bound(self) -> Array:
        return self.W[:, 0]

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        lists, diagonal = self.stack.pattern.lists, np.zeros(1)
        if replicates > NEXT_TO_NONE:
            # These are as large as the factor, so the gradient takes over their memory.
            diagonal, (by_weights, by_variances) = self._slopes
            del self._slopes
            by_weights *= -0.5 * replicates
            by_variances *= -0.5 * replicates
        else:
            by_weights, by_variances = map(np.zeros_like, self.prior)
        quadratic, solved = np.empty(R.shape[1]), np.empty(R.shape)
        for some, x, left, errors in self._parts(R):
            solved[:, some], by_errors = self.W * left, errors / -self.prior.variances[:, None]
            quadratic[some] = _dots(left, solved[:, some]) - _dots(errors, by_errors)
            loops.add_outer(lists, *map(np.ascontiguousarray, (by_errors, x)), by_weights)
            by_variances += 0.5 * np.einsum("ij,ij->i", by_errors, by_errors)
        for place, field in enumerate(self.plan.fields):
            own = self.stack.by_field(Conditionals(by_weights, by_variances), place)
            field.pull(self.points, own, gradient)
        by_noise = 0.5 * (np.einsum("ij,ij->i", solved, solved) - replicates * diagonal)
        return Score(quadratic, self.log_determinant, -solved, like_noise(by_noise, self.noise))

    def _at(self, target: Target) -> dict[Field, Regressions]:
        """Regress the new points on each of the target's fields."""
        refuse_derivatives(target)
        fields = [field for field in self.plan.fields if target.among(field.terms)]
        if self._latest[0] is not target.points:
            self._latest = target.points, {}
        for field in fields:
            if target.among(field.terms) != field.terms:
                raise InseparableError(
                    "solver=pmgp.Vecchia cannot tell apart "
                    f"{' and '.join(term.name for term in field.terms)}, which share no column. "
                    "Ask for them together, or put one in pmgp.cov.HilbertSpace."
                )
            if field not in self._latest[1]:
                self._latest[1][field] = field.at(self.points, target.points, self.plan.new_count)
        return {field: self._latest[1][field] for field in fields}

    def _weights(self, found: dict[Field, Regressions]) -> sparse.csr_array:
        """Return B, (new points, nodes), with which the nodes predict the new points."""
        nodes = dict(zip(self.plan.fields, self.stack.nodes, strict=True))
        values = np.hstack([-each.weights[:, :-1] for each in found.values()])
        m, count = values.shape
        # Padding has a weight of zero, so any node may stand for it.
        columns = [nodes[x].take(y.members[:m, :-1], mode="clip") for x, y in found.items()]
        entries = values.ravel(), np.hstack(columns).ravel(), count * np.arange(m + 1)
        return sparse.csr_array(entries, (m, self.Z.shape[1]))

    def _covariances(self, B: sparse.csr_array) -> Iterator[tuple[slice, Array]]:
        """Yield some rows of B, and P⁻¹ times those."""
        for some in _batches(B.shape[0]):
            b = _padded(B[some].toarray().T)
            x = self._solved(np.zeros((self.rows, b.shape[1])), b)
            yield some, x[:, : some.stop - some.start]

    def _variances(self, B: sparse.csr_array) -> Array:
        """Return the diagonal of B P⁻¹Bᵀ, from the factor. Near points share their ancestors."""
        m, size = B.shape
        nodes, values = (each.reshape(m, -1) for each in (B.indices, B.data))
        order, variances = np.argsort(nodes[:, 0], kind="stable"), np.zeros(m)
        scratch = np.zeros((size, loops.TOGETHER)), np.zeros(size // 64 + 1, np.int64)
        vectors, lists = (nodes[order].astype(np.intp), values[order]), self.stack.pattern.lists
        loops.sparse_variances(lists, *self.factor.posterior, vectors, *scratch, variances)
        return variances[np.argsort(order)]

    @cached_property
    def _with_true_variances(self) -> Fields | None:
        """It, or else a wider one, whose factor agrees with solves at some nodes."""
        if len(self.plan.fields) == 1:
            return self
        count, size = len(self.plan.fields), self.Z.shape[1]
        rows = np.linspace(0, 1, LANES, endpoint=False) + 0.5 / LANES
        own = [self.stack.nodes[i % count] for i in range(LANES)]
        nodes = [each[int(row * len(each))] for each, row in zip(own, rows, strict=True)]
        B = sparse.csr_array((np.ones(LANES), nodes, np.arange(LANES + 1)), (LANES, size))
        if np.mean((self._variances(B) / self._solved_variances(B) - 1) ** 2) < _VARIANCES**2:
            return self
        with suppress(NotPositiveDefiniteError):
            return Fields(self.plan, self.points, self.noise, self.width)._with_true_variances
        return None

    def _solved_variances(self, B: sparse.csr_array) -> Array:
        return np.concatenate([np.diag(B[some] @ x) for some, x in self._covariances(B)])

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        means = np.zeros((len(target.points), R.shape[1]))
        if not (found := self._at(target)):
            return means, prior_spread((), target.points, spread)
        B = self._weights(found)
        for some, x in self._means(R):
            means[:, some] = (B @ x)[:, : some.stop - some.start]
        if spread == "none":
            return means, np.zeros(())
        own = self._with_true_variances
        variances = own._variances(own._weights(found)) if own else self._solved_variances(B)
        if spread == "diagonal":
            return means, variances + sum(each.variances[:, 0] for each in found.values())
        covariance = np.hstack([B @ x for _, x in self._covariances(B)])
        # The factor's variances keep the pointwise results, with the correlations of the solves.
        sds = np.sqrt(variances / np.maximum(np.diag(covariance), 1e-300))
        covariance = (covariance + covariance.T) / 2 * np.outer(sds, sds)
        for field, errors in found.items():
            given = self.points, np.zeros(1), field.rows
            covariance += error_covariance(field.terms, field.terms, *given, target.points, errors)
        return means, covariance

    def sampling_variance(self, target: Target, true_noise: Array) -> Array:
        variances = np.zeros(len(target.points))
        for some, x in (
            self._covariances(self._weights(found)) if (found := self._at(target)) else ()
        ):
            variances[some] = np.broadcast_to(true_noise, self.rows) @ (self.W * (self.Z @ x)) ** 2
        return variances


def _dots(a: Array, b: Array) -> Array:
    return np.einsum("ij,ij->j", a, b)


def _batches(count: int) -> Iterator[slice]:
    return (slice(start, min(start + LANES, count)) for start in range(0, count, LANES))


def _padded(columns: Array) -> Array:
    """Return one column, or else `LANES` of them."""
    padded = np.zeros((len(columns), LANES if columns.shape[1] > 1 else 1))
    padded[:, : columns.shape[1]] = columns
    return padded
