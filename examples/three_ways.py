"""Fit one model three ways, and let `compare_bands` say which sampled band is right.

The conjugate fit has f in closed form. `pm.gp.Latent` samples the same model's f, and should
agree. An `HSGP` with too few basis functions samples a smoother model, and should be caught.
"""

import os
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pmgp

# A quick run fixes the hyperparameters, which leaves much less to compile.
QUICK = bool(os.environ.get("PMGP_QUICK"))
SAMPLING = {"draws": 1000, "chains": 2 if QUICK else 4, "random_seed": 1, "progressbar": False}

rng = np.random.default_rng(1)
X = np.linspace(0, 10, 30)[:, None]
sigma = 0.4
y = np.sin(X[:, 0]) + 0.6 * np.sin(2.7 * X[:, 0]) + sigma * rng.normal(size=len(X))


def kernel():
    ell, eta = (1.0 if QUICK else pm.LogNormal(name, 0, 0.3) for name in ("ell", "eta"))
    return eta**2 * pm.gp.cov.Matern32(1, ls=ell)


with pm.Model():
    gp = pmgp.ConjugateGP(cov_func=kernel())
    gp.marginal_likelihood("y", X=X, y=y, sigma=sigma)
    conjugate = None if QUICK else pmgp.sample(**SAMPLING)

with pm.Model():
    f = pm.gp.Latent(cov_func=kernel()).prior("f", X=X)
    pm.Normal("y", f, sigma, observed=y)
    # PyMC's own NUTS makes this check independent of pmgp.
    latent = pm.sample(**SAMPLING)

with pm.Model():
    f = pm.gp.HSGP(m=[8], c=1.5, cov_func=kernel()).prior("f", X=X)
    pm.Normal("y", f, sigma, observed=y)
    hsgp = pmgp.sample(**SAMPLING)

post = gp.posterior(conjugate)
reports = {
    "Latent": pmgp.compare_bands(post, latent, X, var_name="f", progressbar=False),
    "HSGP, 8 functions": pmgp.compare_bands(post, hsgp, X, var_name="f", progressbar=False),
}

az.style.use("arviz-variat")
figure, axes = plt.subplots(2, 2, figsize=(14, 7), sharex=True, height_ratios=[3, 2])
for (name, report), column in zip(reports.items(), axes.T, strict=True):
    print(f"\n{name}\n{report}")
    pmgp.plot_comparison(report, column)
    column[0].set_title(f"{name}: {report.verdict}")

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/three_ways.png", dpi=80)
print("\nSaved figures/three_ways.png")
