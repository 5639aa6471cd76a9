"""Reads how a sentence-transformers checkpoint makes one vector of a text's hidden states."""

from typing import Any, Literal

import attrs

from omnirun.errors import ConfigError
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.system.checking import Positive

Positions = Literal["last", "mean"]

# Dividing a sum by the root of the length, and not by the length, makes no difference to a vector of unit length.
_POSITIONS: dict[str, Positions] = {"lasttoken": "last", "mean": "mean", "mean_sqrt_len_tokens": "mean"}
_FLAG_PREFIX = "pooling_mode_"  # older configs have a flag for each mode


@attrs.frozen(kw_only=True)
class Pooling:
    """How a checkpoint embeds a text. The defaults are for one that does not say."""

    positions: Positions = "last"
    prefix: str = ""  # it goes before each text
    dimensions: int | None = None  # the vector is cut to so many
    obstacle: str | None = None  # what it declares that omnirun cannot do


@attrs.frozen(kw_only=True)
class _Module:
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The name of one of the library's own classes, whose modules differ between its versions."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


@attrs.frozen(kw_only=True)
class _ModelSettings:
    """config_sentence_transformers.json"""

    prompts: dict[str, str | None] = attrs.Factory(dict)
    default_prompt_name: str | None = None
    truncate_dim: Positive | None = None


@attrs.frozen(kw_only=True)
class _InputSettings:
    """sentence_bert_config.json"""

    do_lower_case: bool = False
    modality_config: dict[str, Any] | None = None


def read_pooling(checkpoint: Checkpoint) -> Pooling:
    """It raises nothing, since a checkpoint that cannot embed may still generate."""
    if checkpoint.folder is None or not checkpoint.file("modules.json").exists():
        return Pooling()
    try:
        return _declared_pooling(checkpoint)
    except ConfigError:
        return Pooling(obstacle="a pooling whose settings are missing or cannot be read")


def _declared_pooling(checkpoint: Checkpoint) -> Pooling:
    modules = checkpoint.read("modules", list[_Module])
    kinds = [module.kind for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        return Pooling(obstacle=f"the modules {', '.join(kinds)}")

    config = checkpoint.read(f"{modules[1].path or '.'}/config", dict[str, Any])
    modes = _modes(config)
    if len(modes) != 1 or modes[0] not in _POSITIONS:
        return Pooling(obstacle=f"pooling by {' and '.join(modes)}")

    inputs = checkpoint.read("sentence_bert_config", _InputSettings, optional=True)
    if inputs.do_lower_case or "message" in (inputs.modality_config or {}):
        return Pooling(obstacle="that a text is put into lower case or into its chat template")

    settings = checkpoint.read("config_sentence_transformers", _ModelSettings, optional=True)
    prefix = settings.prompts.get(settings.default_prompt_name or "") or ""
    positions = _POSITIONS[modes[0]]
    if prefix and positions == "mean" and not config.get("include_prompt", True):
        return Pooling(obstacle="a mean that leaves out its default prompt")
    return Pooling(positions=positions, prefix=prefix, dimensions=settings.truncate_dim)


def _modes(config: dict[str, Any]) -> list[str]:
    """The vectors of several modes are joined end to end."""
    if named := config.get("pooling_mode"):
        return [str(mode) for mode in named] if isinstance(named, list) else [str(named)]
    flags = [key.removeprefix(_FLAG_PREFIX) for key, is_on in config.items() if key.startswith(_FLAG_PREFIX) and is_on]
    return ["mean" if flag == "mean_tokens" else flag for flag in flags] or ["mean"]
