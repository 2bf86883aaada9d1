"""Some quantities at one block of new inputs, for one draw at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pmgp.posterior.fit import Fit
from pmgp.posterior.mixture import standard_variance
from pmgp.posterior.quantity import Quantity, slopes_at, white_at
from pmgp.posterior.regression import mean_at
from pmgp.solvers import Conditioned, Points, Target
from pmgp.structure import NOISE
from pmgp.structure.graphs import Evaluator, unknowns

Array = np.ndarray


class Moments(NamedTuple):
    mean: Array  # (k, m)
    spread: Array  # (k, m) or (k, m, m): the covariance, or Student's squared scale
    df: Array  # (k,)

    @property
    def covariance(self) -> Array:
        return (self.spread.T * standard_variance(self.df)).T


class NewNoise:
    """The sd that the user gave for the noise at the new points."""

    def __init__(self, fit: Fit, sd: Any, count: int) -> None:
        # Unlike the GP's own data, any pm.Data in it is read as it stands now.
        values = {each: value for each, value in fit.draws.fixed.items() if each.owner is not None}
        if missing := unknowns([sd], values | dict(fit.draws.drawn)):
            raise ValueError(
                f"sigma_new depends on {missing[0]}, which the GP does not. Pass numbers."
            )
        self.sd, self.count = Evaluator([sd], values, fit.draws.drawn), count
        if (size := len(self.sd(0)[0])) not in (1, count):
            raise ValueError(
                f"Xnew has {count} rows but sigma_new has {size} values. Pass one for each."
            )

    def variance(self, draw: int, rows: slice) -> Array:
        return np.broadcast_to(self.sd(draw)[0], self.count)[rows] ** 2


class NewPoints:
    """The quantities share their derivative, settings and new groups.

    `joint` asks for what covariances and draws need: opaque kernels between the new points.
    """

    def __init__(
        self,
        fit: Fit,
        quantities: Sequence[Quantity],
        X: Array,
        joint: bool,
        noise: NewNoise | None = None,
        rows: slice = slice(None),
    ) -> None:
        regression, structure = fit.regression, fit.structure
        self.quantities, self.shared, self.noise, self.rows = quantities, quantities[0], noise, rows
        self.selections = [quantity.selection(structure) for quantity in quantities]
        self.roles, self.contrast = structure.form.roles, len(self.shared.settings) > 1
        X = self.shared.stack(X[rows])
        self.size = len(X)
        slots = structure.slots(X, regression.X, diag=not (joint or self.contrast))
        graphs: dict[Any, Any] = {("slot", slot): graph for slot, graph in enumerate(slots)}
        for quantity in quantities:
            graphs |= {("slot", slot): graph[rows] for slot, graph in quantity.rows.items()}
        graphs |= {
            ("cross", slot): each for slot, each in structure.crosses(regression.X, X).items()
        }
        chosen = frozenset().union(*(quantity.summands for quantity in quantities))
        for summand in sorted(chosen & {white.summand for white in structure.whites}):
            if summand != NOISE or noise is None:
                graphs["white", summand] = white_at(regression, X, summand)
        fixed, drawn = dict(fit.draws.fixed), dict(fit.draws.drawn)
        if self.shared.order:
            graphs |= slopes_at(regression, quantities, X)
            fixed[graphs.pop("at")] = X
        else:
            graphs |= {("mean", i): mean_at(each.means, X) for i, each in enumerate(quantities)}
        for variable, values in self.shared.spares(structure).items():
            if len(values) == 1:
                fixed[variable] = values[0]
            else:
                drawn[variable] = values
        self.keys, self.values = list(graphs), Evaluator(list(graphs.values()), fixed, drawn)

    def at(self, draw: int) -> tuple[Points, list[Array], dict[int, Array]]:
        """Return the points, each quantity's mean function, and each summand's white variance."""
        found: dict[str, dict[int, Array]] = {
            k: {} for k in ("slot", "cross", "slopes", "mean", "white")
        }
        for (kind, number), value in zip(self.keys, self.values(draw), strict=True):
            found[kind][number] = value
        if self.noise is not None:
            variance = self.noise.variance(draw, self.rows)
            found["white"][NOISE] = np.tile(variance, len(self.shared.settings))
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

    def moments(self, conditioned: Conditioned, draw: int, full: bool = False) -> Moments:
        """Return the first quantity's mean and spread."""
        points, means, whites = self.at(draw)
        matrix = full or self.contrast
        target = Target(points, self.selections[0])
        mean, spread = conditioned.predict(target, "full" if matrix else "diagonal")
        variances = np.einsum("kii->ki", spread) if matrix else spread
        for white in whites.values():
            variances += white
        combine, (factor, df) = self.shared.combine, conditioned.scale
        if self.contrast:
            spread = combine(combine(spread), axis=-2)
            spread = spread if full else np.maximum(np.einsum("kii->ki", spread), 0.0)
        return Moments(combine(mean + means[0]), (spread.T * factor).T, df)

    def draws(self, conditioned: Conditioned, draw: int, count: int, seed: Any) -> Array:
        """Return joint draws: (quantities, count, k, m)."""
        points, means, whites = self.at(draw)
        fresh = [
            (variance, [i for i, each in enumerate(self.quantities) if summand in each.summands])
            for summand, variance in whites.items()
        ]
        draws = conditioned.draw(points, self.selections, fresh, count, np.random.default_rng(seed))
        for values, mean in zip(draws, means, strict=True):
            values += mean
        return self.shared.combine(draws)
