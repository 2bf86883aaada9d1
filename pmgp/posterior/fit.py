"""A regression with draws of its hyperparameters, and the loop over those draws."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import cloudpickle
import numpy as np

from pmgp.algebra.points import Points
from pmgp.algebra.validity import check_kernel
from pmgp.binding.regression import Regression
from pmgp.binding.source import Draws
from pmgp.conditioning.conditioned import Conditioned
from pmgp.conditioning.jobs import ArrayJob
from pmgp.data.observed import check_inputs
from pmgp.errors import JitterWarning, warn
from pmgp.graphs.evaluator import Evaluator
from pmgp.jit.cores import usable_cores
from pmgp.jit.threads import one_blas_thread
from pmgp.posterior.accuracy import Accuracy
from pmgp.posterior.execution import Execution, in_order
from pmgp.posterior.replay import ReplayedJob
from pmgp.solvers.method import Choice
from pmgp.solvers.observations import EvidenceInputs, Observations
from pmgp.solvers.planner import Planner
from pmgp.solvers.seam import BLOCK_ENTRIES

Array = np.ndarray
# A draw's number, then anything else that the job needs.
type Task = tuple[Any, ...]
type PerDraw[T] = Callable[..., T]

_THREADS_MEMORY = 2**28
_JUDGED_DRAWS, _JUDGED_ROWS = 8, 100_000
# Rough costs, to decide when threads are worth having.
_SECONDS_AN_ENTRY, _SECONDS_A_DRAW = 2e-8, 3e-4
# A slower draw gains nothing from replay. Each thread records afresh, so threads need many draws.
_MOST_REPLAYED_SECONDS, _FEWEST_FOR_THREADS = 0.02, 1000


class Fit:
    """A GP regression on k replicates of n rows, at each draw of the hyperparameters.

    `data(draw)` gives the arrays that define one regression, `conditioned(draw)` its posterior, and
    `first` is the `Observations` of the first draw.
    """

    has_data, _kind = True, Conditioned

    def __init__(self, regression: Regression, draws: Draws) -> None:
        self.regression, self.draws, self.structure = regression, draws, regression.structure
        room = regression.observation.room_for_sites
        self.data = Evaluator(regression.graphs, draws.fixed, draws.drawn, room)
        moves = EvidenceInputs.of([i in self.data.varying for i in range(len(regression.graphs))])
        self.varying = frozenset(slot for slot, moving in enumerate(moves.slots) if moving)
        self.planner = Planner(
            self.structure.form, regression.solver, self.varying, draws.count, data_may_change=False
        )
        self.planner.of_sites = not regression.observation.noise_is_additive
        self.planner.slack = regression.observation.slack
        self.first = self.observations(0)
        self.k, self.n = self.first.y.shape
        self._y = (
            Evaluator([regression.y], draws.fixed, draws.drawn)
            if regression.observation.outcome
            else None
        )
        self.y_varies = moves.y if self._y is None else bool(self._y.varying)
        self.reported_jitter = 0.0

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle for an executor's workers. Files use `io.record`, which outlasts a version."""
        state = {"reported_jitter": self.reported_jitter}
        return type(self), (self.regression, replace(self.draws, others={}, origin=None)), state

    def observations(self, draw: int) -> Observations:
        return Observations.of(self.structure.form, self.data(draw))

    @cached_property
    def observed(self) -> Array:
        """The first draw's y, (k, n). Under a likelihood, `first` has sites or f in its place."""
        return self.first.y if self._y is None else self._y(0)[0][None].astype(float)

    @cached_property
    def accuracy(self) -> Accuracy | None:
        """The error of an approximate observation model, at a few evenly spaced draws."""
        job = self.regression.observation.error(self.regression, self.draws)
        if job is None:
            return None
        # The job has factors of its own, and a large map has no room for both.
        vars(self).pop("_only", None)
        count = min(self.draws.count, _JUDGED_DRAWS, -(-_JUDGED_ROWS // self.n))
        tasks = [(draw,) for draw in self.draws.evenly_spaced(count)]
        return Accuracy.of(self.run(job, tasks)[0])

    @property
    def inputs(self) -> Array:
        """X as numbers, (n, p), in its own dtype. If X is random, it is that of the first draw."""
        return self.first.points.values[0].astype(self.regression.X.dtype, copy=False)

    def require_data(self, job: str) -> None:
        if not self.has_data:
            raise ValueError(
                f"{job} needs observations, and a prior has none. Pass gp.posterior(idata), or add "
                "some with update."
            )

    def require_observations(self, job: str) -> None:
        """Refuse a prior, and a y that differs from draw to draw."""
        self.require_data(job)
        if not (observation := self.regression.observation).noise_is_additive:
            observation.require_outcome(job)
        if self.y_varies:
            raise ValueError(
                f"{job} needs observations, and y is a free variable. Pass it as observed data, "
                "and fit the model again."
            )

    def check(self) -> None:
        """Raise now if the first draw's kernel is unusable."""
        terms, points = self.structure.form.terms, self.first.points
        if self.regression.coordinates is None:
            check_inputs(points.values[0])
        if self.regression.likelihood is not None:
            self.regression.likelihood.values.check(self.observed)
        check_kernel(terms, points)
        with np.errstate(all="ignore"):
            conditioned = self.conditioned(0)
            conditioned.log_evidence()
        self._report(conditioned.jitter)

    @cached_property
    def choice(self) -> Choice:
        return self.planner.choice(*self._costliest())

    def explain(self) -> str:
        solver = self.planner.explain(*self._costliest())
        text = self.regression.observation.explain(self.regression, solver)
        return text if self.accuracy is None else f"{text}\n{self.accuracy.explain()}"

    def _costliest(self) -> tuple[Points, Array]:
        """Return the points and the noise of the draw that costs the most."""
        costliest, points = 0, self.first.points
        lengths = [leaf.slot_of("ls") for leaf in self.planner.harmonics(points)]
        if not self.varying.isdisjoint(lengths):
            graphs = [self.regression.inputs.slots[slot] for slot in lengths]
            values = Evaluator(graphs, self.draws.fixed, self.draws.drawn)
            costliest = min(
                range(self.draws.count), key=lambda i: np.abs(np.hstack(values(i))).min()
            )
        batch = self.planner.batches(self.observations(costliest))[0]
        return batch.points, batch.noise

    def conditioned_on(self, data: Sequence[Array] | Callable[[], Sequence[Array]]) -> Conditioned:
        """Return the posterior for one draw's `data`, or for a function that gives them."""
        form = self.structure.form  # A cycle through `self` would keep all its arrays alive.

        def observations() -> Observations:
            return Observations.of(form, data() if callable(data) else data)

        return self._kind(self.planner, observations, self._observed_rows)

    @cached_property
    def _observed_rows(self) -> Array | None:
        """Where y is observed, if the regression is on draws of f, which hide that."""
        is_sampled = self.has_data and self.regression.observation.f is not None
        return ~np.isnan(self.observed) if is_sampled else None

    @cached_property
    def _only(self) -> Conditioned:
        return self.conditioned_on(self.data(0))

    def conditioned(self, draw: int) -> Conditioned:
        return self.conditioned_on(partial(self.data, draw)) if self.data.varying else self._only

    def _report(self, jitter: tuple[float, float]) -> None:
        if jitter[0] > self.reported_jitter:
            self.reported_jitter = jitter[0]
            warn(
                f"The covariance did not factor accurately, so jitter of {jitter[1]:.3g} "
                f"({jitter[0]:.0e} of the kernel's variance) was added to the noise variance. Some "
                "inputs are too close for this little noise; pass a larger sigma or jitter= to "
                "choose the amount.",
                JitterWarning,
            )

    def run[T](
        self, job: PerDraw[T], tasks: Sequence[Task], stop: threading.Event | None = None
    ) -> tuple[list[T], tuple[float, float]]:
        """Return the job's results, and the most jitter. Equal draws in a row share a solver."""
        results, jitter, last = [], (0.0, 0.0), None
        with np.errstate(all="ignore"), self.choice.plan.threads():
            for task in tasks:
                if stop is not None and stop.is_set():
                    break
                if (original := self.data.original(task[0])) != last:
                    conditioned, last = self.conditioned(original), original
                results.append(job(conditioned, *task))
                jitter = max(jitter, conditioned.jitter)
        return results, jitter

    def each_draw[T](
        self, job: PerDraw[T], execution: Execution, entries: int, about_f: bool = True
    ) -> Iterator[T]:
        """Yield `job(conditioned, draw)` for every draw, as `map` does."""
        tasks = [(draw,) for draw in range(self.draws.count)]
        return self.map(job, tasks, execution, entries, about_f)

    def map[T](
        self,
        job: PerDraw[T],
        tasks: Sequence[Task],
        execution: Execution,
        entries: int,
        about_f: bool = True,
    ) -> Iterator[T]:
        """Yield `job(conditioned, *task)` for each task in order.

        `entries` is about the size of one result, and sets the chunks and the number of threads. A
        job `about_f` raises if the error of Laplace's approximation would make it misleading.
        """
        if about_f and self.accuracy is not None:
            self.accuracy.require()
        plan = self.choice.plan
        seconds = plan.seconds + _SECONDS_AN_ENTRY * entries
        # A thread holds a solver, and temporaries that are at their largest for a full block.
        held = (
            plan.memory
            + 64 * entries
            + 48 * BLOCK_ENTRIES * min(entries / plan.block_size(self.n), 1)
        )
        workers = min(usable_cores(), int(_THREADS_MEMORY // held), len(tasks))
        size = max(1, min(int(0.1 / (seconds + _SECONDS_A_DRAW)), BLOCK_ENTRIES // (4 * entries)))
        gains_from_threads = seconds > _SECONDS_A_DRAW
        if isinstance(job, ArrayJob) and self.data.varying and seconds < _MOST_REPLAYED_SECONDS:
            job = cast("PerDraw[T]", ReplayedJob(job, self.data, self.conditioned_on, len(tasks)))
            gains_from_threads |= len(tasks) >= _FEWEST_FOR_THREADS
        executor, work = execution.executor, partial(self.run, job)
        with ExitStack() as stack:
            if executor is not None:
                # Each piece carries the whole fit to its worker, so pieces are few.
                size, workers = max(1, min(-(-len(tasks) // 32), BLOCK_ENTRIES // entries)), 16
                work = partial(_run_pickled, cloudpickle.dumps(work))
            elif workers > 1 and gains_from_threads and len(tasks) > size:
                stack.enter_context(one_blas_thread)
                executor, stop = ThreadPoolExecutor(workers), threading.Event()
                work = partial(work, stop=stop)
                # After Ctrl-C, each thread ends with its present task, and nothing waits for it.
                stack.callback(executor.shutdown, wait=False, cancel_futures=True)
                stack.callback(stop.set)
            execution = stack.enter_context(execution.showing())
            pieces = (tasks[start : start + size] for start in range(0, len(tasks), size))
            done = (
                map(work, pieces) if executor is None else in_order(executor, work, pieces, workers)
            )
            for results, jitter in done:
                self._report(jitter)
                execution.advance(len(results) / len(tasks))
                yield from results


def _run_pickled(work: bytes, tasks: Sequence[Task]) -> Any:
    return cloudpickle.loads(work)(tasks)
