"""A kernel's form, with the recipes that fill its slots for any inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import Add, Linear
from pytensor.graph.basic import equal_computations
from pytensor.tensor import TensorVariable

from pmgp.cov._arguments import as_tensor
from pmgp.structure.form import Form, Kind, Leaf, Role, leaves_of
from pmgp.structure.private import factors_of
from pmgp.structure.views import ByLabel, Pairs, Rows, View


@dataclass(frozen=True)
class White:
    """A term that is zero between different rows: `variance` times its leaves' diagonals."""

    summand: int
    variance: TensorVariable  # a scalar, or one value for each row of the data
    leaves: tuple[Leaf, ...]


@dataclass(frozen=True)
class Grouping:
    """A column of X that a `ByGroup` or a `Coregion` reads."""

    kernel: Any
    column: int
    values: Mapping[str, ByLabel]  # the hyperparameters that differ by group
    indexed: tuple[TensorVariable, ...]  # arrays that the column is a position in


@dataclass(frozen=True)
class Structure:
    """What `read` returns."""

    form: Form
    recipes: tuple[Any, ...]  # by slot: a tensor, `Rows` or `Pairs`
    whites: tuple[White, ...]
    summands: tuple[Any, ...]
    groupings: tuple[Grouping, ...]
    diagonals: Mapping[Leaf, Any]  # for each leaf whose diagonal is not 1
    finite: Mapping[Leaf, Any]  # the kernel behind each leaf that has weights
    width: int

    def slots(self, X: Any, anchor: Any = None, diag: bool = False) -> list[TensorVariable]:
        """Return each slot's graph at the inputs X; `anchor` is the data, if X is not."""
        graphs = [as_tensor("X", X)]
        for recipe in self.recipes[1:]:
            if isinstance(recipe, Rows):
                recipe = recipe(X, X if anchor is None else anchor)
            elif isinstance(recipe, Pairs):
                if anchor is not None and getattr(recipe.kernel, "ndim", 0) == 2:
                    raise ValueError(
                        "cov_func holds a matrix for the rows of X, which says nothing about new "
                        "inputs. Write that term as a covariance function to predict."
                    )
                recipe = recipe(X, None, X if anchor is None else anchor, diag)
            graphs.append(recipe)
        return graphs

    def crosses(self, X: Any, Xnew: Any) -> dict[int, TensorVariable]:
        """Return each opaque kernel between the new inputs (rows) and the data (columns)."""
        return {slot: self.recipes[slot](X, Xnew, X).T for slot in self.opaque_slots}

    def _diagonal(self, scale: Any, leaves: tuple[Leaf, ...], X: Any, anchor: Any) -> Any:
        for leaf in leaves:
            recipe = self.diagonals.get(leaf)
            if isinstance(recipe, Rows):
                scale = scale * pt.sum(recipe(X, anchor) ** 2, axis=1)
            elif recipe is not None:
                scale = scale * recipe(X, None, anchor, diag=True)
        return scale

    def white_variance(
        self, X: Any, anchor: Any = None, summands: Collection[int] | None = None
    ) -> TensorVariable:
        """Return the variance of the white terms, for each row or as one value for all."""
        anchor = X if anchor is None else anchor
        parts = [
            self._diagonal(white.variance, white.leaves, X, anchor)
            for white in self.whites
            if summands is None or white.summand in summands
        ]
        return pt.atleast_1d(sum(parts[1:], parts[0]) if parts else pt.constant(np.zeros(1)))

    def mean_variance(self, X: Any) -> TensorVariable:
        """Return the prior variance without the white terms, averaged over the rows."""
        terms = self.form.terms
        parts = (self._diagonal(self.recipes[t.scale], t.leaves, X, X).mean() for t in terms)
        return sum(parts, pt.constant(np.float64(0)))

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
        numeric = (leaf for leaf in plain if leaf.kind not in (Kind.GROUP, Kind.COREGION))
        return {column: leaf.name for leaf in numeric for column in leaf.columns}

    @property
    def opaque_slots(self) -> list[int]:
        return [slot for slot, role in enumerate(self.form.roles) if role is Role.PAIRS]

    def find(self, kernels: list[Any]) -> list[int] | None:
        """Return the places in the sum of everything that `kernels` add up, or None."""
        wanted = [summand for kernel in kernels for summand in summands_of(kernel)]
        places: list[int] = []
        for summand in wanted:
            free = [place for place in range(len(self.summands)) if place not in places]
            found = [place for place in free if self.summands[place] is summand]
            if not found and not any(summand is each for each in self.summands):
                found = [place for place in free if self._same(self.summands[place], summand)]
            if not found:
                return None
            places.append(found[0])
        return places

    def _same(self, first: Any, second: Any) -> bool:
        """Whether two kernels compute the same, as a restored or rebuilt copy does."""
        if type(first) is not type(second) or getattr(second, "input_dim", 0) > self.width:
            return False
        X = pt.tensor(dtype="float64", shape=(None, self.width))
        view = View(tuple(range(self.width)))
        kernels = [each if callable(each) else pt.as_tensor(each) for each in (first, second)]
        graphs = [[Pairs(view, kernel)(X, None, X)] for kernel in kernels]
        return bool(equal_computations(*graphs))


def summands_of(kernel: Any) -> list[Any]:
    """Return the terms of the outermost sum."""
    return factors_of(kernel) if type(kernel) is Add else [kernel]
