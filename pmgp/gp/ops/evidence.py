"""The log evidence as a PyTensor Op, with the solvers' own gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.tensor.rewriting.basic import register_specialize

from pmgp.algebra.form import Role
from pmgp.algebra.points import InValues
from pmgp.conditioning import likelihood
from pmgp.data.observed import note_evaluated
from pmgp.errors import InvalidKernelError
from pmgp.graphs.evaluator import sources, unknowns
from pmgp.graphs.formula import FAILURES
from pmgp.graphs.host_op import HostOp, ReplayedOp
from pmgp.jit.arrays import all_finite, contiguous, is_varying
from pmgp.jit.recording import is_recording
from pmgp.solvers.observations import EvidenceInputs, InputKey, Observations
from pmgp.solvers.options import PlannerOptions, kept_planner
from pmgp.solvers.planner import Planner

Array = np.ndarray

# A difference of the gradient moves each input by at most this share of its scale.
_STEP = 1e-4


class Evidence(ReplayedOp):
    """Each replicate's log evidence, from the `EvidenceInputs`.

    With `wanted`, it takes weights as a last input, and also returns the gradient of the weighted
    sum in those inputs. Parameter values that give no valid covariance give −inf.
    """

    __props__ = ("options", "wanted")

    def __init__(self, options: PlannerOptions, wanted: tuple[InputKey, ...] = ()) -> None:
        self.options, self.wanted = options, wanted
        self.slots = frozenset(key for key in wanted if isinstance(key, int))

    def __str__(self) -> str:
        return "GPEvidence"

    @classmethod
    def of(cls, options: PlannerOptions, inputs: Sequence[Variable]) -> Variable:
        """Return the log evidence, from an Op that knows which of its inputs are data."""
        named = EvidenceInputs.of(inputs).keyed().items()
        steady = tuple(key for key, each in named if isinstance(key, str) and not unknowns([each]))
        return cls(replace(options, steady=steady))(*inputs)

    @property
    def planner(self) -> Planner:
        return kept_planner(self.options, self.slots)

    def keyed[T](self, inputs: Sequence[T]) -> dict[InputKey, T]:
        """Return a node's inputs, or anything that goes with them, without the weights."""
        return EvidenceInputs.of(inputs[:-1] if self.wanted else inputs).keyed()

    def of_wanted[T](self, inputs: Sequence[T]) -> list[T]:
        keyed = self.keyed(inputs)
        return [keyed[key] for key in self.wanted]

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.cast(pt.as_tensor(each), "float64") for each in inputs]
        value = pt.tensor(dtype="float64", shape=tensors[0].type.shape[:1])
        return Apply(self, tensors, [value, *(each.type() for each in self.of_wanted(tensors))])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [shapes[0][:1], *self.of_wanted(shapes)]

    @cached_property
    def steady(self) -> Sequence[int]:
        changing = {*self.options.random_slots, *self.wanted}
        keys = EvidenceInputs.of(range(4 + len(self.options.form.roles))).keyed()
        steady = [
            key not in changing and (isinstance(key, int) or key in self.options.steady)
            for key in keys
        ]
        return steady + [False] * bool(self.wanted)

    def formulas(self, *arrays: Array) -> Sequence[Array]:
        observations = Observations.of(self.options.form, arrays[:-1] if self.wanted else arrays)
        if is_recording() and not is_varying(observations.y):
            note_evaluated(observations.y)
        try:
            with np.errstate(all="ignore"):
                if not self.wanted:
                    return [likelihood.log_evidence(self.planner, observations)]
                return self._score(observations, arrays[-1])
        except FAILURES:
            nothing = (np.zeros(each.shape) for each in self.of_wanted(arrays))
            return [np.full(len(observations.y), -np.inf), *nothing]

    def _score(self, observations: Observations, weights: Array) -> list[Array]:
        in_values: InValues = "total" if "mean" in self.wanted else "none"
        if "y" in self.wanted or ("mean" in self.wanted and observations.mean.shape[1] > 1):
            in_values = "rows"
        scored = likelihood.score(self.planner, observations, self.slots, weights, in_values)
        results = [scored.log_evidence]
        for key in self.wanted:
            if isinstance(key, int):
                gradient = scored.by_slot[key]
            elif key == "mean":
                summed = tuple(axis for axis in (0, 1) if observations.mean.shape[axis] == 1)
                gradient = -scored.by_residuals.sum(axis=summed, keepdims=True)
            else:
                gradient = scored.by_residuals if key == "y" else getattr(scored, f"by_{key}")
            if not all_finite(gradient):
                raise InvalidKernelError("The gradient is not finite.")
            results.append(contiguous(gradient))
        return results

    def pullback(
        self, inputs: Sequence[Variable], outputs: Any, cotangents: Sequence[Variable]
    ) -> list[Any]:
        weights, *others = cotangents
        if not all(isinstance(each.type, DisconnectedType) for each in others):
            return self._second_order(inputs, outputs, cotangents)
        keyed = self.keyed(inputs)
        fixed, places = self.options.fixed_slots, list(keyed)
        wanted = tuple(key for key, each in keyed.items() if key not in fixed and sources([each]))
        gradients = {key: each.zeros_like() for key, each in keyed.items()}
        for slot in fixed:
            reason = "With solver=pmgp.Vecchia the inputs must stay fixed."
            gradients[slot] = grad_not_implemented(self, places.index(slot), keyed[slot], reason)
        # With constant weights this node can also give the value, so that nothing runs twice.
        single = weights.type.shape == (1,) or keyed["y"].type.shape[0] == 1
        if wanted:
            op = Evidence(self.options, wanted)
            found = op(*keyed.values(), np.ones(1) if single else weights, return_list=True)[1:]
            for key, gradient in zip(wanted, found, strict=True):
                gradients[key] = weights[0] * gradient if single else gradient
        return [*gradients.values(), *(each.zeros_like() for each in inputs[len(keyed) :])]

    def _second_order(
        self, inputs: Sequence[Variable], outputs: Any, cotangents: Sequence[Variable]
    ) -> list[Any]:
        weights, *steps = (
            out.zeros_like() if isinstance(each.type, DisconnectedType) else each
            for out, each in zip(outputs, cotangents, strict=True)
        )
        # The Hessian is symmetric, so its pullback is the gradient's slope along the cotangents.
        by_weights, *slopes = Curvature(self)(*inputs, *steps)
        gradients = self.keyed(self.pullback(inputs, outputs, [weights]))
        for key, slope in zip(self.wanted, slopes, strict=True):
            gradients[key] += slope
        return [
            *gradients.values(),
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

    def _scale(self, key: InputKey, inputs: dict[InputKey, Array]) -> Array:
        """Return how far each entry of an input may move before the gradient bends."""
        values = np.abs(inputs[key])
        if key in ("y", "mean"):
            return np.array(np.nanstd(inputs["y"] - inputs["mean"]) or 1.0)
        if isinstance(key, str) or self.evidence.options.form.roles[key] is Role.PARAMETER:
            return np.where(values > 0, values, 1e-3 * (values.max() or 1.0))
        spread = inputs[key].std(axis=0) / np.sqrt(len(values))
        return np.where(spread > 0, spread, 1e-2 * (values.max() or 1.0))

    def compute(self, *arrays: Array) -> Sequence[Array]:
        wanted = self.evidence.wanted
        own, steps = arrays[: -len(wanted)], dict(zip(wanted, arrays[-len(wanted) :], strict=True))
        inputs, weights = self.evidence.keyed(own), own[-1]
        reach = max(
            np.max(np.abs(x) / self._scale(key, inputs), initial=0) for key, x in steps.items()
        )
        size = _STEP / (reach or 1.0)

        def moved(times: int) -> Sequence[Array]:
            changed = {key: np.asarray(inputs[key] + times * size * x) for key, x in steps.items()}
            return self.evidence.compute(*(inputs | changed).values(), weights)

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
            key for key, out in zip(op.wanted, node.outputs[1:], strict=True) if fgraph.clients[out]
        ]
        if len(used) == len(op.wanted):
            return None
        inputs = node.inputs if used else node.inputs[:-1]
        fewer = Evidence(op.options, tuple(used))(*inputs, return_list=True)
        kept = [node.outputs[0], *(node.outputs[1 + op.wanted.index(key)] for key in used)]
        return {old: new for old, new in zip(kept, fewer, strict=True) if fgraph.clients[old]}
    for other, _ in fgraph.clients[node.inputs[0]]:
        same = isinstance(other.op, Evidence) and other.op.options == op.options
        twin = same and other.op.wanted and other.inputs[:-1] == node.inputs
        if twin and node.outputs[0] not in ancestors(other.inputs[-1:]):
            return other.outputs[:1]
    return None
