"""K⁻¹ for some draws, as a graph on covariances with the data, shaped (draws, k, m, n)."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from functools import cached_property
from operator import methodcaller
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor import TensorVariable

from pmgp.conditioning.conditioned import Conditioned
from pmgp.graphs.host_op import HostOp
from pmgp.posterior.fit import Fit

Array = np.ndarray


def solved(conditioned: Conditioned, columns: Array | None = None) -> Array:
    """Return K⁻¹ times each replicate's `columns` (k or 1, m, n), or its residuals as m = 1.

    The result is zero at the rows that a replicate lacks.
    """
    k, n = conditioned.k, conditioned.n
    is_shared = columns is not None and len(columns) == len(conditioned.batch_solvers) == 1
    out = np.zeros((1 if is_shared else k, 1 if columns is None else columns.shape[1], n))
    for system in conditioned.batch_solvers:
        rows, own = system.rows(), [0] if is_shared else np.arange(k)[system.batch.replicates]
        R = system.batch.residuals
        if columns is not None:
            R = np.broadcast_to(columns, out.shape)[own][..., rows].reshape(-1, len(rows)).T.copy()
        found = system.run(methodcaller("solve", R)).T
        out[np.ix_(own, range(out.shape[1]), rows)] = found.reshape(len(own), -1, len(rows))
    return out


def whitener(conditioned: Conditioned) -> Array:
    """Return T with T Tᵀ = K⁻¹, (k or 1, n, n). Products with it keep the most digits."""
    systems, n = conditioned.batch_solvers, conditioned.n
    out = np.zeros((1 if len(systems) == 1 else conditioned.k, n, n))
    for system in systems:
        rows = system.rows()
        white = system.whiten(np.eye(len(rows)))
        white = np.linalg.qr(white, mode="r") if len(white) > n else white
        own = [0] if len(systems) == 1 else np.arange(conditioned.k)[system.batch.replicates]
        out[np.ix_(own, rows, range(len(white)))] = white.T
    return out


class PrecisionProduct(HostOp):
    """Multiplies by K⁻¹ through each draw's solver, where its matrix would be too large."""

    __props__ = ("token",)

    def __init__(self, fit: Fit, draws: Sequence[int]) -> None:
        self.fit, self.draws, self.token = fit, draws, uuid.uuid4().hex

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_conditioned"}

    @cached_property
    def _conditioned(self) -> list[Conditioned]:
        return [self.fit.conditioned(draw) for draw in self.draws]

    def make_node(self, columns: TensorVariable) -> Apply:
        k = 1 if len(self._conditioned[0].batch_solvers) == 1 else self.fit.k
        zeros = pt.zeros((len(self.draws), k, 1, 1))
        columns = columns if zeros.type.shape[:2] == columns.type.shape[:2] else columns + zeros
        return Apply(self, [columns], [columns.type()])

    def infer_shape(self, node: Apply | None, shapes: Any) -> Any:
        return shapes

    def compute(self, *arrays: Array) -> Sequence[Array]:
        with np.errstate(all="ignore"):
            return [np.stack(list(map(solved, self._conditioned, arrays[0])))]

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        return [self(cotangents[0])]
