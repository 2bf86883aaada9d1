"""A sum of terms as one linear system: a block of the state for each product of atoms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np

from pmgp.algebra import taylor
from pmgp.algebra.atoms import Atom, Drift, Number, Rotation, atom_of
from pmgp.algebra.features import Loadings, harmonic_weights, width
from pmgp.algebra.form import Kind, Leaf, Term, leaves_of
from pmgp.algebra.points import Gradient, Points
from pmgp.jit.extended import as_doubles, dot

Array = np.ndarray

_ATOMIC = (Kind.MATERN, Kind.COSINE, Kind.OSCILLATOR, Kind.BROWNIAN)
TIMED = (*_ATOMIC, Kind.PERIODIC)


class _Block(NamedTuple):
    term: Term
    atoms: tuple[Atom, ...]
    harmonics: tuple[tuple[Leaf, int], ...]  # which term of each Periodic's series this is
    feature: int  # which of the term's features scales it
    states: slice
    divisor: int


def state_size(terms: tuple[Term, ...], points: Points, harmonics: Mapping[Leaf, int]) -> int:
    return sum(
        width(term.of_kind(Kind.FEATURES, Kind.PERIODIC), points, harmonics)
        * math.prod(leaf.order or 2 for leaf in term.of_kind(*_ATOMIC))
        for term in terms
    )


class StateModel:
    """The layout of the state, and the maps between parameters and the system's arrays."""

    def __init__(
        self, terms: tuple[Term, ...], points: Points, harmonics: Mapping[Leaf, int]
    ) -> None:
        timed = leaves_of(terms, *TIMED)
        self.terms, self.time = terms, timed[0] if timed else None
        self.harmonics = {leaf: harmonics[leaf] for leaf in leaves_of(terms, Kind.PERIODIC)}
        self.drifts = bool(leaves_of(terms, Kind.BROWNIAN))
        self.by_row = self.drifts or bool(leaves_of(terms, Kind.FEATURES))
        self.blocks = list(self._lay_out(points))
        self.size = self.blocks[-1].states.stop
        self.basis_of: dict[Atom, slice] = {}
        self.functions = 0
        for atom in dict.fromkeys(atom for block in self.blocks for atom in block.atoms):
            self.basis_of[atom] = slice(self.functions, self.functions + atom.count)
            self.functions += atom.count
        entries = [entry for block in self.blocks for entry in self._entries(block)]
        table = np.array(list(itertools.zip_longest(*entries, fillvalue=-1)))
        self.rows, self.columns, self.factors = table[0], table[1], table[2:].T.copy()
        crosses: list[Array] = [
            reduce(lambda a, b: np.kron(a, b), [atom.cross for atom in block.atoms])
            for block in self.blocks
        ]
        self.cross = np.concatenate(crosses)
        self.block_of = np.repeat(np.arange(len(crosses)), list(map(len, crosses)))
        self.read = np.diff(self.block_of, prepend=-1).astype(float)

    def _lay_out(self, points: Points) -> Iterator[_Block]:
        start, constant = 0, Atom()
        atoms = {leaf: atom_of(leaf) for leaf in leaves_of(self.terms, *_ATOMIC)}
        waves = {
            leaf: [Rotation(leaf.parameters[1], j) for j in range(count + 1)]
            for leaf, count in self.harmonics.items()
        }
        for term in self.terms:
            series = [
                [(leaf, j) for j in range(len(waves[leaf]))] for leaf in term.of_kind(Kind.PERIODIC)
            ]
            features = range(width(term.of_kind(Kind.FEATURES), points, {}))
            for feature, chosen in itertools.product(features, itertools.product(*series)):
                own = [atoms[leaf] for leaf in term.of_kind(*_ATOMIC)]
                own += [waves[leaf][j] for leaf, j in chosen if j]
                size = math.prod(len(atom.entries) for atom in own)
                divisor = math.prod(atom.divisor for atom in own)
                states = slice(start, start + size)
                yield _Block(term, tuple(own or [constant]), chosen, feature, states, divisor)
                start += size

    def _entries(self, block: _Block) -> Iterator[tuple[int, ...]]:
        """Yield row, column and basis functions for each entry of the block's transition."""
        for places in itertools.product(*(np.argwhere(a.entries >= 0) for a in block.atoms)):
            row, column, functions = 0, 0, []
            for atom, (i, j) in zip(block.atoms, places, strict=True):
                row, column = row * len(atom.entries) + i, column * len(atom.entries) + j
                functions.append(self.basis_of[atom].start + atom.entries[i, j])
            yield block.states.start + row, block.states.start + column, *functions

    def times(self, points: Points) -> Array:
        return np.zeros(len(points)) if self.time is None else points.inputs(self.time)[:, 0]


