"""Reads the draws of a `LatentGP` with the jitter that they hold.

Earlier versions gave f white noise of 1e-6 of the kernel's variance, and their traces do not say
so. Read without it, such a draw would be interpolated through its noise.
"""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import tensor

from pmgp.algebra.points import Points
from pmgp.binding.regression import Regression
from pmgp.conditioning.likelihood import log_evidence
from pmgp.graphs.evaluator import Evaluator, Values
from pmgp.graphs.formula import FAILURES
from pmgp.likelihoods.colour import Colouring
from pmgp.likelihoods.jitter import EARLIER_JITTER, EARLIER_SHARE, SLACK, jittered_terms
from pmgp.likelihoods.sampled_model import SampledModel
from pmgp.solvers.observations import Observations

Array = np.ndarray

# A difference in log evidence that chance does not give.
_DECISIVE = 5.0
# The evidence is summed over this many draws, or fewer if they have this many values in all.
_DRAWS, _VALUES = 8, 1000


def earlier_shares(graphs: list[Variable]) -> dict[Variable, Array]:
    """Return the values that give every `LatentGP` in these graphs the earlier default jitter."""
    found = (x for x in ancestors(graphs) if isinstance(x, Constant) and x.name == EARLIER_SHARE)
    return dict.fromkeys(found, np.full(1, EARLIER_JITTER.share))


def may_be_earlier(regression: Regression) -> bool:
    """Whether an earlier version would have drawn this GP's f in another way."""
    model = regression.observation
    is_default = isinstance(model, SampledModel) and model.jitter.is_least
    return is_default and bool(jittered_terms(regression.structure))


def earlier_f(regression: Regression, fixed: Values, drawn: Values) -> Array:
    """Return what earlier versions made of the normals of `LatentGP.prior`, for each draw.

    The normals are found by their name, since their number may have been another.
    """
    prior, roles = regression.prior, regression.structure.form.roles
    [normals] = (v for k, v in drawn.items() if k.name == f"{regression.name}_rotated_")
    points = Points(Evaluator(prior.slots, fixed, drawn)(0), roles)
    colouring, first = Colouring.of(regression, points, EARLIER_JITTER)
    z = tensor(dtype="float64", shape=(None,) * (normals.ndim - 1))
    f = colouring.f(z, first, prior, None if z.ndim == 1 else normals.shape[1])
    values = Evaluator([f], fixed, {**drawn, z: normals})
    return np.stack([values(draw)[0] for draw in range(len(normals))])


def as_sampled(
    regression: Regression, fixed: Values, drawn: Values, is_earlier: bool | None
) -> Regression:
    """Return the regression for these draws. `is_earlier` is what the trace's record suggests."""
    if is_earlier is False or not may_be_earlier(regression):
        return regression
    assert isinstance(regression.observation, SampledModel)
    earlier = regression.observed_by(replace(regression.observation, jitter=EARLIER_JITTER))
    count = max(map(len, drawn.values()), default=1)
    planner = replace(regression.options, slack=SLACK).planner(evaluations=2 * _DRAWS)

    def evidence(of: Regression) -> float:
        values = Evaluator(of.graphs, fixed, drawn)
        used = min(count, _DRAWS, -(-_VALUES // values(0)[0].size))
        picks = (values(count - 1 - i * count // used) for i in range(used))
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return sum(log_evidence(planner, Observations.of(planner.form, x)).sum() for x in picks)

    try:
        gain = evidence(earlier) - evidence(regression)
    except FAILURES:
        gain = 0.0
    return earlier if gain > (-_DECISIVE if is_earlier else _DECISIVE) else regression
