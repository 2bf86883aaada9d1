"""Numbers that carry four derivatives in one SIMD register, for code that `unroll` traces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

LANES = 4
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class Lanes:
    """One number for each lane. As in `unroll`, sums and products with a plain 0 drop out."""

    def __init__(self, emitter: Any, vector: Any) -> None:
        self.emitter, self.vector = emitter, vector

    def __add__(self, other: Any) -> Lanes:
        if not isinstance(other, Lanes):
            return self
        return Lanes(self.emitter, self.emitter.builder.fadd(self.vector, other.vector))

    __radd__ = __add__

    def __neg__(self) -> Lanes:
        return Lanes(self.emitter, self.emitter.builder.fneg(self.vector))

    def __mul__(self, factor: Any) -> Any:
        if isinstance(factor, int | float) and factor == 0:
            return 0
        builder, spread = self.emitter.builder, _VECTOR(ir.Undefined)
        for lane in range(LANES):
            number = self.emitter.lower(factor, types.float64)
            spread = builder.insert_element(spread, number, ir.IntType(32)(lane))
        return Lanes(self.emitter, builder.fmul(self.vector, spread))


class Carried:
    """A row of an array of lanes, held in a register until `write_back`."""

    def __init__(self, memory: Any, row: int) -> None:
        self.emitter, builder = memory.emitter, memory.emitter.builder
        self.home = builder.bitcast(memory.pointer((row, 0)), _VECTOR.as_pointer())
        self.slot = cgutils.alloca_once_value(builder, builder.load(self.home, align=8))

    def get(self) -> Lanes:
        return Lanes(self.emitter, self.emitter.builder.load(self.slot))

    def set(self, lanes: Lanes) -> None:
        self.emitter.builder.store(lanes.vector, self.slot)

    def write_back(self) -> None:
        self.emitter.builder.store(self.get().vector, self.home, align=8)


class Dual:
    """A value, and its derivatives: `Lanes`, or 0."""

    __array_ufunc__ = None

    def __init__(self, value: Any, slopes: Any = 0) -> None:
        self.value, self.slopes = value, slopes

    def __add__(self, other: Any) -> Dual:
        other = _dual(other)
        return Dual(self.value + other.value, self.slopes + other.slopes)

    def __sub__(self, other: Any) -> Dual:
        other = _dual(other)
        return Dual(self.value - other.value, self.slopes + -other.slopes)

    def __mul__(self, other: Any) -> Dual:
        other = _dual(other)
        slopes = self.slopes * other.value + other.slopes * self.value
        return Dual(self.value * other.value, slopes)

    def __truediv__(self, other: Dual) -> Dual:
        inverse = 1.0 / other.value
        ratio = self.value * inverse
        return Dual(ratio, self.slopes * inverse + -other.slopes * (ratio * inverse))

    __radd__, __rmul__ = __add__, __mul__


def _dual(number: Any) -> Dual:
    return number if isinstance(number, Dual) else Dual(number)


class Seeded:
    """Reads an array as dual numbers, whose derivatives are a function of the index."""

    def __init__(self, memory: Any, slopes: Callable[[Any], Any] = lambda _: 0) -> None:
        self.memory, self.slopes = memory, slopes

    def __getitem__(self, index: Any) -> Dual:
        return Dual(self.memory[index], self.slopes(index))


def unit_lanes(count: Any) -> list[Lanes]:
    """Return a derivative of 1 in each lane, inside the function that `count` was traced for."""
    return [Lanes(count.emitter, _VECTOR(row.tolist())) for row in np.eye(LANES)]
