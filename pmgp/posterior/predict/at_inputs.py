"""A kernel's inputs and parameters, mean functions and white noise, at new inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pmgp.algebra.form import NOISE
from pmgp.algebra.points import Points
from pmgp.binding.functions import mean_at
from pmgp.graphs.evaluator import Evaluator
from pmgp.jit.arrays import all_finite, contiguous
from pmgp.posterior.fit import Fit
from pmgp.posterior.quantity import Quantity, slopes_at, white_at
from pmgp.structure.structure import Structure

Array = np.ndarray


class AtInputs:
    """Evaluates, for each draw, all that a prediction at X needs apart from the solver.

    That is the kernel's parameters and features, each quantity's mean function, and each white-
    noise variance. `joint` adds k(X, X) of any kernel that pmgp can only evaluate, for covariances
    and draws. A `structure` other than the fit's serves for prior variances only.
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
        if fitted and not (self.shared.order or self.shared.rows):
            for summand, jitter in regression.observation.white_in_f(regression).items():
                if summand in chosen:
                    graphs["white", summand] = jitter + graphs.get(("white", summand), 0.0)
        fixed, drawn = dict(fit.draws.fixed), dict(fit.draws.drawn)
        if self.shared.order:
            graphs |= slopes_at(regression, structure, quantities, X)
            fixed[graphs.pop("at")] = X
        else:
            graphs |= {("mean", i): mean_at(each.means, X) for i, each in enumerate(quantities)}
        for variable, values in self.shared.new_group_values(structure).items():
            if len(values) == 1:
                fixed[variable] = values[0]
            else:
                drawn[variable] = values
        self.keys, self.values = list(graphs), Evaluator(list(graphs.values()), fixed, drawn)

    def __call__(self, draw: int) -> tuple[Points, list[Array], dict[int, Array]]:
        return self.read(self.values(draw))

    def read(self, values: Sequence[Array]) -> tuple[Points, list[Array], dict[int, Array]]:
        """Return the points, each quantity's mean function, and each summand's white variance."""
        found: dict[str, dict[int, Array]] = {
            k: {} for k in ("slot", "cross", "slopes", "mean", "white")
        }
        for (kind, number), value in zip(self.keys, values, strict=True):
            found[kind][number] = value
        means = list(found["mean"].values())
        if any(mean.shape[1] not in (1, self.size) for mean in means):
            raise ValueError(
                "mean_func does not give one value for each row of Xnew. Make it a function of X."
            )
        if not all(all_finite(mean) for mean in means):
            raise ValueError("mean_func gives NaN or infinity at Xnew. Check those inputs.")
        points = Points(
            list(found["slot"].values()),
            self.roles,
            crosses={slot: contiguous(each) for slot, each in found["cross"].items()},
            orders=np.full(self.size, self.shared.order) if self.shared.order else None,
            column=self.shared.column,
            slopes=found["slopes"],
        )
        return points, means, found["white"]
