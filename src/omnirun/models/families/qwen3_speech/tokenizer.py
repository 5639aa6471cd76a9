"""Qwen2's byte-level BPE, built so that a user's text can never become a control token."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from omnirun.errors import ConfigError, RequestError
from omnirun.models.families.qwen3_speech.token_stream import TokenStream
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.loading.weights import REPAIR
from omnirun.models.text.byte_tokenizer import encode_bytes
from omnirun.models.text.tokenizer_files import load_tokenizer

TextFeed = Callable[[str, bool], list[int]]  # more text, and whether it is the last, to the tokens that are now certain

_QWEN2_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@attrs.frozen
class _AddedToken:
    content: str


@attrs.frozen
class _TokenizerSpec:
    added_tokens_decoder: dict[int, _AddedToken] | None = None


class SpeechTokenizer:
    def __init__(self, checkpoint: Checkpoint, *, optional: bool = False) -> None:
        """Without its files, an `optional` one refuses text."""
        self._bpe: Tokenizer | None = None
        self._controls = {"<|im_start|>": 256, "<|im_end|>": 257, "assistant": 258}
        folder, self._missing = checkpoint.folder, False
        if optional and folder and not any((folder / name).exists() for name in ("vocab.json", "tokenizer.json")):
            self._missing = True
        elif folder:
            self._controls = {} if optional else _read_controls(checkpoint, folder)
            self._bpe = Tokenizer(_read_merges(folder))
            self._bpe.normalizer = normalizers.NFC()
            self._bpe.pre_tokenizer = pre_tokenizers.Sequence(
                [
                    pre_tokenizers.Split(Regex(_QWEN2_PIECES), "isolated"),
                    pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
                ]
            )

    def text(self, text: str) -> list[int]:
        if self._missing:
            raise RequestError("this checkpoint has no tokenizer files. Add them, or give token_ids.")
        return encode_bytes(text) if self._bpe is None else self._bpe.encode(text).ids

    def stream(self) -> TextFeed:
        """Gives, over all its calls, what `text` gives for the pieces joined."""
        if self._bpe is None:
            return lambda text, last: self.text(text)
        return TokenStream(self._bpe, *self._sorted_vocabulary).feed

    @functools.cached_property
    def _sorted_vocabulary(self) -> tuple[list[str], int]:
        tokens = sorted(self._bpe.get_vocab()) if self._bpe else []
        return tokens, max(map(len, tokens))

    def template(self, template: str) -> list[int]:
        """For omnirun's own strings only: control tokens are recognized, the longest first."""
        if self._missing:
            return []
        controls = "|".join(map(re.escape, sorted(self._controls, key=len, reverse=True))) or "(?!)"
        return [
            token_id
            for piece in re.split(f"({controls})", template)
            for token_id in ([self._controls[piece]] if piece in self._controls else self.text(piece))
        ]


def _read_controls(checkpoint: Checkpoint, folder: Path) -> dict[str, int]:
    added: Any = checkpoint.read("tokenizer_config", _TokenizerSpec).added_tokens_decoder
    if added is None and (folder / "tokenizer.json").exists():  # transformers 5 lists them only there
        added = load_tokenizer(folder).get_added_tokens_decoder()
    if added is None:
        raise ConfigError(f"{folder} lists its control tokens in neither tokenizer_config.json nor tokenizer.json.")
    return {token.content: token_id for token_id, token in added.items()}


def _read_merges(folder: Path) -> Any:
    if (folder / "tokenizer.json").exists() and not (folder / "vocab.json").exists():  # saved by transformers 5
        return load_tokenizer(folder).model
    try:
        return models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    except Exception as error:  # the tokenizers library raises Exception itself
        raise ConfigError(f"vocab.json and merges.txt in {folder} cannot be read ({error}). {REPAIR}") from None
