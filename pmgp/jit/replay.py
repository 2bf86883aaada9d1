"""Runs NumPy code with no Python and no GIL, by repeating the steps that it took before.

An input is *changing*, as a parameter is, or *steady*, as data are: the recording takes those for
constants, and each replay checks that they have the same values.

A *program* is one recording: one path through the code, for one set of steady inputs, in memory
of its own. Each thread has its own programs. They stand in one table, which compiled graphs find
by a symbol, so code on disk holds nothing of any model or process.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils

from pmgp.errors import warn
from pmgp.jit import addresses
from pmgp.jit.addresses import WORD, address_of, exchange, thread_number, words_at
from pmgp.jit.arrays import DOUBLE, read_only
from pmgp.jit.compiled import Compiled, inlined
from pmgp.jit.recording import NotRecordable, Recording, cannot_change, recording_by, run_steps
from pmgp.jit.traced import Traced

Array = np.ndarray

# No program fits the inputs; one has filled the outputs; one has found that NumPy must.
_MISSED, _DONE, _FOR_NUMPY = range(3)
_BUCKETS, _BUCKET_ROWS, _MOST_BYTES = 251, 48, 2**30
_ROWS = _BUCKETS * _BUCKET_ROWS
# Ctrl-C waits for compiled code, so a run of replays returns to Python about this often.
_SECONDS_AT_ONCE = 0.05

# The table has `_replay`'s adapter and address, then each row's owner, then a line of the cache
# for each row.
_ADAPTER, _FUNCTION, _OWNERS, _LINES = 0, 1, 8, 8 + _ROWS
_BUSY, _LAST_USE, _PROGRAM, _LINE = 0, 1, 2, 8
_TABLE = np.zeros(_LINES + _LINE * _ROWS, np.int64)
_SYMBOL = "pmgp_programs"
binding.add_symbol(_SYMBOL, address_of(_TABLE))

# An argument is a matrix: its address, its two sizes and its two strides in bytes. A program has
# its status, its key and the number of its steps, then four words for each argument and step.
ARGUMENT_WORDS, _MASK_BITS = 5, 62
# A known input is one that the key stands for, so that nothing needs to compare it.
CHANGING, STEADY, KNOWN, _OUTPUT = range(4)


@inlined
def _transfer(argument: Any, entry: Any) -> bool:
    """Compare a steady input with the program's, or copy any other argument in or out."""
    role, own, (address, rows, count, between, along) = entry[0], entry[1], argument
    if count == 1:
        rows, count, along = 1, rows, between
    step, differences = along // 8, 0
    for i in range(0 if role == KNOWN else rows):
        given, held = words_at(address + i * between), words_at(own + 8 * i * count)
        if role == STEADY:
            for j in range(count):
                differences |= held[j] ^ given[j * step]
        elif role == CHANGING:
            for j in range(count):
                held[j] = given[j * step]
        else:
            for j in range(count):
                given[j * step] = held[j]
    return differences == 0


@inlined
def _transfer_all(entries: int, arguments: int, start: int, stop: int) -> bool:
    for i in range(start, stop):
        argument, entry = _argument(arguments, i), words_at(entries + 32 * i)
        if argument[1] != entry[2] or argument[2] != entry[3] or not _transfer(argument, entry):
            return False
    return True


@inlined
def _run(program: int, key: int, arguments: int, inputs: int, total: int) -> int:
    header, entries = words_at(program), program + 24
    status = header[0]
    if header[1] != key or not _transfer_all(entries, arguments, 0, inputs):
        return _MISSED
    if not run_steps(entries + 32 * total, header[2]):
        return _MISSED
    if status == _DONE and not _transfer_all(entries, arguments, inputs, total):
        return _MISSED
    return status


@inlined
def _owner(key: int, steady: int, arguments: int, inputs: int) -> int:
    """Mix the key, the thread and a few of the data, so that a model may hold many GPs."""
    owner = key ^ thread_number()
    for i in range(min(inputs, _MASK_BITS)):
        address, rows, count, between, along = _argument(arguments, i)
        for eighth in range(1, 8 if steady >> i & 1 and rows * count else 0):
            at = address + rows * eighth // 8 * between + count * eighth // 8 * along
            owner = (owner ^ owner >> 29 ^ words_at(at)[0]) * 6364136223846793005
    return owner & 2**63 - 1 | 1


@inlined
def _argument(arguments: int, i: int) -> tuple[int, int, int, int, int]:
    words = words_at(arguments + 8 * ARGUMENT_WORDS * i)
    return words[0], words[1], words[2], words[3], words[4]


@Compiled
def _find_owner(key: int, steady: int, arguments: int, inputs: int) -> int:
    return _owner(key, steady, arguments, inputs)


