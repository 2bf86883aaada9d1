"""The manual's site. Neither building it nor reading it needs a network.

uv run --group docs sphinx-build -W docs docs/_build/html
"""

import re
import shutil
from importlib import metadata
from pathlib import Path

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.util import logging

DOCS = Path(__file__).parent

project = "pmgp"
release = metadata.version("pmgp")

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
templates_path = ["_templates"]

myst_enable_extensions = ["amsmath", "dollarmath"]
myst_heading_anchors = 3
myst_update_mathjax = False
nb_execution_mode = "off"

default_role = "py:obj"
smartquotes_action = "De"  # quotes stay straight, as they are typed in code
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_param = False
toc_object_entries_show_parents = "hide"

html_theme = "pydata_sphinx_theme"
html_title = f"pmgp {release}"
html_show_copyright = False
html_show_sourcelink = False
html_theme_options = {
    "navbar_align": "left",
    "show_toc_level": 2,
    # Other pages need the width for their code.
    "secondary_sidebar_items": {"api": ["page-toc"], "reference/*": ["page-toc"]},
}
html_math_renderer = "mathml"


def copy_notebooks(app):
    """Bring the notebooks under docs/, the only place where Sphinx looks for pages."""
    shutil.rmtree(DOCS / "notebooks", ignore_errors=True)
    (DOCS / "notebooks").mkdir()
    for notebook in (DOCS.parent / "examples" / "notebooks").glob("*.ipynb"):
        shutil.copy2(notebook, DOCS / "notebooks")


def write_mathml(translator, node):
    """Write a formula in the form that browsers draw themselves, so that no script is fetched."""
    inline, latex = isinstance(node, nodes.math), node.astext()
    formula = convert(
        latex.replace(r"\arg", r"\mathrm{arg}\,"), display="inline" if inline else "block"
    )
    # The converter passes a command that it does not know through as text.
    if re.search(r">\\[a-zA-Z]+<", formula):
        logging.getLogger(__name__).warning("No MathML for part of %s", latex, location=node)
    translator.body.append(formula if inline else f'<p style="overflow: auto hidden">{formula}</p>')
    raise nodes.SkipNode


def setup(app):
    app.connect("builder-inited", copy_notebooks, priority=100)
    app.add_html_math_renderer("mathml", (write_mathml, None), (write_mathml, None))
