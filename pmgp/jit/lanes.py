"""Eight doubles as one number in compiled code, so that a formula solves eight problems at once.

LLVM splits them over whatever vector registers the machine has.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, overload, register_model

from pmgp.jit.addresses import Intrinsic

LANES = 8
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("lanes")


_TYPE = _Lanes()


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, kind: types.Type) -> None:
        super().__init__(manager, kind, _VECTOR)


def _pointer(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Type, array: ir.Value, place: ir.Value
) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.gep(builder.bitcast(data, _VECTOR.as_pointer()), [place], source_etype=_VECTOR)


@intrinsic
def load(typingctx: Context, array: types.Type, place: types.Type) -> Intrinsic:
    """Return the `place`-th run of lanes in a contiguous array."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        return builder.load(_pointer(context, builder, array, *values), align=8, typ=_VECTOR)

    return _TYPE(array, types.int64), emit


@intrinsic
def store(typingctx: Context, array: types.Type, place: types.Type, lanes: types.Type) -> Intrinsic:
    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        builder.store(values[2], _pointer(context, builder, array, *values[:2]), align=8)
        return context.get_dummy_value()

    return types.void(array, types.int64, _TYPE), emit


@intrinsic
def in_every_lane(typingctx: Context, number: types.Type) -> Intrinsic:
    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        lanes = _VECTOR(ir.Undefined)
        for lane in range(LANES):
            lanes = builder.insert_element(lanes, values[0], ir.IntType(32)(lane))
        return lanes

    return _TYPE(types.float64), emit


@intrinsic
def root(typingctx: Context, lanes: types.Type) -> Intrinsic:
    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        kind, name = ir.FunctionType(_VECTOR, [_VECTOR]), f"llvm.sqrt.v{LANES}f64"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

    return _TYPE(_TYPE), emit


@intrinsic
def all_above(typingctx: Context, lanes: types.Type, bounds: types.Type) -> Intrinsic:
    """Whether each lane is above its bound. NaN is not."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        bits = builder.bitcast(builder.fcmp_ordered(">", *values), ir.IntType(LANES))
        return builder.icmp_unsigned("==", bits, bits.type(2**LANES - 1))

    return types.boolean(_TYPE, _TYPE), emit


def _define(operators: tuple[Any, ...], instruction: str) -> None:
    @intrinsic
    def apply(typingctx: Context, a: types.Type, b: types.Type) -> Intrinsic:
        def emit(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            values: Sequence[ir.Value],
        ) -> ir.Value:
            return getattr(builder, instruction)(*values, flags=("contract",))

        return _TYPE(_TYPE, _TYPE), emit

    def choose(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        return (lambda a, b: apply(a, b)) if a == b == _TYPE else None

    for each in operators:
        overload(each, jit_options={"forceinline": True})(choose)


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub, operator.isub), "fsub")
_define((operator.mul,), "fmul")
_define((operator.truediv,), "fdiv")
