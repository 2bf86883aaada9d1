"""The JAX back end. The accelerator's routes are forced onto the CPU."""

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
from pmgp.gp.ops.evidence import Evidence
from tests.cov.cases import AWKWARD, AWKWARD_POINT, awkward_model
from tests.oracle import Kernels, Oracle, assert_draws_follow, logp_and_gradient, slopes
from tests.solvers.routes import ROUTES, THETA, Route, m32, m52

jax = pytest.importorskip("jax")
from pymc.sampling.jax import get_jaxified_graph  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:The RandomType SharedVariables")

POINT = np.r_[THETA, 0.3, 0.2]
K1 = Kernels()
# A scan compiles in time that grows with log n, so these series are short. They have a tie.
SHORT = ROUTES["sum"].X[[2, 0, 7, 1, 3]], None
DEVICE = {
    "dense radial": ROUTES["dense radial"],
    "own kernel": ROUTES["own kernel"],
    "periodic, features, groups, warps": Route(
        "dense",
        ROUTES["groups"].data,
        lambda k, t: [
            k.radial("ExpQuad", t[:2], (0, 3)) * k.periodic(t[2:4], t[4], (0, 2)),
            k.linear(t[0], (1, 2)) * k.radial("Cosine", t[5]),
            k.by_group(k.warped(k.radial("Matern12", t[3]), t[2]), 1),
        ],
    ),
    "scan": Route(
        "state_space",
        SHORT,
        lambda k, t: [
            m52(k, t[0]) * k.radial("Cosine", t[1]) * t[4],
            k.oscillator(t[3], t[2]),
            k.oscillator(2.0, t[5]),
            k.constant(t[4]),
        ],
    ),
}


@pytest.fixture
def host_calls(monkeypatch):
    """The gradients that each call to the solvers asked for."""
    calls, compute = [], Evidence.compute

    def counted(op, *arrays):
        calls.append(op.wanted)
        return compute(op, *arrays)

    monkeypatch.setattr(Evidence, "compute", counted)
    return calls


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    # These graphs run once, so compiling is all that takes time.
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def model_of(route, y=None):
    with pm.Model() as model:
        t = pm.Normal("t", POINT, 0.01)
        gp = pmgp.ConjugateGP(
            mean_func=pm.gp.mean.Constant(t[7]), cov_func=route.kernel(t[:6]).pymc
        )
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


def test_the_cpu_calls_the_solvers_once_for_just_the_gradients_needed(host_calls):
    route = ROUTES["dense radial"]
    model = model_of(route)
    function = differentiated(model)
    host_calls.clear()
    assert_matches(function(POINT), oracle_of(route))
    (wanted,) = host_calls
    assert {"mean", "noise"} < set(wanted) and not {"y", "scale_prior", 0} & set(wanted)
    by_pytensor = model.compile_fn(
        [model.observedlogp, pt.grad(model.observedlogp, model.value_vars[0])], mode="JAX"
    )
    assert_matches(by_pytensor({"t": POINT}), oracle_of(route))


@pytest.mark.parametrize("name", DEVICE)
def test_an_accelerator_matches_the_oracle_without_the_solvers(name, accelerator, host_calls):
    function = differentiated(model_of(DEVICE[name]))
    host_calls.clear()
    assert_matches(function(POINT), oracle_of(DEVICE[name]))
    assert not host_calls


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_replicates_may_have_different_weights(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    route = Route("dense", SHORT, lambda k, t: [k.radial("ExpQuad", t[0]) * t[1]])
    y = np.stack([route.y, route.y[::-1]])
    model = model_of(route, y)
    function = differentiated(model, model.logp([model["y"]], sum=False)[0] @ np.array([2.0, -0.5]))
    first, second = (oracle_of(route, row) for row in y)
    assert_matches(function(POINT), lambda t: 2 * first(t) - second(t) / 2)


@pytest.mark.parametrize("name", ["Matern32", "ExpQuad"])
def test_only_doubtful_evaluations_leave_the_accelerator(name, accelerator, host_calls):
    route = Route("", SHORT, lambda k, t: [k.radial(name, t[0]) * t[1]])
    model = model_of(route)
    # Sound; a pivot lost to rounding at the tie; no noise at the tie; a negative scale.
    points = np.tile(POINT, (4, 1))
    points[1, 6], points[2, 6], points[3, 1] = 1e-7, 0.0, -1.0
    function, on_host = jax.jit(jax.vmap(differentiated(model))), logp_and_gradient(model)
    host_calls.clear()
    values, gradients = jax.block_until_ready(function(points))
    assert len(host_calls) == 3
    assert np.isfinite(values[0]) and np.all(values[2:] == -np.inf)
    for point, value, gradient in zip(points, values, gradients, strict=True):
        assert_allclose(np.r_[value, gradient], np.hstack(on_host(point)), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("case", ["grid", "missing"])
def test_grids_and_missing_values_go_to_the_solvers(case, accelerator, host_calls):
    route = ROUTES["grid" if case == "grid" else "dense radial"]
    seen = np.arange(len(route.y)) != (3 if case == "missing" else -1)
    with pm.Model() as model:
        t = pm.Normal("t", POINT, 0.01)
        gp = pmgp.ConjugateGP(cov_func=route.kernel(t[:6]).pymc)
        y = gp.marginal_likelihood("y", route.X, route.y, t[6])
    logp = pm.logp(y, np.where(seen, route.y, np.nan))
    function = pytensor.function([model["t"]], logp, mode="JAX")
    host_calls.clear()
    expected = Oracle(route.kernel(), route.X[seen], route.y[seen], 0.3).log_evidence()
    assert function(POINT) == pytest.approx(expected, rel=1e-10)
    assert host_calls == [()]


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
