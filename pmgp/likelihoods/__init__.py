"""The observation models, each of which reduces y to a Gaussian regression for the solvers."""
