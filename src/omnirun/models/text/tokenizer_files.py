"""Reads a text model's tokenizer and chat template from its checkpoint.

tokenizer.json is the authority. The class that tokenizer_config.json names is ignored, because transformers' classes
rebuild parts of the tokenizer, in ways that differ between its versions.
"""

import importlib.util
import logging
from pathlib import Path
from typing import Any, cast

import attrs
from tokenizers import AddedToken, Tokenizer

from omnirun.errors import ConfigError
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.loading.weights import why_unreadable
from omnirun.models.text.chat_template import ChatTemplate

logger = logging.getLogger(__name__)

_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


@attrs.frozen(kw_only=True)
class _Token:
    content: str
    special: bool = True
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    single_word: bool = False


@attrs.frozen(kw_only=True)
class _NamedTemplate:
    name: str
    template: str


@attrs.frozen(kw_only=True)
class _Config:
    chat_template: str | list[_NamedTemplate] | None = None
    added_tokens_decoder: dict[int, _Token] = attrs.Factory(dict)


@attrs.frozen(kw_only=True)
class TokenizerFiles:
    tokenizer: Tokenizer
    special_tokens: dict[str, str]  # by role: bos_token, eos_token and so on
    chat_template: ChatTemplate | None


def read_tokenizer(checkpoint: Checkpoint, folder: Path) -> TokenizerFiles:
    config = checkpoint.read("tokenizer_config", _Config, optional=True)
    special_tokens = _special_tokens(checkpoint)
    tokenizer = load_tokenizer(folder)
    templates = _template_sources(checkpoint, config)
    template = templates.get("default")
    tokenizer.no_truncation()  # a fine-tune's tokenizer is often saved with the settings of its training
    tokenizer.no_padding()
    # Some checkpoints list their newest tokens only in the config.
    for token_id, token in sorted(config.added_tokens_decoder.items()):
        if tokenizer.id_to_token(token_id) is None:
            tokenizer.add_tokens([AddedToken(**attrs.asdict(token))])
    return TokenizerFiles(
        tokenizer=tokenizer,
        special_tokens=special_tokens,
        chat_template=ChatTemplate(template, special_tokens, templates.get("tool_use")) if template else None,
    )


def load_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists():
        return _convert(folder)
    try:
        return Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the tokenizers library raises Exception itself
        raise ConfigError(why_unreadable(path, error)) from None


def _convert(folder: Path) -> Tokenizer:
    """Have transformers convert an older format: SentencePiece's tokenizer.model, or vocab.json with merges.txt."""
    missing = [name for name in ("sentencepiece", "google.protobuf") if not _is_installed(name)]
    if missing and not (folder / "vocab.json").exists():
        raise ConfigError(
            f"{folder} has no tokenizer.json, only SentencePiece's tokenizer.model. Add the checkpoint's "
            "tokenizer.json, or let omnirun convert that file: pip install sentencepiece protobuf"
        )
    from transformers import AutoTokenizer

    try:
        converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return cast(Tokenizer, converted.backend_tokenizer)
    except Exception as error:  # transformers tries several libraries, and lets their errors through
        logger.debug("transformers could not convert the tokenizer", exc_info=True)
        raise ConfigError(
            f"{folder} has no tokenizer.json, and transformers cannot make one from its other tokenizer files "
            f"({type(error).__name__}). Add the checkpoint's tokenizer.json, or download it again."
        ) from None


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is missing
        return False


def _special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """The text of each special token, by role. A checkpoint saves it as a string, or as an object's "content"."""
    tokens = {}
    for stem in "special_tokens_map", "tokenizer_config":
        for role, token in checkpoint.read(stem, dict[str, Any], optional=True).items():
            text = token.get("content") if isinstance(token, dict) else token
            if role.endswith("_token") and isinstance(text, str):
                tokens[role] = text
    return tokens


def _template_sources(checkpoint: Checkpoint, config: _Config) -> dict[str, str]:
    """The chat templates by name. Those in files of their own come before those in a config."""
    paths = {name: checkpoint.file(file) for name, file in _TEMPLATE_FILES.items()}
    sources = {name: _read_text(path) for name, path in paths.items() if path.exists()}
    if "default" in sources:
        return sources
    # A multimodal checkpoint keeps its template in chat_template.json.
    template = config.chat_template or checkpoint.read("chat_template", _Config, optional=True).chat_template
    if isinstance(template, list):
        return {named.name: named.template for named in template} | sources
    return {"default": template or ""} | sources


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(why_unreadable(path, error)) from None
