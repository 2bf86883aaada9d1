"""A few numbers by which a trace of `LatentGP.observe` is matched to its model.

Other traces are matched by the log density that the sampler recorded. This one holds f and not the
sampler's coordinates, so that density cannot be worked out again. The model therefore carries its
own log density at a made-up point as a constant, which PyMC stores in `constant_data`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors

from pmgp.binding.regression import Regression
from pmgp.conditioning.likelihood import log_evidence
from pmgp.graphs.evaluator import Evaluator, is_random, sources
from pmgp.graphs.formula import FAILURES
from pmgp.graphs.typical import TrialValues
from pmgp.solvers.observations import Observations

Array = np.ndarray
SUFFIX = "_fingerprint"


class Fingerprint(NamedTuple):
    data: float  # a checksum of y and of all that `pm.set_data` can change
    priors: float
    kernel: float  # with the inputs and the mean
    likelihood: float

    def agrees(self, other: Fingerprint) -> bool | None:
        """Return whether both are of one model, or None if they were taken on different data."""
        same = np.isclose(self, other, rtol=1e-6, atol=1e-6, equal_nan=True)
        return bool(same.all()) if same[0] else None


def _waves(n: int) -> Array:
    """Return n numbers between −1 and 1, with no pattern that data are likely to share."""
    return np.sin(np.arange(1.0, n + 1) ** 1.5)


def _checksum(values: Array) -> float:
    flat = np.ravel(values).astype(float)
    return float(np.nan_to_num(flat, nan=0.3, posinf=0.7, neginf=-0.7) @ (2 + _waves(flat.size)))


def fingerprint(regression: Regression, data: Mapping[Variable, Array]) -> Fingerprint:
    """Return the model's fingerprint. `data` may replace y and the shared variables' values."""
    outcome, prior = regression.observation.require_outcome("A fingerprint"), regression.prior
    graphs = [regression.y, *outcome.inputs, *prior.flat()]
    parents = [each for each in ancestors(graphs) if is_random(each) and each.name]
    trial = TrialValues(None, ())
    values = {**{each: trial.evaluate(each) for each in parents}, **data}
    shared = [each for each in sources(graphs) if isinstance(each, SharedVariable)]
    held = Evaluator([regression.y, *shared], values)()
    variance = regression.structure.mean_variance(regression.X)
    *arrays, variance = Evaluator([*graphs, variance], values)()
    (y, *inputs), at_data = arrays[: -len(prior.flat())], arrays[-len(prior.flat()) :]
    observations, waves = Observations.of(regression.structure.form, at_data), _waves(len(y))
    made_up = replace(
        observations,
        y=np.sqrt(abs(variance)) * (1 + waves[None]),
        noise=observations.noise + (abs(variance) or 1.0) * (2 + waves),
    )
    with np.errstate(all="ignore"):
        try:
            kernel = log_evidence(regression.options.planner(evaluations=1), made_up)[0]
        except FAILURES:
            kernel = np.nan
        seen = ~np.isnan(y)
        rows = outcome.rows.unchecked(0.5 + waves / 4, np.where(seen, y, y[seen][0]), inputs)
    return Fingerprint(
        sum(map(_checksum, held)),
        _checksum(np.sort([_log_prior(each, parents, values) for each in parents])),
        kernel,
        _checksum(np.where(seen, rows, 0.0)),
    )


def _log_prior(
    variable: Variable, parents: list[Variable], values: Mapping[Variable, Array]
) -> float:
    # To derive a density PyMC may rewrite the variable's parents, which would then have no values.
    known = {x: pt.constant(values[x], dtype=x.dtype) for x in parents if x is not variable}
    try:
        law = clone_replace(variable, known, rebuild_strict=False)
        return float(Evaluator([pm.logp(law, values[variable], warn_rvs=False).sum()])()[0])
    except (NotImplementedError, ValueError):  # It has no density, or none at these values.
        return np.nan
