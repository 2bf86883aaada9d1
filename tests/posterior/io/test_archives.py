"""Posteriors in each format version load, and predict what they did when they were written."""

import json
import pickle
import re
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from xarray.testing import assert_identical

import pmgp
from tests.posterior.io.cases import NEW, OLD, built, places

pytestmark = pytest.mark.filterwarnings("error")


def read(version):
    with tarfile.open(Path(__file__).with_name(f"version{version}.tar.xz")) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


FILES = {version: read(version) for version in (1, 2)}
PREDICTED = {version: json.loads(files["predicted.json"]) for version, files in FILES.items()}


@pytest.fixture
def load(tmp_path):
    def load(name, version=1):
        contents = FILES[version][f"{name}.pkl"]
        if b"CodeType" in contents and list(sys.version_info[:2]) != PREDICTED[version]["python"]:
            pytest.skip("It holds the bytecode of another Python.")
        (tmp_path / "old.pkl").write_bytes(contents)
        return pmgp.load(tmp_path / "old.pkl")

    return load


@pytest.mark.parametrize("version", FILES)
@pytest.mark.parametrize("name", OLD)
def test_it_predicts_the_same_numbers(name, version, load):
    case, post, then = built(name), load(name, version), PREDICTED[version][name]
    result = case.predict(post)
    assert_allclose(result["mean"], then["mean"], rtol=1e-10, atol=1e-12)
    # An approximation's band holds the variance that it leaves out, which version 1 omitted.
    sd = case.predict(case.post)["sd"] if (name, version) == ("approximations", 1) else then["sd"]
    assert_allclose(result["sd"], sd, rtol=1e-10, atol=1e-12)
    assert_identical(case.predict(pickle.loads(pickle.dumps(post))), result)


@pytest.mark.parametrize("name", ["sampled", "hierarchy", "kernels", "functions"])
def test_a_rebuilt_kernel_finds_its_component(name, load):
    case, post = built(name), load(name)
    assert places(post, case.parts) == places(case.post, case.parts)
    ours, theirs = (each.component(case.parts[0]).predict(case.Xnew) for each in (post, case.post))
    assert_allclose(ours.to_dataarray(), theirs.to_dataarray(), rtol=1e-10, atol=1e-12)


def test_its_own_order_of_the_groups_wins(load):
    case = built("groups_by_category")
    assert not np.allclose(
        case.predict(load("groups_by_category"))["sd"], case.predict(case.post)["sd"]
    )


def test_dates_keep_their_instants_and_the_data_their_labels(load):
    old, now = load("dates").data, built("dates").post.data
    assert old["t"].attrs == {"time_zone": "UTC"}
    assert pd.Index(old["t"].values).equals(pd.Index(now["t"].values))
    assert old["g"].values.tolist() == now["g"].values.tolist()


def test_a_point_on_the_samplers_scale_is_read(load):
    point = {"ell_log__": 0.1, "eta_interval__": -0.5, "sigma_log__": -1.0, "level": 0.0}
    old, now = (
        pmgp.compare_fixed(post, NEW, fixed=point).table["fixed_upper"]
        for post in (load("sampled"), built("sampled").post)
    )
    assert_allclose(old, now, rtol=1e-10)


def test_another_layout_of_the_internals_is_refused(tmp_path):
    (tmp_path / "odd.pkl").write_bytes(FILES[1]["fixed.pkl"].replace(b"summands", b"SUMMANDS"))
    with pytest.raises(ValueError, match=r"cannot be rebuilt.*the pmgp and the PyMC that wrote it"):
        pmgp.load(tmp_path / "odd.pkl")


@pytest.mark.parametrize(("version", "mark"), [(1, b"pmgp.structure.form"), (2, b"unpickle")])
def test_the_files_are_of_their_version_and_name_no_path(version, mark):
    files = FILES[version]
    assert all(mark in files[f"{name}.pkl"] for name in OLD)
    assert not [name for name, each in files.items() if re.search(rb"/\w+/[\w/.-]+\.py", each)]
