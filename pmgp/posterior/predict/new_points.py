"""Some quantities at one block of new inputs, for one draw at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pmgp.algebra.covariance import prior_spread
from pmgp.algebra.form import NOISE
from pmgp.algebra.points import Points, Target
from pmgp.binding.functions import mean_at
from pmgp.conditioning.conditioned import Conditioned
from pmgp.conditioning.level import row_weights
from pmgp.conditioning.products import with_the_data
from pmgp.graphs.evaluator import Evaluator
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict.centre import Centre
from pmgp.posterior.predict.mixture import standard_variance
from pmgp.posterior.predict.noise import NewNoise
from pmgp.posterior.quantity import Quantity, slopes_at, white_at
from pmgp.structure.structure import Structure

Array = np.ndarray


class Moments(NamedTuple):
    mean: Array  # (k, m)
    spread: Array  # (k, m) or (k, m, m): the covariance, or Student's squared scale
    df: Array  # (k,)

    @property
    def covariance(self) -> Array:
        return (self.spread.T * standard_variance(self.df)).T


class AtInputs:
    """A kernel's slots, and the quantities' means and white terms, at new inputs.

    `joint` asks for what covariances and draws need: opaque kernels between the new points. Any
    other `structure` than the fit's is for its prior alone.
    """

    def __init__(
        self,
        fit: Fit,
        structure: Structure,
        quantities: Sequence[Quantity],
        X: Array,
        joint: bool,
        rows: slice = slice(None),
        with_noise: bool = False,
    ) -> None:
        regression, self.shared = fit.regression, quantities[0]
        self.roles, self.size = structure.form.roles, len(X)
        fitted = structure is fit.structure
        with_noise = with_noise or any(NOISE in each.summands for each in quantities)
        blank = regression.functions.blank_slots(with_noise) if fitted else ()
        slots = structure.slots(X, regression.X, not joint, blank)
        graphs: dict[Any, Any] = {("slot", slot): graph for slot, graph in enumerate(slots)}
        for quantity in quantities:
            graphs |= {("slot", slot): graph[rows] for slot, graph in quantity.rows.items()}
        crosses = structure.crosses(regression.X, X, blank) if fitted else {}
        graphs |= {("cross", slot): each for slot, each in crosses.items()}
        chosen = frozenset().union(*(quantity.summands for quantity in quantities))
        for summand in sorted(chosen & {white.summand for white in structure.whites}):
            graphs["white", summand] = white_at(structure, X, regression.X, summand)
        fixed, drawn = dict(fit.draws.fixed), dict(fit.draws.drawn)
        if self.shared.order:
            graphs |= slopes_at(regression, structure, quantities, X)
            fixed[graphs.pop("at")] = X
        else:
            graphs |= {("mean", i): mean_at(each.means, X) for i, each in enumerate(quantities)}
        for variable, values in self.shared.spares(structure).items():
            if len(values) == 1:
                fixed[variable] = values[0]
            else:
                drawn[variable] = values
        self.keys, self.values = list(graphs), Evaluator(list(graphs.values()), fixed, drawn)

    def __call__(self, draw: int) -> tuple[Points, list[Array], dict[int, Array]]:
        """Return the points, each quantity's mean function, and each summand's white variance."""
        found: dict[str, dict[int, Array]] = {
            k: {} for k in ("slot", "cross", "slopes", "mean", "white")
        }
        for (kind, number), value in zip(self.keys, self.values(draw), strict=True):
            found[kind][number] = value
        means = list(found["mean"].values())
        if any(mean.shape[1] not in (1, self.size) for mean in means):
            raise ValueError(
                "mean_func does not give one value for each row of Xnew. Make it a function of X."
            )
        if not all(np.isfinite(mean).all() for mean in means):
            raise ValueError("mean_func gives NaN or infinity at Xnew. Check those inputs.")
        points = Points(
            list(found["slot"].values()),
            self.roles,
            crosses={slot: np.ascontiguousarray(each) for slot, each in found["cross"].items()},
            orders=np.full(self.size, self.shared.order) if self.shared.order else None,
            column=self.shared.column,
            slopes=found["slopes"],
        )
        return points, means, found["white"]


def approximate_parts(fit: Fit, quantities: Sequence[Quantity]) -> list[Quantity]:
    """Return each summand with a named approximation in it, as a quantity of its own."""
    chosen = {summand for each in quantities if not each.rows for summand in each.summands}
    return [
        replace(quantities[0], summands=frozenset([summand]), means=())
        for summand in sorted(chosen & fit.structure.approximate)
    ]


class NewPoints:
    """The quantities share their derivative, settings and new groups."""

    def __init__(
        self,
        fit: Fit,
        quantities: Sequence[Quantity],
        X: Array,
        joint: bool,
        noise: NewNoise | None = None,
        rows: slice = slice(None),
    ) -> None:
        self.quantities, self.shared, self.noise, self.rows = quantities, quantities[0], noise, rows
        self.selections = [quantity.selection(fit.structure) for quantity in quantities]
        self.contrast, X = len(self.shared.settings) > 1, self.shared.stack(X[rows])
        self.size = len(X)
        if noise is not None:
            quantities = [replace(each, summands=each.summands - {NOISE}) for each in quantities]
        self._at = AtInputs(
            fit, fit.structure, quantities, X, joint or self.contrast, rows, noise is not None
        )
        self._centres = [Centre(fit, x) if x.loses_level else None for x in self.quantities]
        self._approximate: dict[int, tuple[Any, Any]] = {}
        if parts := approximate_parts(fit, self.quantities):
            exact: Any = fit.regression.exact
            self._exact_at = AtInputs(fit, exact, parts, X, self.contrast)
            for part in parts:
                self._approximate[min(part.summands)] = part.terms(exact), part.terms(fit.structure)

    def at(self, draw: int) -> tuple[Points, list[Array], dict[int, Array]]:
        points, means, whites = self._at(draw)
        if self.noise is not None:
            whites[NOISE] = np.tile(self.noise.variance(draw, self.rows), len(self.shared.settings))
        return points, means, whites

    def _left_out(self, draw: int, points: Points) -> dict[int, Array]:
        """Return the prior variance that each approximate summand lacks, after any contrast."""
        if not self._approximate:
            return {}
        exact_points, combine = self._exact_at(draw)[0], self.shared.combine
        spread, found = "full" if self.contrast else "diagonal", {}
        for summand, (exact, own) in self._approximate.items():
            gap = prior_spread(exact, exact_points, spread) - prior_spread(own, points, spread)
            gap = np.diag(combine(combine(gap), axis=0)) if self.contrast else gap
            found[summand] = np.maximum(gap, 0.0)
        return found

    def moments(self, conditioned: Conditioned, draw: int, full: bool = False) -> Moments:
        """Return the first quantity's mean and spread."""
        points, means, whites = self.at(draw)
        matrix = full or self.contrast
        target = Target(points, self.selections[0])
        mean, spread = conditioned.predict(target, "full" if matrix else "diagonal")
        if (centre := self._centres[0]) is not None:
            middle, level = centre.at(conditioned, draw)
            mean, spread = mean - middle, level.removed_from(spread, points)
        variances = np.einsum("kii->ki", spread) if matrix else spread
        for white in whites.values():
            variances += white
        combine, (factor, df) = self.shared.combine, conditioned.scale
        if self.contrast:
            spread = combine(combine(spread), axis=-2)
            spread = spread if full else np.maximum(np.einsum("kii->ki", spread), 0.0)
            variances = np.einsum("kii->ki", spread) if full else spread
        for lacking in self._left_out(draw, points).values():
            variances += lacking
        return Moments(combine(mean + means[0]), (spread.T * factor).T, df)

    def mean(self, conditioned: Conditioned, draw: int) -> Array:
        """Return the first quantity's mean alone, which costs less."""
        points, means, _ = self.at(draw)
        mean = conditioned.predict(Target(points, self.selections[0]), "none")[0] + means[0]
        centre = self._centres[0]
        return self.shared.combine(
            mean if centre is None else mean - centre.at(conditioned, draw)[0]
        )

    def draws(self, conditioned: Conditioned, draw: int, count: int, seed: Any) -> Array:
        """Return joint draws: (quantities, count, k, m)."""
        points, means, whites = self.at(draw)
        # What is left out of a contrast enters it once, through the first copy of the points.
        lacking = [
            (summand, np.pad(each, (0, self.size - len(each))))
            for summand, each in self._left_out(draw, points).items()
        ]
        fresh = [
            (variance, [i for i, each in enumerate(self.quantities) if summand in each.summands])
            for summand, variance in (*whites.items(), *lacking)
        ]
        rng = np.random.default_rng(seed)
        if any(self._centres):
            draws = self._centred_draws(conditioned, draw, points, fresh, count, rng)
        else:
            draws = conditioned.draw(points, self.selections, fresh, count, rng)
        for values, mean in zip(draws, means, strict=True):
            values += mean
        return self.shared.combine(draws)

    def _centred_draws(
        self,
        conditioned: Conditioned,
        draw: int,
        points: Points,
        fresh: list[tuple[Array, list[int]]],
        count: int,
        rng: np.random.Generator,
    ) -> Array:
        """Draw at the data rows too, and take each curve's mean there from it."""
        n, both = conditioned.n, with_the_data(conditioned.observations.points, points)
        fresh = [(np.pad(np.broadcast_to(v, self.size), (n, 0)), places) for v, places in fresh]
        noise = frozenset(term.index for term in conditioned.terms if term.summand == NOISE)
        # Correlated noise is drawn afresh, and is no part of the level.
        without = [each - noise for each in self.selections if each & noise]
        found = conditioned.draw(both, [*self.selections, *without], fresh, count, rng)
        levels = np.einsum("qckn,kn->qck", found[..., :n], row_weights(conditioned))[..., None]
        draws, own = found[: len(self.selections), ..., n:], levels[len(without) :]
        for values, level, centre in zip(draws, own, self._centres, strict=True):
            if centre is not None:
                values -= level + centre.of_means(conditioned, draw)
        return draws
