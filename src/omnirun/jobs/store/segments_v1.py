"""Version 1 of the rules that cut a long text. Do not change what it returns, not even to correct it.

A text that stopped half way resumes by counting its finished segments. One that was begun under these rules would skip
or repeat words if it were cut anywhere else. For the same reason, nothing here is shared with the current rules.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterator

# Lengths are in Latin letters. A Chinese character takes about as long to say as three.
_LONGEST_SEGMENT = 300
_WIDE = "\u1100-\u11ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff00-\uff60\U00020000-\U0003ffff"
_UNSPACED = re.compile("[\u0e00-\u0eff\u2e80-\u9fff\uf900-\ufaff\uff00-\uff60\U00020000-\U0003ffff]")
_WIDE_RUN = re.compile(f"[{_WIDE}]+")
_WRAPS = range(25, 201)  # the columns at which an editor might wrap
_RAGGED = 12  # one that balances its lines may stop this much early
_UNBREAKABLE = re.compile(r"[!-~]{40}")  # such as a URL, which may run past the margin
_BULLET = re.compile(r"\s*[-*•] ")

_CLOSERS = "(?: »|[\"'\u201c\u201d\u2019«»)\\]）」』】》*_])*+"
_CHINESE_END = f"(?:[。！？]++|(?<=[{_WIDE}])[.!?]++(?=[{_WIDE}]))[\u201d\u2019）」』】》]*+(?![とっ]) ?"
_SENTENCE_END = re.compile(f"(?P<chinese>{_CHINESE_END})|[.!?…।؟]{_CLOSERS} ")
_FINAL_STOP = re.compile(f"[.!?…।؟。！？]{_CLOSERS}\\Z")
_ABBREVIATION = re.compile(
    r"(?:\b(?:[A-HJ-Z]|Mrs?|Ms|Mme|Mlle|Messrs|Dr|Prof|St|Mt|Jr|Sr|Rev|Gen|Capt|Col|Lt|Sgt|vs|cf|\w\.\w)|\A\d\d?)\. \Z"
)
_NUMBERING = re.compile(r"\b(?:No|Fig|Vol|Ch|pp?)\. \Z")
_LESSER_ENDS = [
    re.compile(end)
    for end in (f"[.!?…]{_CLOSERS} ", f"[;:,—]{_CLOSERS} |[，、；：]", " ", f"(?s).{{{_LONGEST_SEGMENT // 3}}}")
]


def _spoken_length(text: str) -> int:
    return len(text) + 2 * sum(map(len, _WIDE_RUN.findall(text)))


def split(text: str, *, pack: bool) -> list[tuple[str, bool]]:
    """Each segment's text, and whether it opens a paragraph."""
    segments = []
    for paragraph in _paragraphs(text):
        pieces = [piece for sentence in _sentences(paragraph) for piece in _shortened(sentence, _LESSER_ENDS)]
        spoken = [piece for piece in (_packed(pieces) if pack else pieces) if any(map(str.isalnum, piece))]
        segments += [(piece.strip(), index == 0) for index, piece in enumerate(spoken)]
    return segments


def _paragraphs(text: str) -> Iterator[str]:
    """Each on one line, with single spaces."""
    lines = (line.rstrip() for line in text.replace("\u2029", "\n\n").splitlines())
    for filled, group in itertools.groupby(lines, bool):
        if filled:
            block = list(group)
            width, words = _wrapped_at(block), [block[0]]
            for line, following in itertools.pairwise(block):
                if _ends_paragraph(line, following, width):
                    yield " ".join("".join(words).split())
                    words = []
                words += [_joint(line, following.lstrip()), following.lstrip()]
            yield " ".join("".join(words).split())


def _wrapped_at(block: list[str]) -> int | None:
    """None if each line is a paragraph."""
    width = max((_columns(line) for line in block if not _UNBREAKABLE.search(line)), default=0)
    stopped = len(block) > 3 and sum(bool(_FINAL_STOP.search(line[-8:])) for line in block) > 0.8 * len(block)
    return width if width in _WRAPS and not stopped else None


def _ends_paragraph(line: str, following: str, width: int | None) -> bool:
    """Whether the author broke this line, and not an editor."""
    word = following.split(maxsplit=1)[0]
    if word[0].islower() or line[-1] in ",;，、；":
        return False
    if width is None or _BULLET.match(following):
        return True
    if not (_FINAL_STOP.search(line[-8:]) or 2 * _columns(line) < width):  # neither a sentence nor a heading ends
        return False
    indented = _indent(following) > _indent(line) or following[0] in "\t\u3000"
    return indented or _columns(line) + (2 if _UNSPACED.search(word) else _columns(word)) + _RAGGED < width


def _joint(line: str, following: str) -> str:
    hyphenated = line[-1] in "-—" and line[-2:-1].strip()
    return "" if hyphenated or _UNSPACED.search(line[-2:] + following[:2]) else " "


def _columns(line: str) -> int:
    if line.isascii():
        return len(line)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in line if not unicodedata.combining(c))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _sentences(paragraph: str) -> Iterator[str]:
    start = 0
    for match in _SENTENCE_END.finditer(paragraph):
        end = match.end()
        before, after = paragraph[max(end - 10, start) : end], paragraph[end : end + 1]
        goes_on = after.islower() or _ABBREVIATION.search(before) or (after.isdigit() and _NUMBERING.search(before))
        if not goes_on or match["chinese"]:
            yield paragraph[start:end]
            start = end
    yield paragraph[start:]


def _shortened(text: str, ends: list[re.Pattern[str]]) -> list[str]:
    """A sentence that is too long, cut at a full stop, else at clauses, else at words, else anywhere."""
    if _spoken_length(text) <= _LONGEST_SEGMENT:
        return [text]
    cuts = [0, *(match.end() for match in ends[0].finditer(text)), len(text)]
    return _packed([piece for span in itertools.pairwise(cuts) for piece in _shortened(text[slice(*span)], ends[1:])])


def _packed(pieces: list[str]) -> list[str]:
    runs, room = [""], _LONGEST_SEGMENT
    for piece in pieces:
        if (length := _spoken_length(piece)) > room:
            runs.append("")
            room = _LONGEST_SEGMENT
        runs[-1] += piece
        room -= length
    return runs
