"""A double-double scalar for Numba: an unevaluated sum of two doubles, good to 32 digits.

The algorithms are the error-free transformations of Dekker (1971) and Knuth.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typeconv import Conversion
from numba.core.typing import Context
from numba.extending import (
    intrinsic,
    lower_cast,
    make_attribute_wrapper,
    models,
    overload,
    register_jitable,
    register_model,
)

from pmgp.jit.addresses import Intrinsic

_REAL = (types.Float, types.Integer)
_EXACT = {"fastmath": False, "error_model": "numpy"}


class DoubleDoubleType(types.Type):
    """The Numba type. Reals convert to it, so one source serves both precisions."""

    def __init__(self) -> None:
        super().__init__(name="double_double")

    def can_convert_from(self, typingctx: Context, other: Any) -> Any:
        return Conversion.safe if isinstance(other, _REAL) else None

    def unify(self, typingctx: Context, other: Any) -> Any:
        return self if isinstance(other, _REAL) else None


DOUBLE_DOUBLE = DoubleDoubleType()


@register_model(DoubleDoubleType)
class _DoubleDoubleModel(models.StructModel):
    def __init__(self, manager: DataModelManager, front_type: types.Type) -> None:
        super().__init__(manager, front_type, [("hi", types.float64), ("lo", types.float64)])


make_attribute_wrapper(DoubleDoubleType, "hi", "hi")
make_attribute_wrapper(DoubleDoubleType, "lo", "lo")
# As for a double, so that one source can branch in both precisions.
make_attribute_wrapper(DoubleDoubleType, "hi", "real")


def _pack(context: BaseContext, builder: ir.IRBuilder, hi: ir.Value, lo: ir.Value) -> Any:
    packed = context.get_constant_undef(DOUBLE_DOUBLE)
    return builder.insert_value(builder.insert_value(packed, hi, 0), lo, 1)


@lower_cast(types.Float, DoubleDoubleType)
@lower_cast(types.Integer, DoubleDoubleType)
def _from_real(
    context: BaseContext, builder: ir.IRBuilder, source: types.Type, target: types.Type, value: Any
) -> Any:
    hi = context.cast(builder, value, source, types.float64)
    return _pack(context, builder, hi, context.get_constant(types.float64, 0.0))


@intrinsic
def double_double(typingctx: Context, hi: types.Type, lo: types.Type) -> Intrinsic:
    """Return hi + lo."""
    signature = DOUBLE_DOUBLE(types.float64, types.float64)
    return signature, lambda context, builder, _, args: _pack(context, builder, *args)


@intrinsic
def _as_double_double(typingctx: Context, value: types.Type) -> Intrinsic:
    return DOUBLE_DOUBLE(DOUBLE_DOUBLE), lambda context, builder, _, args: args[0]


@intrinsic
def _fused(typingctx: Context, a: types.Type, b: types.Type, c: types.Type) -> Intrinsic:
    signature = types.float64(types.float64, types.float64, types.float64)
    return signature, lambda context, builder, _, args: builder.fma(*args)


@register_jitable(**_EXACT)
def _two_sum(a: float, b: float) -> tuple[float, float]:
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


@register_jitable(**_EXACT)
def _normalised(large: float, small: float) -> Any:
    total = large + small
    return double_double(total, small - (total - large))


def _add(left: Any, right: Any) -> Any:
    a, b = _as_double_double(left), _as_double_double(right)
    high, high_error = _two_sum(a.hi, b.hi)
    low, low_error = _two_sum(a.lo, b.lo)
    partial = _normalised(high, high_error + low)
    return _normalised(partial.hi, partial.lo + low_error)


def _subtract(left: Any, right: Any) -> Any:
    b = _as_double_double(right)
    return left + double_double(-b.hi, -b.lo)


def _multiply(left: Any, right: Any) -> Any:
    a, b = _as_double_double(left), _as_double_double(right)
    product = a.hi * b.hi
    error = _fused(a.hi, b.hi, -product)
    return _normalised(product, _fused(a.lo, b.hi, _fused(a.hi, b.lo, error)))


def _divide(left: Any, right: Any) -> Any:
    a, b = _as_double_double(left), _as_double_double(right)
    first = a.hi / b.hi
    return _normalised(first, (a - b * first).hi / b.hi)


def _define(implementation: Callable[..., Any], *operators: Callable[..., Any]) -> None:
    def select(left: Any, right: Any) -> Any:
        return implementation if DOUBLE_DOUBLE in (left, right) else None

    for each in operators:
        overload(each, jit_options=_EXACT)(select)


_define(_add, operator.add, operator.iadd)
_define(_subtract, operator.sub, operator.isub)
_define(_multiply, operator.mul, operator.imul)
_define(_divide, operator.truediv)
