"""The PyTensor Ops and PyMC random variables that the GP classes put in a model."""

from pmgp.gp.ops import batched as batched
from pmgp.gp.ops import jax as jax
