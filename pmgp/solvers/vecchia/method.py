"""`solver=Vecchia()`: stationary terms by nearest neighbours, with exact features on top."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from pmgp.algebra.features import width
from pmgp.algebra.form import GROUPS, KernelTerm, Terms, leaves_of
from pmgp.algebra.points import Points
from pmgp.errors import Declined, InvalidKernelError
from pmgp.solvers.grouped.shared import SharedPlan
from pmgp.solvers.low_rank.solver import LowRankPlan, check_series
from pmgp.solvers.method import Ability, ApproximateMethod, Choice, DrawRequest, Method
from pmgp.solvers.observations import Observations
from pmgp.solvers.repeats import DistinctInputs
from pmgp.solvers.root import Jitter, RootPlan, has_weights
from pmgp.solvers.seam import Plan, PlanRequest
from pmgp.solvers.tied.solver import TiedPlan
from pmgp.solvers.vecchia import draws
from pmgp.solvers.vecchia.knots import KnotsPlan
from pmgp.solvers.vecchia.metric import (
    axes_of,
    check_applies,
    columns_of,
    embedding_of,
    groups_of,
    metric_at,
    restricted,
    slots_of,
)
from pmgp.solvers.vecchia.on_f import FieldsPlan
from pmgp.solvers.vecchia.on_y import ObservationsPlan
from pmgp.solvers.vecchia.option import Layout, Metric, TermLayout, Vecchia
from pmgp.solvers.vecchia.root import VecchiaRootPlan

Array = np.ndarray

# A term by group may have this many distinct inputs, or one for every two rows.
_FEW_EFFECTS = 500
# Where no data have been tried: the neighbours, and the noise as a share of the variance.
_USUAL, _USUAL_NOISE = 30, 0.1
# The numbers of neighbours to try. The costlier a rung, the larger the share that it may have of
# the limits on the means, the sds and the evidence.
_LADDER = {20: 0.35, 30: 0.35, 45: 0.45, 65: 0.7, 100: 1.0}
# Beside a field, a term with at most this many distinct inputs for each neighbour stays exact. A
# smooth of one covariate with more has that many knots.
_KNOTS = 2
# Up to this many rows, one-step predictions for the form on f come from the dense solver.
_DENSE_STEPS = 5000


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
}


class VecchiaMethod(ApproximateMethod):
    label, takes_any_rows, uses_bumps = "pmgp.Vecchia()", True, False
    when_too_large = "Use fewer rows, or fewer neighbors."

    def __init__(self, setting: Vecchia, exact: Method) -> None:
        self.setting, self.exact = setting, exact

    def require(self, ability: Ability) -> None:
        if ability in _LACKS:
            # PyMC's error for a variable with no log density is the first.
            error = NotImplementedError if ability == "conditional density" else ValueError
            raise error(f"solver=pmgp.Vecchia {_LACKS[ability]}")

    def approximated(self, terms: Terms) -> Terms:
        """All are, but for features and effects by group or by area. A layout lists its own."""
        if isinstance(self.setting, Layout):
            return tuple(x for x in terms if any(x.index == own.term for own in self.setting.own))
        return tuple(
            t
            for t in terms
            if not all(x.is_finite or x.splits_groups or x.adjacency for x in t.leaves)
        )

    def settled(self, terms: Terms, points: Callable[[], Points]) -> Layout:
        # This comes before any value is asked for, as that of an opaque kernel is n × n.
        check_applies(local := self.approximated(terms))
        return self.setting if isinstance(self.setting, Layout) else self.layout_at(local, points())

    def layout_at(self, terms: Terms, points: Points, noise: float | None = None) -> Layout:
        local, option = self.approximated(terms), self.setting
        axes, count = sorted(axes_of(local)), option.neighbors or _USUAL
        if option.scales is None:
            whole = metric_at(local, axes, points, count)
            own = [metric_at((x,), axes_of((x,)), points, count) for x in local]
        elif len(option.scales) == len(axes):
            whole = Metric(option.scales)
            own = [whole.on([axes.index(axis) for axis in axes_of((x,))]) for x in local]
        else:
            raise ValueError(
                f"Vecchia has {len(option.scales)} scales, but the kernel measures distance along "
                f"{len(axes)} column(s). Pass one for each of those, in their order."
            )
        values = (tuple(_rounded(points.values[s]) for s in slots_of(x)) for x in local)
        [noise] = _rounded(noise or _USUAL_NOISE * sum(map(points.scale, local)) or 1.0)
        return Layout(
            option.neighbors,
            option.scales,
            count=count,
            on_f=True,
            whole=whole,
            own=tuple(map(TermLayout, (term.index for term in local), own, values)),
            noise=noise,
        )

    def layout(self, terms: Terms, points: Points) -> Layout:
        if isinstance(self.setting, Layout):
            return self.setting
        # Saved posteriors may hold the scales alone, and were then made on y.
        layout = self.layout_at(terms, points)
        return layout if layout.scales is None else self._on_y(terms, layout)

    def _on_y(self, terms: Terms, layout: Layout) -> Layout:
        """Return the layout on y, unless the terms differ in their groups."""
        groups = {groups_of((term,)) for term in self.approximated(terms)}
        return replace(layout, on_f=len(groups) > 1)

    def without_data(self, terms: Terms, points: Points) -> Layout:
        return self._on_y(terms, self.layout_at(terms, points))

    def quick(self, terms: Terms, on_y: bool) -> Layout:
        layout = replace(self.setting, count=min(self.setting.count, min(_LADDER)))
        return self._on_y(terms, layout) if on_y else layout

    def candidates(
        self, terms: Terms, data: Observations, is_gaussian: bool
    ) -> list[tuple[Layout, Array]]:
        given, found = self.setting.neighbors, []
        request = PlanRequest(data.points, data.noise, frozenset(), 1, {})
        for count in [given] if given else _LADDER:
            share = _LADDER[min(_LADDER) if given else count]
            on_f = replace(self.setting, count=count)
            on_y = self._on_y(terms, on_f) if is_gaussian else on_f
            for layout in dict.fromkeys([on_y, on_f if data.noise.min() > 0 else on_y]):
                plan = (_on_f if layout.on_f else _on_y)(self.approximated(terms), layout, request)
                found.append((plan.seconds, layout, np.minimum([share, 2 * share, 2 * share], 1)))
        return [each[1:] for each in sorted(found, key=lambda each: each[0])]

    def record(self) -> bytes:
        return self.setting.as_bytes() if isinstance(self.setting, Layout) else b""

    def from_record(self, record: bytes) -> Layout:
        found, own = Layout.from_bytes(self.setting, record), self.setting
        return own if isinstance(own, Layout) and own.outline != found.outline else found

    @property
    def named(self) -> Vecchia:
        return Vecchia(self.setting.neighbors, self.setting.scales)

    def for_part(self, every: Terms, terms: Terms, points: Points) -> Layout:
        layout = replace(self.layout(every, points), on_f=True)
        return restricted(layout, self.approximated(every), terms)

    def coordinates(self, terms: Terms, data: Points, points: Points) -> Array:
        """Return the points, (n, p), in the coordinates of the terms' sum, with no groups."""
        local, layout = self.approximated(terms), replace(self.layout(terms, data), on_f=False)
        return embedding_of(local, layout, data)(points)[:, : len(layout.whole.scales)]

    def roots(self, terms: Terms, request: PlanRequest, jitter: Jitter) -> tuple[RootPlan, ...]:
        check_applies(local := self.approximated(terms), request.varying)
        layout, axes = self.layout(terms, request.points), set(axes_of(local))
        parts: list[Terms] = [(term,) for term in local]
        if not layout.on_f:
            joins = (
                x for x in terms if not (has_weights(x) or x.having(GROUPS) or groups_of(local))
            )
            waves = [x for x in joins if all(leaf.is_stationary for leaf in x.leaves)]
            waves = [x for x in waves if axes >= set(axes_of((x,)))]
            parts = [tuple(term for term in terms if term in (*local, *waves))]
        rest = tuple(term for term in terms if not any(term in part for part in parts))
        return *self.exact.roots(rest, request, jitter), *(
            VecchiaRootPlan(part, jitter, pools_ties=True, layout=restricted(layout, local, part))
            for part in parts
        )

    def draw(self, every: Terms, terms: Terms, job: DrawRequest) -> Array:
        points = job.request.points
        layout = self.layout(every, points)
        parts = [(term,) for term in terms] if layout.on_f else [terms]
        return np.sum([draws.draw(x, restricted(layout, every, x), job) for x in parts], axis=0)

    def choose(self, terms: Terms, request: PlanRequest) -> Choice:
        check_applies(local := self.approximated(terms), request.varying)
        layout = self.layout(terms, request.points)
        if request.in_turn and layout.on_f:
            if len(request.points) <= _DENSE_STEPS:
                raise Declined("The approximation of f has no one-step form.")
            layout = replace(layout, on_f=False, count=2 * layout.count)
        elif not request.noise.min() > 0:
            layout = self._on_y(terms, layout)
        inner = (_on_f if layout.on_f else _on_y)(local, layout, request)
        exact = tuple(term for term in terms if term not in local)
        return Choice(_with_exact(exact, inner, request, iterates=layout.on_f))


