"""Finds the mode of f by Newton's method, with one solve for each step.

It keeps a, with f = mean + K a, so the prior's log density needs no inverse of K. A step from the
slope g and the weight W at a point e is

    S = 1/W,  R = S (g − a) + (e − f),  Δa = (K + S)⁻¹ R,  Δf = R − S Δa

The first is from the start, and each later one from f itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pmgp.jit.arrays import DOUBLE, all_finite
from pmgp.jit.compiled import Compiled, compiled_sums
from pmgp.jit.control_flow import while_true

Array = np.ndarray

# The scalars of a search. It is FOUND once the error is below its TOLERANCE.
_SD, _TOLERANCE, _LENGTH, _HEIGHT, _ERROR, _TURNS, _SHORTEN, _GO_ON, _FOUND = range(9)
_MOST_TURNS, _SHORTEST = 200, 1e-12
# No row's step is over this many prior sds, so that R − S Δa keeps twelve digits.
_REACH = 1e4
# An error this small is all rounding if a step does not reduce it.
_ROUNDING = 1e-5


class Mode(NamedTuple):
    f: Array
    a: Array
    slope: Array
    weight: Array


class _Trial(NamedTuple):
    f: Array
    a: Array
    value: Array
    slope: Array
    weight: Array


@Compiled
def _sites(f: Array, a: Array, trial: _Trial, scalars: Array, S: Array, R: Array) -> None:
    least, damping = 1e-16 / scalars[_SD] ** 2, 1.0 / (_REACH * scalars[_SD])
    for i in range(f.size):
        left = trial.slope[i] - a[i]
        S[i] = 1.0 / max(abs(trial.weight[i]), damping * abs(left), least)
        R[i] = S[i] * left + (trial.f[i] - f[i])
    scalars[_LENGTH] = 1.0


@Compiled
def _move(f: Array, a: Array, step: Any, scalars: Array, trial: _Trial) -> None:
    (S, R, solved), length = step, scalars[_LENGTH]
    for i in range(f.size):
        trial.f[i] = f[i] + length * (R[i] - S[i] * solved[i])
        trial.a[i] = a[i] + length * solved[i]


@compiled_sums
def _judge(mean: Array, trial: _Trial, scalars: Array) -> None:
    """Take the trial or shorten its step. The error is in each row's posterior sds."""
    height, squares, prior = 0.0, 0.0, 1.0 / scalars[_SD] ** 2
    for i in range(mean.size):
        height += trial.value[i] - 0.5 * trial.a[i] * (trial.f[i] - mean[i])
        squares += (trial.slope[i] - trial.a[i]) ** 2 / (abs(trial.weight[i]) + prior)
    error, before = math.sqrt(squares / mean.size), scalars[_HEIGHT]
    rises = not height < before - 1e-8 * (mean.size + abs(before)) or squares < 1e-6
    is_finite = abs(height) + squares < math.inf
    scalars[_SHORTEN] = not (rises and is_finite) and scalars[_LENGTH] > 0
    if scalars[_SHORTEN]:
        scalars[_LENGTH] *= 0.5 if scalars[_LENGTH] > _SHORTEST else 0.0
        return
    stalls = 0.9 * scalars[_ERROR] < error < _ROUNDING
    scalars[_FOUND] = is_finite and (error < scalars[_TOLERANCE] or stalls)
    stuck = scalars[_LENGTH] == 0 and scalars[_TURNS] > 0
    scalars[_HEIGHT], scalars[_ERROR], scalars[_TURNS] = height, error, scalars[_TURNS] + 1
    scalars[_GO_ON] = is_finite and not (scalars[_FOUND] or stuck or scalars[_TURNS] > _MOST_TURNS)


def find_mode(
    expansion: Callable[[Array], list[Array]],
    solver: Callable[[Array], Callable[[Array, Array], Array]],
    mean: Array,
    start: Array,
    sd: Array,
    tolerance: float,
) -> tuple[Mode, bool]:
    """Return the last point reached, and whether it is the mode.

    `solver` takes the first S, and returns (K + S)⁻¹R as a function of S and R. `sd` is that of
    the prior.
    """
    n = len(start)
    mean, f = (DOUBLE.copy(np.broadcast_to(mean, (n,))) for _ in range(2))
    trial = _Trial(DOUBLE.copy(start), *(DOUBLE.empty(n) for _ in range(4)))
    a, S, R, scalars = DOUBLE.zeros(n), DOUBLE.empty(n), DOUBLE.empty(n), DOUBLE.zeros(9)
    scalars[_SD], scalars[_TOLERANCE], scalars[_ERROR] = sd, tolerance, math.inf
    scalars[_HEIGHT] = expansion(f)[0].sum()

    def expand() -> None:
        for kept, values in zip(trial[2:], expansion(trial.f), strict=True):
            kept[:] = values

    expand()
    _sites(f, a, trial, scalars, S, R)
    if not all_finite(R):
        return Mode(f, a, trial.slope, trial.weight), False
    solve = solver(S)

    def turn() -> Any:
        step = S, R, solve(S, R)

        def attempt() -> Any:
            _move(f, a, step, scalars, trial)
            expand()
            _judge(mean, trial, scalars)
            return scalars[_SHORTEN]

        while_true(attempt)
        f[:], a[:] = trial.f, trial.a
        _sites(f, a, trial, scalars, S, R)
        return scalars[_GO_ON]

    while_true(turn)
    return Mode(f, a, trial.slope, trial.weight), bool(scalars[_FOUND])
