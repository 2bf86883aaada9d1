"""The shape of a kernel, with no numbers in it.

Numbers live in a list of *slots*. Slot 0 is `X`, and `Form.roles` says what each other one holds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter

from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Role

# The summand number of terms that came from `sigma`. They are no part of f.
NOISE = -1

type Terms = tuple[KernelTerm, ...]
type Trait = Callable[[Leaf], object]

GROUPS: Trait = attrgetter("splits_groups")
OPAQUE: Trait = attrgetter("is_opaque")
DOT_PRODUCTS: Trait = attrgetter("is_dot_product")
SCALINGS: Trait = attrgetter("scales_state")
SERIES: Trait = attrgetter("has_series")


def has_state(leaf: Leaf) -> bool:
    return leaf.state_size(defaultdict(int)) > 0


@dataclass(frozen=True)
class KernelTerm:
    """A scalar times a product of leaves."""

    index: int
    summand: int  # its place in the sum that the user wrote, or NOISE
    scale: int  # a slot, or −1 for none
    leaves: tuple[Leaf, ...]

    def having(self, trait: Trait) -> tuple[Leaf, ...]:
        return tuple(filter(trait, self.leaves))

    @property
    def is_finite(self) -> bool:
        return all(leaf.is_finite for leaf in self.leaves)

    @property
    def name(self) -> str:
        return " × ".join(leaf.name for leaf in self.leaves) or "Constant"


@dataclass(frozen=True)
class Form:
    """A sum of terms. White noise is not among them: it goes by row."""

    terms: tuple[KernelTerm, ...]
    roles: tuple[Role, ...]


def leaves_of(terms: Iterable[KernelTerm], trait: Trait | None = None) -> tuple[Leaf, ...]:
    """Return the distinct leaves of `terms`, or those with a trait."""
    return tuple(dict.fromkeys(filter(trait, (leaf for term in terms for leaf in term.leaves))))


def shared_groups(terms: tuple[KernelTerm, ...]) -> tuple[Leaf, ...]:
    """Return the group leaves that are in every term, and so make the matrix block diagonal."""
    return tuple(x for x in terms[0].having(GROUPS) if all(x in term.leaves for term in terms))
