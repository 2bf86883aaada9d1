"""Shared test set-up, and the objects that the docstrings' examples start from."""

import gc

import matplotlib
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

import pmgp
from pmgp.graphs.formula import FormulaOp

matplotlib.use("Agg")
# Numba's compiler leaves millions of objects, and the default would scan them all again and again.
gc.set_threshold(50_000, 20, 20)
# The tests run in two processes, and their matrices are small.
threadpool_limits(1)
# PyTensor notes the Python stack for every variable, though only its error messages show it.
pytensor.config.traceback__limit = 0
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def python_calls(monkeypatch):
    """A list that grows whenever a log density runs its formulas in Python."""
    calls, in_python = [], FormulaOp.in_python
    monkeypatch.setattr(FormulaOp, "in_python", lambda *args: calls.append(1) or in_python(*args))
    return calls


@pytest.fixture(autouse=True)
def _example_objects(request):
    if not isinstance(request.node, pytest.DoctestItem):
        return
    X, y = [0, 1, 2.5], [1, -0.5, 0.3]
    smooth, rough = 0.25 * pm.gp.cov.ExpQuad(1, ls=3.0), pm.gp.cov.Matern32(1, ls=1.0)
    curve = pm.gp.cov.Matern32(2, ls=1.0, active_dims=[0])
    line = pmgp.cov.Features(1, None, weight_cov=100.0, names=["slope"])
    frame = pd.DataFrame({"time": X, "subject": ["a", "b", "a"]})
    with pm.Model() as model:
        gp = pmgp.ConjugateGP(cov_func=rough)
        gp.marginal_likelihood("y", X, y, sigma=pm.HalfNormal("sigma"))

    def posterior(cov_func, X=X):
        return pmgp.ConjugateGP(cov_func=cov_func).condition(X, y, 0.2)

    request.getfixturevalue("doctest_namespace").update(
        np=np,
        pm=pm,
        pmgp=pmgp,
        model=model,
        gp=gp,
        smooth=smooth,
        rough=rough,
        line=line,
        post=posterior(rough),
        total=posterior(smooth + rough),
        fitted=posterior(line),
        hierarchy=posterior(curve + pmgp.cov.ByGroup(curve, 1), frame),
    )
