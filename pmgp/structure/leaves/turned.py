"""A stationary leaf on two columns, with its axes turned by an angle."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pmgp.algebra.leaf import Evaluated, Leaf
from pmgp.algebra.pairs import PairList
from pmgp.algebra.points import Gradient, Points
from pmgp.jit.arrays import contiguous

Array = np.ndarray


@dataclass(frozen=True)
class Turned(Leaf):
    """`inner` on the coordinates (x, y) @ `rotation`, which it reads as columns 0 and 1 of slot 0.

    Its parameters are those of `inner`, then the angle. Its own inputs are not turned, so they stay
    fixed while the angle moves, and it is a function of their lags like any stationary leaf.
    """

    inner: Leaf = field(kw_only=True)

    is_stationary = True
    __hash__ = Leaf.__hash__

    @classmethod
    def of(cls, inner: Leaf, columns: tuple[int, ...], slot: int, angle: int) -> Turned:
        name = f"Rotated {inner.name}"
        return cls(name, columns, slot, (*inner.parameters, angle), width=2, inner=inner)

    def __post_init__(self) -> None:
        inner = self.inner
        # These are constants of each other kind of leaf.
        vars(self).update(
            parameter_names=(*inner.parameter_names, "angle"),
            by_column=inner.by_column,
            may_be_zero=(*inner.may_be_zero, "angle"),
            is_invertible=inner.is_invertible and inner.width == 2,
            can_extend=inner.can_extend,
            effort=inner.effort + 0.3,
        )

    @property
    def is_always_valid(self) -> bool:
        return self.inner.is_always_valid

    def rotation(self, points: Points) -> Array:
        """Return the matrix (2, 2) whose columns are the directions of the two turned axes."""
        angle = points.values[self.parameters[-1]].reshape(())
        return np.cos(angle) * np.eye(2) + np.sin(angle) * np.array([[0.0, -1.0], [1.0, 0.0]])

    def _turned(self, points: Points, right: Points) -> Points:
        """Return the points as `inner` sees them, turned about the first of the right-hand ones.

        That keeps the differences of inputs that are far from zero.
        """
        key = self, "turned", right.is_extended
        kept, turned = points.memo.get(key, (None, None))
        if kept is not right.values:
            lags = right.number(points.inputs(self)) - right.inputs(self)[:1]
            axes = self.rotation(right)
            inputs = lags[:, :1] * axes[0] + lags[:, 1:] * axes[1]
            turned = Points([inputs, *points.values[1:]], points.roles, number=right.number)
            points.memo[key] = right.values, turned
        return turned

    def evaluate(self, left: Points, right: Points, pairs: PairList) -> Evaluated:
        there = self._turned(right, right)
        values, pull_inner = self.inner.evaluate(self._turned(left, right), there, pairs)

        def pull(adjoint: Array, gradient: Gradient) -> None:
            own: Any = copy.copy(gradient)
            own.wanted = gradient.wanted - {0}
            if moves := not gradient.wanted.isdisjoint((self.slot, self.parameters[-1])):
                own.wanted = own.wanted | {0}
                own.slots = gradient.slots | {0: right.number.zeros((len(there), 2))}
            pull_inner(adjoint, own)
            if not moves:
                return
            by_turned, turned = own.slots[0], there.values[0]
            by_angle = by_turned[:, 0] * turned[:, 1] - by_turned[:, 1] * turned[:, 0]
            gradient.add(self.parameters[-1], by_angle.sum())
            if self.slot in gradient.wanted:
                back = self.rotation(right).T
                by_inputs = by_turned[:, :1] * back[0] + by_turned[:, 1:] * back[1]
                gradient.add_rows(right, self, by_inputs)

        return values, pull

    def smoothness(self, points: Points) -> float:
        return self.inner.smoothness(points)

    @property
    def smoothness_slots(self) -> tuple[int, ...]:
        return self.inner.smoothness_slots

    def expand(self, points: Points, here: Array, there: Array) -> Array:
        axes, origin = self.rotation(points)[:, list(self.inner.columns)], there[0]
        ends = [np.concatenate([each[:1] - origin, each[1:]]) @ axes for each in (here, there)]
        return self.inner.expand(points, *ends)

    def at_lags(self, points: Points, column: int, lags: Array) -> Array:
        along = self.rotation(points)[self.columns.index(column)]
        inputs = contiguous(np.outer(np.r_[0.0, np.ravel(lags)], along))
        turned = Points([inputs, *points.values[1:]], points.roles)
        values = self.inner.evaluate(turned, turned, PairList.all(1, len(inputs)))[0]
        return values[1:].reshape(np.shape(lags))
