"""The JAX back end."""

import subprocess
import sys

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.distributions.shape_utils import change_dist_size

import pmgp
from pmgp.graphs.formula import FormulaOp
from tests.cov.cases import AWKWARD, AWKWARD_POINT, awkward_model
from tests.oracle import Kernels, Oracle, assert_draws_follow, slopes
from tests.solvers.routes import ROUTES, THETA, Route, m32

jax = pytest.importorskip("jax")
from pymc.sampling.jax import get_jaxified_graph  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:The RandomType SharedVariables")

POINT = np.r_[THETA, 0.3, 0.2]
K1 = Kernels()
# A short series with a tie.
SHORT = ROUTES["sum"].X[[2, 0, 7, 1, 3]], None


@pytest.fixture
def host_calls(monkeypatch):
    """The gradients that each call to the solvers asked for."""
    calls, compute = [], FormulaOp.compute

    def counted(op, *arrays):
        calls.append(op.wanted)
        return compute(op, *arrays)

    monkeypatch.setattr(FormulaOp, "compute", counted)
    return calls


def model_of(route, y=None):
    with pm.Model() as model:
        t = pm.Normal("t", POINT, 0.01)
        gp = route.gp(route.kernel(t[:6]), mean_func=pm.gp.mean.Constant(t[7]))
        gp.marginal_likelihood("y", route.X, route.y if y is None else y, t[6])
    return model


def oracle_of(route, y=None):
    y = route.y if y is None else y
    return lambda t: Oracle(route.kernel(t[:6]), route.X, y - t[7], t[6]).log_evidence()


def differentiated(model, output=None):
    """Return the value and JAX's own gradient, built the way NumPyro gets them."""
    output = model.observedlogp if output is None else output
    function = get_jaxified_graph(model.value_vars, [output])
    return jax.jit(jax.value_and_grad(lambda t: function(t)[0]))


def assert_matches(found, expected):
    assert found[0] == pytest.approx(expected(POINT), rel=1e-10)
    assert_allclose(found[1], slopes(expected, POINT, 2e-4), rtol=1e-8, atol=1e-8)


def test_jax_calls_the_solvers_once_for_just_the_gradients_needed(host_calls):
    route = ROUTES["dense radial"]
    model = model_of(route)
    function = differentiated(model)
    host_calls.clear()
    assert_matches(function(POINT), oracle_of(route))
    (wanted,) = host_calls
    assert {1, 2} < set(wanted) and not {0, 3, 4} & set(wanted)  # Mean and noise; y, the prior, X.
    by_pytensor = model.compile_fn(
        [model.observedlogp, pt.grad(model.observedlogp, model.value_vars[0])], mode="JAX"
    )
    assert_matches(by_pytensor({"t": POINT}), oracle_of(route))


def test_replicates_may_have_different_weights():
    route = Route("dense", SHORT, lambda k, t: [k.radial("ExpQuad", t[0]) * t[1]])
    y = np.stack([route.y, route.y[::-1]])
    model = model_of(route, y)
    function = differentiated(model, model.logp([model["y"]], sum=False)[0] @ np.array([2.0, -0.5]))
    first, second = (oracle_of(route, row) for row in y)
    assert_matches(function(POINT), lambda t: 2 * first(t) - second(t) / 2)


def test_forward_draws_follow_the_prior_and_the_posterior():
    kernel, X, Xnew = K1.radial("ExpQuad", 1.2), SHORT[0][1:], np.array([[0.5], [2.0], [7.0]])
    oracle = Oracle(kernel, X, np.sin(X[:, 0]), 0.3)
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=kernel.pymc)
        y, f = gp.marginal_likelihood("y", X, oracle.y, 0.3), gp.conditional("f", Xnew)
    prior, posterior = pm.draw([y, f], 300, random_seed=1, mode="JAX")
    assert_draws_follow(prior, np.zeros(4), oracle.K)
    assert_draws_follow(posterior, *oracle.predict(Xnew))


def test_a_number_of_draws_that_jax_cannot_know_is_refused():
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=m32(K1, 1.0).pymc)
        y = gp.marginal_likelihood("y", [0, 1, 2], [1, 0, 1], 0.3)
    many = change_dist_size(y, (pytensor.shared(2),))
    with pytest.raises(NotImplementedError, match="number of GP draws"):
        pm.draw(many, mode="JAX")


def test_numpy_features_work_at_symbolic_inputs():
    kernel = pmgp.cov.Features(1, lambda X: np.cos(np.asarray(X) * [1.0, 2.0]))
    X = pt.dmatrix()
    found = pytensor.function([X], kernel(X), mode="JAX")(SHORT[0])
    features = np.cos(SHORT[0] * [1.0, 2.0])
    assert_allclose(found, features @ features.T)


def test_single_precision_is_refused():
    function = differentiated(model_of(ROUTES["matern32"]))
    with jax.enable_x64(False), pytest.raises(RuntimeError, match="jax_enable_x64"):
        function(POINT)


@pytest.mark.parametrize("sampler", ["numpyro", "pytensor", "jax"])
def test_samplers_find_the_posterior_that_quadrature_gives(sampler):
    route, grid = ROUTES["matern32"], np.linspace(-3, 3, 200)
    with pm.Model():
        log_ls = pm.Normal("log_ls", 0, 0.7)
        gp = pmgp.ConjugateGP(cov_func=m32(K1, pt.exp(log_ls)).pymc)
        gp.marginal_likelihood("y", route.X, route.y, 0.3)
        options = {"nuts_sampler": "numpyro"}
        if sampler != "numpyro":
            backends = {"backend": "jax", "compile_kwargs": {"gradient_backend": sampler}}
            options = {"nuts_sampler": "nutpie", **backends}
        trace = pm.sample(
            300,
            tune=150,
            chains=2,
            random_seed=1,
            progressbar=False,
            compute_convergence_checks=False,
            **options,
        )
    evidence = [Oracle(m32(K1, ls), route.X, route.y, 0.3).log_evidence() for ls in np.exp(grid)]
    weights = np.exp(evidence - grid**2 / (2 * 0.7**2))
    mean = np.average(grid, weights=weights)
    sd = np.average((grid - mean) ** 2, weights=weights) ** 0.5
    draws = trace.posterior["log_ls"].values
    # Four standard errors at an effective sample size of 200.
    assert abs(draws.mean() - mean) < 4 * sd / 200**0.5
    assert abs(draws.std() / sd - 1) < 4 / 400**0.5


def test_a_fresh_process_needs_no_call_to_register():
    code = """if True:
        import sys, pytensor, pytensor.tensor as pt, pmgp
        assert "jax" not in sys.modules
        nu = pt.dscalar()
        pytensor.function([nu], pmgp.cov.Matern(1, nu=nu, ls=1.0)(pt.eye(2, 1)), mode="JAX")
        assert "pmgp.gp.ops.jax.dispatch" in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", AWKWARD)
def test_jax_differentiates_a_weight_covariance_at_repeated_eigenvalues(name):
    model, expected = awkward_model(name, pmgp.ConjugateGP)
    function = get_jaxified_graph(model.value_vars, [model.observedlogp])
    gradient = jax.grad(lambda t: function(t)[0])(AWKWARD_POINT)
    assert_allclose(gradient, expected, rtol=1e-6, atol=1e-8)
