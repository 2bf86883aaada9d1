"""A table of the model's terms: their sizes, lengths, degrees of freedom and shares of variance."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmgp.algebra.form import NOISE
from pmgp.binding.functions import mean_at
from pmgp.conditioning.centring import row_weights
from pmgp.conditioning.conditioned import Conditioned
from pmgp.conditioning.degrees_of_freedom import DegreesOfFreedom
from pmgp.conditioning.jobs import ArrayJob
from pmgp.conditioning.products import rows_as_new_points
from pmgp.data.aliases import Seed
from pmgp.graphs.evaluator import Evaluator
from pmgp.graphs.tensors import as_tensor
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit, PerDraw
from pmgp.posterior.predict.summaries import Query, generator
from pmgp.posterior.quantity import Quantity
from pmgp.posterior.terms import slopes
from pmgp.posterior.terms.parts import columns_of, named_parts, parts_within
from pmgp.solvers.observations import EvidenceInputs
from pmgp.solvers.seam import BLOCK_ENTRIES

Array = np.ndarray

_ORDER = "slope", "amplitude", "lengthscale", "period", "edf", "share"
_EDF_DRAWS = 50


def _each_draw(fit: Fit, graphs: list[TensorVariable]) -> list[Array]:
    """Return each graph's values, with a row for each draw or one for all."""
    values = Evaluator(graphs, fit.draws.fixed, fit.draws.drawn)
    found = [values(draw) for draw in range(fit.draws.count if values.varying else 1)]
    return [np.array(each) for each in zip(*found, strict=True)]


def lengths(fit: Fit, part: Quantity) -> dict[str, tuple[int, Array]]:
    """Return the column and the draws of each of a part's lengthscales and periods, by name."""
    structure, columns = fit.regression.exact or fit.structure, fit.regression.encoding.columns
    own = [each for summand in sorted(part.summands) for each in structure.lengths[summand]]
    values = _each_draw(fit, [as_tensor(each.kind, each.value).ravel() for each in own])
    found: list[tuple[str, int, Array, bool]] = []
    for (kind, _, places), draws in zip(own, values, strict=True):
        for place, each in zip(places, np.abs(draws.T), strict=False):
            shared = draws.shape[1] < len(places)
            if not any(x[:2] == (kind, place) and np.array_equal(x[2], each) for x in found):
                found.append((kind, place, each, shared))
    named: dict[str, tuple[int, Array]] = {}
    for kind, place, each, shared in found:
        apart = not shared and len({x[1] for x in found if x[0] == kind}) > 1
        stem = f"{kind}[{columns[place].name}]" if apart else kind
        number = 1 + sum(name.split(" #")[0] == stem for name in named)
        named[stem if number == 1 else f"{stem} #{number}"] = place, each
    return named


def _variance(fit: Fit, summands: frozenset[int]) -> TensorVariable:
    """Return the graph of the summands' prior variance, averaged over the observed rows."""
    structure, X, seen = fit.structure, fit.regression.X, ~np.isnan(fit.observed)
    total = structure.variance(X, X, summands) + structure.white_variance(X, X, summands)
    if total.type.shape == (1,):
        return total[0]
    rows = np.flatnonzero(seen.any(axis=0))
    return pt.broadcast_to(total, (fit.n,))[rows] @ np.mean(seen.T / seen.sum(axis=1), axis=1)[rows]


class _AtTheData:
    """For one hyperparameter draw: each part's degrees of freedom, and draws of its size."""

    def __init__(self, fit: Fit, parts: list[Quantity]) -> None:
        structure, X, self.parts = fit.structure, fit.regression.X, parts
        self.selections = [part.selection(structure) for part in parts]
        self.freedom = DegreesOfFreedom(fit.planner)
        # White terms and the noise are not drawn: they count by their variances.
        graphs = [structure.white_variance(X, X, part.summands) for part in parts]
        graphs += [mean_at(part.means, X) for part in parts] + [_variance(fit, frozenset([NOISE]))]
        self.values = Evaluator(graphs, fit.draws.fixed, fit.draws.drawn)

    def __call__(
        self, conditioned: Conditioned, values: list[Array], count: int, rng: np.random.Generator
    ) -> list[Array]:
        """Return each part's and the noise's variance, and Student's factor, for each curve."""
        *values, noise = values
        whites, means = values[: len(self.parts)], values[len(self.parts) :]
        weights, (factor, df) = row_weights(conditioned), conditioned.scale
        if conditioned.observations.scale_prior.size:
            factor = factor * df / rng.chisquare(df, (count, len(df)))
        factor = np.broadcast_to(factor, (count, conditioned.k)).mean(axis=1)
        rows = rows_as_new_points(conditioned.observations.points)
        curves = conditioned.draw(rows, self.selections, [], count, rng)
        variances = []
        for curve, white, mean in zip(curves, whites, means, strict=True):
            curve = np.where(weights > 0, curve + mean, 0.0)
            curve = curve - np.sum(curve * weights, axis=-1, keepdims=True)
            rough = factor * np.sum(np.where(weights > 0, weights * white, 0.0))
            variances.append((np.sum(curve**2 * weights, axis=(1, 2)) + rough) / conditioned.k)
        return [*variances, factor * noise, factor]

    def edf(self, conditioned: Conditioned, values: list[Array]) -> list[Array]:
        """Return each part's effective degrees of freedom, and those that are left to the noise."""
        traces, precisions = self.freedom(conditioned)
        own = [
            sum(traces[i] for i in selection)
            + np.where(precisions != 0, white * precisions, 0).sum()
            for selection, white in zip(self.selections, values, strict=False)
        ]
        return [*own, conditioned.evidence_terms()[2].mean() - sum(own)]

    def edf_at_f(
        self, fit: Fit, weights: Callable[[int], Array] | None, _: Conditioned, draw: int
    ) -> list[Array]:
        """Return the degrees of freedom for the likelihood's curvature at a draw of f, or NaN."""
        if weights is None:
            return [np.array(np.nan)] * (len(self.parts) + 1)
        inputs, own = EvidenceInputs.of(fit.data(draw)), weights(draw)
        y, noise = np.where(own > 0, inputs.y, np.nan), 1 / np.where(own > 0, own, 1.0)
        conditioned = fit.conditioned_on(inputs._replace(y=y, noise=noise + inputs.noise).flat())
        return self.edf(conditioned, self.values(draw))


