"""A stand-in whose draws are bent to the likelihood's skew, so that their weights stay even.

Over thousands of rows, the cubic terms l‴ (x³ − 3 v x)/6 of the log weight add up to a large
variance. Here x is a row's η less its mean, and v is its variance. With Σ = (K⁻¹ + S⁻¹)⁻¹, the map

    η → η + Σ s,   s = l‴ (x² − v)/6

cancels them to first order. The draw's density changes by −sᵀ(deviation + Σ s/2), and the Jacobian
is det(I + Σ s′), which is a ratio of two evidences' determinants. So the weights are still exact.
The slope s′ levels off at half of 1/S, which keeps the map one to one.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmgp.graphs.folding import Folder
from pmgp.inference.covariance import NoisyCovariance
from pmgp.inference.reading import Block
from pmgp.inference.sites import Draw, Estimate, RowLaw, StandIn

Array = np.ndarray


class SkewedStandIn(StandIn):
    def __init__(
        self,
        block: Block,
        folder: Folder,
        law: RowLaw,
        around: tuple[Array, Array],
        at_the_fit: Callable[[TensorVariable], Array],
        fixed: bool,
    ) -> None:
        super().__init__(block, folder, law, around, at_the_fit, fixed)
        (self.mean, self.variance), sd = around, np.sqrt(around[1])
        near, far = (law(self.mean + k * sd) - law(self.mean - k * sd) for k in (1, 2))
        third = at_the_fit((far - 2 * near) / (2 * sd**3))
        self.third = np.where(np.isfinite(third), third, 0.0)

    def _bend(self, draw: Draw) -> tuple[TensorVariable, TensorVariable]:
        """Return s, and S s′."""
        x = draw.centre + draw.deviation - self.mean
        reach = self.third * self.variances * x / 1.5
        root = pt.sqrt(1 + reach**2)
        return self.third * (x**2 / (3 * (root + 1)) - self.variance / 6), reach / (2 * root)

    def shift(self, noise: TensorVariable) -> TensorVariable:
        return self.variances * self._bend(self.draw(noise))[0]

    def estimate(self, noise: TensorVariable) -> Estimate:
        draw, S, n = self.draw(noise), self.variances, len(self.block.y)
        s, slope = self._bend(draw)
        moved = S * (s - self.covariance.solve((S * s)[:, None])[0][:, 0])
        bent = NoisyCovariance(self.block.kernel, S / (1 + slope), self.covariance.folder)
        log_determinant = -2 * bent.log_density(pt.zeros(n), pt.zeros(1)) - n * np.log(2 * np.pi)
        log_jacobian = log_determinant - draw.log_determinant + pt.log1p(slope).sum()
        deviation = draw.deviation + moved
        log_weight = self.log_weight(draw.centre + deviation) + log_jacobian
        log_weight -= (s * (draw.deviation + moved / 2)).sum()
        # There is no opposite draw to choose.
        return Estimate(draw.log_evidence + log_weight, pt.constant(np.inf), draw.centre, deviation)
