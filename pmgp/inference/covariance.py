"""The covariance of an affine tensor, as a kernel that the solvers take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.tensor import TensorLike, TensorVariable
from scipy import linalg

from pmgp.algebra.covariance import diagonal
from pmgp.algebra.form import Form, KernelTerm
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Points, Role
from pmgp.gp.ops.evidence import Evidence
from pmgp.graphs.batches import shape_of, size_of
from pmgp.graphs.folding import Folder
from pmgp.inference.linear import Affine, Entries, Loading
from pmgp.likelihoods.solve import Solve, SolveColumns
from pmgp.solvers.choice import Requested
from pmgp.solvers.options import PlannerOptions, kept_planner
from pmgp.solvers.seam import Plan
from pmgp.structure.leaves.dot_product import DotProduct, WeightedProduct
from pmgp.structure.leaves.opaque import Opaque
from pmgp.structure.leaves.same_group import SameGroup

Array = np.ndarray
# With more levels than this, a group effect is a term by group, and not one feature for each.
_MOST_INDICATORS = 150
MOST_FEATURE_ENTRIES = 5e7


def _product(factors: Sequence[Entries]) -> TensorVariable:
    """Return the factors' product as a vector, of length 1 if it is the same throughout."""
    parts = [x.ravel()[places[:1] if np.ptp(places) == 0 else places] for x, places in factors]
    return math.prod(parts[1:], start=parts[0]) if parts else pt.constant(np.ones(1))


def is_selection(loading: Loading) -> bool:
    """Whether each row reads one entry of the source at most."""
    return loading.matrix is not None and np.diff(loading.matrix.indptr).max() <= 1


def is_by_group(loading: Loading) -> bool:
    return is_selection(loading) and len(loading.columns) > _MOST_INDICATORS


def _selected(loading: Loading) -> tuple[Array, TensorVariable]:
    """Return the entry that each row reads, and its coefficient."""
    assert loading.matrix is not None
    reads = np.diff(loading.matrix.indptr) > 0
    column, value = np.zeros(len(reads), np.intp), np.zeros(len(reads))
    column[reads], value[reads] = loading.matrix.indices, loading.matrix.data
    factors = [*loading.rows, *(each.take(column) for each in loading.scales)]
    return loading.columns[column], _product(factors) * (value if np.ptp(value) else value[:1])


@dataclass(frozen=True)
class Kernel:
    """K, as a form and its slots, and with `white` on its diagonal."""

    form: Form
    slots: Sequence[TensorVariable]
    white: TensorVariable  # (1,), or (n,)
    solver: Requested = "auto"
    # The QR factors of the fixed features, for the latest pattern of noise.
    factored: dict[bytes, tuple[Array, Array]] = field(default_factory=dict, compare=False)

    @cached_property
    def options(self) -> PlannerOptions:
        varying = (slot for slot, each in enumerate(self.slots) if not isinstance(each, Constant))
        return PlannerOptions(self.form, self.solver, tuple(varying))

    def points(self, folder: Folder) -> Points:
        return Points([np.array(folder.values[x], order="C") for x in self.slots], self.form.roles)

    def variance(self, folder: Folder) -> float:
        """Return the mean of the diagonal, at the folder's examples."""
        smooth = diagonal(self.form.terms, self.points(folder)).mean()
        return float(smooth + folder.value(self.white).mean())

    @property
    def has_no_white(self) -> bool:
        return isinstance(self.white, Constant) and not self.white.data.any()

    @property
    def fixed_features(self) -> Array | None:
        """Φ, if K is Φ diag(s²) Φᵀ and only s depends on any parameter."""
        leaves = [leaf for term in self.form.terms for leaf in term.leaves]
        is_alone = len(self.form.terms) == len(leaves) == 1 and type(leaves[0]) is WeightedProduct
        features = self.slots[leaves[0].slot] if is_alone else None
        return features.data if isinstance(features, Constant) else None


