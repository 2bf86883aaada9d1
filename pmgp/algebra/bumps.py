"""ExpQuad as a sum over Gaussian basis functions, or *bumps*, by the trapezoid rule.

With bumps H lengthscales apart, and tⱼ the distance from bump j in lengthscales,

    exp(−(x − x′)²/2ℓ²) = Σⱼ φⱼ(x) φⱼ(x′),   φⱼ = (H √(2/π))^½ exp(−tⱼ²)

up to a relative error of 2 exp(−π²/2H²). That holds wherever the bumps lie, so a gradient may treat
their centres as fixed.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Points
from pmgp.errors import InvalidKernelError


class BumpSpacing(NamedTuple):
    spacing: float  # H
    window: int  # how many bumps matter at any one input


# The errors are 4e-16 and 8e-30.
COARSE, FINE = BumpSpacing(0.37, 32), BumpSpacing(0.27, 64)
# This many lengthscales away, a bump is below 1e-16.
REACH = 6.1
# A cut of this many bumps stands for any larger number.
COUNTLESS = 2**40


def length(leaf: Leaf, points: Points) -> float:
    ls = abs(leaf.vector(points, "ls").item())
    if not ls > 0:
        raise InvalidKernelError(f"{leaf.name} has ls={ls}. Pass a positive number.")
    return ls


def height(spacing: float, scale: float = 1.0) -> float:
    return np.sqrt(spacing * math.sqrt(2 / math.pi) * scale)


def by_length(zeroth: np.ndarray, second: np.ndarray, ls: float | np.ndarray) -> np.ndarray:
    """Return the gradient in ls, given Σ adjoint · φ and Σ adjoint · φ · t²."""
    return (2.0 * second - 0.5 * zeroth) / ls


def by_input(first: np.ndarray, ls: float) -> np.ndarray:
    """Return the gradient in each input, given its Σ adjoint · φ · t."""
    return first * (-2 / abs(ls))
