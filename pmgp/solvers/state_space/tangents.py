"""The Kalman filter of one Matérn term, with four derivatives carried forward beside it.

Each step of the filter waits for the last, which leaves the processor idle enough to update four
derivatives in one SIMD register at little cost. So the gradient needs no tape and no way back.
The step is `kalman.filter_step` itself, traced on dual numbers.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from pmgp.algebra.points import Gradient, Points
from pmgp.jit.arrays import DOUBLE, log_sum
from pmgp.jit.compiled import inlined
from pmgp.jit.duals import LANES, Dual, DualArray, TangentRegister, unit_tangents
from pmgp.jit.recording import is_recording
from pmgp.jit.unroll import Specialised, each_row, trace
from pmgp.solvers.seam import Score
from pmgp.solvers.state_space import kalman
from pmgp.solvers.state_space.model import StateModel
from pmgp.solvers.state_space.sweep import PIVOT_LOSS
from pmgp.solvers.timeline import Timeline

Array = np.ndarray

# What each lane is the derivative in. The scale multiplies u, and the rate multiplies the gaps.
SCALE, RATE, MEAN, NOISE = range(4)

# Pieces of this many rows stay in the cache. Python's own calls need longer ones to pay.
_PIECE, _PIECE_IN_PYTHON = 2048, 65536
# The filter has settled when a piece moves its covariance by this share of the variance that the
# rows leave, and the covariance's derivatives by ten times this share of their size.
_SETTLED = 1e-12
_NONE = np.empty((0, 0))

# Set in each variant's copy of this module's globals.
_FILTER: Any = None
_SETTLED_FILTER: Any = None


def _first_row(system: kalman.System, size: int) -> kalman.System:
    """Return the first row's numbers, read once, to stand for every row."""
    return system._replace(
        basis=np.array([[system.basis[i, system.gap_of[0]]] for i in range(size)]),
        cross=np.array([[system.cross[0, i] for i in range(size)]]),
        noise=np.array([system.noise[0]]),
        observed=np.array([system.observed[0]]),
        gap_of=defaultdict(int),  # type: ignore[arg-type]
    )


def _filter_rows(count: int, constants: tuple, state: kalman.State, _: tuple, rest: tuple) -> None:
    """Row 0 of `slopes` gathers the log evidence's derivatives, row 1 the quadratic form, and the
    rest carry the state's. If `settled`, every row is like the first and leaves S as it is.
    """
    (pattern, generator, cross, settled), (system, values, filtered, gaps, slopes) = constants, rest
    size = len(cross)
    unit = unit_tangents(count)

    def by_rate(index: Any) -> Any:
        (function, gap), total = index, 0
        for other, weight in enumerate(generator[function]):
            total = system.basis[other, gap] * weight + total
        return unit[RATE] * (gaps[gap] * total)

    seeded = system._replace(
        basis=DualArray(system.basis, by_rate),
        cross=DualArray(system.cross, lambda index: unit[SCALE] * cross[index[1]]),
        noise=DualArray(system.noise, lambda _: unit[NOISE]),
        observed=DualArray(system.observed),
    )
    seeded = _first_row(seeded, size) if settled else seeded
    residuals = DualArray(values, lambda _: -unit[MEAN])
    places = [(0, (i, j)) for i in range(size) for j in range(i + 1)]
    places += [(1, (i, 0)) for i in range(size)]
    empty = partial(np.empty, dtype=object)
    duals = kalman.State(empty((size, size)), empty((size, 1)))
    work = kalman.scratch(empty, len(pattern.rows), size, 1)
    total, squares, *carried = (
        TangentRegister(slopes, number) for number in range(2 + len(places))
    )
    for row in each_row(count):
        for lanes, (part, index) in zip(carried, places, strict=True):
            duals[part][index] = Dual(state[part][index], lanes.get())
        variance, precision = kalman.filter_step(pattern, seeded, row, residuals, duals, work)
        for lanes, (part, index) in zip(carried, places, strict=True):
            # A covariance that is never stored is a constant, and its work leaves the loop.
            if part or not settled:
                state[part][index] = duals[part][index].value
                lanes.set(duals[part][index].slopes)
        error = work.error[0]
        filtered.variances[row], filtered.precisions[row] = variance.value, precision.value
        scaled = precision.value * error.value
        by_pivot = 0.5 * (scaled * scaled - precision.value)
        step = (variance.slopes + unit[NOISE]) * by_pivot + -error.slopes * scaled
        total.set(total.get() + step)
        squares.set(squares.get() + unit[0] * (scaled * error.value))
    for lanes in (total, squares, *carried):
        lanes.write_back()


