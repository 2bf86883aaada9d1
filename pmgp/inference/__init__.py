"""`pmgp.sample`: reads a model, integrates out what is Gaussian, and samples the rest."""

from pmgp.inference.sample import explain, sample

__all__ = ["explain", "sample"]
