"""Values to try a model at before anything is sampled."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pymc as pm
import pytensor
from pymc.initial_point import make_initial_point_expression
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pmgp.structure.graphs import is_random, unknowns

Array = np.ndarray

_NO_COMPILER = Mode("py", "fast_compile")


def central_values(outputs: Sequence[Variable]) -> dict[Variable, Array]:
    """Return each random variable's initial value, which is where samplers start."""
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
    model = pm.Model.get_context(error_if_none=False)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        # PyMC gives the same warnings again when it samples.
        warnings.simplefilter("ignore")
        graphs = make_initial_point_expression(
            free_rvs=variables,
            rvs_to_transforms={},
            initval_strategies={} if model is None else model.rvs_to_initial_values,
        )
        return dict(zip(variables, pytensor.function([], graphs, mode=_NO_COMPILER)(), strict=True))


def prior_values(outputs: Sequence[Variable], count: int) -> dict[Variable, Array]:
    """Return `count` prior draws of each random variable, or nothing if a prior is improper."""
    variables = unknowns(outputs)
    with suppress(NotImplementedError), np.errstate(all="ignore"):
        draws = pm.draw(variables, count, random_seed=0, mode=_NO_COMPILER) if variables else []
        return dict(
            zip(variables, [draws] if isinstance(draws, np.ndarray) else draws, strict=True)
        )
    return {}
