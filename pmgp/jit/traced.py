"""An array whose NumPy operations become steps of the active recording.

Only what is listed here can be recorded, and anything else raises `NotRecordable`. Each operation
also runs in NumPy on the present values. That raises NumPy's own errors, and gives the shape and
the dtype that the recorded result must have.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import as_strided

from pmgp.jit import array_loops as loops
from pmgp.jit import fortran
from pmgp.jit.addresses import address_of
from pmgp.jit.compiled import Compiled, active
from pmgp.jit.recording import NotRecordable, Varying

Array = np.ndarray
type Operand = Traced | Array | float
type Shape = int | Sequence[int]

# A loop is at least this long if any axis is. A product with a shorter side is not worth BLAS,
# unless it reads a wide matrix that is too large for the cache, which the loop would do repeatedly.
_SHORT, _THIN, _WIDE, _CACHED = 8, 4, 16, 2**15
_LONGEST_STACK, _HIGHEST_POWER = 64, 16


def empty(shape: Shape) -> Traced:
    return Traced(*active.recording.allocate(tuple(map(int, np.atleast_1d(shape)))))


def full(shape: Shape, value: float) -> Traced:
    out = empty(shape)
    active.recording.run(loops.fill, address_of(out.array), out.size, float(value))
    return out


def present(value: Any) -> Any:
    """Return what `value`, or each item of a list or tuple, would now be in NumPy."""
    if isinstance(value, Traced):
        array = value._array.astype(value.dtype, copy=False)
        return array[()] if isinstance(value, _Scalar) else array
    return type(value)(map(present, value)) if type(value) in (list, tuple) else value


def _is_boolean(value: Operand) -> bool:
    return (value if isinstance(value, Traced) else np.asarray(value)).dtype == bool


def _doubles(value: Operand) -> Array:
    """Return the memory from which steps read an operand."""
    if isinstance(value, Traced):
        return value.array
    array = np.asanyarray(value)
    if array.dtype != float and array.dtype.kind not in "biu":
        raise NotRecordable(f"An operand holds {array.dtype}.")
    return active.recording.constant(array.astype(float, copy=False))


def _for_each_entry(loop: Compiled, *arrays: Array) -> None:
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
    for index in np.ndindex(*(size for size, _ in outer)) if arrays[0].size else ():
        starts = (
            address_of(array)
            + 8 * sum(i * axis[1][k] for i, axis in zip(index, outer, strict=True))
            for k, array in enumerate(arrays)
        )
        active.recording.run(loop, rows, count, *zip(starts, between, along, strict=True))


def _elementwise(ufunc: np.ufunc, *operands: Operand, out: Traced | None = None) -> Traced:
    arrays = [_doubles(each) for each in operands]
    if ufunc in (np.add, np.multiply) and arrays[0].size < arrays[1].size:
        arrays.reverse()
    shape = np.broadcast_shapes(*(each.shape for each in arrays))
    if out is None:
        out = empty(shape)
    elif np.broadcast_shapes(shape, out.shape) != out.shape:
        raise NotRecordable("The output has another shape than the result.")
    elif any(np.may_share_memory(out.array, x) and not _same_view(out.array, x) for x in arrays):
        return _copy(_elementwise(ufunc, *operands), out=out)
    _for_each_entry(loops.elementwise(ufunc), out.array, *arrays)
    return out


_copy = partial(_elementwise, np.positive)


def _same_view(a: Array, b: Array) -> bool:
    return (address_of(a), a.shape, a.strides) == (address_of(b), b.shape, b.strides)


def _power(base: Operand, exponent: Operand) -> Traced:
    if type(exponent) is int and 1 < exponent <= _HIGHEST_POWER:
        return _elementwise(np.multiply, _power(base, exponent - 1) if exponent > 2 else base, base)
    if type(exponent) is float and exponent == 0.5:
        return _elementwise(np.sqrt, base)
    return _elementwise(np.power, base, exponent)


def _where(condition: Operand, a: Operand, b: Operand) -> Traced:
    arrays = [_doubles(each) for each in (condition, a, b)]
    out = empty(np.broadcast_shapes(*(each.shape for each in arrays)))
    _for_each_entry(loops.select, out.array, *arrays)
    return out


def _sum_of_products(a: Operand, b: Operand, axes: Sequence[int], keepdims: bool = False) -> Traced:
    left, right = sorted((_doubles(a), _doubles(b)), key=lambda each: -each.size)
    shape = np.broadcast_shapes(left.shape, right.shape)
    out = full([1 if i in axes else size for i, size in enumerate(shape)], 0.0)
    _for_each_entry(loops.add_products, out.array, left, right)
    return out if keepdims else out.view_as(out.array.squeeze(tuple(axes)))


def _sum(array: Traced, axis: Shape | None = None, *, keepdims: bool = False) -> Traced:
    axes = normalize_axis_tuple(range(array.ndim) if axis is None else axis, array.ndim)
    return _sum_of_products(array, 1.0, axes, keepdims)


def _extreme(sign: float, array: Traced) -> Traced:
    """Return the least entry, or with a `sign` of −1 the greatest."""
    if array.size == 1:
        return array.item()
    whole, out = array.in_c_order(), empty(())
    addresses = address_of(whole.array), address_of(out.array)
    active.recording.run(loops.least, array.size, sign, *addresses)
    return out


def _factors(a: Any, b: Any) -> tuple[Any, Any]:
    """Return the two factors of a sum of products as arrays."""
    a, b = (each if isinstance(each, Traced) else np.asanyarray(each) for each in (a, b))
    if np.result_type(a.dtype, b.dtype).kind != "f":
        raise NotRecordable("A sum of products is not of doubles.")
    a, b = (each if isinstance(each, Traced) else _doubles(each) for each in (a, b))
    return a, b


def _einsum(subscripts: str, a: Operand, b: Operand) -> Traced:
    """Take two operands, whose subscripts are in alphabetical order."""
    given, _, kept = subscripts.partition("->")
    letters = sorted(set(given) - {","})
    in_order = all(list(each) == sorted(set(each)) for each in (*given.split(","), kept))
    if not (in_order and "".join(letters).isalpha()):
        raise NotRecordable(f"einsum({subscripts!r})")
    a, b = (
        each[tuple(slice(None) if x in own else None for x in letters)]
        for each, own in zip(_factors(a, b), given.split(","), strict=True)
    )
    return _sum_of_products(a, b, [i for i, x in enumerate(letters) if x not in kept])


def _vdot(a: Any, b: Any) -> Traced:
    a, b = _factors(a, b)
    if a.shape != b.shape:
        raise NotRecordable("vdot was given two shapes.")
    return _sum_of_products(a, b, range(a.ndim))


def _matmul(a: Any, b: Any) -> Traced:
    a, b = _factors(a, b)
    if b.ndim == 1:
        return _sum_of_products(a, b, [a.ndim - 1])
    if a.ndim == 1:
        return _sum_of_products(a[:, None], b, [b.ndim - 2])
    if a.ndim == 2 and b.ndim == 3 and 0 < len(b) <= _LONGEST_STACK:
        return _concatenate([_matmul(a, each)[None] for each in b])
    is_large = any(x.size > _CACHED and min(x.shape) >= _WIDE for x in (a, b))
    if max(a.ndim, b.ndim) > 2 or min(*a.shape, *b.shape) <= (1 if is_large else _THIN):
        return _sum_of_products(a[..., None], b[..., None, :, :], [max(a.ndim, b.ndim) - 1])
    a, b = (Traced(x.array, x.memory) if isinstance(x, Traced) else x for x in (a, b))
    out = empty((len(a), b.shape[1]))
    if isinstance(a, Traced) and isinstance(b, Traced) and _same_view(a.array, b.array.T):
        fortran.upper_gram(a, out)
        rows, columns = np.indices(out.shape)
        return out[np.minimum(rows, columns), np.maximum(rows, columns)]
    fortran.product(a, b, out)
    return out


def _concatenate(arrays: Sequence[Any], axis: int = 0) -> Traced:
    shapes = [np.shape(each) for each in arrays]
    if axis is None or len(set(map(len, shapes))) > 1 or not shapes[0]:
        raise NotRecordable("The arrays would first have to be reshaped.")
    shape, start, axis = list(shapes[0]), 0, normalize_axis_index(axis, len(shapes[0]))
    shape[axis] = sum(each[axis] for each in shapes)
    out = empty(shape)
    for each, own in zip(arrays, shapes, strict=True):
        _copy(each, out=out[(slice(None),) * axis + (slice(start, start := start + own[axis]),)])
    return out


_signature = cache(inspect.signature)


def _record(function: Any, recorded: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Return `recorded`'s result, as the kind of value that NumPy's `function` returns."""
    try:
        _signature(recorded).bind(*arguments, **options)
    except TypeError:
        raise NotRecordable(f"{function.__name__} was given other arguments.") from None
    with np.errstate(all="ignore"):
        expected = function(*present(arguments), **options)
    if expected.dtype not in (float, bool):
        raise NotRecordable(f"{function.__name__} gives {expected.dtype}.")
    result = recorded(*arguments, **options)
    if result.shape != expected.shape:
        raise NotRecordable(f"{function.__name__} gives another shape.")
    if not isinstance(result, Traced):
        return result
    if expected.ndim > 1 and options.get("order") != "C":
        operands = (
            x for each in arguments for x in (each if type(each) in (list, tuple) else [each])
        )
        result.memory.has_numpy_layout = expected.flags.c_contiguous and all(
            each.has_numpy_layout for each in operands if isinstance(each, Traced)
        )
    kind = _Scalar if isinstance(expected, np.generic) else Traced
    return kind(result.array, result.memory, expected.dtype)


