"""Proves from a folded graph's operations which tensors are affine in some standard normals.

Where it can, it also finds how: each dependence is a `Loading`, a constant matrix between a
scaling of its rows and one of its columns. The scalings may depend on other parameters.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Sum
from scipy import sparse

from pmgp.graphs.batches import is_product, selection, shape_of, size_of
from pmgp.graphs.evaluator import is_random
from pmgp.likelihoods.colour import Colour

Array = np.ndarray
_SOLVES = "SolveTriangular", "CholeskySolve", "Solve"
# The most entries that a loading's matrix may have.
_MOST_ENTRIES = 3e7


class Entries(NamedTuple):
    """The entries `places` of a flattened tensor."""

    tensor: Variable
    places: Array

    def take(self, index: Array) -> Entries:
        return Entries(self.tensor, self.places[index])


@dataclass(frozen=True)
class Loading:
    """diag(∏ rows) · matrix · diag(∏ scales) · source[columns], for a flattened tensor.

    The source is an array of standard normals, or a GP's square root times some. With no
    `matrix`, the dependence is only known to be linear.
    """

    source: Variable
    columns: Array
    matrix: sparse.csr_array | None = None
    scales: tuple[Entries, ...] = ()
    rows: tuple[Entries, ...] = ()

    def unstructured(self) -> Loading:
        return Loading(self.source, self.columns)

    def take(self, index: Array, kept: Array | None = None) -> Loading:
        """Return these rows, with zeros where they are not `kept`."""
        if self.matrix is None:
            return self
        matrix = self.matrix[index] if kept is None else _by_row(kept, self.matrix[index])
        return replace(self, matrix=matrix, rows=tuple(x.take(index) for x in self.rows)).trimmed()

    def trimmed(self) -> Loading:
        """Return this loading without the columns that no row reads."""
        assert self.matrix is not None
        used = np.flatnonzero(np.bincount(self.matrix.indices, minlength=len(self.columns)))
        if len(used) == len(self.columns):
            return self
        scales = tuple(each.take(used) for each in self.scales)
        return replace(self, columns=self.columns[used], matrix=self.matrix[:, used], scales=scales)

    def times(self, constant: Array | None, factors: Sequence[Entries]) -> Loading:
        """Scale the rows. A factor that is the same down each column scales the columns."""
        if self.matrix is None:
            return self
        matrix, scales, rows = self.matrix, list(self.scales), list(self.rows)
        for factor in factors:
            by_entry = np.repeat(factor.places, np.diff(matrix.indptr))
            by_column = np.zeros(len(self.columns), np.intp)
            by_column[matrix.indices] = by_entry
            if np.array_equal(by_column[matrix.indices], by_entry):
                scales.append(Entries(factor.tensor, by_column))
            else:
                rows.append(factor)
        matrix = matrix if constant is None else _by_row(constant, matrix)
        return Loading(self.source, self.columns, matrix, tuple(scales), tuple(rows)).trimmed()

    def mixed(self, left: sparse.csr_array | None) -> Loading:
        """Return `left` times it."""
        if left is None or self.matrix is None or self.rows:
            return self.unstructured()
        if np.diff(self.matrix.indptr)[left.indices].sum() > _MOST_ENTRIES:
            return self.unstructured()
        return replace(self, matrix=left @ self.matrix).trimmed()


def _by_row(values: Array, matrix: sparse.csr_array) -> sparse.csr_array:
    scaled = matrix.copy()
    scaled.data *= np.repeat(values, np.diff(matrix.indptr))
    scaled.eliminate_zeros()
    return scaled


class Affine(NamedTuple):
    offset: Variable | None  # the tensor where all the normals are zero, or None if that is zero
    loadings: tuple[Loading, ...]


def _whole(source: Variable) -> Affine:
    size = size_of(source)
    return Affine(None, (Loading(source, np.arange(size), sparse.eye_array(size, format="csr")),))


def scalar_op(variable: Variable) -> object:
    return getattr(variable.owner.op, "scalar_op", None) if variable.owner else None


def _is_elementwise(node: Apply, kind: type) -> bool:
    return not hasattr(node.op, "axis") and isinstance(scalar_op(node.outputs[0]), kind)


def _spread(variable: Variable, shape: tuple[int, ...]) -> Array:
    """Return the flat place in `variable` of each entry that it is broadcast to."""
    return np.broadcast_to(np.arange(size_of(variable)).reshape(shape_of(variable)), shape).ravel()


def _factors(tensor: Variable, places: Array) -> tuple[Array | None, list[Entries]]:
    """Return some entries of a tensor as a constant, or None for ones, times other tensors'."""
    if isinstance(tensor, Constant):
        return np.ravel(tensor.data)[places].astype(float), []
    node = tensor.owner
    if node is not None and _is_elementwise(node, scalar.Mul):
        found = [_factors(x, _spread(x, shape_of(tensor))[places]) for x in node.inputs]
        constants = [constant for constant, _ in found if constant is not None]
        return np.prod(constants, axis=0) if constants else None, [
            x for _, own in found for x in own
        ]
    if node is not None and (moved := selection(node)) is not None and len(moved[0]) == 1:
        return _factors(moved[0][0], moved[1].ravel()[places])
    return None, [Entries(tensor, places)]


