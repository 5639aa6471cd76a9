"""Which modules may import which."""

import ast
import graphlib
import inspect
import json
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import omnirun.models
import omnirun.parts
import omnirun.quality
import omnirun.testing
from omnirun.request.request import given_fields
from omnirun.system import disk_cache
from tests.helpers.support import TINY_TTS, overrides

ROOT = Path(__file__).parents[1]
PUBLIC = omnirun, omnirun.parts, omnirun.models, omnirun.testing
SOURCE = ROOT / "src" / "omnirun"
# Each may import only those after it.
ORDER = (
    "__main__ cli __init__ regression testing jobs quality serve api omni narrator scale engine parts runner scheduler "
    "models kernels audio config request system errors version"
)
PRODUCTS = "narrator", "omni", "scale", "jobs", "serve", "cli", "regression"


def module_name(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


def imports(path):
    """The dotted names that a file imports, also within functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            package = module_name(path.parents[node.level - 1] / "__init__.py")
            yield from (".".join(filter(None, [package, node.module, name.name])) for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_imports_point_one_way():
    place = {name: n for n, name in enumerate(ORDER.split())}
    backwards = [
        (str(path.relative_to(SOURCE)), name)
        for path in SOURCE.rglob("*.py")
        for name in imports(path)
        if name.partition(".")[0] == "omnirun"
        and place[f"{name}.__init__".split(".")[1]] < place[path.relative_to(SOURCE).parts[0].removesuffix(".py")]
    ]
    assert backwards == []


def test_no_modules_import_each_other_in_a_circle():
    paths = {module_name(path): path for path in SOURCE.rglob("*.py")}
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)} & paths.keys()
        for module, path in paths.items()
    }
    assert "omnirun.engine.step.loop" in graph["omnirun.omni.pipeline"]
    graphlib.TopologicalSorter(graph).prepare()  # It raises CycleError, which lists the circle.


def test_builds_depend_on_the_runner_and_all_below_it():
    packages = [name for name in ORDER.split() if (SOURCE / name).is_dir()]
    assert set(disk_cache.DIGESTED_PACKAGES) == set(packages[packages.index("runner") :])


def test_the_engine_runs_text_and_speech_without_the_products(tiny_llama, text_engine, speech_engine):
    written = omnirun.Request(token_ids=[1, 5], max_tokens=6, seed=1)
    spoken = omnirun.Request(text="Hello there.", max_tokens=6, seed=1)
    script = f"""
import json, sys
sys.modules.update(dict.fromkeys(f"omnirun.{{name}}" for name in {PRODUCTS}))  # Importing one now raises.
import omnirun

def run(engine, **fields):
    request = omnirun.Request(**fields)
    [whole] = engine.generate([request])
    with engine.open(request) as live:
        live.end()
        fed = list(live)
    streamed = list(engine.stream(request))
    assert whole.finish_reason == fed[-1].finish_reason == streamed[-1].finish_reason == "length"
    return whole.token_ids, None if whole.audio is None else len(whole.audio)

text = run(omnirun.load("ar", *{overrides(tiny_llama, "kernels")}), **{given_fields(written)})
talker = omnirun.load("ar_mtp", *{overrides(TINY_TTS, "kernels")})
speech = run(talker, **{given_fields(spoken)})
[narrated] = talker.generate([omnirun.Request(text="One. Two.", split="sentence")])
print(json.dumps([text, speech, narrated.error]))
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout
    text, speech, narrator_error = json.loads(output)
    assert text == [text_engine.generate([written])[0].token_ids, None]
    assert speech == [speech_engine.generate([spoken])[0].token_ids, 6 * 1920]
    assert "omnirun.narrator" in narrator_error


def test_nothing_outside_a_familys_folder_imports_it():
    """The registry names a family's loader in a string, and imports it only for a checkpoint of that family."""
    assert len(list(SOURCE.glob("models/families/*/__init__.py"))) > 1
    outside = [
        (str(path.relative_to(SOURCE)), name)
        for path in SOURCE.rglob("*.py")
        for name in imports(path)
        if name.startswith("omnirun.models.families")
        and path.relative_to(SOURCE).parts[:3] != tuple(name.split(".")[1:4])
    ]
    assert outside == []


def test_the_step_is_never_subclassed():
    classes = (x for path in SOURCE.rglob("*.py") for x in ast.walk(ast.parse(path.read_text())))
    bases = {ast.unparse(base) for x in classes if isinstance(x, ast.ClassDef) for base in x.bases}
    assert bases.isdisjoint({"Runner", "StepLoop", "Scheduler", "RequestState"})


@pytest.mark.parametrize("folder", ["examples", "benchmarks/suites", "src/omnirun/models/families/orpheus"])
def test_the_templates_use_only_public_names(folder):
    modules = *PUBLIC, omnirun.quality
    public = {x.__name__ for x in modules} | {f"{x.__name__}.{name}" for x in modules for name in x.__all__}
    used = {name for path in (ROOT / folder).glob("*.py") for name in imports(path) if name.startswith("omnirun")}
    used = {name for name in used if not name.startswith("omnirun.models.families.orpheus.")}  # Its own modules.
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
