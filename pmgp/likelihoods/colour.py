"""f as a function of standard normals, in a graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor import TensorVariable

from pmgp.algebra.form import GROUPS, leaves_of
from pmgp.algebra.points import Gradient, Points
from pmgp.algebra.validity import check_shapes
from pmgp.graphs.evaluator import sources
from pmgp.graphs.formula import Formula, Gradients, Map, Shape
from pmgp.graphs.tensors import Tensors, as_tensor, safe_sqrt
from pmgp.jit.arrays import pinned
from pmgp.jit.recording import recording_by
from pmgp.likelihoods.jitter import has_white_terms
from pmgp.likelihoods.observation_model import Problem
from pmgp.solvers.costs import SAMPLER_CALLS
from pmgp.solvers.observations import EvidenceInputs
from pmgp.solvers.options import PlannerOptions
from pmgp.solvers.root import Jitter, Root, RootPlan, columns_of
from pmgp.solvers.seam import PlanRequest

Array = np.ndarray

_FIRST_SLOT, _KEPT_ROOTS = 2, 8
# With more weights than this, several for each group, the grouped solver is quicker.
_MOST_WRITTEN_OUT = 400


def request_for(
    options: PlannerOptions, points: Points, also: frozenset[int] = frozenset()
) -> PlanRequest:
    varying = frozenset([*options.random_slots, *also])
    return PlanRequest(points.peeked(), np.ones(1), varying, SAMPLER_CALLS, {})


@lru_cache(maxsize=16)
def _kept(colour: Colour) -> list[tuple[Any, Array, tuple[Root, int]]]:
    return []


@dataclass(frozen=True)
class Colour(Map):
    """One part of the kernel. Its inputs are the normals, the jitter and the slots."""

    options: PlannerOptions
    part: RootPlan

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [shapes[_FIRST_SLOT][:1]]

    @property
    def is_approximate(self) -> bool:
        """Whether its values have a covariance that no solver gives `part.terms`."""
        return not self.part.is_exact and len(self.part.terms) > 1

    def seconds(self, arrays: Sequence[Array]) -> float:
        """Return the time of a gradient at these inputs."""
        return self.root(Points(arrays[_FIRST_SLOT:], self.options.form.roles))[0].seconds

    def written_out(self, inputs: Sequence[Variable], values: Sequence[Array]) -> list[Any] | None:
        """Return fixed features times their weights, so that many draws take one product."""
        (z, _, *slots), leaves = inputs, leaves_of(self.part.terms)
        sds = [slots[slot] for leaf in leaves for slot in leaf.parameters]
        is_fixed = all(isinstance(slots[leaf.slot], Constant) for leaf in leaves)
        if not is_fixed or (sds and sum(not leaf.splits_groups for leaf in leaves) > 1):
            return None
        found = self.part.fixed_features(Points(values[_FIRST_SLOT:], self.options.form.roles))
        if found is None or _MOST_WRITTEN_OUT < len(values[0]) > found[1].max() + 1 > 1:
            return None
        (basis, group_of), [term] = found, self.part.terms
        weights = math.prod(sds, start=z.reshape((-1, basis.shape[1])) * pt.sqrt(slots[term.scale]))
        return [(basis * weights[group_of]).sum(axis=1) if group_of.any() else basis @ weights[0]]

    def root(self, points: Points, wanted: frozenset[int] = frozenset()) -> tuple[Root, int]:
        """Return the root for these inputs, and how many normals it takes."""
        check_shapes(self.part.terms, points)
        X, key = points.values[0], (wanted, [each.shape for each in points.values])
        is_random = 0 in self.options.random_slots
        X = pinned(X[:, list(columns_of(leaves_of(self.part.terms, GROUPS)))] if is_random else X)
        kept = _kept(self)
        for own_key, own_X, found in list(kept):
            if own_key == key and np.array_equal(own_X, X):
                return found
        with recording_by(None):
            request = request_for(self.options, points, wanted)
            found = self.part.root(request), self.part.size(request.points.values[0])
        kept[:] = [(key, X.copy(), found), *kept[: _KEPT_ROOTS - 1]]
        return found

    def values(self, *arrays: Array) -> Sequence[Array]:
        z, jitter, *slots = arrays
        points = Points(slots, self.options.form.roles)
        root, size = self.root(points)
        if len(z) != size:
            raise ValueError(
                f"f at these {len(points)} inputs takes {size} normals, but there are {len(z)}. X "
                "has changed since they were drawn. To predict at new inputs, use gp.conditional "
                "or gp.posterior."
            )
        return [root.colour(points, jitter, z)]

    def pull(
        self, arrays: Sequence[Array], wanted: frozenset[int], value: Array, adjoint: Array
    ) -> Gradients:
        z, jitter, *slots = arrays
        points = Points(slots, self.options.form.roles)
        gradient = Gradient(points, frozenset(i - _FIRST_SLOT for i in wanted if i >= _FIRST_SLOT))
        root = self.root(points, gradient.wanted)[0]
        own = root.pullback(points, jitter, z, value, adjoint, gradient)
        return dict(enumerate(own)) | {_FIRST_SLOT + k: v for k, v in gradient.slots.items()}


@dataclass(frozen=True)
class _Sizes(Formula):
    parts: tuple[RootPlan, ...]

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [(len(self.parts),)]

    def values(self, *arrays: Array) -> Sequence[Array]:
        return [np.array([part.size(np.asarray(arrays[0])) for part in self.parts], float)]


@dataclass(frozen=True)
class Colouring:
    """The whole kernel. Its parameters are the white variance, each part's jitter and the slots."""

    options: PlannerOptions
    parts: tuple[RootPlan, ...]
    has_white: bool
    sizes: tuple[int, ...] | None  # unless X may be set
    rows: int

    @classmethod
    def of(
        cls, problem: Problem, points: Points, jitter: Jitter
    ) -> tuple[Colouring, list[TensorVariable]]:
        """Return the map from normals to f for a prior at `points`, and its first parameters."""
        structure, options, X = problem.structure, problem.options, problem.X
        parts = options.method.roots(structure.form.terms, request_for(options, points), jitter)
        takers = sum(part.takes_jitter for part in parts)

        def jitter_of(part: RootPlan) -> TensorVariable:
            if jitter.variance is not None and part.takes_jitter:
                return pt.constant(np.full(1, jitter.variance / takers))
            if not part.share:
                return pt.constant(np.zeros(1))
            return part.share * structure.mean_variance(X, part.terms)[None]

        white, has_white = structure.white_variance(X), has_white_terms(structure)
        if jitter.variance and not takers:
            white, has_white = white + jitter.variance, True
        sizes = tuple(Colour(options, part).root(points)[1] for part in parts)
        may_be_set = any(isinstance(x, SharedVariable) for x in sources([as_tensor("X", X)]))
        colouring = cls(options, parts, has_white, None if may_be_set else sizes, len(points))
        return colouring, [white, *map(jitter_of, parts)]

    @property
    def goes_by_row(self) -> bool:
        """Whether there is one normal for each row."""
        return not self.has_white and self.sizes == (self.rows,) and self.parts[0].takes_jitter

    def _ends(self, X: TensorVariable) -> list[Any]:
        sizes: Any = self.sizes
        if sizes is None:
            sizes = pt.cast(_Sizes(self.parts)(disconnected_grad(X)), "int64")
        rows = X.shape[0] if X.type.shape[0] is None else X.type.shape[0]
        return list(accumulate([0, *(sizes[i] for i in range(len(self.parts))), rows]))

    def size(self, X: TensorVariable) -> Any:
        """Return the number of normals."""
        return self._ends(X)[-1 if self.has_white else -2]

    def __call__(self, z: TensorVariable, parameters: Tensors) -> TensorVariable:
        """Return f less its mean."""
        white, *rest = parameters
        jitters, slots = rest[: len(self.parts)], rest[len(self.parts) :]
        ends, only = self._ends(slots[0]), len(self.parts) == 1 and not self.has_white
        pieces = [
            Colour(self.options, part)(z if only else z[ends[i] : ends[i + 1]], jitters[i], *slots)
            for i, part in enumerate(self.parts)
        ]
        if self.has_white:
            pieces.append(safe_sqrt(white) * z[ends[-2] :])
        return sum(pieces[1:], pieces[0]) if pieces else pt.zeros(slots[0].shape[:1])

    def f(
        self,
        z: TensorVariable,
        first: Tensors,
        prior: EvidenceInputs[TensorVariable],
        count: int | None = None,
    ) -> TensorVariable:
        """Return f, given the `first` parameters: (n,), or (count, n) for as many rows of z."""
        parameters = [*first, *prior.slots]
        if count is None:
            return prior.mean[0] + self(z, parameters)
        return prior.mean + pt.stack([self(z[i], parameters) for i in range(count)])
