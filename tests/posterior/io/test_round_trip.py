"""A loaded posterior is whole, and its file holds only what is public."""

import copy
import multiprocessing
import pickle
import pickletools
import re
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cloudpickle
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from xarray.testing import assert_identical

import pmgp
from pmgp.cov.constructors import constructor_of
from tests.posterior.io import cases
from tests.posterior.io.cases import (
    CASES,
    FRAME,
    NEW,
    NEW_FRAME,
    C,
    T,
    Y,
    built,
    fixed,
    places,
    rough,
    trace,
)

API = Path(__file__).parents[3] / "docs" / "api.md"
PUBLIC = set(re.findall(r"^   (pmgp\.[\w.]+)$", API.read_text(encoding="utf-8"), re.MULTILINE))


def again(post):
    with warnings.catch_warnings(action="error"):
        return pickle.loads(pickle.dumps(post))


def texts(pickled):
    return {text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)}


@pytest.mark.parametrize("name", CASES)
def test_a_file_gives_the_same_numbers(name, tmp_path):
    case = built(name)
    with warnings.catch_warnings(action="error"):
        case.post.save(tmp_path / "post.pkl")
        post = pmgp.load(tmp_path / "post.pkl")
        assert_identical(case.predict(post), case.predict(case.post))
    assert_identical(post.data, case.post.data)
    if name != "free_y":
        assert_identical(post.leave_one_out(), case.post.leave_one_out())
    assert_identical(*(x.draw(case.Xnew, 2, random_seed=1) for x in (post, case.post)))
    assert post.explain() == case.post.explain()
    assert places(post, case.parts) == places(case.post, case.parts)
    for part in case.parts[:1]:
        assert_identical(*(x.component(part).predict(case.Xnew) for x in (post, case.post)))


@pytest.mark.parametrize("name", CASES)
def test_a_pickle_names_only_what_is_public(name):
    post = built(name).post
    outer = {each for each in texts(pickle.dumps(post)) if each.startswith("pmgp")}
    entry, (version, _, payload) = post.__reduce__()
    assert (entry, version, outer) == (pmgp.unpickle, 2, {"pmgp"})
    # Every global's module is one of the texts, and so is each path that is looked up by name.
    inner = {each for each in texts(payload) if re.match(r"pmgp[.:]", each)}
    assert {each.replace(":", ".") for each in inner - {"pmgp.cov"}} <= PUBLIC
    assert not {"_map", "_factor", "_density", "_pair"} & texts(payload)


def test_a_pickle_holds_no_stack_trace(monkeypatch):
    monkeypatch.setattr(pytensor.config, "traceback__limit", 8)
    ls = pt.exp(pt.constant(0.5))
    assert __file__ in str(ls.tag.trace)
    post = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls)).condition([0, 1], [1, 2], 0.3)
    assert not [each for each in texts(post.__reduce__()[1][2]) if ".py" in each]


def test_the_cases_hold_each_of_the_kernels():
    parts = [part for name in CASES for part in built(name).parts]
    made = {f"pmgp.cov.{each.__name__}" for each in map(constructor_of, parts) if each}
    others = {f"pmgp.cov.{x}" for x in ("Composite", "FiniteFeatures", "KernelCheck", "check")}
    assert made == {each for each in PUBLIC if each.startswith("pmgp.cov.")} - others


def test_a_function_that_reads_an_internal_is_refused():
    inside = built("fixed").post._fit.structure.form
    post = fixed(rough(), mean=lambda X: X[:, 0] * len(inside.terms))
    with pytest.raises(pickle.PicklingError, match=r"reaches pmgp\.\S+, which is internal"):
        pickle.dumps(post)


def test_a_function_may_read_another_posterior():
    first = built("fixed").post
    post = fixed(rough(), mean=lambda X: first.predict(X)["mean"].values)
    assert_identical(again(post).predict(NEW), post.predict(NEW))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(cloudpickle.dumps(x))])
def test_copies_go_the_same_way(clone):
    case = built("functions")
    parts, post = clone((case.parts[:3], case.post))
    expected = case.post.component(case.parts[:3]).predict(NEW)
    assert_identical(post.component(parts).predict(NEW), expected)
    assert post._fit is not case.post._fit


def test_a_kernel_that_differs_is_no_component():
    def steps(edge):
        return pmgp.cov.Features(1, lambda X: np.array(edge < X, float))

    post = fixed(steps(2.0) + steps(3.0) + rough())
    loaded = again(post)
    ours = loaded.component(steps(3.0)).predict(NEW)
    assert_identical(ours, post.component(post._fit.structure.summands[1]).predict(NEW))
    for other in (steps(2.5), C.Matern32(1, ls=1.5)):
        with pytest.raises(ValueError, match="not one of the terms"):
            loaded.component(other)


