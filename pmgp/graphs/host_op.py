"""A PyTensor Op whose work is Python code, which a compiled graph calls back into."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numba
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import (
    get_numba_type,
    numba_njit,
    register_funcify_and_cache_key,
)

from pmgp.errors import shown_if_swallowed
from pmgp.graphs.evaluator import unmasked
from pmgp.jit.threads import one_blas_thread

# Cached machine code outlives the process, so it finds its Op by name.
_OPS: dict[str, HostOp] = {}
_CALL_VERSION = 1


class HostOp(Op):
    """An Op whose `compute` returns new, C-contiguous arrays of doubles."""

    __props__: tuple[str, ...] = ()

    def compute(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        raise NotImplementedError

    def compute_for_graph(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        """Return `compute` to compiled code, which may be running on a sampler's thread."""
        if threading.current_thread() is threading.main_thread():
            return self.compute(*arrays)
        # nutpie runs chains on threads of one process, which would share one pool of BLAS threads.
        with one_blas_thread, shown_if_swallowed():
            return self.compute(*arrays)

    @cached_property
    def key(self) -> str:
        properties = [getattr(self, name) for name in self.__props__]
        properties = [each.key if isinstance(each, HostOp) else each for each in properties]
        return hashlib.sha256(repr((type(self).__name__, properties)).encode()).hexdigest()

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: list[Any]) -> None:
        for cell, value in zip(outputs, self.compute(*map(_plain, inputs)), strict=True):
            cell[0] = value


def _plain(array: np.ndarray) -> np.ndarray:
    return unmasked(array) if np.ma.isMA(array) else np.asarray(array)


def _call(key: str, arrays: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    return tuple(_OPS[key].compute_for_graph(*map(_plain, arrays)))


@register_funcify_and_cache_key(HostOp)
def compile_call(op: HostOp, node: Apply, **_: object) -> tuple[Callable[..., Any], str]:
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
