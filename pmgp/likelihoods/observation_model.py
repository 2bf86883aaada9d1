"""How y arises from f. Everything that depends on the kind of GP goes through this one object."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pmgp.conditioning.conditioned import Conditioned
from pmgp.likelihoods.outcome import Outcome
from pmgp.solvers.observations import EvidenceInputs
from pmgp.solvers.options import PlannerOptions
from pmgp.structure.structure import Structure

Array = np.ndarray
# Work for one draw of the hyperparameters, given its Gaussian regression and its number.
type DrawJob[T] = Callable[[Conditioned, int], T]
# For a draw's number, the variance that an approximate kernel omits at the predicted rows:
# one value for each, or one for all.
type Omitted = Callable[[int], Array]


class Problem(Protocol):
    """A GP's prior at the data, and the data, as graphs. A `Regression` is one."""

    @property
    def structure(self) -> Structure: ...
    @property
    def X(self) -> Array | TensorVariable: ...
    @property
    def y(self) -> TensorVariable: ...
    @property
    def prior(self) -> EvidenceInputs[TensorVariable]: ...
    @property
    def options(self) -> PlannerOptions: ...


class Values(Protocol):
    """Values of the graphs' variables: one for all draws, or one for each. `Draws` has them."""

    @property
    def fixed(self) -> Mapping[Variable, Array]: ...
    @property
    def drawn(self) -> Mapping[Variable, Array]: ...
    @property
    def count(self) -> int: ...


class Predicted(NamedTuple):
    """Rows predicted from other rows: (replicates, n), with NaN where y is not observed.

    The moments are those of y under Gaussian noise, and those of f under a likelihood.
    """

    mean: Array
    scale: Array  # the sd, or Student's scale
    df: Array
    log_density: Array  # of y, by row or by group


class Extended(NamedTuple):
    """One draw's log evidence without some new rows and with them. Only their difference counts."""

    before: float  # NaN unless it comes free
    after: float
    f: Array | None = None  # at all the rows, if it is sampled


class ApproximationError(NamedTuple):
    """How far the Gaussian for f at each observed row is from the exact posterior."""

    centre: Array  # the exact mean less the approximate one, in sds
    width: Array  # the log of the exact sd over the approximate one


class ObservationModel(ABC):
    """Gaussian noise, a likelihood under Laplace's approximation, or sampled values of f.

    Each gives Gaussian *sites*: pseudo-observations of f, with variances, such that ordinary GP
    regression on them is the posterior of f at one draw. So no solver knows of a likelihood.
    """

    # The distribution of y given f, unless it is Gaussian noise or is not known.
    outcome: Outcome | None = None
    # The model's variable for f at the data, unless f is integrated out.
    f: TensorVariable | None = None
    # Whether y is f plus the noise of the regression itself, and so on the scale of f.
    noise_is_additive: ClassVar[bool] = False
    # The bytes in which a posterior keeps its draws' sites, if they are costly to find again.
    room_for_sites: ClassVar[int] = 0
    # How many draws a backtest takes by default, if not all.
    backtest_draws: ClassVar[int | None] = None
    # What every result carries in its attributes.
    attrs: ClassVar[Mapping[str, str]] = {}

    @abstractmethod
    def sites(self, problem: Problem) -> EvidenceInputs[TensorVariable]:
        """Return the Gaussian regression whose posterior is that of f."""

    @abstractmethod
    def evidence(self, problem: Problem, values: Values) -> DrawJob[Array]:
        """Return the job for the log evidence, and its fit, complexity and constant terms."""

    @abstractmethod
    def leave_out(
        self, problem: Problem, values: Values, omitted: Omitted, group_of: Array | None = None
    ) -> DrawJob[Sequence[Array]]:
        """Return the job that predicts each row, or each numbered group, from all the others.

        It gives the fields of `Predicted`.
        """

    @abstractmethod
    def one_step(
        self, problem: Problem, values: Values, omitted: Omitted, times: Array, skipped: int = 0
    ) -> DrawJob[Predicted]:
        """Return the job that predicts each row from the earlier ones, but for a few `skipped`."""

    @abstractmethod
    def forecast(
        self,
        problem: Problem,
        values: Values,
        omitted: Omitted,
        times: Array,
        windows: Array,
        targets: list[Array],
    ) -> DrawJob[tuple[Predicted, Array]]:
        """Return the job that predicts the `targets` in each window (cut-off, end], end to end.

        It also gives the log evidence of the rows up to each cut-off, and last that of all rows.
        """

    def with_rows(self, outcome: Outcome | None, n: int) -> ObservationModel:
        """Return this model for data of n rows, whose values by row are in `outcome`."""
        return self

    def extend(self, problem: Problem, values: Values, old: int) -> DrawJob[Extended]:
        """Return the job that weighs a draw which was made for the first `old` rows."""
        evidence = self.evidence(problem, values)
        return lambda conditioned, draw: Extended(np.nan, evidence(conditioned, draw)[0])

    def error(self, problem: Problem, values: Values) -> DrawJob[ApproximationError] | None:
        """Return the job that measures the sites' error, or None if they are exact."""
        return None

    @property
    def slack(self) -> float:
        """The `Points.slack` with which to condition on the sites."""
        return 1.0

    def white_in_f(self, problem: Problem) -> Mapping[int, TensorVariable]:
        """Return the variance of any white noise that each summand has beside its kernel's."""
        return {}

    def row_weights(self, problem: Problem, values: Values) -> Callable[[int], Array] | None:
        """If f is sampled, return each row's −∂² log p(y | f) at a draw, as a function of it."""
        return None

    def check_draws(self, values: Values) -> None:
        """Raise if these values are not enough for a posterior of f."""
        return

    def note(self, problem: Problem) -> str:
        """Return what a posterior's `repr` must say of the method, if anything."""
        return ""

    def explain(self, problem: Problem, solver: str) -> str:
        """Return the account of the solver, with what this model adds to it."""
        return solver

    def require_outcome(self, job: str) -> Outcome:
        if self.outcome is None:
            raise ValueError(
                f"{job} needs the likelihood, and LatentGP.prior does not know it. Use "
                "LatentGP.observe, or pass draws of f to your own distribution."
            )
        return self.outcome

    def require_additive_noise(self, job: str, way_out: str) -> None:
        if not self.noise_is_additive:
            raise ValueError(f"{job} needs Gaussian noise, as ConjugateGP has. {way_out}")
