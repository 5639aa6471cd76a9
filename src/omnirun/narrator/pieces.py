"""The narrator of a text that is still being written."""

import functools
from collections import deque
from collections.abc import Callable, Sequence

import attrs

from omnirun.engine.handle import Caller, OpenRequestHandle, derived_seed
from omnirun.engine.inputs.processor import InputProcessor
from omnirun.engine.inputs.streaming import StreamingInput
from omnirun.engine.step.protocols import Stop
from omnirun.engine.step.speech_output import STOPPED_EARLY
from omnirun.errors import SilentTextError
from omnirun.narrator.narrator import Narrator, Segment
from omnirun.narrator.rewriting import PieceRewriter
from omnirun.narrator.speaker import VOICE_MAY_DRIFT, Speaker
from omnirun.narrator.text.cutter import Piece
from omnirun.request.prepared import PreparedRequest
from omnirun.request.result import Result


class PieceNarrator(Narrator[Segment]):
    """Each segment becomes an open request, which is fed its pieces. They run one at a time."""

    def __init__(
        self,
        caller: Caller,
        processor: InputProcessor,
        speaker: Speaker,
        template: PreparedRequest,
        is_ready_for_update: Callable[[int], bool] = lambda key: True,
    ) -> None:
        """`is_ready_for_update` takes an open request's key. While it says no, pieces gather, and then go as one."""
        super().__init__(caller, processor, template)
        self.silent_error: SilentTextError | None = None  # Why a segment was skipped, if one was.
        self.num_waiting = 0  # The characters and tokens that no request has been given yet.
        self._speaker = speaker
        self._is_ready_for_update = is_ready_for_update
        self._unspoken: deque[Piece] = deque()
        self._open_request: OpenRequestHandle | None = None  # The latest segment's request.
        self._awaits_pieces = False  # Whether the latest segment has yet to get its last piece.
        self._num_read_before = 0  # The characters that the talker read in the earlier segments.

    @property
    def has_waiting_text(self) -> bool:
        return bool(self._unspoken)

    @property
    def open_key(self) -> int | None:
        """The key of the latest open request."""
        return self._open_request.request.key if self._open_request else None

    @property
    def characters_read(self) -> int:
        """About how many characters of the pieces the talker had read, when it made the last chunk taken."""
        return self._num_read_before + (self._open_request.characters_read if self._open_request else 0)

    def add(self, pieces: Sequence[Piece], *, last: bool) -> None:
        """Speak these after the earlier ones. Nothing may be added after the call with `last`."""
        self._unspoken += pieces
        self.num_waiting += sum(map(_size, pieces))
        self._has_all_text = last
        self._pass_on_text()
        self._caller.wake()

    def _pass_on_next(self) -> bool:
        if self._awaits_pieces:
            return self._feed()
        if self._segments:
            return False
        self._begin(self._unspoken[0])
        return True

    def _begin(self, first: Piece) -> None:
        """Submit an open request that has no text yet. `_feed` gives it the `first` piece, and the later ones."""
        speaker = self._speaker
        segment = Segment(number=self._num_begun, speaker=speaker, pause_s=first.pause_s)
        earlier = self._open_request
        if earlier and not (earlier.input.latest.prompt.has_voice or speaker.max_context):
            self._warn(VOICE_MAY_DRIFT)
        streaming_input = StreamingInput(
            self._processor,
            segment.request(speaker.settings),
            speaker.prompter,
            self.id,
            feed=first.open_feed() if first.open_feed else None,
            rewriter=PieceRewriter(speaker.settings.lexicon, is_markdown=False),
        )
        self._num_read_before = self.characters_read
        self._open_request = OpenRequestHandle(
            attrs.evolve(self._caller, first_audio_sink=None) if segment.number else self._caller,
            streaming_input,
            listener=self._listener,
            seeds=functools.partial(derived_seed, self._seed, segment.number),
        )
        segment.handle = self._open_request
        self._awaits_pieces = True
        self._append(segment)

    def _feed(self) -> bool:
        """Give the latest segment its next piece. Returns False if that has to wait."""
        handle = self._open_request
        assert handle, "a segment that awaits pieces has an open request"
        if self._segments and not self._is_ready_for_update(handle.request.key):
            return False
        piece = self._next_piece()
        self._awaits_pieces = not piece.ends_segment
        if not self._segments:  # A stop that the request asked for has ended it before its text did.
            if piece.token_ids or any(map(str.isalnum, piece.text)):
                self._warn(STOPPED_EARLY)
            return True
        request = self._segments[0].request(piece.settings or self._speaker.settings, piece.text)
        if piece.token_ids:
            request = attrs.evolve(request, token_ids=list(piece.token_ids))
        try:
            handle.feed(request, last=piece.ends_segment)
        except SilentTextError as error:
            self.silent_error = error
            self._warn(f"a part of the text was not spoken, because {error}")
            handle.finish(Stop("stop"))
        return True

    def _next_piece(self) -> Piece:
        """The waiting pieces of one segment that have the same settings, as one."""
        piece = self._unspoken.popleft()
        while self._unspoken and not piece.ends_segment and self._unspoken[0].settings is piece.settings:
            later = self._unspoken.popleft()
            piece = later._replace(text=piece.text + later.text, token_ids=piece.token_ids + later.token_ids)
        self.num_waiting -= _size(piece)
        return piece

    def _place(self, segment: Segment, chunk: Result, stop: Stop | None) -> Result:
        assert self._open_request
        if stop and not self._finish_reason():  # Nothing needs the voice of the last segment.
            self._offer_voice(self._speaker, self._open_request.input.latest.prompt, stop)
        return self._in_timeline(segment, chunk, chunk.segments[0]["text"] if chunk.segments else None)

    def _fail(self, segment: Segment, chunk: Result, stop: Stop) -> Result:
        """The stream keeps what it has."""
        self.finish(stop)
        return self._timeline.place(chunk, segment.pause_s, None)


def _size(piece: Piece) -> int:
    return len(piece.text) + len(piece.token_ids)
