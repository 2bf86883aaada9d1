"""The table of solvers, and the choice: of all plans that apply, nested ones too, the cheapest.

This is the only module outside a solver's own folder that knows the solvers by name.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter

import numpy as np

from pmgp.algebra.features import width
from pmgp.algebra.form import GROUPS, KernelTerm, Terms, leaves_of
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import distinct, keys_of
from pmgp.errors import Declined
from pmgp.solvers import costs
from pmgp.solvers.areas.root import AreasRootPlan
from pmgp.solvers.areas.root import draw as draw_areas
from pmgp.solvers.areas.solver import AreasPlan
from pmgp.solvers.banded.solver import BandedPlan
from pmgp.solvers.banded.solver import draw as draw_bumps
from pmgp.solvers.dense.draws import draw as draw_dense
from pmgp.solvers.dense.root import CholeskyRootPlan
from pmgp.solvers.dense.solver import DensePlan
from pmgp.solvers.grouped.panel import PanelPlan
from pmgp.solvers.grouped.shared import SharedPlan
from pmgp.solvers.holes.fallback import FallbackPlan
from pmgp.solvers.kronecker.draws import draw as draw_grid
from pmgp.solvers.kronecker.root import GridRootPlan
from pmgp.solvers.kronecker.solver import kronecker_plan
from pmgp.solvers.low_rank.draws import draw as draw_weights
from pmgp.solvers.low_rank.reduced import ReducedPlan
from pmgp.solvers.low_rank.root import WeightsRootPlan
from pmgp.solvers.low_rank.solver import LowRankPlan, check_series
from pmgp.solvers.method import Ability, ApproximateMethod, Choice, Method
from pmgp.solvers.repeats import DistinctInputs, few_distinct_inputs
from pmgp.solvers.root import Jitter, RootPlan
from pmgp.solvers.seam import Plan, PlanRequest, quickest
from pmgp.solvers.state_space.diagonal import DiagonalPlan
from pmgp.solvers.state_space.draws import draw as draw_state
from pmgp.solvers.state_space.root import StateSpaceRootPlan
from pmgp.solvers.state_space.solver import StateSpacePlan
from pmgp.solvers.tied.solver import TiedPlan
from pmgp.solvers.toeplitz.draws import draw as draw_series
from pmgp.solvers.toeplitz.solver import toeplitz_plan
from pmgp.solvers.vecchia.method import VecchiaMethod
from pmgp.solvers.vecchia.option import Vecchia

# What a user passes as `solver=`.
type Requested = str | Vecchia


def _cheapest(
    terms: Terms, request: PlanRequest, names: tuple[str, ...], tie: bool = True
) -> Choice:
    plans: list[Plan] = []
    declined = {}
    if request.in_turn:
        names, tie = tuple(x for x in names if x not in ("kronecker", "toeplitz", "areas")), False
    if not leaves_of(terms, lambda leaf: leaf.adjacency):
        names = tuple(name for name in names if name != "areas")
    for name in names if terms else ("state_space",):
        # Looking for a lattice takes passes over all the rows, so only where one could win.
        least = costs.toeplitz(len(request.points), 0)[0]
        if name == "toeplitz" and any(plan.seconds < least for plan in plans):
            continue
        try:
            plans.append(_EXACT[name].build(terms, request, False))
        except Declined as reason:
            declined[name] = str(reason)
    with suppress(Declined):
        if tie:
            plans.append(
                TiedPlan(terms, request, lambda own: _cheapest(terms, own, names, False).plan)
            )

    def price(plan: Plan) -> float:
        handicap = costs.EXTENDED if request.vague else costs.PREFERENCE
        return plan.seconds * (handicap if plan.is_dense else 1)

    best = min(plans, key=price)
    if isinstance(best, FallbackPlan):
        best.safer = min((plan for plan in plans if plan is not best), key=price)
    declined.pop(best.name, None)
    return Choice(best, declined, {x.name: x.seconds for x in plans if x.name != best.name})


def _obstacle(own: Terms, inner: Terms, request: PlanRequest) -> str:
    """Return why `own` cannot sit on top of a solver for `inner`, or nothing."""
    if any(request.points.scale(term) < 0 for term in (*own, *inner)):
        return "A term has a negative scale."
    if not request.noise.min() > 0 and not leaves_of(inner, lambda leaf: leaf.is_invertible):
        return "Without noise, the rest of the model has no inverse of its own."
    return ""


def _state_space(terms: Terms, request: PlanRequest, forced: bool) -> Plan:
    if not terms:
        return DiagonalPlan(len(request.points))
    if leaves_of(terms, GROUPS):
        raise Declined("ByGroup is the grouped solver's, which runs a state for each group.")
    plan = StateSpacePlan(terms, request)
    check_series(terms, request)
    finite = tuple(term for term in terms if term.is_finite)
    rest = tuple(term for term in terms if not term.is_finite)
    if not forced and leaves_of(finite) and not _obstacle(finite, rest, request):
        names = ", ".join(dict.fromkeys(leaf.name for leaf in leaves_of(finite)))
        raise Declined(f"{names} has finite rank, which keeps more digits outside the state.")
    return plan


def _banded(terms: Terms, request: PlanRequest, forced: bool) -> Plan:
    if leaves_of(terms, GROUPS):
        raise Declined("ByGroup is the grouped solver's, which runs a band for each group.")
    return BandedPlan(terms, request)


def _areas(terms: Terms, request: PlanRequest, forced: bool) -> Plan:
    if len(terms) > 1 or not (leaves := leaves_of(terms, lambda leaf: leaf.adjacency)):
        raise Declined("It takes one multiple of Areas, under any terms of low rank.")
    repeats = DistinctInputs(leaves, request)
    if len(repeats.first) == len(request.points):
        return AreasPlan(terms, request)
    return TiedPlan(terms, request, partial(AreasPlan, terms), repeats)


def _latent_values(term: KernelTerm, request: PlanRequest) -> tuple[float, DistinctInputs | None]:
    """Return a term's rank, with its distinct inputs if those serve better than features."""
    n, features = len(request.points), math.inf
    if all(leaf.has_features(request.harmonics) for leaf in term.leaves):
        features = width(term.leaves, request.points, request.harmonics)
    with suppress(Declined):
        if not all(leaf.is_dot_product for leaf in term.leaves):
            repeats = few_distinct_inputs(term.leaves, request, min(features, n) / 2)
            return len(repeats.first), repeats
    return features, None


