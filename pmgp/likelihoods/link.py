"""How a GP meets its data when it is not by Gaussian noise."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmgp.likelihoods.colour import describe_jitter
from pmgp.likelihoods.laplace import LaplaceInputs
from pmgp.likelihoods.outcome import Outcome
from pmgp.likelihoods.rows import RowLikelihood
from pmgp.solvers.observations import EvidenceInputs
from pmgp.structure.structure import Structure

LAPLACE_COST = (
    "Laplace's approximation: a gradient takes about 8 times as long as one of the solver's."
)


@dataclass(frozen=True, eq=False)
class Link:
    """Draws of `f` stand for observations. With none, Laplace's sites for the `outcome` do."""

    outcome: Outcome | None
    f: TensorVariable | None = None
    jitter: float | None = None  # what the user asked for in f

    @property
    def is_laplace(self) -> bool:
        return self.f is None

    @property
    def name(self) -> str:
        return "LaplaceGP" if self.is_laplace else "LatentGP"

    def note(self, structure: Structure) -> str:
        if self.is_laplace:
            return "approximate, by Laplace"
        return f"f is sampled, and has {describe_jitter(structure, self.jitter)}"


def laplace_inputs(
    prior: EvidenceInputs[Any], variance: Any, rows: RowLikelihood, y: TensorVariable, inputs: Any
) -> LaplaceInputs:
    """Return the inputs of a search for the mode that starts at the mean."""
    parameters = rows.parameters(y, inputs)
    total = pt.atleast_1d(variance + prior.noise.mean())
    return LaplaceInputs(y, prior.mean, prior.noise, total, np.zeros(0), prior.slots, parameters)
