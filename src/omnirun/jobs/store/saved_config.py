"""The config that a result folder holds, from which `omnirun --rerun` runs its job again."""

from pathlib import Path

import yaml
from omegaconf import DictConfig, OmegaConf

from omnirun.config.compose import HYDRA_ERRORS
from omnirun.config.overrides import escaped
from omnirun.config.tree import Tree
from omnirun.errors import ConfigError, gist
from omnirun.jobs.store.locked_folder import LockedFolder

NAME = "omnirun.yaml"
_HEADER = b"# The config of this folder's job. `omnirun --rerun FOLDER` runs it again.\n"


def to_yaml(tree: Tree) -> bytes:
    """Its values are resolved already, and stay as they are when it is read."""
    text = OmegaConf.to_yaml(escaped(tree))
    if "\x85" in text:  # YAML reads this character as a line break, unless it is escaped.
        text = yaml.safe_dump(escaped(tree), default_style='"', sort_keys=False)
    return _HEADER + text.encode()


def save(folder: LockedFolder, tree: Tree, scratch: str = ".") -> None:
    """The folder's own name and `overwrite` are left out, so that running it again replaces nothing."""
    folder.write_unless_foreign(NAME, to_yaml(tree | {"output": None, "overwrite": False}), _HEADER, scratch)


def read(path: Path) -> DictConfig:
    """`path` is a result folder, or the file itself."""
    file = path / NAME if path.is_dir() else path
    try:
        config = OmegaConf.load(file)
    except FileNotFoundError:
        raise ConfigError(f"'{file}' is missing. Give the result folder of a job, or of a sweep's point.") from None
    except (*HYDRA_ERRORS, OSError) as error:
        raise ConfigError(f"'{file}' cannot be read as a config ({gist(error)}).") from None
    if not isinstance(config, DictConfig):
        raise ConfigError(f"'{file}' holds a list, and a config is a mapping.")
    return config
