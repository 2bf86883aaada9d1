"""Lays out draws as `pm.sample` does, and warns of chains that fail the usual checks."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations

from pmgp.errors import ConvergenceWarning, warn
from pmgp.posterior.arviz import array_stats

Array = np.ndarray
# The limits of Vehtari and others (2021), as PyMC uses them.
_MOST_R_HAT, _LEAST_ESS_A_CHAIN = 1.01, 100
_MOST_CHECKED_ENTRIES = 100


def as_trace(
    model: pm.Model, posterior: Mapping[str, Array], stats: xr.Dataset, attrs: Mapping[str, object]
) -> xr.DataTree:
    from arviz_base import dict_to_dataset

    coords, dims = coords_and_dims_for_inferencedata(model)
    labels = {"inference_library": pm, "coords": coords, "dims": dims}
    groups = {"posterior": dict_to_dataset(posterior, attrs=attrs, **labels), "sample_stats": stats}
    groups["observed_data"] = dict_to_dataset(find_observations(model), sample_dims=[], **labels)
    constants = find_constants(model)
    data = dict_to_dataset(constants, sample_dims=[], **labels)
    made_up = [f"{name}_dim_0" for name, value in constants.items() if not np.ndim(value)]
    groups["constant_data"] = data.squeeze([dim for dim in made_up if dim in data.dims], drop=True)
    return xr.DataTree.from_dict(groups)


def faults_of(trace: xr.DataTree, names: list[str]) -> list[str]:
    """Return what is wrong with these variables' chains. A large one is checked in part."""
    found, stats = [], trace.sample_stats
    if "diverging" in stats and (count := int(stats["diverging"].sum())):
        found.append(f"{count:,} transitions diverged")
    chains, draws = (trace.posterior.sizes[each] for each in ("chain", "draw"))
    r_hats, sizes = {}, {}
    for name in (each for each in names if each in trace.posterior and draws >= 100):
        values = trace.posterior[name].to_numpy().reshape(chains, draws, -1)
        values = values[..., :: values.shape[2] // _MOST_CHECKED_ENTRIES + 1]
        with np.errstate(all="ignore"):
            r_hats[name] = np.fmax.reduce(array_stats().rhat(values, 0, 1), initial=0)
            sizes[name] = np.fmin.reduce(array_stats().ess(values, 0, 1), initial=np.inf)
    if r_hats and r_hats[worst := max(r_hats, key=r_hats.__getitem__)] > _MOST_R_HAT:
        found.append(f"the R-hat of {worst} is {r_hats[worst]:.3f}")
    least = chains * min(_LEAST_ESS_A_CHAIN, draws / 10)
    if sizes and sizes[worst := min(sizes, key=sizes.__getitem__)] < least:
        found.append(f"the bulk ESS of {worst} is {sizes[worst]:.0f}")
    return found


def report(trace: xr.DataTree, faults: list[str]) -> None:
    trace.posterior.attrs["failed_checks"] = "; ".join(faults)
    if faults:
        warn(
            f"These draws failed their checks: {'; '.join(faults)}. Raise draws, tune or "
            "target_accept, or give the model more informative priors.",
            ConvergenceWarning,
        )
