"""The distribution of an observation under a likelihood, where its f is a mixture of normals."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np

from pmgp.graphs.evaluator import Evaluator
from pmgp.likelihoods.cavities import Normal, log_predictive
from pmgp.likelihoods.outcome import Outcome
from pmgp.posterior.fit import Fit

Array = np.ndarray

SIMULATED_DRAWS = 10_000
_HELD_ENTRIES = 2**21
# Counts are summed over exactly if their range holds this few, and leaves out this little mass.
_MOST_COUNTS, _NEGLIGIBLE = 2**14, 1e-11
# Probabilities that add up to 1 less closely than this show that their quadrature has failed.
_ROUNDING = 1e-7


class Summary(NamedTuple):
    """Each field has one entry for each row."""

    mean: Array
    sd: Array
    lower: Array
    upper: Array
    crps: Array  # NaN unless y was given


def _summary(values: Array, masses: Array, prob: float, y: Array) -> Array:
    """Return the `Summary` of distributions on sorted `values`, (values, rows), as an array."""
    mean, below = np.sum(masses * values, axis=0), np.cumsum(masses, axis=0)
    ends = [np.argmax(below >= p - 1e-12, axis=0) for p in ((1 - prob) / 2, (1 + prob) / 2)]
    edges = [np.take_along_axis(values, np.broadcast_to(end, (1, len(y))), 0)[0] for end in ends]
    half_spread = np.sum(below[:-1] * (1 - below[:-1]) * np.diff(values, axis=0), axis=0)
    crps = np.sum(masses * abs(values - y), axis=0) - half_spread
    return np.array([mean, np.sqrt(np.sum(masses * (values - mean) ** 2, axis=0)), *edges, crps])


class Predictive:
    """The likelihood at each draw. Its values by row are the data's, or else `columns`."""

    def __init__(self, fit: Fit, outcome: Outcome) -> None:
        self.outcome, self.n, self.columns = outcome, fit.n, list[Evaluator]()
        self._inputs = Evaluator(outcome.inputs, fit.draws.fixed, fit.draws.drawn)
        self._fits_only_the_data = outcome.closes_over_rows(self._inputs(0))

    def inputs(self, draw: int, rows: Array | slice = slice(None)) -> list[Array]:
        inputs, count = self._inputs(draw), len(self.outcome.names)
        columns = [each(draw)[0] for each in self.columns] or inputs[:count]
        return [*(each[rows] for each in columns), *inputs[count:]]

    def simulated(
        self, f: Array, draw_numbers: Array, rows: Array, rng: np.random.Generator
    ) -> Array:
        """Overwrite each draw of f, (draws, rows), with observations given it.

        `draw_numbers` says which draw of the hyperparameters each belongs to.
        """
        varies = any(each.varying for each in (self._inputs, *self.columns))
        starts = np.flatnonzero(np.diff(draw_numbers, prepend=-1)) if varies else np.zeros(1, int)
        for start, curves in zip(starts, np.split(f, starts[1:]), strict=True):
            if not self._fits_only_the_data:
                curves[...] = self.outcome.draw(curves, self.inputs(draw_numbers[start], rows), rng)
                continue
            source = self._padded(rows)
            inputs = self.inputs(draw_numbers[start], rows[source])
            for curve in curves:
                curve[:] = self.outcome.draw(curve[source], inputs, rng)[rows]
        return f

    def summary(
        self,
        means: Array,
        sds: Array,
        draw_numbers: Array,
        rows: Array,
        prob: float,
        rng: np.random.Generator,
        y: Array | None = None,
    ) -> Summary:
        """Summarise one simulated observation for each of the `draw_numbers`, in order.

        `means` and `sds` are those of f, (draws, rows). With one draw, counts are summed exactly.
        """
        y, found = np.full(len(rows), np.nan) if y is None else y, np.empty((5, len(rows)))
        likelihood, step = self.outcome.rows, max(_HELD_ENTRIES // len(draw_numbers), 1)
        is_summed = len(means) == 1 and likelihood.is_discrete and likelihood.checked.is_elementwise
        for some in (slice(start, start + step) for start in range(0, len(rows), step)):
            f = rng.normal(means[draw_numbers, some], sds[draw_numbers, some])
            values = np.sort(self.simulated(f, draw_numbers, rows[some], rng), axis=0)
            found[:, some] = _summary(values, np.full((len(f), 1), 1 / len(f)), prob, y[some])
            if is_summed and not self._fits_only_the_data:
                for i, low, high in zip(range(len(rows))[some], values[0], values[-1], strict=True):
                    if exact := self._masses(rows[i], means[0, i], sds[0, i], low, high):
                        found[:, [i]] = _summary(*exact, prob, y[[i]])
            if self.outcome.tail_index is not None:
                nu = self._least_tail_index(means[:, some], np.unique(draw_numbers), rows[some])
                found[0, some] = np.where(nu > 1, found[0, some], values[len(f) // 2])
                found[1, some] = np.where(nu > 2, found[1, some], np.inf)
        return Summary(*found)

    def _least_tail_index(self, f: Array, draws: Array, rows: Array) -> Array:
        """Return each row's least ν over these draws. A sample has a sd even where ν ≤ 2."""
        assert self.outcome.tail_index is not None
        source, own = self._padded(rows), rows if self._fits_only_the_data else slice(None)
        each = (self.outcome.tail_index(f[x, source], *self.inputs(x, rows[source])) for x in draws)
        return np.broadcast_to(reduce(np.minimum, each), len(source))[own]

    def _padded(self, rows: Array) -> Array:
        """Return places in `rows` to evaluate the likelihood at: n of them, if it must have n."""
        if not self._fits_only_the_data:
            return np.arange(len(rows))
        # The other rows copy the first, as they may have no values.
        source = np.zeros(self.n, int)
        source[rows] = np.arange(len(rows))
        return source

    def _masses(
        self, row: int, mean: float, sd: float, low: float, high: float
    ) -> tuple[Array, Array] | None:
        """Return the counts that a row can have, around these, and their probabilities."""
        likelihood, margin = self.outcome.rows, high - low + 8
        while high - low + margin <= _MOST_COUNTS:
            counts = np.arange(low - margin if low < 0 else max(low - margin, -1), high + margin)
            parameters = likelihood.parameter_values(
                counts, *self.inputs(0, np.full(len(counts), row))
            )
            f = Normal(np.full(len(counts), mean), np.full(len(counts), sd**2))
            with np.errstate(all="ignore"):
                masses = np.nan_to_num(np.exp(log_predictive(likelihood, parameters, f)))
            if masses[[0, -1]].max() * len(counts) < _NEGLIGIBLE:
                is_whole = abs(masses.sum() - 1) < _ROUNDING
                return (counts[:, None], masses[:, None] / masses.sum()) if is_whole else None
            margin *= 3
        return None
