"""How each side's pytest is started, so that it imports its own side's code, and the check that it did."""

import contextlib
import dataclasses
import itertools
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

from omnirun.regression.checkout import Checkout, is_installed


@dataclasses.dataclass(frozen=True)
class Launch:
    """The user's pytest command, as one side runs it."""

    root: Path  # the working tree, or the checkout
    folder: Path  # the working directory
    arguments: list[str]
    sys_path: list[Path]
    python_path: list[Path]  # PYTHONPATH, which reaches the processes that a benchmark starts
    files: list[Path]  # those that hold the benchmarks, relative to `root`


def key_of(item: pytest.Item, root: Path) -> str:
    """A name for a test that is the same on both sides. A node id is not, because it depends on pytest's rootdir."""
    _, _, name = item.nodeid.partition("::")
    return f"{os.path.relpath(item.path.resolve(), root)}::{name}"


def launches(
    config: pytest.Config, checkout: Checkout, sys_path: list[Path], files: list[Path]
) -> tuple[Launch, Launch]:
    """The working tree's launch and the ref's."""
    folder = config.invocation_params.dir.resolve()
    arguments = [str(argument) for argument in config.invocation_params.args]
    sys_path = [*sys_path, *_editable_folders(checkout)]
    python_path = [folder / entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    python_path += [entry for entry in sys_path if checkout.moved(entry) != entry]
    tree = Launch(checkout.tree, folder, arguments, sys_path, python_path, files)
    ref = Launch(
        root=checkout.root,
        folder=checkout.moved(folder),
        arguments=[_moved_argument(argument, folder, checkout) for argument in arguments],
        sys_path=[checkout.moved(entry) for entry in sys_path],
        python_path=[checkout.moved(entry) for entry in python_path],
        files=files,
    )
    ref.folder.mkdir(parents=True, exist_ok=True)
    return tree, ref


def _moved_argument(argument: str, folder: Path, checkout: Checkout) -> str:
    """An argument that leads into the working tree from outside it must lead into the checkout."""
    option = argument[: argument.find("=") + 1] if argument.startswith("-") else ""
    name, separator, test = argument.removeprefix(option).partition("::")
    follows_the_folder = folder.is_relative_to(checkout.tree) and not os.path.isabs(name)
    path = folder / name
    if follows_the_folder or not os.path.exists(path) or checkout.moved(path) == path:
        return argument
    return f"{option}{checkout.moved(path)}{separator}{test}"


def _editable_folders(checkout: Checkout) -> list[Path]:
    """Some editable installs add an import hook and no path. These are the folders in which such hooks find code."""
    names = {name for path in checkout.tracked for name in _import_names(path, checkout.tree) if name.isidentifier()}
    # pytest's own hook only searches sys.path.
    hooks = [hook for hook in sys.meta_path if hook is not PathFinder and not hook.__module__.startswith("_pytest.")]
    folders = set()
    for hook, name in itertools.product(hooks, names):
        with contextlib.suppress(AttributeError, ImportError):
            spec = hook.find_spec(name, None)
            if spec and spec.origin and spec.has_location:
                origin = Path(spec.origin)
                folders.add(origin.parents[1] if spec.submodule_search_locations else origin.parent)
    return sorted(folder for folder in folders if checkout.moved(folder) != folder)


def _import_names(path: Path, root: Path) -> list[str]:
    """The names by which a file might be imported: one from each folder above it that is not a package."""
    if path.suffix != ".py":
        return []
    module = path.parent if path.stem == "__init__" else path.with_suffix("")
    folders = [folder for folder in module.parents if not (root / folder / "__init__.py").exists()]
    return [".".join(module.relative_to(folder).parts) for folder in folders]


class ImportCheck:
    """Finds the imports that would have both sides time the same code."""

    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout
        # A change to any file in a package, such as a kernel's C++ source, is a change to that package.
        packages = {folder / "__init__.py" for path in checkout.changed for folder in path.parents}
        changed = [path for path in {*checkout.changed, *packages} if (checkout.root / path).exists()]
        self._changed = {name: path for path in changed for name in _import_names(path, checkout.root)}

    def fault(self, root: Path, modules: dict[str, str]) -> str | None:
        """What is wrong with the `modules`, by name and file, that the side at `root` has imported."""
        for name, file in modules.items():
            path = Path(file)
            if root != self._checkout.tree and self._in_working_tree(path):
                return f"imported the working tree's {path}. Commit that file, and import it by its name."
            is_own = path.is_relative_to(root) and not is_installed(path)
            source = self._changed.get(name)
            is_standard = name.partition(".")[0] in sys.stdlib_module_names
            if source and source.name == path.name and not is_own and not is_standard:
                return f"imported {path} in place of the repository's {source}. Use pip install -e, or PYTHONPATH."
        return None

    def _in_working_tree(self, path: Path) -> bool:
        checkout = self._checkout
        if not path.is_relative_to(checkout.tree) or is_installed(path):
            return False
        return not any(path.is_relative_to(folder) for folder in (checkout.root, *checkout.shared))
