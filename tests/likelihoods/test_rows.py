"""A likelihood means what PyMC means by it: its value, and its derivatives in f and in u."""

from functools import partial

import mpmath
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.graph.traversal import ancestors
from scipy import stats

import pmgp
from pmgp.graphs.formula import FormulaOp
from pmgp.graphs.interpreter import interpret
from pmgp.likelihoods.outcome import Outcome, read_data
from tests.oracle import logp_and_gradient

exp, invlogit, softplus, INF = pm.math.exp, pm.math.invlogit, pt.softplus, np.inf
F, U = np.array([-0.9, 0.0, 0.35, 1.2]), 1.3
REAL, POSITIVE, UNIT = [-1.1, 0.2, 0.9, 2.5], [0.6, 0.8, 1.7, 2.5], [0.6, 0.2, 0.75, 0.9]
COUNT, BINARY, LEVEL = [0, 1, 2, 4], [0, 1, 1, 0], [0, 1, 2, 3]
CUTS = np.array([-1.0, 0.1, 0.8])

# Each distribution as a function of f and a parameter u, with values that it can give.
DISTRIBUTIONS = {
    "AsymmetricLaplace": (lambda f, u: pm.AsymmetricLaplace.dist(u, f, 2), REAL),
    "Beta": (lambda f, u: pm.Beta.dist(exp(f), u), UNIT),
    "Beta by its mean": (lambda f, u: pm.Beta.dist(mu=invlogit(f), nu=4 * u), UNIT),
    "Cauchy": (lambda f, u: pm.Cauchy.dist(f, u), REAL),
    "ChiSquared": (lambda f, u: pm.ChiSquared.dist(u * exp(f)), POSITIVE),
    "ExGaussian": (lambda f, u: pm.ExGaussian.dist(f, u, nu=0.7), REAL),
    "Exponential": (lambda f, u: pm.Exponential.dist(u * exp(f)), POSITIVE),
    "Gamma": (lambda f, u: pm.Gamma.dist(u, u / exp(f)), POSITIVE),
    "Gumbel": (lambda f, u: pm.Gumbel.dist(f, u), REAL),
    "HalfCauchy": (lambda f, u: pm.HalfCauchy.dist(u * exp(f)), POSITIVE),
    "HalfNormal": (lambda f, u: pm.HalfNormal.dist(u * exp(f)), POSITIVE),
    "HalfStudentT": (lambda f, u: pm.HalfStudentT.dist(3 * u, exp(f)), POSITIVE),
    "InverseGamma": (lambda f, u: pm.InverseGamma.dist(2 * u, exp(f)), POSITIVE),
    "Kumaraswamy": (lambda f, u: pm.Kumaraswamy.dist(u, exp(f)), UNIT),
    "Laplace": (lambda f, u: pm.Laplace.dist(f, u), REAL),
    "LogNormal": (lambda f, u: pm.LogNormal.dist(f, u), POSITIVE),
    "Logistic": (lambda f, u: pm.Logistic.dist(f, u), REAL),
    "LogitNormal": (lambda f, u: pm.LogitNormal.dist(f, u), UNIT),
    "Moyal": (lambda f, u: pm.Moyal.dist(f, u), REAL),
    "Normal": (lambda f, u: pm.Normal.dist(f, u), REAL),
    "Normal by its precision": (lambda f, u: pm.Normal.dist(u, tau=exp(f)), REAL),
    "Pareto": (lambda f, u: pm.Pareto.dist(exp(f), 0.3 * u), POSITIVE),
    "Rice": (lambda f, u: pm.Rice.dist(exp(f), u), POSITIVE),
    "SkewNormal": (lambda f, u: pm.SkewNormal.dist(u, f, 0.8), REAL),
    "SkewStudentT": (lambda f, u: pm.SkewStudentT.dist(2 * u, 3, mu=f), REAL),
    "StudentT": (lambda f, u: pm.StudentT.dist(3 * u, f, sigma=u), REAL),
    "Triangular": (lambda f, u: pm.Triangular.dist(-3 * u, 4, f), REAL),
    "TruncatedNormal": (lambda f, u: pm.TruncatedNormal.dist(f, u, lower=-u, upper=3), REAL),
    "Uniform": (lambda f, u: pm.Uniform.dist(-u, 3 + exp(f)), REAL),
    "VonMises": (lambda f, u: pm.VonMises.dist(f, u * exp(f)), REAL),
    "Wald": (lambda f, u: pm.Wald.dist(exp(f), u), POSITIVE),
    "Weibull": (lambda f, u: pm.Weibull.dist(u, exp(f)), POSITIVE),
    "Bernoulli": (lambda f, u: pm.Bernoulli.dist(logit_p=u * f), BINARY),
    "BetaBinomial": (lambda f, u: pm.BetaBinomial.dist(u * exp(f), u, 6), COUNT),
    "Binomial": (lambda f, u: pm.Binomial.dist(6, logit_p=f + u), COUNT),
    "Categorical": (
        lambda f, u: pm.Categorical.dist(logit_p=pt.outer(f, u ** pt.arange(4))),
        LEVEL,
    ),
    "DiscreteWeibull": (lambda f, u: pm.DiscreteWeibull.dist(invlogit(f), u), COUNT),
    "Geometric": (lambda f, u: pm.Geometric.dist(invlogit(f - u)), [1, 2, 3, 6]),
    "NegativeBinomial": (lambda f, u: pm.NegativeBinomial.dist(exp(f), u), COUNT),
    "OrderedLogistic": (lambda f, u: pm.OrderedLogistic.dist(f, u * CUTS), LEVEL),
    "OrderedProbit": (lambda f, u: pm.OrderedProbit.dist(f, u * CUTS, u), LEVEL),
    "Poisson": (lambda f, u: pm.Poisson.dist(u * exp(f)), COUNT),
    "HurdleGamma": (lambda f, u: pm.HurdleGamma.dist(invlogit(f), u, exp(-f)), [0, 1.5, 0, 2]),
    "HurdleLogNormal": (lambda f, u: pm.HurdleLogNormal.dist(u / 2, f, u), [0, 1.5, 0, 2]),
    "HurdleNegativeBinomial": (lambda f, u: pm.HurdleNegativeBinomial.dist(0.7, exp(f), u), COUNT),
    "HurdlePoisson": (lambda f, u: pm.HurdlePoisson.dist(u / 2, exp(f)), COUNT),
    "NormalMixture": (
        lambda f, u: pm.NormalMixture.dist([u / 2, 1 - u / 2], pt.stack([f, u * f]).T, [1, 3]),
        REAL,
    ),
    "Mixture": (
        lambda f, u: pm.Mixture.dist([0.3, 0.7], [pm.LogNormal.dist(f), pm.Normal.dist(f, u)]),
        REAL,
    ),
    "ZeroInflatedBinomial": (
        lambda f, u: pm.ZeroInflatedBinomial.dist(u / 2, 6, invlogit(f)),
        COUNT,
    ),
    "ZeroInflatedNegativeBinomial": (
        lambda f, u: pm.ZeroInflatedNegativeBinomial.dist(0.7, exp(f), u),
        COUNT,
    ),
    "ZeroInflatedPoisson": (
        lambda f, u: pm.ZeroInflatedPoisson.dist(invlogit(u * f), exp(f)),
        COUNT,
    ),
    "CustomDist": (
        lambda f, u: pm.CustomDist.dist(
            f, u, dist=lambda m, s, size: exp(pm.Gumbel.dist(m, s, size=size))
        ),
        POSITIVE,
    ),
}
# These have no parameter that can be a smooth function of f, or need another package.
WITHOUT_F = {"Flat", "HalfFlat", "Interpolated", "DiscreteUniform", "HyperGeometric", "PolyaGamma"}
# PyMC cannot bound these.
UNBOUNDED = {
    *("AsymmetricLaplace", "HalfStudentT", "LogitNormal", "Rice", "SkewNormal", "VonMises"),
    *("BetaBinomial", "Bernoulli"),
}


