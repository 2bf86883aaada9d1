"""Which terms the approximation takes, and the distance that it finds neighbours by."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pmgp.algebra.covariance import Covariance
from pmgp.algebra.form import KernelTerm, leaves_of
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.pairs import PairList
from pmgp.algebra.points import Points, Role
from pmgp.errors import Declined
from pmgp.jit.arrays import pinned

Array = np.ndarray
type Terms = tuple[KernelTerm, ...]
# A slot with rows, and one of its columns.
type Axis = tuple[int, int]

# The lags at which a variogram is read, in any units that data come in, and its levels.
_LAGS, _LEVELS = 2.0 ** np.arange(-70, 70, 0.125), np.geomspace(1e-10, 0.5, 200)


def check_applies(terms: Terms, varying: frozenset[int] = frozenset()) -> None:
    for term in terms:
        for leaf in term.leaves:
            if leaf.is_opaque:
                raise Declined(f"{leaf.name} is evaluated only as a whole n × n matrix.")
            if not leaf.is_stationary:
                raise Declined(
                    f"The term {term.name} is neither stationary nor a finite set of features."
                )
            if not varying.isdisjoint((0, leaf.slot)):
                raise Declined(
                    f"The inputs of {leaf.name} are random, and the neighbours must stay fixed."
                )
    if not leaves_of(terms):
        raise Declined("No term needs it: each has finitely many features, and is exact and fast.")


def _axes_of(leaf: Leaf) -> tuple[Axis, ...]:
    return tuple((leaf.slot, c) for c in (range(leaf.width) if leaf.slot else leaf.columns))


def axes_of(terms: Terms) -> list[Axis]:
    """Return the columns that the terms measure distance along, in the order of their scales."""
    return sorted({axis for leaf in leaves_of(terms) for axis in _axes_of(leaf)})


class LagKernel:
    """Stationary terms as a function of the lag, evaluated as k(lag, 0)."""

    def __init__(self, terms: Terms, points: Points) -> None:
        self.values, self.roles = points.values, points.roles
        self.axes = axes_of(terms)
        # The leaves that read the same columns share a new slot, so none has to pick any.
        views = list(dict.fromkeys(map(_axes_of, leaves_of(terms))))
        self.columns = [self.axes.index(axis) for view in views for axis in view]
        self._ends = np.cumsum([0, *map(len, views)]).tolist()
        moved = {
            leaf: replace(leaf, slot=len(self.roles) + views.index(_axes_of(leaf)))
            for leaf in leaves_of(terms)
        }
        self.terms = tuple(
            replace(x, leaves=tuple(map(moved.__getitem__, x.leaves))) for x in terms
        )
        self.parameters = {x.scale for x in terms} | {s for x in moved for s in x.parameters}

    def inputs(self, points: Points) -> Array:
        """Return the points' coordinates, with a column for each of `axes`."""
        return np.column_stack([pinned(points.values[slot])[:, c] for slot, c in self.axes])

    def at(self, lags: Array, terms: frozenset[int] | None = None) -> Covariance:
        """Evaluate these terms, or all. `lags` has a row for each of `columns`, and starts at 0."""
        views = [lags[a:b].T for a, b in zip(self._ends, self._ends[1:], strict=False)]
        points = Points([*self.values, *views], self.roles + (Role.ROWS,) * len(views))
        chosen = tuple(x for x in self.terms if terms is None or x.index in terms)
        return Covariance(chosen, points, points, PairList.all(1, lags.shape[1]))


def pilot_scales(terms: Terms, points: Points, neighbors: int) -> tuple[float, ...]:
    """Return a scale for each axis, such that equal scaled lags give equal correlations.

    They are compared at the correlation across a box that holds about `neighbors` rows. For a
    single kernel, the scales are in proportion to its lengthscales.
    """
    kernel, reaches = LagKernel(terms, points), []
    with np.errstate(all="ignore"):
        for place in range(len(kernel.axes)):
            values = kernel.at(np.outer(np.equal(kernel.columns, place), np.r_[0, _LAGS])).values()
            lost = np.maximum.accumulate(np.maximum(1 - values[1:] / values[0], 1e-300))
            levels = np.minimum(_LEVELS, lost[-1] / 2)
            reaches.append(np.exp(np.interp(np.log(levels), np.log(lost), np.log(_LAGS))))
        spans = np.ptp(kernel.inputs(points), axis=0)
        shares = np.minimum(np.transpose(reaches) / spans, 1.0).prod(axis=1)
        level = min(int(np.searchsorted(shares, neighbors / len(points))), len(_LEVELS) - 1)
        scales = np.array(reaches)[:, level] / np.array(reaches)[:, level].max()
    # A kernel that is not valid at these values says nothing about distance.
    return tuple(float(f"{each:.3g}") if np.all(scales > 0) else 1.0 for each in scales)


def scaled(inputs: Array, scales: tuple[float, ...]) -> Array:
    """Return the coordinates that neighbours are found in."""
    if len(scales) != inputs.shape[1]:
        raise ValueError(
            f"Vecchia has {len(scales)} scales, but the kernel measures distance along "
            f"{inputs.shape[1]} column(s). Pass one for each of those, in their order."
        )
    coordinates = np.ascontiguousarray(inputs / np.array(scales))
    if not np.all(np.abs(coordinates) < 1e150):
        raise ValueError(
            "An input, after any warp and over its scale, is NaN or beyond 1e150, so it has no "
            "nearest neighbours. Check the inputs."
        )
    return coordinates
