"""How long work runs: its progress bar, and its workers."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pymc.progress_bar import create_simple_progress

# Work that is over sooner shows no bar.
_PATIENCE_SECONDS = 1.0


class _Bar:
    """A bar that a timer shows, so that it also appears during one long call."""

    def __init__(self, description: str) -> None:
        self.description, self.done, self.shown = description, 0.0, None
        self.lock, self.stack = threading.Lock(), ExitStack()
        self.timer = threading.Timer(_PATIENCE_SECONDS, self._show)
        self.timer.daemon = True
        self.timer.start()

    def _show(self) -> None:
        with self.lock:
            progress = create_simple_progress(True)
            self.stack.enter_context(progress)
            task = progress.add_task(self.description, completed=100 * self.done, total=100)
            self.shown = progress, task  # type: ignore[assignment]

    def advance(self, share: float) -> None:
        with self.lock:
            self.done += share
            if self.shown:
                self.shown[0].advance(self.shown[1], 100 * share)

    def close(self) -> None:
        self.timer.cancel()
        self.timer.join()
        self.stack.close()


@dataclass(frozen=True)
class Execution:
    """The user's `progressbar` and `executor`, and the `share` of the bar that a job fills."""

    progressbar: bool = False
    executor: Executor | None = None
    bar: _Bar | None = None
    share: float = 1.0

    @contextmanager
    def showing(self, description: str = "Conditioning ...") -> Iterator[Execution]:
        """Give the work inside a bar, unless it is part of work that has one."""
        if self.bar is not None or not self.progressbar:
            yield self
            return
        bar = _Bar(description)
        try:
            yield replace(self, bar=bar)
        finally:
            bar.close()

    def part(self, share: float) -> Execution:
        return replace(self, share=self.share * share)

    def advance(self, share: float) -> None:
        if self.bar is not None:
            self.bar.advance(self.share * share)


def in_order(
    executor: Executor, work: Callable[..., Any], pieces: Iterator[Any], ahead: int
) -> Iterator[Any]:
    """Like `executor.map`, but with few results waiting in memory."""
    waiting: deque[Future[Any]] = deque()
    try:
        for piece in pieces:
            waiting.append(executor.submit(work, piece))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()