def rows_of(likelihood, data=None):
    u = pt.dscalar("u")
    outcome = Outcome.of(lambda f, **own: likelihood(f, u, **own), read_data(data, 4, None, "X"), 4)
    return outcome, u


def check(likelihood, y, data=None):
    """Compare with PyMC's own value, and with differences of it in f and in u."""
    (outcome, u), f, y = rows_of(likelihood, data), pt.dvector(), np.array(y, float)
    steps = 0.02 * np.arange(-4, 5)
    theirs = likelihood(f, u, **{k: pt.constant(np.tile(v, 9)) for k, v in (data or {}).items()})
    logp = interpret([f, u], pm.logp(theirs, np.tile(y, 9).astype(theirs.dtype)))
    table = [logp(np.add.outer(steps, F).ravel(), U + b / 4).reshape(9, 4) for b in steps[2:-2]]
    stencil = np.linalg.inv(np.vander(steps, increasing=True))[:4] * [[1], [1], [-2], [-6]]
    in_f = np.einsum("ka,ban->kbn", stencil, table)
    in_u = np.einsum("b,kbn->kn", np.array([1, -8, 0, 8, -1]) / 0.06, in_f[:3])
    # For two distributions, PyMC itself gives NaN at some bounds.
    defined = ~np.isnan(in_u[0])
    assert defined.all() or (data and defined[1])

    rows, graphs = outcome.rows, outcome.rows.parameters(pt.constant(y), outcome.inputs)
    parameters = interpret([u], graphs)(U)
    found = np.broadcast_arrays(*rows.expansion(F, *parameters), *rows.weight_slope(F, *parameters))
    assert rows.checked.is_elementwise
    assert_allclose(rows.checked(F, *parameters)[0][defined], in_f[0, 2, defined], rtol=1e-11)
    assert_allclose(np.array(found)[:, defined], in_f[:, 2, defined], rtol=2e-6, atol=2e-6)

    moving = tuple(place for place, graph in enumerate(graphs) if u in ancestors([graph]))
    adjoints = np.random.default_rng(0).normal(size=(3, 4)) * defined
    pulled = rows.pullback(moving)(F, *adjoints, *parameters)
    total = sum((graphs[place] * each).sum() for place, each in zip(moving, pulled, strict=True))
    expected = np.nansum(adjoints * in_u)
    assert interpret([u], pt.grad(total, u))(U) == pytest.approx(expected, rel=1e-5, abs=1e-5)
    return outcome, u, in_f[1, 2], in_u[0]


