"""Errors in OpenAI's format, and the JSON parsing that raises them for a bad request."""

import re
from typing import Any, TypeVar

import msgspec
import numpy as np
from fastapi import Response

from omnirun.checking import unknown
from omnirun.serve.pacing import then_resting

T = TypeVar("T", bound=msgspec.Struct)

_MAX_VALUES = 300_000  # in one JSON document, because msgspec holds the GIL while it decodes them
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """An error to report to the client. `status` is its HTTP status, and `param` names the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        # The message may quote the client's input, which can be long or invalid Unicode.
        self.message = message[:1000].encode(errors="replace").decode()

    def body(self) -> dict[str, Any]:
        default_type = "server_error" if self.status >= 500 else "invalid_request_error"
        error_type = _ERROR_TYPES.get(self.status, default_type)
        return {"error": {"message": self.message, "type": error_type, "param": self.param, "code": None}}

    def response(self) -> Response:
        headers = _ERROR_HEADERS.get(self.status)
        return Response(msgspec.json.encode(self.body()), self.status, headers, "application/json")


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
        raise ApiError(400, f"expected a JSON object in UTF-8: {error}") from None
    return {name: value for name, value in fields.items() if value is not None}


def _estimate_value_count(content: bytes | str) -> int:
    """Counts commas and opening brackets, since every value but the outermost follows one.

    NumPy does the counting, because it releases the GIL.
    """
    codes = np.frombuffer(content.encode() if isinstance(content, str) else content, np.uint8)
    return sum(int(np.count_nonzero(codes == mark)) for mark in b",[{")


def parse(fields: dict[str, Any], schema: type[T]) -> T:
    """Converts `fields` to `schema`. Raises ApiError for a field that is unknown, missing or invalid."""
    for name in fields:
        if name not in schema.__struct_fields__:
            raise ApiError(400, unknown("or unsupported field", name[:100], schema.__struct_fields__), name[:100])
    try:
        return msgspec.convert(fields, schema, str_keys=True)
    except msgspec.ValidationError as error:
        # msgspec names the field either as a path, `$.name`, or as "field `name`" at the end of its message.
        named = re.search(r"`\$\.(\w+)|field `(\w+)`$", str(error))
        param = (named[1] or named[2]) if named else None
        raise ApiError(400, str(error).replace("$.", ""), param) from None
