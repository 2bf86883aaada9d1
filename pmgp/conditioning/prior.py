"""Prior draws. Terms are independent, so each is drawn by the first solver that can take it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from pmgp.algebra.form import GROUPS, KernelTerm
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Points
from pmgp.errors import Declined
from pmgp.jit.arrays import DOUBLE
from pmgp.solvers.choice import DRAW_OF_ANY_TERMS, DRAWS_OF_ONE_TERM
from pmgp.solvers.method import DrawRequest
from pmgp.solvers.planner import Planner
from pmgp.solvers.seam import PlanRequest

Array = np.ndarray


def draw_prior(
    planner: Planner,
    terms: tuple[KernelTerm, ...],
    points: Points,
    harmonics: Mapping[Leaf, int],
    count: int,
    rng: np.random.Generator,
    data: int = 0,
    densely: bool = False,
) -> Array:
    """Return `count` draws of the sum of `terms`, as columns.

    The first `data` rows may lie on a lattice that the others do not. `densely` asks for one
    factor of all the terms, whatever their structure.
    """
    method, total = planner.method.approximation, DOUBLE.zeros((len(points), count))
    request = PlanRequest(points, np.zeros(1), planner.varying, planner.evaluations, harmonics)
    job = DrawRequest(request, count, rng, data, planner.plans_for_draws)
    if method and (approximated := method.approximated(terms)):
        total += method.draw(method.approximated(planner.form.terms), approximated, job)
        terms = tuple(term for term in terms if term not in approximated)
    if not terms:
        return total
    # A negative term is valid only together with the others.
    if densely or any(points.scale(term) < 0 for term in terms):
        return total + DRAW_OF_ANY_TERMS(terms, job)
    left: dict[tuple[Leaf, ...], list[KernelTerm]] = {}
    for term in terms:
        for draw in DRAWS_OF_ONE_TERM:
            with suppress(Declined):
                total += draw(term, job)
                break
        else:
            left.setdefault(term.having(GROUPS), []).append(term)
    for together in left.values():
        total += DRAW_OF_ANY_TERMS(tuple(together), job)
    return total
