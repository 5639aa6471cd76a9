"""What the narrator asks of a store that keeps a text's segments from one run to the next."""

from collections.abc import Sequence
from typing import Protocol

import attrs
from torch import Tensor

from omnirun.narrator.text.script import Line
from omnirun.request.result import Result


@attrs.frozen
class Take:
    """One segment as it was spoken, without the pause before it."""

    key: str  # a digest of its text and its voice, and of no sampling setting
    speech: Result  # with its audio, tokens and exports, its text in `segments`, and the whole text's seed
    voice_codes: Tensor | None = None  # [steps, codes per step], if the later segments took their voice from this one


@attrs.frozen
class SpokenSegment:
    """A take in its place in a text."""

    take: Take
    pause_samples: int  # the silence before it
    is_reused: bool  # whether it came from the store


class TakeStore(Protocol):
    """The takes of one text, all made with the same settings. Its methods run in the thread that reads the results."""

    @property
    def lines(self) -> Sequence[Line] | None:
        """The text as an earlier run cut it, if it must be cut in the same way again."""

    def get(self, key: str, number: int) -> Take | None:
        """An earlier take with this key, for the segment that has this number."""

    def put(self, segment: SpokenSegment) -> None:
        """Called for every segment in order, reused or not, just before the reader gets its chunk."""
