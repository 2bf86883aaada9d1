"""Finds the summands and derivatives that a user asks for."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import BaseCovariance
from pymc.gp.gp import Base
from pymc.gp.mean import Mean

from pmgp.algebra.derivatives import smoothness
from pmgp.algebra.form import leaves_of
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Points
from pmgp.binding.functions import mean_at, mean_summands
from pmgp.binding.regression import Regression
from pmgp.cov.columns import count_dates, group_means, locate, uses_names
from pmgp.data.copies import Copies
from pmgp.graphs.evaluator import Evaluator, same_graphs
from pmgp.posterior import results
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict.at_inputs import AtInputs
from pmgp.posterior.predict.omitted import approximate_parts
from pmgp.posterior.quantity import Quantity
from pmgp.posterior.terms import group_labels
from pmgp.posterior.terms.parts import only_column, parts_within
from pmgp.structure.structure import summands_of

Array = np.ndarray
# A name from `Posterior.terms`, a kernel, a GP, or a list of those.
type Part = str | BaseCovariance | Base | Sequence[Part]


def whole(regression: Regression) -> Quantity:
    """Return f itself: every summand and every mean function."""
    return Quantity(frozenset(range(len(regression.structure.summands))), regression.means)


def component(regression: Regression, within: Quantity, part: Part, name: str = "part") -> Quantity:
    """Return `within` narrowed to a name, a GP, a covariance function or a list of them."""
    parts = list(part) if isinstance(part, list | tuple) else [part]
    if not parts or not all(isinstance(each, str | Base | BaseCovariance) for each in parts):
        raise TypeError(
            f"{name} is {part!r}. Pass a term's name, a GP, a covariance function or a list."
        )
    named = [
        _by_name(regression, within, each) for each in dict.fromkeys(parts) if isinstance(each, str)
    ]
    parts = [each for each in parts if not isinstance(each, str)]
    gps = [each for each in parts if isinstance(each, Base)]
    kernels = [each.cov_func if isinstance(each, Base) else each for each in parts]
    wanted = [_own(regression, x) for each in kernels for x in summands_of(each)]
    places = regression.structure.find(wanted)
    wanted = [regression.copies.find(mean) for gp in gps for mean in mean_summands(gp.mean_func)]
    means = _find_means(regression, within, wanted)
    if places is None or means is None or not within.summands >= set(places):
        raise ValueError(
            f"{name} is not one of the terms that were added up. Pass the very GP or covariance "
            "function that is in the sum, with its amplitude: eta**2 * k, not k. Or pass one of "
            f"the names {list(parts_within(regression, within))}."
        )
    means += tuple(mean for each in named for mean in each.means if mean not in means)
    return replace(
        within, summands=frozenset(places).union(*(x.summands for x in named)), means=means
    )


def centred(fit: Fit, quantity: Quantity) -> Quantity:
    """Return the quantity less its average over the observed rows."""
    if quantity.order:
        raise ValueError("A derivative has no level to remove. Leave out center=True.")
    if not results.data_coordinates(fit):
        raise ValueError("Centring needs rows to average over. Pass prior_process an X.")
    return replace(quantity, centred=True)


def _by_name(regression: Regression, within: Quantity, name: str) -> Quantity:
    parts = parts_within(regression, within)
    # The factors of a product may come in any order.
    alike = [each for each in parts if sorted(each.split(":")) == sorted(name.split(":"))]
    if name not in parts and len(alike) != 1:
        raise ValueError(f"No term is called {name!r}. Pass one of {list(parts)}.")
    return parts[name if name in parts else alike[0]]


def _own(regression: Regression, kernel: BaseCovariance) -> Any:
    """Return the regression's copy of a user's kernel, or one that can be compared with those."""
    own = regression.copies.find(kernel)
    if own is kernel and uses_names(kernel):
        own = Copies().of(kernel)
        # A kernel that names unknown columns matches no summand.
        with suppress(ValueError, TypeError):
            locate([own], [], [column.key for column in regression.encoding.columns])
            count_dates([own], regression.encoding)
    return own


def _find_means(
    regression: Regression, within: Quantity, wanted: Sequence[Any]
) -> tuple[Mean, ...] | None:
    left, found = list(within.means), []
    X = pt.tensor(dtype="float64", shape=(None, regression.structure.width))
    for mean in wanted:
        same = [each for each in left if each is mean] or [
            each
            for each in left
            if type(each) is type(mean)
            and not group_means([mean])
            and regression.functions.traces([each])
            and same_graphs(mean_at([each], X), mean_at([mean], X))
        ]
        if not same:
            return None
        found.append(left.pop(left.index(same[0])))
    return tuple(found)


def grouped_summands(fit: Fit) -> frozenset[int]:
    group_labels.require_groups(fit)
    everything: tuple[Any, ...] = (*fit.structure.form.terms, *fit.structure.whites)
    kinds: dict[int, set[bool]] = {}
    for each in everything:
        if each.summand >= 0:
            kinds.setdefault(each.summand, set()).add(any(x.splits_groups for x in each.leaves))
    if any(len(found) > 1 for found in kinds.values()):
        raise ValueError(
            "A product in cov_func mixes shared and ByGroup terms, so they cannot be told apart. "
            "Multiply it out: write a * shared + a * ByGroup(...)."
        )
    return frozenset(summand for summand, found in kinds.items() if True in found)


def by_group(quantity: Quantity, wanted: bool) -> tuple[Mean, ...]:
    """Return the quantity's means that go by group, or else the others."""
    return tuple(mean for mean in quantity.means if bool(group_means([mean])) == wanted)


