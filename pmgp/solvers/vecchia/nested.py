"""The whole plan for `solver=Vecchia()`: exact features, on tied rows pooled, on the neighbours."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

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

# A term by group may have this many distinct inputs, or one for every two rows.
_FEW_EFFECTS = 500


def approximated(terms: Terms) -> Terms:
    """Return the terms that do not stay exact: all but features, and those for each group."""
    return tuple(t for t in terms if not all(x.is_finite or x.splits_groups for x in t.leaves))


def with_scales(option: Vecchia, terms: Terms, points: Points) -> Vecchia:
    """Return the option with its scales settled, if need be by the parameters in `points`."""
    check_applies(local := approximated(terms))
    return replace(option, scales=option.scales or pilot_scales(local, points, option.neighbors))


def vecchia_plan(terms: Terms, request: PlanRequest, option: Vecchia) -> Plan:
    check_applies(local := approximated(terms), request.varying)
    plan = inner = _pooled(local, request, with_scales(option, terms, request.points))
    if not (exact := tuple(term for term in terms if term not in local)):
        return plan
    if any(request.points.scale(term) < 0 for term in exact):
        raise InvalidKernelError("A term has a negative scale, so Vecchia cannot keep it exact.")
    count = 0
    for term in (each for each in exact if not each.is_finite):
        groups = _repeats((term,), request)
        if len(groups.first) > max(len(request.points) / 2, _FEW_EFFECTS):
            raise Declined(
                f"The term {term.name} has {len(groups.first):,} distinct inputs. Only effects for "
                "a few groups can stay exact."
            )
        plan, count = SharedPlan((term,), groups, plan), count + len(groups.first)
    if finite := tuple(term for term in exact if term.is_finite):
        check_series(finite, request)
        plan = featured = LowRankPlan(finite, plan, request)
        count += featured.count
    plan.name, plan.detail = inner.name, f"{inner.detail}, {count:,} exact feature(s)"
    return plan


def _pooled(terms: Terms, request: PlanRequest, option: Vecchia) -> Plan:
    """Pool any tied rows, or those at one input could be all of a point's neighbours."""
    nearest, repeats = partial(VecchiaPlan, terms, option=option), _repeats(terms, request)
    if len(repeats.first) < len(request.points) and not request.in_turn:
        with suppress(Declined):
            return TiedPlan(terms, request, nearest, repeats)
    return nearest(request)


def _repeats(terms: Terms, request: PlanRequest) -> Repeats:
    """Return the rows that are equal at any parameters, and not just at some period."""
    parameters = frozenset(slot for leaf in leaves_of(terms) for slot in leaf.parameters)
    return Repeats(leaves_of(terms), replace(request, varying=parameters))
