"""The state-space recursion as an associative scan, whose depth is log n.

With k(τ) = hᵀA(τ)u, the recursion carries the state's mean m and the covariance S that earlier rows
explain. It is a Kalman filter for a state of covariance −S, with no process noise, whose update has
covariance u with the observation. Once that correlation is taken out, runs of rows join by the rule
of Särkkä and García-Fernández's parallel Kalman filter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pmgp.algebra.form import Form, leaves_of
from pmgp.algebra.points import Points
from pmgp.errors import Declined
from pmgp.solvers.state_space.model import StateModel, state_size
from pmgp.solvers.state_space.solver import check_applies
from pmgp.solvers.state_space.sweep import NEVER_UNROLL, PIVOT_LOSS

Array = jax.Array


class _Run(NamedTuple):
    """Given the state x before some rows, the state after them is N(F x + b, C).

    The rows' log likelihood is ηᵀx − xᵀJx/2, plus a constant.
    """

    F: Array
    b: Array
    C: Array
    eta: Array
    J: Array


def _join(first: _Run, second: _Run) -> _Run:
    shrink = jnp.linalg.inv(jnp.eye(first.F.shape[-1]) + first.C @ second.J)
    forward, backward = second.F @ shrink, (shrink @ first.F).mT
    return _Run(
        forward @ first.F,
        forward @ (first.b + first.C @ second.eta) + second.b,
        forward @ first.C @ second.F.mT + second.C,
        backward @ (second.eta - second.J @ first.b) + first.eta,
        backward @ second.J @ first.F + first.J,
    )


def model_of(form: Form) -> StateModel | None:
    """Return the state's layout, if it is small and the same at every row."""
    leaves, points = leaves_of(form.terms), Points([], form.roles)
    if not leaves or any(x.slot or x.has_series or not x.is_stationary for x in leaves):
        return None
    try:
        check_applies(form.terms)
    except Declined:
        return None
    size = state_size(form.terms, points, {})
    return StateModel(form.terms, points, {}) if size * (size + 1) <= NEVER_UNROLL else None


def _transitions(model: StateModel, gaps: Array, slots: Sequence[Any]) -> Array:
    """Return A for each gap."""
    functions = []
    for atom in model.basis_of:
        length = 1.0 if atom.slot < 0 else jnp.abs(slots[atom.slot]).reshape(())
        functions += atom.basis_with(jnp, gaps * (atom.speed / length), slots)
    entries: list[Any] = [jnp.zeros_like(gaps)] * model.size**2
    for row, column, factors in zip(model.rows, model.columns, model.factors, strict=True):
        entries[row * model.size + column] = math.prod(functions[f] for f in factors if f >= 0)
    return jnp.stack(entries, axis=1).reshape(-1, model.size, model.size)


def deviance(
    model: StateModel, R: Array, noise: Array, slots: Sequence[Array]
) -> tuple[Array, Array]:
    """Return rᵀK⁻¹r + log det K for each column r, and whether doubles were enough."""
    times = slots[0][:, leaves_of(model.terms)[0].columns[0]]
    order = jnp.argsort(times)
    times, y, noise = times[order], R[order, None, :], noise[order, None, None]
    A = _transitions(model, jnp.diff(times, append=times[-1:]), slots)
    amplitudes = jnp.stack(
        [slots[each.term.scale].reshape(()) / each.divisor for each in model.blocks]
    )
    h, u = model.read[:, None], (amplitudes[model.block_of] * model.cross)[:, None]
    prior = (h * u).sum()
    total, moved = prior + noise, A @ u
    gain = moved / total
    rows = _Run(A - gain @ h.T, gain @ y, -gain @ moved.mT, h @ y / total, h @ h.T / total)
    after = jax.lax.associative_scan(_join, rows)
    m, S = (jnp.pad(each[:-1], ((1, 0), (0, 0), (0, 0))) for each in (after.b, -after.C))
    cross = u - S @ h
    pivots, errors = h.T @ cross + noise, y - h.T @ m
    values = (errors**2 / pivots + jnp.log(pivots)).sum(axis=(0, 1))

    # Joining runs can lose more digits than the recursion does. So each state is compared with one
    # plain step from the last, and may miss by what the recursion itself is allowed to lose.
    allowed = PIVOT_LOSS * np.finfo(float).eps
    miss_S = A @ (S + cross @ cross.mT / pivots) @ A.mT + after.C
    miss_m = A @ (m + cross @ errors / pivots) - after.b
    sound = jnp.all(pivots * PIVOT_LOSS >= prior)
    sound &= jnp.all(jnp.abs(miss_S) <= allowed * pivots)
    sound &= jnp.all(jnp.abs(miss_m) <= allowed * (jnp.sqrt(pivots) + jnp.abs(errors)))
    return values, sound
