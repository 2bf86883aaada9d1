"""Polars tables are read as the same pandas tables are."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pmgp

pl = pytest.importorskip("polars")

DATES = pd.date_range("2024-03-09", periods=60, freq="h", tz="America/New_York")
Y = np.sin(2 * np.pi * DATES.hour.values / 24)
COLUMN = pl.Series("t", DATES.to_pydatetime().tolist())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (COLUMN, pd.Series(DATES)),
        (COLUMN.to_frame(), pd.DataFrame({"t": DATES})),
        ({"t": COLUMN}, {"t": DATES}),
    ],
)
def test_dates_keep_their_zone(ours, theirs):
    gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern52(1, 6), time_unit="h")
    post, expected = (gp.condition(X, Y, 0.05) for X in (ours, theirs))
    for new in (COLUMN[30:33], list(COLUMN[30:33]), DATES[30:33].tz_convert("Asia/Tokyo")):
        xr.testing.assert_identical(post.predict(new), expected.predict(DATES[30:33]))
    assert pmgp.backtest(post, ["2024-03-10"], "6h").cutoffs["seen"].item() == 25
    assert pmgp.backtest(post, COLUMN[24:25], "6h").cutoffs["seen"].item() == 25


def test_an_enum_keeps_its_order_of_groups():
    groups = ["b", "a", "b", "a"]
    kernel = pmgp.cov.ByGroup(pm.gp.cov.Constant(1.0), "g", amplitude=[1.0, 3.0])
    tables = (
        pl.DataFrame({"g": pl.Series(groups, dtype=pl.Enum(["b", "a"]))}),
        pd.DataFrame({"g": pd.Categorical(groups, ["b", "a"])}),
    )
    gp = pmgp.ConjugateGP(cov_func=kernel)
    ours, theirs = (gp.condition(X, [0.1, 3, 0.3, 2], 0.5).log_evidence() for X in tables)
    assert ours == theirs
