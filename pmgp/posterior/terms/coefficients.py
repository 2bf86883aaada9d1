"""The posterior of the coefficients β of a linear term φ(x)ᵀβ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pymc.gp.cov import Linear

from pmgp.algebra.form import GROUPS, leaves_of
from pmgp.data.aliases import Seed
from pmgp.graphs.evaluator import Evaluator
from pmgp.posterior import results
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict.summaries import Query
from pmgp.posterior.quantity import Quantity
from pmgp.posterior.terms import group_labels
from pmgp.posterior.terms.summands import Part, component
from pmgp.structure.leaves.dot_product import GroupAmplitude

Array = np.ndarray


class CoefficientsAsPoints(NamedTuple):
    """βⱼ is the term's value where φ(x) is the jth unit vector, so prediction gives it."""

    quantity: Quantity
    X: Array
    coordinates: dict[str, Array]  # one entry for each axis that the rows of X run over


def _as_points(fit: Fit, within: Quantity, parts: Sequence[Any]) -> list[CoefficientsAsPoints]:
    """Return each part's coefficients as points, with those of all the parts end to end."""
    found = [
        _of_one_term(fit, replace(component(fit.regression, within, each), means=(), centred=False))
        for each in parts
    ]
    slots = [slot for each in found for slot in each.quantity.rows]
    if len(set(slots)) < len(slots):
        raise ValueError("Two of the parts use the same features object. Make one for each term.")
    ends = np.cumsum([len(each.X) for each in found])
    for each, end in zip(found, ends, strict=True):
        for slot, rows in each.quantity.rows.items():
            padded = pt.zeros((ends[-1], rows.shape[1]))
            each.quantity.rows[slot] = padded[end - len(each.X) : end].set(rows)  # type: ignore[index]
    return found


def _of_one_term(fit: Fit, quantity: Quantity) -> CoefficientsAsPoints:
    structure, terms = fit.structure, quantity.terms(fit.structure)
    leaves = leaves_of(terms)
    linear = [leaf for leaf in leaves if leaf in structure.finite]
    amplitudes = [leaf for leaf in leaves if isinstance(leaf, GroupAmplitude)]
    by_group = leaves_of(terms, GROUPS)
    simple = len(terms) == 1 and len(terms[0].leaves) == len(linear) + len(amplitudes) + len(
        by_group
    )
    if not simple or len(linear) > 1 or quantity.order or quantity.settings[0][1]:
        raise ValueError(
            "part has no coefficients. Pass one Constant, Linear or pmgp.cov.Features term, "
            "or a ByGroup of one, from the posterior that gp.posterior returned."
        )
    coordinates, axes, rows = {}, {}, {}
    for leaf in by_group:
        codes, labels = group_labels.known_groups(fit, leaf.columns[0])
        axes[leaf.columns[0]] = codes
        coordinates[fit.regression.encoding.columns[leaf.columns[0]].coordinate] = labels
    cells, count = int(np.prod([len(codes) for codes in axes.values()])), 1
    for leaf in linear:
        kernel, count = structure.finite[leaf], fit.first.points.inputs(leaf).shape[1]
        factor = pt.ones(count) if isinstance(kernel, Linear) else kernel.weight_factor()
        factor = pt.diag(factor) if factor.ndim == 1 else factor
        count = len(Evaluator([factor], fit.draws.fixed, fit.draws.drawn)(0)[0])
        names = getattr(kernel, "names", None)
        if names is None and getattr(kernel, "phi", None) is None and count == len(leaf.columns):
            names = [fit.regression.encoding.columns[column].name for column in leaf.columns]
        coordinates["coefficient"] = np.arange(count) if names is None else np.array(names)
        # A leaf with parameters applies the sds itself.
        factor = pt.eye(count) if leaf.parameters else factor
        rows[leaf.slot] = pt.tile(pt.cast(factor, "float64"), (cells, 1))
    X = np.tile(fit.first.points.values[0][0], (cells * count, 1))
    for column, codes in zip(axes, np.meshgrid(*axes.values(), indexing="ij"), strict=True):
        X[:, column] = np.repeat(codes.ravel(), count)
    return CoefficientsAsPoints(replace(quantity, rows=rows), X, coordinates)


def _label(
    fit: Fit, values: Array, coordinates: Mapping[str, Array], axes: int = 1
) -> xr.DataArray:
    shaped = values.reshape(*values.shape[:-axes], *map(len, coordinates.values()))
    return results.label(fit, shaped, dims=tuple(coordinates)).assign_coords(coordinates)


def summary(
    fit: Fit, within: Quantity, part: Part, prob: float, covariance: bool, execution: Execution
) -> xr.Dataset:
    [(quantity, X, coordinates)] = _as_points(fit, within, [part])
    query = Query(fit, [quantity], X, execution=execution)
    arrays = dict(zip(("mean", "sd", "lower", "upper"), query.summary(prob), strict=True))
    result = {name: _label(fit, values, coordinates) for name, values in arrays.items()}
    if covariance:
        both = coordinates | {f"other_{name}": labels for name, labels in coordinates.items()}
        result["covariance"] = _label(fit, query.covariance()[1], both, axes=2)
    return xr.Dataset(result, attrs={"prob": prob})


def draws(
    fit: Fit,
    within: Quantity,
    parts: Mapping[str, Any],
    count: int,
    seed: Seed,
    execution: Execution,
) -> xr.Dataset:
    terms = _as_points(fit, within, list(parts.values()))
    X = np.concatenate([each.X for each in terms])
    values = Query(fit, [each.quantity for each in terms], X, execution=execution).all_draws(
        count, seed
    )
    result, start = {}, 0
    for name, each, own in zip(parts, terms, values, strict=True):
        # Each term has its own coefficients, so each has its own dimension for them.
        labels = {
            f"{name}_{k}" if k == "coefficient" else k: v for k, v in each.coordinates.items()
        }
        result[name] = _label(fit, own[..., start : start + len(each.X)], labels)
        start += len(each.X)
    return xr.Dataset(result)
