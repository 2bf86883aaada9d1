"""British coal-mining disasters in each year from 1851 to 1962, by Laplace and by sampling f.

The counts are from the dates in Jarrett (1979), "A note on the intervals between coal-mining
disasters". One word chooses the method, and `compare_bands` says whether the quick one will do.
"""

import os
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm

import pmgp

DRAWS = 200 if os.environ.get("PMGP_QUICK") else 2000
BY_DECADE = """4541043406 3340263354 5314415534 2522342132 2111130010 1100310322
0111010100 0210001102 3311211112 3300014000 1000001001 01"""

disasters = [int(digit) for digit in BY_DECADE if digit.isdigit()]
years = pd.Series(np.arange(1851, 1963), name="year")


def fit(kind):
    with pm.Model():
        eta, ell = pm.HalfNormal("eta", 1), pm.LogNormal("ell", np.log(20), 0.5)
        mean = pm.gp.mean.Constant(pm.Normal("level", 0, 1))
        gp = kind(mean_func=mean, cov_func=eta**2 * pm.gp.cov.Matern32(1, ell))
        gp.observe("disasters", years, disasters, lambda f: pm.Poisson.dist(pm.math.exp(f)))
        return gp.posterior(pmgp.sample(DRAWS, random_seed=1))


quick, exact = fit(pmgp.LaplaceGP), fit(pmgp.LatentGP)
report = pmgp.compare_bands(quick, exact, years)
print(report)
table = report.table
gap = abs(table["sampled_mean"] - table["analytic_mean"]).max().item()
print(f"Their mean log rates differ by {gap:.2f} at most.")

figure, ax = plt.subplots(figsize=(8, 3.6), layout="constrained")
pmgp.plot_band(exact.band(years, transform=np.exp), ax, data=exact.data, label="sampled")
band = quick.band(years, transform=np.exp)
edges = ax.plot(years, band[["mean", "lower", "upper"]].to_dataarray().T, "C1--", linewidth=1)
edges[0].set_label("Laplace")
ax.set(ylabel="disasters a year")
ax.legend()
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/disasters.png", dpi=100)
print("Saved figures/disasters.png.")
