"""Which modules may import which."""

import ast
import inspect
import typing
from pathlib import Path

import pytest

import omnirun.models
import omnirun.parts
import omnirun.quality
import omnirun.testing

ROOT = Path(__file__).parents[1]
PUBLIC = omnirun, omnirun.parts, omnirun.models, omnirun.testing
# Each may import only those after it.
ORDER = (
    "__main__ cli __init__ regression testing jobs quality serve api omni narrator scale engine parts runner scheduler "
    "models kernels audio config request system errors version"
)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_imports_point_one_way():
    place, source = {name: n for n, name in enumerate(ORDER.split())}, ROOT / "src" / "omnirun"
    backwards = [
        (str(path.relative_to(source)), name)
        for path in source.rglob("*.py")
        for name in imports(path)
        if name.partition(".")[0] == "omnirun"
        and place[f"{name}.__init__".split(".")[1]] < place[path.relative_to(source).parts[0].removesuffix(".py")]
    ]
    assert backwards == []


def test_nothing_outside_a_familys_folder_imports_it():
    """The registry names a family's loader in a string, and imports it only for a checkpoint of that family."""
    source = ROOT / "src" / "omnirun"
    assert len(list(source.glob("models/families/*/__init__.py"))) > 1
    outside = [
        (str(path.relative_to(source)), name)
        for path in source.rglob("*.py")
        for name in imports(path)
        if name.startswith("omnirun.models.families")
        and path.relative_to(source).parts[:3] != tuple(name.split(".")[1:4])
    ]
    assert outside == []


def test_the_step_is_neither_subclassed_nor_aware_of_its_collaborators():
    source = ROOT / "src" / "omnirun"
    classes = (x for path in source.rglob("*.py") for x in ast.walk(ast.parse(path.read_text())))
    bases = {ast.unparse(base) for x in classes if isinstance(x, ast.ClassDef) for base in x.bases}
    assert bases.isdisjoint({"Runner", "StepLoop", "Scheduler", "RequestState"})
    step = [*source.glob("engine/step/*.py"), *source.glob("scheduler/*.py"), *source.glob("runner/*.py")]
    around = "omnirun.api", "omnirun.omni", "omnirun.scale"
    assert [name for path in step for name in imports(path) if name.startswith(around)] == []


@pytest.mark.parametrize("folder", ["examples", "benchmarks/suites", "src/omnirun/models/families/orpheus"])
def test_the_templates_use_only_public_names(folder):
    modules = *PUBLIC, omnirun.quality
    public = {x.__name__ for x in modules} | {f"{x.__name__}.{name}" for x in modules for name in x.__all__}
    used = {name for path in (ROOT / folder).glob("*.py") for name in imports(path) if name.startswith("omnirun")}
    assert used <= public
    assert len(used) > 1


@pytest.mark.parametrize("module", PUBLIC, ids=lambda module: module.__name__)
def test_every_public_class_has_a_docstring_of_its_own(module):
    classes = [x for name in module.__all__ if inspect.isclass(x := getattr(module, name))]
    written = {x.__name__: ast.get_docstring(ast.parse(inspect.getsource(x)).body[0]) for x in classes}
    assert written
    assert [name for name, docstring in written.items() if not docstring] == []


def test_every_type_in_a_parts_protocol_is_public():
    public = {getattr(module, name) for module in (omnirun.parts, omnirun.models) for name in module.__all__}
    named = set()

    def note(annotation):
        if inspect.isclass(annotation) and annotation.__module__.startswith("omnirun"):
            named.add(annotation)
        for argument in typing.get_args(annotation):
            note(argument)

    for name in omnirun.parts.__all__:
        cls = getattr(omnirun.parts, name)
        members = vars(cls).values() if typing.Protocol in cls.__bases__ else ()
        functions = [x.fget if isinstance(x, property) else x for x in members]
        for owner in cls, *filter(inspect.isfunction, functions):
            for annotation in typing.get_type_hints(owner).values():
                note(annotation)
    assert omnirun.parts.Span in named
    assert named - public == set()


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
