"""Divides a chat's answer into `reasoning_content` and `content`."""

from typing import Literal

from omnirun.request.marks import THINK_END, THINK_START, decided_length


class ReasoningSplitter:
    """Takes one answer in pieces. Only a <think> block that begins it is reasoning.

    The marks are dropped, and so is the white space beside them.
    """

    def __init__(self, *, in_reasoning: bool) -> None:
        """`in_reasoning` says that the prompt has opened the block."""
        self._part: Literal["undecided", "reasoning", "content"] = "undecided"
        self._in_reasoning = in_reasoning
        self._after_mark = in_reasoning
        self._held = ""

    def feed(self, piece: str, *, last: bool) -> tuple[str, str]:
        """Returns the new reasoning and the new content."""
        self._held += piece
        reasoning = ""
        if self._part == "undecided":
            self._look_for_start(last)
        if self._part == "reasoning":
            reasoning = self._take_reasoning(last)
        if self._part != "content":
            return reasoning, ""
        self._drop_space_after_mark()
        content = self._held
        self._held = ""
        return reasoning, content

    def _look_for_start(self, last: bool) -> None:
        begun = self._held.lstrip()
        if begun.startswith(THINK_START):
            self._held = begun.removeprefix(THINK_START)
            self._after_mark = True
            self._part = "reasoning"
        elif last or not THINK_START.startswith(begun):
            self._part = "reasoning" if self._in_reasoning else "content"

    def _take_reasoning(self, last: bool) -> str:
        self._drop_space_after_mark()
        text = self._held
        before, mark, after = text.partition(THINK_END)
        if mark:
            self._held = after
            self._after_mark = True
            self._part = "content"
            return before.rstrip()
        length = len(text) if last else decided_length(text, THINK_END)
        self._held = text[length:]
        return text[:length]

    def _drop_space_after_mark(self) -> None:
        if self._after_mark:
            self._held = self._held.lstrip()
            self._after_mark = not self._held
