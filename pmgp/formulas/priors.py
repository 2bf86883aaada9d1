"""The hyperparameters of an additive model: each has a default prior that the user may replace."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping

import pymc as pm
from pymc.distributions.shape_utils import change_dist_size
from pymc.printing import str_for_dist
from pytensor.tensor import TensorVariable

from pmgp.graphs.evaluator import is_random

type Value = float | TensorVariable


class Priors:
    """Adds each variable to the model in context, and notes its prior in `shown`."""

    def __init__(self, given: Mapping[str, Value]) -> None:
        self.given, self.shown = given, dict[str, str]()

    def fixed(self, name: str, value: float) -> Value:
        """Return a hyperparameter that is by default a number."""
        if (name := valid_name(name)) in self.given:
            return self._replaced(name)
        self.shown[name] = f"{value:.4g}"
        return value

    def random(self, name: str, kind: type[pm.Distribution], **parameters: Value) -> Value:
        if (name := valid_name(name)) in self.given:
            return self._replaced(name)
        shown = (f"{key}={value:.4g}" for key, value in parameters.items())
        self.shown[name] = f"{kind.__name__}({', '.join(shown)})"
        return kind(name, **parameters)

    def spread(self, name: str, scale: float) -> Value:
        """Return an sd that is probably under `scale`, but may be several times as large."""
        return self.random(name, pm.HalfStudentT, nu=3, sigma=scale)

    def amplitude(self, name: str, scale: float) -> Value:
        """Return a smooth's sd. A spike at 0 flattens it, and a long tail lets it be wiggly."""
        if (name := valid_name(name)) in self.given:
            return self._replaced(name)
        self.shown[name] = f"{scale:.4g} × HalfCauchy(beta=1)²"
        return pm.Deterministic(name, scale * pm.HalfCauchy(f"{name}_root", 1.0) ** 2)

    def _replaced(self, name: str) -> Value:
        value, model = self.given[name], pm.modelcontext(None)
        if isinstance(value, TensorVariable) and is_random(value) and value.name is None:
            # A copy, so that one distribution may stand for several priors.
            value = model.register_rv(change_dist_size(value, ()), name)
        is_drawn = isinstance(value, TensorVariable) and is_random(value)
        self.shown[name] = str_for_dist(value).rpartition(" ~ ")[2] if is_drawn else str(value)
        return value


def valid_name(name: str) -> str:
    """Return a name that both PyMC and NetCDF can hold."""
    return name.replace("/", "_").replace("::", "_").strip(":")


def check_given(given: Mapping[str, Value], defaults: Mapping[str, str]) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f'priors is {given!r}. Pass a dict, such as {{"sigma": 0.5}}.')
    if unknown := [name for name in given if name not in defaults]:
        raise ValueError(f"priors has {unknown[0]!r}. Use some of {list(defaults)}.")
    for name, value in given.items():
        is_signed = name == "Intercept_mean" or "_corr" in name
        is_number = isinstance(value, numbers.Real) and math.isfinite(value)
        is_scalar = isinstance(value, TensorVariable) and value.ndim == 0
        if not (is_scalar or (is_number and (is_signed or value >= 0))):
            raise ValueError(
                f"priors[{name!r}] is {value!r}. Pass one number{' of 0 or more' * (not is_signed)}"
                ", a scalar distribution such as pm.HalfNormal.dist(1), or a variable of the model."
            )
