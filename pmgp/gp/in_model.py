"""Finds a model's GPs, and stops PyMC's predictive sampling where it would ignore their data."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable

from pmgp.binding.regression import Regression
from pmgp.graphs.evaluator import Evaluator, sources, unknowns, unmasked
from pmgp.graphs.internals import PredictivePlan, before_predictive_sampling
from pmgp.likelihoods.latent_values import marker_of

_CONDITIONED: ContextVar[bool] = ContextVar("conditioned", default=False)


def gps_in(model: pm.Model) -> dict[Variable, Regression]:
    """Return each GP by the variable that holds its f: f itself, or y if f is integrated out.

    They are in the order of the model, which may be a clone of the one that they were built in.
    """
    found = {}
    for variable in model.named_vars.values():
        holder = marker_of(variable) or getattr(variable.owner and variable.owner.op, "law", None)
        if (regression := getattr(holder, "regression", None)) is not None:
            f = regression.observation.f
            if variable.name == (regression.name if f is None else f.name):
                found[variable] = regression
    return found


def normals_of(variable: Variable, model: pm.Model) -> Variable:
    """Return the random variable behind a GP's: the normals of `LatentGP.prior`, or itself."""
    return model[f"{variable.name}_rotated_"] if marker_of(variable) else variable


def is_fitted(
    variable: Variable, regression: Regression, model: pm.Model, in_trace: Container[Hashable]
) -> bool:
    """Whether data have informed it. A GP may have been added to the model after sampling."""
    has_data = variable in model.observed_RVs or regression.observation.outcome is not None
    return has_data or variable.name in in_trace or normals_of(variable, model).name in in_trace


@contextmanager
def conditioned_elsewhere() -> Iterator[None]:
    """Let PyMC's predictive sampling run, since the caller has seen to the GPs."""
    token = _CONDITIONED.set(True)
    try:
        yield
    finally:
        _CONDITIONED.reset(token)


def _inputs_were_set(regression: Regression, plan: PredictivePlan) -> bool:
    assert regression.likelihood is not None
    for shared in sources(regression.prior_graphs):
        if isinstance(shared, SharedVariable):
            now = plan.model.named_vars.get(shared.name, shared)
            then = unmasked(plan.recorded.get(now, regression.likelihood.originals[shared]))
            if unknowns([now]):
                return True
            value = Evaluator([now])()[0]
            if value.shape != then.shape or not np.allclose(value, then, 1e-7, 0, True):
                return True
    return False


def _refuse_to_ignore_the_data(plan: PredictivePlan) -> None:
    for variable, regression in () if _CONDITIONED.get() else gps_in(plan.model).items():
        own = normals_of(variable, plan.model)
        if not is_fitted(variable, regression, plan.model, plan.in_trace):
            continue
        is_used = variable in plan.recomputed or variable in plan.reused
        if variable in plan.recomputed and own in plan.recomputed:
            fault = f"draw the f of {variable.name!r} from its prior, and so ignore the data"
        elif is_used and _inputs_were_set(regression, plan):
            fault = f"put the fitted curve of {variable.name!r} on other inputs than its own"
        else:
            continue
        raise ValueError(
            f"pm.sample_posterior_predictive would {fault}. Call pmgp.sample_posterior_predictive "
            "with the same arguments. For a new f from the prior, also pass it fresh=True."
        )


before_predictive_sampling(_refuse_to_ignore_the_data)