def test_the_table_has_every_univariate_distribution():
    modules = pm.distributions.continuous, pm.distributions.discrete, pm.distributions.mixture
    every = {name for module in modules for name in module.__all__}
    assert every - WITHOUT_F <= set(DISTRIBUTIONS)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution_has_pymcs_value_and_its_derivatives(name):
    check(*DISTRIBUTIONS[name])


def _can_be_bounded(name):
    plain = name in (*pm.distributions.continuous.__all__, *pm.distributions.discrete.__all__)
    return plain and name not in UNBOUNDED


@pytest.mark.parametrize("name", list(filter(_can_be_bounded, DISTRIBUTIONS)))
@pytest.mark.parametrize("bounded", [pm.Censored, pm.Truncated], ids=["censored", "truncated"])
def test_so_has_it_between_bounds_that_may_be_infinite(name, bounded):
    """The rows have both bounds, the lower, neither and the upper."""
    (base, y), gap = (
        DISTRIBUTIONS[name],
        1.0 if isinstance(DISTRIBUTIONS[name][1][1], int) else 0.05,
    )
    gap *= bounded is pm.Truncated
    lower, upper = [y[0] - gap, y[1] - gap, -INF, -INF], [y[0] + 1, INF, INF, y[3] + gap]

    def likelihood(f, u, lower, upper):
        return bounded.dist(base(f, u), lower, upper)

    check(likelihood, y, {"lower": lower, "upper": upper})


