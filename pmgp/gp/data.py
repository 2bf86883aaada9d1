"""Builds a `Regression` from the arguments that a user passes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.gp.cov import BaseCovariance, WhiteNoise
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pmgp import inputs
from pmgp.cov import ByGroup
from pmgp.cov._arguments import as_tensor, parameter
from pmgp.errors import MissingDataWarning, warn
from pmgp.inputs import Encoding
from pmgp.posterior.quantity import noise_sd
from pmgp.posterior.regression import Regression, mean_summands
from pmgp.structure import Structure, read
from pmgp.structure.graphs import Evaluator, unknowns
from pmgp.structure.structure import Grouping
from pmgp.structure.typical import central_values

Array = np.ndarray


@dataclass(frozen=True)
class Arguments:
    """What `marginal_likelihood` or `condition` was given."""

    X: Any
    y: Any
    sigma: Any
    jitter: float | None = None
    time_unit: Any = None
    scale_prior: Any = None


def typical(tensor: Variable) -> Array:
    return Evaluator([tensor], central_values([tensor]))()[0]


def symbolic_inputs(name: str, X: Variable) -> Any:
    """Return a tensor of inputs as a matrix whose number of columns is known."""
    if X.ndim not in (1, 2):
        raise ValueError(f"{name} has {X.ndim} dimensions. Pass one row for each point.")
    X = X[:, None] if X.ndim == 1 else X
    now = typical(X)
    Encoding.plain(max(now.shape[1], 1)).encode(name, now)
    X = X if X.dtype.startswith("int") else pt.cast(X, "float64")
    return pt.specify_shape(X, (None, now.shape[1]))


def noise_kernel(sigma: Any) -> BaseCovariance:
    if isinstance(sigma, BaseCovariance):
        return sigma
    if isinstance(sigma, Variable) and not unknowns([sigma]):
        noise_sd("sigma", typical(sigma))
    return WhiteNoise(noise_sd("sigma", sigma))


def build(gp: Any, arguments: Arguments, report_missing: bool = True) -> Regression:
    """Check and copy the arguments. No user's function is called yet."""
    X, noise, coordinates = arguments.X, noise_kernel(arguments.sigma), None
    unit = inputs.parse_time_unit(arguments.time_unit)
    if isinstance(X, Variable):
        X = symbolic_inputs("X", X)
        structure = read(gp.cov_func, noise, X.type.shape[1])
        encoding, now = Encoding.plain(structure.width), typical(X)
    else:
        inputs.check_aligned(X, "y", arguments.y)
        inputs.check_aligned(X, "sigma", arguments.sigma)
        columns, named = inputs.columns_of("X", X)
        structure = read(gp.cov_func, noise, len(columns))
        framed = isinstance(X, pd.DataFrame)
        encoding = Encoding.learn(columns, named, unit, _labels(structure, columns, framed))
        encoded = encoding.encode("X", X)
        X, now, coordinates = encoded.values, encoded.values, encoded.coordinates
        X.flags.writeable = False
    _check_positions(structure, encoding, now)
    return Regression(
        structure,
        mean_summands(gp.mean_func),
        X,
        _observed(arguments.y, len(now), report_missing),
        _scale_prior(arguments.scale_prior),
        encoding,
        coordinates,
        gp.solver,
        check_jitter(arguments.jitter) or 0.0,
    )


def check_jitter(jitter: Any) -> float | None:
    if jitter is not None and not (np.ndim(jitter) == 0 and 0 <= jitter < np.inf):
        raise ValueError(f"jitter is {jitter!r}, but it is a variance. Pass a number of 0 or more.")
    return None if jitter is None else float(jitter)


def _scale_prior(given: Any) -> Any:
    if given is None:
        return pt.constant(np.zeros(0))
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise ValueError(f"scale_prior is {given!r}. Pass (alpha, beta) of an inverse-gamma prior.")
    return pt.stack([parameter("scale_prior", each) for each in given])


def _observed(y: Any, n: int, report_missing: bool) -> Any:
    now = typical(y) if isinstance(y, Variable) else np.atleast_1d(inputs.numbers("y", y))
    y = y if isinstance(y, Variable) else now
    if now.shape == (n, 1):
        y, now = y[:, 0], now[:, 0]
    if now.ndim not in (1, 2) or now.shape[-1] != n or not now.size:
        size = f"{now.size} values" if now.ndim == 1 else f"shape {now.shape}"
        raise ValueError(
            f"X has {n} rows but y has {size}. Pass one value of y for each row of X; use NaN for "
            f"a missing one. Several replicates have the shape (k, {n})."
        )
    if np.isinf(now).any():
        row = np.argwhere(np.isinf(now))[0, -1]
        raise ValueError(f"y holds infinity in row {row}. Use NaN for a value that is missing.")
    missing = np.isnan(now)
    if missing.all(axis=-1).any():
        raise ValueError(
            "Every value of y, or of one of its replicates, is NaN. Pass an observation."
        )
    if missing.any() and report_missing:
        warn(
            f"{missing.sum():,} of the {missing.size:,} values of y are NaN. They count as missing "
            "observations: the fit leaves them out, and nothing is imputed.",
            MissingDataWarning,
        )
    return as_tensor("y", y)


