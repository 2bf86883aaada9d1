"""Which terms the approximation takes, and the distance that it finds neighbours by."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations

import numpy as np

from pmgp.algebra.covariance import Covariance
from pmgp.algebra.form import GROUPS, KernelTerm, Terms, leaves_of
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.pairs import PairList
from pmgp.algebra.points import Points, Role
from pmgp.errors import Declined
from pmgp.jit.arrays import pinned
from pmgp.solvers.vecchia.option import Layout, Metric

Array = np.ndarray
# A slot with rows, and one of its columns.
type Axis = tuple[int, int]

# The lags at which a variogram is read, in any units that data come in, and its levels.
_LAGS, _LEVELS = 2.0 ** np.arange(-70, 70, 0.125), np.geomspace(1e-10, 0.5, 200)
# Groups lie this many times the data's extent apart.
_APART = 1e3


def check_applies(terms: Terms, varying: frozenset[int] = frozenset()) -> None:
    for term in terms:
        for leaf in term.leaves:
            if leaf.is_opaque:
                raise Declined(f"{leaf.name} is evaluated only as a whole n × n matrix.")
            if not (leaf.is_stationary or leaf.splits_groups):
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
    """Return the columns that the terms measure distance along, in the order that they do."""
    leaves = leaves_of(terms, lambda leaf: leaf.is_stationary)
    return list(dict.fromkeys(axis for leaf in leaves for axis in _axes_of(leaf)))


def columns_of(terms: Terms) -> frozenset[int]:
    """Return the columns of X that those axes come from."""
    leaves = leaves_of(terms, lambda leaf: leaf.is_stationary)
    return frozenset(column for leaf in leaves for column in leaf.columns)


def groups_of(terms: Terms) -> frozenset[Axis]:
    """Return the group columns across which every one of the terms is zero."""
    return frozenset.intersection(
        *(frozenset(_axes_of(x)[0] for x in y.having(GROUPS)) for y in terms)
    )


def _along(points: Points, axes: list[Axis]) -> Array:
    return np.column_stack([pinned(points.values[slot])[:, c] for slot, c in axes])


class LagKernel:
    """Stationary terms as a function of the lag, evaluated as k(lag, 0)."""

    def __init__(self, terms: Terms, points: Points) -> None:
        self.values, self.roles = points.values, points.roles
        self.axes = sorted({axis for leaf in leaves_of(terms) for axis in _axes_of(leaf)})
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
        return _along(points, self.axes)

    def at(self, lags: Array, terms: frozenset[int] | None = None) -> Covariance:
        """Evaluate these terms, or all. `lags` has a row for each of `columns`, and starts at 0."""
        views = [lags[a:b].T for a, b in zip(self._ends, self._ends[1:], strict=False)]
        points = Points([*self.values, *views], self.roles + (Role.ROWS,) * len(views))
        chosen = tuple(x for x in self.terms if terms is None or x.index in terms)
        return Covariance(chosen, points, points, PairList.all(1, lags.shape[1]))


def metric_at(terms: Terms, axes: list[Axis], points: Points, neighbors: int) -> Metric:
    """Return the metric on these axes in which equal distances give equal correlations.

    They are compared at the correlation across a box that holds about `neighbors` rows. For a
    single kernel, the scales are in proportion to its lengthscales.
    """
    kernel, units = LagKernel(terms, points), np.eye(len(axes))
    reads = np.array([[kernel.axes[column] == axis for axis in axes] for column in kernel.columns])

    def reaches(direction: Array) -> Array:
        """Return the multiple of a direction at which each level of correlation is lost."""
        values = kernel.at(np.outer(reads @ direction, np.r_[0, _LAGS])).values()
        lost = np.maximum.accumulate(np.maximum(1 - values[1:] / values[0], 1e-300))
        levels = np.minimum(_LEVELS, lost[-1] / 2)
        return np.exp(np.interp(np.log(levels), np.log(lost), np.log(_LAGS)))

    with np.errstate(all="ignore"):
        along = np.array([reaches(unit) for unit in units])
        shares = np.minimum(along.T / np.ptp(_along(points, axes), axis=0), 1.0).prod(axis=1)
        level = min(int(np.searchsorted(shares, neighbors / len(points))), len(_LEVELS) - 1)
        scales, cosines = along[:, level] / along[:, level].max(), np.eye(len(axes))
        is_turned = leaves_of(terms, lambda leaf: "angle" in leaf.parameter_names)
        for i, j in combinations(range(len(axes) if is_turned else 0), 2):
            up, down = (reaches(scales * (units[i] + x * units[j]))[level] ** -2 for x in (1, -1))
            cosines[i, j] = cosines[j, i] = round(0.999 * (up - down) / (up + down), 3)
    # A kernel that is not valid at these values says nothing about distance.
    if not (np.all(scales > 0) and np.isfinite(cosines).all()):
        return Metric((1.0,) * len(axes))
    is_oblique = np.any(cosines != units) and np.linalg.eigvalsh(cosines)[0] > 0
    rounded = tuple(float(f"{each:.3g}") for each in scales)
    return Metric(rounded, tuple(map(tuple, cosines.tolist())) if is_oblique else ())


class Embedding:
    """Gives the coordinates that neighbours are found in. The `data`'s groups lie far apart."""

    def __init__(self, terms: Terms, axes: list[Axis], metric: Metric, data: Points) -> None:
        self.axes, self.metric, self._extent = axes, metric, 0.0
        self._groups = {x: np.unique(_along(data, [x])) for x in sorted(groups_of(terms))}
        if self._groups:
            self._extent = np.ptp(self(data), axis=0).max() or 1.0

    def __call__(self, points: Points) -> Array:
        coordinates = _along(points, self.axes) / np.array(self.metric.scales)
        if not np.all(np.abs(coordinates) < 1e140):
            raise ValueError(
                "An input, after any warp and over its scale, is NaN or beyond 1e140, so it has no "
                "nearest neighbours. Check the inputs."
            )
        if self.metric.cosines:
            # A matrix product's rounding would depend on the machine.
            root = np.linalg.cholesky(self.metric.cosines).round(6)
            coordinates = sum(x[:, None] * row for x, row in zip(coordinates.T, root, strict=True))
        groups = (np.searchsorted(x, _along(points, [axis])) for axis, x in self._groups.items())
        apart = [_APART * self._extent * each for each in groups]
        return np.ascontiguousarray(np.hstack([coordinates, *apart]))


def slots_of(term: KernelTerm) -> list[int]:
    return [term.scale, *(slot for leaf in term.leaves for slot in leaf.parameters)]


def at_typical_values(terms: Terms, layout: Layout, points: Points) -> Points:
    values, typical = list(points.values), {each.term: each.values for each in layout.own}
    for term in terms:
        for slot, own in zip(slots_of(term), typical[term.index], strict=True):
            values[slot] = np.reshape(own, values[slot].shape)
    return replace(points, values=values)


def restricted(layout: Layout, every: Terms, terms: Terms) -> Layout:
    """Return the layout for some terms, given that for `every` one."""
    axes, indices = sorted(axes_of(every)), [term.index for term in terms]
    whole = layout.whole.on([axes.index(axis) for axis in sorted(axes_of(terms))])
    return replace(layout, whole=whole, own=tuple(x for x in layout.own if x.term in indices))


def embedding_of(terms: Terms, layout: Layout, data: Points) -> Embedding:
    """Return the map to where neighbours are sought. `layout` is for these terms alone."""
    if layout.on_f and len(terms) == 1:
        return Embedding(terms, axes_of(terms), layout.own[0].metric, data)
    return Embedding(terms, sorted(axes_of(terms)), layout.whole, data)
