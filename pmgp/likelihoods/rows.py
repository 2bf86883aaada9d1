"""Each row's log likelihood and its derivatives in f, from any PyMC distribution.

`slope` is the first derivative, and `weight` is minus the second.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace, graph_replace
from pytensor.graph.traversal import walk
from pytensor.scalar import Cast
from pytensor.tensor import TensorType, TensorVariable

from pmgp.graphs.evaluator import sources
from pmgp.graphs.interpreter import interpret
from pmgp.graphs.program import Program, digest
from pmgp.likelihoods import stable

Array = np.ndarray
type Tensors = Sequence[TensorVariable]

# Chains on threads may all want a program at once, and PyTensor's rewrites share state.
_BUILDING = threading.RLock()
_ADJOINTS = [pt.dvector() for _ in range(3)]


@lru_cache(maxsize=32)
def _programs(key: str) -> dict[Any, Program]:
    return {}


def _simplified(graphs: Any) -> Any:
    # Rewrites work in place.
    return rewrite_pregrad(clone_replace(graphs))


def _derivative(graph: TensorVariable, f: TensorVariable) -> TensorVariable:
    return _simplified(pt.grad(graph.sum(), f, disconnected_inputs="ignore"))


class RowLikelihood:
    """Its programs take f and the `parameters`: all that does not depend on f, worked out before.

    The first `columns` of the `inputs` go by row.
    """

    def __init__(
        self, distribution: TensorVariable, f: TensorVariable, inputs: Tensors, columns: int
    ) -> None:
        self.f, self.y, self.inputs, self.columns = f, pt.dvector("y"), list(inputs), columns
        self.dtype, self.is_discrete = distribution.dtype, distribution.dtype[:5] != "float"
        self._shift = stable.shift_of(distribution, f)
        if distribution.ndim == 1:
            law = stable.with_logistic_probits(distribution, f)
            self._logp = _simplified(pm.logp(law, pt.cast(self.y, self.dtype), warn_rvs=False))
        if distribution.ndim != 1 or self._logp.ndim != 1:
            raise ValueError(
                "likelihood must give one number for each row, with a density of its own. For "
                "anything else, use f = LatentGP.prior(...) in an ordinary PyMC distribution."
            )
        if set(sources([self._logp])) - {f, self.y, *inputs}:
            raise ValueError(
                "likelihood has a parameter that is an unnamed random variable. Give it a name in "
                "the model, before the call."
            )
        forms = stable.with_checks_as_values(self._logp, f), stable.without_edges(self._logp, f)
        self._hoisted = _independent_of(f, forms)
        self.stand_ins = [pt.tensor(dtype="float64", shape=x.type.shape) for x in self._hoisted]
        self._checked, self._inside = clone_replace(
            forms, dict(zip(self._hoisted, map(_as, self._hoisted, self.stand_ins), strict=True))
        )
        self.key = digest([self._checked, self._inside], [f, *self.stand_ins])

    def __repr__(self) -> str:
        return self.key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowLikelihood) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name != "_unchecked"}

    # As graphs

    def _at(self, graphs: Any, y: TensorVariable, inputs: Tensors, f: Any = None) -> Any:
        """Return graphs at these values. A row with no y copies one that has, to stay valid."""
        inputs = list(inputs)
        if may_be_missing(y):
            rows = pt.switch(pt.isnan(y), pt.argmin(pt.isnan(y)), pt.arange(y.shape[0]))
            y, inputs[: self.columns] = y[rows], [each[rows] for each in inputs[: self.columns]]
        given = zip([self.y, self.f, *self.inputs], [y, f, *inputs], strict=True)
        # Unlike clone_replace, this leaves the model's own variables as they are.
        replacements = {k: _typed(v, k) for k, v in given if v is not None}
        return graph_replace(graphs, replacements, strict=False)

    def parameters(self, y: TensorVariable, inputs: Tensors) -> list[TensorVariable]:
        return [pt.cast(each, "float64") for each in self._at(self._hoisted, y, inputs)]

    def shift(self, y: TensorVariable, inputs: Tensors) -> TensorVariable:
        """Return what is added to f before anything else is done to it."""
        return self._at(self._shift, y, inputs)

    def logp(self, f: TensorVariable, y: TensorVariable, inputs: Tensors) -> TensorVariable:
        logp = self._at(self._logp, y, inputs, f)
        return pt.switch(pt.isnan(y), 0.0, logp) if may_be_missing(y) else logp

    # As programs

    @cached_property
    def _unchecked(self) -> tuple[Callable[..., Any], Program]:
        hoisted = _independent_of(self.f, [self._logp])
        return interpret([self.y, *self.inputs], hoisted), Program([self.f, *hoisted], [self._logp])

    def unchecked(self, f: Array, y: Array, inputs: Sequence[Array]) -> Array:
        """Return the log likelihood, without the checks of parameters that take all rows as one."""
        before, program = self._unchecked
        own = (np.asarray(x, like.dtype) for x, like in zip(inputs, self.inputs, strict=True))
        return program(f, *(np.asarray(each, float) for each in before(y, *own)))[0]

    @cached_property
    def _derivatives(self) -> list[TensorVariable]:
        slope = _derivative(self._inside, self.f)
        return [self._inside, slope, _derivative(-slope, self.f)]

    def _program(self, key: Any, build: Callable[[], Any], extra: Tensors = ()) -> Program:
        with _BUILDING:
            if key not in (kept := _programs(self.key)):
                kept[key] = Program([self.f, *extra, *self.stand_ins], build())
            return kept[key]

    @property
    def inside(self) -> Program:
        """The log likelihood, wherever it is finite."""
        return self._program("inside", lambda: [self._inside])

    @property
    def checked(self) -> Program:
        """The log likelihood, anywhere."""
        return self._program("checked", lambda: [self._checked])

    @property
    def expansion(self) -> Program:
        """The log likelihood, its slope and its weight."""
        return self._program("expansion", lambda: _simplified(self._derivatives))

    @property
    def weight_slope(self) -> Program:
        return self._program("third", lambda: [_derivative(self._derivatives[2], self.f)])

    def pullback(self, wanted: tuple[int, ...]) -> Program:
        """Return the gradient in some parameters. It takes the adjoints of `expansion` after f."""

        def build() -> Any:
            total = sum((a * x).sum() for a, x in zip(_ADJOINTS, self._derivatives, strict=True))
            wrt = [self.stand_ins[place] for place in wanted]
            return _simplified(pt.grad(total, wrt, disconnected_inputs="ignore"))

        return self._program(wanted, build, _ADJOINTS)


def may_be_missing(y: TensorVariable) -> bool:
    if isinstance(stable.scalar_op(y), Cast):
        return may_be_missing(y.owner.inputs[0])
    return bool(np.isnan(y.data).any()) if isinstance(y, Constant) else y.dtype[:5] == "float"


def _typed(value: TensorVariable, like: TensorVariable) -> TensorVariable:
    return like.type.filter_variable(pt.cast(value, like.dtype), allow_convert=True)


def _as(like: TensorVariable, doubles: TensorVariable) -> TensorVariable:
    return pt.neq(doubles, 0) if like.dtype == "bool" else pt.cast(doubles, like.dtype)


def _independent_of(f: Variable, graphs: Sequence[Variable]) -> list[TensorVariable]:
    """Return the largest parts of the graphs that do not depend on f, but for single constants."""
    moving = stable.following(graphs, f)

    def is_part(each: Variable) -> bool:
        return each not in moving and isinstance(each.type, TensorType)

    def parents(each: Variable) -> list[Variable]:
        return each.owner.inputs if each.owner and not is_part(each) else []

    parts = filter(is_part, walk(graphs, parents))
    return [each for each in parts if not (isinstance(each, Constant) and each.data.size <= 1)]
