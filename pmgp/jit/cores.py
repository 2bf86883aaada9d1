"""Shares the pieces of a long loop among the cores that the chains leave free."""

from __future__ import annotations

import math
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache

import psutil

# A thread that was at work this recently is a chain between two gradients.
_RECENT_SECONDS = 1.0
# A piece is short enough to balance the threads and to heed Ctrl-C. A thread must repay its start.
_PIECE_SECONDS, _THREAD_SECONDS = 5e-3, 1.5e-2

# When each thread last finished such a loop, or infinity while it is in one.
_CALLERS: dict[int, float] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_CALLERS.clear)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cores() -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(usable_cores(), int(limit)) if limit.isdecimal() else usable_cores()


@lru_cache(maxsize=1)
def _busy_processes(own: int, period: int) -> int:
    """Count the chains that run as processes. It reads the process table, so once in a `period`."""
    if multiprocessing.parent_process() is not None:
        with suppress(psutil.Error):
            others = (x for x in psutil.Process(os.getppid()).children() if x.pid != own)
            return 1 + sum(each.status() == psutil.STATUS_RUNNING for each in others)
    return 1


def free_cores() -> int:
    """Return how many threads the caller may use, with the cores shared among the chains."""
    now, own, chains = time.monotonic(), threading.get_ident(), 1
    for caller, finished in _CALLERS.copy().items():
        if finished < now - _RECENT_SECONDS:
            _CALLERS.pop(caller, None)
        else:
            chains += caller != own
    return max(_cores() // (chains * _busy_processes(os.getpid(), int(now / 5))), 1)


def share_out(count: int, seconds: float, work: Callable[[Iterator[range]], None]) -> None:
    """Run a loop of `count` steps, which takes about `seconds`, on one or more threads.

    Each thread calls `work` once, with an iterator over the ranges that fall to it. No result may
    depend on which those are.
    """
    size = math.ceil(count * min(_PIECE_SECONDS / seconds, 1.0))
    starts, errors = iter(range(0, count, size)), list[BaseException]()

    def pieces() -> Iterator[range]:
        while not errors and (start := next(starts, None)) is not None:
            yield range(start, min(start + size, count))

    def run() -> None:
        try:
            work(pieces())
        except BaseException as error:  # Ctrl-C too: it stops the others, and is raised below.
            errors.append(error)

    threads = min(free_cores(), int(seconds / _THREAD_SECONDS))
    helpers = [threading.Thread(target=run, daemon=True) for _ in range(threads - 1)]
    _CALLERS[threading.get_ident()] = math.inf
    try:
        for helper in helpers:
            helper.start()
        run()
        for helper in helpers:
            helper.join()
    finally:
        _CALLERS[threading.get_ident()] = time.monotonic()
    if errors:
        raise errors[0]
