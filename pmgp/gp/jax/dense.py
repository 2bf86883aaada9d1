"""The dense solver in JAX. As on the host, nothing differentiates through the factor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular

from pmgp.algebra.atoms import matern_weights
from pmgp.algebra.form import Form, Kind, Leaf, leaves_of
from pmgp.solvers.seam import DOUBLE_LOSS

Array = jax.Array

_RADIAL = (Kind.MATERN, Kind.EXP_QUAD, Kind.RAT_QUAD, Kind.COSINE, Kind.PERIODIC)
KINDS = (*_RADIAL, Kind.FEATURES, Kind.GROUP, Kind.OPAQUE)


def _square_distances(leaf: Leaf, columns: Array, slots: Sequence[Array]) -> Any:
    def parameter(place: int, column: int) -> Array:
        values = slots[leaf.parameters[place]].ravel()
        return values[0 if values.size == 1 else column if leaf.component < 0 else leaf.component]

    total: Any = 0.0
    for column, inputs in enumerate(columns):
        lags = inputs[:, None] - inputs
        if leaf.kind is Kind.PERIODIC:
            period = parameter(1, column)
            lags = jnp.sin(jnp.fmod(lags, period) * (math.pi / period))
        total += (lags / parameter(0, column)) ** 2
    return total


def _matrix(leaf: Leaf, slots: Sequence[Array]) -> Array:
    if leaf.kind is Kind.OPAQUE:
        return slots[leaf.slot]
    inputs = slots[leaf.slot] if leaf.slot else slots[0][:, list(leaf.columns)]
    if leaf.kind is Kind.FEATURES:
        return inputs @ inputs.T
    if leaf.kind is Kind.GROUP:
        return (inputs[:, :1] == inputs[:, 0]).astype(inputs.dtype)
    q = _square_distances(leaf, inputs.T, slots)
    if leaf.kind in (Kind.EXP_QUAD, Kind.PERIODIC):
        return jnp.exp(-0.5 * q)
    if leaf.kind is Kind.RAT_QUAD:
        alpha = slots[leaf.parameters[1]].reshape(())
        return jnp.exp(-jnp.where(alpha > 0, alpha, jnp.nan) * jnp.log1p(q / (2 * alpha)))
    # The root's slope is infinite at distance zero, where no parameter moves the distance.
    r = jnp.where(q == 0, 0.0, jnp.sqrt(jnp.where(q == 0, 1.0, q)))
    if leaf.kind is Kind.COSINE:
        return jnp.cos(2 * math.pi * r)
    s = math.sqrt(2 * leaf.order - 1) * r
    weights = enumerate(matern_weights(leaf.order))
    return jnp.exp(-s) * sum(float(u / math.factorial(j)) * s**j for j, u in weights)


def _factor(K: Array, R: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    factor = jnp.linalg.cholesky(K)
    white, pivots = solve_triangular(factor, R, lower=True), jnp.diag(factor) ** 2
    return ((white**2).sum(axis=0) + jnp.log(pivots).sum(), pivots), (factor, white)


def _pull(kept: tuple[Array, Array], cotangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (factor, white), weights = kept, cotangents[0]
    solved = solve_triangular(factor, white, lower=True, trans="T")
    inverse = cho_solve((factor, True), jnp.eye(len(factor)))
    return weights.sum() * inverse - (solved * weights) @ solved.T, 2 * solved * weights


@jax.custom_vjp
def _deviance_and_pivots(K: Array, R: Array) -> tuple[Array, Array]:
    """The pivots are for checks alone, and have no gradient."""
    return _factor(K, R)[0]


_deviance_and_pivots.defvjp(_factor, _pull)


def deviance(form: Form, R: Array, noise: Array, slots: Sequence[Array]) -> tuple[Array, Array]:
    """Return rᵀK⁻¹r + log det K for each column r, and whether every pivot keeps enough digits."""
    matrices = {leaf: _matrix(leaf, slots) for leaf in leaves_of(form.terms)}
    K = jnp.diag(noise)
    for term in form.terms:
        scale = 1.0 if term.scale < 0 else slots[term.scale]
        K += scale * math.prod(matrices[leaf] for leaf in term.leaves)  # type: ignore[misc]
    values, pivots = _deviance_and_pivots(K, R)
    return values, jnp.all(pivots * DOUBLE_LOSS > jnp.diag(K))
