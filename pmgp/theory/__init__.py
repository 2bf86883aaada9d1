"""When a GP's credible band is also a confidence band, as functions that read like the formulas.

The model is ``yᵢ = f(Xᵢ) + noise`` with noise sd σ and the prior ``f ~ GP(0, σ² K / (nλ))``. The
framework is that of Yang, Bhattacharya and Pati, "Frequentist coverage and sup-norm convergence
rate in Gaussian process regression" (arXiv:1708.04753); the coverage limits are derived from it.
"""

from pmgp.theory.norms import holder_norm, rkhs_norm, sobolev_norm
from pmgp.theory.population import (
    SimultaneousCoverage,
    pointwise_coverage,
    population_posterior,
    population_sampling,
    simultaneous_coverage,
)
from pmgp.theory.rates import bandwidth, limiting_coverage, minimax_rate, optimal_lambda
from pmgp.theory.ridge import kernel_ridge, posterior_covariance, scaled_prior
from pmgp.theory.smoothing import (
    bias_operator,
    effective_dimension,
    equivalent_kernel,
    lambda_inner_product,
    population_score,
    sample_score,
    shrinkage,
    smoothing_operator,
)
from pmgp.theory.spectrum import (
    Spectrum,
    brownian_spectrum,
    numerical_spectrum,
    periodic_sobolev_spectrum,
)

__all__ = [
    "SimultaneousCoverage",
    "Spectrum",
    "bandwidth",
    "bias_operator",
    "brownian_spectrum",
    "effective_dimension",
    "equivalent_kernel",
    "holder_norm",
    "kernel_ridge",
    "lambda_inner_product",
    "limiting_coverage",
    "minimax_rate",
    "numerical_spectrum",
    "optimal_lambda",
    "periodic_sobolev_spectrum",
    "pointwise_coverage",
    "population_posterior",
    "population_sampling",
    "population_score",
    "posterior_covariance",
    "rkhs_norm",
    "sample_score",
    "scaled_prior",
    "shrinkage",
    "simultaneous_coverage",
    "smoothing_operator",
    "sobolev_norm",
]