@inlined
def _try(table_at: int, key: int, steady: int, arguments: int, inputs: int, total: int) -> int:
    """Try this thread's programs for `key`, from the one that fitted last."""
    table, owner = words_at(table_at), _owner(key, steady, arguments, inputs)
    first, below, latest = owner % _BUCKETS * _BUCKET_ROWS, 2**62, 0
    while True:
        chosen, last_use = -1, -1
        for row in range(first, first + _BUCKET_ROWS):
            line = _LINES + _LINE * row
            if table[_OWNERS + row] == owner and last_use < table[line + _LAST_USE] < below:
                chosen, last_use = row, table[line + _LAST_USE]
        if chosen < 0:
            return _MISSED
        line, below, latest = _LINES + _LINE * chosen, last_use, max(latest, last_use)
        if exchange(table_at + 8 * (line + _BUSY), 1):
            continue
        status = _MISSED
        if table[_OWNERS + chosen] == owner:
            status = _run(table[line + _PROGRAM], key, arguments, inputs, total)
        if status != _MISSED:
            table[line + _LAST_USE] = latest + 1
        exchange(table_at + 8 * (line + _BUSY), 0)
        if status != _MISSED:
            return status


@Compiled
def _replay(table_at: int, key: int, steady: int, arguments: int, inputs: int, total: int) -> int:
    return _try(table_at, key, steady, arguments, inputs, total)


@Compiled
def _replay_each(
    table_at: int, key: int, steady: int, arguments: int, inputs: int, total: int, count: int
) -> int:
    """Replay `count` sets of arguments in turn. Return how many were done before one was not."""
    for done in range(count):
        own = arguments + 8 * ARGUMENT_WORDS * total * done
        if _try(table_at, key, steady, own, inputs, total) != _DONE:
            return done
    return count


def emit_replay(builder: ir.IRBuilder, request: ir.Value) -> ir.Value:
    """Emit a call of `_replay`, and return whether it has filled the outputs.

    `request` points to its arguments, of which this sets the first: the table's address.
    """
    table = builder.module.globals.get(_SYMBOL) or ir.GlobalVariable(builder.module, WORD, _SYMBOL)
    builder.store(builder.ptrtoint(table, WORD), request)
    adapter, function = (
        builder.load(cgutils.gep(builder, table, i)) for i in (_ADAPTER, _FUNCTION)
    )
    status = cgutils.alloca_once_value(builder, WORD(_MISSED))
    with builder.if_then(builder.icmp_signed("!=", function, WORD(0))):
        found = addresses.emit_invoke(builder, adapter, function, builder.ptrtoint(request, WORD))
        builder.store(found, status)
    return builder.icmp_signed("==", builder.load(status), WORD(_DONE))


@Compiled
def _set_busy(address: int, busy: int) -> int:
    return exchange(address, busy)


class _Programs:
    """Holds the memory of the programs in the table, and drops the oldest when it is full."""

    def __init__(self) -> None:
        self.lock, self.size = threading.Lock(), 0
        self.held: dict[int, tuple[Array, list[Array], int]] = {}

    def _drop(self, row: int) -> None:
        busy = address_of(_TABLE) + 8 * (_LINES + _LINE * row + _BUSY)
        if not _set_busy(busy, 1):
            _TABLE[_OWNERS + row] = 0
            self.size -= self.held.pop(row)[2]
            _set_busy(busy, 0)

    def add(self, owner: int, program: Array, memory: list[Array]) -> None:
        owners, lines = _TABLE[_OWNERS:_LINES], _TABLE[_LINES:].reshape(_ROWS, _LINE)
        first, size = owner % _BUCKETS * _BUCKET_ROWS, sum(each.nbytes for each in memory)
        bucket = range(first, first + _BUCKET_ROWS)
        with self.lock:
            _TABLE[_ADAPTER], _TABLE[_FUNCTION] = _replay.code_for((0,) * 6).addresses
            for row in (
                list(self.held) if self.size + size > _MOST_BYTES or owners[bucket].all() else ()
            ):
                if self.size + size > _MOST_BYTES or (row in bucket and owners[bucket].all()):
                    self._drop(row)
            if free := [row for row in bucket if not owners[row]]:
                self.held[free[0]], self.size = (program, memory, size), self.size + size
                lines[free[0], _LAST_USE] = lines[bucket, _LAST_USE].max() + 1
                lines[free[0], _PROGRAM], owners[free[0]] = address_of(program), owner


_PROGRAMS = _Programs()


def _matrix(array: Array) -> tuple[int, ...]:
    padding = (1,) * (2 - array.ndim)
    return address_of(array), *padding, *array.shape, *padding, *array.strides


def mask(steady: Sequence[int]) -> int:
    return sum((flag == STEADY) << i for i, flag in enumerate(steady[:_MASK_BITS]))


def with_ranks(key: int, ranks: Sequence[int]) -> int:
    """Return a key that also tells the inputs' numbers of dimensions, which a matrix does not."""
    return hash((key, *ranks)) % 2**62


def _record(
    recording: Recording,
    function: Callable[..., Sequence[Array]],
    inputs: Sequence[Array],
    steady: Sequence[int],
    entries: list[tuple[int, ...]],
) -> list[Array]:
    """Return the function's results. Add to `entries` where each input and output is held."""
    given = []
    for values, role in zip(inputs, steady, strict=True):
        if role == CHANGING:
            # No step makes this copy: a replay fills it before its first.
            given.append(own := DOUBLE.empty(values.shape))
            own.array[...], own.memory.is_read_only = values, True
            held = own.array
        else:
            given.append(held := values if cannot_change(values) else read_only(values.copy()))
        entries.append((int(role), *_matrix(held if role == KNOWN else recording.keep(held))[:3]))
    outputs = [
        x.in_c_order() if isinstance(x, Traced) else recording.constant(_as_doubles(x))
        for x in function(*given)
    ]
    arrays = [each.array if isinstance(each, Traced) else each for each in outputs]
    entries += [(_OUTPUT, *_matrix(each)[:3]) for each in arrays]
    return [each.copy() for each in arrays]


