"""Tokenizes text that is still arriving. A token is given out once no continuation could change it.

Three things can reach back into text that has come: a combining mark changes the character before it, the splitting
pattern moves its last borders, and byte pairs merge across the end of the last piece.
"""

import bisect
import functools
import unicodedata
from typing import TypeVar

from tokenizers import Tokenizer

T = TypeVar("T")

# The splitting pattern tells characters apart only by class, so one of each class stands for every continuation.
_CONTINUATIONS = ("a", "1", ".", " ", "\n")
_HANGUL_INITIALS = range(0x1100, 0x1113)  # they compose by rule, and so are in no table


class TokenStream:
    def __init__(self, bpe: Tokenizer, sorted_vocabulary: list[str], longest_token: int) -> None:
        self._bpe, self._vocabulary, self._longest_token = bpe, sorted_vocabulary, longest_token
        self._text = ""  # from the start of the first piece that may still change
        self._given = 0  # how many of its tokens have been given out

    def feed(self, text: str, last: bool) -> list[int]:
        self._text = unicodedata.normalize("NFC", self._text + text)
        if last:
            return list(self._bpe.encode(self._text).ids[self._given :])
        known = _without_open_character(self._text)
        splits = [self._split(known + following) for following in _CONTINUATIONS]
        outcomes = [[i for piece, _ in self._split(known) for i in self._merge(piece)]]
        for *closed, (piece, _) in splits:
            outcomes.append([i for piece, _ in closed for i in self._merge(piece)] + self._certain_start(piece[:-1]))
        certain = _common_start(outcomes)
        new = certain[self._given :]

        settled = _common_start([self._split(known), *(split[:-1] for split in splits)])
        self._given = max(len(certain), self._given) - sum(len(self._merge(piece)) for piece, _ in settled)
        self._text = self._text[settled[-1][1][1] if settled else 0 :]
        return new

    def _split(self, text: str) -> list[tuple[str, tuple[int, int]]]:
        """Pieces, with a character for each byte, and where they lie in `text`."""
        return list(self._bpe.pre_tokenizer.pre_tokenize_str(text))

    def _merge(self, piece: str) -> list[int]:
        return [token.id for token in self._bpe.model.tokenize(piece)]

    def _certain_start(self, piece: str) -> list[int]:
        """The tokens that begin every piece that begins with `piece`.

        Before any border between tokens, merging gives what it would give for that part alone. The last border within
        `piece` is at its end, or at a place from which the rest of it begins some longer token.
        """
        first = max(len(piece) - self._longest_token, 0)
        borders = [at for at in range(first, len(piece)) if self._begins_a_longer_token(piece[at:])]
        return _common_start([self._merge(piece[:at]) for at in (*borders, len(piece))])

    def _begins_a_longer_token(self, text: str) -> bool:
        index = bisect.bisect_right(self._vocabulary, text)
        return index < len(self._vocabulary) and self._vocabulary[index].startswith(text)


def _common_start(lists: list[list[T]]) -> list[T]:
    shortest = min(lists, key=len)
    return shortest[: next((n for n, column in enumerate(zip(*lists, strict=False)) if len(set(column)) > 1), None)]


def _without_open_character(text: str) -> str:
    """Drops the last character, with its marks, if what follows could compose with it or reorder it."""
    base = len(text) - 1
    while base > 0 and unicodedata.combining(text[base]):
        base -= 1
    cluster = text[max(base, 0) :]
    is_open = any(map(unicodedata.combining, cluster)) or not unicodedata.is_normalized("NFD", cluster)
    return text[:base] if is_open or cluster in _composable() else text


@functools.cache
def _composable() -> frozenset[str]:
    """The characters that come first in a canonical pair."""
    pairs = (unicodedata.decomposition(chr(point)).split() for point in range(0x20000))
    firsts = {chr(int(pair[0], 16)) for pair in pairs if len(pair) == 2 and not pair[0].startswith("<")}
    return frozenset(firsts.union(map(chr, _HANGUL_INITIALS)))
