import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "examples" / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

pytestmark = pytest.mark.usefixtures("real_costs")


def cells(path, kind):
    every = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in every if cell["cell_type"] == kind]


def outputs(path):
    return [output for cell in cells(path, "code") for output in cell["outputs"]]


def stored_figures(path):
    return sum("image/png" in output.get("data", {}) for output in outputs(path))


def test_the_course_has_eight_notebooks():
    assert [path.name[0] for path in NOTEBOOKS] == list("12345678")


@each_notebook
def test_it_runs_at_the_quick_size_and_draws_each_stored_figure(path, tmp_path, monkeypatch):
    shown = []

    def show():
        shown.append(plt.gcf())
        shown[-1].canvas.draw()
        plt.close("all")

    monkeypatch.setenv("PMGP_QUICK", "1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plt, "show", show)
    namespace = {"__name__": "__main__"}
    with plt.rc_context():
        for cell in cells(path, "code"):
            exec(compile("".join(cell["source"]), f"{path.name}, {cell['id']}", "exec"), namespace)
    assert namespace["QUICK"]
    assert len(shown) == stored_figures(path) >= 3


@each_notebook
def test_it_has_a_title_one_size_switch_and_exercises(path):
    prose = ["".join(cell["source"]) for cell in cells(path, "markdown")]
    assert prose[0].startswith("# ")
    assert len(re.findall(r"^\d\. ", prose[-1].split("## Exercises")[1], re.MULTILINE)) in (2, 3)
    first, *rest = ("".join(cell["source"]) for cell in cells(path, "code"))
    assert 'QUICK = bool(os.environ.get("PMGP_QUICK"))' in first
    assert not any("QUICK" in source for source in rest)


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
