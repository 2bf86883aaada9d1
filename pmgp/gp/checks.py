"""Tries a model when it is built, so that faults raise then and not as −inf in the sampler."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from pytensor.graph.basic import Variable

from pmgp.algebra.covariance import diagonal
from pmgp.algebra.points import Role
from pmgp.algebra.validity import check_semidefinite, check_shapes, check_values
from pmgp.conditioning import likelihood
from pmgp.errors import InvalidKernelError, NotPositiveDefiniteError
from pmgp.graphs.evaluator import Evaluator, unknowns
from pmgp.graphs.typical import InitialValues, central_values, prior_values
from pmgp.solvers.escalation import jitter_ladder
from pmgp.solvers.memory import require_memory
from pmgp.solvers.method import Choice
from pmgp.solvers.observations import EvidenceInputs, Observations
from pmgp.solvers.options import PlannerOptions
from pmgp.solvers.planner import Planner

Array = np.ndarray

# The ends of a prior are the second smallest and largest of this many draws: about 1% and 99%.
_PRIOR_DRAWS = 200
# Noise above this share of the kernel's variance always lets the covariance factor.
_AMPLE_NOISE = 1e-8


class Trials:
    """The `Observations` at the initial point, at a few prior draws and in the priors' tails."""

    def __init__(
        self, graphs: Sequence[Variable], options: PlannerOptions, initial: InitialValues
    ) -> None:
        self.graphs, self.options, self.terms = graphs, options, options.form.terms
        self.planner, self.centre = options.planner(evaluations=1), central_values(graphs, initial)
        self.planner.adds_jitter, self.inputs = False, EvidenceInputs.of(graphs)

    def value(self, graph: Variable) -> Array:
        return Evaluator([graph], self.centre)()[0]

    def _at(self, values: dict[Variable, Array]) -> Observations:
        if opaque := self.options.form.roles.count(Role.PAIRS):
            require_room_for_opaque(len(self.value(self.inputs.X)), opaque)
        return Observations.of(self.options.form, Evaluator(self.graphs, values)())

    @cached_property
    def central(self) -> Observations:
        return self._at(self.centre)

    @cached_property
    def _prior(self) -> dict[Variable, Array]:
        return prior_values(self.graphs, _PRIOR_DRAWS)

    def extremes(
        self, slots: Sequence[int], ends: tuple[int, ...] = (1, -2)
    ) -> Iterator[Observations]:
        """Yield the observations with each of these parameters at the ends of its prior."""
        for slot in slots if slots and self._prior else ():
            graph = self.inputs.slots[slot]
            values = Evaluator([graph], drawn=self._prior)
            order = np.argsort([np.abs(values(draw)[0]).mean() for draw in range(_PRIOR_DRAWS)])
            for draw in order[list(ends)]:
                own = {each: self._prior[each][draw] for each in unknowns([graph])}
                yield self._at(self.centre | own)

    def every(self) -> Iterator[Observations]:
        """Yield the initial point, a few prior draws, then the ends of each parameter's prior."""
        yield self.central
        for draw in range(8 if self._prior else 0):
            yield self._at({each: draws[draw] for each, draws in self._prior.items()})
        roles = self.options.form.roles
        yield from self.extremes(
            [s for s in self.options.random_slots if roles[s] is Role.PARAMETER]
        )

    def choice_at(self, observations: Observations) -> Choice:
        check_shapes(self.terms, observations.points)
        check_values(self.terms, observations.points)
        batch = self.planner.batches(observations)[0]
        choice = self.planner.choice(batch.points, batch.noise)
        check_semidefinite(self.terms, observations.points)
        # The diagonal meets every input, so it finds a bad output index or an input out of range.
        diagonal(self.terms, observations.points)
        return choice

    def explain(self) -> str:
        if (observations := self.hardest()) is None:
            raise ValueError(
                "The kernel is not valid at the initial point. Give its priors an initval."
            )
        batch = self.planner.batches(observations)[0]
        return self.planner.explain(batch.points, batch.noise)

    def hardest(self) -> Observations | None:
        """Return the trial that needs the costliest solver. Raise if no trial is valid."""
        errors = []
        for observations in self.every():
            try:
                with np.errstate(all="ignore"):
                    choices = [(self.choice_at(observations).plan.seconds, observations)]
            except InvalidKernelError as error:
                errors.append(error)
                continue
            lengths = [leaf.slot_of("ls") for leaf in self.planner.harmonics(observations.points)]
            for shortest in self.extremes(
                [s for s in lengths if s in self.options.random_slots], (1,)
            ):
                try:
                    choices.append((self.choice_at(shortest).plan.seconds, shortest))
                except InvalidKernelError:
                    continue
            return max(choices, key=lambda pair: pair[0])[1]
        # An improper prior gives no draws, and its initial point alone proves nothing.
        if len(errors) > 1 or not self.centre:
            raise errors[0]
        return None


def require_room_for_opaque(n: int, count: int) -> None:
    require_memory(
        8.0 * n * n * (1 + 8 * count),
        f"Evaluating cov_func, which only the dense solver can take, on {n:,} rows",
        "Use a kernel with structure, such as Matern52 on one input, or approximate this one "
        "with pmgp.cov.InducingPoints.",
    )


def least_jitter(trials: Trials, first_row: int | Array = 0) -> float:
    """Return the relative jitter on the rows from `first_row` on that lets every trial factor."""
    amount, planner = 0.0, trials.planner
    for observations in trials.every():
        rows = np.arange(len(observations.points)) >= first_row
        try:
            with np.errstate(all="ignore"):
                variance = diagonal(trials.terms, observations.points).mean()
                least = np.nanmin(np.broadcast_to(observations.noise, len(rows))[rows])
                if least > 1e3 * _AMPLE_NOISE * variance:
                    break
                if least <= _AMPLE_NOISE * variance:
                    ladder = jitter_ladder(trials.choice_at(observations).plan, observations.noise)
                    while not _factors(planner, observations, amount * variance * rows):
                        amount = next(each for each in ladder if each > 1.5 * amount)
        except InvalidKernelError:
            continue
    return amount


def _factors(planner: Planner, observations: Observations, added: Array) -> bool:
    noise = observations.noise + added if added.any() else observations.noise
    try:
        likelihood.log_evidence(planner, replace(observations, noise=noise))
    except NotPositiveDefiniteError:
        return False
    return True
