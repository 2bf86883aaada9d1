"""The evidence and gradient of a stationary state-space model, with no Python in the call.

It strings the passes of `kalman` or `tangents` together for the commonest models, where a round
trip through the interpreter would cost more than the arithmetic and make parallel chains queue for
the GIL. It gives up, by returning 0, on anything unusual, and the caller uses the general solver.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import llvmlite.binding
import numpy as np
from numba import carray, types
from numba.core.ccallback import CFunc
from numba.extending import register_jitable

from pmgp.algebra import transitions
from pmgp.jit.cache import cached
from pmgp.jit.compiled import variant_of
from pmgp.solvers.state_space import kalman, tangents
from pmgp.solvers.state_space.kalman import Adjoints, Filtered, Scratch, State, System

Array = np.ndarray

DECAY, ROTATION, OSCILLATOR, CONSTANT = range(4)
# A piece's working arrays hold this many numbers: few enough that the allocator reuses them.
_PIECE_ENTRIES = 2_400_000
# With no way back, nothing is filtered twice, and pieces of this many rows stay in the cache.
_SHORT_PIECE = 1024
# How many of the latest distinct gaps are compared with each new one.
_LOOK_BACK = 3


class Layout(NamedTuple):
    """A model in tables. Parameters are places in one vector."""

    pattern: kalman.Pattern
    atoms: Array  # (atoms, 5): kind, first basis function, their count, length's place, damping's
    speeds: Array  # (atoms,) rate × length
    slopes: Array  # (terms, 3): atom, a, b, for "basis a's derivative holds basis b"
    weights: Array  # (terms, 2): how much of it: a constant, plus this much of the damping
    scales: Array  # (d,) the parameter that scales each entry of u
    cross: Array  # (d,) u at a scale of 1
    pivot_loss: float


class Data(NamedTuple):
    times: Array
    y: Array
    mean: Array  # (n,), or (1,); and so is the noise
    noise: Array
    order: Array  # (n,), or empty if the rows are sorted


# Set in each variant's copy of this module's globals.
_LAYOUT: Any = None
_FILTER: Any = None
_SETTLED_FILTER: Any = None
_REVERSE: Any = None
_TAPED = _CARRIED = False  # whether the gradient comes from a reverse pass, or from `tangents`

_inlined = register_jitable(forceinline=True, _nrt=False)


@_inlined
def _gather(data: Data, start: int, count: int, gaps: Array, system: System, means: Array) -> int:
    """Copy a piece's rows in order. Return how many distinct gaps it has, or 0 if it is unfit."""
    # The times become the gaps, and the means the residuals, in place, so that loops vectorise.
    y = system.observed
    for source, out in (
        (data.times, gaps),
        (data.y, y),
        (data.mean, means),
        (data.noise, system.noise),
    ):
        _take(source, data.order, start, out[:count])
    before = max(start - 1, 0)
    last, fit = data.times[data.order[before] if data.order.size else before], True
    for place in range(count):
        seen = y[place] == y[place]
        fit &= (system.noise[place] > 0.0) | (not seen)
        means[place] = y[place] - means[place] if seen else 0.0
        system.noise[place], y[place] = system.noise[place] if seen else 1.0, seen
    for place in range(count):
        gaps[place], last = gaps[place] - last, gaps[place]
        fit &= gaps[place] >= 0.0
    return _tabulate(gaps[:count], system.gap_of) if fit else 0


@register_jitable(_nrt=False)
def _take(source: Array, order: Array, start: int, out: Array) -> None:
    if source.size == 1:
        for place in range(out.size):
            out[place] = source[0]
    elif order.size == 0:
        rows = source[start:]
        for place in range(out.size):
            out[place] = rows[place]
    else:
        for place in range(out.size):
            out[place] = source[order[start + place]]


@_inlined
def _tabulate(gaps: Array, gap_of: Array) -> int:
    """Keep each gap once while they go on repeating, and return how many are left."""
    distinct = place = 0
    while place < gaps.size and distinct < place // 2 + 16:
        gap, entry = gaps[place], distinct - 1
        while entry >= max(distinct - _LOOK_BACK, 0) and gaps[entry] != gap:
            entry -= 1
        if entry < max(distinct - _LOOK_BACK, 0):
            entry, gaps[distinct] = distinct, gap
            distinct += 1
        gap_of[place] = entry
        place += 1
    rest, places = gaps[place:], gap_of[place:]
    for i in range(rest.size):
        places[i] = distinct + i
    for i in range(rest.size if distinct < place else 0):
        gaps[distinct + i] = rest[i]
    return distinct + rest.size


