"""Errors in OpenAI's format, and the JSON parsing that raises them for a bad request."""

import re
from collections.abc import Iterator, Set
from typing import Any, TypeVar

import msgspec
import numpy as np
from fastapi import Response

from omnirun.errors import PromptTooLongError, RequestError, UnusableFieldError
from omnirun.serve.pacing import then_resting
from omnirun.system.checking import unknown

T = TypeVar("T", bound=msgspec.Struct)

API_NAMES = {"clone": "x_vector_only_mode", "text_layout": "non_streaming_mode"}  # what clients call these fields
_MAX_VALUES = 300_000  # in one JSON document, because msgspec holds the GIL while it decodes them
# The schemas have these fields only to refuse them with a reason, or to accept their defaults.
_NEVER_OFFERED = frozenset({"word_timestamps", "split_granularity", "best_of"})
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ERROR_CODES = {
    401: "invalid_api_key",
    403: "permission_denied",
    404: "not_found",
    405: "method_not_allowed",
    408: "request_timeout",
    409: "conflict",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    503: "service_unavailable",
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class _Error(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorResponse(msgspec.Struct):
    """The body of every error."""

    error: _Error


class ApiError(Exception):
    """An error to report to the client. `status` is its HTTP status, and `param` names the field at fault.

    Clients match on `code`, which by default follows from the status.
    """

    def __init__(self, status: int, message: str, param: str | None = None, *, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code or _ERROR_CODES.get(status, "server_error" if status >= 500 else "invalid_value")
        # The message may quote the client's input, which can be long or invalid Unicode.
        self.message = message[:1000].encode(errors="replace").decode()

    def body(self) -> dict[str, Any]:
        default_type = "server_error" if self.status >= 500 else "invalid_request_error"
        error_type = _ERROR_TYPES.get(self.status, default_type)
        return msgspec.structs.asdict(ErrorResponse(_Error(self.message, error_type, self.param, self.code)))

    def response(self) -> Response:
        headers = _ERROR_HEADERS.get(self.status)
        return Response(msgspec.json.encode(self.body()), self.status, headers, "application/json")


def refusal(error: RequestError) -> ApiError:
    """The error to report for a request that the engine has refused."""
    if isinstance(error, UnusableFieldError):
        name = API_NAMES.get(error.field, error.field)
        return ApiError(400, error.wording.format(name=name), name)
    return ApiError(400, str(error), code="context_length_exceeded" if isinstance(error, PromptTooLongError) else None)


def parse_body(content: bytes, schema: type[T]) -> T:
    """Decodes a body that may be large. Call it in a worker thread."""
    with then_resting():
        fields = json_object(content)
    with then_resting():
        return parse(fields, schema)


def json_object(content: bytes | str) -> dict[str, Any]:
    """Decodes a JSON object and drops its null fields, which clients send for fields that they do not use."""
    if len(content) > _MAX_VALUES and _estimate_value_count(content) > _MAX_VALUES:
        raise ApiError(
            400, f"the JSON is over the limit of {_MAX_VALUES:,} values, counted by its commas and opening brackets."
        )
    try:
        fields = msgspec.json.decode(content, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, f"expected a JSON object in UTF-8: {error}", code="invalid_json") from None
    return {name: value for name, value in fields.items() if value is not None}


def _estimate_value_count(content: bytes | str) -> int:
    """Counts commas and opening brackets, since every value but the outermost follows one.

    NumPy does the counting, because it releases the GIL.
    """
    codes = np.frombuffer(content.encode() if isinstance(content, str) else content, np.uint8)
    return sum(int(np.count_nonzero(codes == mark)) for mark in b",[{")


def parse(fields: dict[str, Any], schema: type[T], refused: Set[str] = frozenset(), *, strict: bool = True) -> T:
    """Converts `fields` to `schema`. Raises ApiError for a field that is unknown, missing or invalid.

    The error does not suggest the `refused` fields. A form holds only strings, so it is not parsed as `strict`.
    """
    for name in fields:
        if name not in schema.__struct_fields__:
            offered = set(schema.__struct_fields__) - _NEVER_OFFERED - refused
            message = unknown("or unsupported field", name[:100], offered)
            raise ApiError(400, message, name[:100], code="unknown_parameter")
    try:
        return msgspec.convert(fields, schema, strict=strict, str_keys=True)
    except msgspec.ValidationError as error:
        # msgspec names the field either as a path, `$.name`, or as "field `name`" at the end of its message.
        named = re.search(r"`\$\.(\w+)|field `(\w+)`$", str(error))
        param = (named[1] or named[2]) if named else None
        message = str(error)
        if invalid := re.fullmatch(r"Invalid enum value (.*) - at `\$\.(.*)`", message):
            path = re.findall(r"[a-z_]+", invalid[2])
            choices = map(str, _choices(msgspec.inspect.type_info(schema), path))
            message = f"{invalid[2]} cannot be {invalid[1][:100]}. Choose from: {', '.join(choices)}."
        raise ApiError(400, message.replace("$.", ""), param, code=_validation_code(message)) from None


def _validation_code(message: str) -> str | None:
    """msgspec has one class of error, so only its wording tells the kinds apart."""
    if message.startswith("Object missing required field"):
        return "missing_required_parameter"
    return "invalid_type" if re.match(r"Expected `[^`]*`, got", message) else None


def _choices(info: msgspec.inspect.Type, path: list[str]) -> Iterator[object]:
    """Yields the values that are allowed in the field at `path`, which leaves out the indexes of lists."""
    match info:
        case msgspec.inspect.LiteralType() if not path:
            yield from info.values
        case msgspec.inspect.UnionType():
            for member in info.types:
                yield from _choices(member, path)
        case msgspec.inspect.ListType():
            yield from _choices(info.item_type, path)
        case msgspec.inspect.StructType() if path:
            for field in info.fields:
                if field.name == path[0]:
                    yield from _choices(field.type, path[1:])
