"""Checks a chat's messages, and brings them from OpenAI's form into the one that chat templates expect."""

from typing import Any

import msgspec

from omnirun.errors import RequestError

Message = dict[str, Any]


def for_template(message: Message) -> Message:
    """A copy in which the content is a string, and each call's arguments are an object. Raises RequestError."""
    message = dict(message)
    # Templates take a message that has the key at all for a call.
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise RequestError("a message's tool_calls must be a list of {id, type, function: {name, arguments}}.")
        message["tool_calls"] = [_call_for_template(call) for call in calls]
        if message.get("content") is None:
            message["content"] = ""
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise RequestError("each of the messages needs a role and a content, both strings.")
    return message


def _call_for_template(call: dict[str, Any]) -> dict[str, Any]:
    match call:
        case {"function": {"arguments": str(text)} as function}:
            try:
                arguments = msgspec.json.decode(text or "{}", type=dict[str, Any])
            except (msgspec.DecodeError, RecursionError) as error:
                raise RequestError(f"the arguments in a message's tool_calls must be a JSON object: {error}") from None
            return {**call, "function": {**function, "arguments": arguments}}
    return call
