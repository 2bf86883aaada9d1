"""Binds a GP to its data: checks and copies the arguments, and settles what each of them means."""

from __future__ import annotations

import copy
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.gp.cov import BaseCovariance, WhiteNoise
from pymc.gp.gp import Base
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable
from scipy.linalg.lapack import dpotrf

from pmgp.algebra.points import Points
from pmgp.algebra.validity import CLEARLY_NEGATIVE, check_shapes
from pmgp.binding.functions import UserFunctions, mean_summands
from pmgp.binding.groups import GroupBinder, check_positions
from pmgp.binding.regression import Regression, tensor_table
from pmgp.cov.areas import Areas
from pmgp.cov.arguments import parameter
from pmgp.cov.columns import count_dates, least_width, locate, named_columns
from pmgp.data.aliases import Duration, Numeric
from pmgp.data.columns import Encoding, default_names
from pmgp.data.copies import Copies
from pmgp.data.labels import axis_labels, common_rows, covers, row_labels
from pmgp.data.observed import check_observed, warn_of_missing
from pmgp.data.tables import Table, is_counted, numbers, read_table
from pmgp.data.times import parse_time_unit
from pmgp.errors import Declined
from pmgp.graphs.evaluator import unknowns
from pmgp.graphs.tensors import as_tensor
from pmgp.graphs.typical import TrialValues, at_initial_point, typical
from pmgp.solvers.choice import Requested, method_of
from pmgp.structure.reader import read
from pmgp.structure.structure import Structure

Array = np.ndarray


@dataclass(frozen=True)
class Arguments:
    """What `marginal_likelihood` or `condition` was given."""

    X: Any
    y: Any
    sigma: Any
    jitter: float | None = None
    time_unit: Duration | None = None
    scale_prior: Sequence[Numeric] | None = None

    def copied(self) -> Arguments:
        """Return these arguments out of reach of later edits. `Copies` sees to a kernel."""
        given = {name: getattr(self, name) for name in ("X", "y", "sigma", "scale_prior")}
        return replace(self, **{name: _copied(each) for name, each in given.items()})


def _copied(value: Any) -> Any:
    if isinstance(value, list | tuple) and any(isinstance(each, Variable) for each in value):
        return tuple(value)
    return value if isinstance(value, Variable | BaseCovariance) else copy.deepcopy(value)


def bind(
    gp: Base,
    arguments: Arguments,
    model: pm.Model,
    first: Regression | None = None,
    *,
    in_place_of_first: bool = False,
    report_missing: bool = True,
) -> Regression:
    """Return the GP with these data. `model` is the only one that is asked for coordinates.

    `first` has the data that the GP met first. Columns with its names take its order. Data that
    come `in_place_of_first` must have its columns, and meet the kernel as it was then.
    """
    copies = Copies(first.copies if first and in_place_of_first else None)
    cov_func, means = copies.of(gp.cov_func), mean_summands(copies.of(gp.mean_func))
    X = symbolic_inputs("X", arguments.X) if isinstance(arguments.X, Variable) else None
    table = read_table("X", arguments.X) if X is None else tensor_table("X", arguments.X, model)
    kernels = cov_func, copies.of(arguments.sigma) if _is_kernel(arguments.sigma) else None
    table, X = _only(named_columns(kernels, means), table, X)
    like = first.encoding if first and (in_place_of_first or _alike(table, first)) else None
    if like is not None:
        table, X = _in_order_of(like, table, X)
    n, width = len(table.columns[0]), len(table.columns)
    y = _rows_last(arguments.y, arguments.X)
    rows = _shared_rows(replace(arguments, y=y), model)
    observed = _observed(y, n, report_missing)
    noise = noise_kernel(copies.of(_plain(arguments.sigma)), n)

    locate(kernels, means, table.names or default_names(width))
    structure = read(cov_func, noise, width, means=means)
    values = TrialValues(model, copies.constants())
    binder = GroupBinder(structure, means, table, model, values, X is not None, like)
    encoding = binder.bind(parse_time_unit(arguments.time_unit))
    if like is not None and in_place_of_first:
        _check_same_kinds(like, encoding)
    count_dates(kernels, encoding)
    inputs = encoding.encode("X", table)
    inputs.values.flags.writeable = False
    if structure.groupings:
        structure = read(cov_func, noise, width, encoding, means=means)
    check_positions(structure, encoding, inputs.values)
    solver = _settled(gp.solver, structure, inputs.values, model)
    if first and first.structure.form == structure.form and solver != gp.solver:
        solver = first.solver  # It has been fitted to data.
    return Regression(
        structure,
        means,
        inputs.values if X is None else X,
        observed,
        _scale_prior(arguments.scale_prior),
        encoding,
        inputs.coordinates if X is None else None,
        UserFunctions(structure, means, inputs.values, values),
        solver,
        check_jitter(arguments.jitter) or 0.0,
        rows=rows,
        copies=copies,
        model=model,
    )


