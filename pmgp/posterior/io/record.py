"""A posterior as a record of its public parts. The keys here are format version 2."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pmgp.binding.functions import UserFunctions
from pmgp.binding.regression import Likelihood, Regression
from pmgp.binding.source import Draws, Origin
from pmgp.cov.columns import count_dates, locate
from pmgp.data.columns import Column, Encoding
from pmgp.data.observed import ObservedValues
from pmgp.graphs.evaluator import Evaluator
from pmgp.graphs.typical import TrialValues
from pmgp.likelihoods.gaussian_model import GaussianModel
from pmgp.likelihoods.jitter import EARLIER_JITTER
from pmgp.likelihoods.laplace_model import LaplaceModel
from pmgp.likelihoods.observation_model import ObservationModel
from pmgp.likelihoods.outcome import Outcome
from pmgp.likelihoods.sampled_model import SampledModel
from pmgp.posterior.fit import Fit
from pmgp.posterior.io import pickling
from pmgp.posterior.io.matching import LoadedCopies
from pmgp.posterior.io.variables import build_model, describe_model
from pmgp.posterior.prior import PriorFit
from pmgp.posterior.quantity import Quantity
from pmgp.solvers.choice import Requested, method_of
from pmgp.solvers.root import Jitter
from pmgp.structure.reader import read

type Record = Mapping[str, Any]

# Two threads that each set the warning filters aside could leave them so.
_QUIET = threading.RLock()
_OUTCOME_KEYS = "distribution", "f", "stand_ins", "names", "inputs", "shapes"


def describe(fit: Fit, quantity: Quantity) -> Record:
    regression, draws, likelihood = fit.regression, fit.draws, fit.regression.likelihood
    # After loading, nothing would show that a function once gave other values.
    regression.functions.check_unchanged()
    new_groups, approximation = quantity.new_groups, regression.options.method.approximation
    return {
        "kernel": fit.structure.cov_func,
        "means": list(regression.means),
        "data": {
            "X": regression.X,  # dates as counts of the unit, and labels as their places
            "coordinates": regression.coordinates and dict(regression.coordinates),
            "columns": [
                {
                    "name": each.key,
                    "kind": each.kind,
                    "time_unit": each.unit,
                    "time_zone": each.zone,
                    "labels": each.labels,
                    "covariate": each.covariate,
                }
                for each in regression.encoding.columns
            ],
            "named": regression.encoding.named,
            "row_labels": regression.rows,
            "y": regression.y,
            "name": likelihood and likelihood.name,
            "is_observed": likelihood is None or likelihood.observed,
            "noise": fit.structure.noise,
            "jitter": regression.jitter,
            "relative_jitter": regression.relative_jitter,
            "reported_jitter": fit.reported_jitter,
            "scale_prior": regression.scale_prior,
            "solver": approximation.named if approximation else regression.solver,
            "neighbors": approximation.record() if approximation else b"",
            "link": _describe_observation(regression.observation),
            "is_prior": not fit.has_data,
        },
        "draws": {
            "fixed": list(draws.fixed.items()),
            "drawn": list(draws.drawn.items()),
            "chain": draws.chains,
            "draw": draws.draws,
            "sampled": draws.sampled,
            "others": dict(draws.others),
            "before_update": _describe_origin(draws.origin),
            "model": describe_model(regression.model, likelihood.coords if likelihood else {}),
        },
        "view": {
            "summands": sorted(quantity.summands),
            "means": list(quantity.means),
            "derivative": (quantity.column, quantity.order),
            "groups": [(weight, dict(codes)) for weight, codes in quantity.settings],
            "new_group": None if new_groups is None else list(new_groups.items()),
            "centred": quantity.centred,
        },
    }


def _describe_observation(model: ObservationModel) -> Record | None:
    if model.noise_is_additive:
        return None
    outcome = model.outcome and {name: getattr(model.outcome, name) for name in _OUTCOME_KEYS}
    jitter = getattr(model, "jitter", Jitter())
    return {
        "outcome": outcome,
        "f": model.f,
        "jitter": jitter.variance,
        "jitter_share": jitter.share,
        "jitter_at_new_inputs": jitter.at_new_inputs,
    }


def _observation(held: Record | None) -> ObservationModel:
    if held is None:
        return GaussianModel()
    outcome = held["outcome"] and Outcome(**held["outcome"])
    if held["f"] is None:
        return LaplaceModel(outcome)
    # Without the last two keys, it is from a version with another default, and none at new inputs.
    share = held.get("jitter_share", EARLIER_JITTER.share if held["jitter"] is None else None)
    jitter = Jitter(held["jitter"], share, held.get("jitter_at_new_inputs", False))
    return SampledModel(held["f"], outcome, jitter)


def _describe_origin(origin: Origin | None) -> Record | None:
    if origin is None:
        return None
    return {
        "drawn": list(origin.draws.drawn.items()),
        "others": dict(origin.draws.others),
        "log_evidence": origin.log_evidence,
        "effective": origin.effective,
    }


def _with_origin(draws: Draws, held: Record | None) -> Draws:
    if held is None:
        return draws
    sampled = replace(draws, drawn=dict(held["drawn"]), others=held["others"])
    return replace(draws, origin=Origin(sampled, held["log_evidence"], held["effective"]))


def rebuild(payload: bytes) -> tuple[Fit, Quantity]:
    """Build from a pickled record. What binding the data settled is read, not settled again."""
    # The user saw any warning when the posterior was made.
    with _QUIET, warnings.catch_warnings(action="ignore"):
        record = pickling.loads(payload)
        held = record["draws"]
        draws = Draws(
            fixed=dict(held["fixed"]),
            drawn=dict(held["drawn"]),
            chains=held["chain"],
            draws=held["draw"],
            sampled=held["sampled"],
            others=held["others"],
        )
        draws = _with_origin(draws, held.get("before_update"))
        kind = PriorFit if record["data"].get("is_prior") else Fit
        fit = kind(_regression(record, draws), draws)
    fit.reported_jitter = record["data"]["reported_jitter"]
    view = record["view"]
    return fit, Quantity(
        summands=frozenset(view["summands"]),
        means=tuple(view["means"]),
        column=view["derivative"][0],
        order=view["derivative"][1],
        settings=tuple(view["groups"]),
        new_groups=None if view["new_group"] is None else dict(view["new_group"]),
        centred=view.get("centred", False),
    )


def _regression(record: Record, draws: Draws) -> Regression:
    def first(value: Any) -> np.ndarray:
        is_graph = isinstance(value, Variable)
        return Evaluator([value], draws.fixed, draws.drawn)(0)[0] if is_graph else value

    data, means = record["data"], tuple(record["means"])
    encoding = Encoding(tuple(map(_column, data["columns"])), data["named"])
    kernels = record["kernel"], data["noise"]
    locate(kernels, means, [each.key for each in encoding.columns])
    count_dates(kernels, encoding)
    structure = read(*kernels, len(encoding.columns), encoding, means=means)
    model, likelihood = build_model(record["draws"]["model"]), None
    if data["name"] is not None:
        coords, values = dict(model.coords) if model else {}, ObservedValues(first(data["y"]))
        likelihood = Likelihood(data["name"], data["is_observed"], {}, coords, values)
    if isinstance(data["X"], np.ndarray):
        data["X"].flags.writeable = False
    copies = LoadedCopies()
    copies.parts = [*structure.summands, *means, *(each.kernel for each in structure.groupings)]
    return Regression(
        structure=structure,
        means=means,
        X=data["X"],
        y=data["y"],
        scale_prior=data["scale_prior"],
        encoding=encoding,
        coordinates=data["coordinates"],
        functions=UserFunctions(structure, means, first(data["X"]), TrialValues(model, ())),
        solver=_solver(data),
        jitter=data["jitter"],
        relative_jitter=data["relative_jitter"],
        rows=data["row_labels"],
        copies=copies,
        model=model,
        likelihood=likelihood,
        observation=_observation(data.get("link")),
    )


def _solver(data: Record) -> Requested:
    approximation, record = method_of(data["solver"]).approximation, data.get("neighbors")
    return approximation.from_record(record) if approximation and record else data["solver"]


def _column(held: Record) -> Column:
    return Column(
        key=held["name"],
        kind=held["kind"],
        unit=held["time_unit"],
        zone=held["time_zone"],
        labels=held["labels"],
        covariate=held["covariate"],
    )
