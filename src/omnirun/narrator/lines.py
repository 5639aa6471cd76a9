"""The narrator of a finished text."""

import functools
from collections import deque
from collections.abc import Mapping, Sequence

import attrs
from torch import Tensor

from omnirun.engine.handle import Caller, RequestHandle, derived_seed, is_flawed
from omnirun.engine.inputs.processor import InputProcessor
from omnirun.engine.step.protocols import Stop
from omnirun.errors import RequestError, SilentTextError
from omnirun.narrator.narrator import Narrator, Segment
from omnirun.narrator.rewriting import prepare_respelled
from omnirun.narrator.speaker import Speaker
from omnirun.narrator.takes import SpokenSegment, Take, TakeStore, take_key, usable_speech
from omnirun.narrator.text.script import Line
from omnirun.narrator.timeline import without_pause
from omnirun.request.prepared import PreparedRequest, Prompt
from omnirun.request.result import Result

_BATCHES_AHEAD = 2  # So many batches of lines may be started before the reader has taken the first of them.


@attrs.define(kw_only=True)
class _LineSegment(Segment):
    line: Line
    prompt: Prompt | None = None  # This is None if there is nothing to say.
    earlier_take: Take | None = None


class LineNarrator(Narrator[_LineSegment]):
    """Each line becomes an ordinary request. They run as a batch, a little ahead of the reader."""

    def __init__(
        self,
        caller: Caller,
        processor: InputProcessor,
        speakers: Mapping[str | None, Speaker],
        template: PreparedRequest,
        takes: TakeStore | None,
    ) -> None:
        """`speakers` maps each voice that a line names to its Speaker, and None to the request's own voice."""
        super().__init__(caller, processor, template)
        self._speakers = speakers
        self._takes = takes
        self._lines: Sequence[Line] = ()
        self._awake: deque[int] = deque()  # The numbers of the lines that have had chunks since the last `take`.

    @property
    def has_waiting_text(self) -> bool:
        return self._num_begun < len(self._lines)

    def start(self, lines: Sequence[Line], warnings: Sequence[str]) -> None:
        """Speak the whole text. The `warnings` are about its settings."""
        self._lines = lines
        self._general_warnings += warnings
        self._has_all_text = True
        self._pass_on_text()
        self._caller.wake()

    def _pass_on_next(self) -> bool:
        line = self._lines[self._num_begun]
        speaker = self._speakers[line.voice]
        room = _BATCHES_AHEAD * self._caller.max_batch if speaker.is_settled else 1
        if len(self._segments) >= room:
            return False
        segment = _LineSegment(number=self._num_begun, speaker=speaker, pause_s=line.pause_s, line=line)
        try:
            self._begin(segment)
        except RequestError as error:
            self.finish(self._located(Stop.refusal(error), segment.number))
            return False
        self._append(segment)
        return True

    def _begin(self, segment: _LineSegment) -> None:
        """Submit a request for the line, unless it has nothing to say or the store has a take of it."""
        line = segment.line
        if not line.text:
            self._skip(segment, [])
            return
        speaker = segment.speaker
        request = segment.request(speaker.settings, line.text)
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

    def _skip(self, segment: _LineSegment, warnings: list[str]) -> None:
        """The line has its pause, and no speech."""
        segment.own_chunks.append(attrs.evolve(self._timeline.empty_chunk(), warnings=warnings, finish_reason="stop"))

    def _next_chunk(self) -> Result | None:
        # Nobody has heard a line that waits for its turn, so even a stream can have it tried again at once.
        while self._awake and self._segments:
            place = self._awake.popleft() - self._segments[0].number
            if place > 0 and (handle := self._segments[place].handle):
                handle.retry_if_failed()
        return super()._next_chunk()

    def _place(self, segment: _LineSegment, chunk: Result, stop: Stop | None) -> Result:
        timeline = self._timeline
        if segment.earlier_take:
            timeline.stopwatch.note_output()
        voice_codes = self._voice_of(segment, stop) if stop else None
        own_warnings = [warning for warning in chunk.warnings if warning not in self._general_warnings]
        chunk = attrs.evolve(chunk, warnings=self._general_warnings + timeline.located(own_warnings, segment.pause_s))
        chunk = self._in_timeline(segment, chunk, segment.line.text or None)
        if stop and self._takes:
            pause = timeline.num_samples(segment.pause_s)
            take = Take(take_key(segment.prompt, segment.line), without_pause(chunk, pause), voice_codes)
            self._takes.put(SpokenSegment(take, pause, is_reused=segment.earlier_take is not None))
        return chunk

    def _voice_of(self, segment: _LineSegment, stop: Stop) -> Tensor | None:
        """The codes of a line that has ended, if its speaker keeps them as its voice."""
        if segment.prompt is None:
            return None
        take = segment.earlier_take
        if take is None:
            return self._offer_voice(segment.speaker, segment.prompt, stop)
        if take.voice_codes is not None:
            segment.speaker.keep(segment.prompt, take.voice_codes)
        return take.voice_codes

    def _fail(self, segment: _LineSegment, chunk: Result, stop: Stop) -> Result:
        """Half a line is dropped, since it would pass for a segment."""
        self.finish(self._located(stop, segment.number))
        return self._timeline.empty_chunk()

    def _located(self, stop: Stop, number: int) -> Stop:
        """A line's failure, with a message that says which line it is."""
        if stop.failure is None:
            return stop
        return Stop.error(stop.failure.within(f"segment {number + 1} of {len(self._lines)}"))


def _wake_for_line(number: int, awake: deque[int], caller: Caller) -> None:
    """This is not a method, so that a request does not keep its narrator alive, and with it the model."""
    awake.append(number)
    caller.wake()


def _is_flawed_or_capped(chunk: Result) -> bool:
    return is_flawed(chunk) or chunk.finish_reason == "length"
