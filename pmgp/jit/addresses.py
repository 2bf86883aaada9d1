"""Intrinsics that let compiled code read memory and call functions, given their addresses."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

# What a Numba intrinsic returns: its signature, and the function that emits its LLVM code.
type Intrinsic = tuple[Signature, Callable[..., ir.Value]]

WORD = ir.IntType(64)
# What `invoke` returns if a Numba function raised an exception.
RAISED = -(2**63)

_LINKING = threading.Lock()
_ENGINES: list[Any] = []


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _reader(element: types.Type) -> Any:
    @intrinsic
    def at(typingctx: Context, address: types.Type) -> Intrinsic:
        def emit(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            values: Sequence[ir.Value],
        ) -> ir.Value:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return at


doubles_at, words_at = _reader(types.float64), _reader(types.int64)
ints_at, bytes_at = _reader(types.int32), _reader(types.uint8)


@intrinsic(prefer_literal=True)
def stack_words(typingctx: Context, count: types.Type) -> Intrinsic:
    """Return the address of this many words, which last until the calling function returns."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        return builder.ptrtoint(cgutils.alloca_once(builder, WORD, count.literal_value), WORD)

    return types.int64(count), emit


def emit_invoke(
    builder: ir.IRBuilder, adapter: ir.Value, function: ir.Value, words: ir.Value
) -> ir.Value:
    callee = builder.inttoptr(adapter, ir.FunctionType(WORD, [WORD, WORD]).as_pointer())
    return builder.call(callee, [function, words])


@intrinsic
def invoke(
    typingctx: Context, adapter: types.Type, function: types.Type, words: types.Type
) -> Intrinsic:
    """Call `function` through its `adapter`, with the arguments that lie at `words`."""
    signature = types.int64(types.int64, types.int64, types.int64)
    return signature, lambda context, builder, _, values: emit_invoke(builder, *values)


@intrinsic
def call_at(typingctx: Context, address: types.Type, arguments: types.Type) -> Intrinsic:
    """Call the Numba function at `address`, which takes this tuple's items and returns nothing."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        convention, kinds = context.call_conv, list(arguments)
        pointer = convention.get_function_type(types.none, kinds).as_pointer()
        callee, given = (
            builder.inttoptr(values[0], pointer),
            cgutils.unpack_tuple(builder, values[1]),
        )
        status, _ = convention.call_function(builder, callee, types.none, kinds, given)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(types.int64, arguments), emit


@intrinsic
def exchange(typingctx: Context, address: types.Type, value: types.Type) -> Intrinsic:
    """Store a word and return the one that was there, as one step that every thread sees."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        pointer = builder.inttoptr(values[0], WORD.as_pointer())
        return builder.atomic_rmw("xchg", pointer, values[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def thread_number(typingctx: Context) -> Intrinsic:
    """Return `threading.get_ident()`, which needs no GIL."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        kind = ir.FunctionType(ir.IntType(8 * np.dtype("L").itemsize), [])
        function = cgutils.get_or_insert_function(builder.module, kind, "PyThread_get_thread_ident")
        return builder.zext(builder.call(function, []), WORD)

    return types.int64(), emit


@cache
def adapter(parameters: tuple[str, ...], result: str = "void") -> int:
    """Return code that calls a function of these LLVM types, with one word for each argument.

    A result of "numba" is for Numba's convention, where it comes back through a pointer, beside a
    status that is not 0 after an exception.
    """
    lines = ["%words = inttoptr i64 %at to ptr", "%callee = inttoptr i64 %function to ptr"]
    arguments = [f"{kind} %value{i}" for i, kind in enumerate(parameters)]
    for i, kind in enumerate(parameters):
        lines += [
            f"%word{i} = getelementptr i64, ptr %words, i64 {i}",
            f"%value{i} = load {kind}, ptr %word{i}",
        ]
    if result == "numba":
        lines += ["%out = alloca i64", "%error = alloca ptr", "store i64 0, ptr %out"]
        lines += [
            f"%status = call i32 %callee({', '.join(['ptr %out', 'ptr %error', *arguments])})",
            "%raised = icmp ne i32 %status, 0",
            "%value = load i64, ptr %out",
            f"%result = select i1 %raised, i64 {RAISED}, i64 %value",
            "ret i64 %result",
        ]
    elif result == "void":
        lines += [f"call void %callee({', '.join(arguments)})", "ret i64 0"]
    else:
        lines += [f"%short = call {result} %callee({', '.join(arguments)})"]
        lines += [f"%result = sext {result} %short to i64", "ret i64 %result"]
    source = "define i64 @adapter(i64 %function, i64 %at) {\n" + "\n".join(lines) + "\n}"
    with _LINKING:
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
            opt=1, jit=True
        )
        _ENGINES.append(
            engine := binding.create_mcjit_compiler(binding.parse_assembly(source), machine)
        )
        engine.finalize_object()
        return engine.get_function_address("adapter")
