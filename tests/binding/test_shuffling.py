"""However a problem is spelt, each entrance gives the same numbers or a clear error."""

import re
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pmgp
from pmgp.graphs.interpreter import evaluate
from tests.oracle import Kernels, Oracle

# The columns are a time, a covariate and a group. Every value is exact in single precision.
RNG = np.random.default_rng(4)
X = np.column_stack([RNG.integers(0, 9, 9), RNG.integers(0, 5, 9), np.arange(9) % 3])
XNEW = np.array([[2, 1, 2], [11, 4, 0], [5, 0, 1]])
Y, SIGMA = RNG.integers(-9, 9, 9) / 4, RNG.integers(2, 6, 9) / 8
SIZE, SIGMA_NEW = np.array([0.25, 1.0, 3.0]), np.array([0.5, 1.0, 2.0])


def kernel(places, amplitude=None):
    k, (time, covariate, group) = Kernels(3), places
    shared = k.radial("ExpQuad", np.array([4.0, 1.5]), (time, covariate))
    return shared, k.by_group(k.radial("Matern32", 2.0, [time]), group, amplitude)


SHARED, OWN = kernel((0, 1, 2), SIZE)
ORACLE = Oracle(SHARED + OWN, X, Y, SIGMA)
MEAN, COVARIANCE = ORACLE.predict(XNEW)
LEFT_OUT = np.zeros(9)
for each in range(3):
    rows = np.flatnonzero(X[:, 2] == each)
    LEFT_OUT[rows] = ORACLE.predict_rows(rows, np.flatnonzero(X[:, 2] != each))[0]
NODES, WEIGHTS = np.polynomial.legendre.leggauss(12)
AREA = sum(
    WEIGHTS / 2 @ ORACLE.predict(np.column_stack([t + (NODES + 1) / 2, [[1, 2]] * 12]))[0]
    for t in range(2, 5)
)

CONTAINERS = {
    "frame": lambda frame: frame,
    "dict": lambda frame: dict(frame.items()),
    "dict of lists": lambda frame: frame.to_dict("list"),
    "dataset": lambda frame: xr.Dataset(
        {name: ("row", column.to_numpy()) for name, column in frame.items()}, {"row": frame.index}
    ),
    "records": lambda frame: frame.rename(columns=str).to_records(index=False),
}
VECTORS = {
    "series": lambda series: series,
    "list": pd.Series.tolist,
    "single": lambda series: series.to_numpy("float32"),
    "nullable": lambda series: series.convert_dtypes(),
    "xarray": lambda series: xr.DataArray(series.to_numpy(), {"row": series.index}),
}
LABELS = [(0, 1, 2), (1, 2, 3), (9, 10, -1), (0.5, 1.0, 2.0), ("a", "B", "10"), ("1", "2", "0")]
LABELS += [(2**60, 2**60 + 1, 2**60 + 2)]
NAMES = [("t", "x", "g"), ("mean", "y", "group"), ("x0", "x1", "x2"), (2020, "b", 7)]


def shuffles(items):
    return st.permutations(list(items)).map(list)


@dataclass
class Table:
    """How one set of rows is written down."""

    rows: list
    columns: list
    container: str
    vector: str
    dtype: str
    categories: list | None
    index: str

    def series(self, values, rows=None):
        rows = np.array(self.rows if rows is None else rows)
        labels = {"kept": rows, "text": [f"r{row}" for row in rows], "reset": None}[self.index]
        return pd.Series(np.asarray(values)[rows], labels)

    def values(self, values, rows=None):
        return VECTORS[self.vector](self.series(values, rows))

    def inputs(self, X, spelling):
        index, labels = self.series(X[:, 0]).index, spelling.labels
        time, covariate, group = X[self.rows].T
        group = [labels[code] for code in group]
        if self.categories:
            group = pd.Categorical(group, [labels[code] for code in self.categories])
        columns = spelling.times(time, self.dtype), pd.array(covariate).astype(self.dtype), group
        frame = pd.DataFrame({spelling.names[i]: columns[i] for i in self.columns}, index)
        return CONTAINERS[self.container](frame)


def tables(n):
    return st.builds(
        Table,
        shuffles(range(n)),
        shuffles(range(3)),
        st.sampled_from(list(CONTAINERS)),
        st.sampled_from(list(VECTORS)),
        st.sampled_from(["float64", "float32", "uint8", "Int64", "object"]),
        st.none() | shuffles(range(3)),
        st.sampled_from(["kept", "text", "reset"]),
    )


@dataclass
class Spelling:
    names: list
    labels: list
    start: str | None  # of the dates, if the times are dates
    in_model: list  # the order of the groups in the model's coordinates
    in_source: list
    source: str
    context: str

    def times(self, days, dtype="float64"):
        if self.start is None:
            return pd.array(np.asarray(days)).astype(dtype)
        return pd.DatetimeIndex(np.datetime64(self.start, "s") + np.array(days, "m8[D]"))

    def ordered(self, order):
        return [self.labels[code] for code in order]

    def sizes(self):
        series = pd.Series(SIZE[self.in_source], self.ordered(self.in_source))
        array = xr.DataArray(series.to_numpy(), {"unit": series.index})
        return {"series": series, "dict": series.to_dict()}.get(self.source, array)


