"""The posterior mean and covariance as graphs of the new inputs alone.

For each draw they are m + c K⁻¹r and k − c K⁻¹cᵀ, where c is the covariance with the data. All that
does not depend on the new inputs is worked out here, once. Graphs have the axes (draws, replicates,
m, …), of length 1 wherever they do not vary.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace, graph_replace, vectorize_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pmgp.algebra.form import leaves_of
from pmgp.binding.functions import mean_at
from pmgp.conditioning.centring import row_weights
from pmgp.conditioning.conditioned import Conditioned
from pmgp.conditioning.products import kernel_times, rows_as_new_points
from pmgp.graphs.evaluator import Evaluator, as_constants
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict.mixture import standard_variance
from pmgp.posterior.predict.new_points import average_mean, means_at_data
from pmgp.posterior.predict.omitted import approximate_parts, omitted_graph
from pmgp.posterior.quantity import Quantity, white_at
from pmgp.posterior.tensors.precision import PrecisionProduct, solved, whitener
from pmgp.solvers.memory import require_memory

Array = np.ndarray

# With more entries than this in their matrices, solvers that have none are called instead.
_MOST_ENTRIES = 2**23


class _Prior(NamedTuple):
    """The quantity's prior at the new inputs."""

    mean: TensorVariable  # (…, m)
    cross: TensorVariable  # (…, m, n)
    spread: TensorVariable  # (…, m) or (…, m, m)


class _Constants(NamedTuple):
    """What one draw's data give. The first axis is the replicates, or has length 1."""

    weights: Array  # K⁻¹r, (k, 1, n)
    factor: Array  # on the covariance, (k, 1)
    whitener: Array  # (k, n, n), or empty
    # For centring, with the weights w on the rows: w and K₁w, (k, 1, n), and the mean's average.
    rows: Array
    product: Array
    level: Array


def moments(
    fit: Fit, quantity: Quantity, X: TensorVariable, diag: bool, most: int, execution: Execution
) -> tuple[TensorVariable, TensorVariable]:
    """Return the mixture's mean and its variances or covariance, from at most `most` draws."""
    _check(fit, quantity)
    count = min(most, fit.draws.count)
    draws = fit.draws.evenly_spaced(count)
    plan = fit.choice.plan
    has_matrix = plan.is_dense or count * fit.n**2 <= _MOST_ENTRIES
    require_memory(
        count * (24.0 * fit.n**2 if has_matrix else plan.memory),
        f"Keeping {count:,} factorisation(s) of {fit.n:,} rows",
        "Pass fewer draws, or approximate the kernel with pmgp.cov.InducingPoints.",
    )
    job = _ConstantsJob(
        quantity, quantity.selection(fit.structure), means_at_data(fit, [quantity]), has_matrix
    )
    found = fit.map(job, [(each,) for each in draws], execution, fit.n ** (1 + has_matrix))
    known = _Constants(*map(_stacked, zip(*found, strict=True)))
    mean, cross, spread = _at_draws(fit, quantity, X, diag, draws)
    if is_single := has_matrix and fit.regression.y.ndim == 1:
        # With fewer axes there is less to compile.
        known = _Constants(*(each[:, 0] for each in known))
        mean, cross, spread = (each[:, 0] for each in (mean, cross, spread))
    if quantity.is_centred:
        shared = (cross * known.rows).sum(axis=-1) - (known.product * known.rows).sum(axis=-1) / 2
        spread -= 2 * shared if diag else shared[..., None] + shared[..., None, :]
        mean, cross = mean - known.level, cross - known.product
    means = mean + (cross * known.weights).sum(axis=-1)
    if has_matrix:
        left = right = _times(cross, known.whitener)
    else:
        left, right = cross, PrecisionProduct(fit, draws)(cross)
    steps = means - (mean := means.mean(axis=0))
    if diag:
        spread = pt.maximum(spread - (left * right).sum(axis=-1), 0.0) * known.factor + steps**2
    else:
        spread = (spread - left @ right.mT) * known.factor[..., None]
        spread = (spread + spread.mT) / 2 + steps[..., None] * steps[..., None, :]
    spread = spread.mean(axis=0)
    return (mean, spread) if is_single or fit.regression.y.ndim == 2 else (mean[0], spread[0])


def _check(fit: Fit, quantity: Quantity) -> None:
    if quantity.order:
        raise ValueError(
            "as_tensor does not take a derivative's posterior. For the slope of the mean, take "
            "pytensor.grad of the mean from the posterior of f."
        )
    if fit.planner.method.approximation and fit.has_data:
        raise ValueError(
            "Under Vecchia a prediction jumps where its neighbours change, so it has no gradient "
            'in X. Use solver="auto", with pmgp.cov.InducingPoints or HilbertSpace for many rows.'
        )
    if quantity.is_contrast and approximate_parts(fit, [quantity]):
        raise ValueError(
            "as_tensor does not take a difference between groups of an approximate kernel. Use "
            "the exact kernel, or the covariance of the two groups' rows."
        )
    slots = [leaf.slot for leaf in leaves_of(quantity.terms(fit.structure))]
    if not fit.regression.functions.traces(quantity.means, slots):
        raise ValueError(
            "mean_func, or a function in cov_func, uses calls that PyTensor cannot trace, so it "
            "has no value at a tensor. Write it with pytensor.tensor."
        )


