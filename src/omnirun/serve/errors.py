"""Errors in OpenAI's shape, and the reading of JSON that can lead to them."""

import re
from typing import Any, TypeVar

import msgspec
import numpy as np
from fastapi import Response

from omnirun.checking import unknown

T = TypeVar("T", bound=msgspec.Struct)

_MAX_VALUES = 300_000  # msgspec holds the GIL while it makes them
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param
        self.message = message[:1000].encode(errors="replace").decode()  # it may quote the client

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": None}}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return Response(msgspec.json.encode(self.body()), self.status, headers, "application/json")


def json_object(content: bytes | str) -> dict[str, Any]:
    """Without its nulls, which clients send for fields that they do not use."""
    if len(content) > _MAX_VALUES and _most_values(content) > _MAX_VALUES:
        raise ApiError(
            400, f"the JSON is over the limit of {_MAX_VALUES:,} values, counted by its commas and opening brackets."
        )
    try:
        fields = msgspec.json.decode(content, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, f"expected a JSON object in UTF-8: {error}") from None
    return {name: value for name, value in fields.items() if value is not None}


def _most_values(content: bytes | str) -> int:
    """Every value but the outermost follows one of these marks. NumPy counts them without the GIL."""
    codes = np.frombuffer(content.encode() if isinstance(content, str) else content, np.uint8)
    return sum(int(np.count_nonzero(codes == mark)) for mark in b",[{")


def parse(fields: dict[str, Any], schema: type[T]) -> T:
    for name in fields:
        if name not in schema.__struct_fields__:
            raise ApiError(400, unknown("or unsupported field", name[:100], schema.__struct_fields__), name[:100])
    try:
        return msgspec.convert(fields, schema, str_keys=True)
    except msgspec.ValidationError as error:
        at = re.search(r"`\$\.(\w+)|field `(\w+)`$", str(error))
        raise ApiError(400, str(error).replace("$.", ""), at and (at[1] or at[2])) from None
