"""Posteriors of many kinds. Those in `OLD` use only what format version 1 could hold."""

import warnings
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

import pmgp
from pmgp import cov

C = pm.gp.cov
T = np.array([0.1, 0.5, 0.9, 1.6, 2.0, 2.7, 3.1, 3.8, 4.4])
Y = np.array([0.3, 0.9, 0.7, 1.2, 0.6, 0.1, -0.4, -0.8, -0.7])
NEW = np.array([0.3, 1.8, 4.9])
GROUPS = ["b", "c", "a"] * 3
FRAME = pd.DataFrame({"t": T, "g": GROUPS})
NEW_FRAME = pd.DataFrame({"t": NEW, "g": ["a", "b", "c"]})


@dataclass
class Case:
    post: Any
    Xnew: Any = field(default_factory=NEW.copy)
    options: dict = field(default_factory=lambda: {"noise": True})
    parts: tuple = ()  # what `component` can be asked for

    def predict(self, post):
        return post.predict(self.Xnew, **self.options, progressbar=False)


def trace(**values):
    """Return 2 chains of 3 draws about each value."""
    steps = np.array([[1.0, 1.1, 0.9], [1.2, 0.8, 1.05]])
    draws = {
        name: (("chain", "draw", *(f"{name}_dim_{i}" for i in range(np.ndim(value)))), spread)
        for name, value in values.items()
        for spread in [np.multiply.outer(steps, value)]
    }
    return xr.Dataset(draws, {"chain": [0, 1], "draw": [0, 1, 2]})


def fixed(kernel, X=T, y=Y, sigma=0.2, mean=None, **options):
    gp = pmgp.ConjugateGP(cov_func=kernel, mean_func=mean or pm.gp.mean.Zero())
    return gp.condition(X, y, sigma, **options)


def rough():
    return C.Matern32(1, ls=1.0)


def curve(ls=1.0):
    return C.Matern32(2, ls=ls, active_dims=[0])


def sampled():
    with pm.Model():
        ell, eta = pm.InverseGamma("ell", 5, 5), pm.Uniform("eta", 0.1, 3)
        trend = pmgp.ConjugateGP(
            mean_func=pm.gp.mean.Constant(pm.Normal("level")), cov_func=C.ExpQuad(1, ls=3.0)
        )
        wiggle = eta**2 * C.Matern52(1, ls=ell)
        gp = trend + pmgp.ConjugateGP(cov_func=wiggle)
        gp.marginal_likelihood("y", T, Y, pm.HalfNormal("sigma"))
    post = gp.posterior(trace(ell=1.0, eta=0.8, sigma=0.2, level=0.4))
    return Case(post, parts=(trend, wiggle))


def component():
    whole = sampled()
    return Case(whole.post.component(whole.parts[0]), options={})


def hierarchy():
    # The coordinates are not in sorted order, and version 1 saw them only inside the model.
    with pm.Model(coords={"g": ["c", "a", "b"]}):
        own = cov.ByGroup(curve(), 1, amplitude=pm.HalfNormal("amp", dims="g"), ls=[1.0, 2.0, 0.5])
        gp = pmgp.ConjugateGP(cov_func=curve(2.0) + own)
        gp.marginal_likelihood("y", FRAME, Y, 0.2)
    return Case(gp.posterior(trace(amp=[0.2, 0.7, 1.5])), NEW_FRAME, parts=(own,))


def view_of_groups(view):
    return Case(view(hierarchy().post), NEW, {})


def groups_by_category():
    # Version 1 took a Series by position.
    X = FRAME.assign(g=pd.Categorical(GROUPS, ["c", "b", "a"]))
    amplitude = pd.Series([0.2, 0.7, 1.5], ["a", "b", "c"])
    return Case(fixed(cov.ByGroup(curve(), 1, amplitude=amplitude), X), NEW_FRAME)


def numbered_groups():
    kernel = curve() + cov.ByGroup(C.Constant(1.0), 1, amplitude=[1, 2, 3], labels=[30, 10, 20])
    return Case(fixed(kernel, FRAME.assign(g=[10, 20, 30] * 3)), NEW_FRAME.assign(g=[20, 30, 10]))


def dates():
    def when(days):
        return pd.Timestamp("2024-03-29", tz="Europe/Paris") + pd.to_timedelta(days, "D")

    X = pd.DataFrame({"t": when(T), "g": GROUPS}, index=list("rstuvwxyz"))
    post = fixed(curve() + cov.ByGroup(curve(), 1), X, time_unit="12h")
    return Case(post, NEW_FRAME.assign(t=when(NEW)))


def data_set_later():
    with pm.Model():
        X, y, sd = pm.Data("X", T[:, None]), pm.Data("obs", Y), pm.Data("sd", 0.2)
        kernel = C.Matern32(1, ls=pm.HalfNormal("ell") * pm.Data("stretch", 2.0))
        gp = pmgp.ConjugateGP(cov_func=kernel)
        gp.marginal_likelihood("y", X, y, sd)
        post = gp.posterior({"ell": 0.7})
        pm.set_data({"X": T[:4, None], "obs": -Y[:4], "sd": 3.0, "stretch": 9.0})
    return Case(post, parts=(kernel,))


