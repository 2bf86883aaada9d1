"""Tells which square root a trace belongs to, if it has a `LatentGP`'s normals but not its f.

Earlier versions made another f of the same normals. A trace does not say which version wrote it,
so without a recorded log density it is told by the number of normals, or by the likelihood.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.tensor import tensor

from pmgp.algebra.points import Points
from pmgp.binding.earlier_traces import earlier_f, may_be_earlier
from pmgp.binding.recorded import Recorded
from pmgp.binding.regression import Regression
from pmgp.graphs.evaluator import Evaluator, Values, sources, unknowns
from pmgp.likelihoods.colour import Colouring
from pmgp.likelihoods.jitter import EARLIER_JITTER
from pmgp.likelihoods.latent_values import marker_of
from pmgp.solvers.root import Jitter

Array = np.ndarray
# The model's log density at some draws, term by term, with any given values of f: (terms, draws).
type LogDensity = Callable[[list[int], Values], Array]

# Two values of f agree if they differ by this share of their sd over the draws.
_SAME_F = 0.01
# A log likelihood ratio with this sd over the draws moves no posterior mean by more of its sd.
_SAME_POSTERIOR = 0.05
# A sum of log likelihood ratios, and a t statistic, that chance does not give.
_DECISIVE_SUM, _DECISIVE_T = 8.0, 4.0
_FIRST_DRAWS, _LATER_DRAWS, _MOST_DRAWS = 32, 128, 4000


def _regression_of(f: Variable) -> Regression:
    marker = marker_of(f)
    assert marker is not None
    return marker.regression


def free_normals(f: Variable) -> Variable:
    """Return a stand-in for the normals of f, which may be of any number."""
    return tensor(f"{f.name}_rotated_", dtype="float64", shape=(None,) * f.ndim)


class NormalsAlone:
    """The f's of `LatentGP.prior` in a model that a trace has only the normals of."""

    def __init__(self, model: pm.Model, held: Recorded) -> None:
        self.held = held
        self.fs = [
            f
            for f in model.deterministics
            if marker_of(f)
            and f.name not in held.draws
            and f"{f.name}_rotated_" in held.draws
            and may_be_earlier(_regression_of(f))
            and all(x.name in held.draws or x.name in held.constants for x in unknowns([f]))
        ]

    def _inputs(self, f: Variable, data: Values, picks: list[int], found: Values) -> list[Values]:
        """Return the fixed and the drawn values that f is a function of."""
        held, normals = self.held, free_normals(f)
        shared = (each for each in sources([f]) if isinstance(each, SharedVariable))
        fixed = {each: held.fixed(each) for each in shared if each.name in held.constants}
        fixed |= {each: value for each, value in data.items() if each is not f}
        needed = (normals if x.name == normals.name else x for x in unknowns([f], fixed))
        return [fixed, {each: held.at(each, picks) for each in needed} | dict(found)]

    def earlier(self, data: Values, picks: list[int]) -> dict[Variable, Array]:
        """Return what earlier versions made of these draws' normals."""
        found: dict[Variable, Array] = {}
        for f in self.fs:
            found[f] = earlier_f(_regression_of(f), *self._inputs(f, data, picks, found))
        return found

    def _present(self, f: Variable, data: Values, picks: list[int]) -> Array:
        fixed, drawn = self._inputs(f, data, picks, {})
        by_name = {each.name: values for each, values in drawn.items()}
        values = Evaluator([f], fixed, {x: by_name[x.name] for x in unknowns([f], fixed)})
        return np.stack([values(draw)[0] for draw in range(len(picks))])

    def _has_count_of(self, jitter: Jitter, data: Values) -> bool:
        for f in self.fs:
            regression, (fixed, drawn) = _regression_of(f), self._inputs(f, data, [0], {})
            slots = Evaluator(regression.prior.slots, fixed, drawn)(0)
            points = Points(slots, regression.structure.form.roles)
            root = Colouring.of(regression, points, jitter)[0]
            count = sum(part.size(slots[0]) for part in root.parts) + root.has_white * len(points)
            if count != self.held.at(free_normals(f), [0]).shape[-1]:
                return False
        return True

    def by_count(self, data: Values) -> bool | None:
        """Return whether only an earlier version has this many normals, or None if both have."""
        if not self._has_count_of(EARLIER_JITTER, data):
            return False
        return None if self._has_count_of(Jitter(), data) else True

    def by_likelihood(
        self, data: Values, count: int, log_density: LogDensity, was_sampled: bool
    ) -> bool:
        """Return whether the draws are an earlier version's, and raise if that matters but is open.

        Draws of one posterior have the higher likelihood under their own root, on average. Normals
        that no sampler is known to have drawn get the present root unless that is clearly wrong.
        """
        order = np.random.default_rng(0).permutation(count)[:_MOST_DRAWS].tolist()
        picks, order = order[:_FIRST_DRAWS], order[_FIRST_DRAWS:]
        earlier = self.earlier(data, picks)
        if all(_agree(earlier[f], self._present(f, data, picks)) for f in self.fs):
            return False
        ratios = np.zeros(0)
        while picks:
            then, now = log_density(picks, earlier), log_density(picks, {})
            if len(then) != len(now):
                # Under one of the roots, these draws have no density.
                return len(then) > len(now)
            ratios = np.r_[ratios, (then - now).sum(axis=0)]
            if not ratios.any():
                break
            if len(ratios) > 1 and ratios.std(ddof=1) < _SAME_POSTERIOR:
                return False
            is_steady = abs(ratios.mean()) * np.sqrt(len(ratios)) > _DECISIVE_T * ratios.std()
            is_steady |= abs(np.sign(ratios).sum()) == len(ratios)
            is_enough = was_sampled or len(ratios) >= _FIRST_DRAWS
            if is_steady and is_enough and abs(ratios.sum()) > _DECISIVE_SUM:
                return bool(ratios.sum() > 0)
            picks, order = order[:_LATER_DRAWS], order[_LATER_DRAWS:]
            earlier = self.earlier(data, picks) if picks else {}
        if not was_sampled:
            return False
        name = self.fs[0].name
        raise ValueError(
            f"source has {name}_rotated_ but neither {name} nor the log density, and its draws do "
            "not show which version of pmgp made them. An earlier one made another f of the same "
            f"normals. Pass the whole result of sampling, or add {name} with the version that "
            "sampled: pm.compute_deterministics(idata.posterior, merge_dataset=True)."
        )


def _agree(first: Array, second: Array) -> bool:
    return bool(np.all(np.abs(first - second) <= _SAME_F * second.std(axis=0)))
