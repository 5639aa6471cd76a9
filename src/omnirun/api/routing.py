"""Decides who runs a user's request: the engine alone, or the narrator.

The narrator is imported only for a request that needs it. Each function raises RequestError.
"""

from typing import TYPE_CHECKING, TypeAlias

import attrs

from omnirun.engine.handle import Caller, Handle, OpenHandle, OpenRequestHandle, RequestHandle
from omnirun.engine.inputs.open_settings import OpenSettings
from omnirun.engine.inputs.processor import InputProcessor, refusing
from omnirun.engine.inputs.streaming import StreamingInput
from omnirun.request.prepared import PreparedRequest
from omnirun.request.request import Request
from omnirun.system.text_file import read_text_file

if TYPE_CHECKING:
    from omnirun.narrator.takes import TakeStore
    from omnirun.narrator.whole_text import LongText

Prepared: TypeAlias = "PreparedRequest | LongText"


@refusing()
def prepare(
    processor: InputProcessor,
    request: Request,
    request_id: str,
    takes: "TakeStore | None" = None,
    *,
    quiet: bool = False,
) -> Prepared:
    """Check a request, and tokenize it or cut it into segments. `quiet` logs no warnings."""
    request = processor.accept(request)
    speech = processor.model.speech
    path = None
    if processor.prompt_field(request, any_length=True) == "text_file":
        path = str(request.text_file)
        text = read_text_file(path, request.text_file_encoding)
        request = attrs.evolve(request, text=text if speech or request.raw else text.strip(), text_file=None)
    if speech and request.text and (path or _asks_for_narrator(request) or not speech.reads_in_one_go(request.text)):
        from omnirun.narrator.whole_text import prepare_text

        return prepare_text(processor, request, request_id, path, takes, quiet=quiet)
    return processor.prepare(request, request_id, quiet=quiet)


def start(caller: Caller, prepared: Prepared) -> Handle:
    """Submit what `prepare` has returned. A long text's handle is its Narrator."""
    return RequestHandle(caller, prepared) if isinstance(prepared, PreparedRequest) else prepared.start(caller)


def start_open(caller: Caller, processor: InputProcessor, settings: OpenSettings, request_id: str) -> OpenHandle:
    """Start a request whose input will arrive in pieces."""
    speech = processor.model.speech
    if speech and (speech.max_letters or _asks_for_narrator(settings.current)):
        from omnirun.narrator.open_text import start_open_text

        return start_open_text(caller, processor, settings, request_id)
    return OpenRequestHandle(caller, StreamingInput(processor, settings.current, settings.prompter, request_id))


def _asks_for_narrator(request: Request) -> bool:
    """Whether a talker's request has a field that only the narrator obeys."""
    changes_words = request.markup not in (None, "plain") or bool(request.lexicon)
    cuts = request.split == "sentence" or bool(request.subtitles or request.paragraph_pause_s)
    return changes_words or cuts
