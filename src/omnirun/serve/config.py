"""The `server.*` config keys."""

import re
from typing import Annotated

import attrs
from msgspec import Meta

from omnirun.system.checking import Count, Positive, checked

Seconds = Annotated[float, Meta(gt=0, le=86_400)]
# An origin as a browser writes it: in lower case, without a path, and without its scheme's default port.
_ORIGIN = re.compile(r"(?!http://.*:80$|https://.*:443$)[a-z][a-z\d+.-]*://([a-z\d_.-]+|\[[a-f\d:]+\])(:\d{1,5})?")


@attrs.frozen(kw_only=True, field_transformer=checked)
class ServerConfig:
    """The server's address, limits and timeouts. docs/server-limits.md describes them."""

    host: Annotated[str, Meta(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535)] = 8000
    allow_anyone: bool = False  # without an API key, serve other machines and any host name
    max_queue: Count = 256  # how many requests and sockets are admitted on top of scheduler.max_batch
    max_body_mb: Positive = 16
    max_text: Positive = 4096  # the most characters to speak in one request or utterance
    max_export_mb: Positive = 256  # of one response's tensors
    idle_timeout_s: Seconds = 30.0
    drain_timeout_s: Seconds = 30.0
    split_reasoning: bool = False  # send a chat's <think> text as reasoning_content
    allowed_origins: list[str] = attrs.Factory(list)  # the other sites whose pages may call the server
    voice_aliases: dict[str, str | int] | None = None  # the voice to use for each name that clients send
    access_log: bool = True

    def __attrs_post_init__(self) -> None:
        for origin in self.allowed_origins:
            if origin != "*" and not _ORIGIN.fullmatch(origin):
                raise ValueError(
                    f"allowed_origins: no browser sends the origin {origin!r}. Write it like https://app.example.com "
                    "or http://localhost:3000: in lower case, with no path, last slash, wildcard or default port."
                )


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
