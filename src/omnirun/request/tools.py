"""The tools that a request offers a text model, and the formats in which models call them."""

from typing import Annotated, Any, Literal, NamedTuple

import attrs
import msgspec
from msgspec import Meta

from omnirun.errors import RequestError
from omnirun.request.request import Request
from omnirun.system.checking import conform, unknown

Schema = dict[str, Any]


class CallFormat(NamedTuple):
    """How a model writes a call: a JSON object with the tool's name and its arguments, between two marks.

    Where there is a closer, the call may also have a tag for each argument instead, as Qwen3-Coder's and GLM's do.
    """

    opener: str
    closer: str
    arguments_key: str
    is_list: bool = False  # one opener is followed by a JSON list of all the calls

    @property
    def is_bare(self) -> bool:
        """Whether a call may lack its opener, as long as it begins the answer."""
        return not self.closer and not self.is_list


QWEN_CALLS = CallFormat("<tool_call>", "</tool_call>", "arguments")
LLAMA_CALLS = CallFormat("<|python_tag|>", "", "parameters")
MISTRAL_CALLS = CallFormat("[TOOL_CALLS]", "", "arguments", is_list=True)


@attrs.frozen(kw_only=True)
class ToolUse:
    """The calls that an answer may hold."""

    format: CallFormat
    schemas: dict[str, Schema] = attrs.field(repr=False)  # of each tool's arguments, by its name
    required: bool  # the answer is nothing but calls
    parallel: bool  # it may go on after its first call


class _Function(msgspec.Struct):
    name: Annotated[str, Meta(min_length=1, max_length=1000)]
    parameters: Schema | None = None


class _Tool(msgspec.Struct):
    """An entry of `tools`, or a `tool_choice` that names one."""

    function: _Function
    type: Literal["function"] = "function"


def tool_use(request: Request, call_format: CallFormat | None) -> ToolUse | None:
    """Check the request's tools. `call_format` is the model's own, if it has one. Raises RequestError.

    Returns None if the answer is only text.
    """
    choice = request.tool_choice or "auto"
    try:
        tools: list[_Tool] = conform("tools", request.tools or [], list[_Tool])
        named = conform("tool_choice", choice, _Tool).function.name if isinstance(choice, dict) else None
    except ValueError as error:
        raise RequestError(str(error)) from None
    schemas = {tool.function.name: _arguments_schema(tool.function.parameters) for tool in tools}
    required = choice not in ("auto", "none")
    if required and not schemas:
        raise RequestError("tool_choice asks for a call, and there are no tools. Add them.")
    if named is not None:
        if named not in schemas:
            raise RequestError(f"tool_choice: {unknown('tool', named, schemas)}")
        schemas = {named: schemas[named]}
    if choice == "none" or not schemas or not (call_format or required):
        return None
    parallel = named is None and request.parallel_tool_calls is not False
    return ToolUse(format=call_format or LLAMA_CALLS, schemas=schemas, required=required, parallel=parallel)


def _arguments_schema(parameters: Schema | None) -> Schema:
    """A function takes only the arguments that it lists, though a JSON schema allows others unless it says so."""
    schema = {"type": "object", **(parameters or {"properties": {}})}
    if "properties" in schema and schema.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"}):
        schema.setdefault("additionalProperties", False)
    return schema
