"""A quick fit that shapes the sampler's coordinates, or starts the search for the mode.

It is a function of the model and its data alone. No result depends on how good it is.
"""

from __future__ import annotations

import hashlib
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from scipy import optimize

from pmgp.graphs.evaluator import Evaluator, sources, unknowns
from pmgp.graphs.formula import FAILURES, Formula, Shape
from pmgp.graphs.interpreter import interpret
from pmgp.graphs.program import digest
from pmgp.graphs.tensors import as_tensor
from pmgp.graphs.typical import at_initial_point, initial_values
from pmgp.jit.recording import recording_by
from pmgp.likelihoods.laplace import LaplaceEvidence, LaplaceInputs, LaplaceSites, Sites
from pmgp.likelihoods.rows import RowLikelihood
from pmgp.solvers.options import PlannerOptions

Array = np.ndarray

_MOST_EVALUATIONS = 60
# No site is wider than this many prior sds, or lies further than that from the mode.
_WIDEST = 1e3
_SEARCHING = threading.RLock()


class PilotSites(NamedTuple):
    """By row. `mode` and `values` include the likelihood's shift, and so suit any value of it."""

    mode: Any
    values: Any
    variances: Any


class _Graphs(NamedTuple):
    data: list[TensorVariable]
    variables: list[TensorVariable]  # as the sampler sees them
    initial: list[TensorVariable]
    objective: TensorVariable | None  # none, if the initial values are the best
    results: list[TensorVariable]


@dataclass(frozen=True)
class Pilot(Formula):
    """A quick fit of the hyperparameters and of f, as an Op.

    Its inputs are y, for its length, and whatever data may be set.
    """

    key: str
    graphs: _Graphs = field(compare=False, repr=False)
    found: dict[bytes, list[Array]] = field(compare=False, repr=False, default_factory=dict)

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [shapes[0]] * 3

    def values(self, *arrays: Array) -> Sequence[Array]:
        key = hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in arrays)).digest()
        with _SEARCHING, recording_by(None), warnings.catch_warnings(action="ignore"):
            if key not in self.found:
                self.found.clear()
                self.found[key] = self._search(arrays[1:])
            return [each.copy() for each in self.found[key]]

    def _search(self, data: Sequence[Array]) -> list[Array]:
        graphs = self.graphs
        held = {
            each: each.type.make_constant(np.array(values, each.dtype))
            for each, values in zip(graphs.data, data, strict=True)
        }
        initial = interpret([], clone_replace(graphs.initial, held))()
        results = interpret(graphs.variables, clone_replace(graphs.results, held))
        best = initial
        if graphs.objective is not None:
            best = _climbed(clone_replace(graphs.objective, held), graphs.variables, initial)
        try:
            return results(*best)
        except FAILURES as error:
            raise ValueError(
                "The likelihood is not finite where f equals its mean, at the initial point. Give "
                "it a link such as exp, or give the priors an initval."
            ) from error


def _climbed(objective: TensorVariable, variables: list[Any], initial: list[Array]) -> list[Array]:
    """Return the best values that a short search meets. Discrete ones stay as they are."""
    moving = [i for i, each in enumerate(variables) if each.dtype.startswith("float")]
    if not moving:
        return initial
    wrt = [variables[i] for i in moving]
    best: list[Any] = [-np.inf, initial]
    gradients = pt.grad(objective, wrt, disconnected_inputs="ignore", null_gradients="return")
    if not all(isinstance(each, TensorVariable) for each in gradients):
        return initial
    evaluate = interpret(variables, [objective, *gradients])
    ends = np.cumsum([np.size(initial[i]) for i in moving])

    def cost(x: Array) -> tuple[float, Array]:
        point = list(initial)
        for i, values in zip(moving, np.split(x, ends[:-1]), strict=True):
            point[i] = values.reshape(np.shape(initial[i])).astype(variables[i].dtype)
        try:
            value, *slopes = evaluate(*point)
        except Exception:  # Any Op may be in a prior, and may refuse these values.
            value, slopes = -np.inf, [np.zeros_like(x)]
        slope = np.concatenate([np.ravel(each) for each in slopes])
        if not np.isfinite(value + slope.sum()):
            # A finite wall makes the line search step back, where infinity would end it.
            return 10 * abs(best[0]) + 1, np.zeros_like(x)
        if value > best[0]:
            best[:] = value, point
        return -value, -slope

    start = np.concatenate([np.ravel(initial[i]) for i in moving])
    options = {"maxfun": _MOST_EVALUATIONS, "ftol": 1e-8, "gtol": 1e-2}
    optimize.minimize(cost, start, jac=True, method="L-BFGS-B", options=options)
    return best[1]