def _rounded(values: Array | float) -> tuple[float, ...]:
    return tuple(float(f"{each:.3g}") for each in np.ravel(values))


def _is_few(term: KernelTerm, request: PlanRequest) -> bool:
    return has_weights(term) and width(term.leaves, request.points, {}) <= _FEW_EFFECTS


def _with_exact(exact: Terms, inner: Plan, request: PlanRequest, iterates: bool) -> Plan:
    if not exact:
        return inner
    if any(request.points.scale(term) < 0 for term in exact):
        raise InvalidKernelError("A term has a negative scale, so Vecchia cannot keep it exact.")
    plan, count = inner, 0
    # Each layer on top solves again, so where solves are costly, a few groups are features too.
    featured = [term for term in exact if term.is_finite or (iterates and _is_few(term, request))]
    for term in (each for each in exact if each not in featured):
        groups = _repeats((term,), request)
        if len(groups.first) > max(len(request.points) / 2, _FEW_EFFECTS):
            raise Declined(
                f"The term {term.name} has {len(groups.first):,} distinct inputs. Only effects for "
                "a few groups can stay exact."
            )
        plan, count = SharedPlan((term,), groups, plan), count + len(groups.first)
    if featured:
        check_series(tuple(featured), request)
        plan = top = LowRankPlan(tuple(featured), plan, request)
        count += top.count
    plan.name, plan.detail = inner.name, f"{inner.detail}, {count:,} exact feature(s)"
    return plan


