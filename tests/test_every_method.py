"""Each public method × each class of GP × each family of solver, against dense NumPy.

The planner chooses the solver, the data come from `pm.set_data`, and the work is recorded at the
first draw of the hyperparameters and replayed at others, far from it.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import pmgp
from pmgp.graphs.interpreter import interpret
from tests.likelihoods.cases import FAMILIES, DenseLaplace
from tests.oracle import Kernels, Oracle, assert_draws_follow
from tests.solvers.routes import grid, m32, m52, rational

THETAS = np.array([[0.9, 0.5], [2.5, 0.2], [0.6, 1.4]])
LEVEL, SIGMA, JITTER, DRAWS = 1.5, 0.4, 0.01, 600
close = partial(assert_allclose, rtol=1e-6, atol=1e-7)


def scattered(n, span, columns=1):
    return np.random.default_rng(n).uniform(0, span, (n, columns))


def in_groups(n, count):
    return np.column_stack([scattered(n, 6), np.arange(n) % count])


# The inputs, and the summands for kernels `k` and hyperparameters `t`.
SOLVERS = {
    "state_space": (scattered(100, 20), lambda k, t: [m52(k, t[0]) * t[1], m32(k, 9.0) * 0.3]),
    "banded": (scattered(200, 30), lambda k, t: [k.radial("ExpQuad", t[0]) * t[1]]),
    "low_rank": (
        scattered(150, 6, 2),
        lambda k, t: [m52(k, t[0]), k.linear(3.0, (1,)) * (t[1] / 9)],
    ),
    "grouped": (
        in_groups(120, 12),
        lambda k, t: [k.by_group(m52(k, t[0]), 1) * t[1], k.by_group(k.constant(0.2), 1)],
    ),
    "kronecker": (
        grid(np.arange(12) ** 0.7, np.arange(10))[0],
        lambda k, t: [m52(k, t[0]) * k.radial("Matern32", 2.0, (1,)) * t[1]],
    ),
    "toeplitz": (np.linspace(0, 40, 400)[:, None], lambda k, t: [rational(k, t[0], 0.7) * t[1]]),
    "dense": (
        scattered(30, 6, 2),
        lambda k, t: [k.radial("Matern52", t[0], (0, 1)) * t[1], k.linear(3.0, (1,)) * 0.1],
    ),
    # With every neighbour it is exact.
    "vecchia": (
        scattered(20, 6, 2),
        lambda k, t: [k.radial("Matern52", t[0], (0, 1)) * t[1], k.linear(3.0, (1,)) * 0.1],
    ),
}


@dataclass
class Case:
    """`LaplaceGP` sees counts. `LatentGP` sees Gaussian noise, so that exact draws are at hand."""

    kind: type
    solver: str

    def __post_init__(self):
        self.X, self.summands = SOLVERS[self.solver]
        if self.solver == "toeplitz" and self.kind is not pmgp.ConjugateGP:
            self.X = self.X[:50]  # Noise by row rules that solver out at any size.
        self.k, self.rows = Kernels(self.X.shape[1]), np.arange(len(self.X))
        self.shift = np.eye(self.X.shape[1])[0]
        self.Xnew = self.X[[1, 5, 8]] + np.outer([0.137, -0.3, 3.1], self.shift)
        self.is_laplace, self.is_latent = self.kind is pmgp.LaplaceGP, self.kind is pmgp.LatentGP
        rng, f = np.random.default_rng(0), LEVEL + 0.5 * np.sin(self.X[:, 0] / 2)
        self.y = rng.poisson(np.exp(f)) if self.is_laplace else rng.normal(f, SIGMA)

    def kernel(self, t):
        first, *rest = self.summands(self.k, t)
        return sum(rest, first)

    def fit(self, t, rows):
        """Return the Gaussian regression that stands for these rows, and their log evidence."""
        kernel, X, y = self.kernel(t), self.X[rows], self.y[rows]
        if self.is_laplace:
            fit = DenseLaplace(kernel(X), y, partial(FAMILIES["poisson"].numpy, u=[0]), LEVEL)
            return Oracle(kernel, X, fit.sites - LEVEL, fit.W**-0.5), fit.log_evidence
        oracle = Oracle(kernel, X, y - LEVEL, np.sqrt(SIGMA**2 + JITTER * self.is_latent))
        return oracle, oracle.log_evidence()

    def draws_of_f(self, t, rows, count):
        oracle, prior = self.fit(t, rows)[0], self.kernel(t)(self.X[rows])
        prior = prior + JITTER * np.eye(len(prior))
        gain = np.linalg.solve(oracle.K, prior)
        normals = np.random.default_rng(1).standard_normal((count, len(prior)))
        return LEVEL + oracle.y @ gain + normals @ np.linalg.cholesky(SIGMA**2 * gain).T

    def posterior(self, thetas, rows, f=None):
        """Return the posterior, and the kernel's summands in its model."""
        solver = pmgp.Vecchia(neighbors=40) if self.solver == "vecchia" else "auto"
        with pm.Model():
            parts = [each.pymc for each in self.summands(self.k, pm.HalfNormal("t", shape=2))]
            mean, kernel = pm.gp.mean.Constant(LEVEL), sum(parts[1:], parts[0])
            gp = self.kind(mean_func=mean, cov_func=kernel, solver=solver)
            X, y = pm.Data("X", self.X[rows][::-1] + self.shift), pm.Data("Y", 0 * self.y[rows])
            if self.is_laplace:
                gp.observe("y", X, y, lambda f: pm.Poisson.dist(pm.math.exp(f)))
            elif self.is_latent:
                gp.observe("y", X, y, lambda f: pm.Normal.dist(f, SIGMA), jitter=JITTER)
            else:
                gp.marginal_likelihood("y", X, y, SIGMA)
            pm.set_data({"X": self.X[rows], "Y": self.y[rows]})
        trace = {"t": (("draw", "place"), thetas)}
        trace |= {"y_f": (("draw", "row"), f)} if self.is_latent else {}
        recorded = {"X": (("row", "column"), self.X[rows]), "Y": ("row", self.y[rows])}
        groups = {"posterior": xr.Dataset(trace), "constant_data": xr.Dataset(recorded)}
        return gp.posterior(xr.DataTree.from_dict(groups)), parts

    @cached_property
    def f(self):
        return np.vstack([self.draws_of_f(t, self.rows, 1) for t in THETAS])

    @cached_property
    def _whole(self):
        return self.posterior(THETAS, self.rows, self.f if self.is_latent else None)

    post = property(lambda self: self._whole[0])
    parts = property(lambda self: self._whole[1])

    def at_one_theta(self, rows):
        """Return the posterior at fixed hyperparameters, with 100 draws if f is sampled."""
        f = self.draws_of_f(THETAS[0], rows, 100) if self.is_latent else None
        return self.posterior(THETAS[[0] * (100 if self.is_latent else 1)], rows, f)[0]

    @cached_property
    def fits(self):
        return [self.fit(t, self.rows) for t in THETAS]

    @cached_property
    def oracles(self):
        if not self.is_latent:
            return [oracle for oracle, _ in self.fits]
        each = zip(THETAS, self.f, strict=True)
        return [Oracle(self.kernel(t), self.X, f - LEVEL, JITTER**0.5) for t, f in each]

    def law(self, Z=None, weights=None, part=None, jitter=True):
        """Return each draw's mean and covariance of `weights @ f(Z)`, or of one summand's."""
        Z = self.Xnew if Z is None else Z
        weights, found = np.eye(len(Z)) if weights is None else weights, []
        for t, oracle in zip(THETAS, self.oracles, strict=True):
            own = None if part is None else self.summands(self.k, t)[part]
            mean, covariance = oracle.predict(Z, own)
            mean = mean + LEVEL * (part is None)
            if self.is_latent and jitter and part != -1:
                # The summands that are not linear share it. Centring averages the rows without it.
                share = 0.5 if part == 0 and self.solver == "state_space" else 1.0
                covariance = covariance + share * JITTER * np.diag(np.arange(len(Z)) < 3)
            found.append((weights @ mean, weights @ covariance @ weights.T))
        return Law(*map(np.array, zip(*found, strict=True)))

    def line(self):
        """Return the arguments of an integral, and its law by Gauss-Legendre quadrature."""
        nodes, weights = np.polynomial.legendre.leggauss(60)
        Z = self.Xnew[:1] * (1 - self.shift) + np.outer(2 + nodes, self.shift)
        at = {"dim": 0, "at": {1: Z[0, 1]}} if len(self.shift) > 1 else {}
        return {"lower": [1.0], "upper": [3.0], **at}, self.law(Z, weights[None], jitter=False)


