"""Recursions for a covariance of the form K[i, j] = hᵢᵀ Aᵢ Aᵢ₋₁ … Aⱼ₊₁ uⱼ for i ≥ j.

`read` is h and `cross` is u. The state holds S, the covariance that earlier rows explain, and m,
the mean that they predict, with one column for each right-hand side:

    S ← A S Aᵀ,  m ← A m
    gain = u − S h,  variance = hᵀ gain,  error = value − hᵀ m
    precision = 1 / (variance + noise)
    S ← S + precision · gain gainᵀ,  m ← m + precision · gain errorᵀ

The backward passes keep their adjoints in the same `State`. Only the lower triangle of a
symmetric matrix is kept up to date. Every function runs in double or double-double precision.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from pmgp.jit.compiled import Compiled, inlined
from pmgp.jit.unroll import Unrollable, each_row

Array = np.ndarray


class StateLayout(NamedTuple):
    """What is fixed by the kernel's structure."""

    rows: Array  # (entries,) where the transition A is not zero
    columns: Array  # (entries,)
    factors: Array  # (entries, depth) rows of `basis` whose product is the entry; −1 pads
    read: Array  # (d,) h, unless it varies by row
    by_row: bool  # whether h and u vary by row
    noise_step: int  # 1 if the noise varies by row, else 0
    record: bool  # whether to keep what the later pass needs


class State(NamedTuple):
    matrix: Array  # (d, d)
    vectors: Array  # (d, k)


class Scratch(NamedTuple):
    transition: Array  # (entries,)
    read: Array  # (d,)
    gain: Array  # (d,)
    pushed: Array  # (d,)
    error: Array  # (k,)
    half: Array  # (d, d)
    moved: Array  # (d, k)
    earlier: Array  # (d, d)


def scratch(empty: Any, entries: int, d: int, k: int) -> Scratch:
    """Allocate a `Scratch` with `empty`, a function of a shape."""
    return Scratch._make(map(empty, (entries, d, d, d, k, (d, d), (d, k), (d, d))))


class System(NamedTuple):
    basis: Array  # (functions, gaps)
    gap_of: Array  # (n,) each row's distance from the last, as a column of `basis`
    read: Array  # (n, d), or (1, d)
    cross: Array  # (n, d), or (1, d)
    noise: Array  # (n,), or (1,)
    observed: Array  # (n,) 1, or 0 at a row that is only predicted; steps with the noise


class Filtered(NamedTuple):
    gains: Array  # (n, d)
    variances: Array  # (n,) without the noise
    precisions: Array  # (n,)
    errors: Array  # (n, k)


class Adjoints(NamedTuple):
    basis: Array
    read: Array
    cross: Array
    noise: Array
    values: Array


@inlined
def _load(pattern: StateLayout, system: System, row: int, work: Scratch) -> None:
    gap = system.gap_of[row]
    for entry in range(pattern.factors.shape[0]):
        product = system.basis[pattern.factors[entry, 0], gap]
        for depth in range(1, pattern.factors.shape[1]):
            if pattern.factors[entry, depth] >= 0:
                product = product * system.basis[pattern.factors[entry, depth], gap]
        work.transition[entry] = product
    for i in range(work.read.shape[0]):
        work.read[i] = system.read[row, i] if pattern.by_row else pattern.read[i]


