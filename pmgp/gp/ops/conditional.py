"""The law of f, or of new observations, at new inputs given the data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.algebra.form import NOISE, Form, KernelTerm
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Points, Role, Target
from pmgp.binding.functions import mean_at
from pmgp.binding.regression import Regression
from pmgp.conditioning.conditioned import Conditioned
from pmgp.errors import JitterWarning, warn
from pmgp.gp.checks import Trials, least_jitter
from pmgp.gp.ops.evidence import Evidence
from pmgp.gp.ops.marginal import DrawOp, stretched
from pmgp.gp.ops.variable import Law, length_of
from pmgp.graphs.evaluator import unknowns
from pmgp.graphs.tensors import Tensors
from pmgp.graphs.typical import initial_values
from pmgp.posterior.predict.omitted import omitted_graph
from pmgp.posterior.quantity import Quantity, white_at
from pmgp.solvers.observations import EvidenceInputs, Observations
from pmgp.solvers.options import PlannerOptions
from pmgp.structure.leaves.dot_product import DotProduct

Array = np.ndarray


class ConditionalInputs(NamedTuple):
    """What a conditional is a function of, as graphs or as arrays."""

    data: EvidenceInputs[TensorVariable]
    mean: TensorVariable  # at the new inputs, as are `white` and `slots`
    white: TensorVariable
    variance: TensorVariable  # the prior's, averaged over the data
    slots: list[Any]
    crosses: dict[int, Any]  # each opaque kernel between the new inputs and the data

    @classmethod
    def of(cls, form: Form, flat: Sequence[Any]) -> ConditionalInputs:
        rest, roles = iter(flat), list(enumerate(form.roles))
        data = EvidenceInputs(*islice(rest, 4), list(islice(rest, len(roles))))  # type: ignore[call-arg]
        mean, white, variance = islice(rest, 3)
        slots = [data.slots[s] if role is Role.PARAMETER else next(rest) for s, role in roles]
        crosses = {s: next(rest) for s, role in roles if role is Role.PAIRS}
        return cls(data, mean, white, variance, slots, crosses)


class ConditionalDraws(DrawOp):
    """Pathwise draws at the new inputs, or with a count of −1 their mean."""

    __props__ = ("options", "selection")

    def __init__(self, options: PlannerOptions, selection: tuple[int, ...]) -> None:
        self.options, self.selection = options, selection

    def compute(self, *arrays: Array) -> Sequence[Array]:
        form, count, seed = self.options.form, int(arrays[0]), int(arrays[1])
        data, mean, white, _, slots, crosses = ConditionalInputs.of(form, arrays[2:])
        new, selection = Points(slots, form.roles, crosses=crosses), frozenset(self.selection)
        if len(white) not in (1, len(new)):
            raise ValueError(f"Xnew has {len(new)} rows but sigma_new has {len(white)} values.")
        with np.errstate(all="ignore"):
            conditioned = Conditioned(self.planner, Observations.of(form, data.flat()))
            if count < 0:
                values = conditioned.predict(Target(new, selection), "none")[0][None]
            else:
                rng = np.random.default_rng(seed)
                values = conditioned.draw(new, [selection], [(white, [0])], count, rng)[0]
        if relative := conditioned.jitter[0]:
            warn(
                f"Jitter of {relative:.0e} of the kernel's variance was added to factor.",
                JitterWarning,
            )
        return [np.ascontiguousarray(values + mean)]


@dataclass(eq=False)
class ConditionalLaw(Law):
    """The Gaussian at new inputs given the data. Its parameters are the `ConditionalInputs`."""

    name: str
    options: PlannerOptions
    selection: tuple[int, ...]
    replicated: bool
    jitter: float | None  # what the user asked to add at the new inputs
    original: Tensors  # the parameters as the model has them
    initial: Any  # the model's initial values
    conditions_on: Regression

    @classmethod
    def of(
        cls,
        name: str,
        regression: Regression,
        quantity: Quantity,
        Xnew: TensorLike,
        sd: TensorLike,
        jitter: float | None,
    ) -> ConditionalLaw:
        structure, form = regression.structure, regression.structure.form
        own = quantity.summands - ({NOISE} if sd is not None else set())
        anchor, blank = regression.X, regression.functions.blank_slots(NOISE in quantity.summands)
        whites = [white_at(structure, Xnew, anchor, each) for each in sorted(own)]
        whites += [v for k, v in regression.observation.white_in_f(regression).items() if k in own]
        approximate = sorted(quantity.summands & structure.approximate)
        whites += [omitted_graph(regression, each, Xnew) for each in approximate]
        white = sum(whites, pt.constant(np.zeros(1)) if sd is None else sd**2)
        slots = structure.slots(Xnew, anchor, blank=blank)
        parameters = [
            *regression.graphs,
            mean_at(quantity.means, Xnew),
            white,
            structure.mean_variance(regression.X),
            *(
                each
                for each, role in zip(slots, form.roles, strict=True)
                if role is not Role.PARAMETER
            ),
            *structure.crosses(anchor, Xnew, blank).values(),
        ]
        random = {
            *regression.random_slots,
            *(s for s, each in enumerate(slots) if unknowns([each])),
        }
        options = PlannerOptions(form, regression.solver, tuple(sorted(random)))
        selection = tuple(sorted(quantity.selection(structure)))
        initial = initial_values(regression.model)
        return cls(
            name,
            options,
            selection,
            regression.y.ndim == 2,
            jitter,
            parameters,
            initial,
            regression,
        )

    @property
    def never_scored(self) -> bool:
        """Whether no log density has been asked of it, so that no sampler can have included it."""
        return "_relative_jitter" not in vars(self)

    def shape(self, parameters: Tensors) -> tuple[TensorLike, TensorLike]:
        data, *_, slots, _ = ConditionalInputs.of(self.options.form, parameters)
        return data.y.shape[0] if self.replicated else 1, length_of(slots[0])

    def centre(self, parameters: Tensors) -> TensorVariable:
        return self.draws(parameters, -1, pt.constant(0))[0]

    def draws(
        self, parameters: Tensors, count: TensorVariable, seed: TensorVariable
    ) -> TensorVariable:
        options = replace(self.options, slack=self.conditions_on.observation.slack)
        return ConditionalDraws(options, self.selection)(count, seed, *parameters)

    def log_density(self, parameters: Tensors, rows: TensorVariable) -> TensorVariable:
        self.options.method.require("conditional density")
        # log p(new | y) = log p(y, new) − log p(y), and both are evidences.
        joint = Evidence.of(
            self._joint_options, self._joint(parameters, rows, self._relative_jitter)
        )
        data = Evidence.of(
            self.options, ConditionalInputs.of(self.options.form, parameters).data.flat()
        )
        data = stretched(data, (rows.shape[0],)) if self.replicated else data[0]
        return pt.switch(pt.isinf(data), -np.inf, joint - data)

    @cached_property
    def _joint_options(self) -> PlannerOptions:
        """Return the options for the data and the new inputs as one data set.

        A term that is not predicted is multiplied by a feature that is 0 at the new inputs. So is
        correlated noise, and its fresh copy there by one that is 0 at the data.
        """
        form = self.options.form
        old, new = (DotProduct("a mask", (), len(form.roles) + i) for i in range(2))
        terms: list[KernelTerm] = []
        for term in form.terms:
            masks: list[tuple[Leaf, ...]] = [(old,)]
            if term.index in self.selection:
                masks = [(old,), (new,)] if term.summand == NOISE else [()]
            for mask in masks:
                terms.append(replace(term, index=len(terms), leaves=term.leaves + mask))
        joint = Form(tuple(terms), (*form.roles, Role.ROWS, Role.ROWS))
        solver = self.options.solver if self.options.method.takes_any_kernel else "auto"
        return PlannerOptions(joint, solver, self.options.random_slots, merge_repeats=False)

    def _joint(self, parameters: Tensors, rows: TensorVariable, relative: float) -> list[Any]:
        form = self.options.form
        data, new_mean, white, variance, new_slots, crosses = ConditionalInputs.of(form, parameters)
        y, mean, noise, scale_prior, slots = *data[:-1], list(data.slots)
        k, n, m = rows.shape[0], y.shape[1], rows.shape[1]
        for slot, role in enumerate(form.roles):
            if role is Role.ROWS:
                slots[slot] = pt.concatenate([slots[slot], new_slots[slot]])
            elif role is Role.PAIRS:
                blocks = [slots[slot], crosses[slot].T], [crosses[slot], new_slots[slot]]
                slots[slot] = pt.concatenate([pt.concatenate(each, axis=1) for each in blocks])
        is_data = pt.concatenate([pt.ones((n, 1)), pt.zeros((m, 1))])
        white = white + (self.jitter or 0.0) + relative * variance
        return [
            pt.concatenate([stretched(y, (k,)), rows], axis=1),
            pt.concatenate([stretched(mean, (k, n)), stretched(new_mean, (k, m))], axis=1),
            pt.concatenate([stretched(noise, (n,)), stretched(white, (m,))]),
            scale_prior,
            *slots,
            is_data,
            1 - is_data,
        ]

    @cached_property
    def _relative_jitter(self) -> float:
        """Return what the density needs at the new inputs. Draws need none, so it is found late."""
        if self.jitter is not None:
            return 0.0
        rows = pt.zeros(self.shape(self.original))
        trials = Trials(self._joint(self.original, rows, 0.0), self._joint_options, self.initial)
        amount = least_jitter(trials, first_row=trials.value(self.original[0].shape[1]))
        if amount:
            warn(
                f"The density of {self.name!r} needs jitter of {amount:.0e} of the kernel's "
                "variance, since the new inputs are so close. Its forward draws have none. Add "
                "gp.conditional after pm.sample, or pass jitter= to choose the amount.",
                JitterWarning,
            )
        return amount