@dataclass(frozen=True)
class _ConstantsJob:
    quantity: Quantity
    selection: frozenset[int]
    means: Evaluator
    has_matrix: bool

    def __call__(self, conditioned: Conditioned, draw: int) -> _Constants:
        weights, (factor, df), nothing = solved(conditioned), conditioned.scale, np.zeros(1)
        matrix = whitener(conditioned) if self.has_matrix else nothing
        own = weights, (factor * standard_variance(df))[:, None], matrix
        if not self.quantity.is_centred:
            return _Constants(*own, nothing, nothing, nothing)
        points, rows = conditioned.observations.points, row_weights(conditioned)
        at, product = rows_as_new_points(points), np.zeros(rows.shape)
        for term in (each for each in conditioned.terms if each.index in self.selection):
            product += [kernel_times(conditioned.planner, term, at, points, x) for x in rows]
        level = average_mean(conditioned, self.means(draw)[0])
        return _Constants(*own, rows[:, None], product[:, None], level)


def _stacked(arrays: tuple[Array, ...]) -> Array:
    is_same = all(np.array_equal(each, arrays[0]) for each in arrays[1:])
    return np.stack(arrays[:1] if is_same else arrays)


def _times(cross: TensorVariable, matrices: Array) -> TensorVariable:
    """A single matrix makes one plain product, which is far quicker than a batch of them."""
    if matrices.size > (n := matrices.shape[-1]) ** 2:
        return cross @ matrices
    return (cross.reshape((-1, n)) @ matrices.reshape(n, n)).reshape(cross.shape, ndim=cross.ndim)


def _prior(fit: Fit, quantity: Quantity, X: TensorVariable, diag: bool) -> _Prior:
    regression, structure, data = fit.regression, fit.structure, fit.regression.X
    terms, copies = quantity.terms(structure), []
    for weight, setting in quantity.settings:
        own = X
        for column, value in setting.items():
            own = own[:, column].set(value)
        copies.append((weight, own))
    ones, whites = pt.ones(X.shape[:1]), []
    jitter = regression.observation.white_in_f(regression)
    for _, own in copies:
        whites += [white_at(structure, own, data, each) for each in sorted(quantity.summands)]
        whites += [jitter[each] for each in sorted(quantity.summands & set(jitter))]
        for part in approximate_parts(fit, [quantity]):
            whites.append(omitted_graph(regression, min(part.summands), own, fit.has_data))
    white = sum(whites, 0 * ones)
    if diag and len(copies) == 1:
        spread = structure.variances(terms, copies[0][1], data) + white
    else:
        pairs = [(a * b, x, y) for a, x in copies for b, y in copies]
        spread = sum(sign * structure.covariance(terms, x, y, data) for sign, x, y in pairs)
        spread = pt.diagonal(spread) + white if diag else spread + pt.diag(white)
    return _Prior(
        sum(weight * mean_at(quantity.means, own) for weight, own in copies) * ones,
        pt.add(*(weight * structure.covariance(terms, x, data, data) for weight, x in copies))[
            None
        ],
        spread[None],
    )


def _at_draws(
    fit: Fit, quantity: Quantity, X: TensorVariable, diag: bool, draws: list[int]
) -> _Prior:
    """Return the prior with numbers for all the model's variables, and a first axis of draws."""
    # X may itself depend on those variables, so it comes in last.
    stand_in = X.type()
    graphs = list(_prior(fit, quantity, stand_in, diag))
    fixed, drawn = dict(fit.draws.fixed), {}
    for variable, values in {**fit.draws.drawn, **quantity.new_group_values(fit.structure)}.items():
        if len(values) == 1 or len(draws) == 1:
            fixed[variable] = values[draws[0] % len(values)]
        else:
            drawn[variable] = values[draws]
    used = set(ancestors(graphs, blockers=[*fixed, *drawn]))
    inputs = {variable: variable.type() for variable in drawn if variable in used}
    graphs = clone_replace(graphs, inputs | as_constants(fixed, used))
    stacks = {new: pt.constant(drawn[old].astype(old.dtype)) for old, new in inputs.items()}
    batched = vectorize_graph(graphs, stacks) if stacks else graphs
    graphs = [pt.atleast_Nd(x, n=one.ndim + 1) for x, one in zip(batched, graphs, strict=True)]
    return _Prior(*graph_replace(graphs, {stand_in: X}, strict=False))