def _low_rank(terms: Terms, request: PlanRequest, forced: bool) -> Plan:
    """Put the finite terms on top, and with them as many others of low rank as is cheapest."""
    ranks = {term: _latent_values(term, request) for term in terms}
    finite = [term for term in terms if term.is_finite]
    optional = [term for term in terms if not term.is_finite and ranks[term][0] < math.inf]
    optional.sort(key=lambda term: ranks[term][0])
    if not finite and not optional:
        raise Declined("No term has finitely many features, or few distinct inputs.")

    def nested(top: Terms) -> Plan:
        rest = tuple(term for term in terms if term not in top)
        if reason := _obstacle(top, rest, request):
            raise Declined(reason)
        plan = _cheapest(rest, request, tuple(x for x in _EXACT if x != "low_rank")).plan
        if (
            plan.is_dense
            and plan.seconds > DensePlan(terms, len(request.points)).seconds / 4
            and not (forced or request.vague)
        ):
            raise Declined("The other terms need the dense solver anyway.")
        for term in top:
            plan = SharedPlan((term,), repeats, plan) if (repeats := ranks[term][1]) else plan
        if not (featured := tuple(term for term in top if not ranks[term][1])):
            return plan
        check_series(featured, request)
        return quickest(
            partial(kind, featured, plan, request) for kind in (LowRankPlan, ReducedPlan)
        )

    def with_groups_as_features() -> Plan:
        if not all(leaf.is_finite or leaf.splits_groups for leaf in leaves_of(terms)):
            raise Declined("A term has no fixed features.")
        if reason := _obstacle(terms, (), request):
            raise Declined(reason)
        check_series(terms, request)
        return ReducedPlan(terms, DiagonalPlan(len(request.points)), request)

    counts = range(0 if finite else 1, len(optional) + 1)
    ways = [partial(nested, (*finite, *optional[:count])) for count in reversed(counts)]
    is_mixed = leaves_of(terms, GROUPS) and not request.in_turn
    return quickest([*ways, with_groups_as_features] if is_mixed else ways)


def _grouped(terms: Terms, request: PlanRequest, forced: bool) -> Plan:
    every = (each for term in terms for each in (term.having(GROUPS), term.having(GROUPS)[:1]))
    if not (partitions := dict.fromkeys(filter(None, every))):
        raise Declined("No term is a ByGroup.")
    return quickest(partial(_grouped_by, each, terms, request, forced) for each in partitions)


def _grouped_by(leaves: tuple[Leaf, ...], terms: Terms, request: PlanRequest, forced: bool) -> Plan:
    """Plan blocks by these group columns, with the terms that cross the blocks on top."""
    points, n = request.points, len(request.points)
    block_of = distinct(keys_of(points, leaves), n)[0]

    def stays_within(term: KernelTerm) -> bool:
        codes, first = distinct(keys_of(points, term.having(GROUPS)), n)
        return bool(term.having(GROUPS)) and np.array_equal(block_of[first][codes], block_of)

    def recursion() -> Plan:
        check_series(within, request)
        return StateSpacePlan(within, request)

    within = tuple(filter(stays_within, terms))
    ways = recursion, partial(BandedPlan, within, request), partial(DensePlan, within, n, block_of)
    plan = quickest(ways)
    by_columns: dict[frozenset[int], list[KernelTerm]] = {}
    for term in (term for term in terms if term not in within):
        columns = frozenset(column for leaf in term.leaves for column in leaf.columns)
        by_columns.setdefault(columns, []).append(term)
    for shared in map(tuple, by_columns.values()):
        if reason := _obstacle(shared, within, request):
            raise Declined(reason)
        repeats = DistinctInputs(leaves_of(shared), request)
        if len(repeats.first) > n / 2 and not forced:
            raise Declined(
                f"{shared[0].name} is shared between groups and has {len(repeats.first):,} "
                "distinct inputs, so no route is linear in the groups."
            )
        inner, plan = plan, SharedPlan(shared, repeats, plan)
        with suppress(Declined):
            plan = min(plan, PanelPlan(shared, repeats, inner, request), key=attrgetter("seconds"))
    return plan


