"""The jitter in a sampled f, as graphs: what its draws are read back with, and what new f has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmgp.algebra.form import NOISE, KernelTerm, leaves_of
from pmgp.algebra.points import distinct
from pmgp.graphs.evaluator import sources, unknowns
from pmgp.graphs.formula import Formula, Shape
from pmgp.graphs.tensors import as_tensor
from pmgp.graphs.typical import typical
from pmgp.solvers.root import ROUNDING_JITTER, Jitter, can_pool, columns_of, has_weights
from pmgp.structure.structure import Structure

Array = np.ndarray

# The default of earlier versions, which the draws in their traces and saved posteriors hold.
EARLIER_JITTER = Jitter(share=1e-6)
# The name of a constant 0 in every density of f. Set to that share, it gives the earlier density.
EARLIER_SHARE = "pmgp: earlier share of jitter"
# Conditioning on f with `ROUNDING_JITTER` leaves variances of 1e-12 of the prior's, whose digits
# count for nothing. This `Points.slack` keeps the solvers from working to recover them.
SLACK = 1e6


@dataclass(frozen=True)
class _Ties(Formula):
    """For each row, how many are equal to it in these columns."""

    columns: tuple[int, ...]

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [shapes[0][:1]]

    def values(self, *arrays: Array) -> Sequence[Array]:
        X = np.asarray(arrays[0])
        codes = distinct(X[:, list(self.columns)].T, len(X))[0]
        return [np.bincount(codes)[codes].astype(float)]


def jittered_terms(structure: Structure) -> tuple[KernelTerm, ...]:
    return tuple(term for term in structure.form.terms if not has_weights(term))


def has_white_terms(structure: Structure) -> bool:
    return any(white.summand != NOISE for white in structure.whites)


def describe_jitter(structure: Structure, jitter: Jitter) -> str:
    if jitter.variance is not None:
        return f"jitter of {jitter.variance:g}"
    if jitter.share is not None and jittered_terms(structure):
        return f"jitter of {jitter.share:g} of the kernel's variance"
    return f"jitter only at the level of rounding, {ROUNDING_JITTER:g} of the kernel's variance"


def earlier_jitter(structure: Structure, X: Array | TensorVariable) -> TensorVariable:
    """Return zero, as the graph that `EARLIER_SHARE` turns into the earlier default's variance."""
    share = pt.constant(np.zeros(1), EARLIER_SHARE)
    return share * structure.mean_variance(X, jittered_terms(structure))


def noise_given_f(
    structure: Structure, X: Array | TensorVariable, jitter: Jitter
) -> TensorVariable:
    """Return the noise variance with which draws of f stand for observations of the GP."""
    terms = jittered_terms(structure)
    if jitter.variance is not None and (terms or jitter.variance):
        noise = pt.constant(np.full(1, jitter.variance))
    elif not terms:
        noise = ROUNDING_JITTER * structure.mean_variance(X)[None]
    elif jitter.share is not None:
        noise = jitter.share * structure.mean_variance(X, terms)[None]
    else:
        least = ROUNDING_JITTER * structure.mean_variance(X, terms)
        noise = pt.maximum(least, earlier_jitter(structure, X))
    if terms and not has_white_terms(structure):
        inputs = as_tensor("X", X)
        if can_pool(terms, frozenset([0] * len(unknowns([inputs])))):
            # Tied rows share their jitter, so together they say no more than one.
            ties = _Ties(columns_of(leaves_of(terms)))
            if sources([inputs]):
                noise = noise * ties(inputs)
            elif (counts := ties.values(typical(inputs))[0]).max() > 1:
                noise = noise * (counts if np.ptp(counts) else counts[:1])
    return structure.white_variance(X) + noise


def jitter_at_new_inputs(
    structure: Structure, X: Array | TensorVariable, jitter: Jitter
) -> dict[int, TensorVariable]:
    """Return each summand's part of the jitter's variance, (1,). The least is left out."""
    terms = jittered_terms(structure) or structure.form.terms * bool(jitter.variance)
    if jitter.is_least or not jitter.at_new_inputs:
        return {}
    summands = {x.summand: [each for each in terms if each.summand == x.summand] for x in terms}
    if jitter.variance is not None:
        return dict.fromkeys(summands, pt.constant(np.full(1, jitter.variance / len(summands))))
    return {k: jitter.share * structure.mean_variance(X, own)[None] for k, own in summands.items()}
