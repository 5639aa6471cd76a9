"""Makes a script of a text and its tags: the lines to speak, who speaks each, and the pauses between."""

import re
from collections import Counter
from typing import NamedTuple

from omnirun.errors import RequestError
from omnirun.narrator.text.paragraphs import paragraphs
from omnirun.narrator.text.segments import LONGEST_SEGMENT, Fits, Segment, cuts_every_sentence, split
from omnirun.request.request import Request
from omnirun.request.spoken_text import has_sound

PARAGRAPH_PAUSE_S = 0.6
SCENE_PAUSES = 3  # a scene break is as long as this many pauses between paragraphs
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


def script(request: Request, *, cuts: bool, longest: int = LONGEST_SEGMENT, fits: Fits | None = None) -> list[Line]:
    """Returns the lines of the request's text, which are none if it has no words. Raises RequestError.

    Unless it `cuts`, a line ends only at a tag, or at a paragraph that the request gives a pause. `longest` and
    `fits` are those of `split`.
    """
    text = request.text or ""
    is_tagged = has_tags(request)
    passages = _passages(text) if is_tagged else [_Passage(text, "", None, None)]
    paragraph_s = request.paragraph_pause_s
    if paragraph_s is None:
        paragraph_s = PARAGRAPH_PAUSE_S / (request.speed or 1)

    lines: list[Line] = []
    repeats: Counter[tuple[str, str | None]] = Counter()
    for passage in passages:
        segments = []
        if cuts and passage.text:
            pack = not cuts_every_sentence(request)
            segments = split(passage.text, pack=pack, language=request.language, longest=longest, fits=fits)
        elif request.paragraph_pause_s:
            segments = _whole_paragraphs(passage.text)
        if not segments and (is_tagged or not cuts):
            segments = [Segment(passage.text.strip(), opens_paragraph=True)]
        for index, segment in enumerate(segments):
            if index:
                pause_s = paragraph_s * (SCENE_PAUSES if segment.opens_scene else segment.opens_paragraph)
            elif passage.pause_s is not None:
                pause_s = passage.pause_s
            else:
                pause_s = paragraph_s * _pauses_in(passage.gap) if lines else 0
            lines.append(Line(segment.text, pause_s, passage.voice, repeats[segment.text, passage.voice]))
            repeats[segment.text, passage.voice] += 1
    _check_limits(lines, len(text))
    return lines if any(line.text for line in lines) else []


def _whole_paragraphs(text: str) -> list[Segment]:
    segments = []
    after_break = False
    for paragraph in paragraphs(text):
        has_words = any(map(str.isalnum, paragraph))
        if has_words:
            segments.append(Segment(paragraph, opens_paragraph=True, opens_scene=after_break))
        after_break = not has_words
    return segments


def _pauses_in(gap: str) -> int:
    """How many paragraph pauses a gap between two passages stands for."""
    whole_lines = gap.split("\n")[1:-1]
    if any(line.strip() for line in whole_lines):
        return SCENE_PAUSES
    return 1 if "\n" in gap else 0


def _passages(text: str) -> list[_Passage]:
    passages = []
    gap = ""
    pause_s = None
    voice = None
    start = 0
    for tag in [*TAG.finditer(text), None]:
        words = text[start : tag.start() if tag else len(text)]
        if any(map(str.isalnum, words)):
            passages.append(_Passage(words, gap + _wordless_start(words), pause_s, voice))
            gap = _wordless_start(words[::-1])[::-1]
            pause_s = None
        elif symbols := _symbols_beside_tags(words, follows_tag=start > 0, precedes_tag=tag is not None):
            passages.append(_Passage(symbols, gap + words.partition(symbols[0])[0], pause_s, voice))
            gap = words.rpartition(symbols[-1])[2]
            pause_s = None
        else:
            gap += words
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


def _symbols_beside_tags(text: str, *, follows_tag: bool, precedes_tag: bool) -> str:
    """What is spoken of a text without words, such as `&`. Symbols on a line of their own are a scene break."""
    lines = text.split("\n")
    spoken = []
    for number, line in enumerate(lines):
        is_beside_tag = (follows_tag and number == 0) or (precedes_tag and number == len(lines) - 1)
        if is_beside_tag and has_sound(line):
            spoken.append(line.strip())
    return " ".join(spoken)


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


def check_total_pause(seconds: float, characters: int) -> None:
    """Silence costs no steps but as much memory as speech, so a short text must not ask for hours of it."""
    limit = max(_MAX_TOTAL_PAUSE_S, characters)
    if seconds > limit:
        raise RequestError(f"the text's pauses add up to {seconds:g} s, and its limit is {limit} s. Shorten them.")


def _check_limits(lines: list[Line], characters: int) -> None:
    pauses = [line.pause_s for line in lines]
    longest = max(pauses, default=0)
    if longest > _MAX_PAUSE_S:
        raise RequestError(f"the text has a pause of {longest:g} s, and the limit is {_MAX_PAUSE_S} s. Shorten it.")
    check_total_pause(sum(pauses), characters)
    if len({line.voice for line in lines} - {None}) > _MAX_VOICES:
        raise RequestError(f"the text names more than {_MAX_VOICES} voices. Split it into several requests.")
