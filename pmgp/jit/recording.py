"""Records the compiled calls that some NumPy code makes, so that `replay` can repeat them.

A *step* is one call of machine code, on memory that the recording owns. It runs at once, so Python
sees real values and may branch on what the step returns. A replay therefore goes on only while
each step returns what it did here: such a step is a *guard*.

An array is either *varying* (it depends on an input that changes between replays) or a *constant*,
of which the recording keeps its own copy.
"""

from __future__ import annotations

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pmgp.jit.addresses import RAISED, address_of, bytes_at, invoke, words_at
from pmgp.jit.compiled import Compiled, MachineCode, active, inlined

Array = np.ndarray

# Small arrays are cut from slabs of this many doubles, and all start on a cache line.
_SLAB, _CACHE_LINE = 2048, 8
# A step is four words: its adapter, its function, its arguments' address and its recorded result.
STEP_BYTES = 32


class NotRecordable(Exception):
    """The code did something that no step can repeat, so it must run in NumPy.

    Making one refuses the active recording, even if the code then catches it.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        if active.recording is not None:
            active.recording.is_refused = True


def is_recording() -> bool:
    return active.recording is not None


def stop_recording(reason: str) -> None:
    """Give up the active recording, if there is one."""
    if active.recording is not None:
        raise NotRecordable(reason)


@contextmanager
def recording_by(recording: Recording | None) -> Iterator[None]:
    """Make this the thread's active recording. With None, the code inside is plain NumPy."""
    earlier, active.recording = active.recording, recording
    try:
        yield
    finally:
        active.recording = earlier


class Memory:
    """Doubles that later steps may use again, once Python has dropped every view of them."""

    is_read_only = False
    # Whether NumPy too would hold these values in C order. That decides if a reshape is a view.
    has_numpy_layout = True

    def __init__(self, recording: Recording, doubles: Array, free: list[Array]) -> None:
        self.recording, self.doubles, self._free = recording, doubles, free

    def __del__(self) -> None:
        self._free.append(self.doubles)


class Varying:
    """Values that change from one replay to the next. Booleans are held as the doubles 0 and 1."""

    def __init__(self, array: Array, memory: Memory, dtype: Any = float) -> None:
        self._array, self.memory, self.dtype = array, memory, np.dtype(dtype)

    @property
    def array(self) -> Array:
        """The view of `memory` that steps read and write."""
        if self.memory.recording is not active.recording:
            raise NotRecordable("A varying value was used outside its own recording.")
        return self._array

    @property
    def is_writable(self) -> bool:
        return self._array.flags.writeable and not self.memory.is_read_only


@inlined
def run_steps(steps: int, count: int) -> bool:
    """Run the steps at this address, and say whether each returned its recorded result."""
    for number in range(count):
        step = words_at(steps + STEP_BYTES * number)
        if invoke(step[0], step[1], step[2]) != step[3]:
            return False
    return True


@Compiled
def _run_step(adapter: int, function: int, words: int) -> int:
    return invoke(adapter, function, words)


@Compiled
def _copy_word(source: int, target: int) -> None:
    words_at(target)[0] = words_at(source)[0]


@Compiled
def _copy_bytes(count: int, source: int, target: int) -> None:
    for i in range(count):
        bytes_at(target)[i] = bytes_at(source)[i]


@Compiled
def _same_bytes(count: int, first: int, second: int) -> bool:
    differences = np.uint8(0)
    for i in range(count):
        differences = np.uint8(differences | bytes_at(first)[i] ^ bytes_at(second)[i])
    return differences == 0


def cannot_change(array: Array) -> bool:
    """Whether it is safe to hold without a copy."""
    flags = _owner_of(array).flags
    return flags.owndata and not flags.writeable and array.flags.aligned


