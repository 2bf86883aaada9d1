"""The distinct inputs of some leaves, and which rows share each."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Points, distinct, keys_of
from pmgp.errors import Declined
from pmgp.solvers.seam import PlanRequest

Array = np.ndarray

_SAMPLED_FROM = 1000


class DistinctInputs:
    """The distinct inputs of some leaves: `codes` for each row, and the `first` row of each."""

    def __init__(self, leaves: tuple[Leaf, ...], request: PlanRequest) -> None:
        if 0 in request.varying:
            raise Declined("X is random, so equal inputs need not stay equal.")
        for leaf in leaves:
            if leaf.is_opaque:
                raise Declined(f"{leaf.name} is evaluated only as a whole n × n matrix.")
        self.varying = request.varying
        self.own_keys = [x for x in leaves if x.keys(request.points, self.varying) is not None]
        self.others = [leaf for leaf in leaves if leaf not in self.own_keys]
        self.codes, self.first = distinct(self._keys(request.points), len(request.points))

    def _keys(self, points: Points) -> list[Array]:
        own = (key for leaf in self.own_keys for key in leaf.keys(points, self.varying) or ())
        return [*keys_of(points, self.others), *own]

    def still_hold(self, points: Points) -> bool:
        """Whether the same rows are still equal. Only warped inputs and periods can change."""
        if not self.own_keys and not any(leaf.slot for leaf in self.others):
            return True
        partners = self.first[self.codes]
        return all(np.all(key[partners] == key) for key in self._keys(points))


def few_distinct_inputs(
    leaves: tuple[Leaf, ...], request: PlanRequest, most: float
) -> DistinctInputs:
    """Return the distinct inputs, or decline if there are over `most`, which is below 0.8 n."""
    n = len(request.points)
    if n > _SAMPLED_FROM:
        # That few would give this sample about 20 ties or more, and it spares a pass over all.
        sample = np.random.default_rng(0).choice(n, int(10 * n**0.5), replace=False)
        if len(
            DistinctInputs(leaves, replace(request, points=request.points.take(sample))).first
        ) == len(sample):
            raise Declined("Hardly any rows have equal inputs.")
    repeats = DistinctInputs(leaves, request)
    if len(repeats.first) > most:
        raise Declined(f"There are {len(repeats.first):,} distinct inputs.")
    return repeats
