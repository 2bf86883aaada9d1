"""Evaluates PyTensor graphs with NumPy, so that nothing waits for a compiler."""

from __future__ import annotations

import threading
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pymc.logprob.abstract import MeasurableOp
from pytensor.compile.ops import ViewOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable, equal_computations
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import ancestors, toposort, walk
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Reshape, Shape, SpecifyShape
from pytensor.tensor.sharedvar import TensorSharedVariable
from pytensor.tensor.subtensor import Subtensor

from pmgp.graphs.interpreter import interpret

Array = np.ndarray
type Values = Mapping[Variable, Array]

# After this many calls, a small graph of these Ops is evaluated for all the draws at once.
_FEWEST_CALLS, _MOST_ENTRIES = 16, 2**21
_VECTORISED = Elemwise, DimShuffle, CAReduce, Subtensor, Reshape, SpecifyShape, Shape, ViewOp


def is_random(variable: Variable) -> bool:
    node = variable.owner
    return node is not None and (
        isinstance(node.op, MeasurableOp)
        or any(isinstance(i.type, RandomType) for i in node.inputs)
    )


def sources(outputs: Iterable[Variable], known: Container[Variable] = ()) -> list[Variable]:
    """Return the random, shared and input variables that `outputs` need, short of `known` ones."""

    def is_source(variable: Variable) -> bool:
        return is_random(variable) or (
            variable.owner is None and not isinstance(variable, Constant)
        )

    def parents(variable: Variable) -> list[Variable]:
        stop = variable in known or variable.owner is None or is_random(variable)
        return [] if stop else variable.owner.inputs

    return [each for each in walk(outputs, parents) if each not in known and is_source(each)]


def unknowns(outputs: Iterable[Variable], known: Container[Variable] = ()) -> list[Variable]:
    """Return the `sources` that have no value of their own: all but the shared variables."""
    return [each for each in sources(outputs, known) if not isinstance(each, SharedVariable)]


def same_graphs(first: Variable, second: Variable) -> bool:
    """Whether they compute the same from variables of the same names, as a restored copy does."""
    ours, theirs = (
        {each.name: each for each in sources([g]) if each.name} for g in (first, second)
    )
    if {k: v.type for k, v in ours.items()} != {k: v.type for k, v in theirs.items()}:
        return False
    stand_ins = {name: each.type() for name, each in ours.items()}
    graphs = (
        clone_replace([graph], {each: stand_ins[name] for name, each in own.items()})
        for graph, own in ((first, ours), (second, theirs))
    )
    return bool(equal_computations(*graphs))


def unmasked(values: Array) -> Array:
    """Return a copy with NaN for a mask, which is how pm.set_data holds what is missing."""
    return np.array(np.ma.filled(values, np.nan) if np.ma.is_masked(values) else values)


class UnmaskedData(TensorSharedVariable):
    """A `pm.Data` that holds NaN where it is set to a masked array.

    Compiled graphs refuse a masked array, or else read the values under its mask.
    """

    def set_value(self, new_value: Array, borrow: bool = False) -> None:
        if np.ma.is_masked(new_value) and not self.dtype.startswith("float"):
            raise ValueError(
                f"{self.name!r} holds {self.dtype}, which has no NaN for a missing value. Build "
                "the model with floats in that pm.Data."
            )
        super().set_value(unmasked(new_value) if np.ma.isMA(new_value) else new_value, borrow)


def read_masks_as_nan(outputs: Iterable[Variable]) -> None:
    """Make the data that `outputs` need unmasked, now and whenever they are set."""
    for each in sources(outputs):
        if type(each) is TensorSharedVariable:
            each.__class__ = UnmaskedData
        if isinstance(each, UnmaskedData) and np.ma.isMA(value := each.get_value(borrow=True)):
            each.set_value(value)


def shared_values(
    outputs: Iterable[Variable], known: Container[Variable] = ()
) -> dict[Variable, Array]:
    """Return a copy of what each shared variable that `outputs` need holds now."""
    needed = (each for each in sources(outputs, known) if isinstance(each, SharedVariable))
    return {each: unmasked(each.get_value(borrow=True)) for each in needed}


def as_constants(
    values: Mapping[Variable, ArrayLike], used: Container[Variable]
) -> dict[Variable, Variable]:
    """Return a constant to put in the place of each of these variables that is `used`."""
    return {
        variable: variable.type.make_constant(np.asarray(value, variable.dtype))
        for variable, value in values.items()
        if variable in used
    }


