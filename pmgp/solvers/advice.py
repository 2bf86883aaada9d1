"""What `explain()` says: the solver's time, each obstacle, and the least change that helps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pmgp.algebra.form import GROUPS, NOISE, KernelTerm, Terms, has_state, leaves_of
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Points
from pmgp.errors import Declined
from pmgp.solvers import costs
from pmgp.solvers.choice import APPROXIMATIONS, AUTOMATIC
from pmgp.solvers.memory import format_bytes, has_room
from pmgp.solvers.method import Choice
from pmgp.solvers.seam import PlanRequest
from pmgp.structure.leaves.matern import HalfIntegerMatern

# A change must gain this factor, and this many seconds, to be worth a user's while.
_LEAST_GAIN, _LEAST_SECONDS = 3, 2e-3
# A linear solver that takes less than this is as good as a user could hope for.
_SECONDS_A_ROW = 5e-6
# A basis must resolve the lag at which the correlation has fallen to the first of these. Its domain
# reaches past the data by half the lag at which it has fallen to the second.
_RESOLVED, _DECAYED = 0.95, 1e-3
# The number of inducing points to suggest where no lengthscale is known.
_INDUCING_POINTS = 300
# About how many solves one gradient of Laplace's approximation takes.
_NEWTON_STEPS = 5


class _Change(NamedTuple):
    """A change to the model that keeps it exact, in words and as the planner would see it."""

    words: str
    terms: Terms
    request: PlanRequest


class _Estimate(NamedTuple):
    words: str
    seconds: float
    memory: float


def duration(seconds: float) -> str:
    """Return a cost as this machine's time, to two digits."""
    seconds *= costs.slowness()
    units = (3600.0, "h"), (60.0, "min"), (1.0, "s"), (1e-3, "ms"), (0.0, "µs")
    size, unit = next(each for each in units if seconds >= each[0])
    return f"{_rough(seconds / (size or 1e-6))} {unit}"


def _rough(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.10g}"


def obstacles(choice: Choice) -> list[str]:
    return [f"{name} declined: {why}" for name, why in choice.declined.items()]


def explain(terms: Terms, request: PlanRequest, choice: Choice) -> str:
    plan = choice.plan
    detail = f" ({plan.detail})" if plan.detail else ""
    head = (
        f"{plan.name} solver{detail}, n = {len(request.points):,}: about {duration(plan.seconds)} "
        f"and {format_bytes(plan.memory)} for each gradient."
    )
    if plan.approximation:
        check = "Its results are approximate: pmgp.check_neighbors(post) measures their error."
        return "\n".join(filter(None, [head, check, _exact_instead(terms, request, plan.seconds)]))
    if not (advice := way_out(terms, request, choice)) and not plan.is_dense:
        return head
    slower = [f"{name} would take {duration(seconds)}." for name, seconds in choice.slower.items()]
    return "\n".join(filter(None, [head, *obstacles(choice), *slower, advice]))


def _exact_instead(terms: Terms, request: PlanRequest, seconds: float) -> str:
    exact = AUTOMATIC.choose(terms, request).plan
    if _is_much_slower(exact.seconds, seconds) or not has_room(exact.memory):
        return ""
    return (
        f'The {exact.name} solver is exact and takes {duration(exact.seconds)}: pass solver="auto".'
    )


def _is_much_slower(now: float, seconds: float) -> bool:
    return now > max(_LEAST_GAIN * seconds, seconds + _LEAST_SECONDS)


def way_out(terms: Terms, request: PlanRequest, choice: Choice) -> str:
    """Return the first exact change that gains enough and fits in memory, and an approximation."""
    now = choice.plan.seconds
    is_fast = choice.plan.is_linear and now < _SECONDS_A_ROW * len(request.points)
    if is_fast or choice.plan.approximation:
        return ""
    exact = _first(_exact_changes(terms, request), now, " with no approximation")
    # A basis changes the kernel itself, so it is offered only if nothing simpler will do.
    estimates = _approximations(terms, request, with_bases=not exact)
    approximate = _first(estimates, now, ", approximately")
    return " ".join(filter(None, [exact, approximate, _splines(terms, now)]))