@inlined
def _multiply(rows: Array, columns: Array, entries: Array, source: Array, out: Array) -> None:
    """out = A source."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = 0.0
    for entry in range(rows.shape[0]):
        i, inner, weight = rows[entry], columns[entry], entries[entry]
        for j in range(out.shape[1]):
            out[i, j] += weight * source[inner, j]


@inlined
def _mirror(matrix: Array) -> None:
    for i in range(matrix.shape[0]):
        for j in range(i):
            matrix[j, i] = matrix[i, j]


@inlined
def _move_vectors(rows: Array, columns: Array, vectors: Array, work: Scratch) -> None:
    _multiply(rows, columns, work.transition, vectors, work.moved)
    for i in range(vectors.shape[0]):
        for k in range(vectors.shape[1]):
            vectors[i, k] = work.moved[i, k]


@inlined
def _move(rows: Array, columns: Array, state: State, work: Scratch) -> None:
    """S ← A S Aᵀ and m ← A m. Swap `rows` and `columns` for the transpose of A."""
    matrix = state.matrix
    _mirror(matrix)
    _multiply(rows, columns, work.transition, matrix, work.half)
    for i in range(matrix.shape[0]):
        for j in range(i + 1):
            matrix[i, j] = 0.0
    for entry in range(rows.shape[0]):
        i, inner, weight = rows[entry], columns[entry], work.transition[entry]
        for j in range(i + 1):
            matrix[i, j] += weight * work.half[j, inner]
    _move_vectors(rows, columns, state.vectors, work)


@inlined
def _symmetric_product(lower: Array, vector: Array, out: Array) -> None:
    for i in range(out.shape[0]):
        total = lower[i, i] * vector[i]
        for j in range(i):
            total += lower[i, j] * vector[j]
            out[j] += lower[i, j] * vector[i]
        out[i] = total


@inlined
def _dot(a: Array, b: Array) -> Any:
    total = a[0] * b[0]
    for i in range(1, a.shape[0]):
        total += a[i] * b[i]
    return total


@inlined
def _project(vectors: Array, direction: Array, out: Array) -> None:
    """out = vectorsᵀ direction."""
    for k in range(out.shape[0]):
        out[k] = 0.0
    for i in range(vectors.shape[0]):
        weight = direction[i]
        for k in range(out.shape[0]):
            out[k] += weight * vectors[i, k]


@inlined
def _add_outer(vectors: Array, direction: Array, scale: float, amounts: Array) -> None:
    """vectors += scale · direction amountsᵀ."""
    for i in range(vectors.shape[0]):
        weight = scale * direction[i]
        for k in range(vectors.shape[1]):
            vectors[i, k] += weight * amounts[k]


@inlined
def _add_symmetric(lower: Array, a: Array, b: Array, scale: float) -> None:
    """lower += scale · (a bᵀ + b aᵀ)."""
    for i in range(lower.shape[0]):
        from_b = scale * b[i]
        for j in range(i + 1):
            lower[i, j] = lower[i, j] + a[i] * (scale * b[j]) + from_b * a[j]


@inlined
def filter_step(
    pattern: StateLayout, system: System, row: int, values: Array, state: State, work: Scratch
) -> tuple[Any, Any]:
    """Take in a row. Return its variance and precision, and leave its gain and error in `work`."""
    size, width = state.vectors.shape
    _load(pattern, system, row, work)
    _move(pattern.rows, pattern.columns, state, work)
    _symmetric_product(state.matrix, work.read, work.pushed)
    for i in range(size):
        work.gain[i] = system.cross[row if pattern.by_row else 0, i] - work.pushed[i]
    variance = _dot(work.read, work.gain)
    at = row * pattern.noise_step
    precision = system.observed[at] / (variance + system.noise[at])
    _project(state.vectors, work.read, work.error)
    for k in range(width):
        work.error[k] = values[row, k] - work.error[k]
    for i in range(size):
        for j in range(i + 1):
            state.matrix[i, j] += precision * (work.gain[i] * work.gain[j])
    _add_outer(state.vectors, work.gain, precision, work.error)
    return variance, precision


@Unrollable
def filter_rows(count: int, pattern: StateLayout, state: State, work: Scratch, rest: tuple) -> None:
    """Fill `filtered`, and if recording, a tape of the state as each row finds it."""
    system, values, filtered, tape = rest
    size, width = state.vectors.shape
    for row in each_row(count):
        if pattern.record:
            for i in range(size):
                start = i * (i + 1) // 2 + i * width
                for j in range(i + 1):
                    tape[row, start + j] = state.matrix[i, j]
                for k in range(width):
                    tape[row, start + i + 1 + k] = state.vectors[i, k]
        variance, precision = filter_step(pattern, system, row, values, state, work)
        for k in range(width):
            filtered.errors[row, k] = work.error[k]
        for i in range(size):
            filtered.gains[row, i] = work.gain[i]
        filtered.variances[row] = variance
        filtered.precisions[row] = precision


@Unrollable
def reverse_rows(
    count: int, pattern: StateLayout, state: State, work: Scratch, rest: tuple
) -> None:
    """Add to `adjoints` the gradient of −½ Σ (precision · |error|² − weight · log precision).

    If recording, it is that of Σ `adjoints.values` · values with the whitened errors held fixed,
    and `adjoints.values` becomes the gradient in the errors.
    """
    system, filtered, tape, weight, adjoints = rest
    size, width = state.vectors.shape
    for step in each_row(count):
        row = count - 1 - step
        _load(pattern, system, row, work)
        precision = filtered.precisions[row]

        # Through the update. Each step waits for the last, so whatever does not depend on the
        # state is multiplied out first. `pushed` becomes half the gain's adjoint.
        for i in range(size):
            work.gain[i] = precision * filtered.gains[row, i]
        _symmetric_product(state.matrix, work.gain, work.pushed)
        _project(state.vectors, work.gain, work.error)
        total = 0.5 * weight * precision
        for k in range(width):
            scaled = precision * filtered.errors[row, k]
            seed = work.error[k] + adjoints.values[row, k] if pattern.record else scaled
            total += (work.error[k] - 0.5 * seed) * scaled
            work.error[k] = work.error[k] - seed
            adjoints.values[row, k] = seed if pattern.record else work.error[k]
        for i in range(size):
            total += work.gain[i] * work.pushed[i]
        adjoints.noise[row * pattern.noise_step] -= total
        for i in range(size):
            from_errors = 0.0
            for k in range(width):
                from_errors += state.vectors[i, k] * filtered.errors[row, k]
            work.pushed[i] += 0.5 * precision * from_errors
            work.pushed[i] -= 0.5 * work.read[i] * total
            adjoints.cross[row if pattern.by_row else 0, i] += 2.0 * work.pushed[i]
        _add_symmetric(state.matrix, work.pushed, work.read, -1.0)
        _add_outer(state.vectors, work.read, -1.0, work.error)

        # Through the transition, whose adjoint is 2 S̄ A S + m̄ mᵀ with S and m from the tape.
        for i in range(size):
            start = i * (i + 1) // 2 + i * width
            for j in range(i + 1):
                work.earlier[i, j] = tape[row, start + j]
            for k in range(width):
                work.moved[i, k] = tape[row, start + i + 1 + k]
        _mirror(work.earlier)
        _mirror(state.matrix)
        _multiply(pattern.rows, pattern.columns, work.transition, work.earlier, work.half)
        _pull_transition(pattern, system, row, state, work, adjoints.basis)
        if pattern.by_row:
            for i in range(size):
                work.gain[i] = -1.0 * total * filtered.gains[row, i]
            _pull_read(pattern, work)
            for i in range(size):
                adjoints.read[row, i] = work.gain[i]
        _move(pattern.columns, pattern.rows, state, work)


@inlined
def _pull_transition(
    pattern: StateLayout, system: System, row: int, state: State, work: Scratch, adjoint: Array
) -> None:
    gap = system.gap_of[row]
    factors = pattern.factors
    for entry in range(factors.shape[0]):
        i, inner = pattern.rows[entry], pattern.columns[entry]
        total = state.matrix[i, 0] * work.half[0, inner]
        for j in range(1, work.half.shape[0]):
            total += state.matrix[i, j] * work.half[j, inner]
        total += total
        for k in range(work.moved.shape[1]):
            total += state.vectors[i, k] * work.moved[inner, k]
        for depth in range(factors.shape[1]):
            if factors[entry, depth] >= 0:
                share = total
                for other in range(factors.shape[1]):
                    if other != depth and factors[entry, other] >= 0:
                        share = share * system.basis[factors[entry, other], gap]
                adjoint[factors[entry, depth], gap] += share


@inlined
def _pull_read(pattern: StateLayout, work: Scratch) -> None:
    """FullLattice the adjoint of h in `gain`, given half = A S and moved = m before the step."""
    for entry in range(pattern.rows.shape[0]):
        i, inner, weight = pattern.rows[entry], pattern.columns[entry], work.transition[entry]
        for j in range(work.gain.shape[0]):
            work.gain[j] -= work.half[j, inner] * (2.0 * weight * work.pushed[i])
        for k in range(work.moved.shape[1]):
            work.gain[i] -= weight * work.moved[inner, k] * work.error[k]


@Unrollable
def smooth_rows(count: int, pattern: StateLayout, state: State, work: Scratch, rest: tuple) -> None:
    """Find what later rows say about each row (the Bryson–Frazier smoother).

    `explained` is the variance that they remove, and `misses` the value less the mean given every
    other row. If recording, `tails` is h − Λ gain, with Λ the information in the later rows.
    """
    system, filtered, explained, misses, tails = rest
    size, width = state.vectors.shape
    for step in each_row(count):
        row = count - 1 - step
        _load(pattern, system, row, work)
        precision = filtered.precisions[row]
        for i in range(size):
            work.gain[i] = filtered.gains[row, i]
        _symmetric_product(state.matrix, work.gain, work.pushed)
        _project(state.vectors, work.gain, work.error)
        removed = _dot(work.gain, work.pushed)
        explained[row] = removed
        for k in range(width):
            work.error[k] = filtered.errors[row, k] - work.error[k]
            misses[row, k] = work.error[k]
        own = 0.5 * (1.0 + precision * removed)
        for i in range(size):
            if pattern.record:
                tails[row, i] = work.read[i] - work.pushed[i]
            work.pushed[i] = own * work.read[i] - work.pushed[i]
        _add_symmetric(state.matrix, work.pushed, work.read, precision)
        _add_outer(state.vectors, work.read, precision, work.error)
        _move(pattern.columns, pattern.rows, state, work)


@Unrollable
def unfilter_rows(
    count: int, pattern: StateLayout, state: State, work: Scratch, rest: tuple
) -> None:
    """Undo the filter: turn the errors in `values` into the values that would give them."""
    system, filtered, values = rest
    for row in each_row(count):
        _load(pattern, system, row, work)
        _move_vectors(pattern.rows, pattern.columns, state.vectors, work)
        _project(state.vectors, work.read, work.error)
        for k in range(work.error.shape[0]):
            error = values[row, k]
            values[row, k] = error + work.error[k]
            work.error[k] = error
        for i in range(work.gain.shape[0]):
            work.gain[i] = filtered.gains[row, i]
        _add_outer(state.vectors, work.gain, filtered.precisions[row], work.error)


@Compiled
def covary_rows(pattern: StateLayout, state: State, work: Scratch, rest: tuple) -> None:
    """Fill the lower triangle of the posterior covariance of the rows in `places`.

    Each such row's gain is carried forward as the filter carries a mean. `state.vectors`, which
    is d × d here, gathers the map between one of them and the next.
    """
    system, filtered, tails, places, carried, out = rest
    transfer = state.vectors
    size = transfer.shape[0]
    for target in range(places.shape[0]):
        for row in range(places[max(target - 1, 0)] + 1, places[target] + 1):
            _load(pattern, system, row, work)
            _move_vectors(pattern.rows, pattern.columns, transfer, work)
            _project(transfer, work.read, work.error)
            _add_outer(transfer, filtered.gains[row], -1.0 * filtered.precisions[row], work.error)
        for earlier in range(target + 1):
            for i in range(size):
                if earlier < target:
                    work.gain[i] = _dot(transfer[i], carried[earlier])
                else:
                    work.gain[i] = filtered.gains[places[target], i]
            for i in range(size):
                carried[earlier, i] = work.gain[i]
            out[target, earlier] = _dot(work.gain, tails[places[target]])
        for i in range(size):
            for j in range(size):
                transfer[i, j] = 1.0 if i == j else 0.0


@Compiled
def sum_rows(pattern: StateLayout, state: State, work: Scratch, rest: tuple) -> None:
    """Find the posterior variance of each owner's weighted sum of rows that are only predicted.

    As in `covary_rows`, but the gains of one owner's rows travel as one vector.
    """
    system, filtered, tails, owner_of, weights, first, last, out = rest
    carried = state.vectors
    for owner in range(out.shape[0]):
        for i in range(carried.shape[0]):
            carried[i, 0] = 0.0
        for row in range(first[owner], last[owner] + 1):
            _load(pattern, system, row, work)
            _move_vectors(pattern.rows, pattern.columns, carried, work)
            gain, weight = filtered.gains[row], weights[row]
            if owner_of[row] == owner:
                _project(carried, tails[row], work.error)
                out[owner] += weight * (2.0 * work.error[0] + weight * _dot(gain, tails[row]))
                for i in range(carried.shape[0]):
                    carried[i, 0] += weight * gain[i]
            else:
                _project(carried, work.read, work.error)
                _add_outer(carried, gain, -1.0 * filtered.precisions[row], work.error)