RATES = {
    "exp": lambda f, u, h: h * exp(f + u),
    "an offset inside": lambda f, u, h: exp(f + u + pt.log(h)),
    "a rate outside": lambda f, u, h: u * h * exp(f),
    "softplus": lambda f, u, h: h * softplus(u * f),
    "softplus written out": lambda f, u, h: pt.log(1 + exp(f + u)) * h,
    "a square": lambda f, u, h: h * (f + 2 * u) ** 2,
    "a power": lambda f, u, h: (h * (f + 3)) ** u,
    "a power of ten": lambda f, u, h: h * 10 ** (f / u),
    "a background": lambda f, u, h: h * (u + exp(f)),
}


@pytest.mark.parametrize("link", RATES)
@pytest.mark.parametrize("counts", [pm.Poisson.dist, lambda mu: pm.NegativeBinomial.dist(mu, 2.0)])
def test_a_row_may_have_no_exposure_under_any_link(link, counts):
    def likelihood(f, u, h):
        return counts(RATES[link](f, u, h))

    outcome, u, by_f, by_u = check(likelihood, COUNT, {"h": [0.0, 1, 2.5, 3]})
    # LatentGP's density has the same gradient.
    f = pt.dvector()
    total = outcome.rows.logp(f, pt.constant(np.array(COUNT, float)), outcome.inputs).sum()
    found = interpret([f, u], pt.grad(total, [f, u]))(F, U)
    assert_allclose(np.hstack(found), [*by_f, by_u.sum()], rtol=1e-6, atol=1e-7)


def _logistic(x):
    return 1 / (1 + mpmath.exp(-x))


def _cloglog(x):
    return -mpmath.expm1(-mpmath.exp(x / 8))


def _loglog(x):
    return mpmath.exp(-mpmath.exp(-x / 8))


# 1 − p(x) as a function of −x
_COMPLEMENT = {_logistic: _logistic, mpmath.ncdf: mpmath.ncdf, _cloglog: _loglog, _loglog: _cloglog}


PROBABILITIES = {
    "invlogit": (invlogit, _logistic),
    "1/(1+exp(-f))": (lambda f: 1 / (1 + exp(-f)), _logistic),
    "(exp(-f)+1)**-1": (lambda f: (exp(-f) + 1) ** -1, _logistic),
    "exp(f)/(1+exp(f))": (lambda f: exp(f) / (1 + exp(f)), _logistic),
    "1-1/(1+exp(f))": (lambda f: 1 - 1 / (1 + exp(f)), _logistic),
    "exp(-softplus(-f))": (lambda f: exp(-softplus(-f)), _logistic),
    "tanh": (lambda f: (1 + pt.tanh(f / 2)) / 2, _logistic),
    "erfc": (lambda f: pt.erfc(-f / np.sqrt(2)) / 2, mpmath.ncdf),
    "erf": (lambda f: 0.5 + 0.5 * pt.erf(f / np.sqrt(2)), mpmath.ncdf),
    "logcdf": (lambda f: exp(pm.logcdf(pm.Normal.dist(), f)), mpmath.ncdf),
    "cloglog": (lambda f: 1 - exp(-exp(f / 8)), _cloglog),
    "cloglog by expm1": (lambda f: -pt.expm1(-exp(f / 8)), _cloglog),
    "loglog": (lambda f: exp(-exp(-f / 8)), _loglog),
}
TAILS = {
    **{
        f"{name}, {trials}": (
            lambda f, u, link=link, n=trials: (
                pm.Bernoulli.dist(link(f)) if n == 1 else pm.Binomial.dist(n, link(f))
            ),
            [0, trials, 0, trials],
            lambda x, y, p=exact, n=trials: n * mpmath.log(p(x) if y else _COMPLEMENT[p](-x)),
        )
        for name, (link, exact) in PROBABILITIES.items()
        for trials in (1, 3)
    },
    "ordinal": (
        lambda f, u: pm.OrderedLogistic.dist(f, [-1.0, 1.0]),
        [1, 2, 0, 1],
        lambda x, y: mpmath.log(
            _logistic([-1, 1, mpmath.inf][y] - x) - _logistic([-mpmath.inf, -1, 1][y] - x)
        ),
    ),
    "hurdle": (
        lambda f, u: pm.HurdlePoisson.dist(0.5, exp(f / 6)),
        [1, 1, 1, 1],
        lambda x, y: x / 6 - mpmath.log(2 * mpmath.expm1(mpmath.exp(x / 6))),
    ),
    "survival": (
        lambda f, u: pm.Censored.dist(pm.Weibull.dist(2.0, exp(f / 8)), None, 3.0),
        [3, 3, 3, 3],
        lambda x, y: -9 * mpmath.exp(-x / 4),
    ),
    "truncated": (
        lambda f, u: pm.TruncatedNormal.dist(f, 1.0, lower=0),
        [1, 1, 1, 1],
        lambda x, y: mpmath.log(mpmath.npdf(1 - x) / mpmath.ncdf(x)),
    ),
}


