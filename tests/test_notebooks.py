import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pymc as pm
import pytest

import pmgp

NOTEBOOKS = sorted((Path(__file__).parents[1] / "examples" / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
# Sizes that only make the stored figures finer.
SMALLER = {
    "4": {", 36)": ", 12)"},
    "5": {"10_000": "1000"},
    "6": {"100_000": "1000", "(500, n)": "(20, n)", "draws=2000": "draws=20"},
    "8": {"[4000, ": "[400, ", "1_000_000": "10_000"},
}


def cells(path, kind):
    every = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in every if cell["cell_type"] == kind]


def outputs(path):
    return [output for cell in cells(path, "code") for output in cell["outputs"]]


def stored_figures(path):
    return sum("image/png" in output.get("data", {}) for output in outputs(path))


def test_the_course_has_nine_notebooks():
    assert [path.name[0] for path in NOTEBOOKS] == list("123456789")


@each_notebook
def test_it_runs_with_short_chains_and_draws_each_stored_figure(path, tmp_path, monkeypatch):
    shown = []

    def show():
        shown.append(plt.gcf())
        shown[-1].canvas.draw()
        plt.close("all")

    def shortened(sample, share):
        return lambda draws, **options: sample(draws // share, **options | {"tune": 150})

    monkeypatch.setattr(pm, "sample", shortened(pm.sample, 8))
    monkeypatch.setattr(pmgp, "sample", shortened(pmgp.sample, 2))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plt, "show", show)
    namespace = {"__name__": "__main__"}
    with plt.rc_context():
        for cell in cells(path, "code"):
            source = "".join(cell["source"])
            for large, small in SMALLER.get(path.name[0], {}).items():
                source = source.replace(large, small)
            exec(compile(source, f"{path.name}, {cell['id']}", "exec"), namespace)
    assert len(shown) == stored_figures(path) >= 3


@each_notebook
def test_it_has_a_title_a_solution_to_each_exercise_and_no_test_switch(path):
    prose = "\n".join("".join(cell["source"]) for cell in cells(path, "markdown"))
    assert prose.startswith("# ")
    exercises, solutions = prose.split("## Exercises")[1].split("## Solutions")
    numbers = re.findall(r"(?m)^(\d)\. ", exercises)
    assert len(numbers) >= 2 and re.findall(r"(?m)^\*\*(\d)\.\*\*", solutions) == numbers
    assert not any("environ" in "".join(cell["source"]) for cell in cells(path, "code"))


@each_notebook
def test_its_stored_run_is_whole_clean_and_small(path):
    counts = [cell["execution_count"] for cell in cells(path, "code")]
    assert counts == list(range(1, len(counts) + 1))
    for output in outputs(path):
        assert output["output_type"] != "error" and output.get("name") != "stderr"
        assert set(output.get("data", {})) <= {"image/png", "text/plain", "text/html"}
        text = "".join(output.get("text", []) + output.get("data", {}).get("text/plain", []))
        assert not re.search(r"Warning|\.py\b|━", text)
    assert path.stat().st_size < 400_000