@inlined
def _has_settled(matrix: Array, slopes: Array, variance: float, earlier: Array) -> bool:
    """Whether a piece left S and its derivatives as they were. `earlier` is brought up to date."""
    same, entry = True, 0
    for i in range(len(matrix)):
        for j in range(i + 1):
            same &= abs(matrix[i, j] - earlier[entry, LANES]) <= _SETTLED * variance
            earlier[entry, LANES], entry = matrix[i, j], entry + 1
    for lane in range(LANES):
        size = change = 0.0
        for i in range(entry):
            size = max(size, abs(slopes[2 + i, lane]))
            change = max(change, abs(slopes[2 + i, lane] - earlier[i, lane]))
            earlier[i, lane] = slopes[2 + i, lane]
        same &= change <= 10 * _SETTLED * size
    return same


def _take_piece(arguments: Any, gap: float, settled_at: Array, earlier: Array) -> None:
    """Filter some rows, and skip the covariance's recursion once it has converged.

    `gap` is the one that all the piece's rows have, or NaN.
    """
    count, _, state, _, (_, _, filtered, _, slopes) = arguments
    if _SETTLED_FILTER is None:
        _FILTER(arguments)
    elif gap == settled_at[0]:
        _SETTLED_FILTER(arguments)
    else:
        _FILTER(arguments)
        same = _has_settled(state.matrix, slopes, filtered.variances[count - 1], earlier)
        settled_at[0] = gap if same else np.nan


_VARIANTS: dict[tuple[int, bool], Specialised] = {}


def _variant(model: StateModel, may_settle: bool) -> Specialised:
    [atom], size = model.basis_of, model.size
    if (key := (size, may_settle)) not in _VARIANTS:
        # A basis function's derivative in the rate is the gap times its row of this @ basis.
        generator = np.zeros((size, size))
        for a, b, weight in atom.slopes([]):
            generator[a, b] = weight
        shapes = [[(size, size), (size, 1)], []]
        plain, settled = (
            trace(_filter_rows, (model.pattern(), generator, atom.cross / atom.divisor, x), shapes)
            for x in (False, True)
        )
        settled = settled if may_settle else None
        _VARIANTS[key] = Specialised(
            _take_piece, variant=key, _FILTER=plain, _SETTLED_FILTER=settled
        )
    return _VARIANTS[key]


def applies(model: StateModel) -> bool:
    [block, *others] = model.blocks
    return not (others or model.by_row or block.atoms[1:]) and block.atoms[0].is_decay


def score(
    model: StateModel,
    timeline: Timeline,
    points: Points,
    noise: Array,
    R: Array,
    gradient: Gradient,
) -> Score | None:
    """Return the score for one column and one noise variance, with the total gradient in R.

    It is None, and nothing is added to `gradient`, if the reverse pass must take over.
    """
    [atom], [block], size = model.basis_of, model.blocks, model.size
    rate, scale = atom.rate(points.values), points.scale(block.term)
    cross, values = scale * (atom.cross / atom.divisor)[None], timeline.sort(R)
    length = min(len(R), _PIECE if is_recording() else _PIECE_IN_PYTHON)
    pieces = timeline.pieces(length)
    take = _variant(model, sum(piece.gap >= 0 for piece in pieces) > 1)

    state = kalman.State(DOUBLE.zeros((size, size)), DOUBLE.zeros((size, 1)))
    slopes, earlier = (
        DOUBLE.zeros((2 + size * (size + 3) // 2, LANES)),
        DOUBLE.empty((size**2, LANES + 1)),
    )
    earlier[:], settled_at = np.nan, DOUBLE.copy(np.full(1, np.nan))
    variances, precisions = DOUBLE.empty((2, length))
    filtered, work = kalman.Filtered(_NONE, variances, precisions, _NONE), ()
    least, log_determinant, filled = scale / PIVOT_LOSS, 0.0, None
    for rows, gaps, gap_of, restarts, gap in pieces:
        if gaps is not filled:
            basis, filled = DOUBLE.empty((size, len(gaps))), gaps
            atom.fill(gaps * rate, points.values, DOUBLE, basis)
            if len(restarts):
                basis[:, restarts] = 0.0
        system, count = kalman.System(basis, gap_of, cross, cross, noise, np.ones(1)), len(gap_of)
        arguments = count, 0, state, work, (system, values[rows], filtered, gaps, slopes)
        if not (
            take.runs(arguments, gap, settled_at, earlier) and np.all(variances[:count] > least)
        ):
            return None
        log_determinant = log_determinant - log_sum(precisions[:count])

    gradient.add(block.term.scale, slopes[0, SCALE : SCALE + 1])
    gradient.add(atom.slot, slopes[0, RATE : RATE + 1] * (-rate / points.values[atom.slot].item()))
    by_total, by_noise = -slopes[:1, MEAN : MEAN + 1], slopes[0, NOISE : NOISE + 1]
    return Score(slopes[1, :1], log_determinant, by_total, by_noise)
