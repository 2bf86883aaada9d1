"""Picks the solver: the first in order of preference that applies and is worth its cost."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from pmgp.algebra.features import MOST_HARMONICS, width
from pmgp.algebra.form import GROUPS, SERIES, Term, leaves_of
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import distinct, keys_of
from pmgp.errors import Declined
from pmgp.solvers.dense.solver import DensePlan
from pmgp.solvers.grouped.panel import PanelPlan
from pmgp.solvers.grouped.shared import SharedPlan
from pmgp.solvers.kronecker.solver import kronecker_plan
from pmgp.solvers.low_rank.solver import LowRankPlan
from pmgp.solvers.memory import format_bytes
from pmgp.solvers.repeats import Repeats
from pmgp.solvers.seam import Plan, PlanRequest
from pmgp.solvers.state_space.diagonal import DiagonalPlan
from pmgp.solvers.state_space.solver import StateSpacePlan
from pmgp.solvers.toeplitz.solver import toeplitz_plan

type Terms = tuple[Term, ...]

# Below this many operations, structure is used even where the dense solver would be quicker.
_TRIFLING = 2e7
# What double-double arithmetic multiplies the dense solver's cost by.
_EXTENDED_COST = 20


@dataclass(frozen=True)
class Choice:
    plan: Plan
    declined: dict[str, str]
    n: int

    def explain(self) -> str:
        plan = self.plan
        detail = f" ({plan.detail})" if plan.detail else ""
        head = (
            f"{plan.name} solver{detail}, n = {self.n:,}: about {plan.operations:.1e} operations "
            f"and {format_bytes(plan.memory)} for each gradient."
        )
        return "\n".join(
            [head, *(f"{name} declined: {why}" for name, why in self.declined.items())]
        )


def choose(terms: Terms, request: PlanRequest, requested: str = "auto") -> Choice:
    """Return the plan to use. Naming a solver that cannot apply raises `Declined`."""
    n = len(request.points)
    dense, declined = DensePlan(terms, n), {}
    if requested != "auto":
        return Choice(
            dense if requested == "dense" else _BUILDERS[requested](terms, request, True), {}, n
        )
    for name, build in _BUILDERS.items():
        try:
            plan = build(terms, request, False)
            if plan.operations > max(
                dense.operations * (_EXTENDED_COST if request.vague else 1), _TRIFLING
            ):
                raise Declined(f"With {plan.detail}, it costs more than the dense solver.")
        except Declined as reason:
            declined[name] = str(reason)
        else:
            return Choice(plan, declined, n)
    return Choice(dense, declined, n)


def _check_series(terms: Terms, request: PlanRequest) -> None:
    if any(request.harmonics.get(leaf, 0) > MOST_HARMONICS for leaf in leaves_of(terms)):
        raise Declined(f"Periodic needs over {MOST_HARMONICS:,} harmonics at this lengthscale.")


def _obstacle(own: Terms, inner: Terms, request: PlanRequest) -> str:
    """Return why `own` cannot sit on top of a solver for `inner`, or nothing."""
    if any(request.points.scale(term) < 0 for term in (*own, *inner)):
        return "A term has a negative scale."
    if not request.noise.min() > 0 and not leaves_of(inner, lambda leaf: leaf.is_invertible):
        return "Without noise, the rest of the model has no inverse of its own."
    return ""


def _split_finite(terms: Terms) -> tuple[Terms, Terms]:
    return tuple(term for term in terms if term.is_finite), tuple(
        term for term in terms if not term.is_finite
    )


def _state_space(terms: Terms, request: PlanRequest, forced: bool) -> Plan:
    if not terms:
        return DiagonalPlan(len(request.points))
    if leaves_of(terms, GROUPS):
        raise Declined("ByGroup is the grouped solver's, which runs a state for each group.")
    plan = StateSpacePlan(terms, request)
    _check_series(terms, request)
    finite, rest = _split_finite(terms)
    if not forced and leaves_of(finite) and not _obstacle(finite, rest, request):
        names = ", ".join(dict.fromkeys(leaf.name for leaf in leaves_of(finite)))
        raise Declined(f"{names} has finite rank, which is cheaper outside the state.")
    return plan


def _few_phases(term: Term, request: PlanRequest) -> Repeats | None:
    """Return a Periodic term's distinct phases, if there are fewer of them than features."""
    with suppress(Declined):
        if term.having(SERIES):
            repeats = Repeats(term.leaves, request)
            features = width(term.leaves, request.points, request.harmonics)
            if len(repeats.first) <= min(features / 2, len(request.points) / 2):
                return repeats
    return None