class _Builder:
    def __init__(self, n: int, folder: Folder) -> None:
        self.n, self.folder = n, folder
        self.solver: Requested = "auto"
        self.columns: list[TensorVariable] = []
        self.slots: list[TensorVariable] = [pt.constant(0.0)]
        self.roles, self.terms, self.white = (
            [Role.ROWS],
            list[KernelTerm](),
            pt.constant(np.zeros(1)),
        )

    def column(self, values: Array | TensorVariable) -> int:
        """Return its place in X. Terms on one column may share a solver, so equal ones are one."""
        [values] = self.folder([pt.cast(values, "float64")])
        for place, each in enumerate(self.columns):
            both = isinstance(each, Constant) and isinstance(values, Constant)
            if both and np.array_equal(each.data, values.data):
                return place
        self.columns.append(values)
        return len(self.columns) - 1

    def slot(self, value: Array | TensorVariable, role: Role = Role.PARAMETER) -> int:
        self.slots.append(pt.as_tensor(value))
        self.roles.append(role)
        return len(self.slots) - 1

    def by_row(self, kind: type[Leaf], name: str, value: TensorVariable, *sds: int) -> Leaf:
        """Return a leaf that is given row by row, and so is a function of the row's number."""
        slot = self.slot(value, Role.PAIRS if kind is Opaque else Role.ROWS)
        return kind(name, (self.column(np.arange(self.n)),), slot, sds)

    def term(self, leaves: Sequence[Leaf], sd: TensorVariable, variance: TensorLike = 1.0) -> None:
        """Add the leaves' product, times `variance`, with each row and column scaled by `sd`."""
        [sd] = self.folder([sd])
        if size_of(sd) > 1:
            leaves = [*leaves, self.by_row(DotProduct, "a coefficient", sd[:, None])]
        else:
            variance = sd[0] ** 2 * variance
        self.terms.append(
            KernelTerm(len(self.terms), len(self.terms), self.slot(variance), tuple(leaves))
        )

    def add_gp(self, loading: Loading) -> None:
        node, (index, coefficient) = loading.source.owner, _selected(loading)
        (_, jitter, *slots), roles = node.inputs, node.op.formula.options.form.roles
        is_whole = np.array_equal(index, np.arange(size_of(loading.source)))
        moved = {0: 0}

        def at_rows(tensor: TensorVariable) -> TensorVariable:
            return tensor if is_whole else tensor[index]

        def slot_for(own: int) -> int:
            if own not in moved:
                value = slots[own] if roles[own] is Role.PARAMETER else at_rows(slots[own])
                value = at_rows(value.T) if roles[own] is Role.PAIRS else value
                moved[own] = self.slot(value, roles[own])
            return moved[own]

        for term in node.op.formula.part.terms:
            leaves = [
                replace(
                    leaf,
                    columns=tuple(self.column(at_rows(slots[0][:, c])) for c in leaf.columns),
                    slot=slot_for(leaf.slot),
                    parameters=tuple(map(slot_for, leaf.parameters)),
                )
                for leaf in term.leaves
            ]
            self.term(leaves, coefficient, 1.0 if term.scale < 0 else slots[term.scale])
        part = node.op.formula.part
        self.solver = part.solver_for(tuple(self.terms[-len(part.terms) :]), self.solver)
        self.white = self.white + coefficient**2 * (
            jitter if size_of(jitter) == 1 else at_rows(jitter)
        )

    def add_selection(self, loading: Loading) -> None:
        index, coefficient = _selected(loading)
        if _has_one_row_each(loading):
            self.white = self.white + coefficient**2
        else:
            self.term([SameGroup("a group effect", (self.column(index),), width=1)], coefficient)

    def add_features(
        self, features: Array | TensorVariable, sds: TensorVariable, is_wide: bool = True
    ) -> None:
        """Add Φ diag(sds²) Φᵀ. If it `is_wide`, with more features than rows, as that matrix."""
        [features] = self.folder([pt.as_tensor(features)])
        if (count := shape_of(features)[1]) <= self.n or not is_wide:
            leaf = self.by_row(WeightedProduct, "normal weights", features, self.slot(sds))
        elif isinstance(features, Constant) and count * self.n**2 < MOST_FEATURE_ENTRIES / 2:
            # In this form one matrix product serves many draws.
            (i, j), places = np.triu_indices(self.n), np.empty((self.n, self.n), np.intp)
            places[i, j] = places[j, i] = np.arange(len(i))
            upper = (features.data[i] * features.data[j]) @ sds**2
            leaf = self.by_row(Opaque, "normal weights", upper[places])
        else:
            leaf = self.by_row(Opaque, "normal weights", (features * sds**2) @ features.T)
        self.term([leaf], pt.ones(1))

    def add_grid(self, axes: Sequence[tuple[Array, Sequence[Entries]]]) -> None:
        """Add K₁ ⊗ K₂, given the features of each axis and the factors of their sds."""
        places, leaves = np.indices([len(features) for features, _ in axes]), []
        for (features, factors), index in zip(axes, places.reshape(2, -1), strict=True):
            sds = self.slot(_product(factors) * np.ones(features.shape[1]))
            rows = self.slot(features[index], Role.ROWS)
            leaves.append(WeightedProduct("normal weights", (self.column(index),), rows, (sds,)))
        self.term(leaves, pt.ones(1))

    def kernel(self) -> Kernel:
        self.slots[0] = pt.stack(self.columns or [np.zeros(self.n)], axis=1)
        white, *slots = self.folder([self.white, *(pt.cast(x, "float64") for x in self.slots)])
        return Kernel(Form(tuple(self.terms), tuple(self.roles)), slots, white, self.solver)