def _is_kernel(sigma: Any) -> bool:
    return isinstance(sigma, BaseCovariance)


def _only(wanted: list[str], table: Table, X: Any) -> tuple[Table, Any]:
    """Drop the columns that are not wanted, unless none is or some are missing."""
    names = table.names or []
    if not wanted or not set(wanted) <= set(map(str, names)):
        return table, X
    places = [place for place, name in enumerate(names) if str(name) in wanted]
    columns = [table.columns[place] for place in places]
    X = X if X is None else _taken(X, table, columns)
    return Table(columns, [names[place] for place in places], table.framed), X


def _plain(sigma: Any) -> Any:
    """Return an sd as an array of its own, which no earlier copy can stand for."""
    symbolic = isinstance(sigma, list | tuple) and any(isinstance(x, Variable) for x in sigma)
    if symbolic or isinstance(sigma, Variable | BaseCovariance):
        return as_tensor("sigma", sigma) if symbolic else sigma
    return numbers("sigma", sigma)


def _alike(table: Table, first: Regression) -> bool:
    names = sorted(column.name for column in first.encoding.columns)
    if table.names is None or not first.encoding.named:
        return len(table.columns) == len(names)
    return sorted(map(str, table.names)) == names


def _in_order_of(like: Encoding, table: Table, X: Any) -> tuple[Table, Any]:
    matched = like.match("X", table)
    columns = [matched[place] for place in range(len(like.columns))]
    if X is not None:
        X = _taken(X, table, columns)
    names = [column.key for column in like.columns] if like.named else table.names
    return Table(columns, names, table.framed), X


def _taken(X: Variable, table: Table, columns: list[pd.Series]) -> Variable:
    """Return the tensor's columns that these of its table stand for."""
    places = [[each is column for each in table.columns].index(True) for column in columns]
    return X if places == list(range(len(table.columns))) else X[:, places]


def _check_same_kinds(first: Encoding, second: Encoding) -> None:
    for old, new in zip(first.columns, second.columns, strict=True):
        timed = {old.kind, new.kind} & {"dates", "durations"}
        if timed and (old.kind != new.kind or (old.zone is None) != (new.zone is None)):
            raise TypeError(
                f'Column {old.name!r} of given["X"] must hold {old.kind} as X did, with a time '
                "zone if, and only if, X had one."
            )


def _rows_last(y: Any, X: Any) -> Any:
    """Put replicates first, where the names of the dimensions say which are which."""
    named = isinstance(y, xr.DataArray) and isinstance(X, xr.DataArray | xr.Dataset) and X.dims
    row = next(iter(X.dims)) if named else None
    return y.transpose(..., row) if named and row in y.dims and y.sizes[row] < y.size else y


