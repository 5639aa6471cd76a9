"""Makes a script of a text and its tags: the lines to speak, who speaks each, and the pauses between."""

import re
from collections import Counter
from typing import NamedTuple

from omnirun.errors import RequestError
from omnirun.request.request import Request
from omnirun.request.segments import Segment, split

PARAGRAPH_PAUSE_S = 0.6
_SCENE_PAUSES = 3  # a scene break is as long as this many pauses between paragraphs
_MAX_PAUSE_S = 60
_MAX_TOTAL_PAUSE_S = 600  # a text of more characters than this may pause for a second for each
_MAX_VOICES = 64

# It also finds near misses, such as [pause 2s], [voice=ann] and [/voice], so that they are refused and not spoken.
TAG = re.compile(r"\[ */? *(pause|voice) *(?::([^\[\]\n]*)(\]?)|\]|[=0-9][^\[\]\n]*\]?)", re.IGNORECASE)
VOICE_TAG = re.compile(r"\[ *voice *:([^\[\]\n]*)\]", re.IGNORECASE)  # only a whole one; its group is the name
_DURATION = re.compile(r"([0-9]{0,9}\.?[0-9]{1,9}) ?(s|ms)?", re.IGNORECASE)
_NO_WORDS = re.compile(r"[\W_]*")


class Line(NamedTuple):
    """One segment in a script. A script that ends with a pause has a last line without text."""

    text: str
    pause_s: float  # the silence before it
    voice: str | None  # None is the request's own
    repeat: int  # how many earlier lines have the same text and voice


class _Passage(NamedTuple):
    """The words from one tag, or one run of tags, to the next."""

    text: str
    gap: str  # the marks and white space between the word before and its first word
    pause_s: float | None  # what the tags before it ask for
    voice: str | None


def has_tags(request: Request) -> bool:
    return request.markup == "tags" and TAG.search(request.text or "") is not None


def script(request: Request, *, cuts: bool, rules: int) -> list[Line]:
    """Returns the lines of the request's text, which are none if it has no words. Raises RequestError.

    Unless it `cuts`, only tags end a line. `rules` is the version of the rules that cut.
    """
    text = request.text or ""
    passages = _passages(text) if has_tags(request) else [_Passage(text, "", None, None)]
    paragraph_s = request.paragraph_pause_s
    if paragraph_s is None:
        paragraph_s = PARAGRAPH_PAUSE_S / (request.speed or 1)

    lines: list[Line] = []
    repeats: Counter[tuple[str, str | None]] = Counter()
    for passage in passages:
        if cuts and passage.text:
            segments = split(passage.text, pack=request.split != "sentence", language=request.language, rules=rules)
        else:
            segments = [Segment(passage.text.strip(), opens_paragraph=True)]
        for index, segment in enumerate(segments):
            if index:
                pause_s = paragraph_s * (_SCENE_PAUSES if segment.opens_scene else segment.opens_paragraph)
            elif passage.pause_s is not None:
                pause_s = passage.pause_s
            else:
                pause_s = paragraph_s * _pauses_in(passage.gap) if lines else 0
            lines.append(Line(segment.text, pause_s, passage.voice, repeats[segment.text, passage.voice]))
            repeats[segment.text, passage.voice] += 1
    _check_limits(lines, len(text))
    return lines if any(line.text for line in lines) else []


def _pauses_in(gap: str) -> int:
    """How many paragraph pauses a gap between two passages stands for."""
    whole_lines = gap.split("\n")[1:-1]
    if any(line.strip() for line in whole_lines):
        return _SCENE_PAUSES
    return 1 if "\n" in gap else 0


def _passages(text: str) -> list[_Passage]:
    passages = []
    gap = ""
    pause_s = None
    voice = None
    start = 0
    for tag in [*TAG.finditer(text), None]:
        words = text[start : tag.start() if tag else len(text)]
        opening = _wordless_start(words)
        gap += opening
        if opening != words:
            passages.append(_Passage(words, gap, pause_s, voice))
            gap = _wordless_start(words[::-1])[::-1]
            pause_s = None
        if tag is None:
            break
        start = tag.end()
        value = (tag[2] or "").strip() if tag[3] else ""
        if tag[1].lower() == "pause":
            pause_s = (pause_s or 0) + _seconds(value, tag)
        elif value:
            voice = value
        else:
            raise _bad_tag(tag, "[voice:NAME]")
    if pause_s:
        passages.append(_Passage("", gap, pause_s, None))
    return passages


def _wordless_start(text: str) -> str:
    start = _NO_WORDS.match(text)
    return start[0] if start else ""


def _seconds(value: str, tag: re.Match[str]) -> float:
    duration = _DURATION.fullmatch(value)
    if duration is None:
        raise _bad_tag(tag, "[pause:1.5s] or [pause:300ms]")
    return float(duration[1]) / (1000 if (duration[2] or "").lower() == "ms" else 1)


def _bad_tag(tag: re.Match[str], example: str) -> RequestError:
    line = tag.string.count("\n", 0, tag.start()) + 1
    return RequestError(f"the tag {tag[0][:40]!r} in line {line} cannot be read. Write it as {example}.")


def _check_limits(lines: list[Line], characters: int) -> None:
    """Silence costs no steps but as much memory as speech, so a short text must not ask for hours of it."""
    pauses = [line.pause_s for line in lines]
    longest = max(pauses, default=0)
    if longest > _MAX_PAUSE_S:
        raise RequestError(f"the text has a pause of {longest:g} s, and the limit is {_MAX_PAUSE_S} s. Shorten it.")
    limit = max(_MAX_TOTAL_PAUSE_S, characters)
    if sum(pauses) > limit:
        raise RequestError(f"the text's pauses add up to {sum(pauses):g} s, and its limit is {limit} s. Shorten them.")
    if len({line.voice for line in lines} - {None}) > _MAX_VOICES:
        raise RequestError(f"the text names more than {_MAX_VOICES} voices. Split it into several requests.")
