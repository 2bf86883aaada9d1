"""A kernel's form, with the recipes that fill its slots for any inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import Add, BaseCovariance, Linear
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.algebra.form import NOISE, Form, KernelTerm, leaves_of
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Role
from pmgp.graphs.evaluator import same_graphs
from pmgp.graphs.internals import factors_of
from pmgp.graphs.tensors import as_tensor
from pmgp.structure.lengths import Length
from pmgp.structure.views import ByLabel, InputMatrix, Pairs, Rows, View


@dataclass(frozen=True)
class White:
    """White noise whose variance at a row is `variance` times its leaves' diagonals there."""

    summand: int
    variance: TensorVariable  # a scalar, or one value for each row of the data
    leaves: tuple[Leaf, ...]


@dataclass(frozen=True)
class Grouping:
    """A column of X that a `ByGroup`, a `Coregion` or an `Areas` reads."""

    kernel: BaseCovariance
    column: int
    values: Mapping[str, ByLabel]  # the hyperparameters that differ by group
    indexed: Mapping[str, TensorVariable]  # the arrays that have an entry for each group


@dataclass(frozen=True)
class Structure:
    """A PyMC kernel as a `Form`, with the recipes for its slots and its white noise."""

    form: Form
    recipes: tuple[Any, ...]  # by slot: a tensor, `Rows` or `Pairs`
    whites: tuple[White, ...]
    summands: tuple[Any, ...]
    groupings: tuple[Grouping, ...]
    diagonals: Mapping[Leaf, Any]  # for each leaf whose diagonal is not 1
    finite: Mapping[Leaf, BaseCovariance]  # the kernel behind each leaf that has weights
    width: int
    cov_func: BaseCovariance
    noise: Any  # a covariance function, or a matrix
    approximate: frozenset[int]  # the summands that hold a named approximation
    lengths: Mapping[int, tuple[Length, ...]]  # by summand
    pairs: Mapping[Leaf, Pairs]  # the kernel behind each leaf of a known kind

    def slots(
        self,
        X: InputMatrix,
        anchor: InputMatrix | None = None,
        diag: bool = False,
        blank: Collection[int] = (),
    ) -> list[TensorVariable]:
        """Return each slot's graph at the inputs X. `anchor` is the data's X, if this is another.

        The slots in `blank` are zeros, and their functions are not called on X.
        """
        graphs, anchor = [as_tensor("X", X)], X if anchor is None else anchor
        for slot, recipe in enumerate(self.recipes[1:], 1):
            if isinstance(recipe, Rows):
                rows = recipe(anchor if slot in blank else X, anchor)
                recipe = pt.zeros((X.shape[0], rows.shape[1]), "float64") if slot in blank else rows
            elif isinstance(recipe, Pairs):
                recipe = self._pairs(slot, blank)(X, None, anchor, diag)
            graphs.append(recipe)
        return graphs

    def crosses(
        self, X: InputMatrix, Xnew: InputMatrix, blank: Collection[int] = ()
    ) -> dict[int, TensorVariable]:
        """Return each opaque kernel between the new inputs (rows) and the data (columns)."""
        return {slot: self._pairs(slot, blank)(X, Xnew, X).T for slot in self.opaque_slots}

    def _pairs(self, slot: int, blank: Collection[int]) -> Pairs:
        recipe = self.recipes[slot]
        return replace(recipe, kernel=as_tensor("cov_func", 0.0)) if slot in blank else recipe

    def name_of(self, slot: int) -> str:
        """Return what a user calls the function or the kernel that fills a slot."""
        recipe, terms = self.recipes[slot], self._terms_with(slot)
        if isinstance(recipe, Rows):
            return recipe.name
        return "sigma" if all(term.summand == NOISE for term, _ in terms) else "cov_func"

    def reads(self, slot: int, column: int) -> bool:
        """Whether a slot's function, or its kernel, may depend on a column's value."""
        recipe = self.recipes[slot]
        own = isinstance(recipe, Rows) and isinstance(recipe.function, ByLabel | None)
        if own and not recipe.view.warps:
            return False
        return any(column in leaf.columns for _, leaf in self._terms_with(slot))

    def _terms_with(self, slot: int) -> list[tuple[Any, Leaf]]:
        terms: tuple[Any, ...] = (*self.form.terms, *self.whites)
        return [(term, leaf) for term in terms for leaf in term.leaves if leaf.slot == slot]

    def _diagonal(
        self, scale: TensorLike, leaves: tuple[Leaf, ...], X: InputMatrix, anchor: InputMatrix
    ) -> TensorVariable:
        for leaf in leaves:
            recipe = self.diagonals.get(leaf)
            if isinstance(recipe, Rows):
                scale = scale * pt.sum(recipe(X, anchor) ** 2, axis=1)
            elif recipe is not None:
                scale = scale * recipe(X, None, anchor, diag=True)
        return scale

    def white_variance(
        self,
        X: InputMatrix,
        anchor: InputMatrix | None = None,
        summands: Collection[int] | None = None,
    ) -> TensorVariable:
        """Return the variance of the white terms, for each row or as one value for all."""
        anchor = X if anchor is None else anchor
        parts = [
            self._diagonal(white.variance, white.leaves, X, anchor)
            for white in self.whites
            if summands is None or white.summand in summands
        ]
        return pt.atleast_1d(sum(parts[1:], parts[0]) if parts else pt.constant(np.zeros(1)))

    def variance(
        self, X: InputMatrix, anchor: InputMatrix, summands: Collection[int] | None = None
    ) -> TensorVariable:
        """Return the prior variance without the white terms, for each row or as one for all."""
        terms = [term for term in self.form.terms if summands is None or term.summand in summands]
        return self._variance_of(terms, X, anchor)

    def _variance_of(
        self, terms: Collection[KernelTerm], X: InputMatrix, anchor: InputMatrix
    ) -> TensorVariable:
        parts = (self._diagonal(self.recipes[t.scale], t.leaves, X, anchor) for t in terms)
        return sum(parts, pt.constant(np.float64(0)))

    def variances(
        self, terms: Collection[KernelTerm], X: InputMatrix, anchor: InputMatrix
    ) -> TensorVariable:
        """Return the diagonal of `covariance`. Unlike in `variance`, each area has its own."""
        uneven = {leaf: each for leaf, each in self.pairs.items() if not leaf.is_stationary}
        return replace(self, diagonals={**self.diagonals, **uneven})._variance_of(terms, X, anchor)

    def covariance(
        self, terms: Collection[KernelTerm], X: InputMatrix, Xs: InputMatrix, anchor: InputMatrix
    ) -> TensorVariable:
        """Return the prior covariance of these terms between two sets of inputs."""
        leaves = {leaf: self._between(leaf, X, Xs, anchor) for leaf in leaves_of(terms)}
        parts = (reduce(pt.mul, map(leaves.get, t.leaves), self.recipes[t.scale]) for t in terms)
        return sum(parts, pt.zeros((X.shape[0], Xs.shape[0]), "float64"))

    def _between(
        self, leaf: Leaf, X: InputMatrix, Xs: InputMatrix, anchor: InputMatrix
    ) -> TensorVariable:
        if leaf.splits_groups:
            return pt.eq(X[:, leaf.columns[0], None], Xs[:, leaf.columns[0]])
        recipe = self.pairs.get(leaf) or self.diagonals[leaf]
        if isinstance(recipe, Rows):
            return recipe(X, anchor) @ recipe(Xs, anchor).T
        return recipe(X, Xs, anchor)

    def mean_variance(
        self, X: InputMatrix, terms: Collection[KernelTerm] | None = None
    ) -> TensorVariable:
        """Return the prior variance of these terms, or of all, averaged over the rows of X."""
        return self._variance_of(self.form.terms if terms is None else terms, X, X).mean()

    def goes_by_row(self, summands: Collection[int]) -> bool:
        """Whether one of these summands is white noise given for each row of the data."""
        return any(white.variance.ndim and white.summand in summands for white in self.whites)

    def index_columns(self) -> frozenset[int]:
        return frozenset(grouping.column for grouping in self.groupings)

    def numeric_columns(self) -> dict[int, str]:
        """Return the columns that a known kernel measures distances in, with its name."""
        plain = (
            leaf
            for leaf in leaves_of(self.form.terms)
            if leaf.slot == 0 or isinstance(self.finite.get(leaf), Linear)
        )
        numeric = (leaf for leaf in plain if not (leaf.splits_groups or leaf.reads_positions))
        return {column: leaf.name for leaf in numeric for column in leaf.columns}

    @property
    def opaque_slots(self) -> list[int]:
        return [slot for slot, role in enumerate(self.form.roles) if role is Role.PAIRS]

    @property
    def noise_slots(self) -> list[int]:
        """The opaque kernels and scalings that only the noise reads, and that f can do without."""
        return [
            slot
            for slot in range(1, len(self.recipes))
            if (users := self._terms_with(slot))
            and all(term.summand == NOISE and not leaf.width for term, leaf in users)
        ]

    def find(self, wanted: list[Any]) -> list[int] | None:
        """Return the places of these summands in the sum, or None if one is not in it."""
        places: list[int] = []
        for summand in wanted:
            free = [place for place in range(len(self.summands)) if place not in places]
            found = [place for place in free if self.summands[place] is summand]
            if not found and not any(summand is each for each in self.summands):
                found = [place for place in free if self.same(self.summands[place], summand)]
            if not found:
                return None
            places.append(found[0])
        return places

    def same(self, first: Any, second: Any) -> bool:
        """Whether two kernels compute the same, as a restored or rebuilt copy does."""
        if type(first) is not type(second) or getattr(second, "input_dim", 0) > self.width:
            return False
        X = pt.tensor(dtype="float64", shape=(None, self.width))
        view = View(tuple(range(self.width)))
        kernels = [each if callable(each) else pt.as_tensor(each) for each in (first, second)]
        try:
            return same_graphs(*(Pairs(view, kernel)(X, None, X) for kernel in kernels))
        except (TypeError, ValueError, IndexError, AttributeError):
            # One that is written for NumPy has no graph to compare.
            return False


def summands_of(kernel: BaseCovariance) -> list[BaseCovariance | TensorLike]:
    """Return the terms of the outermost sum."""
    return factors_of(kernel) if type(kernel) is Add else [kernel]
