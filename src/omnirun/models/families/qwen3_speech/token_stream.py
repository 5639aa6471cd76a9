"""Tokenizes text that is still arriving. A token is given out once no continuation could change it.

The tokenizer splits text into pieces with a regex, and then merges byte pairs within each piece. New text can change
the tokens of earlier text in three ways: a combining mark changes the character before it, the regex moves the last
borders between pieces, and byte pairs merge across the end of the last piece.
"""

import bisect
import functools
import unicodedata
from typing import TypeVar

from tokenizers import Tokenizer

T = TypeVar("T")

# The splitting pattern tells characters apart only by class, so one of each class stands for every continuation.
_CONTINUATIONS = ("a", "1", ".", " ", "\n")
_HANGUL_INITIALS = range(0x1100, 0x1113)  # these compose by rule, so Unicode's decomposition table does not list them


class TokenStream:
    def __init__(self, bpe: Tokenizer, sorted_vocabulary: list[str], longest_token: int) -> None:
        self._bpe = bpe
        self._vocabulary = sorted_vocabulary
        self._longest_token = longest_token
        self._text = ""  # the text from the start of the first piece that may still change
        self._num_returned = 0  # how many tokens of `_text` have been returned already

    def feed(self, text: str, last: bool) -> list[int]:
        """Add text, and return the tokens that have become certain. With `last`, return all the remaining tokens."""
        self._text = unicodedata.normalize("NFC", self._text + text)
        if last:
            return list(self._bpe.encode(self._text).ids[self._num_returned :])

        # A token is certain if it is the same whether the text ends here or goes on in any way.
        known = _without_open_character(self._text)
        pieces_if_ended = self._split(known)
        pieces_if_continued = [self._split(known + following) for following in _CONTINUATIONS]
        outcomes = [self._merge_all(pieces_if_ended)]
        for pieces in pieces_if_continued:
            last_piece, _ = pieces[-1]
            open_piece = last_piece[:-1]  # without the character that stands for the continuation
            outcomes.append(self._merge_all(pieces[:-1]) + self._certain_start(open_piece))
        certain = _common_start(outcomes)
        new_tokens = certain[self._num_returned :]

        # Forget the pieces that no continuation can change.
        closed_pieces = [pieces[:-1] for pieces in pieces_if_continued]
        settled = _common_start([pieces_if_ended, *closed_pieces])
        self._num_returned = max(len(certain), self._num_returned) - len(self._merge_all(settled))
        if settled:
            _, (_, settled_end) = settled[-1]
            self._text = self._text[settled_end:]
        return new_tokens

    def _split(self, text: str) -> list[tuple[str, tuple[int, int]]]:
        """Each piece of `text`, spelled with one character for each byte, and its start and end in `text`."""
        return list(self._bpe.pre_tokenizer.pre_tokenize_str(text))

    def _merge(self, piece: str) -> list[int]:
        return [token.id for token in self._bpe.model.tokenize(piece)]

    def _merge_all(self, pieces: list[tuple[str, tuple[int, int]]]) -> list[int]:
        return [token_id for piece, _ in pieces for token_id in self._merge(piece)]

    def _certain_start(self, piece: str) -> list[int]:
        """The tokens that `piece` starts with, however it is continued.

        The text before a border between tokens merges just as it would alone. However `piece` is continued, the last
        border within it is at its end, or at a place from which the rest of it begins some longer token. So the
        certain tokens are those that all these prefixes have in common.
        """
        first = max(len(piece) - self._longest_token, 0)
        borders = [at for at in range(first, len(piece)) if self._begins_a_longer_token(piece[at:])]
        borders.append(len(piece))
        return _common_start([self._merge(piece[:at]) for at in borders])

    def _begins_a_longer_token(self, text: str) -> bool:
        index = bisect.bisect_right(self._vocabulary, text)
        return index < len(self._vocabulary) and self._vocabulary[index].startswith(text)


def _common_start(lists: list[list[T]]) -> list[T]:
    """The longest prefix that all the lists share."""
    common = []
    for column in zip(*lists, strict=False):
        if len(set(column)) > 1:
            break
        common.append(column[0])
    return common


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
    firsts = {chr(point) for point in _HANGUL_INITIALS}
    for point in range(0x20000):
        parts = unicodedata.decomposition(chr(point)).split()
        if len(parts) == 2 and not parts[0].startswith("<"):  # a "<tag>" marks a decomposition that is not canonical
            firsts.add(chr(int(parts[0], 16)))
    return frozenset(firsts)