def noise_by_group():
    with pm.Model():
        noise = cov.ByGroup(C.WhiteNoise(1.0), 1, amplitude=pm.HalfNormal("sd", shape=3))
        gp = pmgp.ConjugateGP(cov_func=curve() + cov.ByGroup(curve(), 1))
        gp.marginal_likelihood("y", FRAME, Y, noise)
    post = gp.posterior(trace(sd=[0.1, 0.2, 0.4])).new_group(amplitude=0.3)
    return Case(post, NEW_FRAME.assign(g=["a", "new", "c"]))


def noise_of_every_leaf():
    first = {"active_dims": [0]}
    noise = (
        C.Exponential(2, ls=0.3, **first) * C.Cosine(2, ls=2.0, **first)
        + C.RatQuad(2, alpha=2.0, ls=0.5, **first) * C.Periodic(2, period=2.0, ls=1.0, **first)
        + cov.Matern(2, 0.8, 0.4, **first)
        + cov.DampedOscillator(2, 1.5, 0.3, **first)
        + cov.Brownian(2, **first) * cov.IntegratedBrownian(2, -1.0, **first)
        + C.Polynomial(2, 0.5, 2, 0.3, **first)
        + cov.Fourier(2, 3.0, 2, **first)
        + C.Coregion(2, B=np.eye(3) + 0.5, active_dims=[1])
        + cov.ByGroup(C.ExpQuad(2, ls=0.6, **first), 1, ls=[1.0, 2.0, 3.0])
        + C.ExpQuad(2, ls=0.7, **first) ** 1.5
    )
    X, Xnew = np.c_[T, [0, 1, 2] * 3], np.c_[NEW, [2, 0, 1]]
    return Case(fixed(curve(), X, sigma=0.01 * noise + C.WhiteNoise(0.1)), Xnew)


def noise_with_functions():
    warped = C.WarpedInput(1, C.Matern12(1, ls=0.5), lambda x, a: x**a, args=1.5)
    scaled = C.ScaledCov(1, C.ExpQuad(1, ls=0.2) + C.WhiteNoise(1.0), lambda x: 1 + x / 4)
    return Case(fixed(rough(), sigma=0.02 * warped + 0.03 * scaled))


def kernels():
    parts = (
        cov.Brownian(1, -0.5),
        cov.IntegratedBrownian(1),
        cov.DampedOscillator(1, 2.0, 0.3),
        cov.Matern(1, 0.8, ls_inv=0.7),
        cov.QuasiPeriodic(1, 2.0, 0.8, 3.0, harmonics=2),
        cov.SpectralMixture(1, [1.0, 0.4], [2.0, 5.0], 1.5, nu=1.5),
        cov.Fourier(1, 3.0, 2, [1.0, 0.3]),
        cov.PeriodicSobolev(1, 1.5, 5.0),
        cov.PeriodicSobolev(1, 1.5, 4.0, n_terms=3),
        cov.Features(1, None, 2.0, names=["slope"]),
    )
    return Case(fixed(C.Add(parts)), parts=parts)


def spline():
    parts = cov.Spline(1, [0.0, 1.0, 2.5, 6.0]), rough()
    return Case(fixed(C.Add(parts)), parts=parts)


def rotated():
    parts = cov.Rotated(C.Matern32(2, [2.0, 0.7]), 0.4), C.ExpQuad(2, 3.0)
    X, Xnew = (np.column_stack([each, np.cos(each)]) for each in (T, NEW))
    return Case(fixed(C.Add(parts), X), Xnew, parts=parts)


def areas():
    parts = cov.Areas([(0, 1), (1, 2), (3, 2)], 1, 0.7, range(5)), cov.Term(rough(), 0)
    X, Xnew = (np.column_stack([each, np.arange(len(each)) % 5]) for each in (T, NEW))
    return Case(fixed(C.Add(parts), X), Xnew, parts=parts)


def approximations():
    parts = (
        cov.HilbertSpace(C.ExpQuad(1, ls=1.0), 6, (-3, 8)),
        cov.InducingPoints(cov.Matern(1, 1.2, 1.0), [0.0, 2.0, 4.0]),
    )
    return Case(fixed(C.Add(parts)), parts=parts)


def functions():
    knots = np.array([1.0, 3.0])

    class Bump(pm.gp.mean.Mean):
        def __call__(self, X):
            return np.interp(X[:, 0], knots, [0.5, -0.5])

    class Ramps(cov.Features):
        def __init__(self, height):
            self.height = height
            super().__init__(1, lambda X: pt.maximum(X - knots, 0), [1.0, 0.5])

        def weight_factor(self):
            return self.height * super().weight_factor()

    with pm.Model():
        width = pm.HalfNormal("width")
        # A kernel's matrix brings pmgp's own Ops into the graph.
        weights = width * cov.Matern(1, 0.8, 2.0)(knots[:, None])
        parts = (
            cov.Features(1, lambda X: np.column_stack([X[:, 0] > 2, X[:, 0] > 3]), weights),
            cov.Mercer(1, [1.0, 0.25], lambda X: pt.sin(X * knots * width)),
            cov.from_function(lambda a, b: 1 / (1 + pt.sum((a - b) ** 2) / width), 1),
            C.WarpedInput(1, rough(), lambda x: pmgp.cov.Brownian(1).diag(x)[:, None] ** 2),
            Ramps(0.5),
        )
        gp = pmgp.ConjugateGP(mean_func=Bump(), cov_func=C.Add(parts))
        gp.marginal_likelihood("y", T, Y, 0.2)
    return Case(gp.posterior(trace(width=1.0)), parts=(*parts, gp))


