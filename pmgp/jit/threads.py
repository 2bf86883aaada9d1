"""A limit on BLAS threads that is cheap to take, and that threads can share."""

from __future__ import annotations

import threading
from functools import cached_property
from typing import Any

from threadpoolctl import ThreadpoolController


class _OneBlasThread:
    """Holds BLAS to one thread for as long as any caller is inside."""

    def __init__(self) -> None:
        self.lock, self.inside = threading.Lock(), 0
        self.before: list[int] = []

    @cached_property
    def libraries(self) -> list[Any]:
        return ThreadpoolController().select(user_api="blas").lib_controllers

    def _set(self, counts: list[int]) -> None:
        if max(self.before, default=1) == 1:
            return
        for library, count in zip(self.libraries, counts, strict=True):
            # threadpoolctl 3.8 takes OpenBLAS limits from one thread only, and pm.sample has made
            # that the main one. The lock here does the same job of keeping callers apart.
            getattr(library, "_real_set_num_threads", library.set_num_threads)(count)

    def __enter__(self) -> None:
        with self.lock:
            self.inside += 1
            if self.inside == 1:
                self.before = [library.get_num_threads() for library in self.libraries]
                self._set([1] * len(self.before))

    def __exit__(self, *_: Any) -> None:
        with self.lock:
            self.inside -= 1
            if not self.inside:
                self._set(self.before)


one_blas_thread = _OneBlasThread()
