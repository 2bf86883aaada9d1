"""A term's covariance matrix times a vector, at the cost of that term's own cheapest solver."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from pmgp.algebra.covariance import diagonal, matrix
from pmgp.algebra.features import basis_of, sds_of, width
from pmgp.algebra.form import OPAQUE, KernelTerm
from pmgp.algebra.points import Points, Role, Target
from pmgp.conditioning.conditioned import BatchSolver
from pmgp.errors import TooLargeError
from pmgp.solvers.choice import Requested
from pmgp.solvers.observations import Batch
from pmgp.solvers.planner import Planner
from pmgp.solvers.seam import BLOCK_ENTRIES

Array = np.ndarray

# A dense product is quicker than a solver below _FEWEST_PAIRS, and takes a minute at _MOST_PAIRS.
_FEWEST_PAIRS, _MOST_PAIRS = 40_000, 4e9
# With λ this many times tr K, (K + λ)⁻¹ equals 1/λ to rounding.
_DOMINANT_NOISE = 1e17


def sibling(
    planner: Planner, solver: Requested, terms: tuple[KernelTerm, ...] | None = None
) -> Planner:
    """Return a cached planner of the same model, for another solver or a subset of the terms."""
    form = planner.form if terms is None else replace(planner.form, terms=terms)
    key = "planner", solver, tuple(term.index for term in form.terms)
    if key not in planner.plans_for_draws:
        planner.plans_for_draws[key] = Planner(
            form, solver, planner.varying, planner.evaluations, data_may_change=False
        )
    return planner.plans_for_draws[key]


def rows_as_new_points(data: Points, new: Points | None = None) -> Points:
    """Return the data's rows, and then any `new` ones, in the form of points to predict at."""
    both = data if new is None else data.join(new)
    columns = slice(None if new is None else len(data))
    pairs = (slot for slot, role in enumerate(data.roles) if role is Role.PAIRS)
    return replace(both, crosses={slot: both.values[slot][:, columns] for slot in pairs})


def kernel_times(
    planner: Planner, term: KernelTerm, at: Points, data: Points, weights: Array
) -> Array:
    """Return k(at, data) @ weights."""
    if not term.leaves:
        return data.scale(term) * np.full(len(at), weights.sum())
    if all(x.is_dot_product for x in term.leaves) and width(term.leaves, data, {}) <= len(data):
        variances = data.scale(term) * sds_of(term.leaves, data, {}).series[0, 0] ** 2
        left, right = (basis_of(term.leaves, each, {}, data) for each in (at, data))
        return left @ (variances * (weights @ right))
    pairs = len(at) * len(data)
    by_solver = pairs > _FEWEST_PAIRS or planner.method.approximated((term,))
    if by_solver and data.scale(term) > 0 and not term.having(OPAQUE):
        with suppress(TooLargeError):
            if (found := _by_solver(planner, term, at, data, weights)) is not None:
                return found
    if pairs > _MOST_PAIRS:
        raise TooLargeError(
            f"Centring needs {term.name} between {len(at):,} and {len(data):,} rows, and it has no "
            "structure that would make that quick. Subtract the mean of each of post.draw's curves "
            "instead."
        )
    each = blocks(at, max(BLOCK_ENTRIES // len(data), 1))
    return np.concatenate([matrix((term,), block, data) @ weights for block in each])


def blocks(points: Points, size: int) -> list[Points]:
    """Split points into consecutive blocks of at most `size`."""
    if len(points) <= size:
        return [points]
    return [
        points.take(rows)
        for rows in np.split(np.arange(len(points)), range(size, len(points), size))
    ]


def _by_solver(
    planner: Planner, term: KernelTerm, at: Points, data: Points, weights: Array
) -> Array | None:
    """The posterior mean k(at, data) (K + λ)⁻¹ λw is k(at, data) w once λ is far above K."""
    noise = _DOMINANT_NOISE * diagonal((term,), data).sum(keepdims=True) + 1e-100
    batch = Batch(slice(None), None, data, noise, (noise * weights)[:, None])
    solver, method = "auto", planner.method.approximation
    if method and method.approximated((term,)):
        solver = method.for_part(planner.form.terms, (term,), data)
    system = BatchSolver(sibling(planner, solver, (term,)), batch)
    if system.plan.is_dense:
        return None
    targets = (
        Target(x, frozenset([term.index])) for x in blocks(at, system.plan.block_size(len(data)))
    )
    return np.concatenate([system.predict(target, "none")[0][:, 0] for target in targets])
