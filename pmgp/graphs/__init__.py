"""One evaluator of PyTensor graphs, and every use of PyMC's and PyTensor's internals."""
