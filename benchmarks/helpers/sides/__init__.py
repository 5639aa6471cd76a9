"""Each module has `load(**settings)`, which gives a `Generate`."""

from collections.abc import Callable

Generate = Callable[[list[list[int]], int], list[int]]
"""Takes prompts and an output length. Returns how many tokens, or frames of decoded audio, each request got."""
