"""Each term of a formula as a kernel, scaled so that its prior sds are in the units of f."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.gp.cov import BaseCovariance, Constant, Linear, Matern32

from pmgp.cov import Areas, ByGroup, Features, Fourier, Spline, Term
from pmgp.cov.spline import MOST_KNOTS
from pmgp.formulas.basis_size import FEWEST_KNOTS
from pmgp.formulas.covariates import Covariates
from pmgp.formulas.parsing import AREAS, INTERCEPT, FormulaTerm
from pmgp.formulas.priors import Priors, Value
from pmgp.search.lengthscale import lengthscale_prior

Array = np.ndarray

# The sd of a slope over one sd of its column, or of a label's effect, in large effects.
_WIDE, _WIDE_INTERCEPT = 5.0, 10.0
# The knots along each axis of a tensor product.
_FEWEST_AXIS_KNOTS, _MOST_AXIS_KNOTS, _MOST_GIVEN_AXIS_KNOTS = 7, 20, 50


@dataclass(frozen=True)
class Kernels:
    """Builds each term's kernel, with its priors.

    `scale` is the size of a large effect, and `wanted` has the knots of terms with no k.
    """

    terms: list[FormulaTerm]
    covariates: Covariates
    scale: float
    wanted: Mapping[FormulaTerm, int]
    priors: Priors
    splines: dict[tuple[str, int], BaseCovariance]  # those made so far, by column and size
    edges: Any = None

    def total(self) -> BaseCovariance:
        make = {"product": self._product, "group": self._group, "s": self._smooth}
        make |= {"te": self._tensor, "gp": self._field, AREAS: self._areas}
        summands = [
            Term(kernel, name=term.name)
            for term in self.terms
            for kernel in (make[term.kind](term) if term.kind != "offset" else ())
        ]
        return sum(summands[1:], summands[0])

    def _has(self, kind: str, *columns: str) -> bool:
        """Whether the formula has a term of this kind on just these columns."""
        own = (x for x in self.terms if x.kind == kind and x.by is None and x.period is None)
        return any(set(each.columns) == set(columns) for each in own)

    def _line(self, name: str, is_centred: bool = True) -> BaseCovariance:
        """Return a slope whose variance over the rows is 1."""
        x = self.covariates.numbers(name)
        centre = x.mean() if is_centred else 0.0
        return Term(Linear(1, centre), name) * (1 / np.mean((x - centre) ** 2))

    def _knots(self, term: FormulaTerm, name: str, fewest: int, most: int) -> Array:
        values = np.unique(self.covariates.positions(term, name))
        if len(values) < (needed := term.k or (2 if term.period else 3)):
            raise ValueError(
                f"Column {name!r} of data has {len(values)} distinct value(s)"
                f"{' in a cycle' * bool(term.period)}, and {term.name} needs {needed}. "
                + ("Lower k." if len(values) > 2 else "Use it as a plain term.")
            )
        limit = MOST_KNOTS if term.kind == "s" else _MOST_GIVEN_AXIS_KNOTS
        if needed > limit:
            raise ValueError(f"{term.name} has k={term.k:,}. Pass at most {limit:,}.")
        count = term.k or min(max(self.wanted[term], fewest), len(values), most)
        if term.kind == "s" and count == most < min(self.wanted.get(term, 0), len(values)):
            raise ValueError(
                f"{term.name} needs more than {most:,} knots. Write gp({name}), which has no "
                "basis, or pass k= to accept fewer."
            )
        self.priors.shown[f"{term.name}: knots along {name}"] = str(count)
        return np.quantile(values, np.linspace(0, 1, count))

    def _spline(self, name: str, knots: Array) -> BaseCovariance:
        """Return a spline whose variance over the rows is 1."""
        if (key := (name, len(knots))) not in self.splines:
            spline, x = Spline(1, knots), np.sort(self.covariates.numbers(name))
            variance = spline.mean_variance(x[:: len(x) // 2000 + 1])
            self.splines[key] = Term(spline, name) * (1 / variance)
        return self.splines[key]

    def _wide(self, term: FormulaTerm, what: str = "sd") -> Value:
        return self.priors.fixed(f"{term.name}_{what}", _WIDE * self.scale) ** 2

    def _amplitude(self, term: FormulaTerm, what: str = "sd") -> Value:
        return self.priors.amplitude(f"{term.name}_{what}", self.scale) ** 2

    def _product(self, term: FormulaTerm) -> list[BaseCovariance]:
        if term == INTERCEPT:
            return [Constant(self.priors.fixed("Intercept_sd", _WIDE_INTERCEPT * self.scale) ** 2)]
        labels = [name for name in term.columns if self.covariates.has_labels(name)]
        lines, variance = [], 1.0
        for name in (x for x in term.columns if x not in labels):
            # Centring changes only what the term without this column can take up.
            rest, x = set(term.columns) - {name}, self.covariates.numbers(name)
            centre = x.mean() if self._has("product", *rest) else 0.0
            lines.append(Term(Linear(1, centre), name))
            variance *= np.mean((x - centre) ** 2)
        sd = self.priors.fixed(f"{term.name}_sd", _WIDE * self.scale / math.sqrt(variance))
        kernel = math.prod(lines[1:], start=lines[0] * sd**2) if lines else Constant(sd**2)
        for name in labels:
            kernel = ByGroup(kernel, name)
        return [kernel]

    def _group(self, term: FormulaTerm) -> list[BaseCovariance]:
        assert term.by is not None
        if not term.columns:
            sd = self.priors.spread(f"{term.name}_sd", self.scale)
            return [ByGroup(Constant(sd**2), term.by)]
        names = ["Intercept"] * term.has_level + list(term.columns)
        sizes = [1.0] * term.has_level + [self.covariates.numbers(x).std() for x in term.columns]
        rows = [[1.0] for _ in names]
        # Each is the correlation of two effects, given those before both.
        for i, j in combinations(range(len(names)), 2):
            pair = f"_{names[i]}_{names[j]}" * (len(names) > 2)
            rho = self.priors.random(f"{term.name}_corr{pair}", pm.Uniform, lower=-1, upper=1)
            rows[j][-1:] = [rows[j][-1] * rho, rows[j][-1] * pt.sqrt(1 - rho**2)]
        factor = [
            self.priors.spread(f"{term.name}_{name}_sd", self.scale / size)
            * pt.stack(row + [0.0] * (len(names) - len(row)))
            for name, size, row in zip(names, sizes, rows, strict=True)
        ]
        if term.has_level:
            # The priors are for the level at the columns' means, which no change of origin moves.
            means = [self.covariates.numbers(name).mean() for name in term.columns]
            factor[0] -= sum(mean * row for mean, row in zip(means, factor[1:], strict=True))
        slopes = Features(
            len(term.columns), None, names=names, chol=pt.stack(factor), intercept=term.has_level
        )
        return [ByGroup(Term(slopes, term.columns), term.by)]

    def _smooth(self, term: FormulaTerm) -> list[BaseCovariance]:
        [name] = term.columns
        knots = self._knots(term, name, FEWEST_KNOTS, MOST_KNOTS)
        if term.period is None:
            parts = [self._spline(name, knots) * self._amplitude(term)]
            if term.by is not None or not self._has("product", name):
                parts.append(self._line(name) * self._wide(term, "line_sd"))
        else:
            # These variances make the penalty ∫ f″² over a cycle.
            variances = np.arange(1.0, len(knots) // 2 + 1) ** -4
            period, variances = self.covariates.period(term), variances / variances.sum()
            cycle = Fourier(1, period, len(variances), variances)
            parts = [Term(cycle, name) * self._amplitude(term)]
        if term.by is None:
            return parts
        is_grouped = self.covariates.has_labels(term.by)
        has_level = self._has("product", term.by) or any(
            x.kind == "group" and x.by == term.by and x.has_level for x in self.terms
        )
        if not (is_grouped and has_level):
            parts.append(Constant(self._wide(term, "level_sd")))
        if is_grouped:
            return [ByGroup(each, term.by) for each in parts]
        return [self._line(term.by, is_centred=False) * each for each in parts]

    def _tensor(self, term: FormulaTerm) -> list[BaseCovariance]:
        """Return the products of each column's constant, line and spline that no other term has."""
        knots = (self._knots(term, x, _FEWEST_AXIS_KNOTS, _MOST_AXIS_KNOTS) for x in term.columns)
        splines = list(map(self._spline, term.columns, knots))
        lines, wide = list(map(self._line, term.columns)), self._wide(term, "line_sd")
        parts = [splines[0] * splines[1] * self._amplitude(term), lines[0] * lines[1] * wide]
        for name, spline, line, other in zip(
            term.columns, splines, lines, lines[::-1], strict=True
        ):
            variance = self._amplitude(term, f"{name}_sd")
            parts.append(spline * other * variance)
            if not self._has("s", name):
                parts += [spline * variance, *[line * wide] * (not self._has("product", name))]
        return parts

    def _areas(self, term: FormulaTerm) -> list[BaseCovariance]:
        [name] = term.columns
        edges = self.edges.get(name) if isinstance(self.edges, Mapping) else self.edges
        if edges is None:
            raise ValueError(f"{term.name} needs the pairs of labels that touch. Pass edges=.")
        sd = self.priors.spread(f"{term.name}_sd", self.scale)
        share = self.priors.random(f"{term.name}_share", pm.Beta, alpha=1, beta=1)
        return [Areas(edges, name, share) * sd**2]

    def _field(self, term: FormulaTerm) -> list[BaseCovariance]:
        if term.by is not None and self.covariates.frame[term.by].is_unique:
            raise ValueError(f"{term.name} has one row for each label. Give by= a group column.")
        for name in term.columns:
            self.covariates.numbers(name)
        prior = lengthscale_prior(
            self.covariates.frame[list(term.columns)], time_unit=self.covariates.unit
        )
        lengths = [
            self.priors.random(f"{term.name}_{name}_ls", pm.InverseGamma, alpha=alpha, beta=beta)
            for name, alpha, beta in zip(
                term.columns,
                np.atleast_1d(prior["alpha"]),
                np.atleast_1d(prior["beta"]),
                strict=True,
            )
        ]
        field = Matern32(len(lengths), pt.stack(lengths) if lengths[1:] else lengths[0])
        kernel = Term(field, term.columns) * self.priors.spread(f"{term.name}_sd", self.scale) ** 2
        return [kernel if term.by is None else ByGroup(kernel, term.by)]
