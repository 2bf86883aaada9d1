"""Chooses how many knots each smooth needs, from a rough fit that takes no basis.

Along the ranks of a column, the cosines of a DCT are close to a spline's own eigenfunctions, and
the j-th has a prior variance of a/j⁴. So the amplitude a that fits best, and with it the degrees of
freedom, come from one FFT. The terms take turns on each other's residuals (backfitting).
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import fft

from pmgp.formulas.covariates import Covariates
from pmgp.formulas.parsing import FormulaTerm

Array = np.ndarray

FEWEST_KNOTS = 16
# A basis is enough if the curve spends no more than this share of it.
_SHARE_SPENT = 0.65
_SWEEPS, _MOST_COSINES, _MOST_GROUPS = 4, 2000, 20
_AMPLITUDES = np.geomspace(1e-1, 1e16, 50)[:, None]


def _means_by(codes: Array, values: Array) -> Array:
    return (np.bincount(codes, values) / np.maximum(np.bincount(codes), 1))[codes]


class _Curve:
    """A smooth of some rows, which multiplies `factor`."""

    def __init__(self, x: Array, rows: Array, factor: Array) -> None:
        self.rows = rows[np.argsort(x[rows], kind="stable")]
        self.ties = np.unique(x[self.rows], return_inverse=True)[1]
        self.factor = factor[self.rows] / (np.sqrt(np.mean(factor[self.rows] ** 2)) or 1.0)
        self.fitted, self.edf = np.zeros(len(rows)), 0.0

    def refit(self, left: Array) -> None:
        """Fit the curve to what the others leave, and take it from `left`."""
        noise = np.var(left[self.rows]) + 1e-12
        left[self.rows] += self.fitted
        waves = fft.dct(_means_by(self.ties, left[self.rows] * self.factor), norm="ortho")
        own = waves[1 : min(self.ties[-1] + 1, _MOST_COSINES)]
        variances = 1 + _AMPLITUDES / np.arange(1.0, len(own) + 1) ** 4
        best = np.argmin(np.sum(np.log(variances) + own**2 / noise / variances, axis=1))
        kept = 1 - 1 / variances[best]
        waves[1:] *= np.pad(kept, (0, len(waves) - 1 - len(kept)))
        # A varying coefficient takes a short step, since large factors would overshoot.
        factor = self.factor / np.maximum(self.factor**2, 1)
        self.fitted, self.edf = factor * fft.idct(waves, norm="ortho"), kept.sum()
        left[self.rows] -= self.fitted


def _curves(term: FormulaTerm, covariates: Covariates, seen: Array) -> Iterator[_Curve]:
    codes, factor = np.zeros(seen.sum(), int), np.ones(seen.sum())
    if term.kind == "s" and term.by is not None:
        if covariates.has_labels(term.by):
            codes = pd.factorize(covariates.frame[term.by][seen])[0]
        else:
            factor = covariates.numbers(term.by)[seen]
    for name in (x for x in term.columns if term.kind != "product" or not covariates.has_labels(x)):
        x = covariates.positions(term, name)[seen]
        for code in np.argsort(-np.bincount(codes), kind="stable")[:_MOST_GROUPS]:
            yield _Curve(x, np.flatnonzero(codes == code), factor)


def knots_wanted(
    terms: list[FormulaTerm], covariates: Covariates, rough_f: Array, seen: Array
) -> dict[FormulaTerm, int]:
    """Return the number for each `s` or `te` that has no k. `rough_f` is at the rows `seen`."""
    if not (open_ended := [x for x in terms if x.kind in ("s", "te") and x.k is None]):
        return {}
    terms = [each for each in terms if each.kind != "offset"]
    curves = {each: list(_curves(each, covariates, seen)) for each in terms}
    labels = dict.fromkeys(
        name
        for term in terms
        for name in term.reads
        if covariates.has_labels(name) or (name == term.by and term.kind != "s")
    )
    groups = [pd.factorize(covariates.frame[name][seen])[0] for name in labels]
    left = (rough_f - rough_f.mean()) / (rough_f.std() or 1.0)
    for _ in range(_SWEEPS):
        # Small groups would take up the noise, and the curves with it.
        for codes in (each for each in groups if 10 * each.max() < len(each)):
            left -= _means_by(codes, left)
        for curve in (x for own in curves.values() for x in own):
            curve.refit(left)
    return {
        term: math.ceil((2 + max(curve.edf for curve in curves[term])) / _SHARE_SPENT)
        for term in open_ended
    }
