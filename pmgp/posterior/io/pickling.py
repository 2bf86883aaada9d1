"""Pickles a record so that nothing in it is private to pmgp.

Public names go by their public paths, and pmgp's kernels as their constructors' arguments. Graphs
end at their random variables. Anything else of pmgp's is refused.
"""

from __future__ import annotations

import importlib
import io
import pickle
import pkgutil
from collections.abc import Mapping
from functools import cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
from pymc.gp.cov import BaseCovariance
from pymc.gp.gp import Base
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.graph.utils import Scratchpad
from pytensor.tensor import TensorType

from pmgp.cov import constructors
from pmgp.graphs.evaluator import is_random, unmasked
from pmgp.graphs.interpreter import known_shape
from pmgp.likelihoods.latent_values import marker_of
from pmgp.posterior.io.variables import data_variable, random_variable

Array = np.ndarray

ENTRY_POINT = "pmgp", "unpickle"
PUBLIC_MODULES = ("pmgp", "pmgp.cov", "pmgp.theory")
# The words are part of the format. The functions behind them are free to change.
_STEPS: dict[str, Any] = {
    "random_variable": random_variable,
    "data_variable": data_variable,
    "kernel": constructors.blank,
    "arguments": constructors.fill,
    "op": constructors.make_op,
}
_WORDS = {id(step): word for word, step in _STEPS.items()}


@cache
def public_paths() -> dict[Any, str]:
    """Return the path of each public class and function, such as "pmgp.cov:Matern"."""
    return {
        getattr(module, name): f"{module.__name__}:{name}"
        for module in map(importlib.import_module, PUBLIC_MODULES)
        for name in module.__all__
    }


def is_ours(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "pmgp"


class PublicPickler(cloudpickle.Pickler):
    """Pickles one record, whose "draws" give the variables the values that they were fitted at."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.record, self.buffer, self.has_code = record, io.BytesIO(), False
        super().__init__(self.buffer, protocol=5)
        draws = record["draws"]
        self.fixed = dict(draws["fixed"])
        self.first = self.fixed | {variable: values[0] for variable, values in draws["drawn"]}
        # A likelihood is kept as it is, to draw from. It holds none of the model's variables.
        outcome = (record["data"].get("link") or {}).get("outcome")
        self.whole = set(ancestors([outcome["distribution"]] if outcome else []))

    def dumps(self) -> bytes:
        self.dump(self.record)
        return self.buffer.getvalue()

    def persistent_id(self, obj: Any) -> str | None:
        return _WORDS.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType) and is_ours(obj.__module__):
            return _by_public_path(obj)
        if isinstance(obj, ModuleType) and is_ours(obj.__name__):
            # cloudpickle lists any submodule that is spelt like a name in a user's function.
            name = obj.__name__ if obj.__name__ in PUBLIC_MODULES else "pmgp"
            return importlib.import_module, (name,)
        if isinstance(obj, MethodType) and is_ours(obj.__module__) and obj.__name__[0] != "_":
            return getattr, (obj.__self__, obj.__name__)
        if isinstance(obj, Scratchpad):
            # It holds stack traces, with the paths of this machine.
            return Scratchpad, ()
        if isinstance(obj, Variable) and type(obj.type) is TensorType:
            return self._variable(obj)
        if constructors.constructor_of(obj):
            return _by_constructor(obj)
        if op := constructors.op_arguments(obj):
            return constructors.make_op, (op[0], *op[1])
        kind: type = type(obj)
        if issubclass(kind, Base) and kind in public_paths():
            names = "mean_func", "cov_func", "solver", "time_unit"
            return partial(kind, **{name: getattr(obj, name) for name in names}), ()
        reduced = super().reducer_override(obj)
        self.has_code |= isinstance(obj, FunctionType) and reduced is not NotImplemented
        return reduced

    def _variable(self, variable: Variable) -> Any:
        kind, name = variable.type, variable.name
        drawn = variable in self.first and marker_of(variable)
        if drawn or (is_random(variable) and variable not in self.whole):
            return random_variable, (kind, name, self._value_of(variable))
        if isinstance(variable, SharedVariable):
            value = self.fixed[variable] if variable in self.fixed else variable.get_value()
            return data_variable, (kind, name, unmasked(value) if np.ma.isMA(value) else value)
        if isinstance(variable, Constant):
            return type(variable), (kind, self.fixed.get(variable, variable.data), name)
        return NotImplemented

    def _value_of(self, variable: Variable) -> Array:
        """Return a value to try users' functions at. Only the shape matters if no draw is held."""
        if variable in self.first:
            return self.first[variable]
        shape = known_shape(variable) or (1,) * variable.ndim
        return np.full(shape, variable.dtype.startswith("float"), variable.dtype)


def _by_public_path(obj: Any) -> Any:
    if obj in public_paths():
        return pkgutil.resolve_name, (public_paths()[obj],)
    if (obj.__module__, obj.__qualname__) == ENTRY_POINT:
        return NotImplemented
    raise pickle.PicklingError(
        f"The posterior cannot be saved: its kernel or mean reaches {obj.__module__}."
        f"{obj.__qualname__}, which is internal to pmgp. Let your functions read only numbers, "
        "tensors and the names in pmgp's API reference."
    )


def _by_constructor(kernel: BaseCovariance) -> Any:
    subclassed = constructors.is_subclassed(kernel)
    kind = type(kernel) if subclassed else constructors.constructor_of(kernel)
    arguments = constructors.arguments_of(kernel)
    state = arguments, constructors.attributes_of(kernel, arguments)
    made = kind, hasattr(kernel, "input_dim")
    return constructors.blank, made, state, None, None, constructors.fill


class _Unpickler(pickle.Unpickler):
    def __init__(self, payload: bytes) -> None:
        super().__init__(io.BytesIO(payload))
        self.unfilled: list[tuple[Any, Any]] = []

    def persistent_load(self, word: str) -> Any:
        if word == "arguments":
            return lambda kernel, state: self.unfilled.append((kernel, state))
        return _STEPS[word]


def loads(payload: bytes) -> dict[str, Any]:
    unpickler = _Unpickler(payload)
    record = unpickler.load()
    # A constructor calls the user's function, which is whole only now. Inner kernels come first.
    for kernel, state in unpickler.unfilled:
        constructors.fill(kernel, *state)
    return record
