"""The variance that `InducingPoints` and `HilbertSpace` omit, which every prediction adds back.

It is independent from point to point. With k the exact prior variance and q the approximate one,
k − q has two parts:

- *Detail* that the features cannot represent. No data reduce it, so it is added everywhere. For
  `InducingPoints` that is all of k − q (Quiñonero-Candela and Rasmussen, 2005).
- The *edge* loss e, where a `HilbertSpace`'s boundary pulls f to zero. It is smooth, so the sines
  absorb it among the data. With ê its value at the nearest point of the data's bounding box,
  (e − ê)²/e is added: nothing inside the box, and nearly the whole prior at a distant boundary.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmgp.algebra.covariance import prior_spread
from pmgp.binding.regression import Regression
from pmgp.cov import HilbertSpace
from pmgp.data.aliases import TableLike
from pmgp.graphs.tensors import as_tensor
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict.at_inputs import AtInputs
from pmgp.posterior.quantity import Quantity
from pmgp.structure.reader import read
from pmgp.structure.structure import Structure

Array = np.ndarray
# The least and the greatest value of each column, for all points or for each: (2, 1 or m, p).
type Box = Array


def kernel_versions(regression: Regression) -> list[Structure]:
    """Return the exact kernel, its approximation without boundaries, and the fitted one."""
    own, exact = regression.structure, regression.exact
    assert exact is not None
    if not any(isinstance(kernel, HilbertSpace) for kernel in own.finite.values()):
        return [exact, own]
    edgeless = read(
        own.cov_func, own.noise, own.width, regression.encoding, lambda x: x.without_edges()
    )
    return [exact, edgeless, own]


def omitted[T: (Array, TensorVariable)](
    priors: Sequence[T], at_nearest: Sequence[T], maximum: Callable[[Any, Any], T] = np.maximum
) -> T:
    """Return the variance to add, from the prior variances under each of the `kernel_versions`.

    `at_nearest` has those in the data's box, or is empty if there are no data.
    """

    def detail_and_edge(variances: Sequence[T]) -> tuple[T, T]:
        exact, edgeless, own = variances[0], variances[-2], variances[-1]
        detail = maximum(exact - (maximum(edgeless, own) if len(variances) > 2 else own), 0.0)
        return detail, maximum(exact - own, 0.0) - detail

    detail, edge = detail_and_edge(priors)
    if len(priors) == 2 or not at_nearest:
        return detail + edge
    return detail + maximum(edge - detail_and_edge(at_nearest)[1], 0.0) ** 2 / maximum(edge, 1e-100)


def approximate_parts(fit: Fit, quantities: Sequence[Quantity]) -> list[Quantity]:
    """Return each summand with a named approximation in it, as a quantity of its own."""
    chosen = {summand for each in quantities if not each.rows for summand in each.summands}
    return [
        replace(quantities[0], summands=frozenset([summand]), means=())
        for summand in sorted(chosen & fit.structure.approximate)
    ]


def nearest_in_box(fit: Fit, X: Array, box: Box | None = None) -> Array | None:
    """Return X moved into the box, which is by default that of the observed rows, if any."""
    if box is None and fit.has_data:
        seen = fit.inputs[~np.isnan(fit.observed).all(axis=0)]
        box = np.array([[seen.min(axis=0)], [seen.max(axis=0)]])
    if box is None:
        return None
    nearest, groups = np.clip(X, *box).astype(X.dtype), list(fit.structure.index_columns())
    nearest[:, groups] = X[:, groups]
    return nearest


class OmittedVariance:
    """The omitted variance of some quantities at the inputs X from `Quantity.stack`, by draw.

    `box` is the bounding box of the rows that each point is predicted from, if those are not all
    the data. It is NaN for a point that is predicted from no row.
    """

    def __init__(
        self, fit: Fit, quantities: Sequence[Quantity], X: Array, box: Box | None = None
    ) -> None:
        self.parts = approximate_parts(fit, quantities)
        if not self.parts:
            return
        self.is_contrast, structures = quantities[0].is_contrast, kernel_versions(fit.regression)
        self.has_data = True if box is None else ~np.isnan(box[0, :, 0])
        nearest = nearest_in_box(fit, X, None if box is None else np.where(np.isnan(box), X, box))
        self.inputs = [
            [(each, AtInputs(fit, each, self.parts, at, self.is_contrast)) for each in structures]
            for at in ([X] if nearest is None or len(structures) == 2 else [X, nearest])
        ]

    def by_summand(self, draw: int) -> dict[int, Array]:
        """Return each approximate summand's variance (m,), after any contrast."""
        if not self.parts:
            return {}
        points = [[(structure, at(draw)[0]) for structure, at in each] for each in self.inputs]
        found = {}
        for part in self.parts:
            priors, *nearest = ([self._prior(part, *x) for x in each] for each in points)
            at_nearest = [self.has_data * x for each in nearest for x in each]
            found[min(part.summands)] = omitted(priors, at_nearest)
        return found

    def __call__(self, draw: int) -> Array:
        return sum(self.by_summand(draw).values(), np.zeros(1))

    def _prior(self, part: Quantity, structure: Structure, points: Any) -> Array:
        if not self.is_contrast:
            return prior_spread(part.terms(structure), points, "diagonal")
        covariance = prior_spread(part.terms(structure), points, "full")
        return np.diag(part.combine(part.combine(covariance), axis=0))


def omitted_graph(
    regression: Regression, summand: int, Xnew: TableLike, has_data: bool = True
) -> TensorVariable:
    """Return one summand's omitted variance at inputs that may be symbolic."""
    structures, data, Xnew = kernel_versions(regression), regression.X, as_tensor("Xnew", Xnew)
    y = regression.y if regression.y.ndim == 2 else regression.y[None]
    seen = as_tensor("X", data)[~pt.isnan(y).all(axis=0)]
    is_group = np.isin(np.arange(structures[0].width), list(structures[0].index_columns()))
    nearest = pt.switch(is_group, Xnew, pt.clip(Xnew, seen.min(axis=0), seen.max(axis=0)))
    nearest = pt.specify_shape(nearest, Xnew.type.shape)
    priors, at_nearest = (
        [x.variance(X, data, [summand]) for x in structures] for X in (Xnew, nearest)
    )
    return omitted(priors, at_nearest if has_data else [], pt.maximum)
