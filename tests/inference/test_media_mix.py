import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pmgp

WEEKS, M, L = np.arange(70.0), 8, 60.0
SPEND = np.random.default_rng(0).gamma(2, 1, 70)
SALES = 3 + (2 + np.sin(WEEKS / 15)) * np.tanh(0.6 * SPEND)
SALES = SALES + 0.1 * np.random.default_rng(1).normal(size=70)


def exact_forecast():
    """Return the mean and the sd of the last ten weeks, over a grid of saturations."""
    omega, centred = np.pi * np.arange(1, M + 1) / (2 * L), WEEKS - 29.5
    spectrum = np.sqrt(2 * np.pi) * 15 * np.exp(-0.5 * (15 * omega) ** 2)
    basis = np.sin(np.outer(centred + L, omega)) * np.sqrt(spectrum / L)
    logs, moments = [], []
    for rate in np.linspace(0.3, 1.0, 100):
        effect = np.tanh(rate * SPEND)
        K = 25 + np.outer(effect, effect) * (9 + basis @ basis.T) + 0.01 * np.eye(70)
        logs.append(stats.multivariate_normal(cov=K[:60, :60]).logpdf(SALES[:60]) - rate**2 / 2)
        gain = np.linalg.solve(K[:60, :60], K[:60, 60:]).T
        mean = gain @ SALES[:60]
        moments.append([mean, mean**2 + np.diag(K[60:, 60:] - gain @ K[:60, 60:])])
    mean, square = np.average(moments, 0, np.exp(logs - np.max(logs)))
    return mean, np.sqrt(square - mean**2)


@pytest.mark.parametrize(
    "predict", [pm.sample_posterior_predictive, pmgp.sample_posterior_predictive]
)
def test_a_varying_coefficient_forecasts_after_set_data(predict):
    with pm.Model():
        weeks, spend = pm.Data("weeks", WEEKS[:60, None]), pm.Data("spend", SPEND[:60])
        drift = pm.gp.HSGP([M], L=[L], cov_func=pm.gp.cov.ExpQuad(1, 15.0)).prior("drift", weeks)
        effect = pm.math.tanh(pm.HalfNormal("rate") * spend)
        mean = pm.Normal("base", 0, 5) + (pm.Normal("roi", 0, 3) + drift) * effect
        pm.Normal("sales", mean, 0.1, observed=SALES[:60], shape=spend.shape)
        idata = pmgp.sample(chains=2, random_seed=1, progressbar=False)
        pm.set_data({"weeks": WEEKS[60:, None], "spend": SPEND[60:]})
        found = predict(idata, predictions=True, random_seed=1, progressbar=False)
    assert set(idata.posterior.integrated_out.split(", ")) == {"drift_hsgp_coeffs", "base", "roi"}
    (mean, sd), draws = exact_forecast(), found.predictions["sales"]
    assert np.all(abs(draws.mean(("chain", "draw")) - mean) < 0.12 * sd)
    np.testing.assert_allclose(draws.std(("chain", "draw")), sd, rtol=0.08)
