"""Turns a PyMC kernel expression into a `Structure`.

Types are matched exactly: a user's subclass of `Matern32` may compute anything, so it is opaque.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.gp import cov as stock
from pymc.gp.cov import BaseCovariance
from pymc.gp.mean import Mean
from pytensor.tensor import TensorLike, TensorVariable

from pmgp import cov
from pmgp.algebra.form import NOISE, Form, KernelTerm
from pmgp.algebra.leaf import ARRAY, Leaf
from pmgp.algebra.points import Role
from pmgp.cov.approximations import Approximation
from pmgp.cov.areas import encoded, numbered
from pmgp.cov.by_group import ByGroup, SizedByGroup
from pmgp.cov.columns import group_means, uses_names
from pmgp.cov.group_means import GroupMeans
from pmgp.cov.rotated import turned
from pmgp.data.columns import Column, Encoding
from pmgp.data.labels import covers, label_index, places_of, same_labels, some_of
from pmgp.data.tables import is_counted
from pmgp.graphs.evaluator import sources
from pmgp.graphs.internals import factors_of, with_exact_distances
from pmgp.graphs.interpreter import fixed_value
from pmgp.graphs.tensors import as_tensor
from pmgp.structure.leaves import KIND_OF
from pmgp.structure.leaves.areas import AreasLeaf
from pmgp.structure.leaves.dot_product import DotProduct, GroupAmplitude, WeightedProduct
from pmgp.structure.leaves.opaque import Opaque
from pmgp.structure.leaves.same_group import SameGroup
from pmgp.structure.leaves.turned import Turned
from pmgp.structure.lengths import Length, lengths_of
from pmgp.structure.structure import Grouping, Structure, White, summands_of
from pmgp.structure.views import ByLabel, InputMatrix, Pairs, Rows, View

_ON_ACTIVE_COLUMNS = {*KIND_OF, stock.Linear, stock.Polynomial, stock.WarpedInput, stock.ScaledCov}
_LARGEST_POWER = 8
# Past this, multiplying out a product of sums costs more than evaluating it as written.
_MOST_TERMS = 512


@dataclass(frozen=True)
class _Product:
    leaves: tuple[Leaf, ...] = ()
    scales: tuple[TensorVariable, ...] = ()
    white: bool = False

    def __mul__(self, other: _Product) -> _Product:
        repeats = [leaf for leaf in other.leaves if leaf.splits_groups and leaf in self.leaves]
        leaves = (*self.leaves, *(leaf for leaf in other.leaves if leaf not in repeats))
        return _Product(leaves, (*self.scales, *other.scales), self.white or other.white)


type _Sum = list[_Product]


def read(
    cov_func: BaseCovariance,
    noise: Any,
    width: int,
    encoding: Encoding | None = None,
    replacing: Callable[[Approximation], Any] | None = None,
    means: Sequence[Mean] = (),
) -> Structure:
    """Read the kernel of f and the kernel of the noise, for inputs of `width` columns.

    `encoding` has the groups' labels. `replacing` gives what to read in an approximation's place.
    Any named columns must have been located. `means` matter only if they go by group.
    """
    for name, kernel in (("cov_func", cov_func), ("sigma", noise)):
        expected = getattr(kernel, "input_dim", width)
        if expected != width and not uses_names(kernel):
            raise ValueError(
                f"X has {width} column(s), but {name} has input_dim={expected}. Pass one row for "
                "each observation, set input_dim to the number of columns, and choose among them "
                "with active_dims; or name the columns with pmgp.cov.Term."
            )
    reader, view = _Reader(encoding, replacing), View(tuple(range(width)))
    summands = summands_of(cov_func)
    terms: list[KernelTerm] = []
    whites: list[White] = []
    approximate, lengths = set(), {}
    for place, summand in (*enumerate(summands), (NOISE, noise)):
        for product in reader.visit(summand, view):
            if any(isinstance(reader.finite.get(leaf), Approximation) for leaf in product.leaves):
                approximate.add(place)
            scale = reduce(pt.mul, product.scales) if product.scales else as_tensor("scale", 1.0)
            if product.white:
                whites.append(White(place, scale, product.leaves))
            elif fixed_value(scale) != 0:
                terms.append(KernelTerm(len(terms), place, reader.parameter(scale), product.leaves))
        lengths[place], reader.lengths = tuple(reader.lengths), []
    for mean in group_means(means):
        reader.visit_mean(mean, view)
    roles = tuple(_role(recipe) for recipe in reader.recipes)
    return Structure(
        Form(tuple(terms), roles),
        tuple(reader.recipes),
        tuple(whites),
        tuple(summands),
        tuple(reader.groupings),
        reader.diagonals,
        reader.finite,
        width,
        cov_func,
        noise,
        frozenset(approximate),
        lengths,
        reader.pairs,
    )


def _role(recipe: Any) -> Role:
    if isinstance(recipe, Pairs):
        return Role.PAIRS
    return Role.ROWS if recipe is None or isinstance(recipe, Rows) else Role.PARAMETER


def _multiply(sums: Iterable[_Sum]) -> _Sum:
    return reduce(lambda left, right: [a * b for a in left for b in right], sums, [_Product()])


def _scalar(name: str, value: Any) -> TensorVariable | None:
    tensor = as_tensor(name, value)
    return tensor.squeeze() if all(tensor.type.broadcastable) else None


def _whole_power(value: Any) -> int | None:
    fixed = fixed_value(as_tensor("power", value))
    if fixed is None or fixed.size != 1 or fixed.item() not in range(_LARGEST_POWER + 1):
        return None
    return int(fixed.item())


def _call(function: Callable[..., Any], args: object, X: InputMatrix) -> TensorVariable:
    return function(X, args)


def _flat_call(function: Callable[..., Any], args: object, X: InputMatrix) -> TensorVariable:
    return pt.flatten(function(pt.as_tensor(X), args))


def _share(kernel: cov.ChangePoint, side: int, X: InputMatrix) -> TensorVariable:
    return kernel.shares(as_tensor("X", X)[:, 0])[side]


def _centre(offset: TensorLike, X: InputMatrix) -> TensorVariable:
    return as_tensor("X", X) - as_tensor("c", offset)


def _on_turned(
    inner: Pairs, angle: TensorVariable, X: InputMatrix, Xs: InputMatrix
) -> TensorVariable:
    X, Xs = (as_tensor("X", each) for each in (X, Xs))
    here, there = (pt.stack(turned(each - Xs[0], angle), axis=1) for each in (X, Xs))
    return inner(here, there, there)


def _in_codes(
    kernel: cov.Areas, column: Column, *inputs: InputMatrix, diag: bool = False
) -> TensorVariable:
    return numbered(kernel, column.labels, column.codes)(*inputs, diag=diag)


def _keeps_to_its_features(kind: type) -> bool:
    methods = ("full", "diag", "__call__")
    return all(getattr(kind, name) is getattr(cov.FiniteFeatures, name) for name in methods)


def _varying_sds(kernel: BaseCovariance) -> TensorVariable | None:
    """Return the sds of a kernel's independent weights, if they are not plain numbers."""
    if type(kernel).features is not cov.FiniteFeatures.features:
        return None
    factor = as_tensor("weight_factor", kernel.weight_factor())
    return factor if factor.ndim == 1 and sources([factor]) else None


