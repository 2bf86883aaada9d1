"""Prior draws of a product of kernels, on a grid and at points scattered around it."""

from __future__ import annotations

import math

import numpy as np

from pmgp.algebra.covariance import diagonal, matrix
from pmgp.algebra.form import KernelTerm
from pmgp.algebra.points import Points, distinct, keys_of
from pmgp.errors import Declined
from pmgp.jit import lapack
from pmgp.solvers.dense.solver import DensePlan
from pmgp.solvers.eigen import eigen
from pmgp.solvers.kronecker.solver import along, axis_terms, contract, on_axis, separate
from pmgp.solvers.memory import require_memory
from pmgp.solvers.method import DrawRequest
from pmgp.solvers.seam import BLOCK_ENTRIES

Array = np.ndarray

_ROUNDING = 4 * np.finfo(float).eps
_WAY_OUT = "Draw at fewer points, or at points on a grid."


def draw(term: KernelTerm, job: DrawRequest) -> Array:
    """Draw on the grid that all the points span, or on that of the data, if either is cheaper."""
    points, data, count, rng = job.request.points, job.data_rows, job.count, job.rng
    axes, n = separate(term), len(points)
    moved = any(points.column in leaf.columns for leaf in term.leaves) or not points.order
    if len(axes) < 2 or term.having(lambda x: x.is_opaque or x.splits_groups) or not moved:
        raise Declined("The term is no product of kernels on separate columns.")
    own = [_Axis(terms, points, data) for terms in axis_terms(term, axes)]
    inside = np.all([axis.codes < axis.seen for axis in own], axis=0)
    m, most = n - int(inside.sum()), min(n * n / 10, 16 * BLOCK_ENTRIES)
    whole, seen = [len(axis.values) for axis in own], [axis.seen for axis in own]
    spanning = _operations(whole, count) if math.prod(whole) <= most else math.inf
    if m and data and math.prod(seen) <= most:
        scattered = 20.0 * m * m + m**3 / 3 + count * m * (m + 2.0 * math.prod(seen))
        if _operations(seen, count) + scattered < min(spanning, n**3 / 3 + count * n * n):
            return _given_the_grid(own, inside, count, rng)
    if spanning == math.inf:
        raise Declined("The points span too large a grid.")
    return _spanning(own, count, rng)


def _operations(shape: list[int], count: int) -> float:
    return sum(20.0 * size**2 + size**3 + 2.0 * count * size * math.prod(shape) for size in shape)


class _Axis:
    """One axis's distinct `values`, of which the data have the first `seen`."""

    def __init__(self, terms: tuple[KernelTerm], points: Points, data: int) -> None:
        view = on_axis(points, terms)
        self.codes, first = distinct(keys_of(view, terms[0].leaves), len(points))
        self.terms, self.values, self.seen = terms, view.take(first), int(np.sum(first < data))


def _spanning(axes: list[_Axis], count: int, rng: np.random.Generator) -> Array:
    factors = []
    for axis in axes:
        size = len(axis.values)
        require_memory(32.0 * size**2, f"A joint draw along an axis of {size:,} values", _WAY_OUT)
        factor = DensePlan(axis.terms, size).draw(axis.values, np.eye(size))
        factors.append(factor[:, factor.any(axis=0)])
    cells, draws = tuple(axis.codes for axis in axes), np.empty((len(axes[0].codes), count))
    for column in range(count):
        draws[:, column] = along(factors, rng.standard_normal([f.shape[1] for f in factors]))[cells]
    return draws


def _factor_and_loadings(axis: _Axis, new: Points) -> tuple[Array, Array]:
    """Return a root of the data's matrix, and how the new points load on its standard normals."""
    old = axis.values.take(np.arange(axis.seen))
    sd = np.sqrt(np.maximum(diagonal(axis.terms, old), 1e-300))[:, None]
    values, vectors = eigen(matrix(axis.terms, old, old) / sd / sd.T)
    # Raised past their own rounding, small eigenvalues cannot explain more than there is.
    root = np.sqrt(values + _ROUNDING * max(values.max(), 1.0))
    return sd * vectors * root, matrix(axis.terms, new, old) @ (vectors / sd / root)


def _given_the_grid(
    axes: list[_Axis], inside: Array, count: int, rng: np.random.Generator
) -> Array:
    """Draw on the data's grid, and at the m other points given that, with an m × m matrix."""
    outside = np.flatnonzero(~inside)
    codes, first = distinct([axis.codes[outside] for axis in axes], len(outside))
    m, news = len(first), [axis.values.take(axis.codes[outside[first]]) for axis in axes]
    require_memory(32.0 * m * m, f"A joint draw at {m:,} points off the grid", _WAY_OUT)
    factors, loadings = map(list, zip(*map(_factor_and_loadings, axes, news), strict=True))
    left = np.ones((m, m))
    for axis, new in zip(axes, news, strict=True):
        left *= matrix(axis.terms, new, new)
    sd = np.sqrt(np.maximum(np.diag(left), 1e-300))[:, None]
    left -= math.prod(each @ each.T for each in loadings)
    left /= sd * sd.T
    # What is left may be all rounding error, which a pivot must stand out from.
    left[np.diag_indices(m)] += _ROUNDING * (m + sum(map(len, factors)))
    scattered = sd * lapack.one_block(m).draw(left.ravel(), rng.standard_normal((m, count)))
    cells, draws = tuple(axis.codes[inside] for axis in axes), np.empty((len(inside), count))
    for column in range(count):
        normals = rng.standard_normal([len(each) for each in factors])
        draws[inside, column] = along(factors, normals)[cells]
        scattered[:, column] += contract(loadings, normals)
    draws[outside] = scattered[codes]
    return draws
