"""Straight-line machine code for a loop whose inner loops are short and of known length.

A Kalman step on a small state is a few dozen multiplications hidden in nested loops, and the
loops cost ten times the arithmetic. `Unrollable` runs the function once in Python on stand-ins
that emit LLVM instructions. Inner loops unroll as Python runs them, products with 0 and 1 drop
out, and small arrays live in registers. Only the loop over `each_row` is left.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, overload

from pmgp.errors import warn
from pmgp.jit.addresses import Intrinsic
from pmgp.jit.compiled import Compiled, MachineCode

# Replaced in each unrolled variant's copy of this module's globals.
_BODY: Any = None


def each_row(count: Any) -> Iterator[Any]:
    """Like `range`, but stays a loop when the function is unrolled."""
    emitter = count.emitter
    emitter.forget()
    with cgutils.for_range(emitter.builder, count.value) as loop:
        yield _Value(emitter, loop.index, types.int64)
    emitter.forget()


@overload(each_row)
def _each_row(count: Any) -> Any:
    def rows(count: Any) -> Any:
        return range(count)

    return rows


class Emitter:
    """Writes the LLVM instructions for arithmetic on stand-ins, and folds what is constant."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder
        self.registers: list[_Registers] = []

    def forget(self) -> None:
        for registers in self.registers:
            registers.known.clear()

    def lower(self, value: Any, kind: types.Type) -> Any:
        if isinstance(value, _Value):
            return self.context.cast(self.builder, value.value, value.kind, kind)
        source = types.int64 if kind == types.int64 else types.float64
        constant = self.context.get_constant(source, source.cast_python_value(value).item())
        return self.context.cast(self.builder, constant, source, kind)

    def apply(self, operation: Any, a: Any, b: Any) -> Any:
        for known, other in ((a, b), (b, a)):
            if isinstance(known, _Value):
                continue
            if operation is operator.mul and known in (0, 1):
                return other if known else known
            if known == 0 and (operation is operator.add or known is b):
                return other
        typing = self.context.typing_context
        kind = typing.unify_types(*(each.kind for each in (a, b) if isinstance(each, _Value)))
        function = typing.resolve_value_type(operation)
        signature = function.get_call_type(typing, (kind, kind), {})
        operands = [self.lower(a, kind), self.lower(b, kind)]
        result = self.context.get_function(function, signature)(self.builder, operands)
        return _Value(self, result, kind)


def _operator(operation: Any, reflected: bool = False) -> Callable[[_Value, Any], Any]:
    def method(self: _Value, other: Any) -> Any:
        return self.emitter.apply(operation, *((other, self) if reflected else (self, other)))

    return method


class _Value:
    """A number that is known only when the code runs."""

    __array_ufunc__ = None

    def __init__(self, emitter: Emitter, value: Any, kind: types.Type) -> None:
        self.emitter, self.value, self.kind = emitter, value, kind

    def __bool__(self) -> bool:
        raise TypeError("An unrolled function may branch on its constants only.")

    __add__ = __radd__ = _operator(operator.add)
    __mul__ = __rmul__ = _operator(operator.mul)
    __sub__ = _operator(operator.sub)
    __rsub__ = _operator(operator.sub, reflected=True)
    __truediv__ = _operator(operator.truediv)
    __rtruediv__ = _operator(operator.truediv, reflected=True)


