"""Work for one draw of the hyperparameters, in a form that can be recorded and replayed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pmgp.conditioning.conditioned import Conditioned
from pmgp.data.aliases import Seed

Array = np.ndarray


class DrawValues(Protocol):
    """Arrays for each draw's number, as an `Evaluator` gives them."""

    @property
    def varying(self) -> Sequence[int]:
        """The positions of those that may differ between draws."""

    def __call__(self, draw: int, /) -> list[Array]: ...


@dataclass(frozen=True)
class OneArray:
    """`DrawValues` from a function that gives one array."""

    function: Callable[[int], Array]
    varying = (0,)

    def __call__(self, draw: int) -> list[Array]:
        return [self.function(draw)]


@dataclass(frozen=True)
class ArrayJob:
    """`work(conditioned, *values)`, with a list of arrays from each of the `sources`.

    The work must depend on the draw through its arguments alone, and return arrays of doubles. If
    it is called with a `count` and a `seed`, it also gets the keywords `count` and `rng`.
    """

    work: Callable[..., Sequence[Array]]
    sources: Sequence[DrawValues] = ()

    def __call__(
        self, conditioned: Conditioned, draw: int, count: int | None = None, seed: Seed = None
    ) -> Sequence[Array]:
        options = {} if count is None else {"count": count, "rng": np.random.default_rng(seed)}
        return self.work(conditioned, *(source(draw) for source in self.sources), **options)
