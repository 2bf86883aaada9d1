"""The linear functional of f that a `Posterior` describes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import BaseCovariance
from pymc.gp.mean import Mean
from pytensor.gradient import NullTypeGradError, pushforward
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pmgp.algebra.form import NOISE, OPAQUE, KernelTerm, leaves_of
from pmgp.algebra.points import Role
from pmgp.binding.functions import mean_at
from pmgp.binding.regression import Regression
from pmgp.cov.approximations import holds_approximation
from pmgp.data.aliases import TableLike
from pmgp.graphs.interpreter import with_safe_powers
from pmgp.graphs.typical import typical
from pmgp.structure.structure import Structure

Array = np.ndarray


@dataclass(frozen=True)
class Quantity:
    """A sum of some of the summands of f and their mean functions, or a linear map of that.

    The map is the derivative of this `order` along `column`, a contrast between groups, centring,
    or the coefficients of a linear term.
    """

    summands: frozenset[int]
    means: tuple[Mean, ...]
    order: int = 0
    column: int = 0
    # Σⱼ weightⱼ f(x, groupsⱼ), as pairs of a weight and {column: group}. A difference has two.
    settings: tuple[tuple[float, Mapping[int, float]], ...] = ((1.0, {}),)
    # If unseen groups are allowed: their hyperparameters by kernel and name, one row for each draw
    # or for all.
    new_groups: Mapping[tuple[BaseCovariance, str], Array] | None = None
    # Features, by slot, that replace φ(x*). With unit vectors, φ(x*)ᵀβ is a coefficient.
    rows: Mapping[int, TensorVariable] = field(default_factory=dict)
    # Whether its average over the observed rows is subtracted.
    centred: bool = False

    @property
    def is_centred(self) -> bool:
        """Whether centring changes it, which it does not for a derivative, contrast or weights."""
        return self.centred and not self.order and not self.is_contrast and not self.rows

    @property
    def is_contrast(self) -> bool:
        return len(self.settings) > 1

    def terms(self, structure: Structure) -> tuple[KernelTerm, ...]:
        """Return the kernel terms that it sums."""
        own = [term for term in structure.form.terms if term.summand in self.summands]
        if self.is_contrast:
            # A term that does not read the contrasted columns cancels.
            first = self.settings[0][1]
            varied = {c for _, setting in self.settings for c in first if setting[c] != first[c]}
            own = [t for t in own if any(varied.intersection(x.columns) for x in t.leaves)]
        # Centring removes a constant whole, and a vague one would leave its rounding behind.
        return tuple(t for t in own if t.leaves or t.summand == NOISE or not self.centred)

    def selection(self, structure: Structure) -> frozenset[int]:
        """Return the indices of its kernel terms."""
        return frozenset(term.index for term in self.terms(structure))

    def new_group_values(self, structure: Structure) -> dict[Variable, Array]:
        """Return an unseen group's hyperparameters. A term that is not predicted gets ones."""
        given = self.new_groups or {}
        return {
            each.spare: given.get((grouping.kernel, name), np.ones((1, 1)))
            for grouping in structure.groupings
            for name, each in grouping.values.items()
        }

    def stack(self, X: Array) -> Array:
        """Return X (m, p) once for each of the `settings`, with its groups: (settings · m, p)."""
        copies = np.tile(X, (len(self.settings), 1, 1))
        for copy, (_, setting) in zip(copies, self.settings, strict=True):
            for column, value in setting.items():
                copy[:, column] = value
        return copies.reshape(-1, X.shape[1])

    def combine(self, values: Array, axis: int = -1) -> Array:
        """Return Σⱼ weightⱼ · valuesⱼ over the copies of X that `stack` made."""
        if len(self.settings) == 1:
            return values
        values, m = np.moveaxis(values, axis, 0), values.shape[axis] // len(self.settings)
        terms = (
            weight * values[j * m : (j + 1) * m] for j, (weight, _) in enumerate(self.settings)
        )
        return np.moveaxis(sum(terms, next(terms)), 0, axis)


def white_at(
    structure: Structure, X: TableLike, anchor: TensorVariable, summand: int
) -> TensorVariable:
    """Return the variance of one summand's white terms at new inputs."""
    if structure.goes_by_row([summand]):
        raise ValueError(
            "cov_func has a WhiteNoise with one value for each row of X, which says nothing about "
            "new inputs. Pass those values as sigma instead."
        )
    return structure.white_variance(X, anchor, [summand])


def check_predicts(regression: Regression, quantities: Sequence[Quantity], X: Array) -> None:
    """Refuse new inputs at which a user's function has no value, or not the one that it had."""
    functions, structure = regression.functions, regression.structure
    functions.check_unchanged()
    terms = [term for each in quantities for term in each.terms(structure) if term.summand != NOISE]
    for leaf in leaves_of(tuple(terms), OPAQUE):
        if holds_approximation(structure.recipes[leaf.slot].kernel):
            raise ValueError(
                f"cov_func has an approximation inside {leaf.name}, so the variance that it leaves "
                "out is unknown. That term is dense anyway: use the exact kernel in it."
            )
    if not functions.positional:
        return
    data = regression.X if isinstance(regression.X, np.ndarray) else typical(regression.X)
    functions.check_predicts(
        {leaf.slot for leaf in leaves_of(tuple(terms))},
        [mean for each in quantities for mean in each.means],
        np.array_equal(X, data),
    )


def slopes_at(
    regression: Regression, structure: Structure, quantities: Sequence[Quantity], X: Array
) -> dict[str | tuple[str, int], TensorVariable]:
    """Return graphs of the derivatives in X of each mean function, feature map and warp.

    The keys are "at" for the symbolic X, ("mean", the quantity's number), and ("slopes", slot) for
    Taylor coefficients of the orders 1 to `order`.
    """
    order, column = quantities[0].order, quantities[0].column
    at = pt.tensor("Xnew", dtype="float64", shape=X.shape)
    direction = pt.constant(np.broadcast_to(np.eye(X.shape[1])[column], X.shape))

    def derivatives(graph: TensorVariable, name: str) -> list[TensorVariable]:
        found = [graph]
        try:
            for _ in range(order):
                safe = with_safe_powers(found[-1])
                found.append(pushforward(safe, at, direction, disconnected_outputs="ignore"))
        except (NullTypeGradError, NotImplementedError) as error:
            raise ValueError(
                f"PyTensor cannot differentiate {name} in its inputs: {error}"
            ) from None
        return found

    graphs: dict[str | tuple[str, int], TensorVariable] = {"at": at}
    for place, quantity in enumerate(quantities):
        if not regression.functions.traces(quantity.means):
            raise ValueError(
                "mean_func uses calls that PyTensor cannot trace, so it has no derivative. Write "
                "it with pytensor.tensor, or take post.component of the covariance function."
            )
        graphs["mean", place] = derivatives(mean_at(quantity.means, at), "mean_func")[-1]
        for leaf in leaves_of(quantity.terms(structure)):
            if (
                leaf.slot
                and structure.form.roles[leaf.slot] is Role.ROWS
                and column in leaf.columns
            ):
                series = derivatives(structure.recipes[leaf.slot](at, regression.X), leaf.name)
                scaled = [each / math.factorial(j) for j, each in enumerate(series)]
                graphs["slopes", leaf.slot] = pt.stack(scaled[1:])
    return graphs
