"""An array whose NumPy operations become steps of the active recording.

It is no `ndarray`, so whatever is not listed here raises, and cannot take one value for a constant.
Truth values are held as 0 and 1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import as_strided

from pmgp.jit import array_loops as loops
from pmgp.jit import fortran
from pmgp.jit.addresses import address_of
from pmgp.jit.compiled import Compiled, active
from pmgp.jit.recording import NotRecordable, Varying

Array = np.ndarray

# Each loop is compiled once for each machine, so these share those of others.
_SAME_AS: dict[np.ufunc, Callable[..., Any]] = {
    np.square: lambda a: a * a,
    np.less: lambda a, b: np.greater(b, a),
    np.less_equal: lambda a, b: np.greater_equal(b, a),
    np.invert: lambda a: a == 0.0,
    np.not_equal: lambda a, b: (a == b) == 0.0,
    np.bitwise_and: np.multiply,
}
# A loop is at least this long if any axis is. A product with a shorter side is not worth BLAS.
_SHORT, _THIN = 8, 4
_LONGEST_STACK = 64


def empty(shape: Any) -> Traced:
    return Traced(*active.recording.allocate(tuple(map(int, np.atleast_1d(shape)))))


def full(shape: Any, value: float) -> Traced:
    out = empty(shape)
    _step(loops.fill, address_of(out.array), out.size, float(value))
    return out


def _step(loop: Compiled, *arguments: Any) -> int:
    flat = [x for each in arguments for x in (each if isinstance(each, tuple) else (each,))]
    return active.recording.step(loop.code_for(arguments), flat)


def _raw(value: Any) -> Array:
    if isinstance(value, Traced):
        return value.array
    if np.iscomplexobj(value):
        raise NotRecordable("Double-double arithmetic stays in NumPy.")
    return active.recording.keep(np.asarray(value, float))


def _each_entry(loop: Compiled, *arrays: Array) -> None:
    """Record `loop` over arrays that broadcast, with as few and as long rows as can be."""
    arrays = np.broadcast_arrays(*arrays)
    axes = [(size, [x.strides[i] // 8 for x in arrays]) for i, size in enumerate(arrays[0].shape)]
    merged: list[tuple[int, list[int]]] = []
    for size, steps in sorted((x for x in axes if x[0] != 1), key=lambda x: sum(map(abs, x[1]))):
        if merged and steps == [merged[-1][0] * each for each in merged[-1][1]]:
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        else:
            merged.append((size, steps))
    first = int(bool(merged) and merged[0][0] >= _SHORT)
    merged[first:] = sorted(merged[first:], key=lambda axis: -axis[0])
    (count, along), (rows, between), *outer = merged + [(1, [1] * len(arrays))] * (2 - len(merged))
    for index in np.ndindex(*(size for size, _ in outer)):
        starts = (
            address_of(array)
            + 8 * sum(i * axis[1][k] for i, axis in zip(index, outer, strict=True))
            for k, array in enumerate(arrays)
        )
        _step(loop, rows, count, *zip(starts, between, along, strict=True))


def _elementwise(ufunc: np.ufunc, inputs: Any, out: Traced | None = None) -> Traced:
    arrays = [_raw(each) for each in inputs]
    if ufunc in (np.add, np.multiply) and arrays[0].size < arrays[1].size:
        arrays.reverse()
    shape = np.broadcast_shapes(*(each.shape for each in arrays))
    if out is None:
        out = empty(shape)
    elif not out.array.flags.writeable or np.broadcast_shapes(shape, out.shape) != out.shape:
        raise NotRecordable("The output cannot take the result.")
    elif any(_overlaps(out.array, each) for each in arrays):
        return _elementwise(np.positive, [_elementwise(ufunc, inputs)], out)
    _each_entry(loops.elementwise(ufunc), out.array, *arrays)
    return out


def _where(*inputs: Any) -> Traced:
    arrays = [_raw(each) for each in inputs]
    out = empty(np.broadcast_shapes(*(each.shape for each in arrays)))
    _each_entry(loops.select, out.array, *arrays)
    return out


def _same_view(a: Array, b: Array) -> bool:
    return (address_of(a), a.shape, a.strides) == (address_of(b), b.shape, b.strides)


def _overlaps(out: Array, source: Array) -> bool:
    return np.may_share_memory(out, source) and not _same_view(out, source)


def _sum_of_products(a: Any, b: Any, axes: tuple[int, ...], keepdims: bool = False) -> Traced:
    left, right = sorted((_raw(a), _raw(b)), key=lambda each: -each.size)
    shape = np.broadcast_shapes(left.shape, right.shape)
    out = full([1 if i in axes else size for i, size in enumerate(shape)] or (), 0.0)
    _each_entry(loops.add_products, out.array, left, right)
    return out if keepdims else out.view_as(out.array.squeeze(axes))


def _einsum(subscripts: str, a: Any, b: Any) -> Traced:
    """Take two operands, whose subscripts are in alphabetical order."""
    given, _, kept = subscripts.partition("->")
    letters = sorted(set(given) - {","})
    if any(list(each) != sorted(set(each)) for each in (*given.split(","), kept)):
        raise NotRecordable(f"einsum({subscripts!r})")
    a, b = (
        each[tuple(slice(None) if x in own else None for x in letters)]
        for each, own in zip((a, b), given.split(","), strict=True)
    )
    return _sum_of_products(a, b, tuple(i for i, x in enumerate(letters) if x not in kept))


def _matmul(a: Any, b: Any) -> Traced:
    if b.ndim == 1:
        return _sum_of_products(a, b, (a.ndim - 1,))
    if a.ndim == 1:
        return _sum_of_products(a[:, None], b, (0,))
    if a.ndim == 2 and b.ndim == 3 and len(b) <= _LONGEST_STACK:
        return _concatenate([(a @ each)[None] for each in b])
    if max(a.ndim, b.ndim) > 2 or min(*a.shape, *b.shape) <= _THIN:
        return _sum_of_products(a[..., None], b[..., None, :, :], (max(a.ndim, b.ndim) - 1,))
    out = empty((len(a), b.shape[1]))
    if isinstance(a, Traced) and isinstance(b, Traced) and _same_view(a.array, b.array.T):
        fortran.upper_gram(a, out)
        rows, columns = np.indices(out.shape)
        return out[np.minimum(rows, columns), np.maximum(rows, columns)]
    fortran.product(a, b, out)
    return out


def _is_basic(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(x is None or x is ... or isinstance(x, int | np.integer | slice) for x in parts)


class Traced(Varying, NDArrayOperatorsMixin):
    dtype = np.dtype(float)
    shape = property(lambda self: self.array.shape)
    ndim = property(lambda self: self.array.ndim)
    size = property(lambda self: self.array.size)
    flags = property(lambda self: self.array.flags)
    T = property(lambda self: self.view_as(self.array.T))

    def view_as(self, array: Array) -> Traced:
        return Traced(array, self.memory)

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise NotRecordable("A varying value was made a plain array.")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        [out], first = options.pop("out", [None]), inputs[0]
        if method != "__call__" or options or not isinstance(out, Traced | None):
            raise NotRecordable(f"{ufunc.__name__}.{method}, or its output is a constant.")
        if ufunc is np.power and isinstance(inputs[1], int) and inputs[1] > 1:
            ufunc, inputs = (
                np.multiply,
                (first ** (inputs[1] - 1) if inputs[1] > 2 else first, first),
            )
        if ufunc is np.negative:
            ufunc, inputs = np.multiply, (first, -1.0)
        if ufunc is np.matmul or ufunc in _SAME_AS:
            result = _SAME_AS.get(ufunc, _matmul)(*inputs)
            return result if out is None else _elementwise(np.positive, [result], out)
        return _elementwise(ufunc, inputs, out)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        if function not in _FUNCTIONS:
            raise NotRecordable(function.__name__)
        return _FUNCTIONS[function](*arguments, **options)

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Traced]:
        return (self[i] for i in range(len(self)))

    def __format__(self, style: str) -> str:
        return format(self.array if self.ndim else self.array.item(), style)

    def __bool__(self) -> bool:
        return self.item().any()

    def all_between(self, low: float, high: float) -> bool:
        whole = self.ravel()
        return bool(_step(loops.all_between, whole.size, address_of(whole.array), low, high))

    def all(self) -> bool:
        """For truth values alone."""
        return self.all_between(0.5, 1.5)

    def any(self) -> bool:
        return not self.all_between(-5e-324, 5e-324)

    def _places(self) -> Array:
        """Return where each entry lies in the memory."""
        start = (address_of(self.array) - address_of(self.memory.doubles)) // 8
        return as_strided(
            np.arange(len(self.memory.doubles))[start:], self.shape, self.array.strides
        )

    def rearranged(self, function: Callable[[Array], Array]) -> Traced:
        """Return the result of a function that only picks entries."""
        places = active.recording.keep(np.array(function(self._places()), order="C"))
        out, source = empty(places.shape), address_of(self.memory.doubles)
        _step(loops.move, out.size, address_of(out.array), source, address_of(places), True)
        return out

    def __getitem__(self, index: Any) -> Traced:
        if _is_basic(index) and isinstance(view := self.array[index], np.ndarray):
            return self.view_as(view)
        if _is_basic(index):
            return self.view_as(self.array[(*np.index_exp[index], ...)]).copy()
        return self.rearranged(lambda places: places[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        if _is_basic(index):
            parts = np.index_exp[index]
            out = self.view_as(self.array[parts if ... in parts else (*parts, ...)])
            if not (isinstance(value, Traced) and _same_view(out.array, value.array)):
                _elementwise(np.positive, [value], out)
            return
        places = active.recording.keep(np.array(self._places()[index], order="C"))
        ready = isinstance(value, Traced) and value.memory is not self.memory
        if not (ready and value.shape == places.shape and value.flags.c_contiguous):
            value = _elementwise(np.positive, [value], empty(places.shape))
        addresses = map(address_of, (self.memory.doubles, value.array, places))
        _step(loops.move, places.size, *addresses, False)

    def item(self) -> Traced:
        view = self.array.reshape(())
        view.flags.writeable = False
        return self.view_as(view)

    def copy(self) -> Traced:
        return _elementwise(np.positive, [self])

    def reshape(self, *shape: Any) -> Traced:
        view = self.array.reshape(*shape)
        if view.size and not np.may_share_memory(view, self.array):
            return self.copy().reshape(*shape)
        return self.view_as(view)

    def ravel(self) -> Traced:
        return (self if self.flags.c_contiguous else self.copy()).reshape(-1)

    def swapaxes(self, *axes: int) -> Traced:
        return self.view_as(self.array.swapaxes(*axes))

    def take(self, *arguments: Any, **options: Any) -> Traced:
        return self.rearranged(lambda places: places.take(*arguments, **options))

    def repeat(self, count: Any) -> Traced:
        return self.rearranged(lambda places: places.repeat(count))

    def sum(self, axis: Any = None, keepdims: bool = False) -> Traced:
        axes = normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        return _sum_of_products(self, 1.0, axes, keepdims)

    def min(self, sign: float = 1.0) -> Traced:
        if self.size == 1:
            return self.item()
        whole, out = self.ravel(), empty(())
        _step(loops.least, self.size, address_of(whole.array), sign, address_of(out.array))
        return out

    def max(self) -> Traced:
        return self.min(-1.0)

    def mean(self) -> Traced:
        return self.sum() / self.size


def _concatenate(arrays: Any, axis: int = 0) -> Traced:
    shape, start = list(arrays[0].shape), 0
    shape[axis] = sum(each.shape[axis] for each in arrays)
    out = empty(shape)
    for each in arrays:
        out[(slice(None),) * axis + (slice(start, start := start + each.shape[axis]),)] = each
    return out


def _picking(function: Any, array: Traced, *arguments: Any) -> Traced:
    return array.rearranged(lambda places: function(places, *arguments))


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.all: Traced.all,
    np.any: Traced.any,
    np.sum: Traced.sum,
    np.ndim: lambda array: array.ndim,
    np.vdot: lambda a, b: _sum_of_products(a, b, tuple(range(a.ndim))),
    np.moveaxis: lambda array, *axes: array.view_as(np.moveaxis(array.array, *axes)),
    np.einsum: _einsum,
    np.where: _where,
    np.concatenate: _concatenate,
    np.vstack: _concatenate,
    np.hstack: lambda arrays: _concatenate(arrays, min(arrays[0].ndim - 1, 1)),
    np.tile: partial(_picking, np.tile),
    np.diagonal: lambda array: array.view_as(array.array.diagonal()),
    np.broadcast_to: lambda array, shape: array.view_as(np.broadcast_to(array.array, shape)),
    np.empty_like: lambda like, shape=None: empty(like.shape if shape is None else shape),
    np.zeros_like: lambda like, shape=None: full(like.shape if shape is None else shape, 0.0),
}
