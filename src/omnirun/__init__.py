"""A small, exact and fast runner for autoregressive text and speech models.

These names are public, and so are those of `omnirun.parts`, `omnirun.models` and `omnirun.testing`.
Every other module is private.
"""

import importlib
from typing import TYPE_CHECKING

from omnirun.errors import ConfigError
from omnirun.version import __version__

if TYPE_CHECKING:
    from omnirun.engine.frontend.engine import Engine
    from omnirun.engine.frontend.live import LiveRequest
    from omnirun.request.request import Request
    from omnirun.request.result import Result
    from omnirun.tasks.matrix import Matrix, read_matrix
    from omnirun.tasks.stored import read_results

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
    "Engine": "omnirun.engine.frontend.engine",
    "LiveRequest": "omnirun.engine.frontend.live",
    "Matrix": "omnirun.tasks.matrix",
    "Request": "omnirun.request.request",
    "Result": "omnirun.request.result",
    "read_matrix": "omnirun.tasks.matrix",
    "read_results": "omnirun.tasks.stored",
}
_SUBMODULES = "models", "parts", "testing"


def load(runner: str, *overrides: str) -> "Engine":
    """Build a warmed-up engine from a runner's name and overrides as on the command line. Raises ConfigError."""
    from omnirun.compose import compose
    from omnirun.engine.startup.assemble import assemble
    from omnirun.engine.startup.config import EngineConfig

    if any(override.lstrip("+").startswith("ray") for override in overrides):
        raise ConfigError("ray.* spreads a command's work, and load makes one engine. Call it in your own Ray actors.")
    return assemble(EngineConfig.from_tree(compose([f"+runner={runner}", *overrides]).tree)).engine


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return importlib.import_module(f"omnirun.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'omnirun' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES, *_SUBMODULES})
