"""The posterior of the parameters that are left to the sampler, and the way back to the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pmgp.errors import Declined
from pmgp.graphs.batches import BatchFunction, size_of
from pmgp.graphs.formula import FAILURES, FormulaOp
from pmgp.inference.parameters import joined, log_density, split
from pmgp.inference.reading import ModelReading
from pmgp.inference.sites import RowLaw, StandIn
from pmgp.inference.skew import SkewedStandIn
from pmgp.posterior.execution import Execution

Array = np.ndarray

# One piece of work holds about this many entries in its widest array.
_PIECE_ENTRIES, _LARGEST_PIECE = 2**18, 256
# Recovered normals fit their equations to this many sds of the noise, within this many steps.
_MISFIT, _MOST_STEPS = 1e-5, 8
_ROWS_FOR_FIXED_SITES = 1000
# Where the log likelihood is probed for log-concavity, in prior sds from the mode.
_PROBES = np.linspace(-4, 4, 33)[:, None]


class Unsuitable(Declined):
    """These variables must be left to the sampler after all. The message says why."""

    def __init__(self, reason: str, normals: Sequence[Variable]) -> None:
        super().__init__(reason)
        self.normals = normals


class Evaluated(NamedTuple):
    """The log density at some points. Under a likelihood it is an estimate, from `normals`."""

    log_density: Array  # (points,)
    signs: Array  # (points, blocks): which of each pair of opposite draws is kept
    draws: list[Array]  # each block's η at that draw, if it was asked for


class MarginalPosterior:
    """A point has the sampled variables' unconstrained values, side by side."""

    def __init__(self, reading: ModelReading, cores: int, execution: Execution) -> None:
        self.reading, self.folder, self.model = reading, reading.folder, reading.parameters.model
        self.inputs = [reading.parameters.inputs[each] for each in reading.sampled]
        self.initial = joined([self.folder.values[each] for each in self.inputs], 1)[0]
        self.cores, self.execution, self.evaluations = cores, execution, 0
        self.laws = {
            place: RowLaw(block, self.folder)
            for place, block in enumerate(reading.blocks)
            if block.sd is None
        }
        self.stand_ins = {
            place: StandIn(block, self.folder)
            for place, block in enumerate(reading.blocks)
            if place not in self.laws
        }
        self.noises = [
            self.folder.input(
                "noise", np.zeros(len(x.y) if i in self.laws else self.stand_ins[i].equations)
            )
            for i, x in enumerate(reading.blocks)
        ]
        # Every standard normal that a full draw takes, and the places of each block's among them.
        self.normals = [*reading.normals.values(), *self.noises]
        sizes = list(map(size_of, self.normals))
        self.owns = [
            np.repeat([each is noise or each in block.normals for each in self.normals], sizes)
            for block, noise in zip(reading.blocks, self.noises, strict=True)
        ]
        self.has_fixed_sites = self.has_skewed_draws = False
        self.fit_sites_at(self.initial)

    @cached_property
    def _other_terms(self) -> TensorVariable:
        """The log density of all that is not in a block."""
        model, integrated = self.model, {block.variable for block in self.reading.blocks}
        data = [each for each in (*model.observed_RVs, *model.potentials) if each not in integrated]
        return log_density(model, [*self.reading.sampled, *data], self.folder)

    def function(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> BatchFunction:
        return BatchFunction([*self.inputs, *inputs], self.folder(outputs))

    def pieces[T](self, work: Callable[[slice], T], count: int, width: int) -> Iterator[T]:
        """Yield `work` of each piece of `count` points, in order. The result ignores the cores."""
        size = int(np.clip(_PIECE_ENTRIES // width, 4, _LARGEST_PIECE))
        first, *others = (slice(start, min(start + size, count)) for start in range(0, count, size))
        yield work(first)
        if self.cores == 1 or len(others) < 2 or not self._is_heavy(width):
            yield from map(work, others)
            return
        pool = ThreadPoolExecutor(self.cores)
        try:
            yield from pool.map(work, others)
        finally:
            pool.shutdown(cancel_futures=True)

    def _is_heavy(self, width: int) -> bool:
        """Whether most of the time goes to work that frees the interpreter for other threads."""
        return width > 1000 or self.seconds > 3e-4

    @cached_property
    def seconds(self) -> float:
        """The time of the solvers' gradients, by their own reckoning."""
        plans = [each.covariance.plan().seconds for each in self.stand_ins.values()]
        sizes = [
            max(map(size_of, node.inputs))
            for node, *_ in self._smooth.steps
            if isinstance(node.op, FormulaOp)
        ]
        return max(sum(plans), 1e-6 * max(sizes, default=0))

    # The sites

    def fit_sites_at(self, point: Array) -> None:
        """Fit each likelihood's sites at the mode of η for this point."""
        for place, law in self.laws.items():
            try:
                found = self.function([], law.mode)(1, *split(point[None], self.inputs))
            except FAILURES:
                raise Unsuitable(
                    "the mode of its likelihood was not found", law.block.normals
                ) from None
            (mode,), (variances,) = found
            self.fit_sites(place, point, mode, 1e-4 * np.minimum(variances, law.variance))

    def fit_sites(self, place: int, point: Array, mean: Array, variance: Array) -> None:
        def at_point(graph: TensorVariable) -> Array:
            return self.function([], [graph])(1, *split(point[None], self.inputs))[0][0]

        law = self.laws[place]
        kind = SkewedStandIn if self.has_skewed_draws else StandIn
        self.stand_ins[place] = kind(
            law.block, self.folder, law, (mean, variance), at_point, self.has_fixed_sites
        )
        for name in ("_smooth", "_estimate"):
            vars(self).pop(name, None)

    def skew_draws(self, point: Array, skewed: bool) -> None:
        self.has_skewed_draws = skewed
        for place in self.laws:
            around = self.stand_ins[place].around
            assert around is not None
            self.fit_sites(place, point, *around)

    @property
    def has_costly_sites(self) -> bool:
        """Whether working out the sites afresh is much of the time at each point."""
        return any(
            law.inputs and len(law.block.y) > _ROWS_FOR_FIXED_SITES for law in self.laws.values()
        )

    def require_one_mode(self, point: Array) -> None:
        """Refuse a likelihood that could give η modes which draws around one would never show."""
        for place, law in self.laws.items():
            node, around = law.block.distribution.owner, self.stand_ins[place].around
            if isinstance(node.op, pm.StudentT.rv_type) and law.block.eta in node.inputs:
                continue  # Its heavy tails show in the weights.
            assert around is not None
            eta = self.folder.input("eta", around[0])
            at = split(np.tile(point, (len(_PROBES), 1)), self.inputs)
            for sd in {1.0, np.sqrt(law.variance)}:
                [values] = self.function([eta], [law(eta)])(
                    len(_PROBES), *at, around[0] + sd * _PROBES
                )
                near = np.nanmax(values, axis=0) - 25
                with np.errstate(invalid="ignore"):
                    bends = np.diff(np.maximum(values, near - 1e6), 2, axis=0)
                if np.any((bends > 1e-4) & (np.minimum(values[2:], values[:-2]) > near)):
                    name = law.block.variable.name
                    raise Unsuitable(
                        f"the likelihood of {name} is not log-concave", law.block.normals
                    )

    # The log density

    @cached_property
    def _smooth(self) -> BatchFunction:
        evidence = (each.log_evidence() for each in self.stand_ins.values())
        return self.function([], [sum(evidence, self._other_terms)])

    def smooth_log_density(self, points: Array) -> Array:
        """Return a log density with no noise. It is exact unless there are `laws`."""

        def work(rows: slice) -> Array:
            return self._smooth(len(points[rows]), *split(points[rows], self.inputs))[0]

        self.evaluations += len(points)
        return _finite(np.concatenate(list(self.pieces(work, len(points), self._smooth.width))))

    def log_joint(self) -> TensorVariable:
        """Return the graph for NUTS. Its inputs are `inputs` and the normals in `joint_normals`."""
        total = self._other_terms
        for place, each in self.stand_ins.items():
            total += each.log_joint(self.noises[place]) if each.law else each.log_evidence()
        # Folding would inline the likelihood, and so lose its own stable derivatives.
        return total - sum((z**2).sum() / 2 for z in self.joint_normals)

    @property
    def joint_normals(self) -> list[TensorVariable]:
        own = [z for i, law in self.laws.items() for z in (*law.block.normals, self.noises[i])]
        return [each for each in self.normals if each in own]

    @cached_property
    def _estimate(self) -> BatchFunction:
        estimates = [self.stand_ins[place].estimate(self.noises[place]) for place in self.laws]
        exact = (each.log_evidence() for each in self.stand_ins.values() if each.law is None)
        total = sum((each.log_evidence for each in estimates), sum(exact, self._other_terms))
        return self.function(self.normals, [total, *(x for each in estimates for x in each[1:])])

    def random_normals(self, seeds: Array) -> tuple[Array, Array]:
        """Return all the standard normals for each seed, and a logistic number for each block."""
        size = sum(map(size_of, self.normals))
        generators = [np.random.default_rng(seed) for seed in seeds]
        normals = np.array([each.standard_normal(size) for each in generators])
        return normals, np.array([each.logistic(size=len(self.laws)) for each in generators])

    def evaluate(
        self, points: Array, seeds: Array, with_draws: bool = False, share: float = 0.0
    ) -> Evaluated:
        """Return the exact log density, or one whose exponential is unbiased.

        `share` is how much of the progress bar this fills.
        """

        def work(rows: slice) -> tuple[Array, ...]:
            at, count = split(points[rows], self.inputs), len(points[rows])
            if not self.laws:
                return self._smooth(count, *at)[0], np.empty((count, 0))
            normals, logistic = self.random_normals(seeds[rows])
            total, *found = self._estimate(count, *at, *split(normals, self.normals))
            signs = np.where(np.transpose(found[::3]) > logistic, 1.0, -1.0)
            pairs = zip(found[1::3], found[2::3], signs.T[..., None], strict=True)
            return total, signs, *(c + sign * d for c, d, sign in pairs if with_draws)

        done, width = [], (self._estimate if self.laws else self._smooth).width
        for piece in self.pieces(work, len(points), width):
            done.append(piece)
            self.execution.advance(share * len(piece[0]) / len(points))
        self.evaluations += len(points)
        total, signs, *draws = map(np.concatenate, zip(*done, strict=True))
        return Evaluated(_finite(total), signs, draws)

    def kept_normals(self, seeds: Array, signs: Array, fresh: Array) -> Array:
        """Return each draw's normals: those that its estimate kept, and otherwise `fresh` ones."""
        if self.laws:
            used = self.random_normals(seeds)[0]
            for place, sign in zip(self.laws, signs.T, strict=True):
                fresh[:, self.owns[place]] = sign[:, None] * used[:, self.owns[place]]
        return fresh


def _finite(log_density: Array) -> Array:
    return np.where(np.isfinite(log_density), log_density, -np.inf)


class Recovery:
    """Gives the model's variables, from points and standard normals that are prior draws."""

    def __init__(
        self, target: MarginalPosterior, variables: Sequence[Variable], of_estimates: bool
    ) -> None:
        """The normals are `of_estimates` if they come from `kept_normals`, and not from NUTS."""
        self.target, self.steps, misfits, shifts, all_weights = target, [], [], [], []
        self.shifts = target.function(
            target.normals,
            [
                each.shift(target.noises[place]) if of_estimates else pt.zeros(1)
                for place, each in target.stand_ins.items()
            ],
        )
        for (place, stand_in), like in zip(
            target.stand_ins.items(), self.shifts.outputs, strict=True
        ):
            shift = target.folder.input("shift", np.zeros(size_of(like)))
            weights = target.folder.input("weights", np.zeros(stand_in.equations))
            misfit, after, moved = stand_in.conditioning_step(target.noises[place], shift, weights)
            inputs = [*target.normals, shift, weights]
            self.steps.append((stand_in.block, target.function(inputs, [after, *moved])))
            misfits.append(misfit)
            shifts.append(shift)
            all_weights.append(weights)
        inputs = [*target.normals, *shifts, *all_weights]
        self.values = target.function(inputs, [*variables, *misfits])
        self.outputs = self.values.outputs[: len(variables)]
        self.width = max([self.values.width, *(step.width for *_, step in self.steps)])

    def __call__(self, points: Array, normals: Array) -> list[Array]:
        target, count = self.target, len(points)
        at = split(points, target.inputs)
        own = dict(zip(target.normals, split(normals, target.normals), strict=True))
        weights = [np.zeros((count, each.equations)) for each in target.stand_ins.values()]
        shifts, unsettled = self.shifts(count, *at, *own.values()), list(range(len(self.steps)))
        for _ in range(_MOST_STEPS):
            for place in unsettled:
                block, step = self.steps[place]
                weights[place], *moved = step(
                    count, *at, *own.values(), shifts[place], weights[place]
                )
                own |= dict(zip(block.normals, moved, strict=True))
            found = self.values(count, *at, *own.values(), *shifts, *weights)
            misfits = found[len(self.outputs) :]
            if not (unsettled := [i for i, each in enumerate(misfits) if not each.max() < _MISFIT]):
                return found[: len(self.outputs)]
        reason = "its prior is so much wider than its posterior that digits would be lost"
        raise Unsuitable(reason, self.steps[unsettled[0]][0].normals)
