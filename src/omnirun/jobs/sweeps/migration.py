"""Finds the default folder that a release gave a sweep. It is apart from the store's migration, which imports torch.

That folder's name is a digest of the release's whole config, with all its defaults. Today's config cannot give the same
digest, but Hydra has saved the release's in the folder.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from omnirun.config.compose import HYDRA_ERRORS
from omnirun.config.tree import Tree
from omnirun.jobs.digests import sha256

_RELEASED_CALLBACK = b"omnirun.app.SweepStart"
# No result depends on these keys, and some have other defaults today.
_IDLE_KEYS = "scheduler", "cache", "compile", "server", "bench", "runner.drafter", "stages.thinker.runner.drafter"


def older_default_folder(folder: Path, jobs: list[Tree], swept_keys: list[str], rest: list[object]) -> Path | None:
    """The folder that a release began for the sweep which today would get `folder`, if there is one.

    `jobs` are the sweep's config and its variants, and `rest` is all else that the folder's name covers.
    """
    # Hydra replaces the saved config when the sweep goes on. From then on, this empty file marks the folder.
    mark = f".omnirun-{folder.name}"
    for path in folder.parent.glob(f"*/{mark}"):
        return path.parent
    job, *variants = jobs
    # The release's config has nothing of a swept group, and today's has that group's first option.
    varied_keys = [key for variant in variants for key in _changed_keys(job, variant)]
    ignored = tuple(f"{key}." for key in (*_IDLE_KEYS, *swept_keys, *varied_keys))
    for path in sorted(folder.parent.glob("*/multirun.yaml")):
        released = _released_job(path)
        if released is None or path.parent.name != sha256([ascii(released), *rest])[:10]:
            continue
        # The name has vouched for the command, the input and the code. A config file may still have been edited.
        if all(f"{key}.".startswith(ignored) for key in _changed_keys(released, job)):
            path.with_name(mark).touch()
            return path.parent
    return None


def _released_job(path: Path) -> Tree | None:
    """The config in a multirun.yaml as the release hashed it, or None if no release wrote the file."""
    try:
        if _RELEASED_CALLBACK not in path.read_bytes():
            return None
        config = cast(Tree, OmegaConf.to_container(OmegaConf.load(path)))
    except (*HYDRA_ERRORS, OSError):
        return None
    return {key: value for key, value in config.items() if key not in ("hydra", "overwrite")}


def _changed_keys(released: dict[str, Any], current: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """The dotted keys that both configs have, with different values."""
    for key in released.keys() & current.keys():
        old, new = released[key], current[key]
        if old and new and isinstance(old, dict) and isinstance(new, dict):
            yield from _changed_keys(old, new, f"{prefix}{key}.")
        elif old != new:
            yield f"{prefix}{key}"
