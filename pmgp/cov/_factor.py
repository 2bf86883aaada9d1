"""Differentiable factors of covariance matrices that may be singular."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.ops import TypeCastingOp
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorVariable

from pmgp.cov.arguments import nan_unless

_ROUNDING = 4 * np.finfo(float).eps
_INVALID = 1e-8


class HeldConstant(TypeCastingOp):
    """The identity, with no gradient. PyMC drops `disconnected_grad` from a log density."""

    def make_node(self, x: TensorVariable) -> Apply:
        return Apply(self, [x], [x.type()])

    def infer_shape(self, node: Apply, shapes: Any) -> Any:
        return shapes

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False]]

    def pullback(
        self,
        inputs: Sequence[TensorVariable],
        outputs: Sequence[TensorVariable],
        cotangents: Sequence[TensorVariable],
    ) -> list[TensorVariable]:
        return [disconnected_type()]


def whitener(matrix: TensorVariable) -> TensorVariable:
    """Give T such that T Tᵀ is a generalised inverse of W, and so W T is a factor of W.

    Cholesky fails on a singular W, and eigenvectors have no gradient at repeated eigenvalues. So
    the eigenvectors B that span W are held constant, and T = B chol(BᵀWB)⁻ᵀ carries the gradient.
    T is NaN unless W is finite, symmetric and positive semi-definite.
    """
    identity = pt.eye(matrix.shape[0], dtype="float64")
    finite = pt.all(pt.abs(matrix) < np.inf)
    matrix = pt.switch(finite, matrix, identity)

    constant = HeldConstant()(matrix)
    variances = pt.abs(pt.diagonal(constant))
    scale = pt.sqrt(pt.switch(variances > 0, variances, 1))
    correlation = constant / scale[:, None] / scale[None, :]
    eigenvalues, vectors = pt.linalg.eigh(correlation)
    largest = eigenvalues.max()
    symmetric = pt.abs(correlation - correlation.T).max() <= _INVALID
    valid = finite & symmetric & (eigenvalues.min() >= -_INVALID * largest)

    kept = valid & (eigenvalues > _ROUNDING * matrix.shape[0] * largest)
    span = vectors / scale[:, None] * (kept / pt.sqrt(pt.switch(kept, eigenvalues, 1)))
    gram = span.T @ matrix @ span + identity * ~kept
    root = pt.linalg.cholesky((gram + gram.T) / 2)
    return nan_unless(valid, pt.linalg.solve_triangular(root, span.T, lower=True).T)
