"""The solver for a few latent values on top of any other solver."""
