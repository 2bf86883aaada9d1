"""What a kind of kernel can offer the solvers. `structure.leaves` has one class for each kind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pymc.gp.cov import BaseCovariance

from pmgp.algebra.atoms import Atom
from pmgp.algebra.lines import ExpPolynomial, LineKernel
from pmgp.algebra.pairs import PairList
from pmgp.algebra.points import Gradient, LeafSlots, Points
from pmgp.errors import Declined, InvalidKernelError
from pmgp.jit.arrays import all_between
from pmgp.sparse.adjacency import Adjacency

Array = np.ndarray

# The name of a leaf that is a matrix of numbers.
ARRAY = "an array"
# Some values, and a function of their adjoint that adds to a gradient.
type Evaluated = tuple[Array, Callable[[Array, Gradient], None]]
# Where each leaf's series is cut.
type Cuts = Mapping[Leaf, int]


class Reading(NamedTuple):
    """A user's kernel as a kind of leaf, with the parameters that it names and any other fields."""

    kind: type[Leaf]
    parameters: Sequence[Any]
    fields: Mapping[str, Any] = {}


@dataclass(frozen=True)
class Leaf(LeafSlots, ABC):
    """One kernel that is a factor of a term, such as a `Matern32` on some columns.

    `evaluate` and `smoothness` are required. The other methods bring faster solvers and integrals,
    and by default raise `Declined` or return None.
    """

    width: int = 0  # the number of its input columns; 0 for features and opaque kernels
    component: int = -1  # for one column split off a product kernel: its place in a parameter

    # The exact types of the kernels that it stands for, and their attributes.
    reads: ClassVar[tuple[type, ...]] = ()
    parameter_names: ClassVar[tuple[str, ...]] = ()
    # Parameters that may differ by column, that may be zero, and that are matrices.
    by_column: ClassVar[tuple[str, ...]] = ()
    may_be_zero: ClassVar[tuple[str, ...]] = ()
    matrices: ClassVar[tuple[str, ...]] = ()

    is_stationary: ClassVar[bool] = False  # it sees only differences, and its variance is 1
    is_invertible: ClassVar[bool] = False  # in doubles, at distinct inputs and with no noise
    is_opaque: ClassVar[bool] = False  # its slot holds its whole matrix
    is_dot_product: ClassVar[bool] = False  # of the rows in its slot
    splits_groups: ClassVar[bool] = False  # it is 1 where its column is equal, and else 0
    reads_positions: ClassVar[bool] = False  # its column indexes its parameters
    scales_state: ClassVar[bool] = False  # it has `sides`
    has_bumps: ClassVar[bool] = False  # it is the kernel of `algebra.bumps` in each column
    has_spectrum: ClassVar[bool] = False  # `HilbertSpace` can approximate it
    can_extend: ClassVar[bool] = True  # it can be evaluated to 32 digits
    effort: ClassVar[float] = 1.0  # its time on a pair of inputs, over a Matérn kernel's

    def __hash__(self) -> int:
        # Leaves are dictionary keys in every evaluation, and the generated hash is slow.
        return hash((self.slot, self.parameters, self.columns))

    @classmethod
    def read(cls, kernel: BaseCovariance) -> Reading:
        return Reading(cls, [getattr(kernel, name) for name in cls.parameter_names])

    @property
    def is_array(self) -> bool:
        """Whether the user gave it as a matrix of numbers."""
        return self.name == ARRAY

    def slot_of(self, name: str) -> int:
        return self.parameters[self.parameter_names.index(name)]

    def scalar(self, points: Points, name: str) -> Any:
        return points.values[self.slot_of(name)].item()

    def vector(self, points: Points, name: str) -> Array:
        """Return a parameter with one value for each of the leaf's columns."""
        values = points.values[self.slot_of(name)].ravel()
        if values.size == 1:
            return values if self.width == 1 else values.repeat(self.width)
        return values if self.component < 0 else values[self.component : self.component + 1]

    def along(self, points: Points, name: str, column: int) -> float:
        return abs(float(self.vector(points, name)[self.columns.index(column)]))

    # Values

    @abstractmethod
    def evaluate(self, left: Points, right: Points, pairs: PairList) -> Evaluated:
        """Return k on each pair, (pairs.size,), and the function that adds its gradient.

        That function takes the gradient in those values, and is right only if `left` is `right`.
        """

    @property
    def is_always_valid(self) -> bool:
        """Whether it is positive semi-definite at any parameters that it accepts."""
        return True

    def keys(self, points: Points, varying: frozenset[int]) -> list[Array] | None:
        """Return columns that tell rows apart for it, if it sees fewer distinct rows than X has."""
        return None

    def by_axis(self) -> list[Leaf]:
        """Return this kernel as a product of leaves that share no column."""
        return [self]

    @property
    def adjacency(self) -> Adjacency | None:
        """The map, if it is `Areas`."""
        return None

    # Derivatives

    @abstractmethod
    def smoothness(self, points: Points) -> float:
        """Return how many mean-square derivatives it is known to have."""

    @property
    def smoothness_slots(self) -> tuple[int, ...]:
        """The parameters that its smoothness rises with."""
        return ()

    def expand(self, points: Points, here: Array, there: Array) -> Array:
        """Return its Taylor series in both inputs, (a + 1, b + 1, pairs).

        `here` and `there` are those of its left and right inputs, (a + 1, pairs, p) and (b + 1,
        pairs, p).
        """
        raise Declined(f"{self.name} has no derivative.")

    # Series: a leaf may be a sum of weighted harmonics, cut where the rest is rounding error.

    @property
    def has_series(self) -> bool:
        return False

    def outnumbers(self, points: Points) -> bool:
        """Whether its series surely has more terms than there are points."""
        return False

    def cut(self, points: Points, tiny_noise: bool = False, stretch: float = 1.0) -> int:
        """Return how many harmonics, or bumps, give it to rounding at `ls` times `stretch`."""
        raise Declined(f"{self.name} has no series.")

    def weights(self, points: Points, cut: int) -> tuple[Array, Array]:
        """Return each harmonic's weight, and the derivative of its logarithm in `ls`."""
        raise Declined(f"{self.name} has no series.")

    # Features

    @property
    def is_finite(self) -> bool:
        """Whether it is the dot product of finitely many features, to rounding."""
        return False

    def has_features(self, cuts: Cuts) -> bool:
        """Whether k(x, x′) = φ(x)ᵀφ(x′) to rounding, at least if x or x′ is among the data."""
        return self.is_finite

    def feature_count(self, points: Points, cuts: Cuts) -> int:
        raise Declined(f"{self.name} has no finite set of features.")

    def features(self, points: Points, data: Points, cuts: Cuts) -> Evaluated:
        """Return the Taylor series (order + 1, n, count) of φ, and its pullback."""
        raise Declined(f"{self.name} has no finite set of features.")

    def basis_slots(self) -> tuple[int, ...]:
        """If its features are `basis` times `basis_sds`, return what the basis depends on."""
        raise Declined(f"The shape of {self.name}'s features changes with its parameters.")

    def basis(self, points: Points, data: Points, cuts: Cuts) -> Array:
        """Return its Taylor series (order + 1, n, count)."""
        raise NotImplementedError

    def basis_sds(self, points: Points, cuts: Cuts) -> Evaluated:
        """Return the prior sds of the basis's weights, as one row of features: (1, 1, count)."""
        raise NotImplementedError

    def frequency(self, points: Points, cuts: Cuts) -> float:
        """Return its features' highest frequency, in cycles per unit of input, or 0 if unknown."""
        return 0.0

    # State space

    def state_size(self, cuts: Cuts) -> int:
        """Return the size of its state, or 0 if it has none."""
        return 0

    @property
    def without_state(self) -> str:
        """Why it has no state, and what to use in its place."""
        return f"{self.name} has no known state-space form."

    def atoms(self, cuts: Cuts) -> list[Atom | None]:
        """Return its linear system, or one for each harmonic. None is the constant."""
        raise Declined(self.without_state)

    def sides(self, points: Points) -> tuple[Evaluated, Evaluated]:
        """Return features a and b with k(x, x′) = a(x)ᵀb(x′), which scale a state's h and u."""
        raise Declined(self.without_state)

    # Integrals along one column

    @property
    def is_product_of_columns(self) -> bool:
        return self.width == 1

    def line(self, points: Points, column: int, others: Sequence[Leaf]) -> LineKernel | None:
        """Return closed forms for its product with the other leaves along the column, if any."""
        return None

    def modes(self, points: Points, column: int) -> list[ExpPolynomial] | None:
        """Return k as a sum of polynomials times exponentials of the lag, if it is one."""
        return None

    def at_lags(self, points: Points, column: int, lags: Array) -> Array:
        raise Declined(f"{self.name} is not stationary.")


def share_of(leaf: Leaf, points: Points) -> Any:
    """Return the spatial share of an `Areas`."""
    if not all_between(share := leaf.scalar(points, "share"), -1e-300, np.nextafter(1.0, 2.0)):
        raise InvalidKernelError("Areas has a share that is not from 0 to 1. Give it a Beta prior.")
    return share
