"""The whole plan for `solver=Vecchia()`: exact features, on tied rows pooled, on the neighbours."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from pmgp.algebra.form import Term, leaves_of
from pmgp.algebra.points import Points
from pmgp.errors import Declined, InvalidKernelError
from pmgp.solvers.grouped.shared import SharedPlan
from pmgp.solvers.low_rank.solver import LowRankPlan, check_series
from pmgp.solvers.repeats import Repeats
from pmgp.solvers.seam import Plan, PlanRequest
from pmgp.solvers.tied.solver import TiedPlan
from pmgp.solvers.vecchia.metric import check_applies, pilot_scales
from pmgp.solvers.vecchia.option import Vecchia
from pmgp.solvers.vecchia.solver import VecchiaPlan

type Terms = tuple[Term, ...]

_FEW_EFFECTS = 500


def approximated(terms: Terms) -> Terms:
    """Return the terms that do not stay exact: all but features, and those for each group."""
    return tuple(t for t in terms if not all(x.is_finite or x.splits_groups for x in t.leaves))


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
    if local == terms:
        return plan
    if any(request.points.scale(term) < 0 for term in terms if term not in local):
        raise InvalidKernelError("A term has a negative scale, so Vecchia cannot keep it exact.")
    name, detail, count = plan.name, plan.detail, 0
    for term in (each for each in terms if each not in (*local, *finite)):
        groups = Repeats(term.leaves, replace(request, varying=_parameters(terms)))
        if len(groups.first) > max(len(request.points) / 2, _FEW_EFFECTS):
            raise Declined(
                f"The term {term.name} has {len(groups.first):,} distinct inputs. Only effects for "
                "a few groups can stay exact."
            )
        plan, count = SharedPlan((term,), groups, plan), count + len(groups.first)
    if finite:
        check_series(finite, request)
        plan = LowRankPlan(finite, plan, request)
        count += plan.count
    plan.name, plan.detail = name, f"{detail}, {count:,} exact feature(s)"
    return plan


def _parameters(terms: Terms) -> frozenset[int]:
    """Return the parameters, so that no rows are tied by a value of one, such as a period."""
    return frozenset(slot for leaf in leaves_of(terms) for slot in leaf.parameters)
