"""A quantity's kernel slots and mean function at inputs that quadrature picks as it goes."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace

from pmgp.cov._graphs import interpret
from pmgp.posterior.fit import Fit
from pmgp.posterior.new_points import NewPoints
from pmgp.posterior.quantity import Quantity
from pmgp.posterior.regression import mean_at
from pmgp.solvers import Points
from pmgp.solvers.validity import check_shapes
from pmgp.structure import Role
from pmgp.structure.form import leaves_of

Array = np.ndarray


class Graphs:
    """Each graph is built once, for inputs of any length, and then serves every draw."""

    def __init__(self, fit: Fit, quantity: Quantity) -> None:
        self.fit, self.quantity = fit, replace(quantity, settings=((1.0, {}),))
        self.terms, roles = quantity.terms(fit.structure), fit.structure.form.roles
        slots = {leaf.slot for leaf in leaves_of(self.terms)}
        self.mapped = sorted(slot for slot in slots if slot and roles[slot] is Role.ROWS)
        self.drawn = dict(fit.draws.drawn)
        for variable, values in quantity.spares(fit.structure).items():
            self.drawn[variable] = np.broadcast_to(values, (fit.draws.count, 1))
        self._functions: dict[str | int, Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, (self.fit, self.quantity)

    def _outputs(self, key: str | int, inputs: Sequence[Any]) -> list[Any]:
        recipes, anchor = self.fit.structure.recipes, self.fit.regression.X
        if isinstance(key, int):
            return [recipes[key](*inputs, anchor)]
        if key == "mean":
            return [mean_at(self.quantity.means, inputs[0])]
        return [recipes[slot](inputs[0], anchor) for slot in self.mapped]

    def evaluate(self, key: str | int, draw: int, *arrays: Array) -> list[Array]:
        """Evaluate "mean", the "mapped" slots, or the opaque kernel in a slot."""
        with self._lock:
            if key not in self._functions:
                inputs = [pt.tensor(dtype="float64", shape=(None, X.shape[1])) for X in arrays]
                free = {variable: variable.type() for variable in self.drawn}
                fixed = {
                    variable: variable.type.make_constant(np.asarray(value, variable.dtype))
                    for variable, value in self.fit.draws.fixed.items()
                }
                outputs = clone_replace(self._outputs(key, inputs), fixed | free)
                self._functions[key] = interpret([*inputs, *free.values()], outputs)
            values = (np.asarray(each[draw], v.dtype) for v, each in self.drawn.items())
            return [np.asarray(each) for each in self._functions[key](*arrays, *values)]


@dataclass(frozen=True)
class AtDraw:
    """The `Source` that the solvers' integrals read."""

    graphs: Graphs
    draw: int
    data: Points

    def _derivative(self, X: Array) -> tuple[Points, list[Array], dict[int, Array]]:
        return NewPoints(self.graphs.fit, [self.graphs.quantity], X, False).at(self.draw)

    def points(self, X: Array, derivative: bool) -> Points:
        graphs, X = self.graphs, np.asarray(X, float)
        order = graphs.quantity.order if derivative else 0
        if order and graphs.mapped:
            return self._derivative(X)[0]
        values = [X, *self.data.values[1:]]
        mapped = graphs.evaluate("mapped", self.draw, X) if graphs.mapped else []
        for slot, rows in zip(graphs.mapped, mapped, strict=True):
            values[slot] = rows
        orders = np.full(len(X), order) if order else None
        points = Points(values, self.data.roles, orders=orders, column=graphs.quantity.column)
        check_shapes(graphs.terms, points)
        return points

    def opaque(self, slot: int, X: Array, Xs: Array) -> Array:
        return self.graphs.evaluate(slot, self.draw, np.asarray(X, float), Xs)[0]

    def mean(self, X: Array) -> Array:
        """Return the mean function: (rows, 1 or replicates)."""
        if self.graphs.quantity.order:
            [values] = self._derivative(X)[1]
        else:
            [values] = self.graphs.evaluate("mean", self.draw, X)
        return np.broadcast_to(values, (len(values), len(X))).T