def _shared_rows(arguments: Arguments, model: pm.Model) -> pd.Index | None:
    given = {"X": arguments.X, "y": arguments.y, "sigma": arguments.sigma}
    labels = {name: row_labels(each, replicates=name == "y") for name, each in given.items()}
    if isinstance(sigma := arguments.sigma, pd.DataFrame) and sigma.shape[0] == sigma.shape[1] > 1:
        labels["sigma's columns"] = row_labels(sigma, replicates=True)
    rows = common_rows(labels)
    # A dimension's coordinates need not be the index of any table, so only their order counts.
    for name, each in given.items():
        if isinstance(each, Variable) and each.ndim and rows is not None:
            own = axis_labels(model, each)[-1 if name == "y" else 0]
            if own is not None and not is_counted(own) and covers(own, rows):
                common_rows({name: own, "the other rows": rows})
    return rows


def symbolic_inputs(name: str, X: Variable) -> TensorVariable:
    """Return a tensor of inputs as a matrix whose number of columns is known."""
    if X.ndim not in (1, 2):
        raise ValueError(f"{name} has {X.ndim} dimensions. Pass one row for each point.")
    X = X[:, None] if X.ndim == 1 else X
    X = pt.cast(X, "int64" if X.dtype.startswith("int") else "float64")
    return pt.specify_shape(X, (None, typical(X).shape[1]))


def check_sd(name: str, sd: Array) -> None:
    if np.any(sd < 0) or np.isinf(sd).any() or np.isnan(sd).all():
        bad = sd[~(sd >= 0) | np.isinf(sd)].flat[0]
        raise ValueError(f"{name} holds {bad}, but it is an sd. Pass finite values of 0 or more.")
    if name == "sigma_new" and np.isnan(sd).any():
        raise ValueError("sigma_new holds NaN. Pass an sd for every new point.")


def noise_sd(name: str, sigma: Any) -> TensorVariable:
    """Return a noise sd as a scalar or a vector. Fixed ones must not be negative."""
    if isinstance(sigma, Variable):
        return sigma
    if isinstance(sigma, list | tuple) and any(isinstance(each, Variable) for each in sigma):
        return as_tensor(name, sigma)
    sd = numbers(name, sigma)
    if sum(size > 1 for size in sd.shape) > 1 or not sd.size:
        raise ValueError(f"{name} has shape {sd.shape}. Pass one sd, or one for each row.")
    check_sd(name, sd)
    return sd.ravel() if sd.size > 1 else sd.reshape(())


def noise_kernel(sigma: Any, n: int) -> Any:
    """Return the noise's covariance: a covariance function, or a matrix for the rows of X."""
    if isinstance(sigma, BaseCovariance):
        return sigma
    if sigma.ndim == 2 and min(shape := typical(as_tensor("sigma", sigma)).shape) > 1:
        if shape != (n, n):
            raise ValueError(
                f"sigma has shape {shape}, and X has {n} rows. Pass one sd, one for each row, the "
                f"{n} × {n} covariance matrix of the noise, or a covariance function."
            )
        if not unknowns([matrix := as_tensor("sigma", sigma)]):
            _check_covariance(typical(matrix))
        return matrix
    if isinstance(sigma, Variable) and not unknowns([sigma]):
        noise_sd("sigma", typical(sigma))
    return WhiteNoise(noise_sd("sigma", sigma))


def _check_covariance(matrix: Array) -> None:
    """Refuse what is no covariance by itself, even if adding the kernel would make it one."""
    allowed = -CLEARLY_NEGATIVE * np.abs(np.diag(matrix)).mean()
    if not np.isfinite(matrix).all():
        fault = "holds NaN or infinity"
    elif np.any(matrix - matrix.T > allowed):
        fault = "is not symmetric"
    elif dpotrf(matrix + (allowed + 1e-300) * np.eye(len(matrix)), overwrite_a=True)[1]:
        fault = "is not positive semi-definite"
    else:
        return
    raise ValueError(
        f"sigma is a matrix that {fault}. Pass the covariance of the noise, not a factor of it."
    )


def _settled(solver: Requested, structure: Structure, X: np.ndarray, model: pm.Model) -> Requested:
    """Return the solver with its defaults from the initial point, which all results share."""
    method, form = method_of(solver).approximation, structure.form
    if method is None:
        return solver

    def points() -> Points:
        found = Points(at_initial_point(structure.slots(X), model), form.roles)
        check_shapes(form.terms, found)
        return found

    try:
        return method.settled(form.terms, points)
    except Declined as reason:
        raise method.refusal(reason) from None