class StateVectors:
    """h and u at given values: one row if they are the same for all, else one for each point.

    A `direction` of −1 is for a sweep from the last time to the first.
    """

    def __init__(
        self,
        model: StateModel,
        points: Points,
        number: Number,
        by_row: bool,
        direction: float = 1.0,
    ) -> None:
        self.direction = direction
        self.model, self.points, self.number, self.by_row = model, points, number, by_row
        self.weights = {
            leaf: harmonic_weights(points.values[leaf.parameters[0]].item(), count)
            for leaf, count in model.harmonics.items()
        }
        self.shares = [
            math.prod(self.weights[leaf][0][j] for leaf, j in block.harmonics) / block.divisor
            for block in model.blocks
        ]
        pairs = zip(model.blocks, self.shares, strict=True)
        self.amplitudes = np.array([points.scale(block.term) * share for block, share in pairs])
        if by_row:
            self._fill_rows()
        else:
            self.read = number(model.read[None])
            self.cross = number(self.amplitudes[None, model.block_of]) * model.cross

    def _fill_rows(self) -> None:
        model, points = self.model, self.points
        self.loadings = {
            term.index: Loadings(term.of_kind(Kind.FEATURES), points, points, {})
            for term in model.terms
        }
        shifts = [taylor.constant(1.0, (points.order + 1, 1, 1))]
        if model.time is not None:
            shifts = taylor.powers(self.direction * points.series(model.time)[:, None, :, 0])
        self.read, self.cross = (self.number(np.zeros((len(points), model.size))) for _ in "hu")
        for block, amplitude in zip(model.blocks, self.amplitudes, strict=True):
            loading = self.loadings[block.term.index].series[:, None, :, block.feature]
            # The chain rule through the scaling and the warp weighs the block's own series.
            for shift, read, cross in zip(shifts, *self._series(block), strict=False):
                weight = points.derivative(taylor.times(loading, shift)[:, 0])[:, None]
                self.read[:, block.states] += read * weight
                self.cross[:, block.states] += cross * amplitude * weight

    def _series(self, block: _Block) -> list[list[Array]]:
        points = self.points
        arguments = points.order, self.model.times(points), points.values, self.number
        each = [atom.series(*arguments) for atom in block.atoms]
        return [reduce(_kronecker_series, side) for side in zip(*each, strict=True)]

    def pull(self, by_read: Array, by_cross: Array, gradient: Gradient) -> Array | float:
        """Add to `gradient`, and return what is left for the times."""
        if self.by_row:
            by_amplitudes, by_times = self._pull_rows(by_read, by_cross, gradient)
        else:
            products, by_times = by_cross[0] * self.model.cross, 0.0
            by_amplitudes = [float(as_doubles(products[b.states].sum())) for b in self.model.blocks]
        for place, block in enumerate(self.model.blocks):
            gradient.add(block.term.scale, by_amplitudes[place] * self.shares[place])
            for leaf, j in block.harmonics:
                weight, slope = (each[j] for each in self.weights[leaf])
                by_log = by_amplitudes[place] * self.amplitudes[place]
                gradient.add(leaf.parameters[0], by_log * slope / weight)
        return by_times

    def _pull_rows(
        self, by_read: Array, by_cross: Array, gradient: Gradient
    ) -> tuple[list[float], Array | float]:
        by_loadings = {
            index: np.zeros(each.series.shape[1:]) for index, each in self.loadings.items()
        }
        by_amplitudes: list[float] = []
        by_times: Array | float = 0.0
        arguments = self.model.times(self.points), self.points.values, self.number
        for block, amplitude in zip(self.model.blocks, self.amplitudes, strict=True):
            loading = self.loadings[block.term.index].series[0, :, block.feature]
            adjoint = by_cross[:, block.states]
            crosses = [atom.series(0, *arguments)[1] for atom in block.atoms]
            along = (adjoint * reduce(_kronecker_series, crosses)[0]).sum(axis=1)
            by_amplitudes.append(float(as_doubles(dot(along, loading))))
            by_loading = along * amplitude + by_read[:, block.states.start]
            by_loadings[block.term.index][:, block.feature] += as_doubles(by_loading)
            for place, atom in enumerate(block.atoms):
                if isinstance(atom, Drift):
                    slopes = [
                        *crosses[:place],
                        [atom.cross_slope(*arguments)],
                        *crosses[place + 1 :],
                    ]
                    along = (adjoint * reduce(_kronecker_series, slopes)[0]).sum(axis=1)
                    by_elapsed = as_doubles(along) * amplitude * loading
                    gradient.add(atom.origin_slot, -by_elapsed.sum())
                    by_times = by_times + by_elapsed
        for index, adjoint in by_loadings.items():
            self.loadings[index].pull(adjoint, gradient)
        return by_amplitudes, by_times

    def keep_only(self, terms: frozenset[int], start: int) -> None:
        """Let the rows from `start` on read these terms alone."""
        for block in self.model.blocks:
            if block.term.index not in terms:
                self.read[start:, block.states] = self.cross[start:, block.states] = 0.0


def _kronecker_series(first: list[Array], second: list[Array]) -> list[Array]:
    """Multiply two Taylor series whose coefficients combine by a Kronecker product of rows."""
    series = []
    for order in range(len(first)):
        products = (first[j][:, :, None] * second[order - j][:, None, :] for j in range(order + 1))
        total = reduce(np.add, products)
        series.append(total.reshape(len(total), -1))
    return series
