"""Each row's log likelihood and its derivatives in f, from any univariate PyMC distribution.

`slope` is the first derivative, and `weight` is minus the second.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pytensor.graph.basic import Constant
from pytensor.graph.replace import graph_replace
from pytensor.scalar import Cast
from pytensor.tensor import TensorVariable

from pmgp.graphs.evaluator import sources
from pmgp.graphs.interpreter import interpret
from pmgp.graphs.tensors import Tensors
from pmgp.likelihoods.offset import scalar_op, shift_of
from pmgp.likelihoods.symbolic.density import RowProgram, Shapes, read_density

Array = np.ndarray

# Chains on threads may all want a program at once, and PyTensor's rewrites share state.
_BUILDING = threading.RLock()


@lru_cache(maxsize=32)
def _programs(key: str) -> dict[Any, RowProgram]:
    return {}


class RowLikelihood:
    """log p(yᵢ | fᵢ) for each row i, as graphs and as programs that a recording can repeat.

    The programs take f and the `parameters`: the parts that do not depend on f, worked out before.
    The first `columns` of the `inputs` go by row, and `shapes` has the shape of each input.
    """

    def __init__(
        self,
        distribution: TensorVariable,
        f: TensorVariable,
        inputs: Tensors,
        columns: int,
        shapes: Shapes = (),
    ) -> None:
        self._arguments = distribution, f, inputs, columns, shapes
        self.f, self.y, self.inputs, self.columns = f, pt.dvector("y"), list(inputs), columns
        self.dtype, self.is_discrete = distribution.dtype, _is_discrete(distribution)
        self._shift = shift_of(distribution, f)
        if distribution.ndim == 1:
            logp = pm.logp(distribution, pt.cast(self.y, self.dtype), warn_rvs=False)
        if distribution.ndim != 1 or logp.ndim != 1:
            raise ValueError(
                "likelihood must give one number for each row, with a density of its own. For "
                "anything else, use f = LatentGP.prior(...) in an ordinary PyMC distribution."
            )
        with _BUILDING:
            self._density = density = read_density(logp, f, self.y, inputs, columns, shapes)
        if set(sources(density.parameters)) - {self.y, *inputs}:
            raise ValueError(
                "likelihood has a parameter that is an unnamed random variable. Give it a name in "
                "the model, before the call."
            )
        self.key = density.key

    def __repr__(self) -> str:
        return self.key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowLikelihood) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[object, ...]:
        return RowLikelihood, self._arguments, {"key": self.key}

    # As graphs

    def _at(self, graphs: Any, y: TensorVariable, inputs: Tensors) -> Any:
        """Return graphs at these values. A row with no y copies one that has, to stay valid."""
        inputs = list(inputs)
        if may_be_missing(y):
            rows = pt.switch(pt.isnan(y), pt.argmin(pt.isnan(y)), pt.arange(y.shape[0]))
            y, inputs[: self.columns] = y[rows], [each[rows] for each in inputs[: self.columns]]
        given = zip([self.y, *self.inputs], [y, *inputs], strict=True)
        # Unlike clone_replace, this leaves the model's own variables as they are.
        replacements = {k: _typed(v, k) for k, v in given}
        return graph_replace(graphs, replacements, strict=False)

    def parameters(self, y: TensorVariable, inputs: Tensors) -> list[TensorVariable]:
        return self._at(self._density.parameters, y, inputs) if self._density.parameters else []

    def shift(self, y: TensorVariable, inputs: Tensors) -> TensorVariable:
        """Return what is added to f before anything else is done to it."""
        return self._at(self._shift, y, inputs)

    def logp(self, f: TensorVariable, y: TensorVariable, inputs: Tensors) -> TensorVariable:
        """Return each row's log likelihood, which is 0 where y is NaN."""
        return self.logp_given(f, y, self.parameters(y, inputs))

    def logp_given(
        self, f: TensorVariable, y: TensorVariable, parameters: Tensors
    ) -> TensorVariable:
        """Return the rows' log likelihoods from `parameters`, which several f may share."""
        with _BUILDING:
            logp = self._density.graph(pt.cast(f, "float64"), parameters)
        return pt.switch(pt.isnan(y), 0.0, logp) if may_be_missing(y) else logp

    # As programs

    @cached_property
    def parameter_values(self) -> Callable[..., list[Array]]:
        """The `parameters` as a function of arrays: y, with no NaN, and then the inputs."""
        function = interpret([self.y, *self.inputs], self._density.parameters)
        dtypes = ["float64", *(each.dtype for each in self.inputs)]
        return lambda *arrays: function(*map(np.asarray, arrays, dtypes))

    def unchecked(self, f: Array, y: Array, inputs: Sequence[Array]) -> Array:
        """Return the log likelihood, without PyMC's checks of the parameters."""
        program = self._program("unchecked", lambda: self._density.value(checked=False))
        return program(f, *self.parameter_values(y, *inputs))[0]

    def _program(self, key: Any, build: Callable[[], RowProgram]) -> RowProgram:
        with _BUILDING:
            if key not in (kept := _programs(self.key)):
                kept[key] = build()
            return kept[key]

    @property
    def checked(self) -> RowProgram:
        """The log likelihood anywhere: −∞ where PyMC refuses a parameter."""
        return self._program("checked", lambda: self._density.value(checked=True))

    @property
    def expansion(self) -> RowProgram:
        """The log likelihood, its slope and its weight."""
        return self._program("expansion", lambda: self._density.in_f(0, 1, 2))

    @property
    def weight_slope(self) -> RowProgram:
        """The derivative of the weight in f."""
        return self._program("third", lambda: self._density.in_f(3))

    def pullback(self, wanted: tuple[int, ...]) -> Callable[..., list[Array]]:
        """Return the gradient in some parameters. It takes the adjoints of `expansion` after f."""
        program = self._program(wanted, lambda: self._density.pullback(wanted))

        def gradients(f: Array, *others: Array) -> list[Array]:
            shapes = [others[3 + place].shape for place in wanted]
            return list(map(_summed_to, program(f, *others), shapes))

        return gradients


def _summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Return the gradient in a parameter that may be one value for all rows."""
    if math.prod(shape) == 1:
        return gradient.sum().reshape(shape)
    return np.broadcast_to(gradient, shape)


def _is_discrete(distribution: TensorVariable) -> bool:
    """Censored counts are counts, though an infinite bound gives them the type of real numbers."""
    if isinstance(distribution.owner.op, CensoredRV):
        return _is_discrete(distribution.owner.inputs[0])
    return not distribution.dtype.startswith("float")


def may_be_missing(y: TensorVariable) -> bool:
    if isinstance(scalar_op(y), Cast):
        return may_be_missing(y.owner.inputs[0])
    return bool(np.isnan(y.data).any()) if isinstance(y, Constant) else y.dtype[:5] == "float"


def _typed(value: TensorVariable, like: TensorVariable) -> TensorVariable:
    return like.type.filter_variable(pt.cast(value, like.dtype), allow_convert=True)