def _sizes(groupings: list[Grouping]) -> set[int]:
    return {len(typical(array)) for grouping in groupings for array in grouping.indexed}


def _labels(structure: Structure, columns: list[pd.Series], framed: bool) -> dict[int, pd.Index]:
    """Return the order of the labels in each column that holds labels."""
    found = {}
    for place in sorted(structure.index_columns()):
        groupings = [each for each in structure.groupings if each.column == place]
        kernels = [each.kernel for each in groupings]
        column, sizes = columns[place], _sizes(groupings)
        given = [pd.Index(each.labels) for each in kernels if getattr(each, "labels", None)]
        seen = pd.Index(pd.factorize(column.astype(object), sort=True)[1])
        if inputs.holds_numbers(column) and not given:
            positions = not sizes or seen.isin(range(min(sizes))).all()
            if not all(isinstance(each, ByGroup) for each in kernels) or (positions and not framed):
                continue
        if name := structure.numeric_columns().get(place):
            if inputs.holds_numbers(column) and not sizes:
                continue
            raise ValueError(
                f"Column {place} of X holds labels, but {name} measures distances in it. Give "
                f"{name} the other columns as active_dims."
            )
        orders = given or ([*_orders(groupings, column, min(sizes)), seen] if sizes else [seen])
        fitting = [each for each in orders if seen.isin(each).all() and sizes <= {len(each)}]
        if not fitting or not all(each.equals(given[0]) for each in given):
            raise ValueError(
                f"Column {place} of X has {len(seen)} groups, which do not match its kernel's "
                f"labels or its {sorted(sizes)} values by group. Give every group one label and "
                "one value, in the same order in each term."
            )
        found[place] = fitting[0]
    return found


def _orders(groupings: list[Grouping], column: pd.Series, size: int) -> list[pd.Index]:
    """Return the orders that the values by group may be in, the most explicit first."""
    model, orders = pm.Model.get_context(error_if_none=False), []
    for variable in (
        ancestors([array for each in groupings for array in each.indexed]) if model else ()
    ):
        dims = model.named_vars_to_dims.get(variable.name) or ()
        orders += [pd.Index(model.coords[dim]) for dim in dims[:1] if model.coords.get(dim)]
    if column.dtype == "category":
        orders.append(column.cat.categories)
    return [*orders, pd.RangeIndex(size)]


def _check_positions(structure: Structure, encoding: Encoding, X: Array) -> None:
    for grouping in structure.groupings:
        for size in _sizes([grouping]):
            values = X[:, grouping.column]
            if (wrong := values[~np.isin(values, np.arange(size))]).size:
                raise ValueError(
                    f"The input column {encoding.columns[grouping.column].name!r} holds "
                    f"{wrong[0]:g}, but "
                    f"{type(grouping.kernel).__name__.removeprefix('Sized')} has values for {size} "
                    f"groups or outputs. Number them with whole numbers from 0 to {size - 1}."
                )


def new_inputs(regression: Regression, Xnew: Any, sd: Any) -> Any:
    """Return the inputs of `conditional`, encoded as the data's were."""
    encoding = regression.encoding
    if isinstance(Xnew, Variable):
        Xnew = symbolic_inputs("Xnew", Xnew)
        now = Encoding.plain(len(encoding.columns)).encode("Xnew", typical(Xnew)).values
    else:
        Xnew = now = encoding.encode("Xnew", Xnew).values
    for place, column in enumerate(encoding.columns):
        if column.labels is not None and now[:, place].max() >= len(column.labels):
            raise ValueError(
                f"Column {column.name!r} of Xnew has a label that X does not. Check its spelling, "
                "or ask for a new group with gp.posterior(idata).new_group()."
            )
    _check_positions(regression.structure, encoding, now)
    if sd is not None and (size := len(typical(sd))) not in (1, len(now)):
        raise ValueError(
            f"Xnew has {len(now)} rows but sigma_new has {size} values. Pass one for each."
        )
    return Xnew


def made_up_inputs(cov_func: Any, n: int = 1000) -> Array:
    """Return scattered inputs that the kernel can take."""
    structure = read(cov_func, WhiteNoise(1.0), getattr(cov_func, "input_dim", 1))
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(n, structure.width))
    for grouping in structure.groupings:
        X[:, grouping.column] = rng.integers(min(_sizes([grouping]), default=10), size=n)
    return X