@dataclass
class Law:
    """An equal mixture of normals."""

    means: np.ndarray
    covariances: np.ndarray

    @property
    def sds(self):
        return np.sqrt(np.einsum("dii->di", self.covariances))

    @property
    def covariance(self):
        return self.covariances.mean(axis=0) + np.cov(self.means.T, ddof=0)

    def check(self, found, **tolerances):
        expected = self.means.mean(axis=0), np.sqrt(np.diag(self.covariance))
        close([np.ravel(found[name]) for name in ("mean", "sd")], expected, **tolerances)

    def check_draws(self, found):
        each = np.reshape(found.values, (len(self.means), -1, self.means.shape[1]))
        for draws, mean, covariance in zip(each, self.means, self.covariances, strict=True):
            assert_draws_follow(draws, mean, np.atleast_2d(covariance))


CHECKS = {}


def check(*names):
    return lambda function: CHECKS.update({" ".join(names): function})


@check("solver", "explain", "data", "terms")
def _(c):
    # Noise that goes by row, or none, changes which solver is the cheapest.
    assert c.post.solver == c.solver or c.kind is not pmgp.ConjugateGP
    assert c.post.solver in c.post.explain() and len(c.post.terms) == len(c.parts)
    close(c.post.data, c.y)


@check("predict", "covariance", "save")
def _(c, tmp_path):
    c.post.save(tmp_path / "post")
    c.law().check(pmgp.load(tmp_path / "post").predict(c.Xnew))
    close(c.post.covariance(c.Xnew), c.law().covariance)


