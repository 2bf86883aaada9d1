"""Evaluates mean functions, feature maps and warps at the nodes of adaptive quadrature."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace
from pytensor.tensor import TensorVariable

from pmgp.algebra.form import leaves_of
from pmgp.algebra.integrals import Spans
from pmgp.algebra.points import Points, Role
from pmgp.algebra.validity import check_shapes
from pmgp.binding.functions import is_stock, mean_at
from pmgp.cov import InducingPoints
from pmgp.graphs.evaluator import Evaluator
from pmgp.graphs.interpreter import interpret
from pmgp.posterior.fit import Fit
from pmgp.posterior.integrals import breaks
from pmgp.posterior.predict.at_inputs import AtInputs
from pmgp.posterior.quantity import Quantity
from pmgp.structure.structure import Structure

Array = np.ndarray


class Graphs:
    """Those functions, each compiled once for inputs of any length and for every draw.

    A key is "mean", "mapped" for the feature maps and warps, "steps" for the `narrowing_steps` of
    those two, or the slot of a kernel that pmgp can only evaluate.
    """

    def __init__(self, fit: Fit, quantity: Quantity, structure: Structure) -> None:
        self.fit, self.quantity = fit, replace(quantity, settings=((1.0, {}),))
        self.structure, self.terms, roles = (
            structure,
            quantity.terms(structure),
            structure.form.roles,
        )
        slots = {leaf.slot for leaf in leaves_of(self.terms)}
        self.mapped = sorted(slot for slot in slots if slot and roles[slot] is Role.ROWS)
        self.drawn = dict(fit.draws.drawn)
        for variable, values in quantity.new_group_values(structure).items():
            self.drawn[variable] = np.broadcast_to(values, (fit.draws.count, 1))
        self._functions: dict[str | int, Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Graphs, (self.fit, self.quantity, self.structure)

    def _traces(self, key: str | int) -> bool:
        functions = self.fit.regression.functions
        if key in ("mean", "steps"):
            return key == "steps" or functions.traces(self.quantity.means)
        slots = [key] if isinstance(key, int) else self.mapped
        return self.structure is not self.fit.structure or functions.traces(slots=slots)

    def _outputs(self, key: str | int, inputs: Sequence[Any]) -> list[TensorVariable]:
        recipes, anchor = self.structure.recipes, self.fit.regression.X
        if isinstance(key, int):
            return [recipes[key](*inputs, anchor)]
        if key == "mean":
            return [mean_at(self.quantity.means, inputs[0])]
        if key == "steps":
            traced = [each for each in ("mean", "mapped") if self._traces(each)]
            return breaks.narrowing_steps(
                [x for each in traced for x in self._outputs(each, inputs)], *inputs
            )
        return [recipes[slot](inputs[0], anchor) for slot in self.mapped]

    def evaluate(self, key: str | int, draw: int, *arrays: Array) -> list[Array]:
        with self._lock:
            if not self._traces(key):
                values = {variable: each[draw] for variable, each in self.drawn.items()}
                return Evaluator(self._outputs(key, arrays), {**self.fit.draws.fixed, **values})()
            if key not in self._functions:
                inputs = [pt.tensor(dtype="float64", shape=(None, X.shape[1])) for X in arrays]
                free = {variable: variable.type() for variable in self.drawn}
                fixed = {
                    variable: variable.type.make_constant(np.asarray(value, variable.dtype))
                    for variable, value in self.fit.draws.fixed.items()
                }
                outputs = clone_replace(self._outputs(key, inputs), fixed | free)
                self._functions[key] = interpret([*inputs, *free.values()], outputs)
            drawn = (np.asarray(each[draw], v.dtype) for v, each in self.drawn.items())
            return [np.asarray(each) for each in self._functions[key](*arrays, *drawn)]

    @cached_property
    def has_users_functions(self) -> bool:
        mapped = any(self.structure.recipes[slot].is_users for slot in self.mapped)
        return mapped or not all(map(is_stock, self.quantity.means))

    def numpy_keys(self) -> list[str]:
        """Return the keys whose functions are written in NumPy, so that they have no graph."""
        X = pt.tensor(dtype="float64", shape=(None, self.structure.width))
        return [
            key
            for key in ("mean", "mapped")
            if not self._traces(key) or breaks.calls_numpy(self._outputs(key, [X]))
        ]

    def scanned_breaks(self, key: str, spans: Spans) -> Array:
        def values(X: Array) -> Array:
            found = self.evaluate(key, 0, X)
            return (
                np.broadcast_to(found[0], (len(found[0]), len(X))).T
                if key == "mean"
                else np.hstack(found)
            )

        return breaks.by_scanning(values, spans)

    def breaks(self, draw: int, spans: Spans) -> Array:
        """Return where a function may change faster than quadrature would see."""
        kernels = (self.structure.finite.get(leaf) for leaf in leaves_of(self.terms))
        centres = [each.Xu[:, spans.column] for each in kernels if isinstance(each, InducingPoints)]
        found = Evaluator(centres, self.fit.draws.fixed, self.drawn)(draw) if centres else []
        if self.has_users_functions:
            found.append(breaks.by_roots(lambda X: self.evaluate("steps", draw, X), spans))
        return np.concatenate([spans.breaks, *found])


@dataclass(frozen=True)
class AtDraw:
    """The `Source` for the solvers' integrals at one draw. `like` has the kernel's parameters."""

    graphs: Graphs
    draw: int
    like: Points

    def _derivative(self, X: Array) -> tuple[Points, list[Array], dict[int, Array]]:
        graphs = self.graphs
        return AtInputs(graphs.fit, graphs.structure, [graphs.quantity], X, False)(self.draw)

    def points(self, X: Array, derivative: bool) -> Points:
        graphs, X = self.graphs, np.asarray(X, float)
        order = graphs.quantity.order if derivative else 0
        if order and graphs.mapped:
            return self._derivative(X)[0]
        values = [X, *self.like.values[1:]]
        mapped = graphs.evaluate("mapped", self.draw, X) if graphs.mapped else []
        for slot, rows in zip(graphs.mapped, mapped, strict=True):
            values[slot] = rows
        for slot, role in enumerate(self.like.roles):
            if slot and role is Role.ROWS and slot not in graphs.mapped:
                # No chosen term reads it, but it must have a row for each input.
                values[slot] = np.broadcast_to(0.0, (len(X), values[slot].shape[1]))
        orders = np.full(len(X), order) if order else None
        points = Points(values, self.like.roles, orders=orders, column=graphs.quantity.column)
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
