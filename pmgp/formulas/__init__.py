"""Additive models from a formula: its terms, their kernels and their default priors."""

from pmgp.formulas.gam import gam

__all__ = ["gam"]
