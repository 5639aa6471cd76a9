"""One request inside the step loop: the input that waits for it, its output, and the rules that stop it."""

from collections import deque

import attrs
import numpy as np

from omnirun.engine.step.output_buffer import OutputBuffer
from omnirun.engine.step.protocols import Stop, Submission
from omnirun.engine.step.speech_output import DROPPED_TEXT, NEVER_ENDED, SpeechOutput
from omnirun.engine.step.stopwatch import Stopwatch
from omnirun.engine.step.tool_call_reader import ToolCallReader
from omnirun.errors import Failure
from omnirun.models.api import Model
from omnirun.models.text.detokenizer import Detokenizer, prompt_context
from omnirun.models.text.grammar import Matcher
from omnirun.models.text.vocabulary import Vocabulary
from omnirun.request.prepared import InputRows, PreparedRequest, TokenIds
from omnirun.request.result import FinishReason, Samples
from omnirun.runner.output import ModelRunnerOutput
from omnirun.runner.user_code import blame
from omnirun.scheduler.sequence import Sequence
from omnirun.scheduler.status import RequestStatus

GRAMMAR_FAILED = Failure("request", "the grammar cannot be completed, or grew too complex to follow. Simplify it.")


class EndOfInput:
    """In an open request's queue of updates, it follows the last one."""


END_OF_INPUT = EndOfInput()


