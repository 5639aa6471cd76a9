"""Applies a request's lexicon to what its talker reads. The result still reports the text as it was written."""

from collections.abc import Mapping

import attrs

from omnirun.engine.inputs.processor import InputProcessor
from omnirun.errors import RequestError
from omnirun.models.api import Prompter
from omnirun.narrator.text.lexicon import Respeller
from omnirun.narrator.text.markdown_stream import MarkdownStripper
from omnirun.request.prepared import PreparedRequest
from omnirun.request.request import Request
from omnirun.request.spoken_text import refuse_silent

# An open request's text is not cut again after its lexicon, so a lexicon may make it only so much longer.
_MAX_GROWTH = 4
_MAX_GROWTH_CHARACTERS = 1000


def prepare_respelled(
    processor: InputProcessor, request: Request, request_id: str, prompter: Prompter, *, quiet: bool
) -> PreparedRequest:
    """`InputProcessor.prepare`, for a request that may have a lexicon. Raises RequestError."""
    if not (request.lexicon and request.text):
        return processor.prepare(request, request_id, prompter, quiet=quiet)
    spoken = Respeller(request.lexicon).feed(request.text, last=True)
    if request.text.strip() and not spoken.strip():
        refuse_silent(spoken)
    prepared = processor.prepare(attrs.evolve(request, text=spoken), request_id, prompter, quiet=quiet)
    return attrs.evolve(prepared, text=request.text)


class PieceRewriter:
    """The Rewriter of one open request. It takes out Markdown's marks, if there are any, and applies the lexicon."""

    def __init__(self, lexicon: Mapping[str, str] | None, *, is_markdown: bool) -> None:
        self._stripper = MarkdownStripper(in_reasoning=False) if is_markdown else None
        self._respeller = Respeller(lexicon) if lexicon else None
        self._num_fed = 0  # characters
        self._num_respelled = 0

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        self._num_fed += len(text)
        if self._stripper:
            text = self._stripper.feed(text, last=last)
        if self._respeller is None:
            return text, text
        spoken = self._respeller.feed(text, last=last)
        self._num_respelled += len(spoken)
        if self._num_respelled > _MAX_GROWTH * self._num_fed + _MAX_GROWTH_CHARACTERS:
            raise RequestError(f"lexicon makes the text over {_MAX_GROWTH} times as long. Shorten its spellings.")
        return text, spoken
