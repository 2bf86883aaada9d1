"""Establishes the data that a trace was fitted to, whatever `pm.set_data` has done since."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from pmgp.errors import warn
from pmgp.posterior.regression import Regression
from pmgp.structure.graphs import Evaluator, sources, unknowns

Array = np.ndarray
type Values = dict[Variable, Array]

_WAY_OUT = (
    "Pass the whole, unchanged result of pm.sample; when you predict with "
    "pm.sample_posterior_predictive after pm.set_data, pass it predictions=True."
)


def _stored(tree: xr.DataTree, group: str, name: str | None, like: Variable) -> Array | None:
    if name is None or group not in tree.children or name not in tree.children[group].data_vars:
        return None
    values = tree.children[group][name].to_numpy().astype(like.dtype)
    values = values.reshape(()) if like.ndim == 0 and values.size == 1 else values
    if not like.type.is_valid_value(values):
        raise ValueError(
            f"source holds {name} with shape {values.shape}, which this model cannot have had. "
            "Pass a trace of this model."
        )
    return values


def _equal(first: Mapping[Variable, Array], second: Mapping[Variable, Array]) -> bool:
    return all(np.array_equal(first[key], second[key], equal_nan=True) for key in first)


def fitted_data(
    regression: Regression, shared: list[Variable], tree: xr.DataTree, posterior: xr.Dataset
) -> Values:
    """Return the values of y and of the shared variables when the draws were made."""
    y, originals = regression.y, regression.originals
    # Setting a shared variable replaces its array, so an untouched one still has the first.
    untouched = {each for each in shared if each.get_value(borrow=True) is originals.get(each)}
    at_build = {each: np.array(originals[each]) for each in shared if each in originals}
    stored = {each: _stored(tree, "constant_data", each.name, each) for each in shared}
    found = {variable: values for variable, values in stored.items() if values is not None}
    if (observed := _stored(tree, "observed_data", regression.name, y)) is not None:
        found[y], at_build[y] = observed, Evaluator([y], at_build)()[0].copy()
    absent = [each for each in sources(regression.graphs, found) if each in shared]
    if lost := [each.name or "a shared variable" for each in absent if each not in untouched]:
        raise ValueError(
            f"{', '.join(lost)} has been set since the model was built, and source does not record "
            f"what it held during sampling. {_WAY_OUT}"
        )
    recorded = at_build | found
    # Predictive sampling that extends a trace overwrites its record of the data.
    rewritten = {"posterior_predictive", "prior", "prior_predictive"} & set(tree.children)
    if rewritten and shared and not (len(untouched) == len(shared) and _equal(recorded, at_build)):
        return _verified(regression, [recorded, at_build], tree, posterior)
    if not sources([y]) and y in found and not _equal({y: found[y]}, at_build):
        warn(
            f"source was fitted to other values of {regression.name} than this model's, as after "
            "pm.observe. Those are used. If source comes from another model, its X may differ too."
        )
    return recorded


def _verified(
    regression: Regression, candidates: list[Values], tree: xr.DataTree, posterior: xr.Dataset
) -> Values:
    """Return the data that reproduce the log density that the sampler recorded."""
    stats = tree.children.get("sample_stats", xr.DataTree()).to_dataset()
    recorded = stats.get("lp", stats.get("logp"))
    if recorded is None and _equal(*candidates):
        return candidates[0]
    if recorded is not None:
        first = {name: posterior[name][0].item() for name in ("chain", "draw")}
        recorded = recorded.expand_dims([name for name in first if name not in recorded.dims])
        for data in candidates:
            density = _log_density(regression, data, tree, posterior.isel(chain=0, draw=0))
            if np.isclose(density, recorded.sel(first).item(), rtol=1e-9, atol=1e-7):
                return data
    raise ValueError(
        "The data that source was fitted to cannot be established: they have been set since the "
        f"model was built, and predictive sampling has overwritten the trace's copy. {_WAY_OUT}"
    )


def _log_density(
    regression: Regression, data: Values, tree: xr.DataTree, draw: xr.Dataset
) -> float:
    model = regression.model
    free = [each for each in model.free_RVs if each.name in draw]
    density = model.logp(vars=[*free, *model.observed_RVs, *model.potentials])
    forward = {}
    for variable in free:
        transform = model.rvs_to_transforms[variable]
        value = (
            variable if transform is None else transform.forward(variable, *variable.owner.inputs)
        )
        forward[model.rvs_to_values[variable]] = value
    known = {each: draw[each.name].to_numpy() for each in free} | data
    values = dict(zip(forward, Evaluator(list(forward.values()), known)(), strict=True)) | data
    if unknowns([density], values):
        return np.nan
    for other in sources([density], values):
        values[other] = _stored(tree, "constant_data", other.name, other)
    try:
        return float(Evaluator([density], {k: v for k, v in values.items() if v is not None})()[0])
    except (ValueError, AssertionError, IndexError):
        return np.nan
