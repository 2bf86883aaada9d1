"""Help for the two hard choices: the kernel, and the prior on its lengthscale."""

from pmgp.search.greedy import search_kernel
from pmgp.search.lengthscale import lengthscale_prior
from pmgp.search.result import KernelSearch

__all__ = ["KernelSearch", "lengthscale_prior", "search_kernel"]
