"""Each kind of leaf on a list of pairs of inputs, with the way back to its parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from pmgp.algebra import pair_loops as loops
from pmgp.algebra.atoms import Oscillator, elapsed
from pmgp.algebra.form import Kind, Leaf
from pmgp.algebra.points import Gradient, Points
from pmgp.algebra.profiles import profile
from pmgp.errors import InvalidKernelError
from pmgp.jit.extended import as_doubles, dot, sums_by

Array = np.ndarray
# A leaf's values, and a function of their adjoint that adds to a gradient. That function holds
# only where the left and the right points are the same.
type Evaluated = tuple[Array, Callable[[Array, Gradient], None]]

# Work on about this many pairs at a time stays in the processor's cache.
_PANEL = 32_000


class PairList:
    """Left row `rows[r]` with each right row from `starts[r]` up to `stops[r]`."""

    def __init__(self, rows: Array, starts: Array, stops: Array) -> None:
        self.ranges = rows, starts, stops
        self.lengths = stops - starts
        self.size = int(self.lengths.sum())

    @staticmethod
    @lru_cache(maxsize=8)
    def all(left: int, right: int) -> PairList:
        return PairList(np.arange(left), np.zeros(left, np.intp), np.full(left, right))

    def indices(self) -> tuple[Array, Array]:
        rows, starts, _ = self.ranges
        shifts = starts - (np.cumsum(self.lengths) - self.lengths)
        return np.repeat(rows, self.lengths), np.arange(self.size) + np.repeat(shifts, self.lengths)

    @cached_property
    def panels(self) -> list[tuple[slice, PairList]]:
        """Return the list in pieces, each with its place among the pairs."""
        return list(self._split())

    def _split(self) -> Iterator[tuple[slice, PairList]]:
        ends = np.cumsum(self.lengths)
        cuts = [0, *(np.flatnonzero(np.diff(ends // _PANEL)) + 1).tolist(), len(ends)]
        done = 0
        for start, stop in pairwise(cuts):
            panel = PairList(*(each[start:stop] for each in self.ranges))
            yield slice(done, done + panel.size), panel
            done += panel.size


def parameter(points: Points, leaf: Leaf, place: int) -> Array:
    """Return a parameter that has one value for each of the leaf's columns."""
    values = points.values[leaf.parameters[place]].ravel()
    if values.size == 1:
        return values.repeat(leaf.width)
    return values if leaf.component < 0 else values[[leaf.component]]


def shape_of(points: Points, leaf: Leaf) -> float:
    shaped = leaf.kind in (Kind.BESSEL, Kind.RAT_QUAD)
    return points.values[leaf.parameters[1]].item() if shaped else 0.0


def phases(inputs: Array, origin: Array, period: Array) -> Array:
    """Return 2π (x − origin)/period, with whole turns removed before anything is rounded."""
    return np.fmod(inputs - origin, period) * (2 * np.pi / period)


def _coordinates(points: Points, leaf: Leaf, right: Points) -> Array:
    """Return the inputs as p × n. On circles, a Periodic kernel is an ExpQuad."""
    periodic = leaf.kind is Kind.PERIODIC
    if periodic and (leaf, "origin") not in right.memo:
        right.memo[leaf, "origin"] = right.inputs(leaf)[0].copy()
    key = leaf, right.memo[leaf, "origin"].tobytes() if periodic else None
    if key not in points.memo:
        inputs = points.inputs(leaf)
        if periodic:
            angles = phases(inputs, right.memo[leaf, "origin"], parameter(points, leaf, 1))
            inputs = 0.5 * np.hstack([np.cos(angles), np.sin(angles)])
        points.memo[key] = np.ascontiguousarray(inputs.T)
    return points.memo[key]


def _radial(leaf: Leaf, left: Points, right: Points, pairs: PairList) -> Evaluated:
    here, there = (right.number(_coordinates(each, leaf, right)) for each in (left, right))
    periodic = leaf.kind is Kind.PERIODIC
    ls = parameter(right, leaf, 0)
    scale = np.tile(1 / ls, 2) if periodic else 1 / ls
    q = np.empty_like(there, shape=pairs.size)
    loops.square_distances(pairs.ranges, here, there, scale, q)
    value, by_q, by_shape = profile(leaf, q, shape_of(right, leaf))

    def pull(adjoint: Array, gradient: Gradient) -> None:
        if by_shape is not None and leaf.parameters[1] in gradient.wanted:
            gradient.add(leaf.parameters[1], dot(adjoint, by_shape()))
        weights = by_q() * adjoint
        if leaf.parameters[0] in gradient.wanted:
            moments = np.zeros_like(there, shape=len(scale))
            loops.square_moments(pairs.ranges, here, there, weights, moments)
            by_ls = (-2 * moments * scale**3).reshape(-1, len(ls)).sum(axis=0)
            gradient.add(leaf.parameters[0], by_ls, leaf.component)
        if leaf.slot in gradient.wanted or (periodic and leaf.parameters[1] in gradient.wanted):
            pulled = np.zeros_like(there)
            loops.pull_coordinates(pairs.ranges, there, weights, 1.0, pulled)
            by_input = -2 * pulled.T * scale**2
            if periodic:
                p, period = len(ls), parameter(right, leaf, 1)
                turning = by_input[:, p:] * there[:p].T - by_input[:, :p] * there[p:].T
                by_input = turning * (2 * np.pi / period)
                spans = right.inputs(leaf) - right.memo[leaf, "origin"]
                gradient.add(leaf.parameters[1], -(by_input * spans).sum(axis=0) / period)
            gradient.add_rows(right, leaf, by_input)

    return value, pull


