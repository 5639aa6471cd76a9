"""What the result of an open text says about its voice."""

from omnirun import Request
from omnirun.engine.step.speech_output import CUT_OFF
from omnirun.request.result import join
from tests.helpers.support import TINY_BASE, build, stepped
from tests.helpers.tiny_talkers import TinyCsm


def warnings_of(folder, text, **fields):
    """The text has ended before the first step runs."""
    engine, step = stepped(build("ar_mtp", folder).loop)
    with engine.open(Request(text=text, max_tokens=2, temperature=0, **fields)) as live:
        live.end()
        while step():
            pass
        return join(list(live)).warnings


def test_a_last_piece_without_text_keeps_the_warnings_of_the_earlier_ones():
    assert "a voice of its choosing" in warnings_of(TINY_BASE, "Hello there, all of you.")[0]


def test_the_last_utterance_need_not_set_a_voice(tmp_path):
    TinyCsm(tmp_path, codebooks=4, codebook_size=64, tied=False)
    assert warnings_of(tmp_path, "Hello.", split="sentence") == [CUT_OFF]
