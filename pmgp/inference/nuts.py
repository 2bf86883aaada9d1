"""Runs PyMC's NUTS on a `MarginalPosterior`, in coordinates that a normal fit makes round."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.replace import graph_replace

from pmgp.graphs.batches import shape_of, size_of
from pmgp.inference.modes import Peak
from pmgp.inference.parameters import split
from pmgp.inference.target import MarginalPosterior

Array = np.ndarray
# The sampler starts in the bulk, in the right metric, so it has little to learn.
_SHORT_TUNING = 250


class Sampled(NamedTuple):
    points: Array  # (chains, draws, size)
    normals: Array  # (chains, draws, …): those of `MarginalPosterior.joint_normals`
    sample_stats: xr.Dataset


def sample(target: MarginalPosterior, fit: Peak | None, draws: int, **options: Any) -> Sampled:
    """Return NUTS's draws of the parameters that are not integrated out.

    `options` go to `pm.sample`. With no `fit`, it starts around the initial point.
    """
    size, extra = len(target.initial), sum(map(size_of, target.joint_normals))
    with pm.Model(model=None):
        free = pm.Flat("coordinates", shape=size + extra)
        point = target.initial + free[:size]
        if fit is not None:
            # As data, these leave the compiled code the same for every seed.
            centre, root = pm.Data("centre", fit.point), pm.Data("root", fit.root)
            point = centre + (root * free[:size]).sum(axis=1)
        inputs = [*target.inputs, *target.joint_normals]
        values = split(pt.concatenate([point, free[size:]]) if extra else point, inputs)
        given = {k: pt.specify_shape(v, shape_of(k)) for k, v in zip(inputs, values, strict=True)}
        pm.Potential("log_density", graph_replace(target.log_joint(), given, strict=False))
        if fit is not None and options.get("tune") is None:
            options["tune"] = _SHORT_TUNING
        trace = pm.sample(draws, compute_convergence_checks=False, **options)
    own, normals = np.split(trace.posterior["coordinates"].to_numpy(), [size], axis=-1)
    points = target.initial + own if fit is None else fit.point + own @ fit.root.T
    return Sampled(points, normals, trace.sample_stats.to_dataset())