@_inlined
def _fill(atom: Array, rate: float, damping: float, gaps: Array, basis: Array) -> None:
    kind, first = atom[0], atom[1]
    if kind == DECAY:
        for g in range(gaps.size):
            basis[first, g] = transitions.fast_decay(rate * gaps[g])
        for j in range(1, atom[2]):
            lower, higher = basis[first + j - 1], basis[first + j]
            for g in range(gaps.size):
                higher[g] = lower[g] * (rate / j * gaps[g])
    for g in range(0 if kind == DECAY else gaps.size):
        s = rate * gaps[g]
        if kind == CONSTANT:
            basis[first, g] = 1.0
        elif kind == ROTATION:
            basis[first, g], basis[first + 1, g] = np.cos(s), np.sin(s)
            basis[first + 2, g] = -basis[first + 1, g]
        else:
            even, odd = transitions.oscillation(s, damping, 1.0 - damping)
            entries = transitions.oscillator_entries(even, odd, damping)
            for j in range(4):
                basis[first + j, g] = entries[j]


@register_jitable(fastmath={"reassoc", "contract"}, _nrt=False)
def _triple_sum(a: Array, b: Array, c: Array) -> float:
    total = 0.0
    for i in range(c.size):
        total += a[i] * b[i] * c[i]
    return total


@_inlined
def _by_damping(
    first: int, rate: float, damping: float, gaps: Array, basis: Array, by: Array
) -> float:
    total = 0.0
    for g in range(gaps.size):
        s, even, odd = (
            rate * gaps[g],
            0.5 * (basis[first, g] + basis[first + 3, g]),
            basis[first + 1, g],
        )
        if abs(s * s * (1.0 - damping * damping)) < transitions.NEAR_CRITICAL:
            bend = transitions.bend_near(s, damping, 5)
        else:
            bend = transitions.bend_far(s, even, odd, damping)
        slopes = transitions.entries_by_damping(s, even, odd, bend, damping)
        for j in range(4):
            total += by[first + j, g] * slopes[j]
    return total


@_inlined
def _evidence(system: System, filtered: Filtered, count: int, least: float) -> float:
    """Return a piece's log evidence, or NaN if a variance is too small to trust."""
    total, product, seen = 0.0, 1.0, 0.0
    for place in range(count):
        precision, error = filtered.precisions[place], filtered.errors[place, 0]
        if not filtered.variances[place] > least:
            return np.nan
        total -= precision * error * error
        seen += system.observed[place]
        product *= precision + (1.0 - system.observed[place])
        # One logarithm serves many rows.
        if not 1e-100 < product < 1e100:
            total, product = total + np.log(product), 1.0
    return 0.5 * (total + np.log(product) - seen * np.log(2 * np.pi))


@_inlined
def _all_seen(observed: Array) -> bool:
    seen = True
    for place in range(observed.size):
        seen &= observed[place] > 0.0
    return seen


