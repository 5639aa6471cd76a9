"""The errors that callers see."""

from typing import Literal, NamedTuple

# "request": the request cannot succeed as it is. "engine": a step, a part or a callback failed while running it.
ErrorKind = Literal["request", "engine"]


class ConfigError(ValueError):
    """The config, the checkpoint or the machine cannot give a working engine."""


class NeedsMTPHeadError(ConfigError):
    """A speech model was loaded for a runner that has no MTP head."""


class RequestError(ValueError):
    """One request cannot run. Other requests are not affected."""


class PromptTooLongError(RequestError):
    """A prompt does not fit the model's context, or the KV cache."""


class UnusableFieldError(RequestError):
    """A request has a field that its model cannot honour. `wording` is the message, with {name} for that field."""

    def __init__(self, field: str, wording: str) -> None:
        super().__init__(field, wording)
        self.field = field
        self.wording = wording

    def __str__(self) -> str:
        return self.wording.format(name=self.field)


class SilentTextError(RequestError):
    """A talker would say nothing of a text. Where that text is only a part of a request's, the part is skipped."""


class Failure(NamedTuple):
    """Why one request ended with `finish_reason="error"`."""

    kind: ErrorKind
    message: str

    def within(self, place: str) -> "Failure":
        """The same failure, with a message that says in which part of a larger request it happened."""
        return Failure(self.kind, f"{place}: {self.message}")


def gist(error: object) -> str:
    """The one line of a long message that says the most."""
    lines = str(error).strip().splitlines() or ["no message"]
    return next((line for mark in ("error:", "Error:") for line in lines if mark in line), lines[0])[:200]
