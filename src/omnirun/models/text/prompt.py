"""Turns a request into a text model's prompt."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from omnirun.errors import ConfigError, RequestError
from omnirun.models.byte_tokenizer import decode_bytes, encode_bytes
from omnirun.models.checkpoint import Checkpoint
from omnirun.models.weights import REPAIR
from omnirun.request.prepared import Prompt
from omnirun.request.request import Request

DEFAULT_MAX_TOKENS = 512


@attrs.frozen
class Tokenizer:
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    encode_chat: Callable[[list[dict[str, Any]]], list[int]] | None


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    folder = checkpoint.folder
    if folder is None:
        return Tokenizer(encode_bytes, decode_bytes, None)
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return None
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises Exception itself
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"the tokenizer in {folder} cannot be read ({reason}). {REPAIR}") from None

    def encode_chat(messages: list[dict[str, Any]]) -> list[int]:
        try:
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the model's chat template refused the messages: {error}") from None
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    return Tokenizer(
        encode=lambda text: tokenizer.encode(text, verbose=False),
        decode=lambda token_ids: tokenizer.decode(token_ids, skip_special_tokens=True),
        encode_chat=encode_chat if tokenizer.chat_template else None,
    )


@attrs.frozen
class TextPrompter:
    tokenizer: Tokenizer | None
    vocab_size: int

    ignored_fields = frozenset({"mtp", "voice", "language", "instructions", "text_layout", "audio_format"})

    def __call__(self, request: Request) -> Prompt:
        token_ids = request.token_ids or self._encode(request)
        if not token_ids:
            raise RequestError("the text is empty once tokenized. Give some words.")
        if max(token_ids) >= self.vocab_size:
            raise RequestError(f"the prompt holds an id beyond the vocabulary. Use ids below {self.vocab_size}.")
        rows = np.array(token_ids, dtype=np.int32)[:, None]
        return Prompt(rows=rows, length=len(rows), max_tokens=DEFAULT_MAX_TOKENS)

    def _encode(self, request: Request) -> list[int]:
        if self.tokenizer is None:
            raise RequestError("this checkpoint has no tokenizer files. Add them, or give token_ids.")
        chat = self.tokenizer.encode_chat
        if request.text is not None:
            if request.raw or chat is None:
                return self.tokenizer.encode(request.text)
            return chat([{"role": "user", "content": request.text}])
        if chat is None:
            raise RequestError("this checkpoint has no chat template. Give text instead of messages.")
        messages = request.messages or []
        if not all(isinstance(message.get(key), str) for message in messages for key in ("role", "content")):
            raise RequestError("each of the messages needs a role and a content, both strings.")
        return chat(messages)