@check("band")
def _(c):
    law, band = c.law(), c.post.band(c.Xnew, 0.8, transform=np.exp)
    for edge, prob in ("lower", 0.1), ("upper", 0.9):
        close(stats.norm.cdf(np.log(band[edge].values), law.means, law.sds).mean(axis=0), prob)
    close(band["mean"], np.exp(law.means + law.sds**2 / 2).mean(axis=0))


@check("draw", "draw_components")
def _(c):
    c.law().check_draws(c.post.draw(c.Xnew, DRAWS, random_seed=1))
    found = c.post.draw_components({"first": c.parts[0]}, c.Xnew, DRAWS, random_seed=2)
    c.law(part=0).check_draws(found["first"])


@check("as_tensor")
def _(c):
    X = pt.dmatrix()
    mean, covariance = interpret([X], list(c.post.as_tensor(X)))(c.Xnew)
    close(mean, c.law().means.mean(axis=0))
    close(covariance, c.law().covariance)


@check("total")
def _(c):
    weights = np.array([[1, 0, 0.5], [0, -2, 0]])
    c.law(weights=weights).check(c.post.total(c.Xnew, weights.sum(axis=0), by=[0, 1, 0]))
    found = c.post.total(c.Xnew, transform=np.positive, draws=DRAWS, random_seed=1)
    c.law(weights=np.ones((1, 3))).check(found, rtol=0.12)


@check("component")
def _(c):
    weights = np.hstack([np.eye(3), np.full((3, len(c.X)), -1 / len(c.X))])
    law = c.law(np.vstack([c.Xnew, c.X]), weights, part=0)
    law.check(c.post.component(c.parts[0], center=True).predict(c.Xnew))


@check("derivative")
def _(c):
    Z = np.vstack([c.Xnew - 5e-4 * c.shift, c.Xnew + 5e-4 * c.shift])
    law = c.law(Z, np.kron([-1e3, 1e3], np.eye(3)), jitter=False)
    law.check(c.post.derivative(0).predict(c.Xnew), rtol=1e-3, atol=1e-5)


@check("integral", "draw_integral")
def _(c):
    limits, law = c.line()
    law.check(c.post.integral(**limits), rtol=1e-4)
    law.check_draws(c.post.draw_integral(**limits, draws=DRAWS, random_seed=1))


@check("log_evidence", "evidence_terms")
def _(c):
    close(c.post.log_evidence().squeeze(), [evidence for _, evidence in c.fits])


@check("summary")
def _(c):
    edf = [
        [np.sum(part(c.X) * np.linalg.inv(oracle.K)) for part in c.summands(c.k, t)]
        for t, (oracle, _) in zip(THETAS, c.fits, strict=True)
    ]
    table = c.post.summary(draws=3, random_seed=1).xs("mean", axis=1, level=1)
    close(table["edf"][: len(c.parts)], np.mean(edf, axis=0))
    close(table["share"].sum(), 1)


@check("leave_one_out")
def _(c):
    found, held = c.post.leave_one_out().squeeze(), c.rows[[3]]
    for draw, oracle in enumerate(c.oracles):
        mean, variance = oracle.predict_rows(held, np.delete(c.rows, held))
        if c.is_laplace:
            variance -= oracle.K[3, 3] - oracle.kernel(c.X[held])
        close(found["mean"][draw, held], LEVEL + mean, rtol=1e-3 if c.is_laplace else 1e-6)
        close(found["sd"][draw, 3] ** 2, variance.item())


