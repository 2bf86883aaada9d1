"""The Kalman filter of one Matérn term, with four derivatives carried forward beside it.

Each step of the filter waits for the last, which leaves the processor idle enough to update four
derivatives in one SIMD register at little cost. So the gradient needs no tape and no way back.
The step is `kalman.filter_step` itself, traced on dual numbers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from pmgp.jit.unroll import each_row, trace
from pmgp.solvers.state_space import kalman

Array = np.ndarray

# What each lane is the derivative in. The scale multiplies u, and the rate multiplies the gaps.
SCALE, RATE, MEAN, NOISE = range(4)
LANES = 4
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class _Lanes:
    """One number for each lane. As in `unroll`, sums and products with a plain 0 drop out."""

    def __init__(self, emitter: Any, vector: Any) -> None:
        self.emitter, self.vector = emitter, vector

    def __add__(self, other: Any) -> _Lanes:
        if not isinstance(other, _Lanes):
            return self
        return _Lanes(self.emitter, self.emitter.builder.fadd(self.vector, other.vector))

    __radd__ = __add__

    def __neg__(self) -> _Lanes:
        return _Lanes(self.emitter, self.emitter.builder.fneg(self.vector))

    def __mul__(self, factor: Any) -> Any:
        if isinstance(factor, int | float) and factor == 0:
            return 0
        builder, spread = self.emitter.builder, _VECTOR(ir.Undefined)
        for lane in range(LANES):
            number = self.emitter.lower(factor, types.float64)
            spread = builder.insert_element(spread, number, ir.IntType(32)(lane))
        return _Lanes(self.emitter, builder.fmul(self.vector, spread))


class _Carried:
    """A row of an array of lanes, held in a register until `write_back`."""

    def __init__(self, memory: Any, row: int) -> None:
        self.emitter, builder = memory.emitter, memory.emitter.builder
        self.home = builder.bitcast(memory.pointer((row, 0)), _VECTOR.as_pointer())
        self.slot = cgutils.alloca_once_value(builder, builder.load(self.home, align=8))

    def get(self) -> _Lanes:
        return _Lanes(self.emitter, self.emitter.builder.load(self.slot))

    def set(self, lanes: _Lanes) -> None:
        self.emitter.builder.store(lanes.vector, self.slot)

    def write_back(self) -> None:
        self.emitter.builder.store(self.get().vector, self.home, align=8)


class _Dual:
    """A value, and its derivatives: `_Lanes`, or 0."""

    __array_ufunc__ = None

    def __init__(self, value: Any, slopes: Any = 0) -> None:
        self.value, self.slopes = value, slopes

    def __add__(self, other: Any) -> _Dual:
        other = _dual(other)
        return _Dual(self.value + other.value, self.slopes + other.slopes)

    def __sub__(self, other: Any) -> _Dual:
        other = _dual(other)
        return _Dual(self.value - other.value, self.slopes + -other.slopes)

    def __mul__(self, other: Any) -> _Dual:
        other = _dual(other)
        slopes = self.slopes * other.value + other.slopes * self.value
        return _Dual(self.value * other.value, slopes)

    def __truediv__(self, other: _Dual) -> _Dual:
        inverse = 1.0 / other.value
        ratio = self.value * inverse
        return _Dual(ratio, self.slopes * inverse + -other.slopes * (ratio * inverse))

    __radd__, __rmul__ = __add__, __mul__


def _dual(number: Any) -> _Dual:
    return number if isinstance(number, _Dual) else _Dual(number)


class _Seeded:
    """Reads an array as dual numbers, whose derivatives are a function of the index."""

    def __init__(self, memory: Any, slopes: Callable[[Any], Any] = lambda _: 0) -> None:
        self.memory, self.slopes = memory, slopes

    def __getitem__(self, index: Any) -> _Dual:
        return _Dual(self.memory[index], self.slopes(index))


def _first_row(system: kalman.System, size: int) -> kalman.System:
    """Return the first row's numbers, read once, to stand for every row."""
    return system._replace(
        basis=np.array([[system.basis[i, 0]] for i in range(size)]),
        cross=np.array([[system.cross[0, i] for i in range(size)]]),
        noise=np.array([system.noise[0]]),
        observed=np.array([system.observed[0]]),
        gap_of=defaultdict(int),  # type: ignore[arg-type]
    )


def _filter_rows(count: Any, constants: Any, state: kalman.State, _: Any, rest: Any) -> None:
    (pattern, generator, cross, settled), (system, values, filtered, gaps, slopes) = constants, rest
    size = len(cross)
    unit = [_Lanes(count.emitter, _VECTOR(row.tolist())) for row in np.eye(LANES)]

    def by_rate(index: Any) -> Any:
        (function, gap), total = index, 0
        for other, weight in enumerate(generator[function]):
            total = system.basis[other, gap] * weight + total
        return unit[RATE] * (gaps[gap] * total)

    seeded = system._replace(
        basis=_Seeded(system.basis, by_rate),
        cross=_Seeded(system.cross, lambda index: unit[SCALE] * cross[index[1]]),
        noise=_Seeded(system.noise, lambda _: unit[NOISE]),
        observed=_Seeded(system.observed),
    )
    if settled:
        pattern, seeded = pattern._replace(noise_step=0), _first_row(seeded, size)
    residuals = _Seeded(values, lambda _: -unit[MEAN])
    places = [(0, (i, j)) for i in range(size) for j in range(i + 1)]
    places += [(1, (i, 0)) for i in range(size)]
    empty = partial(np.empty, dtype=object)
    duals = kalman.State(empty((size, size)), empty((size, 1)))
    work = kalman.scratch(empty, len(pattern.rows), size, 1)
    total, *carried = (_Carried(slopes, number) for number in range(1 + len(places)))
    for row in each_row(count):
        for lanes, (part, index) in zip(carried, places, strict=True):
            duals[part][index] = _Dual(state[part][index], lanes.get())
        variance, precision = kalman.filter_step(pattern, seeded, row, residuals, duals, work)
        for lanes, (part, index) in zip(carried, places, strict=True):
            # A covariance that is never stored is a constant, and its work leaves the loop.
            if part or not settled:
                state[part][index] = duals[part][index].value
                lanes.set(duals[part][index].slopes)
        error = work.error[0]
        filtered.variances[row], filtered.precisions[row] = variance.value, precision.value
        filtered.errors[row, 0] = error.value
        scaled = precision.value * error.value
        by_pivot = 0.5 * (scaled * scaled - precision.value)
        step = (variance.slopes + unit[NOISE]) * by_pivot + -error.slopes * scaled
        total.set(total.get() + step)
    for lanes in (total, *carried):
        lanes.write_back()


def filter_body(pattern: kalman.Pattern, generator: Array, cross: Array, settled: bool) -> Any:
    """Return the unrolled filter, whose `rest` is (system, values, filtered, gaps, slopes).

    A basis function's derivative in the rate is the gap times its row of `generator` @ basis, and
    `cross` is u at a scale of 1. Row 0 of `slopes` gathers the log evidence's derivatives, and
    the d (d + 3)/2 rows after it carry the state's. `filtered.gains` is left alone.
    If `settled`, every row must be like the first, and must leave the covariance as it is.
    """
    size = len(cross)
    return trace(
        _filter_rows, (pattern, generator, cross, settled), [[(size, size), (size, 1)], [()] * 8]
    )
