"""From a thinker's output to what its talker reads. A bridge serves one answer."""

import functools
import re
from typing import Protocol

import attrs
import numpy as np
from torch import Tensor

from omnirun.models.api import Conversation, ThinkerLink
from omnirun.models.text.vocabulary import Vocabulary
from omnirun.narrator.speaker import Speaker, prompt_without_text
from omnirun.narrator.text.cutter import Cutter, Piece
from omnirun.narrator.text.markdown_stream import MarkdownStripper
from omnirun.omni.processor import RELAYED, ThinkerInputProcessor
from omnirun.request.marks import ends_in_reasoning
from omnirun.request.prepared import ABSENT, Feature, PreparedRequest, Prompt
from omnirun.request.result import Result
from omnirun.request.spoken_text import LONGEST_UNSPLIT

# The share of a talker's positions that a segment's limit may take. A segment can run to one and a half times
# its limit, and a byte of text takes about a frame.
_USABLE = 0.6
_BROKEN_CALL = re.compile(r'<tool_call>.*?(?:</tool_call>|\Z)|\{\s*"name"\s*:.*', re.DOTALL)


class Bridge(Protocol):
    """Turns the chunks of one answer into pieces for the narrator. `last` marks the answer's last chunk."""

    def __call__(self, chunk: Result, *, last: bool) -> list[Piece]: ...


def new_bridge(
    processor: ThinkerInputProcessor, turn: PreparedRequest, speaker: Speaker, heard: dict[int, Tensor]
) -> Bridge:
    """The bridge for the answer to this turn. `heard` is for a StateBridge. Raises RequestError."""
    link = processor.link
    bridge = StateBridge(link, turn, heard) if link else TextBridge(processor, turn, speaker)
    has_tools = turn.sampling.tools is not None
    vocabulary = processor.model.vocabulary
    if (has_tools or turn.sampling.stop) and vocabulary:
        return TextOnly(bridge, vocabulary, has_tools=has_tools)
    return bridge


class TextBridge:
    """The Bridge to any talker. It passes on the text, without reasoning or Markdown, in segments that fit."""

    def __init__(self, processor: ThinkerInputProcessor, request: PreparedRequest, speaker: Speaker) -> None:
        model = processor.model
        # The prompt may have begun the answer, and with it a <think> block. That is the text after its last EOS.
        ids = request.prompt.rows[:, 0]
        last_eos = np.flatnonzero(np.isin(ids, [ABSENT, *model.eos_token_ids])).max(initial=-1)
        begun = model.vocabulary.decode(ids[last_eos + 1 :].tolist()) if model.vocabulary else ""
        self._stripper = MarkdownStripper(in_reasoning=ends_in_reasoning(begun))
        talker = processor.speech_processor
        speech = talker.model.speech
        taken = max(prompt_without_text(talker, speaker.settings, speaker.prompter).length, speaker.max_context)
        frames = (talker.max_len - taken) // (speech.layout.steps_per_frame if speech else 1)
        limit = max(min(LONGEST_UNSPLIT, int(_USABLE * frames)), 4)
        self._cutter = Cutter(speaker.settings, limit, speech.max_letters if speech else None)

    def __call__(self, chunk: Result, *, last: bool) -> list[Piece]:
        words = self._stripper.feed(chunk.text or "", last=last)
        return list(self._cutter.feed(words, last=last))


class StateBridge:
    """The Bridge to a talker that was trained with its thinker. It passes on token ids, and the states of audio.

    The talker holds the thinker's embedding table, so ids stand for embeddings. It reads only tokens that the thinker
    has fed, and so never an answer's last, which is usually the stop token.
    """

    def __init__(self, link: ThinkerLink, request: PreparedRequest, heard: dict[int, Tensor]) -> None:
        """`heard` lasts for the whole request: the hidden states of each feature so far, by its start."""
        self._link = link
        self._prompt = request.prompt
        self._heard = heard
        self._conversation: Conversation | None = None
        self._unfed: list[int] = []
        self._started = False

    def __call__(self, chunk: Result, *, last: bool) -> list[Piece]:
        if self._conversation is None:
            if (hidden := chunk.tensors.get(RELAYED)) is not None:  # these end where the prompt ends
                first = self._prompt.length - len(hidden)
                new = self._prompt.features_within(first, self._prompt.length)
                self._heard.update({x.start: hidden[x.start - first : x.end - first] for x in new if x.start >= first})
            self._conversation, self._unfed = _conversation(self._link, self._prompt, self._heard)
        self._unfed += chunk.token_ids
        fed = self._unfed[:-1]
        self._unfed = self._unfed[-1:]
        self._started |= bool(fed)
        if not (fed or (last and self._started)):
            return []
        open_feed = functools.partial(self._link.open, self._conversation)
        return [Piece("", ends_segment=last, token_ids=tuple(fed), open_feed=open_feed)]


class TextOnly:
    """Keeps tool calls and stop strings from another bridge. A chunk's text lacks them, but its tokens do not."""

    def __init__(self, bridge: Bridge, vocabulary: Vocabulary, *, has_tools: bool) -> None:
        self._has_tools = has_tools
        self._bridge = bridge
        self._vocabulary = vocabulary
        self._held: list[int] = []  # the tokens that may yet turn out to be part of a call or of a stop string
        self._text = ""  # what has been seen of their text

    def __call__(self, chunk: Result, *, last: bool) -> list[Piece]:
        text = chunk.text or ""
        if last and self._has_tools:  # a call that could not be read comes as text, and always in the last chunk
            text = _BROKEN_CALL.sub("", text)
        self._held += chunk.token_ids
        self._text += text
        if (text or last) and self._vocabulary.decode(self._held) == self._text:
            token_ids = self._held
        elif chunk.tool_calls or last:
            token_ids = self._vocabulary.encode_plain(self._text)
            if last:  # it stands for the answer's last token, which is never read
                token_ids.append(0)
        else:
            return self._bridge(attrs.evolve(chunk, text=text, token_ids=[]), last=False)
        self._held = []
        self._text = ""
        return self._bridge(attrs.evolve(chunk, text=text, token_ids=token_ids), last=last)


def _conversation(link: ThinkerLink, prompt: Prompt, heard: dict[int, Tensor]) -> tuple[Conversation, list[int]]:
    """The user's messages, and the tokens with which the prompt begins the answer, if it does."""
    ids = np.maximum(prompt.rows[: prompt.length, 0], 0)
    message_starts = np.maximum.accumulate(np.where(ids == link.turn_id, np.arange(len(ids)), 0))  # for each position
    of_user = ids[np.minimum(message_starts + 1, len(ids) - 1)] == link.user_id
    answers = np.flatnonzero((ids[:-1] == link.turn_id) & (ids[1:] == link.assistant_id))
    answer = ids[answers[-1] :].tolist() if len(answers) else [link.turn_id, link.assistant_id]
    places = np.cumsum(of_user) - 1  # each position's index once the other messages are left out
    features = tuple(
        Feature.of(int(places[x.start]), x.length, heard[x.start]) for x in prompt.features if of_user[x.start]
    )
    # The answer opens with three tokens: the message's mark, the role and a line break.
    return Conversation(ids[of_user].tolist() + answer[:3], features), answer[3:]
