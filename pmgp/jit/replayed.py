"""A NumPy function that is called many times with arrays of the same shapes, as for each draw."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pmgp.jit.addresses import address_of
from pmgp.jit.arrays import DOUBLE
from pmgp.jit.compiled import Compiled
from pmgp.jit.recording import NotRecordable, Recording, recording_by, run_steps
from pmgp.jit.traced import Traced

Array = np.ndarray

# A recording takes about as long as five calls in NumPy. Its loops may also have to be compiled,
# once on each machine, which is not worth it for fewer calls than the first.
FEWEST_CALLS, _MOST_PATHS = 50, 12


@Compiled
def _run(steps: int, count: int) -> bool:
    return run_steps(steps, count)


class _Path(NamedTuple):
    """One path through the function. It has no `outputs` if it leads to a refusal."""

    recording: Recording
    steps: Array
    inputs: list[Array]
    outputs: list[Array] | None


class Replayed:
    """Gives the function's results, from a recording once it has one, with no Python and no GIL.

    Only the arguments at the `varying` positions may differ between calls. `calls` is about how
    many there will be. Unlike an Op's, the recordings are freed with this object.
    """

    def __init__(
        self, function: Callable[..., Sequence[Array]], varying: Iterable[int], calls: int
    ) -> None:
        self.function, self.varying, self.calls = function, list(varying), calls
        self._local = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayed, (self.function, self.varying, self.calls)

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return self.attempt(*arrays) or self.function(*arrays)

    def attempt(self, *arrays: Array) -> list[Array] | None:
        """Return the results, or None if the function must run in NumPy.

        The same arguments twice in a row are worked out once.
        """
        given = [arrays[place] for place in self.varying]
        if self.calls < FEWEST_CALLS:
            return None
        state, key = vars(self._local), [each.tobytes() for each in given]
        paths: list[_Path] = state.setdefault("paths", [])
        if key != state.pop("last", None):
            for number, path in enumerate(paths):
                if _follows(path, given):
                    paths.insert(0, paths.pop(number))
                    break
            else:
                if len(paths) >= _MOST_PATHS or any(each.dtype != float for each in given):
                    return None
                paths.insert(0, self._record(arrays))
        state["last"], outputs = key, paths[0].outputs
        return outputs and [each.copy() for each in outputs]

    def _record(self, arrays: Sequence[Array]) -> _Path:
        recording, own, inputs, outputs = Recording(), list(arrays), [], None
        with recording_by(recording):
            for place in self.varying:
                own[place] = held = DOUBLE.empty(arrays[place].shape)
                held.array[...], held.memory.is_read_only = arrays[place], True
                inputs.append(held.array)
            try:
                found = self.function(*own)
                found = [x.astype(float, copy=False) if isinstance(x, Traced) else x for x in found]
                outputs = [x.array if isinstance(x, Traced) else np.array(x, float) for x in found]
            except (NotRecordable, ValueError, ArithmeticError):
                pass  # NumPy gives the result, or raises the function's own error again.
        steps = np.array(recording.steps, np.int64)
        return _Path(recording, steps, inputs, None if recording.is_refused else outputs)


def _follows(path: _Path, given: Sequence[Array]) -> bool:
    """Run the path's steps on these values, and say whether each of its branches held."""
    for held, values in zip(path.inputs, given, strict=True):
        if held.shape != values.shape:
            return False
        held[...] = values
    return _run(address_of(path.steps), len(path.steps))
