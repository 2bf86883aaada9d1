"""Establishes the data that a trace was fitted to, and refuses one that belongs elsewhere."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

from pmgp.binding.log_density import RecordedDensity
from pmgp.binding.recorded import Recorded
from pmgp.binding.regression import Likelihood, Regression
from pmgp.data.observed import unannounced_values
from pmgp.data.traces import Trace
from pmgp.graphs.evaluator import Evaluator, shared_values, sources, unknowns, unmasked
from pmgp.likelihoods.latent_values import marker_of

Array = np.ndarray
type Values = dict[Variable, Array]

_ON_PURPOSE = (
    "Unless it is a LatentGP, you may use its hyperparameters with the model's present data on "
    'purpose: call gp.posterior(idata, data="current").'
)
_KEEP_THE_DATA = f"Pass the whole, unchanged result of pm.sample. {_ON_PURPOSE}"


def _equal(first: Mapping[Variable, Array], second: Mapping[Variable, Array]) -> bool:
    return all(_close(first[key], second[key]) for key in first if key in second)


def _close(first: Array, second: Array) -> bool:
    """Whether they are equal, or the first is the second in single precision."""
    with np.errstate(over="ignore"):
        forms = (second, second.astype(np.float32))
    return any(np.array_equal(first, each, equal_nan=True) for each in forms)


def fitted_data(
    regression: Regression,
    trace: Trace,
    held: Recorded,
    density: RecordedDensity,
    fixed: Values,
    drawn: Values,
) -> Values:
    """Return the values of y and of the shared variables when the draws were made."""
    likelihood, y, known = regression.likelihood, regression.y, fixed | drawn
    assert likelihood is not None
    graphs = regression.all_graphs
    shared = [each for each in sources(graphs, known) if isinstance(each, SharedVariable)]
    # Setting a shared variable replaces its array, so an untouched one still has the first.
    touched = [x for x in shared if x.get_value(borrow=True) is not likelihood.originals.get(x)]
    at_build = _with_y(y, {each: unmasked(likelihood.originals[each]) for each in shared}, known)
    found = {each: held.fixed(each) for each in shared if each.name in held.constants}
    if y not in known and likelihood.name in held.constants:
        found[y] = held.fixed(y, likelihood.name)
    elif y not in known and not likelihood.observed and not marker_of(y):
        raise ValueError(
            f"{likelihood.name} is a free variable, but source has no draws of it. {_ON_PURPOSE}"
        )
    # The model's own copy is exact, where the trace may hold one in single precision.
    found = {
        k: at_build[k] if _equal({k: v}, at_build) and k in at_build else v
        for k, v in found.items()
    }
    recorded = _with_y(y, {k: v for k, v in at_build.items() if k is not y} | found, known)

    lost = [each for each in sources(graphs, known | found) if each in touched]
    rewritten = trace.may_be_rewritten and shared and (touched or not _equal(recorded, at_build))
    candidates = [recorded]
    if lost:
        candidates.append(_with_y(y, shared_values(graphs, known) | found, known))
    if rewritten and not _equal(recorded, at_build):
        candidates.append(at_build)

    verdicts = []
    for data in candidates:
        verdicts.append(density.agrees(data | fixed))
        if verdicts[-1]:
            if y in data and y not in found and any(each not in found for each in sources([y])):
                _check_no_twin(density, data | fixed, y)
            return _own(likelihood, y, data, at_build)
    if lost:
        names = ", ".join(each.name or "a shared variable" for each in lost)
        raise ValueError(
            f"{names} has been set since the model was built, and source does not record what it "
            f"held during sampling. {_KEEP_THE_DATA}"
        )
    if len(candidates) > 1:
        raise ValueError(
            "The data that source was fitted to cannot be established: they have been set since "
            "the model was built, and predictive sampling has overwritten the trace's copy. "
            + _KEEP_THE_DATA
        )
    if verdicts == [False]:
        raise ValueError(
            f"source does not belong to this model and its data: {density.subject} that it "
            f"records is {density.gap:.3g} away from this model's at the same point. The "
            f"data, their order, the kernel or a prior differ. Sample this model. {_ON_PURPOSE}"
        )
    if y in recorded:
        _check_order(regression, likelihood, recorded, at_build, known)
    return _own(likelihood, y, recorded, at_build)


def _check_no_twin(density: RecordedDensity, data: Values, y: Variable) -> None:
    """Refuse if other values of y, such as −y, were sampled and have the same log density."""
    if any(density.agrees(data | {y: other}) for other in unannounced_values(data[y])):
        raise ValueError(
            f"source does not record {density.name}, and a compiled model was given other values "
            "of it that fit the recorded log density just as well. Set the values that source was "
            f"fitted to with pm.set_data. {_ON_PURPOSE}"
        )


def _with_y(y: Variable, data: Values, known: Values) -> Values:
    if y in data or y in known or unknowns([y], data):
        return data
    return data | {y: np.array(Evaluator([y], data)()[0])}


def _own(likelihood: Likelihood, y: Variable, data: Values, at_build: Values) -> Values:
    """Refuse other values of a constant y, unless this very likelihood was given them."""
    constant = likelihood.observed and y in data and not sources([y])
    if constant and not _equal({y: data[y]}, at_build) and not likelihood.values.was_given(data[y]):
        raise ValueError(
            f"source was fitted to other values of {likelihood.name} than this GP has. If they "
            f"came from pm.observe, build the GP with them. {_ON_PURPOSE}"
        )
    return data


def _check_order(
    regression: Regression, likelihood: Likelihood, recorded: Values, own: Values, known: Values
) -> None:
    """Refuse the model's own data in another order, unless all that goes by row has moved."""
    y, moved, stayed = regression.y, [], False
    for each in ancestors(regression.all_graphs, blockers=[y, *known]):
        ours = np.asarray(own.get(each, each.data if isinstance(each, Constant) else 0))
        theirs = recorded.get(each, ours)
        if recorded[y].shape[-1] not in ours.shape or theirs.shape != ours.shape:
            continue
        if _close(theirs, ours):
            stayed |= bool(np.any(ours != ours.flat[0]))
        elif _close(np.sort(theirs, None), np.sort(ours, None)):
            # The model may have been given that order on purpose.
            met = likelihood.values.was_given(theirs) if each is y else _holds(each, theirs)
            moved += [] if met else [likelihood.name if each is y else each.name]
    if moved and stayed:
        raise ValueError(
            f"source holds this model's values of {moved[0]} in another order, but not the rest "
            f"of its data, so their rows cannot be paired. {_ON_PURPOSE}"
        )


def _holds(shared: Variable, values: Array) -> bool:
    return _close(values, unmasked(shared.get_value(borrow=True)))
