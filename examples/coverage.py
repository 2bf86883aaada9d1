"""Does a 95% band cover 95%? It depends on how smooth the truth is beside the prior.

One prior of smoothness 2 meets three truths, at sample sizes from 128 to 65,536.
"""

if __name__ == "coverage":
    # Numba tries `import coverage`, which finds this file from any script in this folder.
    raise ImportError("This example is not the coverage package.")

import os
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import pmgp
from pmgp import theory

QUICK = bool(os.environ.get("PMGP_QUICK"))
SIZES = 2 ** np.arange(7, 12 if QUICK else 17)
REPLICATES = 30 if QUICK else 200
ALPHA, SIGMA = 2, 0.1

kernel = pmgp.cov.PeriodicSobolev(1, ALPHA, n_terms=128)
spectrum = theory.periodic_sobolev_spectrum(ALPHA, n_terms=128)
Xnew = np.linspace(0, 1, 201)
print(f"The series is cut at frequency 128, which leaves out a variance of {kernel.tail:.1e}.")


def design(n):
    return (np.arange(n) + 0.5) / n


def prior(n, lam):
    return pmgp.ConjugateGP(cov_func=theory.scaled_prior(kernel, SIGMA, n, lam))


def wave(x):
    return np.cos(2 * np.pi * x)


def matched(x):
    # Cosine coefficients j⁻³, roughest at 0.5. The terms left out add up to under 5e-7.
    return sum(np.cos(2 * np.pi * j * (x - 0.5)) / j**3 for j in range(1, 1025))


def kink(x):
    return np.abs(x - 0.5)


TRUTHS = {"under-smoothed": wave, "matched": matched, "over-smoothed": kink}

# Coverage at each n: exact at a point, simulated for the whole curve.
found = {name: [] for name in TRUTHS}
population = []
for n in SIZES:
    lam = theory.optimal_lambda(ALPHA, n, SIGMA, loss="pointwise")
    population.append(
        theory.simultaneous_coverage(spectrum, lam, Xnew=Xnew, random_seed=1).coverage
    )
    for name, truth in TRUTHS.items():
        result = pmgp.band_coverage(
            prior(n, lam), design(n), truth, SIGMA, Xnew, simultaneous=True, random_seed=1
        )
        found[name].append(result)

at_half = {k: [r["pointwise_coverage"][100].item() for r in v] for k, v in found.items()}
whole = {k: [r["coverage"].item() for r in v] for k, v in found.items()}
limit = theory.limiting_coverage(ALPHA)
print("\nCoverage of a 95% band at x = 0.5 (and of a simultaneous band)")
print(f"{'n':>7}" + "".join(f"{name:>18}" for name in TRUTHS))
for i, n in enumerate(SIZES):
    print(f"{n:>7,}" + "".join(f"{at_half[k][i]:>10.3f} ({whole[k][i]:.3f})" for k in TRUTHS))
print(f"With no bias, theory gives {limit:.3f} ({population[-1]:.3f}).")

# The largest error of the posterior mean, with λ at the rate that is best for it.
errors = []
for n in SIZES:
    gp = prior(n, theory.optimal_lambda(ALPHA, n, SIGMA, loss="sup"))
    study = pmgp.coverage_study(
        gp, design(n), matched, SIGMA, Xnew, replicates=REPLICATES, random_seed=1, progressbar=False
    )
    errors.append(study["sup_error"].mean().item())
slope = np.polyfit(np.log(SIZES / np.log(SIZES)), np.log(errors), 1)[0]
print(f"\nSlope of log sup-norm error on log(n / log n): {slope:.3f}. The minimax slope is -0.4.")

figure, axes = plt.subplots(2, 2, figsize=(9, 6.5), layout="constrained")
(along, rate), (pointwise, simultaneous) = axes
for color, name in zip(("C0", "C1", "C2"), TRUTHS, strict=True):
    pointwise.plot(SIZES, at_half[name], "o-", color=color, label=name)
    simultaneous.plot(SIZES, whole[name], "o-", color=color, label=name)
pointwise.axhline(limit, color="gray", linestyle="--", label="limit with no bias")
simultaneous.plot(SIZES, population, color="gray", linestyle="--", label="theory with no bias")
for ax, title in ((pointwise, "Pointwise, at x = 0.5"), (simultaneous, "Simultaneous")):
    ax.axhline(0.95, color="black", linestyle=":", label="nominal 95%")
    ax.set(xscale="log", xlabel="n", ylabel="coverage", title=title)
    ax.legend(fontsize="small")

pmgp.plot_coverage(found["over-smoothed"][-1], along, color="C2")
along.set_title(f"Over-smoothed, n = {SIZES[-1]:,}")
along.legend(fontsize="small")

minimax = np.array([theory.minimax_rate(ALPHA, n) for n in SIZES])
rate.loglog(SIZES, errors, "o", color="C1", label=f"matched: slope {slope:.2f}")
rate.loglog(SIZES, minimax * errors[-1] / minimax[-1], "--", color="gray", label="(n / log n)^−0.4")
rate.set(xlabel="n", ylabel="mean sup-norm error", title="The minimax rate")
rate.legend(fontsize="small")

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/coverage_regimes.png", dpi=90)
