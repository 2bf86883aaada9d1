"""How a compiled graph calls a recorded function: by a replay, or else through Python.

Both get the same few words, which say where each array lies. Numba's own way into Python,
`objmode`, takes about as long to compile as all the rest of a small model.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from pmgp.jit import replay
from pmgp.jit.addresses import WORD, Intrinsic
from pmgp.jit.replay import ARGUMENT_WORDS

Array = np.ndarray

# A request is the table, the key, the steady inputs' mask, the arguments' address, the number of
# inputs and that of all arguments.
_REQUEST_WORDS = 6
_SYMBOL = "pmgp_in_python"


class _Callee(NamedTuple):
    function: Callable[..., Sequence[Array]]
    roles: Sequence[int]  # of the inputs
    ranks: Sequence[int]  # of the inputs, and then the outputs


# Cached machine code outlives the process, so it finds its function by the key.
_CALLEES: dict[int, _Callee] = {}


def register(
    key: int, function: Callable[..., Sequence[Array]], roles: Sequence[int], ranks: Sequence[int]
) -> int:
    """Return the key under which `replay_or_call` reaches this function of up to two dimensions."""
    key = replay.with_ranks(key, ranks[: len(roles)])
    _CALLEES.setdefault(key, _Callee(function, roles, ranks))
    return key


def _view(words: Sequence[int], rank: int, is_read_only: bool) -> Array:
    address, shape, strides = words[0], words[3 - rank : 3], words[5 - rank : 5]
    layout = {"shape": tuple(shape), "strides": tuple(strides), "data": (address, is_read_only)}
    return np.asarray(SimpleNamespace(__array_interface__={"typestr": "=f8", **layout}))


def _in_python(request: int) -> None:
    _, key, _, start, count, total = (ctypes.c_int64 * _REQUEST_WORDS).from_address(request)
    function, roles, ranks = _CALLEES[key]
    arguments = (ctypes.c_int64 * ARGUMENT_WORDS * total).from_address(start)
    arrays = [_view(x[:], ranks[i], i < count) for i, x in enumerate(arguments)]
    # The graph may free an input that the function still holds, unless it is a constant.
    inputs = (
        x if role == replay.KNOWN else x.copy() for x, role in zip(arrays, roles, strict=False)
    )
    for output, values in zip(arrays[count:], function(*inputs), strict=True):
        output[...] = values


binding.add_symbol(_SYMBOL, id(_in_python))


def _emit_python_call(context: BaseContext, builder: ir.IRBuilder, request: ir.Value) -> None:
    python, module = context.get_python_api(builder), builder.module
    function = module.globals.get(_SYMBOL) or ir.GlobalVariable(module, WORD, _SYMBOL)
    state = python.gil_ensure()
    address = python.long_from_longlong(builder.ptrtoint(request, WORD))
    result = python.call_function_objargs(builder.bitcast(function, python.pyobj), [address])
    python.decref(address)
    python.decref(result)
    python.gil_release(state)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
        context.call_conv.return_exc(builder)


@intrinsic
def replay_or_call(
    typingctx: Context, key: types.Type, steady: types.Type, inputs: types.Type, outputs: types.Type
) -> Intrinsic:
    """In compiled code: fill a tuple of outputs from one of inputs, or raise what Python does."""
    kinds = [*inputs, *outputs]
    assert all(kind.ndim <= 2 and kind.dtype == types.float64 for kind in kinds)

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        request = cgutils.alloca_once(builder, WORD, _REQUEST_WORDS + ARGUMENT_WORDS * len(kinds))
        start = builder.ptrtoint(cgutils.gep(builder, request, _REQUEST_WORDS), WORD)
        words = [*values[:2], start, WORD(len(inputs)), WORD(len(kinds))]
        arrays = [x for group in values[2:] for x in cgutils.unpack_tuple(builder, group)]
        for kind, value in zip(kinds, arrays, strict=True):
            array, padding = context.make_array(kind)(context, builder, value), 2 - kind.ndim
            words.append(builder.ptrtoint(array.data, WORD))
            for each in (array.shape, array.strides):
                words += [WORD(1)] * padding + cgutils.unpack_tuple(builder, each, kind.ndim)
        for place, word in enumerate(words, start=1):
            builder.store(word, cgutils.gep(builder, request, place))
        with cgutils.if_unlikely(builder, builder.not_(replay.emit_replay(builder, request))):
            _emit_python_call(context, builder, request)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, inputs, outputs), emit