def _add_program(
    identity: tuple[int, int, int, int],
    function: Callable[..., Sequence[Array]],
    inputs: Sequence[Array],
    steady: Sequence[int],
    shapes: Sequence[tuple[int, ...]],
) -> tuple[Sequence[Array] | None, str]:
    """Record the function. Return its results, unless NumPy must run, and any error but a refusal.

    A program is left either way. That of a failure sends the same path straight to NumPy.
    """
    recording, entries, results, failure = Recording(), list[tuple[int, ...]](), None, ""
    try:
        with recording_by(recording):
            results = _record(recording, function, inputs, steady, entries)
    except Exception as error:  # If it is the function's own, NumPy will raise it again.
        failure = "" if recording.is_refused else repr(error)
    if recording.is_refused or [each.shape for each in results or ()] != list(shapes):
        results, entries = None, entries[: len(inputs)] + [(0, 0, 0, 0)] * len(shapes)
    if len(entries) == len(inputs) + len(shapes):
        header = _FOR_NUMPY if results is None else _DONE, identity[0], len(recording.steps)
        program = np.r_[header, np.array([*entries, *recording.steps], np.int64).ravel()]
        _PROGRAMS.add(_find_owner(*identity), program, list(recording.kept.values()))
    return results, failure


def _as_doubles(output: Any) -> Array:
    if np.ma.isMA(output) or not np.can_cast(np.asarray(output).dtype, float):
        raise NotRecordable("An output is no plain array of real numbers.")
    return np.asarray(output, float, order="C")


def _is_plain(array: Array) -> bool:
    return type(array) is np.ndarray and array.dtype == float and array.flags.aligned


def run(
    key: int,
    function: Callable[..., Sequence[Array]],
    inputs: Sequence[Array],
    steady: Sequence[int],
    shapes: Sequence[tuple[int, ...]],
) -> Sequence[Array]:
    """Return `function(*inputs)`, and leave a program that `emit_replay` finds under `with_ranks`.

    The function gets its inputs in C order. `shapes` are the results', and `steady` has each
    input's role. New values of a steady input are recorded afresh.
    """
    ranks = [each.ndim for each in inputs]
    if not all(map(_is_plain, inputs)) or max([*ranks, *map(len, shapes)], default=0) > 2:
        return function(*inputs)
    key, outputs = with_ranks(key, ranks), [np.empty(shape) for shape in shapes]
    arguments = np.array([_matrix(each) for each in (*inputs, *outputs)], np.int64)
    identity = key, mask(steady), address_of(arguments), len(inputs)
    with recording_by(None):
        if (status := _replay(address_of(_TABLE), *identity, len(arguments))) == _DONE:
            return outputs
        inputs = [np.asarray(each, order="C") for each in inputs]
        if status == _FOR_NUMPY:
            return function(*inputs)
        results, failure = _add_program(identity, function, inputs, steady, shapes)
        results = function(*inputs) if results is None else results
    if failure:
        warn(f"pmgp could not compile a formula, so it runs more slowly: {failure}", RuntimeWarning)
    return results


def run_each(
    key: int,
    function: Callable[..., Sequence[Array]],
    inputs: Sequence[Array],
    steady: Sequence[int],
    shapes: Sequence[tuple[int, ...]],
) -> list[Array]:
    """Return `run` at each entry of the inputs' first axis, with no Python between the replays.

    That axis has length 1 for an input that is the same throughout.
    """
    count = max(map(len, inputs))
    outputs, done, most = [np.empty((count, *shape)) for shape in shapes], 0, 1
    every = [*(np.broadcast_to(x, (count, *x.shape[1:])) for x in inputs), *outputs]
    if can_replay := all(_is_plain(each) and each.ndim <= 3 for each in every):
        arguments = np.tile([_matrix(each[0, ...]) for each in every], (count, 1, 1))
        arguments[..., 0] += np.outer(np.arange(count), [each.strides[0] for each in every])
        identity = with_ranks(key, [each.ndim - 1 for each in inputs]), mask(steady)
    while done < count:
        stop, start = min(done + most, count), time.perf_counter()
        if can_replay:
            given = address_of(arguments[done]), len(inputs), len(every), stop - done
            with recording_by(None):
                done += _replay_each(address_of(_TABLE), *identity, *given)
        if done < stop:
            own = [each[done % len(each), ...] for each in inputs]
            for held, found in zip(outputs, run(key, function, own, steady, shapes), strict=True):
                held[done] = found
            done += 1
        most *= 4 if time.perf_counter() - start < _SECONDS_AT_ONCE / 4 and most < count else 1
    return outputs
