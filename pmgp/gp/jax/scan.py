"""The state-space recursion as an associative scan, whose depth is log n.

With k(τ) = hᵀA(τ)u, the recursion carries the state's mean m and the covariance S that earlier rows
explain. It is a Kalman filter for a state of covariance −S, with no process noise, whose update has
covariance u with the observation. Once that correlation is taken out, runs of rows join by the rule
of Särkkä and García-Fernández's parallel Kalman filter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pmgp.algebra.transitions import oscillator_entries
from pmgp.solvers.state_space import chain

Array = jax.Array

# Nearer than this to critical damping, an oscillator's gradient cancels.
_CRITICAL = 1e-5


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


def _basis(kind: int, count: int, s: Array, damping: Array) -> list[Array]:
    """Return what `Atom.fill` writes."""
    if kind == chain.ROTATION:
        return [jnp.cos(s), jnp.sin(s), -jnp.sin(s)]
    if kind == chain.OSCILLATOR:
        # With a complex root, the overdamped formula holds on both sides of critical damping.
        root = jnp.sqrt((damping - 1) * (damping + 1) + 0j)
        slow, fall = jnp.exp(s / -(damping + root)), jnp.expm1(-2 * root * s)
        even, odd = (slow * (1 + fall / 2)).real, (slow * fall / (-2 * root)).real
        return list(oscillator_entries(even, odd, damping))
    functions = [jnp.exp(-s) if kind == chain.DECAY else jnp.ones_like(s)]
    for j in range(1, count):
        functions.append(functions[-1] * s / j)
    return functions


def _transitions(layout: chain.Layout, gaps: Array, theta: Array) -> tuple[Array, Array]:
    """Return A for each gap, and whether the parameters are ones that these formulas hold for."""
    functions, sound = [], jnp.array(True)
    for (kind, _, count, length, damping), speed in zip(layout.atoms, layout.speeds, strict=True):
        s = gaps if kind == chain.CONSTANT else gaps * (speed / jnp.abs(theta[length]))
        functions += _basis(kind, count, s, theta[damping])
        if kind == chain.OSCILLATOR:
            sound &= (theta[length] > 0) & (theta[damping] > 0)
            sound &= jnp.abs(theta[damping] - 1) > _CRITICAL
    # A factor of −1 is none, and so finds the ones.
    functions.append(jnp.ones_like(gaps))
    pattern, size = layout.pattern, len(layout.cross)
    entries = [jnp.zeros_like(gaps)] * size**2
    for row, column, factors in zip(pattern.rows, pattern.columns, pattern.factors, strict=True):
        entry = functions[factors[0]]
        for factor in factors[1:]:
            entry = entry * functions[factor]
        entries[row * size + column] = entry
    return jnp.stack(entries, axis=1).reshape(-1, size, size), sound


def deviance(
    layout: chain.Layout, column: int, R: Array, noise: Array, slots: Sequence[Array]
) -> tuple[Array, Array]:
    """Return rᵀK⁻¹r + log det K for each column r, and whether doubles were enough."""
    theta = jnp.concatenate([*(each.ravel() for each in slots[1:]), jnp.ones(1)])
    order = jnp.argsort(slots[0][:, column])
    times, y, noise = slots[0][order, column], R[order, None, :], noise[order, None, None]
    A, sound = _transitions(layout, jnp.diff(times, append=times[-1:]), theta)
    h = layout.pattern.read[:, None]
    u = (theta[np.maximum(layout.scales, -1)] * layout.cross)[:, None]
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
    allowed = layout.pivot_loss * np.finfo(float).eps
    miss_S = A @ (S + cross @ cross.mT / pivots) @ A.mT + after.C
    miss_m = A @ (m + cross @ errors / pivots) - after.b
    sound &= jnp.all(pivots * layout.pivot_loss >= prior)
    sound &= jnp.all(jnp.abs(miss_S) <= allowed * pivots)
    sound &= jnp.all(jnp.abs(miss_m) <= allowed * (jnp.sqrt(pivots) + jnp.abs(errors)))
    return values, sound
