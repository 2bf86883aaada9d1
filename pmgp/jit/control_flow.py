"""Loops whose body is NumPy code. One iteration is recorded, and the others replay its steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from pmgp.jit.addresses import address_of, doubles_at
from pmgp.jit.arrays import DOUBLE
from pmgp.jit.compiled import Compiled, active
from pmgp.jit.cores import share_out
from pmgp.jit.recording import (
    Memory,
    NotRecordable,
    Recording,
    recording_by,
    run_steps,
    stop_recording,
)
from pmgp.jit.traced import Traced

Array = np.ndarray
type Body = Callable[..., None]

# Recording an iteration takes about as long as this many in NumPy.
_FEWEST_RECORDED = 16
# A loop within a recording has one thread. Past this, threads gain more than Python's share costs.
_MOST_RECORDED_SECONDS = 0.03


@Compiled
def _run_while(steps: int, count: int, again: int) -> bool:
    """Run the steps while the double at `again` is not 0. Say whether every guard held."""
    while doubles_at(again)[0] != 0.0:
        if not run_steps(steps, count):
            return False
    return True


@Compiled
def _run_for(steps: int, count: int, index: int, start: int, stop: int) -> int:
    """Run the steps with each index in the range. Return the first at which a guard fails."""
    for number in range(start, stop):
        doubles_at(index)[0] = number
        if not run_steps(steps, count):
            return number
    return stop


def _names_of(body: Callable[..., Any]) -> list[Any]:
    """Return the objects that a nested function's outer names are now bound to."""
    found = []
    for cell in getattr(body, "__closure__", None) or ():
        with suppress(ValueError):  # The name has no value yet.
            found.append(cell.cell_contents)
    return found


def _steps_of(iteration: Callable[[], None], body: Callable[..., Any]) -> tuple[int, int]:
    """Record one iteration of `body`, and return the address and the number of its steps.

    Steps carry only varying arrays from one iteration to the next, so a body that rebinds an outer
    name, or changes a constant that it has read, is refused.
    """
    recording = active.recording
    first, names, outer = len(recording.steps), _names_of(body), recording.constants_read
    constants = recording.constants_read = []
    iteration()
    recording.constants_read = None if outer is None else outer + constants
    if list(map(id, names)) != list(map(id, _names_of(body))) or any(
        array.tobytes() != copy.tobytes() for array, copy in constants
    ):
        raise NotRecordable("An iteration leaves state in Python for the next.")
    steps = recording.keep(np.array(recording.steps[first:], np.int64))
    return address_of(steps), len(steps)


def while_true(body: Callable[[], Any]) -> None:
    """Call `body` until it returns false. Each replay takes as many iterations as it needs.

    Whatever one iteration leaves for the next must be written into arrays that were made before.
    """
    if active.recording is None:
        while body():
            pass
        return
    again = DOUBLE.copy(np.ones(1))
    first = len(active.recording.steps)
    steps = _steps_of(lambda: again.__setitem__(..., body()), body)
    del active.recording.steps[first:]
    # The first iteration has run, so this takes the others. A replay finds a 1, and takes all.
    if not active.recording.run(_run_while, *steps, address_of(again.array)):
        raise NotRecordable("A later iteration took another path through the code.")


def repeat(count: int, seconds: float, body: Body, *outputs: Array) -> None:
    """Call `body(index, *outputs)` with each index below `count`, as an array of one double.

    Iterations run in any order and on any thread. Each overwrites its own part of the outputs,
    which it reaches through a `Compiled` function. Together they take about `seconds`.
    """
    if seconds > _MOST_RECORDED_SECONDS:
        stop_recording("The loop gains from threads.")
    if active.recording is not None and count:
        index = DOUBLE.zeros(1)
        steps = _steps_of(partial(body, index, *outputs), body)
        if active.recording.run(_run_for, *steps, address_of(index.array), 1, count) < count:
            raise NotRecordable("An iteration took another path through the code.")
    elif count < _FEWEST_RECORDED:
        _in_numpy(body, outputs, range(count))
    else:
        share_out(count, seconds, partial(_replayed, body, outputs))


def _in_numpy(body: Body, outputs: Sequence[Array], indices: Sequence[int]) -> None:
    with np.errstate(all="ignore"):
        for index in indices:
            body(np.full(1, float(index)), *outputs)


def _replayed(body: Body, outputs: Sequence[Array], pieces: Iterator[range]) -> None:
    """Take these ranges of indices on this thread, with a recording of its own."""
    recording, loop = Recording(), None
    for piece in pieces:
        start = piece.start
        if loop is None and not recording.is_refused:
            varying = [Traced(x, Memory(recording, x.reshape(-1), [])) for x in outputs]
            with recording_by(recording), suppress(NotRecordable):
                index = DOUBLE.copy(np.full(1, float(start)))
                steps = _steps_of(partial(body, index, *varying), body)
                loop, start = (*steps, address_of(index.array)), start + 1
        if loop is None or recording.is_refused:
            _in_numpy(body, outputs, piece)
            continue
        while (start := _run_for(*loop, start, piece.stop)) < piece.stop:
            _in_numpy(body, outputs, [start])
            start += 1