class Evaluator:
    """Evaluates `outputs` for one draw at a time. What no draw changes is computed once.

    `fixed` gives some variables one value, and `drawn` gives others one for each draw. Results are
    kept for later calls until they fill `room` bytes.
    """

    def __init__(
        self,
        outputs: Sequence[Variable],
        fixed: Mapping[Variable, ArrayLike] | None = None,
        drawn: Mapping[Variable, Array] | None = None,
        room: int = 0,
    ) -> None:
        self._arguments = list(outputs), dict(fixed or {}), dict(drawn or {})
        outputs, fixed, drawn = self._arguments
        used = set(ancestors(outputs, blockers=[*fixed, *drawn]))
        for each in used.difference(fixed, drawn):
            if isinstance(each, SharedVariable) and np.ma.isMA(each.get_value(borrow=True)):
                fixed[each] = unmasked(each.get_value(borrow=True))
        inputs = {variable: variable.type() for variable in drawn if variable in used}
        constants = as_constants(fixed, used)
        if inputs or constants:
            outputs = clone_replace(outputs, inputs | constants)
        varying_nodes, invariant = set(inputs.values()), list(outputs)
        for node in toposort(outputs) if varying_nodes else ():
            if not varying_nodes.isdisjoint(node.inputs):
                varying_nodes.update(node.outputs)
                invariant.extend(node.inputs)
        invariant = [each for each in dict.fromkeys(invariant) if each not in varying_nodes]
        computed = [each for each in invariant if not isinstance(each, Constant)]
        values = dict(zip(computed, interpret([], computed)() if computed else [], strict=True))
        constant = {each: each.data for each in invariant if isinstance(each, Constant)} | values
        self.varying = [place for place, output in enumerate(outputs) if output in varying_nodes]
        self._invariant = [
            None if each in varying_nodes else np.asarray(constant[each]) for each in outputs
        ]
        self._draws = [np.asarray(drawn[variable], variable.dtype) for variable in inputs]
        if self.varying:
            held = {each: each.type.make_constant(value) for each, value in values.items()}
            graphs = clone_replace([outputs[place] for place in self.varying], held)
            self._graph = list(inputs.values()), graphs
            self._function = interpret(*self._graph)
        self._calls, self._last = 0, threading.local()
        self._room, self._kept = room, dict[int, list[Array]]()

    def __reduce__(self) -> tuple[object, ...]:
        return Evaluator, self._arguments

    @cached_property
    def _originals(self) -> list[int]:
        is_new = np.zeros(len(self._draws[0]), bool)
        for values in self._draws:
            is_new[1:] |= (
                (values[1:] != values[:-1]).reshape(len(values) - 1, values[0].size).any(axis=1)
            )
        return np.maximum.accumulate(is_new * np.arange(len(is_new))).tolist()

    def original(self, draw: int) -> int:
        """Return the first in this draw's run of equal draws, as a sampler's rejections make."""
        return self._originals[draw] if self.varying else 0

    @cached_property
    def _table(self) -> list[Array] | None:
        """Each varying output with a first axis over the draws, if that is quick and small."""
        (inputs, outputs), count = self._graph, len(self._draws[0])
        sizes = [np.size(x.data) for x in ancestors(outputs) if isinstance(x, Constant)]
        sizes += [each[0].size for each in self._draws] + [*map(np.size, self._one_draw(0))]
        if count * sum(sizes) > _MOST_ENTRIES:
            return None
        if not all(isinstance(node.op, _VECTORISED) for node in toposort(outputs)):
            return None
        stacked = {each: each.type.clone(shape=(count, *each.type.shape))() for each in inputs}
        found = interpret(list(stacked.values()), vectorize_graph(outputs, stacked))(*self._draws)
        shapes = ((count, *np.shape(each)) for each in self._one_draw(0))
        return [np.broadcast_to(*each).copy() for each in zip(found, shapes, strict=True)]

    def _one_draw(self, draw: int) -> list[Array]:
        if (draw := self.original(draw)) in self._kept:
            return self._kept[draw]
        if getattr(self._last, "draw", None) != draw:
            values = self._function(*(each[draw, ...] for each in self._draws))
            self._last.draw, self._last.values = draw, list(map(np.asarray, values))
            if self._room > 0:
                self._kept[draw] = [np.array(each) for each in values]
                self._room -= sum(each.nbytes for each in self._kept[draw])
        return self._last.values

    def __call__(self, draw: int = 0) -> list[Array]:
        results: list[Any] = list(self._invariant)
        if self.varying:
            self._calls += 1
            table = self._table if self._calls > _FEWEST_CALLS else None
            values = self._one_draw(draw) if table is None else [x[draw, ...] for x in table]
            for place, value in zip(self.varying, values, strict=True):
                results[place] = value
        return results
