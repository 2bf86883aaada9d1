"""What `explain()` says: the solver's time, each obstacle, and the least change that helps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pmgp.algebra.form import Term, has_state, leaves_of
from pmgp.algebra.leaf import Leaf
from pmgp.errors import Declined
from pmgp.solvers import costs
from pmgp.solvers.choice import Choice, choose
from pmgp.solvers.memory import format_bytes
from pmgp.solvers.seam import PlanRequest
from pmgp.solvers.vecchia.metric import check_applies
from pmgp.solvers.vecchia.nested import approximated
from pmgp.solvers.vecchia.option import Vecchia
from pmgp.structure.leaves.matern import HalfIntegerMatern

type Terms = tuple[Term, ...]

# A change must gain this factor, and this many seconds, to be worth a user's while.
_LEAST_GAIN, _LEAST_SECONDS = 3, 2e-3
# A linear solver that takes less than this is as good as a user could hope for.
_SECONDS_A_ROW = 5e-6
# The sizes that gains from approximations are quoted for.
_BASIS_FUNCTIONS, _INDUCING_POINTS = {1: 200, 2: 900, 3: 1728}, 300


class _Change(NamedTuple):
    words: str
    terms: Terms
    request: PlanRequest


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
    if not (advice := way_out(terms, request, choice)) and plan.name != "dense":
        return head
    slower = [f"{name} would take {duration(seconds)}." for name, seconds in choice.slower.items()]
    return "\n".join(filter(None, [head, *obstacles(choice), *slower, advice]))


def _exact_instead(terms: Terms, request: PlanRequest, seconds: float) -> str:
    exact = choose(terms, request).plan
    if _helps(exact.seconds, seconds):
        return ""
    return (
        f'The {exact.name} solver is exact and takes {duration(exact.seconds)}: pass solver="auto".'
    )


def _helps(now: float, seconds: float) -> bool:
    return now > max(_LEAST_GAIN * seconds, seconds + _LEAST_SECONDS)


def way_out(terms: Terms, request: PlanRequest, choice: Choice) -> str:
    """Return the first change that gains enough. For scattered points, also offer `Vecchia`."""
    now = choice.plan.seconds
    is_fast = choice.plan.is_linear and now < _SECONDS_A_ROW * len(request.points)
    if is_fast or choice.plan.approximation:
        return ""
    ways = [_exact_way(terms, request, now), _approximate_way(_nearest(terms, request), now)]
    return " ".join(filter(None, ways)) or _approximate_way(_approximations(terms, request), now)


def _exact_way(terms: Terms, request: PlanRequest, now: float) -> str:
    for change in _changes(terms, request):
        with suppress(Declined):
            plan = choose(change.terms, change.request).plan
            if _helps(now, plan.seconds):
                return (
                    f"To go about {_rough(now / plan.seconds)} times faster with no approximation, "
                    f"{change.words}. The {plan.name} solver then applies."
                )
    return ""


def _approximate_way(ways: Iterator[tuple[str, float]], now: float) -> str:
    for words, seconds in ways:
        if _helps(now, seconds):
            return f"To go about {_rough(now / seconds)} times faster, approximately, {words}."
    return ""


def _swapped(terms: Terms, swaps: dict[Leaf, list[Leaf]]) -> Terms:
    return tuple(
        replace(term, leaves=tuple(new for x in term.leaves for new in swaps.get(x, [x])))
        for term in terms
    )


def _matern_for(leaf: Leaf) -> list[Leaf]:
    return [HalfIntegerMatern("Matern52", (column,), width=1, order=3) for column in leaf.columns]


def _names(leaves: list[Leaf]) -> str:
    return " and ".join(dict.fromkeys(leaf.name for leaf in leaves))


def _changes(terms: Terms, request: PlanRequest) -> Iterator[_Change]:
    """Yield changes to the model, the smallest first."""
    yield _Change('pass solver="auto"', terms, request)
    if not request.noise.min() > 0:
        yield _Change("pass a sigma above 0", terms, replace(request, noise=np.ones(1)))
    if len(request.noise) > 1 and not request.of_sites:
        yield _Change("pass one sigma for all rows", terms, replace(request, noise=np.ones(1)))
    leaves = leaves_of(terms)
    periods = {leaf.slot_of("period") for leaf in leaves if leaf.has_series}
    for words, slots in (("fix Periodic's period", periods), ("fix X", {0})):
        if request.varying & slots:
            yield _Change(words, terms, replace(request, varying=request.varying - slots))
    kept = (has_state, lambda x: x.is_finite or x.splits_groups or x.reads_positions)
    stateless = [x for x in leaves if not any(test(x) for test in kept)]
    single = [leaf for leaf in stateless if len(leaf.columns) == 1]
    for chosen in [*([leaf] for leaf in single), single] if single else ():
        swaps = {leaf: _matern_for(leaf) for leaf in chosen}
        yield _Change(f"use Matern52 in place of {_names(chosen)}", _swapped(terms, swaps), request)
    for leaf in (x for x in leaves if len(x.columns) > 1 and not x.is_finite):
        words = f"use a product of one Matern52 for each column in place of {leaf.name}"
        yield _Change(words, _swapped(terms, {leaf: _matern_for(leaf)}), request)


def _nearest(terms: Terms, request: PlanRequest) -> Iterator[tuple[str, float]]:
    local = approximated(terms)
    with suppress(Declined, ValueError):
        check_applies(local, request.varying)
        if len({column for leaf in leaves_of(local) for column in leaf.columns}) > 1:
            words = "use LatentGP.prior with" if request.of_sites else "pass"
            yield f"{words} solver=pmgp.Vecchia()", choose(terms, request, Vecchia()).plan.seconds


def _approximations(terms: Terms, request: PlanRequest) -> Iterator[tuple[str, float]]:
    n, inexact = len(request.points), [term for term in terms if not term.is_finite]
    shared = tuple(term for term in inexact if not term.having(lambda leaf: leaf.splits_groups))
    if not shared:
        return
    rest = tuple(term for term in terms if term not in shared)
    inner, names = choose(rest, request).plan, " and ".join(dict.fromkeys(x.name for x in shared))
    columns = len({column for leaf in leaves_of(shared) for column in leaf.columns})

    def on_top(count: int) -> float:
        return costs.latent(n, count, (inner.seconds, inner.column_seconds), False)[0]

    if all(len(x.leaves) == 1 and x.leaves[0].has_spectrum for x in shared) and columns <= 3:
        count = _BASIS_FUNCTIONS[columns]
        seconds = on_top(count) if rest or len(request.noise) > 1 else costs.reduced(count)
        yield f"put {names} in pmgp.cov.HilbertSpace with {count:,} basis functions", seconds
    words = f"put {names} in pmgp.cov.InducingPoints with {_INDUCING_POINTS} points"
    yield words, 2 * on_top(_INDUCING_POINTS)
