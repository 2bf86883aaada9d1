"""Advice in `explain()` and in errors works when followed, and keeps what was asked for."""

import ast
import re
import resource

import numpy as np
import psutil
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pmgp
from pmgp.cov import HilbertSpace, InducingPoints, Term
from pmgp.errors import TooLargeError

C = pm.gp.cov
RNG = np.random.default_rng(3)
CLOUD = RNG.random((3000, 2))
NEW = np.linspace(0, 1, 7)


class Cauchy(C.Covariance):
    def full(self, X, Xs=None):
        X, Xs = self._slice(X, Xs)
        return 1 / (1 + ((X[:, None] - (X if Xs is None else Xs)) ** 2).sum(axis=2))

    def diag(self, X):
        return pm.math.ones(X.shape[:1])


def explain(kernel, X, **options):
    return pmgp.ConjugateGP(cov_func=kernel, **options).explain(X)


def assert_close(found, exact):
    assert_allclose((found["mean"] - exact["mean"]) / exact["sd"], 0, atol=0.1)
    assert_allclose(found["sd"], exact["sd"], rtol=0.1)


@pytest.fixture
def address_space():
    """Leaves the process 2 GB more than it has."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + 2 * 10**9
    resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("kinds", [(C.Matern52, C.Matern52), (C.Matern32, C.Matern52)])
def test_an_additive_model_is_offered_bases_that_keep_its_effects(kinds):
    X = {"a": CLOUD[:1500, 0], "b": 1000 + 50 * CLOUD[:1500, 1]}
    kernels = kinds[0](1, 0.3), kinds[1](1, 5.0)

    def total(parts):
        return Term(parts[0], "a") + Term(parts[1], "b")

    text = explain(total(kernels), X)
    assert text.startswith("dense") and "Vecchia" not in text
    settings = re.findall(r"HilbertSpace with m=(\[.*?\]), domain=(\[.*?\])", text)
    pairs = zip(kernels, settings, strict=True)
    bases = [HilbertSpace(kernel, *map(ast.literal_eval, own)) for kernel, own in pairs]
    y = np.sin(5 * X["a"]) + np.cos(X["b"] / 4) + RNG.normal(size=1500)
    fast, exact = (
        pmgp.ConjugateGP(cov_func=total(each)).condition(X, y, 1.0) for each in (bases, kernels)
    )
    assert fast.solver == "low_rank"
    for name, new in (("a", NEW), ("b", 1000 + 50 * NEW)):
        assert_close(*(x.component(name, center=True).predict(new) for x in (fast, exact)))


def test_the_inducing_points_that_are_offered_resolve_the_kernel():
    kernel = C.RatQuad(2, 2.0, [0.5, 0.9]) * C.Matern52(2, 2.0) + C.Matern52(2, 1.5) * C.ExpQuad(
        2, 1
    )
    sizes = re.findall(r"InducingPoints with a grid of (\d+) × (\d+)", explain(kernel, CLOUD))
    own = C.RatQuad(2, 2.0, [0.5, 0.9]) * C.Matern52(2, 2.0)
    grid = pm.math.cartesian(*(np.linspace(0, 1, int(size)) for size in sizes[0]))
    assert len(sizes) == 2
    assert InducingPoints(own, grid).approximation_error(CLOUD[:200]) < 1e-3


def test_vecchia_is_offered_for_a_rough_field_and_for_a_sum():
    rough = C.Matern12(2, 0.01)
    assert "solver=pmgp.Vecchia()." in explain(rough + 3.0, CLOUD)
    assert "solver=pmgp.Vecchia()." in explain(rough + C.Matern32(2, 0.03), CLOUD)


@pytest.mark.parametrize(
    ("words", "slow", "changed", "X"),
    [
        ("Matern52 in place of RatQuad", C.RatQuad(1, 2.0, 1.0), C.Matern52(1, 1.0), CLOUD[:, 0]),
        ("Matern52 in place of Cauchy", Cauchy(1), C.Matern52(1, 1.0), CLOUD[:1500, 0]),
        (
            "one Matern52 for each column",
            C.Matern32(2, 1.0),
            C.Matern52(2, 1.0, active_dims=[0]) * C.Matern52(2, 1.0, active_dims=[1]),
            pm.math.cartesian(np.arange(50.0), np.arange(40.0)),
        ),
    ],
)
def test_an_exact_change_gives_the_solver_that_it_names(words, slow, changed, X):
    solver = re.search(rf"{words}.*?\. The (\w+) solver then applies", explain(slow, X))[1]
    assert explain(changed, X).startswith(solver)


def test_no_matern_is_offered_where_a_warp_would_still_block_it():
    warped = C.WarpedInput(1, C.RatQuad(1, 2.0, 1.0), lambda x: x**2)
    assert "in place of" not in explain(warped + C.Matern32(1, 1.0), CLOUD[:, 0])
    assert "Matern52 in place of RatQuad" in explain(warped, CLOUD[:, 0])


def test_one_sigma_is_offered_for_a_series_and_gives_that_solver():
    t, kernel = np.arange(3000.0), C.RatQuad(1, 2.0, 5.0)
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=kernel)
        gp.marginal_likelihood("y", t, np.sin(t), 1 + t / 3000)
    assert "one sigma for all rows. The toeplitz solver" in gp.explain()
    assert explain(kernel, t).startswith("toeplitz")


def test_a_job_over_the_process_limit_is_refused_with_a_way_out_that_fits(address_space):
    X = RNG.uniform(0, 100, (20_000, 3))
    with pytest.raises(TooLargeError, match=r"needs 3\.2 GB.*pass solver=pmgp.Vecchia\(\)"):
        pmgp.ConjugateGP(cov_func=C.Matern32(3, 5)).condition(X, X[:, 0], 0.1)
    near = pmgp.ConjugateGP(cov_func=C.Matern32(3, 5), solver=pmgp.Vecchia())
    assert 'solver="auto"' not in near.condition(X, X[:, 0], 0.1).explain()


def test_a_users_kernel_that_is_too_large_fits_with_inducing_points(address_space):
    x = RNG.uniform(0, 5, 8000)
    with pytest.raises(TooLargeError, match="InducingPoints"):
        pmgp.ConjugateGP(cov_func=Cauchy(1)).condition(x, np.sin(x), 0.1)
    kernel = InducingPoints(Cauchy(1), np.linspace(0, 5, 30))
    post = pmgp.ConjugateGP(cov_func=kernel).condition(x, np.sin(x), 0.1)
    assert_allclose(post.predict(5 * NEW)["mean"], np.sin(5 * NEW), atol=0.01)


def test_groups_are_still_left_out_where_the_quick_way_has_no_room(monkeypatch):
    x, groups = CLOUD[:200, 0], np.arange(200) % 5
    post = pmgp.ConjugateGP(cov_func=C.Matern32(1, 0.2)).condition(x, np.sin(9 * x), 0.3)
    expected = post.leave_one_out(groups)["log_density"]
    monkeypatch.setattr("pmgp.solvers.state_space.solver.has_room", lambda size: False)
    assert_allclose(post.leave_one_out(groups)["log_density"], expected, rtol=1e-9)


def test_an_initval_mends_a_kernel_that_is_not_valid_at_the_initial_point():
    def model(**options):
        with pm.Model():
            gp = pmgp.ConjugateGP(cov_func=C.Matern32(1, pm.Flat("ls", **options)))
            gp.marginal_likelihood("y", NEW, NEW, 0.1)
        return gp

    with pytest.raises(ValueError, match="Give its priors an initval"):
        model().explain()
    assert "n = 7" in model(initval=1.0).explain()