def _check_forecast(c, mean, sd, held, kept):
    """Check the moments of f, or of y, at one row given some others."""
    centre, variance = (x.item() for x in c.fit(THETAS[0], kept)[0].predict(c.X[[held]]))
    centre += LEVEL
    if c.is_laplace:
        centre = np.exp(centre + variance / 2)
        variance = centre + centre**2 * np.expm1(variance)
    else:
        variance += SIGMA**2 + JITTER * c.is_latent
    # 100 draws of f leave an error of at most a tenth of their sd.
    close([mean, sd], [centre, variance**0.5], atol=0.3 * variance**0.5 if c.is_latent else 1e-7)


@check("update", "one_step_ahead")
def _(c):
    order = np.argsort(c.X[:, 0], kind="stable")
    late = c.X[:, 0] == c.X[:, 0].max()
    post = c.at_one_theta(c.rows[~late]).update(c.X[late], c.y[late])
    mean, covariance = c.fits[0][0].predict(Z := c.X[late][:1] + 0.05 * c.shift)
    law = Law(LEVEL + mean[None], covariance[None] + JITTER * c.is_latent)
    law.check(post.predict(Z), atol=0.3 * law.sds.item() if c.is_latent else 1e-7)
    own = pmgp.backtest(post, c.X[~late, 0].max(), 99.0, dim=0).forecasts.iloc[0]
    _check_forecast(c, own["mean"], own["sd"], c.rows[late][0], c.rows[~late])
    score = pmgp.one_step_scores(post, min_observations=len(c.X) - 1).elpd
    expected = c.fits[0][1] - c.fit(THETAS[0], order[:-1])[1]
    close(score, expected, atol=0.15 if c.is_latent else 0.02 if c.is_laplace else 1e-7)


@check("group", "difference", "population", "deviation", "new_group")
def _(c):
    Z = np.array([[1.3, 2], [1.3, 5]])
    c.law(Z[:1]).check(c.post.group(2).predict([1.3]))
    contrast = c.law(Z, np.array([[1, -1]]))
    contrast.check(c.post.deviation().difference(2, 5).predict([1.3]))
    c.law(np.array([[1.3, 99]])).check(c.post.new_group().predict([1.3]))
    close(c.post.population().predict([1.3])["mean"], LEVEL)


@check("coefficients", "draw_coefficients")
def _(c):
    # The last summand is a slope about 3 in the second column, or each group's level.
    found, law = c.post.coefficients(c.parts[-1]), c.law(np.array([[0.0, 4.0]]), part=-1)
    draws = c.post.draw_coefficients({"b": c.parts[-1]}, DRAWS, random_seed=1)["b"]
    law.check(found.sel(x1=4) if "x1" in found.dims else found)
    law.check_draws(draws.sel(x1=4) if "x1" in draws.dims else draws)


def refusal(kind, solver, method):
    """Return the error for a cell that "What each posterior refuses" lists in the docs."""
    if solver == "vecchia" and method.startswith(("derivative", "integral")):
        return "gives no"
    if solver == "vecchia" and method == "as_tensor":
        return "no gradient"
    if method.startswith("log_evidence") and kind is pmgp.LatentGP:
        return "has no evidence"
    if method.startswith("group") and solver != "grouped":
        return "no groups"
    if method.startswith("coefficients") and solver not in (
        "low_rank",
        "grouped",
        "dense",
        "vecchia",
    ):
        return "has no coefficients"
    return None


@pytest.mark.filterwarnings("ignore:The hyperparameters are at one point")
@pytest.mark.parametrize("method", CHECKS)
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", [pmgp.ConjugateGP, pmgp.LaplaceGP, pmgp.LatentGP])
def test_a_cell_matches_numpy_or_is_refused(kind, solver, method, monkeypatch, tmp_path):
    monkeypatch.setattr("pmgp.jit.replayed.FEWEST_CALLS", 3)
    arguments = [_case(kind, solver), tmp_path][: CHECKS[method].__code__.co_argcount]
    if message := refusal(kind, solver, method):
        with pytest.raises(ValueError, match=message):
            CHECKS[method](*arguments)
    else:
        CHECKS[method](*arguments)


_case = lru_cache(1)(Case)


def test_the_table_has_every_public_method():
    public = {name for name in dir(pmgp.Posterior) if not name.startswith("_")}
    assert public == set(" ".join(CHECKS).split())
