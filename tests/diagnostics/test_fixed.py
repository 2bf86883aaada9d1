import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import pmgp
from tests.diagnostics.cases import XNEW, X, Y, fixed, law, mixed, sds


@settings(max_examples=8)
@given(st.lists(st.floats(0.3, 5), min_size=2, max_size=4), st.floats(0.1, 0.99), st.booleans())
def test_the_table_matches_the_oracle(lengths, prob, at_mean):
    point = None if at_mean else {"ls": 0.8}
    table = pmgp.compare_fixed(mixed(lengths), XNEW, prob, fixed=point).table
    ls = float(np.mean(lengths)) if at_mean else 0.8
    lower, upper = stats.norm(law(ls)[0], sds(ls)).interval(prob)
    parts = stats.norm([law(each)[0] for each in lengths], [sds(each) for each in lengths])
    assert_allclose([table["fixed_lower"], table["fixed_upper"]], [lower, upper], atol=1e-8)
    assert_allclose(table["mass"], (parts.cdf(upper) - parts.cdf(lower)).mean(axis=0), atol=1e-8)
    assert_allclose(parts.cdf(table["analytic_upper"]).mean(axis=0), (1 + prob) / 2, atol=1e-8)
    assert_allclose(table["within"], parts.var().mean(axis=0), atol=1e-8)
    assert_allclose(table["between"], parts.mean().var(axis=0), atol=1e-8)


def test_a_spread_of_lengthscales_is_flagged_and_equal_ones_are_not():
    assert pmgp.compare_fixed(mixed([0.2, 6.0]), XNEW).table["mass"].min() < 0.8
    assert "holds 95.0% of the posterior" in repr(pmgp.compare_fixed(mixed([1.0, 1.0]), XNEW))


@pytest.mark.parametrize("options", [{}, {"scale_prior": (2, 1)}])
def test_the_two_variances_add_up_for_a_derivative(options):
    slope = mixed([0.5, 1, 3], **options).derivative()
    table = pmgp.compare_fixed(slope, XNEW).table
    assert_allclose(table["within"] + table["between"], slope.predict(XNEW)["sd"] ** 2)
    assert_allclose(table["fixed_upper"], fixed(**options).derivative().band(XNEW)["upper"])


def test_a_replicate_and_an_input_called_mass_keep_their_own_values():
    post = mixed([0.5, 3], pd.DataFrame({"mass": X[:, 0]}), np.stack([Y**2, Y]))
    table = pmgp.compare_fixed(post, XNEW, replicate=1).table
    assert_allclose(table["mass"], pmgp.compare_fixed(mixed([0.5, 3]), XNEW).table["mass"])
    assert_allclose(table["x_mass"], XNEW[:, 0])


def test_known_points_have_no_mass_to_report():
    assert "f is known" in repr(pmgp.compare_fixed(mixed([1, 2], sigma=0), X[:2]))


def test_what_cannot_be_fixed_is_refused():
    with pytest.raises(ValueError, match="one value"):
        pmgp.compare_fixed(fixed(), XNEW)
    with pytest.raises(ValueError, match="depends on ls"):
        pmgp.compare_fixed(mixed([1, 2]), XNEW, fixed={"ell": 1})
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=1.0 + pm.Poisson("steps", 2)))
        gp.marginal_likelihood("y", X, Y, 0.3)
    with pytest.raises(ValueError, match="steps takes whole values"):
        pmgp.compare_fixed(gp.posterior(xr.Dataset({"steps": ("draw", [1, 2])})), XNEW)
