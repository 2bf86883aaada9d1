"""Writes down the compiled calls that some NumPy code makes, so that `replay` can repeat them.

A step is one call of machine code, on memory that the recording owns. It runs at once, so Python
sees real values. Whatever a step returns, Python may branch on. So a replay goes on only while
each step returns what it did here, and the steps are right for every input that gets through.
"""

from __future__ import annotations

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pmgp.jit.addresses import address_of, invoke, words_at
from pmgp.jit.compiled import Compiled, MachineCode, active

Array = np.ndarray

# Small arrays are cut from slabs of this many doubles, and all start on a line of the cache.
_SLAB, _LINE = 2048, 8
# Constants of up to this size are checked for a step that writes to them.
_CHECKED_BYTES = 2**16


class NotRecordable(Exception):
    """The code did something with a varying value that no step can repeat."""


def is_recording() -> bool:
    return active.recording is not None


def stop_recording(reason: str) -> None:
    """Leave what follows to NumPy."""
    if active.recording is not None:
        raise NotRecordable(reason)


@contextmanager
def recording_by(recording: Recording | None) -> Iterator[None]:
    earlier, active.recording = active.recording, recording
    try:
        yield
    finally:
        active.recording = earlier


class Memory:
    """Doubles that later steps may use again, once Python has dropped every view of them."""

    def __init__(self, doubles: Array, free: list[Array]) -> None:
        self.doubles, self._free = doubles, free

    def __del__(self) -> None:
        self._free.append(self.doubles)


class Varying:
    """Values that change from one replay to the next. `array` is a view of `memory`."""

    def __init__(self, array: Array, memory: Memory) -> None:
        self.array, self.memory = array, memory


@Compiled
def _run_step(adapter: int, function: int, words: int) -> int:
    return invoke(adapter, function, words)


@Compiled
def _copy_word(source: int, target: int) -> None:
    words_at(target)[0] = words_at(source)[0]


class Recording:
    def __init__(self) -> None:
        self.steps: list[tuple[int, int, int, int]] = []  # adapter, function, words, result
        self.kept: dict[int, Array] = {}  # all that the steps point to
        self._free: defaultdict[int, list[Array]] = defaultdict(list)
        self._slab = np.empty(0)

    def keep(self, array: Array) -> Array:
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        self.kept[id(owner)] = owner
        return array

    def _fresh(self, size: int) -> Array:
        if size > len(self._slab):
            raw = self.keep(np.empty(max(size, _SLAB) + _LINE))
            aligned = raw[-address_of(raw) // 8 % _LINE :]
            if size > _SLAB // 4:
                return aligned[:size]
            self._slab = aligned[:_SLAB]
        doubles, self._slab = self._slab[:size], self._slab[size + -size % _LINE :]
        return doubles

    def allocate(self, shape: tuple[int, ...]) -> tuple[Array, Memory]:
        size = math.prod(shape)
        free = self._free[room := size + -size % _LINE or _LINE]
        memory = Memory(free.pop() if free else self._fresh(room), free)
        return memory.doubles[:size].reshape(shape), memory

    def call(self, code_for: Callable[[Any], MachineCode], arguments: tuple[Any, ...]) -> Any:
        """Make a compiled call. It is a step if an argument varies, and else a constant."""
        leaves = list(_leaves(arguments))
        if not any(isinstance(each, Varying) for each in leaves):
            return code_for(arguments).entry(*arguments)
        constants = [self.keep(each) for each in leaves if isinstance(each, np.ndarray)]
        before = [(x, x.tobytes()) for x in constants if x.nbytes <= _CHECKED_BYTES]
        result = self.step(code_for(_plain(arguments)), leaves)
        if any(each.tobytes() != held for each, held in before):
            raise NotRecordable("A step wrote to a constant. Allocate it with a `Precision`.")
        return result

    def step(self, code: MachineCode, leaves: list[Any]) -> int:
        """Add a call with these arguments, flattened, and return its result."""
        values: list[int] = []
        scalars = {}
        for leaf in leaves:
            if isinstance(leaf, Varying) and not leaf.array.ndim:
                scalars[len(values)] = address_of(leaf.array)
            values += _words(_plain(leaf))
        words = self._fresh(len(values)).view(np.int64)
        words[:] = values
        for place, source in scalars.items():
            self.step(_copy_word.code_for((0, 0)), [source, address_of(words) + 8 * place])
        step = *code.addresses, address_of(words)
        self.steps.append((*step, result := _run_step.code_for(step).entry(*step)))
        return result


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for each in value:
            yield from _leaves(each)
    else:
        yield value


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_plain, value))
    if isinstance(value, Varying):
        return value.array if value.array.ndim else value.array.item()
    return value


def _words(value: Any) -> list[int]:
    """Return an argument as Numba passes it. An array starts with two owners, which go unused."""
    if isinstance(value, np.ndarray):
        return [0, 0, value.size, value.itemsize, address_of(value), *value.shape, *value.strides]
    return (
        list(struct.unpack("q", struct.pack("d", value))) if isinstance(value, float) else [value]
    )