def _graphs(
    model: pm.Model,
    evidence: TensorVariable,
    results: list[TensorVariable],
    start: Mapping[Variable, Any],
) -> _Graphs:
    above = set(ancestors([evidence, *results]))
    free = [each for each in model.free_RVs if each in above]
    objective, *results = model.replace_rvs_by_values([evidence, *results])
    objective = objective + model.logp(free) if free else objective
    initial = make_initial_point_expression(
        free_rvs=free,
        rvs_to_transforms=model.rvs_to_transforms,
        # A draw from the prior would make the pilot depend on a seed.
        initval_strategies={
            k: v for k, v in {**initial_values(model), **start}.items() if not isinstance(v, str)
        },
        return_transformed=True,
    )
    data = [x for x in sources([objective, *results, *initial]) if isinstance(x, SharedVariable)]
    return _Graphs(data, [model.rvs_to_values[x] for x in free], list(initial), objective, results)


def most_probable(
    model: pm.Model, evidence: TensorVariable, start: Mapping[Variable, Array]
) -> Mapping[Variable, Array]:
    """Return the values of the variables in `start` that a short search from there finds best."""
    if model is None or not set(unknowns([evidence])) <= set(model.free_RVs):
        return start
    moving = [each for each in start if each in model.free_RVs]
    graphs = _graphs(model, evidence, moving, start)
    found = Pilot("", graphs).values(np.zeros(0), *(each.get_value() for each in graphs.data))
    return {**start, **dict(zip(moving, found, strict=True))}


def pilot_sites(
    model: pm.Model,
    options: PlannerOptions,
    likelihood: RowLikelihood,
    inputs: LaplaceInputs,
    shift: TensorVariable,
    best: Mapping[Variable, Array] | None,
) -> PilotSites:
    """Return sites from the Laplace fit at the most probable hyperparameters, or at `best`."""
    sites = Sites(*LaplaceSites(options, likelihood, rough=True)(*inputs.flat()))
    sd = pt.sqrt(inputs.variance + 1e-200)
    widest = _WIDEST * sd / pt.maximum(abs(sites.weights), 1 / (_WIDEST * sd))
    S = pt.switch(pt.isnan(sites.values), widest, pt.minimum(sites.variances, widest))
    results = [sites.mean + shift, sites.mean + shift + S * sites.weights, S]
    evidence = LaplaceEvidence(options, likelihood, rough=True)(*inputs.flat())[0]
    graphs = _graphs(model, evidence, results, best or {})
    data, every = graphs.data, [graphs.objective, *graphs.results, *graphs.initial]
    pilot = Pilot(digest(every, data), graphs if best is None else graphs._replace(objective=None))
    # The search waits until a sampler needs it, unless it may fail and so has an error to give.
    y, mean, *parameters = at_initial_point([inputs.y, inputs.mean, *inputs.parameters], model)
    at_mean = likelihood.expansion(np.broadcast_to(mean[0], y.shape), *parameters)
    if not all(np.isfinite(each).all() for each in at_mean):
        pilot.values(*Evaluator([as_tensor("data", x) for x in (inputs.y, *data)])())
    return PilotSites(*pilot(inputs.y, *data))