class _Memory:
    """An array that stays in memory."""

    def __init__(self, emitter: Emitter, value: Any, kind: types.Type) -> None:
        self.emitter, self.kind = emitter, kind
        self.array = emitter.context.make_array(kind)(emitter.context, emitter.builder, value)

    def pointer(self, index: Any) -> Any:
        emitter = self.emitter
        index = index if isinstance(index, tuple) else (index,)
        lowered = [emitter.lower(each, types.int64) for each in index]
        return cgutils.get_item_pointer(
            emitter.context, emitter.builder, self.kind, self.array, lowered
        )

    def __getitem__(self, index: Any) -> Any:
        loaded = self.emitter.builder.load(self.pointer(index))
        return _Value(self.emitter, loaded, self.kind.dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        lowered = self.emitter.lower(value, self.kind.dtype)
        self.emitter.builder.store(lowered, self.pointer(index))


class _Registers:
    """A small array, read from memory at the start and written back at the end if `kept`."""

    def __init__(self, memory: _Memory, shape: tuple[int, ...], kept: bool) -> None:
        self.memory, self.shape, self.kept = memory, shape, kept
        self.emitter, self.kind = memory.emitter, memory.kind.dtype
        element = self.emitter.context.get_value_type(self.kind)
        self.slots = np.empty(shape, dtype=object)
        self.known: dict[int, Any] = {}
        self.emitter.registers.append(self)
        for index in np.ndindex(shape):
            self.slots[index] = cgutils.alloca_once(self.emitter.builder, element)
            if kept:
                self[index] = memory[index]

    def __getitem__(self, index: Any) -> Any:
        slot = self.slots[index]
        if id(slot) not in self.known:
            self.known[id(slot)] = _Value(self.emitter, self.emitter.builder.load(slot), self.kind)
        return self.known[id(slot)]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.known[id(self.slots[index])] = value
        self.emitter.builder.store(self.emitter.lower(value, self.kind), self.slots[index])

    def write_back(self) -> None:
        for index in np.ndindex(self.shape) if self.kept else ():
            self.memory[index] = self[index]


class Unrollable(Compiled):
    """A compiled function of (row count, constants, carried arrays, scratch arrays, the rest).

    The last four are tuples. Calling the object runs plain loops, compiled once for every size.
    """

    def unrolled(self, *arguments: Any) -> None:
        """Run a variant that is compiled for these constants and these small arrays' shapes."""
        _, constants, carried, scratch, _ = arguments
        shapes = tuple([tuple([each.shape for each in group]) for group in (carried, scratch)])
        known = tuple([x.tobytes() if isinstance(x, np.ndarray) else x for x in constants])
        key = self.function.__name__, known, shapes
        if key not in self._unrolled:
            body = trace(self.function, constants, shapes)
            self._unrolled[key] = Specialised(_run_body, variant=key, _BODY=body)
        if not self._unrolled[key].runs(arguments):
            self(*arguments)

    @cached_property
    def _unrolled(self) -> dict[Hashable, Specialised]:
        return {}


class Specialised(Compiled):
    """Code that only saves time. It rests on Numba's internals, so it may fail to compile."""

    failed, is_one_of_many = False, True

    def code_for(self, arguments: tuple[Any, ...]) -> MachineCode:
        try:
            return super().code_for(arguments)
        except Exception as error:
            self.failed = True
            warn(
                f"pmgp's unrolled loops did not compile, so slower ones run: {error}",
                RuntimeWarning,
            )
            raise

    def runs(self, *arguments: Any) -> bool:
        """Make the call, or say that the caller must use plain loops."""
        try:
            if not self.failed:
                self(*arguments)
        except Exception:
            if not self.failed:
                raise
        return not self.failed


def _run_body(arguments: tuple[Any, ...]) -> None:
    _BODY(arguments)


def trace(function: Callable[..., Any], constants: Any, shapes: Any) -> Any:
    """Return `function` unrolled, given the shapes of its carried and its scratch arrays."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        emitter = Emitter(context, builder)

        def stand_in(value: Any, kind: types.Type) -> Any:
            if isinstance(kind, types.BaseTuple):
                items = map(stand_in, cgutils.unpack_tuple(builder, value), kind)
                return kind.instance_class(*items) if hasattr(kind, "fields") else tuple(items)
            return (_Memory if isinstance(kind, types.Array) else _Value)(emitter, value, kind)

        count, _, *small, rest = stand_in(values[0], signature.args[0])
        for position, kept in enumerate((True, False)):
            pairs = zip(small[position], shapes[position], strict=True)
            small[position] = getattr(small[position], "_make", tuple)(
                _Registers(*x, kept) for x in pairs
            )
        function(count, constants, *small, rest)
        for registers in emitter.registers:
            registers.write_back()
        return context.get_dummy_value()

    @intrinsic
    def body(typingctx: Context, arguments: types.Type) -> Intrinsic:
        return types.none(arguments), emit

    return body
