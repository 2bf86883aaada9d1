"""The law of the observations, with f integrated out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.algebra.points import Points
from pmgp.algebra.validity import check_shapes, check_values
from pmgp.conditioning.prior import draw_prior
from pmgp.data.observed import ObservedValues, check_inputs
from pmgp.gp.ops.evidence import Evidence
from pmgp.gp.ops.variable import Law, length_of
from pmgp.graphs.evaluator import Evaluator, unknowns
from pmgp.graphs.host_op import HostOp
from pmgp.graphs.tensors import Tensors
from pmgp.solvers.observations import EvidenceInputs
from pmgp.solvers.options import PlannerOptions, kept_planner
from pmgp.solvers.planner import Planner

Array = np.ndarray

# About how many draws predictive sampling asks for.
_PREDICTIVE_CALLS = 1000


class DrawOp(HostOp):
    """An Op of (count, seed, arrays…) whose one output has three dimensions."""

    options: PlannerOptions

    @property
    def planner(self) -> Planner:
        return kept_planner(self.options, evaluations=_PREDICTIVE_CALLS)

    def make_node(
        self, count: TensorVariable, seed: TensorVariable, *arrays: TensorVariable
    ) -> Apply:
        whole = [pt.cast(pt.as_tensor(each), "int64") for each in (count, seed)]
        return Apply(self, [*whole, *map(pt.as_tensor, arrays)], [pt.dtensor3()])


class PriorDraws(DrawOp):
    """Draws of y less its mean, from the noise, the scale's prior and the slots."""

    __props__ = ("options",)

    def __init__(self, options: PlannerOptions) -> None:
        self.options = options

    def compute(self, *arrays: Array) -> Sequence[Array]:
        count, seed, noise, scale_prior, *slots = arrays
        form, rng, size = self.options.form, np.random.default_rng(int(seed)), int(count)
        points = Points(slots, form.roles)
        check_shapes(form.terms, points)
        check_values(form.terms, points)
        with np.errstate(all="ignore"):
            draws = draw_prior(
                self.planner, form.terms, points, self.planner.harmonics(points), size, rng
            )
            draws += np.sqrt(noise)[:, None] * rng.standard_normal(draws.shape)
        if scale_prior.size:
            draws *= np.sqrt(scale_prior[1] / rng.gamma(scale_prior[0], size=size))
        return [np.ascontiguousarray(draws.T[None])]


@dataclass(eq=False)
class MarginalLaw(Law):
    """The marginal likelihood of y. Its parameters are the `EvidenceInputs` after y."""

    options: PlannerOptions
    replicated: bool
    values: ObservedValues | None  # if it is of observations

    def shape(self, parameters: Tensors) -> tuple[TensorLike, TensorLike]:
        inputs: EvidenceInputs[TensorVariable] = EvidenceInputs.of([None, *parameters])
        return inputs.mean.shape[0] if self.replicated else 1, length_of(inputs.X)

    def centre(self, parameters: Tensors) -> TensorVariable:
        return EvidenceInputs.of([None, *parameters]).mean

    def draws(
        self, parameters: Tensors, count: TensorVariable, seed: TensorVariable
    ) -> TensorVariable:
        mean, *rest = parameters
        replicates, length = self.shape(parameters)
        draws = PriorDraws(self.options)(count * replicates, seed, *rest)
        return draws.reshape((count, replicates, length)) + stretched(mean, (replicates, length))

    def log_density(self, parameters: Tensors, rows: TensorVariable) -> TensorVariable:
        mean, *rest = parameters
        if self.values is not None:
            check_set_data(self.values, rows, EvidenceInputs.of([rows, *parameters]).X)
        if mean.type.shape[0] != 1:
            mean = stretched(mean, (rows.shape[0], mean.shape[1]))
        return Evidence.of(self.options, [rows, mean, *rest])


def check_set_data(values: ObservedValues, y: TensorVariable, X: TensorVariable) -> None:
    """Treat data that were set after the model was built as those that it was built with."""
    if not unknowns([X]):
        check_inputs(Evaluator([X])()[0])
    if not unknowns([y]):
        values.record(Evaluator([y])()[0])


def stretched(array: TensorVariable, shape: tuple[Any, ...]) -> TensorVariable:
    """Repeat `array` to `shape`. Unlike broadcasting, it needs no size to be known beforehand."""
    for axis, size in enumerate(shape):
        array = pt.take(array, pt.arange(size) % array.shape[axis], axis=axis)
    return array
