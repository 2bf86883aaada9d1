import numpy as np
import pymc as pm
import pytest

import pmgp


def test_a_loaded_posterior_never_swaps_the_columns_of_a_pm_data(tmp_path):
    kernel = pmgp.cov.Term(pm.gp.cov.Linear(1, 0), "a") + pmgp.cov.Term(pm.gp.cov.Linear(1, 0), "b")
    post = pmgp.ConjugateGP(cov_func=kernel).condition({"a": [1, 0], "b": [0, 1]}, [2, 20], 1.0)
    post.save(tmp_path / "post.pmgp")
    loaded = pmgp.load(tmp_path / "post.pmgp")
    with pm.Model(coords={"column": ["b", "a"]}):
        new = pm.Data("new", np.array([[1.0, 0.0]]), dims=("row", "column"))
        assert loaded.predict(new)["mean"].item() == pytest.approx(10)
    with pytest.raises(ValueError, match="with model"):
        loaded.predict(new)