def _splines(terms: Terms, now: float) -> str:
    """Return the way out of a sum of smooth curves, each along a column of its own."""
    shared = [x for x in terms if not (x.is_finite or x.summand == NOISE)]
    columns = [{column for leaf in term.leaves for column in leaf.columns} for term in shared]
    is_additive = all(len(each) == 1 for each in columns) and len(set().union(*columns)) > 1
    if not is_additive or leaves_of(shared, GROUPS) or now < _LEAST_SECONDS:
        return ""
    return (
        "A sum of such kernels on several columns has no quick exact solver. A sum of "
        'pmgp.cov.Spline has one, and pmgp.gam("y ~ s(a) + s(b)", data) writes it.'
    )


def root_way_out(terms: Terms, request: PlanRequest, now: float) -> str:
    """Return what would be much faster than a dense square root that takes `now` seconds."""
    request = replace(request, noise=np.ones(len(request.points)), of_sites=True)
    exact = _first(_exact_changes(terms, request, only_filters=True), now, " with no approximation")
    plan, words = AUTOMATIC.choose(terms, request).plan, "integrate f out with pmgp.LaplaceGP"
    laplace = [_Estimate(words, _NEWTON_STEPS * plan.seconds, plan.memory)] * (not plan.is_dense)
    estimates = [*laplace, *_approximations(terms, request, with_bases=True)]
    return " ".join(filter(None, [exact, _first(estimates, now, ", approximately")]))


def _first(estimates: Iterable[_Estimate], now: float, manner: str) -> str:
    for words, seconds, memory in estimates:
        if _is_much_slower(now, seconds) and has_room(memory):
            return f"To go about {_rough(now / seconds)} times faster{manner}, {words}."
    return ""


def _exact_changes(
    terms: Terms, request: PlanRequest, only_filters: bool = False
) -> Iterator[_Estimate]:
    for change in _changes(terms, request):
        with suppress(Declined):
            plan = AUTOMATIC.choose(change.terms, change.request).plan
            words = f"{change.words}. The {plan.name} solver then applies"
            if plan.is_filter or not only_filters:
                yield _Estimate(words, plan.seconds, plan.memory)


def _with_materns(terms: Terms, leaves: list[Leaf]) -> Terms:
    """Return the terms with a Matern52 on each column in the place of these leaves."""

    def swapped(leaf: Leaf) -> list[Leaf]:
        if leaf not in leaves:
            return [leaf]
        if leaf.slot and not leaf.is_opaque:
            return [HalfIntegerMatern("Matern52", leaf.columns, leaf.slot, width=1, order=3)]
        return [HalfIntegerMatern("Matern52", (each,), width=1, order=3) for each in leaf.columns]

    return tuple(
        replace(term, leaves=tuple(new for leaf in term.leaves for new in swapped(leaf)))
        for term in terms
    )


def _changes(terms: Terms, request: PlanRequest) -> Iterator[_Change]:
    """Yield changes to the model, the smallest first."""
    yield _Change('pass solver="auto"', terms, request)
    if not request.of_sites and not request.noise.min() > 0:
        yield _Change("pass a sigma above 0", terms, replace(request, noise=np.ones(1)))
    if not request.of_sites and len(request.noise) > 1:
        yield _Change("pass one sigma for all rows", terms, replace(request, noise=np.ones(1)))
    periods = {leaf.slot_of("period") for leaf in leaves_of(terms) if leaf.has_series}
    for words, slots in (("fix Periodic's period", periods), ("fix X", {0})):
        if request.varying & slots:
            yield _Change(words, terms, replace(request, varying=request.varying - slots))
    # A matrix of numbers, a group and an output's index have no Matérn to stand for them.
    leaves = [
        leaf
        for leaf in leaves_of(terms)
        if not (leaf.is_finite or leaf.splits_groups or leaf.reads_positions or leaf.is_array)
    ]
    single = [x for x in leaves if not has_state(x) and (x.width or len(x.columns)) == 1]
    for chosen in [*([leaf] for leaf in single), single] if single else ():
        names = " and ".join(dict.fromkeys(leaf.name for leaf in chosen))
        yield _Change(f"use Matern52 in place of {names}", _with_materns(terms, chosen), request)
    for leaf in (x for x in leaves if len(x.columns) > 1 and (x.is_opaque or not x.slot)):
        words = f"use a product of one Matern52 for each column in place of {leaf.name}"
        yield _Change(words, _with_materns(terms, [leaf]), request)


