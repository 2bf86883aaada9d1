"""PyTensor Ops whose work is NumPy code. The graph has one node, whatever the model.

A compiled graph calls back into Python for a `HostOp`. For a `ReplayedOp` it does so only when it
meets new data or a new path through the code.
"""

from __future__ import annotations

import copy
import hashlib
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numba
import numpy as np
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.op import Op
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import (
    get_numba_type,
    numba_njit,
    register_funcify_and_cache_key,
)

from pmgp.errors import shown_if_swallowed
from pmgp.jit import replay
from pmgp.jit.compiled import SOURCE_DIGEST
from pmgp.jit.threads import one_blas_thread

# Cached machine code outlives the process, so it finds its Op by name.
_OPS: dict[str, HostOp] = {}
_CALL_VERSION = 1
_LARGE = 2**15


class HostOp(Op):
    """An Op whose `compute` returns new, C-contiguous arrays of doubles."""

    __props__: tuple[str, ...] = ()

    def compute(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        raise NotImplementedError

    @cached_property
    def key(self) -> str:
        properties = [getattr(self, name) for name in self.__props__]
        properties = [each.key if isinstance(each, HostOp) else each for each in properties]
        return hashlib.sha256(repr((type(self).__name__, properties)).encode()).hexdigest()

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: list[Any]) -> None:
        for cell, value in zip(outputs, self.compute(*map(np.asarray, inputs)), strict=True):
            cell[0] = value


class ReplayedOp(HostOp):
    """An Op of doubles, with an `infer_shape`, whose `formulas` are recorded and then replayed."""

    def formulas(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        raise NotImplementedError

    @cached_property
    def steady(self) -> Sequence[int]:
        """Which inputs keep their values from one call to the next, as data do."""
        raise NotImplementedError

    def knowing(self, node: Apply) -> ReplayedOp:
        """Return a copy whose key stands for the node's large constants, too many to compare."""
        large = {
            i: each.data
            for i, each in enumerate(node.inputs)
            if isinstance(each, Constant) and self.steady[i] and each.data.size > _LARGE
        }
        if not large:
            return self
        known, digest = copy.copy(self), hashlib.sha256(f"{self.key}{list(large)}".encode())
        for data in large.values():
            digest.update(np.ascontiguousarray(data))
        known.steady = [replay.KNOWN if i in large else x for i, x in enumerate(self.steady)]
        known.key = digest.hexdigest()
        return known

    @property
    def number(self) -> int:
        return int(self.key[:15], 16)

    def compute(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        shapes = self.infer_shape(None, [each.shape for each in arrays])
        return replay.run(self.number, self.formulas, arrays, self.steady, shapes)


def _call(key: str, arrays: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    if threading.current_thread() is threading.main_thread():
        return tuple(_OPS[key].compute(*arrays))
    # nutpie runs chains on threads of one process, where they would share one pool of BLAS threads.
    with one_blas_thread, shown_if_swallowed():
        return tuple(_OPS[key].compute(*arrays))


@register_funcify_and_cache_key(HostOp)
def compile_call(op: HostOp, node: Apply, **_: Any) -> tuple[Callable[..., Any], str]:
    key = op.key
    _OPS.setdefault(key, op)
    results = numba.types.Tuple([get_numba_type(output.type, "C") for output in node.outputs])
    single = len(node.outputs) == 1

    @numba_njit
    def host_call(*arrays: np.ndarray) -> Any:
        with numba.objmode(outputs=results):
            outputs = _call(key, arrays)
        return outputs

    @numba_njit
    def single_host_call(*arrays: np.ndarray) -> Any:
        return host_call(*arrays)[0]

    label = hashlib.sha256(f"{__name__}{key}{results}{_CALL_VERSION}".encode()).hexdigest()
    return single_host_call if single else host_call, label


@register_funcify_and_cache_key(ReplayedOp)
def _compile_replay(op: ReplayedOp, node: Apply, **_: Any) -> tuple[Callable[..., Any], str]:
    op = op.knowing(node)
    in_python, label = compile_call(op, node)
    names = [f"x{i}" for i in range(len(node.inputs))]
    sizes = [
        tuple(f"{name}.shape[{axis}]" for axis in range(each.ndim))
        for name, each in zip(names, node.inputs, strict=True)
    ]
    shapes = ("".join(f"{size}, " for size in shape) for shape in op.infer_shape(node, sizes))
    inputs = ", ".join(names)
    source = f"""
def replay_or_call({inputs}):
    outputs = {"".join(f"np.empty(({shape})), " for shape in shapes)}
    if replayed({op.number}, {replay.mask(op.steady)}, ({inputs},), outputs):
        return outputs{"[0]" if len(node.outputs) == 1 else ""}
    return in_python({inputs})
"""
    scope = globals() | {"replayed": replay.replayed, "in_python": in_python}
    function = compile_numba_function_src(source, "replay_or_call", scope)
    return numba_njit(function), hashlib.sha256(
        f"{label}{source}{SOURCE_DIGEST}".encode()
    ).hexdigest()
