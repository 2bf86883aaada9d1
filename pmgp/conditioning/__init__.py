"""What is built once on the solvers' seam: the likelihood, predictions, draws, held-out rows."""
