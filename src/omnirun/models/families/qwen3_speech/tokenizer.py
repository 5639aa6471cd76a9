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

# Takes more text, and whether it is the last. Returns the tokens that have become certain.
TextFeed = Callable[[str, bool], list[int]]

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
    """A talker's tokenizer. A preset with random weights has no files, and gets one token for each byte."""

    def __init__(self, checkpoint: Checkpoint, *, optional: bool = False) -> None:
        """With `optional`, a checkpoint may lack the tokenizer's files. Its requests then cannot give text."""
        self._bpe: Tokenizer | None = None
        self._controls = {"<|im_start|>": 256, "<|im_end|>": 257, "assistant": 258}
        self._missing = False
        folder = checkpoint.tokenizer_folder
        if folder is None:
            return
        if optional and not any((folder / name).exists() for name in ("vocab.json", "tokenizer.json")):
            self._missing = True
            return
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
        """Tokenize a user's text. Anything in it that looks like a control token stays plain text."""
        if self._missing:
            raise RequestError("this checkpoint has no tokenizer files. Add them, or give token_ids.")
        return encode_bytes(text) if self._bpe is None else self._bpe.encode(text).ids

    def stream(self) -> TextFeed:
        """A tokenizer for text that arrives in parts. Its results add up to what `text` gives for the whole."""
        if self._bpe is None:
            return lambda text, last: self.text(text)
        tokens, longest_token = self._sorted_vocabulary
        return TokenStream(self._bpe, tokens, longest_token).feed

    @functools.cached_property
    def _sorted_vocabulary(self) -> tuple[list[str], int]:
        tokens = sorted(self._bpe.get_vocab()) if self._bpe else []
        return tokens, max(map(len, tokens))

    def template(self, template: str) -> list[int]:
        """Tokenize one of omnirun's own strings, recognizing control tokens. Never pass it a user's text."""
        if self._missing:
            return []
        longest_first = sorted(self._controls, key=len, reverse=True)
        pattern = "|".join(map(re.escape, longest_first)) or "(?!)"  # without control tokens, match nothing
        token_ids = []
        for piece in re.split(f"({pattern})", template):
            if piece in self._controls:
                token_ids.append(self._controls[piece])
            else:
                token_ids += self.text(piece)
        return token_ids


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
