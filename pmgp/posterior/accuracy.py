"""Reports an approximate observation model's error, and refuses results that it would spoil."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pmgp.likelihoods.observation_model import ApproximationError

# The most that the mean may be off, in sds, and the log of the sd: on average over the rows, and
# in the worst row. At these limits a 95% band holds about 90% on average, and 70% at the least.
_MOST_ON_AVERAGE, _MOST_IN_A_ROW = (0.25, 0.2), (0.75, 0.5)


@dataclass(frozen=True)
class Accuracy:
    """The size of the error in each observed row, averaged over some draws."""

    centre: np.ndarray
    width: np.ndarray

    @classmethod
    def of(cls, errors: Sequence[ApproximationError]) -> Accuracy:
        return cls(*np.nan_to_num(np.abs(errors), nan=np.inf).mean(axis=0))

    @property
    def is_misleading(self) -> bool:
        limits = zip((self.centre, self.width), _MOST_ON_AVERAGE, _MOST_IN_A_ROW, strict=True)
        return any(each.mean() > mean or each.max() > most for each, mean, most in limits)

    @property
    def attrs(self) -> dict[str, float]:
        width = np.expm1(self.width.mean())
        return {"centre_error": float(self.centre.mean()), "width_error": float(width)}

    def __str__(self) -> str:
        centre, width = self.attrs.values()
        return f"centre off by {centre:.2f} sd, width by {width:.0%}"

    def explain(self) -> str:
        return (
            f"On these data, f has its {self} on average over the rows, and by "
            f"{self.centre.max():.2f} sd and {np.expm1(self.width.max()):.0%} at most."
        )

    def require(self) -> None:
        if self.is_misleading:
            raise ValueError(
                f"Laplace's approximation would mislead. {self.explain()} The posterior is far "
                "from Gaussian, as it is where the classes separate or the counts are all zero "
                "under a wide prior. Use pmgp.LatentGP, whose observe takes the same arguments "
                "and is exact."
            )
