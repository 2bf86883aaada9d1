"""All 2,225 weekly CO₂ values from Mauna Loa, with full MCMC and no approximation.

The data are Keeling and Whorf's (Scripps Institution of Oceanography), as statsmodels ships them.
"""

import os
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import pandas as pd
import pymc as pm
from statsmodels.datasets import co2

import pmgp

QUICK = bool(os.environ.get("PMGP_QUICK"))
DRAWS = 200 if QUICK else 500

ppm = co2.load_pandas().data["co2"].dropna()
cov = pm.gp.cov

with pm.Model():
    # Time is in years since 1970, and amplitudes are in ppm.
    trend_sd, trend_years = pm.LogNormal("trend_sd", 2, 0.7), pm.LogNormal("trend_years", 3.5, 0.5)
    trend = pmgp.ConjugateGP(
        mean_func=pm.gp.mean.Linear([1.3], intercept=326),
        cov_func=trend_sd**2 * cov.Matern52(1, ls=trend_years),
    )

    season = pmgp.ConjugateGP(cov_func=pmgp.cov.Fourier(1, period=1, harmonics=4, variances=4))

    # Years such as El Niño's, and weeks of weather.
    short_sd = pm.LogNormal("short_sd", [-0.7, -1.2], 0.7)
    short_years = pm.LogNormal("short_years", [0, -3], 0.7)
    years = short_sd[0] ** 2 * cov.Matern32(1, ls=short_years[0])
    weeks = short_sd[1] ** 2 * cov.Matern12(1, ls=short_years[1])
    short = pmgp.ConjugateGP(cov_func=years + weeks)

    gp = trend + season + short
    sigma = pm.LogNormal("sigma", -1.6, 0.25)
    gp.marginal_likelihood("co2", X=ppm.index, y=ppm, sigma=sigma, time_unit="365.25D")
    print(gp.explain())
    idata = pmgp.sample(DRAWS, random_seed=1958)

print(az.summary(idata))

post = gp.posterior(idata)
recent = pd.date_range("1992-01-01", ppm.index[-1] + pd.DateOffset(years=10), freq="14D")
forecast = post.band(recent)
last = forecast.isel(point=-1)
print(
    f"Forecast for {recent[-1]:%B %Y}: {last['mean']:.1f} ppm, "
    f"with 95% between {last['lower']:.1f} and {last['upper']:.1f}."
)

# A thinned trace is plenty for a picture.
thinned = gp.posterior(idata.isel(draw=slice(None, None, 5)))
months = pd.date_range(ppm.index[0], ppm.index[-1], freq="MS")
parts = {"trend (ppm)": trend, "season (ppm)": season, "short term (ppm)": short}
# The data fix only the level of the sum, so each part is shown about its own average.
components = {
    name: thinned.component(part, center=True).band(months) for name, part in parts.items()
}
growth = thinned.component([trend, years]).derivative().band(months)

figures = Path("figures")
figures.mkdir(exist_ok=True)
_, ax = plt.subplots(figsize=(9, 3.6), layout="constrained")
pmgp.plot_band(forecast, ax, data=post.data.where(post.data["x"] >= recent[0], drop=True))
ax.set(xlabel="", ylabel="CO₂ (ppm)", title="Mauna Loa: a ten-year forecast from 2,225 weeks")
ax.figure.savefig(figures / "mauna_loa.png", dpi=110)

axes = pmgp.plot_components(components)
axes[-1].set(xlabel="")
axes[0].figure.savefig(figures / "mauna_loa_components.png", dpi=110)

_, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
pmgp.plot_band(growth, ax)
ax.set(xlabel="", ylabel="ppm a year", title="Growth rate, without the seasons and the weather")
ax.figure.savefig(figures / "mauna_loa_growth.png", dpi=110)

print(f"Saved three figures in {figures}/.")