@pytest.mark.parametrize("name", TAILS)
def test_the_derivatives_keep_their_digits_far_in_the_tails(name):
    (likelihood, y, exact), f = TAILS[name], np.array([-45.0, -45.0, 45.0, 45.0])
    rows = rows_of(likelihood)[0].rows
    parameters = rows.parameter_values(y)
    found = [*rows.expansion(f, *parameters), *rows.weight_slope(f, *parameters)]
    with mpmath.workdps(30):
        series = [[*mpmath.diffs(partial(exact, y=b), a, 3)] for a, b in zip(f, y, strict=True)]
    expected = np.array(series, float).T * [[1], [1], [-1], [-1]]
    assert_allclose(np.broadcast_arrays(*found), expected, rtol=1e-7, atol=1e-9)


X = np.arange(6.0)


def fitted(y, likelihood, data=None, X=X):
    gp = pmgp.LaplaceGP(cov_func=pm.gp.cov.Matern32(1, 2.0))
    return gp.condition(X, y, likelihood, data, progressbar=False)


def counts(f, hours):
    return pm.Poisson.dist(hours * exp(f))


def test_a_row_with_no_exposure_says_nothing():
    y, hours = np.array([3, 5, 0, 2, 7, 4]), np.array([1.0, 2, 0, 1, 3, 2])
    some = fitted(y[hours > 0], counts, {"hours": hours[hours > 0]}, X[hours > 0])
    assert fitted(y, counts, {"hours": hours}).log_evidence() == pytest.approx(some.log_evidence())


def test_whole_values_may_be_fractions_at_new_rows_unless_they_count_or_index():
    y, whole = [3, 5, 0, 2, 7, 4], [7, 8, 7, 7, 9, 8]
    post = fitted(y, counts, {"hours": whole})
    expected = 2.5 * post.band([3], transform=np.exp)["mean"].item()
    found = post.predict([3], noise=True, data={"hours": 2.5})["mean"].item()
    assert found == pytest.approx(expected, rel=0.05)
    for likelihood in (
        lambda f, k: pm.Binomial.dist(k, logit_p=f),
        lambda f, k: pm.Truncated.dist(pm.Binomial.dist(k, logit_p=f), upper=8),
        lambda f, k: counts(f, pt.arange(10.0)[k]),
    ):
        with pytest.raises(ValueError, match="must be whole"):
            fitted(y, likelihood, {"k": whole}).predict([3], noise=True, data={"k": 2.5})


