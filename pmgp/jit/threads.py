"""Limits BLAS to one thread inside a `with` block, which any number of threads may be in."""

from __future__ import annotations

import ctypes
import os
import threading
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import cython_blas
from threadpoolctl import LibController, ThreadpoolController

from pmgp.jit.addresses import adapter, address_of, exchange, invoke, stack_words, words_at
from pmgp.jit.compiled import inlined

# How to read and set the number of threads in OpenBLAS, in SciPy's build of it, and in MKL.
_SYMBOLS = (
    ("openblas_get_num_threads", "openblas_set_num_threads"),
    ("scipy_openblas_get_num_threads", "scipy_openblas_set_num_threads"),
    ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads_Local"),
)


class ThreadControl(NamedTuple):
    """The addresses of BLAS's functions that get and set its threads, for compiled code."""

    get_adapter: int = 0
    get: int = 0
    set_adapter: int = 0
    set: int = 0
    shared: int = 0  # the address of `_SHARED`, unless the limit goes by thread


# A lock, how many compiled callers are inside, and the number of threads that they found.
_SHARED = np.zeros(3, np.int64)
# A child has none of the threads that were inside.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _SHARED.fill(0))


@inlined
def enter_or_leave(switch: ThreadControl, limit: int, step: int) -> None:
    """Enter the one-thread limit with a `step` of 1, or leave it with −1.

    `limit` is the address of three words: a lock, the number of callers inside, and the number of
    threads to restore.
    """
    words, argument = words_at(limit), stack_words(1)
    while exchange(limit, 1):
        pass
    if step > 0 and not words[1]:
        words[2] = invoke(switch.get_adapter, switch.get, argument)
    words[1] += step
    if words[2] > 1 and words[1] == max(step, 0):
        words_at(argument)[0] = 1 if step > 0 else words[2]
        invoke(switch.set_adapter, switch.set, argument)
    exchange(limit, 0)


class _Limit:
    """Holds some libraries to one thread for as long as any caller is inside."""

    def __init__(self, libraries: list[LibController]) -> None:
        self.libraries, self.lock, self.inside = libraries, threading.Lock(), 0
        self.before: dict[LibController, int] = {}

    @staticmethod
    def _set(library: LibController, count: int) -> None:
        # OpenBLAS takes limits from one thread only, and pm.sample has made that the main one.
        release = getattr(library, "clear_controlling_thread", lambda force: None)
        release(force=True)
        library.set_num_threads(count)
        release(force=True)

    def enter(self) -> None:
        with self.lock:
            self.inside += 1
            if self.inside == 1:
                counts = ((each, each.get_num_threads()) for each in self.libraries)
                self.before = {each: count for each, count in counts if count and count > 1}
                for library in self.before:
                    self._set(library, 1)

    def exit(self) -> None:
        with self.lock:
            self.inside -= 1
            for library, count in () if self.inside else self.before.items():
                self._set(library, count)


def _goes_by_thread(library: LibController) -> bool:
    """Whether the library's limit applies to the calling thread alone."""
    return library.internal_api == "mkl" or (
        library.internal_api == "openblas" and library.threading_layer == "openmp"
    )


class _OneBlasThread:
    def __init__(self) -> None:
        self._own, self._lock = threading.local(), threading.Lock()

    @cached_property
    def libraries(self) -> list[LibController]:
        return ThreadpoolController().select(user_api="blas").lib_controllers

    @cached_property
    def _shared(self) -> _Limit:
        return _Limit([each for each in self.libraries if not _goes_by_thread(each)])

    @property
    def _limits(self) -> tuple[_Limit, _Limit]:
        if not hasattr(self._own, "limits"):
            with self._lock:
                own = _Limit(list(filter(_goes_by_thread, self.libraries)))
                self._own.limits = own, self._shared
        return self._own.limits

    @property
    def is_held(self) -> bool:
        """Whether this thread is inside."""
        return self._limits[0].inside > 0

    @cached_property
    def switch(self) -> ThreadControl:
        library = ctypes.CDLL(cython_blas.__file__)
        for names in _SYMBOLS:
            if all(hasattr(library, name) for name in names):
                get, put = (
                    ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names
                )
                shared = 0 if self._limits[0].libraries else address_of(_SHARED)
                return ThreadControl(adapter((), "i32"), get, adapter(("i32",)), put, shared)
        return ThreadControl()

    def __enter__(self) -> None:
        for limit in self._limits:
            limit.enter()

    def __exit__(self, *_: object) -> None:
        for limit in self._limits:
            limit.exit()


one_blas_thread = _OneBlasThread()
