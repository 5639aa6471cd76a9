"""Parses what a model writes between a call's marks: JSON, or a tag for each argument."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from omnirun.request.result import FunctionCall
from omnirun.request.tools import Schema

Parsed = tuple[list[FunctionCall], int]  # the calls, and where their text ends

_JSON = json.JSONDecoder()
_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


class _Call(msgspec.Struct):
    """The arguments stay as the model wrote them, under either name."""

    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


class _Tags(NamedTuple):
    head: re.Pattern[str]  # its group is the tool's name
    argument: re.Pattern[str]  # its groups are the name and the value
    tail: re.Pattern[str]


# A value may hold its own closing tag, unless the next argument or the end of the call follows that.
_QWEN_CODER = _Tags(
    head=re.compile(r"<function=([^>\n]+)>"),
    argument=re.compile(
        r"\s*<parameter=([^>\n]+)>\n?((?:(?!\n<parameter=).)*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))",
        re.DOTALL,
    ),
    tail=re.compile(r"\s*</function>"),
)
_GLM = _Tags(
    head=re.compile(r"([^\s<]+)"),
    argument=re.compile(
        r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))", re.DOTALL
    ),
    tail=re.compile(r"(?=\s*</tool_call>)"),
)


def parse_json(text: str, start: int, *, is_list: bool) -> Parsed | None:
    """None unless a whole call begins at `start`, or a whole list of them."""
    try:
        _, end = _JSON.raw_decode(text, start)
        source = text[start:end]
        calls = msgspec.json.decode(source if is_list else f"[{source}]", type=list[_Call])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    functions = [
        FunctionCall(name=x.name, arguments=bytes(x.arguments or x.parameters).decode() or "{}") for x in calls
    ]
    are_objects = all(function["arguments"].startswith("{") for function in functions)
    return (functions, end) if functions and are_objects else None


def parse_tags(text: str, start: int, schemas: Mapping[str, Schema]) -> Parsed | None:
    """None unless a whole call begins at `start`. The tool's schema tells the number 7 from the string "7"."""
    tags = _QWEN_CODER if text.startswith("<", start) else _GLM
    head = tags.head.match(text, start)
    if not head:
        return None
    values = {}
    end = head.end()
    while argument := tags.argument.match(text, end):
        values[argument[1]] = argument[2]
        end = argument.end()
    tail = tags.tail.match(text, end)
    if not tail:
        return None
    schema = schemas.get(head[1], {})
    arguments = {name: _typed(value, _argument_types(schema, name)) for name, value in values.items()}
    return [FunctionCall(name=head[1], arguments=json.dumps(arguments, ensure_ascii=False))], tail.end()


def _typed(text: str, types: set[str]) -> object:
    """The value that an argument's text spells, or else the text itself."""
    if types == {"string"}:
        return text
    try:
        value = _literal(text)
    except (ValueError, SyntaxError, TypeError, OverflowError, MemoryError, RecursionError):
        return text
    kind = _json_type(value)
    is_text = kind == "string" or ("string" in types and kind not in types)
    return text if is_text else value


def _literal(text: str) -> object:
    """Templates write earlier values either as JSON or as Python does, such as True, and models follow them."""
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text)
    as_json = json.dumps(ast.literal_eval(text.strip()), ensure_ascii=False, allow_nan=False)
    return json.loads(as_json.encode().decode())  # encoding refuses a lone surrogate, which no result could hold


def _argument_types(schema: Schema, name: str) -> set[str]:
    """The JSON types that the schema names for an argument. An integer counts as a number."""
    types = set()
    for arguments in _branches(schema, schema):
        properties = arguments.get("properties")
        own = properties.get(name) if isinstance(properties, dict) else None
        for branch in _branches(own, schema):
            types |= {"number" if kind == "integer" else str(kind) for kind in _listed(branch, "type")}
            types |= set(map(_json_type, _listed(branch, "enum")))
            if "const" in branch:
                types.add(_json_type(branch["const"]))
    return types


def _branches(schema: object, root: Schema) -> list[Schema]:
    """A schema, and all that it refers to or combines. It is as the user wrote it, so it may be malformed or cyclic."""
    found: dict[int, Schema] = {}
    pending = [schema]
    while pending:
        branch = pending.pop()
        if not isinstance(branch, dict) or id(branch) in found:
            continue
        found[id(branch)] = branch
        pending += [member for key in ("anyOf", "oneOf", "allOf") for member in _listed(branch, key)]
        if "$ref" in branch:
            target: object = root
            for key in str(branch["$ref"]).split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            pending.append(target)
    return list(found.values())


def _listed(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]


def _json_type(value: object) -> str:
    return _JSON_TYPES.get(type(value), "null")
