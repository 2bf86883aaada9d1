"""What `solver=` asks for. Code outside the solvers asks this object, and never which it is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from pmgp.algebra.form import Terms
from pmgp.algebra.points import Points
from pmgp.errors import Declined
from pmgp.solvers.observations import Observations
from pmgp.solvers.root import Jitter, RootPlan
from pmgp.solvers.seam import Plan, PlanRequest

Array = np.ndarray
# What not every solver can do: integrals of f, the covariance of its mean over fresh noise, the
# log density of f at new inputs, and the sites of a likelihood, whose noise differs in every row.
type Ability = Literal["integrals", "sampling covariance", "conditional density", "sites"]


@dataclass(frozen=True)
class Choice:
    """The plan that was taken, and what became of the other solvers."""

    plan: Plan
    declined: dict[str, str] = field(default_factory=dict)  # why each other solver does not apply
    slower: dict[str, float] = field(default_factory=dict)  # the seconds of those that do


@dataclass(frozen=True)
class DrawRequest:
    """What a solver needs to draw from the prior at `request.points`."""

    request: PlanRequest
    count: int
    rng: np.random.Generator
    data_rows: int  # the first rows are the data, and may lie on a lattice that the others do not
    kept: dict[Hashable, Any]  # what a solver may keep for the next draw of the same kernel


class Method(ABC):
    """A way to solve: one exact solver, the choice among them all, or an approximation."""

    setting: Any  # what the user passed as `solver=`
    label: str  # the same, as it is typed
    is_automatic = False
    takes_any_rows = False  # whether it applies to any other rows, if it does to these
    takes_any_kernel = False
    uses_bumps = True  # whether it may write `ExpQuad` as a sum of Gaussian bumps
    # What to try if even it does not fit in memory.
    when_too_large = "Use fewer rows, or approximate the kernel with pmgp.cov.InducingPoints."

    @property
    def approximation(self) -> ApproximateMethod | None:
        """What it offers as an approximation, or None if it is exact."""
        return None

    @abstractmethod
    def choose(self, terms: Terms, request: PlanRequest) -> Choice:
        """Return the plan, or raise `Declined`."""

    @abstractmethod
    def roots(self, terms: Terms, request: PlanRequest, jitter: Jitter) -> tuple[RootPlan, ...]:
        """Return independent square roots whose covariances add up to the terms', or decline."""

    def refusal(self, reason: Declined) -> ValueError:
        return ValueError(f'solver={self.label} cannot be used. {reason} Pass solver="auto".')

    def require(self, ability: Ability) -> None:
        """Raise an error with the way out, unless it has this ability."""
        return

    def approximated(self, terms: Terms) -> Terms:
        """Return the terms that do not stay exact."""
        return ()


class ApproximateMethod(Method):
    """A method whose `setting` is filled in from the kernel and the data, and kept with the fit."""

    @property
    def approximation(self) -> ApproximateMethod:
        return self

    @property
    @abstractmethod
    def named(self) -> Any:
        """The `setting` as the user gave it."""

    @abstractmethod
    def settled(self, terms: Terms, points: Callable[[], Points]) -> Any:
        """Return the `setting`, with any default that rests on the kernel's values filled in."""

    @abstractmethod
    def layout(self, terms: Terms, points: Points) -> Any:
        """Return the `setting` in full."""

    @abstractmethod
    def layout_at(self, terms: Terms, points: Points, noise: float | None = None) -> Any:
        """Return the `setting` that suits these parameter values, and this noise variance."""

    @abstractmethod
    def without_data(self, terms: Terms, points: Points) -> Any:
        """Return the `setting` where there are no data to fit it to, as in earlier versions."""

    @abstractmethod
    def quick(self, terms: Terms, on_y: bool) -> Any:
        """Return a `setting` that is good enough to find the hyperparameters with."""

    @abstractmethod
    def candidates(
        self, terms: Terms, data: Observations, is_gaussian: bool
    ) -> Sequence[tuple[Any, Array]]:
        """Return settings, the cheapest first, with the shares of the limits that each may have."""

    @abstractmethod
    def for_part(self, every: Terms, terms: Terms, points: Points) -> Any:
        """Return the `setting` that gives some of the terms the same prior on their own."""

    @abstractmethod
    def coordinates(self, terms: Terms, data: Points, points: Points) -> Array:
        """Return the points, (n, p), in the coordinates whose distances it goes by."""

    @abstractmethod
    def record(self) -> bytes:
        """Return what a trace or a file must hold of the `setting`, besides what is `named`."""

    @abstractmethod
    def from_record(self, record: bytes) -> Any:
        """Return the `setting` of a record, unless that is for another model."""

    @abstractmethod
    def draw(self, every: Terms, terms: Terms, job: DrawRequest) -> Array:
        """Return prior draws (n, count) of these, among `every` term that is `approximated`."""
