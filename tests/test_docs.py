"""The manual's code runs, the examples save their figures, and the reference is whole."""

import inspect
import re
import runpy
from functools import cached_property
from pathlib import Path

import matplotlib.pyplot as plt
import pymc as pm
import pytest

import pmgp

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (pmgp, pmgp.cov, pmgp.theory)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with plt.rc_context():
        yield tmp_path
    plt.close("all")


def run_page(page):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        # Blank lines in front make a traceback point at the page's own line.
        code = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(code, str(page), "exec"), namespace)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))],
    ids=lambda page: page.name,
)
def test_the_code_on_a_page_runs(page, empty_folder):
    run_page(page)


def test_a_failing_block_is_caught_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nzero = 0\n```\n\n```python\n1 / zero\n```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run_page(page)
    assert caught.traceback[-1].lineno + 1 == 6


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_saves_its_figures(example, empty_folder, monkeypatch):
    monkeypatch.setenv("PMGP_QUICK", "1")
    runpy.run_path(str(example), run_name="__main__")
    named = set(re.findall(r"\w+\.png", example.read_text(encoding="utf-8")))
    saved = list(empty_folder.rglob("*.png"))
    assert saved and named <= {figure.name for figure in saved}
    assert all(plt.imread(figure)[..., :3].std() > 0 for figure in saved)


def members(owner):
    """Yield the public methods and properties from pmgp, less PyMC's kernel protocol."""
    is_kernel = issubclass(owner, pm.gp.cov.BaseCovariance)
    for name in dir(owner):
        home = next(each for each in owner.__mro__ if name in vars(each))
        ours = home.__module__.startswith("pmgp") and not name.startswith("_")
        if ours and not (is_kernel and hasattr(pm.gp.cov.Stationary, name)):
            member = getattr(owner, name)
            if inspect.isroutine(member) or isinstance(member, property | cached_property):
                yield name, member


def docstring(thing):
    """A method that overrides another may share its docstring, but a class needs its own."""
    return (thing.__doc__ if inspect.isclass(thing) else inspect.getdoc(thing)) or ""


def test_every_public_name_has_a_docstring_with_an_example():
    named = dict(PUBLIC)
    for path, owner in PUBLIC.items():
        if inspect.isclass(owner):
            named |= {f"{path}.{name}": member for name, member in members(owner)}
    assert "pmgp.Posterior.band" in named
    # A property is read like a field, and needs no example of its own.
    needed = {
        path: "." if isinstance(each, property | cached_property) else ">>>"
        for path, each in named.items()
    }
    assert [path for path, each in named.items() if needed[path] not in docstring(each)] == []


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^   ~?(pmgp\.[\w.]+)$", text, re.MULTILINE)) == set(PUBLIC)
