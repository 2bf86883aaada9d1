"""`solver=Vecchia()`: stationary terms by nearest neighbours, with exact features on top."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from pmgp.algebra.form import KernelTerm, leaves_of
from pmgp.algebra.points import Points
from pmgp.errors import Declined, InvalidKernelError
from pmgp.solvers.grouped.shared import SharedPlan
from pmgp.solvers.low_rank.root import WeightsRootPlan
from pmgp.solvers.low_rank.solver import LowRankPlan, check_series
from pmgp.solvers.method import Ability, Choice, DrawRequest, Method
from pmgp.solvers.repeats import DistinctInputs
from pmgp.solvers.root import Jitter, RootPlan, has_weights
from pmgp.solvers.seam import Plan, PlanRequest
from pmgp.solvers.tied.solver import TiedPlan
from pmgp.solvers.vecchia import draws
from pmgp.solvers.vecchia.metric import LagKernel, check_applies, pilot_scales, scaled
from pmgp.solvers.vecchia.option import Vecchia
from pmgp.solvers.vecchia.root import VecchiaRootPlan
from pmgp.solvers.vecchia.solver import VecchiaPlan

Array = np.ndarray
type Terms = tuple[KernelTerm, ...]

# A term by group may have this many distinct inputs, or one for every two rows.
_FEW_EFFECTS = 500


_LACKS: dict[Ability, str] = {
    "integrals": "gives no integrals. Average post.draw over a grid instead.",
    "sampling covariance": (
        "gives the mean no covariance over fresh noise. Ask for pointwise results, or use an exact "
        "solver."
    ),
    "conditional density": (
        "gives gp.conditional draws but no log density. Add it after pm.sample, or use "
        "gp.posterior(idata).draw(Xnew)."
    ),
    "sites": "takes no likelihood, as only exact solvers do. Use it with LatentGP.prior.",
}


class VecchiaMethod(Method):
    label, is_exact, takes_any_rows, uses_bumps = "pmgp.Vecchia()", False, True, False
    when_too_large = "Use fewer rows, or fewer neighbors."

    def __init__(self, setting: Vecchia) -> None:
        self.setting = setting

    def require(self, ability: Ability) -> None:
        # PyMC's error for a variable with no log density is the first.
        error = NotImplementedError if ability == "conditional density" else ValueError
        raise error(f"solver=pmgp.Vecchia {_LACKS[ability]}")

    def approximated(self, terms: Terms) -> Terms:
        """All are, but for finite features and effects by group."""
        return tuple(t for t in terms if not all(x.is_finite or x.splits_groups for x in t.leaves))

    def settled(self, terms: Terms, points: Callable[[], Points]) -> Vecchia:
        # This comes before any value is asked for, as that of an opaque kernel is n × n.
        check_applies(self.approximated(terms))
        return replace(self.setting, scales=self.setting.scales or self.scales_at(terms, points()))

    def scales_at(self, terms: Terms, points: Points) -> tuple[float, ...]:
        """Return the default scales for these values of the parameters."""
        return pilot_scales(self.approximated(terms), points, self.setting.neighbors)

    def coordinates(self, terms: Terms, points: Points) -> Array:
        """Return the points, (n, p), in the coordinates that neighbours are found in."""
        inputs = LagKernel(self.approximated(terms), points).inputs(points)
        return scaled(inputs, self.setting.scales)

    def roots(self, terms: Terms, request: PlanRequest, jitter: Jitter) -> tuple[RootPlan, ...]:
        rest = tuple(term for term in terms if not has_weights(term))
        weights = WeightsRootPlan.claim(terms, request, jitter)
        return *weights, *VecchiaRootPlan.claim(rest, request, jitter, self.setting)

    def draw(self, every: Terms, terms: Terms, job: DrawRequest) -> Array:
        return draws.draw(self.setting, every, terms, job)

    def choose(self, terms: Terms, request: PlanRequest) -> Choice:
        check_applies(local := self.approximated(terms), request.varying)
        return Choice(_nested(terms, local, request, self.settled(terms, lambda: request.points)))


def _nested(terms: Terms, local: Terms, request: PlanRequest, option: Vecchia) -> Plan:
    """Return the plan for the `local` terms, with the exact ones on top of it."""
    plan = inner = _pooled(local, request, option)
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


def _repeats(terms: Terms, request: PlanRequest) -> DistinctInputs:
    """Return the rows that are equal at any parameters, and not just at some period."""
    parameters = frozenset(slot for leaf in leaves_of(terms) for slot in leaf.parameters)
    return DistinctInputs(leaves_of(terms), replace(request, varying=parameters))
