"""Speaks a text as one request for each of its segments, and gives their audio back in order."""

import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import attrs
from torch import Tensor

from omnirun.engine.handle import Caller, OpenRequestHandle, RequestHandle, derived_seed, is_flawed
from omnirun.engine.inputs.processor import InputProcessor
from omnirun.engine.inputs.streaming import StreamingInput
from omnirun.engine.step.protocols import ABORT, Listener, Stop
from omnirun.engine.step.speech_output import STOPPED_EARLY
from omnirun.errors import RequestError, SilentTextError
from omnirun.narrator.rewriting import PieceRewriter, prepare_respelled
from omnirun.narrator.speaker import VOICE_MAY_DRIFT, Speaker
from omnirun.narrator.takes import SpokenSegment, Take, TakeStore, take_key, usable_speech
from omnirun.narrator.text.cutter import Piece
from omnirun.narrator.text.script import Line
from omnirun.narrator.timeline import Timeline, without_pause
from omnirun.request.prepared import PreparedRequest, Prompt
from omnirun.request.request import Request
from omnirun.request.result import FinishReason, Result

_BATCHES_AHEAD = 2  # So many batches of lines may be started before the reader has taken the first of them.


@attrs.define
class _Segment:
    """A segment that has begun. It has no handle if there is nothing to say, or if an earlier take is used."""

    number: int
    speaker: Speaker
    pause_s: float
    line: Line | None = None  # This is None for a segment that arrives in pieces.
    prompt: Prompt | None = None
    handle: RequestHandle | None = None
    earlier_take: Take | None = None
    own_chunks: deque[Result] = attrs.Factory(deque)  # These do not come from the engine, and go first.

    def take(self) -> Result | None:
        if self.own_chunks:
            return self.own_chunks.popleft()
        return self.handle.take() if self.handle else None


