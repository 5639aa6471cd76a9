"""Cuts a text that arrives in pieces into utterances, with a pause before each paragraph.

`script.py` does the same for a finished text. This one cannot know at which column an editor wrapped the lines, so
every line break ends a paragraph, unless the sentence plainly runs on.
"""

import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from omnirun.models.api import PromptFeed
from omnirun.narrator.text.paragraphs import runs_on
from omnirun.narrator.text.script import SCENE_PAUSES, check_total_pause
from omnirun.narrator.text.segments import cuts_every_sentence
from omnirun.narrator.text.speakable import Utterances
from omnirun.request.request import Request

_LINE_BREAK = re.compile(r"(?<=\S)[^\S\n\u2029]*+[\n\u2029]\s*+(?=\S)")


class Piece(NamedTuple):
    """Some new text of an utterance."""

    text: str
    ends_utterance: bool
    pause_s: float = 0.0  # The silence before it. Only an utterance's first piece has any.
    settings: Request | None = None  # Those that came with it, if they may differ from the text's first ones.
    # A talker that was trained with its thinker is given these in place of text, through a feed of its own.
    token_ids: tuple[int, ...] = ()
    open_feed: Callable[[], PromptFeed] | None = None


class Cutter:
    """The utterances do not depend on how the text is divided into the pieces that are fed."""

    def __init__(self, request: Request, target: int | None, max_letters: int | None) -> None:
        """An utterance ends soon after `target` bytes, and never has more than the model's `max_letters`."""
        limit = sys.maxsize // 4
        if request.split != "none":
            limit = min(target or limit, max_letters * 2 // 3 if max_letters else limit)  # it may run on by a half
        self._utterances = Utterances(limit, every_sentence=cuts_every_sentence(request), language=request.language)
        self._paragraph_s = request.paragraph_pause_s or 0.0
        self._line_end = ""  # the last characters that were passed on
        self._held = ""  # the white space after them
        self._num_breaks = 0  # of paragraphs, since the last words
        self._has_spoken = False
        self._num_fed = 0
        self._paused_s = 0.0

    def feed(self, text: str, *, last: bool) -> Iterator[Piece]:
        """Raises RequestError."""
        self._num_fed += len(text)
        if not self._paragraph_s:
            yield from self._pieces(text, last=last)
            return
        start = len(self._line_end)
        text = self._line_end + self._held + text
        for gap in _LINE_BREAK.finditer(text):
            is_blank_line = gap[0].count("\n") > 1 or "\u2029" in gap[0]
            line_end = text[max(gap.start() - 2, 0) : gap.start()]
            if gap.start() >= start and (is_blank_line or not runs_on(line_end, text[gap.end()])):
                yield from self._pieces(text[start : gap.start()], last=True)
                self._num_breaks += 1
                start = gap.end()
        end = len(text.rstrip())
        yield from self._pieces(text[start:end], last=last)
        self._line_end = text[max(end - 2, 0) : end]
        self._held = text[end:]

    def _pieces(self, text: str, *, last: bool) -> Iterator[Piece]:
        for words, ends_utterance in self._utterances.feed(text, last=last):
            pause_s = 0.0
            if self._has_spoken and self._num_breaks:  # two breaks have a paragraph without words between them
                pause_s = self._paragraph_s * (SCENE_PAUSES if self._num_breaks > 1 else 1)
            self._has_spoken = True
            self._num_breaks = 0
            self._paused_s += pause_s
            check_total_pause(self._paused_s, self._num_fed)
            yield Piece(words, ends_utterance, pause_s)
