"""Qwen2's byte-level BPE, built so that a user's text can never become a control token."""

import functools
import re
from collections.abc import Callable

import attrs
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from omnirun.errors import ConfigError
from omnirun.models.byte_tokenizer import encode_bytes
from omnirun.models.checkpoint import Checkpoint
from omnirun.models.qwen3_tts.token_stream import TokenStream
from omnirun.models.weights import REPAIR

TextFeed = Callable[[str, bool], list[int]]  # more text, and whether it is the last, to the tokens that are now certain

_QWEN2_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@attrs.frozen
class _AddedToken:
    content: str


@attrs.frozen
class _TokenizerSpec:
    added_tokens_decoder: dict[int, _AddedToken]


class SpeechTokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._bpe: Tokenizer | None = None
        self._controls = {"<|im_start|>": 256, "<|im_end|>": 257, "assistant": 258}
        if (folder := checkpoint.folder) is not None:
            added = checkpoint.read("tokenizer_config", _TokenizerSpec).added_tokens_decoder
            self._controls = {token.content: token_id for token_id, token in added.items()}
            try:
                self._bpe = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
            except Exception as error:  # the tokenizers library raises Exception itself
                raise ConfigError(f"vocab.json and merges.txt in {folder} cannot be read ({error}). {REPAIR}") from None
            self._bpe.normalizer = normalizers.NFC()
            self._bpe.pre_tokenizer = pre_tokenizers.Sequence(
                [
                    pre_tokenizers.Split(Regex(_QWEN2_PIECES), "isolated"),
                    pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
                ]
            )

    def text(self, text: str) -> list[int]:
        return encode_bytes(text) if self._bpe is None else self._bpe.encode(text).ids

    def stream(self) -> TextFeed:
        """Gives, over all its calls, what `text` gives for the pieces joined."""
        if self._bpe is None:
            return lambda text, last: encode_bytes(text)
        return TokenStream(self._bpe, *self._sorted_vocabulary).feed

    @functools.cached_property
    def _sorted_vocabulary(self) -> tuple[list[str], int]:
        tokens = sorted(self._bpe.get_vocab()) if self._bpe else []
        return tokens, max(map(len, tokens))

    def template(self, template: str) -> list[int]:
        """For omnirun's own strings only: control tokens are recognized, the longest first."""
        controls = "|".join(map(re.escape, sorted(self._controls, key=len, reverse=True)))
        return [
            token_id
            for piece in re.split(f"({controls})", template)
            for token_id in ([self._controls[piece]] if piece in self._controls else self.text(piece))
        ]