@pytest.mark.parametrize("area", [[1.0, 3, 1, 4, 2, 4], [2] * 6])
@pytest.mark.parametrize(
    "pooled",
    [pt.mean, pt.max, pt.min, pt.cumsum, lambda a: a[0], lambda a: a[::-1], lambda a: a.size],
)
def test_a_likelihood_that_pools_its_data_is_refused(pooled, area):
    with pytest.raises(ValueError, match="when the other rows change"):
        fitted([3, 9, 4, 14, 7, 11], lambda f, a: counts(f, 8 * a / pooled(a)), {"a": area})


@pytest.mark.parametrize(
    ("base", "exact", "bounds"),
    [
        (lambda f: pm.Poisson.dist(exp(f)), stats.poisson(1.0), (1, INF)),
        (lambda f: pm.Poisson.dist(exp(f)), stats.poisson(1.0), (9, 12)),
        (lambda f: pm.Gamma.dist(3.0, exp(f)), stats.gamma(3), (25, INF)),
        (lambda f: pm.Gamma.dist(3.0, exp(f)), stats.gamma(3), (0, 0.01)),
        (lambda f: pm.Wald.dist(exp(f), 1.0), stats.invgauss(1), (6, 9)),
    ],
)
def test_truncated_draws_are_right_however_little_is_left(base, exact, bounds):
    outcome = Outcome.of(lambda f: pm.Truncated.dist(base(f), *bounds), {}, 4)
    draws = outcome.draw(np.zeros((500, 4)), [], np.random.default_rng(0)).ravel()
    above = exact.sf([bounds[0] - outcome.rows.is_discrete, bounds[1]])
    for x in np.quantile(draws, [0.1, 0.5, 0.9], method="inverted_cdf"):
        share = (above[0] - exact.sf(x)) / (above[0] - above[1])
        assert np.mean(draws <= x) == pytest.approx(share, abs=0.035)
    assert bounds[0] <= draws.min() <= draws.max() <= bounds[1]


class Doubled(pytensor.graph.Op):
    itypes = otypes = (pt.dvector,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = 2 * inputs[0]

    def pullback(self, inputs, outputs, cotangents):
        return [2 * cotangents[0]]


def test_an_op_of_the_users_own_is_left_to_pytensor():
    found = []
    for double in (Doubled(), lambda f: 2 * f):
        for kind in (pmgp.LaplaceGP, pmgp.LatentGP):
            with pm.Model() as model:
                u, gp = pm.Normal("u"), kind(cov_func=pm.gp.cov.Matern32(1, 2.0))
                gp.observe("y", X, [3, 5, 0, 2, 7, 4], lambda f: counts(double(f), exp(u)))  # noqa: B023
            slopes = interpret(model.value_vars, [model.logp(), model.dlogp()])
            found.append(np.hstack(slopes(*(x + 0.3 for x in model.initial_point().values()))))
    assert_allclose(np.hstack(found[:2]), np.hstack(found[2:]), rtol=1e-6)


@pytest.mark.parametrize("name", ["OrderedLogistic", "OrderedProbit", "HurdlePoisson"])
def test_a_gradient_needs_no_python(name, monkeypatch):
    likelihood, y = DISTRIBUTIONS[name]
    with pm.Model() as model:
        u, gp = pm.Normal("u", U, 0.1), pmgp.LaplaceGP(cov_func=pm.gp.cov.Matern32(1, 2.0))
        gp.observe("y", X[:4], y, lambda f: likelihood(f, u))
    function, calls, formulas = logp_and_gradient(model), [], FormulaOp.in_python
    function(U)
    monkeypatch.setattr(FormulaOp, "in_python", lambda *args: calls.append(1) or formulas(*args))
    value = function(0.6)[0]
    assert not calls
    assert value == pytest.approx(gp.posterior({"u": 0.6}).log_evidence(), rel=1e-9)