def on_another_gp():
    with pm.Model():
        first = pmgp.ConjugateGP(cov_func=rough())
        first.marginal_likelihood("first", T, Y, 0.2)
        log_sd = first.conditional("log_sd", T[:, None])
        X = pm.Normal("X", T, 0.05)[:, None]
        gp = pmgp.ConjugateGP(cov_func=rough())
        gp.marginal_likelihood("y", X, Y, 0.2 * pt.exp(log_sd))
    return Case(gp.posterior(trace(log_sd=Y / 2, X=T)), options={})


def deterministic_alone():
    with pm.Model():
        ell = pm.Deterministic("ell", pt.exp(pm.Normal("z")))
        kernel = C.Matern32(1, ls=ell)
        gp = pmgp.ConjugateGP(cov_func=kernel)
        gp.marginal_likelihood("y", T, Y, 0.2)
    return Case(gp.posterior(trace(ell=1.0)), parts=(kernel,))


def free_y():
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=C.Matern32(1, ls=1.0 + pm.Poisson("steps", 2)))
        gp.marginal_likelihood("y", T, Y, 0.2, is_observed=False)
    draws = trace(y=Y).assign(steps=(("chain", "draw"), [[0, 1, 2], [3, 1, 0]]))
    return Case(gp.posterior(draws))


def in_a_class():
    class Analysis:
        def __init__(self):
            with pm.Model() as self.model:
                self.slope = pm.Normal("slope")
                self.gp = pmgp.ConjugateGP(
                    mean_func=lambda X: self.slope * X[:, 0], cov_func=rough()
                )
                self.gp.marginal_likelihood("y", T, Y, 0.2)
            self.post = self.gp.posterior(trace(slope=-0.2))

    return Case(Analysis().post)


def missing_replicates():
    with warnings.catch_warnings(action="ignore", category=pmgp.MissingDataWarning):
        return Case(fixed(rough(), y=[Y, np.where(T == 2, np.nan, -Y)], scale_prior=(3.0, 2.0)))


def terms():
    change = cov.ChangePoint(rough(), C.Matern12(1, 2.0), 2.0, 0.3)
    named = cov.Term(C.Matern52(1, 1.0), "t", "smooth")
    parts = named, cov.Term(change, "t", "regimes")
    return Case(fixed(parts[0] + parts[1], FRAME), NEW_FRAME, parts=parts)


def change_point():
    change = cov.ChangePoint(rough(), C.Matern12(1, 2.0), 2.0, 0.3)
    return Case(fixed(change + rough()), parts=(change,))


OLD = {
    "fixed": lambda: Case(fixed(rough(), mean=pm.gp.mean.Linear([0.3], 0.1), jitter=0.01)),
    "sampled": sampled,
    "component": component,
    "derivative": lambda: Case(sampled().post.derivative(), options={}),
    "hierarchy": hierarchy,
    "group": partial(view_of_groups, lambda post: post.group("a")),
    "difference": partial(view_of_groups, lambda post: post.difference("c", "b")),
    "new_group": partial(view_of_groups, lambda post: post.new_group(amplitude=0.6, ls=1.5)),
    "population": partial(view_of_groups, lambda post: post.population()),
    "deviation": partial(view_of_groups, lambda post: post.deviation().group("b")),
    "groups_by_category": groups_by_category,
    "numbered_groups": numbered_groups,
    "dates": dates,
    "data_set_later": data_set_later,
    "missing_replicates": missing_replicates,
    "noise_by_row": lambda: Case(
        fixed(rough(), sigma=0.1 + T / 10), options={"noise": True, "sigma_new": [0.1, 0.2, 0.3]}
    ),
    "noise_by_group": noise_by_group,
    "noise_of_every_leaf": noise_of_every_leaf,
    "noise_with_functions": noise_with_functions,
    "kernels": kernels,
    "approximations": approximations,
    "functions": functions,
    "on_another_gp": on_another_gp,
    "deterministic_alone": deterministic_alone,
    "in_a_class": in_a_class,
}
CASES = OLD | {
    "terms": terms,
    "spline": spline,
    "rotated": rotated,
    "areas": areas,
    "change_point": change_point,
    "free_y": free_y,
    "noise_matrix": lambda: Case(fixed(rough(), sigma=0.04 * (np.eye(9) + 0.5)), options={}),
}


@cache
def built(name):
    return CASES[name]()


def places(post, parts):
    """Return which terms, and how many means, each part stands for."""
    found = (post.component(part)._quantity for part in parts)
    return [(each.summands, len(each.means)) for each in found]
