"""The log evidence as a PyTensor Op, with the solvers' own gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.tensor.rewriting.basic import register_specialize

from pmgp.algebra.form import Form, Role
from pmgp.errors import InvalidKernelError
from pmgp.graphs.evaluator import sources
from pmgp.graphs.host_op import HostOp
from pmgp.regression.regression import FIRST_SLOT
from pmgp.solvers.observations import Observations
from pmgp.solvers.planner import Problem

Array = np.ndarray

# A sampler calls the log density about this often, which makes specialised code worth compiling.
_SAMPLER_CALLS = 10_000
# A difference of the gradient moves each input by at most this share of its scale.
_STEP = 1e-4


@dataclass(frozen=True)
class Setting:
    """What an Op needs to make its `Problem`."""

    form: Form
    solver: str
    random_slots: tuple[int, ...]
    merge_repeats: bool = True

    def problem(
        self, also_varying: frozenset[int] = frozenset(), repeats: int = _SAMPLER_CALLS
    ) -> Problem:
        varying = also_varying | set(self.random_slots)
        return Problem(self.form, self.solver, varying, repeats, self.merge_repeats)


class Evidence(HostOp):
    """Each replicate's log evidence, from the arrays of `Observations.of`.

    With `wanted`, it takes weights as a last input, and also returns the gradient of the weighted
    sum in those inputs. Parameter values that give no valid covariance give −inf.
    """

    __props__ = ("setting", "wanted")

    def __init__(self, setting: Setting, wanted: tuple[int, ...] = ()) -> None:
        self.setting, self.wanted = setting, wanted
        self.slots = frozenset(place - FIRST_SLOT for place in wanted if place >= FIRST_SLOT)

    def __str__(self) -> str:
        return "GPEvidence"

    @cached_property
    def problem(self) -> Problem:
        return self.setting.problem(self.slots)

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.cast(pt.as_tensor(each), "float64") for each in inputs]
        value = pt.tensor(dtype="float64", shape=tensors[0].type.shape[:1])
        return Apply(self, tensors, [value, *(tensors[place].type() for place in self.wanted)])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [shapes[0][:1], *(shapes[place] for place in self.wanted)]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        observations = Observations.of(self.setting.form, arrays[:-1] if self.wanted else arrays)
        try:
            with np.errstate(all="ignore"):
                if not self.wanted:
                    return [self.problem.log_evidence(observations)]
                return self._score(observations, arrays[-1])
        except (InvalidKernelError, np.linalg.LinAlgError, ArithmeticError):
            nothing = (np.zeros(arrays[place].shape) for place in self.wanted)
            return [np.full(len(observations.y), -np.inf), *nothing]

    def _score(self, observations: Observations, weights: Array) -> list[Array]:
        scored = self.problem.score(observations, self.slots, weights, min(self.wanted) < 2)
        results = [scored.log_evidence]
        for place in self.wanted:
            if place >= FIRST_SLOT:
                gradient = scored.by_slot[place - FIRST_SLOT]
            elif place == 1:
                summed = tuple(axis for axis in (0, 1) if observations.mean.shape[axis] == 1)
                gradient = -scored.by_residuals.sum(axis=summed, keepdims=True)
            else:
                others = {0: scored.by_residuals, 2: scored.by_noise, 3: scored.by_scale_prior}
                gradient = others[place]
            if not math.isfinite(gradient.sum()):
                raise InvalidKernelError("The gradient is not finite.")
            results.append(gradient if gradient.flags.c_contiguous else gradient.copy())
        return results

    def pullback(
        self, inputs: Sequence[Variable], outputs: Any, cotangents: Sequence[Variable]
    ) -> list[Any]:
        weights, *others = cotangents
        if not all(isinstance(each.type, DisconnectedType) for each in others):
            return self._second_order(inputs, outputs, cotangents)
        arrays = inputs[:-1] if self.wanted else inputs
        wanted = tuple(place for place, each in enumerate(arrays) if sources([each]))
        op, gradients = Evidence(self.setting, wanted), [each.zeros_like() for each in inputs]
        # With constant weights this node can also give the value, so that nothing runs twice.
        single = weights.type.shape == (1,) or arrays[0].type.shape[0] == 1
        found = (
            op(*arrays, np.ones(1) if single else weights, return_list=True)[1:] if wanted else []
        )
        for place, gradient in zip(wanted, found, strict=True):
            gradients[place] = weights[0] * gradient if single else gradient
        return gradients

    def _second_order(
        self, inputs: Sequence[Variable], outputs: Any, cotangents: Sequence[Variable]
    ) -> list[Any]:
        weights, *steps = (
            out.zeros_like() if isinstance(each.type, DisconnectedType) else each
            for out, each in zip(outputs, cotangents, strict=True)
        )
        # The Hessian is symmetric, so its pullback is the gradient's slope along the cotangents.
        by_weights, *slopes = Curvature(self)(*inputs, *steps)
        gradients = self.pullback(inputs, outputs, [weights])
        for place, slope in zip(self.wanted, slopes, strict=True):
            gradients[place] += slope
        return [
            *gradients[:-1],
            by_weights.sum(keepdims=True) if inputs[-1].type.shape == (1,) else by_weights,
        ]


class Curvature(HostOp):
    """The slope of an `Evidence`'s outputs along a step in its wanted inputs, which come last.

    It is a difference, of fourth order, of the exact gradient.
    """

    __props__ = ("evidence",)

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence

    def make_node(self, *inputs: Any) -> Apply:
        own = self.evidence.make_node(*inputs[: -len(self.evidence.wanted)])
        steps = [pt.cast(each, "float64") for each in inputs[len(own.inputs) :]]
        return Apply(self, [*own.inputs, *steps], [each.type() for each in own.outputs])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return self.evidence.infer_shape(node, shapes)

    def _scale(self, place: int, arrays: Sequence[Array]) -> Array:
        """Return how far each entry of an input may move before the gradient bends."""
        values, roles = np.abs(arrays[place]), self.evidence.setting.form.roles
        if place < 2:
            return np.array(np.nanstd(arrays[0] - arrays[1]) or 1.0)
        if place < FIRST_SLOT or roles[place - FIRST_SLOT] is Role.PARAMETER:
            return np.where(values > 0, values, 1e-3 * (values.max() or 1.0))
        spread = arrays[place].std(axis=0) / np.sqrt(len(values))
        return np.where(spread > 0, spread, 1e-2 * (values.max() or 1.0))

    def compute(self, *arrays: Array) -> Sequence[Array]:
        wanted = self.evidence.wanted
        inputs, steps = (
            arrays[: -len(wanted)],
            dict(zip(wanted, arrays[-len(wanted) :], strict=True)),
        )
        reach = max(
            np.max(np.abs(x) / self._scale(place, inputs), initial=0) for place, x in steps.items()
        )
        size = _STEP / (reach or 1.0)

        def moved(times: int) -> Sequence[Array]:
            return self.evidence.compute(
                *(
                    np.asarray(x + times * size * steps[i]) if i in steps else x
                    for i, x in enumerate(inputs)
                )
            )

        found = zip(*map(moved, (1, -1, 2, -2)), strict=True)
        with np.errstate(invalid="ignore"):
            return [np.asarray((8 * (a - b) - (c - d)) / (12 * size)) for a, b, c, d in found]

    def pullback(self, inputs: Sequence[Variable], outputs: Any, cotangents: Any) -> list[Any]:
        reason = "pmgp gives two derivatives of the log density."
        return [grad_not_implemented(self, i, each, reason) for i, each in enumerate(inputs)]


@register_specialize("fast_compile")
@node_rewriter([Evidence])
def share_one_pass(fgraph: Any, node: Apply) -> Any:
    """Drop the gradients that nothing uses, and take a lone value from its gradient's node."""
    op = node.op
    if op.wanted:
        used = [
            place
            for place, out in zip(op.wanted, node.outputs[1:], strict=True)
            if fgraph.clients[out]
        ]
        if len(used) == len(op.wanted):
            return None
        inputs = node.inputs if used else node.inputs[:-1]
        fewer = Evidence(op.setting, tuple(used))(*inputs, return_list=True)
        kept = [node.outputs[0], *(node.outputs[1 + op.wanted.index(place)] for place in used)]
        return {old: new for old, new in zip(kept, fewer, strict=True) if fgraph.clients[old]}
    for other, _ in fgraph.clients[node.inputs[0]]:
        same = isinstance(other.op, Evidence) and other.op.setting == op.setting
        twin = same and other.op.wanted and other.inputs[:-1] == node.inputs
        if twin and node.outputs[0] not in ancestors(other.inputs[-1:]):
            return other.outputs[:1]
    return None
