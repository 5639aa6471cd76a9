"""Turns a request into a text model's prompt."""

import attrs
import numpy as np

from omnirun.errors import RequestError
from omnirun.models.api import PromptFeed
from omnirun.models.text.chat_template import ChatTemplate
from omnirun.models.text.messages import Message, normalized, text_of
from omnirun.models.text.vocabulary import Vocabulary
from omnirun.request.marks import THINK_START, ends_in_reasoning
from omnirun.request.prepared import Prompt
from omnirun.request.request import TALKER_FIELDS, Request

DEFAULT_MAX_TOKENS = 512
_ANSWER = "<the answer so far>"


@attrs.frozen
class TextPrompter:
    """A text model's Prompter. It applies the chat template, unless the request is raw or gives token ids."""

    vocabulary: Vocabulary | None
    vocab_size: int

    ignored_fields = frozenset({*TALKER_FIELDS, "talker"})

    def __call__(self, request: Request, *, continues: bool = False) -> Prompt:
        """A prompt that `continues` is a later turn of an open request, and follows the model's answer."""
        if request.token_ids:
            return self._prompt(request.token_ids, continues)
        if (vocabulary := self.vocabulary) is None:
            raise RequestError("this checkpoint has no tokenizer files. Add them, or give token_ids.")
        template = vocabulary.render_chat
        if request.text is not None and (request.raw or template is None):
            encode = vocabulary.encode_plain if continues else vocabulary.encode
            return self._prompt(encode(request.text), continues)
        if template is None:
            raise RequestError("this checkpoint has no chat template. Give text instead of messages.")

        messages = request.messages or [{"role": "user", "content": request.text}]
        chat = _render(template, request, messages, continues)
        if request.continue_final_message:
            opens_reasoning = ends_in_reasoning(text_of(normalized(messages[-1])))
        else:
            opens_reasoning = chat.rstrip().endswith(THINK_START)
        prompt = self._prompt(vocabulary.encode_plain(chat), continues)
        is_chat = not request.continue_final_message
        return attrs.evolve(prompt, may_fill_room=True, is_chat=is_chat, opens_reasoning=opens_reasoning)

    def default_max_tokens(self, length: int) -> int:
        return DEFAULT_MAX_TOKENS

    def open(self) -> PromptFeed:
        def feed(request: Request, *, started: bool, last: bool) -> Prompt | None:
            if not (request.text or request.messages or request.token_ids or request.audio is not None):
                return None
            # Only the first turn can show the tools, so it does even if it may not call them.
            prompt = self(attrs.evolve(request, tool_choice=None), continues=started)
            # An answer that filled the room would leave none for the turns after it.
            return attrs.evolve(prompt, may_fill_room=False)

        return feed

    def _prompt(self, token_ids: list[int], continues: bool) -> Prompt:
        if not token_ids:
            raise RequestError("the text is empty once tokenized. Give some words.")
        if max(token_ids) >= self.vocab_size:
            raise RequestError(f"the prompt holds an id beyond the vocabulary. Use ids below {self.vocab_size}.")
        rows = np.array(token_ids, dtype=np.int32)[:, None]
        return Prompt(rows=rows, length=len(rows), max_tokens=DEFAULT_MAX_TOKENS, continues=continues)


def _render(template: ChatTemplate, request: Request, messages: list[Message], continues: bool) -> str:
    """A prompt that `continues` is what follows the assistant's text: the close of its turn, then `messages`."""
    earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER}] if continues else []
    chat = template(
        [*earlier, *messages],
        tools=None if request.tool_choice == "none" else request.tools or None,
        variables=request.chat_template_kwargs,
        continue_final_message=bool(request.continue_final_message),
    )
    return chat.partition(_ANSWER)[2] if continues else chat
