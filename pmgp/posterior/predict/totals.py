"""The posterior of Σ weights · transform(f) over many new rows, for each label."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from pmgp.conditioning.conditioned import Conditioned
from pmgp.conditioning.jobs import ArrayJob
from pmgp.data.aliases import Seed, TableLike
from pmgp.data.labels import (
    common_rows,
    label_array,
    label_index,
    places_of,
    row_labels,
    seen_labels,
)
from pmgp.data.tables import as_array, numbers
from pmgp.posterior import results
from pmgp.posterior.predict import mixture
from pmgp.posterior.predict.new_points import NewPoints
from pmgp.posterior.predict.summaries import Query, generator
from pmgp.posterior.predict.transform import Transform
from pmgp.solvers.memory import require_memory

Array = np.ndarray

# A sum with no transform is exact if its covariances have this few entries: at once, and in all.
_EXACT_ENTRIES, _EXACT_ENTRIES_IN_ALL = 2**23, 2**30
# Under a transform, the mean is found by quadrature if this few normals make up the mixtures.
_MOST_QUADRATURES = 2**21
# By default the curves hold about this many values in all, within these counts.
_VALUES, _FEWEST_CURVES, _MOST_CURVES = 1e8, 1000, 10_000
# Hyperparameter draws are thinned to take about this long, but never to fewer than this.
_SECONDS, _FEWEST_DRAWS = 20.0, 200
_HELD_ENTRIES = 2**23


class Summed(NamedTuple):
    """Each new row's weight, and its place among the `labels` that are along `dim`."""

    weights: Array
    codes: Array
    labels: pd.Index | None
    dim: str

    @classmethod
    def read(
        cls, Xnew: TableLike, shown: Mapping[str, Array], m: int, weights: Any, by: Any
    ) -> Summed:
        dim = by if isinstance(by, str) else getattr(by, "name", None)
        weights, by = (_by_row(*each, Xnew, shown) for each in (("weights", weights), ("by", by)))
        values = numbers("weights", 1.0 if weights is None else weights)
        if values.shape not in ((), (m,)) or not np.isfinite(values).all():
            raise ValueError(
                f"weights must be one finite number, or one for each of the {m:,} rows of Xnew."
            )
        values = np.broadcast_to(values, m)
        if by is None:
            return cls(values, np.zeros(m, np.intp), None, "group")
        by = by if isinstance(by, pd.Series | pd.Index | pd.Categorical) else as_array("by", by)
        if np.shape(by) != (m,) or pd.isna(by).any():
            raise ValueError(
                f"by must name a column of Xnew, or hold a label for each of its {m:,} rows."
            )
        labels = seen_labels(pd.Series(by))
        is_free = isinstance(dim, str) and dim not in ("mean", "sd", "lower", "upper", "replicate")
        return cls(
            values, places_of(label_index(by), labels), labels, str(dim) if is_free else "group"
        )

    def blocks(self, size: float) -> Iterator[tuple[Array, sparse.csr_array]]:
        """Yield the rows of whole labels, about `size` at a time, with weights (labels, rows)."""
        counts, m = np.bincount(self.codes), len(self.codes)
        matrix = sparse.csr_array((self.weights, (self.codes, np.arange(m))))
        starts = np.flatnonzero(np.diff((np.cumsum(counts) - counts) // size, prepend=-1))
        for start, stop in zip(starts, [*starts[1:], len(counts)], strict=True):
            rows = np.flatnonzero((start <= self.codes) & (self.codes < stop))
            yield rows, matrix[start:stop][:, rows]


def _by_row(name: str, values: Any, Xnew: Any, shown: Mapping[str, Array]) -> Any:
    """Return the column that `values` names, which the model need not read, or else `values`."""
    if not isinstance(values, str):
        common_rows({"Xnew": row_labels(Xnew), name: row_labels(values)})
        return values
    own = Xnew if isinstance(Xnew, Mapping) else getattr(Xnew, "columns", ())
    if values in own:
        return Xnew[values]
    if values not in shown:
        names = list(dict.fromkeys([*own, *shown]))
        raise ValueError(
            f"{name} is {values!r}, but Xnew has the columns {names}. Pass one of them."
        )
    return shown[values]


def _weighted(
    points: NewPoints, weights: Array, conditioned: Conditioned, values: list[Array]
) -> tuple[Array, Array, Array]:
    """Return the totals' means and squared scales (k, labels), and their df (k,)."""
    mean, covariance, df = points.moments(conditioned, values, full=True)
    spreads = [np.sum((weights @ each) * weights, axis=1)[None] for each in covariance]
    return mean @ weights.T, np.concatenate(spreads), df


@dataclass(frozen=True)
class Totals:
    """The totals of a query's rows. Each summary is (mean, sd, lower, upper) × k × labels."""

    query: Query
    summed: Summed
    transform: Transform | None
    prob: float

    def dataset(self, draws: int | None, seed: Seed) -> xr.Dataset:
        fit, labels = self.query.fit, self.summed.labels
        attrs: dict[str, Any] = {"prob": float(self.prob), "kind": "analytic"}
        with self.query.execution.showing() as shown:
            own = replace(self, query=replace(self.query, execution=shown))
            if draws is None and self.transform is None and self._is_small:
                found = own._exact()
            else:
                counts = self._curves_by_draw(draws)
                found = own._simulated(counts, generator(seed))
                attrs |= {"kind": "simulated", "draws": int(counts.sum())}
                attrs["hyperparameter_draws"] = int(np.count_nonzero(counts))
        attrs |= {} if self.transform is None else {"transformed": 1}
        named = dict(zip(("mean", "sd", "lower", "upper"), found, strict=True))
        result = results.dataset(fit, {}, attrs, **named)
        if labels is None:
            return result.squeeze("point")
        dim = self.summed.dim
        return result.rename(point=dim).assign_coords({dim: label_array(labels)})

    def _blocks(self, size: float) -> Iterator[tuple[Query, sparse.csr_array]]:
        query = self.query
        # A function that holds values for the rows of X must see them all.
        size = len(query.X) if query.fit.regression.functions.positional else size
        for rows, weights in self.summed.blocks(size):
            share = query.execution.part(len(rows) / len(query.X))
            yield replace(query, X=query.X[rows], execution=share), weights

    @property
    def _is_small(self) -> bool:
        fit, copies = self.query.fit, len(self.query.quantities[0].settings)
        entries = [fit.k * (copies * len(query.X)) ** 2 for query, _ in self._blocks(200)]
        return (
            max(entries) <= _EXACT_ENTRIES
            and fit.draws.count * sum(entries) <= _EXACT_ENTRIES_IN_ALL
        )

    def _exact(self) -> Array:
        """Each draw's total is normal or Student-t, with the variance wᵀΣw."""
        fit, found = self.query.fit, []
        for query, weights in self._blocks(200):
            points = NewPoints(fit, query.quantities, query.X, True)
            job = ArrayJob(partial(_weighted, points, weights.toarray()), [points])
            each = fit.each_draw(job, query.execution, fit.k * points.size**2)
            means, spreads, df = map(np.array, zip(*each, strict=True))
            found.append(mixture.summary(self.prob, means, np.sqrt(spreads.clip(0)), df))
        return np.concatenate(found, axis=-1)

    @property
    def _block_size(self) -> int:
        """Labels are drawn apart where the cost of a joint draw grows faster than its length."""
        fit = self.query.fit
        return _HELD_ENTRIES // 32 if fit.choice.plan.is_linear else max(fit.n, 500)

    def _curves_by_draw(self, asked: int | None) -> Array:
        """Return how many curves each hyperparameter draw makes. Those that make any are alike."""
        fit = self.query.fit
        count, plan = fit.draws.count, fit.choice.plan
        sizes = np.array([fit.n + len(query.X) for query, _ in self._blocks(self._block_size)])
        if asked is None:
            # A draw costs about a third of a gradient on the data and the new rows together.
            seconds = plan.seconds / 3 * np.sum((sizes / fit.n) ** (2.5 if plan.is_dense else 1))
            used = int(min(count, max(_SECONDS / (seconds + 1e-9), _FEWEST_DRAWS)))
            asked = int(np.clip(_VALUES / (fit.k * sizes.sum()), _FEWEST_CURVES, _MOST_CURVES))
        else:
            used = min(count, asked)
        used, counts = min(used, asked), np.zeros(count, int)
        counts[fit.draws.evenly_spaced(used)] = -(-asked // used)
        return counts

    def _simulated(self, counts: Array, rng: np.random.Generator) -> Array:
        fit, found, transform = self.query.fit, [], self.transform
        is_cheap = fit.draws.count * fit.k * len(self.query.X) <= _MOST_QUADRATURES
        # Under Student's t a transform may have no mean, and quadrature refuses it.
        is_exact = (is_cheap and counts.all()) or (transform and fit.first.scale_prior.size)
        for query, weights in self._blocks(self._block_size):
            if is_exact:
                mean = replace(query, execution=query.execution.part(0)).mean(transform)
            shape = int(counts.sum()), fit.k, weights.shape[0]
            require_memory(16.0 * np.prod(shape), "Holding the totals", "Pass fewer draws.")
            totals, done = np.empty(shape), 0
            for [curves] in query.curves(counts.tolist(), rng, _HELD_ENTRIES):
                values = curves if transform is None else transform(curves)
                sums = weights @ values.reshape(-1, values.shape[-1]).T
                totals[done : done + len(curves)] = sums.T.reshape(len(curves), *shape[1:])
                done += len(curves)
            if not np.isfinite(totals).all():
                raise ValueError(
                    "transform gives NaN or infinity for some draws of f, so they have no total. "
                    "Pass a function that is finite for every value of f."
                )
            ends = np.quantile(totals, [(1 - self.prob) / 2, (1 + self.prob) / 2], axis=0)
            mean = (weights @ mean.T).T if is_exact else totals.mean(axis=0)
            found.append([mean, np.sqrt(np.mean((totals - mean) ** 2, axis=0)), *ends])
        return np.concatenate(found, axis=-1)
