"""Writes a Gaussian random variable as a linear function of standard normals."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pmgp.gp.ops.shaped import ShapedLaw
from pmgp.graphs.folding import Folder


class Standardised(NamedTuple):
    shape: tuple[int, ...]  # of the normals
    value: Callable[[TensorVariable], TensorVariable]  # the variable, given them


def is_normal(variable: Variable) -> bool:
    return isinstance(variable.owner.op, pm.Normal.rv_type)


def shaped_law(variable: Variable) -> ShapedLaw | None:
    """Return its law, if it is the f of `LatentGP.observe`."""
    law = getattr(variable.owner.op, "law", None)
    return law if isinstance(law, ShapedLaw) else None


def standardised(variable: TensorVariable, model: pm.Model, folder: Folder) -> Standardised | None:
    """Return a free variable in that form, or None. `folder` has a value for every variable."""
    node, shape = variable.owner, folder.value(variable).shape
    op, transform = node.op, model.rvs_to_transforms[variable]
    if is_normal(variable) and transform is None:
        mean, sd = op.dist_params(node)
        return Standardised(shape, lambda z: mean + sd * z)
    if isinstance(op, pm.MvNormal.rv_type) and transform is None:
        mean, covariance = op.dist_params(node)
        if all(size == 1 for size in folder.value(covariance).shape[:-2]):
            factor = pt.linalg.cholesky(covariance.reshape((shape[-1],) * 2))
            return Standardised(
                shape, lambda z: mean + (z.reshape((-1, shape[-1])) @ factor.T).reshape(shape)
            )
    if isinstance(op, pm.ZeroSumNormal.rv_type) and op.ndim_supp == 1:
        sd = node.inputs[2]
        return Standardised(shape, lambda z: sd * (z - z.mean(axis=-1, keepdims=True)))
    if isinstance(op, pm.RandomWalk.rv_type) and transform is None and len(shape) == 1:
        first, steps = (each.owner for each in node.inputs[:2])
        if all(is_normal(each) and each.name is None for each in node.inputs[:2]):
            (start, start_sd), (drift, sd) = (x.op.dist_params(x) for x in (first, steps))
            return Standardised(
                shape,
                lambda z: pt.concatenate([start + start_sd * z[:1], drift + sd * z[1:]]).cumsum(),
            )
    if law := shaped_law(variable):
        parameters = node.inputs[2:]
        count = int(folder.value(pt.as_tensor(law.prior_size(parameters))))
        return Standardised((count,), lambda z: law.prior_draw(parameters, z))
    return None