def derivative(fit: Fit, quantity: Quantity, dim: int | str | None, order: int) -> Quantity:
    if dim is None:
        place = only_column(fit.regression, quantity) or 0
        dim = fit.regression.encoding.columns[place].name
    column = group_labels.position(fit, "dim", dim)
    if not isinstance(order, int | np.integer) or order < 0:
        raise ValueError(f"order is {order!r}. Pass a whole number: 1 for the slope.")
    if quantity.order and column != quantity.column:
        raise ValueError(
            "This is already a derivative along another column. Mixed ones are not offered."
        )
    if not order:
        return quantity
    total = quantity.order + int(order)
    if fit.regression.encoding.columns[column].kind == "labels":
        raise ValueError(f"dim={dim!r} holds labels, so there is no derivative along it.")
    if any(white.summand in quantity.summands for white in fit.structure.whites):
        raise ValueError(
            "WhiteNoise has 0 derivatives. Take post.component of the other terms first."
        )
    for leaf in leaves_of(quantity.terms(fit.structure)):
        count = smoothness(leaf, _roughest(fit, leaf), column)
        if count < total and leaf.is_opaque:
            raise ValueError(
                f"pmgp knows of 0 derivatives of {leaf.name}, which it can only evaluate. Take "
                "post.component of the other terms, or build that term from known kernels."
            )
        if count < total:
            raise ValueError(
                f"{leaf.name} has {count} derivative(s) along dim={dim!r}, but order {total} was "
                "asked for. Use a smoother kernel, or take post.component of the smooth terms."
            )
    exact = fit.regression.exact
    for part in approximate_parts(fit, [quantity]):
        points = AtInputs(fit, exact, [part], fit.first.points.values[0][:2], False)(0)[0]  # type: ignore[arg-type]
        for leaf in leaves_of(part.terms(exact)):  # type: ignore[arg-type]
            if (count := smoothness(leaf, points, column)) < total:
                raise ValueError(
                    f"The approximation stands for {leaf.name}, of which pmgp knows {count} "
                    f"derivative(s), so a band for order {total} would leave out an unknown "
                    "variance. Approximate a smoother kernel."
                )
    return replace(quantity, order=total, column=column)


def _roughest(fit: Fit, leaf: Leaf) -> Points:
    """Return the data's points at the draw where the leaf is least smooth."""
    if fit.varying.isdisjoint(leaf.smoothness_slots):
        return fit.first.points
    graph = fit.regression.inputs.slots[leaf.smoothness_slots[0]]
    nu = Evaluator([graph], fit.draws.fixed, fit.draws.drawn)
    return fit.observations(min(range(fit.draws.count), key=lambda draw: nu(draw)[0])).points
