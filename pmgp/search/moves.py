"""The kernels one step away from a fitted one, each with the points to start its fit from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from pmgp.search.candidate import Candidate, Fitted, Product, ScaledProduct
from pmgp.search.factors import BaseKernel, LinearFactor, MaternFactor, PeriodicFactor
from pmgp.search.periodogram import peaks
from pmgp.search.series import Series


def _products(part: Product, bases: Sequence[BaseKernel]) -> Iterator[Product]:
    """Yield each product with one factor added, dropped or swapped."""
    options = [(*kept, base) for kept in ((), *zip(part)) for base in bases]
    rank = {base.name: place for place, base in enumerate(bases)}
    for factors in options:
        # Two factors of one type add little to a sum of them, and cost a much larger state.
        if len(set(map(type, factors))) < len(factors):
            continue
        ordered = sorted(factors, key=lambda factor: rank[factor.name])
        product = tuple(
            replace(each, free=len(factors) > 1) if isinstance(each, LinearFactor) else each
            for each in ordered
        )
        if product != part and (len(part) == 1 or set(product) & set(part)):
            yield product


def neighbours(
    series: Series,
    parent: Fitted,
    bases: Sequence[BaseKernel],
    restarts: int,
    rng: np.random.Generator,
) -> dict[str, list[Candidate]]:
    """Return starting points for each kernel that adds, changes or drops one term, by its name."""
    current, parts = parent.candidate, parent.candidate.parts
    cycles = peaks(series, parent.residuals)
    # Whatever a new term explains is now in the noise, or in the smallest term.
    smallest = min((part.log_amplitude for part in parts), default=0.0)
    found: dict[str, list[Candidate]] = {}

    def start(
        others: tuple[ScaledProduct, ...], old: ScaledProduct | None, product: Product, attempt: int
    ) -> Candidate:
        kept = dict(zip(old.factors, old.at, strict=True)) if old else {}
        place = 0.85 if old else 0.5
        if attempt:
            # One start in each stretch from short to long, and more of them short.
            place = ((attempt - rng.uniform()) / (restarts - 1)) ** 1.5
        frequency = cycles[attempt % len(cycles)]
        at = tuple(
            kept.get(factor, np.array(factor.start(series, frequency, place))) for factor in product
        )
        low, high = sorted((current.log_sigma, smallest))
        size = (
            old.log_amplitude if old else low + (high - low) * (rng.uniform() if attempt else 0.3)
        )
        if attempt % 2:
            others = tuple(map(_stretched, others))
        return replace(current, parts=(*others, ScaledProduct(product, size, at)))

    def offer(
        others: tuple[ScaledProduct, ...], old: ScaledProduct | None, product: Product
    ) -> None:
        starts = [start(others, old, product, attempt) for attempt in range(restarts)]
        found.setdefault(starts[0].name, starts)

    for base in bases:
        offer(parts, None, (base,))
    for place, part in enumerate(parts):
        others = parts[:place] + parts[place + 1 :]
        for product in _products(part.factors, bases):
            offer(others, part, product)
        without = replace(current, parts=others)
        found.setdefault(without.name, [without])
    return found


def _stretched(part: ScaledProduct) -> ScaledProduct:
    """Lengthen a Matérn term, which may have turned short to mimic what the new term explains."""
    if any(isinstance(factor, PeriodicFactor) for factor in part.factors):
        return part
    pairs = zip(part.factors, part.at, strict=True)
    return part._replace(
        at=tuple(at + np.log(4) if isinstance(factor, MaternFactor) else at for factor, at in pairs)
    )
