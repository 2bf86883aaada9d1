"""A model's free variables as the inputs of folded graphs, on the scale that samplers see."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.initial_point import convert_str_to_rv_dict, make_initial_point_expression
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar import math as scalar_math
from pytensor.tensor import TensorType, TensorVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.special import Softmax

from pmgp.errors import Declined
from pmgp.graphs.batches import shape_of, size_of
from pmgp.graphs.evaluator import is_random
from pmgp.graphs.folding import Folder
from pmgp.graphs.interpreter import interpret
from pmgp.graphs.typical import initial_values, typical
from pmgp.inference.normals import shaped_law

Array = np.ndarray
_SATURATING = scalar_math.Sigmoid, scalar_math.Erf, scalar_math.Erfc, Softmax


class Parameters:
    """A model's free variables, transformed to the real line.

    `inputs` has each free variable's unconstrained value, whose example is the initial point.

    The f of `LatentGP.observe` has the normals of its prior there, which spares it the pilot fit.
    """

    def __init__(self, model: pm.Model, initvals: Mapping[str, object] | None = None) -> None:
        if pytensor.config.floatX != "float64":
            raise Declined(f"floatX is {pytensor.config.floatX}")
        for variable in model.free_RVs:
            if variable.dtype != "float64":
                raise Declined(f"{variable.name} is not continuous")
            if not isinstance(variable.type, TensorType):
                raise Declined("the model has named dimensions from pymc.dims")
        self.model, self._root = model, Folder()
        given = initial_values(model) | convert_str_to_rv_dict(model, initvals or {})
        start = make_initial_point_expression(
            free_rvs=model.free_RVs,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies={k: v for k, v in given.items() if not isinstance(v, str)},
            return_transformed=True,
        )
        shaped = {x: law for x in model.free_RVs if (law := shaped_law(x))}
        graphs = [
            pt.zeros((int(typical(pt.as_tensor(shaped[x].prior_size(x.owner.inputs[2:])), model)),))
            if x in shaped
            else graph
            for x, graph in zip(model.free_RVs, start, strict=True)
        ]
        self.inputs: dict[Variable, TensorVariable] = {
            variable: self._root.input(variable.name, value)
            for variable, value in zip(model.free_RVs, interpret([], graphs)(), strict=True)
        }
        self.folder = self.replacing({})

    def replacing(self, graphs: Mapping[Variable, Variable]) -> Folder:
        """Return a folder of the model's graphs, with these in the place of some free variables."""
        model, replace = self.model, {}
        for variable, value in self.inputs.items():
            replace[model.rvs_to_values[variable]] = replace[variable] = value
            if law := shaped_law(variable):
                replace[variable] = law.prior_draw(variable.owner.inputs[2:], value)
            elif (transform := model.rvs_to_transforms[variable]) is not None:
                replace[variable] = transform.backward(value, *variable.owner.inputs)
        replace |= {each: model.rvs_to_values[each] for each in model.observed_RVs}
        return getattr(self, "folder", self._root).replacing(replace | dict(graphs))

    def prior_draws(
        self, variables: Sequence[Variable], count: int, rng: np.random.Generator
    ) -> Array | None:
        """Return unconstrained draws, (count, size), or None if some prior cannot be drawn from."""
        graphs = [
            each
            if (transform := self.model.rvs_to_transforms[each]) is None
            else transform.forward(each, *each.owner.inputs)
            for each in variables
        ]
        states = [x for x in ancestors(graphs) if not x.owner and isinstance(x.type, RandomType)]
        fresh = {each: each.type() for each in states}
        try:
            draw = interpret(list(fresh.values()), clone_replace(graphs, fresh))
            draws = [draw(*rng.spawn(len(states))) for _ in range(count)]
        except (NotImplementedError, ValueError, np.linalg.LinAlgError):
            return None
        return joined([np.array(each) for each in zip(*draws, strict=True)], count)


def _is_unnamed_distribution(variable: Variable) -> bool:
    return is_random(variable) and variable.name is None and isinstance(variable.type, TensorType)


def on_folded(variable: Variable, folder: Folder) -> TensorVariable:
    """Return a random variable, and any that it is made of, on folded parameters."""
    node = variable.owner
    inputs = [
        each
        if not isinstance(each.type, TensorType)
        else on_folded(each, folder)
        if _is_unnamed_distribution(each)
        else folder([each])[0]
        for each in node.inputs
    ]
    return Apply(node.op, inputs, [x.type() for x in node.outputs]).outputs[variable.index]


def log_density(model: pm.Model, variables: Sequence[Variable], folder: Folder) -> TensorVariable:
    """Return these variables' and potentials' share of the model's log density, folded.

    It is `model.logp`, without the search for measurable graphs where no variable needs that.
    """
    terms, others = [pt.constant(0.0, dtype="float64")], []
    for each in variables:
        if each in model.potentials:
            terms.append(each.sum())
            continue
        node, transform = each.owner, model.rvs_to_transforms[each]
        has_law, count = (
            hasattr(node.op, "law"),
            sum(isinstance(x.type, TensorType) for x in node.outputs),
        )
        if count > 1 or not is_random(each) or (has_law and transform is not None):
            others.append(each)
            continue
        value = model.rvs_to_values[each]
        if transform is not None:
            terms.append(transform.log_jac_det(value, *node.inputs).sum())
            value = transform.backward(value, *node.inputs)
        own = (each, value) if has_law else (on_folded(each, folder), folder([value])[0])
        terms.append(pm.logp(*own, warn_rvs=False).sum())
    [total] = folder([pt.add(*terms, model.logp(others) if others else 0.0)])
    if any(isinstance(getattr(x.op, "scalar_op", x.op), _SATURATING) for x in toposort([total])):
        # These rewrites keep such a term as log(1 − sigmoid(x)) finite, as in PyMC.
        [total] = folder([rewrite_pregrad(clone_replace(total))])
    return total


def joined(arrays: Sequence[Array], count: int) -> Array:
    """Return some variables' values at `count` points, side by side: (count, size)."""
    return np.hstack([np.empty((count, 0)), *(np.reshape(x, (count, -1)) for x in arrays)])


def split(points: Array | TensorVariable, inputs: Sequence[Variable]) -> list[Array]:
    """Undo `joined`. The leading axes may be any."""
    ends = np.cumsum([0, *map(size_of, inputs)])
    return [
        points[..., start:stop].reshape((*points.shape[:-1], *shape_of(each)))
        for each, start, stop in zip(inputs, ends, ends[1:], strict=False)
    ]
