"""One row's log likelihood as a scalar formula: read from PyMC's graph, and differentiated."""
