"""Exact solvers behind one seam. `Problem` is the way in, and picks the solver."""

from pmgp.solvers.conditioned import Conditioned
from pmgp.solvers.observations import Observations
from pmgp.solvers.points import Points, Target
from pmgp.solvers.problem import Problem

__all__ = ["Conditioned", "Observations", "Points", "Problem", "Target"]
