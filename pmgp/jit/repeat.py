"""A loop whose body is NumPy code. One turn is recorded, and the rest run with no Python or GIL.

So the body may work on arrays small enough to stay in the processor's cache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from pmgp.jit.addresses import invoke
from pmgp.jit.arrays import DOUBLE
from pmgp.jit.compiled import Compiled, active
from pmgp.jit.cores import share_out
from pmgp.jit.recording import NotRecordable, Recording, recording_by, stop_recording
from pmgp.jit.traced import Traced

Array = np.ndarray
type Body = Callable[..., None]

# Recording a turn takes about as long as this many in NumPy.
_FEWEST_RECORDED = 16
# A loop within a recording has one thread. Past this, threads gain more than Python's share costs.
_MOST_RECORDED_SECONDS = 0.03


@Compiled
def _repeat(steps: Array, turn: Array, start: int, stop: int) -> int:
    """Take these turns, up to the first in which a step returns what it did not when recorded."""
    for number in range(start, stop):
        turn[0] = number
        for i in range(len(steps)):
            if invoke(steps[i, 0], steps[i, 1], steps[i, 2]) != steps[i, 3]:
                return number
    return stop


def _record_turn(number: int, body: Body, outputs: Sequence[Any]) -> tuple[Array, Traced]:
    turn = DOUBLE.copy(np.full(1, float(number)))
    first = len(active.recording.steps)
    body(turn, *outputs)
    return np.array(active.recording.steps[first:], np.int64), turn


def _in_numpy(body: Body, outputs: Sequence[Array], numbers: Sequence[int]) -> None:
    with np.errstate(all="ignore"):
        for number in numbers:
            body(np.full(1, float(number)), *outputs)


def _replayed(body: Body, outputs: Sequence[Array], pieces: Iterator[range]) -> None:
    recording, steps = Recording(), None
    for piece in pieces:
        start = piece.start
        if steps is None:
            varying = [Traced(each, None) for each in outputs]  # type: ignore[arg-type]
            try:
                with recording_by(recording):
                    steps, turn = _record_turn(start, body, varying)
            except NotRecordable:
                _in_numpy(body, outputs, piece)
                continue
            start += 1
        while (start := _repeat(steps, turn.array, start, piece.stop)) < piece.stop:
            _in_numpy(body, outputs, [start])
            start += 1


def repeat(count: int, seconds: float, body: Body, *outputs: Array) -> None:
    """Call `body(turn, *outputs)` with each number below `count`, as an array of one double.

    Turns run in any order and on any thread, so each has its own part of the outputs,
    which it reaches through a `Compiled` function. All take about `seconds`.
    """
    if seconds > _MOST_RECORDED_SECONDS:
        stop_recording("The loop gains from threads.")
    if active.recording is not None:
        if _repeat(*_record_turn(0, body, outputs), 1, count) < count:
            raise NotRecordable("A turn of the loop took another path.")
    elif count < _FEWEST_RECORDED:
        _in_numpy(body, outputs, range(count))
    else:
        share_out(count, seconds, partial(_replayed, body, outputs))
