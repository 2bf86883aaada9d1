"""An additive model of 111 rows, from sampling to its report, beside an earlier version of pmgp.

`PMGP_OZONE` names a CSV file of R's `airquality` data, and `PMGP_EARLIER` a checkout of that one.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Iterator

import matplotlib
import numpy as np
import pandas as pd
import pymc as pm

import pmgp

COLUMNS = ["Solar.R", "Wind", "Temp"]


def seconds_to_the_report() -> float:
    frame = pd.read_csv(os.environ["PMGP_OZONE"]).dropna()
    X, y = frame[COLUMNS], np.log(frame["Ozone"])
    with pm.Model():
        terms = [
            pm.HalfNormal(f"eta_{name}") ** 2
            * pmgp.cov.Term(pm.gp.cov.Matern52(1, pm.LogNormal(f"ell_{name}", 1, 0.7)), name)
            for name in COLUMNS
        ]
        gp = pmgp.ConjugateGP(cov_func=sum(terms[1:], terms[0]))
        gp.marginal_likelihood("y", (X - X.mean()) / X.std(), y - y.mean(), pm.HalfNormal("sigma"))
        start = time.process_time()
        idata = getattr(pmgp, "sample", pm.sample)(chains=2, random_seed=1, progressbar=False)
    post = gp.posterior(idata)
    pmgp.plot_effects(post, progressbar=False)
    post.summary(progressbar=False)
    pmgp.loo(post, progressbar=False)
    return time.process_time() - start


def ozone() -> Iterator[object]:
    # The earlier version runs this file too, and has other benchmarks.
    from benchmarks.harness import speed_up

    def apart(checkout: str) -> float:
        environment = os.environ | {"PYTHONPATH": checkout}
        command = [sys.executable, "-P", __file__]
        runs = [subprocess.check_output(command, env=environment, text=True) for _ in range(2)]
        return float(runs[-1].split()[-1])

    if {"PMGP_OZONE", "PMGP_EARLIER"} <= set(os.environ):
        ours, theirs = apart(os.getcwd()), apart(os.environ["PMGP_EARLIER"])
        yield speed_up("Ozone: sampling, effects, summary and loo", ours, "earlier", theirs, 10)


if __name__ == "__main__":
    matplotlib.use("agg")
    print(seconds_to_the_report())