def _sds(loading: Loading) -> TensorVariable:
    return _product(loading.scales) * np.ones(len(loading.columns))


def _by_axis(loading: Loading, shape: tuple[int, ...]) -> list[tuple[Array, list[Entries]]] | None:
    """Return each axis's features and the factors of their sds, if the tensor is A Z Bᵀ."""
    inner = shape_of(loading.source)
    is_whole = np.array_equal(loading.columns, np.arange(size_of(loading.source)))
    if loading.matrix is None or loading.rows or not is_whole or (len(shape), len(inner)) != (2, 2):
        return None
    if min(*shape, *inner) < 2 or len(loading.columns) <= _MOST_INDICATORS:
        return None
    factors: tuple[list[Entries], list[Entries]] = [], []
    for tensor, places in loading.scales:
        grid = places.reshape(inner)
        if np.all(grid == grid[:, :1]):
            factors[0].append(Entries(tensor, grid[:, 0]))
        elif np.all(grid == grid[:1]):
            factors[1].append(Entries(tensor, grid[0]))
        else:
            return None
    matrix = loading.matrix.toarray().reshape(*shape, *inner)
    i, j, a, b = largest = np.unravel_index(np.abs(matrix).argmax(), matrix.shape)
    first, second = matrix[:, j, :, b], matrix[i, :, a, :] / matrix[largest]
    misfit = matrix - first[:, None, :, None] * second[None, :, None, :]
    if np.abs(misfit).max() > 1e-14 * abs(matrix[largest]):
        return None
    return [(first, factors[0]), (second, factors[1])]


def kernel_of(
    tensor: TensorVariable, affine: Affine, normals: Sequence[Variable], folder: Folder
) -> Kernel:
    """Return the covariance of the flattened tensor, whose loadings share no normals."""
    builder, fixed = _Builder(size_of(tensor), folder), []
    for loading in affine.loadings:
        if loading.source.owner is not None:
            builder.add_gp(loading)
        elif loading.matrix is None:
            builder.add_features(_jacobian(tensor, affine, loading.source, normals), pt.ones(1))
        elif is_by_group(loading) or (is_selection(loading) and _has_one_row_each(loading)):
            builder.add_selection(loading)
        elif axes := _by_axis(loading, shape_of(tensor)):
            builder.add_grid(axes)
        elif loading.rows:
            features = _product(loading.rows)[:, None] * loading.matrix.toarray()
            builder.add_features(features, _sds(loading))
        elif len(loading.columns) > builder.n:
            builder.add_features(loading.matrix.toarray(), _sds(loading))
        else:
            fixed.append((loading.matrix.toarray(), _sds(loading)))
    if fixed:
        matrices, sds = zip(*fixed, strict=True)
        builder.add_features(np.hstack(matrices), pt.concatenate(sds), is_wide=False)
    return builder.kernel()


def _has_one_row_each(loading: Loading) -> bool:
    return loading.matrix is not None and loading.matrix.nnz == len(loading.columns)


def _jacobian(
    tensor: TensorVariable, affine: Affine, source: Variable, normals: Sequence[Variable]
) -> TensorVariable:
    """Return the tensor's matrix in one array of normals: its values at each unit vector."""
    zeros = {x: pt.constant(np.zeros(shape_of(x))) for x in normals if x is not source}
    linear = tensor if affine.offset is None else tensor - affine.offset
    linear = graph_replace(linear.ravel(), zeros, strict=False) if zeros else linear.ravel()
    units = np.eye(size_of(source)).reshape(-1, *shape_of(source))
    return vectorize_graph(linear, {source: pt.constant(units)}).T


