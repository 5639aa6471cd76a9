"""Reads a text model's tokenizer and chat template from its checkpoint.

tokenizer.json is the authority. The class that tokenizer_config.json names is ignored, because transformers' classes
rebuild parts of the tokenizer, in ways that differ between its versions.
"""

from pathlib import Path
from typing import Any

import attrs
from tokenizers import AddedToken, Tokenizer

from omnirun.errors import ConfigError
from omnirun.models.checkpoint import Checkpoint
from omnirun.models.text.chat_template import ChatTemplate
from omnirun.models.weights import REPAIR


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
    try:
        tokenizer = _load(folder)
        template = _template_source(checkpoint, folder, config)
    except ConfigError:
        raise
    except Exception as error:  # the tokenizers library raises Exception itself
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"the tokenizer in {folder} cannot be read ({reason}). {REPAIR}") from None
    tokenizer.no_truncation()  # a fine-tune's tokenizer is often saved with the settings of its training
    tokenizer.no_padding()
    # Some checkpoints list their newest tokens only in the config.
    for token_id, token in sorted(config.added_tokens_decoder.items()):
        if tokenizer.id_to_token(token_id) is None:
            tokenizer.add_tokens([AddedToken(**attrs.asdict(token))])
    return TokenizerFiles(
        tokenizer=tokenizer,
        special_tokens=special_tokens,
        chat_template=ChatTemplate(template, special_tokens) if template else None,
    )


def _load(folder: Path) -> Tokenizer:
    if (folder / "tokenizer.json").exists():
        return Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8-sig"))
    from transformers import AutoTokenizer  # it converts the older formats

    converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return converted.backend_tokenizer


def _special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """Each is saved as its text, or as an object whose content is that."""
    tokens = {}
    for stem in "special_tokens_map", "tokenizer_config":
        for role, token in checkpoint.read(stem, dict[str, Any], optional=True).items():
            text = token.get("content") if isinstance(token, dict) else token
            if role.endswith("_token") and isinstance(text, str):
                tokens[role] = text
    return tokens


def _template_source(checkpoint: Checkpoint, folder: Path, config: _Config) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    # A multimodal checkpoint keeps it in a JSON file of its own.
    template = config.chat_template or checkpoint.read("chat_template", _Config, optional=True).chat_template
    if isinstance(template, list):
        return next((named.template for named in template if named.name == "default"), None)
    return template
