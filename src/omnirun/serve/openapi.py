"""The document at /openapi.json. FastAPI lists the routes, and msgspec describes the bodies that they parse."""

from typing import Any

import fastapi
import msgspec

from omnirun.serve.errors import ErrorResponse
from omnirun.serve.speech.encoding import MEDIA_TYPES
from omnirun.serve.speech.routes import SpeechBody
from omnirun.serve.speech.voices import VoiceForm
from omnirun.serve.text.embeddings import EmbeddingFields
from omnirun.serve.text.fields import ChatFields, CompletionFields

_JSON = "application/json"
_EVENTS = "text/event-stream"
# For each POST route: its body's media type and fields, and the media types of its responses.
_POSTS: dict[str, tuple[str, type, list[str]]] = {
    "/v1/audio/speech": (_JSON, SpeechBody, [*MEDIA_TYPES.values(), _EVENTS, _JSON]),
    "/v1/audio/voices": ("multipart/form-data", VoiceForm, [_JSON]),
    "/v1/chat/completions": (_JSON, ChatFields, [_JSON, _EVENTS]),
    "/v1/completions": (_JSON, CompletionFields, [_JSON, _EVENTS]),
    "/v1/embeddings": (_JSON, EmbeddingFields, [_JSON]),
}


def openapi_document(app: fastapi.FastAPI, *, has_key: bool) -> dict[str, Any]:
    document = app.openapi()
    paths = document["paths"]
    posts = {path: post for path, post in _POSTS.items() if path in paths}
    (error, *bodies), schemas = msgspec.json.schema_components(
        [ErrorResponse, *(fields for _, fields, _ in posts.values())], ref_template="#/components/schemas/{name}"
    )
    for (path, (media_type, fields, response_types)), body in zip(posts.items(), bodies, strict=True):
        schemas[fields.__name__]["additionalProperties"] = False
        operation = paths[path]["post"]
        operation["requestBody"] = {"required": True, "content": {media_type: {"schema": body}}}
        operation["responses"]["200"]["content"] = {name: {} for name in response_types}
    for operations in paths.values():
        for operation in operations.values():
            operation["responses"].pop("422", None)  # this is FastAPI's own error, which no route gives
            operation["responses"]["default"] = {"description": "An error", "content": {_JSON: {"schema": error}}}
    document["components"] = {"schemas": schemas}
    if has_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document
