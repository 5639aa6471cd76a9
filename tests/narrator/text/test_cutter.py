"""Cutting an open request's text into utterances."""

from hypothesis import given
from hypothesis import strategies as st

from omnirun import Request
from omnirun.narrator.text.cutter import Cutter


@given(st.lists(st.sampled_from(["Go.", "on", ",", " ", "\n", "\r\n", "*"]), max_size=12))
def test_paragraphs_do_not_depend_on_the_pieces(pieces):
    def utterances(pieces):
        cutter = Cutter(Request(paragraph_pause_s=1), None, None)
        cut = [*(x for piece in pieces for x in cutter.feed(piece, last=False)), *cutter.feed("", last=True)]
        return "".join("#" * int(x.pause_s) + x.text + "|" * x.ends_segment for x in cut)

    assert utterances("".join(pieces)) == utterances(["".join(pieces)])