class NoisyCovariance:
    """K + diag(noise), as graphs of its solves and of its normal log density.

    If K is Φ diag(s²) Φᵀ with few fixed features, and the noise is a fixed pattern times one
    number, then the whitened Φ = Q R is factored once, and the solvers see only the rows of R.
    """

    def __init__(
        self, kernel: Kernel, noise: TensorVariable, folder: Folder, pattern: Array | None = None
    ) -> None:
        """A `pattern` multiplies the noise. It is only for fixed features with no white term."""
        [self.noise] = folder([kernel.white + noise])
        self.kernel, self.folder, self.n = kernel, folder, shape_of(kernel.slots[0])[0]
        self.basis: Array | None = None
        features, is_pattern = kernel.fixed_features, isinstance(self.noise, Constant)
        if features is not None and (is_pattern or size_of(self.noise) == 1):
            variances = self.noise.data if is_pattern else np.ones(1)
            self.sd = np.sqrt(variances if pattern is None else pattern * variances)[:, None]
            self.noise = pt.constant(np.ones(1)) if is_pattern else self.noise
            if (key := self.sd.tobytes()) not in kernel.factored:
                kernel.factored.clear()
                kernel.factored[key] = linalg.qr(features / self.sd, mode="economic")
            self.basis, R = kernel.factored[key]
            slots, [term] = list(kernel.slots), kernel.form.terms
            slots[0] = pt.constant(np.arange(len(R), dtype=float)[:, None])
            slots[term.leaves[0].slot] = pt.constant(np.ascontiguousarray(R))
            self.kernel = replace(kernel, slots=folder(slots))

    def plan(self) -> Plan:
        """Return the solver's plan at the folder's examples."""
        planner = kept_planner(self.kernel.options, frozenset())
        return planner.choice(self.kernel.points(self.folder), self.folder.value(self.noise)).plan

    def _split(self, R: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """Return the whitened columns' coordinates in Q, and what Q leaves of them."""
        assert self.basis is not None
        inside = self.basis.T @ (R / self.sd)
        return inside, R / self.sd - self.basis @ inside

    def _rest_log_determinant(self) -> TensorVariable:
        assert self.basis is not None
        pattern = 2 * np.log(np.broadcast_to(self.sd, (self.n, 1))).sum()
        return (self.n - self.basis.shape[1]) * pt.log(self.noise[0]) + pattern

    def log_density(self, y: TensorVariable, mean: TensorVariable) -> TensorVariable:
        """Return log N(y | mean, K + noise), for vectors."""
        rest = 0.0
        if self.basis is not None:
            inside, outside = self._split((y - mean)[:, None])
            y, mean, count = inside[:, 0], pt.zeros(1), self.n - self.basis.shape[1]
            rest = (outside**2).sum() / self.noise[0] + self._rest_log_determinant()
            rest += count * np.log(2 * np.pi)
        inputs = self.folder([y[None], mean[None], self.noise, pt.zeros(0)])
        return Evidence(self.kernel.options)(*inputs, *self.kernel.slots)[0] - rest / 2

    def solve(self, R: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """Return (K + noise)⁻¹R for R of (n, k), and the log determinant. They have no gradient."""
        inside, outside = (R, None) if self.basis is None else self._split(R)
        solved, size = self.solve_inside(inside)
        if outside is None:
            return solved, size[0]
        return self._joined(solved, outside), size[0] + self._rest_log_determinant()

    def solve_inside(self, R: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """Return the same for the system that the solvers see, which is reduced if any is."""
        return SolveColumns(self.kernel.options)(*self.folder([R]), self.noise, *self.kernel.slots)

    def solve_with_gradient(self, r: TensorVariable) -> TensorVariable:
        inside, outside = (r[:, None], None) if self.basis is None else self._split(r[:, None])
        solved = Solve(self.kernel.options)(inside[:, 0], self.noise, *self.kernel.slots)
        return solved if outside is None else self._joined(solved[:, None], outside)[:, 0]

    def _joined(self, solved: TensorVariable, outside: TensorVariable) -> TensorVariable:
        return (self.basis @ solved + outside / self.noise[0]) / self.sd
