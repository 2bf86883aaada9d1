"""Looks up a model's variables in a trace or a point: by name, and along their labels."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable

from pmgp.binding.regression import Regression
from pmgp.data.labels import dims_of, label_index
from pmgp.data.traces import SAMPLE_DIMS, in_model_order
from pmgp.graphs.evaluator import sources

Array = np.ndarray


def reads_data(variable: Variable) -> bool:
    return any(isinstance(each, SharedVariable) for each in sources([variable]))


def shaped(variable: Variable, values: Array, leading: int, name: str | None = None) -> Array:
    """Return `values` in the variable's dtype, or raise if they cannot be its values."""
    shape, expected = values.shape[leading:], variable.type.shape
    if np.prod(shape) == 1 and all(size in (1, None) for size in expected):
        shape = (1,) * variable.ndim
    if len(shape) != variable.ndim or any(
        e not in (None, s) for e, s in zip(expected, shape, strict=True)
    ):
        raise ValueError(
            f"source holds {name or variable.name} with shape {shape}, but the model's has shape "
            f"{expected}. Pass one value of it, or the whole result of pm.sample for this model."
        )
    is_data = name is not None or isinstance(variable, SharedVariable)
    if not is_data and not np.isfinite(values).all():
        raise ValueError(f"source holds NaN or infinity for {variable.name}. Remove those draws.")
    return values.reshape(values.shape[:leading] + shape).astype(variable.dtype, copy=False)


@dataclass(frozen=True)
class Recorded:
    """The draws and the data in a trace, looked up by the model's variables.

    Each look-up gives a copy. `name` is for the observations, whose tensor has another one.
    """

    regression: Regression
    draws: Mapping[Hashable, xr.DataArray]
    constants: Mapping[Any, Any]

    def _ordered(self, name: str, values: Any, is_data: bool = False) -> Array:
        model, likelihood = self.regression.model, self.regression.likelihood
        if model is None or name not in model.named_vars:
            return in_model_order(name, values, (), {}, not is_data)
        dims = dims_of(model, model.named_vars[name])
        bound = {} if likelihood is None else likelihood.coords
        coords, strict = {}, not is_data
        for dim in filter(None, dims):
            now = model.coords.get(dim)
            if now is not bound.get(dim, now) and now != bound[dim]:
                # pm.set_data has given it other labels, and the draws may be from before or after.
                strict = False
            elif now is not None and not self._follows_recorded_inputs(dim):
                coords[dim] = label_index(now)
        return in_model_order(name, values, dims, coords, strict)

    def _follows_recorded_inputs(self, dim: str) -> bool:
        """Whether `dim` runs along the rows of an X that is recorded without that dimension."""
        regression, model = self.regression, self.regression.model
        if model is None or regression.likelihood is None or not isinstance(regression.X, Variable):
            return False
        observed = model.named_vars_to_dims.get(regression.likelihood.name) or ()
        of_y = {*observed, *(d for each in sources([regression.y]) for d in dims_of(model, each))}
        inputs = [each for each in sources([regression.X]) if each.name in self.constants]
        return dim in of_y and any(dim not in dims_of(model, each) for each in inputs)

    def fixed(self, variable: Variable, name: str | None = None) -> Array:
        key, is_data = name or variable.name, bool(name) or isinstance(variable, SharedVariable)
        return shaped(variable, self._ordered(key, self.constants[key], is_data), 0, name)

    def drawn(self, variable: Variable, name: str | None = None) -> Array:
        key = name or variable.name
        return shaped(variable, self._ordered(key, self.draws[key]), 1, name)

    def picks(self) -> list[int]:
        """Return the first, the middle and the last draw."""
        sizes = next(iter(self.draws.values())).sizes if self.draws else {}
        count = sizes.get("chain", 1) * sizes.get("draw", 1)
        return sorted({0, count // 2, count - 1})

    def at(self, variable: Variable, picks: list[int]) -> Array:
        """Return its values at a few draws, without a copy of the rest."""
        if variable.name not in self.draws:
            return np.stack([self.fixed(variable)] * len(picks))
        values = self.draws[variable.name]
        places = (divmod(pick, values.sizes["draw"]) for pick in picks)
        some = (values.isel(dict(zip(SAMPLE_DIMS, each, strict=True))) for each in places)
        return shaped(variable, np.stack([self._ordered(variable.name, x) for x in some]), 1)

    def tolerance(self, variables: Iterable[Variable]) -> float:
        """Return the relative error to allow in what follows from these variables' draws."""
        for variable in variables:
            if variable.name in self.draws and variable.dtype.startswith("float"):
                values = self.at(variable, self.picks())
                with np.errstate(over="ignore"):
                    if np.array_equal(values.astype(np.float32), values):
                        return 1e-4
        return 1e-9

    def others(self, without: Container[Hashable], most_bytes: int) -> dict[str, Array]:
        """Return the other variables, smallest first while they fit, with a row for each draw."""
        found, everything = {}, {**self.constants, **self.draws}
        for name in sorted(everything, key=lambda name: getattr(everything[name], "size", 1)):
            if name in without:
                continue
            if (most_bytes := most_bytes - 8 * getattr(everything[name], "size", 1)) < 0:
                break
            # Nothing has asked for it yet, so it is no reason to refuse the source.
            with suppress(ValueError, TypeError):
                values = self._ordered(name, everything[name])
                if values.dtype.kind in "biuf":
                    found[name] = values if name in self.draws else values[None]
        return found
