"""An answer's end reaches a talker that is still busy with the words before it."""

from omnirun import Request
from omnirun.api.engine import new_call
from tests.helpers.support import TINY_TTS, build, stepped
from tests.helpers.tiny_chat import TinyChat


def test_an_answer_ends_wherever_its_talker_is(make_text_model):
    chat = TinyChat(make_text_model, "plain")
    dictation = "+stages.thinker.runner.logits_processors.own._target_=tests.helpers.tiny_chat.Dictation"
    settings = f"stages.talker.model.path={TINY_TTS}", "stages.talker.scheduler.max_batch=1", dictation
    engine, step = stepped(build("omni", chat.folder, *settings, mode="kernels").root)
    call = new_call(engine, streams=False)

    # The talker has one slot, so most of these have been written before it begins to read them.
    answers = ["I go on a bit"[:length] for length in range(1, 14)]
    for index, answer in enumerate(answers):
        call.add(index, Request(messages=[chat.saying(answer)], seed=1, talker={"max_tokens": 16, "ignore_eos": True}))
    assert call.poll() is None
    while step():
        pass
    assert sorted(result.text for result in iter(call.poll, None)) == answers
