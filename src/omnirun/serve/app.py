"""Builds the ASGI app from the routes that the loaded model supports."""

import time
from typing import Any

import fastapi
import msgspec
import prometheus_client
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from omnirun.serve.access_log import REQUEST_ID, AccessLog
from omnirun.serve.errors import ApiError
from omnirun.serve.gate import Gate
from omnirun.serve.openapi import openapi_document
from omnirun.serve.page import routes as playground
from omnirun.serve.service import Service
from omnirun.serve.speech import routes as speech
from omnirun.serve.speech import socket as speech_socket
from omnirun.serve.speech import voices
from omnirun.serve.text import embeddings
from omnirun.serve.text import routes as text
from omnirun.version import __version__


def make_app(service: Service, api_key: str | None, *, sends_id: bool = True) -> ASGIApp:
    """`sends_id` is False behind a proxy that adds the request's id to each response itself."""
    app = fastapi.FastAPI(title="omnirun", version=__version__, openapi_url=None)
    app.state.service = service
    _add_middleware(app, service, api_key, sends_id)
    if service.model.speech:
        model_hint = "a speech model, at /v1/audio/speech"
    else:
        app.include_router(text.router)
        app.include_router(embeddings.router)
        model_hint = "a text model, at /v1/chat/completions"
    if service.speech_model.speech:
        app.include_router(speech.router)
        app.include_router(speech_socket.router)
        app.include_router(voices.router)
    app.include_router(playground.router)
    card = _model_card(service)

    @app.exception_handler(HTTPException)
    async def as_openai_error(http: fastapi.Request, error: HTTPException) -> fastapi.Response:
        message = error.detail
        if error.status_code == 404:
            message = f"there is no such route. This server runs {model_hint}."
        response = ApiError(error.status_code, message).response()
        response.headers.update(error.headers or {})
        return response

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> dict[str, str]:
        if trouble := await service.trouble():
            raise ApiError(503, trouble)
        return {"status": "ok"}

    @app.get("/metrics", response_class=fastapi.responses.PlainTextResponse)
    async def metrics() -> fastapi.Response:
        content = prometheus_client.generate_latest(service.metrics.registry)
        return fastapi.Response(content, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        return card

    document = msgspec.json.encode(openapi_document(app, has_key=bool(api_key)))

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> fastapi.Response:
        return fastapi.Response(document, media_type="application/json")

    return app


def _add_middleware(app: fastapi.FastAPI, service: Service, api_key: str | None, sends_id: bool) -> None:
    """Each one wraps those before it. So a preflight never meets the gate, and the gate's errors get every header."""
    app.add_middleware(Gate, service=service, api_key=api_key)
    if service.config.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=service.config.allowed_origins,
            allow_methods=["GET", "HEAD", "POST", "DELETE"],
            allow_headers=["*"],  # OpenAI's SDK sends many of its own
            expose_headers=[REQUEST_ID, speech.SAMPLE_RATE, speech.WARNINGS, "Retry-After"],
        )
    app.add_middleware(AccessLog, logs=service.config.access_log, sends_id=sends_id)


def _model_card(service: Service) -> dict[str, Any]:
    """OpenAI's description of a model, and what a client needs to know of this one."""
    talker = service.speech_model.speech
    chats = service.model.speech is None
    vocabulary = service.model.vocabulary
    return {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "omnirun",
        "speaks": talker is not None,
        "takes_instructions": service.takes_instructions,
        "clones": talker is not None and talker.conditioner is not None,
        "chats": chats,
        "has_chat_template": chats and vocabulary is not None and vocabulary.render_chat is not None,
        "listens": chats and service.model.encoder is not None,
        "max_text": service.config.max_text,
        "max_len": service.max_len,
    }
