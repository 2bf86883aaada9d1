"""One class for each kind of leaf. A kernel whose exact type none of them reads is opaque."""

from pmgp.algebra.leaf import Leaf
from pmgp.structure.leaves.brownian import BrownianLeaf
from pmgp.structure.leaves.coregion import Coregion
from pmgp.structure.leaves.cosine import Cosine
from pmgp.structure.leaves.exp_quad import ExpQuad
from pmgp.structure.leaves.matern import GeneralMatern, HalfIntegerMatern
from pmgp.structure.leaves.oscillator import Oscillator
from pmgp.structure.leaves.periodic import Periodic
from pmgp.structure.leaves.rat_quad import RatQuad

_KINDS: tuple[type[Leaf], ...] = (
    BrownianLeaf,
    Coregion,
    Cosine,
    ExpQuad,
    HalfIntegerMatern,
    GeneralMatern,
    Oscillator,
    Periodic,
    RatQuad,
)
KIND_OF = {kernel: kind for kind in _KINDS for kernel in kind.reads}
