"""The coverage plot shows the numbers in its result."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pmgp

GP = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=1.0))
X = pd.Series(np.linspace(0, 4, 20), name="$ a_b_c $")
ARGUMENTS = GP, X, np.sin, 0.2, [3.0, 1.0, 2.0], 0.9


def heights(ax):
    return {line.get_label(): line.get_ydata() for line in ax.lines}


def test_exact_coverage_is_drawn_in_order_with_the_nominal_level_and_a_plain_label():
    result = pmgp.band_coverage(*ARGUMENTS, simultaneous=True, random_seed=1)
    ax = pmgp.plot_coverage(result)
    ax.figure.canvas.draw()
    assert_allclose(heights(ax)["pointwise"], result["pointwise_coverage"][[1, 2, 0]])
    assert_allclose(heights(ax)["simultaneous"], result["coverage"])
    assert_allclose(heights(ax)["nominal 90%"], 0.9)
    assert_allclose(ax.patches[0].get_height(), 2 * 1.96 * result["coverage_se"])


def test_a_study_shades_its_interval_and_results_share_one_nominal_line():
    study = pmgp.coverage_study(*ARGUMENTS, replicates=50, random_seed=1, progressbar=False)
    ax = pmgp.plot_coverage(study, label="study")
    assert pmgp.plot_coverage(pmgp.band_coverage(*ARGUMENTS), ax, color="C1") is ax
    assert [line.get_label() for line in ax.lines] == [
        "study: pointwise",
        "nominal 90%",
        "pointwise",
    ]
    edges = set(ax.collections[0].get_paths()[0].vertices[:, 1])
    assert edges == {*study["coverage_lower"].values, *study["coverage_upper"].values}


def test_another_result_raises():
    with pytest.raises(TypeError, match="band_coverage"):
        pmgp.plot_coverage(GP.condition(X, np.sin(X), 0.2).band([1.0]))
