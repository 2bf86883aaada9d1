"""Finds a user's kernel or mean among those of a loaded posterior, where identity is lost."""

from __future__ import annotations

import dis
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
from pymc.gp.mean import Mean
from pytensor.graph.basic import Variable

from pmgp.cov import constructors
from pmgp.cov.group_means import GroupMeans
from pmgp.data.copies import Copies
from pmgp.graphs.evaluator import same_graphs


class LoadedCopies(Copies):
    """Matches by contents. Comparing graphs cannot, where a function is written in NumPy."""

    parts: Sequence[Any] = ()

    def find(self, original: Any) -> Any:
        found = {id(each): each for each in self.parts if _alike(each, original, {})}
        return next(iter(found.values())) if len(found) == 1 else original


def _alike(first: Any, second: Any, met: dict[tuple[int, int], Any]) -> bool:
    """Whether two objects have equal contents.

    `met` holds the pairs whose comparison has begun, since an object may refer to itself.
    """
    if first is second or (id(first), id(second)) in met:
        return True
    if isinstance(first, Variable) and isinstance(second, Variable):
        return same_graphs(first, second)
    # A class that was pickled by value is another object in another process.
    if type(first).__name__ != type(second).__name__ or isinstance(first, ModuleType):
        return False
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")
    if isinstance(first, pd.Series | pd.DataFrame | pd.Index):
        return first.equals(second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(
            _alike(first[k], second[k], met) for k in first
        )
    if isinstance(first, list | tuple):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(_alike(*pair, met) for pair in pairs)
    if (contents := _contents(first)) is None:
        return (first == second) is True or (np.isscalar(first) and bool(first == second))
    met[id(first), id(second)] = first, second
    return _alike(contents, _contents(second), met)


def _contents(value: Any) -> Any:
    """Return what decides how an object behaves, or None if it is to be compared whole."""
    if constructors.constructor_of(value):
        arguments = constructors.arguments_of(value)
        # A GP notes the coordinates on its own copy only.
        return arguments | {"coordinates": None}, constructors.attributes_of(value, arguments)
    if isinstance(value, FunctionType):
        scope, code = value.__globals__, value.__code__
        cells = list(value.__closure__ or ())
        read = {name: scope[name] for name in _names_in(code) if name in scope}
        return code, cells, read, value.__defaults__, value.__kwdefaults__
    if isinstance(value, CellType):
        with suppress(ValueError):  # The name has no value yet.
            return [value.cell_contents]
        return []
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, type):
        return (value.__name__,)
    if isinstance(value, GroupMeans):
        return value.groups, value.values
    # A mean may have no attributes. Other objects without any may keep their state elsewhere.
    return vars(value) if isinstance(value, Mean) else value.__getstate__() or None


def _names_in(code: CodeType) -> list[str]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*own, *(name for each in inner for name in _names_in(each))]
