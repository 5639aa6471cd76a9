"""A small, exact and fast runner for autoregressive text and speech models.

These names are public, and so are those of `omnirun.parts`, `omnirun.models`, `omnirun.quality` and
`omnirun.testing`. Every other module is private.
"""

import importlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from omnirun.errors import ConfigError
from omnirun.version import __version__

if TYPE_CHECKING:
    from omnirun.api.engine import Engine
    from omnirun.api.live import LiveRequest
    from omnirun.jobs.store.reading import Matrix, read_matrix, read_results
    from omnirun.request.request import Request
    from omnirun.request.result import Result

__all__ = [
    "ConfigError",
    "Engine",
    "LiveRequest",
    "Matrix",
    "Request",
    "Result",
    "__version__",
    "load",
    "read_matrix",
    "read_results",
]

# These need torch, which `omnirun --help` should not wait for, so each is imported when it is first used.
_MODULES = {
    "Engine": "omnirun.api.engine",
    "LiveRequest": "omnirun.api.live",
    "Matrix": "omnirun.jobs.store.reading",
    "Request": "omnirun.request.request",
    "Result": "omnirun.request.result",
    "read_matrix": "omnirun.jobs.store.reading",
    "read_results": "omnirun.jobs.store.reading",
}
_SUBMODULES = "models", "parts", "quality", "testing"


def load(
    runner: str | Mapping[Any, Any], *overrides: str, config_dir: str | os.PathLike[str] | None = None
) -> "Engine":
    """Build a warmed-up engine. Raises ConfigError.

    `runner` is a runner's name, or a first override such as "+experiment=mine", or a config as a mapping or a
    DictConfig. The `overrides` are as on the command line, and `config_dir` is a folder of your own config files.
    A config is merged over the defaults, and a string under its `runner`, `model` or `compile` selects that preset.
    You can call `load` many times in one process, and inside a Hydra app of your own.

        omnirun.load("ar", "model.path=openai-community/gpt2")
        omnirun.load({"runner": "ar", "model": {"path": "openai-community/gpt2"}})
    """
    from omnirun.api.assemble import assemble
    from omnirun.config.compose import compose_for_engine
    from omnirun.engine.startup.config import EngineConfig

    return assemble(EngineConfig.from_tree(compose_for_engine(runner, overrides, config_dir))).engine


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return importlib.import_module(f"omnirun.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'omnirun' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES, *_SUBMODULES})
