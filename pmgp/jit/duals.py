"""Numbers that carry four derivatives in one SIMD register, for code that `unroll` traces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from pmgp.jit.unroll import Emitter

LANES = 4
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class Tangents:
    """The derivatives of one number in `LANES` directions. Arithmetic with a plain 0 drops out."""

    def __init__(self, emitter: Emitter, vector: Any) -> None:
        self.emitter, self.vector = emitter, vector

    def __add__(self, other: Any) -> Tangents:
        if not isinstance(other, Tangents):
            return self
        return Tangents(self.emitter, self.emitter.builder.fadd(self.vector, other.vector))

    __radd__ = __add__

    def __neg__(self) -> Tangents:
        return Tangents(self.emitter, self.emitter.builder.fneg(self.vector))

    def __mul__(self, factor: Any) -> Any:
        if isinstance(factor, int | float) and factor == 0:
            return 0
        builder, spread = self.emitter.builder, _VECTOR(ir.Undefined)
        for lane in range(LANES):
            number = self.emitter.lower(factor, types.float64)
            spread = builder.insert_element(spread, number, ir.IntType(32)(lane))
        return Tangents(self.emitter, builder.fmul(self.vector, spread))


class TangentRegister:
    """Tangents that a loop carries in a register, and stores in a row of `memory` at the end."""

    def __init__(self, memory: Any, row: int) -> None:
        self.emitter, builder = memory.emitter, memory.emitter.builder
        self.home = builder.bitcast(memory.pointer((row, 0)), _VECTOR.as_pointer())
        self.slot = cgutils.alloca_once_value(builder, builder.load(self.home, align=8))

    def get(self) -> Tangents:
        return Tangents(self.emitter, self.emitter.builder.load(self.slot))

    def set(self, lanes: Tangents) -> None:
        self.emitter.builder.store(lanes.vector, self.slot)

    def write_back(self) -> None:
        self.emitter.builder.store(self.get().vector, self.home, align=8)


class Dual:
    """A dual number for forward-mode differentiation. Its `slopes` are `Tangents`, or 0."""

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


class DualArray:
    """An array read as dual numbers. `slopes(index)` gives each entry's tangents."""

    def __init__(self, memory: Any, slopes: Callable[[Any], Any] = lambda _: 0) -> None:
        self.memory, self.slopes = memory, slopes

    def __getitem__(self, index: Any) -> Dual:
        return Dual(self.memory[index], self.slopes(index))


def unit_tangents(count: Any) -> list[Tangents]:
    """Return the unit vectors as tangents, inside the function that `count` was traced for."""
    return [Tangents(count.emitter, _VECTOR(row.tolist())) for row in np.eye(LANES)]