def _on_f(terms: Terms, layout: Layout, request: PlanRequest) -> Plan:
    """Stack the terms that share a column with the widest. The others join it, or sit on top."""
    repeats = {term: _repeats((term,), request) for term in terms if terms[1:]}
    most = _KNOTS * layout.count
    few = [term for term, each in repeats.items() if len(each.first) <= most]
    main, *others = sorted(terms, key=lambda term: (term in few, -len(axes_of((term,)))))
    parts: list[Terms] = [(main,)]
    smooths, common = [], columns_of((main,))
    for term in (each for each in others if each not in few):
        if common & columns_of((term,)):
            parts, common = [*parts, (term,)], common & columns_of((term,))
        elif len(axes_of((term,))) == 1 and not term.having(GROUPS):
            smooths.append(term)
        else:
            parts[0] += (term,)
    layout = replace(layout, on_f=True)
    inner = FieldsPlan([(x, restricted(layout, terms, x)) for x in parts], request)
    plan: Plan = inner
    for term in others:
        if term in few:
            plan = SharedPlan((term,), repeats[term], plan)
        elif term in smooths:
            plan = KnotsPlan(term, most, plan, request)
    plan.name, plan.detail = inner.name, inner.detail
    return plan


def _on_y(terms: Terms, layout: Layout, request: PlanRequest) -> Plan:
    """Pool any tied rows, or those at one input could be all of a point's neighbours."""
    nearest = partial(
        ObservationsPlan,
        terms,
        layout=layout,
        embedding=embedding_of(terms, layout, request.points),
        for_parts=partial(_on_f, terms, layout),
    )
    repeats = _repeats(terms, request)
    if len(repeats.first) < len(request.points) and not request.in_turn:
        with suppress(Declined):
            return TiedPlan(terms, request, nearest, repeats)
    return nearest(request)


def _repeats(terms: Terms, request: PlanRequest) -> DistinctInputs:
    """Return the rows that are equal at any parameters, and not just at some period."""
    parameters = frozenset(slot for leaf in leaves_of(terms) for slot in leaf.parameters)
    return DistinctInputs(leaves_of(terms), replace(request, varying=parameters))
