"""Runs an `ArrayJob` for many draws from a recording, solver and all."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pmgp.conditioning.conditioned import Conditioned
from pmgp.conditioning.jobs import ArrayJob, DrawValues
from pmgp.data.aliases import Seed
from pmgp.jit.recording import NotRecordable
from pmgp.jit.replayed import Replayed

Array = np.ndarray


class _Normals:
    """Hands out a vector of standard normals in turn, as the generator that drew it would have."""

    def __init__(self, normals: Array) -> None:
        self.normals, self.used = normals, 0

    def standard_normal(self, shape: tuple[int, ...]) -> Array:
        start, self.used = self.used, self.used + math.prod(shape)
        if self.used > len(self.normals):
            raise NotRecordable("This draw takes more normals than the first did.")
        return self.normals[start : self.used].reshape(shape)

    def __getattr__(self, name: str) -> Any:
        raise NotRecordable(f"Only standard normals are replayed, and not {name}.")


class _Counting:
    """A generator that counts its standard normals."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.used = rng, 0

    def standard_normal(self, shape: tuple[int, ...]) -> Array:
        self.used += math.prod(shape)
        return self.rng.standard_normal(shape)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rng, name)


def _work(
    job: ArrayJob,
    condition: Callable[[Sequence[Array]], Conditioned],
    ends: Sequence[int],
    count: int | None,
    *arrays: Array,
) -> Sequence[Array]:
    data, *values = (list(arrays[a:b]) for a, b in itertools.pairwise(ends))
    options = {} if count is None else {"count": count, "rng": _Normals(arrays[-1])}
    return job.work(condition(data), *values, **options)


class ReplayedJob:
    """Gives what the job does. `condition` makes a `Conditioned` from the arrays of the `data`."""

    def __init__(
        self,
        job: ArrayJob,
        data: DrawValues,
        condition: Callable[[Sequence[Array]], Conditioned],
        calls: int,
    ) -> None:
        self.job, self.calls = job, calls
        self.sources = [data, *job.sources]
        self.ends = [0, *itertools.accumulate(len(source(0)) for source in self.sources)]
        starts = zip(self.ends, self.sources, strict=False)
        self.varying = [start + place for start, source in starts for place in source.varying]
        # With no cycle through `self`, the recordings are freed as soon as this job is.
        self._work = partial(_work, job, condition, self.ends)
        self._plain = Replayed(partial(self._work, None), self.varying, calls)
        # For each number of random curves: their recording, and how many normals it takes.
        self._random: dict[int, tuple[Replayed, int]] = {}

    def __call__(
        self, conditioned: Conditioned, draw: int, count: int | None = None, seed: Seed = None
    ) -> Sequence[Array]:
        if count is not None and count not in self._random:
            rng, values = _Counting(np.random.default_rng(seed)), self.job.sources
            found = self.job.work(conditioned, *(x(draw) for x in values), count=count, rng=rng)
            varying = [*self.varying, self.ends[-1]]
            replayed = Replayed(partial(self._work, count), varying, self.calls)
            self._random[count] = replayed, rng.used
            return found
        arrays, replayed = [x for source in self.sources for x in source(draw)], self._plain
        if count is not None:
            replayed, normals = self._random[count]
            arrays.append(np.random.default_rng(seed).standard_normal(normals))
        return replayed.attempt(*arrays) or self.job(conditioned, draw, count, seed)
