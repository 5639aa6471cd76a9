"""Renders a checkpoint's chat template as transformers does, without the seconds that importing it would take."""

import functools
import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from omnirun.errors import RequestError
from omnirun.request.tools import LLAMA_CALLS, QWEN_CALLS, CallFormat

# Each of these names stands for something that another request field decides, or that none can change.
_RESERVED = frozenset({"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"})
_END = "OMNIRUN_END_OF_TEXT"


class ChatTemplate:
    """Calling it gives the chat's text, up to where the assistant's answer begins. Raises RequestError."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], tool_source: str | None = None) -> None:
        """`tool_source` is for chats that have tools, if the checkpoint keeps another template for those."""
        self._source = source
        self._tool_source = tool_source or source
        self._special_tokens = special_tokens
        # Compiled on first use, so that a model with a broken template can still run raw prompts.
        self._compile = functools.cache(lambda source: _environment().from_string(source))
        self.reads_tools = "tools" in self._tool_source
        self.call_format = _call_format(self._tool_source) if self.reads_tools else None

    def __call__(
        self,
        messages: list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> str:
        """With `continue_final_message`, the text ends where the last message's content does."""
        variables = variables or {}
        if reserved := variables.keys() & _RESERVED:
            raise RequestError(
                f"chat_template_kwargs cannot set {min(reserved)}. "
                "Use the request's own messages, tools and continue_final_message."
            )
        if continue_final_message:
            *earlier, final = messages
            messages = [*earlier, {**final, "content": f"{final['content']}{_END} "}]
        context = {"documents": None, **self._special_tokens, **variables}
        context |= {"messages": messages, "tools": tools, "add_generation_prompt": not continue_final_message}
        try:
            text: str = self._compile(self._tool_source if tools else self._source).render(context)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the model's chat template refused the messages: {error}") from None
        return _before_end(text) if continue_final_message else text


def _before_end(text: str) -> str:
    before, end, after = text.rpartition(_END)
    if not end:
        raise RequestError("the model's chat template leaves out the final message, so it cannot be continued.")
    # A template that trimmed the space after the mark would have trimmed the message's own as well.
    return before if after.startswith(" ") else before.rstrip()


def _call_format(source: str) -> CallFormat | None:
    """A template spells out the format of calls, both to instruct the model and to write earlier ones."""
    if QWEN_CALLS.opener in source:
        return QWEN_CALLS
    if LLAMA_CALLS.opener in source or re.search(r'"parameters\\?":', source):
        return LLAMA_CALLS
    return None


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training, and adds nothing to the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Scope:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _environment() -> jinja2.Environment:
    extensions = [_GenerationTag, jinja2.ext.loopcontrols]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own `tojson` filter, which would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
