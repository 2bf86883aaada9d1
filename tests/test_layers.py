import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter
from itertools import chain
from pathlib import Path

import pmgp
from pmgp.solvers.choice import SOLVERS

ROOT = Path(pmgp.__file__).parent
# Each layer may import from those after it.
LAYERS = [
    {"plots", "formulas"},
    {"diagnostics", "coverage", "theory", "search", "inference"},
    {"gp"},
    {"posterior"},
    {"binding"},
    {"likelihoods"},
    {"conditioning"},
    {"solvers"},
    {"structure"},
    {"algebra"},
    {"cov"},
    {"graphs", "data", "sparse"},
    {"jit"},
    {"errors"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


@cache
def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text())))


def imports(path):
    for node in nodes_of(path):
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


def test_the_engines_modules_import_each_other_in_no_circle():
    paths = {".".join(x.relative_to(ROOT.parent).with_suffix("").parts): x for x in modules()}
    needs = {
        name: {x if x in paths else x.rpartition(".")[0] for x in imports(path)}
        for name, path in paths.items()
        if package(path) in ("solvers", "structure", "algebra", "graphs", "data", "jit")
    }
    assert len(list(TopologicalSorter(needs).static_order())) > len(needs)


def test_one_module_imports_other_libraries_private_names():
    def is_private(name):
        return not name.startswith(("pmgp", "__future__")) and "._" in name

    users = {
        path.name
        for path in modules()
        if any(map(is_private, imports(path))) or "._factor_list" in path.read_text()
    }
    assert users == {"internals.py"}


def package(path):
    return path.relative_to(ROOT).parts[0]


def test_no_package_uses_anothers_private_names():
    crossing = [
        (str(path), name)
        for path in modules()
        for name in imports(path)
        if name.startswith("pmgp.") and "._" in name and name.split(".")[1] != package(path)
    ]
    assert not crossing

    def attributes(path, kind):
        nodes = (x for x in nodes_of(path) if isinstance(x, ast.Attribute))
        return {x.attr for x in nodes if isinstance(x.ctx, kind) and re.match("_[a-z]", x.attr)}

    def defined(path):
        names = re.findall(r"(?m)^ *(?:def )?(_[a-z]\w*)", path.read_text())
        return {*names, *attributes(path, ast.Store)}

    homes = {}
    for path in modules():
        for name in defined(path):
            homes.setdefault(name, set()).add(package(path))
    read = [
        (str(path), name)
        for path in modules()
        for name in attributes(path, ast.Load)
        if package(path) not in homes.get(name, {package(path)})
    ]
    assert not read


def test_numbas_internals_live_in_one_package():
    internals = "numba.core", "numba.extending", "llvmlite"
    users = {package(p) for p in modules() if any(x.startswith(internals) for x in imports(p))}
    assert users == {"jit"}


def test_only_the_leaves_and_their_makers_name_a_kind_of_leaf():
    users = {
        str(path.relative_to(ROOT))
        for path in modules()
        if path.parent.name != "leaves"
        and any(name.startswith("pmgp.structure.leaves") for name in imports(path))
    }
    makers = {"inference/covariance.py"}
    makers |= {"structure/reader.py", "gp/ops/conditional.py", "search/factors.py"}
    assert users == makers | {"posterior/terms/coefficients.py", "solvers/advice.py"}


def test_no_two_classes_share_a_name():
    names = Counter(
        x for path in modules() for x in re.findall(r"(?m)^class (\w+)", path.read_text())
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_importing_pmgp_imports_no_plotting_or_jax():
    code = "import sys, pmgp; sys.exit(bool({'matplotlib', 'jax'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_imported_package_is_declared():
    project = tomllib.loads((ROOT.parent / "pyproject.toml").read_text())["project"]
    listed = [*project["dependencies"], *chain(*project["optional-dependencies"].values())]
    declared = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in listed}
    used = {name.split(".")[0] for path in modules() for name in imports(path)}
    assert used - set(sys.stdlib_module_names) - {"pmgp"} <= declared


SOLVER_NAMES = {*SOLVERS, "vecchia"} - {"auto"}


def test_only_a_solvers_folder_and_the_table_know_that_solver():
    folders = {
        path.name for path in (ROOT / "solvers").iterdir() if (path / "__init__.py").exists()
    }

    def names_one(node):
        if isinstance(node, ast.Compare):
            constants = (x.value for x in ast.walk(node) if isinstance(x, ast.Constant))
            return not SOLVER_NAMES.isdisjoint(constants)
        is_test = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance"
        return is_test and re.search(r"(solver|plan|method),|Plan|Vecchia", ast.unparse(node))

    def knows_one(path):
        owners = {(*name.split("."), "", "")[1:3] for name in imports(path)}
        imported = not owners.isdisjoint(("solvers", folder) for folder in folders)
        return imported or any(map(names_one, nodes_of(path)))

    outside = (path for path in modules() if path.parent.parent != ROOT / "solvers")
    assert [str(x.relative_to(ROOT)) for x in outside if knows_one(x)] == ["solvers/choice.py"]