@_inlined
def _unchanged(before: Array, after: Array, earlier: Array, slopes: Array, d: int) -> bool:
    """Whether a piece left every bit of the covariance and its derivatives as they were.

    Then so will the next one like it. `earlier` is brought up to date.
    """
    same = True
    for i in range(d * d):
        same &= before[i] == after[i]
    for i in range(1, 1 + d * (d + 1) // 2):
        for lane in range(tangents.LANES):
            same &= earlier[i, lane] == slopes[i, lane]
            earlier[i, lane] = slopes[i, lane]
    return same


def _run(
    sizes_at: Any, times: Any, y: Any, mean: Any, noise: Any, order: Any, theta_at: Any, out_at: Any
) -> int:
    """Fill `out` with the log evidence, then its gradient in theta, the mean and the noise."""
    sizes = carray(sizes_at, 5)
    n, parameters = sizes[0], sizes[4]
    data = Data(
        carray(times, n),
        carray(y, n),
        carray(mean, sizes[1]),
        carray(noise, sizes[2]),
        carray(order, sizes[3]),
    )
    theta, out = carray(theta_at, parameters), carray(out_at, 1 + parameters + sizes[1] + sizes[2])
    atoms, d = _LAYOUT.atoms, _LAYOUT.cross.size
    functions, taped = atoms[-1, 1] + atoms[-1, 2], d * (d + 3) // 2
    length = min(n, _PIECE_ENTRIES // (2 * functions + taped + d + 10) if _TAPED else _SHORT_PIECE)
    pieces = (n + length - 1) // length

    # One allocation, cut up: small arrays first, as they start at zero.
    small = 2 * d + (pieces + 2) * d * (d + 1) + 2 * (taped + 1) * tangents.LANES
    slab = np.empty(small + length * (2 * functions + taped + d + 10))
    for i in range(small):
        slab[i] = 0.0
    cross, by_cross = _cut(slab, 0, 1, d), _cut(slab, d, 1, d)
    states = _cut(slab, 2 * d, pieces + 2, d * (d + 1))
    carried = _cut(slab, 2 * d + states.size, taped + 1, tangents.LANES)
    earlier = _cut(slab, 2 * d + states.size + carried.size, taped + 1, tangents.LANES)
    rows = _cut(slab, small, 2 * functions + taped + d + 10, length)
    basis, by_basis = rows[10 : 10 + functions], rows[10 + functions : 10 + 2 * functions]
    start = small + length * (10 + 2 * functions)
    gains, tape = _cut(slab, start, length, d), _cut(slab, start + length * d, length, taped)
    values, by_values = _cut(rows[0], 0, length, 1), _cut(rows[1], 0, length, 1)
    system = System(basis, rows[2].view(np.int64), cross, cross, rows[3], rows[4])
    filtered = Filtered(gains, rows[5], rows[6], _cut(rows[7], 0, length, 1))
    adjoints = Adjoints(by_basis, by_cross, by_cross, rows[8], by_values)
    work = Scratch(slab, slab, slab, slab, slab, slab, slab, slab)
    state, adjoint = _state(states[pieces], d), _state(states[pieces + 1], d)

    prior = 0.0
    for i in range(d):
        cross[0, i] = theta[_LAYOUT.scales[i]] * _LAYOUT.cross[i]
        prior += cross[0, i] * _LAYOUT.pattern.read[i]
        if not theta[_LAYOUT.scales[i]] >= 0.0:
            return 0
    for a in range(atoms.shape[0]):
        if atoms[a, 0] == OSCILLATOR and not min(theta[atoms[a, 3]], theta[atoms[a, 4]]) > 0.0:
            return 0
        if atoms[a, 0] != CONSTANT and not abs(theta[atoms[a, 3]]) > 1e-300:
            return 0

    settled_gap = np.nan
    # Forward through the pieces, then back. Each but the last is filtered again on the way back.
    for turn in range(2 * pieces - 1 if _TAPED else pieces):
        piece = min(turn, 2 * pieces - 2 - turn)
        stop = n - (pieces - 1 - piece) * length
        first = max(stop - length, 0)
        count, distinct = stop - first, _gather(data, first, stop - first, rows[9], system, rows[0])
        if distinct == 0:
            return 0
        gaps = rows[9][:distinct]
        for a in range(atoms.shape[0]):
            _fill(
                atoms[a],
                _LAYOUT.speeds[a] / abs(theta[atoms[a, 3]]),
                theta[atoms[a, 4]],
                gaps,
                basis,
            )
        for i in range(states.shape[1]):
            if turn < pieces:
                states[piece, i] = states[pieces, i]
            else:
                states[pieces, i] = states[piece, i]
        if _CARRIED:
            arguments = count, 0, state, work, (system, values, filtered, gaps, carried)
            gap = gaps[0] if distinct == 1 and _all_seen(system.observed[:count]) else np.nan
            if gap == settled_gap:
                _SETTLED_FILTER(arguments)
            else:
                _FILTER(arguments)
                same = _unchanged(states[piece], states[pieces], earlier, carried, d)
                settled_gap = gap if same and count == length else np.nan
        else:
            _FILTER((count, 0, state, work, (system, values, filtered, tape)))
        if turn < pieces:
            out[0] += _evidence(system, filtered, count, prior / _LAYOUT.pivot_loss)
        if not _TAPED or turn < pieces - 1:
            continue

        for j in range(functions):
            for g in range(distinct):
                by_basis[j, g] = 0.0
        for place in range(count):
            adjoints.noise[place] = 0.0
        _REVERSE((count, 0, adjoint, work, (system, filtered, tape, 1.0, adjoints)))
        _scatter(data, first, count, adjoints, out[1 + parameters :])
        for term in range(_LAYOUT.slopes.shape[0]):
            a, by, of = _LAYOUT.slopes[term, 0], _LAYOUT.slopes[term, 1], _LAYOUT.slopes[term, 2]
            weight = _LAYOUT.weights[term, 0] + _LAYOUT.weights[term, 1] * theta[atoms[a, 4]]
            weight *= _LAYOUT.speeds[a] / (abs(theta[atoms[a, 3]]) * theta[atoms[a, 3]])
            out[1 + atoms[a, 3]] -= weight * _triple_sum(by_basis[by], basis[of], gaps)
        for a in range(atoms.shape[0]):
            if atoms[a, 0] == OSCILLATOR:
                rate, damping = _LAYOUT.speeds[a] / theta[atoms[a, 3]], theta[atoms[a, 4]]
                out[1 + atoms[a, 4]] += _by_damping(
                    atoms[a, 1], rate, damping, gaps, basis, by_basis
                )
    for i in range(d):
        out[1 + _LAYOUT.scales[i]] += by_cross[0, i] * _LAYOUT.cross[i]
    if _CARRIED:
        slopes, ls = carried[0], theta[atoms[0, 3]]
        out[1 + _LAYOUT.scales[0]] += slopes[tangents.SCALE]
        out[1 + atoms[0, 3]] -= slopes[tangents.RATE] * _LAYOUT.speeds[0] / (abs(ls) * ls)
        out[-2], out[-1] = slopes[tangents.MEAN], slopes[tangents.NOISE]
    for i in range(1 + parameters):
        if not np.isfinite(out[i]):
            return 0
    # Only when nothing is observed is it exactly zero.
    return int(out[0] != 0.0)


@register_jitable
def _cut(slab: Array, start: int, rows: int, columns: int) -> Array:
    return slab[start : start + rows * columns].reshape(rows, columns)


@register_jitable
def _state(numbers: Array, d: int) -> State:
    return State(_cut(numbers, 0, d, d), _cut(numbers, d * d, d, 1))


@register_jitable(fastmath={"reassoc", "contract"}, _nrt=False)
def _scatter(data: Data, start: int, count: int, adjoints: Adjoints, out: Array) -> None:
    by_mean, by_noise = 0.0, 0.0
    for place in range(count):
        by_mean -= adjoints.values[place, 0]
        by_noise += adjoints.noise[place]
    out[0] += by_mean if data.mean.size == 1 else 0.0
    out[data.mean.size] += by_noise if data.noise.size == 1 else 0.0
    for place in range(count if data.mean.size + data.noise.size > 2 else 0):
        row = start + place if data.order.size == 0 else data.order[start + place]
        if data.mean.size > 1:
            out[row] = -adjoints.values[place, 0]
        if data.noise.size > 1:
            out[data.mean.size + row] = adjoints.noise[place]


_REALS, _WHOLES = types.CPointer(types.float64), types.CPointer(types.int64)
_SIGNATURE = types.int64(_WHOLES, _REALS, _REALS, _REALS, _REALS, _WHOLES, _REALS, _REALS)
_LINKED: dict[str, Any] = {}


def _tangent_filter(layout: Layout, settled: bool) -> Any:
    generator = np.zeros((len(layout.cross),) * 2)
    generator[layout.slopes[:, 1], layout.slopes[:, 2]] = layout.weights[:, 0]
    return tangents.filter_body(layout.pattern, generator, layout.cross, settled)


def link(layout: Layout, gradient: bool, by_row: bool) -> Any:
    """Compile `_run` for this layout, and return it as a function that Numba code can call.

    Unless `by_row`, the mean and the noise must each be one number. Callers reach the function by
    a symbol, so their own cached code does not hold or optimise it again.
    """
    d, one_matern = len(layout.cross), layout.atoms[:, 0].tolist() == [DECAY]
    carried = gradient and not by_row and one_matern and d == layout.atoms[0, 2]
    pattern = layout.pattern._replace(record=gradient and not carried)
    state = State(np.empty((d, d)), np.empty((d, 1)))
    work = kalman.scratch(np.empty, len(pattern.rows), d, 1)
    with np.printoptions(threshold=10**6, floatmode="unique"):
        variant = repr((layout, gradient, carried))
    function = variant_of(
        _run,
        variant,
        _LAYOUT=layout,
        _TAPED=pattern.record,
        _CARRIED=carried,
        _FILTER=_tangent_filter(layout, False)
        if carried
        else kalman.filter_rows.body(pattern, state, work),
        _SETTLED_FILTER=_tangent_filter(layout, True) if carried else None,
        _REVERSE=kalman.reverse_rows.body(pattern, state, work),
    )
    name = f"pmgp{function.__qualname__}"
    if name not in _LINKED:
        options = {"error_model": "numpy", "fastmath": {"contract"}}
        callback = CFunc(function, (_SIGNATURE.args, _SIGNATURE.return_type), {}, options)
        cached(callback, function).compile()
        _LINKED[name] = callback
        llvmlite.binding.add_symbol(name, _LINKED[name].address)
    return types.ExternalFunction(name, _SIGNATURE)
