"""Fingerprints the source of a user's own parts and loaders, so that results are not kept once that has changed."""

import ast
import contextlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from omnirun.jobs.digests import sha256

_INSTALLED = {"site-packages", "dist-packages"}


def code_digests(tree: Mapping[str, Any], keys: Sequence[str] = ("runner", "model", "stages")) -> dict[str, str]:
    """The `module_digests` of every `_target_` under one of the `keys`."""
    return module_digests(target for key in keys for target in _targets(tree.get(key)))


def module_digests(dotted_names: Iterable[str]) -> dict[str, str]:
    """By module: those that the names lead through, and the user's own modules that they import.

    A digest covers the code, and not its comments or its layout.
    """
    pending = [prefix for name in dotted_names for prefix in _prefixes(name)]
    packages = {name.partition(".")[0] for name in pending}
    digests = {}
    seen = set()
    while pending:
        name = pending.pop()
        package = name.partition(".")[0]
        if name in seen or package == "omnirun" or package in sys.stdlib_module_names:
            continue
        seen.add(name)
        if package not in packages and _is_installed(package):  # a library
            continue
        spec = _find(name)
        if spec is None or not str(spec.origin).endswith(".py"):
            continue
        with contextlib.suppress(OSError, SyntaxError):  # importing it will say what is wrong
            module = ast.parse(Path(str(spec.origin)).read_bytes())
            digests[name] = sha256(ast.unparse(module))
            pending += _imported(module, spec.parent)
    return dict(sorted(digests.items()))


def _targets(node: object) -> Iterator[str]:
    if isinstance(node, Mapping):
        if isinstance(target := node.get("_target_"), str):
            yield target.replace(":", ".")
        for child in node.values():
            yield from _targets(child)


def _imported(module: ast.Module, package: str | None) -> Iterator[str]:
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _prefixes(alias.name)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    yield from _prefixes(f"{origin}.{alias.name}")


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def _is_installed(package: str) -> bool:
    spec = _find(package)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(_INSTALLED.intersection(Path(place).parts) for place in places if place)


def _find(name: str) -> ModuleSpec | None:
    """Where a module lies, found without running any module's code."""
    parent, _, last = name.rpartition(".")
    if not parent:
        with contextlib.suppress(ImportError, ValueError):
            return importlib.util.find_spec(name)
        return None
    spec = _find(parent)
    for folder in (spec and spec.submodule_search_locations) or ():
        for path in Path(folder, last, "__init__.py"), Path(folder, f"{last}.py"):
            if path.is_file():
                return importlib.util.spec_from_file_location(name, path)
        if Path(folder, last).is_dir():
            namespace = ModuleSpec(name, None, is_package=True)
            namespace.submodule_search_locations = [str(Path(folder, last))]
            return namespace
    return None
