"""A map with its uncertainty, from 20,000 simulated readings of temperature on an island.

Temperature falls to the north and varies from place to place. Most readings come from around
towns, and none from the east. The field and the trend are integrated out, which leaves three
numbers to sample.
"""

import os
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

import pmgp

QUICK = bool(os.environ.get("PMGP_QUICK"))
ROWS, DRAWS, CELLS = (1000, 100, 40) if QUICK else (20_000, 200, 250)
rng = np.random.default_rng(1)


def on_land(places):
    z = places["east"] / 100 + 1j * places["north"] / 75
    return np.abs(z) < 0.85 + 0.1 * np.sin(3 * np.angle(z)) + 0.05 * np.cos(7 * np.angle(z))


# A sum of many random waves is close to a Matérn-3/2 field, here with ls = 8 km and an sd of 1.5.
waves = rng.standard_normal((2, 1000)) / np.sqrt(rng.chisquare(3, 1000) / 3) / 8
phases = rng.uniform(0, 2 * np.pi, 1000)


def truth(places):
    field = np.cos(places[["east", "north"]].to_numpy() @ waves + phases).sum(axis=1)
    return 18 - 0.03 * places["north"].to_numpy() + 1.5 * np.sqrt(2 / 1000) * field


towns = rng.uniform([-90, -70], [45, 70], (40, 2))
places = towns[rng.integers(40, size=3 * ROWS)] + 8 * rng.standard_normal((3 * ROWS, 2))
X = pd.DataFrame(places, columns=["east", "north"])
X = X[on_land(X)][:ROWS]
y = truth(X) + 0.1 * rng.standard_normal(ROWS)

with pm.Model():
    eta, ell = pm.LogNormal("eta", 0, 1), pm.LogNormal("ell", np.log(10), 1)
    field = eta**2 * pm.gp.cov.Matern32(2, ls=ell)
    trend = pmgp.cov.Features(2, None, weight_cov=0.1**2, names=["east", "north"])
    gp = pmgp.ConjugateGP(cov_func=field + trend + pm.gp.cov.Constant(30**2), solver=pmgp.Vecchia())
    gp.marginal_likelihood("y", X, y, sigma=pm.HalfNormal("sigma", 1))
    print(gp.explain())
    idata = pmgp.sample(DRAWS, random_seed=1)

print(az.summary(idata))
post = gp.posterior(idata.isel(draw=slice(None, None, 10)))
print(post.coefficients(trend).to_dataframe())

cells = pm.math.cartesian(np.linspace(-100, 100, CELLS), np.linspace(-75, 75, CELLS * 3 // 4))
grid = pd.DataFrame(cells, columns=["east", "north"])
grid = grid[on_land(grid)]
print(pmgp.check_neighbors(post, grid))

surface = post.predict(grid)
held = np.mean(np.abs(surface["mean"] - truth(grid)) < 1.96 * surface["sd"])
print(f"The truth is within 1.96 sds of the mean in {held:.1%} of {len(grid):,} cells.")

axes = pmgp.plot_map(surface, data=post.data)
for ax in axes:
    ax.set_xlabel("east (km)")
axes[0].set_ylabel("north (km)")
axes[0].figure.set_size_inches(9, 3.2)
Path("figures").mkdir(exist_ok=True)
axes[0].figure.savefig("figures/map.png", dpi=130)
print("Saved figures/map.png.")
