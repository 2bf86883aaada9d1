"""A planner as an Op holds it: by options that can be compared and pickled."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from pmgp.algebra.form import Form, leaves_of
from pmgp.solvers.choice import Requested, method_of
from pmgp.solvers.costs import SAMPLER_CALLS
from pmgp.solvers.method import Method
from pmgp.solvers.planner import Planner


@dataclass(frozen=True)
class PlannerOptions:
    """What an Op needs to make its `Planner`."""

    form: Form
    solver: Requested
    random_slots: tuple[int, ...]
    merge_repeats: bool = True
    slack: float = 1.0  # as in `Points`

    @property
    def method(self) -> Method:
        return method_of(self.solver)

    @property
    def fixed_slots(self) -> frozenset[int]:
        """The inputs that an approximation rests on, in which there is no gradient."""
        local = self.method.approximated(self.form.terms)
        return frozenset(slot for leaf in leaves_of(local) for slot in (0, leaf.slot))

    def planner(
        self, also_varying: frozenset[int] = frozenset(), evaluations: int = SAMPLER_CALLS
    ) -> Planner:
        varying = also_varying | set(self.random_slots)
        planner = Planner(self.form, self.solver, varying, evaluations, self.merge_repeats)
        planner.slack = self.slack
        return planner


@lru_cache(maxsize=16)
def kept_planner(
    options: PlannerOptions,
    also_varying: frozenset[int] = frozenset(),
    evaluations: int = SAMPLER_CALLS,
) -> Planner:
    """Return a planner for an Op. Ops are never freed, and plans hold copies of the data."""
    return options.planner(also_varying, evaluations)
