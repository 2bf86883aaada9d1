"""pmgp under PyTensor's JAX back end. Only this file of the package can be imported without JAX."""

from importlib import import_module

from pytensor.compile import optdb
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import graph_rewriter


@graph_rewriter
def load_dispatches(fgraph: FunctionGraph) -> None:
    """Change nothing. Every graph bound for JAX is rewritten first, so this is the hook."""
    import_module("pmgp.cov._jax")
    import_module("pmgp.gp.ops.jax.dispatch")


optdb.register("pmgp_load_jax", load_dispatches, "jax", position=-1)