class Narrator:
    """The Handle of a text that is spoken in segments. It runs in the thread that takes its chunks.

    It is given a finished text as Lines. Each becomes an ordinary request, and they run as a batch, a little ahead of
    the reader. It is given a text that is still being written as Pieces. Each of that text's segments becomes an open
    request, and they run one at a time.
    """

    def __init__(
        self,
        caller: Caller,
        processor: InputProcessor,
        speakers: Mapping[str | None, Speaker],
        template: PreparedRequest,
        *,
        takes: TakeStore | None = None,
        is_ready_for_update: Callable[[int], bool] = lambda key: True,
    ) -> None:
        """`speakers` maps each voice that a line names to its Speaker, and None to the request's own voice.

        The `template` is any request that was prepared with the text's settings. It is read, and never submitted.
        `is_ready_for_update` takes an open request's key. While it says no, the pieces gather, and then go as one.
        """
        assert template.audio, "only a talker narrates"
        self.id = template.id
        self.general_warnings: list[str] = []  # These are about the whole text, and go out with the next chunk.
        self.silent_error: SilentTextError | None = None  # Why a segment in pieces was skipped, if one was.
        self.num_waiting = 0  # The characters and tokens that no request has been given yet.
        self._timeline = Timeline(template, caller.index)
        self._caller = attrs.evolve(caller, waiting_since=self._timeline.stopwatch.submitted)
        self._processor = processor
        self._speakers = speakers
        self._seed = template.sampling.seed
        self._takes = takes
        self._is_ready_for_update = is_ready_for_update
        self._listener = Listener(template.audio.speed) if caller.streams else None

        self._unspoken: deque[Line | Piece] = deque()  # The text that no segment has yet.
        self._segments: deque[_Segment] = deque()  # The segments that have begun. The reader is at the first.
        self._awake: deque[int] = deque()  # The numbers of the lines that have had chunks since the last `take`.
        # These three are only for a text that comes in pieces.
        self._open_request: OpenRequestHandle | None = None  # The latest segment's request.
        self._awaits_pieces: _Segment | None = None  # The latest segment, until it has had its last piece.
        self._num_read_before = 0  # The characters that the talker read in the earlier segments.
        self._num_begun = 0
        self._has_all_text = False
        self._has_capped_segment = False
        self._early_stop: Stop | None = None
        self._is_finished = False

    @property
    def is_idle(self) -> bool:
        """Whether all the text that it was given has been spoken and taken."""
        return not (self._unspoken or self._segments)

    @property
    def has_waiting_text(self) -> bool:
        """Whether a request has yet to be given something, if only the news that its text is complete."""
        return bool(self._unspoken)

    @property
    def open_key(self) -> int | None:
        """The key of the latest open request."""
        return self._open_request.request.key if self._open_request else None

    @property
    def characters_read(self) -> int:
        """About how many characters of the pieces the talker had read, when it made the last chunk taken."""
        return self._num_read_before + (self._open_request.characters_read if self._open_request else 0)

    def add(self, text: Sequence[Line | Piece], *, last: bool) -> None:
        """Speak this after the earlier text. Nothing may be added after the call with `last`."""
        self._unspoken += text
        self.num_waiting += sum(map(_size, text))
        self._has_all_text = last
        self._pass_on_text()
        self._caller.wake()

    def take(self) -> Result | None:
        if self._is_finished:
            return None
        self._pass_on_text()
        self._retry_later_lines()
        chunk = self._next_chunk()
        if chunk is None:
            return None
        self._is_finished = chunk.finish_reason is not None
        self._pass_on_text()
        self._caller.wake()  # The next chunk may have come while this one was ahead of it.
        return chunk

    def finish(self, stop: Stop) -> None:
        self._early_stop = self._early_stop or stop
        for segment in list(self._segments):
            if segment.handle:
                segment.handle.finish(ABORT)
        self._caller.wake()

    # From text to requests.

    def _pass_on_text(self) -> None:
        """Begin the segments for which there is room, and feed the one that awaits pieces."""
        try:
            while self._unspoken and not self._early_stop and self._pass_on_next():
                pass
        except RequestError as error:
            is_line = bool(self._unspoken) and isinstance(self._unspoken[0], Line)
            self.finish(self._located(Stop.refusal(error), self._num_begun) if is_line else Stop.refusal(error))

    def _pass_on_next(self) -> bool:
        """Returns False if the next text has to wait."""
        if segment := self._awaits_pieces:
            return self._feed(segment)
        text = self._unspoken[0]
        if isinstance(text, Line):
            speaker = self._speakers[text.voice]
            room = _BATCHES_AHEAD * self._caller.max_batch if speaker.is_settled else 1
        else:
            speaker = self._speakers[None]
            room = 1
        if len(self._segments) >= room:
            return False

        segment = _Segment(self._num_begun, speaker, text.pause_s)
        if self._listener and text.pause_s:  # A listener can play the pause while the segment starts.
            segment.own_chunks.append(self._timeline.empty_chunk())
        if isinstance(text, Line):
            self._begin_line(segment, text)
            self._pop_text()
        else:
            self._begin_pieces(segment, text)
        self._segments.append(segment)
        self._num_begun += 1
        if self._early_stop and segment.handle:  # Another thread has called `finish`, too early to see this segment.
            segment.handle.finish(ABORT)
        return True

    def _pop_text(self) -> Line | Piece:
        text = self._unspoken.popleft()
        self.num_waiting -= _size(text)
        return text

    def _begin_line(self, segment: _Segment, line: Line) -> None:
        """Submit a request for the line, unless it has nothing to say or the store has a take of it."""
        segment.line = line
        if not line.text:
            self._skip(segment, [])
            return
        speaker = segment.speaker
        request = self._request_for(segment, speaker.settings, text=line.text)
        try:
            prepared = prepare_respelled(self._processor, request, self.id, speaker.prompter, quiet=True)
        except SilentTextError as error:
            self._skip(segment, [str(error)])
            return
        segment.prompt = prepared.prompt

        take = self._takes.get(take_key(prepared.prompt, line), segment.number) if self._takes else None
        if take and (speech := usable_speech(take, prepared)):
            segment.earlier_take = take
            segment.own_chunks.append(speech)
            return
        # A listener cannot wait for a whole segment, so only without one is a segment retried for reaching its limit.
        retries_capped = prepared.max_tokens > 0 and not self._caller.streams
        wake = functools.partial(_wake_for_line, segment.number, self._awake, self._caller)
        segment.handle = RequestHandle(
            attrs.evolve(self._caller, wake=wake, first_audio_sink=None),
            prepared,
            listener=self._listener,
            seeds=functools.partial(derived_seed, self._seed, segment.number),
            should_retry=_is_flawed_or_capped if retries_capped else is_flawed,
        )

    def _retry_later_lines(self) -> None:
        """Nobody has heard a line that waits for its turn, so even a stream can have it tried again at once."""
        while self._awake and self._segments:
            place = self._awake.popleft() - self._segments[0].number
            if place > 0 and (handle := self._segments[place].handle):
                handle.retry_if_failed()

    def _skip(self, segment: _Segment, warnings: list[str]) -> None:
        """The line has its pause, and no speech."""
        segment.own_chunks.append(attrs.evolve(self._timeline.empty_chunk(), warnings=warnings, finish_reason="stop"))

    def _begin_pieces(self, segment: _Segment, first: Piece) -> None:
        """Submit an open request that has no text yet. `_feed` gives it the `first` piece, and the later ones."""
        speaker = segment.speaker
        earlier = self._open_request
        if earlier and not (earlier.input.latest.prompt.has_voice or speaker.max_context):
            self._warn(VOICE_MAY_DRIFT)
        streaming_input = StreamingInput(
            self._processor,
            self._request_for(segment, speaker.settings),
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
        self._awaits_pieces = segment

    def _feed(self, segment: _Segment) -> bool:
        """Give a segment its next piece. Returns False if that has to wait."""
        handle = self._open_request
        assert handle, "a segment that awaits pieces has an open request"
        has_ended = not self._segments  # It was the only one, since segments in pieces run one at a time.
        if not (has_ended or self._is_ready_for_update(handle.request.key)):
            return False
        piece = self._next_piece()
        if piece.ends_segment:
            self._awaits_pieces = None
        if has_ended:  # A stop that the request asked for has ended it before its text did.
            if piece.token_ids or any(map(str.isalnum, piece.text)):
                self._warn(STOPPED_EARLY)
            return True
        request = self._request_for(segment, piece.settings or segment.speaker.settings, text=piece.text)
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
        piece = self._pop_text()
        assert isinstance(piece, Piece), "a text is given either as lines or as pieces"
        while self._unspoken and not piece.ends_segment:
            later = self._unspoken[0]
            if not isinstance(later, Piece) or later.settings is not piece.settings:
                break
            self._pop_text()
            piece = later._replace(text=piece.text + later.text, token_ids=piece.token_ids + later.token_ids)
        return piece

    def _request_for(self, segment: _Segment, settings: Request, text: str = "") -> Request:
        seed = derived_seed(settings.seed or 0, segment.number, 0)
        return attrs.evolve(settings, text=text or None, seed=seed, export=segment.speaker.exports)

    def _warn(self, warning: str) -> None:
        if warning not in self.general_warnings:
            self.general_warnings.append(warning)

    # From the requests' chunks to those of the whole text.

    def _next_chunk(self) -> Result | None:
        """The current segment's next chunk. With no segment, an empty one may carry the text's end or a warning."""
        timeline = self._timeline
        if self._segments:
            segment = self._segments[0]
            chunk = segment.take()
            return self._place(segment, chunk) if chunk else None
        reason = self._finish_reason()
        stop = Stop(reason) if reason else self._early_stop
        if stop:
            return timeline.stamp(stop.applied_to(timeline.empty_chunk()), self.general_warnings)
        if self.is_idle and not timeline.has_given(self.general_warnings):
            return timeline.stamp(timeline.empty_chunk(), self.general_warnings)
        return None

    def _place(self, segment: _Segment, chunk: Result) -> Result:
        """A chunk of the current segment, as a chunk of the whole text."""
        timeline = self._timeline
        line = segment.line
        chunk = segment.speaker.note_codes(chunk) if segment.handle else chunk
        if chunk.first_output_ms is not None or segment.earlier_take:
            timeline.stopwatch.note_output(chunk.first_output_ms)
        is_only_read = segment.handle is not None and segment.handle.request.max_tokens == 0
        if chunk.finish_reason == "length" and is_only_read:
            chunk = attrs.evolve(chunk, finish_reason="stop")
        stop = Stop.of(chunk)
        if stop and stop.reason in ("abort", "error"):
            return self._fail(segment, chunk, stop)

        voice_codes = self._end_segment(segment, stop) if stop else None
        if line:
            own_warnings = [warning for warning in chunk.warnings if warning not in self.general_warnings]
            warnings = self.general_warnings + timeline.located(own_warnings, segment.pause_s)
            chunk = attrs.evolve(chunk, warnings=warnings)
            text = line.text or None
        else:
            text = chunk.segments[0]["text"] if chunk.segments else None
        chunk = timeline.place(chunk, segment.pause_s, text)
        if stop:
            chunk = attrs.evolve(chunk, finish_reason=self._finish_reason())
        chunk = timeline.stamp(chunk, self.general_warnings)
        if stop and line and self._takes:
            pause = timeline.num_samples(segment.pause_s)
            take = Take(take_key(segment.prompt, line), without_pause(chunk, pause), voice_codes)
            self._takes.put(SpokenSegment(take, pause, is_reused=segment.earlier_take is not None))
        return chunk

    def _end_segment(self, segment: _Segment, stop: Stop) -> Tensor | None:
        """Go on to the next segment. Returns this one's codes, if its speaker has kept them as its voice."""
        self._segments.popleft()
        self._has_capped_segment |= stop.reason == "length"
        speaker = segment.speaker
        prompt = segment.prompt
        if self._open_request and not self._finish_reason():  # Nothing needs the voice of an open text's last segment.
            prompt = self._open_request.input.latest.prompt
        if prompt is None:
            return None
        if take := segment.earlier_take:
            if take.voice_codes is not None:
                speaker.keep(prompt, take.voice_codes)
            return take.voice_codes
        voice_codes = speaker.end(prompt, stop.reason)
        for warning in speaker.warnings:
            self._warn(warning)
        return voice_codes

    def _fail(self, segment: _Segment, chunk: Result, stop: Stop) -> Result:
        """The text's last chunk, after a segment has failed or been aborted. The earlier segments have been given."""
        self._segments.popleft()
        self.finish(self._located(stop, segment.number) if segment.line else stop)
        assert self._early_stop
        timeline = self._timeline
        # A stream in pieces keeps what it has. Half a line is dropped, since it would pass for a segment.
        chunk = timeline.empty_chunk() if segment.line else timeline.place(chunk, segment.pause_s, None)
        return timeline.stamp(self._early_stop.applied_to(chunk), self.general_warnings)

    def _finish_reason(self) -> FinishReason | None:
        """How the text has ended, if all of it has been spoken. An abort that comes after that changes nothing."""
        has_failed = self._early_stop and self._early_stop.failure
        if has_failed or not (self._has_all_text and self.is_idle):
            return None
        return "length" if self._has_capped_segment else "stop"

    def _located(self, stop: Stop, number: int) -> Stop:
        """A line's failure, with a message that says which line it is."""
        if stop.failure is None:
            return stop
        num_lines = self._num_begun + len(self._unspoken)
        return Stop.error(stop.failure.within(f"segment {number + 1} of {num_lines}"))


def _size(text: Line | Piece) -> int:
    return len(text.text) + (len(text.token_ids) if isinstance(text, Piece) else 0)


def _wake_for_line(number: int, awake: deque[int], caller: Caller) -> None:
    """This is not a method, so that a request does not keep its narrator alive, and with it the model."""
    awake.append(number)
    caller.wake()


def _is_flawed_or_capped(chunk: Result) -> bool:
    return is_flawed(chunk) or chunk.finish_reason == "length"
