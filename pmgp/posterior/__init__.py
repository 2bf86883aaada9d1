"""The closed-form posterior of f, mixed over draws of the hyperparameters."""

from pmgp.posterior.posterior import Posterior

__all__ = ["Posterior"]
