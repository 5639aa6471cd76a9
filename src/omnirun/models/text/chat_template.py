"""Turns messages into a chat's text. Those of every interface come here, to be fitted to the checkpoint's template."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

import jinja2

from omnirun.errors import RequestError
from omnirun.models.text.call_syntax import parse_json, parse_tags
from omnirun.models.text.messages import (
    Message,
    as_parts,
    as_string,
    normalized,
    saying_only,
    text_of,
    with_beginning,
    with_calls_as_text,
    with_ending,
    with_object_arguments,
    with_short_ids,
)
from omnirun.models.text.template_sandbox import compile_template
from omnirun.request.tools import LLAMA_CALLS, MISTRAL_CALLS, QWEN_CALLS, CallFormat

# Each of these names stands for something that another request field decides, or that none can change.
_RESERVED = frozenset({"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"})
_END = "OMNIRUN_END_OF_TEXT"
# A mark stands in for a message's text, to show whether a template writes it. Usual filters leave it unchanged.
_MARK = "@@{}@@"
_MARKS = re.compile(r"@@(\d{1,9})@@")
# A made-up tool and a call of it, which show what a template does with tools.
_TRIAL_ARGUMENTS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
_TRIAL_TOOL = {
    "type": "function",
    "function": {"name": _MARK.format(0), "description": _MARK.format(0), "parameters": _TRIAL_ARGUMENTS},
}
_TRIAL_CALL = {
    "id": "123456789",
    "type": "function",
    "function": {"name": _MARK.format(0), "arguments": {"city": "Oslo"}},
}
_TRIAL_QUESTION = {"role": "user", "content": "Is it raining?"}


class ChatTemplate:
    """Calling it gives the chat's text, up to where the assistant's answer begins. Raises RequestError."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], tool_source: str | None = None) -> None:
        """`tool_source` is for chats that have tools, if the checkpoint keeps another template for those."""
        tool_source = tool_source or source
        self.call_format = _call_format(tool_source) if "tools" in tool_source else None
        self._sources = source, tool_source
        self._plain = _Template(source, special_tokens, self.call_format)
        self._with_tools = _Template(tool_source, special_tokens, self.call_format)

    def names(self, variable: str) -> bool:
        """Whether a variable could have any effect."""
        return any(variable in source for source in self._sources)

    def refuse_unforced_calls(self) -> None:
        """Raises RequestError unless the model can be left to call tools in its own way, without a grammar."""
        if not self._with_tools.shows_tools:
            raise RequestError(
                "this model's chat template has no tools. Remove tools, or set tool_choice to force a call."
            )
        if not (self.call_format and self._with_tools.writes_readable_calls):
            raise RequestError(
                "this model calls tools in a format that omnirun cannot read, so a call would arrive as text. Set "
                'tool_choice to "required" or to a function, which forces a call in JSON, or to "none" for an answer.'
            )

    def __call__(
        self,
        messages: list[Message],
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
        template = self._with_tools if tools else self._plain
        messages = [template.fitted(normalized(message)) for message in messages]
        if tools and not template.shows_tools:
            listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            messages[0] = with_beginning(messages[0], f"You can call these tools:\n{listing}")
        if continue_final_message:
            messages[-1] = with_ending(messages[-1], f"{_END} ")
        context = {**variables, "tools": tools, "add_generation_prompt": not continue_final_message}
        text = template.render_all(messages, context)
        return _before_end(text) if continue_final_message else text


class _Template:
    """One template, and the form in which it takes messages."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], call_format: CallFormat | None) -> None:
        self._source = source
        self._defaults = {"documents": None, "tools": None, "add_generation_prompt": True, **special_tokens}
        self._call_format = call_format or LLAMA_CALLS
        self._knows_developer = bool(re.search(r"""["']developer["']""", source))
        self._reads_calls = "tool_calls" in source

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        """It is compiled on first use, so that a model with a broken template can still run raw prompts."""
        return compile_template(self._source)

    @functools.cached_property
    def _reads_strings(self) -> bool:
        return self._shown_marks([{"role": "user", "content": _MARK.format(0)}], {}) == {0}

    @functools.cached_property
    def _reads_parts(self) -> bool:
        """A template that expects a string may print the whole list, which the second mark gives away."""
        part = {"type": "text", "text": _MARK.format(0), "unread": _MARK.format(1)}
        return self._shown_marks([{"role": "user", "content": [part]}], {}) == {0}

    @functools.cached_property
    def shows_tools(self) -> bool:
        """Whether it writes the tools into the prompt. One that names them and refuses the trial is trusted to."""
        if "tools" not in self._source:
            return False
        messages = [self.fitted({"role": "system", "content": "Be brief."}), self.fitted(_TRIAL_QUESTION)]
        return self._shown_marks(messages, {"tools": [_TRIAL_TOOL]}) != set()

    @functools.cached_property
    def writes_readable_calls(self) -> bool:
        """Whether it writes an earlier call, and so the model a new one, in the format that its source suggests.

        One that writes no calls, or refuses the trial, is trusted.
        """

        def ending_with(answer: Message) -> str:
            messages = [self.fitted(_TRIAL_QUESTION), self.fitted({"role": "assistant", **answer})]
            return self._render(messages, {"tools": [_TRIAL_TOOL], "add_generation_prompt": False})

        if not self._reads_calls:
            return True
        try:
            called = ending_with({"content": "", "tool_calls": [_TRIAL_CALL]})
            answered = ending_with({"content": "No."})
        except RequestError:
            return True
        before_answer = answered.rpartition("No.")[0]
        body = called.removeprefix(before_answer).rpartition(self._call_format.opener)[2].lstrip()
        if self._call_format.closer and not body.startswith("{"):
            return parse_tags(body, 0, {}) is not None
        return parse_json(body, 0, is_list=self._call_format.is_list) is not None

    def fitted(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._knows_developer:
            message = {**message, "role": "system"}
        if not self._reads_calls:
            message = with_calls_as_text(message, self._call_format)
        if self._reads_parts and not self._reads_strings:
            return as_parts(message)
        # Templates that take either form often read only the first part of a message that is not the user's.
        return message if self._reads_parts and message["role"] == "user" else as_string(message)

    def render_all(self, messages: list[Message], context: Mapping[str, Any]) -> str:
        """Render the messages, and check that the template leaves none of them out.

        Some templates refuse calls that a client can only send back as it got them, and some lose the system prompt.
        Those are repaired if need be.
        """
        repairs = [with_object_arguments, with_short_ids]
        while True:
            try:
                text = self._render(messages, context)
                break
            except RequestError:
                if not repairs:
                    raise
                repair = repairs.pop()
                messages = [repair(message) for message in messages]
        dropped = self._first_dropped(messages, context)
        if dropped is None:
            return text
        roles = [message["role"] for message in messages]
        is_system_prompt = dropped == 0 and roles[0] == "system" and roles.count("system") == 1
        if is_system_prompt and "user" in roles:
            return self.render_all(_with_system_in_last_question(messages), context)
        raise RequestError(
            f"the model's chat template leaves out a message whose role is {roles[dropped][:100]!r}, so the "
            "model would never see it. Put its text into a user's message, or remove it."
        )

    def _first_dropped(self, messages: list[Message], context: Mapping[str, Any]) -> int | None:
        """The index of the first message that says something, and that the template does not write."""
        marked = [saying_only(message, _MARK.format(index)) for index, message in enumerate(messages)]
        shown = self._shown_marks(marked, context)
        if shown is None:  # it took the real messages and not these, so it has read their text
            return None
        for index, message in enumerate(messages):
            if index not in shown and ("tool_calls" in message or text_of(message).strip()):
                return index
        return None

    def _shown_marks(self, messages: list[Message], context: Mapping[str, Any]) -> set[int] | None:
        """The numbers of the marks that the template writes, or None if it refuses the messages."""
        try:
            text = self._render(messages, context)
        except RequestError:
            return None
        return set(map(int, _MARKS.findall(text)))

    def _render(self, messages: list[Message], context: Mapping[str, Any]) -> str:
        try:
            return self._compiled.render({**self._defaults, **context, "messages": messages})
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the model's chat template refused the messages: {error}") from None


def _with_system_in_last_question(messages: list[Message]) -> list[Message]:
    """Mistral's templates put the system prompt there themselves, but only if no call or other message follows."""
    system, *others = messages
    last = max(index for index, message in enumerate(others) if message["role"] == "user")
    others[last] = with_beginning(others[last], text_of(system))
    return others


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
    if MISTRAL_CALLS.opener in source:
        return None if "[ARGS]" in source else MISTRAL_CALLS  # Mistral's later models write no list
    if LLAMA_CALLS.opener in source or re.search(r'"parameters\\?":', source):
        return LLAMA_CALLS
    return None
