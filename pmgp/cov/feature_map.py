"""Run a user's feature map, whether it is written for PyTensor or for NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import grad_not_implemented
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.utils import MissingInputError
from pytensor.tensor import TensorVariable
from scipy.sparse import issparse

from pmgp.errors import shown_if_swallowed
from pmgp.graphs.interpreter import fixed_value, interpret

OTHER_ROWS = (
    "{name} gives a row another value when the other rows change, so a prediction would depend "
    "on the other new points. Work out any mean, range or knots from the data beforehand, and "
    "use those numbers in it."
)


def rows_agree(whole: np.ndarray, places: Any, part: np.ndarray | None) -> bool:
    """Whether a function gave the same values for these rows alone as within a larger batch."""
    if part is None or part.shape != whole[places].shape:
        return False
    finite = np.where(np.isfinite(whole), whole, 0.0)
    # Single precision may round a row otherwise in another batch.
    allowed = 1e-5 * np.ptp(finite, axis=0) + 1e-12 * np.abs(finite).max()
    return bool(np.isclose(part, whole[places], 0, allowed, equal_nan=True).all())


class FeatureMap:
    """A function from n rows of inputs to an n × width matrix, tried out once on made-up rows."""

    def __init__(self, name: str, function: Callable, n_dims: int, width: int | None) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function of the inputs, not {type(function)}.")
        self.name, self.function, self.width = name, function, width
        self.traceable = True
        # Two sizes, so that a transposed result cannot pass as a square one.
        X = np.repeat(np.array([0.0, 1, 2, 3])[:, None], n_dims, axis=1)
        part, whole = self._try_out(X[:3]), self._try_out(X)
        if part is not None and whole is not None and not rows_agree(whole, slice(3), part):
            raise ValueError(OTHER_ROWS.format(name=name))

    def _try_out(self, X: np.ndarray) -> np.ndarray | None:
        symbol = pt.tensor(dtype="float64", shape=(None, X.shape[1]))
        traced = direct = failure = None
        # Any exception is possible here: the code is the user's, and the rows are made up.
        try:
            with np.errstate(all="ignore"):
                direct = self._call_numpy(X)
        except Exception as error:
            failure = error
        graph = None
        with suppress(Exception):
            graph = self.function(symbol)
        if isinstance(graph, Variable):
            with suppress(MissingInputError, IndexError, ValueError):
                traced = np.asarray(interpret([symbol], graph)(X))
        # Tracing can succeed and still be wrong: `x == 1` is plain False for a tensor.
        if not isinstance(graph, Variable) or (
            direct is not None and not _same_values(direct, traced)
        ):
            self.traceable = False
        result = traced if self.traceable else direct
        if result is not None:
            self._check_shape(result.shape, len(X))
            self.width = result.shape[1]
        elif self.width is None:
            raise ValueError(
                f"{self.name} failed on trial inputs ({failure}), so the number of features is "
                "unknown. If it only fails outside the data's range, pass one variance or one "
                "name for each feature."
            ) from failure
        return result

    def _call_numpy(self, X: np.ndarray) -> np.ndarray:
        result = self.function(X.copy())
        try:
            return np.array(result.toarray() if issparse(result) else result, dtype=float)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{self.name} must return a matrix of numbers. To use random variables in it, "
                "write all of it with pytensor.tensor, such as pt.stack(columns, axis=1)."
            ) from error

    def _check_shape(self, shape: tuple[int, ...], rows: int) -> None:
        if (
            len(shape) != 2
            or shape[0] != rows
            or not shape[1]
            or self.width not in (None, shape[1])
        ):
            raise ValueError(
                f"{self.name} returned shape {shape} for {rows} rows of X, but the shape must be "
                f"({rows}, {self.width or 'm'}). Return one row for each input and one column "
                "for each weight, such as with stack(columns, axis=1)."
            )

    def on_array(self, X: np.ndarray) -> np.ndarray:
        result = self._call_numpy(X)
        self._check_shape(result.shape, len(X))
        return result

    def __call__(self, X: TensorVariable) -> TensorVariable:
        if self.traceable:
            return pt.specify_shape(pt.cast(self.function(X), "float64"), (X.shape[0], self.width))
        fixed = fixed_value(X)
        return NumpyFeatures(self)(X) if fixed is None else pt.constant(self.on_array(fixed))


def _same_values(direct: np.ndarray, traced: np.ndarray | None) -> bool:
    return (
        traced is not None
        and direct.shape == traced.shape
        and np.allclose(direct, traced, equal_nan=True)
    )


class NumpyFeatures(Op):
    """Call a feature map that PyTensor cannot trace."""

    def __init__(self, feature_map: FeatureMap) -> None:
        self.feature_map = feature_map

    def make_node(self, X: TensorVariable) -> Apply:
        shape = (X.type.shape[0], self.feature_map.width)
        return Apply(self, [X], [pt.tensor(dtype="float64", shape=shape)])

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: list) -> None:
        with shown_if_swallowed():
            outputs[0][0] = self.feature_map.on_array(inputs[0])

    def pullback(
        self, inputs: Sequence, outputs: Sequence, cotangents: Sequence
    ) -> list[TensorVariable]:
        reason = (
            f"{self.feature_map.name} uses calls that PyTensor cannot trace, so it has no "
            "derivative in X. Write it with pytensor.tensor."
        )
        return [grad_not_implemented(self, 0, inputs[0], reason)]
