"""Likelihoods other than Gaussian noise, reduced to Gaussian sites that the solvers take."""
