"""Copies a graph with its data frozen: what no input changes is constant, and shapes are known."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import resolve_shapes
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.scalar import Switch
from pytensor.tensor import TensorType, TensorVariable
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor

from pmgp.errors import Declined
from pmgp.graphs.batches import perform, rule_for, shape_of, with_leading_axis
from pmgp.graphs.evaluator import is_random, unmasked
from pmgp.graphs.formula import FormulaOp

Array = np.ndarray


def _unchanged_input(op: Op, inputs: Sequence[Variable], result: Array) -> Variable | None:
    """Return the branch that a constant switch always takes, if it has the result's type."""
    if not (isinstance(getattr(op, "scalar_op", None), Switch) and isinstance(inputs[0], Constant)):
        return None
    test = inputs[0].data
    taken = inputs[1] if test.all() else None if test.any() else inputs[2]
    fits = taken is not None and (shape_of(taken), taken.dtype) == (result.shape, result.dtype)
    return taken if fits else None


class Folder:
    """Folds graphs one after another, and shares the work between them.

    `replace` puts graphs in the place of variables. Any random variable that is left raises
    `Declined`, as does an Op that NumPy cannot run. `values` has every folded variable's value at
    the inputs' examples.
    """

    def __init__(self, parent: Folder | None = None) -> None:
        self.replace: dict[Variable, Variable] = {}
        self.values: dict[Variable, Array] = {} if parent is None else parent.values
        self.inputs: list[TensorVariable] = [] if parent is None else parent.inputs
        self._made: dict[Variable, Variable] = {}
        self._nodes: dict[tuple[object, ...], list[Variable]] = {}
        self._numbers: dict[tuple[object, ...], Variable] = {}
        if parent is not None:
            self._made = {k: v for k, v in parent._made.items() if isinstance(v, Constant)}

    def input(self, name: str, example: Array) -> TensorVariable:
        variable = pt.TensorType("float64", np.shape(example))(name)
        self.values[variable] = np.asarray(example, float)
        self.inputs.append(variable)
        return variable

    def replacing(self, replace: Mapping[Variable, Variable]) -> Folder:
        """Return a folder with the same inputs and constants, and these replacements."""
        other = Folder(self)
        other.replace = dict(replace)
        return other

    def value(self, graph: Variable) -> Array:
        return self.values[self([graph])[0]]

    def __call__(self, outputs: Sequence[Variable]) -> list[TensorVariable]:
        made, waiting = self._made, list(outputs)
        while waiting:
            if (variable := waiting[-1]) in made:
                waiting.pop()
            elif missing := [each for each in self._needs(variable) if each not in made]:
                waiting += missing
            elif variable in self.replace:
                made[variable] = made[self.replace[variable]]
            elif variable.owner is None:
                made[variable] = self._leaf(variable)
            else:
                made.update(zip(variable.owner.outputs, self._node(variable.owner), strict=True))
        return [made[each] for each in outputs]

    def _needs(self, variable: Variable) -> list[Variable]:
        node = variable.owner
        if variable not in self.replace and node is not None:
            if is_random(variable) and not isinstance(node.op, Elemwise | TypeCastingOp):
                raise Declined(f"{variable} is drawn at random inside the log density")
            if isinstance(node.op, OpFromGraph):
                inner = node.op.fgraph
                copies = inner.bind(dict(zip(inner.inputs, node.inputs, strict=True)))
                self.replace.update(zip(node.outputs, copies, strict=True))
            elif isinstance(node.op, HasInnerGraph):
                raise Declined(f"the model has a {type(node.op).__name__}, which must be compiled")
            elif isinstance(node.op, Shape) and self._is_drawn(node.inputs[0]):
                self.replace[variable] = resolve_shapes([variable])[0]
                if self._is_drawn(self.replace[variable].owner.inputs[0]):
                    raise Declined(f"the shape of {node.inputs[0]} is random")
        if variable in self.replace:
            return [self.replace[variable]]
        return [] if node is None else node.inputs

    def _is_drawn(self, variable: Variable) -> bool:
        return variable not in self.replace and is_random(variable)

    def _constant(self, like: Variable, value: Array) -> Variable:
        if isinstance(like.type, TensorType):
            value = np.asarray(value, like.dtype)
            constant = like.type.clone(shape=value.shape).make_constant(value)
            if value.size == 1:
                constant = self._numbers.setdefault((constant.type, value.tobytes()), constant)
        else:
            constant = like.type.make_constant(value)
        self.values[constant] = constant.data
        return constant

    def _leaf(self, variable: Variable) -> Variable:
        if isinstance(variable, Constant):
            self.values[variable] = variable.data
            if isinstance(variable.type, TensorType) and variable.data.size == 1:
                return self._constant(variable, variable.data)
        elif isinstance(variable, SharedVariable):
            value = variable.get_value(borrow=True)
            is_array = isinstance(variable.type, TensorType)
            return self._constant(variable, unmasked(value) if is_array else value)
        elif variable not in self.values:
            raise Declined(f"{variable} has no value")
        return variable

    def _node(self, node: Apply) -> list[Variable]:
        """Return its folded outputs. Equal nodes are made once."""
        inputs = [self._made[each] for each in node.inputs]
        if (key := (node.op, *inputs)) not in self._nodes:
            is_folded = node.outputs[0] in self.values and inputs == node.inputs
            self._nodes[key] = node.outputs if is_folded else self._new_node(node, inputs)
        return self._nodes[key]

    def _new_node(self, node: Apply, inputs: list[Variable]) -> list[Variable]:
        op, values = node.op, [self.values[each] for each in inputs]
        if type(op).__module__.startswith("pytensor.xtensor"):
            raise Declined("the model has named dimensions from pymc.dims")
        if isinstance(op, TypeCastingOp | SpecifyShape):
            return inputs[:1]
        if isinstance(op, Shape | Shape_i):
            return [self._constant(node.outputs[0], perform(node, values)[0])]
        is_constant = all(isinstance(each, Constant) for each in inputs)
        is_formula = isinstance(op, FormulaOp) and not op.wanted and not is_constant
        if is_formula and (plain := op.formula.written_out(inputs, values)):
            return self(plain)
        masks = inputs[1:] if isinstance(op, AdvancedSubtensor | AdvancedIncSubtensor) else []
        masks = [x for x in masks if not isinstance(x, Constant) and x.dtype == "bool"]
        if not is_constant and (masks or isinstance(op, Nonzero)):
            raise Declined("the size of an array depends on the parameters")
        trial = Apply(op, inputs, [each.type() for each in node.outputs])
        try:
            with np.errstate(all="ignore"):
                if is_constant and not isinstance(op, Elemwise):
                    found = perform(trial, values)
                else:
                    found = [x[0] for x in rule_for(trial)(*map(with_leading_axis, values))]
        except NotImplementedError:
            raise Declined(f"{op} has no Python implementation") from None
        if is_constant:
            return [self._constant(*pair) for pair in zip(node.outputs, found, strict=True)]
        if (same := _unchanged_input(op, inputs, found[0])) is not None:
            return [same]
        outputs = [
            x.type.clone(shape=np.shape(value))() if isinstance(x.type, TensorType) else x.type()
            for x, value in zip(node.outputs, found, strict=True)
        ]
        self.values.update(zip(outputs, map(np.asarray, found), strict=True))
        return Apply(op, inputs, outputs).outputs
