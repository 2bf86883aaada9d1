"""A sum of terms as one linear system: a block of the state for each product of atoms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np

from pmgp.algebra import taylor
from pmgp.algebra.atoms import Atom
from pmgp.algebra.features import FeatureProduct, width
from pmgp.algebra.form import SCALINGS, SERIES, KernelTerm, has_state, leaves_of
from pmgp.algebra.leaf import Cuts, Leaf
from pmgp.algebra.points import Gradient, Points
from pmgp.jit.arrays import DOUBLE, Precision, as_doubles, dot, sums_by
from pmgp.solvers.state_space import kalman

Array = np.ndarray


class _Block(NamedTuple):
    term: KernelTerm
    atoms: tuple[Atom, ...]
    harmonics: tuple[tuple[Leaf, int], ...]  # which term of each Periodic's series this is
    feature: int  # which of the term's features scales it
    states: slice
    divisor: int


def _harmonic(block: _Block, leaf: Leaf, turn: int) -> int:
    own = [j for each, j in block.harmonics if each == leaf]
    return own[turn] if turn < len(own) else -1


def _picked(by_harmonic: Array, places: Array, otherwise: float) -> Array:
    return np.concatenate([by_harmonic, np.full(1, otherwise)])[places]


def state_size(terms: tuple[KernelTerm, ...], points: Points, harmonics: Mapping[Leaf, int]) -> int:
    return sum(
        width(term.having(SCALINGS), points, harmonics)
        * math.prod(leaf.state_size(harmonics) for leaf in term.having(has_state))
        for term in terms
    )


def transition_entries(terms: tuple[KernelTerm, ...], points: Points, cuts: Cuts) -> int:
    """Return about how many entries of the transition are not zero. A harmonic's block is 2 × 2."""
    return sum(
        state_size((term,), points, cuts)
        * math.prod(2 if x.has_series else x.state_size(cuts) for x in term.having(has_state))
        for term in terms
    )


class StateModel:
    """The layout of the state, and the maps between parameters and the system's arrays."""

    def __init__(
        self, terms: tuple[KernelTerm, ...], points: Points, harmonics: Mapping[Leaf, int]
    ) -> None:
        timed = leaves_of(terms, has_state)
        self.terms, self.time = terms, timed[0] if timed else None
        self.harmonics = {leaf: harmonics[leaf] for leaf in leaves_of(terms, SERIES)}
        self.drifts = not all(leaf.is_stationary for leaf in timed)
        self.by_row = self.drifts or bool(leaves_of(terms, SCALINGS))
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
        self.term_of = np.array([terms.index(block.term) for block in self.blocks])
        # For each factor with a series, the harmonic that each block has of it, or −1.
        self.harmonic_places = {
            (leaf, turn): np.array([_harmonic(block, leaf, turn) for block in self.blocks])
            for leaf in self.harmonics
            for turn in range(max(term.leaves.count(leaf) for term in terms))
        }
        self.read = np.diff(self.block_of, prepend=-1).astype(float)

    def _lay_out(self, points: Points) -> Iterator[_Block]:
        start, constant = 0, Atom()
        atoms = {leaf: leaf.atoms(self.harmonics) for leaf in leaves_of(self.terms, has_state)}
        for term in self.terms:
            leaves, features = term.having(has_state), width(term.having(SCALINGS), points, {})
            choices = [[(leaf, j) for j in range(len(atoms[leaf]))] for leaf in leaves]
            for feature, picked in itertools.product(range(features), itertools.product(*choices)):
                own = [atom for leaf, j in picked if (atom := atoms[leaf][j]) is not None]
                chosen = tuple((leaf, j) for leaf, j in picked if leaf.has_series)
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

    def pattern(
        self, by_row: bool = False, noise_step: int = 0, record: bool = False
    ) -> kalman.StateLayout:
        layout = self.rows, self.columns, self.factors, self.read
        return kalman.StateLayout(*layout, by_row, noise_step, record)

    def times(self, points: Points) -> Array:
        return np.zeros(len(points)) if self.time is None else points.inputs(self.time)[:, 0]