def _is_basic(index: Any) -> bool:
    """Whether NumPy takes this index without copying."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(
        x is None or x is ... or type(x) in (int, slice) or isinstance(x, np.integer) for x in parts
    )


def _as_method(function: Any) -> Callable[..., Any]:
    return lambda self, *arguments, **options: function(self, *arguments, **options)


class Traced(Varying, NDArrayOperatorsMixin):
    """An array of varying values, each of whose NumPy operations is recorded.

    It is no `ndarray`, so NumPy cannot take its present values for a constant.
    """

    shape = property(lambda self: self._array.shape)
    ndim = property(lambda self: self._array.ndim)
    size = property(lambda self: self._array.size)
    flags = property(lambda self: self._array.flags)
    T = property(lambda self: self.view_as(self.array.T))

    all, any, max, mean, min, repeat, sum, swapaxes, take = map(
        _as_method,
        (np.all, np.any, np.max, np.mean, np.min, np.repeat, np.sum, np.swapaxes, np.take),
    )

    def _as_constant(self, *_: Any, **__: Any) -> NoReturn:
        raise NotRecordable("A varying value was taken for a constant.")

    __array__ = __float__ = __int__ = __index__ = __complex__ = __round__ = _as_constant
    __hash__ = __reduce_ex__ = __contains__ = _as_constant

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and (hasattr(np.ndarray, name) or hasattr(np.float64, name)):
            raise NotRecordable(f"An array's {name} is not known.")
        raise AttributeError(name)

    def view_as(self, array: Array) -> Traced:
        return Traced(array, self.memory, self.dtype)

    @property
    def has_numpy_layout(self) -> bool:
        return self.memory.has_numpy_layout or self.size in (0, 1, *self.shape)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        out, *others = options.pop("out", [None])
        if method != "__call__" or options or others or ufunc not in _UFUNCS:
            raise NotRecordable(f"{ufunc.__name__}.{method} with these options is not known.")
        if out is None:
            return _record(ufunc, _UFUNCS[ufunc], *inputs)
        if not (isinstance(out, Traced) and out.is_writable):
            raise NotRecordable("The output is a constant, or read-only.")
        varies = any(isinstance(each, Traced) for each in inputs)
        if varies and ufunc in loops.UFUNCS and not any(map(_is_boolean, (out, *inputs))):
            return _elementwise(ufunc, *inputs, out=out)
        result = ufunc(*inputs)
        if np.ndim(result) > out.ndim:
            raise NotRecordable("The output has another shape than the result.")
        out[...] = result
        return out

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        if function in (np.ndim, np.shape, np.size) and arguments:
            return function(self._array, *arguments[1:], **options)
        if function in _VIEWS and arguments and arguments[0] is self:
            return self.view_as(function(self.array, *arguments[1:], **options))
        if function is np.einsum and len(arguments) == 2 and arguments[0] == "kii->ki":
            return self.view_as(np.einsum(arguments[0], self.array, **options))
        if function not in _FUNCTIONS or not arguments:
            raise NotRecordable(f"{function.__name__} is not known.")
        return _record(function, _FUNCTIONS[function], *arguments, **options)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Traced]:
        return (self[i] for i in range(len(self)))

    def __format__(self, style: str) -> str:
        # An error that reaches the user is raised again by NumPy, with the values in it.
        return "a varying value"

    def __bool__(self) -> bool:
        bool(self.array)  # NumPy's error, unless there is one entry.
        return not self.all_between(-5e-324, 5e-324)

    def all_between(self, low: float, high: float) -> bool:
        """Add a guard on whether low < x < high throughout."""
        whole = self.in_c_order()
        start = address_of(whole.array)
        return bool(active.recording.run(loops.all_between, self.size, start, low, high))

    def _places(self) -> Array:
        """Return where each entry lies in the memory."""
        start = (address_of(self.array) - address_of(self.memory.doubles)) // 8
        every = np.arange(len(self.memory.doubles))
        return as_strided(every[start:], self.shape, self.array.strides)

    def gathered(self, function: Callable[..., Array], *arguments: Any, **options: Any) -> Traced:
        """Return the result of a NumPy function that only picks entries."""
        picked = function(self._places(), *arguments, **options)
        places = active.recording.keep(np.array(picked, order="C"))
        out, source = empty(places.shape), address_of(self.memory.doubles)
        active.recording.run(
            loops.move, out.size, address_of(out.array), source, address_of(places), True
        )
        return out

    def __getitem__(self, index: Any) -> Traced:
        if not _is_basic(index):
            return _record(lambda x: x[index], partial(_pick, index=index), self)
        if isinstance(view := self.array[index], np.ndarray):
            return self.view_as(view)
        return self.view_as(self.array[(*np.index_exp[index], ...)]).item()

    def __setitem__(self, index: Any, value: Operand) -> None:
        if not self.is_writable or (_is_boolean(self) and not _is_boolean(value)):
            raise NotRecordable("The array is read-only, or would round what is written.")
        if _is_basic(index):
            parts = np.index_exp[index]
            out = self.view_as(self.array[parts if ... in parts else (*parts, ...)])
            if not (isinstance(value, Traced) and _same_view(out.array, value.array)):
                _copy(value, out=out)
            return
        places = active.recording.keep(np.array(self._places()[index], order="C"))
        if not (
            isinstance(value, Traced)
            and value.memory is not self.memory
            and value.shape == places.shape
            and value.flags.c_contiguous
        ):
            value = _copy(value, out=empty(places.shape))
        addresses = map(address_of, (self.memory.doubles, value.array, places))
        active.recording.run(loops.move, places.size, *addresses, False)

    def item(self, *index: int) -> Traced:
        if index:
            raise NotRecordable("item was given an index.")
        own = self if self.memory.is_read_only else self.copy()
        return _Scalar(own.array.reshape(()), own.memory, self.dtype)

    def copy(self, order: str = "C") -> Traced:
        if order != "C":
            raise NotRecordable("A copy is in C order.")
        out = _copy(self)
        return type(self)(out.array, out.memory, self.dtype)

    def astype(self, dtype: Any, *, copy: bool = True) -> Traced:
        if np.dtype(dtype) not in (float, self.dtype):
            raise NotRecordable(f"Varying values were cast to {dtype}.")
        if np.dtype(dtype) == self.dtype and not copy:
            return self
        if copy:
            return _record(lambda x: x.astype(dtype), _copy, self)
        # NumPy would copy. Sharing the memory is the same for as long as nothing writes to it.
        self.memory.is_read_only = True
        return type(self)(self.array, self.memory)

    def in_c_order(self) -> Traced:
        return self if self.flags.c_contiguous else self.copy()

    def reshape(self, *shape: Any, **options: Any) -> Traced:
        if options:
            raise NotRecordable("A reshape is in C order.")
        view = self.array.reshape(*shape)
        if view.size and not np.may_share_memory(view, self.array):
            return self._reshaped(self.copy(), view.shape)
        return self._reshaped(self, view.shape)

    def ravel(self, *order: str, **options: Any) -> Traced:
        if order or options:
            raise NotRecordable("A reshape is in C order.")
        return self._reshaped(self.in_c_order(), (self.size,))

    def _reshaped(self, source: Traced, shape: tuple[int, ...]) -> Traced:
        if not self.has_numpy_layout:
            # NumPy may copy where this is a view, or the reverse. Only a write could tell.
            self.memory.is_read_only = source.memory.is_read_only = True
        return source.view_as(source.array.reshape(shape))


class _Scalar(Traced):
    """Like a float it never changes, so `x += 1` binds the name to a new one."""

    __iadd__, __isub__, __imul__ = Traced.__add__, Traced.__sub__, Traced.__mul__
    __itruediv__, __ipow__ = Traced.__truediv__, Traced.__pow__
    __iand__, __ior__ = Traced.__and__, Traced.__or__

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.memory.is_read_only = True


def _pick(array: Traced, index: Any) -> Traced:
    return array.gathered(lambda places: places[index])


def _add(a: Operand, b: Operand) -> Traced:
    return _elementwise(np.maximum if _is_boolean(a) and _is_boolean(b) else np.add, a, b)


def _like(value: float | None, like: Traced, *, shape: Any = None, order: str = "K") -> Traced:
    shape = like.shape if shape is None else shape
    return empty(shape) if value is None else full(shape, value)


def _all(array: Traced) -> np.bool_:
    return np.bool_((array if array.dtype == bool else array != 0.0).all_between(0.5, 1.5))


# Each loop is compiled once for each machine, so some ufuncs share those of others.
_UFUNCS: dict[np.ufunc, Callable[..., Traced]] = {
    **{ufunc: partial(_elementwise, ufunc) for ufunc in loops.UFUNCS},
    np.add: _add,
    np.power: _power,
    np.matmul: _matmul,
    np.negative: lambda a: _elementwise(np.multiply, a, -1.0),
    np.square: lambda a: _elementwise(np.multiply, a, a),
    np.less: lambda a, b: _elementwise(np.greater, b, a),
    np.less_equal: lambda a, b: _elementwise(np.greater_equal, b, a),
    np.not_equal: lambda a, b: _elementwise(np.equal, _elementwise(np.equal, a, b), 0.0),
    np.invert: lambda a: _elementwise(np.equal, a, 0.0),
    np.bitwise_and: partial(_elementwise, np.multiply),
    np.bitwise_or: partial(_elementwise, np.maximum),
}
_VIEWS = np.broadcast_to, np.diagonal, np.moveaxis, np.swapaxes
_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.all: _all,
    np.any: lambda array: np.bool_(not array.all_between(-5e-324, 5e-324)),
    np.sum: _sum,
    np.mean: lambda array: _elementwise(np.divide, _sum(array), array.size),
    np.min: partial(_extreme, 1.0),
    np.max: partial(_extreme, -1.0),
    np.vdot: _vdot,
    np.einsum: _einsum,
    np.where: _where,
    np.concatenate: _concatenate,
    np.vstack: lambda arrays: _concatenate(arrays),
    np.hstack: lambda arrays: _concatenate(arrays, min(np.ndim(arrays[0]) - 1, 1)),
    np.take: lambda array, indices, axis=None: array.gathered(np.take, indices, axis),
    np.repeat: lambda array, repeats, axis=None: array.gathered(np.repeat, repeats, axis),
    np.tile: lambda array, reps: array.gathered(np.tile, reps),
    np.empty_like: partial(_like, None),
    np.zeros_like: partial(_like, 0.0),
}
