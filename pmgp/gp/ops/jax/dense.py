"""The dense solver in JAX. As on the host, nothing differentiates through the factor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular

from pmgp.algebra.form import Form, leaves_of
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Points
from pmgp.errors import Declined
from pmgp.solvers.seam import DOUBLE_LOSS

Array = jax.Array


def _matrix(leaf: Leaf, points: Points) -> Array:
    return leaf.matrix_with(jnp, points.inputs(leaf), points)


def takes(form: Form, slots: Sequence[Array]) -> bool:
    """Whether every leaf has a form in JAX."""
    try:
        for leaf in leaves_of(form.terms):
            jax.eval_shape(lambda *own, leaf=leaf: _matrix(leaf, Points(own, form.roles)), *slots)
    except Declined:
        return False
    return True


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


def deviance(form: Form, R: Array, noise: Array, slots: Sequence[Any]) -> tuple[Array, Array]:
    """Return rᵀK⁻¹r + log det K for each column r, and whether every pivot keeps enough digits."""
    matrices = {leaf: _matrix(leaf, Points(slots, form.roles)) for leaf in leaves_of(form.terms)}
    K = jnp.diag(noise)
    for term in form.terms:
        scale = 1.0 if term.scale < 0 else slots[term.scale]
        K += scale * math.prod(matrices[leaf] for leaf in term.leaves)  # type: ignore[misc]
    values, pivots = _deviance_and_pivots(K, R)
    return values, jnp.all(pivots * DOUBLE_LOSS > jnp.diag(K))
