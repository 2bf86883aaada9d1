"""Private copies of users' kernels and functions, which later edits of theirs cannot reach."""

from __future__ import annotations

import copy
import dis
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pymc.gp.cov import BaseCovariance
from pymc.gp.mean import Mean
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs

_OBJECTS = (BaseCovariance, Mean)
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)


class Copies:
    """Copies kernels and means with their arrays, and functions with the names that they read.

    Tensors are not copied, since a model knows its variables by identity.
    """

    def __init__(self, earlier: Copies | None = None) -> None:
        # Each original is held, so that no other object can take its id.
        self._made: dict[int, tuple[Any, Any]] = dict(earlier._made) if earlier else {}

    def __getstate__(self) -> list[tuple[Any, Any]]:
        return [pair for pair in self._made.values() if isinstance(pair[0], _OBJECTS)]

    def __setstate__(self, pairs: list[tuple[Any, Any]]) -> None:
        self._made = {id(pair[0]): pair for pair in pairs}

    def find(self, original: Any) -> Any:
        """Return the copy of `original`, or itself if there is none."""
        return self._made.get(id(original), (None, original))[1]

    def constants(self) -> list[Constant]:
        """Return the constants in the tensors met so far. Each may be a view of a user's array."""
        tensors = [each for each, _ in self._made.values() if isinstance(each, Variable)]
        return [
            each
            for each in graph_inputs(tensors)
            if isinstance(each, Constant) and isinstance(each.data, np.ndarray)
        ]

    def of(self, value: Any) -> Any:
        if id(value) not in self._made:
            self._keep(value, self._copy(value))
        return self.find(value)

    def _keep(self, original: Any, made: Any) -> Any:
        if made is not original or isinstance(original, Variable):
            self._made[id(original)] = original, made
        return made

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, np.ndarray | pd.Series | pd.DataFrame | xr.DataArray):
            return value.copy()
        if kind is tuple:
            return tuple(map(self.of, value))
        if kind is list:
            made = self._keep(value, [])
            made.extend(map(self.of, value))
            return made
        if kind is dict:
            made = self._keep(value, {})
            made.update({key: self.of(each) for key, each in value.items()})
            return made
        if kind is partial:
            return partial(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        if kind is MethodType:
            return MethodType(value.__func__, self.of(value.__self__))
        if kind is FunctionType and not value.__code__.co_filename.startswith(_LIBRARIES):
            return self._function(value)
        if isinstance(value, _OBJECTS) or kind.__module__.startswith("pmgp.cov"):
            made = self._keep(value, copy.copy(value))
            vars(made).update({name: self.of(each) for name, each in vars(value).items()})
            return made
        return value

    def _function(self, function: Any) -> FunctionType:
        code, scope = function.__code__, function.__globals__
        names = {name: scope[name] for name in ("__builtins__", "__name__") if name in scope}
        cells = tuple(CellType() for _ in code.co_freevars)
        made = self._keep(function, FunctionType(code, names, function.__name__, None, cells))
        names |= {name: self.of(scope[name]) for name in _names_in(code) if name in scope}
        for cell, old in zip(cells, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The name has no value yet.
                cell.cell_contents = self.of(old.cell_contents)
        made.__defaults__ = self.of(function.__defaults__)
        made.__kwdefaults__ = self.of(function.__kwdefaults__)
        vars(made).update(vars(function))
        return made


def _names_in(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
