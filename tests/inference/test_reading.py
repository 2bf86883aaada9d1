"""What is integrated out, and its marginal density against dense normal algebra."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import pmgp
from pmgp.inference.parameters import Parameters, joined
from pmgp.inference.reading import read
from pmgp.inference.target import MarginalPosterior
from pmgp.posterior.execution import Execution
from tests.oracle import QUICK

C, RNG, N = pm.gp.cov, np.random.default_rng(0), 12
X, W, G = RNG.uniform(0, 5, (N, 1)), RNG.normal(size=N), np.arange(N) % 3
B, Y = RNG.normal(size=(N, 4)), RNG.normal(size=N)


def gp(a, name="f", X=X, kernel=C.Matern32, **options):
    return pmgp.LatentGP(cov_func=a * kernel(1, a + 1)).prior(name, X, **options)


def z(*shape, name="z"):
    return pm.Normal(name, shape=shape)


def hsgp(a, **options):
    return pm.gp.HSGP([5], c=1.5, cov_func=a * C.ExpQuad(1, a), **options).prior("f", X)


def hierarchy(a):
    return pm.Normal("effects", pm.Normal("centre", 1, 2), a, shape=3)[G]


def projected(a):
    root = pt.linalg.cholesky(np.eye(4) + a * B.T @ B)
    return B @ pt.linalg.solve_triangular(root, z(4), lower=True)


SUMS = {
    "a GP": gp,
    "a dense GP, indexed": lambda a: gp(a, X=X[:3], kernel=C.ExpQuad)[G],
    "a varying coefficient": lambda a: pt.tanh(a * W) * gp(a) - gp(a, "g") / a + pt.sin(a),
    "a GP with white noise and a line": lambda a: pmgp.LatentGP(
        cov_func=C.Matern52(1, a) + C.WhiteNoise(a) + C.Linear(1, 0.5),
        mean_func=pm.gp.mean.Constant(pm.Normal("level", 1, 3)),
    ).prior("f", X),
    "two outputs": lambda a: gp(a, X=X[:6], n_outputs=2).ravel(),
    "HSGP": hsgp,
    "centred HSGP": lambda a: hsgp(a, parametrization="centered") * W,
    "HSGPPeriodic": lambda a: pm.gp.HSGPPeriodic(3, a, cov_func=C.Periodic(1, 2, a)).prior("f", X),
    "more weights than rows": lambda a: np.tile(B, 4) @ (z(16) * a ** np.arange(16)),
    "a hierarchy": hierarchy,
    "group slopes": lambda a: (pt.stack([W**0, W], 1) * (z(3, 2) * pt.stack([a, 1]))[G]).sum(1),
    "correlated slopes": lambda a: (
        pm.MvNormal("z", [0, 1], a * np.eye(2) + 0.5, shape=(3, 2))[G] * B[:, :2]
    ).sum(1),
    "a reference level": lambda a: pt.concatenate([[0.0], z(2)])[G] * a,
    "a sum to zero": lambda a: pm.ZeroSumNormal("z", a, shape=3)[G],
    "a random walk": lambda a: pm.GaussianRandomWalk(
        "z", 0.1, a, init_dist=pm.Normal.dist(1, 2), shape=N
    ),
    "a grid": lambda a: ((B[:4, :2] * a) @ z(2, 3) @ (B[:3, :3] * a ** np.arange(3)).T).ravel(),
    "a triangular solve": projected,
    "one vector twice": lambda a: (B @ (w := z(4))) * a + w[G] * W,
    "an effect for each row": lambda a: a * z(N) + z(name="level"),
    "a normal inside a scale": lambda a: pt.exp(pm.Normal("log", -1, 0.1)) * (B @ z(4)) * a,
}


def target_of(model):
    return MarginalPosterior(read(Parameters(model)), 1, Execution())


def dense_log_evidence(model, eta, fixed, sd):
    """Return log N(Y | E η, Var η + sd²), from the density of the other variables, a quadratic."""
    others = [x for x in model.free_RVs if x.name not in fixed]
    start, values = model.initial_point(), [model.rvs_to_values[x] for x in others]
    held = [x for x in model.value_vars if x not in values]
    graphs = model.replace_rvs_by_values([eta])
    graphs.append(pt.concatenate([g.ravel() for g in pt.grad(model.logp(others), values)]))
    function = pytensor.function([*held, *values], graphs, mode=QUICK, on_unused_input="ignore")
    shapes = [start[x.name].shape for x in values]
    ends = np.cumsum([int(np.prod(shape)) for shape in shapes])

    def at(flat):
        own = [x.reshape(shape) for x, shape in zip(np.split(flat, ends[:-1]), shapes, strict=True)]
        return function(*(fixed[model.values_to_rvs[x].name] for x in held), *own)

    (offset, slope), units = at(np.zeros(ends[-1])), list(map(at, np.eye(ends[-1])))
    A = np.transpose([each[0] - offset for each in units])
    covariance = np.linalg.inv([slope - each[1] for each in units])
    law = offset + A @ covariance @ slope, A @ covariance @ A.T + np.diag(sd**2 * np.ones(N))
    return stats.multivariate_normal(*law).logpdf(Y)


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_of_normals_has_the_dense_marginal_density(name):
    sd = 0.4 if len(name) % 2 else np.linspace(0.3, 0.8, N)
    with pm.Model() as model:
        eta = SUMS[name](pm.LogNormal("a"))
        pm.Normal("y", eta, sd, observed=Y)
    target, fixed = target_of(model), {"a": -0.3} | ({"log": -0.8} if "log" in model else {})
    assert [each.name for each in target.reading.sampled] == list(fixed)
    prior = stats.norm.logpdf(-0.3) + stats.norm.logpdf(-0.8, -1, 0.1) * ("log" in model)
    found = target.smooth_log_density(np.array([list(fixed.values())] * 2))
    assert_allclose(found, dense_log_evidence(model, eta, fixed, sd) + prior, rtol=1e-5)


def test_many_groups_are_a_term_by_group():
    group, y = np.arange(600) // 3, RNG.normal(size=600)
    with pm.Model() as model:
        pm.Normal("y", pm.LogNormal("a") * z(200)[group], 0.5, observed=y)
        assert "grouped solver" in pmgp.explain() or "dense solver" not in pmgp.explain()
    exact = stats.multivariate_normal(cov=1 + 0.25 * np.eye(3)).logpdf(y.reshape(-1, 3)).sum()
    found = target_of(model).smooth_log_density(np.zeros((1, 1)))
    assert found == pytest.approx(exact + stats.norm.logpdf(0))


@pytest.mark.parametrize("separates", [True, False])
def test_a_basis_on_each_axis_of_a_grid_takes_the_kronecker_solver(separates):
    rng = np.random.default_rng(1)
    left, right, y = (rng.normal(size=shape) for shape in ((25, 13), (20, 12), (25, 20)))
    rows, columns = np.arange(13)[:, None] / 13, np.arange(12) / 12
    with pm.Model() as model:
        a = pm.LogNormal("a")
        scales = a**rows * a**-columns if separates else a ** (rows * columns)
        pm.Normal("y", a * (left @ (z(13, 12) * scales) @ right.T), 0.5, observed=y)
        assert ("kronecker solver" in pmgp.explain()) == separates
    sds = np.exp(0.7 * (1 + (rows - columns if separates else rows * columns))).ravel()
    features = np.kron(left, right) * sds
    exact = stats.multivariate_normal(cov=features @ features.T + 0.25 * np.eye(500))
    found = target_of(model).smooth_log_density(np.array([[0.7]]))
    assert found == pytest.approx(exact.logpdf(y.ravel()) + stats.norm.logpdf(0.7))


def test_an_estimate_that_is_all_rounding_is_not_believed():
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.LogNormal("a") * (B @ z(4))), observed=G + 1)
    found = target_of(model).evaluate(np.array([[0.0]] * 9 + [[45.0]] * 9), np.arange(18))[0]
    assert np.isfinite(found[:9]).all() and found[9:].max() < found[:9].min() - 100


LEFT = {
    "feeds both other and y": lambda f: (pm.Normal("other", f, observed=Y), f)[1],
    "feeds both y and wall": lambda f: (pm.Potential("wall", -(f**4).sum()), f)[1],
    "feeds both wide and y": lambda f: (pm.LogNormal("wide", f[0]), f)[1],
    "meets other normal variables": lambda f: f * gp(1.0, "g"),
    "a row mixes": lambda f: f - f[::-1],
    "no row-wise function": lambda f: pt.exp(f).cumsum(),
    "not log-concave": lambda f: f**2,
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_does_not_fit_is_left_and_explained(reason):
    with pm.Model():
        pm.Normal("y", LEFT[reason](gp(pm.LogNormal("a"))), 0.3, observed=abs(Y))
        [line] = [x for x in pmgp.explain().splitlines() if "Left to the sampler: f_rotated_" in x]
    assert reason in line


def test_a_solver_that_would_be_slower_is_not_used():
    inputs = RNG.random((3000, 2))
    with pm.Model():
        a = pm.LogNormal("a")
        pm.Normal("y", gp(a, X=inputs[:, :1]) + gp(a, "g", inputs[:, 1:]), observed=inputs[:, 0])
        assert "would not pay" in pmgp.explain()


PRIORS = [
    lambda: pm.HalfCauchy("p", 2),
    lambda: pm.Beta("p", 2, 3, shape=2),
    lambda: pm.Uniform("p", -pm.Exponential("q", 1), 3),
    lambda: pm.TruncatedNormal("p", 1, 0.5, lower=0.5, upper=1.5),
    lambda: pm.Dirichlet("p", [1, 2, 3]),
    lambda: pm.HalfStudentT("p", 4, 2),
    lambda: pm.LKJCholeskyCov("p", n=2, eta=2, sd_dist=pm.Exponential.dist(1))[0],
    lambda: pm.Truncated("p", pm.Gamma.dist(2, 1), upper=4),
    lambda: pm.Mixture("p", [0.3, 0.7], [pm.Laplace.dist(0, 1), pm.Logistic.dist(1)]),
    lambda: pm.StudentT(
        "p", 3, shape=2, transform=pm.distributions.transforms.ordered, initval=[0, 1]
    ),
]
LIKELIHOODS = [
    lambda p: pm.Bernoulli("y", logit_p=3 * p * W, observed=Y > 0),
    lambda p: pm.Censored("y", pm.Normal.dist(p), None, 1, observed=np.minimum(Y, 1)),
    lambda p: pm.MvNormal("y", 0, np.eye(N) + p**2 * B @ B.T, observed=Y),
    lambda p: pm.Potential("y", -(pt.sort(p * W)[2] ** 2)),
]


@settings(max_examples=8)
@given(st.sampled_from(PRIORS), st.sampled_from(LIKELIHOODS), st.integers(0, 99))
def test_the_batched_log_density_is_pymcs(prior, likelihood, seed):
    with pm.Model() as model:
        likelihood(prior().sum())
    target, start = target_of(model), model.initial_point()
    rng, logp = np.random.default_rng(seed), model.compile_logp(mode=QUICK)
    points = [{k: v + rng.normal(size=v.shape) for k, v in start.items()} for _ in range(3)]
    flat = np.vstack([joined(list(each.values()), 1) for each in points])
    expected = np.array(list(map(logp, points)))
    finite = np.isfinite(expected)
    assert_allclose(target.smooth_log_density(flat)[finite], expected[finite], rtol=1e-6)