def _function_of(kernel: BaseCovariance) -> tuple[str, bool]:
    """Return the name of what gives a kernel's features, and whether a user wrote that."""
    if isinstance(kernel, cov.Features) and kernel.phi is not None:
        return kernel.phi_name, True
    return type(kernel).__name__, not type(kernel).__module__.startswith("pmgp.")


class _Reader:
    def __init__(self, encoding: Encoding | None, replacing: Callable[..., Any] | None) -> None:
        self.encoding, self.replacing = encoding, replacing
        self.recipes: list[Any] = [None]
        self.groupings: list[Grouping] = []
        self.diagonals: dict[Leaf, Any] = {}
        self.finite: dict[Leaf, Any] = {}
        self.pairs: dict[Leaf, Pairs] = {}
        self.lengths: list[Length] = []

    def parameter(self, recipe: Any) -> int:
        """Return the slot of `recipe`, which is new unless the same one is there."""
        for slot, known in enumerate(self.recipes):
            if known is recipe or (isinstance(recipe, Rows) and recipe == known):
                return slot
        self.recipes.append(recipe)
        return len(self.recipes) - 1

    def visit(self, kernel: BaseCovariance, view: View) -> _Sum:
        start, lengths = (len(self.recipes), len(self.groupings)), len(self.lengths)
        products = self._known(kernel, view)
        if own := lengths_of(kernel, view):
            self.lengths[lengths:] = own
        if products is not None:
            return products
        del self.recipes[start[0] :], self.groupings[start[1] :]
        return self._opaque(kernel, view)

    def visit_mean(self, mean: GroupMeans, view: View) -> None:
        [column] = view.select([mean.groups.place]).columns
        own = self._by_label("mean", mean.values, mean.groups.labels_of("mean"), column)
        # Every structure that shares this copy of the mean must set the same spare.
        own = own if mean.lookup is None else replace(own, spare=mean.lookup[1])
        mean.lookup = own.values, own.spare, own.column, own.keys
        self.groupings.append(Grouping(mean.groups, column, {"mean": own}, {"mean": own.values}))

    def _known(self, kernel: BaseCovariance, view: View) -> _Sum | None:
        kind = type(kernel)
        if not isinstance(kernel, stock.BaseCovariance) or kind is stock.Constant:
            scale = _scalar("cov_func", kernel.c if kind is stock.Constant else kernel)
            return None if scale is None else [_Product(scales=(scale,))]
        if kind is stock.WhiteNoise:
            sd = _scalar("sigma", kernel.sigma)
            sd = as_tensor("sigma", kernel.sigma).ravel() if sd is None else sd
            return [_Product(scales=(sd**2,), white=True)]
        if kind is stock.Add:
            return [each for factor in factors_of(kernel) for each in self.visit(factor, view)]
        if kind is stock.Prod:
            return self._product([self.visit(factor, view) for factor in factors_of(kernel)])
        if kind is stock.Kron:
            ends = np.cumsum(kernel.input_dims)
            views = map(view.select, map(range, ends - kernel.input_dims, ends))
            return self._product(list(map(self.visit, factors_of(kernel), views)))
        if kind is stock.Exponentiated:
            power = _whole_power(kernel.power)
            return self._product([self.visit(kernel.kernel, view)] * power) if power else None
        if kind in (cov.SpectralMixture, cov.QuasiPeriodic):
            return self.visit(kernel.expand(), view)
        if kind is cov.Term:
            return self.visit(
                kernel.cov_func, view.select(kernel.places) if kernel.places else view
            )
        if kind is cov.ChangePoint:
            return self._change_point(kernel, view)
        if kind is cov.Areas:
            return self._areas(kernel, view)
        if kind is cov.Rotated:
            return self._rotated(kernel, view.select(kernel.active_dims))
        if kind in (ByGroup, SizedByGroup):
            return self._by_group(kernel, view)
        other = self.replacing and isinstance(kernel, Approximation) and self.replacing(kernel)
        if other and other is not kernel:
            return self.visit(other, view)
        if isinstance(kernel, cov.FiniteFeatures) and _keeps_to_its_features(kind):
            name, own = _function_of(kernel)
            recipe = Rows(view, kernel.features, name, own)
            columns, sds = view.select(kernel.active_dims).sources, _varying_sds(kernel)
            if sds is None:
                return self._features(kernel, recipe, columns)
            slots = self.parameter(replace(recipe, function=kernel.basis)), self.parameter(sds)
            leaf = WeightedProduct(kind.__name__, columns, slots[0], slots[1:])
            self.diagonals[leaf], self.finite[leaf] = recipe, kernel
            return [_Product((leaf,))]
        return self._on_active_columns(kernel, view) if kind in _ON_ACTIVE_COLUMNS else None

    def _on_active_columns(self, kernel: BaseCovariance, whole: View) -> _Sum | None:
        kind, view = type(kernel), whole.select(kernel.active_dims)
        if kind in KIND_OF:
            return self._leaf(kernel, view, whole)
        if kind in (stock.Linear, stock.Polynomial):
            return self._polynomial(kernel, view)
        if kind is stock.WarpedInput:
            return self.visit(kernel.cov_func, view.then(partial(_call, kernel.w, kernel.args)))
        if kind is stock.ScaledCov:
            scaling = partial(_flat_call, kernel.scaling_func, kernel.args)
            factor = self._features(kernel, Rows(view, scaling, "scaling_func", True), view.sources)
            return _multiply([factor, self.visit(kernel.cov_func, view)])
        return None

    def _change_point(self, kernel: cov.ChangePoint, view: View) -> _Sum:
        along, products = view.select(kernel.places or [kernel.dim]), []
        for side, own in enumerate((kernel.before, kernel.after)):
            share = Rows(along, partial(_share, kernel, side), "ChangePoint")
            products += _multiply(
                [self._features(kernel, share, along.sources), self.visit(own, view)]
            )
        return products

    def _areas(self, kernel: cov.Areas, view: View) -> _Sum | None:
        if view.warps or not kernel.places:
            return None
        [place], borders = view.select(kernel.places).columns, None
        self.groupings.append(Grouping(kernel, place, {}, {}))
        if (
            self.encoding is not None
            and (column := self.encoding.columns[place]).labels is not None
        ):
            borders = encoded(kernel, column.labels, column.codes)
            in_codes = partial(_in_codes, kernel, column)
        share = (self.parameter(kernel.share),)
        leaf = AreasLeaf("Areas", (place,), 0, share, 1, borders=borders)
        if borders is not None:
            self.pairs[leaf] = Pairs(View((place,)), in_codes)
        return [_Product((leaf,))]

    def _rotated(self, kernel: cov.Rotated, view: View) -> _Sum | None:
        plane = View(tuple(int(i == kernel.active_dims[1]) for i in range(kernel.input_dim)))
        first, products = len(self.lengths), self.visit(kernel.cov_func, plane)
        self.lengths[first:] = [
            each._replace(columns=view.select(each.columns).columns)
            for each in self.lengths[first:]
            if view.plain
        ]
        if not all(leaf.is_stationary for each in products for leaf in each.leaves):
            return None
        view = replace(view, centred=bool(view.stretches))
        slot = 0 if view.plain else self.parameter(Rows(view))
        turn = partial(
            Turned.of, columns=view.sources, slot=slot, angle=self.parameter(kernel.angle)
        )
        for leaf in {leaf: None for each in products for leaf in each.leaves}:
            self.pairs[turn(leaf)] = Pairs(
                view, partial(_on_turned, self.pairs[leaf], kernel.angle)
            )
        return [replace(each, leaves=tuple(map(turn, each.leaves))) for each in products]

    def _product(self, sums: list[_Sum]) -> _Sum | None:
        return _multiply(sums) if math.prod(map(len, sums)) <= _MOST_TERMS else None

    def _leaf(self, kernel: BaseCovariance, view: View, whole: View) -> _Sum | None:
        """Make a leaf. `whole` is the view before the kernel's own columns were picked."""
        (kind, given, fields), name = KIND_OF[type(kernel)].read(kernel), type(kernel).__name__
        parameters = list(map(as_tensor, kind.parameter_names, given))
        if kind.reads_positions:
            if not view.plain:
                return None
            indexed = dict(zip(kind.parameter_names, given, strict=True))
            self.groupings.append(Grouping(kernel, view.columns[0], {}, indexed))
        if kind.is_stationary:
            moving = [i for i, column in enumerate(view.columns) if column not in view.groups]
            if not view.warps and 0 < len(moving) < (size := len(view.columns)):
                # Within a group, the group's own column adds no distance.
                parameters = [
                    (p.ravel() * np.ones(size))[moving] if p.ndim else p for p in parameters
                ]
                view = view.select(moving)
            view = replace(view, centred=bool(view.stretches))
        slot = 0 if view.plain else self.parameter(Rows(view))
        width = len(view.warps[-1] if view.warps else view.columns)  # type: ignore[arg-type]
        leaf = kind(
            name, view.sources, slot, tuple(map(self.parameter, parameters)), width, **fields
        )
        if not kind.is_stationary:
            self.diagonals[leaf] = Pairs(whole, kernel)
        self.pairs[leaf] = Pairs(replace(whole, centred=view.centred), with_exact_distances(kernel))
        return [_Product((leaf,))]

    def _features(self, kernel: BaseCovariance, recipe: Rows, columns: tuple[int, ...]) -> _Sum:
        leaf = DotProduct(type(kernel).__name__, columns, self.parameter(recipe))
        if isinstance(kernel, ByGroup):
            leaf = GroupAmplitude("ByGroup's amplitude", columns, leaf.slot)
        self.diagonals[leaf] = recipe
        if isinstance(kernel, cov.FiniteFeatures | stock.Linear):
            self.finite[leaf] = kernel
        return [_Product((leaf,))]

    def _polynomial(self, kernel: BaseCovariance, view: View) -> _Sum | None:
        power, offset = 1, None
        if type(kernel) is stock.Polynomial:
            power, offset = _whole_power(kernel.d) or 0, _scalar("offset", kernel.offset)
            if not power or offset is None:
                return None
        [linear] = self._features(kernel, Rows(view, partial(_centre, kernel.c)), view.sources)
        if offset is None:
            return [linear]
        lower = [
            _Product(
                linear.leaves * degree, (math.comb(power, degree) * offset ** (power - degree),)
            )
            for degree in range(power)
        ]
        return [*lower, _Product(linear.leaves * power)]

    def _by_group(self, kernel: ByGroup, view: View) -> _Sum | None:
        if view.warps:
            return None
        [column] = view.select([kernel.place]).columns
        given = {"amplitude": kernel.amplitude, "ls": kernel.ls}
        values = {
            name: self._by_label(name, vector, kernel.labels_of(name), column)
            for name, vector in given.items()
            if vector is not None
        }
        indexed = {name: each.values for name, each in values.items()}
        self.groupings.append(Grouping(kernel, column, values, indexed))
        factors = [[_Product((SameGroup("ByGroup", (column,), width=1),))]]
        if "amplitude" in values:
            whole = View(tuple(range(column + 1)))
            recipe = Rows(whole, values["amplitude"], "amplitude")
            factors.append(self._features(kernel, recipe, (column,)))
        stretches = (*view.stretches, values["ls"]) if "ls" in values else view.stretches
        inner = replace(view, groups=view.groups | {column}, stretches=stretches)
        return _multiply([*factors, self.visit(kernel.cov_func, inner)])

    def _by_label(self, name: str, vector: Any, own: Any, place: int) -> ByLabel:
        """Return values by group in the column's order, where they have labels of their `own`."""
        spare = pt.constant(np.full(1, np.nan))
        if self.encoding is None or (column := self.encoding.columns[place]).labels is None:
            return ByLabel(vector, spare, place, None)
        if own is not None and not same_labels(own := label_index(own), column.labels):
            if covers(own, column.labels):
                vector = vector[places_of(column.labels, own)]
            elif not (is_counted(column.labels) and len(own) == len(column.labels)):
                raise ValueError(
                    f"{name} has values for {some_of(own)}, but X has the groups "
                    f"{some_of(column.labels)}. Give it a value for each."
                )
        by_value = column.kind == "numbers" and not is_counted(column.labels)
        return ByLabel(vector, spare, place, tuple(column.labels.tolist()) if by_value else None)

    def _opaque(self, kernel: BaseCovariance, view: View) -> _Sum:
        columns, name = view.sources, type(kernel).__name__
        if isinstance(kernel, stock.BaseCovariance):
            recipe = Pairs(view, with_exact_distances(kernel))
        else:
            recipe, name = Pairs(view, as_tensor("cov_func", kernel)), ARRAY
        leaf = Opaque(name, columns, self.parameter(recipe))
        self.diagonals[leaf] = recipe
        return [_Product((leaf,))]
