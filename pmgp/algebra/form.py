"""The shape of a kernel, with no numbers in it.

Numbers live in a list of *slots*. Slot 0 is `X`, and `Form.roles` says what each other one holds.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

# The summand number of terms that came from `sigma`. They are no part of f.
NOISE = -1


class Role(StrEnum):
    PARAMETER = "parameter"
    ROWS = "rows"  # (n, p): the inputs, or a function of them
    PAIRS = "pairs"  # (n, n): a kernel that only PyTensor can evaluate


class Kind(StrEnum):
    """What a leaf computes, with its parameters in order."""

    MATERN = "matern"  # ls; `order` is the state size ν + 1/2
    BESSEL = "bessel"  # ls, ν: a Matérn of any smoothness
    EXP_QUAD = "exp_quad"  # ls
    RAT_QUAD = "rat_quad"  # ls, alpha
    COSINE = "cosine"  # ls
    PERIODIC = "periodic"  # ls, period
    OSCILLATOR = "oscillator"  # period, damping
    BROWNIAN = "brownian"  # origin; `order` is 2 when integrated
    FEATURES = "features"  # the dot product of rows
    GROUP = "group"  # 1 where the column is equal
    COREGION = "coregion"  # B
    OPAQUE = "opaque"


@dataclass(frozen=True)
class Leaf:
    """One factor of a term."""

    kind: Kind
    name: str  # as the user knows it
    columns: tuple[int, ...]  # the columns of X that it depends on
    slot: int = 0  # where its inputs are; slot 0 means `X[:, columns]`
    parameters: tuple[int, ...] = ()
    order: int = 0
    width: int = 0  # the number of its input columns; 0 for features and opaque kernels
    component: int = -1  # for one column split off a product kernel: its place in `ls`

    def __hash__(self) -> int:
        # Leaves are dictionary keys in every evaluation, and the generated hash is slow.
        return hash((self.slot, self.parameters, self.columns))


@dataclass(frozen=True)
class Term:
    """A scalar times a product of leaves."""

    index: int
    summand: int  # its place in the sum that the user wrote, or NOISE
    scale: int  # a slot, or −1 for none
    leaves: tuple[Leaf, ...]

    def of_kind(self, *kinds: Kind) -> tuple[Leaf, ...]:
        return tuple(leaf for leaf in self.leaves if leaf.kind in kinds)

    def only(self, *kinds: Kind) -> bool:
        return all(leaf.kind in kinds for leaf in self.leaves)

    @property
    def name(self) -> str:
        return " × ".join(leaf.name for leaf in self.leaves) or "Constant"


@dataclass(frozen=True)
class Form:
    """A sum of terms. White noise is not among them: it goes by row."""

    terms: tuple[Term, ...]
    roles: tuple[Role, ...]


def leaves_of(terms: tuple[Term, ...], *kinds: Kind) -> tuple[Leaf, ...]:
    """Return the distinct leaves of `terms`, of any kind if none is named."""
    every = (leaf for term in terms for leaf in term.leaves)
    return tuple(dict.fromkeys(leaf for leaf in every if not kinds or leaf.kind in kinds))
