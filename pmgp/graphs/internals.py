"""Every use of PyMC's and PyTensor's private names."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import _support_point
from pymc.distributions.shape_utils import _change_dist_size
from pymc.gp import cov as stock
from pymc.gp.cov import BaseCovariance
from pymc.logprob.abstract import _logprob
from pymc.sampling import forward
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.graphs.tensors import as_tensor, safe_sqrt

_WRAPPED = {
    stock.Exponentiated: "kernel",
    stock.WrappedPeriodic: "cov_func",
    stock.WarpedInput: "cov_func",
    stock.ScaledCov: "cov_func",
}


def factors_of(kernel: BaseCovariance) -> list[BaseCovariance | TensorLike]:
    """Return what an `Add`, a `Prod` or a `Kron` combines: kernels, numbers and tensors."""
    return list(kernel._factor_list)


def with_exact_distances(kernel: BaseCovariance) -> BaseCovariance:
    """Return a copy of `kernel` whose distances come from differences.

    PyMC expands the square, which loses every digit far from zero, and adds 1e-12 under the root.
    A subclass that has its own way to find distances keeps it.
    """
    if not isinstance(kernel, stock.BaseCovariance):
        return kernel
    kind, exact = type(kernel), copy.copy(kernel)
    if kind in (stock.Add, stock.Prod):
        exact._factor_list = [with_exact_distances(each) for each in kernel._factor_list]
    elif kind in _WRAPPED:
        setattr(exact, _WRAPPED[kind], with_exact_distances(getattr(kernel, _WRAPPED[kind])))
    distance = getattr(kind, "square_dist", None)
    if distance is stock.Stationary.square_dist and hasattr(kernel, "ls"):
        exact.square_dist = partial(_square_distance, kernel.ls)
    elif distance is stock.Gibbs.square_dist:
        exact.square_dist = partial(_square_distance, 1.0)
    if getattr(kind, "_sqrt", None) is stock.Stationary._sqrt:
        exact._sqrt = safe_sqrt
    return exact


def _square_distance(ls: TensorLike, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
    differences = as_tensor("X", X)[:, None, :] - as_tensor("Xs", X if Xs is None else Xs)[None]
    return pt.sum(pt.square(differences / as_tensor("ls", ls)), axis=2)


def register_distribution(
    op_type: type,
    logp: Callable[..., Any],
    support_point: Callable[..., Any],
    resize: Callable[..., Any],
) -> None:
    """Tell PyMC how to treat a random variable's Op."""
    _logprob.register(op_type)(logp)
    _support_point.register(op_type)(support_point)
    _change_dist_size.register(op_type)(resize)


class PredictivePlan(NamedTuple):
    """What `pm.sample_posterior_predictive` is about to do."""

    model: pm.Model
    in_trace: set[str]
    recorded: Mapping[Variable, np.ndarray]  # the data that the trace holds
    recomputed: set[Variable]  # all that will be drawn or worked out again
    reused: list[Variable]  # random variables that keep their draws, though nobody asked for that


def before_predictive_sampling(check: Callable[[PredictivePlan], None]) -> None:
    """Have PyMC call `check` where it warns of draws that new data have made stale.

    Nothing in a graph can tell which data a trace was fitted to, nor even that there is a trace.
    """
    warn_of_stale_draws = forward._maybe_warn_implicit_freeze

    def checked(**given: Any) -> None:
        names = {each.name for each in given["vars_in_trace_set"]}
        plan = (given[key] for key in ("constant_data", "volatile_closure", "auto_frozen"))
        check(PredictivePlan(given["model"], names, *plan))
        warn_of_stale_draws(**given)

    forward._maybe_warn_implicit_freeze = checked


def with_given(model: pm.Model, observed: Sequence[Variable]) -> pm.Model:
    """Return a view of a model whose predictive sampling reads these variables from the trace."""
    view = object.__new__(type(model))
    vars(view).update(vars(model), deterministics=[*model.deterministics, *observed])
    return view


def name_op(op: Op, name: str) -> None:
    """Say what a model's summary and its graph call a random variable."""
    op._print_name = (name, f"\\operatorname{{{name}}}")


def register_vectorising(op_type: type, rule: Callable[..., Any]) -> None:
    _vectorize_node.register(op_type)(rule)
