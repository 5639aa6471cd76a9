"""How well Whisper-base understands some speech."""

from collections.abc import Sequence

import attrs

from omnirun import Request, Result
from omnirun.quality import WHISPER, count_word_errors


class Listener:
    def __init__(self, path: str = WHISPER) -> None:
        self._path = path

    def word_error_rate(self, texts: Sequence[str], results: Sequence[Result]) -> tuple[float, int]:
        """The rate over all the words, and their number. Each result's whole audio is compared with its text."""
        counts = [
            count_word_errors(Request(text=text), attrs.evolve(result, segments=None), model=self._path, language="en")
            for text, result in zip(texts, results, strict=True)
        ]
        errors, words = map(sum, zip(*counts, strict=True))
        return errors / words, words