def solver_without_data(regression: Regression) -> Requested:
    """Return the solver as the initial point alone settles it."""
    if (method := regression.options.method.approximation) is None:
        return regression.solver
    form, slots = regression.structure.form, regression.prior.slots
    points = Points(at_initial_point(slots, regression.model), form.roles)
    return method.without_data(form.terms, points)


def check_jitter(jitter: float | None) -> float | None:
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
    now = typical(y) if isinstance(y, Variable) else np.atleast_1d(numbers("y", y))
    y = y if isinstance(y, Variable) else now
    if now.shape == (n, 1):
        y, now = y[:, 0], now[:, 0]
    if now.ndim not in (1, 2) or now.shape[-1] != n or not now.size:
        size = f"{now.size} values" if now.ndim == 1 else f"shape {now.shape}"
        raise ValueError(
            f"X has {n} rows but y has {size}. Pass one value of y for each row of X; use NaN for "
            f"a missing one. Several replicates have the shape (k, {n})."
        )
    check_observed(now)
    if report_missing:
        warn_of_missing(now)
    return as_tensor("y", y)


def refuse_other_models(regression: Regression, Xnew: Any, given: Container[str] = ()) -> None:
    """Refuse new inputs that depend on a variable which neither the GP's model nor `given` has."""
    known = () if regression.model is None else regression.model.named_vars
    for each in unknowns([Xnew]) if isinstance(Xnew, Variable) else ():
        if each.name and each.name not in known and each.name not in given:
            raise ValueError(
                f"Xnew depends on {each.name}, which is not in the GP's model. To put the fitted "
                "GP into another model or an optimiser, call gp.posterior(idata).as_tensor(X)."
            )


def new_inputs(regression: Regression, Xnew: Any) -> tuple[Any, Array]:
    """Return the inputs of `conditional`, encoded as the data's were, and their values now."""
    encoding = regression.encoding
    if isinstance(Xnew, Variable):
        if unknowns(regression.all_graphs):
            refuse_other_models(regression, Xnew)
        table = tensor_table("Xnew", Xnew, regression.model)
        matched = encoding.match("Xnew", table)
        columns = [matched[place] for place in range(len(encoding.columns))]
        # A tensor holds labels and dates as the numbers that they are encoded as.
        now = Encoding.plain(len(columns)).encode("Xnew", Table(columns, None)).values
        Xnew = _taken(symbolic_inputs("Xnew", Xnew), table, columns)
    else:
        Xnew = now = encoding.encode("Xnew", Xnew).values
    for place, column in enumerate(encoding.columns):
        if column.unseen(now[:, place]).any():
            raise ValueError(
                f"Column {column.name!r} of Xnew has a label that X does not. Check its spelling, "
                "or ask for a new group with gp.posterior(idata).new_group()."
            )
    check_positions(regression.structure, encoding, now)
    return Xnew, now


def made_up_inputs(cov_func: BaseCovariance, n: int = 1000, means: Any = ()) -> Any:
    """Return scattered inputs that the kernel can take, as a frame if it names its columns."""
    cov_func, means = Copies().of((cov_func, tuple(means)))
    names = named_columns([cov_func], means)
    width = len(names) or least_width(cov_func, means)
    locate([cov_func], means, names or default_names(width))
    structure = read(cov_func, WhiteNoise(1.0), width, means=means)
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(size=(n, width)), columns=names or None)
    for grouping in structure.groupings:
        if isinstance(kernel := grouping.kernel, Areas):
            areas = kernel.labels or list(dict.fromkeys(x for pair in kernel.edges for x in pair))
            X.isetitem(grouping.column, pd.Categorical.from_codes(np.arange(n) % len(areas), areas))
            continue
        sizes = [len(typical(each)) for each in grouping.indexed.values()]
        X.iloc[:, grouping.column] = rng.integers(min(sizes, default=10), size=n)
    return X if names or (X.dtypes == "category").any() else X.to_numpy()