def _added(loadings: Sequence[Loading]) -> tuple[Loading, ...]:
    """Return their sum, with unscaled ones on the same columns made one."""
    found: dict[object, Loading] = {}
    for number, each in enumerate(each for each in loadings if len(each.columns)):
        is_plain = each.matrix is not None and not (each.rows or each.scales)
        key = (each.source, each.columns.tobytes()) if is_plain else number
        if key in found and each.matrix is not None:
            each = replace(each, matrix=each.matrix + found[key].matrix)
        found[key] = each
    return tuple(found.values())


class Linearity:
    """The result of following some standard normals through a graph.

    `affine` has every tensor below `outputs` that is proved affine in the `normals`.

    `reads` has the normals that each tensor depends on in any way, and `taken` the normals and
    the places in them that each GP's square root takes.
    """

    def __init__(self, outputs: Sequence[Variable], normals: Collection[Variable]) -> None:
        self.affine = {each: _whole(each) for each in normals}
        self.reads = {each: frozenset([each]) for each in normals}
        self.taken: dict[Variable, tuple[Variable, Array]] = {}
        # Where different normals first meet other than in a sum, those of each input.
        self.meetings: dict[Variable, list[frozenset[Variable]]] = {}
        met: set[Variable] = set()
        for node in toposort(outputs):
            if not (own := [each for each in node.inputs if each in self.reads]):
                continue
            sides = list(dict.fromkeys(self.reads[each] for each in own))
            self.reads |= dict.fromkeys(node.outputs, frozenset().union(*sides))
            if all(each in self.affine for each in own) and (found := self._through(node)):
                self.affine[node.outputs[0]] = found
            elif not met.isdisjoint(own):
                met.update(node.outputs)
            elif len(sides) > 1 and not is_random(node.outputs[0]):
                self.meetings[node.outputs[0]] = sides
                met.update(node.outputs)

    def _through(self, node: Apply) -> Affine | None:
        op, inputs = node.op, node.inputs
        places = [i for i, each in enumerate(inputs) if each in self.affine]
        if len(node.outputs) > 1 or node.outputs[0].dtype != "float64":
            return None
        if _is_elementwise(node, scalar.Mul) or is_product(node):
            if len(places) > 1:
                return None
            by = self._matrix_product if is_product(node) else self._elementwise_product
            return Affine(self._offset(node, places), _added(by(node, places[0])))
        if _is_elementwise(node, scalar.Add | scalar.Sub | scalar.Neg):
            return Affine(self._offset(node, range(len(inputs))), _added(self._sum(node, places)))
        if (moved := selection(node)) is not None:
            return Affine(self._offset(node, range(len(moved[0]))), _added(self._moved(*moved)))
        if type(getattr(op, "core_op", op)).__name__ in _SOLVES and places == [1]:
            own = self.affine[inputs[1]].loadings
            return Affine(self._offset(node, places), tuple(x.unstructured() for x in own))
        if places != [0]:
            return None
        own = self.affine[inputs[0]].loadings
        if isinstance(getattr(op, "formula", None), Colour) and not op.wanted:
            return self._root(node)
        if _is_elementwise(node, scalar.TrueDiv):
            own = tuple(self._elementwise_product(node, 0))
        elif isinstance(op, Sum) or (isinstance(op, CumOp) and op.mode == "add"):
            left = _summing(op, shape_of(inputs[0]))
            own = tuple(each.mixed(left) for each in own)
        elif not _is_elementwise(node, scalar.Cast | scalar.Identity):
            return None
        return Affine(self._offset(node, places), _added(own))

    def _offset(self, node: Apply, linear: Sequence[int]) -> Variable | None:
        """Return the node applied to its inputs' offsets. It is linear in those at `linear`."""
        inputs = [self.affine[x].offset if x in self.affine else x for x in node.inputs]
        own = (inputs[place] for place in linear)
        if all(x is None or (isinstance(x, Constant) and not np.any(x.data)) for x in own):
            return None
        given = [
            pt.constant(np.zeros(shape_of(like))) if each is None else each
            for each, like in zip(inputs, node.inputs, strict=True)
        ]
        return Apply(node.op, given, [node.outputs[0].type()]).outputs[0]

    def _broadcast(self, variable: Variable, shape: tuple[int, ...]) -> Sequence[Loading]:
        own = self.affine[variable].loadings
        return (
            own if shape_of(variable) == shape else [x.take(_spread(variable, shape)) for x in own]
        )

    def _sum(self, node: Apply, places: Sequence[int]) -> list[Loading]:
        output, found = node.outputs[0], list[Loading]()
        negated = -1 if _is_elementwise(node, scalar.Add) else len(node.inputs) - 1
        for place in places:
            sign = np.full(size_of(output), -1.0) if place == negated else None
            own = self._broadcast(node.inputs[place], shape_of(output))
            found += own if sign is None else [each.times(sign, []) for each in own]
        return found

    def _moved(self, held: Sequence[Variable], places: Array) -> list[Loading]:
        found, start = [], 0
        for each in held:
            own = places.ravel() - start
            kept, start = (own >= 0) & (own < size_of(each)), start + size_of(each)
            if each in self.affine and kept.any():
                index, mask = own * kept, None if kept.all() else kept
                found += [x.take(index, mask) for x in self.affine[each].loadings]
        return found

    def _elementwise_product(self, node: Apply, place: int) -> Sequence[Loading]:
        shape = shape_of(node.outputs[0])
        found = self._broadcast(node.inputs[place], shape)
        for other in node.inputs[:place] + node.inputs[place + 1 :]:
            constant, factors = _factors(other, _spread(other, shape))
            if _is_elementwise(node, scalar.TrueDiv):
                constant = None if constant is None else 1 / constant
                factors = [Entries(1 / each.tensor, each.places) for each in factors]
            found = [each.times(constant, factors) for each in found]
        return found

    def _matrix_product(self, node: Apply, place: int) -> Sequence[Loading]:
        """For M x or x M, where M is a constant matrix with scaled rows and columns."""
        x, M = node.inputs[place], node.inputs[1 - place]
        own = self.affine[x].loadings
        if x.ndim != 2 or M.ndim != 2:
            return [each.unstructured() for each in own]
        # From here on M is (outer, inner), and x has `width` vectors of the inner size.
        places, width = np.arange(size_of(M)).reshape(shape_of(M)), shape_of(x)[place]
        places = places if place else places.T
        constant, factors = _factors(M, places.ravel())
        if size_of(M) * width > _MOST_ENTRIES:
            return [each.unstructured() for each in own]
        along = np.repeat if place else np.tile
        before, after = [], []
        for tensor, index in ((each.tensor, each.places.reshape(places.shape)) for each in factors):
            if np.all(index == index[:1]):
                before.append(Entries(tensor, along(index[0], width)))
            elif np.all(index == index[:, :1]):
                after.append(Entries(tensor, along(index[:, 0], width)))
            else:
                return [each.unstructured() for each in own]
        left = sparse.csr_array(
            np.ones(places.shape) if constant is None else constant.reshape(places.shape)
        )
        if width > 1:
            pair = left, sparse.eye_array(width)
            left = sparse.kron(*(pair if place else pair[::-1]), format="csr")
        return [each.times(None, before).mixed(left).times(None, after) for each in own]

    def _root(self, node: Apply) -> Affine | None:
        """A GP's square root gives a new source, if it is applied to plain standard normals."""
        offset, (first, *others) = self.affine[node.inputs[0]]
        if offset is not None or others or first.scales or first.rows or first.matrix is None:
            return None
        size = size_of(node.inputs[0])
        if first.source.owner or first.matrix.shape != (size, size):
            return None
        if (first.matrix != sparse.eye_array(size)).nnz:
            return None
        self.taken[node.outputs[0]] = first.source, first.columns
        return _whole(node.outputs[0])


def _summing(op: Sum | CumOp, shape: tuple[int, ...]) -> sparse.csr_array | None:
    """Return the matrix of a sum or a cumulative sum, on the flattened tensor."""
    axes = range(len(shape)) if op.axis is None else np.atleast_1d(op.axis) % len(shape)
    if isinstance(op, CumOp) and math.prod(shape) * max(shape) > _MOST_ENTRIES:
        return None
    matrix = sparse.eye_array(1, format="csr")
    for axis, size in enumerate(shape):
        if axis not in axes:
            own = sparse.eye_array(size)
        else:
            own = sparse.csr_array(np.tri(size) if isinstance(op, CumOp) else np.ones((1, size)))
        matrix = sparse.kron(matrix, own, format="csr")
    return matrix
