"""A user's `likelihood`, traced once, with the values that it reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors, toposort, walk
from pytensor.scalar import Cast
from pytensor.tensor import TensorType, TensorVariable
from pytensor.tensor.random.basic import BetaBinomialRV, BinomialRV
from pytensor.tensor.random.type import RandomType

from pmgp.data.aliases import Numeric
from pmgp.data.labels import common_rows, row_labels
from pmgp.data.tables import as_array, numbers
from pmgp.graphs.evaluator import is_random
from pmgp.graphs.interpreter import interpret, known_shape
from pmgp.graphs.typical import typical
from pmgp.likelihoods.offset import scalar_op
from pmgp.likelihoods.rows import RowLikelihood
from pmgp.likelihoods.symbolic.density import Shapes
from pmgp.likelihoods.truncated import with_bounded_truncation

Array = np.ndarray

EXAMPLE = "lambda f: pm.Poisson.dist(pm.math.exp(f))"
_DRAWN_AT_ONCE = 2**18
_HAS_TRIALS = BinomialRV, BetaBinomialRV


@dataclass(frozen=True, eq=False)
class Outcome:
    """The distribution of the observations, as a graph of stand-ins.

    `stand_ins` go with `inputs`: first the values by row, then what the function closed over.
    """

    distribution: TensorVariable
    f: TensorVariable
    stand_ins: Sequence[TensorVariable]
    names: Sequence[str]  # of the values by row
    inputs: Sequence[TensorVariable]
    shapes: Shapes = ()  # of the inputs, when the function was traced

    @classmethod
    def of(cls, likelihood: Any, data: Mapping[str, TensorVariable], n: int) -> Outcome:
        f = pt.dvector("f")
        columns = {k: v.type.clone(shape=(None, *v.type.shape[1:]))() for k, v in data.items()}
        distribution = _traced(likelihood, f, columns)
        for name, column in columns.items():
            real = {**columns, name: column.type.clone(dtype="float64")()}
            if column.dtype != "float64" and (
                own := _in_reals(likelihood, f, real, name, distribution)
            ):
                columns, distribution = real, own[0]
        closed = _closed_over(distribution, [f, *columns.values()], n)
        stand_ins = {each: each.type() for each in closed}
        # A constant may share its memory with the user's array.
        own = [pt.constant(x.data.copy()) if isinstance(x, Constant) else x for x in closed]
        return cls(
            clone_replace(distribution, stand_ins),
            f,
            [*columns.values(), *stand_ins.values()],
            list(data),
            [*data.values(), *own],
            [known_shape(each) for each in (*data.values(), *own)],
        )

    @cached_property
    def rows(self) -> RowLikelihood:
        return RowLikelihood(
            self.distribution, self.f, self.stand_ins, len(self.names), self.shapes
        )

    @cached_property
    def _sampler(self) -> tuple[Callable[..., Array], int]:
        states = [x for x in ancestors([self.distribution]) if _is_random_state(x)]
        fresh = {each: each.type() for each in states}
        graph = with_bounded_truncation(clone_replace(self.distribution, fresh))
        return interpret([self.f, *self.stand_ins, *fresh.values()], graph), len(states)

    def draw(self, f: Array, inputs: Sequence[Array], rng: np.random.Generator) -> Array:
        """Return an observation for each entry of f, whose last axis runs over the rows."""
        (sample, states), count = self._sampler, len(self.names)
        inputs = [np.asarray(x, like.dtype) for x, like in zip(inputs, self.stand_ins, strict=True)]
        curves = f.reshape(-1, f.shape[-1])
        at_once = 1 if self.closes_over_rows(inputs) else max(_DRAWN_AT_ONCE // f.shape[-1], 1)
        draws = np.empty(curves.shape)
        for some in (slice(start, start + at_once) for start in range(0, len(curves), at_once)):
            columns = [np.concatenate([each] * len(curves[some])) for each in inputs[:count]]
            given = curves[some].ravel(), *columns, *inputs[count:], *rng.spawn(states)
            draws[some] = sample(*given).reshape(-1, f.shape[-1])
        return draws.reshape(f.shape)

    @cached_property
    def tail_index(self) -> Callable[..., Array] | None:
        """For Student's and Cauchy's families, ν from f and the inputs: moments below ν exist."""
        node, name = self.distribution.owner, type(self.distribution.owner.op).__name__
        if name not in ("StudentTRV", "HalfStudentTRV", "CauchyRV", "HalfCauchyRV"):
            return None
        nu = node.op.dist_params(node)[0] if "Student" in name else pt.ones(())
        return interpret([self.f, *self.stand_ins], nu)

    def closes_over_rows(self, inputs: Sequence[Array]) -> bool:
        """Whether it holds values by row other than through `data`, and so fits only those rows."""
        if "_closes" not in vars(self):
            vars(self)["_closes"] = not all(self._takes(inputs, count) for count in (2, 3))
        return vars(self)["_closes"]

    def _takes(self, inputs: Sequence[Array], rows: int) -> bool:
        own = [x[[0] * rows] if i < len(self.names) else x for i, x in enumerate(inputs)]
        try:
            return self.rows.unchecked(np.ones(rows), np.ones(rows), own).shape == (rows,)
        except (ValueError, IndexError, AssertionError):
            return False


def _is_random_state(variable: Variable) -> bool:
    return variable.owner is None and isinstance(variable.type, RandomType)


def _traced(
    likelihood: Callable[..., TensorVariable], f: TensorVariable, columns: Mapping[str, Any]
) -> TensorVariable:
    if not callable(likelihood):
        raise TypeError(f"likelihood is {likelihood!r}. Pass a function such as {EXAMPLE}.")
    with pm.Model(model=None) as scratch:
        try:
            distribution = likelihood(f, **columns)
        except TypeError as error:
            given = ", ".join(["f", *(f"{name}=..." for name in columns)])
            raise TypeError(
                f"likelihood({given}) failed: {error}. It must take f and each key of data, and "
                f"return a distribution, as {EXAMPLE} does."
            ) from error
    if scratch.named_vars:
        raise ValueError(
            f"likelihood creates the model variable {next(iter(scratch.named_vars))!r}. Create "
            f"priors before it, and return a .dist(), as {EXAMPLE} does."
        )
    if not (
        isinstance(distribution, TensorVariable) and any(map(is_random, ancestors([distribution])))
    ):
        raise TypeError(
            f"likelihood returned {distribution!r}. Return a distribution, as {EXAMPLE} does."
        )
    if f not in set(ancestors([distribution])):
        raise ValueError(f"likelihood does not use f. Pass a function such as {EXAMPLE}.")
    return distribution


def _in_reals(
    likelihood: Callable[..., TensorVariable],
    f: TensorVariable,
    columns: Mapping[str, Any],
    name: str,
    before: Variable,
) -> list[TensorVariable]:
    """Return the distribution with one column in reals, unless that indexes or counts."""
    try:
        distribution = _traced(likelihood, f, columns)
    except (TypeError, ValueError, IndexError, NotImplementedError):
        return []
    counts = []
    for node in toposort([distribution]):
        if isinstance(scalar_op(node.outputs[0]), Cast) and node.outputs[0].dtype.startswith("int"):
            counts.append(node.inputs[0])
        elif isinstance(op := getattr(node.op, "base_rv_op", node.op), _HAS_TRIALS):
            counts.append(op.dist_params(node)[0])
    # A size that follows from the column makes no count of its values.
    reached = walk(counts, lambda x: x.owner.inputs if x.owner and x.ndim else [])
    is_count = columns[name] in reached or distribution.dtype != before.dtype
    return [] if is_count else [distribution]


def _closed_over(distribution: Variable, own: Sequence[Variable], n: int) -> list[Variable]:
    """Return the model's variables that the graph reads, and any constants by row."""

    def is_outside(each: Variable) -> bool:
        if not isinstance(each.type, TensorType):
            return False
        if isinstance(each, Constant):
            return n > 1 and each.data.shape[:1] == (n,) and each.dtype.startswith("float")
        named = each.name is not None or isinstance(each, SharedVariable)
        return named and set(own).isdisjoint(ancestors([each]))

    def parents(each: Variable) -> list[Variable]:
        return [] if each.owner is None or is_outside(each) else each.owner.inputs

    return list(filter(is_outside, walk([distribution], parents)))


def read_data(
    data: Mapping[str, Numeric] | None, n: int, rows: pd.Index | None, where: str
) -> dict[str, TensorVariable]:
    """Return each of the values by row as a tensor. Whole numbers stay so, as they may index."""
    if data is not None and not isinstance(data, Mapping | pd.DataFrame):
        raise TypeError(f'data is a {type(data).__name__}. Pass a dict, such as {{"exposure": e}}.')
    found = {}
    for key, values in () if data is None else data.items():
        name = f"data[{key!r}]"
        common_rows({where: rows, name: row_labels(values)})
        tensor = values if isinstance(values, Variable) else pt.constant(_column(name, values, n))
        if (shape := typical(tensor).shape)[:1] != (n,):
            raise ValueError(
                f"{where} has {n} rows but {name} has shape {shape}. Pass one value for each row."
            )
        found[str(key)] = tensor
    return found


def _column(name: str, values: Any, n: int) -> Array:
    array = numbers(name, values)
    if np.asarray(as_array(name, values)).dtype.kind in "iub":
        array = array.astype(np.int64)
    return np.full(n, array) if not array.ndim else array