def _owner_of(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class Recording:
    """The steps so far, and all the memory that they point to."""

    def __init__(self) -> None:
        self.steps: list[tuple[int, int, int, int]] = []
        self.kept: dict[int, Array] = {}
        self.is_refused = False
        # While this is a list, it gathers each constant that is read, with the recording's copy.
        self.constants_read: list[tuple[Array, Array]] | None = None
        self._constants: dict[bytes, Array] = {}
        self._free: defaultdict[int, list[Array]] = defaultdict(list)
        self._slab = np.empty(0)

    def keep(self, array: Array) -> Array:
        """Keep alive an array that nothing else will write to."""
        owner = _owner_of(array)
        self.kept[id(owner)] = owner
        return array

    def constant(self, array: Array) -> Array:
        """Return the array's present values, which its later changes cannot reach."""
        if type(array) is not np.ndarray:
            raise NotRecordable(f"A {type(array).__name__} has arithmetic of its own.")
        if cannot_change(array):
            return self.keep(array)
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            return self.constant(array.T).T
        if not array.flags.c_contiguous and 0 in array.strides:
            distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
            if distinct.shape != array.shape:
                return np.broadcast_to(self.constant(distinct), array.shape)
        if (held := self._constants.get(contents := array.tobytes())) is None:
            held = self._constants[contents] = self.keep(np.frombuffer(contents, np.uint8))
        copy = held.view(array.dtype).reshape(array.shape)
        if self.constants_read is not None:
            self.constants_read.append((array, copy))
        return copy

    def _fresh(self, size: int) -> Array:
        if size > len(self._slab):
            raw = self.keep(np.empty(max(size, _SLAB) + _CACHE_LINE))
            aligned = raw[-address_of(raw) // 8 % _CACHE_LINE :]
            if size > _SLAB // 4:
                return aligned[:size]
            self._slab = aligned[:_SLAB]
        doubles, self._slab = self._slab[:size], self._slab[size + -size % _CACHE_LINE :]
        return doubles

    def allocate(self, shape: tuple[int, ...]) -> tuple[Array, Memory]:
        size = math.prod(shape)
        free = self._free[room := size + -size % _CACHE_LINE or _CACHE_LINE]
        memory = Memory(self, free.pop() if free else self._fresh(room), free)
        return memory.doubles[:size].reshape(shape), memory

    def call(
        self,
        code_for: Callable[[Any], MachineCode],
        arguments: tuple[Any, ...],
        written: Sequence[Any] | None = None,
    ) -> int | bool | None:
        """Call a `Compiled` function. The call is a step if any argument varies.

        `written` has the arguments that it may write to, if its machine code does not show that.
        """
        leaves = list(_leaves(arguments))
        if not any(isinstance(each, Varying) for each in leaves):
            return code_for(arguments).entry(*arguments)
        if any(isinstance(each, Varying) and each.dtype != float for each in leaves):
            raise NotRecordable("Compiled code was given varying booleans.")
        code = code_for(_plain(arguments))
        if code.result_type is None:
            raise NotRecordable("Compiled code returned more than a guard can check.")
        if written is None:
            written = [x for x, writes in zip(leaves, code.may_write, strict=True) if writes]
        checks: list[tuple[Array, Array]] = []
        given = [self._argument(x, any(x is each for each in written), checks) for x in leaves]
        result = self.step(code, given)
        if not all(self.are_equal(*pair) for pair in checks):
            raise NotRecordable("A step wrote to a constant or an input.")
        return None if code.result_type is type(None) else code.result_type(result)

    def _argument(self, value: Any, is_written: bool, checks: list[tuple[Array, Array]]) -> Any:
        """Return what a step takes for `value`. Add to `checks` what it must leave unchanged.

        Whether code writes may depend on the values, so every replay checks that again.
        """
        if isinstance(value, np.ndarray):
            value = self.constant(value)
            if is_written and value.size:
                checks.append((self.keep(value.copy()), value))
                return checks[-1][0]
        elif isinstance(value, Varying) and is_written and not value.is_writable:
            array, before = value.array, self._fresh(value.array.size)
            self.run(_copy_bytes, array.nbytes, address_of(array), address_of(before))
            checks.append((array, before))
        return value

    def are_equal(self, first: Array, second: Array) -> bool:
        """Add a guard on whether two contiguous arrays hold the same bits."""
        return bool(self.run(_same_bytes, first.nbytes, address_of(first), address_of(second)))

    def run(self, function: Compiled, *arguments: Any) -> int:
        """Add a step whose arguments are plain numbers, such as addresses, or tuples of those."""
        return self.step(function.code_for(arguments), list(_leaves(arguments)))

    def step(self, code: MachineCode, leaves: list[Any]) -> int:
        """Add a call with these flattened arguments, make it, and return its result."""
        values: list[int] = []
        scalars = {}
        for leaf in leaves:
            if isinstance(leaf, Varying) and not leaf.array.ndim:
                scalars[len(values)] = address_of(leaf.array)
            values += _words(_plain(leaf))
        words = self._fresh(len(values)).view(np.int64)
        words[:] = values
        for place, source in scalars.items():
            self.run(_copy_word, source, address_of(words) + 8 * place)
        step = *code.addresses, address_of(words)
        self.steps.append((*step, result := _run_step.code_for(step).entry(*step)))
        if result == RAISED:
            raise NotRecordable("Compiled code raised an error, which NumPy will show.")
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
    if isinstance(value, float):
        return list(struct.unpack("q", struct.pack("d", value)))
    if isinstance(value, int | np.integer | np.bool_):
        return [int(value)]
    raise NotRecordable(f"Compiled code was given a {type(value).__name__}.")