class StateVectors:
    """The vectors h and u of `kalman`, as `read` and `cross`: (1, d), or (n, d) if `by_row`.

    A `direction` of −1 is for a pass from the last time to the first.
    """

    def __init__(
        self,
        model: StateModel,
        points: Points,
        number: Precision,
        by_row: bool,
        direction: float = 1.0,
    ) -> None:
        self.direction = direction
        self.model, self.points, self.number, self.by_row = model, points, number, by_row
        self.weights = {
            leaf: leaf.weights(points, count) for leaf, count in model.harmonics.items()
        }
        self.shares = 1 / np.array([block.divisor for block in model.blocks])
        for (leaf, _), places in model.harmonic_places.items():
            self.shares = self.shares * _picked(self.weights[leaf][0], places, 1.0)
        scales = [
            points.values[term.scale].reshape(1) if term.scale >= 0 else np.ones(1)
            for term in model.terms
        ]
        self.amplitudes = np.concatenate(scales)[model.term_of] * self.shares
        if by_row:
            self._fill_rows()
        else:
            self.read = number(model.read[None])
            self.cross = number(self.amplitudes[None, model.block_of]) * model.cross

    def _fill_rows(self) -> None:
        model, points = self.model, self.points
        # What scales h, and what scales u.
        self.scalings = {
            term.index: [
                FeatureProduct(
                    [leaf.sides(points)[side] for leaf in term.having(SCALINGS)],
                    points.order,
                    len(points),
                )
                for side in (0, 1)
            ]
            for term in model.terms
        }
        shifts = [taylor.constant(1.0, (points.order + 1, 1, 1))]
        if model.time is not None:
            shifts = taylor.powers(self.direction * points.series(model.time)[:, None, :, 0])
        self.read, self.cross = (self.number.zeros((len(points), model.size)) for _ in "hu")
        for block, amplitude in zip(model.blocks, self.amplitudes, strict=True):
            sides = [x.series[:, None, :, block.feature] for x in self.scalings[block.term.index]]
            # The chain rule through the scaling and the warp weighs the block's own series.
            for shift, read, cross in zip(shifts, *self._series(block), strict=False):
                left, right = (
                    points.derivative(taylor.times(x, shift)[:, 0])[:, None] for x in sides
                )
                self.read[:, block.states] += read * left
                self.cross[:, block.states] += cross * amplitude * right

    def _series(self, block: _Block) -> list[list[Array]]:
        points = self.points
        arguments = points.order, self.model.times(points), points.values, self.number
        each = [atom.series(*arguments) for atom in block.atoms]
        return [reduce(_kronecker_series, side) for side in zip(*each, strict=True)]

    def pull(self, by_read: Array, by_cross: Array, gradient: Gradient) -> Array | float:
        """Add to `gradient`, and return what is left for the times."""
        model = self.model
        if self.by_row:
            by_amplitudes, by_times = self._pull_rows(by_read, by_cross, gradient)
        else:
            products, by_times = by_cross[0] * model.cross, 0.0
            by_amplitudes = as_doubles(sums_by(model.block_of, products, len(model.blocks)))
        by_scales = sums_by(model.term_of, by_amplitudes * self.shares, len(model.terms))
        for place, term in enumerate(model.terms):
            gradient.add(term.scale, by_scales[place : place + 1])
        for (leaf, _), places in model.harmonic_places.items():
            log_slopes = _picked(self.weights[leaf][1], places, 0.0)
            gradient.add(leaf.slot_of("ls"), dot(by_amplitudes * self.amplitudes, log_slopes))
        return by_times

    def _pull_rows(
        self, by_read: Array, by_cross: Array, gradient: Gradient
    ) -> tuple[Array, Array | float]:
        by_scalings = {
            index: DOUBLE.zeros((2, *sides[0].series.shape[1:]))
            for index, sides in self.scalings.items()
        }
        by_amplitudes = DOUBLE.empty(len(self.amplitudes))
        by_times: Array | float = 0.0
        arguments = self.model.times(self.points), self.points.values, self.number
        for number, block in enumerate(self.model.blocks):
            amplitude = self.amplitudes[number]
            loading = self.scalings[block.term.index][1].series[0, :, block.feature]
            adjoint = by_cross[:, block.states]
            crosses = [atom.series(0, *arguments)[1] for atom in block.atoms]
            along = (adjoint * reduce(_kronecker_series, crosses)[0]).sum(axis=1)
            by_amplitudes[number] = as_doubles(dot(along, loading))
            for side, by in enumerate((by_read[:, block.states.start], along * amplitude)):
                by_scalings[block.term.index][side, :, block.feature] += as_doubles(by)
            for place, atom in enumerate(block.atoms):
                if atom.origin_slot >= 0:
                    slopes = [
                        *crosses[:place],
                        [atom.cross_slope(*arguments)],
                        *crosses[place + 1 :],
                    ]
                    along = (adjoint * reduce(_kronecker_series, slopes)[0]).sum(axis=1)
                    by_elapsed = as_doubles(along) * amplitude * loading
                    gradient.add(atom.origin_slot, -by_elapsed.sum())
                    by_times = by_times + by_elapsed
        for term in self.model.terms:
            for scaling, adjoint in zip(
                self.scalings[term.index], by_scalings[term.index], strict=True
            ):
                scaling.pull(term.having(SCALINGS), adjoint, gradient)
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
