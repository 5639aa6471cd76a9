"""Cuts the text of a user's open request into pieces for the narrator."""

import threading
from typing import Any

import attrs

from omnirun.engine.handle import Caller, OpenHandle, OpenRequestHandle
from omnirun.engine.inputs.open_settings import OpenSettings
from omnirun.engine.inputs.processor import InputProcessor, refusing
from omnirun.engine.inputs.streaming import StreamingInput
from omnirun.engine.step.protocols import Stop
from omnirun.errors import RequestError
from omnirun.narrator.pieces import PieceNarrator
from omnirun.narrator.rewriting import PieceRewriter
from omnirun.narrator.speaker import Speaker
from omnirun.narrator.text.cutter import Cutter, Piece
from omnirun.narrator.text.markdown_stream import MarkdownStripper
from omnirun.narrator.text.segments import cuts_every_sentence
from omnirun.request.request import Request
from omnirun.request.result import Result


def start_open_text(caller: Caller, processor: InputProcessor, settings: OpenSettings, request_id: str) -> OpenHandle:
    """Give the text a narrator or, if it needs no cut, make it one open request. Raises RequestError."""
    speech = processor.model.speech
    assert speech, "only a talker narrates"
    request = settings.current
    if request.markup == "tags":
        raise RequestError("text that arrives in pieces cannot have tags. Set markup to plain or markdown.")
    rewriter = PieceRewriter(request.lexicon, is_markdown=request.markup == "markdown")
    streaming_input = StreamingInput(processor, request, settings.prompter, request_id, rewriter=rewriter)
    is_limited = speech.max_letters is not None and request.split != "none"
    if not (is_limited or cuts_every_sentence(request) or request.paragraph_pause_s):
        return OpenRequestHandle(caller, streaming_input)
    speaker = Speaker(processor, request, settings.prompter, keeps_voice=True)
    narrator = PieceNarrator(caller, processor, speaker, streaming_input.placeholder)
    return OpenText(narrator, processor, request, Cutter(request, None, speech.max_letters))


class OpenText:
    """The OpenHandle of a text that is cut into segments. It lets other threads feed while one reads."""

    def __init__(self, narrator: PieceNarrator, processor: InputProcessor, settings: Request, cutter: Cutter) -> None:
        self.id = narrator.id
        self._narrator = narrator
        self._processor = processor
        self._stripper = MarkdownStripper(in_reasoning=False) if settings.markup == "markdown" else None
        self._cutter = cutter
        self._lock = threading.Lock()
        self._information: dict[str, Any] = {}
        self._last_piece: Piece | None = None
        self._has_spoken = False
        self._num_fed = 0  # characters
        self._num_cut = 0  # The characters in the pieces, which lack the markup and the gaps between segments.

    @property
    def characters_read(self) -> int:
        share = self._narrator.characters_read / max(self._num_cut, 1)
        return min(round(self._num_fed * share), self._num_fed)

    @refusing()
    def feed(self, piece: Request, *, last: bool) -> None:
        with self._lock:
            is_text = self._processor.prompt_field(piece, any_length=True) in (None, "text")
            if not is_text and self._num_fed:
                raise RequestError("a text that is cut into utterances cannot go on as token_ids. Feed text.")
            if piece.additional_information is not None:  # Each segment needs all of it.
                self._information |= piece.additional_information
            settings = attrs.evolve(piece, additional_information=dict(self._information) or None)
            pieces = [] if is_text else [Piece("", ends_segment=False, settings=settings)]
            pieces += [cut._replace(settings=settings) for cut in self._cut(piece.text or "", last)]
            if pieces:
                self._last_piece = pieces[-1]
            if last and self._last_piece is None:
                raise RequestError("the text is empty. Feed some before calling end.")
            if last and self._last_piece and not self._last_piece.ends_segment:  # The cutter has not seen token_ids.
                pieces.append(Piece("", ends_segment=True, settings=settings))
            self._narrator.add(pieces, last=last)

    def take(self) -> Result | None:
        with self._lock:
            chunk = self._narrator.take()
        if chunk is None:
            return None
        self._has_spoken |= bool(chunk.token_ids)
        silent_error = self._narrator.silent_error
        if chunk.finish_reason == "stop" and silent_error and not self._has_spoken:
            return Stop.refusal(silent_error).applied_to(chunk)
        return chunk

    def finish(self, stop: Stop) -> None:
        self._narrator.finish(stop)

    def _cut(self, text: str, last: bool) -> list[Piece]:
        self._num_fed += len(text)
        if self._stripper:
            text = self._stripper.feed(text, last=last)
        pieces = list(self._cutter.feed(text, last=last))
        self._num_cut += sum(len(piece.text) for piece in pieces)
        return pieces
