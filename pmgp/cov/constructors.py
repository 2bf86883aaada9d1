"""Gives each kernel as the arguments of its public constructor, and builds it from those."""

from __future__ import annotations

import inspect
from typing import Any

from pymc.gp.cov import BaseCovariance
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.scalar.basic import Switch
from pytensor.tensor import TensorVariable

from pmgp import cov
from pmgp.cov._factor import HeldConstant
from pmgp.cov.by_group import SizedByGroup
from pmgp.cov.feature_map import FeatureMap, NumpyFeatures
from pmgp.cov.function import FunctionKernel
from pmgp.cov.matern import MaternOp

_BASES = (cov.FiniteFeatures, cov.Composite, cov.KernelCheck)
_PUBLIC = [getattr(cov, name) for name in cov.__all__]
_CONSTRUCTORS: dict[type, Any] = {
    FunctionKernel: cov.from_function,
    **{each: each for each in _PUBLIC if isinstance(each, type) and each not in _BASES},
}
# What the constructors work out from their arguments.
_DERIVED = {"_factor", "_map", "_widths", "_frequencies", "_density", "_pair", "_value", "places"}
_DERIVED |= {"_pieces"}
# The labels that a ByGroup learns from its vectors, which may be tensors.
_LABELS = ("indexes", "coordinates")


def constructor_of(kernel: BaseCovariance) -> Any:
    """Return the public class or function that made a kernel or its base, if it is pmgp's."""
    return _CONSTRUCTORS.get(_base_of(kernel))


def _base_of(kernel: BaseCovariance) -> Any:
    return next((each for each in type(kernel).__mro__ if each in _CONSTRUCTORS), None)


def is_subclassed(kernel: BaseCovariance) -> bool:
    return type(kernel) not in (*_CONSTRUCTORS, SizedByGroup)


def arguments_of(kernel: BaseCovariance) -> dict[str, Any]:
    """Return the arguments that build a kernel again. Most are attributes of the same names."""
    constructor, held = constructor_of(kernel), vars(kernel)
    names = inspect.signature(_base_of(kernel).__init__).parameters
    arguments = {name: held[name] for name in names if name in held}
    if constructor is cov.Features:
        arguments |= _weight_prior(kernel._factor)
    elif constructor is cov.Mercer:
        arguments["basis"] = kernel.phi
    elif constructor is cov.ByGroup:
        arguments |= {name: held.get(name, {}) for name in _LABELS}
    return arguments


def _weight_prior(factor: TensorVariable) -> dict[str, TensorVariable]:
    if factor.ndim == 2:
        return {"chol": factor}
    # `safe_sqrt` starts by comparing the variances with zero.
    assert isinstance(factor.owner.op.scalar_op, Switch)
    return {"weight_cov": factor.owner.inputs[0].owner.inputs[0]}


def attributes_of(kernel: BaseCovariance, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return what a user's subclass holds beyond its base's arguments."""
    held = vars(kernel) if is_subclassed(kernel) else {}
    return {name: held[name] for name in held if name not in arguments and name not in _DERIVED}


def blank(kind: Any, has_input_dim: bool) -> Any:
    """Return an uninitialised kernel for `fill`. `kind` is its constructor or a subclass."""
    if kind is cov.ByGroup and has_input_dim:
        kind = SizedByGroup
    return object.__new__(FunctionKernel if kind is cov.from_function else kind)


def fill(kernel: BaseCovariance, arguments: dict[str, Any], attributes: dict[str, Any]) -> None:
    """Run the constructor of pmgp's kernel, not that of a subclass, whose arguments are lost."""
    held = vars(kernel)
    held.update(attributes)
    _base_of(kernel).__init__(kernel, **{k: v for k, v in arguments.items() if k not in _LABELS})
    # The tensors were converted once already. Twice would hide that this is the user's kernel.
    kept = {k: v for k, v in arguments.items() if isinstance(v, Variable) or k in _LABELS}
    held.update({k: v for k, v in kept.items() if k in held}, **attributes)


def op_arguments(op: Op) -> tuple[str, tuple[Any, ...]] | None:
    """Return a lasting name for an Op in a kernel's matrix, with the arguments for `make_op`."""
    if isinstance(op, NumpyFeatures):
        own = op.feature_map
        return "numpy_features", (own.name, own.function, own.width)
    name = {MaternOp: "matern", HeldConstant: "held_constant"}.get(type(op))
    return None if name is None else (name, ())


def make_op(name: str, *arguments: Any) -> Op:
    if name != "numpy_features":
        return {"matern": MaternOp, "held_constant": HeldConstant}[name]()
    # The function was tried when its kernel was made.
    feature_map = object.__new__(FeatureMap)
    feature_map.name, feature_map.function, feature_map.width = arguments
    feature_map.traceable = False
    return NumpyFeatures(feature_map)
