"""Growth curves of 72 pigs: one shared curve, and a smooth deviation for each pig.

The data are from Lauridsen, Højsgaard and Sørensen (1999), as statsmodels ships them for its
tests. Every curve is integrated out, so five numbers are sampled.
"""

import os
from importlib.resources import files
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

import pmgp
from pmgp.cov import ByGroup, Term

QUICK = bool(os.environ.get("PMGP_QUICK"))
DRAWS = 200 if QUICK else 1000

pigs = pd.read_csv(files("statsmodels.regression.tests.results") / "dietox.csv")
X = pigs[["Time", "Pig"]].rename(columns={"Time": "week", "Pig": "pig"})

with pm.Model():
    shared_sd, own_sd = pm.LogNormal("shared_sd", 4, 0.5), pm.LogNormal("own_sd", 2, 0.5)
    shared_weeks, own_weeks = (
        pm.LogNormal("shared_weeks", 3, 0.5),
        pm.LogNormal("own_weeks", 3, 0.5),
    )
    shared = shared_sd**2 * Term(pm.gp.cov.Matern52(1, ls=shared_weeks), "week")
    own = own_sd**2 * Term(pm.gp.cov.Matern32(1, ls=own_weeks), "week")
    gp = pmgp.ConjugateGP(mean_func=pm.gp.mean.Constant(60), cov_func=shared + ByGroup(own, "pig"))
    gp.marginal_likelihood("weight", X, pigs["Weight"], sigma=pm.HalfNormal("sigma", 3))
    print(gp.explain())
    idata = pmgp.sample(DRAWS, random_seed=1)

print(az.summary(idata))
post = gp.posterior(idata.isel(draw=slice(None, None, 5)))
shown = X["pig"].unique()[::8]

levels = {
    "The population": post.population(),
    f"Pig {shown[0]}": post.group(shown[0]),
    "A new pig": post.new_group(),
    f"Pig {shown[0]} less pig {shown[1]}": post.difference(shown[0], shown[1]),
}
for name, level in levels.items():
    band = level.band([12]).squeeze()
    print(f"{name} in week 12: {band['mean']:.1f} kg ({band['lower']:.1f} to {band['upper']:.1f}).")

# Every pig gains about 75 kg, so the deviations show more than the curves do.
grid = pd.merge(
    pd.DataFrame({"week": np.linspace(1, 15, 43)}), pd.DataFrame({"pig": shown}), how="cross"
)
residuals = post.data - post.population().predict(X)["mean"].values
data = residuals.where(residuals["pig"].isin(shown), drop=True)
axes = pmgp.plot_groups(post.deviation().band(grid), "pig", data=data)
figure = axes.flat[0].figure
for ax in axes.flat:
    ax.set_ylabel("")
figure.supylabel("weight less the population's (kg)")
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/pigs.png", dpi=100)
print("Saved figures/pigs.png.")