def _features(leaf: Leaf, left: Points, right: Points, pairs: PairList) -> Evaluated:
    here, there = (right.number(_coordinates(each, leaf, right)) for each in (left, right))
    value = np.empty_like(there, shape=pairs.size)
    loops.dot_products(pairs.ranges, here, there, value)

    def pull(adjoint: Array, gradient: Gradient) -> None:
        if leaf.slot in gradient.wanted:
            pulled = np.zeros_like(there)
            loops.pull_coordinates(pairs.ranges, there, adjoint, 0.0, pulled)
            gradient.add_rows(right, leaf, pulled.T)

    return value, pull


def _ends(leaf: Leaf, left: Points, right: Points, pairs: PairList) -> tuple[Array, Array]:
    """Return the one input column at each end of each pair."""
    i, j = pairs.indices()
    return _coordinates(left, leaf, right)[0, i], _coordinates(right, leaf, right)[0, j]


def _pull_ends(
    leaf: Leaf, points: Points, pairs: PairList, amounts: tuple[Array, Array], gradient: Gradient
) -> None:
    if leaf.slot in gradient.wanted:
        ends = zip(pairs.indices(), amounts, strict=True)
        first, second = (sums_by(rows, amount, len(points)) for rows, amount in ends)
        gradient.add_rows(points, leaf, (first + second)[:, None])


def oscillate(leaf: Leaf, points: Points, lags: Array) -> tuple[Oscillator, Array, Array]:
    """Return the leaf's atom, the scaled distances and the atom's basis at them."""
    atom = Oscillator(leaf)
    s = lags * np.sign(as_doubles(lags)) * atom.rate(points.values)
    basis = np.empty_like(s, shape=(atom.count, len(lags)))
    atom.fill(s, points.values, points.number, basis)
    return atom, s, basis


def _oscillator(leaf: Leaf, left: Points, right: Points, pairs: PairList) -> Evaluated:
    lags = np.subtract(*map(right.number, _ends(leaf, left, right, pairs)))
    atom, s, basis = oscillate(leaf, right, lags)

    def pull(adjoint: Array, gradient: Gradient) -> None:
        adjoints = np.zeros_like(basis)
        adjoints[0] = adjoint
        atom.pull(s, basis, adjoints, right.values, gradient)
        by_lag = adjoint * basis[2] * np.sign(as_doubles(lags)) * atom.rate(right.values)
        _pull_ends(leaf, right, pairs, (by_lag, -by_lag), gradient)

    return basis[0], pull


def _brownian(leaf: Leaf, left: Points, right: Points, pairs: PairList) -> Evaluated:
    origin = right.values[leaf.parameters[0]]
    s, t = (elapsed(end, origin) for end in _ends(leaf, left, right, pairs))
    early, late, first = right.number(np.minimum(s, t)), right.number(np.maximum(s, t)), s <= t

    def pull(adjoint: Array, gradient: Gradient) -> None:
        by_early = adjoint * (1.0 if leaf.order == 1 else early * (late - early / 2))
        by_late = adjoint * (0.0 if leaf.order == 1 else early**2 / 2)
        gradient.add(leaf.parameters[0], -(by_early + by_late).sum())
        amounts = by_early * first + by_late * ~first, by_late * first + by_early * ~first
        _pull_ends(leaf, right, pairs, amounts, gradient)

    return early if leaf.order == 1 else early**2 * (late / 2 - early / 6), pull


def _group(leaf: Leaf, left: Points, right: Points, pairs: PairList) -> Evaluated:
    return np.equal(*_ends(leaf, left, right, pairs)).astype(float), lambda *_: None


def _coregion(leaf: Leaf, left: Points, right: Points, pairs: PairList) -> Evaluated:
    B = right.values[leaf.parameters[0]]
    ends = np.array(_ends(leaf, left, right, pairs))
    outputs = np.clip(ends, 0, len(B) - 1).astype(np.intp)
    if np.any(outputs != ends):
        raise InvalidKernelError(
            f"Column {leaf.columns[0]} of the inputs holds {ends[outputs != ends][0]:g}, but "
            f"Coregion has {len(B)} outputs. Number them with whole numbers from 0 to {len(B) - 1}."
        )
    entries = outputs[0] * len(B) + outputs[1]

    def pull(adjoint: Array, gradient: Gradient) -> None:
        by_entry = sums_by(entries, adjoint, B.size).reshape(B.shape)
        gradient.add(leaf.parameters[0], (by_entry + by_entry.T) / 2)

    return ((B + B.T) / 2).ravel()[entries], pull


def _opaque(leaf: Leaf, left: Points, right: Points, pairs: PairList) -> Evaluated:
    i, j = pairs.indices()
    i, j = left.places(i), right.places(j)
    table = left.values[leaf.slot] if left is right else left.crosses[leaf.slot]
    entries = i if table.ndim == 1 else i * table.shape[1] + j

    def pull(adjoint: Array, gradient: Gradient) -> None:
        if leaf.slot in gradient.wanted:
            gradient.slots[leaf.slot].reshape(-1)[entries] += gradient.weight * adjoint

    return table.take(entries) if table.flags.c_contiguous else table.flat[entries], pull


_OTHERS = {
    Kind.FEATURES: _features,
    Kind.OSCILLATOR: _oscillator,
    Kind.BROWNIAN: _brownian,
    Kind.GROUP: _group,
    Kind.COREGION: _coregion,
    Kind.OPAQUE: _opaque,
}


def evaluate(leaf: Leaf, left: Points, right: Points, pairs: PairList) -> Evaluated:
    return _OTHERS.get(leaf.kind, _radial)(leaf, left, right, pairs)
