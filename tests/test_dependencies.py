import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]


def canonical(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def imported_by(folder):
    modules = set()
    for node in (node for path in ROOT.glob(f"{folder}/**/*.py") for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            modules |= {name.partition(".")[0] for name in names}
    return modules


def test_tests_and_benchmarks_share_only_the_harness():
    assert "benchmarks" not in imported_by("tests") | imported_by("harness")
    assert "tests" not in imported_by("benchmarks") | imported_by("harness")


def test_the_declared_dependencies_are_those_that_the_source_imports():
    modules = imported_by("ragserve")
    # Triton comes with the builds of torch that can use it, at the one version that each needs.
    modules -= {"ragserve", "triton", *sys.stdlib_module_names}
    distributions = packages_distributions()
    imported = {canonical(distributions[module][0]) for module in modules}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required, ocr = (
        set(map(canonical, own)) for own in (project["dependencies"], project["optional-dependencies"]["ocr"])
    )
    assert imported - ocr == required