class RequestState:
    """Gathers one request's output from the steps, and decides when it stops.

    Only its StepLoop calls the methods that change it. Its status is its sequence's, which the scheduler owns.
    A turn is what a request generates between two updates. A request that is not open has one turn.
    """

    def __init__(self, submission: Submission, sequence: Sequence, model: Model) -> None:
        self.key = submission.key
        self.submission = submission
        self.sequence = sequence
        self.updates: deque[PreparedRequest | EndOfInput] = deque()  # each waits until the turn before it has ended
        self.num_output_tokens = 0  # without a stop token; a text model counts only this turn's
        self.num_samples = 0  # the audio samples that the codec has given it
        self.last_turn_reason: FinishReason = "stop"
        self._model = model
        self._output = OutputBuffer()
        audio = submission.request.audio
        self._speech = SpeechOutput(audio, model.speech.codec.sample_rate) if audio and model.speech else None
        self._latest = submission.request  # with all the input that has come, whether or not its turn has begun
        self._delivered_warnings: set[str] = set()
        self._stopwatch = Stopwatch(submission.submitted)
        self._stopped_unasked = False  # a talker has drawn a stop token that its request does not list
        self._steps_after_stop: int | None = None  # the steps still needed, once a talker has drawn its stop token
        self.begin_turn()

    @property
    def status(self) -> RequestStatus:
        return self.sequence.status

    @property
    def has_news(self) -> bool:
        """Whether a stream's reader would get anything from `deliver`."""
        return self._output.has_audio if self._model.speech else bool(self._output.token_ids)

    @property
    def turn_token_ids(self) -> TokenIds:
        """The tokens that follow the current turn's prompt."""
        return self.sequence.rows[self.request.prompt.length : self.sequence.num_tokens, 0]

    @property
    def num_unread_rows(self) -> int:
        if self.status.is_paused:
            return 0
        return self._latest.prompt.num_unread_rows(self.num_output_tokens)

    def rows_before(self, update: PreparedRequest) -> InputRows:
        """What a text model's next turn follows.

        As in vLLM, an answer's last token is left out. But a chat keeps it if the caller got it as text or as a call.
        """
        sequence = self.sequence
        is_chat = self.request.prompt.is_chat or update.prompt.is_chat
        keeps_last = self._ends_with_call or (is_chat and self._ends_with_text)
        return sequence.rows[: sequence.num_tokens if keeps_last else sequence.num_kept]

    def queue_update(self, request: PreparedRequest) -> None:
        previous = self.updates[-1] if self.updates else None
        if isinstance(previous, PreparedRequest) and _only_extends(request, previous):
            self.updates.pop()
        self.updates.append(request)
        self._latest = request

    def begin_turn(self) -> None:
        """Reset what lasts for one turn. The scheduler must already have the turn's request."""
        request = self.sequence.request
        self.request: PreparedRequest = request  # the prompt and the settings of the current turn
        if not any(isinstance(update, PreparedRequest) for update in self.updates):
            self._latest = request
        vocabulary = self._model.vocabulary
        if not self._model.speech:
            self.num_output_tokens = 0
        self._detokenizer: Detokenizer | None = None  # made with the first token, so that adding many is quick
        self._call_reader = ToolCallReader(request, request.sampling.tools) if request.sampling.tools else None
        self._ends_with_call = False
        self._ends_with_text = False  # and not with a stop token or a stop string
        self.matcher: Matcher | None = None
        if vocabulary and request.sampling.grammar and request.max_tokens:
            self.matcher = vocabulary.grammars.matcher(request.sampling.grammar)

    def end_turn(self, reason: FinishReason) -> None:
        """A text model delivers each turn's end. A talker's turns are only waits for text, which nobody hears of."""
        self.last_turn_reason = reason
        if not self._model.speech:
            self.deliver(segment_end=reason)

    def update_from_output(self, output: ModelRunnerOutput) -> tuple[list[list[int]], Stop | None]:
        """Add this request's share of a step. Returns the tokens that count, and why its turn ends, if it does."""
        sampled = output.sampled.get(self.key)  # None in the middle of a prefill
        speech = self._model.speech
        tokens = []
        stop = None
        for codes in sampled or ():
            tokens.append(codes)
            self._output.token_ids.append(codes[0])
            stop = self._add_codes(codes, speech.layout.delay_steps) if speech else self._add_text_token(codes[0])
            if stop:
                break
        if tokens and self.key in output.logprobs:
            self._output.logprobs += output.logprobs[self.key][: len(tokens)]
        self._output.prompt_logprobs += output.prompt_logprobs.get(self.key, ())
        if tokens and not speech:
            self._stopwatch.note_output()
        if self.key in output.pooler_output:
            for name, rows in output.pooler_output[self.key].items():
                self._output.tensors[name].append(rows)

        sink_failure = self._add_audio(output.audio[self.key]) if self.key in output.audio else None
        # After a stop string, the step may have gone on through drafts. A failure among those does not count.
        step_failure = None if stop and self.sequence.drafts else output.errors.get(self.key)
        if failure := step_failure or sink_failure:
            return tokens, Stop.error(failure)
        if stop is None and sampled is not None:
            next_position = self.request.prompt.length + self.num_output_tokens - 1  # where the last token would be fed
            if not tokens or next_position >= self.request.max_positions:
                stop = Stop("length")
        return tokens, stop

    def deliver(self, stop: Stop | None = None, *, segment_end: FinishReason | None = None) -> None:
        """Hand over all output since the last call. With a `stop`, it is the request's last chunk."""
        if stop and (flaw := self._flaw(stop)):
            stop = Stop.error(flaw)
        text = "" if self._model.vocabulary else None
        calls = None
        if self._detokenizer:
            last = bool(stop or segment_end)
            text = self._detokenizer.take(last=last)
            if self._call_reader:
                self._call_reader.feed(text, last=last)
                text, calls = self._call_reader.take()
        if stop and self._speech and self.num_samples:
            self._output.audio.append(self._speech.filtered(np.empty(0, np.float32), last=True))
            self._stopwatch.note_output()
        result = self._output.to_result(self.request, self._model.speech, self.submission.index, text)
        self._output = OutputBuffer()
        if calls:
            result = attrs.evolve(result, tool_calls=calls)
        if warnings := self._new_warnings():
            result = attrs.evolve(result, warnings=warnings)
        if stop:
            result = stop.applied_to(result)
            if self._speech:
                result = self._speech.described(result, self._latest, self.num_output_tokens)
        elif segment_end:
            result = attrs.evolve(result, segment_end=segment_end)
        self.submission.deliver(self._stopwatch.stamp(result))

    def _flaw(self, stop: Stop) -> Failure | None:
        """The failure of speech that never ended, or that stopped with text left. None for any other ending."""
        if stop.reason == "length" and self._latest.must_end:
            return NEVER_ENDED
        has_text_left = self._latest.prompt.has_text_left(self.num_output_tokens)
        if stop.reason == "stop" and self._stopped_unasked and has_text_left:
            return DROPPED_TEXT
        return None

    def _new_warnings(self) -> list[str]:
        warnings = filter(None, [*self._latest.warnings, self._latest.prompt.warning])
        new = [warning for warning in warnings if warning not in self._delivered_warnings]
        self._delivered_warnings.update(new)
        return new

    def _add_codes(self, codes: list[int], delay_steps: int) -> Stop | None:
        """A talker whose codebooks are delayed goes on after its stop token, until its last frame is complete."""
        if self._steps_after_stop is None and self.request.sampling.ends_speech(self.num_output_tokens, codes):
            self._stopped_unasked = codes[0] not in self.request.sampling.asked_stop_ids
            self._steps_after_stop = delay_steps
        if self._steps_after_stop != 0:
            self.num_output_tokens += 1
            self._output.codes.append(codes)
        if self._steps_after_stop:
            self._steps_after_stop -= 1
        return Stop("stop") if self._steps_after_stop == 0 else None

    def _add_text_token(self, token_id: int) -> Stop | None:
        sampling = self.request.sampling
        matcher = self.matcher
        # A matcher that has failed allows only EOS.
        if matcher and token_id in self._model.eos_token_ids and not matcher.has_matched():
            return Stop.error(GRAMMAR_FAILED)
        self._ends_with_call = False
        self._ends_with_text = False
        if token_id in sampling.stop_token_ids:
            return Stop("stop")
        self.num_output_tokens += 1
        if vocabulary := self._model.vocabulary:
            if self._detokenizer is None:
                self._detokenizer = self._new_detokenizer(vocabulary)
            if self._detokenizer.add(token_id, may_stop=self.num_output_tokens >= sampling.min_tokens):
                return Stop("stop")
            self._ends_with_text = True
            if reader := self._call_reader:
                calls_before = reader.num_calls
                reader.feed(self._detokenizer.take(last=False), last=False)
                self._ends_with_call = reader.num_calls > calls_before
                if reader.is_full:
                    return Stop("stop")
        if matcher and not matcher.consume(token_id):
            return Stop("stop") if matcher.has_matched() else Stop.error(GRAMMAR_FAILED)
        return None

    def _new_detokenizer(self, vocabulary: Vocabulary) -> Detokenizer:
        sampling = self.request.sampling
        decode = vocabulary.decode
        if tools := sampling.tools:
            decode = vocabulary.decoder_keeping([tools.format.opener, tools.format.closer])
        return Detokenizer(decode, sampling.stop, prompt_context(self.request, decode))

    def _add_audio(self, samples: Samples) -> Failure | None:
        """Returns a failure if the first-audio sink raises."""
        speech = self._speech
        assert speech, "only a talker makes audio"
        self.num_samples += len(samples)
        had_audio = speech.num_samples > 0
        samples = speech.filtered(samples)
        self._output.audio.append(samples)
        if had_audio or not len(samples):
            return None
        self._stopwatch.note_output()
        sink = self.submission.first_audio_sink
        try:
            if sink and sink(self.request.id, samples.copy(), speech.sample_rate):
                self._output.num_sunk_samples = len(samples)
        except BaseException as error:
            return blame("the first-audio sink", error)
        return None


def _only_extends(later: PreparedRequest, earlier: PreparedRequest) -> bool:
    """Whether a talker's update does all that the one before it would have done, and in the same way."""
    same_settings = later.sampling == earlier.sampling and later.cache_salt == earlier.cache_salt
    return same_settings and not later.prompt.continues and later.max_positions >= earlier.max_positions
