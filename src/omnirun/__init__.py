"""A small, exact and fast runner for autoregressive text and speech models.

These names and `omnirun.parts` are public. Every other module is private.
"""

from omnirun.compose import compose as _compose
from omnirun.engine.assemble import assemble as _assemble
from omnirun.engine.config import EngineConfig as _EngineConfig
from omnirun.engine.engine import Engine
from omnirun.engine.live import LiveRequest
from omnirun.errors import ConfigError
from omnirun.request.request import Request
from omnirun.request.result import Result
from omnirun.tasks.stored import read_results
from omnirun.version import __version__

__all__ = ["ConfigError", "Engine", "LiveRequest", "Request", "Result", "__version__", "load", "read_results"]


def load(runner: str, *overrides: str) -> Engine:
    """Build a warmed-up engine from a runner's name and overrides as on the command line. Raises ConfigError."""
    if any(override.lstrip("+").startswith("ray") for override in overrides):
        raise ConfigError("ray.* spreads a command's work, and load makes one engine. Call it in your own Ray actors.")
    return _assemble(_EngineConfig.from_tree(_compose([f"+runner={runner}", *overrides]).tree)).engine