def test_bands_integrals_coefficients_and_plots():
    case = built("kernels")
    for ask in (
        lambda post: post.band(NEW, simultaneous=True, draws=200, random_seed=1),
        lambda post: post.component(case.parts[2]).integral(0, [1, 2]),
        lambda post: post.coefficients(case.parts[-1]),
    ):
        assert_identical(ask(again(case.post)), ask(case.post))
    post = built("sampled").post
    lines = []
    for each in (again(post), post):
        ax = pmgp.plot_band(each.band(NEW), plt.subplots()[1], data=each.data)
        lines.append(ax.lines[0].get_xydata())
        plt.close()
    assert_array_equal(*lines)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_diagnostics_read_the_draws_and_the_likelihoods_name():
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=rough())
        gp.marginal_likelihood("height", T, Y, pm.HalfNormal("sigma"))
    draws = xr.Dataset({"sigma": (("chain", "draw"), np.linspace(0.2, 0.3, 100).reshape(2, 50))})
    idata = xr.DataTree.from_dict({"posterior": draws})
    post = gp.posterior(idata)
    ours, theirs = (pmgp.to_arviz(x, idata, NEW, random_seed=1) for x in (again(post), post))
    assert_identical(ours, theirs)
    assert "height" in ours["log_likelihood"]
    assert pmgp.loo(again(post)).elpd == pmgp.loo(post).elpd


def test_a_point_is_read_by_its_labels_and_on_either_scale():
    with pm.Model(coords={"g": ["c", "a", "b"]}):
        top = pm.HalfNormal("top")
        amplitude = pm.Uniform("amp", 0, 3 * top, dims="g")
        gp = pmgp.ConjugateGP(cov_func=pmgp.cov.ByGroup(cases.curve(), 1, amplitude=amplitude))
        gp.marginal_likelihood("y", FRAME, Y, 0.2)
    post = gp.posterior(trace(amp=[0.2, 0.7, 1.5], top=1.0))
    for point in (
        None,
        {"amp": pd.Series({"a": 0.1, "b": 1.0, "c": 2.0})},
        {"amp_interval__": np.array([-1.0, 0.0, 2.0]), "top_log__": 0.3},
    ):
        tables = (pmgp.compare_fixed(x, NEW_FRAME, fixed=point).table for x in (again(post), post))
        assert_identical(*tables)


def test_sigma_new_may_be_a_tensor_of_any_variable_in_the_trace():
    with pm.Model():
        sigma, growth = pm.HalfNormal("sigma"), pm.HalfNormal("growth")
        gp = pmgp.ConjugateGP(cov_func=rough())
        gp.marginal_likelihood("y", T, Y, sigma)
    post, sd = gp.posterior(trace(sigma=0.2, growth=0.3)), sigma * pt.exp(growth * NEW)
    assert_identical(*(x.predict(NEW, noise=True, sigma_new=sd) for x in (again(post), post)))


def test_views_can_be_taken_after_loading():
    case = built("hierarchy")
    for view in (
        lambda post: post.new_group(amplitude={case.parts[0]: 0.6}, ls=1.5),
        lambda post: post.difference("a", "c").derivative(),
    ):
        assert_identical(view(again(case.post)).predict(NEW), view(case.post).predict(NEW))


def test_row_labels_and_the_time_zone_are_kept():
    post = built("dates").post
    groups = pd.Series(list("xxxyyyzzz"), list("rstuvwxyz")).iloc[::-1]
    assert_identical(again(post).leave_one_out(groups), post.leave_one_out(groups))
    assert again(post).data["t"].attrs == {"time_zone": "Europe/Paris"}


def test_later_edits_of_an_array_are_not_saved():
    lengths = np.array([1.0])
    post = fixed(C.Matern32(1, ls=lengths))
    before = post.predict(NEW)
    lengths[0] = 5.0
    assert_identical(again(post).predict(NEW), before)


def test_jitter_is_not_reported_twice():
    with pytest.warns(pmgp.JitterWarning):
        post = fixed(C.ExpQuad(1, ls=3.0), np.linspace(0, 1, 30), np.ones(30), sigma=0)
    with warnings.catch_warnings(action="error"):
        assert_identical(again(post).predict(NEW), post.predict(NEW))


def test_loading_inside_a_model_leaves_that_model_alone():
    case = built("hierarchy")
    with pm.Model(coords={"g": ["x"]}) as model:
        post = again(case.post)
    assert not model.named_vars
    assert_identical(case.predict(post), case.predict(case.post))


def predict_in_worker(path, name):
    case, post = CASES[name](), pmgp.load(path)
    return case.predict(post), places(post, case.parts)


def test_a_fresh_process_loads_a_file_and_serves_as_an_executor(tmp_path):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        for name in ("sampled", "functions"):
            case = built(name)
            case.post.save(tmp_path / name)
            whole, parts = pool.submit(predict_in_worker, tmp_path / name, name).result()
            assert_identical(whole, case.predict(case.post))
            assert parts == places(case.post, case.parts)
            spread = again(case.post).predict(NEW, executor=pool)
            assert_identical(spread, case.post.predict(NEW))
