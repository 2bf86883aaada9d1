"""Finds where to split an integral, so that no narrow bump can lie between two nodes.

A PyTensor graph can only make a bump at c through an intermediate value, such as x − c, that
crosses zero there. A sign change can be found however narrow the bump is. A function written in
NumPy has no such graph, and is scanned on a grid.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from scipy import ndimage
from scipy.optimize import elementwise

from pmgp.algebra.integrals import Spans
from pmgp.cov.feature_map import NumpyFeatures

Array = np.ndarray

SCAN_POINTS = 2**20
_GRID_POINTS, _SCAN_PIECE, _MOST_BREAKS = 2049, 2**14, 512
# These operations cannot create a feature that is narrower than those of their input.
_GENTLE = (
    *(scalar.Add, scalar.Sub, scalar.Mul, scalar.Neg, scalar.Sin, scalar.Cos),
    *(scalar.Cast, scalar.Second, scalar.Identity, scalar.Switch),
)
_COMPARING = (scalar.LogicalComparison, scalar.Maximum, scalar.Minimum, scalar.Clip)


def narrowing_steps(outputs: Sequence[Variable], X: Variable) -> list[Variable]:
    """Return the intermediate values of the graph whose zeros may locate a narrow feature."""
    moving, found = {X}, []
    for node in toposort(outputs):
        if moving.isdisjoint(node.inputs):
            continue
        moving.update(node.outputs)
        op, inputs = getattr(node.op, "scalar_op", None), node.inputs
        if isinstance(op, _COMPARING):
            found += [inputs[0].astype("float64") - other for other in inputs[1:]]
        elif op is not None and not isinstance(op, _GENTLE):
            found += [each for each in inputs if each in moving]
    return [each for each in found if each.ndim and each.dtype.startswith("float")]


def calls_numpy(outputs: Sequence[Variable]) -> bool:
    return any(isinstance(node.op, NumpyFeatures) for node in toposort(outputs))


def _lines(spans: Spans) -> Iterator[tuple[Callable[[Array], Array], float, float]]:
    """Yield, for each value of the other columns, a map from positions to inputs, and its range."""
    others = spans.between(np.zeros(len(spans.X)), spans.upper).X
    rows, line_of = np.unique(others, axis=0, return_inverse=True)
    along = np.eye(others.shape[1])[spans.column]
    for line, row in enumerate(rows):
        own = line_of.ravel() == line
        low, high = spans.lower[own].min(), spans.upper[own].max()
        yield lambda t, row=row: row + t[:, None] * along, low, high  # type: ignore[misc]


def by_roots(steps: Callable[[Array], list[Array]], spans: Spans) -> Array:
    """Return the zeros of the `narrowing_steps`. If too many, keep those of steps with few."""
    found = [np.zeros(0)]
    for inputs, low, high in _lines(spans):

        def table(t: Array, inputs: Callable[[Array], Array] = inputs) -> Array:
            # Extra rows tell the axis of the rows from any other of the same length.
            t = np.append(t, np.full(_GRID_POINTS * (len(t) < _GRID_POINTS), t[0]))
            by_row = (
                np.moveaxis(each, each.shape.index(len(t)), 0).reshape(len(t), -1)
                for each in steps(inputs(t))
                if len(t) in each.shape
            )
            return np.hstack([np.zeros((len(t), 0)), *by_row])

        grid = np.linspace(low, high, _GRID_POINTS)
        signs = np.sign(table(grid))
        cells, columns = np.nonzero((signs[:-1] != signs[1:]) & (signs[:-1] * signs[1:] <= 0))
        kept = np.argsort(np.bincount(columns)[columns], kind="stable")[:_MOST_BREAKS]
        if kept.size:
            roots = elementwise.find_root(
                lambda t, column, table=table: table(t)[np.arange(len(t)), column.astype(int)],
                (grid[cells[kept]], grid[cells[kept] + 1]),
                args=(columns[kept],),
                maxiter=60,
            )
            found.append(roots.x[np.isfinite(roots.x)])
    return np.concatenate(found)


def by_scanning(values: Callable[[Array], Array], spans: Spans) -> Array:
    """Return where a function bends most sharply, on a fine grid over each line."""
    found, lines = [np.zeros(0)], list(_lines(spans))
    for inputs, low, high in lines:
        grid = np.linspace(low, high, max(SCAN_POINTS // len(lines), _SCAN_PIECE))
        pieces = np.split(grid, range(_SCAN_PIECE, len(grid), _SCAN_PIECE))
        total = np.concatenate([_mixed(values(inputs(piece))) for piece in pieces])
        bends = np.nan_to_num(np.abs(np.diff(total, 2)))
        rounding = 1e-13 * np.nan_to_num(np.abs(total)).max()
        sharp = bends > max(1000 * np.median(bends), rounding)
        peaks = np.flatnonzero(sharp & (bends == ndimage.maximum_filter1d(bends, 9)))
        for peak in peaks[np.argsort(-bends[peaks])[: _MOST_BREAKS // 4]]:
            found.append(grid[peak : peak + 3])
    return np.concatenate(found)


def _mixed(columns: Array) -> Array:
    """Add up the columns with unequal weights, since splines add up to a constant."""
    return columns @ np.sqrt(np.arange(2, columns.shape[1] + 2))
