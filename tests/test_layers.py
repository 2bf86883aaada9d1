import ast
import subprocess
import sys
from pathlib import Path

import pmgp

ROOT = Path(pmgp.__file__).parent
# Each layer may import from those after it.
LAYERS = [
    {"plots"},
    {"diagnostics", "coverage", "theory", "search"},
    {"gp"},
    {"posterior"},
    {"regression", "storage"},
    {"conditioning"},
    {"solvers"},
    {"structure"},
    {"algebra"},
    {"cov"},
    {"graphs", "data"},
    {"jit"},
    {"errors"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def modules():
    return [path for path in ROOT.rglob("*.py") if path != ROOT / "__init__.py"]


def test_imports_point_down_the_layers():
    upward = [
        (str(path), name)
        for path in modules()
        for name in imports(path)
        if name.startswith("pmgp.")
        and DEPTH[name.split(".")[1]] < DEPTH[path.relative_to(ROOT).parts[0].removesuffix(".py")]
    ]
    assert not upward


def test_one_module_imports_other_libraries_private_names():
    def is_private(name):
        return not name.startswith(("pmgp", "__future__")) and "._" in name

    users = {
        path.name
        for path in modules()
        if any(map(is_private, imports(path))) or "._factor_list" in path.read_text()
    }
    assert users == {"internals.py"}


def test_importing_pmgp_imports_no_plotting_or_jax():
    code = "import sys, pmgp; sys.exit(bool({'matplotlib', 'jax'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
