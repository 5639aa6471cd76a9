"""Checks a chat's messages, and rewrites them for chat templates. No function here changes the message it is given."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable
from typing import Any

import msgspec

from omnirun.errors import RequestError
from omnirun.request.tools import CallFormat

Message = dict[str, Any]
Call = dict[str, Any]

NO_PICTURES = "images and video are not supported. Give text or audio."
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def normalized(given: Message) -> Message:
    """The message in the one form that the other functions take. Raises RequestError.

    It has no null values, and its content is a string or a list of text parts. Its reasoning has both of the names that
    templates read. A call's arguments are an object, unless the model wrote something else.
    """
    message = {key: value for key, value in given.items() if value is not None}
    # Templates take a message that has the key at all for a call.
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise RequestError("a message's tool_calls must be a list of {id, type, function: {name, arguments}}.")
        message["tool_calls"] = [_with_function(call, _with_parsed_arguments) for call in calls]
        message.setdefault("content", "")
    if reasonings := [message[key] for key in _REASONING_KEYS if key in message]:
        message = {"thinking": reasonings[0], **message, "reasoning_content": reasonings[0]}
        message.setdefault("content", "")
    if not isinstance(message.get("role"), str) or not isinstance(message.get("content"), str | list):
        raise RequestError(
            "each of the messages needs a role and a content. For an earlier spoken answer, give its transcript."
        )
    if isinstance(message["content"], list):
        message["content"] = [text_part(part) for part in message["content"]] or ""
    return message


def text_part(part: object) -> dict[str, str]:
    """A part of a message's content, without any other keys. Raises RequestError unless it is text."""
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": str(kind)} if kind.startswith(("image", "video")):
            raise RequestError(f"{kind}: {NO_PICTURES}")
    raise RequestError('a part of a message must be {"type": "text", "text": ...} for this model.')


def _with_parsed_arguments(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return {**function, "arguments": msgspec.json.decode(arguments or "{}", type=dict[str, Any])}
    return function


def text_of(message: Message) -> str:
    """Each part of the content is a line of its own."""
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def as_string(message: Message) -> Message:
    return {**message, "content": text_of(message)}


def as_parts(message: Message) -> Message:
    content = message["content"]
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def with_beginning(message: Message, paragraph: str) -> Message:
    content = message["content"]
    if isinstance(content, str):
        return {**message, "content": f"{paragraph}\n\n{content}"}
    first, *later = content
    return {**message, "content": [{**first, "text": f"{paragraph}\n\n{first['text']}"}, *later]}


def with_ending(message: Message, ending: str) -> Message:
    content = message["content"]
    if isinstance(content, str):
        return {**message, "content": content + ending}
    *earlier, last = content
    return {**message, "content": [*earlier, {**last, "text": last["text"] + ending}]}


def saying_only(message: Message, text: str) -> Message:
    """A message of the same shape, in which `text` is both the content and the name of each call."""
    replaced = {**message, "content": text}
    if isinstance(message["content"], list):
        replaced = as_parts(replaced)
    return _with_calls(replaced, lambda call: _with_function(call, lambda function: {**function, "name": text}))


def with_calls_as_text(message: Message, call_format: CallFormat) -> Message:
    """For a template that does not read `tool_calls`: they follow the content, as the model would write them."""
    if "tool_calls" not in message:
        return message
    lines = [text_of(message)]
    for function in map(_function_of, message["tool_calls"]):
        fields = {"name": function.get("name"), call_format.arguments_key: function.get("arguments", {})}
        body = json.dumps(fields, ensure_ascii=False)
        lines.append(f"{call_format.opener}\n{body}\n{call_format.closer}" if call_format.closer else body)
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, lines))}


def with_short_ids(message: Message) -> Message:
    """Mistral's templates take only ids of nine letters or digits. A call and its result get the same one."""

    def shortened(fields: dict[str, Any], key: str) -> dict[str, Any]:
        given = fields.get(key)
        if not isinstance(given, str) or _SHORT_ID.fullmatch(given):
            return fields
        return {**fields, key: hashlib.sha256(given.encode()).hexdigest()[:9]}

    return _with_calls(shortened(message, "tool_call_id"), lambda call: shortened(call, "id"))


def with_object_arguments(message: Message) -> Message:
    """For a template that loops over a call's arguments: those that are still a string become one named argument."""

    def wrapped(function: dict[str, Any]) -> dict[str, Any]:
        arguments = function.get("arguments")
        return {**function, "arguments": {"arguments": arguments}} if isinstance(arguments, str) else function

    return _with_calls(message, lambda call: _with_function(call, wrapped))


def _with_calls(message: Message, change: Callable[[Call], Call]) -> Message:
    if "tool_calls" not in message:
        return message
    return {**message, "tool_calls": [change(call) for call in message["tool_calls"]]}


def _function_of(call: Call) -> dict[str, Any]:
    """Many templates also take a call that has its name and its arguments at the top level."""
    function = call.get("function")
    return function if isinstance(function, dict) else call


def _with_function(call: Call, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Call:
    function = _function_of(call)
    return change(call) if function is call else {**call, "function": change(function)}