def _approximations(terms: Terms, request: PlanRequest, with_bases: bool) -> list[_Estimate]:
    """Return the approximate solvers that apply, and bases. For a sum, those come first."""
    found, bases = [], list(_bases(terms, request) if with_bases else ())
    for method in APPROXIMATIONS:
        # Along one column a basis is both quicker and closer.
        widths = (
            sum(x.is_stationary * x.width for x in y.leaves) for y in method.approximated(terms)
        )
        with suppress(Declined, ValueError):
            if max(widths, default=0) > 1:
                plan = method.choose(terms, request).plan
                found.append(_Estimate(f"pass solver={method.label}", plan.seconds, plan.memory))
    is_sum = len({term.summand for term in terms if not term.is_finite} - {NOISE}) > 1
    return bases + found if is_sum else found + bases


def _lag_at(correlation: float, leaf: Leaf, points: Points, column: int, span: float) -> float:
    """Return about the first lag along a column at which a stationary leaf falls this low."""
    lags = span * np.geomspace(1e-8, 1e4, 500)
    with np.errstate(all="ignore"):
        is_low = leaf.at_lags(points, column, lags) < correlation
    return lags[is_low.argmax()] if is_low.any() else lags[-1]


def _basis(term: KernelTerm, points: Points) -> tuple[str, int]:
    """Return the call that approximates a term closely, and its number of features."""
    leaves = [leaf for leaf in term.leaves if not leaf.is_finite or leaf.is_stationary]
    if any(leaf.slot or not leaf.is_stationary for leaf in leaves):
        return f"pmgp.cov.InducingPoints with {_INDUCING_POINTS} points", _INDUCING_POINTS
    is_spectral = len(term.leaves) == 1 and leaves[0].has_spectrum
    sizes, domain = [], []
    for column in dict.fromkeys(column for leaf in leaves for column in leaf.columns):
        x, own = points.values[0][:, column], [leaf for leaf in leaves if column in leaf.columns]
        span = float(np.ptp(x)) or 1.0
        step = min(_lag_at(_RESOLVED, leaf, points, column, span) for leaf in own)
        margin = _lag_at(_DECAYED, own[0], points, column, span) / 2 if is_spectral else 0.0
        # The edges are rounded outwards, at the first digit of the margin.
        unit = 10.0 ** math.floor(math.log10(margin or span))
        low, high = (
            unit * np.floor((x.min() - margin) / unit),
            unit * np.ceil((x.max() + margin) / unit),
        )
        sizes.append(math.ceil((high - low if is_spectral else span) / step) + 1)
        domain.append(f"({low:.12g}, {high:.12g})")
    if is_spectral:
        call = f"pmgp.cov.HilbertSpace with m={sizes}, domain=[{', '.join(domain)}]"
    else:
        call = f"pmgp.cov.InducingPoints with a grid of {' × '.join(map(str, sizes))} points"
    return call, math.prod(sizes)


def _bases(terms: Terms, request: PlanRequest) -> Iterator[_Estimate]:
    """Yield a finite basis for each shared term. Each stays a component of its own."""
    shared = [x for x in terms if not (x.is_finite or x.having(GROUPS) or x.summand == NOISE)]
    if not shared or any(leaf.is_array for leaf in leaves_of(shared)):
        return
    rest, n = tuple(term for term in terms if term not in shared), len(request.points)
    calls, counts = zip(*(_basis(term, request.points) for term in shared), strict=True)
    inner, count = AUTOMATIC.choose(rest, request).plan, sum(counts)
    seconds = costs.woodbury(n, count, (inner.seconds, inner.column_seconds), False)[0]
    if not all("HilbertSpace" in call for call in calls):
        seconds *= 2  # The features move with the lengthscale.
    elif not rest and len(request.noise) == 1 and 0 not in request.varying:
        seconds = costs.reduced(count)
    parts = []
    for term, call in zip(shared, calls, strict=True):
        columns = sorted({column for leaf in term.leaves for column in leaf.columns})
        where = f" on column{'s' * (len(columns) > 1)} {', '.join(map(str, columns))}"
        parts.append(f"{term.name}{where * (len(shared) > 1)} in {call}")
    memory = inner.memory + costs.woodbury_memory(n, count)
    yield _Estimate(f"put {', and '.join(parts)}", seconds, memory)
