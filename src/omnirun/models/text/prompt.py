"""Turns a request into a text model's prompt."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from omnirun.errors import RequestError
from omnirun.models.api import PromptFeed
from omnirun.models.text.vocabulary import Vocabulary
from omnirun.request.prepared import Prompt
from omnirun.request.request import TALKER_FIELDS, Request

DEFAULT_MAX_TOKENS = 512
NO_PICTURES = "images and video are not supported. Give text or audio."
_ANSWER = "<the answer so far>"


@attrs.frozen
class TextPrompter:
    """A text model's Prompter. It applies the chat template, unless the request is raw or gives token ids."""

    vocabulary: Vocabulary | None
    vocab_size: int

    ignored_fields = frozenset({*TALKER_FIELDS, "talker"})

    def __call__(self, request: Request, *, continues: bool = False) -> Prompt:
        """A prompt that `continues` is a later turn of an open request, and follows the model's answer."""
        token_ids = request.token_ids or self._encode(request, continues)
        if not token_ids:
            raise RequestError("the text is empty once tokenized. Give some words.")
        if max(token_ids) >= self.vocab_size:
            raise RequestError(f"the prompt holds an id beyond the vocabulary. Use ids below {self.vocab_size}.")
        rows = np.array(token_ids, dtype=np.int32)[:, None]
        is_chat = not request.token_ids and not self._is_raw(request)
        return Prompt(rows=rows, length=len(rows), max_tokens=DEFAULT_MAX_TOKENS, continues=continues, is_chat=is_chat)

    def default_max_tokens(self, length: int) -> int:
        return DEFAULT_MAX_TOKENS

    def open(self) -> PromptFeed:
        def feed(request: Request, *, started: bool, last: bool) -> Prompt | None:
            given = request.text or request.messages or request.token_ids or request.audio is not None
            return self(request, continues=started) if given else None

        return feed

    def _is_raw(self, request: Request) -> bool:
        has_template = self.vocabulary is not None and self.vocabulary.render_chat is not None
        return request.text is not None and (bool(request.raw) or not has_template)

    def _encode(self, request: Request, continues: bool) -> list[int]:
        if (vocabulary := self.vocabulary) is None:
            raise RequestError("this checkpoint has no tokenizer files. Add them, or give token_ids.")
        render = vocabulary.render_chat
        if request.text is not None and self._is_raw(request):
            return (vocabulary.encode_plain if continues else vocabulary.encode)(request.text)
        if render is None:
            raise RequestError("this checkpoint has no chat template. Give text instead of messages.")
        messages = request.messages or [{"role": "user", "content": request.text}]
        if not all(isinstance(message.get(key), str) for message in messages for key in ("role", "content")):
            raise RequestError("each of the messages needs a role and a content, both strings.")
        return vocabulary.encode_plain(_after_an_answer(render, messages) if continues else render(messages))


def _after_an_answer(render: Callable[[list[dict[str, Any]]], str], messages: list[dict[str, Any]]) -> str:
    """What the template writes from the end of the assistant's text on: the close of its turn, then `messages`."""
    chat = render([{"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER}, *messages])
    return chat.partition(_ANSWER)[2]