def _slopes(
    fit: Fit, parts: Mapping[str, Quantity], prob: float, execution: Execution
) -> Iterator[tuple[str, list[float]]]:
    """Yield the mean and the interval of the slope of each part that is only that."""
    for name, part in parts.items():
        columns = slopes.linear_columns(fit, part)
        if columns and columns == columns_of(fit.regression, part) and fit.k == 1:
            slope = slopes.coefficient(fit, part, columns, 1)
            query = Query(fit, [slope], fit.inputs[:1], execution=execution)
            yield name, [each.item() for each in query.band(prob)]


def _drawn(
    fit: Fit, parts: list[Quantity], count: int, seed: Seed, execution: Execution
) -> tuple[Array, Array, Array, Array]:
    """Return the parts' and the noise's edf and variances; each curve's factor and draw."""
    counts = np.array(fit.draws.spread(-(-count // len(fit.draws.chains))))
    most = max(BLOCK_ENTRIES // ((len(parts) + 1) * fit.k * fit.n), 1)
    root = int(generator(seed).integers(2**63))
    tasks = [
        (draw, min(most, own - done), (root, draw, done))
        for draw, own in enumerate(counts.tolist())
        for done in range(0, own, most)
    ]
    work, entries = _AtTheData(fit, parts), max(tasks[0][1] * len(parts) * fit.k * fit.n, 1)
    with execution.showing() as shown:
        found = fit.map(ArrayJob(work, [work.values]), tasks, shown.part(0.7), entries)
        *variances, factors = map(np.concatenate, zip(*found, strict=True))
        used = [(draw,) for draw in np.flatnonzero(counts).tolist()]
        job: PerDraw[Sequence[Array]] = ArrayJob(work.edf, [work.values])
        if fit.regression.observation.f is not None:
            # Given f itself, the edf would always be n. Each solve is new, so a few draws serve.
            weights = fit.regression.observation.row_weights(fit.regression, fit.draws)
            job, used = partial(work.edf_at_f, fit, weights), used[:: len(used) // _EDF_DRAWS + 1]
        edf = list(fit.map(job, used, shown.part(0.3), fit.n))
    return (
        np.transpose(edf),
        np.array(variances),
        factors,
        np.repeat(np.arange(len(counts)), counts),
    )


def table(
    fit: Fit, within: Quantity, prob: float, count: int, seed: Seed, execution: Execution
) -> pd.DataFrame:
    fit.require_data("A summary")
    parts = named_parts(fit.regression)
    edf, variances, scales, picks = _drawn(fit, [*parts.values()], count, seed, execution)
    noise = "sigma" if "noise" in parts else "noise"
    parts[noise] = Quantity(frozenset([NOISE]), ())
    priors = _each_draw(fit, [_variance(fit, part.summands) for part in parts.values()])
    shown, rows, units = {*parts_within(fit.regression, within), noise}, {}, {}
    if not fit.regression.observation.noise_is_additive:
        # A likelihood's noise is not on the scale of f.
        shown.remove(noise)
        variances[-1] = 0.0
    for place, (name, part) in enumerate(parts.items()):
        if name not in shown:
            continue
        own, prior = lengths(fit, part), priors[place]
        rows[name] = {"share": variances[place] / variances.sum(axis=0)}
        if part.summands:
            prior = prior[picks % len(prior)] * scales if fit.first.scale_prior.size else prior
            rows[name] |= {"amplitude": np.sqrt(np.abs(prior)), "edf": edf[place]}
        rows[name] |= {label: draws for label, (_, draws) in own.items()}
        columns = (fit.regression.encoding.columns[column] for column, _ in own.values())
        unit = next((x.unit for x in columns if x.kind in ("dates", "durations")), "")
        units[name] = str(unit).removesuffix(" 00:00:00").removeprefix("0 days ")
    ends = (1 - prob) / 2, (1 + prob) / 2
    intervals = {
        name: {label: [np.mean(draws), *np.quantile(draws, ends)] for label, draws in row.items()}
        for name, row in rows.items()
    }
    for name, interval in _slopes(fit, {x: parts[x] for x in rows if x != noise}, prob, execution):
        intervals[name]["slope"] = interval
    return _as_frame(intervals, units, prob)


def _as_frame(
    rows: Mapping[str, Mapping[str, list[float]]], units: Any, prob: float
) -> pd.DataFrame:
    labels = list(dict.fromkeys(label for row in rows.values() for label in row))
    labels.sort(key=lambda label: [label.startswith(kind) for kind in _ORDER].index(True))

    frame = pd.DataFrame(
        [[x for label in labels for x in row.get(label, [np.nan] * 3)] for row in rows.values()],
        pd.Index(list(rows), name="term"),
        pd.MultiIndex.from_product([labels, ["mean", "lower", "upper"]]),
    )
    if any(units.values()):
        frame["time_unit", ""] = pd.Series(units)
    frame.attrs["prob"] = prob
    return frame
