"""The two times of a result count from when its caller began to wait."""

import attrs

from omnirun import Request
from omnirun.engine.handle import Caller, RequestHandle
from omnirun.engine.step.protocols import Stop
from omnirun.engine.step.speech_output import NEVER_ENDED
from omnirun.request.result import Result
from tests.helpers.support import by_segment, prepared


@attrs.define
class FlawedLoop:
    """The speech of each of its requests never ends."""

    submissions: list = attrs.Factory(list)

    def add(self, submission):
        self.submissions.append(submission)
        submission.deliver(Stop.error(NEVER_ENDED).applied_to(Result(id="")))


def test_the_times_include_the_attempts_that_failed(speech_assembly):
    loop = FlawedLoop()
    request = prepared(speech_assembly.loop.input_processor, Request(text="One.", temperature=1))
    handle = RequestHandle(Caller(inbox=loop, wake=lambda: None), request)
    while handle.take() is None:
        pass
    assert [submission.submitted for submission in loop.submissions] == [loop.submissions[0].submitted] * 3


def test_a_text_whose_takes_are_all_reused_has_a_first_output(speech_engine):
    request = Request(text="One. Two.", split="sentence", temperature=0, max_tokens=2)
    _, earlier = by_segment(speech_engine, request)
    (*_, last), store = by_segment(speech_engine, request, earlier)
    assert [segment.is_reused for segment in store.segments] == [True, True]
    assert 0 < last.first_output_ms <= last.total_ms
