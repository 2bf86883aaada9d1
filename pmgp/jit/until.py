"""A loop that a recording holds once, however many turns each replay takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pmgp.jit.addresses import address_of, doubles_at, invoke, words_at
from pmgp.jit.arrays import DOUBLE
from pmgp.jit.compiled import Compiled, active
from pmgp.jit.recording import NotRecordable


@Compiled
def _run_while(steps: int, count: int, again: int) -> bool:
    """Run the steps while the flag is set. Say whether each returned what it was recorded with."""
    while doubles_at(again)[0] != 0.0:
        for number in range(count):
            step = words_at(steps + 32 * number)
            if invoke(step[0], step[1], step[2]) != step[3]:
                return False
    return True


def while_true(turn: Callable[[], Any]) -> None:
    """Call `turn` until it returns false.

    Whatever one turn leaves for the next must be written into arrays that were made before.
    """
    recording = active.recording
    if recording is None:
        while turn():
            pass
        return
    again = DOUBLE.zeros(1)
    again[:] = 1.0
    start = len(recording.steps)
    again[:] = turn()
    steps = recording.keep(np.array(recording.steps[start:], np.int64))
    del recording.steps[start:]
    # The first turn has run, so this takes the others. A replay finds the flag set, and takes all.
    words = address_of(steps), len(steps), address_of(again.array)
    if not recording.step(_run_while.code_for(words), list(words)):
        raise NotRecordable("A later turn took another path through the code.")