SPELLINGS = st.builds(
    Spelling,
    st.sampled_from(NAMES).flatmap(shuffles),
    st.sampled_from(LABELS).flatmap(shuffles),
    st.sampled_from([None, "2024-02-25", "1066-10-14"]),
    shuffles(range(3)),
    shuffles(range(3)),
    st.sampled_from(["series", "dict", "array", "trace"]),
    st.sampled_from(["none", "own", "other"]),
)


def check_posterior(post, data, new, spelling):
    Xnew, (time, covariate, group) = new.inputs(XNEW, spelling), spelling.names
    found = post.predict(Xnew, noise=True, sigma_new=new.values(SIGMA_NEW))
    assert_allclose(found["mean"], MEAN[new.rows])
    assert_allclose(found["sd"] ** 2, (np.diag(COVARIANCE) + SIGMA_NEW**2)[new.rows])
    assert_allclose(post.band(found)["mean"], MEAN[new.rows])
    one = {covariate: [1], time: spelling.times([2])}
    assert_allclose(post.group(spelling.labels[2]).predict(one)["mean"], MEAN[0])
    area = post.integral(
        *spelling.times([2, 5]), dim=str(time), at={covariate: 1, group: spelling.labels[2]}
    )
    assert_allclose(area["mean"], AREA)
    # Rows can be matched by label only if the data came with labels.
    labelled = data.index != "reset" and data.container in ("frame", "dict", "dataset")
    rows = data.rows[::-1] if labelled else None
    for groups in (str(group), data.series(X[:, 2], rows)):
        assert_allclose(post.leave_one_out(groups)["mean"].squeeze(), LEFT_OUT[data.rows])


@settings(max_examples=20)
@given(tables(9), tables(3), tables(9), SPELLINGS)
def test_every_spelling_gives_the_same_numbers(data, new, again, spelling):
    places = [data.columns.index(column) for column in range(3)]
    shared, own = kernel(places)
    arguments = data.inputs(X, spelling), data.values(Y), data.values(SIGMA)

    def gp_with(amplitude):
        by_group = pmgp.cov.ByGroup(own.pymc.cov_func, places[2], amplitude=amplitude)
        return pmgp.ConjugateGP(cov_func=shared.pymc + by_group, time_unit="D")

    with pm.Model(coords={"unit": spelling.ordered(spelling.in_model)}) as model:
        gp = gp_with(size := pm.HalfNormal("size", dims="unit"))
        y = gp.marginal_likelihood("y", *arguments)
        f = gp.conditional("f", Xnew := new.inputs(XNEW, spelling))
    point = {"size": SIZE[spelling.in_model]}
    assert evaluate(pm.logp(y, Y[data.rows], warn_rvs=False), point) == pytest.approx(
        ORACLE.log_evidence()
    )
    assert_allclose(evaluate(pm.distributions.distribution.support_point(f), point), MEAN[new.rows])

    source = {size.name: spelling.sizes()}
    if spelling.source == "trace":
        source = xr.Dataset(source).expand_dims(["draw", "chain"], axis=[1, 2])
    other = pm.Model(coords={"unit": spelling.ordered(spelling.in_model[::-1])})
    given = {"X": again.inputs(X, spelling), "y": again.values(Y), "sigma": again.values(SIGMA)}
    with {"none": nullcontext(), "own": model, "other": other}[spelling.context]:
        for options in ({}, {"given": given}):
            assert_allclose(gp.predict(Xnew, source, **options)[0], MEAN[new.rows])
        check_posterior(gp.posterior(source), data, new, spelling)
        fixed = gp_with(spelling.sizes()).condition(*arguments)
        assert_allclose(fixed.predict(Xnew)["mean"], MEAN[new.rows])


@settings(max_examples=40)
@given(tables(9), shuffles(range(9)), SPELLINGS, st.sampled_from(["y", "sigma", "column", "label"]))
def test_a_mismatch_gives_the_same_numbers_or_a_clear_error(data, rows, spelling, fault):
    data.index = data.index.replace("reset", "kept")
    data.container = data.container if data.container in ("dict", "dataset") else "frame"
    data.vector = data.vector if data.vector in ("nullable", "xarray") else "series"
    places = [data.columns.index(column) for column in range(3)]
    shared, own = kernel(places)
    by_group = pmgp.cov.ByGroup(own.pymc.cov_func, places[2], amplitude=spelling.sizes())
    gp = pmgp.ConjugateGP(cov_func=shared.pymc + by_group, time_unit="D")
    y, sigma = (
        data.values(v, rows if fault == k else None) for k, v in (("y", Y), ("sigma", SIGMA))
    )
    Xnew = Table([0, 1, 2], [2, 0, 1], "frame", "series", "float64", None, "kept").inputs(
        XNEW, spelling
    )
    if fault == "column":
        Xnew = Xnew.rename(columns={spelling.names[rows[0] % 3]: "unknown"})
    if fault == "label":
        Xnew[spelling.names[2]] = [spelling.labels[2], "unknown", spelling.labels[1]]
    try:
        found = gp.condition(data.inputs(X, spelling), y, sigma).predict(Xnew)
    except (ValueError, TypeError) as error:
        assert re.search(r"to_numpy\(\)|Check its spelling|Pass numbers", str(error))
    else:
        assert fault in ("y", "sigma")
        assert_allclose(found["mean"], MEAN)