def _low_rank(terms: Terms, request: PlanRequest, forced: bool) -> Plan:
    finite, rest = _split_finite(terms)
    if not finite:
        raise Declined("No term has finitely many features.")
    if reason := _obstacle(finite, rest, request):
        raise Declined(reason)
    inner = choose(rest, request)
    if inner.plan.name == "dense" and not (forced or request.vague):
        raise Declined("The other terms need the dense solver anyway.")
    plan, featured = inner.plan, []
    for term in finite:
        if (repeats := _few_phases(term, request)) is None:
            featured.append(term)
        else:
            plan = SharedPlan((term,), repeats, plan)
    _check_series(tuple(featured), request)
    return LowRankPlan(tuple(featured), plan, request) if featured else plan


def _grouped(terms: Terms, request: PlanRequest, forced: bool) -> Plan:
    partitions = dict.fromkeys(
        leaves
        for term in terms
        for leaves in (term.having(GROUPS), term.having(GROUPS)[:1])
        if leaves
    )
    if not partitions:
        raise Declined("No term is a ByGroup.")
    plans, reasons = [], []
    for leaves in partitions:
        try:
            plans.append(_grouped_by(leaves, terms, request, forced))
        except Declined as reason:
            reasons.append(reason)
    if not plans:
        raise reasons[0]
    return min(plans, key=lambda plan: plan.operations)


def _grouped_by(leaves: tuple[Leaf, ...], terms: Terms, request: PlanRequest, forced: bool) -> Plan:
    """Plan blocks by these group columns, with the terms that cross the blocks on top."""
    points, n = request.points, len(request.points)
    block_of = distinct(keys_of(points, leaves), n)[0]

    def stays_within(term: Term) -> bool:
        codes, first = distinct(keys_of(points, term.having(GROUPS)), n)
        return bool(term.having(GROUPS)) and np.array_equal(block_of[first][codes], block_of)

    within = tuple(filter(stays_within, terms))
    plan: Plan = DensePlan(within, n, block_of)
    with suppress(Declined):
        _check_series(within, request)
        recursion = StateSpacePlan(within, request)
        if recursion.operations <= max(plan.operations, _TRIFLING):
            plan = recursion
    by_columns: dict[frozenset[int], list[Term]] = {}
    for term in (term for term in terms if term not in within):
        columns = frozenset(column for leaf in term.leaves for column in leaf.columns)
        by_columns.setdefault(columns, []).append(term)
    for shared in map(tuple, by_columns.values()):
        if reason := _obstacle(shared, within, request):
            raise Declined(reason)
        repeats = Repeats(leaves_of(shared), request)
        if len(repeats.first) > n / 2 and not forced:
            raise Declined(
                f"{shared[0].name} is shared between groups and has {len(repeats.first):,} "
                "distinct inputs, so no route is linear in the groups. pmgp.cov.HilbertSpace gives "
                "that term a finite basis, which is an approximation."
            )
        inner, plan = plan, SharedPlan(shared, repeats, plan)
        with suppress(Declined):
            plan = min(plan, PanelPlan(shared, repeats, inner, request), key=lambda x: x.operations)
    return plan


_BUILDERS: dict[str, Callable[[Terms, PlanRequest, bool], Plan]] = {
    "state_space": _state_space,
    "low_rank": _low_rank,
    "grouped": _grouped,
    "kronecker": kronecker_plan,
    "toeplitz": toeplitz_plan,
}
SOLVERS = ("auto", "dense", *_BUILDERS)
