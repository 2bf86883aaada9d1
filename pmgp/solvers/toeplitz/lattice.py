"""Finds the evenly spaced lattice that some rows lie on, and evaluates kernels along it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pmgp.algebra.covariance import Covariance
from pmgp.algebra.form import KernelTerm, leaves_of
from pmgp.algebra.pairs import PairList
from pmgp.algebra.points import Points
from pmgp.errors import Declined

Array = np.ndarray

# An input may be off by this share of the largest: a few roundings, as np.linspace makes.
_ROUNDING = 4 * np.finfo(float).eps
# Decimal years keep the rounding of numbers this large after they are centred.
_YEARS = 2048.0
# Rounding above this share of a step shows in the eighth digit at ordinary lengthscales.
_SHARE_OF_STEP = 1e-8
# A share of a step at which to look between the cells. No likely period divides it.
OFF_LATTICE = 0.0618


def stationary_column(terms: tuple[KernelTerm, ...]) -> int:
    """Return the one column whose differences are all that these terms see."""
    leaves = leaves_of(terms)
    for leaf in leaves:
        if not leaf.is_stationary:
            way = (
                'As a term of its own, solver="auto" puts it on top of this solver.'
                if leaf.is_finite
                else "RatQuad, Matern, ExpQuad, Periodic and their sums and products are."
            )
            raise Declined(f"{leaf.name} is not known to be stationary. {way}")
        if leaf.slot:
            raise Declined(f"{leaf.name} sees warped inputs, which need not be evenly spaced.")
    columns = {column for leaf in leaves for column in leaf.columns}
    if len(columns) != 1:
        raise Declined(
            f"The kernel reads {len(columns)} columns. It takes kernels that all read the same one."
        )
    return columns.pop()


def rounding_of(x: Array) -> float:
    """Return how far these inputs may be from where they were meant to be."""
    return _ROUNDING * float(max(np.abs(x).max(), _YEARS * min(np.ptp(x), 1.0)))


@dataclass(frozen=True)
class Lattice:
    """Row i is within `rounding` of origin + cell[i] · step, along `column`."""

    column: int
    origin: float
    step: float
    cell: Array
    size: int
    rounding: float

    @classmethod
    def of(cls, points: Points, column: int, most_cells: int) -> Lattice:
        """The step is the least gap between distinct inputs. Rows may share a cell."""
        x = points.values[0][:, column]
        origin, span = float(x.min()), float(np.ptp(x))
        allowed = rounding_of(x)
        gaps = np.diff(np.sort(x))
        gaps = gaps[gaps > 2 * allowed]
        if not len(gaps):
            raise Declined("It takes at least two distinct inputs.")
        steps = np.rint(gaps / gaps.min()).sum()
        step = span / steps
        cell = np.rint((x - origin) / step)
        rounding = float(np.abs(x - origin - cell * step).max())
        if not rounding <= allowed:
            raise Declined(
                "The inputs are not evenly spaced. If they are meant to be, as calendar months or "
                "rounded times are, pass each row's count of steps as X."
            )
        if steps >= most_cells:
            raise Declined(
                f"At their least gap of {step:.3g}, the inputs fill only {len(gaps) + 1:,} of "
                f"{steps + 1:,.0f} places."
            )
        if rounding > _SHARE_OF_STEP * step:
            raise Declined(
                f"The inputs are so far from zero that they are rounded by {rounding / step:.0e} "
                "of a step. Pass each row's count of steps as X, or dates with the step as "
                "time_unit."
            )
        return cls(column, origin, step, cell.astype(np.intp), int(steps) + 1, rounding)

    def at(self, points: Points, offsets: Array) -> Points:
        """Return points at these distances from the origin. Only stationary leaves can use them."""
        X = np.zeros((len(offsets), points.values[0].shape[1]))
        X[:, self.column] = offsets
        return Points([X, *points.values[1:]], points.roles)

    def from_origin(self, points: Points) -> Points:
        """Return these points as `at` measures them."""
        X = points.values[0].copy()
        X[:, self.column] -= self.origin
        return replace(points, values=[X, *points.values[1:]])

    def kernel(self, terms: tuple[KernelTerm, ...], points: Points, lags: Array) -> Covariance:
        """Return the kernel at these numbers of steps, of which the first is 0."""
        ends, first = self.at(points, lags * self.step), np.zeros(1, np.intp)
        return Covariance(terms, ends, ends, PairList(first, first, first + len(lags)))
