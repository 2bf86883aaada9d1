"""Finds the grids that the rows lie on, for a product of kernels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import distinct
from pmgp.solvers.repeats import DistinctInputs
from pmgp.solvers.seam import PlanRequest

type Axes = list[tuple[Leaf, ...]]


def _share_filled(a: DistinctInputs, b: DistinctInputs) -> float:
    return len(distinct([a.codes, b.codes], len(a.codes))[1]) / (len(a.first) * len(b.first))


def grids(axes: Axes, request: PlanRequest) -> Iterator[tuple[Axes, list[DistinctInputs]]]:
    """Yield these axes with their values, and then fewer, by joining the pair with most holes.

    The coordinates of stations form no grid with each other, but together they form one with time.
    """
    found = [DistinctInputs(axis, request) for axis in axes]
    yield axes, found
    if len(axes) > 2:
        pairs = itertools.combinations(range(len(axes)), 2)
        filled, i, j = min((_share_filled(found[i], found[j]), i, j) for i, j in pairs)
        rest = [axis for place, axis in enumerate(axes) if place not in (i, j)]
        if filled < 1:
            yield from grids([axes[i] + axes[j], *rest], request)
