"""What the readers of a streamed answer share: the marks around its reasoning, and how long to wait for a mark."""

THINK_START = "<think>"
THINK_END = "</think>"


def ends_in_reasoning(text: str) -> bool:
    """Whether the text's last <think> block is still open."""
    return text.rfind(THINK_START) > text.rfind(THINK_END)


def decided_length(text: str, mark: str) -> int:
    """The length of `text` without an ending that more text could turn into white space followed by `mark`."""
    begun = next((size for size in range(len(mark) - 1, 0, -1) if text.endswith(mark[:size])), 0)
    return len(text[: len(text) - begun].rstrip())
