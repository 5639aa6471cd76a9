"""Which modules may import which."""

import ast
from pathlib import Path

import omnirun.parts

ROOT = Path(__file__).parents[1]
# Each may import only those after it.
ORDER = (
    "__main__ cli __init__ testing tasks serve engine parts runner scheduler models kernels request "
    "compose presets threads machine resources disk_cache files checking errors version"
)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_imports_point_one_way():
    rank, source = {name: n for n, name in enumerate(ORDER.split())}, ROOT / "src" / "omnirun"
    backwards = [
        (str(path.relative_to(source)), name)
        for path in source.rglob("*.py")
        for name in imports(path)
        if name.partition(".")[0] == "omnirun"
        and rank[f"{name}.__init__".split(".")[1]] < rank[path.relative_to(source).parts[0].removesuffix(".py")]
    ]
    assert backwards == []


def test_the_examples_use_only_public_names():
    used = {name for path in (ROOT / "examples").glob("*.py") for name in imports(path) if name.startswith("omnirun")}
    assert used <= {"omnirun", *(f"omnirun.parts.{name}" for name in omnirun.parts.__all__)}
    assert len(used) > 1


def test_no_test_file_is_imported():
    """What tests share belongs in tests/helpers."""
    paths = list((ROOT / "tests").rglob("*.py"))
    test_modules = {path.stem for path in paths if path.name.startswith("test_")}
    imported = [
        (str(path.relative_to(ROOT)), name)
        for path in paths
        for name in imports(path)
        if test_modules.intersection(name.split("."))
    ]
    assert imported == []