def _roots(
    terms: Terms, request: PlanRequest, jitter: Jitter, one_factor: bool = False
) -> tuple[RootPlan, ...]:
    """Let each kind of root in turn claim terms among those that are left."""
    plans: list[RootPlan] = []
    # A negative term is valid only together with others.
    one_factor = one_factor or any(request.points.scale(term) < 0 for term in terms)
    for kind in _ROOTS[:1] if one_factor else _ROOTS:
        plans += kind.claim(terms, request, jitter)
        terms = tuple(term for term in terms if not any(term in plan.terms for plan in plans))
    return (*plans, CholeskyRootPlan.of(terms, request, jitter)) if terms else tuple(plans)


class _Exact(Method):
    """One exact solver, asked for by its name. `build` is told whether it was."""

    takes_sites = True

    def __init__(
        self, name: str, build: Callable[[Terms, PlanRequest, bool], Plan], **traits: bool
    ) -> None:
        self.setting, self.label, self.build = name, f'"{name}"', build
        vars(self).update(traits)

    def choose(self, terms: Terms, request: PlanRequest) -> Choice:
        return Choice(self.build(terms, request, True))

    def roots(self, terms: Terms, request: PlanRequest, jitter: Jitter) -> tuple[RootPlan, ...]:
        return _roots(terms, request, jitter, one_factor=self is REFERENCE)

    def require(self, ability: Ability) -> None:
        if ability == "sites" and not self.takes_sites:
            raise ValueError(
                f"solver={self.label} needs the same noise along its rows, and a likelihood gives "
                'each row its own. Pass solver="auto". LatentGP.prior can use the axes of a grid.'
            )


class _Automatic(Method):
    setting, label = "auto", '"auto"'
    is_automatic = takes_any_rows = takes_any_kernel = True

    def choose(self, terms: Terms, request: PlanRequest) -> Choice:
        return _cheapest(terms, request, tuple(_EXACT))

    def roots(self, terms: Terms, request: PlanRequest, jitter: Jitter) -> tuple[RootPlan, ...]:
        return _roots(terms, request, jitter)


_EXACT = {
    each.setting: each
    for each in (
        _Exact("state_space", _state_space, takes_any_rows=True),
        _Exact("banded", _banded, takes_any_rows=True),
        _Exact("grouped", _grouped),
        _Exact("areas", _areas, takes_any_rows=True),
        _Exact("low_rank", _low_rank),
        _Exact("kronecker", lambda terms, x, _: kronecker_plan(terms, x), takes_sites=False),
        _Exact("toeplitz", lambda terms, x, _: toeplitz_plan(terms, x), takes_sites=False),
        _Exact(
            "dense",
            lambda terms, request, _: DensePlan(terms, len(request.points)),
            takes_any_rows=True,
            takes_any_kernel=True,
            uses_bumps=False,
        ),
    )
}
AUTOMATIC = _Automatic()
SOLVERS = (AUTOMATIC.setting, *_EXACT)
# The solver that applies to anything, and the one that takes the rows in one pass through time.
REFERENCE, FILTER = _EXACT["dense"], _EXACT["state_space"]
# What `explain()` may suggest, with their default settings.
APPROXIMATIONS = (VecchiaMethod(Vecchia(), AUTOMATIC),)
# Each returns prior draws (n, count), or raises `Declined`. The first that applies is the quickest.
DRAWS_OF_ONE_TERM = draw_areas, draw_bumps, draw_weights, draw_state, draw_grid, draw_series
DRAW_OF_ANY_TERMS = draw_dense
_ROOTS = WeightsRootPlan, AreasRootPlan, StateSpaceRootPlan, GridRootPlan, CholeskyRootPlan


def method_of(solver: Requested) -> Method:
    """Return what a user's `solver=` stands for."""
    if isinstance(solver, Vecchia):
        return VecchiaMethod(solver, AUTOMATIC)
    if not (isinstance(solver, str) and solver in SOLVERS):
        raise ValueError(
            f"solver is {solver!r}. Pass one of {', '.join(map(repr, SOLVERS))}, or to "
            "approximate, pmgp.Vecchia()."
        )
    return _EXACT.get(solver, AUTOMATIC)


def approximation_of(solver: Requested) -> ApproximateMethod:
    """Return `method_of` a `solver=` that is known not to be exact."""
    method = method_of(solver).approximation
    assert method is not None
    return method
