"""Finds the scorers that a job's `quality` key names, and checks them before the model loads."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast, get_type_hints

import attrs

from omnirun import quality
from omnirun.errors import ConfigError
from omnirun.jobs.digests import sha256
from omnirun.jobs.identity.named_files import named_files
from omnirun.jobs.identity.own_code import code_digests
from omnirun.jobs.job import Job
from omnirun.request.request import Request
from omnirun.request.result import Result
from omnirun.system.checking import conform, resolve_target
from omnirun.version import __version__

Score = Callable[[Request, Result], object]


@attrs.frozen(kw_only=True)
class Scorer:
    """One entry of `quality`."""

    name: str
    target: Callable[..., Any]
    settings: dict[str, Any]
    sha256: str  # A stored score is kept only while this stays the same.

    def build(self) -> Score:
        """A class may load a model here, so this must wait until the engine's figures have been taken."""
        if inspect.isclass(self.target):
            return cast(Score, self.target(**self.settings))
        return functools.partial(self.target, **self.settings)


def find_scorers(job: Job) -> list[Scorer]:
    """Raises ConfigError for a scorer that could not work in this job."""
    scorers = []
    for name, values in job.quality.items():
        key = f"quality.{name}"
        path, target, settings = resolve_target(key, values)
        try:
            _check_signature(path, target, settings)
            if target in (quality.perplexity, quality.word_error_rate):
                _check_shipped(job, target, settings)
        except ValueError as error:
            raise ConfigError(f"{key}: {error}") from None
        scorers.append(Scorer(name=name, target=target, settings=settings, sha256=_digest(values)))
    return scorers


def _check_signature(path: str, target: Any, settings: dict[str, Any]) -> None:
    if not callable(target):
        raise ConfigError(f"{path} is not a function or a class. Name one that takes a request and a result.")
    is_class = inspect.isclass(target)
    if is_class and not any("__call__" in vars(base) for base in target.__mro__):
        raise ConfigError(f"the class {path} needs a method __call__(self, request, result).")
    arguments = [] if is_class else ["request", "result"]
    try:
        signature = inspect.signature(target)
    except ValueError:  # A function that is written in C may have none.
        return
    try:
        signature.bind(*arguments, **settings)
    except TypeError as error:
        call = ", ".join([*arguments, *(f"{name}=..." for name in settings)])
        raise ConfigError(f"cannot call {path}({call}): {error}. It takes {', '.join(signature.parameters)}.") from None


def _check_shipped(job: Job, target: Callable[..., Any], settings: dict[str, Any]) -> None:
    annotations = get_type_hints(target)
    for name, value in settings.items():
        conform(name, value, annotations[name])
    if target is quality.perplexity:
        quality.require_logprobs(job.request, settings.get("of"))
        return
    if not job.speaks:
        raise ConfigError("word_error_rate listens to speech, and this job makes none. Use +runner=ar_mtp or omni.")
    quality.require_whisper()


def _digest(values: dict[str, Any]) -> str:
    """It covers the scorer's settings, the files that they name, and its code."""
    files = named_files(values)
    code = code_digests({"quality": values}, keys=["quality"]) or __version__
    return sha256([ascii(sorted(values.items())), files, code])[:16]
