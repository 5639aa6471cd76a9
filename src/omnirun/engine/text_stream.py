"""Tokens to text, a piece at a time, up to the first stop string."""

from collections.abc import Callable, Sequence


class TextStream:
    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, stops
        # A token's text can depend on the ones before it, so the last decoded ones are decoded again with the new.
        self._context: list[int] = []
        self._new: list[int] = []
        self._text = ""  # decoded and not yet taken

    def add(self, token_id: int, *, may_stop: bool) -> bool:
        """Returns whether the token completes a stop string. The text then ends before that string."""
        self._new.append(token_id)
        if not self._stops:
            return False
        old = len(self._text)
        partial = self._absorb()
        text = self._text + partial
        found = [at for stop in self._stops if (at := text.find(stop, max(old - len(stop) + 1, 0))) >= 0]
        if not (found and may_stop):
            return False
        self._text, self._new = text[: min(found)], []
        return True

    def take(self, *, last: bool) -> str:
        """New text. Unless it is the `last`, half a character and the start of a possible stop string are held back."""
        partial = self._absorb()
        if last:
            text, self._text, self._new = self._text + partial, "", []
            return text
        starts = range(max(len(self._text) - max(map(len, self._stops), default=0), 0), len(self._text))
        cut = next((at for at in starts if any(s.startswith(self._text[at:]) for s in self._stops)), len(self._text))
        text, self._text = self._text[:cut], self._text[cut:]
        return text

    def _absorb(self) -> str:
        """Returns the new tokens' text instead of keeping it, if it ends inside a character."""
        if not self._new:
            return ""
        text = self._decode(self._context + self._new)[len(self._decode(self._context)) :]
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return text
        self._context, self._new = self._new, []
        self._text += text
        return ""
