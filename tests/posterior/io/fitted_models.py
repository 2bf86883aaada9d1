"""Small models of every class, whose traces and saved posteriors are in the archives here."""

from functools import partial

import numpy as np
import pymc as pm

import pmgp

C = pm.gp.cov
T = np.linspace(0, 4, 16) ** 1.1
COUNTS = np.array([1, 2, 2, 4, 3, 5, 4, 6, 3, 2, 3, 1, 0, 1, 0, 2])
NEW = np.array([0.3, 1.8, 5.5])
VARIANCE = 4.0


def poisson(f):
    return pm.Poisson.dist(pm.math.exp(f))


def kernel(kind, ls):
    return VARIANCE * kind(1, pm.LogNormal("ls", np.log(ls), 0.1))


def conjugate():
    gp = pmgp.ConjugateGP(cov_func=kernel(C.Matern52, 5))
    gp.marginal_likelihood("y", T, np.log1p(COUNTS), 0.3)
    return gp


def observed(gp_class, kind, ls):
    gp = gp_class(cov_func=kernel(kind, ls))
    gp.observe("y", T, COUNTS, poisson)
    return gp


def fed(kind, ls, **options):
    gp = pmgp.LatentGP(cov_func=kernel(kind, ls))
    pm.Poisson("y", pm.math.exp(gp.prior("f", T, **options)), observed=COUNTS)
    return gp


def two_materns():
    gp = pmgp.LatentGP(cov_func=(kernel(C.Matern52, 20) + VARIANCE * C.Matern32(1, 30.0)) * 0.5)
    f = gp.prior("f", pm.Data("X", T[:, None]))
    pm.Poisson("y", pm.math.exp(f), observed=COUNTS)
    return gp


def beside_a_latent_gp():
    pmgp.LatentGP(cov_func=C.ExpQuad(1, 3.0)).observe("other", T, COUNTS, poisson)
    return conjugate()


# Each is called inside a model, and returns its GP.
MODELS = {
    "conjugate": conjugate,
    "conjugate_beside_latent": beside_a_latent_gp,
    "laplace": partial(observed, pmgp.LaplaceGP, C.Matern52, 5),
    "observe_smooth": partial(observed, pmgp.LatentGP, C.Matern52, 20),
    "observe_rough": partial(observed, pmgp.LatentGP, C.Matern12, 1),
    "prior_sum": two_materns,
    "prior_dense": partial(fed, C.ExpQuad, 3),
    "prior_centred": partial(fed, C.Matern32, 10, reparameterize=False),
    "prior_chosen_jitter": partial(fed, C.ExpQuad, 3, jitter=1e-6 * VARIANCE),
}


# Uneven sites with no ties in their distances, and no random numbers.
SITES = np.modf(np.outer(np.arange(1, 121) ** 1.5, np.sqrt([2, 3])))[0] * [1, 5]
HEIGHTS = np.sin(3 * SITES[:, 0]) + 0.5 * np.sin(np.arange(120) ** 2)
NEW_SITES = SITES[:3] + 0.02


def field(gp_class, *options):
    ls = pm.LogNormal("ls", np.log([0.5, 2]), 0.2)
    gp = gp_class(
        cov_func=C.Matern32(2, ls) + 0.1 * C.Matern12(2, 0.2) + 1.0, solver=pmgp.Vecchia(*options)
    )
    if gp_class is pmgp.ConjugateGP:
        gp.marginal_likelihood("y", SITES, HEIGHTS, 0.4)
    else:
        pm.Normal("y", gp.prior("f", SITES[:40]), 0.4, observed=HEIGHTS[:40])
    return gp


FIELDS = {
    "field": partial(field, pmgp.ConjugateGP),
    "field_with_scales": partial(field, pmgp.ConjugateGP, 8, [1, 2]),
    "latent_field": partial(field, pmgp.LatentGP, 8),
}
ARCHIVES = {"fits": (MODELS, NEW), "vecchia_fits": (FIELDS, NEW_SITES)}
