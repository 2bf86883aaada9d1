"""The whole plan for `solver=Vecchia()`: exact features, on tied rows pooled, on the neighbours."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from pmgp.algebra.form import Term, leaves_of
from pmgp.algebra.points import Points
from pmgp.errors import Declined, InvalidKernelError
from pmgp.solvers.low_rank.solver import LowRankPlan, check_series
from pmgp.solvers.repeats import Repeats
from pmgp.solvers.seam import Plan, PlanRequest
from pmgp.solvers.tied.solver import TiedPlan
from pmgp.solvers.vecchia.metric import check_applies, pilot_scales
from pmgp.solvers.vecchia.option import Vecchia
from pmgp.solvers.vecchia.solver import VecchiaPlan

type Terms = tuple[Term, ...]


def approximated(terms: Terms) -> Terms:
    """Return the terms that do not stay exact."""
    return tuple(term for term in terms if not term.is_finite)


def with_scales(option: Vecchia, terms: Terms, points: Points) -> Vecchia:
    """Return the option with its scales settled, if need be by the parameters in `points`."""
    check_applies(local := approximated(terms))
    return replace(option, scales=option.scales or pilot_scales(local, points, option.neighbors))


def vecchia_plan(terms: Terms, request: PlanRequest, option: Vecchia) -> Plan:
    local, finite = approximated(terms), tuple(term for term in terms if term.is_finite)
    check_applies(local, request.varying)
    option = with_scales(option, terms, request.points)

    def nearest(own: PlanRequest) -> Plan:
        return VecchiaPlan(local, own, option)

    plan = None
    # Unless they are pooled, the rows at one input could be all of a point's neighbours.
    repeats = Repeats(leaves_of(local), replace(request, varying=_parameters(local)))
    if len(repeats.first) < len(request.points) and not request.in_turn:
        with suppress(Declined):
            plan = TiedPlan(local, request, nearest, repeats)
    plan = plan or nearest(request)
    if not finite:
        return plan
    if any(request.points.scale(term) < 0 for term in finite):
        raise InvalidKernelError("With solver=pmgp.Vecchia, no term may have a negative scale.")
    check_series(finite, request)
    on_top = LowRankPlan(finite, plan, request)
    on_top.name, on_top.detail = plan.name, f"{plan.detail}, {on_top.count:,} exact feature(s)"
    return on_top


def _parameters(terms: Terms) -> frozenset[int]:
    """Return the parameters, so that no rows are tied by a value of one, such as a period."""
    return frozenset(slot for leaf in leaves_of(terms) for slot in leaf.parameters)
