"""A copy of a git ref in a temporary folder. The repository's index, refs and working tree are only read."""

import contextlib
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

_CODE_SUFFIXES = {".py", ".pyc", ".so", ".dylib"}
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_COPIED_BYTES = 100_000_000  # Untracked files beyond this total are linked, because they may be whole data sets.


def find_commit(folder: Path, ref: str) -> tuple[Path, str]:
    """The root of the repository that holds `folder`, and the commit that `ref` names there. Raises UsageError."""
    root = Path(_git(folder, "rev-parse", "--show-toplevel").rstrip("\n")).resolve()
    try:
        commit = _git(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    except pytest.UsageError:
        raise pytest.UsageError(f"--against: {ref!r} is not a commit of the repository at {root}.") from None
    return root, commit.strip()


def is_installed(path: Path) -> bool:
    """Whether `path` belongs to a Python environment, which may well lie inside the repository."""
    return not _PACKAGE_FOLDERS.isdisjoint(path.parts) or path.is_relative_to(_STANDARD_LIBRARY)


class Checkout:
    """The files of `commit` under `root`, together with the untracked data of the working tree at `tree`."""

    def __init__(self, tree: Path, commit: str, scratch: Path) -> None:
        self.tree = tree
        self.root = scratch / "checkout" / tree.name
        index = scratch / "index"
        _export(tree, commit, self.root, index)
        # These are relative to either root: the ref's files that the working tree has changed, and all tracked files.
        self.changed = _listed(tree, "diff", "--name-only", "--no-renames", index=index)
        self.tracked = _listed(tree, "ls-files")
        untracked = [name for name in _listed(tree, "ls-files", "--others") if not is_installed(tree / name)]
        # git lists a folder only if it is another repository. Both sides share it, like any other dependency.
        self.shared = [tree / name for name in untracked if _is_real_folder(tree / name)]
        self._carry([name for name in untracked if not _is_code(name)])

    def moved(self, path: Path) -> Path:
        """The checkout's counterpart of a path in the working tree. Any other path stays as it is."""
        resolved = path.resolve()
        if not resolved.is_relative_to(self.tree) or is_installed(resolved):
            return path
        return self.root / resolved.relative_to(self.tree)

    def _carry(self, names: list[Path]) -> None:
        """Small files are copied, so that the ref's code cannot write to the user's."""
        sizes = {}
        for name in names:
            with contextlib.suppress(OSError):  # A running job may have removed it since it was listed.
                sizes[name] = (self.tree / name).lstat().st_size
        total = 0
        for name in sorted(sizes, key=sizes.__getitem__):
            source = self.tree / name
            target = self.root / name
            if os.path.lexists(target):
                continue
            total += sizes[name]
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                if source.is_symlink() or not source.is_file() or total > _COPIED_BYTES:
                    target.symlink_to(source)
                else:
                    shutil.copy2(source, target)
            except OSError:
                continue  # A benchmark that needs this file will fail at the ref, and is reported then.


def _is_code(name: Path) -> bool:
    """Untracked code is the working tree's alone, except for the version file that build tools generate."""
    return name.suffix in _CODE_SUFFIXES and name.name != "_version.py"


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _export(repository: Path, commit: str, target: Path, index: Path) -> None:
    """Unlike `git archive`, this keeps the files marked export-ignore, and it includes initialized submodules."""
    target.mkdir(parents=True, exist_ok=True)
    _git(repository, "read-tree", "--no-recurse-submodules", commit, index=index)
    _git(repository, "checkout-index", "--all", f"--prefix={target}/", index=index)
    for entry in _git(repository, "ls-files", "--stage", "-z", index=index).split("\0"):
        details, _, name = entry.partition("\t")
        if details.startswith("160000") and (repository / name / ".git").exists():
            _export(repository / name, details.split()[1], target / name, index.with_name(f"{index.name}.sub"))


def _listed(repository: Path, *arguments: str, index: Path | None = None) -> list[Path]:
    return [Path(name) for name in _git(repository, *arguments, "-z", index=index).split("\0") if name]


def _git(folder: Path, *arguments: str, index: Path | None = None) -> str:
    # A git hook exports these variables, and they would turn a submodule's commands on the outer repository.
    environment = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")}
    if index:
        environment["GIT_INDEX_FILE"] = str(index)
    command = ["git", "-c", "core.splitIndex=false", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError:
        raise pytest.UsageError("--against needs git, which is not installed.") from None
    if done.returncode:
        raise pytest.UsageError(f"--against: git failed in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)
