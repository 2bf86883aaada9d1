"""Values to try a model at before anything is sampled."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pymc as pm
import pytensor
from pymc.initial_point import make_initial_point_expression
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pmgp.graphs.evaluator import Evaluator, is_random, shared_values, unknowns
from pmgp.graphs.interpreter import without_compiler

Array = np.ndarray
# The `initval` of each variable that has one.
type InitialValues = dict[Variable, Array | Variable | str]

_NO_COMPILER = without_compiler("fast_compile")


def central_values(
    outputs: Sequence[Variable], initial: InitialValues | None = None
) -> dict[Variable, Array]:
    """Return each random variable's initial value, which is where samplers start.

    `initial` holds the `initval` of any variable that has one.
    """
    needed = unknowns(outputs)
    for variable in needed:
        if not is_random(variable):
            raise ValueError(
                f"The GP depends on {variable}, which has no value. Use a PyMC random variable, "
                "pm.Data or a number."
            )
    if not needed:
        return {}
    parents = [each for each in ancestors(needed) if is_random(each) and each.name]
    variables = list(dict.fromkeys([*needed, *parents]))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        # PyMC gives the same warnings again when it samples.
        warnings.simplefilter("ignore")
        graphs = make_initial_point_expression(
            free_rvs=variables,
            rvs_to_transforms={},
            initval_strategies=initial or {},
        )
        return dict(zip(variables, pytensor.function([], graphs, mode=_NO_COMPILER)(), strict=True))


def initial_values(model: pm.Model | None) -> InitialValues:
    given = {} if model is None else model.rvs_to_initial_values
    return {variable: value for variable, value in given.items() if value is not None}


def at_initial_point(graphs: Sequence[Variable], model: pm.Model | None) -> list[Array]:
    return Evaluator(graphs, central_values(graphs, initial_values(model)))()


def typical(tensor: Variable, model: pm.Model | None = None) -> Array:
    """Return a tensor's value at the model's initial point."""
    return at_initial_point([tensor], model)[0]


class TrialValues:
    """Values to try a user's function at, which stay as they were when first asked for.

    They are off the initial point, where a coefficient of 0 would hide what it multiplies.
    """

    def __init__(self, model: pm.Model | None, constants: Sequence[Variable]) -> None:
        self._initial = initial_values(model)
        self._values = {each: each.data.copy() for each in constants}

    def evaluate(self, graph: Variable) -> Array:
        central = central_values(unknowns([graph], self._values), self._initial)
        for variable, value in central.items():
            steps = 0.1 * np.arange(1, value.size + 1).reshape(value.shape) / value.size
            moved = value + steps * (1 + np.abs(value)) if value.dtype.kind == "f" else value
            self._values.setdefault(variable, moved)
        self._values |= shared_values([graph], self._values)
        with np.errstate(all="ignore"):
            return np.array(Evaluator([graph], self._values)()[0])


def prior_values(outputs: Sequence[Variable], count: int) -> dict[Variable, Array]:
    """Return `count` prior draws of each random variable, or nothing if a prior is improper."""
    variables = unknowns(outputs)
    with suppress(NotImplementedError), np.errstate(all="ignore"):
        draws = pm.draw(variables, count, random_seed=0, mode=_NO_COMPILER) if variables else []
        return dict(
            zip(variables, [draws] if isinstance(draws, np.ndarray) else draws, strict=True)
        )
    return {}
